//! Descriptors as stream memory operations.

use super::driver::Features;
use crate::{Op, Target};

const WAIT_VALUE_32: u32 = 1;
const WRITE_VALUE_32: u32 = 2;
const WRITE_VALUE_64: u32 = 5;

const WAIT_GEQ: u32 = 0;
const WAIT_AND: u32 = 2;
const WAIT_NOR: u32 = 3;
const WAIT_FLUSH: u32 = 1 << 30;
/// Without NO_MEMORY_BARRIER, which the current API lacks anyway, a system-wide fence precedes the write.
const WRITE_FENCED: u32 = 0;

/// `CUstreamBatchMemOpParams`, as a wait or a write.
#[derive(Debug, Default, Clone, Copy)]
#[repr(C)]
pub(super) struct MemOp {
    operation: u32,
    padding: u32,
    address: u64,
    /// A 32-bit value is the low half, which on these little-endian hosts is the first.
    value: u64,
    flags: u32,
    drivers_own: [u32; 5],
}

const _: () = assert!(size_of::<MemOp>() == 48 && std::mem::offset_of!(MemOp, flags) == 24);

impl MemOp {
    fn new(operation: u32, address: u64, value: impl Into<u64>, flags: u32) -> Self {
        Self { operation, address, value: value.into(), flags, ..Self::default() }
    }

    pub(super) fn write(target: Target, value: u32) -> Self {
        Self::new(WRITE_VALUE_32, address_of(target), value, WRITE_FENCED)
    }
}

fn address_of(target: Target) -> u64 {
    target.id().get() + target.offset() as u64
}

/// Appends the operations of one step.
pub(super) fn translate(step: &[Op], features: &Features, batch: &mut Vec<MemOp>) {
    let flush = if features.can_flush && !features.orders_remote_writes { WAIT_FLUSH } else { 0 };
    let wait = |target, value: u32, test| MemOp::new(WAIT_VALUE_32, address_of(target), value, test | flush);
    for op in step {
        match *op {
            // A commit's fence precedes a store, and every write brings its own.
            Op::Fence(_) => {}
            Op::Store32 { target, value } => batch.push(MemOp::write(target, value)),
            Op::Store64 { target, value } if features.has_64_bit_stores => {
                batch.push(MemOp::new(WRITE_VALUE_64, address_of(target), value, WRITE_FENCED));
            }
            Op::Store64 { target, value } => batch.extend([
                MemOp::write(target, value as u32),
                MemOp::new(WRITE_VALUE_32, address_of(target) + 4, value >> 32, WRITE_FENCED),
            ]),
            Op::PollAnd { target, mask } => batch.push(wait(target, mask, WAIT_AND)),
            Op::PollNor { target, mask } => batch.push(wait(target, mask, WAIT_NOR)),
            Op::PollGeq { target, value } => batch.push(wait(target, value, WAIT_GEQ)),
            Op::CopyBlock { .. } => unreachable!("a GPU's queues are made without COPY_BLOCK"),
        }
    }
}
