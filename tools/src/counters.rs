//! `bareverbs counters`

use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use serde_json::json;

use crate::Common;
use crate::units::{self, parse_time};

#[derive(Args)]
pub struct Arguments {
    /// The device's port [default: the first that is active, or else 1]
    #[arg(short, long, value_name = "PORT")]
    ib_port: Option<u8>,
    /// Wait this long, and print only what has changed
    #[arg(short = 'D', long, value_parser = parse_time, value_name = "SECONDS")]
    duration: Option<Duration>,
}

pub fn run(common: &Common, arguments: &Arguments) -> Result<()> {
    let device = common.open_device()?;
    let port = arguments.ib_port.unwrap_or_else(|| device.default_port().map_or(1, |port| port.number));
    let mut counters = device.counters(port)?;
    let mut out = io::stdout().lock();
    if let Some(duration) = arguments.duration {
        thread::sleep(duration);
        counters = &device.counters(port)? - &counters;
    }
    if !common.json {
        let span =
            arguments.duration.map_or_else(String::new, |time| format!(", what has changed in {time:?}"));
        writeln!(out, "{}, port {port}{span}", crate::device_label(&device))?;
    }
    for (name, value) in counters.iter().filter(|&(_, value)| value != 0 || arguments.duration.is_none()) {
        if common.json {
            writeln!(
                out,
                "{}",
                json!({"device": device.name(), "port": port, "counter": name, "value": value})
            )?;
        } else {
            writeln!(out, "  {name:<48} {:>20}", units::count(value))?;
        }
    }
    Ok(())
}
