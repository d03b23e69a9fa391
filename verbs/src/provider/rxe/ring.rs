//! A ring that is shared with the kernel. Its indices are stored masked, and one slot stays empty.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};

use bareverbs_uverbs::{Context, Mapping};

use super::abi::MapInfo;
use crate::{Error, ErrorKind, Result};

const LOG_SLOT_BYTES: usize = 0;
const INDEX_MASK: usize = 4;
const PRODUCER: usize = 128;
const CONSUMER: usize = 256;
const SLOTS: usize = 384;

pub(super) struct Ring {
    mapping: Mapping,
    pub(super) slot_bytes: usize,
    pub(super) mask: u32,
}

impl Ring {
    pub(super) fn map(context: &Context, info: MapInfo, least_slot_bytes: usize) -> Result<Self> {
        let size = info.size as usize;
        let mapping = context
            .file()
            .mmap(info.offset, size)
            .map_err(|cause| Error::from(cause).context("cannot map a ring"))?;
        let mut ring = Self { mapping, slot_bytes: 0, mask: 0 };
        ring.slot_bytes = 1 << ring.word(LOG_SLOT_BYTES).load(Ordering::Relaxed).min(31);
        ring.mask = ring.word(INDEX_MASK).load(Ordering::Relaxed);
        if ring.slot_bytes < least_slot_bytes || SLOTS + (ring.mask as usize + 1) * ring.slot_bytes > size {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "the kernel's Soft-RoCE ring has an unknown layout",
            ));
        }
        Ok(ring)
    }

    fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: the ring's header is mapped and aligned, and the kernel uses its words atomically too.
        unsafe { self.mapping.at(offset).cast().as_ref() }
    }

    pub(super) fn producer(&self) -> u32 {
        self.word(PRODUCER).load(Ordering::Acquire)
    }

    pub(super) fn consumer(&self) -> u32 {
        self.word(CONSUMER).load(Ordering::Acquire)
    }

    pub(super) fn set_producer(&self, index: u32) {
        self.word(PRODUCER).store(index & self.mask, Ordering::Release);
    }

    pub(super) fn set_consumer(&self, index: u32) {
        self.word(CONSUMER).store(index & self.mask, Ordering::Release);
    }

    /// How many steps lead from `earlier` to `later`.
    pub(super) fn distance(&self, earlier: u32, later: u32) -> u32 {
        later.wrapping_sub(earlier) & self.mask
    }

    pub(super) fn slot(&self, index: u32) -> NonNull<u8> {
        self.mapping.at(SLOTS + (index & self.mask) as usize * self.slot_bytes)
    }
}
