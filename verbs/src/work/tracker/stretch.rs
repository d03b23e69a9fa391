//! Filling many slots with the poster's state in registers.

use std::ptr::NonNull;

use bareverbs_mlx5::WqeCounter;

use super::{Poster, Record, Sequence, Slot};

/// Free slots in a row, for WQEs of one block each. The poster learns of what was pushed from
/// [`Poster::end_stretch`]. If it never does, those records are leaked.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SlotStretch {
    slot: NonNull<Slot>,
    /// It can overflow its 16 bits only at the end of the ring of WQEs, where a stretch ends too.
    counter: u32,
    end: u32,
}

// SAFETY: it is a copy of a poster's state.
unsafe impl Send for SlotStretch {}
// SAFETY: a shared reference touches no slot.
unsafe impl Sync for SlotStretch {}

impl SlotStretch {
    #[inline(always)]
    pub(crate) fn is_used_up(&self) -> bool {
        self.counter == self.end
    }

    /// The position of the next WQE.
    #[inline(always)]
    pub(crate) fn counter(&self) -> WqeCounter {
        WqeCounter::new(self.counter as u16)
    }

    /// # Safety
    /// It is not used up, and its poster is alive and has not been used since it began.
    #[inline(always)]
    pub(crate) unsafe fn push(&mut self, record: Record) {
        // SAFETY: the slot is free, and inside the slice.
        unsafe {
            self.slot.as_ref().fill(record, self.counter);
            self.slot = self.slot.add(1);
        }
        self.counter += 1;
    }
}

impl Poster {
    /// At most `most` slots, up to the limit and the ring's end, for the WQEs from `counter` on.
    #[inline(always)]
    pub(crate) fn begin_stretch(&self, counter: WqeCounter, most: u32) -> SlotStretch {
        let (head, counter) = (self.head(), u32::from(counter.get()));
        let to_ring_end = (!head.0 & self.mask) + Sequence::STEP;
        let count = (self.limit.0.wrapping_sub(head.0).min(to_ring_end) / Sequence::STEP).min(most);
        // SAFETY: both are the tracker's, which this poster keeps.
        let slot = unsafe { head.slot(self.slots, self.mask) };
        SlotStretch { slot, counter, end: counter + count }
    }

    /// # Safety
    /// The latest stretch has pushed that many, and has not been ended before.
    #[inline(always)]
    pub(crate) unsafe fn end_stretch(&mut self, pushed: u32) {
        self.set_head(self.head().plus(pushed));
    }
}
