//! Memory that a peer may read or write at any time.

use std::ops::RangeBounds;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering, fence};

use bareverbs_mlx5::barrier;
use bareverbs_uverbs::Mapping;

use super::allocation::Allocation;
use super::span::{Span, resolve, span_methods};
use crate::{Access, Device, Error, MemoryOptions, RemoteBuffer, Result};

const WORD: usize = size_of::<u64>();

/// Registered memory with remote rights. It is copied in and out, or used through atomics, and is never a slice.
///
/// Clones and slices share the bytes, and can be posted like any buffer. A peer that has the key of one part
/// can reach the whole allocation, until the last clone has been dropped.
#[derive(Clone)]
#[repr(transparent)]
pub struct ExposedBuffer(pub(super) Span);

span_methods!(ExposedBuffer);

impl Device {
    /// Allocates `len` zeroed, page-aligned bytes that peers may reach with `rights`.
    pub fn expose(&self, len: usize, rights: Access) -> Result<ExposedBuffer> {
        self.expose_with(len, rights, &MemoryOptions::new())
    }

    /// As [`expose`](Self::expose), on huge pages, on another node, or registered in another way.
    pub fn expose_with(&self, len: usize, rights: Access, options: &MemoryOptions) -> Result<ExposedBuffer> {
        Span::whole(self, Allocation::zeroed(self, len, rights, options)?)
            .map(ExposedBuffer)
            .map_err(|(error, _)| error)
    }

    /// Exposes the contents of `bytes` where they are, and takes them out of it. After a failure `bytes` is as
    /// it was. [`ExposedBuffer::into_vec`] gives them back.
    pub fn expose_vec(&self, bytes: &mut Vec<u8>, rights: Access) -> Result<ExposedBuffer> {
        self.adopt(bytes, rights).map(ExposedBuffer)
    }

    /// Exposes a mapping, such as a shared one of a file, and unmaps it once no device can reach it.
    ///
    /// If the file is truncated afterwards, touching the lost part raises `SIGBUS`.
    pub fn expose_mapping(&self, mapping: Mapping, rights: Access) -> Result<ExposedBuffer> {
        Span::whole(self, Allocation::mapped(mapping, rights)).map(ExposedBuffer).map_err(|(error, _)| error)
    }

    /// Exposes memory that something else owns.
    ///
    /// # Safety
    /// `memory` is initialised, and stays valid with no reference to it until the buffer and all its clones
    /// have been dropped. A buffer that is never given back by its queue is never dropped.
    pub unsafe fn expose_foreign(&self, memory: NonNull<[u8]>, rights: Access) -> Result<ExposedBuffer> {
        // SAFETY: passed on to the caller.
        let allocation = unsafe { Allocation::foreign(memory, rights) };
        Span::whole(self, allocation).map(ExposedBuffer).map_err(|(error, _)| error)
    }
}

impl ExposedBuffer {
    /// What a peer needs to reach the selected range.
    pub fn remote(&self) -> RemoteBuffer {
        self.0.remote(self.0.keys().remote)
    }

    /// What peers may do to it.
    pub fn rights(&self) -> Access {
        self.0.rights()
    }

    /// Another buffer over `range`, counted from the start of the whole buffer.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self(self.0.piece(resolve(range, self.capacity())?)))
    }

    /// Copies bytes out, from `offset` within the selected range.
    ///
    /// Later reads see at least what the device had written before these bytes.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let (head, words, tail) = self.cells(offset, into.len())?;
        let (into_head, rest) = into.split_at_mut(head.len());
        let (into_words, into_tail) = rest.as_chunks_mut::<WORD>();
        into_head.iter_mut().zip(head).for_each(|(byte, cell)| *byte = cell.load(Ordering::Relaxed));
        into_words
            .iter_mut()
            .zip(words)
            .for_each(|(word, cell)| *word = cell.load(Ordering::Relaxed).to_ne_bytes());
        into_tail.iter_mut().zip(tail).for_each(|(byte, cell)| *byte = cell.load(Ordering::Relaxed));
        fence(Ordering::Acquire);
        barrier::from_device();
        Ok(())
    }

    /// Copies bytes in, at `offset` within the selected range.
    ///
    /// The device sees earlier writes before these bytes.
    #[inline]
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        let (head, words, tail) = self.cells(offset, from.len())?;
        let (from_head, rest) = from.split_at(head.len());
        let (from_words, from_tail) = rest.as_chunks::<WORD>();
        fence(Ordering::Release);
        barrier::to_device();
        from_head.iter().zip(head).for_each(|(byte, cell)| cell.store(*byte, Ordering::Relaxed));
        from_words
            .iter()
            .zip(words)
            .for_each(|(word, cell)| cell.store(u64::from_ne_bytes(*word), Ordering::Relaxed));
        from_tail.iter().zip(tail).for_each(|(byte, cell)| cell.store(*byte, Ordering::Relaxed));
        Ok(())
    }

    /// The aligned word at `offset` within the selected range.
    ///
    /// Its loads and stores are whole, but a card's atomics are not atomic against the CPU's: let only one of
    /// the two read, modify and write a word.
    #[inline]
    pub fn word(&self, offset: usize) -> Result<&AtomicU64> {
        match self.cells(offset, WORD)? {
            (_, [word], _) => Ok(word),
            _ => Err(Error::invalid(format_args!("the word at offset {offset} is not aligned to 8 bytes"))),
        }
    }

    /// Deregisters the buffer, and returns the vector that it was [made from](Device::expose_vec). It fails if
    /// it was made otherwise, or while a clone lives.
    pub fn into_vec(self) -> Result<Vec<u8>, Self> {
        self.0.release_vec().map_err(Self)
    }

    /// A range as the bytes before its first aligned word, its words, and the bytes behind them.
    #[inline]
    fn cells(&self, offset: usize, len: usize) -> Result<(&[AtomicU8], &[AtomicU64], &[AtomicU8])> {
        let range = resolve(offset..offset.saturating_add(len), self.len())?;
        // SAFETY: the range is initialised, and everything in this process reaches it through atomics.
        let bytes =
            unsafe { NonNull::slice_from_raw_parts(self.0.start().cast::<AtomicU8>(), self.len()).as_ref() };
        // SAFETY: any eight atomic bytes are an atomic word. Rust's model leaves a race between a byte and its word
        // undefined; both architectures define it, and the device races with either in any case.
        Ok(unsafe { bytes[range].align_to() })
    }
}
