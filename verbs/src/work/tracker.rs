//! The requests in flight on one work queue: a ring with one producer, the thread that posts, and one
//! consumer, the thread that polls.
//!
//! Neither side reads the other's counter on its fast path. The poller learns that a slot is filled from the
//! slot's own sequence number, and the poster rereads the tail only when its cached limit is reached.

mod rewind;

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use bareverbs_mlx5::WqeCounter;

use super::{Owner, SharedSlots};
use crate::memory::WindowHold;
use crate::{AnyBuffer, Operation};

/// The counters start just short of their wrap, so that every program crosses it at once, and no mistake
/// there can wait for the four-billionth request.
const FIRST_SEQUENCE: u32 = u32::MAX - 99;

/// What is remembered of a request.
#[repr(C)]
pub(crate) struct Record {
    pub(crate) id: u64,
    pub(crate) buffer: Option<AnyBuffer>,
    /// The position of its WQE, which its CQE names. That of a request for a window is [disguised](DISGUISE).
    pub(crate) counter: WqeCounter,
    pub(crate) operation: Operation,
}

/// Added to a counter, it yields one that no CQE names while that request is the oldest, since no ring holds
/// more than half the counter's range. So the poller's fast path passes the request on at no cost to others.
const DISGUISE: u16 = 1 << 15;

impl Record {
    /// The record of a bind or an invalidation.
    pub(crate) fn for_window(id: u64, hold: WindowHold, counter: WqeCounter, operation: Operation) -> Self {
        Self { id, buffer: Some(AnyBuffer::new(hold)), counter: counter.plus(DISGUISE), operation }
    }

    fn is_for_window(&self) -> bool {
        matches!(self.operation, Operation::Bind | Operation::Invalidate)
    }

    /// Lets go of the window that the request names, if any, and tells it of the outcome.
    #[inline]
    pub(crate) fn settled(mut self, succeeded: bool) -> Self {
        if self.is_for_window()
            && let Some(Ok(hold)) = self.buffer.take().map(AnyBuffer::downcast::<WindowHold>)
            && self.operation == Operation::Invalidate
        {
            hold.end_invalidation(succeeded);
        }
        self
    }
}

#[repr(C, align(32))]
struct Slot {
    record: UnsafeCell<MaybeUninit<Record>>,
    /// One more than the sequence number of the request in `record`.
    filled: AtomicU32,
}

const _: () = assert!(size_of::<Slot>() == 32);

/// The side that both threads share. It has a cache line to itself, which the poster seldom reads.
#[repr(C, align(128))]
pub(crate) struct Tracker {
    /// The sequence number of the oldest request. Only the poller writes it.
    tail: AtomicU32,
    mask: u32,
    slots: Box<[Slot]>,
    pub(crate) qp_number: u32,
    pub(crate) tag: u64,
    pub(crate) owner: Arc<Owner>,
    /// Where the requests are instead, for the receives of a queue pair on a shared receive queue.
    pub(crate) shared: Option<Arc<SharedSlots>>,
}

// SAFETY: `filled` and `tail` hand each record from one thread to the other, with release and acquire.
unsafe impl Sync for Tracker {}

impl Tracker {
    /// Returns the tracker with its only poster, who may not post until it has been opened.
    pub(crate) fn new(
        depth: u32,
        owner: &Arc<Owner>,
        shared: Option<Arc<SharedSlots>>,
    ) -> (Arc<Self>, Poster) {
        let count = depth.next_power_of_two();
        let empty = |_| Slot {
            record: UnsafeCell::new(MaybeUninit::uninit()),
            filled: AtomicU32::new(FIRST_SEQUENCE),
        };
        let tracker = Arc::new(Self {
            tail: AtomicU32::new(FIRST_SEQUENCE),
            mask: count - 1,
            slots: (0..count).map(empty).collect(),
            qp_number: owner.number,
            tag: owner.tag,
            owner: Arc::clone(owner),
            shared,
        });
        let slots = NonNull::from(&*tracker.slots).cast();
        let poster = Poster {
            slots,
            mask: count - 1,
            head: FIRST_SEQUENCE,
            limit: FIRST_SEQUENCE,
            depth,
            tracker: Arc::clone(&tracker),
        };
        (tracker, poster)
    }

    /// The oldest request in flight, if there is one.
    ///
    /// # Safety
    /// The caller is the only consumer until it has dropped the result.
    #[inline(always)]
    pub(crate) unsafe fn oldest(&self) -> Option<Oldest<'_>> {
        let tail = self.tail.load(Ordering::Relaxed);
        // SAFETY: the mask keeps the index inside the slice.
        let slot = unsafe { self.slots.get_unchecked((tail & self.mask) as usize) };
        let next_tail = tail.wrapping_add(1);
        (slot.filled.load(Ordering::Acquire) == next_tail).then_some(Oldest {
            tracker: self,
            slot,
            next_tail,
        })
    }
}

impl Drop for Tracker {
    /// Frees the buffers that never came back. A tracker whose queue pair could not be stopped is leaked.
    fn drop(&mut self) {
        // SAFETY: nothing else can reach a value that is being dropped.
        while let Some(oldest) = unsafe { self.oldest() } {
            drop(oldest.take());
        }
    }
}

/// A filled slot at the tail.
pub(crate) struct Oldest<'a> {
    tracker: &'a Tracker,
    slot: &'a Slot,
    next_tail: u32,
}

impl Oldest<'_> {
    #[inline(always)]
    pub(crate) fn counter(&self) -> WqeCounter {
        // SAFETY: the slot is filled, and the poster leaves it alone until the tail has passed it.
        unsafe { (*self.slot.record.get()).assume_init_ref().counter }
    }

    /// The position of its WQE, undisguised.
    #[inline]
    pub(crate) fn position(&self) -> WqeCounter {
        // SAFETY: as in `counter`.
        let record = unsafe { (*self.slot.record.get()).assume_init_ref() };
        record.counter.plus(if record.is_for_window() { DISGUISE } else { 0 })
    }

    /// Takes the record, and gives its slot back to the poster.
    #[inline(always)]
    pub(crate) fn take(self) -> Record {
        // SAFETY: as in `counter`; moving the tail keeps the record from being read twice.
        let record = unsafe { (*self.slot.record.get()).assume_init_read() };
        self.tracker.tail.store(self.next_tail, Ordering::Release);
        record
    }
}

/// The producer's side.
pub(crate) struct Poster {
    slots: NonNull<Slot>,
    mask: u32,
    /// The sequence number of the next request.
    head: u32,
    /// The head at which the poster must leave its fast path.
    limit: u32,
    depth: u32,
    tracker: Arc<Tracker>,
}

// SAFETY: `slots` points into `tracker`, which may be shared.
unsafe impl Send for Poster {}
// SAFETY: a shared reference touches no slot.
unsafe impl Sync for Poster {}

impl Poster {
    pub(crate) fn depth(&self) -> u32 {
        self.depth
    }

    pub(crate) fn tracker(&self) -> &Tracker {
        &self.tracker
    }

    /// How many more requests fit.
    #[inline]
    pub(crate) fn room(&self) -> u32 {
        self.depth - self.head.wrapping_sub(self.tracker.tail.load(Ordering::Acquire))
    }

    #[inline(always)]
    pub(crate) fn is_at_limit(&self) -> bool {
        self.head == self.limit
    }

    /// Lets `count` requests through before the next look at the tail. 0 closes the fast path.
    #[inline]
    pub(crate) fn allow(&mut self, count: u32) {
        self.limit = self.head.wrapping_add(count);
    }

    /// # Safety
    /// There is [room](Self::room).
    #[inline(always)]
    pub(crate) unsafe fn push(&mut self, record: Record) {
        // SAFETY: the mask keeps the index inside the slice.
        let slot = unsafe { self.slots.add((self.head & self.mask) as usize).as_ref() };
        let head = self.head.wrapping_add(1);
        self.head = head;
        // SAFETY: there is room, so the poller has taken this slot's last record and will not look at the
        // new one before `filled` says so.
        unsafe { (*slot.record.get()).write(record) };
        slot.filled.store(head, Ordering::Release);
    }
}
