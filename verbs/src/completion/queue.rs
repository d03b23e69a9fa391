//! Creating and polling a completion queue.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bareverbs_mlx5::cqe::Cqe;
use bareverbs_uverbs::{CompletionChannel, CqRequest, Process};

use super::handle::Shared;
use crate::options::options;
use crate::provider::CqRing;
use crate::work::{Table, Tracker};
use crate::{Completion, CqHandle, Device, Error, Result, Status, lock, mlx5};

options! {
    /// What a [`CompletionQueue`] is created with.
    CqOptions {
        /// How many requests its queue pairs may have in flight, all together: the sum of their depths.
        capacity: u32 = 1024,
        /// Whether a thread can sleep on it. That takes a file descriptor.
        blocking: bool = true,
        /// How long [`CompletionQueue::wait`] polls before it sleeps.
        spin_before_sleep: Duration = Duration::from_micros(20),
        /// The interrupt vector that wakes it.
        vector: u32 = 0,
        /// A number of yours that its events carry.
        tag: u64 = 0,
    }
    optional {
        /// Who supplies the memory of an mlx5 queue's ring.
        placement: Arc<dyn mlx5::Placement>,
    }
}

/// Where the requests of any number of queue pairs complete. It cannot overrun.
pub struct CompletionQueue {
    pub(super) ring: CqRing,
    table: Table,
    pub(super) process: Process,
    /// How the rare paths hand a completion to [`poll`](Self::poll), whose own result then stays in registers.
    found: Option<Completion>,
    pub(super) spin_before_sleep: Duration,
    pub(super) handle: CqHandle,
}

impl Device {
    /// Creates a completion queue for queue pairs whose depths add up to at most `capacity`.
    pub fn completion_queue(&self, capacity: u32) -> Result<CompletionQueue> {
        self.completion_queue_with(&CqOptions::new().capacity(capacity))
    }

    /// Creates a completion queue.
    pub fn completion_queue_with(&self, options: &CqOptions) -> Result<CompletionQueue> {
        CompletionQueue::new(self, options).map_err(|error| error.context(self.name()))
    }
}

impl CompletionQueue {
    fn new(device: &Device, options: &CqOptions) -> Result<Self> {
        let context = device.uverbs();
        Error::check_limit("the completion queue's capacity", options.capacity, device.limits().completions)?;
        Error::check_limit(
            "the interrupt vector",
            options.vector,
            context.completion_vectors().saturating_sub(1),
        )?;
        let channel = options.blocking.then(|| CompletionChannel::new(context)).transpose()?;
        let mut request = mlx5::CqOptions::default();
        request.request = CqRequest {
            // A request's place is given back just before its CQE is, so one more entry can be in use.
            capacity: options.capacity + 1,
            user_handle: options.tag,
            channel: channel.as_ref(),
            vector: options.vector,
        };
        request.placement = options.placement.as_deref();
        let ring = device.adapter.provider.create_cq(&request)?;
        let adapter = Arc::clone(&device.adapter);
        let shared = Shared {
            object: ring.object(),
            channel,
            adapter,
            capacity: options.capacity,
            ledger: Mutex::default(),
        };
        Ok(Self {
            ring,
            table: device.adapter.registry.table(),
            process: context.process(),
            found: None,
            spin_before_sleep: options.spin_before_sleep,
            handle: CqHandle(Arc::new(shared)),
        })
    }

    /// A handle with which another thread can attach queue pairs.
    pub fn handle(&self) -> &CqHandle {
        &self.handle
    }

    /// Takes the next completion, if there is one. On a card it neither allocates, locks nor enters the
    /// kernel, unless a request has failed or a queue pair has been dropped.
    ///
    /// The completions of one work queue come in the order in which their requests were posted.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Completion> {
        if let CqRing::Mlx5(ring) = &mut self.ring {
            match ring.peek() {
                Some(cqe) if cqe.is_success() && self.process.is_current() => {
                    // SAFETY: the CQE is consumed only after the last use of the tracker, whose consumer is
                    // this queue.
                    if let Some(tracker) = unsafe { self.table.tracker(cqe, cqe.opcode() != 0) }
                        // SAFETY: as above.
                        && let Some(oldest) = unsafe { tracker.oldest() }
                        && oldest.counter() == cqe.counter()
                    {
                        let completion = Completion::succeeded(oldest.take(), tracker, cqe);
                        // SAFETY: the entry has been seen.
                        unsafe { ring.consume() };
                        return Some(completion);
                    }
                }
                None if !ring.idle() => return None,
                _ => {}
            }
        }
        self.poll_in_general();
        self.found.take()
    }

    /// As [`poll`](Self::poll), but it looks at the next entry alone, for callers who hold later ones back.
    /// So it returns `None` after passing an entry of a dropped queue pair, and never runs a software device.
    pub fn poll_entry(&mut self) -> Option<Completion> {
        self.step();
        self.found.take()
    }

    /// Handles every kind of entry, on every provider.
    #[cold]
    #[inline(never)]
    fn poll_in_general(&mut self) {
        while self.found.is_none() && self.step() {}
    }

    /// Looks at the next entry once. Returns whether there was one.
    #[inline]
    fn step(&mut self) -> bool {
        if self.process.is_current()
            && let Some(cqe) = self.ring.peek()
        {
            // SAFETY: the CQE is consumed only after the last use of the tracker.
            let tracker = unsafe { self.table.tracker(&cqe, !cqe.is_for_send_queue()) };
            // SAFETY: this queue is the consumer of the trackers that its entries name.
            let step = tracker.map_or(Step::Finished(None), |tracker| unsafe { advance(tracker, &cqe) });
            match step {
                Step::Covered(completion) => self.found = Some(completion),
                Step::Finished(completion) => {
                    self.found = completion;
                    // SAFETY: the entry has been seen.
                    unsafe { self.ring.consume() };
                    if tracker.is_none() {
                        self.handle.try_reap();
                    }
                }
            }
            return true;
        }
        false
    }

    /// Removes the entries of a queue pair that has been reset, and returns the completions that they stand for.
    pub(crate) fn purge(&mut self, user_index: u16, trackers: [&Tracker; 2]) -> Vec<Completion> {
        let is_ours = |cqe: &Cqe| cqe.user_index() == u32::from(user_index);
        let mut ledger = lock(&self.handle.0.ledger);
        // Entries move, so those of dropped queue pairs, whose positions the ledger holds, go too.
        let removed = self.ring.purge(|cqe| is_ours(cqe) || self.table.is_retired(cqe));
        ledger.reap(|_| true);
        let mut completions = Vec::new();
        for cqe in removed.iter().filter(|cqe| is_ours(cqe)) {
            let tracker = trackers[usize::from(!cqe.is_for_send_queue())];
            loop {
                // SAFETY: this queue is the consumer of the trackers that its entries name.
                match unsafe { advance(tracker, cqe) } {
                    Step::Covered(completion) => completions.push(completion),
                    Step::Finished(completion) => break completions.extend(completion),
                }
            }
        }
        completions
    }

    /// The provider's queue, if this is an mlx5 device. Entries taken from it bypass all accounting.
    ///
    /// # Safety
    /// Only the entries of requests that were posted through [`QueuePair::raw`](crate::QueuePair::raw) are
    /// consumed or purged, and the queue is not replaced.
    #[inline(always)]
    pub unsafe fn raw(&mut self) -> Option<&mut mlx5::CompletionQueue> {
        match &mut self.ring {
            CqRing::Mlx5(ring) => Some(ring),
            CqRing::Rxe(_) => None,
        }
    }
}

/// What one look at a CQE has yielded.
enum Step {
    /// An earlier, unsignalled request with a buffer. The CQE has more to say.
    Covered(Completion),
    /// The CQE's own request, unless it names none that is in flight.
    Finished(Option<Completion>),
}

/// Takes requests off `tracker` until one has to be reported.
///
/// # Safety
/// The caller is the tracker's only consumer.
unsafe fn advance(tracker: &Tracker, cqe: &Cqe) -> Step {
    // SAFETY: passed on to the caller.
    while let Some(oldest) = unsafe { tracker.oldest() }.filter(|_| cqe.is_success() || cqe.is_failure()) {
        if oldest.counter() == cqe.counter() {
            return Step::Finished(Some(if cqe.is_success() {
                Completion::succeeded(oldest.take(), tracker, cqe)
            } else {
                let status = Status::from_code(cqe.syndrome()).filter(|&status| status != Status::Success);
                Completion::failed(
                    oldest.take(),
                    tracker,
                    status.unwrap_or(Status::Other),
                    cqe.vendor_syndrome(),
                )
            }));
        }
        if !cqe.is_for_send_queue() || !cqe.counter().is_after(oldest.counter()) {
            break;
        }
        let record = oldest.take();
        if record.buffer.is_some() {
            return Step::Covered(Completion::covered(record, tracker));
        }
    }
    Step::Finished(None)
}

impl AsRef<CqHandle> for CompletionQueue {
    fn as_ref(&self) -> &CqHandle {
        &self.handle
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CompletionQueue").field(&self.handle).finish()
    }
}
