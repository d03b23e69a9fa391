//! A message is a run of entries: a kind and a length of 16 bits each, and a body.

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{escaped, split};
use crate::error::error;
use crate::{Error, ErrorKind, FailedOperations, Result};

/// The size of every send and receive buffer.
pub(crate) const MESSAGE_BYTES: usize = 4096;
pub(crate) const HEADER_BYTES: usize = 4;
pub(crate) const MAX_BODY_BYTES: usize = MESSAGE_BYTES - HEADER_BYTES;
/// An explanation is cut off behind this.
const MAX_TEXT_BYTES: usize = 512;

bareverbs::uverbs::coded_enums! {
    /// What an entry holds.
    Kind {
        Request = 1 "a request",
        /// The length, in one word, of a request that follows in parts.
        Begin = 2 "the beginning of a long request",
        Part = 3 "a part of a long request",
        Response = 4 "a response",
        Command = 5 "a command",
        Notification = 6 "a notification",
        /// A [`Report`] on the response or the notification that follows.
        Failure = 7 "a failure",
        /// A [`Report`] on an initiator that has left.
        Departure = 8 "a departure",
        /// One byte, the reason why the sender closes the connection.
        Goodbye = 9 "a goodbye",
    }
}

#[inline(always)]
pub(crate) fn header(kind: Kind, len: usize) -> [u8; HEADER_BYTES] {
    debug_assert!(len <= MAX_BODY_BYTES);
    zerocopy::transmute!([U16::new(kind.code().into()), U16::new(len as u16)])
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub(crate) kind: Kind,
    pub(crate) body: &'a [u8],
}

impl<'a> Entry<'a> {
    /// Reads the entry with which `bytes` begins.
    #[inline(always)]
    pub(crate) fn first(bytes: &'a [u8]) -> Result<Self> {
        let entry = || {
            let ([kind, len], rest) = <[U16; 2]>::read_from_prefix(bytes).ok()?;
            let kind = Kind::from_code(kind.get().try_into().ok()?)?;
            Some(Self { kind, body: rest.get(..len.get().into())? })
        };
        entry()
            .ok_or_else(|| error!(Protocol, "a message has an entry that is truncated or of no known kind"))
    }

    /// Its size with its header.
    #[inline(always)]
    pub(crate) fn size(&self) -> usize {
        HEADER_BYTES + self.body.len()
    }

    pub(crate) fn unexpected(&self) -> Error {
        error!(Protocol, "the peer has sent {} out of turn", self.kind)
    }
}

/// An outcome with its explanation, which DOCA's structs have no place for.
#[derive(Debug)]
pub(crate) struct Report {
    /// The number of the first failed operation, or the id of a receive queue.
    pub(crate) subject: u64,
    /// How many operations have failed.
    pub(crate) count: u64,
    pub(crate) outcome: Result<()>,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ReportFields {
    subject: U64,
    count: U64,
    status: u8,
}

impl Report {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let error = self.outcome.as_ref().err();
        let status = error.map_or(0, |error| error.kind().code());
        let text = error.map_or("", Error::message).as_bytes();
        let fields = ReportFields { subject: self.subject.into(), count: self.count.into(), status };
        [fields.as_bytes(), &text[..text.len().min(MAX_TEXT_BYTES)]].concat()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let (fields, text) = split::<ReportFields>(bytes, "the report")?;
        let outcome =
            status(fields.status.into()).map_or(Ok(()), |kind| Err(Error::new(kind, escaped(text))));
        Ok(Self { subject: fields.subject.get(), count: fields.count.get(), outcome })
    }

    /// What a flush returns for this report.
    pub(crate) fn into_flush_outcome(self) -> Result<()> {
        let (first, count) = (self.subject, self.count);
        self.outcome.map_err(|error| error.with_failed_operations(FailedOperations { first, count }))
    }
}

/// The failure that a status stands for. One that this release does not know is a failure too.
pub(crate) fn status(code: u32) -> Option<ErrorKind> {
    (code != 0).then(|| code.try_into().ok().and_then(ErrorKind::from_code).unwrap_or(ErrorKind::Protocol))
}
