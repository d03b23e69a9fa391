//! The wire between two engines: a single-producer, single-consumer [`Lane`] in each direction.
//!
//! A packet takes one cache line, which also holds a payload of up to 32 bytes; a longer one lies in a ring of
//! bytes beside it. The consumer never waits for anything but its own memory, so no queue pair holds up another.
//!
//! Having handled a packet acknowledges it, unless a refusal was sent first. That count rides on every packet
//! in the other direction, and also stands in a line of its own.

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::io;
use std::ops::Deref;
use std::ptr::NonNull;

use bareverbs_uverbs::Mapping;

use super::lane::{self, Freed, LINE_BYTES, Position};
use super::loan::Lent;
use super::pacing::{BATCH_PACKETS, Gathering, Pacing, pace};
use super::packet::{Header, MAX_PAYLOAD};
use super::prefetch;
use super::reply::Reply;

pub(super) const SLOTS: usize = 1024;
const BULK_BYTES: u32 = 256 << 10;
const INLINE_BYTES: usize = 32;
/// How many slots ahead the producer of a burst claims lines. The near ones repair what the consumer has taken back.
const CLAIMED_AHEAD: [u64; 3] = [1, 4, 24];
/// The longest payload whose lines it claims.
const CLAIMED_BYTES: usize = 2 << 10;

#[repr(C)]
pub(super) struct Packet {
    acknowledged: u32,
    header: Header,
    payload: [u8; INLINE_BYTES],
}

const _: () = assert!(size_of::<u32>() + size_of::<Packet>() == LINE_BYTES as usize);
const _: () = assert!((size_of::<u32>() + std::mem::offset_of!(Packet, header)).is_multiple_of(8));

type Lane = lane::Lane<UnsafeCell<Packet>, SLOTS, BULK_BYTES>;

#[repr(C)]
struct Memory {
    lane: Lane,
    bulk: UnsafeCell<[u8; BULK_BYTES as usize]>,
}

/// One direction, in the mapping that its link owns.
pub(super) struct Direction(NonNull<Memory>);

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Direction {}

impl Deref for Direction {
    type Target = Lane;

    #[inline(always)]
    fn deref(&self) -> &Lane {
        // SAFETY: it is mapped, holds only atomics and cells, and is valid whatever its bytes are.
        unsafe { &self.0.as_ref().lane }
    }
}

impl Direction {
    /// The payload of the packet at `at`, and the position behind that packet. `len` is at most [`MAX_PAYLOAD`].
    #[inline(always)]
    fn payload(&self, at: Position, len: usize) -> (NonNull<[u8]>, Position) {
        let (start, end) = if len <= INLINE_BYTES {
            // SAFETY: this only computes an address in the slot.
            let start = unsafe { &raw mut (*self.body(at.packets).get()).payload };
            (start.cast(), Position { packets: at.packets + 1, ..at })
        } else {
            let (offset, end) = Lane::place(at, len as u32);
            (self.bulk_at(offset as u32), end)
        };
        // SAFETY: either way, the payload lies inside the mapping.
        (NonNull::slice_from_raw_parts(unsafe { NonNull::new_unchecked(start) }, len), end)
    }

    #[inline(always)]
    fn bulk_at(&self, position: u32) -> *mut u8 {
        // SAFETY: as for `deref`.
        unsafe { self.0.as_ref() }.bulk.get().cast::<u8>().wrapping_add((position % BULK_BYTES) as usize)
    }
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
    pub(super) outgoing: Direction,
    pub(super) incoming: Direction,
    sent: Position,
    pub(super) freed: Freed,
    received: Position,
    /// The packets that this end may acknowledge: none from the first whose refusal has yet to be sent.
    acknowledgeable: u64,
    /// The packets of this end that the peer has acknowledged.
    pub(super) acknowledged: u64,
    pub(super) gathering: Gathering,
    /// Whether the peer has something new to see.
    has_news: bool,
    /// Queue pairs that have something to do once so many packets are acknowledged, in that order.
    pub(super) awaited: VecDeque<(u64, u32)>,
    pub(super) pacing: Pacing,
    /// Queue pairs that wait for room.
    pub(super) blocked: VecDeque<u32>,
    /// Answers that wait for room, in the order of their requests.
    pub(super) replies: VecDeque<Reply>,
    pub(super) unsent_refusals: usize,
    /// The loans that the peer may not have finished with, oldest first.
    pub(super) loans: VecDeque<Lent>,
    /// The peer has broken the protocol.
    pub(super) is_corrupt: bool,
    _memory: Mapping,
}

impl Link {
    /// The size of the memory that the two ends share.
    pub const SHARED_BYTES: usize = 2 * size_of::<Memory>();

    /// One end, on memory that began as zeros. The other end passes the opposite `is_first`.
    ///
    /// # Panics
    /// If the memory is shorter than [`SHARED_BYTES`](Self::SHARED_BYTES).
    pub(crate) fn new(memory: Mapping, is_first: bool) -> Self {
        Self::on_lanes(memory, usize::from(is_first), usize::from(!is_first))
    }

    fn on_lanes(memory: Mapping, outgoing: usize, incoming: usize) -> Self {
        assert!(memory.size() >= (outgoing.max(incoming) + 1) * size_of::<Memory>());
        let [outgoing, incoming] =
            [outgoing, incoming].map(|lane| Direction(memory.at(lane * size_of::<Memory>()).cast()));
        Self {
            id: LinkId::LOOPBACK,
            outgoing,
            incoming,
            sent: Position::default(),
            freed: Freed::default(),
            received: Position::default(),
            acknowledgeable: 0,
            acknowledged: 0,
            has_news: false,
            awaited: VecDeque::new(),
            pacing: Pacing::default(),
            blocked: VecDeque::new(),
            replies: VecDeque::new(),
            unsent_refusals: 0,
            loans: VecDeque::new(),
            is_corrupt: false,
            gathering: Gathering::default(),
            _memory: memory,
        }
    }

    #[inline(always)]
    pub(super) fn packets_sent(&self) -> u64 {
        self.sent.packets
    }

    #[inline(always)]
    pub(super) fn packets_received(&self) -> u64 {
        self.received.packets
    }

    /// Gives queue pair `number` a turn once everything sent so far has been acknowledged.
    #[inline]
    pub(super) fn await_acknowledgement(&mut self, number: u32) {
        if self.awaited.is_empty() {
            self.pacing.begin(self.received.packets);
        }
        self.awaited.push_back((self.sent.packets, number));
    }

    /// Takes the peer's count of acknowledged packets, unless that is stale. Returns whether a queue pair's turn
    /// has come.
    #[inline(always)]
    pub(super) fn note_acknowledgement(&mut self, packets: u32) -> bool {
        let open = u64::from((self.sent.packets as u32).wrapping_sub(packets));
        if open < self.sent.packets - self.acknowledged {
            self.acknowledged = self.sent.packets - open;
        }
        self.awaited.front().is_some_and(|&(end, _)| end <= self.acknowledged)
    }

    /// Whether anything waits for the peer's progress.
    #[inline(always)]
    pub(super) fn is_waiting(&self) -> bool {
        self.awaited.len() | self.blocked.len() | self.replies.len() != 0
    }

    /// Room for a packet with a payload of `len` bytes, if there is any.
    #[inline(always)]
    pub(super) fn reserve(&mut self, len: usize) -> Option<Room<'_>> {
        assert!(len <= MAX_PAYLOAD);
        let (payload, end) = self.outgoing.payload(self.sent, len);
        self.outgoing.has_room(end, &mut self.freed).then_some(Room { link: self, payload, end })
    }

    /// Sends a packet whose payload of `len` bytes `fill` writes, unless that fails. `None` means no room.
    #[inline]
    pub(super) fn send<E>(
        &mut self,
        header: Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Option<Result<(), E>> {
        let mut room = self.reserve(len)?;
        Some(fill(room.payload()).map(|()| room.send(header)))
    }

    /// Begins to take the next slot's line from the consumer, while its packet is still being made.
    #[inline(always)]
    pub(super) fn claim_next_slot(&self) {
        prefetch::for_writing(self.outgoing.body(self.sent.packets));
    }

    /// The same for the next few packets of a burst, which are likely to have `len` bytes too.
    #[inline(never)]
    fn claim_ahead(&self, len: usize) {
        for ahead in CLAIMED_AHEAD {
            prefetch::for_writing(self.outgoing.body(self.sent.packets + ahead));
        }
        if len > INLINE_BYTES {
            for line in (0..len.min(CLAIMED_BYTES) as u32).step_by(LINE_BYTES as usize) {
                prefetch::for_writing(self.outgoing.bulk_at(self.sent.bulk.wrapping_add(line)));
            }
        }
    }

    /// Sends a packet whose payload is at hand. Returns whether there was room.
    pub(super) fn send_bytes(&mut self, header: Header, payload: &[u8]) -> bool {
        let copy = |room: &mut [u8]| {
            room.copy_from_slice(payload);
            Ok::<(), ()>(())
        };
        self.send(header, payload.len(), copy).is_some()
    }

    #[inline(always)]
    pub(super) fn has_packet(&self) -> bool {
        self.incoming.has_packet(self.received.packets)
    }

    /// How many packets a poller should take now, at most.
    #[inline(always)]
    pub(super) fn packets_due(&mut self) -> usize {
        if self.gathering.is_on() {
            return self.take_batch();
        }
        // The first line of a longer payload then crosses together with its packet, and not behind it.
        prefetch::for_reading(self.incoming.bulk_at(self.received.bulk));
        usize::from(self.has_packet())
    }

    #[inline(never)]
    fn take_batch(&mut self) -> usize {
        let batch = self.received.packets..self.received.packets + BATCH_PACKETS as u64;
        if !self.gathering.is_due() || !self.incoming.has_packet(batch.end - 1) {
            return 0;
        }
        batch.for_each(|packet| prefetch::for_reading(self.incoming.body(packet)));
        BATCH_PACKETS
    }

    /// Takes the next packet's header, and returns its payload and the acknowledgement that rides on it. The
    /// payload is valid until progress has been [published](Self::publish_progress).
    #[inline(always)]
    pub(super) fn take_packet(&mut self, header: &mut Header) -> Option<(NonNull<[u8]>, u32)> {
        let (lane, number) = (&*self.incoming, self.received.packets);
        let packet = lane.has_packet(number).then(|| lane.body(number).get())?;
        // SAFETY: the producer has published the slot. The header is copied once, and checked afterwards.
        let (words, acknowledged) = unsafe {
            ((&raw const (*packet).header).cast::<[u64; 3]>().read_volatile(), (*packet).acknowledged)
        };
        *header = zerocopy::transmute!(words);
        if usize::from(header.len) > MAX_PAYLOAD || self.is_corrupt {
            self.is_corrupt = true;
            return None;
        }
        let payload;
        (payload, self.received) = self.incoming.payload(self.received, header.len.into());
        Some((payload, acknowledged))
    }

    /// Notes that every packet that has been taken has been handled.
    #[inline(always)]
    pub(super) fn finish_packets(&mut self) {
        if self.unsent_refusals == 0 {
            self.acknowledgeable = self.received.packets;
        }
    }

    /// [Finishes](Self::finish_packets) the packets, and tells the peer.
    #[inline(always)]
    pub(super) fn publish_progress(&mut self) {
        self.finish_packets();
        self.incoming.release(self.received, self.acknowledgeable);
        self.has_news = true;
    }
}

/// The place of a link's next packet.
pub(super) struct Room<'a> {
    link: &'a mut Link,
    payload: NonNull<[u8]>,
    end: Position,
}

impl Room<'_> {
    #[inline(always)]
    pub(super) fn payload(&mut self) -> &mut [u8] {
        // SAFETY: the consumer has left this room, and does not return before the packet has been published.
        unsafe { self.payload.as_mut() }
    }

    #[inline(always)]
    pub(super) fn send(self, header: Header) {
        let Self { link, payload, end } = self;
        let (lane, number) = (&*link.outgoing, link.sent.packets);
        let pace = pace(number - link.acknowledged);
        let flags = header.flags | pace;
        let (packet, header) =
            (lane.body(number).get(), Header { len: payload.len() as u16, flags, ..header });
        // SAFETY: as above.
        unsafe { ((*packet).header, (*packet).acknowledged) = (header, link.acknowledgeable as u32) };
        lane.publish(number);
        (link.sent, link.has_news) = (end, true);
        if pace != 0 {
            link.claim_ahead(payload.len());
        }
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
        Ok(Self { all: vec![Link::on_lanes(Mapping::anonymous(size_of::<Memory>())?, 0, 0)], last_id: 0 })
    }

    /// Adds a link to another engine.
    pub fn add(&mut self, mut link: Link) -> LinkId {
        self.last_id += 1;
        link.id = LinkId(self.last_id);
        self.all.push(link);
        LinkId(self.last_id)
    }

    /// The newest comes first, and the loopback link last.
    #[inline(always)]
    pub(super) fn get_mut(&mut self, id: LinkId) -> Option<&mut Link> {
        self.all.iter_mut().rfind(|link| link.id == id)
    }

    /// Tells a link's peer that [`Host::borrow`](super::Host::borrow) can reach what it lends.
    pub fn accept_loans(&mut self, id: LinkId) {
        self.get_mut(id).into_iter().for_each(|link| link.incoming.accept_loans());
    }

    /// The links whose peers have broken the protocol, which the door should [close](super::Engine::close_link).
    pub fn corrupt(&self) -> impl Iterator<Item = LinkId> {
        self.all.iter().filter(|link| link.is_corrupt).map(|link| link.id)
    }

    /// Asks every peer for a wake-up at its next news. Make progress once more before sleeping.
    pub fn request_wake_ups(&mut self) {
        self.all.iter().skip(1).for_each(|link| link.incoming.request_wake_up());
    }

    /// Whether any peer has something new to see.
    #[inline(always)]
    pub fn have_news(&self) -> bool {
        self.all.iter().skip(1).any(|link| link.has_news)
    }

    /// Calls `wake` for each peer that sleeps and has news.
    #[inline(always)]
    pub fn wake_sleepers(&mut self, mut wake: impl FnMut(LinkId)) {
        for link in self.all.iter_mut().skip(1) {
            if std::mem::take(&mut link.has_news) && link.outgoing.must_wake() {
                wake(link.id);
            }
        }
    }
}
