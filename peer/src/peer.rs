//! What a peer device tells the library, and does for it.

use std::num::NonZeroU64;
use std::ptr::NonNull;

use bareverbs::Result;

use crate::Capabilities;

bareverbs::flags! {
    /// Who writes a buffer, and who reads it.
    Directions {
        /// The CPU writes it.
        FROM_CPU = 1,
        /// The adapter writes it.
        FROM_ADAPTER = 2,
        /// The peer writes it.
        FROM_PEER = 4,
        /// The CPU reads it.
        TO_CPU = 8,
        /// The adapter reads it.
        TO_ADAPTER = 16,
        /// The peer reads it.
        TO_PEER = 32,
    }
}

/// A buffer that the peer may supply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct BufferRequest {
    /// Its size in bytes.
    pub len: usize,
    /// What its address must be a multiple of.
    pub align: usize,
    /// Its main traffic, as a hint. The CPU may read and write any buffer.
    pub directions: Directions,
}

/// What lies behind a [`Region`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Memory {
    /// Ordinary memory. The doorbell of a software device is such.
    Host,
    /// A buffer that the peer has [allocated](Peer::allocate).
    Peer,
    /// An adapter's register.
    Io,
}

/// A range that descriptors are going to name. Small ones share their page with others, and the doorbell of several
/// queue pairs can be the very same range.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Region {
    /// Where the CPU has it mapped. The address's provenance is exposed.
    pub address: usize,
    /// Its size in bytes.
    pub len: usize,
    /// What lies behind it.
    pub memory: Memory,
    /// Whether it is a doorbell that others may ring too, so that a store to it must never be split.
    pub is_shared: bool,
}

/// A device that runs descriptors. Its methods are called when queues are created and dropped, never on the data
/// path, and from any thread.
///
/// # Safety
/// A buffer that it allocates has the size that was asked for, can be read and written by the CPU, and is touched
/// by nothing but descriptors until it is released.
pub unsafe trait Peer: Send + Sync + 'static {
    /// What errors call it.
    fn name(&self) -> &str;

    /// The descriptors that it can run.
    fn capabilities(&self) -> Capabilities;

    /// The longest [copy](crate::Op::CopyBlock) that it can run, in bytes.
    fn max_copy_bytes(&self) -> usize {
        0
    }

    /// Supplies a buffer, or `None` for host memory. The kernel must be able to pin one that the adapter uses.
    fn allocate(&self, _request: &BufferRequest) -> Result<Option<NonNull<u8>>> {
        Ok(None)
    }

    /// Frees a buffer.
    ///
    /// # Safety
    /// [`allocate`](Self::allocate) returned it for this request, and nothing uses it any more.
    unsafe fn release(&self, _buffer: NonNull<u8>, _request: &BufferRequest) {}

    /// Makes a region reachable, and returns the [id](crate::Target::id) by which descriptors will name it.
    ///
    /// # Safety
    /// The region's pages stay mapped until it has been unregistered.
    unsafe fn register(&self, region: &Region) -> Result<NonZeroU64>;

    /// Undoes one registration, before the region is released.
    ///
    /// # Safety
    /// [`register`](Self::register) returned `id` for this region, and no descriptor that names it can still run.
    unsafe fn unregister(&self, id: NonZeroU64, region: &Region);
}

/// The host's own processor: it runs every descriptor, and knows a region by its address.
pub(crate) struct Cpu;

// SAFETY: it allocates nothing.
unsafe impl Peer for Cpu {
    fn name(&self) -> &str {
        "the CPU"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::all()
    }

    fn max_copy_bytes(&self) -> usize {
        usize::MAX
    }

    unsafe fn register(&self, region: &Region) -> Result<NonZeroU64> {
        NonZeroU64::new(region.address as u64).ok_or_else(|| crate::invalid("the region's address is null"))
    }

    unsafe fn unregister(&self, _: NonZeroU64, _: &Region) {}
}
