//! Posting for a doorbell that something else rings, and taking back what was never rung.

use crate::provider::QpRings;
use crate::work::Sequence;
use crate::{Completion, PostError, QueuePair, Refusal, Request, Source, Status, mlx5};

/// A state of an mlx5 send queue and its accounting, which it can be [rewound](QueuePair::rewind) to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SendMark {
    ring: mlx5::SendMark,
    sequence: Sequence,
    owes_fence: bool,
}

impl SendMark {
    /// The provider's part of it, for [`take_doorbell`](mlx5::SendQueue::take_doorbell).
    #[inline]
    pub fn ring(self) -> mlx5::SendMark {
        self.ring
    }

    /// How many requests were posted between `earlier` and this mark.
    #[inline]
    pub fn requests_since(self, earlier: Self) -> u32 {
        self.sequence.since(earlier.sequence)
    }
}

impl QueuePair {
    /// Posts a request with the usual accounting, but rings no doorbell. It starts with the next one, which may
    /// be [taken](mlx5::SendQueue::take_doorbell) from the [raw](Self::raw) queue and rung by another device.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn stage<P: Source>(&mut self, request: Request<P>) -> Result<(), PostError<P>> {
        if !self.process.is_current() {
            return Err(PostError::new(Refusal::Forked, request.payload));
        }
        self.enqueue(request, false)
    }

    /// The present state of the send queue, if this is an mlx5 device.
    #[inline]
    pub fn send_mark(&self) -> Option<SendMark> {
        match &self.rings {
            QpRings::Mlx5(qp) => Some(SendMark {
                ring: qp.send.mark(),
                sequence: self.sends.head(),
                owes_fence: self.owes_fence,
            }),
            QpRings::Rxe(_) => None,
        }
    }

    /// Leaves the send queue as if nothing had been [staged](Self::stage) since `mark`, and returns those
    /// requests in order, as [`Flushed`](Status::Flushed) and with their buffers.
    ///
    /// # Safety
    /// The mark is of this queue pair, since its last reset, and no rewind has gone back beyond it. No doorbell
    /// for a later request has been rung or ever will be. This is the process that created the queue pair.
    pub unsafe fn rewind(&mut self, mark: SendMark) -> Vec<Completion> {
        if let QpRings::Mlx5(qp) = &mut self.rings {
            // SAFETY: passed on to the caller.
            unsafe { qp.send.rewind(mark.ring) };
        }
        self.owes_fence = mark.owes_fence;
        // SAFETY: the device never learns of those requests.
        let records = unsafe { self.sends.rewind(mark.sequence) };
        let flushed = |record| Completion::failed(record, self.sends.tracker(), Status::Flushed, 0);
        records.into_iter().map(flushed).collect()
    }
}
