//! The reactor, and how it makes connections.

use std::collections::VecDeque;
use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use super::Connection;
use super::driver::Driver;
use super::state::{Shared, Topic};
use crate::cm::{Incoming, Link};
use crate::task::{ConnectionId, Engine};
use crate::{Completion, Destination, Device, Endpoint, Error, ErrorKind, PostError, Result, Sink};

/// An [`Engine`] that futures share. It lives until its last clone, listener, connection and task has gone.
#[derive(Clone)]
pub struct Reactor(
    pub(super) Arc<Shared>,
    // Dropped second. That joins the thread, which may hold the engine's last reference for a moment.
    #[expect(dead_code, reason = "held for its destructor")] Arc<Driver>,
);

impl Reactor {
    /// Starts a thread that wakes the futures, which then run on any executor.
    pub fn with_thread(engine: Engine) -> Result<Self> {
        Self::start(engine, Driver::thread)
    }

    /// Spawns a task on the current Tokio runtime that wakes the futures, so no thread is added.
    ///
    /// # Panics
    /// If the runtime was built without its I/O driver.
    #[cfg(feature = "tokio")]
    pub fn on_tokio(engine: Engine) -> Result<Self> {
        Self::start(engine, Driver::tokio)
    }

    fn start(engine: Engine, driver: fn(&Arc<Shared>) -> Result<Driver>) -> Result<Self> {
        if engine.connections().next().is_some() {
            return Err(Error::invalid("a reactor needs an engine that has no connections yet"));
        }
        let shared = Arc::new(Shared::new(engine));
        let driver = driver(&shared)?;
        Ok(Self(shared, Arc::new(driver)))
    }

    /// The device and domain of its connections.
    pub fn device(&self) -> Device {
        self.0.with(|state| state.engine.device().clone())
    }

    /// Listens at `address`, until the listener is dropped.
    pub fn listen(&self, address: impl ToSocketAddrs) -> Result<Listener> {
        let addresses = crate::cm::look_up(address)?;
        self.0.with(|state| {
            let link = state.engine.listen(&addresses[..])?;
            state.requests.insert(link.local_addr(), VecDeque::new());
            Ok(Listener { reactor: self.clone(), link })
        })
    }

    /// Connects to `address`, and sends `data` with the request. It begins at once, not at the first poll.
    ///
    /// Looking a host name up blocks this call; on a runtime, use its resolver and pass the addresses.
    pub fn connect<A: ToSocketAddrs>(
        &self,
        address: A,
        data: &[u8],
    ) -> impl Future<Output = Result<Connection>> + Send + use<A> {
        let begun = crate::cm::look_up(address)
            .and_then(|addresses| self.add(|engine| engine.connect(&addresses[..], data)));
        async { begun?.established().await }
    }

    /// Accepts a client, and answers with `data`. It begins at once, not at the first poll.
    pub fn accept(
        &self,
        incoming: Incoming,
        data: &[u8],
    ) -> impl Future<Output = Result<Connection>> + Send + use<> {
        let begun = self.add(|engine| engine.accept(incoming, data));
        async { begun?.established().await }
    }

    /// Makes one end of a connection, for [`Connection::connect_exported`].
    pub fn export(&self) -> Result<(Connection, Endpoint)> {
        self.add_with(Engine::export)
    }

    /// Makes a DC target, as [`Engine::export_dc`] does.
    pub fn export_dc(&self) -> Result<(Connection, Destination)> {
        self.add_with(Engine::export_dc)
    }

    /// Makes a connection to a peer's DC target.
    pub fn connect_dc(&self, target: &Destination) -> Result<Connection> {
        self.add(|engine| engine.connect_dc(target))
    }

    /// Posts a receive for the next message on any connection, if the engine has
    /// [shared receives](crate::task::EngineOptions::shared_receives).
    pub fn post_shared_receive<P: Sink>(&self, id: u64, into: P) -> Result<(), PostError<P>> {
        self.0.with(|state| state.engine.post_shared_receive(id, into))
    }

    /// The next shared receive to end, and the connection that used it. Dropping the future loses no message.
    pub async fn received(&self) -> Result<(ConnectionId, Completion)> {
        let unshared = || Err(crate::Refusal::NoSharedReceives.into());
        self.0
            .until(Topic::SharedMessage, |state| match state.engine.options().shared_receives {
                Some(_) => state.shared_messages.pop_front().map(Ok),
                None => Some(unshared()),
            })
            .await
    }

    fn add(&self, make: impl FnOnce(&mut Engine) -> Result<ConnectionId>) -> Result<Connection> {
        self.add_with(|engine| Ok((make(engine)?, ()))).map(|(connection, ())| connection)
    }

    fn add_with<T>(
        &self,
        make: impl FnOnce(&mut Engine) -> Result<(ConnectionId, T)>,
    ) -> Result<(Connection, T)> {
        self.0.with(|state| {
            let (id, extra) = make(&mut state.engine)?;
            state.inbox(id);
            Ok((Connection::new(self, id), extra))
        })
    }
}

impl fmt::Debug for Reactor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reactor").field(&self.device().name()).finish()
    }
}

/// Takes connections at an address, until it is dropped.
#[derive(Debug)]
pub struct Listener {
    reactor: Reactor,
    link: Link,
}

impl Listener {
    /// The address and port that it listens at.
    pub fn local_addr(&self) -> SocketAddr {
        self.link.local_addr()
    }

    /// The next request, to [accept](Reactor::accept) or [reject](Incoming::reject). Dropping the future loses none.
    pub async fn incoming(&self) -> Result<Incoming> {
        let at = self.local_addr();
        self.reactor
            .0
            .until(Topic::Request(at), |state| {
                let request = state.requests.get_mut(&at).and_then(VecDeque::pop_front);
                request.map(Ok).or_else(|| state.take_listener_failure().map(Err))
            })
            .await
    }

    /// Accepts the next client. Those that leave or fall silent before they are connected are passed over.
    pub async fn accept(&self) -> Result<Connection> {
        loop {
            match self.reactor.accept(self.incoming().await?, &[]).await {
                Err(error) if matches!(error.kind(), ErrorKind::Disconnected | ErrorKind::TimedOut) => {}
                accepted => return accepted,
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        drop(self.reactor.0.with(|state| state.requests.remove(&self.link.local_addr())));
    }
}
