//! Waiting for completions, by spinning or by sleeping on a descriptor.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use bareverbs_uverbs::{CompletionChannel, wait_readable};

use crate::{Completion, CompletionQueue, Error, ErrorKind, Result};

/// Reading the clock costs many polls.
const POLLS_PER_CLOCK_READING: u32 = 64;

impl CompletionQueue {
    /// Takes the next completion, polling for at most `timeout`. A timeout releases no buffer.
    #[inline]
    pub fn spin(&mut self, timeout: Duration) -> Result<Completion> {
        self.poll_for(timeout).ok_or_else(|| self.timed_out(timeout))
    }

    /// Takes the next completion, polling briefly and then sleeping, for at most `timeout` in all. A queue
    /// that is not [blocking](crate::CqOptions::blocking) polls throughout. A timeout releases no buffer.
    pub fn wait(&mut self, timeout: Duration) -> Result<Completion> {
        if self.fd().is_none() {
            return self.spin(timeout);
        }
        if let Some(completion) = self.poll_for(timeout.min(self.spin_before_sleep)) {
            return Ok(completion);
        }
        let (start, timeout_left) = (Instant::now(), timeout.saturating_sub(self.spin_before_sleep));
        loop {
            self.arm()?;
            if let Some(completion) = self.poll() {
                return Ok(completion);
            }
            let left = timeout_left.saturating_sub(start.elapsed());
            if left.is_zero() || !wait_readable(self.channel()?.as_fd(), left)? {
                return self.poll().ok_or_else(|| self.timed_out(timeout));
            }
            if let Some(completion) = self.poll() {
                return Ok(completion);
            }
        }
    }

    /// The descriptor to wait on in an event loop of your own, if the queue is
    /// [blocking](crate::CqOptions::blocking).
    ///
    /// Call [`arm`](Self::arm), poll until the queue is empty, and only then wait for it to be readable. It
    /// stays readable until the next `arm`.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.handle.0.channel.as_ref().map(AsFd::as_fd)
    }

    /// Makes the [descriptor](Self::fd) readable at the next completion.
    pub fn arm(&mut self) -> Result<()> {
        self.rearm(false)
    }

    /// Makes the [descriptor](Self::fd) readable at the next failure, or receive of a
    /// [solicited](crate::Request::solicited) message.
    pub fn arm_solicited(&mut self) -> Result<()> {
        self.rearm(true)
    }

    fn rearm(&mut self, solicited_only: bool) -> Result<()> {
        self.check_process()?;
        let mut events_read = 0;
        while self.channel()?.take_event()?.is_some() {
            events_read += 1;
        }
        self.ring.arm(events_read, solicited_only)
    }

    fn channel(&self) -> Result<&CompletionChannel> {
        let channel = self.handle.0.channel.as_ref();
        channel.ok_or_else(|| {
            Error::invalid("the completion queue cannot be armed: it was created as not blocking")
        })
    }

    #[inline]
    fn poll_for(&mut self, timeout: Duration) -> Option<Completion> {
        let mut start = None;
        loop {
            for _ in 0..POLLS_PER_CLOCK_READING {
                match self.poll() {
                    None if !timeout.is_zero() => {}
                    found => return found,
                }
            }
            if start.get_or_insert_with(Instant::now).elapsed() >= timeout || !self.process.is_current() {
                return None;
            }
        }
    }

    fn check_process(&self) -> Result<()> {
        Ok(self.handle.0.adapter.provider.uverbs().check_process("wait for a completion")?)
    }

    #[cold]
    fn timed_out(&self, timeout: Duration) -> Error {
        let error = Error::new(ErrorKind::TimedOut, format_args!("no request completed within {timeout:?}"));
        self.check_process().err().unwrap_or(error).context(self.handle.0.adapter.info.name())
    }
}
