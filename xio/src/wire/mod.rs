//! The wire format, which docs/xio.md describes. Every number is big-endian.
//!
//! Parsing checks each length against the bytes that arrived, so nothing here can panic on a peer's input.

mod frame;
mod setup;

use std::ops::RangeInclusive;

pub(crate) use frame::{
    Extent, FRAME_HEADER_BYTES, FrameHeader, Kind, RECORD_HEADER_BYTES, Record, WindowUpdate, flag,
    record_len, write_record,
};
pub(crate) use setup::{Greeting, MAX_PORTAL_BYTES, Purpose, Terms, Token, Turndown};

pub(crate) const VERSION: u16 = 1;
pub(crate) const RECEIVE_DEPTHS: RangeInclusive<u16> = 4..=4096;
/// A frame acknowledges at most one window of messages, in 16 bits.
pub(crate) const WINDOW_MESSAGES: RangeInclusive<u32> = 1..=32_768;
pub(crate) const MAX_INLINE_BYTES: u32 = 1 << 20;

/// Messages travel in two lanes, each with its own order and window, so that a response never waits for room
/// that only a response would make.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lane {
    /// Requests and one-way messages.
    Calls,
    /// Responses and receipts.
    Replies,
}

impl Lane {
    pub(crate) const BOTH: [Self; 2] = [Self::Calls, Self::Replies];
}

impl<T> std::ops::Index<Lane> for [T; 2] {
    type Output = T;

    #[inline]
    fn index(&self, lane: Lane) -> &T {
        &self[lane as usize]
    }
}

impl<T> std::ops::IndexMut<Lane> for [T; 2] {
    #[inline]
    fn index_mut(&mut self, lane: Lane) -> &mut T {
        &mut self[lane as usize]
    }
}

/// A number of messages and their bytes: a window, or a running total that never wraps.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Volume {
    pub(crate) messages: u64,
    pub(crate) bytes: u64,
}

impl Volume {
    /// With one more message of `bytes`.
    #[inline]
    pub(crate) fn plus(self, bytes: u32) -> Self {
        Self { messages: self.messages + 1, bytes: self.bytes + u64::from(bytes) }
    }

    /// With one message of `bytes` fewer.
    #[inline]
    pub(crate) fn minus(self, bytes: u32) -> Self {
        Self { messages: self.messages - 1, bytes: self.bytes - u64::from(bytes) }
    }

    /// What has been added since the total was `earlier`.
    #[inline]
    pub(crate) fn since(self, earlier: Self) -> Self {
        Self { messages: self.messages - earlier.messages, bytes: self.bytes - earlier.bytes }
    }

    /// Whether either measure has reached that of `window`.
    #[inline]
    pub(crate) fn fills(self, window: Self) -> bool {
        self.messages >= window.messages || self.bytes >= window.bytes
    }

    pub(crate) fn is_within(self, other: Self) -> bool {
        self.messages <= other.messages && self.bytes <= other.bytes
    }

    #[inline]
    pub(crate) fn half(self) -> Self {
        Self { messages: self.messages.div_ceil(2), bytes: self.bytes.div_ceil(2) }
    }
}
