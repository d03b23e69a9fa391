//! Leaving the doorbell to another agent, such as a GPU, and taking back WQEs that were never announced.

use std::ptr::NonNull;

use super::{SendQueue, UNITS_PER_BLOCK};
use crate::mmio::{self, Block};
use crate::wqe::{BLOCK_BYTES, MAX_UNITS, flag};
use crate::{WqeCounter, barrier};

/// Where a control segment states the WQE's size, and its flags.
const UNITS_BYTE: usize = 7;
const FLAGS_BYTE: usize = 11;

/// A state of a [`SendQueue`] that it can be [rewound](SendQueue::rewind) to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SendMark {
    next: WqeCounter,
    /// The offset of the BlueFlame half whose turn it is.
    turn: usize,
}

/// What another agent must store to announce some WQEs: first the record, and after a fence the register.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Doorbell {
    /// The word for the [record](SendQueue::doorbell_record), already in the device's byte order.
    pub record: u32,
    /// The word for the [register](SendQueue::doorbell_register), likewise.
    pub first_word: u64,
    /// Where in the register it goes.
    pub offset: usize,
    /// How many bytes of the ring may go there in its place, or 0. BlueFlame takes a lone WQE that fits a half.
    pub blueflame_bytes: usize,
    /// Where the last WQE begins.
    pub last: WqeCounter,
    /// How many of the WQEs are signalled.
    pub signalled: u32,
}

impl SendQueue {
    /// The doorbell register: both halves of a BlueFlame one, or the word of a plain one.
    pub fn doorbell_register(&self) -> NonNull<[u8]> {
        // SAFETY: the first half is in the same mapping.
        let start = unsafe { self.register.sub(self.turn()) };
        NonNull::slice_from_raw_parts(start, (2 * self.half_bytes).max(size_of::<u64>()))
    }

    /// The present state.
    #[inline]
    pub fn mark(&self) -> SendMark {
        SendMark { next: self.next, turn: self.turn() }
    }

    /// Describes the doorbell for the WQEs staged since `since`, if there are any, and moves on to the other
    /// BlueFlame half as if it had been rung.
    ///
    /// # Safety
    /// Every WQE since `since` was [staged](Self::stage) whole, and is still in the ring. Doorbells are rung in
    /// the order in which they were taken.
    #[inline]
    pub unsafe fn take_doorbell(&mut self, since: SendMark) -> Option<Doorbell> {
        if since.next == self.next {
            return None;
        }
        let (mut at, mut last, mut units, mut signalled) = (since.next, since.next, 0, 0);
        while at != self.next {
            let control = self.read_block(at);
            units = usize::from(control[UNITS_BYTE]) & MAX_UNITS;
            signalled += u32::from(control[FLAGS_BYTE] & flag::COMPLETION != 0);
            (last, at) = (at, at.plus(units.div_ceil(UNITS_PER_BLOCK).max(1) as u16));
        }
        let bytes = usize::from(self.next.since(last)) * BLOCK_BYTES;
        let takes_blueflame = self.blueflame && last == since.next && units > 1 && bytes <= self.half_bytes;
        let offset = self.turn();
        self.set_turn(offset ^ self.half_bytes);
        barrier::to_device();
        #[cfg(feature = "trace")]
        if crate::trace::is_on() {
            // SAFETY: the block is in the ring, which only this thread writes.
            self.trace_doorbell(unsafe { self.block(last).cast::<u64>().read() }, 0);
        }
        Some(Doorbell {
            record: u32::from(self.next.get()).to_be(),
            // SAFETY: the block is in the ring, which only this thread writes.
            first_word: unsafe { self.block(last).cast::<u64>().read() },
            offset,
            blueflame_bytes: if takes_blueflame { bytes } else { 0 },
            last,
            signalled,
        })
    }

    /// Forgets the WQEs staged, and the doorbells taken, since `mark`.
    ///
    /// # Safety
    /// The mark is of this queue, since its last reset. Nothing after it has been or will be announced.
    pub unsafe fn rewind(&mut self, mark: SendMark) {
        self.next = mark.next;
        #[cfg(feature = "trace")]
        if self.traced.is_after(mark.next) {
            self.traced = mark.next;
        }
        self.set_turn(mark.turn);
    }

    /// Copies out the block at `counter`.
    #[inline]
    pub fn read_block(&self, counter: WqeCounter) -> [u8; BLOCK_BYTES] {
        // SAFETY: the block is in the ring, which is written only through `&mut self`.
        unsafe { self.block(counter).cast().read() }
    }

    fn turn(&self) -> usize {
        self.register.addr().get() & self.half_bytes
    }

    fn set_turn(&mut self, turn: usize) {
        // SAFETY: both halves are in the same mapping.
        self.register = unsafe { self.register.sub(self.turn()).add(turn) };
    }
}

/// Copies the whole blocks of `wqe` to a BlueFlame half as the provider does, and flushes them.
///
/// # Safety
/// `half` is mapped for as many bytes, and aligned to 64.
pub unsafe fn write_blueflame(half: NonNull<u8>, wqe: &[u8]) {
    for (index, block) in wqe.as_chunks::<BLOCK_BYTES>().0.iter().enumerate() {
        let block: Block = zerocopy::transmute!(*block);
        // SAFETY: passed on to the caller.
        unsafe { mmio::write_block(half.add(index * BLOCK_BYTES), block) };
    }
    barrier::flush_writes();
}
