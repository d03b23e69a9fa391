//! Choosing the occasions on which a fault strikes.

use std::ops::RangeInclusive;
use std::time::Duration;

/// On which occasions a fault strikes. They count from 1, from the call that sets the fault.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum When {
    /// On none, which withdraws the fault.
    Never,
    /// On this one alone.
    Nth(u64),
    /// On this one and all later ones.
    From(u64),
    /// On each with a chance of one in so many, as the [seed](crate::SoftDevice::set_seed) decides.
    OneIn(u64),
}

#[derive(Debug)]
pub(super) struct Trigger {
    when: When,
    occasions: u64,
    random: Random,
}

impl Trigger {
    pub(super) fn new(when: When, random: Random) -> Self {
        Self { when, occasions: 0, random }
    }

    /// Counts one occasion.
    pub(super) fn fires(&mut self) -> bool {
        self.occasions += 1;
        match self.when {
            When::Never => false,
            When::Nth(chosen) => self.occasions == chosen,
            When::From(first) => self.occasions >= first,
            When::OneIn(odds) => self.random.next().checked_rem(odds) == Some(0),
        }
    }
}

/// SplitMix64. It is written out so that a seed means the same faults in every release.
#[derive(Debug, Default)]
pub(super) struct Random(u64);

impl Random {
    pub(super) fn new(seed: u64) -> Self {
        Self(seed)
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub(super) fn split(&mut self) -> Self {
        Self(self.next())
    }

    pub(super) fn within(&mut self, range: &RangeInclusive<Duration>) -> Duration {
        let spread = u64::try_from(range.end().saturating_sub(*range.start()).as_nanos()).unwrap_or(u64::MAX);
        range.start().saturating_add(Duration::from_nanos(self.next() % spread.saturating_add(1)))
    }
}
