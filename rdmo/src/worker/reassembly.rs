//! Requests that are too long for one message, and the memory that they share.
//!
//! A long request runs only once all of it is here. So an initiator that dies in the middle leaves no trace in
//! a log, and one that is slow holds nobody up.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::error::error;
use crate::wire::request::MAX_HEADER_BYTES;
use crate::{Result, WorkerOptions};

pub(super) struct Budget {
    used: Arc<AtomicUsize>,
    limit: usize,
    longest: usize,
}

impl Budget {
    pub(super) fn new(options: &WorkerOptions) -> Self {
        let longest = options.max_payload.saturating_add(MAX_HEADER_BYTES);
        Self { used: Arc::default(), limit: options.reassembly_bytes.max(longest), longest }
    }

    pub(super) fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    /// Sets memory aside for a request of `len` bytes, unless it has to wait for others.
    pub(super) fn begin(&self, len: u64) -> Result<Option<LongRequest>> {
        let Some(len) = usize::try_from(len).ok().filter(|&len| len <= self.longest) else {
            return Err(error!(Protocol, "a request states {len} bytes, and the limit is {}", self.longest));
        };
        if len > self.limit - self.used() {
            return Ok(None);
        }
        let mut bytes = Vec::new();
        bytes
            .try_reserve_exact(len)
            .map_err(|_| error!(Exhausted, "no memory for a request of {len} bytes"))?;
        self.used.fetch_add(len, Ordering::Relaxed);
        Ok(Some(LongRequest { bytes, len, used: Arc::clone(&self.used), pauses: 0 }))
    }
}

pub(super) struct LongRequest {
    bytes: Vec<u8>,
    len: usize,
    used: Arc<AtomicUsize>,
    /// For how many of the worker's ticks it has waited for its next part.
    pub(super) pauses: u32,
}

impl LongRequest {
    pub(super) fn extend(&mut self, part: &[u8]) -> Result<()> {
        if part.is_empty() || part.len() > self.len - self.bytes.len() {
            return Err(error!(Protocol, "a part of {} bytes does not fit its request", part.len()));
        }
        self.bytes.extend_from_slice(part);
        self.pauses = 0;
        Ok(())
    }

    #[inline]
    pub(super) fn whole(&self) -> Option<&[u8]> {
        (self.bytes.len() == self.len).then_some(&self.bytes)
    }
}

impl Drop for LongRequest {
    fn drop(&mut self) {
        self.used.fetch_sub(self.len, Ordering::Relaxed);
    }
}
