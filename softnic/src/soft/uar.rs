//! Doorbell pages.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};

use bareverbs_mlx5::abi::{alloc_uar, uar_type};
use bareverbs_mlx5::uar::UAR_BYTES;
use bareverbs_uverbs::{Call, Mapping, page_size};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::context::{Context, Object};
use super::{errno, require};

/// One UAR, in a page of its own.
pub(super) struct Uar {
    pub(super) id: u32,
    /// Where the program has mapped it, and the device's own view of the same page.
    mapped: OnceLock<(usize, Mapping)>,
}

impl Uar {
    /// The offset of `address`, if it lies in this UAR.
    #[inline]
    pub(super) fn offset_of(&self, address: usize) -> Option<usize> {
        address.checked_sub(self.mapped.get()?.0).filter(|&offset| offset < UAR_BYTES)
    }

    /// Copies out what the program has stored at `offset`.
    pub(super) fn read(&self, offset: usize, into: &mut [u8]) {
        if let Some((_, page)) = self.mapped.get().filter(|_| offset + into.len() <= UAR_BYTES) {
            // SAFETY: the range is inside the device's own mapping, and only the calling thread rings there.
            unsafe { into.as_mut_ptr().copy_from_nonoverlapping(page.at(offset).as_ptr(), into.len()) };
        }
    }
}

impl Context {
    pub(super) fn alloc_uar(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        if call.constant(alloc_uar::TYPE)? > uar_type::NON_CACHED.into() {
            return errno(libc::EOPNOTSUPP);
        }
        // A completion queue names its UAR in 16 bits.
        let Some(id) = (1..=u16::MAX.into()).find(|&id| self.uar(id).is_err()) else {
            return errno(libc::ENOMEM);
        };
        call.output(alloc_uar::MMAP_OFFSET, &(u64::from(id) * page_size() as u64))?;
        call.output(alloc_uar::MMAP_LENGTH, &(page_size() as u32))?;
        call.output(alloc_uar::PAGE_ID, &id)?;
        let uar = Arc::new(Uar { id, mapped: OnceLock::new() });
        self.uars.retain(|_, known| known.strong_count() > 0);
        self.uars.insert(id, Arc::downgrade(&uar));
        call.created(alloc_uar::HANDLE, self.add(Object::Uar(uar), &[]))
    }

    pub(super) fn uar(&self, id: u32) -> io::Result<Arc<Uar>> {
        self.uars.get(&id).and_then(|uar| uar.upgrade()).map_or(errno(libc::EINVAL), Ok)
    }

    pub(super) fn map_uar(&self, offset: u64, len: usize) -> io::Result<Mapping> {
        require(len == page_size() && offset.is_multiple_of(len as u64))?;
        let uar = self.uar((offset / len as u64).try_into().unwrap_or(0))?;
        let file = File::from(memfd_create("bareverbs-uar", MFdFlags::MFD_CLOEXEC)?);
        file.set_len(len as u64)?;
        let (theirs, ours) = (Mapping::shared(file.as_fd(), 0, len)?, Mapping::shared(file.as_fd(), 0, len)?);
        require(uar.mapped.set((theirs.address() as usize, ours)).is_ok())?;
        Ok(theirs)
    }
}
