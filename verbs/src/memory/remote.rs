//! A peer's memory, as far as this side knows it.

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::descriptor::sealed::{Described, Kind};
use crate::{Descriptor, Error, Result};

/// A range of a peer's memory, and the key that opens it. A request that would overrun it is refused here,
/// before the peer fails the connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RemoteBuffer {
    address: u64,
    len: u64,
    rkey: u32,
    relaxed: bool,
}

/// The bit of the descriptor's flags for relaxed ordering.
const RELAXED_ORDERING: u32 = 1;

impl RemoteBuffer {
    /// The range that a peer has described by other means.
    #[inline(always)]
    pub const fn new(address: u64, len: u64, rkey: u32) -> Self {
        Self { address, len, rkey, relaxed: false }
    }

    /// The same range, marked as [relaxed](Self::is_relaxed) or not.
    #[inline(always)]
    #[must_use]
    pub const fn with_relaxed_ordering(self, relaxed: bool) -> Self {
        Self { relaxed, ..self }
    }

    /// Whether its owner registered it with [relaxed ordering](crate::MemoryOptions::relaxed_ordering), so that
    /// a flag written after some data may arrive before it.
    #[inline(always)]
    pub const fn is_relaxed(&self) -> bool {
        self.relaxed
    }

    /// The address of its first byte, in the peer's terms.
    #[inline(always)]
    pub const fn address(&self) -> u64 {
        self.address
    }

    /// Its length in bytes.
    #[inline(always)]
    pub const fn len(&self) -> u64 {
        self.len
    }

    /// Whether its length is 0.
    #[inline(always)]
    pub const fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The key that opens it.
    #[inline(always)]
    pub const fn rkey(&self) -> u32 {
        self.rkey
    }

    /// The `len` bytes at `offset`.
    #[inline(always)]
    pub fn slice(&self, offset: u64, len: u64) -> Result<Self> {
        if len > self.len || offset > self.len - len {
            return Err(outside(offset, len, self.len));
        }
        Ok(Self { address: self.address.wrapping_add(offset), len, ..*self })
    }
}

#[cold]
fn outside(offset: u64, len: u64, whole: u64) -> Error {
    Error::invalid(format_args!(
        "{len} bytes at offset {offset} are outside a remote buffer of {whole} bytes"
    ))
}

/// The body of the descriptor.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Body {
    address: U64,
    len: U64,
    rkey: U32,
    flags: U32,
}

impl Described for RemoteBuffer {
    const KIND: Kind = Kind::RemoteBuffer;
    type Body = Body;

    fn to_body(&self) -> Body {
        let flags = if self.relaxed { RELAXED_ORDERING } else { 0 };
        Body {
            address: self.address.into(),
            len: self.len.into(),
            rkey: self.rkey.into(),
            flags: flags.into(),
        }
    }

    fn from_body(body: Body) -> Result<Self, &'static str> {
        if body.flags.get() & !RELAXED_ORDERING != 0 {
            return Err("set of flags");
        }
        body.address.get().checked_add(body.len.get()).ok_or("length")?;
        Ok(Self::new(body.address.get(), body.len.get(), body.rkey.get())
            .with_relaxed_ordering(body.flags.get() & RELAXED_ORDERING != 0))
    }
}

impl Descriptor for RemoteBuffer {}
