//! What a send queue adds to a trace.

use super::SendQueue;
use crate::trace::{Kind, Step};
use crate::wqe::{Addressing, BLOCK_BYTES};

impl SendQueue {
    /// Records the WQEs since the last doorbell, and then this one, which stored `len` bytes.
    #[cold]
    #[inline(never)]
    pub(super) fn trace_doorbell(&mut self, first_word: u64, len: usize) {
        let kind = match self.owner.0.addressing {
            Addressing::Connected => Kind::Send,
            Addressing::PerRequest => Kind::AddressedSend,
        };
        let mut step = Step::on(self.owner.number());
        let mut blocks_left = self.next.since(self.traced).min(self.block_mask.saturating_add(1));
        while blocks_left > 0 {
            let at = self.next.plus(blocks_left.wrapping_neg());
            let wqe = self.copy_wqe(at);
            step = step.add(kind, at.get().into(), &wqe);
            blocks_left = blocks_left.saturating_sub(wqe.len().div_ceil(BLOCK_BYTES).max(1) as u16);
        }
        self.traced = self.next;
        let doorbell = match len {
            0 => Kind::Deferred,
            1..BLOCK_BYTES => Kind::Doorbell,
            _ => Kind::BlueFlame,
        };
        step.add(doorbell, self.next.get().into(), &first_word.to_ne_bytes()).write();
    }
}
