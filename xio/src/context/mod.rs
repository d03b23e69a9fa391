//! One thread's event loop, and everything that belongs to it.

mod client;
mod links;
mod manager;
mod messaging;
mod poller;
mod run;
mod server;

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::time::{Duration, Instant};

use bareverbs::{CompletionQueue, Device};
use manager::Manager;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use poller::Poller;
pub use poller::{Handle, Interest, TimerId, WatchId};
pub use server::{Listener, SessionRequest};
use slotmap::{DefaultKey, SlotMap};

use crate::connection::{Agenda, Connection};
use crate::counters::LiveCounters;
use crate::link::{Link, LinkKey, SEND_DEPTH};
use crate::options::after;
use crate::wire::{Greeting, Token};
use crate::{
    Announcement, ConnectionId, ConnectionInfo, ContextOptions, Counters, Error, ErrorKind, Event,
    MemoryPool, Message, Result, SendError, Session,
};

/// Links beyond the connection limit, for clients that resume, are sent elsewhere, or are turned away.
const SPARE_LINKS: u32 = 8;

type Supplier = Box<dyn FnMut(&mut Announcement<'_>)>;

/// What a context's connections and links all use.
pub(crate) struct Core {
    pub(crate) events: VecDeque<Event>,
    pub(crate) device: Device,
    pub(crate) options: ContextOptions,
    pub(crate) greeting: Greeting,
    pub(crate) has_windows: bool,
    pub(crate) pool: MemoryPool,
    pub(crate) supplier: Option<Supplier>,
    /// Connections whose acknowledgements go out when the loop is next idle.
    pub(crate) lazy_acks: Vec<ConnectionId>,
    /// When the loop last read the clock.
    pub(crate) now: Instant,
    /// Nothing of any connection or link falls due before this.
    next_scan: Instant,
    handle: Handle,
}

impl Core {
    #[inline]
    pub(crate) fn counters(&self) -> &LiveCounters {
        self.handle.live_counters()
    }

    #[inline]
    pub(crate) fn timestamp(&self) -> Option<Instant> {
        self.options.timestamps.then(Instant::now)
    }

    #[inline]
    pub(crate) fn schedule(&mut self, at: Instant) {
        self.next_scan = self.next_scan.min(at);
    }

    /// Lets go of a message that the peer has.
    #[inline]
    pub(crate) fn sent(&mut self, connection: ConnectionId, message: Message) {
        if message.body().wants_notice {
            self.events.push_back(Event::Sent { connection, message });
        }
    }

    pub(crate) fn fail(
        &mut self,
        connection: ConnectionId,
        serial: u64,
        is_response: bool,
        error: SendError,
    ) {
        self.counters().messages_failed.add(1);
        self.events.push_back(Event::Failed { connection, serial, is_response, error });
    }
}

/// One thread's event loop on one device, with its listeners, connections, timers and descriptors.
///
/// Nothing happens unless it is [run](Self::run). Dropping it cuts its connections off; to end them in good order,
/// [close](Self::close) them first.
pub struct Context {
    links: SlotMap<LinkKey, Link>,
    connections: SlotMap<DefaultKey, Connection>,
    /// A server's connections that a client may resume.
    resumable: HashMap<Token, ConnectionId>,
    /// Accepted sessions, kept until their clients have had time to come to a portal.
    expected: Vec<(Instant, Session)>,
    next_portal: usize,
    agenda: Agenda,
    /// Whether sends wait for a flush, because more are likely to follow.
    is_corked: bool,
    polls: u32,
    last_activity: Instant,
    next_glance: Instant,
    manager: Manager,
    poller: Poller,
    cq: CompletionQueue,
    core: Core,
}

impl Context {
    /// Creates a context with the default options.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_options(device, &ContextOptions::new())
    }

    /// Creates a context.
    pub fn with_options(device: &Device, options: &ContextOptions) -> Result<Self> {
        options.check()?;
        let options = options.clone();
        let links = options.max_connections + SPARE_LINKS;
        let cq = device.completion_queue(links * (SEND_DEPTH + u32::from(options.receive_depth)));
        let cq = cq.map_err(|error| {
            Error::from(error).context(format_args!("max_connections is {}", options.max_connections))
        })?;
        let manager = Manager::new(device)?;
        let poller = Poller::new(cq.fd(), manager.fd())?;
        let now = Instant::now();
        let core = Core {
            events: VecDeque::new(),
            device: device.clone(),
            greeting: Greeting::new(options.receive_depth, options.inline_bytes),
            has_windows: options.windows && device.limits().windows,
            pool: options.pool.clone().map_or_else(|| MemoryPool::standard(device), Ok)?,
            supplier: None,
            lazy_acks: Vec::new(),
            now,
            next_scan: after(now, Duration::MAX),
            handle: poller.handle().clone(),
            options,
        };
        core.options.cpu.map(pin_to).transpose()?;
        Ok(Self {
            links: SlotMap::default(),
            connections: SlotMap::new(),
            resumable: HashMap::new(),
            expected: Vec::new(),
            next_portal: 0,
            agenda: Agenda::default(),
            is_corked: false,
            polls: 0,
            last_activity: now,
            next_glance: now,
            manager,
            poller,
            cq,
            core,
        })
    }

    /// Its device, on which to [allocate](Device::alloc), [register](Device::register) and
    /// [expose](Device::expose) memory.
    pub fn device(&self) -> &Device {
        &self.core.device
    }

    /// The pool that large messages arrive in. The application may take from it too.
    pub fn pool(&self) -> &MemoryPool {
        &self.core.pool
    }

    /// The [number of yours](ContextOptions::tag).
    pub fn tag(&self) -> u64 {
        self.core.options.tag
    }

    /// Its counters. A [handle](Self::handle) reads them from other threads.
    pub fn counters(&self) -> Counters {
        self.core.counters().read()
    }

    /// A handle with which any thread can stop it, wake it, and read its counters.
    pub fn handle(&self) -> Handle {
        self.core.handle.clone()
    }

    /// Its connections, in no particular order.
    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.connections.keys().map(ConnectionId)
    }

    /// A snapshot of a connection, unless it has ended.
    pub fn info(&self, connection: ConnectionId) -> Option<ConnectionInfo> {
        self.connections.get(connection.0).map(Connection::info)
    }

    /// Gives a connection a number of yours, which its [`Event::Closed`] carries too.
    pub fn set_tag(&mut self, connection: ConnectionId, tag: u64) -> Result<()> {
        self.connections.get_mut(connection.0).ok_or(ErrorKind::Closed)?.tag = tag;
        Ok(())
    }

    /// Closes a connection. What both sides have already submitted is finished first, and requests that have
    /// arrived can still be answered.
    ///
    /// [`Event::Closed`] follows within `timeout`, whatever the peer does. Every message that is unfinished by
    /// then fails, once. Closing again can only bring the deadline forward.
    pub fn close(&mut self, connection: ConnectionId, timeout: Duration) {
        if let Some(closing) = self.connections.get_mut(connection.0) {
            closing.close(timeout, &mut self.core);
            self.serve_unless_corked(connection);
        }
    }

    /// Closes every listener and connection, and runs until the connections have ended, for about `timeout` at
    /// most. Events go to `handler`, and a stop is ignored.
    pub fn shutdown(
        mut self,
        timeout: Duration,
        mut handler: impl FnMut(&mut Self, Event) -> Result<()>,
    ) -> Result<()> {
        self.manager.stop_listening();
        while !self.connections.is_empty() {
            for connection in self.connections().collect::<Vec<_>>() {
                self.close(connection, timeout);
            }
            self.run_once(Duration::MAX, &mut handler)?;
        }
        self.run_once(Duration::ZERO, handler).map(drop)
    }

    fn has_room_for_connection(&self) -> Result<()> {
        let limit = self.core.options.max_connections;
        if self.connections.len() < limit as usize {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::Exhausted,
            format_args!("the context has its limit of {limit} connections"),
        ))
    }
}

fn pin_to(cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    let pinned = set.set(cpu).and_then(|()| sched_setaffinity(Pid::from_raw(0), &set));
    pinned.map_err(|cause| Error::invalid(format_args!("cannot pin the thread to CPU {cpu}: {cause}")))
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context({} connections on {})", self.connections.len(), self.core.device.name())
    }
}
