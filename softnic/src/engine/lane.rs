//! One direction of a link: the protocol by which two processes share a ring.
//!
//! Every atomic that crosses processes is here. The lane decides who owns which slot and which bulk bytes, and
//! never touches either. It depends on nothing else, so that `tests/loom` can compile it on loom's atomics.

use super::atomic::{AtomicU8, AtomicU32, Ordering, fence};

pub(super) const LINE_BYTES: u32 = 64;

#[derive(Default)]
#[repr(C, align(64))]
struct Slot<Body> {
    /// The number of packets up to and including this one. It is written last.
    sequence: AtomicU32,
    body: Body,
}

/// What the consumer tells the producer.
#[derive(Default)]
#[repr(C, align(128))]
struct Progress {
    consumed: AtomicU32,
    bulk_consumed: AtomicU32,
    acknowledged: AtomicU32,
}

/// What the consumer seldom changes, and the producer often reads.
#[derive(Default)]
#[repr(C, align(128))]
struct Wishes {
    /// Set by a consumer that is about to sleep, and cleared by the peer that wakes it.
    sleeping: AtomicU32,
    borrows: AtomicU32,
}

/// A ring of slots, which also governs a ring of `BULK_BYTES` that lies elsewhere. Both sizes are powers of two.
/// All zeros is empty.
#[repr(C)]
pub(super) struct Lane<Body, const SLOTS: usize, const BULK_BYTES: u32> {
    progress: Progress,
    wishes: Wishes,
    slots: [Slot<Body>; SLOTS],
    recalls: [AtomicU8; SLOTS],
}

impl<Body: Default, const SLOTS: usize, const BULK_BYTES: u32> Default for Lane<Body, SLOTS, BULK_BYTES> {
    fn default() -> Self {
        Self {
            progress: Progress::default(),
            wishes: Wishes::default(),
            slots: std::array::from_fn(|_| Slot::default()),
            recalls: std::array::from_fn(|_| AtomicU8::new(0)),
        }
    }
}

/// How many packets, and how many bulk bytes, lie before a place in a lane. Only 32 bits of each are shared.
#[derive(Default, Clone, Copy)]
pub(super) struct Position {
    pub(super) packets: u64,
    pub(super) bulk: u32,
}

/// What the producer last read of the consumer's position.
#[derive(Default)]
pub(super) struct Freed {
    packets: u32,
    bulk: u32,
}

/// Says whether memory that a packet refers to, outside the lane, is still on loan to the consumer.
#[derive(Clone, Copy)]
pub(super) struct Recall<'a>(&'a AtomicU8);

impl Recall<'_> {
    /// Why the loan has been recalled. If it has not, everything read from the memory so far is what was lent.
    #[inline(always)]
    pub(super) fn reason(self) -> Option<u8> {
        // Pairs with the fence in `recall`: a load that saw a later store of the lender's sees the reason too.
        fence(Ordering::Acquire);
        Some(self.0.load(Ordering::Relaxed)).filter(|&reason| reason != 0)
    }
}

impl<Body, const SLOTS: usize, const BULK_BYTES: u32> Lane<Body, SLOTS, BULK_BYTES> {
    #[inline(always)]
    fn slot(&self, packet: u64) -> &Slot<Body> {
        &self.slots[packet as usize % SLOTS]
    }

    /// The contents of a packet's slot. They are the producer's from [`has_room`](Self::has_room) to
    /// [`publish`](Self::publish), and the consumer's from [`has_packet`](Self::has_packet) to
    /// [`release`](Self::release).
    #[inline(always)]
    pub(super) fn body(&self, packet: u64) -> &Body {
        &self.slot(packet).body
    }

    /// Where in the bulk ring the `len` bytes of the packet at `at` lie, in one piece, and the position behind
    /// that packet. Both ends work this out alike, so no offset crosses. `len` is at most half the ring.
    #[inline(always)]
    pub(super) fn place(at: Position, len: u32) -> (usize, Position) {
        let (taken, to_end) = (len.next_multiple_of(LINE_BYTES), BULK_BYTES - at.bulk % BULK_BYTES);
        let start = at.bulk.wrapping_add(if taken > to_end { to_end } else { 0 });
        ((start % BULK_BYTES) as usize, Position { packets: at.packets + 1, bulk: start.wrapping_add(taken) })
    }

    /// Whether the producer may fill everything before `end`. It reads the consumer's line only if it must.
    #[inline(always)]
    pub(super) fn has_room(&self, end: Position, freed: &mut Freed) -> bool {
        let fits = |freed: &Freed| {
            (end.packets as u32).wrapping_sub(freed.packets) <= SLOTS as u32
                && end.bulk.wrapping_sub(freed.bulk) <= BULK_BYTES
        };
        fits(freed) || {
            self.read_freed(freed);
            fits(freed)
        }
    }

    #[inline]
    pub(super) fn read_freed(&self, freed: &mut Freed) {
        freed.packets = self.progress.consumed.load(Ordering::Acquire);
        freed.bulk = self.progress.bulk_consumed.load(Ordering::Acquire);
    }

    #[inline(always)]
    pub(super) fn publish(&self, packet: u64) {
        self.slot(packet).sequence.store((packet + 1) as u32, Ordering::Release);
    }

    #[inline(always)]
    pub(super) fn has_packet(&self, packet: u64) -> bool {
        self.slot(packet).sequence.load(Ordering::Acquire) == (packet + 1) as u32
    }

    /// Gives everything before `end` back to the producer, and acknowledges so many packets.
    #[inline(always)]
    pub(super) fn release(&self, end: Position, acknowledged: u64) {
        self.progress.bulk_consumed.store(end.bulk, Ordering::Release);
        self.progress.consumed.store(end.packets as u32, Ordering::Release);
        self.progress.acknowledged.store(acknowledged as u32, Ordering::Release);
    }

    /// The consumer's latest acknowledgement. What it had published by then, in the other lane, is visible.
    #[inline(always)]
    pub(super) fn acknowledged(&self) -> u32 {
        self.progress.acknowledged.load(Ordering::Acquire)
    }

    /// The consumer asks for a wake-up at the peer's next news. It must look once more before it sleeps.
    pub(super) fn request_wake_up(&self) {
        self.wishes.sleeping.store(1, Ordering::Relaxed);
        // Pairs with the fence in `must_wake`: either the peer sees the flag, or this end sees its news.
        fence(Ordering::SeqCst);
    }

    /// Whether the producer, having published or released something, has to wake the consumer.
    #[inline(always)]
    pub(super) fn must_wake(&self) -> bool {
        fence(Ordering::SeqCst);
        let sleeping = &self.wishes.sleeping;
        sleeping.load(Ordering::Relaxed) != 0 && sleeping.swap(0, Ordering::Relaxed) != 0
    }

    /// The consumer says that it can read the memory that the producer lends.
    pub(super) fn accept_loans(&self) {
        self.wishes.borrows.store(1, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn accepts_loans(&self) -> bool {
        self.wishes.borrows.load(Ordering::Relaxed) != 0
    }

    /// Begins the loan of a packet for which there is room, before that is published.
    pub(super) fn lend(&self, packet: u64) {
        // The consumer is reading this line for an earlier loan, so it is written only if it must be.
        let reason = &self.recalls[packet as usize % SLOTS];
        if reason.load(Ordering::Relaxed) != 0 {
            reason.store(0, Ordering::Relaxed);
        }
    }

    /// Ends the loan of a packet whose slot has not been lent again. The memory may change at once, wherever the
    /// consumer is. `reason` is not 0.
    pub(super) fn recall(&self, packet: u64, reason: u8) {
        self.recalls[packet as usize % SLOTS].store(reason, Ordering::Relaxed);
        fence(Ordering::Release);
    }

    pub(super) fn loan(&self, packet: u64) -> Recall<'_> {
        Recall(&self.recalls[packet as usize % SLOTS])
    }
}

impl Freed {
    /// Whether the consumer has finished with `packet`, which is one of the last 2^31.
    pub(super) fn covers(&self, packet: u64) -> bool {
        self.packets.wrapping_sub(packet as u32).cast_signed() > 0
    }
}
