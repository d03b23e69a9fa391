//! Completion queue entries: what the device writes for software.

use std::fmt;
use std::ops::Deref;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::endian::{Be16, Be32, Be64, byte_conversions};
use crate::fields::{self, Field, FieldList, named};
use crate::{WqeCounter, wqe};

bareverbs_uverbs::coded_enums! {
    /// What a CQE reports.
    Opcode {
        /// A send WQE has succeeded.
        Request = 0 "REQ",
        ReceivedWriteWithImmediate = 1 "RESP_WR_IMM",
        Received = 2 "RESP_SEND",
        ReceivedWithImmediate = 3 "RESP_SEND_IMM",
        ReceivedWithInvalidate = 4 "RESP_SEND_INV",
        Resize = 5 "RESIZE_CQ",
        SignatureError = 12 "SIG_ERR",
        /// A send WQE has failed.
        RequestError = 13 "REQ_ERR",
        /// A receive WQE has failed.
        ReceiveError = 14 "RESP_ERR",
        /// The device has never written this entry.
        Invalid = 15 "INVALID",
    }

    /// Why a WQE failed.
    Syndrome {
        LocalLength = 0x01 "local length error",
        LocalOperation = 0x02 "local queue pair operation error",
        LocalProtection = 0x04 "local protection error",
        Flushed = 0x05 "flushed",
        WindowBind = 0x06 "memory window bind error",
        BadResponse = 0x10 "bad response",
        LocalAccess = 0x11 "local access error",
        RemoteInvalidRequest = 0x12 "remote invalid request",
        RemoteAccess = 0x13 "remote access error",
        RemoteOperation = 0x14 "remote operation error",
        RetriesExceeded = 0x15 "transport retries exceeded",
        RnrRetriesExceeded = 0x16 "receiver-not-ready retries exceeded",
        RemoteAborted = 0x22 "remote aborted",
    }
}

bareverbs_uverbs::abi_numbers! {
    /// The low bits of [`Cqe::op_own`].
    op_own: u8 { OWNER = 1, SOLICITED = 2, DATA_IN_32_BYTES = 4, DATA_IN_64_BYTES = 8 }
}

/// The last byte of an entry that the device has never written.
pub const NEVER_WRITTEN: u8 = Opcode::Invalid.code() << 4;

/// One 64-byte entry. In a ring of 128-byte entries it is the second half.
///
/// Of a failed completion only the syndromes, the user index, the queue pair and the counter are valid.
#[derive(
    Debug, Default, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Cqe {
    /// Fields of Ethernet queues.
    pub reserved0: [u8; 17],
    /// The path bits of a datagram's destination LID.
    pub path_bits: u8,
    /// Fields of Ethernet queues.
    pub reserved1: [u8; 4],
    /// A datagram's source LID.
    pub source_lid: Be16,
    /// A datagram's header kind and service level, and its source's number.
    pub flags_and_source: Be32,
    /// Fields of Ethernet queues.
    pub reserved2: [u8; 4],
    /// The 24-bit index that the queue pair was created with.
    pub user_index: Be32,
    /// The immediate value, or the key that was invalidated.
    pub immediate: Be32,
    /// Fields of tag matching.
    pub reserved3: [u8; 4],
    /// The bytes received or read.
    pub len: Be32,
    /// The device's clock. A failed completion has its vendor code and syndrome in the last two bytes.
    pub timestamp: Be64,
    /// The send WQE's opcode, and the queue pair's number.
    pub opcode_and_qp: Be32,
    /// The position of the WQE's first block.
    pub wqe_counter: Be16,
    /// Unused.
    pub signature: u8,
    /// The [`Opcode`] in the high four bits, and [`op_own`] in the low four. The device writes it last.
    pub op_own: u8,
}

const _: () = assert!(size_of::<Cqe>() == 64);

byte_conversions!(Cqe[64]);

impl Cqe {
    /// The number of its [`Opcode`].
    #[inline(always)]
    pub fn opcode(&self) -> u8 {
        self.op_own >> 4
    }

    /// Whether it reports a send or a receive that succeeded.
    #[inline(always)]
    pub fn is_success(&self) -> bool {
        self.opcode() < Opcode::Resize.code()
    }

    /// The bits of `op_own` that are clear in a success with neither data in the entry nor an invalidated key.
    pub(crate) const NOT_PLAIN: u8 = !((Opcode::ReceivedWithInvalidate.code() << 4) - 1)
        | op_own::DATA_IN_32_BYTES
        | op_own::DATA_IN_64_BYTES;

    /// Whether it reports a send or a receive that failed.
    #[inline(always)]
    pub fn is_failure(&self) -> bool {
        matches!(Opcode::from_code(self.opcode()), Some(Opcode::RequestError | Opcode::ReceiveError))
    }

    /// Whether it belongs to a send queue.
    #[inline(always)]
    pub fn is_for_send_queue(&self) -> bool {
        matches!(Opcode::from_code(self.opcode()), Some(Opcode::Request | Opcode::RequestError))
    }

    /// The index that the queue pair was created with.
    #[inline(always)]
    pub fn user_index(&self) -> u32 {
        self.user_index.get() & 0xff_ffff
    }

    /// The queue pair's number.
    #[inline(always)]
    pub fn qp_number(&self) -> u32 {
        self.opcode_and_qp.get() & 0xff_ffff
    }

    /// The position of the WQE's first block.
    #[inline(always)]
    pub fn counter(&self) -> WqeCounter {
        WqeCounter::new(self.wqe_counter.get())
    }

    /// The number of a failed completion's [`Syndrome`].
    pub fn syndrome(&self) -> u8 {
        self.timestamp.get() as u8
    }

    /// A failed completion's vendor code.
    pub fn vendor_syndrome(&self) -> u8 {
        (self.timestamp.get() >> 8) as u8
    }

    /// Every field that is valid for its opcode, in the order of its bytes.
    pub fn fields(&self) -> Vec<Field> {
        let mut list = FieldList::default();
        list.segment("completion", 0);
        if self.op_own & (op_own::DATA_IN_32_BYTES | op_own::DATA_IN_64_BYTES) == op_own::DATA_IN_32_BYTES {
            let len = (self.len.get() as usize).min(32);
            list.add(0..len, "data", format_args!("\"{}\"", self.as_bytes()[..len].escape_ascii()));
        } else if self.is_success() && !self.is_for_send_queue() {
            let source = self.flags_and_source.get();
            list.add(22..24, "source LID", self.source_lid).hex(24..25, "header and SL", source >> 24).hex(
                25..28,
                "source",
                source & 0xff_ffff,
            );
        }
        list.hex(33..36, "user index", self.user_index());
        if self.is_failure() {
            list.hex(54..55, "vendor code", self.vendor_syndrome());
            list.add(55..56, "syndrome", named(self.syndrome(), Syndrome::from_code));
        } else {
            list.hex(36..40, "immediate", self.immediate).add(44..48, "length", self.len);
            list.add(48..56, "timestamp", self.timestamp);
        }
        if self.is_for_send_queue() {
            list.add(
                56..57,
                "WQE opcode",
                named((self.opcode_and_qp.get() >> 24) as u8, wqe::Opcode::from_code),
            );
        }
        list.hex(57..60, "queue pair", self.qp_number())
            .add(60..62, "WQE counter", self.wqe_counter)
            .add(63..64, "opcode", named(self.opcode(), Opcode::from_code))
            .add(63..64, "solicited", self.op_own & op_own::SOLICITED != 0)
            .add(63..64, "owner", self.op_own & op_own::OWNER);
        list.fields
    }
}

/// A [`Cqe`] together with the rest of its entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Entry {
    cqe: Cqe,
    /// The 64 bytes before the CQE, or an atomic's result.
    first_half: [u8; 64],
}

impl Entry {
    #[inline]
    pub(crate) fn new(cqe: Cqe, mut first_half: [u8; 64]) -> Self {
        if Self::is_atomic(&cqe) {
            // The device puts a result into the host's byte order only on its way to a buffer. In a CQE it is
            // big-endian, as UCX's `rc_mlx5_common.c` shows.
            let room = if cqe.op_own & op_own::DATA_IN_64_BYTES != 0 { &first_half } else { cqe.as_bytes() };
            let result = u64::from_be_bytes(std::array::from_fn(|index| room[index]));
            first_half[..size_of::<u64>()].copy_from_slice(&result.to_ne_bytes());
        }
        Self { cqe, first_half }
    }

    fn is_atomic(cqe: &Cqe) -> bool {
        let request = wqe::Opcode::from_code((cqe.opcode_and_qp.get() >> 24) as u8);
        cqe.is_for_send_queue() && request.is_some_and(wqe::Opcode::is_atomic)
    }

    /// The bytes that arrived here in place of the WQE's buffer, into which the poller must copy them if they
    /// fit. An atomic's result is in the host's byte order, as it would be there.
    #[inline]
    pub fn data(&self) -> Option<&[u8]> {
        let room = match self.op_own & (op_own::DATA_IN_32_BYTES | op_own::DATA_IN_64_BYTES) {
            op_own::DATA_IN_32_BYTES if self.is_success() => &self.cqe.as_bytes()[..32],
            op_own::DATA_IN_64_BYTES if self.is_success() => &self.first_half,
            _ => return None,
        };
        // An atomic's completion states no length.
        if Self::is_atomic(self) {
            return Some(&self.first_half[..size_of::<u64>()]);
        }
        Some(&room[..room.len().min(self.len.get() as usize)])
    }
}

impl From<Cqe> for Entry {
    #[inline]
    fn from(cqe: Cqe) -> Self {
        Self::new(cqe, [0; 64])
    }
}

impl Deref for Entry {
    type Target = Cqe;

    #[inline(always)]
    fn deref(&self) -> &Cqe {
        &self.cqe
    }
}

impl fmt::Display for Cqe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fields::print(f, self.as_bytes(), &self.fields())
    }
}
