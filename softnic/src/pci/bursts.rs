//! Putting doorbells and BlueFlame copies together from the pieces of 4 or 8 bytes in which they arrive.
//!
//! Nothing in a doorbell says whether a copy of the WQE will follow, and a guest can be held up between two
//! pieces for any length of time. So a doorbell is acted on at once, and what follows it is compared with the
//! WQE as it then stood in the ring.

use std::collections::HashMap;

use bareverbs_mlx5::uar::UAR_BYTES;
use bareverbs_mlx5::wqe::{Control, Opcode};
use zerocopy::{FromZeros, IntoBytes};

use crate::engine::Violation;
use crate::firmware::LOG_BLUEFLAME_REGISTER_BYTES;

const REGISTER_BYTES: u64 = 1 << LOG_BLUEFLAME_REGISTER_BYTES;
const HALF_BYTES: u64 = REGISTER_BYTES / 2;
const DOORBELL_BYTES: usize = 8;

/// What a piece can lead to.
pub(super) trait Listener {
    /// A doorbell has come, with the rest of its control segment if it is a NOP's. Returns the WQE that it names.
    fn doorbell(&mut self, uar: u32, bytes: &[u8]) -> Vec<u8>;
    fn copied(&mut self);
    fn violation(&mut self, violation: Violation);
}

/// The latest run of writes to one half of a register.
struct Burst {
    uar: u32,
    start: u64,
    bytes: Vec<u8>,
    /// What the copy should be, once the doorbell has been passed on.
    expected: Option<Vec<u8>>,
    has_waited: bool,
}

/// The first bytes of a WQE, as far as they have come.
pub(super) fn control_of(bytes: &[u8]) -> Control {
    let mut control = Control::new_zeroed();
    control.as_mut_bytes().iter_mut().zip(bytes).for_each(|(place, byte)| *place = *byte);
    control
}

impl Burst {
    fn is_nop(&self) -> bool {
        control_of(&self.bytes).opcode() == Opcode::Nop.code()
    }

    fn ring(&mut self, listener: &mut impl Listener) {
        if self.expected.is_none() && self.bytes.len() >= DOORBELL_BYTES {
            let len = if self.is_nop() { self.bytes.len() } else { DOORBELL_BYTES };
            let wqe = listener.doorbell(self.uar, &self.bytes[..len]);
            // The kernel's test of write-combining makes a NOP's copy differ on purpose.
            self.expected = Some(if self.is_nop() { Vec::new() } else { wqe });
        }
    }

    fn extend(&mut self, piece: &[u8], listener: &mut impl Listener) {
        self.bytes.extend(piece);
        // A NOP waits for the flags in its copy, by which that test asks for a completion.
        if !self.is_nop() || self.bytes.len() >= size_of::<Control>() {
            self.ring(listener);
        }
        if self.expected.as_ref().is_some_and(|wqe| !wqe.is_empty() && self.bytes.len() >= wqe.len()) {
            self.compare(listener);
        }
    }

    fn compare(&mut self, listener: &mut impl Listener) {
        let wqe = self.expected.replace(Vec::new()).unwrap_or_default();
        if wqe.is_empty() || self.bytes.len() <= DOORBELL_BYTES {
            return;
        }
        listener.copied();
        if let Some(offset) = (0..wqe.len()).find(|&at| self.bytes.get(at) != wqe.get(at)) {
            let control = control_of(&self.bytes);
            let (qp, counter) = (control.qp_number(), control.counter().get());
            listener.violation(Violation::BlueFlameMismatch { qp, counter, offset });
        }
    }
}

/// The bursts of all send registers.
#[derive(Default)]
pub(super) struct Bursts {
    by_register: HashMap<u64, Burst>,
    /// The registers on which a NOP waits for its copy.
    waiting: Vec<u64>,
}

impl Bursts {
    /// Takes a write at `offset` in the BAR.
    pub(super) fn write(&mut self, offset: u64, piece: &[u8], listener: &mut impl Listener) {
        let register = offset - offset % REGISTER_BYTES;
        if offset.is_multiple_of(HALF_BYTES) {
            let uar = (offset / UAR_BYTES as u64) as u32;
            let burst = Burst { uar, start: offset, bytes: Vec::new(), expected: None, has_waited: false };
            if let Some(mut previous) = self.by_register.insert(register, burst) {
                previous.ring(listener);
                previous.compare(listener);
            }
        }
        // A piece that does not continue the copy leaves a hole in it, which then counts as cut short.
        let continues = |burst: &&mut Burst| burst.start + burst.bytes.len() as u64 == offset;
        if let Some(burst) = self.by_register.get_mut(&register).filter(continues) {
            burst.extend(&piece[..piece.len().min(HALF_BYTES as usize)], listener);
            self.waiting.retain(|&other| other != register);
            if burst.expected.is_none() && burst.bytes.len() >= DOORBELL_BYTES {
                self.waiting.push(register);
            }
        }
    }

    pub(super) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Passes on the NOPs whose copy has not come: all of them, or those that were waiting at the last call.
    pub(super) fn release(&mut self, all: bool, listener: &mut impl Listener) {
        self.waiting.retain(|register| {
            let Some(burst) = self.by_register.get_mut(register) else { return false };
            let is_due = std::mem::replace(&mut burst.has_waited, true) || all;
            if is_due {
                burst.ring(listener);
            }
            !is_due
        });
    }
}
