//! What stands in for the silicon that watches a doorbell page: the caller's own thread.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use bareverbs_mlx5::uar::{ARM_OFFSET, DOORBELL_OFFSET};
use bareverbs_uverbs::Attendant;

use super::context::{Context, Object};
use super::identity::BLUEFLAME_BYTES;
use super::node::{EngineGuard, Node};
use super::uar::Uar;
use crate::engine::Host;

/// How often a poller reads the clock.
const POLLS_PER_TIMER: u32 = 32;
/// How often one that finds nothing offers its core, which the peer may be waiting for.
const POLLS_PER_YIELD: u32 = 512;
/// Any other thread may take the offer for a whole time slice. So the first comes only after this long, unless
/// so many waits in a row have needed one.
const PATIENT_POLLS: u32 = 8192;
const YIELDING_WAITS: u32 = 2;
/// The number that stands for any UAR but the queue's own.
const FOREIGN_UAR: u32 = 0;

struct QueueAttendant {
    node: Arc<Node>,
    uar: Arc<Uar>,
    qp_number: Option<u32>,
    /// Plain loads and stores suffice: the counts only pace the work.
    polls: AtomicU32,
    fruitless_polls: AtomicU32,
    yielding_waits: AtomicU32,
}

impl Context {
    pub(super) fn attendant(&self, handle: u32) -> Option<Arc<dyn Attendant>> {
        let (uar, qp_number) = match self.get(handle)? {
            Object::Cq { uar, .. } | Object::Uar(uar) => (uar, None),
            Object::Qp(qp) => (&qp.uar, Some(qp.number)),
            _ => return None,
        };
        let (node, uar) = (Arc::clone(self.node.shared()), Arc::clone(uar));
        Some(Arc::new(QueueAttendant {
            node,
            uar,
            qp_number,
            polls: AtomicU32::new(0),
            fruitless_polls: AtomicU32::new(0),
            yielding_waits: AtomicU32::new(0),
        }))
    }
}

fn count(counter: &AtomicU32) -> u32 {
    let value = counter.load(Ordering::Relaxed).wrapping_add(1);
    counter.store(value, Ordering::Relaxed);
    value
}

impl QueueAttendant {
    #[inline(always)]
    fn is_out_of_patience(&self) -> bool {
        let shares_core = self.yielding_waits.load(Ordering::Relaxed) >= YIELDING_WAITS;
        self.fruitless_polls.load(Ordering::Relaxed)
            >= if shares_core { POLLS_PER_YIELD } else { PATIENT_POLLS }
    }

    #[inline(always)]
    fn end_wait(&self) {
        if self.is_out_of_patience() {
            count(&self.yielding_waits);
        } else if self.fruitless_polls.load(Ordering::Relaxed) > 0 {
            self.yielding_waits.store(0, Ordering::Relaxed);
        }
        self.fruitless_polls.store(0, Ordering::Relaxed);
    }

    #[inline(never)]
    fn take_rare_store(
        &self,
        engine: &mut EngineGuard<'_>,
        offset: Option<usize>,
        first: [u8; 8],
        len: usize,
    ) {
        let mut copy = [0; BLUEFLAME_BYTES / 2];
        let (uar, bytes) = match offset {
            Some(ARM_OFFSET) => {
                engine.arm(self.uar.id, first);
                engine.prepare_for_sleep();
                return;
            }
            Some(offset @ DOORBELL_OFFSET..) if len > first.len() => {
                let copy = &mut copy[..len.min(BLUEFLAME_BYTES / 2)];
                self.uar.read(offset, copy);
                (self.uar.id, &*copy)
            }
            Some(DOORBELL_OFFSET..) => (self.uar.id, &first[..]),
            _ if self.qp_number.is_some() => (FOREIGN_UAR, &first[..]),
            _ => return engine.arm(FOREIGN_UAR, first),
        };
        engine.doorbell(uar, bytes);
    }
}

impl Attendant for QueueAttendant {
    fn doorbell(&self, address: usize, first: [u8; 8], len: usize) {
        if !self.node.process.is_current() {
            return;
        }
        let mut engine = self.node.enter();
        match self.uar.offset_of(address) {
            Some(DOORBELL_OFFSET..) if !engine.host().is_strict() => engine.doorbell(self.uar.id, &first),
            offset => self.take_rare_store(&mut engine, offset, first, len),
        }
    }

    fn idle(&self) {
        if !self.node.process.is_current() {
            return;
        }
        let polls = count(&self.polls);
        let worked = self.node.try_enter().is_some_and(|mut engine| {
            engine.host_mut().note_poll();
            engine.poll() | (polls.is_multiple_of(POLLS_PER_TIMER) && engine.run_timers())
        });
        if worked {
            self.end_wait();
        } else if count(&self.fruitless_polls).is_multiple_of(POLLS_PER_YIELD) && self.is_out_of_patience() {
            std::thread::yield_now();
        }
    }

    fn watch(&self, watched: bool) {
        if let Some(number) = self.qp_number.filter(|_| self.node.process.is_current()) {
            self.node.enter().watch(number, watched);
        }
    }
}

impl fmt::Debug for QueueAttendant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("soft0")
    }
}
