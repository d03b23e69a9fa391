//! The wire between two engines: a single-producer, single-consumer ring in each direction.
//!
//! A packet takes one cache line, which also holds a payload of up to 32 bytes; a longer one lies in a ring of
//! bytes beside it. The consumer never waits for anything but its own memory, so no queue pair holds up another.
//!
//! Having handled a packet acknowledges it, unless a refusal was sent first. That count rides on every packet
//! in the other direction, and also stands in a line of its own.

use std::collections::VecDeque;
use std::io;
use std::mem::offset_of;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering, fence};

use bareverbs_uverbs::Mapping;

use super::packet::{Header, MAX_PAYLOAD};
use super::reply::Reply;

const SLOTS: u32 = 1024;
const BULK_BYTES: u32 = 256 << 10;
const INLINE_BYTES: usize = 32;
const LINE_BYTES: u32 = 64;

#[repr(C, align(64))]
struct Slot {
    /// The number of packets up to and including this one. It is written last.
    sequence: AtomicU32,
    acknowledged: u32,
    header: Header,
    payload: [u8; INLINE_BYTES],
}

const _: () = assert!(size_of::<Slot>() == LINE_BYTES as usize);

/// What the consumer tells the producer.
#[repr(C, align(128))]
struct Progress {
    consumed: AtomicU32,
    bulk_consumed: AtomicU32,
    acknowledged: AtomicU32,
}

/// Set by a consumer that is about to sleep, and cleared by the peer that wakes it.
#[repr(C, align(128))]
struct Sleeping(AtomicU32);

/// One direction. All zeros is empty.
#[repr(C)]
struct Lane {
    progress: Progress,
    sleeping: Sleeping,
    slots: [Slot; SLOTS as usize],
    bulk: [u8; BULK_BYTES as usize],
}

#[derive(Clone, Copy)]
struct LanePointer(NonNull<Lane>);

// SAFETY: it points into the mapping that its link owns.
unsafe impl Send for LanePointer {}

impl LanePointer {
    #[inline]
    fn progress(&self) -> &Progress {
        // SAFETY: the lane is mapped, and the field holds only atomics.
        unsafe { &(*self.0.as_ptr()).progress }
    }

    #[inline]
    fn sleeping(&self) -> &AtomicU32 {
        // SAFETY: as above.
        unsafe { &(*self.0.as_ptr()).sleeping.0 }
    }

    #[inline]
    fn slot(&self, packets: u32) -> *mut Slot {
        // SAFETY: the lane is mapped, and the index is in range.
        unsafe { &raw mut (*self.0.as_ptr()).slots[(packets % SLOTS) as usize] }
    }

    #[inline]
    fn sequence(&self, packets: u32) -> &AtomicU32 {
        // SAFETY: the slot is mapped, and the field is an atomic.
        unsafe { &(*self.slot(packets)).sequence }
    }

    /// Where the payload of the packet at `position` is, and the position behind that packet. Both ends work
    /// this out alike, so no offset crosses the link. `len` is at most [`MAX_PAYLOAD`].
    #[inline]
    fn payload(&self, position: Position, len: usize) -> (NonNull<[u8]>, Position) {
        let packets = position.packets.wrapping_add(1);
        let (offset, bulk) = if len <= INLINE_BYTES {
            let slot = offset_of!(Lane, slots) + (position.packets % SLOTS * LINE_BYTES) as usize;
            (slot + offset_of!(Slot, payload), position.bulk)
        } else {
            let (taken, to_end) =
                ((len as u32).next_multiple_of(LINE_BYTES), BULK_BYTES - position.bulk % BULK_BYTES);
            let start = position.bulk.wrapping_add(if taken > to_end { to_end } else { 0 });
            (offset_of!(Lane, bulk) + (start % BULK_BYTES) as usize, start.wrapping_add(taken))
        };
        // SAFETY: either way, the payload lies inside the lane.
        (
            NonNull::slice_from_raw_parts(unsafe { self.0.cast::<u8>().add(offset) }, len),
            Position { packets, bulk },
        )
    }
}

/// How many packets, and how many bulk bytes, lie before a place in a lane.
#[derive(Default, Clone, Copy)]
struct Position {
    packets: u32,
    bulk: u32,
}

/// Names a link. No name is used twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct LinkId(u32);

impl LinkId {
    /// The link from an engine to itself.
    pub const LOOPBACK: Self = Self(0);
}

/// One end of the wire between two engines.
pub struct Link {
    pub(super) id: LinkId,
    outgoing: LanePointer,
    incoming: LanePointer,
    sent: Position,
    /// How far the peer had consumed when that was last read.
    freed: Position,
    received: Position,
    /// The packets that this end may acknowledge: none from the first whose refusal has yet to be sent.
    acknowledgeable: u32,
    /// The packets of this end that the peer has acknowledged.
    pub(super) acknowledged: u32,
    /// Whether the peer has something new to see.
    has_news: bool,
    /// The packet count at the end of each message in flight, and its queue pair.
    pub(super) awaited: VecDeque<(u32, u32)>,
    /// Queue pairs that wait for room.
    pub(super) blocked: VecDeque<u32>,
    /// Answers that wait for room, in the order of their requests.
    pub(super) replies: VecDeque<Reply>,
    pub(super) unsent_refusals: usize,
    /// The peer has broken the protocol.
    pub(super) is_corrupt: bool,
    _memory: Mapping,
}

impl Link {
    /// The size of the memory that the two ends share.
    pub const SHARED_BYTES: usize = 2 * size_of::<Lane>();

    /// One end, on memory that began as zeros. The other end passes the opposite `is_first`.
    ///
    /// # Panics
    /// If the memory is shorter than [`SHARED_BYTES`](Self::SHARED_BYTES).
    pub fn new(memory: Mapping, is_first: bool) -> Self {
        Self::on_lanes(memory, usize::from(is_first), usize::from(!is_first))
    }

    fn on_lanes(memory: Mapping, outgoing: usize, incoming: usize) -> Self {
        assert!(memory.size() >= (outgoing.max(incoming) + 1) * size_of::<Lane>());
        let [outgoing, incoming] =
            [outgoing, incoming].map(|lane| LanePointer(memory.at(lane * size_of::<Lane>()).cast()));
        Self {
            id: LinkId::LOOPBACK,
            outgoing,
            incoming,
            sent: Position::default(),
            freed: Position::default(),
            received: Position::default(),
            acknowledgeable: 0,
            acknowledged: 0,
            has_news: false,
            awaited: VecDeque::new(),
            blocked: VecDeque::new(),
            replies: VecDeque::new(),
            unsent_refusals: 0,
            is_corrupt: false,
            _memory: memory,
        }
    }

    /// How many packets have been sent.
    #[inline]
    pub(super) fn packets_sent(&self) -> u32 {
        self.sent.packets
    }

    #[inline]
    pub(super) fn has_acknowledged(&self, packets: u32) -> bool {
        self.acknowledged.wrapping_sub(packets).cast_signed() >= 0
    }

    /// Sends a packet whose payload of `len` bytes `fill` writes, unless that fails. `None` means no room.
    #[inline]
    pub(super) fn send<E>(
        &mut self,
        header: Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Option<Result<(), E>> {
        assert!(len <= MAX_PAYLOAD);
        let (mut payload, end) = self.outgoing.payload(self.sent, len);
        let fits = |freed: Position| {
            end.packets.wrapping_sub(freed.packets) <= SLOTS
                && end.bulk.wrapping_sub(freed.bulk) <= BULK_BYTES
        };
        if !fits(self.freed) {
            let progress = self.outgoing.progress();
            self.freed = Position {
                packets: progress.consumed.load(Ordering::Acquire),
                bulk: progress.bulk_consumed.load(Ordering::Acquire),
            };
            if !fits(self.freed) {
                return None;
            }
        }
        // SAFETY: the consumer has left this room, and does not return before the sequence number says so.
        Some(fill(unsafe { payload.as_mut() }).map(|()| {
            let slot = self.outgoing.slot(self.sent.packets);
            // SAFETY: as above.
            unsafe {
                ((*slot).header, (*slot).acknowledged) =
                    (Header { len: len as u16, ..header }, self.acknowledgeable)
            };
            self.outgoing.sequence(self.sent.packets).store(end.packets, Ordering::Release);
            (self.sent, self.has_news) = (end, true);
        }))
    }

    /// Sends a packet whose payload is at hand. Returns whether there was room.
    pub(super) fn send_bytes(&mut self, header: Header, payload: &[u8]) -> bool {
        let copy = |room: &mut [u8]| {
            room.copy_from_slice(payload);
            Ok::<(), ()>(())
        };
        self.send(header, payload.len(), copy).is_some()
    }

    #[inline]
    pub(super) fn has_packet(&self) -> bool {
        let next = self.received.packets;
        self.incoming.sequence(next).load(Ordering::Acquire) == next.wrapping_add(1) && !self.is_corrupt
    }

    /// The next packet, and the acknowledgement that rides on it. The payload is valid until
    /// [`finish_packet`](Self::finish_packet).
    #[inline]
    pub(super) fn next_packet(&mut self) -> Option<(Header, NonNull<[u8]>, u32)> {
        let slot = self.has_packet().then(|| self.incoming.slot(self.received.packets))?;
        // SAFETY: the producer has published the slot. The header is copied once, and checked afterwards.
        let (header, acknowledged) =
            unsafe { ((&raw const (*slot).header).read_volatile(), (*slot).acknowledged) };
        self.is_corrupt = usize::from(header.len) > MAX_PAYLOAD;
        (!self.is_corrupt)
            .then(|| (header, self.incoming.payload(self.received, header.len.into()).0, acknowledged))
    }

    #[inline]
    pub(super) fn finish_packet(&mut self, header: &Header) {
        self.received = self.incoming.payload(self.received, header.len.into()).1;
        if self.unsent_refusals == 0 {
            self.acknowledgeable = self.received.packets;
        }
    }

    /// Tells the peer how far this end has come.
    #[inline]
    pub(super) fn publish_progress(&mut self) {
        if self.unsent_refusals == 0 {
            self.acknowledgeable = self.received.packets;
        }
        let progress = self.incoming.progress();
        progress.bulk_consumed.store(self.received.bulk, Ordering::Release);
        progress.consumed.store(self.received.packets, Ordering::Release);
        progress.acknowledged.store(self.acknowledgeable, Ordering::Release);
        self.has_news = true;
    }

    /// The acknowledgement in its own line. It counts only once every packet that is there by now has been
    /// handled, since those may hold refusals.
    #[inline]
    pub(super) fn standing_acknowledgement(&self) -> u32 {
        self.outgoing.progress().acknowledged.load(Ordering::Acquire)
    }
}

/// The links of one engine.
pub struct Links {
    /// The loopback link comes first.
    pub(super) all: Vec<Link>,
    last_id: u32,
}

impl Links {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { all: vec![Link::on_lanes(Mapping::anonymous(size_of::<Lane>())?, 0, 0)], last_id: 0 })
    }

    /// Adds a link to another engine.
    pub fn add(&mut self, link: Link) -> LinkId {
        self.last_id += 1;
        self.all.push(Link { id: LinkId(self.last_id), ..link });
        LinkId(self.last_id)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, id: LinkId) -> Option<&mut Link> {
        self.all.iter_mut().find(|link| link.id == id)
    }

    /// The links whose peers have broken the protocol, which the door should [close](super::Engine::close_link).
    pub fn corrupt(&self) -> impl Iterator<Item = LinkId> {
        self.all.iter().filter(|link| link.is_corrupt).map(|link| link.id)
    }

    /// Asks every peer for a wake-up at its next news. Make progress once more before sleeping.
    pub fn request_wake_ups(&mut self) {
        self.all[1..].iter().for_each(|link| link.incoming.sleeping().store(1, Ordering::Relaxed));
        // Pairs with the fence in `wake_sleepers`: either the peer sees the flag, or this end sees its news.
        fence(Ordering::SeqCst);
    }

    /// Calls `wake` for each peer that sleeps and has news.
    #[inline]
    pub fn wake_sleepers(&mut self, mut wake: impl FnMut(LinkId)) {
        for link in self.all[1..].iter_mut().filter(|link| link.has_news) {
            link.has_news = false;
            fence(Ordering::SeqCst);
            let sleeping = link.outgoing.sleeping();
            if sleeping.load(Ordering::Relaxed) != 0 && sleeping.swap(0, Ordering::Relaxed) != 0 {
                wake(link.id);
            }
        }
    }
}
