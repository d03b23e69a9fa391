//! Soft-RoCE's shared receive queue. Its ring is a plain queue, so the indices that mlx5 has are made up here.

use std::sync::Arc;

use bareverbs_mlx5::WqeCounter;
use bareverbs_mlx5::wqe::DataSegment;
use bareverbs_uverbs::{DriverData, Object, SrqRequest};

use super::RequestName;
use super::abi::{CreateSrqResponse, ReceiveSlot, Segment};
use super::queue_pair::produce_receive;
use super::ring::Ring;
use crate::Result;

pub(crate) struct SrqObject {
    pub(crate) object: Object,
    _domain: Arc<Object>,
}

pub(crate) struct SharedReceiveQueue {
    ring: Ring,
    /// The indices that no receive has. The next takes the last.
    pub(crate) free: Vec<u16>,
    pub(crate) object: Arc<SrqObject>,
}

impl SharedReceiveQueue {
    pub(crate) fn new(domain: &Arc<Object>, request: &SrqRequest) -> Result<Self> {
        let (context, mut response) = (domain.context(), CreateSrqResponse::default());
        // SAFETY: the request names no memory.
        let object = unsafe { context.create_srq(domain, request, DriverData::new(&(), &mut response)) }?;
        let slot_bytes = size_of::<ReceiveSlot>() + request.segments as usize * size_of::<Segment>();
        Ok(Self {
            ring: Ring::map(context, response.mi, slot_bytes)?,
            free: (0..request.depth as u16).collect(),
            object: Arc::new(SrqObject { object, _domain: Arc::clone(domain) }),
        })
    }

    /// # Safety
    /// As for [`bareverbs_mlx5::SharedReceiveQueue::post`].
    #[cold]
    pub(crate) unsafe fn post(&mut self, segments: &[DataSegment]) {
        if let Some(counter) = self.free.pop().map(WqeCounter::new) {
            let name = RequestName { user_index: RequestName::SHARED, is_receive: true, counter };
            // SAFETY: the ring holds as many receives as there are indices.
            unsafe { produce_receive(&self.ring, name, segments) };
        }
    }
}
