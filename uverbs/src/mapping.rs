//! Owned memory mappings.

use std::any::Any;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};

use crate::Process;

/// The system's page size in bytes.
pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Page-aligned memory that a device may read or write.
///
/// It hands out pointers and never references. A forked child does not unmap it: the kernel leaves device
/// pages out of the child, where the same addresses may since have been given to something else.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
    process: Process,
    companion: Option<Box<dyn Any + Send + Sync>>,
    /// Whether the companion frees the memory.
    is_foreign: bool,
}

// SAFETY: a mapping belongs to the process, not to a thread, and this type never touches its contents.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `len` private bytes of zeros.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        Self::map(len, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0)
    }

    /// Maps `len` bytes of `file`, shared, for reading and writing.
    pub fn shared(file: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Self> {
        Self::map(len, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, file.as_raw_fd(), offset)
    }

    /// Maps `len` bytes of `file`, shared, for reading only.
    pub fn shared_read_only(file: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Self> {
        Self::map(len, libc::PROT_READ, libc::MAP_SHARED, file.as_raw_fd(), offset)
    }

    pub(crate) fn map(len: usize, protection: i32, flags: i32, fd: i32, offset: u64) -> io::Result<Self> {
        // SAFETY: with no fixed address, the new mapping replaces nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, fd, offset as libc::off_t) };
        match NonNull::new(start.cast()) {
            Some(first) if start != libc::MAP_FAILED => Ok(Self {
                start: first,
                len,
                process: Process::current(),
                companion: None,
                is_foreign: false,
            }),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Wraps memory that `owner` frees when it is dropped.
    ///
    /// # Safety
    /// The memory is initialised, can be read and written until then, and no reference to it exists meanwhile: safe
    /// code can expose a mapping to a device.
    pub unsafe fn foreign(memory: NonNull<[u8]>, owner: impl Any + Send + Sync) -> Self {
        let (start, len) = (memory.cast(), memory.len());
        Self { start, len, process: Process::current(), companion: Some(Box::new(owner)), is_foreign: true }
    }

    /// Attaches a value that is dropped just before the memory is unmapped.
    #[must_use]
    pub fn with_companion(mut self, companion: impl Any + Send + Sync) -> Self {
        self.companion = Some(Box::new((companion, self.companion.take())));
        self
    }

    /// The first byte.
    #[inline(always)]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// The byte at `offset`.
    ///
    /// # Panics
    /// If `offset` lies beyond the mapping's end.
    #[inline]
    pub fn at(&self, offset: usize) -> NonNull<u8> {
        assert!(offset <= self.len, "offset {offset} is outside a mapping of {} bytes", self.len);
        // SAFETY: the offset is inside the mapping, or just behind it.
        unsafe { self.start.add(offset) }
    }

    /// The address of the first byte, as the kernel's structures carry it.
    pub fn address(&self) -> u64 {
        self.start.as_ptr().expose_provenance() as u64
    }

    /// The length that was asked for, in bytes.
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let companion = self.companion.take();
        if !self.process.is_current() {
            return std::mem::forget(companion);
        }
        drop(companion);
        if self.is_foreign {
            return;
        }
        // SAFETY: this value owns exactly that mapping.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
