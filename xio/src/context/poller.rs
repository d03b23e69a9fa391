//! What the loop sleeps on: its own descriptors, the application's, and timers.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use slotmap::{DefaultKey, Key, KeyData, SlotMap};

use crate::counters::LiveCounters;
use crate::options::after;
use crate::{Context, Counters, Error, Event, Result};

/// The tokens of the loop's own descriptors. A watch's token is its key, which is never this small.
const DOORBELL: u64 = 0;
const COMPLETIONS: u64 = 1;
const MANAGER: u64 = 2;
const ALARM: u64 = 3;

bareverbs::flags! {
    /// What a descriptor is [watched](Context::watch) for, and what it is ready for.
    Interest {
        /// It can be read.
        READABLE = EpollFlags::EPOLLIN.bits() as u32,
        /// It can be written.
        WRITABLE = EpollFlags::EPOLLOUT.bits() as u32,
        /// The peer has shut its writing half.
        READ_CLOSED = EpollFlags::EPOLLRDHUP.bits() as u32,
        /// It has been hung up on. That is reported even unasked.
        HANG_UP = EpollFlags::EPOLLHUP.bits() as u32,
        /// It has an error. That is reported even unasked.
        ERROR = EpollFlags::EPOLLERR.bits() as u32,
        /// Report changes, in place of the state.
        EDGE = EpollFlags::EPOLLET.bits() as u32,
        /// Report once, and then not until it is [changed](Context::rewatch).
        ONE_SHOT = EpollFlags::EPOLLONESHOT.bits() as u32,
    }
}

/// Names a [timer](Context::add_timer).
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TimerId(DefaultKey);

/// Names a [watched](Context::watch) descriptor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct WatchId(DefaultKey);

/// Reaches a [`Context`] from any thread. It does nothing once the context is gone.
#[derive(Clone)]
pub struct Handle(Arc<Signals>);

struct Signals {
    doorbell: EventFd,
    stop: AtomicBool,
    wake: AtomicBool,
    counters: LiveCounters,
}

impl Handle {
    /// Makes the present or the next [`run`](Context::run) return, when the event in hand has been handled.
    pub fn stop(&self) {
        self.signal(&self.0.stop);
    }

    /// Has the context report [`Event::Woken`], as after putting work in a channel for it.
    pub fn wake(&self) {
        self.signal(&self.0.wake);
    }

    /// The context's counters.
    pub fn counters(&self) -> Counters {
        self.0.counters.read()
    }

    fn signal(&self, flag: &AtomicBool) {
        if !flag.swap(true, Ordering::AcqRel) {
            // It fails only if the count is at its limit, and so readable already.
            let _ = self.0.doorbell.write(1);
        }
    }

    #[inline]
    pub(super) fn is_stopping(&self) -> bool {
        self.0.stop.load(Ordering::Relaxed)
    }

    #[inline]
    pub(super) fn take_stop(&self) -> bool {
        self.is_stopping() && self.0.stop.swap(false, Ordering::AcqRel)
    }

    #[inline]
    pub(super) fn live_counters(&self) -> &LiveCounters {
        &self.0.counters
    }
}

impl std::fmt::Debug for Handle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Handle")
    }
}

struct Watch {
    fd: OwnedFd,
    /// What its queued event will report. It has at most one.
    unreported: Interest,
}

pub(super) struct Poller {
    epoll: Epoll,
    alarm: TimerFd,
    alarm_at: Option<Instant>,
    handle: Handle,
    is_woken: bool,
    watches: SlotMap<DefaultKey, Watch>,
    timers: SlotMap<DefaultKey, Instant>,
    running_timers: BTreeSet<(Instant, TimerId)>,
}

impl Poller {
    pub(super) fn new(completions: Option<BorrowedFd<'_>>, manager: BorrowedFd<'_>) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let alarm =
            TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK)?;
        let doorbell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let own = [(doorbell.as_fd(), DOORBELL), (manager, MANAGER), (alarm.as_fd(), ALARM)];
        for (fd, token) in own.into_iter().chain(completions.map(|fd| (fd, COMPLETIONS))) {
            epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, token))?;
        }
        let (stop, wake, counters) = Default::default();
        let handle = Handle(Arc::new(Signals { doorbell, stop, wake, counters }));
        let (watches, timers, running_timers) = Default::default();
        Ok(Self { epoll, alarm, alarm_at: None, handle, is_woken: false, watches, timers, running_timers })
    }

    pub(super) fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Makes the descriptor readable at `at` or at the first timer, or earlier.
    pub(super) fn set_alarm(&mut self, at: Instant) -> io::Result<()> {
        let at = self.running_timers.first().map_or(at, |&(first, _)| first.min(at));
        if self.alarm_at.is_none_or(|set| at < set) {
            let left = at.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
            self.alarm.set(Expiration::OneShot(left.into()), TimerSetTimeFlags::empty())?;
            self.alarm_at = Some(at);
        }
        Ok(())
    }

    /// Sleeps for at most `timeout`, rounded up to milliseconds. Returns whether the connection manager has work.
    pub(super) fn wait(&mut self, timeout: Duration, events: &mut VecDeque<Event>) -> io::Result<bool> {
        let milliseconds = u16::try_from(timeout.as_nanos().div_ceil(1_000_000)).unwrap_or(u16::MAX);
        let mut ready = [EpollEvent::empty(); 64];
        let count = match self.epoll.wait(&mut ready, EpollTimeout::from(milliseconds)) {
            Err(Errno::EINTR) => 0,
            count => count?,
        };
        for event in &ready[..count] {
            match event.data() {
                DOORBELL => drop(self.handle.0.doorbell.read()),
                ALARM => {
                    self.alarm.unset()?;
                    self.alarm_at = None;
                }
                COMPLETIONS | MANAGER => {}
                token => {
                    let key = KeyData::from_ffi(token).into();
                    let Some(watch) = self.watches.get_mut(key) else { continue };
                    if watch.unreported.is_empty() {
                        events.push_back(Event::Ready { watch: WatchId(key), readiness: Interest::empty() });
                    }
                    watch.unreported |= Interest::from_bits_truncate(event.events().bits() as u32);
                }
            }
        }
        Ok(ready[..count].iter().any(|event| event.data() == MANAGER))
    }

    /// Queues the events of timers that have run out, and of a wake. It makes no system call.
    #[inline]
    pub(super) fn collect(&mut self, now: Instant, events: &mut VecDeque<Event>) {
        while let Some(&(_, timer)) = self.running_timers.first().filter(|&&(at, _)| at <= now) {
            self.running_timers.pop_first();
            events.push_back(Event::Timer(timer));
        }
        if !self.is_woken && self.handle.0.wake.load(Ordering::Relaxed) {
            self.is_woken = true;
            events.push_back(Event::Woken);
        }
    }

    /// Completes an event as it is handed over. Returns false if its timer or watch has been removed meanwhile.
    pub(super) fn hand_over(&mut self, event: &mut Event) -> bool {
        match event {
            Event::Timer(timer) => self.timers.remove(timer.0).is_some(),
            Event::Ready { watch, readiness } => self.watches.get_mut(watch.0).is_some_and(|watch| {
                *readiness = std::mem::replace(&mut watch.unreported, Interest::empty());
                true
            }),
            Event::Woken => {
                self.is_woken = false;
                self.handle.0.wake.swap(false, Ordering::AcqRel)
            }
            _ => true,
        }
    }
}

fn registration(key: DefaultKey, interest: Interest) -> EpollEvent {
    EpollEvent::new(EpollFlags::from_bits_truncate(interest.bits() as i32), key.data().as_ffi())
}

impl Context {
    /// Has [`Event::Timer`] reported once, after `delay`.
    pub fn add_timer(&mut self, delay: Duration) -> TimerId {
        let at = after(Instant::now(), delay);
        let timer = TimerId(self.poller.timers.insert(at));
        self.poller.running_timers.insert((at, timer));
        timer
    }

    /// Stops a timer. Returns false if it has been reported or stopped already.
    pub fn cancel_timer(&mut self, timer: TimerId) -> bool {
        let at = self.poller.timers.remove(timer.0);
        at.map(|at| self.poller.running_timers.remove(&(at, timer))).is_some()
    }

    /// Has [`Event::Ready`] reported while `fd` is ready. The context keeps a duplicate of it, and so keeps its
    /// file open, until it is [unwatched](Self::unwatch).
    pub fn watch(&mut self, fd: impl AsFd, interest: Interest) -> Result<WatchId> {
        let Poller { epoll, watches, .. } = &mut self.poller;
        let key = watches.try_insert_with_key(|key| {
            let fd = fd.as_fd().try_clone_to_owned()?;
            epoll.add(&fd, registration(key, interest))?;
            io::Result::Ok(Watch { fd, unreported: Interest::empty() })
        });
        key.map(WatchId).map_err(|cause| Error::from(cause).context("cannot watch the descriptor"))
    }

    /// Changes what a descriptor is watched for, and rearms a one-shot watch.
    pub fn rewatch(&mut self, watch: WatchId, interest: Interest) -> Result<()> {
        let Watch { fd, .. } = self.poller.watches.get(watch.0).ok_or_else(unknown_watch)?;
        Ok(self.poller.epoll.modify(fd, &mut registration(watch.0, interest)).map_err(io::Error::from)?)
    }

    /// Stops watching a descriptor. No event of it follows.
    pub fn unwatch(&mut self, watch: WatchId) -> Result<()> {
        let Watch { fd, .. } = self.poller.watches.remove(watch.0).ok_or_else(unknown_watch)?;
        Ok(self.poller.epoll.delete(fd).map_err(io::Error::from)?)
    }
}

fn unknown_watch() -> Error {
    Error::invalid("the descriptor is not being watched")
}

/// The descriptor for a loop of your own; see [`Context::prepare_to_wait`].
impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.epoll.0.as_fd()
    }
}
