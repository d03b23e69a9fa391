//! Finding an entry in a completion ring, and telling whether the device has written it.

use std::mem::offset_of;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, Ordering};

use crate::cqe::{Cqe, Entry, NEVER_WRITTEN, op_own};
use crate::{CqIndex, barrier};

/// Where the entries are. The queue's handle keeps them mapped.
#[derive(Debug, Clone, Copy)]
pub(super) struct Ring {
    /// The CQE within the first entry.
    pub(super) first: NonNull<Cqe>,
    pub(super) entries: u32,
    pub(super) stride: usize,
}

// SAFETY: it points into a mapping, which belongs to no thread.
unsafe impl Send for Ring {}
// SAFETY: as above; the callers of its methods settle who may touch an entry.
unsafe impl Sync for Ring {}

impl Ring {
    #[inline(always)]
    pub(super) fn cqe(&self, index: CqIndex) -> NonNull<Cqe> {
        // SAFETY: the slot is inside the ring.
        unsafe { self.first.byte_add(index.slot(self.entries) * self.stride) }
    }

    #[inline(always)]
    pub(super) fn op_own(&self, index: CqIndex) -> &AtomicU8 {
        // SAFETY: the byte is inside the ring.
        unsafe { self.cqe(index).byte_add(offset_of!(Cqe, op_own)).cast().as_ref() }
    }

    /// # Safety
    /// The entry is ready and unconsumed.
    #[inline]
    pub(super) unsafe fn entry(&self, index: CqIndex) -> Entry {
        // SAFETY: passed on to the caller.
        let cqe = unsafe { self.cqe(index).read() };
        if cqe.op_own & op_own::DATA_IN_64_BYTES != 0 && self.stride > size_of::<Cqe>() {
            // SAFETY: in such a ring, the 64 bytes before a CQE belong to its entry.
            return Entry::new(cqe, unsafe { self.cqe(index).sub(1).cast().read() });
        }
        Entry::from(cqe)
    }

    /// The entry at `index`, if the device has written it on that lap.
    #[inline(always)]
    pub(super) fn ready(&self, index: CqIndex) -> Option<NonNull<Cqe>> {
        let cqe = self.cqe(index);
        let last_byte = self.op_own(index).load(Ordering::Acquire);
        if last_byte & op_own::OWNER != index.owner_bit(self.entries) || last_byte >= NEVER_WRITTEN {
            return None;
        }
        barrier::from_device();
        Some(cqe)
    }
}

/// The poller's place in a [`Ring`]. What changes only once a lap is worked out only then.
#[derive(Debug, Clone, Copy)]
pub(super) struct Cursor {
    pub(super) cqe: NonNull<Cqe>,
    /// The consumer index, within its 24 bits. It can leave them only at the end of a lap.
    pub(super) index: u32,
    slot_mask: u32,
    owner_bit: usize,
}

// SAFETY: as for the ring.
unsafe impl Send for Cursor {}
// SAFETY: as for the ring.
unsafe impl Sync for Cursor {}

impl Cursor {
    #[inline]
    pub(super) fn at(ring: &Ring, index: CqIndex) -> Self {
        Self {
            cqe: ring.cqe(index),
            index: index.get(),
            slot_mask: ring.entries - 1,
            owner_bit: index.owner_bit(ring.entries).into(),
        }
    }

    /// The entry's last byte, with the owner bit clear if it is of this lap.
    #[inline(always)]
    pub(super) fn op_own(&self) -> usize {
        // SAFETY: the CQE is inside the ring.
        unsafe { load_op_own(self.cqe) ^ self.owner_bit }
    }

    /// Whether what [`op_own`](Self::op_own) has returned is of an earlier lap, or of none.
    #[inline(always)]
    pub(super) fn is_unwritten(last_byte: usize) -> bool {
        last_byte & usize::from(op_own::OWNER) != 0 || last_byte >= NEVER_WRITTEN.into()
    }

    /// Moves to the next entry, and returns its index.
    ///
    /// # Safety
    /// The cursor is in `ring`.
    #[inline(always)]
    pub(super) unsafe fn advance(&mut self, ring: &Ring) -> u32 {
        let index = self.index + 1;
        if index & self.slot_mask == 0 {
            return self.begin_lap(ring);
        }
        // SAFETY: that was not the ring's last entry.
        self.cqe = unsafe { self.cqe.byte_add(ring.stride) };
        self.index = index;
        index
    }

    #[cold]
    #[inline(never)]
    fn begin_lap(&mut self, ring: &Ring) -> u32 {
        *self = Self::at(ring, CqIndex::new(self.index + 1));
        self.index
    }
}

/// An acquiring load of a CQE's last byte. Left to itself on x86-64, the compiler widens it twice.
///
/// # Safety
/// The CQE is mapped.
#[inline(always)]
unsafe fn load_op_own(cqe: NonNull<Cqe>) -> usize {
    let byte;
    // SAFETY: passed on to the caller. Every load acquires on x86-64, and the compiler moves none across this.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!(
            "movzx {byte:e}, byte ptr [{cqe} + {offset}]",
            byte = lateout(reg) byte,
            cqe = in(reg) cqe.as_ptr(),
            offset = const offset_of!(Cqe, op_own),
            options(nostack, preserves_flags),
        );
    }
    // SAFETY: passed on to the caller.
    #[cfg(not(target_arch = "x86_64"))]
    unsafe {
        byte =
            cqe.byte_add(offset_of!(Cqe, op_own)).cast::<AtomicU8>().as_ref().load(Ordering::Acquire).into();
    }
    byte
}
