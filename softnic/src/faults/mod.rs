//! Faults on demand: what a program has asked one open device to do wrong, and when.
//!
//! The engine, the device file and the connection manager each consult the [`Script`] of their file.

mod trigger;

use std::collections::BTreeMap;
use std::io;
use std::ops::RangeInclusive;
use std::time::Duration;

use bareverbs_mlx5::cqe::Syndrome;

pub use trigger::When;
use trigger::{Random, Trigger};

/// Something of which a device can [run out](crate::SoftDevice::set_limit).
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Resource {
    /// Protection domains. An open device has one from the start.
    Domains,
    /// Memory regions.
    Regions,
    /// The bytes in all memory regions, as under a locked-memory limit.
    RegisteredBytes,
    /// Memory windows.
    Windows,
    /// Completion queues.
    CompletionQueues,
    /// Queue pairs of every transport.
    QueuePairs,
    /// Shared receive queues.
    SharedReceiveQueues,
    /// Address handles.
    AddressHandles,
    /// Doorbell pages (UARs).
    DoorbellPages,
}

/// A point in a work request's life at which it can be failed.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Stage {
    Request,
    Completion,
    Receive,
}

/// The two classes of call on the control path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Command {
    Ordinary,
    /// Resetting or destroying, whose failure makes a careful caller leak.
    Teardown,
}

#[derive(Debug, Default)]
pub(crate) struct Script {
    /// Each fault draws its own stream from this one when it is set, so that threads cannot reorder the draws.
    seeds: Random,
    stages: [Option<(Trigger, Syndrome)>; 3],
    commands: [Option<(Trigger, i32)>; 2],
    delay: Option<(Random, RangeInclusive<Duration>)>,
    pub(crate) limits: BTreeMap<Resource, u64>,
    pub(crate) is_port_down: bool,
    pub(crate) is_removed: bool,
    pub(crate) injected: u64,
}

impl Script {
    pub(crate) fn set_seed(&mut self, seed: u64) {
        self.seeds = Random::new(seed);
    }

    pub(crate) fn fail_stage(&mut self, stage: Stage, when: When, syndrome: Syndrome) {
        self.stages[stage as usize] = Some((Trigger::new(when, self.seeds.split()), syndrome));
    }

    pub(crate) fn fail_command(&mut self, command: Command, when: When, errno: i32) {
        self.commands[command as usize] = Some((Trigger::new(when, self.seeds.split()), errno));
    }

    pub(crate) fn delay_completions(&mut self, range: RangeInclusive<Duration>) {
        self.delay = Some((self.seeds.split(), range)).filter(|(_, range)| !range.end().is_zero());
    }

    /// Counts one work request at `stage`, and fails if its turn has come.
    pub(crate) fn pass_stage(&mut self, stage: Stage) -> Result<(), Syndrome> {
        pass(&mut self.stages[stage as usize], &mut self.injected)
    }

    /// Counts one call, and fails if its turn has come.
    pub(crate) fn pass_command(&mut self, command: Command) -> io::Result<()> {
        pass(&mut self.commands[command as usize], &mut self.injected).map_err(io::Error::from_raw_os_error)
    }

    pub(crate) fn next_delay(&mut self) -> Option<Duration> {
        self.delay.as_mut().map(|(random, range)| random.within(range))
    }
}

fn pass<Failure: Copy>(fault: &mut Option<(Trigger, Failure)>, injected: &mut u64) -> Result<(), Failure> {
    let Some((trigger, failure)) = fault else { return Ok(()) };
    if trigger.fires() {
        *injected += 1;
        return Err(*failure);
    }
    Ok(())
}
