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
pub(crate) struct Record {
    pub(crate) id: u64,
    pub(crate) buffer: Option<AnyBuffer>,

    pub(crate) operation: Operation,
}

impl Record {
    /// The record of a bind or an invalidation.
    pub(crate) fn for_window(id: u64, hold: WindowHold, operation: Operation) -> Self {
        Self { id, buffer: Some(AnyBuffer::new(hold)), operation }
    }

    #[inline(always)]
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
    request: UnsafeCell<MaybeUninit<(u64, Option<AnyBuffer>)>>,
    operation: UnsafeCell<Operation>,
    /// One more than the sequence number of the request.
    filled: AtomicU32,
    /// The position of its WQE, with [`NOT_PLAIN`] where the poller's fast path must pass it on.
    position: AtomicU32,
}

/// Makes a slot's position differ from every counter that a CQE can name.
const NOT_PLAIN: u32 = 1 << u16::BITS;

impl Slot {
    /// # Safety
    /// The slot is filled, and is not read again before it has been filled anew.
    #[inline(always)]
    unsafe fn read(&self) -> Record {
        // SAFETY: passed on to the caller.
        let ((id, buffer), operation) =
            unsafe { ((*self.request.get()).assume_init_read(), *self.operation.get()) };
        Record { id, buffer, operation }
    }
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
            request: UnsafeCell::new(MaybeUninit::uninit()),
            operation: UnsafeCell::new(Operation::Send),
            position: AtomicU32::new(NOT_PLAIN),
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
        let oldest = self.at_tail();
        (oldest.slot.filled.load(Ordering::Acquire) == oldest.next_tail).then_some(oldest)
    }

    /// The oldest request, if its WQE is at `counter` and it needs no more than to be reported.
    ///
    /// # Safety
    /// As for [`oldest`](Self::oldest), and the device has reported `counter` for this work queue. So a request
    /// is in flight, and the slot at the tail is filled, unless the queue's requests are kept elsewhere.
    #[inline(always)]
    pub(crate) unsafe fn oldest_at(&self, counter: WqeCounter) -> Option<Oldest<'_>> {
        let oldest = self.at_tail();
        (oldest.slot.position.load(Ordering::Acquire) == u32::from(counter.get())).then_some(oldest)
    }

    #[inline(always)]
    fn at_tail(&self) -> Oldest<'_> {
        let tail = self.tail.load(Ordering::Relaxed);
        // SAFETY: the mask keeps the index inside the slice.
        let slot = unsafe { self.slots.get_unchecked((tail & self.mask) as usize) };
        Oldest { tracker: self, slot, next_tail: tail.wrapping_add(1) }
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
    /// The position of its WQE, which its CQE names.
    #[inline]
    pub(crate) fn position(&self) -> WqeCounter {
        WqeCounter::new(self.slot.position.load(Ordering::Relaxed) as u16)
    }

    /// Takes the record, and gives its slot back to the poster.
    #[inline(always)]
    pub(crate) fn take(self) -> Record {
        // SAFETY: the slot is filled, and the poster leaves it alone until the tail has passed it.
        let record = unsafe { self.slot.read() };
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
    pub(crate) unsafe fn push(&mut self, counter: WqeCounter, record: Record) {
        let position = u32::from(counter.get()) | if record.is_for_window() { NOT_PLAIN } else { 0 };
        // SAFETY: the mask keeps the index inside the slice.
        let slot = unsafe { self.slots.add((self.head & self.mask) as usize).as_ref() };
        let head = self.head.wrapping_add(1);
        self.head = head;
        // SAFETY: there is room, so the poller has taken this slot's last record and will not look at the
        // new one before `position` or `filled` says so.
        unsafe {
            (*slot.request.get()).write((record.id, record.buffer));
            *slot.operation.get() = record.operation;
        }
        slot.position.store(position, Ordering::Release);
        slot.filled.store(head, Ordering::Release);
    }
}
