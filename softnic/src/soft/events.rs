//! The descriptors on which `soft0` reports events. Writing to them never blocks.

use std::cell::Cell;
use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, IntoRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use bareverbs_uverbs::abi::ioctl::{alloc_async_event, invoke_write};
use bareverbs_uverbs::abi::verbs::AsyncEvent;
use bareverbs_uverbs::{Call, wait_readable};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{MsgFlags, send};
use zerocopy::IntoBytes;

use super::context::Context;
use super::errno;

/// Room for 16,384 unread asynchronous events. Later ones are lost.
const ASYNC_BYTES: i32 = 256 << 10;

/// A pipe of asynchronous events.
pub(super) struct AsyncEvents {
    writer: OwnedFd,
    /// With a reader always open, no write raises `SIGPIPE`.
    reader: OwnedFd,
}

impl AsyncEvents {
    fn push(&self, event: &AsyncEvent) {
        let _ = nix::unistd::write(&self.writer, event.as_bytes());
    }

    fn pop(&self) -> Option<AsyncEvent> {
        let mut event = AsyncEvent::default();
        (nix::unistd::read(&self.reader, event.as_mut_bytes()) == Ok(size_of_val(&event))).then_some(event)
    }
}

/// Where one object's asynchronous events go. As in the kernel, those that are unread go with the object,
/// since its user handle may come to name another.
pub(super) struct Listener {
    events: Option<Arc<AsyncEvents>>,
    pub(super) user_handle: u64,
    /// A bit for each type of event that it has told. Objects of other kinds may have the same user handle.
    told: Cell<u32>,
}

impl Listener {
    /// For an object whose events go nowhere.
    pub(super) fn deaf() -> Self {
        Self { events: None, user_handle: 0, told: Cell::new(0) }
    }

    pub(super) fn tell(&self, event_type: u32) {
        if let Some(events) = &self.events {
            self.told.update(|told| told | 1 << event_type);
            events.push(&AsyncEvent { element: self.user_handle, event_type, reserved: 0 });
        }
    }

    /// Tells an event of the port or the device, which no object takes with it.
    pub(super) fn tell_for_good(self, event_type: u32) {
        self.tell(event_type);
        self.told.set(0);
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let told = self.told.get();
        let Some(events) = self.events.as_ref().filter(|_| told != 0) else { return };
        let is_foreign =
            |event: &AsyncEvent| event.element != self.user_handle || told & 1 << event.event_type == 0;
        let kept: Vec<_> = std::iter::from_fn(|| events.pop()).filter(is_foreign).collect();
        kept.iter().for_each(|event| events.push(event));
    }
}

/// The device's end of a completion channel. A queue has one unread event at most.
pub(super) struct Channel(UnixStream);

impl Channel {
    pub(super) fn tell(&self, user_handle: u64) {
        let _ =
            send(self.0.as_raw_fd(), user_handle.as_bytes(), MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL);
    }

    pub(super) fn close(&self) {
        let _ = self.0.shutdown(std::net::Shutdown::Both);
    }

    fn is_closed(&self) -> bool {
        wait_readable(self.0.as_fd(), Duration::ZERO).unwrap_or(true)
    }
}

/// The completion channels, by the program's descriptor.
pub(super) type Channels = HashMap<u32, Arc<Channel>>;

impl Context {
    pub(super) fn alloc_async_events(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        // Where the user's quota of pipe memory is used up, the default size has to do.
        let _ = fcntl(&writer, FcntlArg::F_SETPIPE_SZ(ASYNC_BYTES));
        let theirs = reader.try_clone()?;
        call.created(alloc_async_event::FD_HANDLE, theirs.as_raw_fd() as u32)?;
        let _ = theirs.into_raw_fd();
        self.async_events.get_or_insert_with(|| Arc::new(AsyncEvents { writer, reader }));
        Ok(())
    }

    pub(super) fn listener(&self, user_handle: u64) -> Listener {
        Listener { events: self.async_events.clone(), user_handle, told: Cell::new(0) }
    }

    pub(super) fn create_channel(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        self.channels.retain(|_, channel| Arc::strong_count(channel) > 1 || !channel.is_closed());
        let (theirs, ours) = UnixStream::pair()?;
        call.output(invoke_write::CORE_OUT, &(theirs.as_raw_fd() as u32))?;
        self.channels.insert(theirs.into_raw_fd() as u32, Arc::new(Channel(ours)));
        Ok(())
    }

    pub(super) fn channel(&self, fd: u32) -> io::Result<Arc<Channel>> {
        self.channels.get(&fd).cloned().map_or(errno(libc::EBADF), Ok)
    }
}
