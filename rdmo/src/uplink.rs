//! A target's or an initiator's connection to the worker, and its waits.

use std::net::{SocketAddr, ToSocketAddrs};
use std::slice;
use std::time::{Duration, Instant};

use bareverbs::{CompletionQueue, Device};

use crate::cm::{Attachment, Event, Manager};
use crate::error::error;
use crate::link::{Link, Shape};
use crate::wire::handshake::Welcome;
use crate::{ConnectOptions, Error, Result};

/// How long a drop waits for the worker's device to take the goodbye.
const LINGER: Duration = Duration::from_secs(1);
/// Asking rdma_cm is a system call, so a caller that polls does it no more often.
pub(crate) const EVENT_INTERVAL: Duration = Duration::from_millis(1);

pub(crate) struct Uplink {
    attachment: Attachment,
    pub(crate) link: Link,
    cq: CompletionQueue,
    manager: Manager,
    events_checked: Instant,
    pub(crate) terms: Welcome,
    pub(crate) options: ConnectOptions,
}

impl Uplink {
    pub(crate) fn connect(
        device: &Device,
        worker: impl ToSocketAddrs,
        hello: &[u8],
        shape: &Shape,
        options: &ConnectOptions,
    ) -> Result<Self> {
        let cq = device.completion_queue(shape.completions())?;
        let mut link = Link::new(device, cq.handle(), shape, 0)?;
        let manager = Manager::new(device)?;
        let (attachment, terms) = manager.connect(worker, &mut link.qp, hello, options.timeout)?;
        link.open_window(terms.window.get());
        Ok(Self {
            attachment,
            link,
            cq,
            manager,
            events_checked: Instant::now(),
            terms,
            options: options.clone(),
        })
    }

    pub(crate) fn local_addr(&self) -> SocketAddr {
        self.attachment.local_addr()
    }

    pub(crate) fn worker_addr(&self) -> SocketAddr {
        self.attachment.peer_addr()
    }

    /// Takes in what has happened, without waiting. Returns whether anything has.
    pub(crate) fn poll(&mut self) -> bool {
        self.drain_completions() || self.events_checked.elapsed() >= EVENT_INTERVAL && self.check_events()
    }

    /// Waits until something happens, or `timeout` has passed since `start`. Returns whether there is time left.
    pub(crate) fn wait(&mut self, start: Instant, timeout: Duration) -> bool {
        let spin_start = Instant::now();
        while !self.poll() {
            let Some(left) = timeout.checked_sub(start.elapsed()) else { return false };
            if spin_start.elapsed() >= self.options.spin_before_sleep {
                self.sleep(left).unwrap_or_else(|cause| self.link.fail(cause));
                return true;
            }
        }
        start.elapsed() <= timeout
    }

    fn sleep(&mut self, timeout: Duration) -> Result<()> {
        self.cq.arm()?;
        if !self.drain_completions() {
            self.manager.sleep(slice::from_ref(&self.cq), timeout)?;
            let _ = self.drain_completions() || self.check_events();
        }
        Ok(())
    }

    fn drain_completions(&mut self) -> bool {
        let mut any = false;
        while let Some(done) = self.cq.poll() {
            drop(self.link.complete(done));
            any = true;
        }
        any
    }

    fn check_events(&mut self) -> bool {
        self.events_checked = Instant::now();
        let (Ok(Some((_, Event::Ended(cause)))) | Err(cause)) = self.manager.poll() else { return false };
        // What the worker sent before it left comes first.
        self.drain_completions();
        self.link.fail(cause);
        true
    }

    /// Closes the connection to a worker that has not done `what` in time. It might yet do it, and its answers
    /// could then no longer be told apart.
    pub(crate) fn give_up(&mut self, what: &str) {
        self.link.close(Err(error!(TimedOut, "it has not {what} within {:?}", self.options.timeout)));
    }

    /// Fails once the connection has ended.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.link.end().map_or(Ok(()), |end| Err(self.ended(end)))
    }

    #[cold]
    fn ended(&self, end: &Result<()>) -> Error {
        let cause = end.clone().err().unwrap_or_else(|| error!(Disconnected, "the connection is closed"));
        cause.context(format_args!("worker {}", self.worker_addr()))
    }
}

impl Drop for Uplink {
    fn drop(&mut self) {
        self.link.close(Ok(()));
        let start = Instant::now();
        while !self.link.is_finished() && self.wait(start, LINGER) {}
    }
}
