//! The segments of a WQE.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{BLOCK_BYTES, UNIT_BYTES};
use crate::WqeCounter;
use crate::endian::{Be16, Be32, Be64, byte_conversions};

macro_rules! segments {
    ($($(#[$doc:meta])* $name:ident[$size:literal] $fields:tt)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Default, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
        #[repr(C)]
        pub struct $name $fields
        byte_conversions!($name[$size]);
    )*};
}

segments! {
    /// The start of every send WQE. Its first eight bytes are also the doorbell.
    Control[16] {
        /// A modifier, the 16-bit counter of the WQE's first block, and the opcode.
        pub counter_and_opcode: Be32,
        /// The queue pair's 24-bit number, and the WQE's size in units.
        pub qp_and_units: Be32,
        /// A signature and a DC stream, both unused.
        pub reserved: [u8; 3],
        /// See [`flag`](super::flag).
        pub flags: u8,
        /// The immediate value, or the key to change or invalidate.
        pub immediate: Be32,
    }

    /// The remote memory of a write, a read or an atomic.
    RemoteAddress[16] {
        /// The first byte.
        pub address: Be64,
        /// The key that opens it.
        pub rkey: Be32,
        /// Zero.
        pub reserved: Be32,
    }

    /// The operands of an atomic.
    Atomic[16] {
        /// The value to store, or to add.
        pub swap_or_add: Be64,
        /// The value to compare with.
        pub compare: Be64,
    }

    /// A reference to local memory.
    DataSegment[16] {
        /// The length in bytes, below 2^31. **The device reads 0 as 2 GiB.**
        pub len: Be32,
        /// The key that opens it.
        pub lkey: Be32,
        /// The first byte.
        pub address: Be64,
    }

    /// The destination of a UD or DC request.
    AddressVector[48] {
        /// The DC key, or the Q_Key in the first four bytes.
        pub key: Be64,
        /// Bit 31, which says that the vector is 48 bytes long, and the destination's number.
        pub destination: Be32,
        /// The rate in the high four bits and the service level in the low four.
        pub rate_and_service_level: u8,
        /// The source path bits.
        pub path_bits: u8,
        /// The destination LID, or the UDP source port on RoCE v2.
        pub lid_or_udp_port: Be16,
        /// Zero.
        pub reserved: [u8; 4],
        /// The destination MAC address, on RoCE.
        pub mac: [u8; 6],
        /// The traffic class.
        pub traffic_class: u8,
        /// The hop limit.
        pub hop_limit: u8,
        /// Bit 30 for a GRH, the source GID's index from bit 20, and the flow label.
        pub route: Be32,
        /// The destination GID.
        pub gid: [u8; 16],
    }

    /// Says which parts of a memory key a UMR changes.
    UmrControl[48] {
        /// Whether the translation is inline, and which checks apply.
        pub flags: u8,
        /// Zero.
        pub reserved0: [u8; 3],
        /// The length of the new translation, in units.
        pub translation_units: Be16,
        /// Where it goes in the key's table, in units: the low 16 bits.
        pub translation_offset: Be16,
        /// One bit for each field of the [`KeyContext`] that is taken.
        pub mask: Be64,
        /// The high bits of the offset.
        pub translation_offset_high: Be32,
        /// Zero.
        pub reserved1: [u8; 28],
    }

    /// A memory key's attributes, as a UMR sets them.
    KeyContext[64] {
        /// Bit 6: the key is free, so it opens nothing.
        pub free: u8,
        /// Relaxed ordering, and the high bits of the access mode.
        pub modes: u8,
        /// The rights, from bit 2 up: local read, local write, remote read, remote write, atomic.
        pub access: u8,
        /// Zero.
        pub reserved0: u8,
        /// The number of the queue pair that it is bound to, or all ones, and the key's low byte.
        pub qp_and_variant: Be32,
        /// Zero.
        pub reserved1: Be32,
        /// Flags, and the protection domain's number.
        pub flags_and_domain: Be32,
        /// The first address that it opens.
        pub start: Be64,
        /// How many bytes it opens.
        pub len: Be64,
        /// Signature attributes, unused.
        pub reserved2: [u8; 20],
        /// The size of its translation table, in units.
        pub translation_units: Be32,
        /// Zero.
        pub reserved3: [u8; 3],
        /// The logarithm of its page size.
        pub log_page_size: u8,
        /// Zero.
        pub reserved4: [u8; 4],
    }
}

impl Control {
    /// The position of the WQE's first block.
    #[inline(always)]
    pub fn counter(&self) -> WqeCounter {
        WqeCounter::new((self.counter_and_opcode.get() >> 8) as u16)
    }

    /// The opcode's number.
    #[inline(always)]
    pub fn opcode(&self) -> u8 {
        self.counter_and_opcode.get() as u8
    }

    /// The queue pair's number.
    #[inline(always)]
    pub fn qp_number(&self) -> u32 {
        self.qp_and_units.get() >> 8
    }

    /// The WQE's size in 16-byte units.
    #[inline(always)]
    pub fn units(&self) -> usize {
        (self.qp_and_units.get() & 0x3f) as usize
    }

    /// How many blocks of the ring the WQE takes.
    #[inline(always)]
    pub fn blocks(&self) -> u16 {
        ((self.units() * UNIT_BYTES + BLOCK_BYTES - 1) >> BLOCK_BYTES.ilog2()) as u16
    }
}

impl RemoteAddress {
    /// The segment for `address`, opened by `rkey`.
    #[inline(always)]
    pub const fn new(address: u64, rkey: u32) -> Self {
        Self { address: Be64::new(address), rkey: Be32::new(rkey), reserved: Be32::ZERO }
    }
}

impl DataSegment {
    /// The longest segment, in bytes. Bit 31 of the length marks inline data.
    pub const MAX_LEN: u32 = (1 << 31) - 1;
    /// Ends a receive list that is shorter than its WQE.
    pub const END_OF_LIST: Self = Self::new(0, 0, 0x100);

    /// The segment for `len` bytes at `address`, opened by `lkey`.
    #[inline(always)]
    pub const fn new(address: u64, len: u32, lkey: u32) -> Self {
        Self { len: Be32::new(len), lkey: Be32::new(lkey), address: Be64::new(address) }
    }

    /// Whether the length is 0, so that the segment must be left out of a WQE.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == Be32::ZERO
    }
}

impl AddressVector {
    /// The destination's number.
    pub fn qp_number(&self) -> u32 {
        self.destination.get() & 0xff_ffff
    }

    /// Whether an InfiniBand packet carries a GRH. On RoCE the bit is clear, though every packet has one.
    pub fn is_global(&self) -> bool {
        self.route.get() & 1 << 30 != 0
    }

    /// The index of the source GID.
    pub fn gid_index(&self) -> u8 {
        (self.route.get() >> 20) as u8
    }

    /// The flow label.
    pub fn flow_label(&self) -> u32 {
        self.route.get() & 0xf_ffff
    }
}
