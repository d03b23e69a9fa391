//! Creating, resetting and destroying queue pairs.

use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use bareverbs_uverbs::abi::verbs::{QpCapacities, qp_type};
use bareverbs_uverbs::{self as uverbs, DriverData, Mapping, Object, QpRequest};

use crate::abi::{self, context_mask, qp_flag};
use crate::backing::Backing;
use crate::placement::{Placement, Purpose};
use crate::record::Record;
use crate::uar::{DoorbellMode, Register};
use crate::wqe::{Addressing, BLOCK_BYTES, MAX_UNITS, UNIT_BYTES};
use crate::{Context, CqHandle, Error, Geometry, ReceiveQueue, Result, SendQueue, SrqHandle, WqeCounter};

/// Asks for no optional feature of enhanced connection establishment, in its first version.
const ECE_VERSION_1: u32 = 0x1000_0000;
/// The kernel takes this user index to mean none.
const NO_USER_INDEX: u32 = 0xff_ffff;

bareverbs_uverbs::coded_enums! {
    /// What a queue pair promises, and to whom it can talk.
    #[derive(Default)]
    Transport {
        /// Reliable and connected to one peer. It has every operation.
        #[default]
        Rc = 0 "RC",
        /// Unreliable and connected to one peer. It has sends and writes, and never retries.
        Uc = 1 "UC",
        /// Unreliable datagrams of one packet, to and from any peer.
        Ud = 2 "UD",
        /// Reliable, and connected by the device to whichever target a request names.
        Dc = 3 "DC",
    }
}

impl Transport {
    /// Whether its WQEs name their destination.
    pub const fn addressing(self) -> Addressing {
        match self {
            Self::Rc | Self::Uc => Addressing::Connected,
            Self::Ud | Self::Dc => Addressing::PerRequest,
        }
    }

    /// Whether its requests are acknowledged, which reads and atomics need.
    pub const fn is_reliable(self) -> bool {
        matches!(self, Self::Rc | Self::Dc)
    }

    /// The kernel's [type](qp_type) for it.
    #[doc(hidden)]
    pub const fn qp_type(self) -> u8 {
        match self {
            Self::Rc => qp_type::RC,
            Self::Uc => qp_type::UC,
            Self::Ud => qp_type::UD,
            Self::Dc => qp_type::DRIVER,
        }
    }
}

/// What a queue pair is created with.
#[derive(Debug, Default, Clone)]
#[non_exhaustive]
pub struct QpOptions {
    /// What its rings must hold.
    pub capacities: QpCapacities,
    /// The number that its CQEs carry, below 2^24 - 1.
    pub user_index: u32,
    /// Names it in asynchronous events.
    pub user_handle: u64,
    /// Whether every send yields a completion.
    pub signal_all: bool,
    /// Who supplies its rings and its doorbell record.
    pub placement: Option<Arc<dyn Placement>>,
    /// How it rings its doorbell.
    pub doorbell: DoorbellMode,
    /// Its transport. [`Transport::Dc`] makes an initiator; the other end is a [`DcTarget`](crate::DcTarget).
    pub transport: Transport,
    /// Where it takes its receives from, in place of a ring of its own.
    pub shared_receives: Option<SrqHandle>,
    /// Whether the send ring is sized for binding and invalidating windows.
    pub windows: bool,
    /// Whether small receives arrive [in their CQE](crate::cqe::Entry::data), and not in their buffer.
    pub scatter_receives: bool,
    /// Whether small responses to reads and atomics do so too. Those requests must then be signalled.
    pub scatter_responses: bool,
    /// The cross-channel and managed bits of [`qp_create_flag`](uverbs::abi::verbs::qp_create_flag).
    pub create_flags: u32,
}

impl QpOptions {
    /// The device-independent request. Without a receive ring, the kernel wants both of its sizes to be 0.
    pub fn request<'a>(
        &self,
        domain: &'a Object,
        cqs: [&'a Object; 2],
        srq: Option<&'a Object>,
    ) -> QpRequest<'a> {
        let mut capacities = self.capacities;
        if srq.is_some() || self.transport == Transport::Dc {
            (capacities.max_recv_wr, capacities.max_recv_sge) = (0, 0);
        }
        QpRequest {
            domain,
            send_cq: cqs[0],
            receive_cq: cqs[1],
            shared_receives: srq,
            transport: self.transport.qp_type(),
            capacities,
            signal_all: self.signal_all,
            flags: self.create_flags,
            user_handle: self.user_handle,
        }
    }

    /// The fields of the driver's request that do not depend on rings.
    pub(crate) fn private_request(&self, context: &Context) -> Result<abi::CreateQp> {
        Error::check_limit("the user index", self.user_index.into(), NO_USER_INDEX - 1)?;
        Ok(abi::CreateQp {
            flags: if self.scatter_receives { qp_flag::SCATTER_CQE } else { 0 },
            uidx: self.user_index,
            ece_options: if context.terms().comp_mask & context_mask::ECE != 0 { ECE_VERSION_1 } else { 0 },
            ..Default::default()
        })
    }
}

#[derive(Debug)]
pub(crate) struct QpMemory {
    pub(crate) rings: Mapping,
    pub(crate) record: Record,
    pub(crate) register: Register,
    pub(crate) geometry: Geometry,
    pub(crate) number: u32,
    #[cfg(feature = "trace")]
    pub(crate) addressing: Addressing,
    _domain: Arc<Object>,
    _completion_queues: [CqHandle; 2],
    _shared_receives: Option<SrqHandle>,
}

/// Keeps a queue pair, its rings and its doorbell alive. The last handle resets and destroys it.
#[derive(Debug, Clone)]
pub struct QpHandle(pub(crate) Arc<Backing<QpMemory>>);

impl QpHandle {
    /// The kernel's object, for modifying and querying.
    #[doc(hidden)]
    pub fn object(&self) -> &Object {
        &self.0.object
    }

    /// What must be told of activity on the queue, if the device is software.
    pub fn attendant(&self) -> Option<Arc<dyn bareverbs_uverbs::Attendant>> {
        self.object().attendant()
    }

    /// The queue pair's number.
    pub fn number(&self) -> u32 {
        self.0.number
    }

    /// The sizes of its rings.
    #[doc(hidden)]
    pub fn geometry(&self) -> &Geometry {
        &self.0.geometry
    }

    /// The number of the UAR that it rings.
    pub fn uar_id(&self) -> u32 {
        self.0.register.location.uar_id()
    }

    /// The send ring's memory.
    pub fn send_ring(&self) -> NonNull<[u8]> {
        let geometry = self.geometry();
        NonNull::slice_from_raw_parts(
            self.0.rings.at(geometry.send_offset()),
            geometry.send_blocks as usize * BLOCK_BYTES,
        )
    }

    /// A reader of its send WQEs that does not keep it alive.
    #[doc(hidden)]
    pub fn wqe_reader(&self) -> WqeReader {
        WqeReader(Arc::downgrade(&self.0))
    }

    /// # Safety
    /// Nothing writes that WQE meanwhile.
    pub(crate) unsafe fn copy_wqe(&self, counter: WqeCounter) -> Vec<u8> {
        let (ring, mask) =
            (self.send_ring().cast::<[u8; BLOCK_BYTES]>(), self.geometry().send_blocks as usize - 1);
        // SAFETY: the mask keeps the blocks inside the ring.
        let read = |index| unsafe { ring.add(usize::from(counter.plus(index).get()) & mask).read() };
        let units = usize::from(read(0)[7]) & MAX_UNITS;
        (0..).flat_map(read).take(units * UNIT_BYTES).collect()
    }
}

/// Lets the thread that polls copy the WQE that a failed CQE names.
#[derive(Debug, Clone)]
pub struct WqeReader(Weak<Backing<QpMemory>>);

impl WqeReader {
    /// The bytes of the send WQE that begins at `counter`, unless the queue pair has gone.
    ///
    /// # Safety
    /// A WQE begins there, and the poster has not been told yet that its blocks are free.
    pub unsafe fn copy(&self, counter: WqeCounter) -> Option<Vec<u8>> {
        // SAFETY: passed on to the caller.
        Some(unsafe { QpHandle(self.0.upgrade()?).copy_wqe(counter) })
    }
}

/// A send queue and a receive queue.
#[derive(Debug)]
#[non_exhaustive]
pub struct QueuePair {
    /// Its send queue.
    pub send: SendQueue,
    /// Its receive queue.
    pub receive: ReceiveQueue,
    /// The object behind both.
    pub handle: QpHandle,
}

impl QueuePair {
    /// Creates a queue pair in the RESET state.
    #[doc(hidden)]
    pub fn new(
        context: &Context,
        domain: &Arc<Object>,
        send_cq: &CqHandle,
        receive_cq: &CqHandle,
        options: &QpOptions,
    ) -> Result<Self> {
        context.uverbs().check_process("create a queue pair")?;
        let shared_receives = options.shared_receives.as_ref();
        let request = options.request(
            domain,
            [send_cq.object(), receive_cq.object()],
            shared_receives.map(SrqHandle::object),
        );
        let common = options.private_request(context)?;
        let geometry = Geometry::new(&request.capacities, options, context.terms())?;
        let rings =
            context.place_ring(options.placement.as_deref(), Purpose::WorkQueues, geometry.bytes())?;
        let record = context.records.place(options.placement.as_deref())?;
        let register = context.uars.doorbell(options.doorbell)?;
        let responses = qp_flag::SCATTER_CQE | qp_flag::ALLOW_SCATTER_CQE;
        let private = abi::CreateQp {
            buf_addr: rings.address(),
            db_addr: record.address(),
            sq_wqe_count: geometry.send_blocks,
            rq_wqe_count: geometry.receive_entries,
            rq_wqe_shift: if geometry.receive_entries == 0 { 0 } else { geometry.receive_stride.ilog2() },
            flags: common.flags
                | qp_flag::UAR_PAGE_INDEX
                | if options.transport == Transport::Dc { qp_flag::TYPE_DCI } else { 0 }
                | if options.scatter_responses { responses } else { 0 },
            bfreg_index: register.location.uar_id(),
            ..common
        };
        let mut response = abi::CreateQpResponse::default();
        // SAFETY: the backing keeps the rings and the record until the queue pair has stopped.
        let (object, number) =
            unsafe { context.uverbs().create_qp(&request, DriverData::new(&private, &mut response)) }
                .map_err(|cause| Error::Ring { bytes: geometry.bytes(), cause })?;
        let memory = QpMemory {
            rings,
            record,
            register,
            geometry,
            number,
            #[cfg(feature = "trace")]
            addressing: options.transport.addressing(),
            _domain: Arc::clone(domain),
            _completion_queues: [send_cq.clone(), receive_cq.clone()],
            _shared_receives: shared_receives.cloned(),
        };
        // `mlx5_ib` reports a destroy as successful even when the firmware refused it; a reset is honest.
        let handle = QpHandle(Arc::new(Backing::new(object, memory, move_to_reset)));
        Ok(Self {
            send: SendQueue::new(&handle, options.signal_all),
            receive: ReceiveQueue::new(&handle),
            handle,
        })
    }

    /// Moves the queue pair to RESET and empties both rings. Once this has succeeded the device touches none
    /// of its requests' memory, but its CQEs remain until they are [purged](crate::CompletionQueue::purge).
    #[doc(hidden)]
    pub fn reset(&mut self) -> uverbs::Result<()> {
        move_to_reset(self.handle.object())?;
        self.send.restart();
        self.receive.restart();
        Ok(())
    }
}

fn move_to_reset(qp: &Object) -> uverbs::Result<()> {
    qp.context().reset_qp(qp)
}
