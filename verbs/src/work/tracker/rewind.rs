//! Taking back the newest requests, which the device has never heard of.

use super::{Poster, Record, Sequence};

impl Poster {
    /// Takes the requests from `first` on, oldest first.
    ///
    /// # Safety
    /// Those requests have been pushed, and no CQE will ever name them, so the poller stops short of them.
    pub(crate) unsafe fn rewind(&mut self, first: Sequence) -> Vec<Record> {
        // SAFETY: the slot is one of this tracker's. It is filled, and the head is about to say that it is not.
        let take = |step| unsafe { first.plus(step).slot(self.slots, self.mask).as_ref().read() };
        let records = (0..self.head().since(first)).map(take).collect();
        self.set_head(first);
        self.allow(0);
        records
    }
}
