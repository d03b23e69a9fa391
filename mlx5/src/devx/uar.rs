//! Doorbell registers for queues that firmware commands create.

use std::ptr::NonNull;
use std::sync::Arc;

use bareverbs_uverbs::Attendant;

use super::object::{Resource, Share, sealed};
use super::{Devx, Result};
use crate::abi::uar_type;
use crate::uar::{ARM_OFFSET, DOORBELL_OFFSET, Page, UAR_BYTES};
use crate::wqe::BLOCK_BYTES;
use crate::{barrier, mmio};

/// How a [`Uar`] is mapped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum UarKind {
    /// Write-combining, so that a WQE can travel with its doorbell. Refused where the CPU cannot combine.
    BlueFlame,
    /// Non-cached, for plain doorbells.
    NonCached,
}

/// A page of doorbell registers. The device heeds a doorbell only on the UAR that its queue was created with.
#[derive(Debug)]
pub struct Uar {
    page: Arc<Page>,
    attendant: Option<Arc<dyn Attendant>>,
    /// The size of each half of the send register, or 0 without BlueFlame.
    half_bytes: usize,
    next_half: usize,
}

impl Devx {
    /// Allocates and maps a UAR.
    pub fn uar(&self, kind: UarKind) -> Result<Uar> {
        let (kind, half_bytes) = match kind {
            UarKind::BlueFlame => (uar_type::BLUEFLAME, self.blueflame_register_bytes / 2),
            UarKind::NonCached => (uar_type::NON_CACHED, 0),
        };
        let page = Page::allocate(&self.context, kind)?;
        Ok(Uar { attendant: page.object.attendant(), page, half_bytes, next_half: 0 })
    }
}

impl Uar {
    /// The firmware's number for it, which a context's `UAR_PAGE` takes.
    pub fn id(&self) -> u32 {
        self.page.first_id
    }

    /// The registers themselves. They must never be read.
    pub fn registers(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.page.mapping.start(), UAR_BYTES)
    }

    /// Tells the device of the WQEs up to `last`, which are in their ring and counted in its doorbell record.
    ///
    /// A BlueFlame UAR carries the whole of `last` if it is a number of blocks that fits the register. Otherwise
    /// only its first eight bytes are used.
    ///
    /// # Safety
    /// The WQEs touch no memory that Rust code is using, and this is the process that allocated the UAR.
    ///
    /// # Panics
    /// If `last` is shorter than eight bytes.
    pub unsafe fn ring(&mut self, last: &[u8]) {
        let first = *last.first_chunk().expect("a doorbell is the first eight bytes of a WQE");
        let offset = DOORBELL_OFFSET + self.next_half;
        self.next_half ^= self.half_bytes;
        match last.as_chunks::<BLOCK_BYTES>() {
            (blocks, []) if last.len() <= self.half_bytes => {
                self.store(offset, first, last.len(), |register| {
                    for (index, block) in blocks.iter().enumerate() {
                        // SAFETY: the blocks fit this half of the register.
                        unsafe {
                            mmio::write_block(register.add(index * BLOCK_BYTES), zerocopy::transmute!(*block))
                        };
                    }
                })
            }
            _ => self.store_word(offset, first),
        }
    }

    /// Asks for an event from a completion queue. `word` must already be in the second word of its record.
    /// It does nothing in a forked child, which lacks the page.
    pub fn arm(&self, cq_number: u32, word: u32) {
        if self.page.object.context().process().is_current() {
            self.store_word(ARM_OFFSET, (u64::from(word) << 32 | u64::from(cq_number)).to_be_bytes());
        }
    }

    /// To be called on finding a completion queue empty. A software device then gets the calling thread for a
    /// moment, and on an adapter nothing happens.
    #[inline]
    pub fn idle(&self) {
        if let Some(attendant) = &self.attendant {
            attendant.idle();
        }
    }

    fn store_word(&self, offset: usize, word: [u8; 8]) {
        // SAFETY: every register is aligned, and is mapped in the only process that gets here.
        self.store(offset, word, word.len(), |register| unsafe {
            mmio::write_word(register, u64::from_ne_bytes(word))
        });
    }

    fn store(&self, offset: usize, first: [u8; 8], len: usize, write: impl FnOnce(NonNull<u8>)) {
        let register = self.page.mapping.at(offset);
        barrier::wc_start();
        write(register);
        barrier::flush_writes();
        if let Some(attendant) = &self.attendant {
            attendant.doorbell(register.as_ptr().expose_provenance(), first, len);
        }
    }
}

impl Resource for Uar {}

impl sealed::Sealed for Uar {
    fn share(&self) -> Share {
        self.page.clone()
    }
}
