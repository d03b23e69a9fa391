//! Registered buffers in several sizes, for any number of threads.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, PoisonError, RwLock};

use bareverbs::{Buffer, Device, MemoryOptions, Pool, options};

use crate::error::check_range;
use crate::{Error, ErrorKind, MAX_MESSAGE_BYTES, Result};

/// Registered memory begins on a page, and no page is smaller.
const PAGE_BYTES: usize = 4096;

options! {
    /// The blocks of one size in a [`MemoryPool`].
    Slab {
        /// The size of each block, in bytes.
        block_bytes: usize = 4096,
        /// How many blocks are allocated at once when the pool is created.
        min: usize = 0,
        /// How many blocks it grows to.
        max: usize = 1024,
        /// How many blocks each growth adds, in one registration.
        step: usize = 16,
        /// A power of two to which each block is aligned. It is never less than 64.
        alignment: usize = 64,
    }
}

options! {
    /// What a [`MemoryPool`] is created with.
    PoolOptions {
        /// The size of its pages, and its NUMA node.
        memory: MemoryOptions = MemoryOptions::new(),
        /// Whether a request fails when the smallest slab that fits is used up, in place of trying larger ones.
        smallest_slab_only: bool = false,
    }
}

/// How full one slab is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct SlabUsage {
    /// The size of each block, in bytes.
    pub block_bytes: usize,
    /// How many blocks it has grown to.
    pub blocks: usize,
    /// How many of them are not taken.
    pub available: usize,
}

/// Slabs of registered blocks that grow on demand and never shrink. Dropping a block, on any thread, puts it back.
///
/// Clones share the pool. Its memory is freed when the last clone and the last block have gone.
#[derive(Clone)]
pub struct MemoryPool(Arc<Shared>);

struct Shared {
    device: Device,
    options: PoolOptions,
    /// Smallest first.
    shelves: Vec<Shelf>,
}

struct Shelf {
    slab: Slab,
    /// One for each growth. The lock is written only to add one.
    chunks: RwLock<Vec<Pool>>,
    /// The chunk that had a block last time.
    hint: AtomicUsize,
}

impl MemoryPool {
    /// Creates a pool, and allocates each slab's minimum.
    pub fn new(device: &Device, slabs: &[Slab], options: &PoolOptions) -> Result<Self> {
        let mut slabs = slabs.to_vec();
        slabs.sort_by_key(|slab| slab.block_bytes);
        if let Some(pair) = slabs.windows(2).find(|pair| pair[0].block_bytes == pair[1].block_bytes) {
            return Err(Error::invalid(format_args!(
                "two slabs have blocks of {} bytes",
                pair[0].block_bytes
            )));
        }
        slabs.iter().try_for_each(Slab::check)?;
        let shelf = |slab: Slab| {
            let first = (slab.min > 0).then(|| slab.allocate(slab.min, device, options)).transpose()?;
            Ok(Shelf { slab, chunks: RwLock::new(first.into_iter().collect()), hint: AtomicUsize::new(0) })
        };
        let shelves = slabs.into_iter().map(shelf).collect::<Result<_>>()?;
        Ok(Self(Arc::new(Shared { device: device.clone(), options: options.clone(), shelves })))
    }

    /// The pool of a context that was given none. It grows in small steps, to spare locked memory.
    pub(crate) fn standard(device: &Device) -> Result<Self> {
        let sizes =
            [(16, 16, 1024), (64, 8, 512), (256, 2, 128), (1024, 1, 64), (4096, 1, 16), (16_384, 1, 8)];
        let slabs =
            sizes.map(|(kibibytes, step, max)| Slab::new().block_bytes(kibibytes << 10).step(step).max(max));
        Self::new(device, &slabs, &PoolOptions::new().smallest_slab_only(true))
    }

    /// Takes a block of the smallest slab that fits and has one or can grow, and selects `len` aligned bytes of it.
    /// They hold whatever their last user left.
    pub fn take(&self, len: usize) -> Result<Buffer> {
        let Shared { device, options, shelves } = &*self.0;
        let fitting = &shelves[shelves.partition_point(|shelf| shelf.slab.block_bytes < len)..];
        let mut failure = None;
        for shelf in fitting.iter().take(if options.smallest_slab_only { 1 } else { usize::MAX }) {
            match shelf.take(device, options) {
                Ok(Some(mut block)) => {
                    let address = block.address() as usize;
                    let start = address.next_multiple_of(shelf.slab.alignment) - address;
                    block.select(start..start + len)?;
                    return Ok(block);
                }
                Ok(None) => {}
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        Err(failure.unwrap_or_else(|| match fitting {
            [] => Error::new(ErrorKind::TooLarge, format_args!("the pool has no slab for {len} bytes")),
            _ => Error::new(ErrorKind::Exhausted, format_args!("every block for {len} bytes is taken")),
        }))
    }

    /// How full each slab is, smallest first.
    pub fn usage(&self) -> Vec<SlabUsage> {
        let usage = |shelf: &Shelf| {
            let chunks = shelf.chunks.read().unwrap_or_else(PoisonError::into_inner);
            let sum = |count: fn(&Pool) -> usize| chunks.iter().map(count).sum();
            SlabUsage {
                block_bytes: shelf.slab.block_bytes,
                blocks: sum(Pool::count),
                available: sum(Pool::available),
            }
        };
        self.0.shelves.iter().map(usage).collect()
    }

    pub(crate) fn largest_block(&self) -> usize {
        self.0.shelves.last().map_or(0, |shelf| shelf.slab.block_bytes)
    }
}

impl Slab {
    fn check(&self) -> Result<()> {
        check_range("a slab's block_bytes", self.block_bytes, 1..=MAX_MESSAGE_BYTES)?;
        check_range("a slab's max", self.max, self.min.max(1)..=usize::MAX)?;
        check_range("a slab's step", self.step, 1..=usize::MAX)?;
        if !self.alignment.is_power_of_two() || self.alignment > MAX_MESSAGE_BYTES {
            return Err(Error::invalid(format_args!(
                "alignment {} is no power of two up to 2³⁰",
                self.alignment
            )));
        }
        Ok(())
    }

    fn allocate(&self, count: usize, device: &Device, options: &PoolOptions) -> Result<Pool> {
        let slack = self.alignment.saturating_sub(PAGE_BYTES);
        let len = self.block_bytes.next_multiple_of(self.alignment.min(PAGE_BYTES)) + slack;
        let pool = device.pool_with(count, len, &options.memory);
        pool.map_err(|error| {
            Error::from(error).context(format_args!("{count} blocks of {} bytes", self.block_bytes))
        })
    }
}

impl Shelf {
    fn take(&self, device: &Device, options: &PoolOptions) -> Result<Option<Buffer>> {
        if let Some(block) = self.search(&self.chunks.read().unwrap_or_else(PoisonError::into_inner)) {
            return Ok(Some(block));
        }
        let mut chunks = self.chunks.write().unwrap_or_else(PoisonError::into_inner);
        let room = self.slab.max - chunks.iter().map(Pool::count).sum::<usize>();
        // Another thread may have grown it meanwhile.
        let found = self.search(&chunks);
        if found.is_some() || room == 0 {
            return Ok(found);
        }
        chunks.push(self.slab.allocate(self.slab.step.min(room), device, options)?);
        Ok(self.search(&chunks))
    }

    fn search(&self, chunks: &[Pool]) -> Option<Buffer> {
        let hint = self.hint.load(Ordering::Relaxed);
        (hint..chunks.len()).chain(0..hint.min(chunks.len())).find_map(|index| {
            let block = chunks[index].take()?;
            self.hint.store(index, Ordering::Relaxed);
            Some(block)
        })
    }
}

impl fmt::Debug for MemoryPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MemoryPool").field(&self.usage()).finish()
    }
}
