//! Frames in and out, and the credits that keep a send from ever finding no receive.
//!
//! Receives are reposted whatever the application does, so these credits always come back. That is done behind the
//! next send, where it delays no answer, unless the peer would run short by then.

use std::mem;
use std::ops::Deref;
use std::rc::Rc;
use std::time::Instant;

use bareverbs::{Buffer, Completion, QueuePair, Refusal, Request};
use zerocopy::{FromBytes, IntoBytes};

use super::{INLINE_BYTES, has_room};
use crate::context::Core;
use crate::wire::{self, FRAME_HEADER_BYTES, FrameHeader, Greeting, Kind, RECORD_HEADER_BYTES};
use crate::{Error, Result};

/// One of them is never posted, so that a control frame can always be drafted.
const SEND_BUFFERS: usize = 16;
/// At least one inline frame in this many is signalled, to free the send queue.
const SIGNAL_INTERVAL: u64 = 16;
/// A full pipeline goes out as several frames, so that the peer starts on the first while we fill the next.
const RECORDS_PER_FRAME: u32 = 32;

/// A frame that has arrived, shared by the messages in it.
pub(crate) struct Frame {
    storage: Storage,
    len: usize,
    pub(crate) received_at: Option<Instant>,
}

enum Storage {
    InPlace(Buffer),
    Copied(Box<[u8]>),
}

impl Deref for Frame {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.storage {
            Storage::InPlace(buffer) => &buffer[..self.len],
            Storage::Copied(bytes) => bytes,
        }
    }
}

/// A frame that is being filled.
pub(crate) struct Draft {
    buffer: Buffer,
    len: usize,
    limit: usize,
    records: u32,
    /// If not, it uses a reserve, and is for control records only.
    is_ordinary: bool,
}

impl Draft {
    #[inline]
    pub(crate) fn takes_messages(&self) -> bool {
        self.is_ordinary && self.records < RECORDS_PER_FRAME
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.records == 0
    }

    /// How much data a record with such a header could have.
    pub(super) fn data_room(&self, header_len: usize) -> usize {
        (self.limit - self.len).saturating_sub(wire::record_len(header_len, 0))
    }

    /// Appends a record if it fits, and returns the place for its data.
    #[inline(always)]
    pub(crate) fn record(
        &mut self,
        label: (Kind, u8, u64),
        header: &[u8],
        data_len: usize,
    ) -> Option<&mut [u8]> {
        let (start, end) = (self.len, self.len + wire::record_len(header.len(), data_len));
        if end > self.limit {
            return None;
        }
        (self.len, self.records) = (end, self.records + 1);
        Some(wire::write_record(&mut self.buffer[start..end], label, header, data_len))
    }
}

pub(crate) struct Framing {
    /// Each holds a spare receive buffer, unless the application shares it.
    frames: Vec<Rc<Frame>>,
    send_buffers: Vec<Buffer>,
    /// For the receives that are to be reposted. With `owed` they are fewer than `worth_returning`, or none.
    unposted: Vec<Buffer>,
    /// The limits that both sides meet.
    frame_bytes: usize,
    pub(crate) inline_bytes: usize,
    /// How many of the peer's receives are ours to fill, and how many it has in all.
    credits: u16,
    peer_depth: u16,
    /// Receives that have been reposted without the peer's knowing, and how many of those are worth a frame.
    owed: u16,
    worth_returning: u16,
    next_sequence: u16,
    /// The ordinals of the last frame that was posted, signalled, and known to have arrived.
    posted: u64,
    signalled: u64,
    confirmed: u64,
}

impl Framing {
    /// Registers all the link's buffers at once, and returns one more besides.
    pub(super) fn new(qp: &mut QueuePair, ours: Greeting, spares: u16) -> Result<(Self, Buffer)> {
        let (frame_bytes, depth) = (ours.frame_bytes(), ours.receive_depth());
        let mut rest = qp.device().alloc(frame_bytes * (usize::from(depth + spares) + SEND_BUFFERS + 1))?;
        let mut cut = || rest.split_off(rest.capacity() - frame_bytes);
        for _ in 0..depth {
            qp.post_receive(0, cut()?)?;
        }
        let frame = |buffer| Rc::new(Frame { storage: Storage::InPlace(buffer), len: 0, received_at: None });
        let framing = Self {
            frames: (0..spares).map(|_| cut().map(frame)).collect::<Result<_, _>>()?,
            send_buffers: (0..SEND_BUFFERS).map(|_| cut()).collect::<Result<_, _>>()?,
            unposted: Vec::with_capacity(depth.into()),
            frame_bytes,
            inline_bytes: ours.inline_bytes(),
            credits: 0,
            peer_depth: 0,
            owed: 0,
            worth_returning: depth / 2,
            next_sequence: 0,
            posted: 0,
            signalled: 0,
            confirmed: 0,
        };
        Ok((framing, rest))
    }

    pub(crate) fn greeted(&mut self, peer: Greeting) {
        self.frame_bytes = self.frame_bytes.min(peer.frame_bytes());
        self.inline_bytes = self.inline_bytes.min(peer.inline_bytes());
        (self.credits, self.peer_depth) = (peer.receive_depth(), peer.receive_depth());
    }

    /// Whether the peer should get its credits back even if there is nothing else to say.
    #[inline]
    pub(crate) fn owes_credits(&self) -> bool {
        self.owed >= self.worth_returning
    }

    /// Whether every frame has arrived. That is learnt only if the last was signalled.
    pub(crate) fn is_drained(&self) -> bool {
        self.confirmed == self.posted
    }

    /// Whether a frame of messages may be sent now.
    #[inline(always)]
    pub(crate) fn is_open(&self, qp: &QueuePair) -> bool {
        self.credits > 1 && has_room(qp)
    }

    /// Begins a frame, unless none may be sent now. Only an urgent one may use the reserves.
    #[inline(always)]
    pub(crate) fn draft(&mut self, qp: &QueuePair, is_urgent: bool) -> Option<Draft> {
        let is_ordinary = self.is_open(qp) && self.send_buffers.len() > 1;
        // The last credit buys only a frame that refills the peer's, so the two sides cannot both run dry.
        let has_credit = || self.credits > u16::from(!self.owes_credits());
        if !(is_ordinary || is_urgent && has_credit() && qp.send_room() > 0) {
            return None;
        }
        let limit = if is_ordinary { self.frame_bytes } else { INLINE_BYTES };
        Some(Draft {
            buffer: self.send_buffers.pop()?,
            len: FRAME_HEADER_BYTES,
            limit,
            records: 0,
            is_ordinary,
        })
    }

    #[inline]
    pub(crate) fn discard(&mut self, draft: Draft) {
        self.send_buffers.push(draft.buffer);
    }

    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        qp: &mut QueuePair,
        draft: Draft,
        acks: [u16; 2],
        confirm: bool,
    ) -> Result<()> {
        let Draft { mut buffer, len, .. } = draft;
        if len <= INLINE_BYTES {
            let posted = self.send_inline(qp, &mut buffer[..len], acks, confirm);
            self.send_buffers.push(buffer);
            return posted.map_err(Error::unposted);
        }
        self.write_header(&mut buffer, acks);
        buffer.select(..len)?;
        qp.post(Request::send(buffer).id(self.posted + 1))?;
        self.count_frame(true);
        Ok(())
    }

    /// Sends a frame of up to [`INLINE_BYTES`], which is filled but for its header. A refusal changes nothing.
    #[inline(always)]
    pub(crate) fn send_inline(
        &mut self,
        qp: &mut QueuePair,
        frame: &mut [u8],
        acks: [u16; 2],
        confirm: bool,
    ) -> Result<(), Refusal> {
        self.write_header(frame, acks);
        let signal = confirm || self.posted + 1 - self.signalled >= SIGNAL_INTERVAL;
        qp.post(Request::send(&*frame).id(self.posted + 1).signalled(signal))
            .map_err(|error| error.refusal())?;
        self.count_frame(signal);
        Ok(())
    }

    #[inline(always)]
    fn write_header(&self, frame: &mut [u8], acks: [u16; 2]) {
        let (sequence, credits) = ((self.posted as u16).into(), self.owed.into());
        let header = FrameHeader { sequence, credits, acks: acks.map(Into::into) };
        frame[..FRAME_HEADER_BYTES].copy_from_slice(header.as_bytes());
    }

    #[inline(always)]
    fn count_frame(&mut self, is_signalled: bool) {
        (self.owed, self.credits, self.posted) = (0, self.credits - 1, self.posted + 1);
        if is_signalled {
            self.signalled = self.posted;
        }
    }

    #[inline(never)]
    pub(crate) fn repost(&mut self, qp: &mut QueuePair) -> Result<()> {
        while let Some(buffer) = self.unposted.pop() {
            qp.post_receive(0, buffer)?;
            // Only a peer that sends without credit could make it wrap.
            self.owed = self.owed.saturating_add(1);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn sent(&mut self, done: &mut Completion) {
        self.confirmed = done.id();
        if let Some(mut buffer) = done.take_buffer() {
            buffer.select_all();
            self.send_buffers.push(buffer);
        }
    }

    /// Takes the frame out of a receive's completion, and sees to another receive.
    #[inline(always)]
    pub(super) fn received(
        &mut self,
        qp: &mut QueuePair,
        done: &mut Completion,
        core: &Core,
    ) -> Result<Rc<Frame>> {
        let (len, received_at) = (done.received_len(), core.timestamp());
        let mut buffer = done.take_buffer().expect("every receive is posted with a buffer");
        if done.operation() != bareverbs::Operation::Receive || len > buffer.len() {
            return Err(Error::protocol("the peer has used up a receive with a write"));
        }
        let spare = self.frames.iter_mut().find(|frame| Rc::strong_count(frame) == 1);
        let in_place = spare.and_then(|shared| {
            let frame = Rc::get_mut(shared)?;
            let Storage::InPlace(spare) = &mut frame.storage else { return None };
            mem::swap(spare, &mut buffer);
            (frame.len, frame.received_at) = (len, received_at);
            Some(Rc::clone(shared))
        });
        let frame = in_place.unwrap_or_else(|| {
            core.counters().frames_copied.add(1);
            Rc::new(Frame { storage: Storage::Copied(buffer[..len].into()), len, received_at })
        });
        self.unposted.push(buffer);
        if usize::from(self.owed) + self.unposted.len() >= self.worth_returning.into() {
            self.repost(qp)?;
        }
        core.counters().frames_received.add(1);
        Ok(frame)
    }

    /// Checks a frame's header and takes its credits. Returns its acknowledgements.
    #[inline(always)]
    pub(crate) fn open(&mut self, frame: &[u8]) -> Result<[u16; 2]> {
        let Ok((header, _)) = FrameHeader::read_from_prefix(frame) else {
            return Err(Error::protocol(format_args!("a frame has only {} bytes", frame.len())));
        };
        let (sequence, credits, expected) = (header.sequence.get(), header.credits.get(), self.next_sequence);
        if sequence != expected {
            return Err(Error::protocol(format_args!(
                "frame {sequence} has come in place of frame {expected}"
            )));
        }
        if credits > self.peer_depth - self.credits {
            return Err(Error::protocol(format_args!("{credits} credits are more than have been used")));
        }
        self.next_sequence = sequence.wrapping_add(1);
        self.credits += credits;
        Ok(header.acks.map(|count| count.get()))
    }
}

const _: () = assert!(
    FRAME_HEADER_BYTES + RECORD_HEADER_BYTES + size_of::<wire::WindowUpdate>() <= INLINE_BYTES,
    "a control frame holds a window update"
);
