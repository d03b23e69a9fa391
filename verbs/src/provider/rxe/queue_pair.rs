//! Soft-RoCE's work queues.

use std::sync::Arc;

use bareverbs_mlx5::wqe::{Data, DataSegment, Opcode, Request, flag};
use bareverbs_mlx5::{QpOptions, WqeCounter};
use bareverbs_uverbs::abi::verbs::{PostSend, QpCapacities, qp_type, write_command};
use bareverbs_uverbs::{self as uverbs, DriverData, Object, QpRequest, QpState};
use zerocopy::{FromBytes, IntoBytes};

use super::abi::{
    CreateQpResponse, DataInfo, ReceiveSlot, Segment, SendRequest, SendSlot, opcode, send_flag,
};
use super::ring::Ring;
use super::{CqRing, RequestName};
use crate::Result;

/// The size of `struct ib_uverbs_send_wr`, which the kernel wants stated even when there is none.
const SEND_WR_BYTES: u32 = 56;

pub(crate) struct QueuePair {
    sends: Ring,
    receives: Ring,
    user_index: u32,
    pub(crate) next_send: WqeCounter,
    pub(crate) next_receive: WqeCounter,
    pub(crate) number: u32,
    pub(crate) granted: QpCapacities,
    pub(crate) object: Object,
    _parents: (Arc<Object>, [Arc<CqRing>; 2]),
}

impl QueuePair {
    pub(crate) fn new(domain: &Arc<Object>, cqs: [&Arc<CqRing>; 2], options: &QpOptions) -> Result<Self> {
        let (context, granted) = (domain.context(), options.capacities);
        let request = QpRequest {
            domain,
            send_cq: &cqs[0].object,
            receive_cq: &cqs[1].object,
            transport: qp_type::RC,
            capacities: granted,
            signal_all: options.signal_all,
            user_handle: options.user_handle,
        };
        let mut response = CreateQpResponse::default();
        // SAFETY: the request names no memory.
        let (object, number) = unsafe { context.create_qp(&request, DriverData::new(&(), &mut response)) }?;
        let segments = |count: u32| count as usize * size_of::<Segment>();
        let send_data = segments(granted.max_send_sge).max(granted.max_inline_data as usize);
        Ok(Self {
            sends: Ring::map(context, response.sq_mi, size_of::<SendSlot>() + send_data)?,
            receives: Ring::map(
                context,
                response.rq_mi,
                size_of::<ReceiveSlot>() + segments(granted.max_recv_sge),
            )?,
            user_index: options.user_index,
            next_send: WqeCounter::default(),
            next_receive: WqeCounter::default(),
            number,
            granted,
            object,
            _parents: (Arc::clone(domain), cqs.map(Arc::clone)),
        })
    }

    /// # Safety
    /// As for [`bareverbs_mlx5::SendQueue::post`].
    #[cold]
    pub(crate) unsafe fn send(&mut self, request: Request, data: Data<'_>, ring: bool) {
        let wr_id =
            RequestName { user_index: self.user_index, is_receive: false, counter: self.next_send }.to_id();
        self.next_send = self.next_send.plus(1);
        let fill = |header: &mut SendSlot, room: &mut [u8]| {
            let (dma, inline_flag) = match data {
                Data::Segment(segment) => (put_segments(&[segment], room), 0),
                Data::Segments(segments) => (put_segments(segments, room), 0),
                Data::Inline(bytes) => (put_inline(&[bytes], room), send_flag::INLINE),
                Data::InlinePieces(pieces) => (put_inline(pieces, room), send_flag::INLINE),
            };
            let mut wr = SendRequest { wr_id, ..translate(&request) };
            // A request with no data may be a read, which cannot be inline.
            wr.send_flags |= if dma.length == 0 { 0 } else { inline_flag };
            *header = SendSlot { wr, iova: request.remote.address.get(), dma, ..Default::default() };
        };
        // SAFETY: the caller guarantees room.
        unsafe { produce(&self.sends, fill) };
        if ring {
            self.ring();
        }
    }

    /// Tells the kernel to look at the send ring.
    #[cold]
    pub(crate) fn ring(&mut self) {
        let request =
            PostSend { qp_handle: self.object.handle(), wqe_size: SEND_WR_BYTES, ..Default::default() };
        let (context, command) = (self.object.context(), write_command::POST_SEND);
        // This fails only once the device has gone, which is an asynchronous event, as with a card.
        // SAFETY: the request holds no address.
        let _ = unsafe {
            context.invoke_write::<u32>("ring the doorbell", command, &request, DriverData::default())
        };
    }

    /// # Safety
    /// As for [`bareverbs_mlx5::ReceiveQueue::post`].
    #[cold]
    pub(crate) unsafe fn receive(&mut self, segments: &[DataSegment]) {
        let wr_id =
            RequestName { user_index: self.user_index, is_receive: true, counter: self.next_receive }.to_id();
        self.next_receive = self.next_receive.plus(1);
        let fill = |header: &mut ReceiveSlot, room: &mut [u8]| {
            *header = ReceiveSlot { wr_id, dma: put_segments(segments, room), ..Default::default() };
        };
        // SAFETY: the caller guarantees room.
        unsafe { produce(&self.receives, fill) };
    }

    /// The kernel empties both rings itself.
    pub(crate) fn reset(&mut self) -> uverbs::Result<()> {
        self.object.context().move_qp(&self.object, QpState::Reset)
    }
}

/// Fills the next slot, as a header and the room behind it, and publishes it.
///
/// # Safety
/// The ring is not full, and no other thread produces.
unsafe fn produce<Header: FromBytes + IntoBytes>(ring: &Ring, fill: impl FnOnce(&mut Header, &mut [u8])) {
    let index = ring.producer();
    let slot = ring.slot(index);
    // SAFETY: the kernel leaves the slot alone until it is published, and `Ring::map` has checked its size.
    let (header, room) = unsafe {
        let room = slot.add(size_of::<Header>()).as_ptr();
        (slot.cast().as_mut(), std::slice::from_raw_parts_mut(room, ring.slot_bytes - size_of::<Header>()))
    };
    fill(header, room);
    ring.set_producer(index + 1);
}

fn put_segments(segments: &[DataSegment], room: &mut [u8]) -> DataInfo {
    let mut info = DataInfo::default();
    for (segment, place) in
        segments.iter().filter(|segment| !segment.is_empty()).zip(room.as_chunks_mut::<16>().0)
    {
        let native =
            Segment { addr: segment.address.get(), length: segment.len.get(), lkey: segment.lkey.get() };
        *place = zerocopy::transmute!(native);

        info.num_sge += 1;
        info.length = info.length.saturating_add(native.length);
    }
    DataInfo { resid: info.length, ..info }
}

fn put_inline(pieces: &[&[u8]], room: &mut [u8]) -> DataInfo {
    let length =
        room.iter_mut().zip(pieces.iter().copied().flatten()).map(|(place, byte)| *place = *byte).count()
            as u32;
    DataInfo { length, resid: length, ..Default::default() }
}

fn translate(request: &Request) -> SendRequest {
    let (address, rkey) = (request.remote.address.get(), u64::from(request.remote.rkey.get()));
    let (operand, compare) = (request.atomic.swap_or_add.get(), request.atomic.compare.get());
    let immediate = request.immediate.to_be();
    let (opcode, ex, fields) = match request.opcode {
        Opcode::Write => (opcode::WRITE, 0, [address, rkey, 0, 0]),
        Opcode::WriteWithImmediate => (opcode::WRITE_WITH_IMM, immediate, [address, rkey, 0, 0]),
        Opcode::Read => (opcode::READ, 0, [address, rkey, 0, 0]),
        Opcode::CompareSwap => (opcode::COMPARE_SWAP, 0, [address, compare, operand, rkey]),
        Opcode::FetchAdd => (opcode::FETCH_ADD, 0, [address, operand, 0, rkey]),
        Opcode::Send => (opcode::SEND, 0, [0; 4]),
        Opcode::SendWithImmediate => (opcode::SEND_WITH_IMM, immediate, [0; 4]),
        Opcode::SendWithInvalidate => (opcode::SEND_WITH_INV, request.immediate, [0; 4]),
        other => unreachable!("no request of the safe API is a {other}"),
    };
    let flags = [
        (flag::FENCE, send_flag::FENCE),
        (flag::COMPLETION, send_flag::SIGNALED),
        (flag::SOLICITED, send_flag::SOLICITED),
    ];
    let send_flags =
        flags.iter().filter(|(ours, _)| request.flags & ours != 0).map(|(_, theirs)| theirs).sum();
    let mut wr = [0; 15];
    wr[..fields.len()].copy_from_slice(&fields);
    SendRequest { opcode, send_flags, ex, wr, ..Default::default() }
}
