//! The send ring and its doorbell.

pub(crate) mod deferred;

mod staging;
pub(crate) mod stretch;
#[cfg(feature = "trace")]
mod traced;

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bareverbs_uverbs::Attendant;

use crate::mmio::{self, Block};
use crate::record::Word;
use crate::wqe::{BLOCK_BYTES, Data, Request, RingWriter, UNIT_BYTES, flag, stamp};
use crate::{QpHandle, WqeCounter, barrier};

const UNITS_PER_BLOCK: usize = BLOCK_BYTES / UNIT_BYTES;

/// A WQE of one block that has been [encoded](SendQueue::encode), and not yet written.
#[derive(Debug, Clone, Copy)]
pub struct ShortWqe {
    block: Block,
    units: usize,
    counter: WqeCounter,
}

impl ShortWqe {
    /// Its position, which its CQE will name.
    #[inline(always)]
    pub fn counter(&self) -> WqeCounter {
        self.counter
    }

    /// # Safety
    /// The block can be written.
    #[inline(always)]
    unsafe fn write_to(self, block: NonNull<Block>) {
        for (index, unit) in self.block.as_chunks().0.iter().enumerate() {
            if index < self.units {
                // SAFETY: the unit is inside the block.
                unsafe { block.cast::<[u64; 2]>().add(index).write(*unit) };
            }
        }
    }
}

/// The ring of a queue pair's sends. It neither counts room nor remembers requests.
#[derive(Debug)]
pub struct SendQueue {
    ring: NonNull<Block>,
    block_mask: u16,
    /// Where the next WQE goes.
    next: WqeCounter,
    /// Where the last WQE begins.
    last: WqeCounter,
    /// The queue pair's number, shifted to its place in a control segment's first word.
    queue: u64,
    /// Flags that every WQE gets.
    standing_flags: u8,
    record: Word,
    /// The half of the register that the next doorbell goes to.
    register: NonNull<u8>,
    /// The size of a half, whose bit tells the two apart; 0 on a non-cached register.
    half_bytes: usize,
    blueflame: bool,
    attendant: Option<Arc<dyn Attendant>>,
    /// Where the first WQE that is not in the trace begins.
    #[cfg(feature = "trace")]
    traced: WqeCounter,
    owner: QpHandle,
}

// SAFETY: the pointers are into mappings that `owner` keeps, and every doorbell ends with a flush of this
// CPU's write-combining buffers, so the next one may come from another.
unsafe impl Send for SendQueue {}
// SAFETY: a shared reference writes nothing.
unsafe impl Sync for SendQueue {}

impl SendQueue {
    pub(crate) fn new(owner: &QpHandle, signal_all: bool) -> Self {
        let memory = &owner.0;
        Self {
            ring: memory.rings.at(memory.geometry.send_offset()).cast(),
            block_mask: (memory.geometry.send_blocks - 1) as u16,
            next: WqeCounter::default(),
            last: WqeCounter::default(),
            queue: u64::from(memory.number) << 8,
            standing_flags: if signal_all { flag::COMPLETION } else { 0 },
            record: memory.record.words[1],
            register: memory.register.location.pointer(),
            half_bytes: memory.register.half_bytes,
            blueflame: memory.register.blueflame,
            attendant: memory.object.attendant(),
            #[cfg(feature = "trace")]
            traced: WqeCounter::default(),
            owner: owner.clone(),
        }
    }

    /// The position of the next WQE, which its CQE will name.
    #[inline(always)]
    pub fn next_counter(&self) -> WqeCounter {
        self.next
    }

    /// Whether small WQEs are copied to the device along with their doorbell.
    pub fn has_blueflame(&self) -> bool {
        self.blueflame
    }

    /// The ring's memory.
    pub fn ring_memory(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.ring.cast(), self.ring_bytes())
    }

    /// The big-endian word from which the device reads how far the ring is filled.
    pub fn doorbell_record(&self) -> NonNull<u32> {
        self.record.as_ptr()
    }

    /// Writes one WQE and rings the doorbell, with a BlueFlame copy where that is possible.
    ///
    /// # Safety
    /// - The queue pair is ready to send, or has failed, and this is the process that created it.
    /// - The WQE is within the [granted](crate::Geometry::granted) sizes, and the ring has room for it. A CQE
    ///   frees its own WQE and all earlier ones. An atomic has one segment.
    /// - The completion queue has room for its CQE, which even an unsignalled WQE yields when it fails.
    /// - The device may read or write the memory that `data` names until the WQE has completed.
    #[inline(always)]
    pub unsafe fn post(&mut self, request: &Request, data: Data<'_>) {
        match self.encode(request, data) {
            // SAFETY: passed on to the caller.
            Some(wqe) => unsafe { self.post_short(wqe) },
            // SAFETY: as above.
            None => unsafe { self.post_long(self.with_standing_flags(request), data) },
        }
    }

    /// Builds the next WQE in registers, if it is of the common kind that fits one block.
    #[inline(always)]
    #[doc(hidden)]
    pub fn encode(&self, request: &Request, data: Data<'_>) -> Option<ShortWqe> {
        let (block, units) =
            self.with_standing_flags(request).as_block(data, stamp(self.next, self.queue))?;
        Some(ShortWqe { block, units, counter: self.next })
    }

    /// [Posts](Self::post) a WQE that has been [encoded](Self::encode).
    ///
    /// # Safety
    /// As for [`post`](Self::post), and nothing has been posted or staged since it was encoded.
    #[inline(always)]
    #[doc(hidden)]
    pub unsafe fn post_short(&mut self, wqe: ShortWqe) {
        let ShortWqe { block, units, .. } = wqe;
        // SAFETY: the caller guarantees room.
        unsafe { self.store_block(wqe) };
        self.publish();
        // A WQE of one unit gains nothing from BlueFlame.
        if self.blueflame && units > 1 {
            // SAFETY: a half holds at least one block.
            unsafe { mmio::write_block(self.register, block) };
            self.finish_doorbell(block[0], BLOCK_BYTES);
        } else {
            self.plain_doorbell(block[0]);
        }
    }

    /// Writes one WQE and leaves the doorbell for [`ring`](Self::ring).
    ///
    /// # Safety
    /// As for [`post`](Self::post).
    #[inline(always)]
    pub unsafe fn stage(&mut self, request: &Request, data: Data<'_>) {
        match self.encode(request, data) {
            // SAFETY: passed on to the caller.
            Some(wqe) => unsafe { self.stage_short(wqe) },
            // SAFETY: as above.
            None => unsafe { self.store_long(self.with_standing_flags(request), data) },
        }
    }

    /// [Stages](Self::stage) a WQE that has been [encoded](Self::encode).
    ///
    /// # Safety
    /// As for [`post_short`](Self::post_short).
    #[inline(always)]
    #[doc(hidden)]
    pub unsafe fn stage_short(&mut self, wqe: ShortWqe) {
        // SAFETY: the caller guarantees room.
        unsafe { self.store_block(wqe) };
        self.last = wqe.counter;
    }

    /// Announces all staged WQEs with one plain doorbell.
    ///
    /// # Safety
    /// The latest WQE was [staged](Self::stage) and has not been announced, and this is the process that
    /// created the queue pair.
    #[inline(always)]
    pub unsafe fn ring(&mut self) {
        // SAFETY: the block is in the ring, which only this thread writes.
        let first_word = unsafe { self.block(self.last).cast::<u64>().read() };
        self.publish();
        self.plain_doorbell(first_word);
    }

    /// Copies out the bytes of the WQE that begins at `counter`.
    pub fn copy_wqe(&self, counter: WqeCounter) -> Vec<u8> {
        // SAFETY: the ring is written only through `&mut self`.
        unsafe { self.owner.copy_wqe(counter) }
    }

    /// Forgets every WQE, as the device does in a reset. The BlueFlame halves keep their turn.
    pub(crate) fn restart(&mut self) {
        self.next = WqeCounter::default();
        #[cfg(feature = "trace")]
        {
            self.traced = self.next;
        }
        self.record.store(0);
    }

    #[inline(always)]
    fn with_standing_flags(&self, request: &Request) -> Request {
        Request { flags: request.flags | self.standing_flags, ..*request }
    }

    fn ring_bytes(&self) -> usize {
        (usize::from(self.block_mask) + 1) * BLOCK_BYTES
    }

    #[inline(always)]
    fn block(&self, counter: WqeCounter) -> NonNull<Block> {
        // SAFETY: the mask keeps the index inside the ring.
        unsafe { self.ring.add((counter.get() & self.block_mask).into()) }
    }

    /// # Safety
    /// The ring has room for a block.
    #[inline(always)]
    unsafe fn store_block(&mut self, wqe: ShortWqe) {
        // SAFETY: the block is in the ring, and the device is not reading it.
        unsafe { wqe.write_to(self.block(wqe.counter)) };
        self.next = wqe.counter.plus(1);
    }

    /// # Safety
    /// The ring has room for the WQE.
    #[inline(never)]
    unsafe fn store_long(&mut self, request: Request, data: Data<'_>) {
        // SAFETY: passed on to the caller.
        unsafe { self.store_with(|counter, queue, ring| request.write(None, data, counter, queue, ring)) }
    }

    /// Stages the WQE that `write` produces. It returns the size in units.
    ///
    /// # Safety
    /// The ring has room for the WQE.
    #[inline(always)]
    unsafe fn store_with(&mut self, write: impl FnOnce(WqeCounter, u64, RingWriter) -> usize) {
        // SAFETY: passed on to the caller.
        let ring = unsafe { RingWriter::new(self.ring.cast(), self.ring_bytes(), self.next) };
        let units = write(self.next, self.queue, ring);
        self.last = self.next;
        self.next = self.next.plus(units.div_ceil(UNITS_PER_BLOCK) as u16);
    }

    /// # Safety
    /// As for [`post`](Self::post).
    #[inline(never)]
    unsafe fn post_long(&mut self, request: Request, data: Data<'_>) {
        // SAFETY: passed on to the caller.
        unsafe {
            self.store_long(request, data);
            self.ring_one();
        }
    }

    /// Announces one staged WQE, with a BlueFlame copy where that is possible.
    ///
    /// # Safety
    /// As for [`ring`](Self::ring). Earlier WQEs that are only staged start too, since the record covers them.
    #[inline]
    pub unsafe fn ring_one(&mut self) {
        let (first, blocks) = (self.last, self.next.since(self.last));
        // SAFETY: the block is in the ring, which only this thread writes.
        let first_word = unsafe { self.block(first).cast::<u64>().read() };
        let units = u64::from_be(first_word) as u8;
        self.publish();
        if !self.blueflame || units == 1 || usize::from(blocks) * BLOCK_BYTES > self.half_bytes {
            return self.plain_doorbell(first_word);
        }
        for index in 0..blocks {
            // SAFETY: the WQE fits the half, and its blocks are in the ring.
            unsafe {
                let register = self.register.add(usize::from(index) * BLOCK_BYTES);
                mmio::write_block(register, self.block(first.plus(index)).read());
            }
        }
        self.finish_doorbell(first_word, usize::from(blocks) * BLOCK_BYTES);
    }

    /// Updates the record. The device may fetch WQEs by it alone, so it always precedes the doorbell.
    #[inline(always)]
    fn publish(&mut self) {
        let counter = self.next.get().into();
        barrier::to_device();
        self.record.store(counter);
        barrier::wc_start();
    }

    #[inline(always)]
    fn plain_doorbell(&mut self, first_word: u64) {
        // SAFETY: the register is mapped and aligned.
        unsafe { mmio::write_word(self.register, first_word) };
        self.finish_doorbell(first_word, size_of::<u64>());
    }

    #[inline(always)]
    fn finish_doorbell(&mut self, first_word: u64, len: usize) {
        let used = self.register;
        // SAFETY: the other half is in the same mapping, so its address is not null.
        self.register =
            unsafe { NonNull::new_unchecked(used.as_ptr().map_addr(|half| half ^ self.half_bytes)) };
        barrier::flush_writes();
        #[cfg(feature = "trace")]
        if crate::trace::is_on() {
            self.trace_doorbell(first_word, len);
        }
        if let Some(attendant) = &self.attendant {
            attendant.doorbell(used.as_ptr().expose_provenance(), first_word.to_ne_bytes(), len);
        }
    }
}

impl Drop for SendQueue {
    fn drop(&mut self) {
        let register = &self.owner.0.register;
        register
            .turn
            .store(register.location.pointer().addr().get() ^ self.register.addr().get(), Ordering::Relaxed);
    }
}
