//! The envelope in which endpoints and remote buffers travel between programs.
//!
//! | Bytes | Field |
//! |---|---|
//! | 4 | `BVRB` |
//! | 1 | the version, 1 |
//! | 1 | the kind: 1 endpoint, 2 remote buffer, 3 destination, 4 sync event |
//! | 2 | the body's length, big-endian |
//! | any | the body |
//! | 4 | the CRC-32 of everything before it, big-endian |

mod file;
#[cfg(test)]
mod fuzz;

use std::fmt::{Display, Write as _};
use std::io::{Read, Write};
use std::path::Path;
use std::time::Duration;

use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use file::DescriptorFile;

use crate::{Error, ErrorKind, Result};

const MAGIC: [u8; 4] = *b"BVRB";
const VERSION: u8 = 1;
const CHECKSUM_BYTES: usize = 4;
const MAX_BODY_BYTES: usize = 1024;
const MAX_TEXT_BYTES: usize = 16 << 10;
const TEXT_PREFIX: &str = "bareverbs:";

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    version: u8,
    kind: u8,
    body_len: U16,
}

pub(crate) mod sealed {
    use zerocopy::{FromBytes, Immutable, IntoBytes};

    bareverbs_uverbs::coded_enums! {
        /// What a descriptor describes.
        Kind {
            Endpoint = 1 "an endpoint", RemoteBuffer = 2 "a remote buffer", Destination = 3 "a destination",
            SyncEvent = 4 "a sync event",
        }
    }

    pub trait Described: Sized {
        const KIND: Kind;
        type Body: FromBytes + IntoBytes + Immutable;

        fn to_body(&self) -> Self::Body;
        /// Fails with the name of the field that is impossible.
        fn from_body(body: Self::Body) -> Result<Self, &'static str>;
    }
}

/// Something that a peer needs to be told, in a form with a version and a checksum.
pub trait Descriptor: sealed::Described {
    /// The binary form, whose length depends only on the type.
    fn to_bytes(&self) -> Vec<u8> {
        let body_len = U16::new(size_of::<Self::Body>() as u16);
        let header = Header { magic: MAGIC, version: VERSION, kind: Self::KIND.code(), body_len };
        let mut bytes = [header.as_bytes(), self.to_body().as_bytes()].concat();
        bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
        bytes
    }

    /// Reads exactly one binary descriptor.
    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let len = stated_len(bytes)?;
        if bytes.len() != len {
            let problem = if bytes.len() < len { "is truncated" } else { "has bytes behind its end" };
            return Err(refuse(format_args!(
                "{problem}: it states {len} bytes, and there are {}",
                bytes.len()
            )));
        }
        let (content, checksum) = bytes.split_at(len - CHECKSUM_BYTES);
        if crc32fast::hash(content).to_be_bytes() != checksum {
            return Err(refuse("is damaged: its checksum does not match"));
        }
        let (header, body) = Header::read_from_prefix(content).map_err(|_| refuse("is truncated"))?;
        match sealed::Kind::from_code(header.kind) {
            Some(kind) if kind == Self::KIND => {}
            Some(kind) => return Err(refuse(format_args!("describes {kind}, not {}", Self::KIND))),
            None => {
                return Err(refuse(format_args!("is of unknown kind {}, not {}", header.kind, Self::KIND)));
            }
        }
        let body = Self::Body::read_from_bytes(body)
            .map_err(|_| refuse(format_args!("has the wrong length for {}", Self::KIND)))?;
        Self::from_body(body).map_err(|field| refuse(format_args!("has an impossible {field}")))
    }

    /// The text form: `bareverbs:` and the binary form in hexadecimal.
    fn to_text(&self) -> String {
        self.to_bytes().iter().fold(TEXT_PREFIX.to_owned(), |mut text, byte| {
            let _ = write!(text, "{byte:02x}");
            text
        })
    }

    /// Reads the text form. Case, white space, line ends, a byte-order mark and quotes around it do not matter.
    fn from_text(text: &str) -> Result<Self> {
        if text.len() > MAX_TEXT_BYTES {
            return Err(refuse(format_args!(
                "is {} bytes of text, and the limit is {MAX_TEXT_BYTES}",
                text.len()
            )));
        }
        let invisible = |c: char| {
            c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}'..='\u{200f}' | '\u{ad}' | '\u{1a}')
        };
        let text = text.replace(invisible, "").to_ascii_lowercase();
        let text = text.trim_matches(['"', '\'', '`', '“', '”', '‘', '’']);
        if text.is_empty() {
            return Err(refuse("is empty"));
        } else if text.matches(TEXT_PREFIX).count() > 1 {
            return Err(Error::new(ErrorKind::InvalidData, "the text holds more than one descriptor"));
        }
        let hex = text
            .strip_prefix(TEXT_PREFIX)
            .ok_or_else(|| refuse(format_args!("does not begin with `{TEXT_PREFIX}`")))?;
        let digit = |c: char| {
            c.to_digit(16).ok_or_else(|| refuse(format_args!("holds {c:?}, which is no hexadecimal digit")))
        };
        let digits = hex.chars().map(digit).collect::<Result<Vec<_>>>()?;
        let (pairs, []) = digits.as_chunks() else {
            return Err(refuse("is truncated: it ends in half a byte"));
        };
        Self::from_bytes(&pairs.iter().map(|[high, low]| (high << 4 | low) as u8).collect::<Vec<_>>())
    }

    /// Creates a file with the text form, which only this user can read. It appears whole or not at all, never
    /// replaces anything, and is removed when the result is dropped.
    fn save(&self, path: impl AsRef<Path>) -> Result<DescriptorFile> {
        DescriptorFile::create(path.as_ref(), &self.to_text())
    }

    /// Reads a file that holds either form.
    fn load(path: impl AsRef<Path>) -> Result<Self> {
        file::load(path.as_ref())
    }

    /// As [`load`](Self::load), but waits at most `timeout` for the file to appear and to be complete.
    fn wait_for_file(path: impl AsRef<Path>, timeout: Duration) -> Result<Self> {
        file::wait_for(path.as_ref(), timeout)
    }

    /// Writes the binary form to a stream.
    fn write_to(&self, mut stream: impl Write) -> Result<()> {
        let written = stream.write_all(&self.to_bytes()).and_then(|()| stream.flush());
        written.map_err(|cause| Error::from(cause).context("cannot send the descriptor"))
    }

    /// Reads one binary descriptor from a stream, and nothing behind it. The stream's own timeout applies.
    fn read_from(mut stream: impl Read) -> Result<Self> {
        let mut bytes = Vec::new();
        let mut fill_to = |bytes: &mut Vec<u8>, len: usize| {
            let read = (&mut stream).take((len - bytes.len()) as u64).read_to_end(bytes);
            read.map_err(|cause| Error::from(cause).context("cannot receive the descriptor"))
        };
        fill_to(&mut bytes, size_of::<Header>())?;
        let len = stated_len(&bytes)?;
        fill_to(&mut bytes, len)?;
        Self::from_bytes(&bytes)
    }
}

/// Checks the header, and returns the length of the whole descriptor.
fn stated_len(bytes: &[u8]) -> Result<usize> {
    if !MAGIC.starts_with(&bytes[..bytes.len().min(MAGIC.len())]) {
        return Err(refuse("is not one of bareverbs': it does not begin with `BVRB`"));
    }
    let (header, _) = Header::read_from_prefix(bytes)
        .map_err(|_| refuse(format_args!("is truncated: there are only {} bytes", bytes.len())))?;
    if header.version != VERSION {
        return Err(refuse(format_args!(
            "has version {}, and this release reads version {VERSION}",
            header.version
        )));
    }
    match usize::from(header.body_len.get()) {
        len @ ..=MAX_BODY_BYTES => Ok(size_of::<Header>() + len + CHECKSUM_BYTES),
        len => Err(refuse(format_args!("states a body of {len} bytes, and the limit is {MAX_BODY_BYTES}"))),
    }
}

fn refuse(problem: impl Display) -> Error {
    Error::new(ErrorKind::InvalidData, format_args!("the descriptor {problem}"))
}
