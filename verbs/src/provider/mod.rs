//! One face over the two providers.
//!
//! Requests and completions cross it in mlx5's terms, so that a card pays for no translation, and dispatch is
//! by enum, so that it pays one predictable branch.

mod rxe;
mod sharing;

use std::sync::Arc;

use bareverbs_mlx5::cqe::{Cqe, Entry};
use bareverbs_mlx5::wqe::{Data, DataSegment, KeyChange, Request};
use bareverbs_mlx5::{self as mlx5, CqIndex, WqeCounter};
use bareverbs_uverbs::abi::verbs::QpCapacities;
use bareverbs_uverbs::discovery::Driver;
use bareverbs_uverbs::{Context, DeviceFile, DriverData, Object};

pub(crate) use rxe::QpObject;
pub(crate) use sharing::{Address, SrqObject, SrqRing};

use crate::{Error, ErrorKind, Result};

/// Runs the same expression on whichever provider's value `$value` holds.
macro_rules! on_either {
    ($value:expr, $inner:ident => $expression:expr) => {
        match $value {
            Self::Mlx5($inner) => $expression,
            Self::Rxe($inner) => $expression,
        }
    };
}

pub(crate) enum Provider {
    Mlx5(mlx5::Context),
    Rxe(Arc<Context>),
}

impl Provider {
    pub(crate) fn exists_for(driver: Driver) -> bool {
        matches!(driver, Driver::MLX5 | Driver::RXE)
    }

    pub(crate) fn check_exists(driver: Driver) -> Result<()> {
        if Self::exists_for(driver) {
            return Ok(());
        }
        let message = format!("its driver, {driver}, is unsupported; there are providers for mlx5 and rxe");
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    pub(crate) fn open(driver: Driver, file: Arc<dyn DeviceFile>) -> Result<Self> {
        Self::check_exists(driver)?;
        Ok(match driver {
            Driver::MLX5 => Self::Mlx5(mlx5::Context::open(file)?),
            _ => Self::Rxe(Context::new(file, driver, DriverData::default())?),
        })
    }

    pub(crate) fn on_numa_node(self, node: Option<u32>) -> Self {
        match self {
            Self::Mlx5(context) => Self::Mlx5(context.on_numa_node(node)),
            other => other,
        }
    }

    pub(crate) fn uverbs(&self) -> &Arc<Context> {
        match self {
            Self::Mlx5(context) => context.uverbs(),
            Self::Rxe(context) => context,
        }
    }

    pub(crate) fn alloc_pd(&self) -> Result<Object> {
        Ok(match self {
            Self::Mlx5(context) => context.alloc_pd()?.0,
            Self::Rxe(context) => context.alloc_pd(DriverData::default())?,
        })
    }

    pub(crate) fn create_cq(&self, options: &mlx5::CqOptions<'_>) -> Result<CqRing> {
        Ok(match self {
            Self::Mlx5(context) => CqRing::Mlx5(mlx5::CompletionQueue::new(context, options)?),
            Self::Rxe(context) => CqRing::Rxe(rxe::CompletionQueue::new(context, &options.request)?),
        })
    }

    pub(crate) fn create_qp(
        &self,
        domain: &Arc<Object>,
        cqs: [&CqObject; 2],
        srq: Option<&SrqObject>,
        mut options: mlx5::QpOptions,
    ) -> Result<QpRings> {
        match (self, cqs) {
            (Self::Mlx5(context), [CqObject::Mlx5(send), CqObject::Mlx5(receive)]) => {
                options.shared_receives = srq.and_then(SrqObject::mlx5).cloned();
                Ok(QpRings::Mlx5(mlx5::QueuePair::new(context, domain, send, receive, &options)?))
            }
            (Self::Rxe(_), [CqObject::Rxe(send), CqObject::Rxe(receive)]) => {
                let srq = srq.and_then(SrqObject::rxe);
                Ok(QpRings::Rxe(Box::new(rxe::QueuePair::new(domain, [send, receive], srq, &options)?)))
            }
            _ => Err(Error::invalid("the completion queue belongs to another device")),
        }
    }
}

/// The side of a completion queue that other threads may hold.
pub(crate) enum CqObject {
    Mlx5(mlx5::CqHandle),
    Rxe(Arc<rxe::CqRing>),
}

impl CqObject {
    pub(crate) fn object(&self) -> &Object {
        match self {
            Self::Mlx5(cq) => cq.object(),
            Self::Rxe(cq) => &cq.object,
        }
    }

    /// # Safety
    /// As for [`mlx5::CqHandle::last_entry`].
    pub(crate) unsafe fn last_entry(&self, wanted: impl Fn(&Cqe) -> bool) -> Option<CqIndex> {
        // SAFETY: passed on to the caller.
        unsafe { on_either!(self, cq => cq.last_entry(wanted)) }
    }

    pub(crate) fn is_unconsumed(&self, index: CqIndex) -> bool {
        on_either!(self, cq => cq.is_unconsumed(index))
    }
}

/// The polling side of a completion queue.
pub(crate) enum CqRing {
    Mlx5(mlx5::CompletionQueue),
    Rxe(rxe::CompletionQueue),
}

impl CqRing {
    pub(crate) fn object(&self) -> CqObject {
        match self {
            Self::Mlx5(cq) => CqObject::Mlx5(cq.handle().clone()),
            Self::Rxe(cq) => CqObject::Rxe(Arc::clone(cq.ring())),
        }
    }

    #[inline]
    pub(crate) fn peek(&self) -> Option<Entry> {
        match self {
            Self::Mlx5(cq) => cq.peek_entry(),
            Self::Rxe(cq) => cq.peek().map(Entry::from),
        }
    }

    /// # Safety
    /// [`peek`](Self::peek) has returned an entry.
    pub(crate) unsafe fn consume(&mut self) {
        // SAFETY: passed on to the caller.
        unsafe { on_either!(self, cq => cq.consume()) }
    }

    pub(crate) fn arm(&mut self, events_read: u32, solicited_only: bool) -> Result<()> {
        match self {
            Self::Mlx5(cq) => {
                (0..events_read).for_each(|_| cq.count_event());
                cq.arm(solicited_only);
                Ok(())
            }
            Self::Rxe(cq) => cq.arm(solicited_only),
        }
    }

    pub(crate) fn purge(&mut self, unwanted: impl FnMut(&Cqe) -> bool) -> Vec<Entry> {
        on_either!(self, cq => cq.purge(unwanted))
    }
}

/// The rings of a queue pair. The `unsafe` methods have the contracts of [`mlx5::SendQueue`] and
/// [`mlx5::ReceiveQueue`], and call `record` with the WQE's counter before the device can see it.
pub(crate) enum QpRings {
    Mlx5(mlx5::QueuePair),
    Rxe(Box<rxe::QueuePair>),
}

impl QpRings {
    pub(crate) fn object(&self) -> &Object {
        match self {
            Self::Mlx5(qp) => qp.handle.object(),
            Self::Rxe(qp) => &qp.object,
        }
    }

    pub(crate) fn number(&self) -> u32 {
        match self {
            Self::Mlx5(qp) => qp.handle.number(),
            Self::Rxe(qp) => qp.number,
        }
    }

    pub(crate) fn granted(&self) -> QpCapacities {
        match self {
            Self::Mlx5(qp) => qp.handle.geometry().granted,
            Self::Rxe(qp) => qp.granted,
        }
    }

    pub(crate) fn mlx5(&self) -> Option<&mlx5::QpHandle> {
        match self {
            Self::Mlx5(qp) => Some(&qp.handle),
            Self::Rxe(_) => None,
        }
    }

    pub(crate) fn reset(&mut self) -> Result<()> {
        Ok(on_either!(self, qp => qp.reset())?)
    }

    #[inline(always)]
    pub(crate) unsafe fn send(
        &mut self,
        request: &Request,
        data: Data<'_>,
        ring: bool,
        record: impl FnOnce(WqeCounter),
    ) {
        match self {
            Self::Mlx5(qp) => {
                record(qp.send.next_counter());
                // SAFETY: passed on to the caller.
                unsafe { if ring { qp.send.post(request, data) } else { qp.send.stage(request, data) } }
            }
            Self::Rxe(qp) => {
                record(qp.next_send);
                // SAFETY: passed on to the caller.
                unsafe { qp.send(None, *request, data, ring) }
            }
        }
    }

    #[inline(always)]
    pub(crate) unsafe fn send_to(
        &mut self,
        to: &Address,
        request: &Request,
        data: Data<'_>,
        ring: bool,
        record: impl FnOnce(WqeCounter),
    ) {
        match self {
            Self::Mlx5(qp) => {
                record(qp.send.next_counter());
                // SAFETY: passed on to the caller.
                unsafe {
                    qp.send.stage_to(&to.vector, request, data);
                    if ring {
                        qp.send.ring_one();
                    }
                }
            }
            Self::Rxe(qp) => {
                record(qp.next_send);
                // SAFETY: passed on to the caller.
                unsafe { qp.send(Some(to), *request, data, ring) }
            }
        }
    }

    pub(crate) unsafe fn change_key(
        &mut self,
        change: &KeyChange,
        flags: u8,
        record: impl FnOnce(WqeCounter),
    ) {
        match self {
            Self::Mlx5(qp) => {
                record(qp.send.next_counter());
                // SAFETY: passed on to the caller.
                unsafe {
                    qp.send.stage_key_change(change, flags);
                    qp.send.ring_one();
                }
            }
            Self::Rxe(qp) => {
                record(qp.next_send);
                // SAFETY: passed on to the caller.
                unsafe { qp.change_key(change, flags) }
            }
        }
    }

    #[inline(always)]
    pub(crate) unsafe fn ring(&mut self) {
        match self {
            // SAFETY: passed on to the caller.
            Self::Mlx5(qp) => unsafe { qp.send.ring() },
            Self::Rxe(qp) => qp.ring(),
        }
    }

    #[inline(always)]
    pub(crate) unsafe fn receive(&mut self, segments: &[DataSegment], record: impl FnOnce(WqeCounter)) {
        match self {
            Self::Mlx5(qp) => {
                record(qp.receive.next_counter());
                // SAFETY: passed on to the caller.
                unsafe { qp.receive.post(segments) }
            }
            Self::Rxe(qp) => {
                record(qp.next_receive);
                // SAFETY: passed on to the caller.
                unsafe { qp.receive(segments) }
            }
        }
    }
}
