//! The role that executes operations: one thread that serves many targets and their initiators.

mod admission;
mod client;
mod commands;
mod executor;
#[cfg(test)]
mod fuzz;
mod peer;
mod reassembly;
mod region;
mod session;
mod transfers;

use std::collections::HashMap;
use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bareverbs::{CompletionQueue, Device};
use slab::Slab;

use client::Client;
use peer::{PATIENCE, Tag};
use reassembly::Budget;

use crate::cm::{Attachment, Event, Manager};
use crate::error::error;
use crate::uplink::EVENT_INTERVAL;
use crate::wire::handshake::WINDOWS;
use crate::{Result, WorkerOptions};

/// How many completions are taken from one queue before their requests are executed.
const COMPLETIONS_PER_TURN: usize = 32;
/// How many connection events are handled before requests get their turn again.
const EVENTS_PER_TURN: usize = 16;
/// How often [`Worker::run`] looks at its flag while nothing happens.
const STOP_INTERVAL: Duration = Duration::from_millis(50);

/// What a worker holds, and what it has done since it started.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// The targets that are connected.
    pub targets: usize,
    /// The initiators that are connected.
    pub initiators: usize,
    /// The receive queues that exist.
    pub queues: usize,
    /// The regions that are registered.
    pub regions: usize,
    /// Those of them that the worker has mapped.
    pub mapped_regions: usize,
    /// The cursors in the caches.
    pub cursors: usize,
    /// The memory that long requests hold, in bytes.
    pub reassembly_bytes: usize,
    /// The messages taken from initiators.
    pub messages: u64,
    /// The appends and scatters executed or refused.
    pub operations: u64,
    /// Those refused.
    pub failed_operations: u64,
    /// The flushes executed.
    pub flushes: u64,
    /// The RDMA writes posted to targets.
    pub rdma_writes: u64,
    /// The RDMA reads posted to targets: of cursors, and behind writes to see them land.
    pub rdma_reads: u64,
}

/// What all clients use.
struct Shared {
    options: WorkerOptions,
    counters: Counters,
    budget: Budget,
    /// Each client id's key among the clients.
    client_keys: HashMap<u64, usize>,
    /// Handles count up across all targets, so none is ever reused.
    last_handle: u64,
    /// Whether this turn has done something that the counters do not show.
    has_progressed: bool,
    /// Whether a target was lost in a shutdown before its cursors were published.
    cursors_lost: bool,
    logger: Option<Logger>,
}

type Logger = Box<dyn FnMut(fmt::Arguments<'_>) + Send>;

impl Shared {
    fn log(&mut self, line: fmt::Arguments<'_>) {
        if let Some(logger) = &mut self.logger {
            logger(line);
        }
    }

    fn log_end(&mut self, role: &str, address: SocketAddr, end: Option<&Result<()>>) {
        match end {
            Some(Err(cause)) => self.log(format_args!("{role} {address} is dropped: {cause}")),
            _ => self.log(format_args!("{role} {address} has left")),
        }
    }
}

/// Executes the operations of initiators on the memory of targets.
///
/// It works only inside [`run`](Self::run) or [`progress`](Self::progress). Nothing that a peer does makes
/// those fail. Dropping it disconnects everyone at once; [`shutdown`](Self::shutdown) publishes first.
pub struct Worker {
    listener: Option<Attachment>,
    clients: Slab<Client>,
    queues: Vec<CompletionQueue>,
    manager: Manager,
    device: Device,
    address: SocketAddr,
    shared: Shared,
    events_checked: Instant,
    ticked: Instant,
}

impl Worker {
    /// Listens on `address`. Port 0 picks a free one.
    ///
    /// Whoever reaches the address can become a target. Only a target can admit initiators, to its own memory.
    pub fn bind(device: &Device, address: impl ToSocketAddrs) -> Result<Self> {
        Self::bind_with(device, address, &WorkerOptions::new())
    }

    /// As [`bind`](Self::bind), with other than the default limits.
    pub fn bind_with(device: &Device, address: impl ToSocketAddrs, options: &WorkerOptions) -> Result<Self> {
        if !WINDOWS.contains(&options.window) {
            return Err(error!(InvalidInput, "the window is {}, and must be in {WINDOWS:?}", options.window));
        }
        if options.peer_timeout.is_zero() {
            return Err(error!(InvalidInput, "the peer timeout is 0"));
        }
        let device = device.with_new_domain()?;
        let manager = Manager::new(&device)?;
        let (listener, address) = manager.listen(address, Tag::LISTENER)?;
        let shared = Shared {
            options: options.clone(),
            counters: Counters::default(),
            budget: Budget::new(options),
            client_keys: HashMap::new(),
            last_handle: 0,
            has_progressed: false,
            cursors_lost: false,
            logger: None,
        };
        let (listener, clients, queues, now) = (Some(listener), Slab::new(), Vec::new(), Instant::now());
        Ok(Self {
            listener,
            clients,
            queues,
            manager,
            device,
            address,
            shared,
            events_checked: now,
            ticked: now,
        })
    }

    /// The address at which it listens.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Has `logger` called with a line of text whenever a peer connects, is refused, leaves or is lost.
    pub fn set_logger(&mut self, logger: impl FnMut(fmt::Arguments<'_>) + Send + 'static) {
        self.shared.logger = Some(Box::new(logger));
    }

    /// What it holds, and what it has done.
    pub fn counters(&self) -> Counters {
        let sum = |count: fn(&Client) -> usize| self.clients.iter().map(|(_, client)| count(client)).sum();
        Counters {
            targets: self.clients.len(),
            initiators: sum(|client| client.sessions.len()),
            queues: sum(|client| client.queues.len()),
            regions: sum(|client| client.executor.regions.count()),
            mapped_regions: sum(|client| client.executor.regions.count_mapped()),
            cursors: sum(|client| client.executor.cached_cursors()),
            reassembly_bytes: self.shared.budget.used(),
            ..self.shared.counters
        }
    }

    /// Serves until `stop` is set, by another thread or a signal handler, and then [shuts down](Self::shutdown).
    pub fn run(mut self, stop: &AtomicBool) -> Result<Counters> {
        while !stop.load(Ordering::Relaxed) {
            self.progress(STOP_INTERVAL)?;
        }
        self.shutdown()
    }

    /// Does the work that there is, and waits up to `timeout` for some if there is none. Returns whether there
    /// was any. It fails only if the device or the listener does.
    pub fn progress(&mut self, timeout: Duration) -> Result<bool> {
        let start = Instant::now();
        let mut now = start;
        while !self.turn(now)? {
            let waited = now - start;
            if waited >= timeout {
                return Ok(false);
            }
            if waited >= self.shared.options.spin_before_sleep && self.sleep(timeout - waited, now)? {
                break;
            }
            now = Instant::now();
        }
        Ok(true)
    }

    /// Executes the requests that have arrived, publishes every cursor, answers the flushes, and tells all peers
    /// that it is shutting down. Returns the final counts.
    ///
    /// It fails if a target could not be brought up to date within the peer timeout.
    pub fn shutdown(mut self) -> Result<Counters> {
        self.listener = None;
        self.take_completions(self.all_completions());
        self.clients.iter_mut().for_each(|(_, client)| client.drain());
        let (start, timeout) = (Instant::now(), self.shared.options.peer_timeout);
        self.ticked = start;
        while !self.clients.is_empty() && start.elapsed() < timeout {
            self.progress(STOP_INTERVAL)?;
        }
        if self.shared.cursors_lost || self.clients.iter().any(|(_, client)| !client.is_closed()) {
            return Err(error!(
                TargetGone,
                "a target has gone or is silent, and may lack its latest cursors"
            ));
        }
        Ok(self.counters())
    }

    /// Returns whether anything has happened.
    fn turn(&mut self, now: Instant) -> Result<bool> {
        let messages = self.shared.counters.messages;
        self.shared.has_progressed = self.take_completions(COMPLETIONS_PER_TURN);
        if now - self.events_checked >= EVENT_INTERVAL {
            self.handle_events(now)?;
        }
        let clients = self.clients.len();
        self.clients.retain(|_, client| !client.turn(&mut self.shared));
        Ok(self.shared.has_progressed
            || self.shared.counters.messages != messages
            || self.clients.len() != clients)
    }

    /// Takes up to `limit` from each queue, and returns whether there were any.
    fn take_completions(&mut self, limit: usize) -> bool {
        let mut any = false;
        for cq in &mut self.queues {
            for _ in 0..limit {
                let Some(done) = cq.poll() else { break };
                let tag = Tag::decode(done.tag());
                if let Some(client) = self.clients.get_mut(tag.client) {
                    client.complete(tag.session, done);
                }
                any = true;
            }
        }
        any
    }

    /// A limit that takes all that one queue holds now, and that a flood cannot stretch.
    fn all_completions(&self) -> usize {
        self.queues.first().map_or(0, |cq| cq.handle().capacity() as usize)
    }

    fn handle_events(&mut self, now: Instant) -> Result<()> {
        self.events_checked = now;
        for _ in 0..EVENTS_PER_TURN {
            let Some((tag, event)) = self.manager.poll()? else { break };
            self.shared.has_progressed = true;
            match (event, tag) {
                (Event::Request(incoming), _) => self.consider(incoming),
                (Event::RequestFailed(cause), _) => self.shared.log(format_args!("{cause}")),
                (Event::Ended(cause), Tag::LISTENER) => return Err(cause.context("the listener has failed")),
                (Event::Ended(cause), tag) => {
                    // What the peer sent before it left comes first.
                    self.take_completions(self.all_completions());
                    let Tag { client, session } = Tag::decode(tag);
                    if let Some(link) = self.clients.get_mut(client).and_then(|client| client.stir(session)) {
                        link.fail(cause);
                    }
                }
            }
        }
        if now - self.ticked >= self.tick_interval() {
            self.ticked = now;
            self.clients.iter_mut().for_each(|(_, client)| client.tick());
        }
        Ok(())
    }

    fn tick_interval(&self) -> Duration {
        self.shared.options.peer_timeout / PATIENCE
    }

    /// Sleeps until the next completion, event or tick. Returns whether there was work after all.
    fn sleep(&mut self, timeout: Duration, now: Instant) -> Result<bool> {
        self.queues.iter_mut().try_for_each(CompletionQueue::arm)?;
        if self.turn(now)? {
            return Ok(true);
        }
        let until_tick = self.tick_interval().saturating_sub(now - self.ticked);
        self.manager.sleep(&self.queues, timeout.min(until_tick))?;
        // Requests go first, and rdma_cm is asked only if they were not what ended the sleep.
        if self.turn(now)? {
            return Ok(true);
        }
        self.handle_events(Instant::now())?;
        Ok(self.shared.has_progressed)
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Worker({} targets at {})", self.clients.len(), self.address)
    }
}
