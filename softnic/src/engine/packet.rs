//! What engines send each other. Both ends are on one machine, so fields are in native byte order.
//!
//! A message travels in fragments of up to [`MAX_PAYLOAD`] bytes, whatever the path's MTU. The link loses
//! nothing, so a request needs no answer unless it is refused: see [`Link`](super::Link).

use bareverbs_mlx5::wqe::Opcode;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most bytes in one packet, its prefix included.
pub(super) const MAX_PAYLOAD: usize = 16 << 10;

bareverbs_uverbs::coded_enums! {
    /// What a packet is.
    Kind {
        /// Precedes a connection's first message, and each message of a DC initiator. It carries a [`Hello`].
        Hello = 1 "hello",
        /// A fragment of a request. The first begins with the WQE's remote address and operands, if it has them.
        Request = 2 "request",
        /// A [`Hello`] and a whole message.
        Datagram = 3 "datagram",
        /// A fragment of a read's data, or the old value of an atomic.
        Response = 4 "response",
        /// A card would have stayed silent. The requester waits out its timeout.
        NoAnswer = 5 "no answer",
        /// There is no receive. `value` is the code of the delay.
        NotReady = 6 "receiver not ready",
        /// The request has failed. `value` is the syndrome.
        Failed = 7 "failed",
        /// A receive has been posted since [`NotReady`](Self::NotReady).
        Resume = 8 "resume",
    }
}

bareverbs_uverbs::abi_numbers! {
    /// Bits of [`Header::flags`]. `BURST` and `STREAM` say that some, or many, earlier packets were unacknowledged.
    flag: u8 { FIRST = 1, SOLICITED = 2, UNRELIABLE = 4, DYNAMIC = 8, LENT = 16, BURST = 32, STREAM = 64 }
}

/// What every packet says. An answer repeats the `counter` and the `attempt` of its request.
#[derive(Debug, Default, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    pub(super) destination: u32,
    pub(super) source: u32,
    /// The length of the whole message.
    pub(super) total: u32,
    /// The immediate, or the key to invalidate.
    pub(super) value: u32,
    /// The position of the request's WQE.
    pub(super) counter: u16,
    /// Counts the times that the requester has gone back, so that what belongs to an earlier try is ignored.
    pub(super) attempt: u8,
    pub(super) kind: u8,
    pub(super) opcode: u8,
    pub(super) flags: u8,
    /// The length of this packet's payload.
    pub(super) len: u16,
}

impl Header {
    #[inline(always)]
    pub(super) fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    #[inline(always)]
    pub(super) fn opcode(&self) -> Opcode {
        Opcode::from_code(self.opcode).unwrap_or(Opcode::Nop)
    }

    pub(super) fn answer(&self, kind: Kind, value: u8) -> Self {
        Self {
            destination: self.source,
            source: self.destination,
            value: value.into(),
            kind: kind.code(),
            flags: self.flags & !(flag::LENT | flag::BURST | flag::STREAM),
            len: 0,
            ..*self
        }
    }
}

/// What a card would read from the headers of every packet.
#[derive(Debug, Default, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Hello {
    /// The DC key or the Q_Key.
    pub(super) key: u64,
    pub(super) source_gid: [u8; 16],
    pub(super) destination_gid: [u8; 16],
    pub(super) psn: u32,
    pub(super) flow_label: u32,
    pub(super) source_lid: u16,
    pub(super) destination_lid: u16,
    pub(super) gid_kind: u8,
    pub(super) is_global: u8,
    pub(super) mtu: u8,
    pub(super) service_level: u8,
    pub(super) traffic_class: u8,
    pub(super) hop_limit: u8,
    pub(super) reserved: [u8; 6],
}
