//! An initiator's requests, and the response to a flush.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{exactly, split};
use crate::Result;
use crate::error::error;

const FLUSH: u32 = 0;
const APPEND: u32 = 1;
const SCATTER: u32 = 2;
const FENCE: u32 = 1 << 0;
const FLUSH_RESPONSE: u32 = 0;

/// The size of the longest header, an append's.
pub(crate) const MAX_HEADER_BYTES: usize = size_of::<Header<3>>();
/// The most data that one scatter record holds.
pub(crate) const MAX_RECORD_BYTES: usize = u16::MAX as usize;

/// The common part, and the operation's `N` words.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Header<const N: usize> {
    client: U64,
    operation: U32,
    flags: U32,
    words: [U64; N],
}

/// Where an append goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Append {
    pub(crate) cursor_address: u64,
    pub(crate) cursor_handle: u64,
    pub(crate) data_handle: u64,
}

/// What every request states.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Sender {
    pub(crate) client: u64,
    pub(crate) fence: bool,
}

impl Sender {
    pub(crate) fn flush(self, id: u64) -> Header<1> {
        self.header(FLUSH, [id])
    }

    #[inline(always)]
    pub(crate) fn append(self, to: &Append) -> Header<3> {
        self.header(APPEND, [to.cursor_address, to.cursor_handle, to.data_handle])
    }

    #[inline(always)]
    pub(crate) fn scatter(self, count: u64) -> Header<1> {
        self.header(SCATTER, [count])
    }

    #[inline(always)]
    fn header<const N: usize>(self, operation: u32, words: [u64; N]) -> Header<N> {
        let flags = if self.fence { FENCE } else { 0 };
        Header {
            client: self.client.into(),
            operation: operation.into(),
            flags: flags.into(),
            words: words.map(U64::new),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operation<'a> {
    Flush { id: u64 },
    Append { to: Append, data: &'a [u8] },
    Scatter { count: u64, records: &'a [u8] },
}

/// Reads a request. A scatter's records are left for [`Record::split`].
#[inline(always)]
pub(crate) fn decode(bytes: &[u8]) -> Result<(Sender, Operation<'_>)> {
    let (common, rest) = split::<Header<0>>(bytes, "the request")?;
    let operation = match common.operation.get() {
        APPEND => {
            let (words, data) = split::<[U64; 3]>(rest, "the append's part of the header")?;
            let [cursor_address, cursor_handle, data_handle] = words.map(U64::get);
            Operation::Append { to: Append { cursor_address, cursor_handle, data_handle }, data }
        }
        SCATTER => {
            let (count, records) = split::<U64>(rest, "the scatter's part of the header")?;
            Operation::Scatter { count: count.get(), records }
        }
        FLUSH => Operation::Flush { id: exactly::<U64>(rest, "the flush's part of the header")?.get() },
        other => return Err(error!(Unsupported, "there is no operation {other}")),
    };
    Ok((Sender { client: common.client.get(), fence: common.flags.get() & FENCE != 0 }, operation))
}

/// What precedes a scatter record's data.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct RecordHeader {
    address: U64,
    handle: U64,
    len: U16,
    padding: [u8; 6],
}

/// One write of a scatter, of at most [`MAX_RECORD_BYTES`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Record<'a> {
    pub(crate) address: u64,
    pub(crate) handle: u64,
    pub(crate) data: &'a [u8],
}

impl<'a> Record<'a> {
    #[inline(always)]
    pub(crate) fn header(&self) -> RecordHeader {
        debug_assert!(self.data.len() <= MAX_RECORD_BYTES);
        let len = U16::new(self.data.len() as u16);
        RecordHeader { address: self.address.into(), handle: self.handle.into(), len, padding: [0; 6] }
    }

    /// Reads the first record, and returns it with what follows.
    #[inline(always)]
    pub(crate) fn split(bytes: &'a [u8]) -> Result<(Self, &'a [u8])> {
        let (header, rest) = split::<RecordHeader>(bytes, "the descriptor")?;
        let len = usize::from(header.len.get());
        let Some((data, rest)) = rest.split_at_checked(len) else {
            return Err(error!(InvalidInput, "it states {len} bytes, and {} are left", rest.len()));
        };
        Ok((Self { address: header.address.get(), handle: header.handle.get(), data }, rest))
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Response {
    kind: U32,
    flush_id: U64,
}

impl Response {
    pub(crate) fn new(flush_id: u64) -> Self {
        Self { kind: FLUSH_RESPONSE.into(), flush_id: flush_id.into() }
    }

    /// Returns the id of the flush.
    pub(crate) fn decode(bytes: &[u8]) -> Result<u64> {
        let response = exactly::<Self>(bytes, "the response")?;
        match response.kind.get() {
            FLUSH_RESPONSE => Ok(response.flush_id.get()),
            other => Err(error!(InvalidInput, "there is no response of type {other}")),
        }
    }
}

const _: () = assert!(
    size_of::<Header<0>>() == 16
        && MAX_HEADER_BYTES == 40
        && size_of::<RecordHeader>() == 24
        && size_of::<Response>() == 12
);
