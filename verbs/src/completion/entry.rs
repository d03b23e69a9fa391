//! The outcome of one request.

use std::fmt;
use std::sync::Arc;

use bareverbs_mlx5::cqe::{Cqe, Opcode};
use bareverbs_mlx5::wqe::Wqe;

use crate::mlx5::{Be16, Be32, Be64};
use crate::work::{Owner, Record, Tracker};
use crate::{
    AnyBuffer, Buffer, Endpoint, Error, ErrorKind, Held, Result, Status, Timestamp, Transport, lock,
};

bareverbs_uverbs::coded_enums! {
    /// What a request did.
    Operation {
        Send = 0 "send",
        Write = 1 "write",
        Read = 2 "read",
        CompareSwap = 3 "compare-and-swap",
        FetchAdd = 4 "fetch-and-add",
        Bind = 5 "window bind",
        Invalidate = 6 "window invalidation",
        /// A receive that a send has filled, or that has failed.
        Receive = 16 "receive",
        /// A receive that the peer's write with immediate has used up. Its buffer is untouched.
        ReceiveWrite = 17 "receive of a write with immediate",
    }
}

/// The outcome of one request, and the buffer that it gives back. Dropping it drops the buffer.
#[must_use = "a completion may report a failure, and may hold a buffer"]
pub struct Completion {
    id: u64,
    buffer: Option<AnyBuffer>,
    failure: Option<Box<Failure>>,
    tag: u64,
    qp_number: u32,
    len: u32,
    immediate: u32,
    /// As its code: were it the enum, `Option` would keep its tag here, and every poll would test that.
    operation: u8,
    cqe_opcode: u8,
    // These stay as the device wrote them, so that a caller that does not look at them does not pay for them.
    timestamp: Be64,
    pub(crate) flags_and_source: Be32,
    pub(crate) source_lid: Be16,
}

struct Failure {
    status: Status,
    vendor_code: u8,
    owner: Arc<Owner>,
    peer: Option<Endpoint>,
    wqe: Option<Vec<u8>>,
}

impl Completion {
    /// A request that has succeeded, as `cqe` reports.
    #[inline(always)]
    pub(crate) fn succeeded(record: Record, tracker: &Tracker, cqe: &Cqe) -> Self {
        Self {
            id: record.id,
            buffer: record.buffer,
            failure: None,
            tag: tracker.tag,
            qp_number: tracker.qp_number,
            len: cqe.len.get(),
            immediate: cqe.immediate.get(),
            operation: record.operation.code(),
            cqe_opcode: cqe.opcode(),
            timestamp: cqe.timestamp,
            flags_and_source: cqe.flags_and_source,
            source_lid: cqe.source_lid,
        }
    }

    /// An unsignalled request that a later completion covers.
    pub(crate) fn covered(record: Record, tracker: &Tracker) -> Self {
        Self::succeeded(record, tracker, &Cqe::default())
    }

    pub(crate) fn failed(record: Record, tracker: &Tracker, status: Status, vendor_code: u8) -> Self {
        let failure = Failure {
            status,
            vendor_code,
            owner: Arc::clone(&tracker.owner),
            peer: *lock(&tracker.owner.peer),
            wqe: None,
        };
        Self { failure: Some(Box::new(failure)), ..Self::covered(record.settled(false), tracker) }
    }

    /// Attaches the bytes of a failed request's WQE.
    pub(super) fn with_wqe(mut self, wqe: Option<Vec<u8>>) -> Self {
        if let Some(failure) = &mut self.failure {
            failure.wqe = wqe;
        }
        self
    }

    /// The request's id.
    #[inline(always)]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The [tag](crate::QpOptions::tag) of its queue pair.
    #[inline(always)]
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// The number of its queue pair.
    #[inline(always)]
    pub fn qp_number(&self) -> u32 {
        self.qp_number
    }

    /// What the request did.
    #[inline(always)]
    pub fn operation(&self) -> Operation {
        if self.cqe_opcode == Opcode::ReceivedWriteWithImmediate.code() {
            Operation::ReceiveWrite
        } else {
            Operation::from_code(self.operation).unwrap_or(Operation::Send)
        }
    }

    /// Whether it comes from the receive queue.
    #[inline(always)]
    pub fn is_receive(&self) -> bool {
        self.operation == Operation::Receive.code()
    }

    /// How many bytes the peer sent, or wrote with an immediate. It is 0 for anything but a successful receive.
    #[inline(always)]
    pub fn received_len(&self) -> usize {
        if self.is_receive() { self.len as usize } else { 0 }
    }

    /// The number that the peer sent along, if any.
    #[inline(always)]
    pub fn immediate(&self) -> Option<u32> {
        let opcode = Opcode::from_code(self.cqe_opcode);
        matches!(opcode, Some(Opcode::ReceivedWithImmediate | Opcode::ReceivedWriteWithImmediate))
            .then_some(self.immediate)
    }

    /// The key of the [window](crate::Window) that the peer invalidated with its send, if it did.
    #[inline(always)]
    pub fn invalidated_key(&self) -> Option<u32> {
        (self.cqe_opcode == Opcode::ReceivedWithInvalidate.code()).then_some(self.immediate)
    }

    /// When the device completed the request, on a queue with [timestamps](crate::CqOptions::timestamps). A
    /// request that failed or was unsignalled has none.
    #[inline(always)]
    pub fn timestamp(&self) -> Option<Timestamp> {
        (self.timestamp != Be64::ZERO).then(|| Timestamp { ticks: self.timestamp.get() })
    }

    /// The WQE that an mlx5 device failed, unless it was a receive or only flushed. It prints field by field.
    pub fn wqe(&self) -> Option<Wqe<'_>> {
        let failure = self.failure.as_ref()?;
        Wqe::parse(failure.wqe.as_ref()?, failure.owner.transport.addressing()).ok()
    }

    /// Whether the request succeeded.
    #[inline(always)]
    pub fn is_ok(&self) -> bool {
        self.failure.is_none()
    }

    /// How the request ended.
    #[inline(always)]
    pub fn status(&self) -> Status {
        self.failure.as_ref().map_or(Status::Success, |failure| failure.status)
    }

    /// Fails, naming the operation, the peer and what to check, unless the request succeeded.
    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        match &self.failure {
            None => Ok(()),
            Some(failure) => Err(failure.describe(self.operation(), self.id)),
        }
    }

    /// As [`check`](Self::check), for chaining. The buffer of a failed request is dropped.
    #[inline(always)]
    pub fn into_result(self) -> Result<Self> {
        self.check()?;
        Ok(self)
    }

    /// Takes the [`Buffer`] that the request was posted with, if it was.
    #[inline(always)]
    pub fn take_buffer(&mut self) -> Option<Buffer> {
        self.take()
    }

    /// Takes what the request was posted with, if that was a `B`.
    #[inline(always)]
    pub fn take<B: Held>(&mut self) -> Option<B> {
        self.buffer.take_if(|buffer| buffer.is::<B>())?.downcast().ok()
    }

    /// Takes what the request was posted with, of whichever kind.
    #[inline(always)]
    pub fn take_any(&mut self) -> Option<AnyBuffer> {
        self.buffer.take()
    }
}

impl Failure {
    #[cold]
    fn describe(&self, operation: Operation, id: u64) -> Error {
        let Self { status, vendor_code, owner, peer, .. } = self;
        let peer = match peer {
            Some(peer) => format!("connected to {peer}"),
            None if matches!(owner.transport, Transport::Rc | Transport::Uc) => "with no peer".to_owned(),
            None => format!("of type {}", owner.transport),
        };
        let vendor =
            if *vendor_code == 0 { String::new() } else { format!(" (vendor code {vendor_code:#x})") };
        let message = format!("{operation} {id} on queue pair {:#x}, {peer}: {status}{vendor}", owner.number);
        Error::new(ErrorKind::Completion(*status), message).context(&owner.device).advice(status.advice())
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("id", &self.id)
            .field("operation", &self.operation())
            .field("status", &self.status())
            .field("qp_number", &self.qp_number)
            .field("received_len", &self.received_len())
            .field("immediate", &self.immediate())
            .field("buffer", &self.buffer)
            .finish()
    }
}
