//! Soft-RoCE's work queues.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use bareverbs_mlx5::wqe::{Data, DataSegment, KeyChange, Opcode, Request, flag};
use bareverbs_mlx5::{QpOptions, Transport, WqeCounter};
use bareverbs_uverbs::abi::verbs::{PostSend, QpCapacities, write_command};
use bareverbs_uverbs::{self as uverbs, DriverData, Object, QpState};
use zerocopy::{FromBytes, IntoBytes};

use super::abi::{
    CreateQpResponse, DataInfo, ReceiveSlot, Segment, SendRequest, SendSlot, opcode, send_flag,
};
use super::ring::Ring;
use super::{CqRing, RequestName, SrqObject};
use crate::provider::Address;
use crate::{Error, ErrorKind, Result};

/// The size of `struct ib_uverbs_send_wr`, which the kernel wants stated even when there is none.
const SEND_WR_BYTES: u32 = 56;

pub(crate) struct QueuePair {
    sends: Ring,
    receives: Option<Ring>,
    user_index: u32,
    pub(crate) next_send: WqeCounter,
    pub(crate) next_receive: WqeCounter,
    pub(crate) number: u32,
    pub(crate) granted: QpCapacities,
    pub(crate) object: Arc<QpObject>,
}

/// The kernel's queue pair, with what has to outlive it.
pub(crate) struct QpObject {
    object: Object,
    _parents: (Arc<Object>, [Arc<CqRing>; 2], Option<Arc<SrqObject>>),
}

impl std::ops::Deref for QpObject {
    type Target = Object;

    fn deref(&self) -> &Object {
        &self.object
    }
}

impl QueuePair {
    pub(crate) fn new(
        domain: &Arc<Object>,
        cqs: [&Arc<CqRing>; 2],
        srq: Option<&Arc<SrqObject>>,
        options: &QpOptions,
    ) -> Result<Self> {
        if options.transport == Transport::Dc {
            return Err(Error::new(ErrorKind::Unsupported, "Soft-RoCE has no DC transport"));
        }
        let request = options.request(domain, cqs.map(|cq| &cq.object), srq.map(|srq| &srq.object));
        let (context, granted) = (domain.context(), request.capacities);
        let mut response = CreateQpResponse::default();
        // SAFETY: the request names no memory.
        let (object, number) = unsafe { context.create_qp(&request, DriverData::new(&(), &mut response)) }?;
        let segments = |count: u32| count as usize * size_of::<Segment>();
        let send_data = segments(granted.max_send_sge).max(granted.max_inline_data as usize);
        let receives = match srq {
            None => Some(Ring::map(
                context,
                response.rq_mi,
                size_of::<ReceiveSlot>() + segments(granted.max_recv_sge),
            )?),
            Some(_) => {
                cqs[1].add_sharer(number, options.user_index);
                None
            }
        };
        Ok(Self {
            sends: Ring::map(context, response.sq_mi, size_of::<SendSlot>() + send_data)?,
            receives,
            user_index: options.user_index,
            next_send: WqeCounter::default(),
            next_receive: WqeCounter::default(),
            number,
            granted,
            object: Arc::new(QpObject {
                object,
                _parents: (Arc::clone(domain), cqs.map(Arc::clone), srq.cloned()),
            }),
        })
    }

    /// # Safety
    /// As for [`bareverbs_mlx5::SendQueue::post`].
    #[cold]
    pub(crate) unsafe fn send(&mut self, to: Option<&Address>, request: Request, data: Data<'_>, ring: bool) {
        let wr_id = self.next_send_id();
        let fill = |header: &mut SendSlot, room: &mut [u8]| {
            let (dma, inline_flag) = match data {
                Data::Segment(segment) => (put_segments(&[segment], room), 0),
                Data::Segments(segments) => (put_segments(segments, room), 0),
                Data::Inline(bytes) => (put_inline(&[bytes], room), send_flag::INLINE),
                Data::InlinePieces(pieces) => (put_inline(pieces, room), send_flag::INLINE),
                _ => unreachable!("no payload has another form"),
            };
            let mut wr = SendRequest { wr_id, ..translate(&request) };
            if let Some(Address { vector, number, .. }) = to {
                let qkey = vector.key.get() >> 32;
                wr.wr[..2].copy_from_slice(&[pair(vector.qp_number(), qkey as u32), pair(0, *number)]);
            }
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

    /// # Safety
    /// As for [`bareverbs_mlx5::SendQueue::stage_key_change`].
    #[cold]
    pub(crate) unsafe fn change_key(&mut self, change: &KeyChange, flags: u8) {
        let mut wr =
            SendRequest { wr_id: self.next_send_id(), send_flags: send_flags(flags), ..Default::default() };
        match *change {
            KeyChange::Bind { key, variant, memory, rights } => {
                let (keys, new_key) = (pair(memory.lkey.get(), key), key & !0xff | u32::from(variant));
                wr.opcode = opcode::BIND_MW;
                wr.wr[..4].copy_from_slice(&[
                    memory.address.get(),
                    memory.len.get().into(),
                    keys,
                    pair(new_key, rights),
                ]);
            }
            KeyChange::Invalidate { key } => (wr.opcode, wr.ex) = (opcode::LOCAL_INV, key),
            _ => unreachable!("a window is only bound and invalidated"),
        }
        // SAFETY: the caller guarantees room.
        unsafe { produce(&self.sends, |header, _| *header = SendSlot { wr, ..Default::default() }) };
        self.ring();
    }

    fn next_send_id(&mut self) -> u64 {
        let counter = self.next_send;
        self.next_send = counter.plus(1);
        RequestName { user_index: self.user_index, is_receive: false, counter }.to_id()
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
        let name = RequestName { user_index: self.user_index, is_receive: true, counter: self.next_receive };
        self.next_receive = self.next_receive.plus(1);
        if let Some(ring) = &self.receives {
            // SAFETY: the caller guarantees room.
            unsafe { produce_receive(ring, name, segments) };
            self.flush_late_receive(ring);
        }
    }

    /// The kernel flushes receives only as the queue pair enters the error state, so one that is posted later
    /// would never complete. Such a receive is alone in the ring, and only then is the kernel asked.
    fn flush_late_receive(&self, ring: &Ring) {
        fence(Ordering::SeqCst);
        let context = self.object.context();
        if ring.distance(ring.consumer(), ring.producer()) == 1
            && context.query_qp(&self.object).is_ok_and(|found| found.qp_state == QpState::Error.code())
        {
            // This fails only once the device has gone.
            let _ = context.move_qp(&self.object, QpState::Error);
        }
    }

    /// The kernel empties both rings itself.
    pub(crate) fn reset(&mut self) -> uverbs::Result<()> {
        // The kernel sets the state first, and then waits for its tasks. One that was just failing the queue pair
        // sets the state back to ERROR, and only a second reset is certain to stand.
        self.object.context().reset_qp(&self.object)?;
        self.object.context().reset_qp(&self.object)
    }

    /// Destroys the kernel's queue pair, unless a window keeps it alive, and returns whether it has gone.
    ///
    /// The kernel completes a receive before it acknowledges the message, and sends nothing once the state is
    /// RESET or ERROR. So either state can cost the peer its last completion, whereas destroying waits for it.
    pub(crate) fn try_destroy(&mut self) -> bool {
        Arc::get_mut(&mut self.object).is_some_and(|sole| sole.object.destroy().is_ok())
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

/// # Safety
/// As for [`produce`].
pub(super) unsafe fn produce_receive(ring: &Ring, name: RequestName, segments: &[DataSegment]) {
    let fill = |header: &mut ReceiveSlot, room: &mut [u8]| {
        *header =
            ReceiveSlot { wr_id: name.to_id(), dma: put_segments(segments, room), ..Default::default() };
    };
    // SAFETY: passed on to the caller.
    unsafe { produce(ring, fill) };
}

/// Two neighbouring fields of the request's union, as one of its words.
fn pair(first: u32, second: u32) -> u64 {
    zerocopy::transmute!([first, second])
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
    let mut wr = [0; 15];
    wr[..fields.len()].copy_from_slice(&fields);
    SendRequest { opcode, send_flags: send_flags(request.flags), ex, wr, ..Default::default() }
}

fn send_flags(flags: u8) -> u32 {
    let known = [
        (flag::FENCE, send_flag::FENCE),
        (flag::COMPLETION, send_flag::SIGNALED),
        (flag::SOLICITED, send_flag::SOLICITED),
    ];
    known.iter().filter(|(ours, _)| flags & ours != 0).map(|(_, theirs)| theirs).sum()
}
