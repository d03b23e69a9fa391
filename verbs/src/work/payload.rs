//! What a request can carry.

use bareverbs_mlx5::wqe::{Data, DataSegment};

use self::sealed::{Payload, Target};
use crate::device::DomainId;
use crate::memory::Spanned;
use crate::{AnyBuffer, Buffer, BufferList, DeviceBuffer, ExposedBuffer, Refusal, SharedBuffer, Transport};

/// Data that a send or a write can carry.
///
/// | Type | Travels | Comes back |
/// |---|---|---|
/// | [`Buffer`], [`SharedBuffer`], [`ExposedBuffer`], [`DeviceBuffer`], [`BufferList`] | by DMA | with the completion |
/// | `&[u8]`, `&[u8; N]`, [`Gather`] | inline: copied while it is posted | is only borrowed |
/// | [`RawSegment`], `&[RawSegment]` | by DMA | stays yours |
/// | `()` | no data | |
pub trait Source: Payload {}

/// Memory that a receive, a read or an atomic can fill: any [`Source`] that is neither shared nor inline.
pub trait Sink: Source + Target {}

/// What one queue takes.
#[derive(Debug, Clone, Copy)]
pub struct SendLimits {
    pub(crate) segments: u32,
    pub(crate) inline: u32,
    pub(crate) transport: Transport,
    /// Whether both the device and the transport have them.
    pub(crate) atomics: bool,
    /// Whether data can arrive inside a CQE, from where the CPU must copy it.
    pub(crate) scatters: bool,
    pub(crate) domain: DomainId,
}

impl SendLimits {
    /// Every queue pair takes this much inline, so a shorter constant length needs no check. It is what fits
    /// one block behind a remote address.
    pub(crate) const LEAST_INLINE: u32 = 28;

    /// What a queue of receives takes.
    pub(crate) fn for_receives(segments: u32, scatters: bool, domain: DomainId) -> Self {
        Self { segments, inline: 0, transport: Transport::Rc, atomics: false, scatters, domain }
    }

    /// For a sink that the poller cannot copy into.
    #[inline(always)]
    fn check_no_copy(&self) -> Result<(), Refusal> {
        if self.scatters { Err(Refusal::NotCopyable) } else { Ok(()) }
    }
}

pub(crate) mod sealed {
    use super::{AnyBuffer, Data, DataSegment, Refusal, SendLimits};

    pub trait Payload {
        fn data(&self) -> Data<'_>;

        fn byte_len(&self) -> usize;

        fn check(&self, limits: &SendLimits) -> Result<(), Refusal>;

        /// What remains to be checked, beyond its type, before it is filled.
        #[inline(always)]
        fn check_as_sink(&self, _: &SendLimits) -> Result<(), Refusal> {
            Ok(())
        }

        /// What the queue keeps until the request has completed.
        ///
        /// # Safety
        /// As for `AnyBuffer::alias`.
        #[inline(always)]
        unsafe fn held(&self) -> Option<AnyBuffer> {
            None
        }
    }

    pub trait Target {
        fn segments(&self) -> &[DataSegment];
    }
}

#[inline(always)]
fn too_long(given: usize) -> Refusal {
    Refusal::TooLong { given, limit: DataSegment::MAX_LEN }
}

#[inline(always)]
fn check_list(count: usize, len: usize, limits: &SendLimits) -> Result<(), Refusal> {
    if count > limits.segments as usize {
        return Err(Refusal::TooManySegments { given: count, limit: limits.segments });
    }
    if len > DataSegment::MAX_LEN as usize { Err(too_long(len)) } else { Ok(()) }
}

#[inline(always)]
fn check_inline(given: usize, limits: &SendLimits) -> Result<(), Refusal> {
    if given > SendLimits::LEAST_INLINE as usize && given > limits.inline as usize {
        return Err(Refusal::InlineTooLong { given, limit: limits.inline });
    }
    Ok(())
}

macro_rules! buffers {
    ($($type:ty $(: $sink:ident)? $(=> $check:ident)?),*) => {$(
        impl Source for $type {}
        impl Payload for $type {
            #[inline(always)]
            fn data(&self) -> Data<'_> {
                Data::Segment(*self.span().segment())
            }

            #[inline(always)]
            fn byte_len(&self) -> usize {
                self.len()
            }

            /// A range that is too long has an empty segment, which the provider tests for anyway.
            #[inline(always)]
            fn check(&self, limits: &SendLimits) -> Result<(), Refusal> {
                if Self::IS_DEVICE_MEMORY {
                    self.span().check_domain(limits.domain)?;
                }
                if self.span().segment().is_empty() && !self.is_empty() { Err(too_long(self.len())) } else { Ok(()) }
            }

            $(
                #[inline(always)]
                fn check_as_sink(&self, limits: &SendLimits) -> Result<(), Refusal> {
                    limits.$check()
                }
            )?

            #[inline(always)]
            unsafe fn held(&self) -> Option<AnyBuffer> {
                // SAFETY: passed on to the caller.
                Some(unsafe { AnyBuffer::alias(self) })
            }
        }
        $(
            impl $sink for $type {}
            impl Target for $type {
                #[inline(always)]
                fn segments(&self) -> &[DataSegment] {
                    std::slice::from_ref(self.span().segment())
                }
            }
        )?
    )*};
}
buffers!(Buffer: Sink, ExposedBuffer: Sink, DeviceBuffer: Sink => check_no_copy, SharedBuffer);

impl Source for BufferList {}
impl Sink for BufferList {}
impl Payload for BufferList {
    #[inline(always)]
    fn data(&self) -> Data<'_> {
        Data::Segments(self.segments())
    }

    #[inline(always)]
    fn byte_len(&self) -> usize {
        self.total_len()
    }

    #[inline(always)]
    fn check(&self, limits: &SendLimits) -> Result<(), Refusal> {
        if self.has_device_memory() {
            self.check_device_memory(limits.domain)?;
        }
        check_list(self.segments().len(), self.total_len(), limits)
    }

    #[inline(always)]
    fn check_as_sink(&self, limits: &SendLimits) -> Result<(), Refusal> {
        if !self.is_writable() {
            return Err(Refusal::ReadOnly);
        }
        if limits.scatters && self.has_device_memory() { Err(Refusal::NotCopyable) } else { Ok(()) }
    }

    #[inline(always)]
    unsafe fn held(&self) -> Option<AnyBuffer> {
        // SAFETY: passed on to the caller.
        Some(unsafe { AnyBuffer::alias(self) })
    }
}
impl Target for BufferList {
    #[inline(always)]
    fn segments(&self) -> &[DataSegment] {
        self.segments()
    }
}

/// Several runs of bytes that travel inline as one, such as a header and a body.
#[derive(Debug, Clone, Copy)]
pub struct Gather<'a>(pub &'a [&'a [u8]]);

macro_rules! inline_data {
    ($([$($generics:tt)*] $type:ty, $this:ident => $data:expr, $len:expr;)*) => {$(
        impl<$($generics)*> Source for $type {}
        impl<$($generics)*> Payload for $type {
            #[inline(always)]
            fn data(&$this) -> Data<'_> {
                $data
            }

            #[inline(always)]
            fn byte_len(&$this) -> usize {
                $len
            }

            #[inline(always)]
            fn check(&self, limits: &SendLimits) -> Result<(), Refusal> {
                check_inline(self.byte_len(), limits)
            }
        }
    )*};
}
inline_data! {
    [] (), self => Data::Inline(&[]), 0;
    [] &[u8], self => Data::Inline(self), self.len();
    [const N: usize] &[u8; N], self => Data::Inline(*self), N;
    [] Gather<'_>, self => Data::InlinePieces(self.0), self.0.iter().fold(0, |len: usize, run| len.saturating_add(run.len()));
}

impl Sink for () {}
impl Target for () {
    #[inline(always)]
    fn segments(&self) -> &[DataSegment] {
        &[]
    }
}

/// A plain address and key, for memory whose lifetime you manage yourself.
#[derive(Debug, Clone, Copy)]
#[repr(transparent)]
pub struct RawSegment(DataSegment);

impl RawSegment {
    /// The `len` bytes at `address`, opened by `lkey`.
    ///
    /// # Safety
    /// Each time this value or a copy of it is posted, the device may read those bytes, or write them if it is
    /// the request's [`Sink`], until that request has completed or its queue pair has been reset or dropped.
    #[inline(always)]
    pub const unsafe fn new(address: u64, len: u32, lkey: u32) -> Self {
        Self(DataSegment::new(address, len, lkey))
    }
}

impl Source for RawSegment {}
impl Sink for RawSegment {}
impl Payload for RawSegment {
    #[inline(always)]
    fn data(&self) -> Data<'_> {
        Data::Segment(self.0)
    }

    #[inline(always)]
    fn byte_len(&self) -> usize {
        self.0.len.get() as usize
    }

    #[inline(always)]
    fn check(&self, _: &SendLimits) -> Result<(), Refusal> {
        if self.0.len.get() > DataSegment::MAX_LEN { Err(too_long(self.byte_len())) } else { Ok(()) }
    }

    #[inline(always)]
    fn check_as_sink(&self, limits: &SendLimits) -> Result<(), Refusal> {
        limits.check_no_copy()
    }
}
impl Target for RawSegment {
    #[inline(always)]
    fn segments(&self) -> &[DataSegment] {
        std::slice::from_ref(&self.0)
    }
}

impl Source for &[RawSegment] {}
impl Sink for &[RawSegment] {}
impl Payload for &[RawSegment] {
    #[inline(always)]
    fn data(&self) -> Data<'_> {
        Data::Segments(self.segments())
    }

    #[inline(always)]
    fn byte_len(&self) -> usize {
        self.iter().map(Payload::byte_len).sum()
    }

    #[inline(always)]
    fn check(&self, limits: &SendLimits) -> Result<(), Refusal> {
        check_list(self.len(), self.byte_len(), limits)
    }

    #[inline(always)]
    fn check_as_sink(&self, limits: &SendLimits) -> Result<(), Refusal> {
        limits.check_no_copy()
    }
}
impl Target for &[RawSegment] {
    #[inline(always)]
    fn segments(&self) -> &[DataSegment] {
        // SAFETY: `RawSegment` is a transparent wrapper.
        unsafe { std::slice::from_raw_parts(self.as_ptr().cast(), self.len()) }
    }
}
