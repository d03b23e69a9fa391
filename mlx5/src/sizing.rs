//! The sizes of a queue pair's rings.

use bareverbs_uverbs::abi::verbs::QpCapacities;

use crate::abi::AllocContextResponse;
use crate::wqe::{AddressVector, BLOCK_BYTES, INLINE_HEADER_BYTES, MAX_UNITS, UNIT_BYTES};
use crate::{Error, QpOptions, Result, Transport};

/// A UMR's control segments, key context and inline translation.
const BIND_BYTES: u64 = 3 * BLOCK_BYTES as u64;
/// Half the range of a WQE counter, beyond which two positions could not be ordered.
const MAX_RING_ENTRIES: u32 = 1 << 15;

/// The layout of a queue pair's buffer: the receive ring, and directly behind it the send ring.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Geometry {
    /// The number of receive WQEs: a power of two, or 0.
    pub receive_entries: u32,
    /// The size of each, in bytes: a power of two.
    pub receive_stride: u32,
    /// The number of 64-byte blocks in the send ring: a power of two.
    pub send_blocks: u32,
    /// What fits, which is at least what was asked for.
    pub granted: QpCapacities,
}

impl Geometry {
    /// Sizes the rings so that they hold `asked`, even if every request is of the largest kind.
    pub(crate) fn new(
        asked: &QpCapacities,
        options: &QpOptions,
        terms: &AllocContextResponse,
    ) -> Result<Self> {
        const UNIT: u64 = UNIT_BYTES as u64;
        const ADDRESS: u64 = size_of::<AddressVector>() as u64;

        // An atomic has one unit more than a write, but with its one segment it fits the same blocks.
        let header_bytes = match options.transport {
            _ if options.windows => BIND_BYTES,
            Transport::Rc | Transport::Uc => 2 * UNIT,
            Transport::Ud => UNIT + ADDRESS,
            Transport::Dc => 2 * UNIT + ADDRESS,
        };
        let largest_wqe = u64::from(terms.max_sq_desc_sz).min(MAX_UNITS as u64 * UNIT);
        let largest_data = largest_wqe.saturating_sub(header_bytes);
        let (segments, inline) = (u64::from(asked.max_send_sge), u64::from(asked.max_inline_data));
        Error::check_limit("the number of send segments", segments, largest_data / UNIT)?;
        Error::check_limit(
            "the inline size",
            inline,
            largest_data.saturating_sub(INLINE_HEADER_BYTES as u64),
        )?;
        let data_bytes = (segments * UNIT).max(INLINE_HEADER_BYTES as u64 + inline);
        let wqe_blocks = (header_bytes + data_bytes).div_ceil(BLOCK_BYTES as u64) as u32;
        let deepest = terms.max_send_wqebb.min(MAX_RING_ENTRIES) / wqe_blocks;
        Error::check_limit("the send depth", asked.max_send_wr.into(), deepest)?;
        let send_blocks = (asked.max_send_wr.max(1) * wqe_blocks).next_power_of_two();
        let data_room = (u64::from(wqe_blocks) * BLOCK_BYTES as u64 - header_bytes).min(largest_data) as u32;

        let most_segments = u64::from(terms.max_rq_desc_sz) / UNIT;
        Error::check_limit("the number of receive segments", asked.max_recv_sge.into(), most_segments)?;
        Error::check_limit(
            "the receive depth",
            asked.max_recv_wr.into(),
            terms.max_recv_wr.min(MAX_RING_ENTRIES),
        )?;
        let receive_stride = asked.max_recv_sge.next_power_of_two() * UNIT as u32;
        let receive_entries = match asked.max_recv_wr {
            0 => 0,
            // A ring of less than one block would misalign the send ring behind it.
            depth => depth.next_power_of_two().max(BLOCK_BYTES as u32 / receive_stride),
        };

        let granted = QpCapacities {
            max_send_wr: send_blocks / wqe_blocks,
            max_recv_wr: receive_entries,
            max_send_sge: data_room / UNIT as u32,
            max_recv_sge: if receive_entries == 0 { 0 } else { receive_stride / UNIT as u32 },
            max_inline_data: data_room.saturating_sub(INLINE_HEADER_BYTES as u32),
        };
        Ok(Self { receive_entries, receive_stride, send_blocks, granted })
    }

    /// Where the send ring begins, in bytes.
    pub fn send_offset(&self) -> usize {
        self.receive_entries as usize * self.receive_stride as usize
    }

    /// The size of the whole buffer, in bytes.
    pub fn bytes(&self) -> usize {
        self.send_offset() + self.send_blocks as usize * BLOCK_BYTES
    }
}
