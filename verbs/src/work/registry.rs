//! How a poller gets from a CQE to its work queue's tracker: by the queue pair's user index.

use std::collections::VecDeque;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::{Arc, Mutex};

use bareverbs_mlx5::cqe::Cqe;
use bareverbs_uverbs::Mapping;

use super::Tracker;
use crate::device::Adapter;
use crate::{Device, Endpoint, Error, ErrorKind, Result, Transport, lock, mlx5};

/// For each opcode of a plain success, the tracker that it concerns: the send queue's, and then three times the
/// receive queue's. They are null where no live queue pair has the index.
type Entry = [AtomicPtr<Tracker>; 4];

/// Between a user index and its place in the table, either way. Indices are so chosen that the bytes of a CQE,
/// which are big-endian, can be used as they are: they go 0, 0x100, 0x200.
#[inline(always)]
fn place(index: u16) -> u16 {
    index.swap_bytes()
}

/// What completions and events say about their queue pair.
pub(crate) struct Owner {
    pub(crate) device: String,
    pub(crate) number: u32,
    pub(crate) tag: u64,
    pub(crate) peer: Mutex<Option<Endpoint>>,
    pub(crate) transport: Transport,
    pub(crate) wqes: Option<mlx5::WqeReader>,
    /// Whether the device has said that it takes no more from its shared receive queue.
    pub(crate) last_wqe_reached: AtomicBool,
}

impl Owner {
    pub(crate) fn new(
        device: &Device,
        number: u32,
        tag: u64,
        transport: Transport,
        wqes: Option<mlx5::WqeReader>,
    ) -> Arc<Self> {
        let (device, peer, last_wqe_reached) =
            (device.name().to_owned(), Mutex::default(), AtomicBool::new(false));
        Arc::new(Self { device, number, tag, peer, transport, wqes, last_wqe_reached })
    }
}

/// The user indices of one open device.
pub(crate) struct Registry {
    /// An [`Entry`] for each index. It never moves, so pollers read it without a lock, and only the pages
    /// that are used take memory.
    entries: Mapping,
    indices: Mutex<Indices>,
}

#[derive(Default)]
struct Indices {
    /// For each index that has ever been leased.
    owners: Vec<Option<Arc<Owner>>>,
    free: VecDeque<u16>,
}

impl Registry {
    pub(crate) const CAPACITY: usize = 1 << u16::BITS;
    /// Half the range of a WQE counter, beyond which two requests could not be ordered.
    pub(crate) const MAX_DEPTH: u32 = 1 << 15;

    /// Where the table begins in its page. Doorbell records begin at a page's start, and a load that shares its
    /// low twelve address bits with a recent store has to wait for it.
    const OFFSET: usize = 0x600;

    pub(crate) fn new() -> Result<Self> {
        let entries = Mapping::anonymous(Self::OFFSET + Self::CAPACITY * size_of::<Entry>())?;
        // A forked child finds no tracker, which takes it off the poller's fast path at no cost to the parent.
        // Where an emulator lacks this advice, a child may take its own copies of completions that were waiting.
        // SAFETY: the advice changes nothing in this process, and all zeros is an empty table.
        unsafe { libc::madvise(entries.start().as_ptr().cast(), entries.size(), libc::MADV_WIPEONFORK) };
        Ok(Self { entries, indices: Mutex::default() })
    }

    /// A view of the entries, which must not outlive the registry.
    pub(crate) fn table(&self) -> Table {
        Table(self.entries.at(Self::OFFSET).cast())
    }

    pub(crate) fn owner(&self, index: u16) -> Option<Arc<Owner>> {
        lock(&self.indices).owners.get(usize::from(place(index)))?.clone()
    }
}

/// A poller's view of a [`Registry`].
#[derive(Clone, Copy)]
pub(crate) struct Table(NonNull<[Entry; Registry::CAPACITY]>);

// SAFETY: it points to atomics.
unsafe impl Send for Table {}
// SAFETY: as above.
unsafe impl Sync for Table {}

impl Table {
    #[inline(always)]
    fn entry(&self, index: u16) -> &Entry {
        // SAFETY: whoever holds a table also holds the adapter that owns the registry.
        unsafe { &self.0.as_ref()[usize::from(place(index))] }
    }

    /// The tracker of the work queue that `cqe` belongs to, unless its queue pair has been dropped.
    ///
    /// # Safety
    /// The CQE is unconsumed, and the result is not used once it has been consumed: that is what keeps a
    /// dropped queue pair's [`Lease`] alive.
    #[inline(always)]
    pub(crate) unsafe fn tracker<'a>(&self, cqe: &Cqe) -> Option<&'a Tracker> {
        // SAFETY: passed on to the caller.
        unsafe { self.tracker_for(cqe, (!cqe.is_for_send_queue()).into()) }
    }

    /// As [`tracker`](Self::tracker), for a plain success with that opcode.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub(crate) unsafe fn tracker_for<'a>(&self, cqe: &Cqe, opcode: usize) -> Option<&'a Tracker> {
        let pointer = self.entry(cqe.user_index() as u16)[opcode].load(Ordering::Acquire);
        // SAFETY: passed on to the caller.
        unsafe { pointer.as_ref() }
    }

    pub(crate) fn is_retired(&self, cqe: &Cqe) -> bool {
        self.entry(cqe.user_index() as u16)[usize::from(!cqe.is_for_send_queue())]
            .load(Ordering::Acquire)
            .is_null()
    }
}

/// A queue pair's user index and trackers. After the queue pair has been dropped, its completion queues keep
/// the lease until their pollers have passed its last entry, so that no CQE lands on the index's next owner.
pub(crate) struct Lease {
    adapter: Arc<Adapter>,
    pub(crate) index: u16,
    trackers: Option<[Arc<Tracker>; 2]>,
}

impl Lease {
    pub(crate) fn new(adapter: &Arc<Adapter>) -> Result<Self> {
        let mut indices = lock(&adapter.registry.indices);
        let index = match (indices.free.pop_front(), u16::try_from(indices.owners.len())) {
            (Some(index), _) => index,
            (None, Ok(next)) => {
                indices.owners.push(None);
                place(next)
            }
            (None, Err(_)) => {
                let message = format!("one open device holds at most {} queue pairs", Registry::CAPACITY);
                return Err(Error::new(ErrorKind::Exhausted, message));
            }
        };
        Ok(Self { adapter: Arc::clone(adapter), index, trackers: None })
    }

    /// Whether `cqe` is of its queue pair.
    pub(crate) fn owns(&self, cqe: &Cqe) -> bool {
        cqe.user_index() == u32::from(self.index)
    }

    /// Lets pollers find the trackers of the send queue and the receive queue.
    pub(crate) fn publish(&mut self, trackers: [Arc<Tracker>; 2]) {
        let registry = &self.adapter.registry;
        lock(&registry.indices).owners[usize::from(place(self.index))] = Some(Arc::clone(&trackers[0].owner));
        let [sends, receives] = &trackers;
        for (pointer, tracker) in
            registry.table().entry(self.index).iter().zip([sends, receives, receives, receives])
        {
            pointer.store(Arc::as_ptr(tracker).cast_mut(), Ordering::Release);
        }
        self.trackers = Some(trackers);
    }

    /// Makes pollers skip the queue pair's entries from now on, except those of a shared receive queue, whose
    /// buffers outlive it.
    pub(crate) fn withdraw(&self) {
        let shares = self.trackers.as_ref().is_some_and(|[_, receives]| receives.shared.is_some());
        self.hide(if shares { 1 } else { usize::MAX });
    }

    fn hide(&self, pointers: usize) {
        for pointer in self.adapter.registry.table().entry(self.index).iter().take(pointers) {
            pointer.store(ptr::null_mut(), Ordering::Release);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // In a child, the lock may be held by a thread that no longer exists.
        if self.adapter.provider.uverbs().process().is_current() {
            self.hide(usize::MAX);
            let mut indices = lock(&self.adapter.registry.indices);
            indices.owners[usize::from(place(self.index))] = None;
            indices.free.push_back(self.index);
        }
    }
}
