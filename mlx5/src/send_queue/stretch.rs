//! Staging many WQEs of one block with the ring's state in registers.

use std::ptr::NonNull;

use super::{SendQueue, ShortWqe};
use crate::WqeCounter;
use crate::mmio::Block;
use crate::wqe::{Data, Request, stamp};

/// A copy of a send queue's place, good up to the end of its ring. The queue learns of what was staged through
/// it from [`SendQueue::end_stretch`].
#[derive(Debug, Clone, Copy)]
pub struct Stretch {
    block: NonNull<Block>,
    stamp: u64,
    /// What the stamp grows by. A constant that wide would take an instruction of its own to load.
    step: u64,
    /// As they stand in the second word of a control segment.
    standing_flags: u64,
}

// SAFETY: it points into a mapping, which belongs to no thread, and writing through it is `unsafe`.
unsafe impl Send for Stretch {}
// SAFETY: as above.
unsafe impl Sync for Stretch {}

impl Stretch {
    /// A stretch of no blocks.
    pub const EMPTY: Self = Self { block: NonNull::dangling(), stamp: 0, step: 0, standing_flags: 0 };

    /// As [`SendQueue::encode`].
    #[inline(always)]
    pub fn encode(&self, request: &Request, data: Data<'_>) -> Option<ShortWqe> {
        let (mut block, units) = request.as_block(data, self.stamp)?;
        block[1] |= self.standing_flags;
        Some(ShortWqe { block, units, counter: WqeCounter::new((self.stamp >> 40) as u16) })
    }

    /// As [`SendQueue::stage_short`].
    ///
    /// # Safety
    /// As for that. The stretch has a block left, and its queue is alive and has not been used since it began.
    #[inline(always)]
    pub unsafe fn stage(&mut self, wqe: ShortWqe) {
        // SAFETY: passed on to the caller.
        unsafe {
            wqe.write_to(self.block);
            self.block = self.block.add(1);
        }
        // The counter can overflow only at the ring's end.
        self.stamp += self.step;
    }
}

#[doc(hidden)]
impl SendQueue {
    /// Begins a stretch, and says how many blocks it has. They need not be free.
    #[inline(always)]
    pub fn begin_stretch(&self) -> (Stretch, u32) {
        let (block, standing_flags) = (self.block(self.next), (u64::from(self.standing_flags) << 32).to_be());
        let blocks = u32::from(!self.next.get() & self.block_mask) + 1;
        let step = stamp(WqeCounter::new(1), 0);
        (Stretch { block, stamp: stamp(self.next, self.queue), step, standing_flags }, blocks)
    }

    /// Takes note of the WQEs that a stretch has staged.
    ///
    /// # Safety
    /// There were `count` of them, and at least one.
    #[inline(always)]
    pub unsafe fn end_stretch(&mut self, count: u16) {
        self.last = self.next.plus(count - 1);
        self.next = self.last.plus(1);
    }
}
