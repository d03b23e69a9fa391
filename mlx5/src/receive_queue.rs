//! The receive ring. It has no doorbell: the device reads its record when a message arrives.

use std::ptr::NonNull;

use crate::record::Word;
#[cfg(feature = "trace")]
use crate::trace;
use crate::wqe::{DataSegment, UNIT_BYTES};
use crate::{QpHandle, WqeCounter, barrier};

/// The ring of a queue pair's receives. It neither counts room nor remembers requests.
#[derive(Debug)]
pub struct ReceiveQueue {
    ring: NonNull<u8>,
    entry_mask: u16,
    next: WqeCounter,
    stride: usize,
    record: Word,
    owner: QpHandle,
}

// SAFETY: the pointer is into a mapping that `owner` keeps.
unsafe impl Send for ReceiveQueue {}
// SAFETY: a shared reference writes nothing.
unsafe impl Sync for ReceiveQueue {}

impl ReceiveQueue {
    pub(crate) fn new(owner: &QpHandle) -> Self {
        let memory = &owner.0;
        Self {
            ring: memory.rings.start(),
            entry_mask: memory.geometry.receive_entries.saturating_sub(1) as u16,
            next: WqeCounter::default(),
            stride: memory.geometry.receive_stride as usize,
            record: memory.record.words[0],
            owner: owner.clone(),
        }
    }

    /// The position of the next WQE, which its CQE will name.
    #[inline(always)]
    pub fn next_counter(&self) -> WqeCounter {
        self.next
    }

    /// The ring's memory.
    pub fn ring_memory(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.ring, self.owner.geometry().send_offset())
    }

    /// The big-endian word from which the device reads how far the ring is filled.
    pub fn doorbell_record(&self) -> NonNull<u32> {
        self.record.as_ptr()
    }

    /// Posts one receive. Empty segments are left out.
    ///
    /// # Safety
    /// - The queue pair is not in RESET, and the ring and the completion queue have room.
    /// - There are no more segments than were [granted](crate::Geometry::granted).
    /// - The device may write their memory until the WQE has completed.
    #[inline(always)]
    pub unsafe fn post(&mut self, segments: &[DataSegment]) {
        // SAFETY: the caller guarantees that the segments fit an entry that the device is not reading.
        unsafe { write_list(self.entry(self.next), self.stride, segments) };
        self.publish(self.next, segments);
    }

    /// [Posts](Self::post) one segment, and calls `record` with the WQE's counter before the device can see it.
    ///
    /// # Safety
    /// As for [`post`](Self::post), and the segment is not empty.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn post_segment(&mut self, segment: &DataSegment, record: impl FnOnce(WqeCounter)) {
        let counter = self.next;
        record(counter);
        let (entry, has_more_room) = (self.entry(counter), self.stride > UNIT_BYTES);
        // SAFETY: an entry holds at least one segment, and the device is not reading this one.
        unsafe {
            entry.copy_from_nonoverlapping(NonNull::from(segment), 1);
            if has_more_room {
                entry.add(1).write(DataSegment::END_OF_LIST);
            }
        }
        self.publish(counter, std::slice::from_ref(segment));
    }

    #[inline(always)]
    fn entry(&self, counter: WqeCounter) -> NonNull<DataSegment> {
        // SAFETY: the mask keeps the entry inside the ring.
        unsafe { self.ring.add(usize::from(counter.get() & self.entry_mask) * self.stride) }.cast()
    }

    #[inline(always)]
    fn publish(&mut self, counter: WqeCounter, _segments: &[DataSegment]) {
        #[cfg(feature = "trace")]
        if trace::is_on() {
            trace::receive(trace::Kind::Receive, self.owner.number(), counter.get(), _segments);
        }
        self.next = counter.plus(1);
        barrier::to_device();
        self.record.store(counter.plus(1).get().into());
    }

    /// Forgets every WQE, as the device does in a reset.
    pub(crate) fn restart(&mut self) {
        self.next = WqeCounter::default();
        self.record.store(0);
    }
}

/// Writes the segments that are not empty, and ends the list if it is shorter than its room.
///
/// # Safety
/// `list` can be written for `room_bytes`, which hold the segments.
#[inline(always)]
pub(crate) unsafe fn write_list(list: NonNull<DataSegment>, room_bytes: usize, segments: &[DataSegment]) {
    let mut used = 0;
    // With `filter`, a list of one would still compile to a loop.
    for segment in segments {
        if !segment.is_empty() {
            // SAFETY: passed on to the caller.
            unsafe { list.add(used).write(*segment) };
            used += 1;
        }
    }
    if used * UNIT_BYTES < room_bytes {
        // SAFETY: there is room for one more.
        unsafe { list.add(used).write(DataSegment::END_OF_LIST) };
    }
}
