//! Taking back the newest requests, which the device has never heard of.

use std::sync::atomic::Ordering;

use super::{Poster, Record};

impl Poster {
    /// The sequence number of the next request.
    #[inline]
    pub(crate) fn head(&self) -> u32 {
        self.head
    }

    /// Takes the requests from sequence number `first` on, oldest first.
    ///
    /// # Safety
    /// Those requests have been pushed, and no CQE will ever name them, so the poller stops short of them.
    pub(crate) unsafe fn rewind(&mut self, first: u32) -> Vec<Record> {
        let take = |step| {
            let sequence = first.wrapping_add(step);
            let slot = &self.tracker.slots[(sequence & self.mask) as usize];
            slot.filled.store(sequence, Ordering::Relaxed);
            // SAFETY: the slot was filled, and now reads as empty.
            unsafe { slot.read() }
        };
        let records = (0..self.head.wrapping_sub(first)).map(take).collect();
        self.head = first;
        self.allow(0);
        records
    }
}
