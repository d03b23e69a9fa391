//! Equal buffers, cut from one registration, that return by themselves.

use std::fmt;
use std::sync::Arc;

use crossbeam_queue::ArrayQueue;

use super::allocation::Keys;
use super::buffer::Buffer;
use super::span::{Header, Span};
use crate::{Device, Error, MemoryOptions, Result};

/// Each buffer has its cache lines to itself.
const ALIGNMENT: usize = 64;
/// Beyond this the bookkeeping alone would take gigabytes.
const MAX_BUFFERS: u32 = 1 << 24;

/// A fixed set of equal [`Buffer`]s. Dropping one, on any thread, puts it back.
///
/// Taking and returning neither lock nor allocate, but use atomic operations; a hot loop does better to
/// repost the buffers that its completions give back. Clones share the pool.
#[derive(Clone)]
pub struct Pool(Arc<Shelf>);

pub(super) struct Shelf {
    idle: ArrayQueue<Box<Header>>,
    pub(super) keys: Keys,
    buffer_len: usize,
}

impl Shelf {
    pub(super) fn put_back(&self, header: Box<Header>) {
        // There is a place for every buffer, so this cannot fail.
        let _ = self.idle.push(header);
    }
}

impl Device {
    /// Allocates and registers `count` buffers of `len` bytes, each aligned to 64.
    pub fn pool(&self, count: usize, len: usize) -> Result<Pool> {
        self.pool_with(count, len, &MemoryOptions::new())
    }

    /// As [`pool`](Self::pool), on huge pages, on another node, or registered in another way.
    pub fn pool_with(&self, count: usize, len: usize, options: &MemoryOptions) -> Result<Pool> {
        Error::check_limit("the number of buffers in a pool", count as u64, MAX_BUFFERS)?;
        let stride = len.checked_next_multiple_of(ALIGNMENT);
        let Some((stride, total @ 1..)) =
            stride.and_then(|stride| Some((stride, stride.checked_mul(count)?)))
        else {
            return Err(Error::invalid(format_args!("a pool cannot hold {count} buffers of {len} bytes")));
        };
        let whole = self.alloc_with(total, options)?.0;
        let shelf = Shelf { idle: ArrayQueue::new(count), keys: whole.keys(), buffer_len: len };
        for start in (0..total).step_by(stride) {
            shelf.put_back(whole.piece(start..start + len).into_header());
        }
        Ok(Pool(Arc::new(shelf)))
    }
}

impl Pool {
    /// Takes a buffer, unless all are out. It holds whatever its last user left in it.
    #[inline]
    pub fn take(&self) -> Option<Buffer> {
        Some(Buffer(Span::on_loan(self.0.idle.pop()?, &self.0)))
    }

    /// How many buffers can be taken now.
    pub fn available(&self) -> usize {
        self.0.idle.len()
    }

    /// How many buffers it has in all.
    pub fn count(&self) -> usize {
        self.0.idle.capacity()
    }

    /// The size of each, in bytes.
    pub fn buffer_len(&self) -> usize {
        self.0.buffer_len
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} of {} buffers of {} bytes)", self.available(), self.count(), self.buffer_len())
    }
}
