//! What can go wrong, and the error that hands a message back.

use std::fmt::{self, Display};
use std::sync::Arc;

use crate::Message;

/// The result of everything but sending.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or an option is out of range, or does not fit the object's state.
    InvalidInput,
    /// The send queue is full. [`Event::Writable`](crate::Event::Writable) follows when it has room.
    Full,
    /// The message is larger than this side or the peer allows.
    TooLarge,
    /// Memory, a pool or the connection limit has run out.
    Exhausted,
    /// Nobody listens there, or the listener cannot take this connection.
    Refused,
    /// The server's application has rejected the session; see [`Error::rejection`].
    Rejected,
    /// The link was lost. A request that fails so may have been handled.
    Disconnected,
    /// The peer no longer knows the connection, as after a restart. A request that fails so may have been
    /// handled.
    PeerRestarted,
    /// The connection is closing or closed.
    Closed,
    /// A deadline has passed, or keepalive went unanswered.
    TimedOut,
    /// The request was cancelled, and has no response.
    Cancelled,
    /// The peer's application dropped the request, or its response could not be sent.
    Unanswered,
    /// One side has broken the protocol.
    Protocol,
    /// The device or the kernel has failed.
    System,
}

/// What happened, and to which connection.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    /// Absent where the kind says it all, so that back-pressure does not allocate.
    details: Option<Arc<Details>>,
}

struct Details {
    message: String,
    rejection: Option<Vec<u8>>,
}

impl Error {
    /// An error of this kind, as a handler may return to end [`Context::run`](crate::Context::run).
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, details: Some(Arc::new(Details { message: message.to_string(), rejection: None })) }
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The private data with which the server rejected the session, if it did.
    pub fn rejection(&self) -> Option<&[u8]> {
        self.details.as_ref()?.rejection.as_deref()
    }

    pub(crate) fn rejected(by: impl Display, private_data: &[u8]) -> Self {
        let message = format!("{by} has rejected the session");
        let details = Details { message, rejection: Some(private_data.to_vec()) };
        Self { kind: ErrorKind::Rejected, details: Some(Arc::new(details)) }
    }

    #[cold]
    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    #[cold]
    pub(crate) fn protocol(message: impl Display) -> Self {
        Self::new(ErrorKind::Protocol, message)
    }

    #[cold]
    pub(crate) fn unposted(refusal: bareverbs::Refusal) -> Self {
        Self::new(ErrorKind::System, format_args!("cannot post: {refusal}"))
    }

    /// Says what the error concerns, before what it says already.
    pub(crate) fn context(&self, subject: impl Display) -> Self {
        let rejection = self.rejection().map(<[u8]>::to_vec);
        let details = Details { message: format!("{subject}: {self}"), rejection };
        Self { kind: self.kind, details: Some(Arc::new(details)) }
    }

    /// Whether a new link might fare better.
    pub(crate) fn is_transient(&self) -> bool {
        matches!(self.kind, ErrorKind::Disconnected | ErrorKind::TimedOut | ErrorKind::Refused)
    }
}

/// Fails unless the option or argument called `what` lies in `range`.
pub(crate) fn check_range<T: PartialOrd + fmt::Debug>(
    what: &str,
    value: T,
    range: std::ops::RangeInclusive<T>,
) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let (least, most) = range.into_inner();
    Err(Error::invalid(format_args!("{what} is {value:?}, but must be from {least:?} to {most:?}")))
}

impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        Self { kind, details: None }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match (&self.details, self.kind) {
            (Some(details), _) => &details.message,
            (None, ErrorKind::Full) => "the send queue is full; run the context until it reports room",
            (None, ErrorKind::Closed) => "the connection is closing or closed",
            (None, ErrorKind::TimedOut) => "the message's deadline has passed",
            (None, ErrorKind::Cancelled) => "the message was cancelled",
            (None, ErrorKind::Unanswered) => "the peer dropped the request, or could not send its response",
            (None, kind) => return write!(f, "{kind:?}"),
        })
    }
}

/// Shows the message too, since this is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} [{:?}]", self.kind)
    }
}

impl std::error::Error for Error {}

impl From<bareverbs::Error> for Error {
    #[cold]
    fn from(error: bareverbs::Error) -> Self {
        use bareverbs::{ErrorKind as Cause, Status};
        let kind = match error.kind() {
            Cause::InvalidInput | Cause::NotFound | Cause::AddressInUse => ErrorKind::InvalidInput,
            Cause::Exhausted => ErrorKind::Exhausted,
            Cause::TimedOut => ErrorKind::TimedOut,
            Cause::Refused | Cause::Rejected | Cause::Unreachable => ErrorKind::Refused,
            // These would only happen again on a new link.
            Cause::Completion(Status::LocalProtection | Status::LocalOperation | Status::WindowBind) => {
                ErrorKind::System
            }
            Cause::Completion(Status::LocalLength) => ErrorKind::Protocol,
            Cause::Completion(_) | Cause::Disconnected | Cause::PortDown => ErrorKind::Disconnected,
            _ => ErrorKind::System,
        };
        Self::new(kind, error)
    }
}

impl<P> From<bareverbs::PostError<P>> for Error {
    #[cold]
    fn from(error: bareverbs::PostError<P>) -> Self {
        Self::unposted(error.refusal())
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(ErrorKind::System, error)
    }
}

/// An [`Error`], together with the message that it concerns.
pub struct SendError {
    pub(crate) error: Error,
    pub(crate) message: Option<Message>,
}

impl SendError {
    pub(crate) fn new(error: impl Into<Error>, message: Message) -> Self {
        Self { error: error.into(), message: Some(message) }
    }

    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind
    }

    /// Takes the message back.
    ///
    /// It is absent only if it was given up while the peer could still read its buffers. It then comes back in
    /// [`Event::Sent`](crate::Event::Sent), once the peer cannot.
    pub fn into_message(self) -> Option<Message> {
        self.message
    }
}

impl Display for SendError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(&self.error, f)
    }
}

impl fmt::Debug for SendError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl std::error::Error for SendError {}

impl From<SendError> for Error {
    fn from(error: SendError) -> Self {
        error.error
    }
}
