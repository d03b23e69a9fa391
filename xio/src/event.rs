//! What a context reports.

use crate::{
    ConnectionId, Error, Incoming, Interest, Message, Request, Response, SendError, Session, SessionRequest,
    TimerId, WatchId,
};

/// Something that has happened in a [`Context`](crate::Context). Any may be ignored.
///
/// Each request ends in exactly one `Response` or `Failed`, and each connection in exactly one `Closed`, which
/// follows all its other events.
#[derive(Debug)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum Event {
    /// The peer asks for a response.
    Request(Request),
    /// The peer has answered a request.
    Response(Response),
    /// The peer has sent a one-way message.
    Message(Incoming),
    /// The peer's application has been given the message with this serial number, which
    /// [asked](Message::with_receipt) for this.
    #[non_exhaustive]
    Receipt { connection: ConnectionId, serial: u64 },
    /// A message comes back, because it [asked](Message::with_notice) to, or because it could not when it
    /// [failed](SendError::into_message).
    #[non_exhaustive]
    Sent { connection: ConnectionId, message: Message },
    /// A direct [read](crate::Context::read) or [write](crate::Context::write) has completed.
    #[non_exhaustive]
    Transferred { connection: ConnectionId, message: Message },
    /// A message that was taken has failed, and comes back. For a response, `serial` is the peer's.
    #[non_exhaustive]
    Failed { connection: ConnectionId, serial: u64, is_response: bool, error: SendError },
    /// The peer no longer wants the response to its request with this serial number. If it is still unanswered,
    /// [agree](crate::Context::respond_cancelled), or respond all the same.
    #[non_exhaustive]
    CancelRequested { connection: ConnectionId, serial: u64 },
    /// A send queue that was [full](crate::ErrorKind::Full) has more room.
    Writable(ConnectionId),

    /// A client asks a server that [decides by itself](crate::Server::screening) for a session.
    SessionRequest(Box<SessionRequest>),
    /// A connection is up, on either side.
    Connected(ConnectionId),
    /// A connection has lost its link, and keeps its messages until it has a new one.
    #[non_exhaustive]
    Reconnecting { connection: ConnectionId, cause: Error },
    /// It has a new one.
    Reconnected(ConnectionId),
    /// A connection has ended: in good order, or with `error`. One that was refused or rejected ends so too.
    #[non_exhaustive]
    Closed { connection: ConnectionId, tag: u64, error: Option<Error> },
    /// The last connection of a session has ended, in this context.
    SessionEnded(Session),
    /// A listener has failed, or has turned away a client that never got as far as a connection.
    ListenerFailed(Error),

    /// A [timer](crate::Context::add_timer) has run out.
    Timer(TimerId),
    /// A [watched](crate::Context::watch) descriptor is ready.
    #[non_exhaustive]
    Ready { watch: WatchId, readiness: Interest },
    /// Another thread has called [`Handle::wake`](crate::Handle::wake), once or more.
    Woken,
}
