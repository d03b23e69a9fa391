//! The blocks that keep the CPU from consuming, and so recycling, a CQE that a peer has yet to see.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bareverbs::mlx5;
use bareverbs::uverbs::Attendant;

use crate::registered::{PeerPages, Registration};
use crate::{Op, PeerContext};

const FREE: u32 = 0;
const BUSY: u32 = 1;
/// Ends a chain.
const END: u32 = u32::MAX;

/// What a completion queue shares with its peeks.
pub(crate) struct WaitLink {
    pub(crate) context: PeerContext,
    pub(crate) ring: Registration,
    /// One word for each slot, which the peer clears.
    pub(crate) slots: PeerPages,
    pub(crate) attendant: Option<Arc<dyn Attendant>>,
    // Dropped after the registration, whose pages it keeps mapped.
    pub(crate) _handle: mlx5::CqHandle,
}

impl WaitLink {
    #[inline]
    fn is_busy(&self, slot: u32) -> bool {
        self.slots.word(slot as usize).load(Ordering::Acquire) != FREE
    }
}

/// One busy slot, which is cleared on drop unless a peer has done that.
pub(crate) struct Block {
    pub(crate) link: Arc<WaitLink>,
    slot: u32,
    is_cleared: bool,
}

impl Block {
    /// The descriptor with which a peer clears it.
    #[inline]
    pub(crate) fn release_op(&self) -> Op {
        Op::Store32 { target: self.link.slots.word_target(self.slot as usize), value: FREE }
    }

    /// Notes that that descriptor has run, after which the slot may be another peek's.
    pub(crate) fn note_cleared(&mut self) {
        self.is_cleared = true;
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if !self.is_cleared && self.link.ring.is_ours() {
            self.link.slots.word(self.slot as usize).store(FREE, Ordering::Release);
        }
    }
}

/// For each entry of the ring, the chain of slots that were taken for it. The links stay out of the peer's reach.
pub(crate) struct Chains {
    heads: Box<[u32]>,
    next: Box<[u32]>,
    free: u32,
}

impl Chains {
    /// As many slots as entries.
    pub(crate) fn new(entries: u32) -> Self {
        Self { heads: vec![END; entries as usize].into(), next: (1..entries).chain([END]).collect(), free: 0 }
    }

    /// Blocks `entry`, unless every slot is busy.
    #[inline]
    pub(crate) fn block(&mut self, link: &Arc<WaitLink>, entry: usize) -> Option<Block> {
        if self.free == END {
            self.sweep(link);
        }
        let slot = self.free;
        self.free = std::mem::replace(self.next.get_mut(slot as usize)?, self.heads[entry]);
        self.heads[entry] = slot;
        link.slots.word(slot as usize).store(BUSY, Ordering::Relaxed);
        // This store must not land after the peer's.
        mlx5::barrier::to_device();
        Some(Block { link: Arc::clone(link), slot, is_cleared: false })
    }

    /// Whether a slot of `entry` is still busy. It frees those that it finds cleared.
    #[inline]
    pub(crate) fn is_blocked(&mut self, link: &WaitLink, entry: usize) -> bool {
        while self.heads[entry] != END {
            let slot = self.heads[entry];
            if link.is_busy(slot) {
                return true;
            }
            self.heads[entry] = std::mem::replace(&mut self.next[slot as usize], self.free);
            self.free = slot;
        }
        false
    }

    /// Frees every cleared slot, wherever it is chained, and returns how many are busy.
    #[cold]
    pub(crate) fn sweep(&mut self, link: &WaitLink) -> usize {
        let mut busy = 0;
        for head in &mut self.heads {
            let mut slot = std::mem::replace(head, END);
            while slot != END {
                let is_busy = link.is_busy(slot);
                busy += usize::from(is_busy);
                let chain = if is_busy { &mut *head } else { &mut self.free };
                let rest = std::mem::replace(&mut self.next[slot as usize], *chain);
                (*chain, slot) = (slot, rest);
            }
        }
        busy
    }
}
