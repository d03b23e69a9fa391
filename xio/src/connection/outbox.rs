//! One lane's outgoing messages, from when they are submitted until the peer acknowledges them.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use crate::context::Core;
use crate::link::{Draft, Link, LoanKey};
use crate::wire::{Kind, Volume, flag};
use crate::{Data, Message, Result};

/// A message that the peer has not acknowledged.
pub(super) struct Outgoing {
    pub(super) serial: u64,
    pub(super) kind: Kind,
    pub(super) bytes: u32,
    /// How many replies it will bring: a receipt, a response, both or neither.
    pub(super) replies: u8,
    /// A response. The message of a call is in the table of calls.
    pub(super) message: Option<Message>,
    pub(super) loan: Option<LoanKey>,
}

impl Outgoing {
    /// Writes the announcement of a loan, or a reply that has no message. Returns whether it could.
    #[inline(never)]
    pub(super) fn write_without_data(&self, draft: &mut Draft, link: &mut Link, core: &Core) -> Result<bool> {
        let Some(key) = self.loan else {
            return Ok(draft.record((self.kind, 0, self.serial), &[], 0).is_some());
        };
        let loan = link.lender.open(key, &mut link.qp)?;
        let Some(extents) = loan.extents().map(IntoBytes::as_bytes) else { return Ok(false) };
        let label = (self.kind, self.flags(&loan.message), self.serial);
        let place = draft.record(label, loan.message.header(), extents.len());
        core.counters().rendezvous_sent.add(place.is_some().into());
        Ok(place.map(|place| place.copy_from_slice(extents)).is_some())
    }

    #[inline(always)]
    pub(super) fn flags(&self, message: &Message) -> u8 {
        let body = message.body();
        let holds_buffers = || body.entries.iter().any(|entry| !matches!(entry.data, Data::Bytes(_)));
        // A request's acknowledgement comes with its response, and a plain response's with the next request.
        let is_prompt = self.loan.is_some()
            || self.kind == Kind::OneWay
            || self.kind == Kind::Response && (body.wants_notice || holds_buffers());
        let set = |flag, on: bool| if on { flag } else { 0 };
        set(flag::RECEIPT, body.wants_receipt && self.kind != Kind::Response)
            | set(flag::RENDEZVOUS, self.loan.is_some())
            | set(flag::PROMPT, is_prompt)
    }
}

/// One lane's messages in order: first those in flight, and then those that wait.
#[derive(Default)]
pub(super) struct Outbox {
    pub(super) queue: VecDeque<Outgoing>,
    pub(super) in_flight: usize,
    /// Running totals, each within the one before.
    pub(super) sent: Volume,
    pub(super) acknowledged: Volume,
    pub(super) released: Volume,
}

impl Outbox {
    #[inline(always)]
    pub(super) fn push(&mut self, outgoing: Outgoing) {
        self.queue.push_back(outgoing);
    }

    #[inline]
    pub(super) fn has_waiting(&self) -> bool {
        self.in_flight < self.queue.len()
    }

    /// Removes a call that has not begun to go out. Returns whether it has.
    pub(super) fn withdraw(&mut self, serial: u64) -> bool {
        let index = self.queue.binary_search_by_key(&serial, |outgoing| outgoing.serial).ok();
        let index = index.filter(|&index| index >= self.in_flight && self.queue[index].loan.is_none());
        index.and_then(|index| self.queue.remove(index)).is_some()
    }

    /// Ends a loan, and returns its message's place if it is still here.
    pub(super) fn with_loan(&mut self, key: LoanKey) -> Option<&mut Outgoing> {
        let mut begun = self.queue.iter_mut().take(self.in_flight + 1);
        let outgoing = begun.find(|outgoing| outgoing.loan == Some(key))?;
        outgoing.loan = None;
        Some(outgoing)
    }
}
