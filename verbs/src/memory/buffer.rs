//! Memory that no peer can reach, and that Rust may therefore borrow.

use std::ops::{Deref, DerefMut, RangeBounds};
use std::ptr::NonNull;

use super::allocation::Allocation;
use super::span::{Span, resolve, span_methods};
use crate::{Access, Device, MemoryOptions, Result};

/// Registered memory with one owner, which reads and writes its selected range as a slice.
///
/// Posting moves it into the queue, and its completion gives it back.
#[repr(transparent)]
pub struct Buffer(pub(super) Span);

/// Registered memory that nobody can change, so that clones of it can be in flight on many queue pairs.
#[derive(Clone)]
#[repr(transparent)]
pub struct SharedBuffer(pub(super) Span);

span_methods!(Buffer);
span_methods!(SharedBuffer);

impl Device {
    /// Allocates and registers `len` zeroed, page-aligned bytes. For many small buffers, use a
    /// [pool](Self::pool) or [cut](Buffer::split_off) a large one.
    pub fn alloc(&self, len: usize) -> Result<Buffer> {
        self.alloc_with(len, &MemoryOptions::new())
    }

    /// As [`alloc`](Self::alloc), on huge pages, on another node, or registered in another way.
    pub fn alloc_with(&self, len: usize, options: &MemoryOptions) -> Result<Buffer> {
        let allocation = Allocation::zeroed(self, len, Access::empty(), options)?;
        Span::whole(self, allocation).map(Buffer).map_err(|(error, _)| error)
    }

    /// Registers the contents of `bytes` where they are, and takes them out of it. After a failure `bytes` is
    /// as it was. [`Buffer::into_vec`] gives them back.
    pub fn register(&self, bytes: &mut Vec<u8>) -> Result<Buffer> {
        self.adopt(bytes, Access::empty()).map(Buffer)
    }

    /// Registers memory that something else owns.
    ///
    /// # Safety
    /// `memory` is initialised, and stays valid and otherwise untouched until the buffer and all that is cut
    /// from it have been dropped. A buffer that is never given back by its queue is never dropped.
    pub unsafe fn register_foreign(&self, memory: NonNull<[u8]>) -> Result<Buffer> {
        // SAFETY: passed on to the caller.
        let allocation = unsafe { Allocation::foreign(memory, Access::empty()) };
        Span::whole(self, allocation).map(Buffer).map_err(|(error, _)| error)
    }

    pub(super) fn adopt(&self, bytes: &mut Vec<u8>, rights: Access) -> Result<Span> {
        Span::whole(self, Allocation::owning(std::mem::take(bytes), rights)).map_err(
            |(error, mut allocation)| {
                *bytes = allocation.release_vec().unwrap_or_default();
                error
            },
        )
    }
}

impl Buffer {
    /// Cuts the whole buffer in two at byte `at`, and returns the second part. Each part selects all of itself.
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        let second = resolve(at.., self.capacity())?;
        self.0.detach_from_pool();
        let second = self.0.piece(second);
        self.0.shrink(0..at);
        Ok(Self(second))
    }

    /// Gives up writing, in exchange for cloning.
    pub fn freeze(mut self) -> SharedBuffer {
        self.0.detach_from_pool();
        SharedBuffer(self.0)
    }

    /// Deregisters the buffer, and returns the vector that it was [made from](Device::register). It fails if it
    /// was made otherwise, or while another part of that vector lives.
    pub fn into_vec(self) -> Result<Vec<u8>, Self> {
        self.0.release_vec().map_err(Self)
    }
}

impl SharedBuffer {
    /// Another buffer over `range`, counted from the start of the whole buffer.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self(self.0.piece(resolve(range, self.capacity())?)))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised and belong to this buffer alone. It is neither posted nor
        // bound to a window, since both move it, and its region has no remote right.
        unsafe { NonNull::slice_from_raw_parts(self.0.start(), self.len()).as_ref() }
    }
}

impl DerefMut for Buffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { NonNull::slice_from_raw_parts(self.0.start(), self.len()).as_mut() }
    }
}

impl Deref for SharedBuffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, and neither a clone nor the device ever writes them.
        unsafe { NonNull::slice_from_raw_parts(self.0.start(), self.len()).as_ref() }
    }
}
