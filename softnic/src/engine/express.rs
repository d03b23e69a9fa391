//! The short way for the commonest message: a send or a write of one piece, on an RC connection that is running.
//!
//! Like TCP's header prediction, each half tests whether its message is of that kind and is sure to succeed. If it
//! is not, nothing has changed, and the [requester](super::requester) or the [responder](super::responder) takes
//! it from the start. So every refusal, retry and violation is decided there alone.

use bareverbs_mlx5::cqe;
use bareverbs_mlx5::wqe::{
    self, Addressing, BLOCK_BYTES, Control, DataSegment, INLINE_HEADER_BYTES, INLINE_MARK, Opcode,
    RemoteAddress, UNIT_BYTES, Wqe,
};
use bareverbs_uverbs::QpState;
use zerocopy::FromBytes;

use super::acknowledge::{Awaits, Sent};
use super::doorbell::WQE_ROOM;
use super::keys::Place;
use super::loan::MIN_LOAN_BYTES;
use super::memory::Run;
use super::packet::{Header, Kind, flag};
use super::qp::Qp;
use super::responder::Conversation;
use super::{Core, Host, Receives, Transport, right};

impl Qp {
    #[inline(always)]
    fn is_running(&self) -> bool {
        self.state == QpState::ReadyToSend && self.config.transport == Transport::Rc && !self.faults.any()
    }

    /// Sends the next WQE, if that is simple.
    #[inline(always)]
    pub(super) fn send_express<H: Host>(&mut self, core: &mut Core<H>) -> Option<()> {
        let (requester, config, counter) = (&self.requester, &self.config, self.requester.next);
        let is_ready = requester.has_greeted && requester.progress.is_none() && requester.pause.is_none();
        if !is_ready || !self.is_running() || requester.in_flight.len() >= config.send_blocks as usize {
            return None;
        }
        let at = config.block_offset(counter);
        let control: Control = config.rings.run(&core.host, at, UNIT_BYTES)?.read(0)?;
        if control.counter() != counter
            || control.qp_number() != self.number
            || control.flags & wqe::flag::FENCE != 0
        {
            return None;
        }
        let (blocks, size) = (control.blocks(), control.units() * UNIT_BYTES);
        let to_ring_end = config.send_blocks - (u32::from(counter.get()) & (config.send_blocks - 1));
        if size > BLOCK_BYTES
            && (blocks > requester.announced.since(counter) || u32::from(blocks) > to_ring_end)
        {
            return None;
        }
        let wqe = config.rings.run(&core.host, at, size)?;
        match Opcode::from_code(control.opcode())? {
            opcode @ (Opcode::Send | Opcode::SendWithImmediate) => {
                self.send_piece::<0>(core, opcode, &control, wqe)?
            }
            opcode @ (Opcode::Write | Opcode::WriteWithImmediate) => {
                self.send_piece::<{ size_of::<RemoteAddress>() }>(core, opcode, &control, wqe)?
            }
            _ => return None,
        }
        if H::SEES_WQES {
            let mut room = [0; WQE_ROOM];
            let bytes = self.fetch(&core.host, counter, &mut room).unwrap_or_default();
            Wqe::parse(bytes, Addressing::Connected).iter().for_each(|wqe| core.host.wqe(self.number, wqe));
        }
        Some(())
    }

    /// `PREFIX` bytes lie between the control segment and the data, and travel ahead of it.
    #[inline(always)]
    fn send_piece<const PREFIX: usize>(
        &mut self,
        core: &mut Core<impl Host>,
        opcode: Opcode,
        control: &Control,
        wqe: Run,
    ) -> Option<()> {
        let (prefix, piece) = (wqe.read::<[u8; PREFIX]>(UNIT_BYTES)?, wqe.skip(UNIT_BYTES + PREFIX)?);
        let segment: DataSegment = piece.read(0)?;
        let len = (segment.len.get() & !INLINE_MARK) as usize;
        let data = if segment.len.get() & INLINE_MARK != 0 {
            let is_all = piece.len().wrapping_sub(INLINE_HEADER_BYTES + len) < UNIT_BYTES;
            piece.skip(INLINE_HEADER_BYTES).filter(|_| is_all)?.front(len)?
        } else if piece.len() == UNIT_BYTES && (1..MIN_LOAN_BYTES).contains(&len) {
            core.keys.run(&core.host, self, right::LOCAL_READ, Place::from(&segment), len)?
        } else {
            return None;
        };

        let header = self.header(Kind::Request, self.attributes.peer?, control, len);
        let link = core.links.get_mut(self.requester.link?)?;
        let mut room = link.reserve(PREFIX + len)?;
        let (front, mut rest) = room.payload().split_at_mut(PREFIX);
        front.copy_from_slice(&prefix);
        data.load(&mut rest);
        room.send(Header { flags: header.flags | flag::FIRST, ..header });

        // Nobody waits for an unsignalled request, so it is retired together with a later one.
        let signalled = control.flags & wqe::flag::COMPLETION != 0;
        if signalled {
            link.await_acknowledgement(self.number);
        }
        let (counter, psn, len) = (self.requester.next, self.attributes.send_psn, len as u32);
        let awaits = Awaits::Acknowledgement { packets: link.packets_sent() };
        self.attributes.send_psn = self.psn_after(psn, len);
        (self.requester.next, self.requester.has_unawaited) = (counter.plus(control.blocks()), !signalled);
        self.requester.in_flight.push_back(Sent { counter, opcode, signalled, len, psn, awaits, data: None });
        Some(())
    }

    /// Executes a packet, if that is a whole, simple request.
    #[inline(never)]
    pub(super) fn take_express(
        &mut self,
        core: &mut Core<impl Host>,
        header: &Header,
        payload: &[u8],
    ) -> Option<()> {
        let is_between_messages = matches!(
            self.responder.connection,
            Conversation {
                longest_message: u32::MAX,
                refused_attempt: None,
                receive: None,
                received: None,
                ..
            }
        );
        if header.kind != Kind::Request.code()
            || header.flags & !(flag::SOLICITED | flag::BURST | flag::STREAM) != flag::FIRST
            || self.attributes.peer != Some(header.source)
            || !is_between_messages
            || !self.is_running()
        {
            return None;
        }
        match header.opcode() {
            Opcode::Write => self.take_write(core, header, payload)?,
            Opcode::Send => self.take_send(core, cqe::Opcode::Received, header, payload)?,
            Opcode::SendWithImmediate => {
                self.take_send(core, cqe::Opcode::ReceivedWithImmediate, header, payload)?
            }
            _ => return None,
        }
        self.attributes.receive_psn = self.psn_after(self.attributes.receive_psn, header.total);
        Some(())
    }

    #[inline(always)]
    fn take_write(&self, core: &Core<impl Host>, header: &Header, payload: &[u8]) -> Option<()> {
        let (remote, mut data) = RemoteAddress::read_from_prefix(payload).ok()?;
        if data.len() != header.total as usize || self.attributes.rights? & right::REMOTE_WRITE == 0 {
            return None;
        }
        let place = Place { key: remote.rkey.get(), address: remote.address.get() };
        core.keys.run(&core.host, self, right::REMOTE_WRITE, place, data.len())?.store(&mut data);
        Some(())
    }

    #[inline(always)]
    fn take_send(
        &mut self,
        core: &mut Core<impl Host>,
        opcode: cqe::Opcode,
        header: &Header,
        mut data: &[u8],
    ) -> Option<()> {
        let Receives::Own { entries, stride } = self.config.receives else { return None };
        if data.len() != header.total as usize || self.config.scatter_receives || !self.has_receive(core) {
            return None;
        }
        let receive = self.received.get();
        let at = (usize::from(receive) & (entries as usize - 1)) * stride;
        let wqe = self.config.rings.run(&core.host, at, stride)?;
        let (first, second) = (wqe.read::<DataSegment>(0)?, wqe.read::<DataSegment>(UNIT_BYTES));
        let ends_list = |segment: DataSegment| segment.lkey == DataSegment::END_OF_LIST.lkey;
        if ends_list(first) || !second.is_none_or(ends_list) || (first.len.get() as usize) < data.len().max(1)
        {
            return None;
        }
        core.keys
            .run(&core.host, self, right::LOCAL_WRITE, Place::from(&first), data.len())?
            .store(&mut data);
        self.received = self.received.plus(1);
        core.write_plain_cqe(self.config.receive_cq, self.arrival_cqe(opcode, receive, header));
        Some(())
    }
}
