//! Why a request was not posted.

use std::fmt;

use crate::{Error, ErrorKind, Operation, QpState, Transport};

/// Why a request was not posted. The queue is unchanged, and stays usable.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The queue is full. Its last request is signalled, so polling will make room.
    #[error("the queue holds its limit of {depth} requests; poll its completion queue to make room")]
    #[non_exhaustive]
    Full {
        /// The queue's depth.
        depth: u32,
    },
    /// The list has too many buffers.
    #[error("the request has {given} buffers, but the queue pair was created for at most {limit}")]
    #[non_exhaustive]
    TooManySegments {
        /// How many it has.
        given: usize,
        /// How many the queue takes.
        limit: u32,
    },
    /// The data is too long to travel inline.
    #[error(
        "{given} bytes cannot travel inline, since the queue pair's limit is {limit}; post a registered buffer"
    )]
    #[non_exhaustive]
    InlineTooLong {
        /// Its length in bytes.
        given: usize,
        /// The queue pair's inline size.
        limit: u32,
    },
    /// The data is too long for one request.
    #[error("the request has {given} bytes, but one request carries at most {limit}")]
    #[non_exhaustive]
    TooLong {
        /// Its length in bytes.
        given: usize,
        /// The longest that a WQE can state, or the MTU of a datagram.
        limit: u32,
    },
    /// The data is longer than the remote buffer.
    #[error("{given} bytes do not fit a remote buffer of {limit}")]
    #[non_exhaustive]
    RemoteTooShort {
        /// Its length in bytes.
        given: usize,
        /// The remote buffer's length in bytes.
        limit: u64,
    },
    /// An atomic's buffer is not 8 bytes long, or its remote address is not aligned to 8.
    #[error("an atomic needs a buffer of 8 bytes and an aligned address, not {len} bytes and {address:#x}")]
    #[non_exhaustive]
    BadAtomic {
        /// The local buffer's length in bytes.
        len: usize,
        /// The remote address.
        address: u64,
    },
    /// An atomic's list has more than one buffer.
    #[error("an atomic needs its 8 bytes in one buffer")]
    SplitAtomic,
    /// The device has no atomics.
    #[error("the device has no atomics")]
    NoAtomics,
    /// The device would write a buffer that is shared.
    #[error("the list holds a shared buffer, which the device may not write")]
    ReadOnly,
    /// The queue [scatters to CQEs](crate::QpOptions::scatter_to_cqe), and the CPU cannot copy into this memory.
    #[error("the queue scatters small messages to CQEs, so it cannot fill device memory or a raw segment")]
    NotCopyable,
    /// The [device memory](crate::DeviceBuffer) is registered in another domain, or on another device.
    #[error(
        "the device memory is registered on another device or domain; move it with `DeviceBuffer::move_to`"
    )]
    ForeignMemory,
    /// The transport does not have this operation.
    #[error("a {transport} queue pair has no {operation}")]
    #[non_exhaustive]
    NotOnTransport {
        /// The queue pair's transport.
        transport: Transport,
        /// What was asked of it.
        operation: Operation,
    },
    /// The address handle was made for another transport, domain or port.
    #[error("the address handle was made for a queue pair of another transport, domain or port")]
    ForeignAddress,
    /// The window cannot be bound or invalidated.
    #[error("{reason}")]
    #[non_exhaustive]
    Window {
        /// Why not.
        reason: &'static str,
    },
    /// The queue pair is not connected.
    #[error("the queue pair is in state {state}; connect it first")]
    #[non_exhaustive]
    NotReady {
        /// Its state.
        state: QpState,
    },
    /// The [engine](crate::task::Engine) has no such connection any more.
    #[error("the connection is closed")]
    Closed,
    /// A DC target takes no tasks, and a DC initiator no receives.
    #[error("a DC connection has tasks only at its initiator, and only shared receives at its target")]
    WrongEnd,
    /// The [engine](crate::task::Engine) has no shared receive queue.
    #[error("the engine has no shared receives; set `EngineOptions::shared_receives`")]
    NoSharedReceives,
    /// The caller is a forked child of the process that made the queue pair.
    #[error("the queue pair was created before this process forked")]
    Forked,
}

impl Refusal {
    pub(crate) const fn window(reason: &'static str) -> Self {
        Self::Window { reason }
    }
}

/// A [`Refusal`], together with the buffer that was not posted.
pub struct PostError<P> {
    refusal: Refusal,
    payload: P,
}

impl<P> PostError<P> {
    #[inline(always)]
    pub(crate) fn new(refusal: Refusal, payload: P) -> Self {
        Self { refusal, payload }
    }

    /// Why the request was not posted.
    #[inline]
    pub fn refusal(&self) -> Refusal {
        self.refusal
    }

    /// Whether polling and trying again will help.
    #[inline]
    pub fn is_full(&self) -> bool {
        matches!(self.refusal, Refusal::Full { .. })
    }

    /// Takes the buffer back.
    #[inline]
    pub fn into_payload(self) -> P {
        self.payload
    }
}

impl<P> fmt::Display for PostError<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.refusal.fmt(f)
    }
}

impl<P> fmt::Debug for PostError<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{:?}]", self.refusal, self.refusal)
    }
}

impl<P> std::error::Error for PostError<P> {}

impl<P> From<PostError<P>> for Error {
    #[inline]
    fn from(error: PostError<P>) -> Self {
        error.refusal.into()
    }
}

impl From<Refusal> for Error {
    #[cold]
    fn from(refusal: Refusal) -> Self {
        let kind = match refusal {
            Refusal::Full { .. } => ErrorKind::Exhausted,
            Refusal::NoAtomics | Refusal::NotOnTransport { .. } => ErrorKind::Unsupported,
            Refusal::Closed => ErrorKind::Disconnected,
            _ => ErrorKind::InvalidInput,
        };
        Self::new(kind, refusal).context("cannot post")
    }
}
