//! The UMR WQEs that bind and invalidate a type 2 memory window.

use bareverbs_uverbs::abi::verbs::access;
use zerocopy::{FromZeros, IntoBytes};

use super::{BLOCK_BYTES, DataSegment, KeyContext, Opcode, Request, RingWriter, UNIT_BYTES, UmrControl};
use crate::WqeCounter;

/// Bits of [`UmrControl::flags`].
mod umr_flag {
    pub(super) const CHECK_QUEUE_PAIR: u8 = 1 << 3;
    pub(super) const TRANSLATION_OFFSET: u8 = 1 << 4;
    pub(super) const CHECK_FREE: u8 = 1 << 5;
    pub(super) const INLINE: u8 = 1 << 7;
}

/// Bits of [`UmrControl::mask`].
mod mask {
    pub(super) const LEN: u64 = 1;
    pub(super) const START: u64 = 1 << 6;
    pub(super) const VARIANT: u64 = 1 << 13;
    pub(super) const QUEUE_PAIR: u64 = 1 << 14;
    /// Local write, remote read, remote write and atomic.
    pub(super) const RIGHTS: u64 = 0xf << 18;
    pub(super) const FREE: u64 = 1 << 29;
}

/// The verbs' rights, and their bits in [`KeyContext::access`].
const RIGHTS: [(u32, u8); 4] = [
    (access::LOCAL_WRITE, 1 << 3),
    (access::REMOTE_READ, 1 << 4),
    (access::REMOTE_WRITE, 1 << 5),
    (access::REMOTE_ATOMIC, 1 << 6),
];
const FREE: u8 = 1 << 6;
const NO_QUEUE_PAIR: u32 = 0xffff_ff00;
const UNITS_PER_BLOCK: usize = BLOCK_BYTES / UNIT_BYTES;

/// A change to a type 2 memory window.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyChange {
    /// Opens a free window to the peer of the queue pair that posts it.
    Bind {
        /// The window's key so far.
        key: u32,
        /// The low byte of its key from now on.
        variant: u8,
        /// The memory, and the local key of its region.
        memory: DataSegment,
        /// What the peer may do, as the verbs' [`access`] flags.
        rights: u32,
    },
    /// Frees a window that was bound through the same queue pair.
    Invalidate {
        /// The window's key.
        key: u32,
    },
}

impl KeyChange {
    /// Writes the WQE into a ring, and returns its size in units.
    pub(crate) fn write(&self, flags: u8, counter: WqeCounter, queue: u64, mut ring: RingWriter) -> usize {
        let (mut umr, mut context) = (UmrControl::new_zeroed(), KeyContext::new_zeroed());
        umr.flags = umr_flag::INLINE | umr_flag::TRANSLATION_OFFSET;
        umr.mask = (mask::FREE | mask::VARIANT | mask::QUEUE_PAIR).into();
        let mut table = [DataSegment::default(); UNITS_PER_BLOCK];
        let (key, table) = match *self {
            Self::Bind { key, variant, memory, rights } => {
                umr.flags |= umr_flag::CHECK_FREE;
                umr.mask.set(umr.mask.get() | mask::LEN | mask::START | mask::RIGHTS);
                // A table is written in whole blocks.
                umr.translation_units = (UNITS_PER_BLOCK as u16).into();
                context.access =
                    RIGHTS.iter().filter(|(right, _)| rights & right != 0).map(|(_, bit)| bit).sum();
                context.qp_and_variant = (queue as u32 | u32::from(variant)).into();
                context.start = memory.address;
                context.len = u64::from(memory.len.get()).into();
                table[0] = memory;
                (key, &table[..])
            }
            Self::Invalidate { key } => {
                umr.flags |= umr_flag::CHECK_QUEUE_PAIR;
                context.free = FREE;
                context.qp_and_variant = NO_QUEUE_PAIR.into();
                (key, &table[..0])
            }
        };
        let units = 2 * UNITS_PER_BLOCK + table.len();
        let request = Request { flags, immediate: key, ..Request::new(Opcode::Umr) };
        ring.put(request.control(counter, queue, units).as_bytes());
        ring.put(umr.as_bytes());
        ring.put(context.as_bytes());
        ring.put(table.as_bytes());
        units
    }
}
