//! The wrapping counters that software and the device share.

/// A position in a work queue: blocks ever posted to a send queue, or WQEs to a receive queue, modulo 2^16.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct WqeCounter(u16);

impl WqeCounter {
    /// The counter with this value.
    #[inline(always)]
    pub const fn new(value: u16) -> Self {
        Self(value)
    }

    /// Its value.
    #[inline(always)]
    pub const fn get(self) -> u16 {
        self.0
    }

    /// The position `steps` further on.
    #[inline(always)]
    #[must_use]
    pub const fn plus(self, steps: u16) -> Self {
        Self(self.0.wrapping_add(steps))
    }

    /// How many steps lead from `earlier` to here.
    #[inline(always)]
    pub const fn since(self, earlier: Self) -> u16 {
        self.0.wrapping_sub(earlier.0)
    }

    /// Whether this position comes after `other`. No ring holds more than half the counter's range.
    #[inline(always)]
    pub const fn is_after(self, other: Self) -> bool {
        self.since(other).cast_signed() > 0
    }
}

/// A position in a completion queue: entries ever written or consumed. The device keeps 24 bits of it.
#[derive(Debug, Default, Clone, Copy)]
#[repr(transparent)]
pub struct CqIndex(u32);

impl CqIndex {
    const MASK: u32 = 0xff_ffff;

    /// The index with this value.
    #[inline(always)]
    pub const fn new(value: u32) -> Self {
        Self(value)
    }

    /// The 24 bits that the device sees.
    #[inline(always)]
    pub const fn get(self) -> u32 {
        self.0 & Self::MASK
    }

    /// The position `steps` further on.
    #[inline(always)]
    #[must_use]
    pub const fn plus(self, steps: u32) -> Self {
        Self(self.0.wrapping_add(steps))
    }

    /// How many steps lead from `earlier` to here.
    #[inline(always)]
    pub const fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) & Self::MASK
    }

    /// The slot of this position in a ring of `entries`, a power of two.
    #[inline(always)]
    pub const fn slot(self, entries: u32) -> usize {
        (self.0 & entries.wrapping_sub(1)) as usize
    }

    /// The owner bit that the device writes at this position: the parity of the lap.
    #[inline(always)]
    pub const fn owner_bit(self, entries: u32) -> u8 {
        (self.0 & entries != 0) as u8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_queue_order_holds_across_the_wrap() {
        let before = WqeCounter::new(0xfffe);
        let after = before.plus(5);
        assert_eq!((after.get(), after.since(before)), (3, 5));
        assert!(after.is_after(before) && !before.is_after(after) && !after.is_after(after));
    }

    #[test]
    fn laps_alternate_across_both_wraps_of_a_cq_index() {
        for last in [CqIndex::new(0xff_ffff), CqIndex::new(u32::MAX)] {
            let next = last.plus(1);
            assert_eq!((last.slot(8), last.owner_bit(8)), (7, 1));
            assert_eq!((next.slot(8), next.owner_bit(8), next.get()), (0, 0, 0));
            assert_eq!(next.since(CqIndex::new(last.get())), 1);
        }
    }
}
