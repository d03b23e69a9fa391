//! What every kind of buffer is underneath: one pointer, to a ready-made data segment and its bookkeeping.

use std::mem::{self, ManuallyDrop};
use std::ops::{Bound, Range, RangeBounds};
use std::ptr::NonNull;
use std::sync::Arc;

use bareverbs_mlx5::wqe::DataSegment;
use bareverbs_uverbs::abi::verbs::access;

use super::allocation::{Allocation, Keys};
use super::pool::Shelf;
use crate::device::DomainId;
use crate::{Access, Device, Error, Refusal, RemoteBuffer, Result};

/// A part of an allocation, and the range within it that requests use.
#[repr(transparent)]
pub struct Span(ManuallyDrop<Box<Header>>);

/// Aligned so that an [`AnyBuffer`](super::AnyBuffer) can keep its kind in the pointer's low bits.
#[derive(Clone)]
#[repr(C, align(16))]
pub(super) struct Header {
    /// The range as the device wants it. Its length is 0 if the range is empty, or too long for one segment.
    segment: DataSegment,
    start: NonNull<u8>,
    len: usize,
    /// The whole part, as offsets into the allocation.
    part: Range<usize>,
    keys: Keys,
    /// Dropped before `allocation`, so that a pool's memory is never freed with buffers on its shelf.
    origin: Origin,
    allocation: Arc<Allocation>,
}

// SAFETY: `start` points into `allocation`, and each kind of buffer governs access to those bytes.
unsafe impl Send for Header {}
// SAFETY: as above.
unsafe impl Sync for Header {}

#[derive(Clone)]
enum Origin {
    Allocation,
    /// It goes back there on drop.
    Pool(Arc<Shelf>),
    /// It was cut from a pool's buffer, which goes back when its last piece is dropped.
    PieceOf(#[expect(dead_code, reason = "held for its destructor")] Arc<Span>),
}

impl Span {
    /// Registers `allocation` on `device`, and spans all of it. A failure hands the allocation back.
    pub(super) fn whole(device: &Device, allocation: Allocation) -> Result<Self, (Error, Box<Allocation>)> {
        let keys = match allocation.keys_on(device) {
            Ok(keys) => keys,
            Err(error) => return Err((error, Box::new(allocation))),
        };
        let (start, part, allocation) = (allocation.start, 0..allocation.len, Arc::new(allocation));
        let header = Header {
            segment: DataSegment::default(),
            start,
            len: 0,
            part,
            keys,
            origin: Origin::Allocation,
            allocation,
        };
        let mut span = Self::from_header(Box::new(header));
        span.select_all();
        Ok(span)
    }

    fn from_header(header: Box<Header>) -> Self {
        Self(ManuallyDrop::new(header))
    }

    #[inline(always)]
    pub(crate) fn segment(&self) -> &DataSegment {
        &self.0.segment
    }

    #[inline(always)]
    pub(crate) fn start(&self) -> NonNull<u8> {
        self.0.start
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.0.len
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.0.part.len()
    }

    /// Where the range begins within the part.
    #[inline]
    pub(super) fn offset(&self) -> usize {
        self.0.start.addr().get() - self.0.allocation.start.addr().get() - self.0.part.start
    }

    /// For device memory, whose address is the caller's choice: in another domain its key and its address could be
    /// those of a borrowed `Buffer`. The address of host memory means the same bytes under every key, or none.
    #[inline(always)]
    pub(crate) fn check_domain(&self, domain: DomainId) -> Result<(), Refusal> {
        if self.0.keys.domain == domain { Ok(()) } else { Err(Refusal::ForeignMemory) }
    }

    pub(super) fn keys(&self) -> Keys {
        self.0.keys
    }

    pub(super) fn rights(&self) -> Access {
        self.0.allocation.rights
    }

    /// The range as a peer that has `rkey` sees it.
    #[inline]
    pub(crate) fn remote(&self, rkey: u32) -> RemoteBuffer {
        RemoteBuffer::new(self.0.segment.address.get(), self.len() as u64, rkey)
            .with_relaxed_ordering(self.0.allocation.modes & access::RELAXED_ORDERING != 0)
    }

    /// Makes `range`, counted from the part's start, what requests use.
    #[inline]
    pub(super) fn select(&mut self, range: impl RangeBounds<usize>) -> Result<()> {
        let range = resolve(range, self.capacity())?;
        self.0.select_within_part(range);
        Ok(())
    }

    #[inline]
    pub(super) fn select_all(&mut self) {
        let all = 0..self.capacity();
        self.0.select_within_part(all);
    }

    /// Uses the keys of `device`'s domain from now on.
    pub(super) fn move_to(&mut self, device: &Device) -> Result<()> {
        self.0.keys = self.0.allocation.keys_on(device)?;
        self.0.segment.lkey = self.0.keys.local.into();
        Ok(())
    }

    /// Another span over `range`, counted from this one's part. The caller settles who may touch the bytes.
    ///
    /// A span from a pool must have been [detached](Self::detach_from_pool).
    pub(super) fn piece(&self, range: Range<usize>) -> Self {
        let mut piece = Self::from_header(Box::clone(&self.0));
        piece.shrink(range);
        piece
    }

    /// Gives up the part's bytes outside `range`, and selects the rest.
    pub(super) fn shrink(&mut self, range: Range<usize>) {
        assert!(
            range.start <= range.end
                && range.end <= self.capacity()
                && !matches!(self.0.origin, Origin::Pool(_))
        );
        self.0.part = self.0.part.start + range.start..self.0.part.start + range.end;
        self.select_all();
    }

    /// Lets a pool's buffer be cut: it returns to the pool when its last piece is dropped.
    pub(super) fn detach_from_pool(&mut self) {
        if matches!(self.0.origin, Origin::Pool(_)) {
            self.0.origin = Origin::PieceOf(Arc::new(Self::from_header(Box::clone(&self.0))));
        }
    }

    /// Takes a header off a pool's shelf.
    #[inline]
    pub(super) fn on_loan(mut header: Box<Header>, shelf: &Arc<Shelf>) -> Self {
        header.origin = Origin::Pool(Arc::clone(shelf));
        header.keys = shelf.keys;
        let mut span = Self::from_header(header);
        span.select_all();
        span
    }

    pub(super) fn into_header(self) -> Box<Header> {
        // SAFETY: the span is forgotten, so its header is taken once.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }
    }

    /// The vector that this span was made from, if nothing else shares it and the devices let go of it.
    pub(super) fn release_vec(mut self) -> Result<Vec<u8>, Self> {
        Arc::get_mut(&mut self.0.allocation).and_then(Allocation::release_vec).ok_or(self)
    }
}

impl Header {
    #[inline]
    fn select_within_part(&mut self, range: Range<usize>) {
        let offset = self.part.start + range.start;
        // SAFETY: the callers have checked that the range lies in the allocation, which ends before the address
        // space does.
        self.start = unsafe { NonNull::new_unchecked(self.allocation.start.as_ptr().wrapping_add(offset)) };
        self.len = range.len();
        let len = u32::try_from(self.len).ok().filter(|&len| len <= DataSegment::MAX_LEN).unwrap_or(0);
        self.segment = DataSegment::new(self.allocation.address + offset as u64, len, self.keys.local);
    }
}

impl Clone for Span {
    fn clone(&self) -> Self {
        assert!(!matches!(self.0.origin, Origin::Pool(_)), "a pool's buffer would be returned twice");
        Self::from_header(Box::clone(&self.0))
    }
}

impl Drop for Span {
    #[inline(never)]
    fn drop(&mut self) {
        // SAFETY: the header is not used again.
        let mut header = unsafe { ManuallyDrop::take(&mut self.0) };
        if let Origin::Pool(shelf) = mem::replace(&mut header.origin, Origin::Allocation) {
            shelf.put_back(header);
        }
    }
}

/// Checks a range against a length.
#[inline]
pub(super) fn resolve(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start <= end && end <= len { Ok(start..end) } else { Err(outside(start, end, len)) }
}

#[cold]
fn outside(start: usize, end: usize, len: usize) -> Error {
    Error::invalid(format_args!("the range {start}..{end} is outside a buffer of {len} bytes"))
}

/// Gives a buffer type, a wrapper of one [`Span`], the methods that all kinds share.
macro_rules! span_methods {
    ($name:ident) => {
        impl $name {
            /// The length of the range that requests use, in bytes.
            #[inline(always)]
            pub fn len(&self) -> usize {
                self.0.len()
            }

            /// Whether that range is empty.
            #[inline(always)]
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// The size of the whole buffer, in bytes.
            #[inline]
            pub fn capacity(&self) -> usize {
                self.0.capacity()
            }

            /// Where the range that requests use begins, in bytes from the buffer's start.
            #[inline]
            pub fn offset(&self) -> usize {
                self.0.offset()
            }

            /// Chooses the range that requests use, counted from the start of the whole buffer. The library
            /// never changes it: a receive reports its length in its completion.
            #[inline]
            pub fn select(&mut self, range: impl std::ops::RangeBounds<usize>) -> $crate::Result<()> {
                self.0.select(range)
            }

            /// Makes requests use the whole buffer again.
            #[inline]
            pub fn select_all(&mut self) {
                self.0.select_all();
            }

            /// Makes the buffer usable on `device`, in place of where it was usable before. Its whole
            /// allocation is registered there, once.
            pub fn move_to(&mut self, device: &$crate::Device) -> $crate::Result<()> {
                self.0.move_to(device)
            }

            /// The address of the range, for the raw path.
            #[inline]
            pub fn address(&self) -> u64 {
                self.0.segment().address.get()
            }

            /// The local key, for the raw path.
            #[inline]
            pub fn lkey(&self) -> u32 {
                self.0.keys().local
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "{}({} bytes at {:#x})", stringify!($name), self.len(), self.address())
            }
        }
    };
}
pub(super) use span_methods;
