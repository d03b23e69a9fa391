//! The requester's second half: responses, refusals, retries and completions.

use std::time::Instant;

use bareverbs_mlx5::WqeCounter;
use bareverbs_mlx5::cqe::{self, Cqe, Syndrome};
use bareverbs_mlx5::wqe::{Control, Opcode, Wqe};
use bareverbs_uverbs::QpState;
use bareverbs_uverbs::abi::timers;
use zerocopy::{FromZeros, IntoBytes};

use super::doorbell::WQE_ROOM;
use super::memory::Payload;
use super::packet::{Header, Kind};
use super::qp::Qp;
use super::requester::Pause;
use super::{Core, Host, LinkId, Transport};

const RNR_RETRY_FOR_EVER: u8 = 7;

/// A request that has been sent whole.
pub(super) struct Sent {
    pub(super) counter: WqeCounter,
    pub(super) opcode: Opcode,
    pub(super) signalled: bool,
    pub(super) len: u32,
    pub(super) psn: Option<u32>,
    pub(super) awaits: Awaits,
    /// A response that goes into the CQE.
    pub(super) data: Option<Box<[u8; size_of::<Cqe>()]>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Awaits {
    Nothing,
    Acknowledgement { packets: u64 },
    Response { received: usize },
}

impl Qp {
    /// Completes the oldest requests, as far as they await nothing more.
    #[inline]
    pub(super) fn retire(&mut self, core: &mut Core<impl Host>) {
        self.note_acknowledgements(core);
        if self.faults.any() { self.retire_under_faults(core) } else { self.complete_finished(core) }
    }

    #[inline]
    pub(super) fn note_acknowledgements(&mut self, core: &mut Core<impl Host>) {
        let requester = &mut self.requester;
        let Some(link) = requester.link.and_then(|id| core.links.get_mut(id)) else { return };
        for sent in &mut requester.in_flight {
            match sent.awaits {
                Awaits::Nothing => {}
                Awaits::Acknowledgement { packets } if packets <= link.acknowledged => {
                    sent.awaits = Awaits::Nothing;
                    (requester.is_established, requester.retries_used, requester.rnr_retries_used) =
                        (true, 0, 0);
                }
                _ => break,
            }
        }
    }

    #[inline]
    pub(super) fn complete_finished(&mut self, core: &mut Core<impl Host>) {
        while let Some(sent) = self.requester.in_flight.pop_front_if(|sent| sent.awaits == Awaits::Nothing) {
            if sent.signalled {
                let cqe = Cqe {
                    len: sent.len.into(),
                    ..self.send_cqe(cqe::Opcode::Request, sent.counter, sent.opcode.code())
                };
                match &sent.data {
                    Some(data) => core.write_cqe(self.config.send_cq, cqe, &data[..sent.len as usize]),
                    None => core.write_plain_cqe(self.config.send_cq, cqe),
                }
            }
        }
    }

    #[inline(always)]
    fn send_cqe(&self, opcode: cqe::Opcode, counter: WqeCounter, wqe_opcode: u8) -> Cqe {
        Cqe {
            opcode_and_qp: (u32::from(wqe_opcode) << 24 | self.number).into(),
            ..self.receive_cqe(opcode, counter.get())
        }
    }

    /// Makes sure of a turn when the requests that [went express](super::express) have been acknowledged, since
    /// the next may have to wait for them.
    pub(super) fn await_unsignalled(&mut self, core: &mut Core<impl Host>) {
        self.retire(core);
        let is_open = self.requester.in_flight.back().is_some_and(|sent| sent.awaits != Awaits::Nothing);
        if let Some(link) = self.requester.link.filter(|_| is_open).and_then(|id| core.links.get_mut(id)) {
            link.await_acknowledgement(self.number);
        }
    }

    /// Takes a packet that answers one of this queue pair's requests.
    pub(super) fn take_answer(
        &mut self,
        core: &mut Core<impl Host>,
        link: LinkId,
        kind: Kind,
        header: &Header,
        payload: &[u8],
    ) {
        if kind == Kind::Resume {
            self.requester.pause.take_if(|pause| pause.for_receive);
            return self.transmit(core);
        }
        let (requester, counter) = (&mut self.requester, WqeCounter::new(header.counter));
        let position = requester.in_flight.iter().position(|sent| sent.counter == counter);
        let is_current = position.is_some() || counter == requester.next && kind != Kind::Response;
        if self.state != QpState::ReadyToSend || header.attempt != requester.attempt || !is_current {
            return;
        }
        // Answers come in order, so everything earlier has been executed.
        let earlier = position.unwrap_or(requester.in_flight.len());
        for sent in requester.in_flight.range_mut(..earlier) {
            if matches!(sent.awaits, Awaits::Acknowledgement { .. }) {
                sent.awaits = Awaits::Nothing;
                (requester.is_established, requester.retries_used, requester.rnr_retries_used) = (true, 0, 0);
            }
        }
        match kind {
            Kind::Response => {
                let data = core.data_of(link, header, payload).ok_or(Syndrome::LocalOperation);
                if let Err(syndrome) = data.and_then(|data| self.take_response(core, earlier, data)) {
                    self.fail_oldest(core, syndrome);
                }
            }
            Kind::Failed => self
                .fail_oldest(core, Syndrome::from_code(header.value as u8).unwrap_or(Syndrome::BadResponse)),
            _ => self.go_back(core, kind, header.value as u8),
        }
        self.retire(core);
        self.transmit(core);
    }

    fn take_response(
        &mut self,
        core: &mut Core<impl Host>,
        position: usize,
        payload: Payload<'_>,
    ) -> Result<(), Syndrome> {
        let &Sent { counter, opcode, len, awaits, .. } = &self.requester.in_flight[position];
        let (len, Awaits::Response { received }) = (len as usize, awaits) else {
            return Err(Syndrome::BadResponse);
        };
        if payload.len() > len - received {
            return Err(Syndrome::BadResponse);
        }
        let fits_cqe = || core.cqs.get(self.config.send_cq).is_some_and(|cq| len <= cq.data_room());
        if self.config.scatter_responses && fits_cqe() {
            let data = self.requester.in_flight[position].data.get_or_insert_with(|| Box::new([0; _]));
            data[received..][..payload.len()].copy_from_slice(payload.bytes().ok_or(Syndrome::BadResponse)?);
            if let Some(result) = data.first_chunk_mut().filter(|_| opcode.is_atomic()) {
                // A card leaves it as it came off the wire.
                *result = u64::from_ne_bytes(*result).to_be_bytes();
            }
        } else {
            let mut room = core.scratch.take().unwrap_or_else(|| Box::new([0; WQE_ROOM]));
            let wqe = self
                .fetch(&core.host, counter, &mut room)
                .and_then(|bytes| Wqe::parse(bytes, self.config.transport.addressing()).ok());
            let stored = wqe
                .ok_or(Syndrome::LocalOperation)
                .and_then(|wqe| core.scatter(self.accessor(), wqe.pieces(), received, payload));
            core.scratch = Some(room);
            stored?;
        }
        if let Some(reason) = payload.recalled() {
            return Err(Syndrome::from_code(reason).unwrap_or(Syndrome::BadResponse));
        }
        let (requester, received) = (&mut self.requester, received + payload.len());
        requester.in_flight[position].awaits =
            if received == len { Awaits::Nothing } else { Awaits::Response { received } };
        requester.reads_in_flight -= u8::from(received == len);
        (requester.is_established, requester.retries_used, requester.rnr_retries_used) = (true, 0, 0);
        Ok(())
    }

    pub(super) fn has_unfinished_requests(&self) -> bool {
        self.requester.progress.is_some()
            || self.requester.in_flight.iter().any(|sent| sent.awaits != Awaits::Nothing)
    }

    /// Forgets that the unfinished requests have been sent, so that `next` is the oldest of them.
    fn rewind(&mut self, core: &mut Core<impl Host>) {
        core.links.recall_qp(self.number, false);
        let requester = &mut self.requester;
        let finished = requester.in_flight.iter().take_while(|sent| sent.awaits == Awaits::Nothing).count();
        if let Some(oldest) = requester.in_flight.get(finished) {
            (requester.next, self.attributes.send_psn) = (oldest.counter, oldest.psn);
        }
        requester.in_flight.truncate(finished);
        (requester.progress, requester.reads_in_flight, requester.pause) = (None, 0, None);
        requester.attempt = requester.attempt.wrapping_add(1);
        requester.has_greeted = requester.is_established && self.config.transport != Transport::DcInitiator;
    }

    /// The oldest unfinished request has met silence, or no receive: tries it again later, or gives up.
    pub(super) fn go_back(&mut self, core: &mut Core<impl Host>, reason: Kind, rnr_timer: u8) {
        self.rewind(core);
        let (requester, attributes) = (&mut self.requester, &self.attributes);
        let for_receive = reason == Kind::NotReady;
        let (delay, then_fail) = if for_receive {
            let limit = attributes.rnr_retries.unwrap_or(0);
            if limit != RNR_RETRY_FOR_EVER && requester.rnr_retries_used >= limit {
                return self.fail_oldest(core, Syndrome::RnrRetriesExceeded);
            }
            (requester.rnr_retries_used, requester.retries_used) =
                (requester.rnr_retries_used.saturating_add(1), 0);
            (timers::rnr_delay(rnr_timer), false)
        } else {
            requester.retries_used = requester.retries_used.saturating_add(1);
            (
                timers::ack_timeout(attributes.ack_timeout.unwrap_or(0)),
                requester.retries_used > attributes.retries.unwrap_or(0),
            )
        };
        requester.pause = Some(Pause { until: Instant::now().checked_add(delay), for_receive, then_fail });
        core.keep_time_for(self);
    }

    /// Ends a pause that is over.
    pub(super) fn resume_if_due(&mut self, core: &mut Core<impl Host>, now: Instant) {
        if self.faults.any() {
            self.retire_under_faults(core);
            self.transmit(core);
        }
        match self.requester.pause.take_if(|pause| pause.until.is_some_and(|until| until <= now)) {
            Some(Pause { then_fail: true, .. }) => self.fail_oldest(core, Syndrome::RetriesExceeded),
            Some(_) => self.transmit(core),
            None => {}
        }
    }

    /// Completes the oldest unfinished request in error, and flushes those behind it.
    pub(super) fn fail_oldest(&mut self, core: &mut Core<impl Host>, syndrome: Syndrome) {
        self.rewind(core);
        self.complete_finished(core);
        self.complete_next_in_error(core, syndrome);
        if self.config.transport.is_reliable() || self.config.transport == Transport::Local {
            self.fail(core);
        } else {
            self.state = QpState::SendQueueError;
            self.flush_sends(core);
        }
    }

    pub(super) fn flush_sends(&mut self, core: &mut Core<impl Host>) {
        self.note_acknowledgements(core);
        self.rewind(core);
        self.complete_finished(core);
        while self.requester.next != self.requester.announced {
            self.complete_next_in_error(core, Syndrome::Flushed);
        }
    }

    fn complete_next_in_error(&mut self, core: &mut Core<impl Host>, syndrome: Syndrome) {
        let (counter, mut control) = (self.requester.next, Control::new_zeroed());

        self.config.rings.read(&core.host, self.config.block_offset(counter), control.as_mut_bytes());
        self.requester.next =
            counter.plus(control.blocks().max(1).min(self.requester.announced.since(counter)));
        let cqe = self.send_cqe(cqe::Opcode::RequestError, counter, control.opcode());
        core.write_cqe(self.config.send_cq, Cqe { timestamp: u64::from(syndrome.code()).into(), ..cqe }, &[]);
    }
}
