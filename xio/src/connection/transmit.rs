//! Filling frames with what is queued, as far as the peer's windows allow.

use std::mem;

use zerocopy::IntoBytes;

use super::outbox::Outgoing;
use super::submit::too_large;
use super::{Connection, Control, Inbox};
use crate::context::Core;
use crate::link::{Draft, INLINE_BYTES, Link, LoanKey};
use crate::message::gather;
use crate::wire::{FRAME_HEADER_BYTES, Kind, Lane, WindowUpdate, record_len, write_record};
use crate::{Error, Message, Result, SendError};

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
        self.send_frames(link, core)?;
        link.framing.repost(&mut link.qp)
    }

    #[inline(always)]
    fn send_frames(&mut self, link: &mut Link, core: &mut Core) -> Result<()> {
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
            link.framing.send(&mut link.qp, draft, self.acks(), self.closing.is_some())?;
            self.note_frame_sent(core);
        }
    }

    /// Posts a message that fits its work request and has nothing to wait for, so that its bookkeeping can follow
    /// while it travels. Returns whether it has; if not, nothing has changed.
    #[inline(always)]
    pub(super) fn send_ahead(
        &mut self,
        lane: Lane,
        next: &Outgoing,
        message: &Message,
        link: &mut Link,
    ) -> bool {
        let (header, mut frame) = (message.header(), [0; INLINE_BYTES]);
        let data_len = next.bytes as usize - header.len();
        let len = FRAME_HEADER_BYTES + record_len(header.len(), data_len);
        let is_inline = len <= INLINE_BYTES && data_len <= link.framing.inline_bytes;
        if !is_inline || message.body().wants_rendezvous || self.has_waiting() || self.closing.is_some() {
            return false;
        }
        if !self.has_window_for(lane, next) || !link.framing.is_open(&link.qp) {
            return false;
        }
        let label = (next.kind, next.flags(message), next.serial);
        gather(message.entries(), write_record(&mut frame[FRAME_HEADER_BYTES..len], label, header, data_len));
        link.framing.send_inline(&mut link.qp, &mut frame[..len], self.acks(), false).is_ok()
    }

    /// Adds a message to its lane, which has been [sent ahead](Self::send_ahead) or is to wait.
    #[inline(always)]
    pub(super) fn queue(&mut self, lane: Lane, next: Outgoing, is_sent: bool, core: &Core) {
        let (bytes, replies) = (next.bytes, next.replies);
        self.outboxes[lane].push(next);
        if is_sent {
            self.note_message_sent(lane, bytes, replies, core);
            self.note_frame_sent(core);
        }
    }

    #[inline(always)]
    fn has_window_for(&self, lane: Lane, next: &Outgoing) -> bool {
        let outbox = &self.outboxes[lane];
        !outbox.sent.since(outbox.released).fills(self.peer_window)
            && (lane == Lane::Replies
                || next.replies == 0
                || self.replies_awaited < self.peer_window.messages)
    }

    #[inline(always)]
    fn acks(&self) -> [u16; 2] {
        Lane::BOTH.map(|lane| self.inboxes[lane].acks())
    }

    #[inline(always)]
    fn note_message_sent(&mut self, lane: Lane, bytes: u32, replies: u8, core: &Core) {
        let outbox = &mut self.outboxes[lane];
        outbox.in_flight += 1;
        outbox.sent = outbox.sent.plus(bytes);
        self.replies_awaited += u64::from(replies);
        core.counters().messages_sent.add(1);
        core.counters().bytes_sent.add(bytes.into());
    }

    #[inline(always)]
    fn note_frame_sent(&mut self, core: &Core) {
        self.control.ack = false;
        self.inboxes.iter_mut().for_each(Inbox::note_acks_sent);
        core.counters().frames_sent.add(1);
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
        let outbox = &self.outboxes[lane];
        let next = &outbox.queue[outbox.in_flight];
        if !draft.takes_messages() || !self.has_window_for(lane, next) {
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
        self.note_message_sent(lane, next.bytes, next.replies, core);
        Ok(self.outboxes[lane].has_waiting())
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
