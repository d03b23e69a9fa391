//! Asynchronous events: what the device reports outside completions.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use bareverbs_uverbs::wait_readable;

use crate::{Device, Result};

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
    /// The tag of the queue pair or completion queue, if it concerns one.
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

impl Device {
    /// Takes the adapter's next event, waiting at most `timeout`. Each event goes to one caller.
    pub fn next_event(&self, timeout: Duration) -> Result<Option<Event>> {
        let start = Instant::now();
        loop {
            if let Some(event) = self.uverbs().take_async_event()? {
                return Ok(Some(self.describe(event.event_type, event.element)));
            }
            if !wait_readable(self.event_fd(), timeout.saturating_sub(start.elapsed()))? {
                return Ok(None);
            }
        }
    }

    /// A descriptor that is readable while an event waits, for an event loop of your own.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.uverbs().async_event_fd()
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
                Event {
                    qp_number: owner.as_ref().map(|owner| owner.number),
                    tag: owner.map(|owner| owner.tag),
                    ..event
                }
            }
        }
    }
}
