//! The responder: executing a peer's requests.

use std::collections::HashMap;

use bareverbs_mlx5::cqe::{self, Cqe, Syndrome, op_own};
use bareverbs_mlx5::wqe::{Atomic, Opcode, RemoteAddress};
use bareverbs_uverbs::QpState;
use zerocopy::FromBytes;

use super::keys::Place;
use super::memory::Payload;
use super::packet::{Header, Kind, flag};
use super::qp::Qp;
use super::reply::Reply;
use super::{Core, Event, Host, LinkId, MAX_MESSAGE_BYTES, QpEvent, Transport, right};
use crate::faults::Stage;

#[derive(Default)]
pub(super) struct Responder {
    /// What is known of the peer of a connection.
    pub(super) connection: Conversation,
    /// The same for each DC initiator that is in the middle of a message.
    pub(super) initiators: HashMap<u32, Conversation>,
    /// Whom to tell once a receive is posted.
    pub(super) starving: Option<(LinkId, Header)>,
    /// Whether a disagreement with the peer has been reported.
    pub(super) has_reported: bool,
}

/// What a responder knows of one requester.
#[derive(Default, Clone, Copy)]
pub(super) struct Conversation {
    /// The smaller MTU in bytes if the two sides disagree, and else the longest message; 0 until a greeting.
    pub(super) longest_message: u32,
    /// The attempt whose packets are dropped, because one of them has been refused.
    pub(super) refused_attempt: Option<u8>,
    /// The receive that the current message fills.
    pub(super) receive: Option<u16>,
    /// How much of the current message has arrived, if one has begun.
    pub(super) received: Option<usize>,
    pub(super) target: Place,
}

impl Responder {
    pub(super) fn take_held_receives(&mut self) -> Vec<u16> {
        let initiators = self.initiators.drain().map(|(_, conversation)| conversation.receive);
        initiators.chain([self.connection.receive.take()]).flatten().collect()
    }
}

/// Why a request is not executed.
enum Refusal {
    Silence,
    NoReceive,
    Invalid,
    Access,
    /// What the packet lends cannot be mapped.
    Unreadable,
    /// The receive has failed with this syndrome.
    Receive(Syndrome),
}

impl Qp {
    /// Takes a fragment of a request.
    #[inline(never)]
    pub(super) fn take_request(
        &mut self,
        core: &mut Core<impl Host>,
        link: LinkId,
        header: &Header,
        payload: &[u8],
    ) {
        let is_target = self.config.transport == Transport::DcTarget;
        let mut talk = match is_target {
            true => self.responder.initiators.remove(&header.source).unwrap_or_default(),
            false if self.attributes.peer == Some(header.source) => self.responder.connection,
            false => Conversation::default(),
        };
        if talk.refused_attempt == Some(header.attempt) {
            return;
        }
        let outcome = self.execute(core, link, &mut talk, header, payload);
        let is_reliable = !header.has(flag::UNRELIABLE);
        talk.refused_attempt = (outcome.is_err() && is_reliable).then_some(header.attempt);
        talk.received.take_if(|_| outcome.is_err());
        if let Err(Refusal::Receive(syndrome)) = outcome {
            talk.receive.take().into_iter().for_each(|receive| self.fail_receive(core, receive, syndrome));
        }
        if !is_target && self.attributes.peer == Some(header.source) {
            self.responder.connection = talk;
        } else if talk.received.is_some() || talk.receive.is_some() {
            self.responder.initiators.insert(header.source, talk);
        }
        if let Err(refusal) = outcome {
            self.refuse(core, link, header, &refusal);
        }
    }

    #[cold]
    fn refuse(&mut self, core: &mut Core<impl Host>, link: LinkId, header: &Header, refusal: &Refusal) {
        let (kind, value, event) = match refusal {
            Refusal::Silence => (Kind::NoAnswer, 0, None),
            Refusal::NoReceive => (Kind::NotReady, self.attributes.rnr_timer.unwrap_or(0), None),
            Refusal::Invalid => {
                (Kind::Failed, Syndrome::RemoteInvalidRequest.code(), Some(QpEvent::InvalidRequest))
            }
            Refusal::Access => (Kind::Failed, Syndrome::RemoteAccess.code(), Some(QpEvent::AccessError)),
            Refusal::Receive(Syndrome::LocalLength) => {
                (Kind::Failed, Syndrome::RemoteInvalidRequest.code(), None)
            }
            Refusal::Receive(_) | Refusal::Unreadable => {
                (Kind::Failed, Syndrome::RemoteOperation.code(), None)
            }
        };
        core.refuse_packet(link, header, kind, value);
        let transport = self.config.transport;
        if kind == Kind::NotReady
            && transport.is_reliable()
            && self.responder.starving.replace((link, *header)).is_none()
        {
            core.starved.push(self.number);
        }
        // An unreliable queue pair drops a bad request, and a DC target outlives its initiators' mistakes.
        if kind == Kind::Failed
            && (transport == Transport::Rc || transport == Transport::Uc && event.is_none())
        {
            event.into_iter().for_each(|event| core.host.event(Event::Qp(self.number, event)));
            self.fail(core);
        }
    }

    #[inline]
    fn execute(
        &mut self,
        core: &mut Core<impl Host>,
        link: LinkId,
        talk: &mut Conversation,
        header: &Header,
        mut payload: &[u8],
    ) -> Result<(), Refusal> {
        let (opcode, total) = (header.opcode(), header.total as usize);
        // A message that has begun is not cut off by an unplugged cable: its start could not be undone.
        let is_listening = if header.has(flag::FIRST) {
            self.is_receiving()
        } else {
            talk.received.is_some() && self.state != QpState::Error
        };
        if talk.longest_message == 0 || !is_listening {
            return Err(Refusal::Silence);
        }
        if header.has(flag::FIRST) {
            if header.total > talk.longest_message.min(MAX_MESSAGE_BYTES) || !opcode.carries_data() {
                return Err(Refusal::Invalid);
            }
            if opcode.is_one_sided() {
                talk.target = self.open_target(core, opcode, total, &mut payload)?;
            }
            if !opcode.is_one_sided() || opcode == Opcode::WriteWithImmediate {
                talk.receive =
                    Some(talk.receive.or_else(|| self.take_receive(core)).ok_or(Refusal::NoReceive)?);
                self.faults.pass(Stage::Receive).map_err(Refusal::Receive)?;
            }
            talk.received = Some(0);
        }
        let offset = talk.received.unwrap_or(0);
        let data = core.data_of(link, header, payload).ok_or(Refusal::Unreadable)?;
        let mut in_cqe = &[][..];
        match opcode {
            Opcode::Read => {
                let reply = Reply::Read {
                    header: header.answer(Kind::Response, 0),
                    life: self.life,
                    from: talk.target,
                    left: total,
                };
                core.queue_reply(link, reply);
            }
            Opcode::CompareSwap | Opcode::FetchAdd => {
                let old = self.apply_atomic(core, opcode, talk.target, payload)?;
                core.queue_reply(link, Reply::Atomic { header: header.answer(Kind::Response, 0), old });
            }
            _ if data.len() > total.saturating_sub(offset) => return Err(Refusal::Invalid),
            Opcode::Write | Opcode::WriteWithImmediate => {
                let place = talk.target.plus(offset);
                core.keys
                    .store(&core.host, self.accessor(), right::REMOTE_WRITE, place, data)
                    .ok_or(Refusal::Access)?;
            }
            _ => {
                let fits_cqe =
                    || core.cqs.get(self.config.receive_cq).is_some_and(|cq| total <= cq.data_room());
                let (for_cqe, for_buffer) = if self.config.scatter_receives && fits_cqe() {
                    (data.bytes().ok_or(Refusal::Invalid)?, Payload::Bytes(&[]))
                } else {
                    (in_cqe, data)
                };
                self.fill_receive(core, talk.receive.ok_or(Refusal::Invalid)?, total, offset, for_buffer)
                    .map_err(Refusal::Receive)?;
                in_cqe = for_cqe;
            }
        }
        // The requester has given the message up.
        if data.recalled().is_some() {
            return Err(Refusal::Silence);
        }
        let is_whole = opcode == Opcode::Read || opcode.is_atomic() || offset + data.len() == total;
        talk.received = (!is_whole).then_some(offset + data.len());
        if is_whole { self.finish_message(core, talk, header, in_cqe) } else { Ok(()) }
    }

    /// Takes the remote address off the payload, and checks the rights to all of its range.
    #[inline]
    fn open_target(
        &self,
        core: &Core<impl Host>,
        opcode: Opcode,
        len: usize,
        payload: &mut &[u8],
    ) -> Result<Place, Refusal> {
        let remote;
        (remote, *payload) = RemoteAddress::read_from_prefix(payload).map_err(|_| Refusal::Invalid)?;
        let place = Place { key: remote.rkey.get(), address: remote.address.get() };
        let right = match opcode {
            Opcode::Read => right::REMOTE_READ,
            Opcode::Write | Opcode::WriteWithImmediate => right::REMOTE_WRITE,
            _ if len == size_of::<u64>() && place.address.is_multiple_of(8) => right::ATOMIC,
            _ => return Err(Refusal::Invalid),
        };
        let serves_reads = self.config.transport.is_reliable() && self.attributes.responder_depth != Some(0);
        if self.attributes.rights.unwrap_or(0) & right == 0 || right != right::REMOTE_WRITE && !serves_reads {
            return Err(Refusal::Invalid);
        }
        core.keys.visit(&core.host, self.accessor(), right, place, len, drop).ok_or(Refusal::Access)?;
        Ok(place)
    }

    fn apply_atomic(
        &self,
        core: &Core<impl Host>,
        opcode: Opcode,
        place: Place,
        operands: &[u8],
    ) -> Result<u64, Refusal> {
        let Atomic { swap_or_add, compare } =
            Atomic::read_from_bytes(operands).map_err(|_| Refusal::Invalid)?;
        let update = |old: u64| match opcode {
            Opcode::FetchAdd => old.wrapping_add(swap_or_add.get()),
            _ if old == compare.get() => swap_or_add.get(),
            _ => old,
        };
        let mut old = None;
        core.keys.visit(&core.host, self.accessor(), right::ATOMIC, place, size_of::<u64>(), |run| {
            old = run.update_word(update)
        });
        old.ok_or(Refusal::Invalid)
    }

    #[inline]
    fn finish_message(
        &mut self,
        core: &mut Core<impl Host>,
        talk: &mut Conversation,
        header: &Header,
        in_cqe: &[u8],
    ) -> Result<(), Refusal> {
        self.attributes.receive_psn = self.psn_after(self.attributes.receive_psn, header.total);
        let opcode = match header.opcode() {
            Opcode::Send => cqe::Opcode::Received,
            Opcode::SendWithImmediate => cqe::Opcode::ReceivedWithImmediate,
            Opcode::WriteWithImmediate => cqe::Opcode::ReceivedWriteWithImmediate,
            Opcode::SendWithInvalidate => {
                core.invalidate_for_peer(self.accessor(), header.value)
                    .ok_or(Refusal::Receive(Syndrome::LocalProtection))?;
                cqe::Opcode::ReceivedWithInvalidate
            }
            _ => return Ok(()),
        };
        let receive = talk.receive.take().ok_or(Refusal::Invalid)?;
        core.write_cqe(self.config.receive_cq, self.arrival_cqe(opcode, receive, header), in_cqe);
        Ok(())
    }

    /// The CQE for a message that has arrived.
    #[inline(always)]
    pub(super) fn arrival_cqe(&self, opcode: cqe::Opcode, receive: u16, header: &Header) -> Cqe {
        let cqe = self.receive_cqe(opcode, receive);
        Cqe {
            flags_and_source: (header.source & 0xff_ffff).into(),
            immediate: header.value.into(),
            len: header.total.into(),
            op_own: cqe.op_own | if header.has(flag::SOLICITED) { op_own::SOLICITED } else { 0 },
            ..cqe
        }
    }
}
