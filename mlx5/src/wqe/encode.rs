//! Turning a request into the bytes of a send WQE.
//!
//! A WQE that fits one block is built in registers, from which both the ring and the BlueFlame register are
//! written. Any other goes through [`RingWriter`], which follows the ring around its end.

use std::ptr::NonNull;

use zerocopy::{IntoBytes, transmute};

use super::{
    AddressVector, Atomic, BLOCK_BYTES, DataSegment, INLINE_HEADER_BYTES, INLINE_MARK, Opcode, RemoteAddress,
    UNIT_BYTES,
};
use crate::WqeCounter;
use crate::mmio::Block;

/// Everything in a send WQE but its data and its place in a queue.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Request {
    /// What to do.
    pub opcode: Opcode,
    /// See [`flag`](super::flag).
    pub flags: u8,
    /// The immediate value, as a number.
    pub immediate: u32,
    /// Written if the opcode is [one-sided](Opcode::is_one_sided).
    pub remote: RemoteAddress,
    /// Written if the opcode is [atomic](Opcode::is_atomic).
    pub atomic: Atomic,
}

/// The data of a send WQE. Empty segments are left out.
#[derive(Debug, Clone, Copy)]
// A wide tag keeps a segment aligned, so that it is moved as words.
#[repr(u64)]
#[non_exhaustive]
pub enum Data<'a> {
    /// Registered memory.
    Segment(DataSegment),
    /// Several pieces of registered memory.
    Segments(&'a [DataSegment]),
    /// Bytes that are copied into the WQE.
    Inline(&'a [u8]),
    /// Several runs of bytes that are copied into the WQE.
    InlinePieces(&'a [&'a [u8]]),
}

/// Puts an inline segment of at least one byte into `words`, which are zero and have room for it.
///
/// It shifts overlapping loads. Where the length is not a constant, a copy would be a call, whose stores the CPU
/// could not forward to the loads that follow.
#[inline(always)]
fn pack_inline(bytes: &[u8], words: &mut [u64]) {
    let (len, header) = (bytes.len(), u64::from(u32::from_le_bytes(inline_header(bytes.len()))));
    if let (Some(&first), Some(&last)) = (bytes.first_chunk(), bytes.last_chunk()) {
        words[0] = header | u64::from_le_bytes(first) << 32;
        for (index, word) in words.iter_mut().enumerate().skip(1) {
            let rest = bytes.get(8 * index - INLINE_HEADER_BYTES..).unwrap_or_default();
            *word = match rest.first_chunk() {
                Some(&whole) => u64::from_le_bytes(whole),
                None if rest.is_empty() => break,
                None => u64::from_le_bytes(last) >> (8 * (8 - rest.len())),
            };
        }
        return;
    }
    let all = if let (Some(&first), Some(&last)) = (bytes.first_chunk(), bytes.last_chunk()) {
        u64::from(u32::from_le_bytes(first)) | u64::from(u32::from_le_bytes(last)) << (8 * (len - 4))
    } else {
        let byte = |at: usize| u64::from(bytes[at]) << (8 * at);
        byte(0) | byte(len / 2) | byte(len - 1)
    };
    (words[0], words[1]) = (header | all << 32, all >> 32);
}

/// What a WQE's place adds to the first word of its control segment.
#[inline(always)]
pub(crate) fn stamp(counter: WqeCounter, queue: u64) -> u64 {
    u64::from(counter.get()) << 40 | queue
}

impl Request {
    /// A request with no flags, whose other fields are zero.
    #[inline(always)]
    pub fn new(opcode: Opcode) -> Self {
        Self { opcode, flags: 0, immediate: 0, remote: RemoteAddress::default(), atomic: Atomic::default() }
    }

    /// The units before the data.
    #[inline(always)]
    const fn header_units(&self) -> usize {
        1 + self.opcode.is_one_sided() as usize + self.opcode.is_atomic() as usize
    }

    /// The control segment. `queue` is the queue pair's number, already in its place in the first word.
    #[inline(always)]
    pub(crate) fn control(&self, counter: WqeCounter, queue: u64, units: usize) -> [u64; 2] {
        self.stamped_control(stamp(counter, queue), units)
    }

    #[inline(always)]
    fn stamped_control(&self, stamp: u64, units: usize) -> [u64; 2] {
        // The fields do not overlap, and an addition need not overwrite an operand.
        let first = stamp + (u64::from(self.opcode.code()) << 32 | units as u64);
        [first.to_be(), (u64::from(self.flags) << 32 | u64::from(self.immediate)).to_be()]
    }

    /// The whole WQE and its size in units, if it is of the common kind that fits one block.
    #[inline(always)]
    pub(crate) fn as_block(&self, data: Data<'_>, stamp: u64) -> Option<(Block, usize)> {
        let mut block = [[0u64; 2]; BLOCK_BYTES / UNIT_BYTES];
        let (header, room) = block.split_at_mut(self.header_units());
        let data_units = match data {
            Data::Segment(segment) if !segment.is_empty() => {
                room[0] = transmute!(segment);
                1
            }
            Data::Inline([]) => 0,
            Data::Inline(bytes) if INLINE_HEADER_BYTES + bytes.len() <= size_of_val(room) => {
                pack_inline(bytes, room.as_flattened_mut());
                (INLINE_HEADER_BYTES + bytes.len()).div_ceil(UNIT_BYTES)
            }
            _ => return None,
        };
        let units = header.len() + data_units;
        header[0] = self.stamped_control(stamp, units);
        if self.opcode.is_one_sided() {
            header[1] = transmute!(self.remote);
        }
        if self.opcode.is_atomic() {
            header[2] = transmute!(self.atomic);
        }
        Some((transmute!(block), units))
    }

    /// Writes the WQE into a ring, and returns its size in units.
    #[inline]
    pub(crate) fn write(
        &self,
        to: Option<&AddressVector>,
        data: Data<'_>,
        counter: WqeCounter,
        queue: u64,
        mut ring: RingWriter,
    ) -> usize {
        let mut control = ring.clone();
        ring.skip(UNIT_BYTES);
        if let Some(to) = to {
            ring.put(to.as_bytes());
        }
        if self.opcode.is_one_sided() {
            ring.put(self.remote.as_bytes());
        }
        if self.opcode.is_atomic() {
            ring.put(self.atomic.as_bytes());
        }
        match data {
            Data::Segment(segment) => ring.put_segments(&[segment]),
            Data::Segments(segments) => ring.put_segments(segments),
            Data::Inline(bytes) => ring.put_inline(&[bytes]),
            Data::InlinePieces(pieces) => ring.put_inline(pieces),
        }
        let units = (ring.position - control.position).div_ceil(UNIT_BYTES);
        control.put(self.control(counter, queue, units).as_bytes());
        units
    }
}

#[inline(always)]
fn inline_header(len: usize) -> [u8; INLINE_HEADER_BYTES] {
    (INLINE_MARK | len as u32).to_be_bytes()
}

/// Writes bytes one after another into a send queue, wrapping at its end.
#[derive(Clone)]
pub(crate) struct RingWriter {
    ring: NonNull<u8>,
    ring_bytes: usize,
    /// Keeps counting across the ring's end.
    position: usize,
}

impl RingWriter {
    /// # Safety
    /// `ring` is valid for `ring_bytes`, a power of two, and the device is not reading what will be written.
    #[inline(always)]
    pub(crate) unsafe fn new(ring: NonNull<u8>, ring_bytes: usize, counter: WqeCounter) -> Self {
        Self { ring, ring_bytes, position: usize::from(counter.get()) * BLOCK_BYTES }
    }

    #[inline(always)]
    fn skip(&mut self, len: usize) {
        self.position += len;
    }

    #[inline(always)]
    pub(crate) fn put(&mut self, bytes: &[u8]) {
        let offset = self.position & (self.ring_bytes - 1);
        if bytes.len() > self.ring_bytes - offset {
            return self.put_across_end(bytes, self.ring_bytes - offset);
        }
        // SAFETY: the bytes end inside the ring, which no reference points into.
        unsafe { self.ring.add(offset).as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        self.skip(bytes.len());
    }

    #[cold]
    fn put_across_end(&mut self, bytes: &[u8], before_end: usize) {
        self.put(&bytes[..before_end]);
        self.put(&bytes[before_end..]);
    }

    #[inline(always)]
    fn put_segments(&mut self, segments: &[DataSegment]) {
        for segment in segments.iter().filter(|segment| !segment.is_empty()) {
            self.put(segment.as_bytes());
        }
    }

    #[inline(always)]
    fn put_inline(&mut self, pieces: &[&[u8]]) {
        let len = pieces.iter().map(|piece| piece.len()).sum();
        if len > 0 {
            self.put(&inline_header(len));
            pieces.iter().for_each(|piece| self.put(piece));
        }
    }
}
