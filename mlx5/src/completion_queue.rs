//! The completion ring: polling, arming and purging.

mod ring;

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bareverbs_uverbs::{Attendant, CqRequest, DriverData, Mapping, Object};

use self::ring::{Cursor, Ring};
use crate::abi::{self, cq_flag};
use crate::backing::Backing;
use crate::cqe::{Cqe, Entry, NEVER_WRITTEN, op_own};
use crate::placement::{Placement, Purpose};
use crate::record::{Record, Word};
#[cfg(feature = "trace")]
use crate::trace;
use crate::uar::Location;
use crate::{Context, CqIndex, Error, Result, barrier, mmio};

/// The largest ring of any ConnectX.
const MAX_ENTRIES: u32 = 1 << 22;

/// The size of a ring's entries.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum CqeSize {
    /// One [`Cqe`].
    #[default]
    Bytes64 = 64,
    /// 64 bytes of room for data, and then a [`Cqe`].
    Bytes128 = 128,
}

/// What a completion queue is created with.
#[derive(Debug, Default, Clone, Copy)]
#[non_exhaustive]
pub struct CqOptions<'a> {
    /// Its capacity and where its events go.
    pub request: CqRequest<'a>,
    /// The size of its entries.
    pub entry_size: CqeSize,
    /// Who supplies its ring.
    pub placement: Option<&'a dyn Placement>,
}

#[derive(Debug)]
struct CqMemory {
    mapping: Mapping,
    ring: Ring,
    record: Record,
    arm_register: Location,
    number: u32,
}

/// Keeps a completion queue alive, and lets other threads attach queue pairs to it.
#[derive(Debug, Clone)]
pub struct CqHandle(Arc<Backing<CqMemory>>);

impl CqHandle {
    /// The kernel's object.
    #[doc(hidden)]
    pub fn object(&self) -> &Object {
        &self.0.object
    }

    /// What must be told of activity on the queue, if the device is software.
    pub fn attendant(&self) -> Option<Arc<dyn bareverbs_uverbs::Attendant>> {
        self.object().attendant()
    }

    /// The device's number for the queue.
    pub fn number(&self) -> u32 {
        self.0.number
    }

    /// The size of the ring. One entry of it is never used.
    pub fn entries(&self) -> u32 {
        self.0.ring.entries
    }

    /// Whether the poller has yet to consume the entry at `index`, which the device has written.
    pub fn is_unconsumed(&self, index: CqIndex) -> bool {
        index.since(self.consumed()) < self.entries()
    }

    /// The last unconsumed entry that is `wanted`, such as one of a queue pair that has been stopped. It only
    /// reads, so another thread may poll meanwhile.
    ///
    /// # Safety
    /// No thread [purges](CompletionQueue::purge) meanwhile.
    pub unsafe fn last_entry(&self, wanted: impl Fn(&Cqe) -> bool) -> Option<CqIndex> {
        let mut last = None;
        // SAFETY: passed on to the caller.
        unsafe { self.visit_entries(None, |index, cqe| last = wanted(cqe).then_some(index).or(last)) };
        last.filter(|&index| self.is_unconsumed(index))
    }

    /// Shows `visit` the entries from `first`, or from the oldest, and returns the index behind them. What it sees of
    /// one that the poller passes meanwhile means nothing.
    ///
    /// # Safety
    /// As for [`last_entry`](Self::last_entry).
    #[doc(hidden)]
    pub unsafe fn visit_entries(
        &self,
        first: Option<CqIndex>,
        mut visit: impl FnMut(CqIndex, &Cqe),
    ) -> CqIndex {
        let (ring, start) = (&self.0.ring, first.unwrap_or_else(|| self.consumed()));
        for index in (0..ring.entries).map(|step| start.plus(step)) {
            match ring.ready(index) {
                // SAFETY: the entry is in the ring. If the poller passes it, the device may rewrite it under
                // this volatile read, and then the answer no longer matters.
                Some(cqe) => visit(index, &unsafe { cqe.read_volatile() }),
                None if self.is_unconsumed(index) => return index,
                None => {}
            }
        }
        start.plus(ring.entries)
    }

    fn consumed(&self) -> CqIndex {
        CqIndex::new(self.0.record.words[0].load())
    }
}

/// What the next entry of a completion queue is.
#[derive(Debug, Clone, Copy)]
pub enum Next<'a> {
    /// A success that has neither data in the entry nor an invalidated key.
    PlainSuccess {
        /// The entry.
        cqe: &'a Cqe,
        /// Its [opcode](Cqe::opcode), which is below 4.
        opcode: usize,
    },
    /// Any other that the device has written.
    Other,
    /// The device has not written it.
    Nothing,
}

/// The polling side of a completion queue.
#[derive(Debug)]
pub struct CompletionQueue {
    ring: Ring,
    cursor: Cursor,
    consumer_record: Word,
    /// The events read from the channel so far. The device ignores an arm that states another number.
    events: u32,
    attendant: Option<Arc<dyn Attendant>>,
    handle: CqHandle,
}

impl CompletionQueue {
    /// Creates a completion queue.
    #[doc(hidden)]
    pub fn new(context: &Context, options: &CqOptions<'_>) -> Result<Self> {
        context.uverbs().check_process("create a completion queue")?;
        Error::check_limit(
            "the completion queue's capacity",
            options.request.capacity.into(),
            MAX_ENTRIES - 1,
        )?;
        let (entries, stride) =
            ((options.request.capacity.max(1) + 1).next_power_of_two(), options.entry_size as usize);
        let mapping =
            context.place_ring(options.placement, Purpose::CompletionRing, entries as usize * stride)?;
        let record = context.records.take()?;
        let ring = Ring { first: mapping.at(stride - size_of::<Cqe>()).cast(), entries, stride };
        // An entry of zeros would read as a successful send.
        (0..entries).for_each(|slot| ring.op_own(CqIndex::new(slot)).store(NEVER_WRITTEN, Ordering::Relaxed));

        let arm_register = context.uars.arm_register();
        Error::check_limit("the UAR's number", arm_register.uar_id().into(), u16::MAX)?;
        let private = abi::CreateCq {
            buf_addr: mapping.address(),
            db_addr: record.address(),
            cqe_size: stride as u32,
            flags: cq_flag::UAR_PAGE_INDEX,
            uar_page_index: arm_register.uar_id() as u16,
            ..Default::default()
        };
        // The kernel adds one and rounds up, so asking for `entries` would double the ring.
        let request = CqRequest { capacity: entries - 1, ..options.request };
        let mut response = abi::CreateCqResponse::default();
        // SAFETY: the backing keeps the ring and the record until the queue has been destroyed.
        let object =
            unsafe { context.uverbs().create_cq(&request, DriverData::new(&private, &mut response)) }
                .map_err(|cause| Error::Ring { bytes: mapping.size(), cause })?;

        let (attendant, consumer_record) = (object.attendant(), record.words[0]);
        let memory = CqMemory { mapping, ring, record, arm_register, number: response.cqn };
        let handle = CqHandle(Arc::new(Backing::new(object, memory, |_| Ok(()))));
        let cursor = Cursor::at(&ring, CqIndex::default());
        Ok(Self { ring, cursor, consumer_record, events: 0, attendant, handle })
    }

    /// The handle through which queue pairs are attached.
    pub fn handle(&self) -> &CqHandle {
        &self.handle
    }

    /// The position of the next entry.
    #[inline(always)]
    pub fn consumer_index(&self) -> CqIndex {
        CqIndex::new(self.cursor.index)
    }

    /// The ring's memory.
    pub fn ring_memory(&self) -> NonNull<[u8]> {
        let mapping = &self.handle.0.mapping;
        NonNull::slice_from_raw_parts(mapping.start(), mapping.size())
    }

    /// The big-endian consumer index, which the arm word follows.
    pub fn doorbell_record(&self) -> NonNull<u32> {
        self.consumer_record.as_ptr()
    }

    /// The next entry, if the device has written it. It stays the next until it is [consumed](Self::consume).
    #[inline(always)]
    pub fn peek(&self) -> Option<&Cqe> {
        if Cursor::is_unwritten(self.cursor.op_own()) {
            return None;
        }
        barrier::from_device();
        // SAFETY: the device leaves an entry alone until it is consumed, which needs `&mut self`.
        Some(unsafe { self.cursor.cqe.as_ref() })
    }

    /// As [`peek`](Self::peek), but it tells the common case from the others with a single test.
    #[inline(always)]
    #[doc(hidden)]
    pub fn classify(&self) -> Next<'_> {
        let (cqe, last_byte) = (self.cursor.cqe, self.cursor.op_own());
        if last_byte & !usize::from(!(op_own::OWNER | Cqe::NOT_PLAIN)) == 0 {
            barrier::from_device();
            // SAFETY: as in `peek`.
            Next::PlainSuccess { cqe: unsafe { cqe.as_ref() }, opcode: last_byte >> 4 }
        } else if Cursor::is_unwritten(last_byte) {
            Next::Nothing
        } else {
            Next::Other
        }
    }

    /// A copy of the next entry with the [data](Entry::data) that it may carry, if the device has written it.
    #[inline]
    pub fn peek_entry(&self) -> Option<Entry> {
        // SAFETY: the entry is ready.
        self.peek().map(|_| unsafe { self.ring.entry(self.consumer_index()) })
    }

    /// The register through which the queue is armed.
    pub fn arm_register(&self) -> NonNull<u8> {
        self.handle.0.arm_register.pointer()
    }

    /// Hands the next entry back to the device.
    ///
    /// # Safety
    /// [`peek`](Self::peek) has returned it.
    #[inline(always)]
    pub unsafe fn consume(&mut self) {
        #[cfg(feature = "trace")]
        if trace::is_on() {
            trace::completion(self);
        }
        // SAFETY: the cursor was made for this ring.
        let index = unsafe { self.cursor.advance(&self.ring) };
        barrier::from_device();
        self.consumer_record.store(index);
    }

    /// Lends this thread to a software device, which may write entries. Returns `false` on hardware.
    #[inline(always)]
    pub fn idle(&self) -> bool {
        self.attendant.as_ref().inspect(|attendant| attendant.idle()).is_some()
    }

    /// Consumes and returns the next entry, if there is one.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Cqe> {
        let cqe = *self.peek().or_else(|| if self.idle() { self.peek() } else { None })?;
        // SAFETY: the entry has been seen.
        unsafe { self.consume() };
        Some(cqe)
    }

    /// Asks for one event on the completion channel, at the next entry or the next solicited or failed one.
    /// Poll again afterwards: an entry may have arrived just before. It does nothing in a forked child.
    pub fn arm(&mut self, solicited_only: bool) {
        let memory = &self.handle.0;
        if !memory.object.context().process().is_current() {
            return;
        }
        let command = (self.events & 3) << 28 | u32::from(solicited_only) << 24 | self.cursor.index;
        memory.record.words[1].store(command);
        barrier::wc_start();
        let (register, word) =
            (memory.arm_register.pointer(), u64::from(command) << 32 | u64::from(memory.number));
        // SAFETY: the register is mapped and aligned.
        unsafe { mmio::write_word(register, word.to_be()) };
        barrier::flush_writes();
        #[cfg(feature = "trace")]
        if trace::is_on() {
            trace::Step::on(memory.number)
                .add(trace::Kind::Arm, self.cursor.index, &word.to_be_bytes())
                .write();
        }
        if let Some(attendant) = &self.attendant {
            attendant.doorbell(register.as_ptr().expose_provenance(), word.to_be_bytes(), size_of::<u64>());
        }
    }

    /// Records that one of this queue's events has been read from the channel.
    pub fn count_event(&mut self) {
        self.events = self.events.wrapping_add(1);
    }

    /// Removes and returns the entries that `unwanted` picks. The others keep their order.
    pub fn purge(&mut self, mut unwanted: impl FnMut(&Cqe) -> bool) -> Vec<Entry> {
        let (ring, start) = (self.ring, self.consumer_index());
        let ready =
            (0..ring.entries).take_while(|&step| ring.ready(start.plus(step)).is_some()).count() as u32;
        let mut removed = Vec::new();
        for step in (0..ready).rev() {
            // SAFETY: the entry is ready, and not yet overwritten by this walk.
            let entry = unsafe { ring.entry(start.plus(step)) };
            if unwanted(&entry) {
                removed.push(entry);
            } else if !removed.is_empty() {
                // SAFETY: both entries are ready, so the device leaves them alone.
                unsafe { self.move_entry(start.plus(step), start.plus(step + removed.len() as u32)) };
            }
        }
        self.cursor = Cursor::at(&ring, start.plus(removed.len() as u32));
        barrier::from_device();
        barrier::to_device();
        self.consumer_record.store(self.cursor.index);
        removed.reverse();
        removed
    }

    /// # Safety
    /// The two entries differ, and software owns both.
    unsafe fn move_entry(&mut self, from: CqIndex, to: CqIndex) {
        let (ring, before_cqe) = (self.ring, self.ring.stride - size_of::<Cqe>());
        // SAFETY: each entry begins that far before its CQE, and the caller owns both.
        unsafe {
            let [source, target] = [from, to].map(|index| ring.cqe(index).cast::<u8>().sub(before_cqe));
            target.copy_from_nonoverlapping(source, ring.stride);
        }
        // The destination may lie on the next lap.
        let moved = ring.op_own(to).load(Ordering::Relaxed);
        ring.op_own(to).store(moved & !op_own::OWNER | to.owner_bit(ring.entries), Ordering::Relaxed);
    }
}
