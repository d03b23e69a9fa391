//! `bareverbs soak`: checked traffic between several processes, some of which are killed or stopped.

mod audit;
mod calls;
mod crew;
mod footprint;
mod protocol;
mod record;
mod stream;
mod supervisor;
mod worker;

use std::time::Duration;

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::{Common, units};

#[derive(Args)]
pub struct Arguments {
    /// Run for at least this long
    #[arg(short = 'D', long, default_value = "10s", value_parser = units::parse_time, value_name = "TIME")]
    duration: Duration,
    /// And until this many operations have completed, such as 5M or 1G
    #[arg(short = 'n', long, default_value = "0", value_parser = units::parse_count, value_name = "COUNT")]
    operations: u64,
    /// How many processes exchange traffic, each with every other
    #[arg(short, long, default_value_t = 4, value_parser = clap::value_parser!(u8).range(2..=16))]
    processes: u8,
    /// The mean time from one kill or stop to the next; 0 for none
    #[arg(long, default_value = "1s", value_parser = units::parse_time, value_name = "TIME")]
    disturb_every: Duration,
    /// How long a connection may stand still before it counts as hung
    #[arg(long, default_value = "60s", value_parser = units::parse_time, value_name = "TIME")]
    hang_timeout: Duration,
    /// Decides the traffic, and whom to kill or stop [default: a random one]
    #[arg(long)]
    seed: Option<u64>,
    /// Poll throughout, and never sleep
    #[arg(long)]
    spin: bool,
    /// Make the first process misbehave, to show that the run then fails
    #[arg(long, value_name = "HOW")]
    sabotage: Option<Sabotage>,
    /// Be one of the processes, and take orders from standard input
    #[arg(long, hide = true)]
    worker: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
enum Sabotage {
    /// Skip a message
    Lose,
    /// Skip the last message of the run
    LoseLast,
    /// Send a message twice
    Double,
    /// Swap two messages
    Reorder,
    /// Flip a bit
    Corrupt,
    /// Stop sending
    Hang,
    /// Keep allocating
    Leak,
}

pub fn run(common: &Common, arguments: &Arguments) -> Result<()> {
    if arguments.worker { worker::run(&common.open_device()?) } else { supervisor::run(common, arguments) }
}
