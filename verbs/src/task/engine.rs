//! An engine's creation, and the submission of tasks.

use std::collections::VecDeque;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use super::progress::Manager;
use super::roster::{Connection, Roster};
use super::{ConnectionId, EngineOptions, Event};
use crate::cm::Link;
use crate::{
    CompletionQueue, Device, Error, PostError, QueuePair, Refusal, Request, Result, SharedReceiveQueue, Sink,
    Source, SrqOptions,
};

/// Drives many connections from one thread. No call but [`wait`](Self::wait) and
/// [`shutdown`](Self::shutdown) blocks, except to look a host name up.
///
/// Dropping it closes its connections and frees the buffers of their tasks, without reporting them.
pub struct Engine {
    pub(super) roster: Roster,
    pub(super) shared_receives: Option<SharedReceiveQueue>,
    pub(super) cq: CompletionQueue,
    /// Events that come before anything in the completion queue.
    pub(super) ready: VecDeque<Event>,
    /// Opened at the first use of an address, so that a host needs no rdma_cm for descriptors.
    pub(super) manager: Option<Manager>,
    pub(super) epoll: Epoll,
    pub(super) options: EngineOptions,
    pub(super) device: Device,
}

impl Engine {
    /// Creates an engine with no connections.
    pub fn new(device: &Device, options: &EngineOptions) -> Result<Self> {
        let mut options = options.clone();
        if options.max_connections == 0 {
            return Err(Error::invalid("an engine needs room for at least one connection"));
        }
        let qp = &mut options.queue_pair;
        let own_receives = if options.shared_receives.is_some() { 0 } else { qp.receive_depth };
        let tasks = u64::from(options.max_connections)
            .saturating_mul(u64::from(qp.send_depth) + u64::from(own_receives))
            .saturating_add(options.shared_receives.unwrap_or(0).into());
        Error::check_limit("the number of tasks on all connections", tasks, device.limits().completions)
            .map_err(|error| error.advice("lower the queue pairs' depths, or share the receives"))?;
        let cq = device.completion_queue(tasks as u32)?;

        let shared = |depth| {
            device.shared_receive_queue(&cq, &SrqOptions::new().depth(depth).segments(qp.receive_segments))
        };
        let shared_receives = options.shared_receives.map(shared).transpose()?;
        qp.shared_receives = shared_receives.as_ref().map(|queue| queue.handle().clone());
        qp.receive_cq = None;

        let engine = Self {
            roster: Roster::new(options.max_connections),
            shared_receives,
            cq,
            ready: VecDeque::new(),
            manager: None,
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(std::io::Error::from)?,
            options,
            device: device.clone(),
        };
        engine.cq.fd().map_or(Ok(()), |fd| engine.watch(fd))?;
        Ok(engine)
    }

    /// The device and domain of its connections.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Submits a send, a write, a read or an atomic. It is always signalled, and the tasks that one connection
    /// has been given this way complete in their order.
    #[inline(always)]
    pub fn submit<P: Source>(
        &mut self,
        connection: ConnectionId,
        request: Request<P>,
    ) -> Result<(), PostError<P>> {
        let request = request.signalled(true);
        match self.roster.get_mut(connection) {
            Some(Connection::Reliable(qp, _)) => qp.post(request),
            Some(Connection::Initiator(dc)) => dc.0.post(&dc.1, request),
            Some(Connection::Target(_)) => Err(PostError::new(Refusal::WrongEnd, request.payload)),
            None => Err(PostError::new(Refusal::Closed, request.payload)),
        }
    }

    /// Submits a receive for the next message on one connection, which need not be up yet.
    #[inline(always)]
    pub fn post_receive<P: Sink>(
        &mut self,
        connection: ConnectionId,
        id: u64,
        into: P,
    ) -> Result<(), PostError<P>> {
        match self.roster.get_mut(connection) {
            Some(Connection::Reliable(qp, _)) => qp.post_receive(id, into),
            Some(_) => Err(PostError::new(Refusal::WrongEnd, into)),
            None => Err(PostError::new(Refusal::Closed, into)),
        }
    }

    /// Submits a receive for the next message on any connection of an engine with
    /// [shared receives](EngineOptions::shared_receives).
    #[inline(always)]
    pub fn post_shared_receive<P: Sink>(&mut self, id: u64, into: P) -> Result<(), PostError<P>> {
        match &mut self.shared_receives {
            Some(queue) => queue.post_receive(id, into),
            None => Err(PostError::new(Refusal::NoSharedReceives, into)),
        }
    }

    /// How many more tasks [`submit`](Self::submit) takes now, unless the connection is closed or is a DC
    /// target.
    pub fn send_room(&self, connection: ConnectionId) -> Option<u32> {
        match self.roster.get(connection)? {
            Connection::Reliable(qp, _) => Some(qp.send_room()),
            Connection::Initiator(dc) => Some(dc.0.send_room()),
            Connection::Target(_) => None,
        }
    }

    /// The connections that are up or being made.
    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.roster.ids()
    }

    /// The addresses and the private data of a connection that was made by address.
    pub fn link(&self, connection: ConnectionId) -> Option<&Link> {
        match self.roster.get(connection)? {
            Connection::Reliable(_, link) => link.as_ref(),
            _ => None,
        }
    }

    /// A reliable connection's queue pair, to query it.
    pub fn queue_pair(&self, connection: ConnectionId) -> Option<&QueuePair> {
        match self.roster.get(connection)? {
            Connection::Reliable(qp, _) => Some(qp),
            _ => None,
        }
    }

    pub(crate) fn options(&self) -> &EngineOptions {
        &self.options
    }

    /// Whether it holds events that its descriptor does not announce.
    pub(crate) fn has_ready_events(&self) -> bool {
        !self.ready.is_empty()
    }

    pub(super) fn watch(&self, fd: BorrowedFd<'_>) -> Result<()> {
        Ok(self.epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0)).map_err(std::io::Error::from)?)
    }
}

/// For an event loop of your own: call [`arm`](Engine::arm), [`poll`](Engine::poll) until there is no event, and
/// only then wait for this to be readable.
impl AsFd for Engine {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Engine({} connections on {})", self.connections().count(), self.device.name())
    }
}
