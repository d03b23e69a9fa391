//! The one engine of a process, its lock, and the life of its service thread.

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;

use bareverbs_uverbs::Process;

use super::fabric::{Fabric, Switchboard};
use super::host::SoftHost;
use super::lock::{Guard, Lock};
use super::service::{self, Schedule};
use crate::engine::Engine;
use crate::lock;

pub(super) struct Node {
    pub(super) process: Process,
    engine: Lock<Engine<SoftHost>>,
    pub(super) switchboard: Arc<Switchboard>,
    pub(super) is_stopping: AtomicBool,
}

impl Node {
    #[inline(always)]
    pub(super) fn enter(&self) -> EngineGuard<'_> {
        EngineGuard { engine: self.engine.lock(), node: self }
    }

    /// For a caller that merely polls, and so gives way to every other.
    #[inline(always)]
    pub(super) fn try_enter(&self) -> Option<EngineGuard<'_>> {
        Some(EngineGuard { engine: self.engine.try_lock()?, node: self })
    }
}

/// The locked engine. Leaving it wakes whoever has to carry on: sleeping peers, or the service thread.
pub(super) struct EngineGuard<'a> {
    engine: Guard<'a, Engine<SoftHost>>,
    node: &'a Node,
}

impl EngineGuard<'_> {
    /// A number for a key or a queue, for which `is_used` does not hold.
    pub(super) fn unused_number(&mut self, is_used: impl Fn(&Engine<SoftHost>, u32) -> bool) -> u32 {
        loop {
            let number = self.host_mut().next_number();
            if !is_used(self, number) {
                return number;
            }
        }
    }

    /// The caller is about to stop polling, so the peers must wake the service thread from now on. Returns
    /// whether one last look found work.
    pub(super) fn prepare_for_sleep(&mut self) -> bool {
        let (host, links) = self.host_and_links();
        host.recent_polls = 0;
        links.request_wake_ups();
        let worked = self.progress();
        if worked {
            // There may be more than one turn's worth, of which no peer will tell again.
            self.wake_service();
        }
        worked
    }

    #[inline(never)]
    fn hand_over(&mut self) {
        let (host, links) = self.engine.host_and_links();
        links.wake_sleepers(|link| host.fabric.wake(link));
        if !matches!(host.schedule, Schedule::Soon) {
            self.keep_schedule();
        }
    }

    #[cold]
    fn keep_schedule(&mut self) {
        if self.host().schedule.would_miss(|| self.pending()) {
            self.wake_service();
        }
    }

    #[cold]
    fn wake_service(&mut self) {
        self.host_mut().schedule = Schedule::Soon;
        self.node.switchboard.interrupt();
    }
}

impl Drop for EngineGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let (host, links) = self.engine.host_and_links();
        if links.have_news() || !matches!(host.schedule, Schedule::Soon) {
            self.hand_over();
        }
    }
}

impl Deref for EngineGuard<'_> {
    type Target = Engine<SoftHost>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.engine
    }
}

impl DerefMut for EngineGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.engine
    }
}

/// Keeps the node's service thread running. When the last device file has been closed, the thread ends and
/// the node's sockets are closed.
pub(super) struct Membership(Arc<Running>);

struct Running {
    node: Arc<Node>,
    service: Option<JoinHandle<()>>,
}

impl Membership {
    pub(super) fn join() -> io::Result<Self> {
        let mut current = lock(current_node());
        if let Some(running) = current.upgrade() {
            return Ok(Self(running));
        }
        let switchboard = Arc::new(Switchboard::new()?);
        let mut engine = Engine::new(SoftHost::new(Fabric::new(&switchboard)))?;
        let (host, links) = engine.host_and_links();
        host.fabric.borrow_from_self(links);
        let (engine, is_stopping) = (Lock::new(engine), AtomicBool::new(false));
        let node = Arc::new(Node { process: Process::current(), engine, switchboard, is_stopping });
        let service = std::thread::Builder::new().name("soft0".to_owned()).spawn({
            let node = Arc::clone(&node);
            move || service::run(&node)
        })?;
        let running = Arc::new(Running { node, service: Some(service) });
        *current = Arc::downgrade(&running);
        Ok(Self(running))
    }

    pub(super) fn shared(&self) -> &Arc<Node> {
        &self.0.node
    }

    pub(super) fn enter(&self) -> EngineGuard<'_> {
        self.0.node.enter()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.node.is_stopping.store(true, Ordering::Release);
        self.node.switchboard.interrupt();
        let _ = self.service.take().map(JoinHandle::join);
    }
}

/// This process's place for its node. A forked child makes a new one, since its parent's may be locked.
fn current_node() -> &'static Mutex<Weak<Running>> {
    type Place = (Process, Mutex<Weak<Running>>);
    static PLACE: AtomicPtr<Place> = AtomicPtr::new(std::ptr::null_mut());
    loop {
        let known = PLACE.load(Ordering::Acquire);
        // SAFETY: a place that has been published is never freed.
        if let Some((_, node)) = unsafe { known.as_ref() }.filter(|(process, _)| process.is_current()) {
            return node;
        }
        let new: *mut Place = Box::leak(Box::new((Process::current(), Mutex::default())));
        let _ = PLACE.compare_exchange(known, new, Ordering::AcqRel, Ordering::Acquire);
    }
}
