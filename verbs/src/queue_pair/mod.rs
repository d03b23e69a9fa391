//! A queue pair's life: creation, reset and drop.

mod addressed;
mod connect;
mod dc_target;
mod destination;
mod endpoint;
mod options;
mod post;

mod windows;

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bareverbs_uverbs::abi::timers;

use bareverbs_uverbs::{Mapping, Process};

pub use addressed::{AddressedBatch, DatagramQueuePair, DcInitiator};
use connect::LocalEnd;
pub use connect::QpAttributes;
pub use dc_target::DcTarget;
pub use destination::{AddressHandle, Destination};
pub use endpoint::Endpoint;
pub use options::{ConnectOptions, QpOptions};
pub use post::batch::Batch;
pub use post::deferred::SendMark;

use crate::completion::Reservation;
use crate::provider::QpRings;
use crate::work::{Lease, Owner, Poster, SendLimits, Tracker};
use crate::{
    Access, Completion, CompletionQueue, CqHandle, Device, Error, ErrorKind, ExposedBuffer, QpState, Result,
    Status, Transport, lock, mlx5,
};

/// PSNs and queue pair numbers have 24 bits.
const MAX_24_BITS: u32 = 0xff_ffff;
/// How long a device may take to say that a failed queue pair has left its shared receive queue.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// A send queue and a receive queue, connected to one peer: reliably, unless its [options](QpOptions::transport)
/// say otherwise.
///
/// It takes receives from the start, and sends once it is [connected](Self::connect). Dropping it stops the
/// device and frees the buffers in flight; its completions that have not been polled are discarded.
pub struct QueuePair {
    rings: QpRings,
    sends: Poster,
    receives: Poster,
    send_limits: SendLimits,
    receive_limits: SendLimits,
    has_windows: bool,
    /// Whether the latest request was for a window, so that the next must wait for it.
    owes_fence: bool,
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
        if !matches!(options.transport, Transport::Rc | Transport::Uc) {
            let message = "UD and DC have no connections; use `datagram_queue_pair` or `dc_initiator`";
            return Err(self.error(ErrorKind::InvalidInput, message));
        }
        QueuePair::new(self, cq.as_ref(), options).map_err(|error| error.context(self.name()))
    }
}

impl QueuePair {
    fn new(device: &Device, send_cq: &CqHandle, options: &QpOptions) -> Result<Self> {
        device.uverbs().check_process("create a queue pair")?;
        let srq = options.shared_receives.as_ref();
        let receive_cq = options.receive_cq.as_ref().or(srq.map(|srq| &srq.0.cq)).unwrap_or(send_cq);
        [send_cq, receive_cq].iter().try_for_each(|cq| cq.check_device(device))?;
        if let Some(srq) = srq {
            srq.check_fits(device, options.scatter_to_cqe)?;
            if !srq.0.cq.is(receive_cq) {
                return Err(Error::invalid(
                    "receives must complete where those of the shared receive queue do",
                ));
            }
        }
        let receive_depth = if srq.is_some() { 0 } else { options.receive_depth };
        let limits = device.limits();
        Error::check_limit("the send depth", options.send_depth, limits.queue_depth)?;
        Error::check_limit("the receive depth", options.receive_depth, limits.queue_depth)?;
        Error::check_limit("the number of send segments", options.send_segments, limits.segments)?;
        Error::check_limit("the number of receive segments", options.receive_segments, limits.segments)?;
        let local = LocalEnd::choose(device, options)?;
        if options.windows {
            device.window_keys()?.watch(receive_cq);
        }
        let room = match send_cq.is(receive_cq) {
            // One reservation, so that a refusal states the whole need, and one retirement covers both queues.
            true => [send_cq.reserve(options.send_depth + receive_depth)?, send_cq.reserve(0)?],
            false => [send_cq.reserve(options.send_depth)?, receive_cq.reserve(receive_depth)?],
        };
        let mut lease = Lease::new(&device.adapter)?;

        let request = options.for_provider(lease.index);
        let (asked, scatters) = (request.capacities, request.scatter_responses);
        let (cqs, transport) = ([&send_cq.0.object, &receive_cq.0.object], options.transport);
        let rings =
            device.adapter.provider.create_qp(&device.domain, cqs, srq.map(|srq| &srq.0.object), request)?;

        let owner = Owner::new(
            device,
            rings.number(),
            options.tag,
            transport,
            rings.mlx5().map(mlx5::QpHandle::wqe_reader),
        );
        let (send_tracker, sends) = Tracker::new(options.send_depth, &owner, None);
        let (receive_tracker, receives) =
            Tracker::new(receive_depth, &owner, srq.map(|srq| Arc::clone(&srq.0.slots)));
        lease.publish([send_tracker, receive_tracker]);
        let (inline, atomics) = (rings.granted().max_inline_data, limits.atomics && transport.is_reliable());
        let domain = device.domain_id();
        let mut qp = Self {
            rings,
            sends,
            receives,
            send_limits: SendLimits {
                segments: asked.max_send_sge,
                inline,
                transport,
                atomics,
                scatters,
                domain,
            },
            receive_limits: SendLimits::for_receives(asked.max_recv_sge, options.scatter_to_cqe, domain),
            has_windows: options.windows,
            owes_fence: false,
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

    /// Its transport.
    pub fn transport(&self) -> Transport {
        self.send_limits.transport
    }

    /// The peer that it is connected to.
    pub fn peer(&self) -> Option<Endpoint> {
        self.process.is_current().then(|| *lock(&self.owner().peer)).flatten()
    }

    /// The most bytes that can travel inline, which is at least what was asked for.
    pub fn inline_bytes(&self) -> usize {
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
        // A stranger among them may be another device's, where our user index means another queue pair.
        let is_given = |room: &Reservation| cqs.iter().any(|cq| room.cq.is(cq.handle()));
        let is_ours = |cq: &&mut CompletionQueue| self.room.iter().any(|room| room.cq.is(cq.handle()));
        if !self.room.iter().all(is_given) || !cqs.iter().all(is_ours) {
            return Err(
                self.named(Error::invalid("a reset needs the completion queues that it was created with"))
            );
        }
        self.stop().map_err(|error| self.named(error))?;
        self.owes_fence = false;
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

    /// Moves to RESET. A receive that the device has taken from a shared queue would be lost there without a
    /// completion, so such a queue pair is failed and drained first. Soft-RoCE has no event for that.
    fn stop(&mut self) -> Result<()> {
        let may_hold_receives = self.receives.tracker().shared.is_some() && self.state > QpState::Init;
        if may_hold_receives && self.fail().is_ok() && self.rings.mlx5().is_some() {
            // If the device never says, its buffer stays with the shared queue until that is dropped.
            let _ = self.device.await_last_wqe(self.owner(), DRAIN_TIMEOUT);
        }
        self.rings.reset()?;
        self.owner().last_wqe_reached.store(false, Ordering::Relaxed);
        Ok(())
    }

    /// Registers an mlx5 queue pair's send ring as a region, so that requests can read and write its WQEs.
    ///
    /// # Safety
    /// Whatever is written there is a WQE that could be posted through [`raw`](Self::raw), and the buffer's
    /// accessors are not used on a block while a request is being posted to it.
    pub unsafe fn expose_send_ring(&self, rights: Access) -> Result<ExposedBuffer> {
        let unsupported =
            || self.named(Error::new(ErrorKind::Unsupported, "only mlx5 devices have a ring of WQEs"));
        let handle = self.rings.mlx5().ok_or_else(unsupported)?;
        // SAFETY: the handle keeps the ring mapped, and the provider forms no reference to it.
        let ring = unsafe { Mapping::foreign(handle.send_ring(), handle.clone()) };
        self.device.expose_mapping(ring, rights)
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
        let is_destroyed = match &mut self.rings {
            QpRings::Rxe(qp) => qp.try_destroy(),
            QpRings::Mlx5(_) => false,
        };
        if is_destroyed || self.stop().is_ok() {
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
    random() as u32 & MAX_24_BITS
}

fn random() -> u64 {
    RandomState::new().hash_one(())
}
