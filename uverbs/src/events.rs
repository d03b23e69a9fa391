//! Descriptors from which events are read.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, ppoll};
use zerocopy::{FromBytes, IntoBytes};

use crate::abi::verbs::{self as abi, write_command};
use crate::error::Removed;
use crate::{Context, DriverData, Error, Result};

/// Takes ownership of an event descriptor and makes it non-blocking, so that every wait can time out.
///
/// # Safety
/// `fd` is open and has no other owner.
pub(crate) unsafe fn adopt_event_fd(fd: u32) -> io::Result<OwnedFd> {
    // SAFETY: passed on to the caller.
    let fd = unsafe { OwnedFd::from_raw_fd(fd as RawFd) };
    fcntl(&fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(fd)
}

/// Reads one event, if one waits.
pub(crate) fn read_event<Event: FromBytes + IntoBytes>(fd: BorrowedFd<'_>) -> io::Result<Option<Event>> {
    let mut event = Event::new_zeroed();
    match nix::unistd::read(fd, event.as_mut_bytes()) {
        Ok(len) if len == size_of::<Event>() => Ok(Some(event)),
        Ok(_) | Err(Errno::EIO) => Err(io::Error::other(Removed)),
        Err(Errno::EAGAIN) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

/// Sleeps until a read from `fd` would not block. Returns `false` if `timeout` passes first.
pub fn wait_readable(fd: BorrowedFd<'_>, timeout: Duration) -> io::Result<bool> {
    const LONGEST_SLEEP: Duration = Duration::from_secs(i32::MAX as u64);
    let start = Instant::now();
    loop {
        let left = timeout.saturating_sub(start.elapsed()).min(LONGEST_SLEEP);
        match ppoll(&mut [PollFd::new(fd, PollFlags::POLLIN)], Some(left.into()), None) {
            Err(Errno::EINTR) => {}
            ready => return Ok(ready? > 0),
        }
    }
}

/// The descriptor on which armed completion queues announce new entries.
#[derive(Debug)]
pub struct CompletionChannel(OwnedFd);

impl CompletionChannel {
    /// Creates a channel.
    pub fn new(context: &Context) -> Result<Self> {
        const ACTION: &str = "create a completion channel";
        let (command, request) = (write_command::CREATE_COMP_CHANNEL, abi::CreateCompChannel::default());
        // SAFETY: the request holds no address.
        let response: abi::CreateCompChannelResponse =
            unsafe { context.invoke_write(ACTION, command, &request, DriverData::default()) }?;
        // SAFETY: the descriptor is new.
        unsafe { adopt_event_fd(response.fd) }.map(Self).map_err(|cause| Error::new(ACTION, cause))
    }

    /// Takes the next event without blocking, and returns the user handle of its completion queue.
    pub fn take_event(&self) -> Result<Option<u64>> {
        match read_event::<abi::CompletionEvent>(self.as_fd()) {
            Ok(event) => Ok(event.map(|event| event.cq_handle)),
            Err(cause) => Err(Error::new("read a completion event", cause)),
        }
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
