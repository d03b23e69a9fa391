//! The private data of a connection request, and of its acceptance or rejection. It may arrive padded.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{escaped, frame, split};
use crate::error::error;
use crate::{Error, ErrorKind, Result, VERSION};

const MAGIC: [u8; 4] = *b"RDMO";
/// The version of all that we add to DOCA's structs.
const FRAMING_VERSION: u8 = 1;
/// What InfiniBand's rejection holds.
const REJECTION_BYTES: usize = 148;
const TARGET: u8 = 0;
const INITIATOR: u8 = 1;

/// The fewest and the most messages that an initiator can be allowed to have outstanding.
pub(crate) const WINDOWS: std::ops::RangeInclusive<u32> = 4..=1024;

/// 128 random bits, with which an initiator or a mappable region proves what it is.
pub(crate) type Secret = [u8; 16];

/// The same in every version.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Preamble {
    magic: [u8; 4],
    version: u8,
    framing_version: u8,
    /// The role in a request, and the status in an answer.
    detail: u8,
    reserved: u8,
}

fn seal(detail: u8, body: &[u8]) -> Vec<u8> {
    let preamble =
        Preamble { magic: MAGIC, version: VERSION, framing_version: FRAMING_VERSION, detail, reserved: 0 };
    [preamble.as_bytes(), body].concat()
}

/// The version check. Returns the preamble's detail, and the body.
fn open(bytes: &[u8]) -> Result<(u8, &[u8])> {
    match Preamble::read_from_prefix(bytes) {
        Ok((
            Preamble { magic: MAGIC, version: VERSION, framing_version: FRAMING_VERSION, detail, .. },
            body,
        )) => Ok((detail, body)),
        Ok((Preamble { magic: MAGIC, version, framing_version, .. }, _)) => Err(error!(
            UnsupportedVersion,
            "the peer speaks RDMO {version} in framing {framing_version}, and this release speaks RDMO \
             {VERSION} in framing {FRAMING_VERSION}"
        )),
        _ => Err(error!(Protocol, "the peer does not speak RDMO")),
    }
}

/// An initiator's claim to a receive queue.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Claim {
    pub(crate) client: U64,
    pub(crate) rq: U64,
    pub(crate) secret: Secret,
}

/// Who asks to connect.
pub(crate) enum Hello {
    Target,
    Initiator(Claim),
}

impl Hello {
    pub(crate) fn encode(&self) -> Vec<u8> {
        match self {
            Self::Target => seal(TARGET, &[]),
            Self::Initiator(claim) => seal(INITIATOR, claim.as_bytes()),
        }
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        match open(bytes)? {
            (TARGET, _) => Ok(Self::Target),
            (INITIATOR, body) => Ok(Self::Initiator(split(body, "the initiator's claim")?.0)),
            (role, _) => Err(error!(Protocol, "there is no role {role}")),
        }
    }
}

/// The worker's terms.
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Welcome {
    pub(crate) max_payload: U64,
    /// How many messages the peer may have outstanding.
    pub(crate) window: U32,
}

impl Welcome {
    pub(crate) fn encode(&self) -> Vec<u8> {
        seal(0, self.as_bytes())
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let (welcome, _) = split::<Self>(open(bytes)?.1, "the worker's welcome")?;
        match welcome.window.get() {
            window if WINDOWS.contains(&window) => Ok(welcome),
            window => Err(error!(Protocol, "the worker offers a window of {window} messages")),
        }
    }
}

pub(crate) fn encode_rejection(reason: &Error) -> Vec<u8> {
    let mut bytes = seal(reason.kind().code(), reason.message().as_bytes());
    bytes.truncate(REJECTION_BYTES);
    bytes
}

pub(crate) fn decode_rejection(bytes: &[u8]) -> Error {
    if bytes.iter().all(|&byte| byte == 0) {
        return error!(
            Protocol,
            "it gives no reason, so it has failed to take the connection or does not speak RDMO"
        );
    }
    let reason = |(status, text): (u8, &[u8])| {
        let text = escaped(text.split(|&byte| byte == 0).next().unwrap_or_default());
        Error::new(frame::status(status.into()).unwrap_or(ErrorKind::Protocol), text)
    };
    open(bytes).map_or_else(|error| error, reason)
}
