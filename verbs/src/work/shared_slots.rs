//! The receives in flight on a shared receive queue. They complete in any order, so each has the slot of its
//! WQE's index, and the poller tells the poster of the slots that it has emptied through a ring of indices.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, Ordering};

use super::Record;
use crate::completion::LingeringRoom;

#[derive(Default)]
struct Slot {
    record: UnsafeCell<Option<Record>>,
    filled: AtomicBool,
}

/// Every queue pair that can take from the queue keeps this alive, and so its buffers, until it has stopped.
pub(crate) struct SharedSlots {
    slots: Box<[Slot]>,
    /// As long as `slots`, which is a power of two.
    emptied: Box<[AtomicU16]>,
    /// How many slots have ever been emptied. Only the poller writes it.
    emptied_count: AtomicU32,
    _room: LingeringRoom,
}

// SAFETY: `filled` and `emptied_count` hand each record from one thread to the other, with release and acquire.
unsafe impl Sync for SharedSlots {}

impl SharedSlots {
    pub(crate) fn new(count: usize, room: LingeringRoom) -> Self {
        let count = count.next_power_of_two();
        Self {
            slots: (0..count).map(|_| Slot::default()).collect(),
            emptied: (0..count).map(|_| AtomicU16::new(0)).collect(),
            emptied_count: AtomicU32::new(0),
            _room: room,
        }
    }

    /// # Safety
    /// The caller is the only poster, and the slot is new or has been reported as [emptied](Self::emptied).
    #[inline]
    pub(crate) unsafe fn fill(&self, index: u16, record: Record) {
        let slot = &self.slots[usize::from(index)];
        // SAFETY: the poller does not look at the record before `filled` says so.
        unsafe { slot.record.get().write(Some(record)) };
        slot.filled.store(true, Ordering::Release);
    }

    /// Takes the receive at `index`, if there is one.
    ///
    /// # Safety
    /// The caller is the only poller.
    #[inline]
    pub(crate) unsafe fn take(&self, index: u16) -> Option<Record> {
        let slot = self.slots.get(usize::from(index)).filter(|slot| slot.filled.load(Ordering::Acquire))?;
        // SAFETY: the poster leaves a filled slot alone until it is reported below.
        let record = unsafe { (*slot.record.get()).take() };
        slot.filled.store(false, Ordering::Relaxed);
        let count = self.emptied_count.load(Ordering::Relaxed);
        self.place(count).store(index, Ordering::Relaxed);
        self.emptied_count.store(count.wrapping_add(1), Ordering::Release);
        record
    }

    /// Takes the receives that are left.
    pub(crate) fn drain(&mut self) -> impl Iterator<Item = Record> {
        self.slots.iter_mut().filter_map(|slot| std::mem::take(slot).record.into_inner())
    }

    #[inline]
    pub(crate) fn emptied_count(&self) -> u32 {
        self.emptied_count.load(Ordering::Acquire)
    }

    /// The slot that was emptied as number `sequence`, which is below [the count](Self::emptied_count).
    #[inline]
    pub(crate) fn emptied(&self, sequence: u32) -> u16 {
        self.place(sequence).load(Ordering::Relaxed)
    }

    #[inline]
    fn place(&self, sequence: u32) -> &AtomicU16 {
        &self.emptied[sequence as usize & (self.emptied.len() - 1)]
    }
}
