//! Memory that a peer has supplied or can reach, and that is given up in the right order.

use std::num::NonZeroU64;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::{fmt, io};

use bareverbs::Result;
use bareverbs::mlx5::{Placement, Purpose};
use bareverbs::uverbs::{Mapping, Process, page_size};

use crate::{BufferRequest, Directions, Memory, Peer, Region, Target, invalid};

/// A region that the peer can reach until this is dropped.
pub(crate) struct Registration {
    peer: Arc<dyn Peer>,
    region: Region,
    id: NonZeroU64,
    process: Process,
}

impl Registration {
    /// # Safety
    /// The range stays mapped until the result has been dropped.
    pub(crate) unsafe fn new(
        peer: &Arc<dyn Peer>,
        what: &str,
        range: NonNull<[u8]>,
        memory: Memory,
        is_shared: bool,
    ) -> Result<Self> {
        let region =
            Region { address: range.as_ptr().expose_provenance(), len: range.len(), memory, is_shared };
        // SAFETY: passed on to the caller.
        let id = unsafe { peer.register(&region) }
            .map_err(|error| error.context(format_args!("{} cannot reach {what}", peer.name())))?;
        Ok(Self { peer: Arc::clone(peer), region, id, process: Process::current() })
    }

    pub(crate) fn region(&self) -> &Region {
        &self.region
    }

    /// Whether the caller is not a forked child, in which the region may be gone or the parent's.
    pub(crate) fn is_ours(&self) -> bool {
        self.process.is_current()
    }

    #[inline]
    pub(crate) fn target(&self, offset: usize) -> Target {
        assert!(offset < self.region.len);
        Target { id: self.id, offset, host_address: self.region.address + offset }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.is_ours() {
            // SAFETY: whatever can run a descriptor holds the registrations that it names.
            unsafe { self.peer.unregister(self.id, &self.region) }
        }
    }
}

/// Zeroed pages of this crate's own, which only the CPU and the peer use.
pub(crate) struct PeerPages {
    // Dropped first.
    pub(crate) registration: Registration,
    mapping: Mapping,
}

impl PeerPages {
    pub(crate) fn new(peer: &Arc<dyn Peer>, what: &str, len: usize, directions: Directions) -> Result<Self> {
        let request =
            BufferRequest { len: len.next_multiple_of(page_size()), align: page_size(), directions };
        let (mapping, memory) = match allocate(peer, request)? {
            Some(mapping) => {
                // SAFETY: the buffer is ours now.
                unsafe { mapping.start().write_bytes(0, request.len) };
                (mapping, Memory::Peer)
            }
            None => (Mapping::anonymous(request.len)?, Memory::Host),
        };
        let range = NonNull::slice_from_raw_parts(mapping.start(), request.len);
        // SAFETY: the mapping is dropped after the registration.
        Ok(Self { registration: unsafe { Registration::new(peer, what, range, memory, false) }?, mapping })
    }

    /// The 32-bit word with this index.
    #[inline]
    pub(crate) fn word(&self, index: usize) -> &AtomicU32 {
        // SAFETY: the target is inside the pages and aligned, and words are only reached atomically.
        unsafe { AtomicU32::from_ptr(self.word_target(index).host_pointer().cast()) }
    }

    #[inline]
    pub(crate) fn word_target(&self, index: usize) -> Target {
        self.registration.target(index * size_of::<u32>())
    }

    /// # Safety
    /// Nothing else uses those bytes meanwhile.
    #[inline]
    pub(crate) unsafe fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.mapping.size());
        // SAFETY: the range is inside the pages, and the caller has it to itself.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.mapping.at(offset).as_ptr(), bytes.len()) }
    }
}

/// A buffer that goes back to its peer on drop.
struct Loan {
    peer: Arc<dyn Peer>,
    buffer: NonNull<u8>,
    request: BufferRequest,
}

// SAFETY: the pointer is only handed back to the peer, which any thread may call.
unsafe impl Send for Loan {}
// SAFETY: a shared reference does nothing.
unsafe impl Sync for Loan {}

impl Drop for Loan {
    fn drop(&mut self) {
        // SAFETY: the mapping that owned the loan is gone.
        unsafe { self.peer.release(self.buffer, &self.request) }
    }
}

fn allocate(peer: &Arc<dyn Peer>, request: BufferRequest) -> Result<Option<Mapping>> {
    let BufferRequest { len, align, .. } = request;
    let answer = peer.allocate(&request);
    let answer = answer.map_err(|error| error.context(format_args!("{} cannot allocate", peer.name())))?;
    let Some(buffer) = answer else { return Ok(None) };
    let loan = Loan { peer: Arc::clone(peer), buffer, request };
    if !buffer.addr().get().is_multiple_of(align) {
        return Err(invalid(format_args!(
            "{} allocated {buffer:p}, which is not aligned to {align}",
            peer.name()
        )));
    }
    // SAFETY: the peer's contract keeps the buffer until the loan ends.
    Ok(Some(unsafe { Mapping::foreign(NonNull::slice_from_raw_parts(buffer, len), loan) }))
}

/// Offers the peer the one buffer of a new queue that its descriptors name.
pub(crate) struct Offer {
    peer: Arc<dyn Peer>,
    is_taken: AtomicBool,
}

impl Offer {
    pub(crate) fn to(peer: &Arc<dyn Peer>) -> Arc<Self> {
        Arc::new(Self { peer: Arc::clone(peer), is_taken: AtomicBool::new(false) })
    }

    /// Where the buffer has ended up.
    pub(crate) fn memory(&self) -> Memory {
        if self.is_taken.load(Ordering::Relaxed) { Memory::Peer } else { Memory::Host }
    }
}

// SAFETY: a peer makes the same promise for its buffers.
unsafe impl Placement for Offer {
    fn place(&self, purpose: Purpose, len: usize, align: usize) -> io::Result<Option<Mapping>> {
        let directions = match purpose {
            Purpose::CompletionRing => Directions::FROM_ADAPTER | Directions::TO_PEER | Directions::TO_CPU,
            Purpose::DoorbellRecord => Directions::FROM_PEER | Directions::TO_ADAPTER,
            _ => return Ok(None),
        };
        let mapping =
            allocate(&self.peer, BufferRequest { len, align, directions }).map_err(io::Error::other)?;
        self.is_taken.store(mapping.is_some(), Ordering::Relaxed);
        Ok(mapping)
    }
}

impl fmt::Debug for Offer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Offer").field(&self.peer.name()).finish()
    }
}
