//! The receive ring that many queue pairs take from.
//!
//! Its WQEs complete in any order, so it is a linked list: the device follows each entry's link, software posts
//! at the head and links what has completed behind the tail. The tail itself is never posted.

use std::ptr::NonNull;
use std::sync::Arc;

use bareverbs_uverbs::{DriverData, Mapping, Object, SrqRequest};

use crate::backing::Backing;
use crate::endian::Be16;
use crate::receive_queue::write_list;
use crate::record::{Record, Word};
#[cfg(feature = "trace")]
use crate::trace;
use crate::wqe::{DataSegment, UNIT_BYTES};
use crate::{Context, Error, Result, WqeCounter, abi, barrier};

/// Where in an entry's first unit the index of the next entry is.
const LINK_OFFSET: usize = 2;
/// A CQE names its entry in 16 bits.
const MAX_ENTRIES: u32 = 1 << 16;

#[derive(Debug)]
struct SrqMemory {
    ring: Mapping,
    _record: Record,
    number: u32,
    _domain: Arc<Object>,
}

/// Keeps a shared receive queue alive, and lets other threads attach queue pairs to it.
#[derive(Debug, Clone)]
pub struct SrqHandle(Arc<Backing<SrqMemory>>);

impl SrqHandle {
    /// The kernel's object.
    pub fn object(&self) -> &Object {
        &self.0.object
    }

    /// The device's number for the queue.
    pub fn number(&self) -> u32 {
        self.0.number
    }
}

/// The posting side of a shared receive queue. It does not remember requests.
#[derive(Debug)]
pub struct SharedReceiveQueue {
    ring: NonNull<u8>,
    stride: usize,
    head: u16,
    tail: u16,
    posted: WqeCounter,
    record: Word,
    handle: SrqHandle,
}

// SAFETY: the pointer is into a mapping that `handle` keeps.
unsafe impl Send for SharedReceiveQueue {}
// SAFETY: a shared reference writes nothing.
unsafe impl Sync for SharedReceiveQueue {}

impl SharedReceiveQueue {
    /// Creates an empty queue.
    pub fn new(context: &Context, domain: &Arc<Object>, request: &SrqRequest) -> Result<Self> {
        context.uverbs().check_process("create a shared receive queue")?;
        let deepest = context.terms().max_srq_recv_wr.clamp(1, MAX_ENTRIES) - 1;
        let most_segments = (u32::from(context.terms().max_rq_desc_sz) / UNIT_BYTES as u32).saturating_sub(1);
        Error::check_limit("the shared receive queue's depth", request.depth.into(), deepest)?;
        Error::check_limit("the number of receive segments", request.segments.into(), most_segments)?;
        // The kernel works the same two sizes out from the request.
        let request =
            SrqRequest { depth: request.depth.max(1), segments: request.segments.max(1), ..*request };
        let entries = (request.depth as usize + 1).next_power_of_two();
        let stride = (request.segments as usize + 1).next_power_of_two() * UNIT_BYTES;
        let (ring, record) = (context.map_ring(entries * stride)?, context.records.take()?);

        let private =
            abi::CreateSrq { buf_addr: ring.address(), db_addr: record.address(), ..Default::default() };
        let mut response = abi::CreateSrqResponse::default();
        // SAFETY: the backing keeps the ring and the record until the queue has been destroyed.
        let object = unsafe {
            context.uverbs().create_srq(domain, &request, DriverData::new(&private, &mut response))
        }
        .map_err(|cause| Error::Ring { bytes: ring.size(), cause })?;
        let (start, word) = (ring.start(), record.words[0]);
        let memory = SrqMemory { ring, _record: record, number: response.srqn, _domain: Arc::clone(domain) };
        let handle = SrqHandle(Arc::new(Backing::new(object, memory, |_| Ok(()))));
        let mut queue = Self {
            ring: start,
            stride,
            head: 0,
            tail: 0,
            posted: WqeCounter::default(),
            record: word,
            handle,
        };
        for index in 1..entries {
            // SAFETY: nothing has been posted, and each entry is linked once.
            unsafe { queue.release(index as u16) };
        }
        Ok(queue)
    }

    /// The handle through which queue pairs are attached.
    pub fn handle(&self) -> &SrqHandle {
        &self.handle
    }

    /// How many entries the ring has. All but one can be posted.
    pub fn entries(&self) -> usize {
        self.ring_memory().len() / self.stride
    }

    /// The ring's memory.
    pub fn ring_memory(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.ring, self.handle.0.ring.size())
    }

    /// The big-endian word from which the device reads how many receives have ever been posted.
    pub fn doorbell_record(&self) -> NonNull<u32> {
        self.record.as_ptr()
    }

    /// The entry that the next receive takes, and that its CQE's counter will name, unless the ring is full.
    #[inline(always)]
    pub fn next_index(&self) -> Option<u16> {
        (self.head != self.tail).then_some(self.head)
    }

    /// Posts one receive. Empty segments are left out.
    ///
    /// # Safety
    /// - There is a [next entry](Self::next_index), and the completion queues have room.
    /// - There are no more segments than the queue was created for.
    /// - The device may write their memory until the WQE has completed.
    #[inline(always)]
    pub unsafe fn post(&mut self, segments: &[DataSegment]) {
        #[cfg(feature = "trace")]
        if trace::is_on() {
            trace::receive(trace::Kind::SharedReceive, self.handle.number(), self.head, segments);
        }
        // SAFETY: the head is an entry of the ring that the device is not reading, and the segments fit it.
        unsafe {
            let entry = self.entry(self.head);
            write_list(entry.add(UNIT_BYTES).cast(), self.stride - UNIT_BYTES, segments);
            self.head = entry.add(LINK_OFFSET).cast::<Be16>().read().get();
        }
        self.posted = self.posted.plus(1);
        barrier::to_device();
        self.record.store(self.posted.get().into());
    }

    /// Makes the entry at `index` available again.
    ///
    /// # Safety
    /// A CQE has named the entry since it was last posted, and it has not been released since.
    #[inline(always)]
    pub unsafe fn release(&mut self, index: u16) {
        // SAFETY: the tail is an entry of the ring that is not posted.
        unsafe { self.entry(self.tail).add(LINK_OFFSET).cast::<Be16>().write(index.into()) };
        self.tail = index;
    }

    /// # Safety
    /// The ring has such an entry.
    #[inline(always)]
    unsafe fn entry(&self, index: u16) -> NonNull<u8> {
        // SAFETY: passed on to the caller.
        unsafe { self.ring.add(usize::from(index) * self.stride) }
    }
}
