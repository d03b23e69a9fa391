//! The side of a completion queue that control threads use: its room, and the queue pairs that have left it.

use std::collections::VecDeque;
use std::fmt;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use bareverbs_mlx5::CqIndex;
use bareverbs_mlx5::cqe::Cqe;
use bareverbs_uverbs::CompletionChannel;

use super::census::Census;
use crate::device::Adapter;
use crate::provider::CqObject;
use crate::work::Lease;
use crate::{Device, Error, ErrorKind, Result, lock};

/// Attaches queue pairs to a [`CompletionQueue`](crate::CompletionQueue) that another thread may be polling.
#[derive(Clone)]
pub struct CqHandle(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) object: CqObject,
    pub(super) channel: Option<CompletionChannel>,
    pub(crate) adapter: Arc<Adapter>,
    pub(super) capacity: u32,
    pub(super) ledger: Mutex<Ledger>,
}

/// Its lock also keeps a purge from moving entries under a search for them.
#[derive(Default)]
pub(super) struct Ledger {
    /// The sum of the depths of the work queues that complete here, so that no overrun is possible.
    reserved: u32,
    retired: VecDeque<Retired>,
    census: Census,
    /// What [`LingeringRoom`]s have given back since `reserved` was last corrected.
    returned: Arc<AtomicU32>,
}

/// A dropped queue pair whose entries are still in the ring.
struct Retired {
    last_entry: CqIndex,
    room: u32,
    lease: Arc<Lease>,
}

impl Ledger {
    /// Frees the queue pairs that have been retired longest, as far as `is_gone` holds for their last entries.
    pub(super) fn reap(&mut self, is_gone: impl Fn(CqIndex) -> bool) {
        while let Some(retired) = self.retired.pop_front_if(|retired| is_gone(retired.last_entry)) {
            self.reserved -= retired.room;
        }
        self.reserved -= self.returned.swap(0, Ordering::Relaxed);
    }

    /// Finds the last entries again after a purge has moved them, and frees the queue pairs that have none left.
    pub(super) fn relocate(&mut self, object: &CqObject) {
        self.census = Census::default();
        self.retired.retain_mut(|retired| {
            // SAFETY: a purge holds the ledger, which is borrowed here.
            match unsafe { self.census.last_entry(object, &retired.lease) } {
                Some(last_entry) => {
                    retired.last_entry = last_entry;
                    true
                }
                None => {
                    self.reserved -= retired.room;
                    false
                }
            }
        });
    }
}

impl CqHandle {
    /// How many requests the queue pairs that complete here may have in flight, all together.
    pub fn capacity(&self) -> u32 {
        self.0.capacity
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn check_device(&self, device: &Device) -> Result<()> {
        match Arc::ptr_eq(&self.0.adapter, &device.adapter) {
            true => Ok(()),
            false => Err(Error::invalid("the completion queue was created on another open device")),
        }
    }

    /// Sets aside room for `depth` requests.
    pub(crate) fn reserve(&self, depth: u32) -> Result<Reservation> {
        let Shared { object, capacity, ledger, .. } = &*self.0;
        let mut ledger = lock(ledger);
        if depth > capacity - ledger.reserved {
            ledger
                .retired
                .make_contiguous()
                .sort_by_cached_key(|retired| object.is_unconsumed(retired.last_entry));
        }
        ledger.reap(|entry| !object.is_unconsumed(entry));
        let free = capacity - ledger.reserved;
        if depth > free {
            let advice = match ledger.retired.is_empty() {
                true => "create a larger one, or lower the queue pair's depths",
                false => "poll it, which frees the room of dropped queue pairs, or create a larger one",
            };
            let message = format!(
                "the completion queue could overrun: the queue pair needs room for {depth} completions, and {free} of \
                 {capacity} are free"
            );
            return Err(Error::new(ErrorKind::Exhausted, message).advice(advice));
        }
        ledger.reserved += depth;
        Ok(Reservation { cq: self.clone(), room: depth })
    }

    /// Frees every dropped queue pair whose entries the poller has passed.
    pub(crate) fn reap(&self) {
        lock(&self.0.ledger).relocate(&self.0.object);
    }

    /// Whether the poller has yet to pass an entry that is `wanted`.
    pub(crate) fn holds(&self, wanted: impl Fn(&Cqe) -> bool) -> bool {
        let _ledger = lock(&self.0.ledger);
        // SAFETY: a purge holds the ledger, which is locked here.
        unsafe { self.0.object.last_entry(wanted) }.is_some()
    }

    /// Frees what the poller has passed, unless a control thread is at it.
    pub(super) fn try_reap(&self) {
        if let Ok(mut ledger) = self.0.ledger.try_lock() {
            ledger.reap(|entry| !self.0.object.is_unconsumed(entry));
        }
    }
}

impl AsRef<CqHandle> for CqHandle {
    fn as_ref(&self) -> &CqHandle {
        self
    }
}

impl fmt::Debug for CqHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CqHandle({} completions on {})", self.capacity(), self.0.adapter.info.name())
    }
}

/// One work queue's room in a completion queue, given back on drop.
pub(crate) struct Reservation {
    pub(crate) cq: CqHandle,
    room: u32,
}

impl Reservation {
    /// Hands the room and the lease of a stopped queue pair over to the completion queue, if the poller has
    /// yet to pass one of its entries. The ring is only read.
    pub(crate) fn retire(&mut self, lease: &Arc<Lease>) {
        let Shared { object, ledger, .. } = &*self.cq.0;
        let mut ledger = lock(ledger);
        ledger.reap(|entry| !object.is_unconsumed(entry));
        // SAFETY: a purge holds the ledger, which is locked here, and begins a new census.
        if let Some(last_entry) = unsafe { ledger.census.last_entry(object, lease) } {
            let room = std::mem::take(&mut self.room);
            ledger.retired.push_back(Retired { last_entry, room, lease: Arc::clone(lease) });
        }
    }

    /// Keeps the room for ever, for a queue pair that could not be stopped.
    pub(crate) fn forfeit(&mut self) {
        self.room = 0;
    }

    pub(crate) fn linger(mut self) -> LingeringRoom {
        let returned = Arc::clone(&lock(&self.cq.0.ledger).returned);
        LingeringRoom { returned, room: std::mem::take(&mut self.room) }
    }
}

/// A shared receive queue's room, which lasts as long as the retired queue pairs that took from it. The ledger
/// itself may be the one to drop it, so it neither keeps the completion queue alive nor takes its lock.
pub(crate) struct LingeringRoom {
    returned: Arc<AtomicU32>,
    room: u32,
}

impl Drop for LingeringRoom {
    fn drop(&mut self) {
        self.returned.fetch_add(self.room, Ordering::Relaxed);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.room > 0 {
            lock(&self.cq.0.ledger).reserved -= self.room;
        }
    }
}
