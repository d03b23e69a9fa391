//! A connection whose tasks are futures.

use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use super::Reactor;
use super::state::{State, Topic, Waiter};
use crate::cm::Link;
use crate::task::ConnectionId;
use crate::{Completion, Endpoint, Error, PostError, Request, Result, Sink, Source};

/// A connection of a [`Reactor`], which any number of futures may use at once. Dropping it disconnects, and
/// flushes its tasks.
#[derive(Debug)]
pub struct Connection {
    reactor: Reactor,
    id: ConnectionId,
    introduction: Option<Introduction>,
}

/// What the connection manager says of the peer, which stays known after the connection has closed.
#[derive(Debug, Clone)]
pub(super) struct Introduction {
    peer: SocketAddr,
    data: Vec<u8>,
}

impl Introduction {
    pub(super) fn of(link: &Link) -> Self {
        Self { peer: link.peer_addr(), data: link.private_data() }
    }
}

impl Connection {
    pub(super) fn new(reactor: &Reactor, id: ConnectionId) -> Self {
        Self { reactor: reactor.clone(), id, introduction: None }
    }

    /// A connection that has come up counts, even if it has closed since: it may have left messages.
    pub(super) async fn established(mut self) -> Result<Self> {
        let id = self.id;
        let check = |state: &mut State| {
            let inbox = state.inbox(id);
            inbox.introduction.take().map(Ok).or_else(|| inbox.ended(id).map(Err))
        };
        self.introduction = Some(self.reactor.0.until(Topic::Standing(id), check).await?);
        Ok(self)
    }

    /// The id by which a [shared receive](Reactor::received) names it.
    pub fn id(&self) -> ConnectionId {
        self.id
    }

    /// The peer's address and port, if it was made by address.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.introduction.as_ref().map(|introduction| introduction.peer)
    }

    /// What the peer sent with its request or its acceptance, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        self.introduction.as_ref().map_or(&[], |introduction| &introduction.data)
    }

    /// Connects an [exported](Reactor::export) end to the peer's.
    pub fn connect_exported(&self, peer: &Endpoint) -> Result<()> {
        self.reactor.0.with(|state| state.engine.connect_exported(self.id, peer))
    }

    /// Submits a task now. A refusal, such as a full queue, gives the buffer back.
    pub fn submit<P: Source>(&self, request: Request<P>) -> Result<Task, PostError<P>> {
        self.reactor.0.with(|state| self.submit_to(state, request))
    }

    /// Waits for room, submits a task, and waits for its end. A task that fails is still `Ok` here, since its
    /// [`Completion`] has the buffer.
    pub async fn run<P: Source>(&self, request: Request<P>) -> Result<Completion> {
        let (id, mut request) = (self.id, Some(request));
        let submit = move |state: &mut State| match state.engine.send_room(id) {
            Some(0) => None,
            _ => Some(match state.inbox(id).ended(id) {
                Some(error) => Err(error),
                None => self.submit_to(state, request.take()?).map_err(Error::from),
            }),
        };
        self.reactor.0.until(Topic::Room(id), submit).await?.await
    }

    /// Posts a receive, whose end [`received`](Self::received) reports.
    pub fn post_receive<P: Sink>(&self, id: u64, into: P) -> Result<(), PostError<P>> {
        self.reactor.0.with(|state| state.engine.post_receive(self.id, id, into))
    }

    /// The next receive to end, or an error once the connection has closed and none is left. Dropping the future
    /// loses no message.
    pub async fn received(&self) -> Result<Completion> {
        let check = |state: &mut State| {
            let inbox = state.inbox(self.id);
            inbox.messages.pop_front().map(Ok).or_else(|| inbox.ended(self.id).map(Err))
        };
        self.reactor.0.until(Topic::Message(self.id), check).await
    }

    /// Waits until the connection has closed. There is an error unless one of the two sides chose to.
    pub async fn closed(&self) -> Result<()> {
        let check = |state: &mut State| {
            Some(state.inbox(self.id).end.as_ref()?.as_ref().copied().map_err(Error::clone))
        };
        self.reactor.0.until(Topic::Standing(self.id), check).await
    }

    /// Closes it now. Tasks and receives that have not completed end as [flushed](crate::Status::Flushed).
    pub fn disconnect(&self) {
        self.reactor.0.with(|state| state.disconnect(self.id));
    }

    fn submit_to<P: Source>(&self, state: &mut State, request: Request<P>) -> Result<Task, PostError<P>> {
        state.engine.submit(self.id, request)?;
        let inbox = state.inbox(self.id);
        let serial = inbox.submitted;
        inbox.submitted += 1;
        inbox.tasks.insert(serial, None);
        let waiter = Waiter::new(Topic::Task(self.id, serial));
        Ok(Task { reactor: self.reactor.clone(), connection: self.id, serial, waiter })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.reactor.0.with(|state| {
            state.disconnect(self.id);
            state.inbox(self.id).is_abandoned = true;
            state.forget_if_unused(self.id);
        });
    }
}

/// The end of a submitted task, with its buffer. It is an error only if the device or the reactor has been lost.
///
/// Dropping it does not cancel the task: the buffer is freed when the device has finished with it.
#[derive(Debug)]
#[must_use = "the task runs anyway, but its outcome and its buffer are dropped"]
pub struct Task {
    reactor: Reactor,
    connection: ConnectionId,
    serial: u64,
    waiter: Waiter,
}

impl Future for Task {
    type Output = Result<Completion>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { reactor, connection, serial, waiter } = self.get_mut();
        waiter.poll(&reactor.0, context, |state| {
            let inbox = state.inbox(*connection);
            inbox
                .tasks
                .get_mut(serial)
                .and_then(Option::take)
                .map(Ok)
                .or_else(|| inbox.ended(*connection).map(Err))
        })
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        drop(self.reactor.0.with(|state| {
            let unclaimed = state.inbox(self.connection).tasks.remove(&self.serial);
            state.forget_if_unused(self.connection);
            (unclaimed, self.waiter.leave(state))
        }));
    }
}
