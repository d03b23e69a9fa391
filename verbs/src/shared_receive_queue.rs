//! One queue of receives for many queue pairs.

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use bareverbs_mlx5::WqeCounter;
use bareverbs_uverbs::{Process, SrqRequest};

use crate::options::options;
use crate::provider::{SrqObject, SrqRing};
use crate::work::{Owner, Record, SendLimits, SharedSlots, Tracker};
use crate::{
    Completion, CqHandle, Device, Error, Operation, PostError, Refusal, Result, Sink, Status, Transport,
};

options! {
    /// What a [`SharedReceiveQueue`] is created with.
    SrqOptions {
        /// How many receives can be posted.
        depth: u32 = 512,
        /// How many buffers a [list](crate::BufferList) can have.
        segments: u32 = 1,
        /// Whether its queue pairs may [scatter to CQEs](crate::QpOptions::scatter_to_cqe).
        scatter_to_cqe: bool = false,
        /// A number of yours that its events carry.
        tag: u64 = 0,
    }
}

/// Receives that any of [its queue pairs](crate::QpOptions::shared_receives) may use up.
///
/// They all complete on one completion queue, in any order, with the number and the tag of the queue pair that
/// took them. A queue pair that is dropped is drained first, and the receives that it took still complete. The
/// buffers that are left are freed with the last of the queue and its queue pairs.
pub struct SharedReceiveQueue {
    ring: SrqRing,
    slots: Arc<SharedSlots>,
    limits: SendLimits,
    process: Process,
    /// How many receives have ever been posted, and of how many the ring has its entry back.
    posted: u32,
    released: u32,
    depth: u32,
    handle: SrqHandle,
}

/// Attaches queue pairs to a [`SharedReceiveQueue`] that another thread may be posting to.
#[derive(Clone)]
pub struct SrqHandle(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) object: SrqObject,
    pub(crate) slots: Arc<SharedSlots>,
    pub(crate) cq: CqHandle,
    scatters: bool,
    tag: u64,
    device: Device,
}

impl Device {
    /// Creates a shared receive queue whose receives complete on `cq`, where it takes room for its depth once.
    pub fn shared_receive_queue(
        &self,
        cq: &impl AsRef<CqHandle>,
        options: &SrqOptions,
    ) -> Result<SharedReceiveQueue> {
        SharedReceiveQueue::new(self, cq.as_ref(), options).map_err(|error| error.context(self.name()))
    }
}

impl SharedReceiveQueue {
    fn new(device: &Device, cq: &CqHandle, options: &SrqOptions) -> Result<Self> {
        device.uverbs().check_process("create a shared receive queue")?;
        cq.check_device(device)?;
        let (depth, segments) = (options.depth, options.segments.max(1));
        Error::check_limit("the shared receive queue's depth", depth, device.limits().shared_receive_depth)?;
        Error::check_limit(
            "the number of receive segments",
            segments,
            device.adapter.attributes.max_srq_sge,
        )?;
        let room = cq.reserve(depth)?.linger();
        let request = SrqRequest { depth: depth.max(1), segments, user_handle: options.tag };
        let ring = device.adapter.provider.create_srq(&device.domain, &request)?;
        let slots = Arc::new(SharedSlots::new(request.depth as usize + 1, room));
        let shared = Shared {
            object: ring.object(),
            slots: Arc::clone(&slots),
            cq: cq.clone(),
            scatters: options.scatter_to_cqe,
            tag: options.tag,
            device: device.clone(),
        };
        Ok(Self {
            ring,
            slots,
            limits: SendLimits::for_receives(segments, options.scatter_to_cqe, device.domain_id()),
            process: device.uverbs().process(),
            posted: 0,
            released: 0,
            depth,
            handle: SrqHandle(Arc::new(shared)),
        })
    }

    /// The handle with which queue pairs are attached.
    pub fn handle(&self) -> &SrqHandle {
        &self.handle
    }

    /// Posts a receive. On a card it neither allocates, locks nor enters the kernel.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn post_receive<P: Sink>(&mut self, id: u64, into: P) -> Result<(), PostError<P>> {
        let counter = match self.admit(&into) {
            Ok(index) => WqeCounter::new(index),
            Err(refusal) => return Err(PostError::new(refusal, into)),
        };
        let into = ManuallyDrop::new(into);
        self.posted = self.posted.wrapping_add(1);
        // SAFETY: the entry is free, the list's length has been checked, the completion queue's room is reserved,
        // and the slot owns the memory in place of `into` until the receive has completed.
        unsafe {
            self.slots.fill(counter.get(), Record { id, buffer: into.held(), operation: Operation::Receive });
            self.ring.post(into.segments());
        }
        Ok(())
    }

    /// How many more receives can be posted now.
    #[inline]
    pub fn room(&self) -> u32 {
        self.depth - self.posted.wrapping_sub(self.slots.emptied_count())
    }

    /// Asks for one [event](crate::EventKind::SharedReceiveQueueLimit) when fewer than `limit` receives are left.
    /// Set it again after each.
    pub fn set_limit(&self, limit: u32) -> Result<()> {
        Error::check_limit("the shared receive queue's limit", limit, self.depth)?;
        self.handle.0.object.set_limit(limit).map_err(|error| error.context(self.handle.0.device.name()))
    }

    /// Destroys the queue, and returns the receives that nothing used: as [`Flushed`](Status::Flushed), with their
    /// buffers, the queue's own tag and queue pair number 0.
    ///
    /// It fails while a queue pair or a clone of the [handle](Self::handle) lives, and until the completions of
    /// its dropped queue pairs have been polled.
    pub fn close(mut self) -> Result<Vec<Completion>, Box<Self>> {
        if !self.process.is_current() || Arc::get_mut(&mut self.handle.0).is_none() {
            return Err(Box::new(self));
        }
        self.handle.0.cq.reap();
        // The queue and its handle hold the slots. Any other holder is a queue pair.
        if Arc::strong_count(&self.slots) > 2 {
            return Err(Box::new(self));
        }
        let Self { ring, mut slots, handle, .. } = self;
        let (nobody, _) =
            Tracker::new(0, &Owner::new(&handle.0.device, 0, handle.0.tag, Transport::Rc, None), None);
        drop((ring, handle));
        let unused = Arc::get_mut(&mut slots).into_iter().flat_map(SharedSlots::drain);
        Ok(unused.map(|record| Completion::failed(record, &nobody, Status::Flushed, 0)).collect())
    }

    #[inline(always)]
    fn admit(&mut self, into: &impl Sink) -> Result<u16, Refusal> {
        into.check(&self.limits)?;
        into.check_as_sink(&self.limits)?;
        if !self.process.is_current() {
            return Err(Refusal::Forked);
        }
        let is_full = self.posted.wrapping_sub(self.released) == self.depth && !self.release_completed();
        self.ring.next_index().filter(|_| !is_full).ok_or(Refusal::Full { depth: self.depth })
    }

    /// Gives the ring the entries back that have completed since the last call. Returns whether there were any.
    #[inline(never)]
    fn release_completed(&mut self) -> bool {
        let (first, end) = (self.released, self.slots.emptied_count());
        while self.released != end {
            // SAFETY: the poller reports each completed entry once.
            unsafe { self.ring.release(self.slots.emptied(self.released)) };
            self.released = self.released.wrapping_add(1);
        }
        first != end
    }
}

impl SrqHandle {
    /// Fails unless a queue pair of `device`, which `scatters` or not, can take from the queue.
    pub(crate) fn check_fits(&self, device: &Device, scatters: bool) -> Result<()> {
        if !Arc::ptr_eq(&self.0.device.domain, &device.domain) {
            return Err(Error::invalid("the shared receive queue belongs to another device or domain"));
        }
        if scatters && !self.0.scatters {
            return Err(Error::invalid(
                "scattering to CQEs must be allowed in the shared receive queue's options too",
            ));
        }
        Ok(())
    }
}

impl AsRef<SrqHandle> for SrqHandle {
    fn as_ref(&self) -> &SrqHandle {
        self
    }
}

impl AsRef<SrqHandle> for SharedReceiveQueue {
    fn as_ref(&self) -> &SrqHandle {
        &self.handle
    }
}

impl fmt::Debug for SrqHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SrqHandle(on {})", self.0.device.name())
    }
}

impl fmt::Debug for SharedReceiveQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedReceiveQueue({} receives on {})", self.depth, self.handle.0.device.name())
    }
}
