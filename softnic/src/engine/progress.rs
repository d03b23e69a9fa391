//! Everything that no doorbell sets off: arriving packets, room on a link, and timers.

use std::time::{Duration, Instant};

use bareverbs_uverbs::QpState;

use super::packet::{Header, Kind};
use super::qp::Qp;
use super::reply::Reply;
use super::{Core, Engine, Host, LinkId, Receives};

/// How many packets one link may deliver before the others, and the caller, get their turn.
const PACKETS_PER_TURN: usize = 64;
/// How many turns the loopback link gets from one doorbell.
const LOOPBACK_TURNS: usize = 64;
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
        self.run_timers() | self.poll(true)
    }

    /// When [`progress`](Self::progress) is next needed.
    #[inline]
    pub fn pending(&self) -> Pending {
        let loopback = &self.core.links.all[0];
        if !self.core.watched.is_empty()
            || loopback.has_packet()
            || !loopback.awaited.is_empty()
            || !loopback.blocked.is_empty()
        {
            return Pending::Now;
        }
        self.core.next_timer.map_or(Pending::Nothing, Pending::At)
    }

    /// The part of [`progress`](Self::progress) that needs no clock. Acknowledgements that do not ride on
    /// packets are read only if `thorough`, since that takes their cache line away from the peer.
    #[inline]
    pub fn poll(&mut self, thorough: bool) -> bool {
        let mut worked = !self.core.starved.is_empty() && self.announce_receives();
        for index in 0..self.core.watched.len() {
            worked |=
                self.qps.get_mut(self.core.watched[index]).is_some_and(|qp| qp.follow_record(&mut self.core));
        }
        for index in 0..self.core.links.all.len() {
            worked |= self.serve_link(index, thorough || index == 0);
        }
        worked
    }

    #[inline]
    pub(super) fn run_loopback(&mut self) {
        (0..LOOPBACK_TURNS).take_while(|_| self.serve_link(0, true)).for_each(drop);
    }

    #[inline]
    fn serve_link(&mut self, index: usize, thorough: bool) -> bool {
        let link = &self.core.links.all[index];
        let is_waiting = !link.awaited.is_empty() || !link.blocked.is_empty() || !link.replies.is_empty();
        (link.has_packet() || thorough && is_waiting) && self.work_on_link(index, thorough)
    }

    fn work_on_link(&mut self, index: usize, thorough: bool) -> bool {
        let link = &self.core.links.all[index];
        let (id, sent_before, acknowledged_before) = (link.id, link.packets_sent(), link.acknowledged);
        let standing = (thorough && !link.awaited.is_empty()).then(|| link.standing_acknowledgement());
        let mut packets = 0;
        while packets < PACKETS_PER_TURN
            && let Some((header, payload, acknowledged)) = self.core.links.all[index].next_packet()
        {
            self.acknowledge(index, acknowledged);
            // SAFETY: the producer leaves the payload alone until it has been published as consumed, and no
            // link is closed while a packet is handled.
            self.deliver(id, &header, unsafe { payload.as_ref() });
            let link = &mut self.core.links.all[index];
            link.finish_packet(&header);
            packets += 1;
            // A producer of large packets is waiting for their room.
            if usize::from(header.len) > super::packet::MAX_PAYLOAD / 2 {
                link.publish_progress();
            }
        }
        if packets > 0 {
            self.core.links.all[index].publish_progress();
        }
        if let Some(standing) = standing.filter(|_| packets < PACKETS_PER_TURN) {
            self.acknowledge(index, standing);
        }
        self.send_replies(index);
        self.unblock(index);
        let link = &self.core.links.all[index];
        packets > 0 || link.packets_sent() != sent_before || link.acknowledged != acknowledged_before
    }

    #[inline]
    fn deliver(&mut self, link: LinkId, header: &Header, payload: &[u8]) {
        let (core, Some(kind)) = (&mut self.core, Kind::from_code(header.kind)) else { return };
        let number = core.management_qp.filter(|_| header.destination == 1).unwrap_or(header.destination);
        match (kind, self.qps.get_mut(number)) {
            (Kind::Request, Some(qp)) => qp.take_request(core, link, header, payload),
            (Kind::Request, None) => core.refuse_packet(link, header, Kind::NoAnswer, 0),
            (Kind::Hello, Some(qp)) => qp.take_hello(core, link, header, payload),
            (Kind::Datagram, Some(qp)) => qp.take_datagram(core, header, payload),
            (_, Some(qp)) if qp.requester.link == Some(link) => qp.take_answer(core, kind, header, payload),
            _ => {}
        }
    }

    /// Completes the requests that end within the first `packets` of a link.
    #[inline]
    fn acknowledge(&mut self, index: usize, packets: u32) {
        let link = &mut self.core.links.all[index];
        if link.has_acknowledged(packets) || packets.wrapping_sub(link.packets_sent()).cast_signed() > 0 {
            return;
        }
        link.acknowledged = packets;
        let mut last = None;
        while let Some((_, number)) = self.core.links.all[index]
            .awaited
            .pop_front_if(|(end, _)| packets.wrapping_sub(*end).cast_signed() >= 0)
        {
            if last.replace(number) != Some(number)
                && let Some(qp) = self.qps.get_mut(number)
            {
                qp.retire(&mut self.core);
                qp.transmit(&mut self.core);
            }
        }
    }

    /// Gives the queue pairs that wait for room their turns, until one finds none.
    #[inline]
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
        (0..LOOPBACK_TURNS).take_while(|_| self.work_on_link(index, true)).for_each(drop);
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
