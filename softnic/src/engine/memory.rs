//! DMA: the only place where the engine touches the host's memory.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering, fence};

use super::Host;

/// Where a ring lies in bus addresses.
#[derive(Debug, Clone)]
pub enum Area {
    /// In one piece, from this address.
    Contiguous(u64),
    /// In pages of equal size.
    Pages {
        /// The address of each. Their three low bits are ignored.
        addresses: Vec<u64>,
        /// The logarithm of their size.
        shift: u8,
        /// Where in the first page the ring begins, in bytes.
        offset: u64,
    },
}

/// Bytes of the host's memory that the engine may touch until its call returns.
#[derive(Clone, Copy)]
pub(super) struct Run {
    start: NonNull<u8>,
    len: usize,
}

impl Run {
    #[inline]
    pub(super) fn at(host: &impl Host, address: u64, len: usize) -> Option<Self> {
        Some(Self { start: host.memory(address, len)?, len })
    }

    /// Fills the front of `into`, and moves `into` past it.
    #[inline]
    pub(super) fn load(self, into: &mut &mut [u8]) {
        let front = into.split_off_mut(..self.len).expect("the runs of a transfer add up to its length");
        // SAFETY: the host vouches for the run, and `front` is the engine's own memory.
        unsafe { front.as_mut_ptr().copy_from_nonoverlapping(self.start.as_ptr(), self.len) };
    }

    /// Stores the front of `from`, and moves `from` past it. Programs poll the end of a message, so the last
    /// word is written last, and in one piece if it is aligned.
    #[inline]
    pub(super) fn store(self, from: &mut &[u8]) {
        let front = from.split_off(..self.len).expect("the runs of a transfer add up to its length");
        let last_word =
            front.split_last_chunk().filter(|_| (self.start.addr().get() + self.len).is_multiple_of(8));
        let body = last_word.map_or(self.len.saturating_sub(1), |(body, _)| body.len());
        // SAFETY: the host vouches for the run, and the last word's alignment has been checked.
        unsafe {
            self.start.as_ptr().copy_from_nonoverlapping(front.as_ptr(), body);
            let end = self.start.add(body).as_ptr();
            match (last_word, front.last()) {
                (Some((_, word)), _) => {
                    AtomicU64::from_ptr(end.cast()).store(u64::from_ne_bytes(*word), Ordering::Release)
                }
                (None, Some(&byte)) => AtomicU8::from_ptr(end).store(byte, Ordering::Release),
                (None, None) => {}
            }
        }
    }

    /// Replaces the run, if it is one aligned word, and returns what it held.
    pub(super) fn update_word(self, update: impl Fn(u64) -> u64) -> Option<u64> {
        let word = self.start.cast::<AtomicU64>();
        if self.len != size_of::<u64>() || !word.is_aligned() {
            return None;
        }
        // SAFETY: the host vouches for the run, whose size and alignment have been checked.
        let word = unsafe { word.as_ref() };
        word.fetch_update(Ordering::AcqRel, Ordering::Acquire, |old| Some(update(old))).ok()
    }
}

/// Reads a big-endian word of a doorbell record.
#[inline]
pub(super) fn read_record(host: &impl Host, address: u64) -> Option<u32> {
    let word = host.memory(address, 4)?.cast::<AtomicU32>();
    // SAFETY: the host vouches for the four bytes, whose alignment is checked first.
    word.is_aligned().then(|| u32::from_be(unsafe { word.as_ref() }.load(Ordering::Acquire)))
}

/// Visits the runs of `len` bytes from `offset` in a list of pages.
pub(super) fn visit_pages(
    host: &impl Host,
    pages: &[u64],
    shift: u8,
    mut offset: u64,
    mut len: usize,
    visit: &mut impl FnMut(Run),
) -> Option<()> {
    let page_bytes = 1u64.checked_shl(shift.into())?;
    while len > 0 {
        let (page, within) = (pages.get(usize::try_from(offset >> shift).ok()?)?, offset % page_bytes);
        let step = (page_bytes - within).min(len as u64);
        visit(Run::at(host, (page & !7).checked_add(within)?, step as usize)?);
        (offset, len) = (offset.checked_add(step)?, len - step as usize);
    }
    Some(())
}

impl Area {
    #[inline]
    fn visit(&self, host: &impl Host, at: usize, len: usize, mut visit: impl FnMut(Run)) -> Option<()> {
        match self {
            Self::Contiguous(start) => Run::at(host, start.checked_add(at as u64)?, len).map(visit),
            Self::Pages { addresses, shift, offset } => {
                visit_pages(host, addresses, *shift, offset.checked_add(at as u64)?, len, &mut visit)
            }
        }
    }

    #[inline]
    pub(crate) fn read(&self, host: &impl Host, at: usize, mut into: &mut [u8]) -> Option<()> {
        self.visit(host, at, into.len(), |run| run.load(&mut into))
    }

    /// Writes `bytes`, the last of them last, behind everything that the engine has written before.
    #[inline]
    pub(super) fn write(&self, host: &impl Host, at: usize, mut bytes: &[u8]) -> Option<()> {
        fence(Ordering::Release);
        self.visit(host, at, bytes.len(), |run| run.store(&mut bytes))
    }
}
