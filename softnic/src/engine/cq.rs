//! Writing CQEs, and arming.

use std::time::{Duration, Instant};

use bareverbs_mlx5::CqIndex;
use bareverbs_mlx5::cqe::{Cqe, op_own};
use zerocopy::IntoBytes;

use super::memory::read_record;
use super::{Area, Core, Engine, Event, Host, Refused, Violation};

const CQE_BYTES: usize = size_of::<Cqe>();

/// What a completion queue is created with.
#[derive(Debug, Clone)]
pub struct CqConfig {
    /// Its ring.
    pub ring: Area,
    /// The number of entries: a power of two.
    pub entries: u32,
    /// Their size in bytes: 64 or 128.
    pub entry_bytes: usize,
    /// The bus address of its doorbell record.
    pub record: u64,
    /// The UAR on which it is armed.
    pub uar: u32,
    /// Whether entries are written whatever the consumer index says.
    pub ignore_overrun: bool,
    /// Whether entries carry the time.
    pub timestamps: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Armed {
    No,
    ForSolicited,
    ForAny,
}

pub(super) struct Cq {
    number: u32,
    config: CqConfig,
    produced: CqIndex,
    /// The consumer index when it was last read.
    consumed: CqIndex,
    /// Just behind the latest solicited or failed entry.
    solicited_end: CqIndex,
    armed: Armed,
    events: u32,
    /// An event waits for this many entries, or for this long. 0 entries is no limit, and no time is no wait.
    moderation: (u16, Duration),
    /// When the event that is waiting falls due, and how many entries it stands for.
    held: Option<(Instant, u32)>,
    overrun: bool,
    pub(super) users: i32,
}

impl Cq {
    pub(super) fn new(number: u32, config: CqConfig) -> Result<Self, Refused> {
        if !config.entries.is_power_of_two()
            || config.entries > 1 << 22
            || !matches!(config.entry_bytes, 64 | 128)
        {
            return Err(Refused::BadSize("the completion queue's size"));
        }
        let start = CqIndex::default();
        Ok(Self {
            number,
            config,
            produced: start,
            consumed: start,
            solicited_end: start,
            armed: Armed::No,
            events: 0,
            moderation: (0, Duration::ZERO),
            held: None,
            overrun: false,
            users: 0,
        })
    }

    /// The most data that an entry can carry, in bytes.
    pub(super) fn data_room(&self) -> usize {
        self.config.entry_bytes / 2
    }

    #[inline(always)]
    fn has_room(&mut self, host: &mut impl Host) -> bool {
        !self.overrun && self.produced.since(self.consumed) < self.config.entries || self.find_room(host)
    }

    /// Reads the consumer index, and reports an overrun if that leaves no room either.
    #[cold]
    fn find_room(&mut self, host: &mut impl Host) -> bool {
        self.consumed = read_record(host, self.config.record).map_or(self.consumed, CqIndex::new);
        let is_full =
            !self.config.ignore_overrun && self.produced.since(self.consumed) >= self.config.entries;
        if is_full && !std::mem::replace(&mut self.overrun, true) {
            host.violation(&Violation::CqOverrun { cq: self.number, entries: self.config.entries });
            host.event(Event::CqError(self.number));
        }
        !self.overrun
    }

    fn notify(&mut self, host: &mut impl Host) {
        (self.armed, self.held, self.events) = (Armed::No, None, self.events.wrapping_add(1));
        host.event(Event::Completion(self.number));
    }
}

impl<H: Host> Core<H> {
    /// Writes one entry, with `data` inside it if that is not empty.
    #[inline(never)]
    pub(super) fn write_cqe(&mut self, number: u32, cqe: Cqe, data: &[u8]) {
        self.write_entry(number, cqe, data);
    }

    /// The same with no data, where the entry is built in registers.
    #[inline(always)]
    pub(super) fn write_plain_cqe(&mut self, number: u32, cqe: Cqe) {
        self.write_entry(number, cqe, &[]);
    }

    #[inline(always)]
    fn write_entry(&mut self, number: u32, mut cqe: Cqe, data: &[u8]) {
        let (host, Some(cq)) = (&mut self.host, self.cqs.get_mut(number)) else { return };
        if !cq.has_room(host) {
            return;
        }
        let CqConfig { ring, entries, entry_bytes, timestamps, .. } = &cq.config;
        let entry = cq.produced.slot(*entries) * entry_bytes;
        if *timestamps && !cqe.is_failure() {
            cqe.timestamp = host.clock().into();
        }
        cqe.op_own |= cq.produced.owner_bit(*entries);
        if data.len() > CQE_BYTES / 2 {
            cqe.op_own |= op_own::DATA_IN_64_BYTES;
            ring.write(host, entry, data);
        } else if !data.is_empty() {
            cqe.op_own |= op_own::DATA_IN_32_BYTES;
            cqe.as_mut_bytes()[..data.len()].copy_from_slice(data);
        }
        host.cqe(number, &cqe);
        // The last word holds the owner bit, and is released behind everything that the engine has written.
        let place = ring.run(host, entry + entry_bytes - CQE_BYTES, CQE_BYTES);
        if place.and_then(|place| place.store_line(zerocopy::transmute!(cqe))).is_none() {
            cq.overrun = true;
            return host.event(Event::CqError(number));
        }
        cq.produced = cq.produced.plus(1);
        let solicited = cqe.op_own & op_own::SOLICITED != 0 || cqe.is_failure();
        if solicited {
            cq.solicited_end = cq.produced;
        }
        if cq.armed == Armed::ForAny || solicited && cq.armed == Armed::ForSolicited {
            self.raise_event(number, 1);
        }
    }

    /// Raises the event for so many more entries, unless moderation holds it back.
    #[inline(never)]
    fn raise_event(&mut self, number: u32, entries: u32) {
        let Some(cq) = self.cqs.get_mut(number) else { return };
        let (count, period) = cq.moderation;
        let entries = entries + cq.held.map_or(0, |(_, earlier)| earlier);
        if period.is_zero() || count != 0 && entries >= count.into() {
            return cq.notify(&mut self.host);
        }
        let due = cq.held.map_or_else(|| Instant::now() + period, |(due, _)| due);
        cq.held = Some((due, entries));
        self.next_timer = Some(self.next_timer.map_or(due, |next| next.min(due)));
        if !self.moderated.contains(&number) {
            self.moderated.push(number);
        }
    }

    /// Raises the held events that have fallen due.
    pub(super) fn release_events(&mut self, now: Instant) {
        self.moderated.retain(|&number| {
            let Some(cq) = self.cqs.get_mut(number) else { return false };
            match cq.held {
                Some((due, _)) if due <= now => cq.notify(&mut self.host),
                Some((due, _)) => self.next_timer = Some(self.next_timer.map_or(due, |next| next.min(due))),
                None => {}
            }
            cq.held.is_some()
        });
    }
}

impl<H: Host> Engine<H> {
    /// Makes a completion queue's event wait until `count` entries are there or `period` has passed since the
    /// first. A count of 0 sets no limit, and a period of 0 turns moderation off.
    pub fn moderate_cq(&mut self, number: u32, count: u16, period: Duration) -> Result<(), Refused> {
        self.core.cqs.get_mut(number).map(|cq| cq.moderation = (count, period)).ok_or(Refused::Missing)
    }

    /// Writes a CQE for a queue that the door runs itself.
    pub fn complete(&mut self, cq_number: u32, cqe: Cqe) {
        self.core.write_cqe(cq_number, cqe, &[]);
    }

    /// Takes the eight bytes that were stored at offset 0x20 of a UAR.
    pub fn arm(&mut self, uar: u32, bytes: [u8; 8]) {
        let word = u64::from_be_bytes(bytes);
        let (command, number, host) = ((word >> 32) as u32, word as u32 & 0xff_ffff, &mut self.core.host);
        let object = "completion queue";
        let Some(cq) = self.core.cqs.get_mut(number) else {
            return host.violation(&Violation::UnknownQueue { object, number });
        };
        if cq.config.uar != uar {
            return host.violation(&Violation::WrongUar { object, number, used: uar, own: cq.config.uar });
        }
        if command >> 28 & 3 != cq.events & 3 {
            // An event is on its way, which software has not counted yet.
            self.core.stale_arms += 1;
            return;
        }
        let solicited_only = command & 1 << 24 != 0 && cq.armed != Armed::ForAny;
        cq.armed = if solicited_only { Armed::ForSolicited } else { Armed::ForAny };
        let waiting = cq.produced.since(CqIndex::new(command));
        let newer_than_wanted = if solicited_only { cq.produced.since(cq.solicited_end) } else { 0 };
        if waiting > newer_than_wanted && cq.held.is_none() {
            self.core.raise_event(number, waiting);
        }
    }
}
