//! What a process holds, and whether that grows.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

/// What an allocator's slack and a pool's last step may add.
const SLACK: Footprint = Footprint { resident_kib: 1024, descriptors: 0, mappings: 4 };
/// Two processes on `soft0` that greet each other at the same moment have a second link. It holds a socket, the
/// peer's process and the peer's arena, and maps its rings and a window on that arena.
const SLACK_PER_PEER: Footprint = Footprint { resident_kib: 768, descriptors: 3, mappings: 2 };
const MOST_SAMPLES: usize = 4096;
/// Two for each quarter of the run.
pub const LEAST_SAMPLES: usize = 8;

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Footprint {
    pub resident_kib: usize,
    pub descriptors: usize,
    pub mappings: usize,
}

impl Footprint {
    pub fn of(pid: u32) -> Result<Self> {
        let read = |name| fs::read_to_string(format!("/proc/{pid}/{name}"));
        let pages: usize = read("statm")?.split(' ').nth(1).context("statm is cut short")?.parse()?;
        Ok(Self {
            resident_kib: pages * bareverbs::uverbs::page_size() / 1024,
            descriptors: fs::read_dir(format!("/proc/{pid}/fd"))?.count(),
            mappings: read("maps")?.lines().count(),
        })
    }
}

/// Samples from the whole run, thinned out as it gets longer.
#[derive(Default)]
pub struct History {
    samples: Vec<Footprint>,
    offered: u64,
    thinnings: u32,
}

impl History {
    pub fn add(&mut self, sample: Footprint) {
        self.offered += 1;
        if self.offered.is_multiple_of(1 << self.thinnings) {
            self.samples.push(sample);
        }
        if self.samples.len() == MOST_SAMPLES {
            self.samples = self.samples.iter().copied().step_by(2).collect();
            self.thinnings += 1;
        }
    }

    pub fn len(&self) -> usize {
        self.samples.len()
    }

    /// The medians of the second quarter, when all is warm, and of the last. It fails if they have grown.
    pub fn check_flat(&self, peers: usize) -> Result<[Footprint; 2]> {
        ensure!(self.len() >= LEAST_SAMPLES, "the run was too short to tell whether memory grows");
        let quarter = self.len() / 4;
        let [early, late] =
            [&self.samples[quarter..2 * quarter], &self.samples[self.len() - quarter..]].map(medians);
        let is_flat = |field: fn(&Footprint) -> usize| {
            field(&late) <= field(&early) + field(&SLACK) + peers * field(&SLACK_PER_PEER)
        };
        ensure!(
            is_flat(|held| held.resident_kib)
                && is_flat(|held| held.descriptors)
                && is_flat(|held| held.mappings),
            "process 0 has grown from {early} to {late}"
        );
        Ok([early, late])
    }
}

fn medians(samples: &[Footprint]) -> Footprint {
    let median = |field: fn(&Footprint) -> usize| {
        let mut values: Vec<_> = samples.iter().map(field).collect();
        *values.select_nth_unstable((samples.len() - 1) / 2).1
    };
    Footprint {
        resident_kib: median(|sample| sample.resident_kib),
        descriptors: median(|sample| sample.descriptors),
        mappings: median(|sample| sample.mappings),
    }
}

impl std::fmt::Display for Footprint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} KiB resident, {} descriptors, {} mappings",
            self.resident_kib, self.descriptors, self.mappings
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_link_to_each_peer_is_no_growth_but_one_more_descriptor_is() {
        let one_link_each = Footprint { resident_kib: 16_152, descriptors: 42, mappings: 75 };
        let two_links_each = Footprint { resident_kib: 16_488, descriptors: 48, mappings: 79 };
        let verdict = |late| {
            let mut history = History::default();
            [one_link_each, late].iter().flat_map(|&held| [held; 4]).for_each(|held| history.add(held));
            history.check_flat(2)
        };
        verdict(two_links_each).unwrap();
        verdict(Footprint { descriptors: 49, ..two_links_each }).unwrap_err();
    }
}
