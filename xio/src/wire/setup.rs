//! What two sides tell each other before any message.

use std::time::Duration;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{MAX_INLINE_BYTES, RECEIVE_DEPTHS, VERSION, Volume, WINDOW_MESSAGES};
use crate::{Error, ErrorKind, MAX_HEADER_BYTES, MAX_MESSAGE_BYTES, Result};

const MAGIC: [u8; 4] = *b"BXIO";
/// The most text that a welcome can have for its portals.
pub(crate) const MAX_PORTAL_BYTES: usize = 2048;
/// Every frame has this much room for data, which holds any list of extents, and any setup record.
const LEAST_DATA_BYTES: usize = 5120;
/// Room for the frame's header, a record's, and a window update.
const OVERHEAD_BYTES: usize = 128;

/// Why a listener has turned a link down.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Turndown {
    Incompatible = 1,
    Busy = 2,
}

/// The private data of rdma_cm's connect, accept and reject.
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Greeting {
    magic: [u8; 4],
    version: U16,
    receive_depth: U16,
    inline_bytes: U32,
    turndown: U32,
}

impl Greeting {
    pub(crate) fn new(receive_depth: u16, inline_bytes: u32) -> Self {
        let (receive_depth, inline_bytes) = (receive_depth.into(), inline_bytes.into());
        Self { magic: MAGIC, version: VERSION.into(), receive_depth, inline_bytes, turndown: U32::ZERO }
    }

    pub(crate) fn turning_down(self, why: Turndown) -> Self {
        Self { turndown: (why as u32).into(), ..self }
    }

    pub(crate) fn begins(data: &[u8]) -> bool {
        data.starts_with(&MAGIC)
    }

    /// Fails unless the peer speaks this version, has sane sizes, and has not turned the link down.
    pub(crate) fn parse(data: &[u8]) -> Result<Self> {
        let refused = |why: &dyn std::fmt::Display| Err(Error::new(ErrorKind::Refused, why));
        let greeting = Self::read_from_prefix(data).ok().map(|(greeting, _)| greeting);
        let Some(greeting @ Self { version, .. }) = greeting.filter(|greeting| greeting.magic == MAGIC)
        else {
            return refused(&"the peer does not speak xio");
        };
        if version != VERSION {
            refused(&format_args!("the peer speaks version {version} of xio, and this side {VERSION}"))
        } else if greeting.turndown == Turndown::Busy as u32 {
            refused(&"the server is at its limit of connections, or out of memory")
        } else if greeting.turndown != 0 {
            refused(&"the server cannot work with this side's sizes")
        } else if !RECEIVE_DEPTHS.contains(&greeting.receive_depth())
            || greeting.inline_bytes > MAX_INLINE_BYTES
        {
            refused(&"the peer's receive depth or inline size is out of range")
        } else {
            Ok(greeting)
        }
    }

    pub(crate) fn receive_depth(&self) -> u16 {
        self.receive_depth.get()
    }

    pub(crate) fn inline_bytes(&self) -> usize {
        self.inline_bytes.get() as usize
    }

    /// The size of this side's receive buffers.
    pub(crate) fn frame_bytes(&self) -> usize {
        OVERHEAD_BYTES + MAX_HEADER_BYTES + self.inline_bytes().max(LEAST_DATA_BYTES).next_multiple_of(64)
    }
}

/// A secret that names a session or a connection. Whoever has it can join the one, or resume the other.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(crate) struct Token([u8; 16]);

impl Token {
    pub(crate) fn random() -> Result<Self> {
        let mut token = Self::default();
        getrandom::fill(&mut token.0)
            .map_err(|cause| Error::new(ErrorKind::System, format_args!("no random numbers: {cause}")))?;
        Ok(token)
    }
}

/// What a hello asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Open = 1,
    Join = 2,
    Resume = 3,
}

/// The start of the header of a hello or a welcome. Text follows: a resource, or portals.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    pub(crate) purpose: Purpose,
    pub(crate) session: Token,
    pub(crate) connection: Token,
    /// Each lane's receive window.
    pub(crate) window: Volume,
    pub(crate) max_message_bytes: usize,
    /// How long this side goes on trying, or waiting, after a break.
    pub(crate) patience: Duration,
    /// How many messages of each lane have been delivered since the connection began.
    pub(crate) delivered: [u64; 2],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct EncodedTerms {
    purpose: U32,
    patience_ms: U32,
    session: Token,
    connection: Token,
    max_message_bytes: U32,
    window_messages: U32,
    window_bytes: U64,
    delivered: [U64; 2],
}

impl Terms {
    pub(crate) fn encode(&self, text: &str) -> Vec<u8> {
        let encoded = EncodedTerms {
            purpose: (self.purpose as u32).into(),
            patience_ms: u32::try_from(self.patience.as_millis()).unwrap_or(u32::MAX).into(),
            session: self.session,
            connection: self.connection,
            max_message_bytes: (self.max_message_bytes as u32).into(),
            window_messages: (self.window.messages as u32).into(),
            window_bytes: self.window.bytes.into(),
            delivered: self.delivered.map(U64::new),
        };
        [encoded.as_bytes(), text.as_bytes()].concat()
    }

    pub(crate) fn parse(header: &[u8]) -> Result<(Self, &str)> {
        let (encoded, text) =
            EncodedTerms::read_from_prefix(header).map_err(|_| Error::protocol("the terms are cut short"))?;
        let text = str::from_utf8(text).map_err(|_| Error::protocol("a URI is not UTF-8"))?;
        let purpose = [Purpose::Open, Purpose::Join, Purpose::Resume]
            .into_iter()
            .find(|&purpose| encoded.purpose == purpose as u32)
            .ok_or_else(|| Error::protocol(format_args!("unknown purpose {}", encoded.purpose)))?;
        let (messages, bytes) = (encoded.window_messages.get(), encoded.window_bytes.get());
        if !WINDOW_MESSAGES.contains(&messages) || bytes == 0 {
            return Err(Error::protocol(format_args!("a window of {messages} messages and {bytes} bytes")));
        }
        let terms = Self {
            purpose,
            session: encoded.session,
            connection: encoded.connection,
            window: Volume { messages: messages.into(), bytes },
            max_message_bytes: MAX_MESSAGE_BYTES.min(encoded.max_message_bytes.get() as usize),
            patience: Duration::from_millis(encoded.patience_ms.get().into()),
            delivered: encoded.delivered.map(U64::get),
        };
        Ok((terms, text))
    }
}

#[cfg(test)]
mod tests {
    use super::super::{FRAME_HEADER_BYTES, record_len};
    use super::*;

    #[test]
    fn a_greeting_has_these_bytes_and_survives_padding() {
        let bytes = *b"BXIO\0\x01\0\x20\0\0\x20\0\0\0\0\0";
        assert_eq!(Greeting::new(32, 8192).as_bytes(), bytes);
        assert_eq!(Greeting::parse(&[&bytes[..], &[0; 40]].concat()).unwrap().frame_bytes(), 9344);
        let newer = Greeting::parse(b"BXIO\0\x02\0\x20\0\0\x20\0\0\0\0\0").unwrap_err();
        assert_eq!(newer.to_string(), "the peer speaks version 2 of xio, and this side 1");
    }

    #[test]
    fn the_largest_setup_record_fits_the_smallest_frame() {
        let welcome = record_len(size_of::<EncodedTerms>() + MAX_PORTAL_BYTES, crate::MAX_PRIVATE_BYTES);
        assert!(FRAME_HEADER_BYTES + welcome <= Greeting::new(4, 0).frame_bytes());
    }

    #[test]
    fn tokens_differ() {
        assert!(Token::random().unwrap() != Token::random().unwrap());
    }
}
