//! How a peer tells, from the last word of a CQE, that the device has written it.
//!
//! That word ends in the byte with the opcode and the owner bit, which the device sets to the parity of the lap. On
//! odd laps an AND waits for the bit to rise. On even laps a NOR waits for it to fall.
//!
//! A peer without NOR compares instead. Read as a little-endian word, the opcode is the top four bits, and a cyclic
//! GEQ is true for half of all words: eight opcodes. From 13 on, those are both errors (13, 14), "invalid" (15) and
//! all five successes (0 to 4). So the CPU marks an entry as vacant with an opcode from the other half.

use bareverbs::mlx5::cqe::{NEVER_WRITTEN, Opcode, op_own};

use crate::{Capabilities, Op, Target};

const _: () = assert!(cfg!(target_endian = "little"), "a GEQ must find the opcode in the top bits");

/// An opcode that no device writes.
const VACANT_OPCODE: u8 = 8;

const fn as_last_byte(byte: u8) -> u32 {
    u32::from_ne_bytes([0, 0, 0, byte])
}

/// The poll that a completion queue uses on even laps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wake {
    Nor,
    Geq,
}

impl Wake {
    /// NOR where there is a choice, since it spares the CPU a store to each entry.
    pub(crate) fn best_of(capabilities: Capabilities) -> Self {
        if capabilities.contains(Capabilities::POLL_NOR) { Self::Nor } else { Self::Geq }
    }

    /// The last byte of an entry that awaits an even lap. The CPU ignores it because of its owner bit.
    pub(crate) fn vacant(self) -> u8 {
        op_own::OWNER | if self == Self::Nor { NEVER_WRITTEN } else { VACANT_OPCODE << 4 }
    }

    #[inline]
    pub(crate) fn poll(self, last_word: Target, is_odd_lap: bool) -> Op {
        let (target, owner) = (last_word, as_last_byte(op_own::OWNER));
        match self {
            _ if is_odd_lap => Op::PollAnd { target, mask: owner },
            Self::Nor => Op::PollNor { target, mask: !owner },
            Self::Geq => Op::PollGeq { target, value: as_last_byte(Opcode::RequestError.code() << 4) },
        }
    }
}
