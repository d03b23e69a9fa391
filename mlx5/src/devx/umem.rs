//! Memory that firmware commands can name.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};

use bareverbs_uverbs::abi::verbs::access;
use bareverbs_uverbs::{self as uverbs, Command, Mapping};

use super::abi::{self, register_umem};
use super::object::{Resource, Share, sealed};
use super::{Devx, Result};
use crate::backing::{Backing, map_ring};

/// Pinned memory, which commands name by its [`id`](Self::id) and an offset: for rings, doorbell records and
/// memory keys.
///
/// The device may write to it at any time, so it is copied in and out and is never a slice.
#[derive(Debug)]
pub struct Umem {
    backing: Arc<Backing<Option<Mapping>>>,
    start: NonNull<u8>,
    len: usize,
    id: u32,
}

// SAFETY: the memory belongs to no thread, and this type touches it only through atomics.
unsafe impl Send for Umem {}
// SAFETY: as above.
unsafe impl Sync for Umem {}

impl Devx {
    /// Allocates and pins `len` bytes of zeros, which begin on a page.
    pub fn allocate(&self, len: usize) -> Result<Umem> {
        let mapping = map_ring(len)?;
        // SAFETY: the result owns the mapping.
        unsafe { self.pin(mapping.start(), len, Some(mapping)) }
    }

    /// Pins memory of the caller's.
    ///
    /// # Safety
    /// The memory stays writable, and no reference to it exists, until the result and every object that uses
    /// it have been dropped.
    pub unsafe fn register(&self, memory: NonNull<[u8]>) -> Result<Umem> {
        // SAFETY: passed on to the caller.
        unsafe { self.pin(memory.cast(), memory.len(), None) }
    }

    unsafe fn pin(&self, start: NonNull<u8>, len: usize, owner: Option<Mapping>) -> Result<Umem> {
        let (address, length, mut id) = (start.as_ptr().expose_provenance() as u64, len as u64, 0u32);
        let register = Command::new(abi::UMEM_REGISTER)
            .creates(register_umem::HANDLE)
            .input(register_umem::ADDR, &address)
            .input(register_umem::LEN, &length)
            .constant(register_umem::ACCESS, access::LOCAL_WRITE | access::REMOTE_WRITE | access::REMOTE_READ)
            // Left to choose a larger page, the kernel would allow no object at an offset.
            .constant(register_umem::PGSZ_BITMAP, uverbs::page_size() as u64)
            .output(register_umem::OUT_ID, &mut id);
        // SAFETY: the caller keeps the memory alive, and the handle is new.
        let object = unsafe {
            let handle = self.context.execute("pin memory for firmware objects", register)?;
            uverbs::Object::adopt(&self.context, abi::UMEM_DEREGISTER, handle)
        };
        Ok(Umem { backing: Arc::new(Backing::new(object, owner, |_| Ok(()))), start, len, id })
    }
}

impl Umem {
    /// The firmware's number for it.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// The memory itself.
    pub fn memory(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start, self.len)
    }

    fn cells(&self, offset: usize, len: usize) -> &[AtomicU8] {
        // SAFETY: the memory lives as long as `self`, and is only ever shared as atomics.
        let all = unsafe { std::slice::from_raw_parts(self.start.as_ptr().cast::<AtomicU8>(), self.len) };
        &all[offset..][..len]
    }

    /// Copies bytes out.
    ///
    /// # Panics
    /// If they lie beyond the end.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        for (cell, byte) in self.cells(offset, bytes.len()).iter().zip(bytes) {
            *byte = cell.load(Ordering::Relaxed);
        }
    }

    /// Copies bytes in.
    ///
    /// # Panics
    /// If they lie beyond the end.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        for (cell, byte) in self.cells(offset, bytes.len()).iter().zip(bytes) {
            cell.store(*byte, Ordering::Relaxed);
        }
    }

    /// Stores one word of a doorbell record: big-endian, in one access, and after all earlier writes.
    ///
    /// # Panics
    /// If the word lies beyond the end or is not aligned.
    pub fn write_record(&mut self, offset: usize, counter: u32) {
        let word = self.cells(offset, size_of::<u32>()).as_ptr().cast::<AtomicU32>();
        assert!(word.is_aligned(), "a doorbell record at offset {offset} is not aligned to 4 bytes");
        crate::barrier::to_device();
        // SAFETY: the word is in bounds and aligned, and `&mut self` rules out accesses of another size.
        unsafe { &*word }.store(counter.to_be(), Ordering::Release);
    }
}

impl Resource for Umem {}

impl sealed::Sealed for Umem {
    fn share(&self) -> Share {
        self.backing.clone()
    }
}
