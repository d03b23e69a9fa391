//! Everything that no doorbell sets off: arriving packets, room on a link, and timers.

use std::time::{Duration, Instant};

use bareverbs_uverbs::QpState;

use super::link::SLOTS;
use super::pacing::BATCH_PACKETS;
use super::packet::{Header, Kind, MAX_PAYLOAD, flag};
use super::qp::Qp;
use super::reply::Reply;
use super::{Core, Engine, Host, Link, LinkId, MAX_LOAN_BYTES, Receives};

/// How many packets one link may deliver before the others, and the caller, get their turn.
const PACKETS_PER_TURN: usize = 64;
/// How many turns the loopback link gets from one doorbell.
const TURNS_TO_DRAIN: usize = 64;
/// Receives have no doorbell, so a failed queue pair's record is looked at this often.
const FLUSH_INTERVAL: Duration = Duration::from_millis(5);

/// When the engine next needs a call of [`Engine::progress`], if no packet and no doorbell comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pending {
    /// Never.
    Nothing,
    /// At this time.
    At(Instant),
    /// At once.
    Now,
}

impl<H: Host> Engine<H> {
    /// Does a bounded share of all the work that there is. Returns whether there was any.
    pub fn progress(&mut self) -> bool {
        let mut worked = self.run_timers() | self.follow_records();
        for index in 0..self.core.links.all.len() {
            worked |= self.serve_link(index);
        }
        worked
    }

    /// When [`progress`](Self::progress) is next needed.
    #[inline]
    pub fn pending(&self) -> Pending {
        let loopback = &self.core.links.all[0];
        if !self.core.watched.is_empty()
            || loopback.has_packet() && !loopback.is_corrupt
            || !loopback.awaited.is_empty()
            || !loopback.blocked.is_empty()
        {
            return Pending::Now;
        }
        self.core.next_timer.map_or(Pending::Nothing, Pending::At)
    }

    /// [`progress`](Self::progress) for a caller that comes back at once. It reads no clock, and only now and then
    /// the acknowledgements that do not ride on packets.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        let mut worked = self.core.starved.len() | self.core.watched.len() != 0 && self.follow_records();
        // Most programs never use the loopback link, which comes first.
        let mut index = usize::from(self.core.links.all[0].packets_sent() == 0);
        while let Some(link) = self.core.links.all.get_mut(index) {
            if let due @ 1.. = link.packets_due() {
                worked = true;
                self.take_packets(index, due);
                self.serve_waiters(index);
            } else if link.is_waiting() && link.pacing.is_due() {
                worked |= self.serve_link(index);
            }
            index += 1;
        }
        worked
    }

    /// Looks at the doorbell records of which no doorbell tells.
    #[inline(never)]
    fn follow_records(&mut self) -> bool {
        let mut worked = !self.core.starved.is_empty() && self.announce_receives();
        for index in 0..self.core.watched.len() {
            worked |=
                self.qps.get_mut(self.core.watched[index]).is_some_and(|qp| qp.follow_record(&mut self.core));
        }
        worked
    }

    #[inline(always)]
    pub(super) fn run_loopback(&mut self) {
        if self.core.links.all[0].has_packet() {
            self.drain(0);
        }
    }

    #[inline(never)]
    fn drain(&mut self, index: usize) {
        let mut turns = 0;
        while turns < TURNS_TO_DRAIN && self.serve_link(index) {
            turns += 1;
        }
    }

    /// Gives a link one turn at everything. Returns whether there was anything.
    #[inline(never)]
    fn serve_link(&mut self, index: usize) -> bool {
        let counts = |link: &Link| (link.packets_sent(), link.packets_received(), link.acknowledged);
        let link = &self.core.links.all[index];
        let before = counts(link);
        // It counts only once every packet that is there by now has been handled, since those may hold refusals.
        let standing = (link.acknowledged != link.packets_sent()).then(|| link.outgoing.acknowledged());
        if (!link.has_packet() || self.take_packets(index, PACKETS_PER_TURN))
            && let Some(standing) = standing
            && self.core.links.all[index].note_acknowledgement(standing)
        {
            self.serve_acknowledged(index);
        }
        self.serve_waiters(index);
        counts(&self.core.links.all[index]) != before
    }

    /// Handles up to `due` packets. Returns whether there were fewer.
    ///
    /// A look at the next slot can cost a crossing, so a turn for one packet is longer only if more is to come.
    #[inline(always)]
    fn take_packets(&mut self, index: usize, due: usize) -> bool {
        let (mut link, mut left, header) = (&mut self.core.links.all[index], due, &mut Header::default());
        let mut is_single = due == 1;
        while left > 0
            && let Some((payload, acknowledged)) = link.take_packet(header)
        {
            if std::mem::take(&mut is_single)
                && (header.has(flag::BURST) || header.kind == Kind::Hello.code())
            {
                left = BATCH_PACKETS / 2;
            }
            if link.note_acknowledgement(acknowledged) {
                self.serve_acknowledged(index);
            }
            // SAFETY: the producer leaves the payload alone until it has been published as consumed, and no
            // link is closed while a packet is handled.
            let payload = unsafe { payload.as_ref() };
            let qp = self.qps.get_mut(header.destination);
            left -= match qp.and_then(|qp| qp.take_express(&mut self.core, header, payload)) {
                Some(()) => 1,
                None => self.deliver(index, header, payload).min(left),
            };
            link = &mut self.core.links.all[index];
            link.finish_packets();
        }
        link.publish_progress();
        link.gathering.follow(header);
        left > 0 && !link.is_corrupt
    }

    /// Returns how many short packets the work stands for.
    #[inline(never)]
    fn deliver(&mut self, index: usize, header: &Header, payload: &[u8]) -> usize {
        let (link, core) = (self.core.links.all[index].id, &mut self.core);
        let number = core.management_qp.filter(|_| header.destination == 1).unwrap_or(header.destination);
        match (Kind::from_code(header.kind), self.qps.get_mut(number)) {
            (Some(Kind::Request), Some(qp)) => qp.take_request(core, link, header, payload),
            (Some(Kind::Request), None) => core.refuse_packet(link, header, Kind::NoAnswer, 0),
            (Some(Kind::Hello), Some(qp)) => qp.take_hello(core, link, header, payload),
            (Some(Kind::Datagram), Some(qp)) => qp.take_datagram(core, header, payload),
            (Some(kind), Some(qp)) if qp.requester.link == Some(link) => {
                qp.take_answer(core, link, kind, header, payload)
            }
            _ => {}
        }
        // A producer of large packets is waiting for their room.
        if payload.len() > MAX_PAYLOAD / 2 {
            core.links.all[index].publish_progress();
        }
        let lent_bytes = if header.has(flag::LENT) { MAX_LOAN_BYTES.min(header.total as usize) } else { 0 };
        1 + lent_bytes * PACKETS_PER_TURN / MAX_LOAN_BYTES
    }

    /// Gives their turns to the queue pairs whose requests have been acknowledged.
    #[inline(never)]
    fn serve_acknowledged(&mut self, index: usize) {
        let (acknowledged, mut last) = (self.core.links.all[index].acknowledged, None);
        while let Some((_, number)) =
            self.core.links.all[index].awaited.pop_front_if(|(end, _)| *end <= acknowledged)
        {
            if last.replace(number) != Some(number)
                && let Some(qp) = self.qps.get_mut(number)
            {
                qp.retire(&mut self.core);
                qp.transmit(&mut self.core);
            }
        }
    }

    /// Sends what has been waiting for room.
    #[inline(always)]
    fn serve_waiters(&mut self, index: usize) {
        let link = &self.core.links.all[index];
        if link.replies.len() | link.blocked.len() != 0 {
            self.send_replies(index);
            self.unblock(index);
        }
    }

    /// Gives the queue pairs that wait for room their turns, until one finds none.
    #[inline(never)]
    fn unblock(&mut self, index: usize) {
        while let Some(number) = self.core.links.all[index].blocked.pop_front() {
            let Some(qp) = self.qps.get_mut(number) else { continue };
            qp.requester.is_blocked = false;
            qp.transmit(&mut self.core);
            if qp.requester.is_blocked {
                break;
            }
        }
    }

    /// Tells the senders that were turned away of new receives, as a card's end-to-end credits would.
    fn announce_receives(&mut self) -> bool {
        let mut starved = std::mem::take(&mut self.core.starved);
        let before = starved.len();
        starved.retain(|&number| {
            let Some(qp) = self.qps.get_mut(number) else { return false };
            let has_receive = qp.has_receive(&self.core);
            if let Some((link, header)) = qp.responder.starving.take_if(|_| has_receive) {
                self.core.queue_reply(link, Reply::Notice(header.answer(Kind::Resume, 0)));
                self.core
                    .links
                    .all
                    .iter()
                    .position(|other| other.id == link)
                    .map(|index| self.send_replies(index));
            }
            self.qps.get(number).is_some_and(|qp| qp.responder.starving.is_some() && qp.is_receiving())
        });
        self.core.starved = starved;
        self.core.starved.len() != before
    }

    /// Retries and flushes what is due.
    #[inline(never)]
    pub fn run_timers(&mut self) -> bool {
        let Some(now) = self
            .core
            .next_timer
            .map(|due| (due, Instant::now()))
            .and_then(|(due, now)| (due <= now).then_some(now))
        else {
            return false;
        };
        self.core.next_timer = None;
        self.core.release_events(now);
        let mut worked = false;
        for number in std::mem::take(&mut self.core.timed) {
            let Some(qp) = self.qps.get_mut(number).filter(|qp| qp.is_timed) else { continue };
            let before = (qp.received, qp.requester.pause.is_some());
            qp.resume_if_due(&mut self.core, now);
            if qp.state == QpState::Error {
                qp.flush_receives(&mut self.core);
            }
            worked |= before != (qp.received, qp.requester.pause.is_some());
            qp.is_timed = false;
            self.core.keep_time_for(qp);
        }
        worked
    }

    /// Forgets a link whose peer has gone. What it had sent is delivered first; the requests that it has not
    /// answered run into their retry limits.
    pub fn close_link(&mut self, id: LinkId) {
        let Some(index) =
            self.core.links.all.iter().skip(1).position(|link| link.id == id).map(|index| index + 1)
        else {
            return;
        };
        (0..=SLOTS).take_while(|_| self.serve_link(index)).for_each(drop);
        for qp in self.qps.values_mut().filter(|qp| qp.requester.link == Some(id)) {
            qp.retire(&mut self.core);
        }
        let link = self.core.links.all.remove(index);
        for qp in self
            .qps
            .values_mut()
            .filter(|qp| qp.requester.link == Some(id) || link.blocked.contains(&qp.number))
        {
            (qp.requester.link, qp.requester.is_blocked) = (None, false);
            if qp.state == QpState::ReadyToSend
                && qp.config.transport.is_reliable()
                && qp.has_unfinished_requests()
            {
                qp.go_back(&mut self.core, Kind::NoAnswer, 0);
            }
            qp.transmit(&mut self.core);
        }
    }
}

impl<H: Host> Core<H> {
    /// Makes the timers look at `qp`, if it has a pause that ends or receives to flush.
    pub(super) fn keep_time_for(&mut self, qp: &mut Qp) {
        let flushes = qp.state == QpState::Error && matches!(qp.config.receives, Receives::Own { .. });
        let ends = [qp.requester.pause.and_then(|pause| pause.until), qp.requester.verdicts.delay_end()];
        let pause_end = ends.into_iter().flatten().min();
        let Some(due) = pause_end.or_else(|| flushes.then(|| Instant::now() + FLUSH_INTERVAL)) else {
            return;
        };
        self.next_timer = Some(self.next_timer.map_or(due, |next| next.min(due)));
        if !std::mem::replace(&mut qp.is_timed, true) {
            self.timed.push(qp.number);
        }
    }
}
