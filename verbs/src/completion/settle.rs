//! From a CQE of any kind to the requests that it completes: all that the poller's fast path leaves out.

use bareverbs_mlx5::cqe::Entry;

use crate::work::{Record, Tracker};
use crate::{Completion, Status};

/// What one look at a CQE has yielded.
pub(super) enum Step {
    /// An earlier, unsignalled request with a buffer. The CQE has more to say.
    Covered(Completion),
    /// The CQE's own request, unless it names none that is in flight.
    Finished(Option<Completion>),
}

/// Takes requests off `tracker` until one has to be reported.
///
/// # Safety
/// The caller is the tracker's only consumer.
#[inline]
pub(super) unsafe fn advance(tracker: &Tracker, entry: &Entry) -> Step {
    if !entry.is_success() && !entry.is_failure() {
        return Step::Finished(None);
    }
    if let Some(shared) = &tracker.shared {
        // SAFETY: all the queue pairs of a shared receive queue complete on the caller's queue.
        let record = unsafe { shared.take(entry.counter().get()) };
        return Step::Finished(record.map(|record| finish(record, tracker, entry)));
    }
    if entry.is_for_send_queue() {
        // SAFETY: passed on to the caller.
        unsafe { tracker.pass_empty_before(entry.counter()) };
    }
    // SAFETY: passed on to the caller.
    while let Some(oldest) = unsafe { tracker.oldest() } {
        // Receives fail in order. libmlx5 trusts only the low bits of their counter, and Linux none.
        if oldest.position() == entry.counter() || entry.is_failure() && !entry.is_for_send_queue() {
            let shows_wqe =
                entry.is_failure() && entry.is_for_send_queue() && status(entry) != Status::Flushed;
            let reader = tracker.owner.wqes.as_ref().filter(|_| shows_wqe);
            // SAFETY: the poster learns that the WQE's blocks are free only when the request is taken, below.
            let wqe = reader.and_then(|reader| unsafe { reader.copy(entry.counter()) });
            return Step::Finished(Some(finish(oldest.take(), tracker, entry).with_wqe(wqe)));
        }
        if !entry.is_for_send_queue() || !entry.counter().is_after(oldest.position()) {
            break;
        }
        let record = oldest.take().settled(true);
        if record.buffer.is_some() {
            return Step::Covered(Completion::covered(record, tracker));
        }
    }
    Step::Finished(None)
}

#[inline]
fn finish(record: Record, tracker: &Tracker, entry: &Entry) -> Completion {
    if !entry.is_success() {
        return Completion::failed(record, tracker, status(entry), entry.vendor_syndrome());
    }
    if let Some(data) = entry.data() {
        // SAFETY: the request has completed, and its buffer is still in the record.
        let rest = record.buffer.as_ref().map_or(data, |buffer| unsafe { buffer.fill(data) });
        // A device that scatters need not have looked at the WQE, so libmlx5 checks the length too.
        if !rest.is_empty() {
            return Completion::failed(record, tracker, Status::LocalLength, 0);
        }
    }
    Completion::succeeded(record.settled(true), tracker, entry)
}

fn status(failure: &Entry) -> Status {
    Status::from_code(failure.syndrome()).filter(|&status| status != Status::Success).unwrap_or(Status::Other)
}
