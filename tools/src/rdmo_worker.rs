//! `bareverbs rdmo-worker`: serves targets and initiators until it is told to stop.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use bareverbs_rdmo::{Counters, DEFAULT_PORT, Worker, WorkerOptions};
use clap::value_parser;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use serde_json::json;

use crate::Common;
use crate::units::{parse_size, parse_time};

static STOP: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on, with or without a port; port 0 picks a free one [default port: 18520]
    #[arg(long, default_value = "127.0.0.1", value_name = "ADDRESS")]
    listen: String,
    /// Messages of up to 4 KiB that each initiator may have outstanding [default: 128]
    #[arg(long, value_parser = value_parser!(u32).range(4..=1024), value_name = "COUNT")]
    window: Option<u32>,
    /// The largest payload of one request [default: 64MiB]
    #[arg(long, value_parser = parse_size, value_name = "BYTES")]
    max_payload: Option<u64>,
    /// The memory for all requests that take several messages [default: 256MiB]
    #[arg(long, value_parser = parse_size, value_name = "BYTES")]
    reassembly: Option<u64>,
    /// Targets and initiators that can be connected, together [default: 1024]
    #[arg(long, value_name = "COUNT")]
    max_connections: Option<usize>,
    /// Drop a peer whose device is silent for this long [default: 20s]
    #[arg(long, value_parser = parse_time, value_name = "SECONDS")]
    peer_timeout: Option<Duration>,
    /// Poll for this long before sleeping, such as 1ms or 10 [default: a tenth of a millisecond]
    #[arg(long, value_parser = parse_time, value_name = "SECONDS")]
    spin: Option<Duration>,
    /// Use RDMA even for memory on this host that could be mapped
    #[arg(long)]
    no_mapping: bool,
}

impl Args {
    fn options(&self) -> WorkerOptions {
        fn apply<T>(
            options: WorkerOptions,
            value: Option<T>,
            set: fn(WorkerOptions, T) -> WorkerOptions,
        ) -> WorkerOptions {
            value.into_iter().fold(options, set)
        }
        let bytes = |size: Option<u64>| size.map(|size| size.try_into().unwrap_or(usize::MAX));
        let options = WorkerOptions::new().map_memory(!self.no_mapping);
        let options = apply(options, self.window, WorkerOptions::window);
        let options = apply(options, bytes(self.max_payload), WorkerOptions::max_payload);
        let options = apply(options, bytes(self.reassembly), WorkerOptions::reassembly_bytes);
        let options = apply(options, self.max_connections, WorkerOptions::max_connections);
        let options = apply(options, self.peer_timeout, WorkerOptions::peer_timeout);
        apply(options, self.spin, WorkerOptions::spin_before_sleep)
    }
}

pub fn run(common: &Common, args: &Args) -> Result<()> {
    let addresses = crate::bench::meet::resolve(&args.listen, DEFAULT_PORT)?;
    let device = common.open_device()?;
    stop_on_signals()?;
    let mut worker = Worker::bind_with(&device, &addresses[..], &args.options())?;
    // A log that nobody reads any more must not stop the worker.
    worker.set_logger(|line| drop(writeln!(io::stderr(), "{line}")));

    let (address, name, software) = (worker.local_addr(), device.name(), device.info().is_software());
    if common.json {
        let line = json!({ "event": "listening", "address": address.to_string(), "device": name, "software": software });
        writeln!(io::stdout(), "{line}")?;
    } else {
        let hint = if address.ip().is_loopback() { "; --listen ADDRESS serves other hosts" } else { "" };
        eprintln!("listening on {address} with {}{hint}", crate::device_label(&device));
    }

    let Counters { operations, failed_operations, flushes, rdma_writes, rdma_reads, .. } =
        worker.run(&STOP)?;
    let summary = match common.json {
        true => json!({
            "event": "stopped", "operations": operations, "failed_operations": failed_operations,
            "flushes": flushes, "rdma_writes": rdma_writes, "rdma_reads": rdma_reads,
        })
        .to_string(),
        false => format!(
            "{operations} operations ({failed_operations} failed) and {flushes} flushes took {rdma_writes} writes \
             and {rdma_reads} reads"
        ),
    };
    Ok(writeln!(io::stdout(), "{summary}")?)
}

/// The first SIGTERM or SIGINT begins a shutdown, and a second one ends the process at once.
fn stop_on_signals() -> Result<()> {
    extern "C" fn stop(_: i32) {
        STOP.store(true, Ordering::Relaxed);
    }
    let flags = SaFlags::SA_RESETHAND | SaFlags::SA_RESTART;
    let action = SigAction::new(SigHandler::Handler(stop), flags, SigSet::empty());
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { sigaction(signal, &action) }.with_context(|| format!("cannot handle {signal}"))?;
    }
    Ok(())
}
