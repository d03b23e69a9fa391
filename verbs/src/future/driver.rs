//! What watches the engine's descriptor while every future sleeps.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

use bareverbs_uverbs::Process;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::state::Shared;
use crate::{Error, ErrorKind, Result};

/// Stops its thread or its task when it is dropped.
pub(super) enum Driver {
    Thread {
        stop: Arc<EventFd>,
        thread: Option<JoinHandle<()>>,
        process: Process,
    },
    #[cfg(feature = "tokio")]
    Tokio(tokio::task::AbortHandle),
}

/// A driver's hold on its reactor. However the driver ends, no future is left to wait for ever.
struct Duty(Weak<Shared>);

impl Duty {
    /// Arms the engine and hands its events out. Returns whether there may be more, or nothing once it is over.
    fn turn(&self) -> Option<bool> {
        self.0.upgrade()?.with(|state| {
            let armed = state.engine.arm();
            let has_more = state.turn();
            armed.map_err(|error| state.fail(error)).ok().map(|()| has_more)
        })
    }
}

impl Drop for Duty {
    fn drop(&mut self) {
        if let Some(shared) = self.0.upgrade() {
            shared.with(|state| {
                state.fail(Error::new(ErrorKind::System, "the reactor's thread or runtime has stopped"))
            });
        }
    }
}

fn descriptor(shared: &Shared) -> io::Result<OwnedFd> {
    shared.with(|state| state.engine.as_fd().try_clone_to_owned())
}

impl Driver {
    pub(super) fn thread(shared: &Arc<Shared>) -> Result<Self> {
        let stop = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC).map_err(io::Error::from)?);
        let (duty, engine, stopped) = (Duty(Arc::downgrade(shared)), descriptor(shared)?, Arc::clone(&stop));
        let thread = thread::Builder::new().name("bareverbs-react".into()).spawn(move || {
            while let Some(has_more) = duty.turn() {
                let mut fds = [engine.as_fd(), stopped.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
                if !has_more && poll(&mut fds, PollTimeout::NONE).is_err_and(|errno| errno != Errno::EINTR) {
                    return;
                }
            }
        })?;
        Ok(Self::Thread { stop, thread: Some(thread), process: Process::current() })
    }

    #[cfg(feature = "tokio")]
    pub(super) fn tokio(shared: &Arc<Shared>) -> Result<Self> {
        use tokio::io::{Interest, unix::AsyncFd};

        let runtime = tokio::runtime::Handle::try_current().map_err(Error::invalid)?;
        let (duty, engine) = (Duty(Arc::downgrade(shared)), descriptor(shared)?);
        // SAFETY: an owned descriptor stays open and the same for as long as it is held.
        let engine = unsafe { AsyncFd::register_with_interest(engine, Interest::READABLE) }
            .map_err(io::Error::from)?;
        let task = runtime.spawn(async move {
            while let Some(has_more) = duty.turn() {
                if has_more {
                    tokio::task::yield_now().await;
                } else if engine.readable().await.map(|mut ready| ready.clear_ready()).is_err() {
                    return;
                }
            }
        });
        Ok(Self::Tokio(task.abort_handle()))
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        match self {
            // A forked child has no such thread.
            Self::Thread { thread, process, .. } if !process.is_current() => std::mem::forget(thread.take()),
            Self::Thread { stop, thread, .. } => {
                // The thread itself may have been the reactor's last user.
                let other = thread.take().filter(|thread| thread.thread().id() != thread::current().id());
                if let (Ok(_), Some(thread)) = (stop.write(1), other) {
                    let _ = thread.join();
                }
            }
            #[cfg(feature = "tokio")]
            Self::Tokio(task) => task.abort(),
        }
    }
}
