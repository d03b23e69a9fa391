//! Filling frames with what is queued, as far as the peer's windows allow.

use std::collections::VecDeque;
use std::mem;

use zerocopy::IntoBytes;

use super::submit::too_large;
use super::{Connection, Control};
use crate::context::Core;
use crate::link::{Draft, Link, LoanKey};
use crate::message::gather;
use crate::wire::{Kind, Lane, Volume, WindowUpdate, flag};
use crate::{Data, Error, Message, Result, SendError};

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
    fn write_without_data(&self, draft: &mut Draft, link: &mut Link, core: &Core) -> Result<bool> {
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
    fn flags(&self, message: &Message) -> u8 {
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

impl Connection {
    /// Whether [`transmit`](Self::transmit) may have anything to do.
    #[inline(always)]
    pub(crate) fn has_work(&self, link: &Link) -> bool {
        self.has_waiting() | self.has_chores(link)
    }

    #[inline(always)]
    fn has_waiting(&self) -> bool {
        self.outboxes[Lane::Calls].has_waiting() | self.outboxes[Lane::Replies].has_waiting()
    }

    /// Whether anything but messages may be due. That is rare, and so tested without a branch.
    #[inline(always)]
    fn has_chores(&self, link: &Link) -> bool {
        let Control { ping, pong, ack, window, ref cancels } = self.control;
        (ping | pong | ack | window | !cancels.is_empty())
            | (self.ledger.is_window_low.get() | self.closing.is_some())
            | (link.framing.owes_credits() | link.lender.has_work() | link.mover.has_work())
    }

    /// Takes it off the agenda, and queues the replies to the requests that the application has dropped.
    #[inline]
    pub(crate) fn take_turn(&mut self) {
        self.ledger.take_off_agenda();
        while let Some(serial) = self.ledger.take_abandoned() {
            self.submit_reply(Kind::Unanswered, serial);
        }
    }

    /// Posts all that can be posted now. An error means that the link is lost.
    #[inline(always)]
    pub(crate) fn transmit(&mut self, link: &mut Link, core: &mut Core) -> Result<()> {
        let has_chores = self.has_chores(link);
        if has_chores {
            link.lender.advance(&mut link.qp)?;
            link.mover.advance(&mut link.qp, core)?;
        }
        loop {
            let is_urgent = has_chores && (self.has_control_records() || link.framing.owes_credits());
            let has_control = is_urgent || self.control.ack;
            if !has_control && !self.has_waiting() {
                return Ok(());
            }
            let Some(mut draft) = link.framing.draft(&link.qp, is_urgent) else { return Ok(()) };
            if is_urgent {
                self.write_control(&mut draft);
            }
            self.write_messages(&mut draft, link, core)?;
            if draft.is_empty() && !has_control {
                link.framing.discard(draft);
                return Ok(());
            }
            self.control.ack = false;
            let acks = Lane::BOTH.map(|lane| self.inboxes[lane].take_acks());
            link.framing.send(&mut link.qp, draft, acks, self.closing.is_some())?;
            core.counters().frames_sent.add(1);
        }
    }

    #[inline(never)]
    fn has_control_records(&self) -> bool {
        let control = &self.control;
        control.ping | control.pong | !control.cancels.is_empty() | self.owes_window() | self.owes_finish()
    }

    /// The peer hears of releases once it has used half a window, and so always before it has to wait for them.
    #[inline]
    fn owes_window(&self) -> bool {
        let is_due = |lane| self.is_low(lane) && self.inboxes[lane].advertised != self.ledger.released(lane);
        self.control.window || is_due(Lane::Calls) || is_due(Lane::Replies)
    }

    #[inline(always)]
    pub(super) fn is_low(&self, lane: Lane) -> bool {
        self.inboxes[lane].arrived.since(self.inboxes[lane].advertised).fills(self.half_window)
    }

    #[inline]
    fn owes_finish(&self) -> bool {
        self.closing
            .as_ref()
            .is_some_and(|closing| !closing.finish_sent && !self.outboxes[Lane::Calls].has_waiting())
    }

    /// What does not fit stays due for the next frame.
    #[inline(never)]
    fn write_control(&mut self, draft: &mut Draft) {
        if self.owes_window()
            && let Some(place) = draft.record((Kind::Window, 0, 0), &[], size_of::<WindowUpdate>())
        {
            let released = Lane::BOTH.map(|lane| self.ledger.released(lane));
            place.copy_from_slice(WindowUpdate::new(released).as_bytes());
            Lane::BOTH.into_iter().for_each(|lane| self.inboxes[lane].advertised = released[lane]);
            self.ledger.is_window_low.set(Lane::BOTH.into_iter().any(|lane| self.is_low(lane)));
            self.control.window = false;
        }
        let mut write = |kind, serial| draft.record((kind, 0, serial), &[], 0).is_some();
        self.control.pong = self.control.pong && !write(Kind::Pong, 0);
        self.control.ping = self.control.ping && !write(Kind::Ping, 0);
        while self.control.cancels.pop_front_if(|serial| write(Kind::Cancel, *serial)).is_some() {}
        if self.owes_finish()
            && let Some(closing) = &mut self.closing
        {
            closing.finish_sent = write(Kind::Finish, 0);
        }
    }

    /// The lanes take turns.
    #[inline(always)]
    fn write_messages(&mut self, draft: &mut Draft, link: &mut Link, core: &mut Core) -> Result<()> {
        let [mut calls, mut replies] = Lane::BOTH.map(|lane| self.outboxes[lane].has_waiting());
        while calls | replies {
            replies = replies && self.write_next(Lane::Replies, draft, link, core)?;
            calls = calls && self.write_next(Lane::Calls, draft, link, core)?;
        }
        Ok(())
    }

    /// Returns whether the lane has moved on, and has more.
    #[inline(always)]
    fn write_next(
        &mut self,
        lane: Lane,
        draft: &mut Draft,
        link: &mut Link,
        core: &mut Core,
    ) -> Result<bool> {
        let outbox = &mut self.outboxes[lane];
        let next = &outbox.queue[outbox.in_flight];
        if !draft.takes_messages()
            || outbox.sent.since(outbox.released).fills(self.peer_window)
            || next.replies > 0 && self.replies_awaited >= self.peer_window.messages
        {
            return Ok(false);
        }
        let message = match lane {
            Lane::Calls => self.calls.get(next.serial).and_then(|call| call.message.as_ref()),
            Lane::Replies => next.message.as_ref(),
        };
        if let Some(message) = message {
            let data_len = next.bytes as usize - message.header().len();
            let inline_bytes = if message.body().wants_rendezvous { 0 } else { link.framing.inline_bytes };
            if data_len > inline_bytes.min(self.peer_max_message_bytes) {
                return Ok(self.lend_next(lane, link, core) && self.outboxes[lane].has_waiting());
            }
            let label = (next.kind, next.flags(message), next.serial);
            let Some(place) = draft.record(label, message.header(), data_len) else { return Ok(false) };
            gather(message.entries(), place);
        } else if !next.write_without_data(draft, link, core)? {
            return Ok(false);
        }
        outbox.in_flight += 1;
        outbox.sent = outbox.sent.plus(next.bytes);
        self.replies_awaited += u64::from(next.replies);
        core.counters().messages_sent.add(1);
        core.counters().bytes_sent.add(next.bytes.into());
        Ok(outbox.has_waiting())
    }

    /// Hands a lane's next message to the lender, or fails it. Returns false if it has to wait.
    #[inline(never)]
    fn lend_next(&mut self, lane: Lane, link: &mut Link, core: &mut Core) -> bool {
        let outbox = &mut self.outboxes[lane];
        let next = &mut outbox.queue[outbox.in_flight];
        let (place, is_with_link) = match self.calls.get(next.serial).filter(|_| lane == Lane::Calls) {
            Some(call) => (&mut call.message, &mut call.is_with_link),
            None => (&mut next.message, &mut false),
        };
        let Some(message) = place.take_if(|_| !link.lender.is_busy()) else { return false };
        let is_too_large = message.data_len() > self.peer_max_message_bytes;
        let lent = match is_too_large {
            true => Err((too_large(&message, self.peer_max_message_bytes), message)),
            false => link.lender.lend(&link.qp, (lane, next.serial), message, core),
        };
        match lent {
            Ok(key) => (next.loan, *is_with_link) = (Some(key), true),
            Err((error, message)) => {
                *place = Some(message);
                // The end of an earlier loan may free the memory that this one lacks.
                if !is_too_large && link.lender.has_loans() {
                    return false;
                }
                self.fail_next(lane, error, core);
            }
        }
        true
    }

    fn fail_next(&mut self, lane: Lane, error: Error, core: &mut Core) {
        let outbox = &mut self.outboxes[lane];
        let next = &mut outbox.queue[outbox.in_flight];
        let serial = next.serial;
        if lane == Lane::Replies {
            (next.kind, next.bytes) = (Kind::Unanswered, 0);
            core.fail(self.ledger.id, serial, true, SendError { error, message: next.message.take() });
        } else {
            outbox.withdraw(serial);
            self.drop_call(serial, error, core);
        }
    }

    /// Lets go of the oldest `count` messages of a lane, which the peer has delivered.
    #[inline(always)]
    pub(super) fn acknowledge(
        &mut self,
        lane: Lane,
        count: u64,
        link: &mut Link,
        core: &mut Core,
    ) -> Result<()> {
        let in_flight = self.outboxes[lane].in_flight;
        if count > in_flight as u64 {
            return Err(Error::protocol(format_args!(
                "{count} messages are acknowledged, of {in_flight} in flight"
            )));
        }
        for _ in 0..count {
            let outbox = &mut self.outboxes[lane];
            let Some(Outgoing { serial, bytes, message, loan, .. }) = outbox.queue.pop_front() else { break };
            outbox.in_flight -= 1;
            outbox.acknowledged = outbox.acknowledged.plus(bytes);
            if lane == Lane::Replies {
                self.replies_owed -= 1;
                if let Some(message) = message {
                    core.sent(self.ledger.id, message);
                }
            } else if let Some(call) = self.calls.get(serial) {
                call.awaits_ack = false;
                if call.is_finished() {
                    self.settle(serial, core);
                }
            }
            if let Some(key) = loan {
                self.recall(key, link, core);
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn recall(&mut self, key: LoanKey, link: &mut Link, core: &mut Core) {
        if let Some(loan) = link.lender.recall(key) {
            self.end_loan(loan, core);
        }
    }

    /// Queues again what an old link had in flight, but for calls that the application no longer wants.
    pub(super) fn rewind(&mut self, core: &mut Core) {
        for outbox in &mut self.outboxes {
            let in_flight = mem::take(&mut outbox.in_flight);
            let replies: u64 =
                outbox.queue.range(..in_flight).map(|outgoing| u64::from(outgoing.replies)).sum();
            self.replies_awaited -= replies;
            outbox.sent = outbox.acknowledged;
            core.counters().messages_replayed.add(in_flight as u64);
        }
        self.control.cancels.clear();
        for serial in self.calls.serials(|call| call.wants_cancel || call.is_reported) {
            if self.outboxes[Lane::Calls].withdraw(serial) {
                self.drop_call(serial, crate::ErrorKind::Cancelled.into(), core);
            } else if self.calls.get(serial).is_some_and(|call| call.awaits_response) {
                self.control.cancels.push_back(serial);
            }
        }
    }
}
