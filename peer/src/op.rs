//! Descriptors: the stores, fences and waits that a peer runs.

use std::num::NonZeroU64;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

use bareverbs::mlx5::{barrier, write_blueflame};
use bareverbs::{Result, mlx5};

bareverbs::flags! {
    /// The descriptors that a peer can run. Each is `1 << code` of its [`Op`].
    Capabilities {
        /// [`Op::Fence`].
        FENCE = 1 << 0,
        /// [`Op::Store64`].
        STORE_64 = 1 << 2,
        /// [`Op::CopyBlock`].
        COPY_BLOCK = 1 << 3,
        /// [`Op::Store32`].
        STORE_32 = 1 << 4,
        /// [`Op::PollAnd`].
        POLL_AND = 1 << 12,
        /// [`Op::PollNor`].
        POLL_NOR = 1 << 13,
        /// [`Op::PollGeq`].
        POLL_GEQ = 1 << 14,
    }

    /// What a fence orders, for which observer, and in which memory.
    Fence {
        /// It orders reads.
        READS = 1,
        /// It orders writes.
        WRITES = 2,
        /// The CPU sees that order.
        FOR_CPU = 4,
        /// The adapter sees that order.
        FOR_ADAPTER = 8,
        /// The earlier accesses are to host memory.
        HOST_MEMORY = 16,
        /// The earlier accesses are to the peer's memory.
        PEER_MEMORY = 32,
    }
}

/// A place in a [registered](crate::Peer::register) region.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Target {
    pub(crate) id: NonZeroU64,
    pub(crate) offset: usize,
    pub(crate) host_address: usize,
}

impl Target {
    /// What the peer returned when it registered the region.
    pub fn id(self) -> NonZeroU64 {
        self.id
    }

    /// The distance from the region's start, in bytes.
    pub fn offset(self) -> usize {
        self.offset
    }

    /// Where the CPU has the same place mapped.
    pub fn host_pointer(self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.host_address)
    }
}

/// One descriptor. Its data is already in the device's byte order: the peer stores and compares it as a native
/// word. Accesses that follow a poll see whatever was written before the word that ended it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Op {
    /// Orders earlier accesses before later ones.
    Fence(Fence),
    /// Stores `value` in one access.
    Store64 { target: Target, value: u64 },
    /// Copies `len` bytes, a multiple of 64, in ascending order.
    CopyBlock { target: Target, source: Target, len: usize },
    /// Stores `value` in one access.
    Store32 { target: Target, value: u32 },
    /// Waits until the word has a 1 bit where `mask` has one.
    PollAnd { target: Target, mask: u32 },
    /// Waits until the word has a 0 bit where `mask` has one.
    PollNor { target: Target, mask: u32 },
    /// Waits until the word minus `value`, wrapping and signed, is not negative.
    PollGeq { target: Target, value: u32 },
}

/// A fence that orders nothing, to fill storage with.
impl Default for Op {
    fn default() -> Self {
        Self::Fence(Fence::empty())
    }
}

impl Op {
    /// The capability that it needs.
    pub fn capability(&self) -> Capabilities {
        match self {
            Self::Fence(_) => Capabilities::FENCE,
            Self::Store64 { .. } => Capabilities::STORE_64,
            Self::CopyBlock { .. } => Capabilities::COPY_BLOCK,
            Self::Store32 { .. } => Capabilities::STORE_32,
            Self::PollAnd { .. } => Capabilities::POLL_AND,
            Self::PollNor { .. } => Capabilities::POLL_NOR,
            Self::PollGeq { .. } => Capabilities::POLL_GEQ,
        }
    }

    /// Its number in PeerDirect Async.
    pub fn code(&self) -> u32 {
        self.capability().bits().trailing_zeros()
    }

    /// Runs it on this thread, with plain loads and stores. Returns `false` for a poll that has to go on waiting.
    ///
    /// # Safety
    /// It is unchanged from an [`InFlight`](crate::InFlight) that has not been finished, and it is its turn in
    /// that stream. Once it has returned `true` it is not run again.
    pub unsafe fn try_run(&self) -> bool {
        // SAFETY: the list keeps each target mapped, and targets are aligned for their descriptors.
        let word = |target: Target| unsafe { AtomicU32::from_ptr(target.host_pointer().cast()) };
        let poll = |target, is_over: &dyn Fn(u32) -> bool| {
            let over = is_over(word(target).load(Ordering::Acquire));
            barrier::from_device();
            over
        };
        match *self {
            Self::PollAnd { target, mask } => return poll(target, &|word| word & mask != 0),
            Self::PollNor { target, mask } => return poll(target, &|word| !(word | mask) != 0),
            Self::PollGeq { target, value } => return poll(target, &|word| has_reached(word, value)),
            Self::Fence(_) => {
                fence(Ordering::AcqRel);
                barrier::wc_start();
            }
            Self::Store32 { target, value } => {
                // The record alone can start a request, so the payload that user work wrote must precede it.
                barrier::to_device();
                word(target).store(value, Ordering::Release);
            }
            Self::Store64 { target, value } => {
                // SAFETY: as above.
                unsafe { AtomicU64::from_ptr(target.host_pointer().cast()) }.store(value, Ordering::Relaxed);
                barrier::flush_writes();
            }
            Self::CopyBlock { target, source, len } => {
                debug_assert!(len.is_multiple_of(mlx5::wqe::BLOCK_BYTES));
                // SAFETY: as above, and nothing writes the source before a later commit has run.
                unsafe {
                    let wqe = std::slice::from_raw_parts(source.host_pointer(), len);
                    write_blueflame(NonNull::new_unchecked(target.host_pointer()), wqe);
                }
            }
        }
        true
    }
}

/// The cyclic comparison of [`Op::PollGeq`].
pub(crate) fn has_reached(word: u32, value: u32) -> bool {
    word.wrapping_sub(value).cast_signed() >= 0
}

/// The first `N` descriptors of the caller's storage.
pub(crate) fn room_for<'s, const N: usize>(what: &str, storage: &'s mut [Op]) -> Result<&'s mut [Op; N]> {
    let given = storage.len();
    storage.first_chunk_mut().ok_or_else(|| {
        crate::invalid(format_args!("{what} needs room for {N} descriptors, and the storage holds {given}"))
    })
}
