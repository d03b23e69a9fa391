//! DMA: the only place where the engine touches the host's memory.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering, fence};

use zerocopy::FromBytes;

use super::Host;
use super::lane::Recall;

#[cfg(target_arch = "x86_64")]
type Vector = std::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
type Vector = std::arch::aarch64::uint8x16_t;
type Block = [Vector; 8];

const RUNS_ADD_UP: &str = "the runs of a transfer add up to its length";

/// Where a ring lies in bus addresses.
#[derive(Debug, Clone)]
#[repr(u8)]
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
    #[inline(always)]
    pub(super) fn at(host: &impl Host, address: u64, len: usize) -> Option<Self> {
        Some(Self { start: host.memory(address, len)?, len })
    }

    #[inline(always)]
    pub(super) fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(super) fn front(self, len: usize) -> Option<Self> {
        (len <= self.len).then_some(Self { len, ..self })
    }

    #[inline(always)]
    pub(super) fn skip(self, bytes: usize) -> Option<Self> {
        let len = self.len.checked_sub(bytes)?;
        // SAFETY: that is inside the run, or just behind it.
        Some(Self { start: unsafe { self.start.add(bytes) }, len })
    }

    /// A copy of the value at `offset`, if that lies inside.
    #[inline(always)]
    pub(super) fn read<T: FromBytes>(self, offset: usize) -> Option<T> {
        let value = self.skip(offset)?.front(size_of::<T>())?;
        // SAFETY: the host vouches for the run, and any bytes are a `T`.
        Some(unsafe { value.start.cast().read_unaligned() })
    }

    /// Fills the front of `into`, and moves `into` past it.
    #[inline(always)]
    pub(super) fn load(self, into: &mut &mut [u8]) {
        let front = into.split_off_mut(..self.len).expect(RUNS_ADD_UP);
        // SAFETY: the host vouches for the run, and `front` is the engine's own memory.
        unsafe { copy(self.start.as_ptr(), front.as_mut_ptr(), self.len) };
    }

    /// Stores the front of `from`, and moves `from` past it. Programs poll the end of a message, so the last
    /// word is written last, and in one piece if it is aligned.
    #[inline(always)]
    pub(super) fn store(self, from: &mut &[u8]) {
        let (front, start) = (from.split_off(..self.len).expect(RUNS_ADD_UP), self.start.as_ptr());
        let ends_aligned = (start.addr() + self.len).is_multiple_of(8);
        if ends_aligned && let Some((body, word)) = front.split_last_chunk() {
            // SAFETY: the host vouches for the run, and the last word's alignment has been checked.
            unsafe {
                copy(body.as_ptr(), start, body.len());
                AtomicU64::from_ptr(start.add(body.len()).cast())
                    .store(u64::from_ne_bytes(*word), Ordering::Release);
            }
        } else if let Some((&byte, body)) = front.split_last() {
            // SAFETY: the host vouches for the run.
            unsafe {
                copy(body.as_ptr(), start, body.len());
                AtomicU8::from_ptr(start.add(body.len())).store(byte, Ordering::Release);
            }
        }
    }

    /// As [`store`](Self::store), for a run that is one aligned line.
    #[inline(always)]
    pub(super) fn store_line(self, line: [u64; 8]) -> Option<()> {
        let (start, [body @ .., last]) = (self.start.cast::<u64>(), line);
        // SAFETY: the host vouches for the run, whose size and alignment are checked first.
        (self.len == size_of_val(&line) && start.is_aligned()).then(|| unsafe {
            start.cast().write(body);
            AtomicU64::from_ptr(start.add(body.len()).as_ptr()).store(last, Ordering::Release);
        })
    }

    /// As [`store`](Self::store), but it stops at a recall.
    #[inline]
    pub(super) fn store_payload(self, from: &mut Payload<'_>) {
        match from.split_off(self.len) {
            Payload::Bytes(mut bytes) => self.store(&mut bytes),
            Payload::Lent(source, loan) => self.store_lent(source, loan).unwrap_or(()),
        }
    }

    /// Each block waits in registers while the loan is checked, which costs nothing beside the copy.
    #[inline(never)]
    fn store_lent(self, source: Self, loan: Recall<'_>) -> Option<()> {
        const BLOCK_BYTES: usize = size_of::<Block>();
        let body = source.len.saturating_sub(size_of::<u64>()) / BLOCK_BYTES * BLOCK_BYTES;
        for offset in (0..body).step_by(BLOCK_BYTES) {
            // SAFETY: the runs have the same length, within which the block lies.
            let [from, to] = [source, self].map(|run| unsafe { run.start.add(offset) }.cast::<Vector>());
            // SAFETY: the host vouches for the runs.
            let block: Block = std::array::from_fn(|index| unsafe { from.add(index).read_unaligned() });
            if loan.reason().is_some() {
                return None;
            }
            for (index, vector) in block.into_iter().enumerate() {
                // SAFETY: as above.
                unsafe { to.add(index).write_unaligned(vector) };
            }
        }
        let tail = &mut [0; BLOCK_BYTES + size_of::<u64>()][..source.len - body];
        source.skip(body)?.load(&mut &mut *tail);
        self.skip(body).filter(|_| loan.reason().is_none()).map(|rest| rest.store(&mut &*tail))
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

/// A call costs more than the copy of a short message.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    macro_rules! both_ends {
        ($type:ty) => {
            for at in [0, len - size_of::<$type>()] {
                to.add(at).cast::<$type>().write_unaligned(from.add(at).cast::<$type>().read_unaligned());
            }
        };
    }
    // SAFETY: every range lies within the caller's.
    unsafe {
        match len {
            0 => {}
            8..=16 => both_ends!(u64),
            17..=32 => both_ends!(Vector),
            _ => to.copy_from_nonoverlapping(from, len),
        }
    }
}

/// The data of a packet.
#[derive(Clone, Copy)]
pub(super) enum Payload<'a> {
    Bytes(&'a [u8]),
    /// The peer's memory, which is only ever read.
    Lent(Run, Recall<'a>),
}

impl<'a> Payload<'a> {
    /// # Safety
    /// The memory can be read for as long as the payload is used.
    pub(super) unsafe fn lent(start: NonNull<u8>, len: usize, loan: Recall<'a>) -> Self {
        Self::Lent(Run { start, len }, loan)
    }

    #[inline(always)]
    pub(super) fn len(self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Lent(run, _) => run.len,
        }
    }

    #[inline(always)]
    pub(super) fn bytes(self) -> Option<&'a [u8]> {
        if let Self::Bytes(bytes) = self { Some(bytes) } else { None }
    }

    /// Why its loan has been recalled, in which case it may have been stored only in part.
    #[inline(always)]
    pub(super) fn recalled(self) -> Option<u8> {
        if let Self::Lent(_, loan) = self { loan.reason() } else { None }
    }

    /// Takes `len` bytes off the front.
    #[inline(always)]
    pub(super) fn split_off(&mut self, len: usize) -> Self {
        match self {
            Self::Bytes(bytes) => Self::Bytes(bytes.split_off(..len).expect(RUNS_ADD_UP)),
            Self::Lent(run, loan) => {
                let front;
                (front, *run) = run.front(len).zip(run.skip(len)).expect(RUNS_ADD_UP);
                Self::Lent(front, *loan)
            }
        }
    }
}

/// Reads a big-endian word of a doorbell record.
#[inline(always)]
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
    /// The `len` bytes at `at`, if they lie in one piece.
    #[inline(always)]
    pub(super) fn run(&self, host: &impl Host, at: usize, len: usize) -> Option<Run> {
        match self {
            Self::Contiguous(start) => Run::at(host, start.wrapping_add(at as u64), len),
            Self::Pages { .. } => self.run_in_pages(host, at, len),
        }
    }

    #[cold]
    fn run_in_pages(&self, host: &impl Host, at: usize, len: usize) -> Option<Run> {
        let mut last = None;
        self.visit(host, at, len, |run| last = Some(run))?;
        last.filter(|run| run.len == len)
    }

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
