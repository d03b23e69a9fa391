//! Creating and polling a completion queue.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bareverbs_mlx5::Next;
use bareverbs_mlx5::cqe::{Cqe, Opcode};
use bareverbs_uverbs::abi::verbs::{CqModeration, cq_create_flag};
use bareverbs_uverbs::{CompletionChannel, CqRequest, Process};

use super::handle::Shared;
use super::settle::{Step, advance};
use crate::options::options;
use crate::provider::CqRing;
use crate::work::{Table, Tracker};
use crate::{Completion, CqHandle, Device, Error, Result, lock, mlx5};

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
        /// The size of an mlx5 queue's entries. With 128 bytes, [twice as much](crate::QpOptions::scatter_to_cqe)
        /// can arrive inside one.
        entry_size: mlx5::CqeSize = mlx5::CqeSize::Bytes64,
        /// Whether its completions have [timestamps](Completion::timestamp) that the [clock](Device::clock) can
        /// convert.
        timestamps: bool = false,
        /// Whether an mlx5 device overwrites entries that have not been polled, where it would fail the queue.
        /// Only [raw](CompletionQueue::raw) requests can fill it that far.
        ignore_overrun: bool = false,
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
            flags: if options.timestamps { cq_create_flag::TIMESTAMP_COMPLETION } else { 0 }
                | if options.ignore_overrun { cq_create_flag::IGNORE_OVERRUN } else { 0 },
        };
        request.entry_size = options.entry_size;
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
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn poll(&mut self) -> Option<Completion> {
        if let CqRing::Mlx5(ring) = &mut self.ring {
            match take_plain(ring, &self.table) {
                Ok(completion) => return Some(completion),
                Err(NotPlain::Nothing) if !ring.idle() => return None,
                // A software device writes most of its entries during a poll that has found none.
                Err(NotPlain::Nothing) => {
                    not_on_a_card();
                    match take_plain(ring, &self.table) {
                        Ok(completion) => return Some(completion),
                        Err(NotPlain::Nothing) => return None,
                        Err(NotPlain::Other) => {}
                    }
                }
                Err(NotPlain::Other) => {}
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
            self.note_invalidation(&cqe);
            // SAFETY: the CQE is consumed only after the last use of the tracker.
            let tracker = unsafe { self.table.tracker(&cqe) };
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

    /// Tells a window that the peer has invalidated it, if that is what `cqe` says.
    #[inline]
    fn note_invalidation(&self, cqe: &Cqe) {
        if cqe.opcode() == Opcode::ReceivedWithInvalidate.code()
            && let Some(keys) = self.handle.0.adapter.window_keys.get()
        {
            keys.note_invalidation(cqe.immediate.get());
        }
    }

    /// Makes an mlx5 device hold each wake-up back until `count` completions have gathered, or `period` has
    /// passed since the first. Both can be at most 4095, the period in microseconds. Zeros turn it off.
    pub fn moderate(&mut self, count: u16, period: Duration) -> Result<()> {
        const MOST: u16 = 0xfff;
        let microseconds = u64::try_from(period.as_nanos().div_ceil(1000)).unwrap_or(u64::MAX);
        Error::check_limit("the moderation count", count, MOST)?;
        Error::check_limit("the moderation period in microseconds", microseconds, MOST)?;
        let (Shared { object, adapter, .. }, cq_period) = (&*self.handle.0, microseconds as u16);
        let moderated = adapter
            .provider
            .uverbs()
            .moderate_cq(object.object(), CqModeration { cq_count: count, cq_period });
        moderated.map_err(|cause| Error::from(cause).context(adapter.info.name()))
    }

    /// Removes the entries of a queue pair that has been reset, and returns the completions that they stand for.
    pub(crate) fn purge(&mut self, user_index: u16, trackers: [&Tracker; 2]) -> Vec<Completion> {
        let is_ours = |cqe: &Cqe| cqe.user_index() == u32::from(user_index);
        let mut ledger = lock(&self.handle.0.ledger);
        // Those of dropped queue pairs go too, but for the receives that they took from a shared queue.
        let removed = self.ring.purge(|cqe| is_ours(cqe) || self.table.is_retired(cqe));
        ledger.relocate(&self.handle.0.object);
        removed.iter().for_each(|cqe| self.note_invalidation(cqe));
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

/// Keeps the branch that calls it out of the way of a card's.
#[cold]
fn not_on_a_card() {}

/// Why the poller's fast path has nothing to report.
enum NotPlain {
    Nothing,
    Other,
}

/// Takes the next entry if it is a plain success that completes the oldest request of its work queue.
#[inline(always)]
fn take_plain(ring: &mut mlx5::CompletionQueue, table: &Table) -> std::result::Result<Completion, NotPlain> {
    let (cqe, opcode) = match ring.classify() {
        Next::PlainSuccess { cqe, opcode } => (cqe, opcode),
        Next::Nothing => return Err(NotPlain::Nothing),
        Next::Other => return Err(NotPlain::Other),
    };
    // SAFETY: the CQE is consumed only after the last use of the tracker, whose consumer is this queue.
    let tracker = unsafe { table.tracker_for(cqe, opcode) }.ok_or(NotPlain::Other)?;
    // SAFETY: as above, and the device has reported the counter.
    let oldest = unsafe { tracker.oldest_at(cqe.counter()) }.ok_or(NotPlain::Other)?;
    let completion = Completion::succeeded(oldest.take(), tracker, cqe);
    // SAFETY: the entry has been seen.
    unsafe { ring.consume() };
    Ok(completion)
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
