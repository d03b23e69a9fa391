//! A link is one queue pair, and what lives and dies with it: frames, credits, windows and reads.
//!
//! A connection outlives its links. Whatever must survive a reconnect belongs to the connection.

mod framing;
mod lender;
mod mover;

use std::rc::Rc;
use std::time::Instant;

use bareverbs::{Completion, CompletionQueue, QpOptions, QueuePair, cm};
pub(crate) use framing::{Draft, Frame, Framing};
pub(crate) use lender::{Lender, Loan, LoanKey};
pub(crate) use mover::{Mover, Task, Transfer};
use slotmap::Key;

use crate::context::Core;
use crate::wire::{Kind, Terms};
use crate::{ConnectionId, Result, Server};

slotmap::new_key_type! {
    pub(crate) struct LinkKey;
}

pub(crate) const SEND_DEPTH: u32 = 96;
/// Places in the send queue that only credits and other control records may take.
const RESERVED_SENDS: u32 = 8;
/// The largest frame that is copied into its work request.
pub(crate) const INLINE_BYTES: usize = 104;

/// The ids of work requests. A frame's id is its ordinal, which never gets this high.
mod work {
    pub(super) const BIND: u64 = u64::MAX;
    pub(super) const INVALIDATE: u64 = u64::MAX - 1;
    pub(super) const TRANSFER: u64 = u64::MAX - 2;
}

/// Whether the send queue has room for anything but control records.
///
/// The peer's credits say nothing about that: its answer can arrive before our own completion does.
#[inline]
fn has_room(qp: &QueuePair) -> bool {
    qp.send_room() > RESERVED_SENDS
}

/// What a link is for at the moment.
pub(crate) enum Phase {
    /// A client's, until it is welcomed.
    Opening(ConnectionId),
    /// A server's, until the client's hello.
    AwaitingHello(Box<Server>),
    /// A server's, until the application has decided on the session.
    Screening(Box<Terms>),
    Carrying(ConnectionId),
    /// It stays only until its last frame has gone.
    Lingering,
}

/// What a completion of the send queue means to the connection.
pub(crate) enum Outcome {
    /// The send queue has more room.
    Room,
    Returned(Loan),
    /// A step of a transfer has completed. With the last comes the transfer.
    Moved(Option<Transfer>),
}

pub(crate) struct Link {
    /// First, so that the device has stopped before any window closes.
    pub(crate) qp: QueuePair,
    pub(crate) manager: Option<cm::Link>,
    pub(crate) phase: Phase,
    /// When any phase but `Carrying` is given up.
    pub(crate) deadline: Instant,
    pub(crate) framing: Framing,
    pub(crate) lender: Lender,
    pub(crate) mover: Mover,
}

impl Link {
    /// Creates the queue pair, and posts its receives.
    pub(crate) fn new(
        core: &Core,
        cq: &CompletionQueue,
        key: LinkKey,
        phase: Phase,
        deadline: Instant,
    ) -> Result<Self> {
        let has_windows = core.has_windows;
        let device = if has_windows { core.device.clone() } else { core.device.with_new_domain()? };
        let options = QpOptions::new()
            .send_depth(SEND_DEPTH)
            .receive_depth(core.options.receive_depth.into())
            .inline_bytes(INLINE_BYTES as u32)
            .access(bareverbs::Access::READ | bareverbs::Access::WRITE)
            .windows(has_windows)
            .tag(key.data().as_ffi());
        let mut qp = device.queue_pair(cq, &options)?;
        let (framing, reserve) = Framing::new(&mut qp, core.greeting, core.options.spare_buffers)?;
        let (lender, mover) = (Lender::new(has_windows), Mover::new(has_windows, reserve));
        Ok(Self { qp, manager: None, phase, deadline, framing, lender, mover })
    }

    /// Takes the frame out of a receive's completion. An error means that the link is lost.
    #[inline(always)]
    pub(crate) fn receive(&mut self, mut done: Completion, core: &Core) -> Result<Rc<Frame>> {
        done.check()?;
        self.framing.received(&mut self.qp, &mut done, core)
    }

    /// Takes back what a request of the send queue was posted with. An error means that the link is lost.
    #[inline]
    pub(crate) fn complete(&mut self, mut done: Completion, core: &Core) -> Result<Outcome> {
        if done.id() == work::TRANSFER {
            return self.mover.completed(&mut done, core).map(Outcome::Moved);
        }
        done.check()?;
        match done.id() {
            work::BIND => {}
            work::INVALIDATE => {
                return Ok(self.lender.invalidated().map_or(Outcome::Room, Outcome::Returned));
            }
            _ => self.framing.sent(&mut done),
        }
        Ok(Outcome::Room)
    }

    /// Sends a frame of one record outside any connection's traffic, with as much of `data` as there is room for.
    pub(crate) fn send_alone(&mut self, kind: Kind, serial: u64, header: &[u8], data: &[u8]) -> Result<()> {
        let Some(mut draft) = self.framing.draft(&self.qp, true) else {
            return Err(crate::Error::protocol("the peer has granted no credit"));
        };
        let data = &data[..data.len().min(draft.data_room(header.len()))];
        if let Some(place) = draft.record((kind, 0, serial), header, data.len()) {
            place.copy_from_slice(data);
        }
        self.framing.send(&mut self.qp, draft, [0; 2], true)
    }

    /// Whether the device or the peer may be using the memory of any message.
    pub(crate) fn holds_messages(&self) -> bool {
        self.lender.has_loans() || !self.mover.is_idle()
    }

    /// Stops the device, and returns every message that it or the peer could reach.
    pub(crate) fn stop(&mut self, cq: &mut CompletionQueue, core: &Core) -> (Vec<Loan>, Vec<Transfer>) {
        // If the kernel refuses, the buffers in flight stay behind, and their messages come back without them.
        let completions = self.qp.reset(cq).unwrap_or_default();
        let transfers =
            completions.into_iter().filter(|done| !done.is_receive() && done.id() == work::TRANSFER);
        (self.lender.close(), self.mover.abandon(transfers, core))
    }
}
