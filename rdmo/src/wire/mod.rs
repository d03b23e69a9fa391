//! The bytes between the roles. Everything is little-endian, and no decoder trusts a length.
//!
//! [`control`] and [`request`] are DOCA's structs. [`frame`] and [`handshake`] are ours, and carry them.

pub(crate) mod control;
pub(crate) mod frame;
pub(crate) mod handshake;
pub(crate) mod request;

use zerocopy::FromBytes;

use crate::Result;
use crate::error::error;

/// Reads the fixed part of a message, and returns it with what follows.
#[inline(always)]
fn split<'a, T: FromBytes>(bytes: &'a [u8], what: &str) -> Result<(T, &'a [u8])> {
    T::read_from_prefix(bytes).map_err(|_| too_short(what, bytes.len(), size_of::<T>()))
}

/// Reads a message that has nothing but a fixed part.
pub(crate) fn exactly<T: FromBytes>(bytes: &[u8], what: &str) -> Result<T> {
    T::read_from_bytes(bytes)
        .map_err(|_| error!(InvalidInput, "{what} has {} bytes, not {}", bytes.len(), size_of::<T>()))
}

#[cold]
fn too_short(what: &str, len: usize, least: usize) -> crate::Error {
    error!(InvalidInput, "{what} has {len} bytes, and needs at least {least}")
}

/// A peer's text, made safe to print.
fn escaped(text: &[u8]) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in String::from_utf8_lossy(text).chars() {
        if c == ' ' || c.is_ascii_graphic() { safe.push(c) } else { safe.extend(c.escape_default()) }
    }
    safe
}
