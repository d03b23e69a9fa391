//! Doorbell records: two words in ordinary memory from which the device reads a queue's counters.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use bareverbs_uverbs::{self as uverbs, Mapping, Process, page_size};

use crate::placement::{self, Placement, Purpose};

/// One big-endian word of a record. The [`Record`] must outlive it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Word(NonNull<AtomicU32>);

// SAFETY: it points to an atomic.
unsafe impl Send for Word {}
// SAFETY: as above.
unsafe impl Sync for Word {}

impl Word {
    #[inline(always)]
    fn atomic(&self) -> &AtomicU32 {
        // SAFETY: every queue keeps its record alive beside its words.
        unsafe { self.0.as_ref() }
    }

    /// Release ordering serves threads that read the record. The device needs a barrier as well.
    #[inline(always)]
    pub(crate) fn store(self, value: u32) {
        self.atomic().store(value.to_be(), Ordering::Release);
    }

    pub(crate) fn load(self) -> u32 {
        u32::from_be(self.atomic().load(Ordering::Acquire))
    }

    pub(crate) fn as_ptr(self) -> NonNull<u32> {
        self.0.cast()
    }
}

/// Pages of records, each record in a cache line of its own.
///
/// The kernel caches a record's page by its address while any queue uses it, so no page is unmapped before
/// the last record has gone.
#[derive(Debug)]
pub(crate) struct RecordPool {
    process: Process,
    slot_bytes: usize,
    state: Mutex<PoolState>,
}

#[derive(Debug, Default)]
struct PoolState {
    pages: Vec<Mapping>,
    free: Vec<[Word; 2]>,
}

impl RecordPool {
    pub(crate) fn new(process: Process, cache_line_bytes: usize) -> Arc<Self> {
        let slot_bytes = cache_line_bytes.clamp(64, page_size()).next_power_of_two();
        Arc::new(Self { process, slot_bytes, state: Mutex::default() })
    }

    /// Takes a zeroed record, in the memory of `placement` if it has any to give.
    pub(crate) fn place(self: &Arc<Self>, placement: Option<&dyn Placement>) -> uverbs::Result<Record> {
        let bytes = self.slot_bytes;
        let Some(slot) = placement::ask(placement, Purpose::DoorbellRecord, bytes, bytes)? else {
            return self.take();
        };
        let words = [0, 4].map(|offset| Word(slot.at(offset).cast()));
        Ok(Record { words, pool: Arc::clone(self), placed: Some(slot) })
    }

    /// Takes a zeroed record.
    pub(crate) fn take(self: &Arc<Self>) -> uverbs::Result<Record> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            if let Some(words) = state.free.pop() {
                words.iter().for_each(|word| word.store(0));
                return Ok(Record { words, pool: Arc::clone(self), placed: None });
            }
            let page = Mapping::anonymous(page_size())
                .map_err(|cause| uverbs::Error::new("map doorbell records", cause))?;
            let slots = (0..page.size()).step_by(self.slot_bytes).rev();
            state.free.extend(slots.map(|slot| [slot, slot + 4].map(|offset| Word(page.at(offset).cast()))));
            state.pages.push(page);
        }
    }
}

/// A record that returns to its pool on drop.
#[derive(Debug)]
pub(crate) struct Record {
    pub(crate) words: [Word; 2],
    pool: Arc<RecordPool>,
    /// Its memory, if that is not the pool's.
    placed: Option<Mapping>,
}

impl Record {
    pub(crate) fn address(&self) -> u64 {
        self.words[0].0.as_ptr().expose_provenance() as u64
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        // In a child, the lock may be held by a thread that no longer exists.
        if self.placed.is_none() && self.pool.process.is_current() {
            self.pool.state.lock().unwrap_or_else(PoisonError::into_inner).free.push(self.words);
        }
    }
}
