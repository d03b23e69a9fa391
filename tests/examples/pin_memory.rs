//! Registers a region of so many bytes, or creates a queue for so many completions, and prints the refusal.

use bareverbs::{Device, Result};

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().collect();
    let (device, amount) = (Device::open_default()?, arguments[2].parse().unwrap());
    match arguments[1].as_str() {
        "region" => device.alloc(amount as usize).map(drop),
        "completions" => device.completion_queue(amount).map(drop),
        other => panic!("{other} is neither `region` nor `completions`"),
    }
}
