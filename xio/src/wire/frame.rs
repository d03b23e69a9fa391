//! A frame is one send: a header, and any number of records.

use std::ops::Range;

use bareverbs::RemoteBuffer;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Lane, Volume};
use crate::{Error, MAX_ENTRIES, MAX_MESSAGE_BYTES, Result};

pub(crate) const FRAME_HEADER_BYTES: usize = size_of::<FrameHeader>();
pub(crate) const RECORD_HEADER_BYTES: usize = size_of::<RecordHeader>();
/// Records, and the header and data within each, begin at multiples of this.
const ALIGNMENT: usize = 8;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct FrameHeader {
    /// Counts the link's frames, wrapping.
    pub(crate) sequence: U16,
    /// How many receives have been posted since the last frame.
    pub(crate) credits: U16,
    /// How many messages of each lane have been delivered since the last frame.
    pub(crate) acks: [U16; 2],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RecordHeader {
    kind: u8,
    flags: u8,
    header_len: U16,
    data_len: U32,
    serial: U64,
}

pub(crate) mod flag {
    /// The sender wants a receipt.
    pub(crate) const RECEIPT: u8 = 1;
    /// The data is a list of extents for the receiver to read.
    pub(crate) const RENDEZVOUS: u8 = 2;
    /// The sender is waiting for the acknowledgement, which should not wait for other traffic.
    pub(crate) const PROMPT: u8 = 4;
    pub(super) const ALL: u8 = RECEIPT | RENDEZVOUS | PROMPT;
}

macro_rules! kinds {
    ($($name:ident = $code:literal,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub(crate) enum Kind {
            $($name = $code,)*
        }

        impl Kind {
            #[inline]
            fn from_code(code: u8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$name),)*
                    _ => None,
                }
            }
        }
    };
}

kinds! {
    Request = 1,
    OneWay = 2,
    Response = 3,
    Receipt = 4,
    Cancelled = 5,
    Unanswered = 6,
    Window = 16,
    Cancel = 17,
    Ping = 18,
    Pong = 19,
    Finish = 20,
    Abort = 21,
    Hello = 32,
    Welcome = 33,
    Reject = 34,
    Redirect = 35,
    Unknown = 36,
}

impl Kind {
    /// The lane in which it is counted, acknowledged and replayed, unless it concerns only this link.
    #[inline]
    pub(crate) fn lane(self) -> Option<Lane> {
        match self {
            Self::Request | Self::OneWay => Some(Lane::Calls),
            Self::Response | Self::Receipt | Self::Cancelled | Self::Unanswered => Some(Lane::Replies),
            _ => None,
        }
    }
}

/// A record whose ranges lie within the frame that it was parsed from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Record {
    pub(crate) serial: u64,
    header_start: u32,
    data_start: u32,
    data_len: u32,
    header_len: u16,
    pub(crate) kind: Kind,
    pub(crate) flags: u8,
}

impl Record {
    /// Parses the record that begins at byte `at` of `frame`.
    #[inline(always)]
    pub(crate) fn parse(frame: &[u8], at: usize) -> Result<Self> {
        let rest = frame.get(at..).unwrap_or_default();
        let Ok((fixed, _)) = RecordHeader::read_from_prefix(rest) else {
            return Err(Error::protocol(format_args!("the frame ends {} bytes into a record", rest.len())));
        };
        let RecordHeader { kind, flags, header_len, data_len, serial } = fixed;
        let (Some(kind), 0) = (Kind::from_code(kind), flags & !flag::ALL) else {
            return Err(Error::protocol(format_args!("unknown record: kind {kind}, flags {flags:#x}")));
        };
        let (header_len, data_len) = (header_len.get(), data_len.get());
        let (len, left) = (record_len(header_len.into(), data_len as usize), rest.len());
        if len > left {
            return Err(Error::protocol(format_args!(
                "a record claims {len} bytes, but its frame has {left}"
            )));
        }
        let header_start = (at + RECORD_HEADER_BYTES) as u32;
        let data_start = header_start + padded(header_len.into()) as u32;
        Ok(Self { serial: serial.get(), header_start, data_start, data_len, header_len, kind, flags })
    }

    #[inline]
    pub(crate) fn header(&self) -> Range<usize> {
        self.header_start as usize..self.header_start as usize + usize::from(self.header_len)
    }

    #[inline]
    pub(crate) fn data(&self) -> Range<usize> {
        self.data_start as usize..self.data_start as usize + self.data_len as usize
    }

    /// Where the next record begins.
    #[inline]
    pub(crate) fn end(&self) -> usize {
        padded(self.data().end)
    }

    #[inline]
    pub(crate) fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

/// As `next_multiple_of`, which compiles to twice the instructions.
#[inline(always)]
fn padded(len: usize) -> usize {
    (len + ALIGNMENT - 1) & !(ALIGNMENT - 1)
}

#[inline]
pub(crate) fn record_len(header_len: usize, data_len: usize) -> usize {
    RECORD_HEADER_BYTES + padded(header_len) + padded(data_len)
}

/// Fills `into`, which has the [length](record_len) of the record, but for its data, whose place it returns.
#[inline(always)]
pub(crate) fn write_record<'a>(
    into: &'a mut [u8],
    (kind, flags, serial): (Kind, u8, u64),
    header: &[u8],
    data_len: usize,
) -> &'a mut [u8] {
    let fixed = RecordHeader {
        kind: kind as u8,
        flags,
        header_len: (header.len() as u16).into(),
        data_len: (data_len as u32).into(),
        serial: serial.into(),
    };
    let (start, rest) = into.split_at_mut(RECORD_HEADER_BYTES);
    start.copy_from_slice(fixed.as_bytes());
    let (header_place, data_place) = rest.split_at_mut(padded(header.len()));
    // Padding is zero, so that no stale bytes travel.
    if let Some(last) = header_place.last_chunk_mut() {
        *last = [0; ALIGNMENT];
        header_place[..header.len()].copy_from_slice(header);
    }
    if let Some(last) = data_place.last_chunk_mut() {
        *last = [0; ALIGNMENT];
    }
    &mut data_place[..data_len]
}

/// One piece of a message that the receiver reads.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Extent {
    address: U64,
    len: U32,
    key: U32,
}

impl Extent {
    pub(crate) fn new(remote: RemoteBuffer) -> Self {
        Self {
            address: remote.address().into(),
            len: (remote.len() as u32).into(),
            key: remote.rkey().into(),
        }
    }

    pub(crate) fn remote(&self) -> RemoteBuffer {
        RemoteBuffer::new(self.address.get(), self.len.get().into(), self.key.get())
    }

    /// The extents in `data`, and the sum of their lengths.
    pub(crate) fn parse_list(data: &[u8]) -> Result<(&[Self], usize)> {
        let list = <[Self]>::ref_from_bytes(data).ok().filter(|list| (1..=MAX_ENTRIES).contains(&list.len()));
        let Some(list) = list else {
            let len = data.len();
            return Err(Error::protocol(format_args!(
                "{len} bytes are no list of 1 to {MAX_ENTRIES} extents"
            )));
        };
        let total: u64 = list.iter().map(|extent| u64::from(extent.len.get())).sum();
        if total > MAX_MESSAGE_BYTES as u64 || list.iter().any(|extent| extent.len == 0) {
            return Err(Error::protocol(format_args!(
                "extents of {total} bytes are too long, or one is empty"
            )));
        }
        Ok((list, total as usize))
    }
}

/// How much of each lane the application has released since the connection began.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(crate) struct WindowUpdate([[U64; 2]; 2]);

impl WindowUpdate {
    pub(crate) fn new(released: [Volume; 2]) -> Self {
        Self(released.map(|lane| [lane.messages.into(), lane.bytes.into()]))
    }

    pub(crate) fn parse(data: &[u8]) -> Result<[Volume; 2]> {
        let update = Self::read_from_bytes(data)
            .map_err(|_| Error::protocol(format_args!("a window update has {} bytes", data.len())))?;
        Ok(update.0.map(|[messages, bytes]| Volume { messages: messages.get(), bytes: bytes.get() }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REQUEST: [u8; 32] = [
        1, 1, 0, 2, 0, 0, 0, 3, 0, 0, 0, 0, 0, 0, 1, 7, // kind, flags, lengths, serial
        b'h', b'i', 0, 0, 0, 0, 0, 0, // header
        b'a', b'b', b'c', 0, 0, 0, 0, 0, // data
    ];

    #[test]
    fn a_record_has_these_bytes() {
        let mut bytes = vec![0xff; record_len(2, 3)];
        write_record(&mut bytes, (Kind::Request, flag::RECEIPT, 0x107), b"hi", 3).copy_from_slice(b"abc");
        assert_eq!(bytes, REQUEST);
        let record = Record::parse(&REQUEST, 0).unwrap();
        assert_eq!((record.kind, record.serial, record.end()), (Kind::Request, 0x107, 32));
        assert_eq!((&REQUEST[record.header()], &REQUEST[record.data()]), (&b"hi"[..], &b"abc"[..]));
    }

    #[test]
    fn no_truncation_parses_and_no_corruption_leaves_the_frame() {
        assert!((0..REQUEST.len()).all(|len| Record::parse(&REQUEST[..len], 0).is_err()));
        for (at, value) in (0..16).flat_map(|at| (0..=255).map(move |value| (at, value))) {
            let mut bytes = REQUEST;
            bytes[at] = value;
            assert!(Record::parse(&bytes, 0).ok().is_none_or(|record| record.end() <= bytes.len()));
        }
    }

    #[test]
    fn extent_lists_are_bounded() {
        let list = |count, len| Extent::new(RemoteBuffer::new(8, len, 9)).as_bytes().repeat(count);
        assert_eq!(Extent::parse_list(&list(256, 4 << 20)).unwrap().1, 1 << 30);
        for bad in [list(0, 1), list(257, 1), list(1, 0), list(2, u32::MAX.into()), vec![1; 17]] {
            assert!(Extent::parse_list(&bad).is_err());
        }
    }
}
