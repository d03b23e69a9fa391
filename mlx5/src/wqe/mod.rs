//! Work queue entries: what software writes for the device.
//!
//! A send WQE is a run of 16-byte units that begins on a 64-byte block: a [`Control`] segment, the segments
//! that its opcode needs, and then its data, by reference or inline. A receive WQE is a list of
//! [`DataSegment`]s. Every field is big-endian.

mod encode;
mod key_change;
mod print;
mod segments;
mod view;

pub use encode::{Data, Request};
pub(crate) use encode::{RingWriter, stamp};
pub use key_change::KeyChange;
pub use segments::{AddressVector, Atomic, Control, DataSegment, KeyContext, RemoteAddress, UmrControl};
pub use view::{Addressing, DecodeError, Piece, Pieces, Wqe};

/// The unit in which a WQE's size is counted, in bytes.
pub const UNIT_BYTES: usize = 16;
/// The unit in which a send queue is counted, in bytes.
pub const BLOCK_BYTES: usize = 64;
/// The largest size that a control segment can state, in units.
pub const MAX_UNITS: usize = 63;
/// The size of the length word before inline data, in bytes.
pub const INLINE_HEADER_BYTES: usize = 4;
/// The bit of a length word that marks inline data.
pub const INLINE_MARK: u32 = 1 << 31;

bareverbs_uverbs::coded_enums! {
    /// What a send WQE asks for.
    Opcode {
        Nop = 0x00 "NOP",
        SendWithInvalidate = 0x01 "SEND_INVAL",
        Write = 0x08 "RDMA_WRITE",
        WriteWithImmediate = 0x09 "RDMA_WRITE_IMM",
        Send = 0x0a "SEND",
        SendWithImmediate = 0x0b "SEND_IMM",
        /// Holds the queue until a completion queue reaches an index.
        Wait = 0x0f "WAIT",
        Read = 0x10 "RDMA_READ",
        CompareSwap = 0x11 "ATOMIC_CS",
        FetchAdd = 0x12 "ATOMIC_FA",
        /// Releases the WQEs of a managed receive queue.
        EnableReceive = 0x16 "RECV_ENABLE",
        /// Releases the WQEs of a managed send queue.
        EnableSend = 0x17 "SEND_ENABLE",
        /// Changes a memory key: binds a window, or invalidates one.
        Umr = 0x25 "UMR",
    }
}

impl Opcode {
    /// Whether the WQE has a [`RemoteAddress`] segment.
    #[inline(always)]
    pub const fn is_one_sided(self) -> bool {
        matches!(self, Self::Write | Self::WriteWithImmediate | Self::Read) || self.is_atomic()
    }

    /// Whether the WQE has an [`Atomic`] segment.
    #[inline(always)]
    pub const fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd)
    }
}

bareverbs_uverbs::abi_numbers! {
    /// Bits of [`Control::flags`].
    flag: u8 { SOLICITED = 0x02, COMPLETION = 0x08, SMALL_FENCE = 0x20, FENCE = 0x80 }
}
