//! The thread that runs the engine while the program's own threads do not.
//!
//! While the program polls, it only looks in now and then, and no message costs a system call. Otherwise it
//! asks its peers for a wake-up, and sleeps until one comes or a timer is due.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::node::{EngineGuard, Node};
use crate::engine::Pending;

/// How long work can wait after the program has stopped polling without arming a completion queue.
const NAP: Duration = Duration::from_millis(1);
/// A program that has polled this often within one nap is taken to be polling still.
const BUSY_POLLS: u32 = 16;
/// How long the thread stays up after its last work, since more tends to follow.
const LINGER: Duration = Duration::from_micros(30);

/// When the service thread next runs the engine, unless it is woken.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Schedule {
    /// Within a nap.
    Soon,
    At(Instant),
    Never,
}

impl Schedule {
    #[inline]
    pub(super) fn would_miss(self, pending: impl FnOnce() -> Pending) -> bool {
        let planned = match self {
            Self::Soon => return false,
            Self::At(planned) => Some(planned),
            Self::Never => None,
        };
        match pending() {
            Pending::Nothing => false,
            Pending::At(due) => planned.is_none_or(|planned| due < planned),
            Pending::Now => true,
        }
    }
}

pub(super) fn run(node: &Node) {
    let (mut timeout, mut last_work) = (Some(Duration::ZERO), Instant::now());
    while !node.is_stopping.load(Ordering::Acquire) {
        let ready = node.switchboard.wait(timeout);
        let mut engine = node.enter();
        engine.host_mut().schedule = Schedule::Soon;
        let (host, links) = engine.host_and_links();
        let mut gone: Vec<_> = ready.filter_map(|token| host.fabric.attend(token, links)).collect();
        gone.extend(links.corrupt());
        for link in gone {
            engine.close_link(link);
            engine.host_mut().fabric.forget(link);
        }
        timeout = take_turn(&mut engine, &mut last_work);
        drop(engine);
        if timeout == Some(Duration::ZERO) {
            std::thread::yield_now();
        }
    }
}

/// Runs the engine once, and returns how long to sleep.
fn take_turn(engine: &mut EngineGuard<'_>, last_work: &mut Instant) -> Option<Duration> {
    if std::mem::take(&mut engine.host_mut().recent_polls) >= BUSY_POLLS {
        engine.progress();
        return Some(NAP);
    }
    if engine.progress() {
        *last_work = Instant::now();
    }
    if last_work.elapsed() < LINGER || engine.prepare_for_sleep() {
        return Some(Duration::ZERO);
    }
    let (schedule, timeout) = match engine.pending() {
        Pending::Now => (Schedule::Soon, Some(Duration::ZERO)),
        Pending::At(due) => (Schedule::At(due), Some(due.saturating_duration_since(Instant::now()))),
        Pending::Nothing => (Schedule::Never, None),
    };
    engine.host_mut().schedule = schedule;
    timeout
}
