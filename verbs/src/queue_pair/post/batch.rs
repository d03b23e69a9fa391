//! Posting many requests for one doorbell.

use std::mem::ManuallyDrop;

use bareverbs_mlx5::{Stretch, WqeCounter};

use crate::provider::QpRings;
use crate::work::{Record, Sequence, SlotStretch};
use crate::{PostError, QueuePair, Request, Source};

/// Requests that share one doorbell, which rings when the batch is dropped.
///
/// That saves two fences and a write to the device for each request, but forgoes BlueFlame. If a batch is
/// forgotten, its requests may never be sent, and their buffers may be leaked.
#[derive(Debug)]
#[must_use]
pub struct Batch<'a> {
    qp: &'a mut QueuePair,
    /// The queue pair's state, copied so that the compiler can keep it in registers. For the same reason no
    /// function that is out of line borrows the batch.
    stretches: (SlotStretch, Stretch),
    /// Where the queue stood before the batch.
    start: Sequence,
}

impl QueuePair {
    /// Begins a run of requests that ring the doorbell once, when the batch is dropped.
    #[inline(always)]
    pub fn batch(&mut self) -> Batch<'_> {
        if !self.process.is_current() {
            self.sends.allow(0);
        }
        Batch { stretches: self.begin_stretches(), start: self.sends.head(), qp: self }
    }

    #[inline(always)]
    fn begin_stretches(&self) -> (SlotStretch, Stretch) {
        let (counter, (blocks, count)) = match &self.rings {
            QpRings::Mlx5(qp) => (qp.send.next_counter(), qp.send.begin_stretch()),
            QpRings::Rxe(_) => (WqeCounter::default(), (Stretch::EMPTY, 0)),
        };
        (self.sends.begin_stretch(counter, count), blocks)
    }

    /// How many requests the latest stretches have taken, if they have got to `counter`.
    #[inline(always)]
    fn pushed_until(&self, counter: WqeCounter) -> u16 {
        match &self.rings {
            QpRings::Mlx5(qp) => counter.since(qp.send.next_counter()),
            QpRings::Rxe(_) => 0,
        }
    }

    /// # Safety
    /// The latest stretches have got to `counter`, and nothing else has been posted since they began.
    #[inline(always)]
    unsafe fn end_stretches(&mut self, counter: WqeCounter) {
        if let (pushed @ 1.., QpRings::Mlx5(qp)) = (self.pushed_until(counter), &mut self.rings) {
            // SAFETY: passed on to the caller.
            unsafe {
                qp.send.end_stretch(pushed);
                self.sends.end_stretch(pushed.into());
            }
        }
    }

    /// Out of line, so that a batch's destructor is small enough to be inlined wherever it runs.
    ///
    /// # Safety
    /// As for [`end_stretches`](Self::end_stretches), and whatever came after `start` was staged.
    #[inline(never)]
    unsafe fn ring_after_stretches(&mut self, start: Sequence, counter: WqeCounter) {
        if self.process.is_current() {
            // SAFETY: passed on to the caller.
            unsafe { self.end_stretches(counter) };
            if self.sends.head() != start {
                // SAFETY: as above.
                unsafe { self.rings.ring() };
            }
        }
    }
}

impl Batch<'_> {
    /// Adds a request. A refusal concerns that request alone.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn post<P: Source>(&mut self, request: Request<P>) -> Result<(), PostError<P>> {
        let (slots, blocks) = &mut self.stretches;
        if !slots.is_used_up()
            && let Some(wqe) = blocks.encode(&request.wqe, request.payload.data())
            && request.check(&self.qp.send_limits).is_ok()
            && !request.lacks_signal(&self.qp.send_limits)
        {
            let Request { id, operation, payload, .. } = request;
            // SAFETY: as in `enqueue_to`. There are no more slots than blocks, and the batch has had the queue
            // pair to itself since the stretches began.
            unsafe {
                blocks.stage(wqe);
                slots.push(Record { id, buffer: ManuallyDrop::new(payload).held(), operation });
            }
            return Ok(());
        }
        let (parts, payload) = request.into_parts();
        // Made anew, or the fast path would store its `Ok` too.
        self.stage_with(|qp| qp.enqueue_in_general(parts, payload, false))?;
        Ok(())
    }

    /// Lets `stage` add a request to the queue pair itself. If it panics, it has added none.
    #[inline(always)]
    pub(in crate::queue_pair) fn stage_with<T>(&mut self, stage: impl FnOnce(&mut QueuePair) -> T) -> T {
        // SAFETY: the batch has had the queue pair to itself.
        unsafe { self.qp.end_stretches(self.stretches.0.counter()) };
        let staged = stage(self.qp);
        self.stretches = self.qp.begin_stretches();
        staged
    }

    /// How many more requests the send queue takes now.
    #[inline]
    pub fn room(&self) -> u32 {
        self.qp.send_room() - u32::from(self.qp.pushed_until(self.stretches.0.counter()))
    }
}

impl Drop for Batch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the batch has had the queue pair to itself.
        unsafe { self.qp.ring_after_stretches(self.start, self.stretches.0.counter()) };
    }
}
