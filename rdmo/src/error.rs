//! The crate's error, whose kinds also travel between the roles.

use std::fmt::{self, Display};

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

bareverbs::uverbs::coded_enums! {
    /// What kind of thing went wrong. The codes are those on the wire, where 0 is success.
    ErrorKind {
        /// A message or an argument is malformed or too large.
        InvalidInput = 1 "invalid input",
        /// There is no such client, receive queue or region.
        NotFound = 2 "not found",
        /// The connection has a client already.
        AlreadyExists = 3 "already exists",
        /// Another target has that client id, or the ticket has been used.
        InUse = 4 "in use",
        /// A cursor or a range lies outside its region. A full log ends so.
        OutOfBounds = 5 "out of bounds",
        /// A limit has been reached.
        Exhausted = 6 "limit reached",
        /// The operation is unknown, or the memory is of a kind that cannot be used.
        Unsupported = 7 "unsupported",
        /// The peer speaks another version.
        UnsupportedVersion = 8 "unsupported version",
        /// The target has not admitted this initiator, or admits it no longer.
        NotAdmitted = 9 "not admitted",
        /// The peer has broken the protocol.
        Protocol = 10 "protocol violated",
        /// The connection has been lost.
        Disconnected = 11 "disconnected",
        /// The target has closed its connection, or has died.
        TargetGone = 12 "target gone",
        /// The worker has been told to stop.
        ShuttingDown = 13 "worker shutting down",
        /// A wait has timed out.
        TimedOut = 14 "timed out",
        /// The device, the kernel or the network has refused.
        System = 15 "system error",
    }
}

/// What happened, and to what.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    failed: Option<FailedOperations>,
}

/// The operations that a flush reports as failed. They have changed nothing, and all others have taken effect.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct FailedOperations {
    /// The number that `append` or `scatter` returned for the first of them.
    pub first: u64,
    /// How many have failed since the previous flush.
    pub count: u64,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self(Box::new(Details { kind, message: message.to_string(), failed: None }))
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Which operations failed, if this is a flush's report. The connection is then still usable.
    pub fn failed_operations(&self) -> Option<FailedOperations> {
        self.0.failed
    }

    pub(crate) fn with_failed_operations(mut self, failed: FailedOperations) -> Self {
        self.0.failed = Some(failed);
        self
    }

    pub(crate) fn context(mut self, subject: impl Display) -> Self {
        self.0.message = format!("{subject}: {}", self.0.message);
        self
    }

    pub(crate) fn message(&self) -> &str {
        &self.0.message
    }
}

/// An [`Error`] of the named kind, with a formatted message.
macro_rules! error {
    ($kind:ident, $($message:tt)*) => {
        $crate::Error::new($crate::ErrorKind::$kind, format_args!($($message)*))
    };
}
pub(crate) use error;

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.failed {
            Some(FailedOperations { first, count: 1 }) => write!(f, "operation {first} failed: ")?,
            Some(FailedOperations { first, count }) => {
                write!(f, "{count} operations failed, first operation {first}: ")?
            }
            None => {}
        }
        f.write_str(&self.0.message)
    }
}

/// Shows the message too, since this is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} [{:?}]", self.0.kind)
    }
}

impl std::error::Error for Error {}

impl From<bareverbs::Error> for Error {
    #[cold]
    fn from(cause: bareverbs::Error) -> Self {
        let kind = match cause.kind() {
            bareverbs::ErrorKind::TimedOut => ErrorKind::TimedOut,
            bareverbs::ErrorKind::Exhausted => ErrorKind::Exhausted,
            bareverbs::ErrorKind::InvalidInput | bareverbs::ErrorKind::InvalidData => ErrorKind::InvalidInput,
            _ => ErrorKind::System,
        };
        Self::new(kind, cause)
    }
}
