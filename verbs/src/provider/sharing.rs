//! One face over the two providers, for what queue pairs share: receive queues and addresses.

use std::sync::Arc;

use bareverbs_mlx5 as mlx5;
use bareverbs_mlx5::wqe::{AddressVector, DataSegment};
use bareverbs_uverbs::abi::verbs::QpDestination;
use bareverbs_uverbs::{DriverData, GidKind, Object, SrqRequest};

use super::{Provider, rxe};
use crate::Result;

/// Where a UD or DC request goes. Soft-RoCE takes the destination's number and key from the vector too.
pub(crate) struct Address {
    pub(crate) vector: AddressVector,
    /// Soft-RoCE's name for `_object`.
    pub(super) number: u32,
    _object: Option<Object>,
}

impl Provider {
    /// The address of `path`, whose vector has yet to be aimed at a queue pair.
    pub(crate) fn create_address(
        &self,
        domain: &Arc<Object>,
        path: &QpDestination,
        kind: GidKind,
    ) -> Result<Address> {
        Ok(match self {
            Self::Mlx5(context) => {
                let (vector, object) = context.address_vector(domain, path, kind)?;
                Address { vector, number: 0, _object: object }
            }
            Self::Rxe(context) => {
                let mut response = rxe::CreateAhResponse::default();
                let object = context.create_ah(domain, path, DriverData::new(&(), &mut response))?;
                Address { vector: AddressVector::default(), number: response.ah_num, _object: Some(object) }
            }
        })
    }

    pub(crate) fn create_srq(&self, domain: &Arc<Object>, request: &SrqRequest) -> Result<SrqRing> {
        Ok(match self {
            Self::Mlx5(context) => SrqRing::Mlx5(mlx5::SharedReceiveQueue::new(context, domain, request)?),
            Self::Rxe(_) => SrqRing::Rxe(rxe::SharedReceiveQueue::new(domain, request)?),
        })
    }
}

/// The side of a shared receive queue that other threads may hold.
pub(crate) enum SrqObject {
    Mlx5(mlx5::SrqHandle),
    Rxe(Arc<rxe::SrqObject>),
}

impl SrqObject {
    pub(crate) fn mlx5(&self) -> Option<&mlx5::SrqHandle> {
        if let Self::Mlx5(handle) = self { Some(handle) } else { None }
    }

    pub(super) fn rxe(&self) -> Option<&Arc<rxe::SrqObject>> {
        if let Self::Rxe(srq) = self { Some(srq) } else { None }
    }

    pub(crate) fn set_limit(&self, limit: u32) -> Result<()> {
        let (rxe_request, mut no_response) = (rxe::ModifySrq::default(), ());
        let (object, data) = match self {
            Self::Mlx5(handle) => (handle.object(), DriverData::default()),
            Self::Rxe(srq) => (&srq.object, DriverData::new(&rxe_request, &mut no_response)),
        };
        Ok(object.context().set_srq_limit(object, limit, data)?)
    }
}

/// The posting side of a shared receive queue. The `unsafe` methods have the contracts of
/// [`mlx5::SharedReceiveQueue`].
pub(crate) enum SrqRing {
    Mlx5(mlx5::SharedReceiveQueue),
    Rxe(rxe::SharedReceiveQueue),
}

impl SrqRing {
    pub(crate) fn object(&self) -> SrqObject {
        match self {
            Self::Mlx5(srq) => SrqObject::Mlx5(srq.handle().clone()),
            Self::Rxe(srq) => SrqObject::Rxe(Arc::clone(&srq.object)),
        }
    }

    #[inline(always)]
    pub(crate) fn next_index(&self) -> Option<u16> {
        match self {
            Self::Mlx5(srq) => srq.next_index(),
            Self::Rxe(srq) => srq.free.last().copied(),
        }
    }

    #[inline(always)]
    pub(crate) unsafe fn post(&mut self, segments: &[DataSegment]) {
        match self {
            // SAFETY: passed on to the caller.
            Self::Mlx5(srq) => unsafe { srq.post(segments) },
            // SAFETY: as above.
            Self::Rxe(srq) => unsafe { srq.post(segments) },
        }
    }

    #[inline]
    pub(crate) unsafe fn release(&mut self, index: u16) {
        match self {
            // SAFETY: passed on to the caller.
            Self::Mlx5(srq) => unsafe { srq.release(index) },
            Self::Rxe(srq) => srq.free.push(index),
        }
    }
}
