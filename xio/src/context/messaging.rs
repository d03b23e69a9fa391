//! Sending, responding, cancelling, and direct transfers.

use std::time::Duration;

use bareverbs::{ExposedBuffer, RemoteBuffer};

use crate::link::Task;
use crate::wire::Kind;
use crate::{
    Announcement, ConnectionId, Context, Error, ErrorKind, Event, Message, Responder, Response, Result,
    SendError,
};

impl Context {
    /// Sends a request, and returns its serial number. [`Event::Response`] or [`Event::Failed`] follows, once.
    ///
    /// A refusal gives the message back now, and nothing follows.
    #[inline]
    pub fn request(
        &mut self,
        connection: ConnectionId,
        message: impl Into<Message>,
    ) -> Result<u64, SendError> {
        self.submit(connection, Kind::Request, message.into())
    }

    /// Sends a one-way message, and returns its serial number. It keeps its order among requests.
    /// [`Event::Failed`] follows unless the peer is known to have it.
    #[inline]
    pub fn send(&mut self, connection: ConnectionId, message: impl Into<Message>) -> Result<u64, SendError> {
        self.submit(connection, Kind::OneWay, message.into())
    }

    fn submit(&mut self, id: ConnectionId, kind: Kind, message: Message) -> Result<u64, SendError> {
        let Some(connection) = self.connections.get_mut(id.0) else {
            return Err(SendError::new(ErrorKind::Closed, message));
        };
        let link = connection.live_link().filter(|_| !self.is_corked).map(|key| &mut self.links[key]);
        let serial = connection.submit(kind, message, link, &mut self.core)?;
        self.serve_unless_corked(id);
        Ok(serial)
    }

    /// Sends a request, and runs the loop until its response has come, for at most `timeout`. All other events
    /// wait, and so does a stop.
    pub fn call(
        &mut self,
        connection: ConnectionId,
        message: impl Into<Message>,
        timeout: Duration,
    ) -> Result<Response, SendError> {
        let mut seen = self.core.events.len();
        let ours = (connection, self.request(connection, message.into().with_timeout(timeout))?);
        let is_outcome = |event: &Event| match event {
            Event::Response(response) => (response.connection(), response.serial()) == ours,
            Event::Failed { connection, serial, is_response: false, .. } => (*connection, *serial) == ours,
            _ => false,
        };
        loop {
            self.advance(None, seen, false).map_err(|error| SendError { error, message: None })?;
            let found = self.core.events.range(seen..).position(is_outcome);
            match found.and_then(|index| self.core.events.remove(seen + index)) {
                Some(Event::Response(response)) => {
                    self.flush();
                    return Ok(response);
                }
                Some(Event::Failed { error, .. }) => {
                    self.flush();
                    return Err(error);
                }
                _ => seen = self.core.events.len(),
            }
        }
    }

    /// Answers a [`Request`](crate::Request), or its [`Responder`]. There is always room for that.
    ///
    /// It is refused only if the message is too large, or the request is another context's; the request then fails
    /// as [`Unanswered`](ErrorKind::Unanswered). If the connection has ended, the message comes back in
    /// [`Event::Failed`], so a client that leaves cannot make a handler fail.
    #[inline]
    pub fn respond(
        &mut self,
        to: impl Into<Responder>,
        message: impl Into<Message>,
    ) -> Result<(), SendError> {
        self.submit_response(to.into(), message.into())
    }

    fn submit_response(&mut self, mut to: Responder, message: Message) -> Result<(), SendError> {
        let id = to.connection();
        if !to.ledger.is_on(&self.agenda) {
            return Err(SendError::new(Error::invalid("the request came to another context"), message));
        }
        match self.connections.get_mut(id.0) {
            Some(connection) => {
                let link = connection.live_link().filter(|_| !self.is_corked).map(|key| &mut self.links[key]);
                connection.submit_response(to.serial, message, link, &self.core)?;
            }
            None => self.core.fail(id, to.serial, true, SendError::new(ErrorKind::Closed, message)),
        }
        to.answered = true;
        self.serve_unless_corked(id);
        Ok(())
    }

    /// Ends a request with no response. It fails at the peer as [`Cancelled`](ErrorKind::Cancelled).
    pub fn respond_cancelled(&mut self, to: impl Into<Responder>) {
        let mut to = to.into();
        if let Some(connection) =
            self.connections.get_mut(to.connection().0).filter(|_| to.ledger.is_on(&self.agenda))
        {
            connection.submit_reply(Kind::Cancelled, to.serial);
            to.answered = true;
            self.serve_unless_corked(to.connection());
        }
    }

    /// Withdraws a message that has not gone out, or asks the peer to give a request up. Returns false if there is
    /// no such message, or it is past cancelling.
    ///
    /// A request still has exactly one outcome: it fails as [`Cancelled`](ErrorKind::Cancelled), or the peer
    /// responds all the same.
    pub fn cancel(&mut self, connection: ConnectionId, serial: u64) -> bool {
        let found =
            self.connections.get_mut(connection.0).is_some_and(|found| found.cancel(serial, &mut self.core));
        self.serve_unless_corked(connection);
        found
    }

    /// Runs `fill`, and then sends all that it has submitted, packed into as few sends as possible. Each message
    /// is taken or refused by itself.
    #[inline]
    pub fn batch<T>(&mut self, fill: impl FnOnce(&mut Self) -> T) -> T {
        let was_corked = std::mem::replace(&mut self.is_corked, true);
        let result = fill(self);
        self.is_corked = was_corked;
        if !was_corked {
            self.flush();
        }
        result
    }

    /// Has `supplier` asked for the buffers of each large message before it is read, unless it is a response whose
    /// request [gave some](Message::with_response_buffer). A message that a lost link cut short is announced again.
    pub fn supply_buffers(&mut self, supplier: impl FnMut(&mut Announcement<'_>) + 'static) {
        self.core.supplier = Some(Box::new(supplier));
    }

    /// Looks up what the peer of `connection` needs to [read](Self::read) or [write](Self::write) `memory`, which
    /// is registered for it if need be. Send it as a [`Descriptor`](bareverbs::Descriptor).
    ///
    /// The key outlasts a reconnect, unless the context works without windows: then look it up again.
    pub fn remote_key(
        &mut self,
        connection: ConnectionId,
        memory: &mut ExposedBuffer,
    ) -> Result<RemoteBuffer> {
        memory.move_to(self.links[self.link_of(connection)?].qp.device())?;
        Ok(memory.remote())
    }

    /// Fills the entries of `into` from the peer's memory, with no event there. [`Event::Transferred`] or
    /// [`Event::Failed`] follows. Messages that are sent meanwhile may overtake it.
    pub fn read(
        &mut self,
        connection: ConnectionId,
        into: impl Into<Message>,
        from: &[RemoteBuffer],
    ) -> Result<u64, SendError> {
        self.transfer(connection, Task::Read, into.into(), from)
    }

    /// Writes the entries of `from` to the peer's memory; otherwise as [`read`](Self::read).
    pub fn write(
        &mut self,
        connection: ConnectionId,
        from: impl Into<Message>,
        to: &[RemoteBuffer],
    ) -> Result<u64, SendError> {
        self.transfer(connection, Task::Write, from.into(), to)
    }

    fn transfer(
        &mut self,
        id: ConnectionId,
        task: fn(u64) -> Task,
        message: Message,
        remotes: &[RemoteBuffer],
    ) -> Result<u64, SendError> {
        let link = match self.link_of(id) {
            Ok(key) => &mut self.links[key],
            Err(error) => return Err(SendError::new(error, message)),
        };
        let serial = self.connections[id.0].submit_direct(task, message, remotes, link, &mut self.core)?;
        self.serve_unless_corked(id);
        Ok(serial)
    }

    fn link_of(&self, id: ConnectionId) -> Result<crate::link::LinkKey> {
        let connection = self.connections.get(id.0).ok_or(ErrorKind::Closed)?;
        let link = connection.live_link();
        link.ok_or_else(|| Error::new(ErrorKind::Disconnected, "the connection has no link at the moment"))
    }
}
