//! A checked view of the bytes of a send WQE.

use zerocopy::{FromBytes, Immutable, KnownLayout};

use super::{
    AddressVector, Atomic, Control, DataSegment, INLINE_HEADER_BYTES, INLINE_MARK, KeyContext, Opcode,
    RemoteAddress, UNIT_BYTES, UmrControl,
};

/// Whether a queue pair's WQEs name their destination. The bytes do not say.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Addressing {
    /// RC and UC: they do not.
    Connected,
    /// UD and DC: an [`AddressVector`] follows the control segment.
    PerRequest,
}

/// Why bytes are not a WQE.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DecodeError {
    /// The input ends early.
    #[error("the WQE needs {needed} bytes, but only {given} are given")]
    #[non_exhaustive]
    Short {
        /// The size that the control segment states, or that of a control segment.
        needed: usize,
        /// The size of the input.
        given: usize,
    },
    /// The opcode is none that this crate knows.
    #[error("opcode {0:#04x} is unknown")]
    UnknownOpcode(u8),
    /// The stated size leaves no room for a segment.
    #[error("a {opcode} WQE of {units} units has no room for its {segment}")]
    #[non_exhaustive]
    NoRoom {
        /// The WQE's opcode.
        opcode: Opcode,
        /// The size that the control segment states.
        units: usize,
        /// What does not fit.
        segment: &'static str,
    },
}

/// A send WQE whose segments all lie within its stated size. No accessor panics.
#[derive(Debug, Clone, Copy)]
pub struct Wqe<'a> {
    bytes: &'a [u8],
    opcode: Opcode,
    control: &'a Control,
    address: Option<&'a AddressVector>,
    remote: Option<&'a RemoteAddress>,
    atomic: Option<&'a Atomic>,
    umr: Option<(&'a UmrControl, &'a KeyContext)>,
    rest: &'a [u8],
}

impl<'a> Wqe<'a> {
    /// Reads the WQE at the start of `bytes`.
    #[inline]
    pub fn parse(bytes: &'a [u8], addressing: Addressing) -> Result<Self, DecodeError> {
        let short = |needed| DecodeError::Short { needed, given: bytes.len() };
        let (control, _) = Control::ref_from_prefix(bytes).map_err(|_| short(UNIT_BYTES))?;
        let opcode =
            Opcode::from_code(control.opcode()).ok_or(DecodeError::UnknownOpcode(control.opcode()))?;
        let units = control.units();
        let bytes = bytes.get(..units * UNIT_BYTES).ok_or(short(units * UNIT_BYTES))?;
        let no_room = |segment| DecodeError::NoRoom { opcode, units, segment };

        let rest = &mut bytes.get(UNIT_BYTES..).ok_or(no_room("control segment"))?;
        let addressed = addressing == Addressing::PerRequest && opcode.carries_data();
        let address = take(rest, addressed).ok_or(no_room("address vector"))?;
        let remote = take(rest, opcode.is_one_sided()).ok_or(no_room("remote address"))?;
        let atomic = take(rest, opcode.is_atomic()).ok_or(no_room("operands"))?;
        let umr = take(rest, opcode == Opcode::Umr).ok_or(no_room("UMR control segment"))?;
        let key = take(rest, opcode == Opcode::Umr).ok_or(no_room("key context"))?;
        let wqe = Self { bytes, opcode, control, address, remote, atomic, umr: umr.zip(key), rest };

        let mut pieces = wqe.pieces();
        pieces.by_ref().for_each(drop);
        if pieces.rest.is_empty() { Ok(wqe) } else { Err(no_room("inline data")) }
    }

    /// The WQE's bytes, to its stated size.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// What it asks for.
    pub fn opcode(&self) -> Opcode {
        self.opcode
    }

    /// Its control segment.
    pub fn control(&self) -> &'a Control {
        self.control
    }

    /// Its destination, on UD and DC.
    pub fn address_vector(&self) -> Option<&'a AddressVector> {
        self.address
    }

    /// Its remote memory, if it is one-sided.
    pub fn remote(&self) -> Option<&'a RemoteAddress> {
        self.remote
    }

    /// Its operands, if it is an atomic.
    pub fn atomic(&self) -> Option<&'a Atomic> {
        self.atomic
    }

    /// What it changes in a memory key, if it is a UMR.
    pub fn umr(&self) -> Option<(&'a UmrControl, &'a KeyContext)> {
        self.umr
    }

    /// Everything behind those segments: the data, or a UMR's translation.
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    /// Its data, if its opcode has any.
    #[inline]
    pub fn pieces(&self) -> Pieces<'a> {
        Pieces { rest: if self.opcode.carries_data() { self.rest } else { &[] } }
    }
}

impl Opcode {
    /// Whether the WQE goes on the wire, and ends in data segments or inline data.
    pub const fn carries_data(self) -> bool {
        matches!(self, Self::Send | Self::SendWithImmediate | Self::SendWithInvalidate) || self.is_one_sided()
    }
}

/// Takes a segment off `rest` if it is `present`. The outer `None` means that it does not fit.
#[inline(always)]
fn take<'a, T: FromBytes + KnownLayout + Immutable>(
    rest: &mut &'a [u8],
    present: bool,
) -> Option<Option<&'a T>> {
    if !present {
        return Some(None);
    }
    let segment;
    (segment, *rest) = T::ref_from_prefix(rest).ok()?;
    Some(Some(segment))
}

/// One piece of a WQE's data.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Piece<'a> {
    /// A reference to registered memory.
    Segment(&'a DataSegment),
    /// The bytes themselves.
    Inline(&'a [u8]),
}

impl Piece<'_> {
    /// How many bytes of the WQE the piece takes.
    #[inline]
    pub fn encoded_len(&self) -> usize {
        match self {
            Self::Segment(_) => UNIT_BYTES,
            Self::Inline(bytes) => (INLINE_HEADER_BYTES + bytes.len()).next_multiple_of(UNIT_BYTES),
        }
    }
}

/// The pieces of a WQE's data, in order.
#[derive(Debug, Clone)]
pub struct Pieces<'a> {
    rest: &'a [u8],
}

impl<'a> Iterator for Pieces<'a> {
    type Item = Piece<'a>;

    #[inline]
    fn next(&mut self) -> Option<Piece<'a>> {
        let (segment, _) = DataSegment::ref_from_prefix(self.rest).ok()?;
        let piece = match segment.len.get() {
            len if len & INLINE_MARK == 0 => Piece::Segment(segment),
            len => Piece::Inline(self.rest[INLINE_HEADER_BYTES..].get(..(len & !INLINE_MARK) as usize)?),
        };
        self.rest = &self.rest[piece.encoded_len()..];
        Some(piece)
    }
}
