//! A target's regions: their bounds, and the two ways into them.

use std::task::{Poll, ready};

use bareverbs::{Descriptor, RemoteBuffer};

use super::transfers::{Place, Wire};
use crate::Result;
use crate::error::error;
use crate::mappable::Mapped;

pub(super) const WORD_BYTES: usize = size_of::<u64>();

/// Its accessors take addresses that have been [checked](Self::check). A direct access first waits for the
/// writes that are still on the wire, so that the two ways keep one order.
pub(super) struct Region {
    handle: u64,
    start: u64,
    end: u64,
    rkey: u32,
    mapped: Option<Mapped>,
}

impl Region {
    /// Checks what a target has registered. A memory handle that leads nowhere is ignored.
    pub(super) fn import(
        handle: u64,
        start: u64,
        len: u64,
        key: &[u8],
        memory_handle: &[u8],
    ) -> Result<Self> {
        let remote =
            RemoteBuffer::from_bytes(key).map_err(|cause| error!(InvalidInput, "the key: {cause}"))?;
        if remote.is_relaxed() {
            return Err(error!(
                Unsupported,
                "the memory has relaxed ordering, under which a cursor could arrive before its data"
            ));
        }
        let opened =
            start.checked_sub(remote.address()).is_some_and(|offset| remote.slice(offset, len).is_ok());
        let Some(end) = start.checked_add(len).filter(|_| opened && len > 0) else {
            return Err(error!(InvalidInput, "{len} bytes at {start:#x} are not a range that the key opens"));
        };
        // Words are aligned in the mapping only if the region is.
        let mapped =
            start.is_multiple_of(WORD_BYTES as u64).then(|| Mapped::import(memory_handle, len)).flatten();
        Ok(Self { handle, start, end, rkey: remote.rkey(), mapped })
    }

    #[inline(always)]
    pub(super) fn check(&self, what: &str, address: u64, len: usize) -> Result<()> {
        if (self.start..=self.end).contains(&address) && len as u64 <= self.end - address {
            return Ok(());
        }
        Err(self.outside(what, address, len))
    }

    #[cold]
    fn outside(&self, what: &str, address: u64, len: usize) -> crate::Error {
        let Self { handle, start, end, .. } = self;
        error!(
            OutOfBounds,
            "{what}, {len} bytes at {address:#x}, is outside region {handle}, {start:#x}..{end:#x}"
        )
    }

    /// Writes the rest of `data`, of which `done` bytes have been taken by earlier calls.
    #[inline(always)]
    pub(super) fn write(&self, wire: &mut Wire, address: u64, data: &[u8], done: &mut usize) -> Poll<()> {
        let Some(mapped) = &self.mapped else { return wire.write(self.place(address), data, done) };
        ready!(wire.settle());
        mapped.write(self.offset(address), data);
        Poll::Ready(())
    }

    pub(super) fn load(&self, wire: &mut Wire, address: u64) -> Poll<u64> {
        match &self.mapped {
            Some(mapped) => wire.settle().map(|()| mapped.load(self.offset(address))),
            None => wire.read_word(self.place(address)),
        }
    }

    pub(super) fn store(&self, wire: &mut Wire, address: u64, word: u64) -> Poll<()> {
        match &self.mapped {
            Some(mapped) => wire.settle().map(|()| mapped.store(self.offset(address), word)),
            None => wire.write_word(self.place(address), word),
        }
    }

    #[inline(always)]
    fn place(&self, address: u64) -> Place {
        Place { address, rkey: self.rkey }
    }

    #[inline(always)]
    fn offset(&self, address: u64) -> usize {
        (address - self.start) as usize
    }
}

/// Sorted by handle, since handles only grow.
#[derive(Default)]
pub(super) struct Regions(Vec<Region>);

impl Regions {
    pub(super) fn insert(&mut self, region: Region) {
        self.0.push(region);
    }

    pub(super) fn remove(&mut self, handle: u64) {
        self.0.retain(|region| region.handle != handle);
    }

    #[inline(always)]
    pub(super) fn get(&self, handle: u64) -> Result<&Region> {
        let index = self.0.binary_search_by_key(&handle, |region| region.handle);
        index.map(|index| &self.0[index]).map_err(|_| error!(NotFound, "the target has no region {handle}"))
    }

    pub(super) fn count(&self) -> usize {
        self.0.len()
    }

    pub(super) fn count_mapped(&self) -> usize {
        self.0.iter().filter(|region| region.mapped.is_some()).count()
    }
}
