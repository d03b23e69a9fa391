//! How pollers tell windows of the peers' invalidations without a lock, and which key a bind may take.

use std::sync::atomic::{AtomicU8, AtomicU16, Ordering};
use std::sync::{Arc, Mutex, Weak};

use bareverbs_mlx5::cqe::{Cqe, Opcode};
use bareverbs_uverbs::Mapping;

use crate::completion::CqShared;
use crate::{CqHandle, Device, Result, lock};

/// The bits of a key that change within one half of its variants.
const WITHIN_HALF: u32 = 0x7f;

pub(crate) struct WindowKeys {
    /// A [`History`] for each of the 2^24 key numbers, of which only the pages that are used take memory.
    histories: Mapping,
    /// Where invalidations can arrive.
    receive_queues: Mutex<Vec<Weak<CqShared>>>,
}

#[repr(C)]
struct History {
    /// The low byte of the latest key that a peer has invalidated, with bit 8 set; 0 after a bind.
    invalidated: AtomicU16,
    /// The low byte of the latest bind. It outlives its window, so that a completion that waits to be polled
    /// cannot be taken for that of the next window with this number. Only that window uses it.
    variant: AtomicU8,
}

impl Device {
    pub(crate) fn window_keys(&self) -> Result<&WindowKeys> {
        if let Some(keys) = self.adapter.window_keys.get() {
            return Ok(keys);
        }
        let histories = Mapping::anonymous(size_of::<History>() << 24)?;
        // If another thread was first, its table stays.
        Ok(self
            .adapter
            .window_keys
            .get_or_init(|| WindowKeys { histories, receive_queues: Mutex::default() }))
    }
}

impl WindowKeys {
    fn of(&self, key: u32) -> &History {
        // SAFETY: the mapping has an entry for every number, and zeros are valid atomics.
        unsafe { self.histories.start().cast::<History>().add((key >> 8) as usize).as_ref() }
    }

    /// Notes that a queue pair with windows completes its receives on `cq`.
    pub(crate) fn watch(&self, cq: &CqHandle) {
        let mut queues = lock(&self.receive_queues);
        queues.retain(|known| known.strong_count() > 0 && known.as_ptr() != Arc::as_ptr(&cq.0));
        queues.push(Arc::downgrade(&cq.0));
    }

    /// Records that a CQE has reported `key` as invalidated.
    pub(crate) fn note_invalidation(&self, key: u32) {
        self.of(key).invalidated.store(mark(key), Ordering::Release);
    }

    pub(super) fn was_invalidated_by_peer(&self, key: u32) -> bool {
        self.of(key).invalidated.load(Ordering::Acquire) == mark(key)
    }

    /// The key for the next bind of the window that has `key` now.
    ///
    /// Until that bind has run the window keeps its old low byte, or has 0. A peer that could invalidate it under
    /// either must not seem to have closed the bind.
    pub(super) fn successor(&self, key: u32) -> u32 {
        let mut variant = self.of(key).variant.load(Ordering::Relaxed).wrapping_add(1);
        while variant == 0 || variant == key as u8 {
            variant = variant.wrapping_add(1);
        }
        key & !0xff | u32::from(variant)
    }

    /// Whether a completion from the last round of the low byte could pass for the end of a bind with `key`, or of
    /// one soon after. It looks at the queues only once in each half of a round.
    pub(super) fn has_stale_invalidation(&self, key: u32) -> bool {
        let is_stale = |cqe: &Cqe| {
            cqe.opcode() == Opcode::ReceivedWithInvalidate.code() && cqe.immediate.get() ^ key <= WITHIN_HALF
        };
        u32::from(self.of(key).variant.load(Ordering::Relaxed) ^ key as u8) > WITHIN_HALF
            && lock(&self.receive_queues)
                .iter()
                .filter_map(Weak::upgrade)
                .any(|cq| CqHandle(cq).holds(is_stale))
    }

    /// Records that a bind with `key` is about to be posted.
    pub(super) fn note_bind(&self, key: u32) {
        let history = self.of(key);
        history.variant.store(key as u8, Ordering::Relaxed);
        history.invalidated.store(0, Ordering::Relaxed);
    }
}

fn mark(key: u32) -> u16 {
    0x100 | u16::from(key as u8)
}
