//! Letting the caller supply the memory of rings and doorbell records.

use std::fmt::Debug;
use std::io;

use bareverbs_uverbs::{self as uverbs, Mapping, page_size};

use crate::Context;
use crate::backing::map_ring;

/// What a queue wants memory for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// A queue pair's receive ring, and the send ring behind it.
    WorkQueues,
    /// A queue pair's doorbell record.
    DoorbellRecord,
    /// A completion queue's ring.
    CompletionRing,
}

/// Supplies the memory of queues: huge pages, another node's, or another device's.
///
/// # Safety
/// A mapping that it returns belongs to the queue until it is dropped. Nothing else writes it, except as the
/// queue's own `unsafe` methods allow.
pub unsafe trait Placement: Debug + Send + Sync {
    /// Exactly `len` bytes at a multiple of `align`, or `None` for the provider's own. The provider zeroes
    /// them, and the kernel must be able to pin them. [`Mapping::foreign`] wraps memory of any origin.
    fn place(&self, purpose: Purpose, len: usize, align: usize) -> io::Result<Option<Mapping>>;
}

/// Asks `placement` for memory, and checks and zeroes what it gives.
pub(crate) fn ask(
    placement: Option<&dyn Placement>,
    purpose: Purpose,
    len: usize,
    align: usize,
) -> uverbs::Result<Option<Mapping>> {
    let failed = |cause| uverbs::Error::new(format!("place {len} bytes for {purpose:?}"), cause);
    let answer = placement.map_or(Ok(None), |placement| placement.place(purpose, len, align));
    let Some(mapping) = answer.map_err(failed)? else { return Ok(None) };
    if mapping.size() != len || !mapping.address().is_multiple_of(align as u64) {
        let (size, address) = (mapping.size(), mapping.address());
        let message = format!("got {size} bytes at {address:#x}, and needed an alignment of {align}");
        return Err(failed(io::Error::new(io::ErrorKind::InvalidInput, message)));
    }
    // SAFETY: the mapping is ours now.
    unsafe { mapping.start().write_bytes(0, len) };
    Ok(Some(mapping))
}

impl Context {
    /// Zeroed, page-aligned memory for a ring: the caller's if it has any to give.
    pub(crate) fn place_ring(
        &self,
        placement: Option<&dyn Placement>,
        purpose: Purpose,
        len: usize,
    ) -> uverbs::Result<Mapping> {
        ask(placement, purpose, len, page_size())?.map_or_else(|| self.map_ring(len), Ok)
    }

    /// Maps zeroed, page-aligned memory for a ring, near the device.
    pub(crate) fn map_ring(&self, bytes: usize) -> uverbs::Result<Mapping> {
        let ring = map_ring(bytes)?;
        if let Some(node) = self.numa_node {
            // A container may forbid memory policies, and a ring works on any node.
            let _ = ring.prefer_node(node);
        }
        Ok(ring)
    }
}
