//! Several buffers that one request gathers from or scatters to.

use std::fmt;

use bareverbs_mlx5::wqe::DataSegment;

use super::{AnyBuffer, DeviceBuffer, Held, Spanned};
use crate::Refusal;
use crate::device::DomainId;

/// Buffers of any kinds that are posted as one. It comes back whole, and can be posted again.
///
/// A list that holds a [`SharedBuffer`](super::SharedBuffer) is refused as the target of a read or a receive.
#[derive(Default)]
#[repr(transparent)]
pub struct BufferList(Box<Contents>);

#[derive(Default)]
#[repr(align(16))]
struct Contents {
    /// One for each buffer. Nothing can change a buffer's range while it is in the list.
    segments: Vec<DataSegment>,
    buffers: Vec<Member>,
    total_len: usize,
    /// How many of the buffers are shared, and how many are device memory.
    read_only: usize,
    on_devices: usize,
}

struct Member {
    buffer: AnyBuffer,
    len: usize,
    writable: bool,
}

impl BufferList {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a buffer's selected range.
    pub fn push<B: Held + Spanned>(&mut self, buffer: B) {
        let len = buffer.span().len();
        self.0.segments.push(*buffer.span().segment());
        self.0.total_len = self.0.total_len.saturating_add(len);
        self.0.read_only += usize::from(!B::WRITABLE);
        self.0.on_devices += usize::from(B::IS_DEVICE_MEMORY);
        self.0.buffers.push(Member { buffer: AnyBuffer::new(buffer), len, writable: B::WRITABLE });
    }

    /// Removes the last buffer.
    pub fn pop(&mut self) -> Option<AnyBuffer> {
        let member = self.0.buffers.pop()?;
        self.0.segments.pop();
        self.0.total_len = self.0.total_len.saturating_sub(member.len);
        self.0.read_only -= usize::from(!member.writable);
        self.0.on_devices -= usize::from(member.buffer.is::<DeviceBuffer>());
        Some(member.buffer)
    }

    /// Removes every buffer, first to last. The list keeps its capacity.
    pub fn drain(&mut self) -> impl Iterator<Item = AnyBuffer> {
        self.0.segments.clear();
        (self.0.total_len, self.0.read_only, self.0.on_devices) = (0, 0, 0);
        self.0.buffers.drain(..).map(|member| member.buffer)
    }

    /// The buffer at `index`, if it is a `B`.
    pub fn get<B: Held>(&self, index: usize) -> Option<impl std::ops::Deref<Target = B>> {
        self.0.buffers.get(index)?.buffer.peek()
    }

    /// How many buffers it holds.
    pub fn count(&self) -> usize {
        self.0.buffers.len()
    }

    /// The sum of their lengths, in bytes.
    #[inline]
    pub fn total_len(&self) -> usize {
        self.0.total_len
    }

    #[inline]
    pub(crate) fn segments(&self) -> &[DataSegment] {
        &self.0.segments
    }

    pub(super) fn members(&self) -> impl Iterator<Item = &AnyBuffer> {
        self.0.buffers.iter().map(|member| &member.buffer)
    }

    #[inline]
    pub(crate) fn has_device_memory(&self) -> bool {
        self.0.on_devices > 0
    }

    pub(crate) fn check_device_memory(&self, domain: DomainId) -> Result<(), Refusal> {
        self.members()
            .filter_map(AnyBuffer::peek::<DeviceBuffer>)
            .try_for_each(|memory| memory.span().check_domain(domain))
    }

    #[inline]
    pub(crate) fn is_writable(&self) -> bool {
        self.0.read_only == 0
    }
}

impl<B: Held + Spanned> FromIterator<B> for BufferList {
    fn from_iter<I: IntoIterator<Item = B>>(buffers: I) -> Self {
        let mut list = Self::new();
        buffers.into_iter().for_each(|buffer| list.push(buffer));
        list
    }
}

impl fmt::Debug for BufferList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BufferList({} bytes in {} buffers)", self.total_len(), self.count())
    }
}
