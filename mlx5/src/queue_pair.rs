//! Creating, resetting and destroying queue pairs.

use std::sync::Arc;

use bareverbs_uverbs::abi::verbs::{QpCapacities, qp_type};
use bareverbs_uverbs::{self as uverbs, DriverData, Mapping, Object, QpRequest, QpState};

use crate::abi::{self, context_mask, qp_flag};
use crate::backing::Backing;
use crate::placement::{Placement, Purpose, place_ring};
use crate::record::Record;
use crate::uar::{DoorbellMode, Register};
use crate::{Context, CqHandle, Error, Geometry, ReceiveQueue, Result, SendQueue};

/// Asks for no optional feature of enhanced connection establishment, in its first version.
const ECE_VERSION_1: u32 = 0x1000_0000;
/// The kernel takes this user index to mean none.
const NO_USER_INDEX: u32 = 0xff_ffff;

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
}

#[derive(Debug)]
pub(crate) struct QpMemory {
    pub(crate) rings: Mapping,
    pub(crate) record: Record,
    pub(crate) register: Register,
    pub(crate) geometry: Geometry,
    pub(crate) number: u32,
    _domain: Arc<Object>,
    _completion_queues: [CqHandle; 2],
}

/// Keeps a queue pair, its rings and its doorbell alive. The last handle resets and destroys it.
#[derive(Debug, Clone)]
pub struct QpHandle(pub(crate) Arc<Backing<QpMemory>>);

impl QpHandle {
    /// The kernel's object, for modifying and querying.
    pub fn object(&self) -> &Object {
        &self.0.object
    }

    /// The queue pair's number.
    pub fn number(&self) -> u32 {
        self.0.number
    }

    /// The sizes of its rings.
    pub fn geometry(&self) -> &Geometry {
        &self.0.geometry
    }
}

/// A reliable-connected queue pair.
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
    pub fn new(
        context: &Context,
        domain: &Arc<Object>,
        send_cq: &CqHandle,
        receive_cq: &CqHandle,
        options: &QpOptions,
    ) -> Result<Self> {
        context.uverbs().check_process("create a queue pair")?;
        Error::check_limit("the user index", options.user_index.into(), NO_USER_INDEX - 1)?;
        let geometry = Geometry::new(&options.capacities, context.terms())?;
        let rings = place_ring(options.placement.as_deref(), Purpose::WorkQueues, geometry.bytes())?;
        let record = context.records.place(options.placement.as_deref())?;
        let register = context.uars.doorbell(options.doorbell);
        let private = abi::CreateQp {
            buf_addr: rings.address(),
            db_addr: record.address(),
            sq_wqe_count: geometry.send_blocks,
            rq_wqe_count: geometry.receive_entries,
            rq_wqe_shift: if geometry.receive_entries == 0 { 0 } else { geometry.receive_stride.ilog2() },
            flags: qp_flag::UAR_PAGE_INDEX,
            uidx: options.user_index,
            bfreg_index: register.location.uar_id(),
            ece_options: if context.terms().comp_mask & context_mask::ECE != 0 { ECE_VERSION_1 } else { 0 },
            ..Default::default()
        };
        let request = QpRequest {
            domain,
            send_cq: send_cq.object(),
            receive_cq: receive_cq.object(),
            transport: qp_type::RC,
            capacities: options.capacities,
            signal_all: options.signal_all,
            user_handle: options.user_handle,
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
            _domain: Arc::clone(domain),
            _completion_queues: [send_cq.clone(), receive_cq.clone()],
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
    pub fn reset(&mut self) -> uverbs::Result<()> {
        move_to_reset(self.handle.object())?;
        self.send.restart();
        self.receive.restart();
        Ok(())
    }
}

fn move_to_reset(qp: &Object) -> uverbs::Result<()> {
    qp.context().move_qp(qp, QpState::Reset)
}
