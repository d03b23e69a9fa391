//! Soft-RoCE's completion ring, told in mlx5's terms.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use bareverbs_mlx5::CqIndex;
use bareverbs_mlx5::cqe::{Cqe, Entry, Opcode, Syndrome};
use bareverbs_uverbs::{Context, CqRequest, DriverData, Object};

use super::RequestName;
use super::abi::{MapInfo, WorkCompletion, completion};
use super::ring::Ring;
use crate::{Result, lock};

/// The side that other threads may hold.
pub(crate) struct CqRing {
    ring: Ring,
    /// The user index of each queue pair that takes from a shared receive queue, by its number.
    sharers: Mutex<HashMap<u32, u32>>,
    pub(crate) object: Object,
}

impl CqRing {
    pub(super) fn add_sharer(&self, number: u32, user_index: u32) {
        let mut sharers = lock(&self.sharers);
        // An index is leased again only when no entry of its last holder is left.
        sharers.retain(|_, index| *index != user_index);
        sharers.insert(number, user_index);
    }

    fn name(&self, entry: &WorkCompletion) -> RequestName {
        let mut name = RequestName::from_id(entry.wr_id);
        if name.user_index == RequestName::SHARED {
            name.user_index = lock(&self.sharers).get(&entry.qp_num).copied().unwrap_or(RequestName::SHARED);
        }
        name
    }

    /// The index of the oldest entry that waits, and how many do.
    ///
    /// If the poller runs meanwhile, the count may be too high but misses no entry that was there before the call.
    /// Read in the other order, the producer could lap a stale consumer, and a full ring would seem empty.
    fn waiting(&self) -> (u32, u32) {
        let end = self.ring.producer();
        let first = self.ring.consumer();
        (first, self.ring.distance(first, end))
    }

    /// The entries that wait, oldest first, each with its index.
    fn entries(&self) -> impl DoubleEndedIterator<Item = (u32, WorkCompletion)> {
        let (first, count) = self.waiting();
        (first..first + count).map(|index| {
            // SAFETY: the slot is mapped. If the poller passes it, the kernel may rewrite it under this
            // volatile read, and then the answer no longer matters.
            (index, unsafe { self.ring.slot(index).cast::<WorkCompletion>().read_volatile() })
        })
    }

    /// # Safety
    /// As for [`bareverbs_mlx5::CqHandle::last_entry`].
    pub(crate) unsafe fn last_entry(&self, wanted: impl Fn(&Cqe) -> bool) -> Option<CqIndex> {
        let last = self.entries().rfind(|(_, entry)| wanted(&translate(entry, self.name(entry))));
        last.map(|(index, _)| CqIndex::new(index)).filter(|&index| self.is_unconsumed(index))
    }

    pub(crate) fn is_unconsumed(&self, index: CqIndex) -> bool {
        let (first, count) = self.waiting();
        self.ring.distance(first, index.get()) < count
    }
}

/// The polling side.
pub(crate) struct CompletionQueue(Arc<CqRing>);

impl CompletionQueue {
    pub(crate) fn new(context: &Arc<Context>, request: &CqRequest<'_>) -> Result<Self> {
        let mut info = MapInfo::default();
        // SAFETY: the request names no memory.
        let object = unsafe { context.create_cq(request, DriverData::new(&(), &mut info)) }?;
        Ok(Self(Arc::new(CqRing {
            ring: Ring::map(context, info, size_of::<WorkCompletion>())?,
            sharers: Mutex::default(),
            object,
        })))
    }

    pub(crate) fn ring(&self) -> &Arc<CqRing> {
        &self.0
    }

    pub(crate) fn peek(&self) -> Option<Cqe> {
        self.0.entries().next().map(|(_, entry)| translate(&entry, self.0.name(&entry)))
    }

    /// # Safety
    /// [`peek`](Self::peek) has returned an entry.
    pub(crate) unsafe fn consume(&mut self) {
        self.0.ring.set_consumer(self.0.ring.consumer() + 1);
    }

    pub(crate) fn arm(&self, solicited_only: bool) -> Result<()> {
        Ok(self.0.object.context().request_notification(&self.0.object, solicited_only)?)
    }

    pub(crate) fn purge(&mut self, mut unwanted: impl FnMut(&Cqe) -> bool) -> Vec<Entry> {
        let (ring, mut removed) = (&self.0.ring, Vec::new());
        for (index, entry) in self.0.entries().rev() {
            let cqe = translate(&entry, self.0.name(&entry));
            if unwanted(&cqe) {
                removed.push(cqe.into());
            } else {
                // SAFETY: the slot lies between the consumer and the producer, so the kernel leaves it alone.
                unsafe { ring.slot(index + removed.len() as u32).cast().write(entry) };
            }
        }
        ring.set_consumer(ring.consumer() + removed.len() as u32);
        removed.reverse();
        removed
    }
}

fn translate(entry: &WorkCompletion, name: RequestName) -> Cqe {
    let (opcode, immediate) = match (entry.status, name.is_receive) {
        (0, false) => (Opcode::Request, 0),
        (0, true) if entry.opcode == completion::RECEIVED_WRITE => {
            (Opcode::ReceivedWriteWithImmediate, u32::from_be(entry.ex))
        }
        (0, true) if entry.wc_flags & completion::WITH_IMMEDIATE != 0 => {
            (Opcode::ReceivedWithImmediate, u32::from_be(entry.ex))
        }
        (0, true) if entry.wc_flags & completion::WITH_INVALIDATE != 0 => {
            (Opcode::ReceivedWithInvalidate, entry.ex)
        }
        (0, true) => (Opcode::Received, 0),
        (_, false) => (Opcode::RequestError, 0),
        (_, true) => (Opcode::ReceiveError, 0),
    };
    let has_grh = entry.wc_flags & completion::WITH_GRH != 0;
    Cqe {
        flags_and_source: (u32::from(has_grh) << 28 | entry.src_qp & 0xff_ffff).into(),
        user_index: name.user_index.into(),
        immediate: immediate.into(),
        len: entry.byte_len.into(),
        timestamp: u64::from(syndrome(entry.status).map_or(0, Syndrome::code)).into(),
        opcode_and_qp: entry.qp_num.into(),
        wqe_counter: name.counter.get().into(),
        op_own: opcode.code() << 4,
        ..Cqe::default()
    }
}

/// The syndrome for an `enum ib_wc_status`.
fn syndrome(status: u32) -> Option<Syndrome> {
    Some(match status {
        1 => Syndrome::LocalLength,
        2 => Syndrome::LocalOperation,
        4 => Syndrome::LocalProtection,
        5 => Syndrome::Flushed,
        6 => Syndrome::WindowBind,
        7 => Syndrome::BadResponse,
        8 => Syndrome::LocalAccess,
        9 => Syndrome::RemoteInvalidRequest,
        10 => Syndrome::RemoteAccess,
        11 => Syndrome::RemoteOperation,
        12 => Syndrome::RetriesExceeded,
        13 => Syndrome::RnrRetriesExceeded,
        16 => Syndrome::RemoteAborted,
        _ => return None,
    })
}
