//! The crate's error.

use std::fmt::{self, Display};
use std::io;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use crate::{Status, mlx5, uverbs};

/// The result of everything but posting.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// There is no such device, port or GID.
    NotFound,
    /// The device or its driver cannot do this.
    Unsupported,
    /// An argument is out of range, or does not fit the object's state.
    InvalidInput,
    /// A descriptor is damaged, foreign, or too new.
    InvalidData,
    /// A queue, the device or the process has run out of something.
    Exhausted,
    /// The port is down.
    PortDown,
    /// A wait has timed out.
    TimedOut,
    /// Nothing listens at the address, or the peer's connection manager objects.
    Refused,
    /// The peer's program has turned the connection down; see [`Error::rejection`].
    Rejected,
    /// There is no way to the address.
    Unreachable,
    /// The connection has ended.
    Disconnected,
    /// Something else listens at the address.
    AddressInUse,
    /// The device has been removed.
    DeviceRemoved,
    /// A request has completed with this status.
    Completion(Status),
    /// The kernel has refused for another reason; see [`Error::errno`].
    System,
}

/// What happened, to which object, and what to check.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    errno: Option<i32>,
    message: String,
    rejection: Option<Box<[u8]>>,
}

impl Error {
    /// An error of this kind, for the layers built on this crate.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self(Box::new(Details { kind, errno: None, message: message.to_string(), rejection: None }))
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The kernel's error number, if the kernel refused.
    pub fn errno(&self) -> Option<i32> {
        self.0.errno
    }

    /// The private data with which the peer [rejected](crate::cm::Incoming::reject) the connection, padded with
    /// zeros.
    pub fn rejection(&self) -> Option<&[u8]> {
        self.0.rejection.as_deref()
    }

    pub(crate) fn rejected(data: &[u8]) -> Self {
        let mut error = Self::new(ErrorKind::Rejected, "the peer has rejected the connection");
        error.0.rejection = Some(data.into());
        error
    }

    /// Says what the error concerns, before what it says already.
    #[must_use]
    pub fn context(mut self, subject: impl Display) -> Self {
        self.0.message = format!("{subject}: {}", self.0.message);
        self
    }

    /// Says what to check, behind what the error says already.
    #[must_use]
    pub(crate) fn advice(mut self, advice: impl Display) -> Self {
        self.0.message = format!("{}; {advice}", self.0.message);
        self
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// Fails unless `value` is at most `limit`.
    pub(crate) fn check_limit(what: &str, value: impl Into<u64>, limit: impl Into<u64>) -> Result<()> {
        let (value, limit) = (value.into(), limit.into());
        if value <= limit {
            Ok(())
        } else {
            Err(Self::invalid(format_args!("{what} is {value}, but the limit is {limit}")))
        }
    }

    /// The kernel's refusal to pin `bytes`, which is nearly always the locked-memory limit.
    pub(crate) fn pinning(cause: uverbs::Error, bytes: usize) -> Self {
        let about_locking = matches!(cause.errno(), Some(libc::ENOMEM | libc::EPERM));
        match getrlimit(Resource::RLIMIT_MEMLOCK) {
            Ok((limit, _)) if about_locking && limit != RLIM_INFINITY => Self::from(cause).advice(format_args!(
                "it needs {bytes} bytes of locked memory, and this process may lock {limit} bytes for all its \
                 regions and rings; raise that with `ulimit -l`, `memlock` in limits.conf, or `LimitMEMLOCK=` in \
                 a systemd unit"
            )),
            _ => Self::from(cause).advice(format_args!("its size is {bytes} bytes")),
        }
    }

    fn from_io(cause: &io::Error, message: impl Display) -> Self {
        let kind = match (cause.kind(), cause.raw_os_error()) {
            (io::ErrorKind::OutOfMemory, _) | (_, Some(libc::EMFILE | libc::ENFILE)) => ErrorKind::Exhausted,
            (io::ErrorKind::Unsupported, _) | (_, Some(libc::EPROTONOSUPPORT)) => ErrorKind::Unsupported,
            (io::ErrorKind::InvalidInput, _) => ErrorKind::InvalidInput,
            (io::ErrorKind::NotFound, _) => ErrorKind::NotFound,
            (io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock, _) => ErrorKind::TimedOut,
            _ => ErrorKind::System,
        };
        let mut error = Self::new(kind, message);
        error.0.errno = cause.raw_os_error();
        error
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

/// Shows the message too, since this is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{:?}]", self.0.message, self.0.kind)
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::from_io(&error, &error)
    }
}

impl From<uverbs::Error> for Error {
    fn from(error: uverbs::Error) -> Self {
        match error.is_removal() {
            true => Self::new(ErrorKind::DeviceRemoved, error),
            false => Self::from_io(error.cause(), &error),
        }
    }
}

impl From<mlx5::Error> for Error {
    fn from(error: mlx5::Error) -> Self {
        match error {
            mlx5::Error::Kernel(cause) => cause.into(),
            mlx5::Error::Ring { bytes, cause } => Self::pinning(cause, bytes),
            mlx5::Error::Unsupported(_) => Self::new(ErrorKind::Unsupported, error),
            _ => Self::invalid(error),
        }
    }
}
