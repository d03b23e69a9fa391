//! Asynchronous events: what the device reports outside completions.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use std::{fmt, io};

use bareverbs_uverbs::wait_readable;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::work::Owner;
use crate::{Device, Result, lock};

/// Beyond this many, the oldest events that were set aside and that nobody reads are dropped.
const MAX_SET_ASIDE: usize = 4096;

bareverbs_uverbs::coded_enums! {
    /// What has happened.
    EventKind {
        /// A completion queue has overrun, or cannot be written.
        CompletionQueueError = 0 "completion queue error",
        QueuePairFatal = 1 "fatal queue pair error",
        /// The peer sent a request that is impossible. The queue pair has failed.
        InvalidRequest = 2 "invalid request from the peer",
        /// The peer reached for memory that is closed to it. The queue pair has failed.
        AccessViolation = 3 "access violation by the peer",
        CommunicationEstablished = 4 "communication established",
        SendQueueDrained = 5 "send queue drained",
        PathMigrated = 6 "path migrated",
        PathMigrationError = 7 "path migration error",
        /// The device has failed or been removed. Nothing will complete any more.
        DeviceFatal = 8 "fatal device error",
        PortActive = 9 "port active",
        PortDown = 10 "port down",
        LidChanged = 11 "LID changed",
        PartitionKeyChanged = 12 "P_Key table changed",
        SubnetManagerChanged = 13 "subnet manager changed",
        SharedReceiveQueueError = 14 "shared receive queue error",
        SharedReceiveQueueLimit = 15 "shared receive queue limit reached",
        LastRequestReached = 16 "last WQE reached",
        ClientReregister = 17 "client reregistration",
        GidChanged = 18 "GID table changed",
        /// An event that this release does not know.
        Other = 255 "unknown event",
    }
}

/// An asynchronous event.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// What has happened.
    pub kind: EventKind,
    /// The port, if it concerns one.
    pub port: Option<u8>,
    /// The queue pair's number, if it concerns one.
    pub qp_number: Option<u32>,
    /// The tag of the queue pair, completion queue or shared receive queue, if it concerns one.
    pub tag: Option<u64>,
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.port, self.qp_number) {
            (Some(port), _) => write!(f, "{} on port {port}", self.kind),
            (_, Some(number)) => write!(f, "{} on queue pair {number:#x}", self.kind),
            _ => self.kind.fmt(f),
        }
    }
}

/// The kernel's events, behind those that the library came across while it waited for one of its own.
pub(super) struct Inbox {
    set_aside: Mutex<VecDeque<Event>>,
    /// Readable while any is set aside.
    any_set_aside: EventFd,
    /// Readable while that or the kernel's descriptor is.
    either: Epoll,
}

impl Inbox {
    pub(super) fn new(kernel: BorrowedFd<'_>) -> io::Result<Self> {
        let any_set_aside = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let either = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for fd in [kernel, any_set_aside.as_fd()] {
            either.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        }
        Ok(Self { set_aside: Mutex::default(), any_set_aside, either })
    }
}

impl Device {
    /// Takes the adapter's next event, waiting at most `timeout`. Each event goes to one caller.
    pub fn next_event(&self, timeout: Duration) -> Result<Option<Event>> {
        let start = Instant::now();
        loop {
            if let Some(event) = self.take_event()? {
                return Ok(Some(event));
            }
            if !wait_readable(self.event_fd(), timeout.saturating_sub(start.elapsed()))? {
                return Ok(None);
            }
        }
    }

    /// A descriptor that is readable while an event waits, for an event loop of your own.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.adapter.inbox.either.0.as_fd()
    }

    fn take_event(&self) -> Result<Option<Event>> {
        self.uverbs().check_process("read an asynchronous event")?;
        let inbox = &self.adapter.inbox;
        let mut set_aside = lock(&inbox.set_aside);
        let Some(event) = set_aside.pop_front() else { return self.read_event() };
        if set_aside.is_empty() {
            inbox.any_set_aside.read().map_err(io::Error::from)?;
        }
        Ok(Some(event))
    }

    fn read_event(&self) -> Result<Option<Event>> {
        Ok(self.uverbs().take_async_event()?.map(|event| self.describe(event.event_type, event.element)))
    }

    /// Waits until a failed queue pair takes no more from its shared receive queue, or `timeout` has passed.
    /// Other events stay for [`next_event`](Self::next_event).
    pub(crate) fn await_last_wqe(&self, owner: &Owner, timeout: Duration) -> Result<()> {
        // Another thread may read the event, and that wakes nobody.
        const NAP: Duration = Duration::from_millis(1);
        let (start, inbox) = (Instant::now(), &self.adapter.inbox);
        while !owner.last_wqe_reached.load(Ordering::Acquire) && start.elapsed() < timeout {
            wait_readable(self.uverbs().async_event_fd(), NAP)?;
            let mut set_aside = lock(&inbox.set_aside);
            let is_ours = |event: &Event| {
                event.kind == EventKind::LastRequestReached && event.qp_number == Some(owner.number)
            };
            if let Some(event) = self.read_event()?.filter(|event| !is_ours(event)) {
                if set_aside.len() == MAX_SET_ASIDE {
                    set_aside.pop_front();
                }
                set_aside.push_back(event);
                inbox.any_set_aside.write(1).map_err(io::Error::from)?;
            }
        }
        Ok(())
    }

    fn describe(&self, code: u32, element: u64) -> Event {
        use EventKind::*;
        let kind = code.try_into().ok().and_then(EventKind::from_code).unwrap_or(Other);
        let event = Event { kind, port: None, qp_number: None, tag: None };
        match kind {
            DeviceFatal | Other => event,
            CompletionQueueError | SharedReceiveQueueError | SharedReceiveQueueLimit => {
                Event { tag: Some(element), ..event }
            }
            PortActive | PortDown | LidChanged | PartitionKeyChanged | SubnetManagerChanged
            | ClientReregister | GidChanged => Event { port: Some(element as u8), ..event },
            QueuePairFatal
            | InvalidRequest
            | AccessViolation
            | CommunicationEstablished
            | SendQueueDrained
            | PathMigrated
            | PathMigrationError
            | LastRequestReached => {
                let owner = self.adapter.registry.owner(element as u16);
                if let Some(owner) = owner.as_ref().filter(|_| kind == LastRequestReached) {
                    owner.last_wqe_reached.store(true, Ordering::Release);
                }
                Event {
                    qp_number: owner.as_ref().map(|owner| owner.number),
                    tag: owner.map(|owner| owner.tag),
                    ..event
                }
            }
        }
    }
}
