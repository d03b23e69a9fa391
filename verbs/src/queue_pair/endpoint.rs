//! What a peer must know to connect to a queue pair.

use std::fmt;

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::MAX_24_BITS;
use crate::descriptor::sealed::{Described, Kind};
use crate::{Descriptor, Gid, GidKind, Mtu, Transport};

/// What a peer must know to [connect](crate::QueuePair::connect) to a queue pair.
///
/// It travels as a [`Descriptor`]. For a peer that is not built on this library, [`new`](Self::new) makes
/// one from plain fields.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Endpoint {
    /// The queue pair's 24-bit number.
    pub qp_number: u32,
    /// The 24-bit number of the first packet that it sends.
    pub psn: u32,
    /// Its port's LID, or 0 on RoCE.
    pub lid: u16,
    /// Its GID. On InfiniBand it may be all zeros, if no global route header is needed.
    pub gid: Gid,
    /// The protocol of that GID, if it is known.
    pub gid_kind: Option<GidKind>,
    /// Whether InfiniBand packets reach it only with a global route header, as they do a virtual function.
    pub needs_global_route: bool,
    /// The largest MTU that it accepts.
    pub mtu: Mtu,
    /// How many reads and atomics it serves at once.
    pub responder_depth: u8,
    /// Its transport, which must be the same on both sides.
    pub transport: Transport,
}

impl Endpoint {
    /// An RC endpoint with an MTU of 1024 that serves one read at a time. Set those fields if the peer does better.
    pub const fn new(qp_number: u32, psn: u32, lid: u16, gid: Gid) -> Self {
        Self {
            qp_number,
            psn,
            lid,
            gid,
            gid_kind: None,
            needs_global_route: false,
            mtu: Mtu::Bytes1024,
            responder_depth: 1,
            transport: Transport::Rc,
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.lid {
            0 => write!(f, "queue pair {:#x} at {}", self.qp_number, self.gid.to_ip()),
            lid => write!(f, "queue pair {:#x} at LID {lid}", self.qp_number),
        }
    }
}

const UNKNOWN_GID_KIND: u8 = 0xff;
const NEEDS_GLOBAL_ROUTE: u8 = 1;

/// The body of the descriptor.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Body {
    qp_number: U32,
    psn: U32,
    gid: [u8; 16],
    lid: U16,
    gid_kind: u8,
    mtu: u8,
    responder_depth: u8,
    transport: u8,
    flags: u8,
    reserved: u8,
}

impl Described for Endpoint {
    const KIND: Kind = Kind::Endpoint;
    type Body = Body;

    fn to_body(&self) -> Body {
        Body {
            qp_number: self.qp_number.into(),
            psn: self.psn.into(),
            gid: self.gid.octets(),
            lid: self.lid.into(),
            gid_kind: self.gid_kind.map_or(UNKNOWN_GID_KIND, GidKind::code),
            mtu: self.mtu.code(),
            responder_depth: self.responder_depth,
            transport: self.transport.code(),
            flags: if self.needs_global_route { NEEDS_GLOBAL_ROUTE } else { 0 },
            reserved: 0,
        }
    }

    fn from_body(body: Body) -> Result<Self, &'static str> {
        let in_24_bits = |value: U32| Some(value.get()).filter(|&value| value <= MAX_24_BITS);

        Ok(Self {
            qp_number: in_24_bits(body.qp_number).ok_or("queue pair number")?,
            psn: in_24_bits(body.psn).ok_or("PSN")?,
            lid: body.lid.get(),
            gid: Gid::new(body.gid),
            gid_kind: match body.gid_kind {
                UNKNOWN_GID_KIND => None,
                code => Some(GidKind::from_code(code).ok_or("kind of GID")?),
            },
            mtu: Mtu::from_code(body.mtu).ok_or("MTU")?,
            needs_global_route: body.flags & NEEDS_GLOBAL_ROUTE != 0,
            responder_depth: body.responder_depth,
            transport: Transport::from_code(body.transport).ok_or("transport")?,
        })
    }
}

impl Descriptor for Endpoint {}
