//! The numbers of the function's objects.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use bareverbs_mlx5::uar::UAR_BYTES;

use super::config::BAR_BYTES;
use crate::engine::Engine;
use crate::firmware::{Kind, Outcome, Refusal, Registrar};

/// The pages of the BAR before this one hold the firmware's registers and the MSI-X table.
pub(super) const FIRST_UAR: u32 = 4;

/// Hands out the numbers of a range in turn, so that a stale one stays invalid for long.
pub(super) struct Numbers {
    range: Range<u32>,
    next: u32,
    taken: HashSet<u32>,
}

impl Numbers {
    pub(super) fn new(range: Range<u32>) -> Self {
        Self { next: range.start, range, taken: HashSet::new() }
    }

    pub(super) fn take(&mut self) -> Option<u32> {
        let number =
            (self.next..self.range.end).chain(self.range.start..self.next).find(|&n| self.taken.insert(n))?;
        self.next = number + 1;
        Some(number)
    }

    /// Returns whether the number was taken.
    pub(super) fn release(&mut self, number: u32) -> bool {
        self.taken.remove(&number)
    }

    pub(super) fn is_taken(&self, number: u32) -> bool {
        self.taken.contains(&number)
    }
}

/// The numbers of every kind of object that the firmware knows.
#[derive(Default)]
pub(super) struct Pools(HashMap<Kind, Numbers>);

impl Pools {
    fn of(&mut self, kind: Kind) -> &mut Numbers {
        let range = match kind {
            Kind::Uar => FIRST_UAR..(BAR_BYTES / UAR_BYTES as u64) as u32,
            Kind::Eq => 1..1 << 8,
            // Below lie the end of a receive list and the reserved local key.
            Kind::Key => 0x10..1 << 20,
            Kind::Umem => 1..1 << 20,
            Kind::Domain | Kind::Cq | Kind::Srq => 1..1 << 16,
            Kind::Qp => 0x100..1 << 18,
            Kind::Dct => return self.of(Kind::Qp),
        };
        self.0.entry(kind).or_insert_with(|| Numbers::new(range))
    }

    pub(super) fn take(&mut self, kind: Kind) -> Outcome<u32> {
        self.of(kind).take().ok_or(Refusal::EXHAUSTED)
    }

    pub(super) fn give_back(&mut self, kind: Kind, number: u32) -> Outcome {
        self.of(kind).release(number).then_some(()).ok_or(kind.missing())
    }
}

impl<H> Registrar<H> for Pools {
    fn allocate(&mut self, _: &mut Engine<H>, kind: Kind) -> Option<u32> {
        self.of(kind).take()
    }

    fn release(&mut self, _: &mut Engine<H>, kind: Kind, number: u32) {
        self.of(kind).release(number);
    }

    fn lends(&mut self, kind: Kind, number: u32) -> bool {
        matches!(kind, Kind::Uar | Kind::Eq) && self.of(kind).is_taken(number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_reused_last_and_run_out() {
        let mut numbers = Numbers::new(4..7);
        assert_eq!([numbers.take(), numbers.take()], [Some(4), Some(5)]);
        assert!(numbers.release(4) && !numbers.release(4));
        assert_eq!([numbers.take(), numbers.take(), numbers.take()], [Some(6), Some(4), None]);
    }
}
