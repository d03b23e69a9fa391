//! A queue pair's life: creation, reset and drop.

mod connect;
mod endpoint;
mod options;
mod post;

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};

use bareverbs_uverbs::Process;
use bareverbs_uverbs::abi::timers;
use bareverbs_uverbs::abi::verbs::QpCapacities;

use connect::LocalEnd;
pub use connect::QpAttributes;
pub use endpoint::Endpoint;
pub use options::{ConnectOptions, QpOptions};
pub use post::Batch;
pub use post::deferred::SendMark;

use crate::completion::Reservation;
use crate::provider::QpRings;
use crate::work::{Lease, Owner, Poster, SendLimits, Tracker};
use crate::{Completion, CompletionQueue, CqHandle, Device, Error, QpState, Result, Status, lock, mlx5};

/// PSNs and queue pair numbers have 24 bits.
const MAX_24_BITS: u32 = 0xff_ffff;

/// A send queue and a receive queue, reliably connected to one peer.
///
/// It takes receives from the start, and sends once it is [connected](Self::connect). Dropping it stops the
/// device and frees the buffers in flight; its completions that have not been polled are discarded.
pub struct QueuePair {
    rings: QpRings,
    sends: Poster,
    receives: Poster,
    send_limits: SendLimits,
    receive_limits: SendLimits,
    has_atomics: bool,
    process: Process,
    /// What software last asked for. The device may since have failed the queue pair.
    state: QpState,
    local: LocalEnd,
    /// In the send queue's completion queue, and in the receive queue's.
    room: [Reservation; 2],
    lease: Arc<Lease>,
    device: Device,
}

impl Device {
    /// Creates a queue pair whose requests complete on `cq`: a [`CompletionQueue`] or a [`CqHandle`].
    pub fn queue_pair(&self, cq: &impl AsRef<CqHandle>, options: &QpOptions) -> Result<QueuePair> {
        QueuePair::new(self, cq.as_ref(), options).map_err(|error| error.context(self.name()))
    }
}

impl QueuePair {
    fn new(device: &Device, send_cq: &CqHandle, options: &QpOptions) -> Result<Self> {
        device.uverbs().check_process("create a queue pair")?;
        let receive_cq = options.receive_cq.as_ref().unwrap_or(send_cq);
        if ![send_cq, receive_cq].iter().all(|cq| Arc::ptr_eq(&cq.0.adapter, &device.adapter)) {
            return Err(Error::invalid("the completion queue was created on another open device"));
        }
        let limits = device.limits();
        Error::check_limit("the send depth", options.send_depth, limits.queue_depth)?;
        Error::check_limit("the receive depth", options.receive_depth, limits.queue_depth)?;
        Error::check_limit("the number of send segments", options.send_segments, limits.segments)?;
        Error::check_limit("the number of receive segments", options.receive_segments, limits.segments)?;
        let local = LocalEnd::choose(device, options)?;
        let room = match send_cq.is(receive_cq) {
            // One reservation, so that a refusal states the whole need, and one retirement covers both queues.
            true => [send_cq.reserve(options.send_depth + options.receive_depth)?, send_cq.reserve(0)?],
            false => [send_cq.reserve(options.send_depth)?, receive_cq.reserve(options.receive_depth)?],
        };
        let mut lease = Lease::new(&device.adapter)?;

        let mut request = mlx5::QpOptions::default();
        request.capacities = QpCapacities {
            max_send_wr: options.send_depth.max(1),
            max_recv_wr: options.receive_depth,
            max_send_sge: options.send_segments.max(1),
            max_recv_sge: options.receive_segments.max(1),
            max_inline_data: options.inline_bytes.max(SendLimits::LEAST_INLINE),
        };
        request.user_index = lease.index.into();
        request.user_handle = lease.index.into();
        request.doorbell = options.doorbell;
        request.placement = options.placement.clone();
        let rings = device.adapter.provider.create_qp(
            &device.domain,
            [&send_cq.0.object, &receive_cq.0.object],
            &request,
        )?;

        let owner = Arc::new(Owner {
            device: device.name().to_owned(),
            number: rings.number(),
            tag: options.tag,
            peer: Mutex::new(None),
        });
        let (send_tracker, sends) = Tracker::new(options.send_depth, &owner);
        let (receive_tracker, receives) = Tracker::new(options.receive_depth, &owner);
        lease.publish([send_tracker, receive_tracker]);
        let (asked, granted) = (request.capacities, rings.granted());
        let mut qp = Self {
            rings,
            sends,
            receives,
            send_limits: SendLimits { segments: asked.max_send_sge, inline: granted.max_inline_data },
            receive_limits: SendLimits { segments: asked.max_recv_sge, inline: 0 },
            has_atomics: limits.atomics,
            process: device.uverbs().process(),
            state: QpState::Reset,
            local,
            room,
            lease: Arc::new(lease),
            device: device.clone(),
        };
        qp.initialise()?;
        Ok(qp)
    }

    /// The device and domain that it belongs to.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Its number, which is unique on its device.
    pub fn number(&self) -> u32 {
        self.rings.number()
    }

    /// The peer that it is connected to.
    pub fn peer(&self) -> Option<Endpoint> {
        self.process.is_current().then(|| *lock(&self.owner().peer)).flatten()
    }

    /// The most bytes that can travel inline, which is at least what was asked for.
    pub fn max_inline(&self) -> usize {
        self.send_limits.inline as usize
    }

    /// Whether it has a BlueFlame register, through which small WQEs reach the device with their doorbell.
    pub fn has_blueflame(&self) -> bool {
        matches!(&self.rings, QpRings::Mlx5(qp) if qp.send.has_blueflame())
    }

    /// Fails the queue pair. Every request in flight, and every later one, completes as
    /// [`Flushed`](Status::Flushed) and gives its buffer back.
    pub fn fail(&mut self) -> Result<()> {
        self.device
            .uverbs()
            .move_qp(self.rings.object(), QpState::Error)
            .map_err(|cause| self.named(cause))?;
        self.state = QpState::Error;
        Ok(())
    }

    /// Stops the device and disconnects, so that the queue pair can be connected again.
    ///
    /// Returns the completion of every request that has not been polled, with its buffer: as it had
    /// completed, or else as [`Flushed`](Status::Flushed). Nothing of it is left in `cq`. The new
    /// [endpoint](Self::endpoint) has another PSN, unless the options fixed it. If the kernel refuses, the
    /// buffers stay where they are.
    pub fn reset(&mut self, cq: &mut CompletionQueue) -> Result<Vec<Completion>> {
        self.reset_on(&mut [cq])
    }

    /// As [`reset`](Self::reset), for a queue pair with a [separate](QpOptions::receive_cq) completion queue
    /// for its receives.
    pub fn reset_split(
        &mut self,
        send_cq: &mut CompletionQueue,
        receive_cq: &mut CompletionQueue,
    ) -> Result<Vec<Completion>> {
        self.reset_on(&mut [send_cq, receive_cq])
    }

    fn reset_on(&mut self, cqs: &mut [&mut CompletionQueue]) -> Result<Vec<Completion>> {
        if !self.room.iter().all(|room| cqs.iter().any(|cq| room.cq.is(cq.handle()))) {
            return Err(
                self.named(Error::invalid("a reset needs the completion queues that it was created with"))
            );
        }
        self.rings.reset().map_err(|error| self.named(error))?;
        self.state = QpState::Reset;
        self.sends.allow(0);
        self.receives.allow(0);

        let trackers = [self.sends.tracker(), self.receives.tracker()];
        let mut completions: Vec<_> =
            cqs.iter_mut().flat_map(|cq| cq.purge(self.lease.index, trackers)).collect();
        for tracker in trackers {
            // SAFETY: the trackers' consumers are borrowed in `cqs`.
            while let Some(oldest) = unsafe { tracker.oldest() } {
                completions.push(Completion::failed(oldest.take(), tracker, Status::Flushed, 0));
            }
        }
        *lock(&self.owner().peer) = None;
        self.local.renew_psn();
        // The buffers must reach the caller. If this fails, `connect` tries again and reports it.
        let _ = self.initialise();
        Ok(completions)
    }

    /// The provider's queue pair, if this is an mlx5 device. Requests posted to it bypass all accounting.
    ///
    /// # Safety
    /// The queue pair is not reset or replaced through it. While raw requests are in flight on one of its
    /// queues no others are, and their CQEs are taken through [`CompletionQueue::raw`].
    #[inline(always)]
    pub unsafe fn raw(&mut self) -> Option<&mut mlx5::QueuePair> {
        match &mut self.rings {
            QpRings::Mlx5(qp) => Some(qp),
            QpRings::Rxe(_) => None,
        }
    }

    fn owner(&self) -> &Owner {
        &self.sends.tracker().owner
    }

    fn named(&self, error: impl Into<Error>) -> Error {
        error.into().context(format_args!("{}: queue pair {:#x}", self.device.name(), self.number()))
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if self.process.is_current() {
            self.lease.withdraw();
        }
        if self.rings.reset().is_ok() {
            let queues = if self.room[0].cq.is(&self.room[1].cq) { 1 } else { 2 };
            self.room[..queues].iter_mut().for_each(|room| room.retire(&self.lease));
        } else {
            // The device may still write the buffers and report them.
            std::mem::forget(Arc::clone(&self.lease));
            self.room.iter_mut().for_each(Reservation::forfeit);
        }
    }
}

impl fmt::Debug for QueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QueuePair({:#x} on {})", self.number(), self.device.name())
    }
}

fn random_psn() -> u32 {
    RandomState::new().hash_one(()) as u32 & MAX_24_BITS
}
