//! The requests in flight on one work queue: a ring with one producer, the thread that posts, and one
//! consumer, the thread that polls.
//!
//! Neither side reads the other's counter on its fast path. The poller learns that a slot is filled from the
//! CQE that names its position, and the poster rereads the tail only when its cached limit is reached.

mod rewind;
mod stretch;

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use bareverbs_mlx5::WqeCounter;

pub(crate) use self::stretch::SlotStretch;
use super::{Owner, SharedSlots};
use crate::memory::WindowHold;
use crate::{AnyBuffer, Operation};

/// A request's place in the order of its queue. It counts in the bytes of a slot, so that a mask makes it an
/// offset, and it wraps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Sequence(u32);

impl Sequence {
    const STEP: u32 = size_of::<Slot>() as u32;
    /// Just short of the wrap, so that every program crosses it at once, and no mistake there can wait for the
    /// hundred-millionth request.
    const FIRST: Self = Self((100 * Self::STEP).wrapping_neg());

    #[inline(always)]
    fn plus(self, requests: u32) -> Self {
        Self(self.0.wrapping_add(requests * Self::STEP))
    }

    #[inline(always)]
    pub(crate) fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) / Self::STEP
    }

    /// # Safety
    /// `slots` and `mask` are those of one tracker, which outlives the result.
    #[inline(always)]
    unsafe fn slot(self, slots: NonNull<Slot>, mask: u32) -> NonNull<Slot> {
        // SAFETY: the mask keeps the offset inside the slice.
        unsafe { slots.byte_add((self.0 & mask) as usize) }
    }
}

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
    #[inline(always)]
    pub(crate) fn settled(self, succeeded: bool) -> Self {
        if self.is_for_window() { self.without_window(succeeded) } else { self }
    }

    #[cold]
    fn without_window(mut self, succeeded: bool) -> Self {
        if let Some(Ok(hold)) = self.buffer.take().map(AnyBuffer::downcast::<WindowHold>)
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
    /// The position of its WQE, with [`NOT_PLAIN`] where the poller's fast path must pass it on.
    position: AtomicU32,
}

/// Makes a slot's position differ from every counter that a CQE can name.
const NOT_PLAIN: u32 = 1 << u16::BITS;

impl Slot {
    #[inline(always)]
    fn counter(&self) -> WqeCounter {
        WqeCounter::new(self.position.load(Ordering::Relaxed) as u16)
    }

    /// # Safety
    /// The slot is filled, and is not read again before it has been filled anew.
    #[inline(always)]
    unsafe fn read(&self) -> Record {
        // SAFETY: passed on to the caller.
        let ((id, buffer), operation) =
            unsafe { ((*self.request.get()).assume_init_read(), *self.operation.get()) };
        Record { id, buffer, operation }
    }

    /// # Safety
    /// The poller has taken this slot's last record. It will not look at the new one before `position` or the
    /// head says so.
    #[inline(always)]
    unsafe fn fill(&self, record: Record, counter: u32) {
        let position = counter | if record.is_for_window() { NOT_PLAIN } else { 0 };
        // SAFETY: passed on to the caller.
        unsafe {
            (*self.request.get()).write((record.id, record.buffer));
            *self.operation.get() = record.operation;
        }
        self.position.store(position, Ordering::Release);
    }
}

const _: () = assert!(size_of::<Slot>() == 32);

/// The [`Sequence`] of the next request. Only the poster writes it, and the poller seldom reads it.
#[repr(align(128))]
struct Head(AtomicU32);

/// The side that both threads share. What the poller uses has a cache line to itself.
#[repr(C, align(128))]
pub(crate) struct Tracker {
    /// The [`Sequence`] of the oldest request. Only the poller writes it.
    tail: AtomicU32,
    mask: u32,
    slots: Box<[Slot]>,
    pub(crate) qp_number: u32,
    pub(crate) tag: u64,
    pub(crate) owner: Arc<Owner>,
    /// Where the requests are instead, for the receives of a queue pair on a shared receive queue.
    pub(crate) shared: Option<Arc<SharedSlots>>,
    head: Head,
}

// SAFETY: `head`, `position` and `tail` hand each record from one thread to the other, with release and acquire.
unsafe impl Sync for Tracker {}

impl Tracker {
    /// Returns the tracker with its only poster, who may not post until it has been opened.
    pub(crate) fn new(
        depth: u32,
        owner: &Arc<Owner>,
        shared: Option<Arc<SharedSlots>>,
    ) -> (Arc<Self>, Poster) {
        let count = depth.next_power_of_two();
        let mask = (count - 1) * Sequence::STEP;
        let empty = |_| Slot {
            request: UnsafeCell::new(MaybeUninit::uninit()),
            operation: UnsafeCell::new(Operation::Send),
            position: AtomicU32::new(NOT_PLAIN),
        };
        let tracker = Arc::new(Self {
            tail: AtomicU32::new(Sequence::FIRST.0),
            mask,
            slots: (0..count).map(empty).collect(),
            qp_number: owner.number,
            tag: owner.tag,
            owner: Arc::clone(owner),
            shared,
            head: Head(AtomicU32::new(Sequence::FIRST.0)),
        });
        let slots = NonNull::from(&*tracker.slots).cast();
        let poster = Poster { slots, mask, limit: Sequence::FIRST, depth, tracker: Arc::clone(&tracker) };
        (tracker, poster)
    }

    /// The oldest request in flight, if there is one.
    ///
    /// # Safety
    /// The caller is the only consumer until it has dropped the result.
    #[inline(always)]
    pub(crate) unsafe fn oldest(&self) -> Option<Oldest<'_>> {
        let (oldest, head) = (self.at_tail(), Sequence(self.head.0.load(Ordering::Acquire)));
        (head.plus(1) != oldest.next_tail).then_some(oldest)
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

    /// Lets go of the oldest requests, as far as they lie before `counter` and hold nothing.
    ///
    /// # Safety
    /// The caller is the only consumer.
    #[inline]
    pub(crate) unsafe fn pass_empty_before(&self, counter: WqeCounter) {
        let (slots, mask) = (NonNull::from(&*self.slots).cast(), self.mask);
        let mut tail = Sequence(self.tail.load(Ordering::Relaxed));
        let head = Sequence(self.head.0.load(Ordering::Acquire));
        while tail != head {
            // SAFETY: both are this tracker's.
            let slot = unsafe { tail.slot(slots, mask).as_ref() };
            // SAFETY: a slot between the tail and the head is filled.
            let (_, buffer) = unsafe { (*slot.request.get()).assume_init_ref() };
            if buffer.is_some() || !counter.is_after(slot.counter()) {
                break;
            }
            tail = tail.plus(1);
        }
        self.tail.store(tail.0, Ordering::Release);
    }

    #[inline(always)]
    fn at_tail(&self) -> Oldest<'_> {
        let tail = Sequence(self.tail.load(Ordering::Relaxed));
        // SAFETY: both are this tracker's.
        let slot = unsafe { tail.slot(NonNull::from(&*self.slots).cast(), self.mask).as_ref() };
        Oldest { tracker: self, slot, next_tail: tail.plus(1) }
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
    next_tail: Sequence,
}

impl Oldest<'_> {
    /// The position of its WQE, which its CQE names.
    #[inline]
    pub(crate) fn position(&self) -> WqeCounter {
        self.slot.counter()
    }

    /// Takes the record, and gives its slot back to the poster.
    #[inline(always)]
    pub(crate) fn take(self) -> Record {
        // SAFETY: the slot is filled, and the poster leaves it alone until the tail has passed it.
        let record = unsafe { self.slot.read() };
        self.tracker.tail.store(self.next_tail.0, Ordering::Release);
        record
    }
}

/// The producer's side.
pub(crate) struct Poster {
    slots: NonNull<Slot>,
    mask: u32,
    /// The head at which the poster must leave its fast path.
    limit: Sequence,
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

    /// That of the next request.
    #[inline(always)]
    pub(crate) fn head(&self) -> Sequence {
        Sequence(self.tracker.head.0.load(Ordering::Relaxed))
    }

    #[inline(always)]
    fn set_head(&mut self, head: Sequence) {
        self.tracker.head.0.store(head.0, Ordering::Release);
    }

    /// How many more requests fit.
    #[inline]
    pub(crate) fn room(&self) -> u32 {
        self.depth - self.head().since(Sequence(self.tracker.tail.load(Ordering::Acquire)))
    }

    /// The next request's place, unless the fast path must be left.
    #[inline(always)]
    pub(crate) fn vacancy(&mut self) -> Option<Vacancy<'_>> {
        let limit = self.limit;
        Some(self.next()).filter(|next| next.sequence != limit)
    }

    /// As [`vacancy`](Self::vacancy), but at the limit it looks at the tail, if `may_renew`. A queue that is kept
    /// full, as receive queues are, is at its limit every time.
    #[inline(always)]
    pub(crate) fn renewed_vacancy(&mut self, may_renew: impl FnOnce() -> bool) -> Option<Vacancy<'_>> {
        let (head, sequence) = (&self.tracker.head, self.head());
        if sequence == self.limit {
            if !may_renew() {
                return None;
            }
            self.limit = Sequence(self.tracker.tail.load(Ordering::Acquire)).plus(self.depth);
            if sequence == self.limit {
                return None;
            }
        }
        Some(Vacancy { poster: self, head, sequence })
    }

    #[inline(always)]
    fn next(&mut self) -> Vacancy<'_> {
        Vacancy { sequence: self.head(), head: &self.tracker.head, poster: self }
    }

    #[inline(always)]
    pub(crate) fn is_at_limit(&self) -> bool {
        self.head() == self.limit
    }

    /// Lets `count` requests through before the next look at the tail. 0 closes the fast path.
    #[inline]
    pub(crate) fn allow(&mut self, count: u32) {
        self.limit = self.head().plus(count);
    }

    /// # Safety
    /// There is [room](Self::room).
    #[inline(always)]
    pub(crate) unsafe fn push(&mut self, counter: WqeCounter, record: Record) {
        // SAFETY: passed on to the caller.
        unsafe { self.next().fill(counter, record) }
    }
}

/// The slot at the head.
pub(crate) struct Vacancy<'a> {
    poster: &'a Poster,
    head: &'a Head,
    sequence: Sequence,
}

impl Vacancy<'_> {
    /// # Safety
    /// There is [room](Poster::room).
    #[inline(always)]
    pub(crate) unsafe fn fill(self, counter: WqeCounter, record: Record) {
        // SAFETY: the slots and the mask are those of the poster's tracker, and this slot is free.
        unsafe {
            self.sequence
                .slot(self.poster.slots, self.poster.mask)
                .as_ref()
                .fill(record, counter.get().into())
        };
        self.head.0.store(self.sequence.plus(1).0, Ordering::Release);
    }
}
