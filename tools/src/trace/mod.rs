//! `bareverbs trace`

#[cfg(test)]
mod fuzz;
mod timeline;

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use bareverbs::mlx5::cqe::Cqe;
use bareverbs::mlx5::trace::{Kind, Reader, Record};
use bareverbs::mlx5::wqe::{Addressing, Wqe};
use clap::Args;
use serde_json::json;

use self::timeline::Timeline;
use crate::Common;
use crate::decode::entry::{Entry, hex};

#[derive(Args)]
pub struct Arguments {
    /// What a program has recorded under BAREVERBS_TRACE=FILE
    file: PathBuf,
    /// Only these queues. A queue pair's number brings its CQEs along
    #[arg(short, long, value_delimiter = ',', value_parser = parse_number, value_name = "NUMBER,...")]
    queue: Vec<u32>,
    /// Only this process
    #[arg(long, value_name = "PID")]
    process: Option<u32>,
    /// Print every field of each WQE and CQE
    #[arg(short, long)]
    verbose: bool,
    /// Write a timeline for ui.perfetto.dev, in place of printing
    #[arg(long, value_name = "FILE.json", conflicts_with = "verbose")]
    perfetto: Option<PathBuf>,
}

fn parse_number(text: &str) -> Result<u32, std::num::ParseIntError> {
    let text = text.to_ascii_lowercase();
    text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u32::from_str_radix(digits, 16))
}

/// A record, made sense of.
struct Event {
    record: Record,
    /// Since the first record of the file. Another process's clock may have been read just before.
    since_start_ns: i128,
}

impl Event {
    fn cqe(&self) -> Option<Cqe> {
        self.record.bytes[..]
            .try_into()
            .map(Cqe::from_bytes)
            .ok()
            .filter(|_| self.record.kind == Kind::Completion)
    }

    fn queue_name(&self) -> String {
        let kind = match self.record.kind {
            Kind::Completion | Kind::Arm => "cq",
            Kind::SharedReceive => "srq",
            _ => "qp",
        };
        format!("{kind} {:#x}", self.record.queue)
    }

    fn wqe(&self) -> Option<Result<Wqe<'_>, bareverbs::mlx5::wqe::DecodeError>> {
        match self.record.kind {
            Kind::Send => Some(Wqe::parse(&self.record.bytes, Addressing::Connected)),
            Kind::AddressedSend => Some(Wqe::parse(&self.record.bytes, Addressing::PerRequest)),
            _ => None,
        }
    }

    fn entry(&self) -> Entry {
        let Record { kind, position, bytes, .. } = &self.record;
        let plain = |summary| Entry::new("doorbell", summary, bytes);
        match (kind, self.wqe(), self.cqe()) {
            (_, Some(Ok(wqe)), _) => Entry::send(&wqe),
            // Raw WQEs may be anything, and are what one most wants to see.
            (_, Some(Err(error)), _) => Entry::new("wqe", format!("{error}: {}", hex(bytes, "")), bytes),
            (_, _, Some(cqe)) => Entry::completion(&cqe),
            (Kind::Receive | Kind::SharedReceive, ..) => {
                let mut entry = Entry::receive(bytes);
                entry.summary += &format!(", WQE {position}");
                entry
            }
            (Kind::Arm, ..) => plain(format!("{} at index {position}", hex(bytes, " "))),
            (Kind::Stopped, ..) => plain("the process has written its limit, and records no more".to_owned()),
            _ => plain(format!("{}, and the record says {position}", hex(bytes, " "))),
        }
    }

    fn print(&self, out: &mut impl Write, verbose: bool, as_json: bool) -> io::Result<()> {
        let (Record { kind, time_ns, process, queue, position, .. }, entry) = (&self.record, self.entry());
        if as_json {
            let mut object = entry.to_json();
            if let Some(object) = object.as_object_mut().filter(|_| !verbose) {
                object.remove("fields");
            }
            (object["kind"], object["time_ns"]) = (json!(kind.to_string()), json!(time_ns));
            (object["process"], object["queue"], object["position"]) =
                (json!(process), json!(queue), json!(position));
            return writeln!(out, "{object}");
        }
        let micros = self.since_start_ns as f64 / 1e3;
        writeln!(
            out,
            "{micros:>12.3} {process:>8}  {:<12} {kind:<11}  {}",
            self.queue_name(),
            entry.summary
        )?;
        if verbose {
            entry.details().lines().try_for_each(|line| writeln!(out, "{:23}{line}", ""))?;
        }
        Ok(())
    }
}

impl Arguments {
    fn wants(&self, event: &Event) -> bool {
        let Record { kind, process, queue, .. } = event.record;
        let is_listed = |number| self.queue.contains(&number);
        self.process.is_none_or(|wanted| wanted == process)
            && (self.queue.is_empty()
                || kind == Kind::Stopped
                || is_listed(queue)
                || event.cqe().is_some_and(|cqe| is_listed(cqe.qp_number())))
    }
}

pub fn run(common: &Common, arguments: &Arguments) -> Result<()> {
    let name = || arguments.file.display().to_string();
    let reader = File::open(&arguments.file).map(BufReader::new).and_then(Reader::new).with_context(name)?;
    let timeline = arguments.perfetto.as_deref().map(Timeline::create).transpose()?;
    show(reader, arguments, timeline, BufWriter::new(io::stdout().lock()), common.json)
}

fn show(
    reader: Reader<impl Read>,
    arguments: &Arguments,
    mut timeline: Option<Timeline<impl Write>>,
    mut out: impl Write,
    as_json: bool,
) -> Result<()> {
    if timeline.is_none() && !as_json {
        writeln!(out, "{:>12} {:>8}  {:<12} what", "µs", "process", "queue")?;
    }
    let (mut start, mut damage, mut shown) = (None, Ok(()), 0u64);
    for record in reader {
        // What precedes the damage is still worth having.
        let Ok(record) = record.map_err(|error| damage = Err(error)) else { break };
        let since_start_ns = i128::from(record.time_ns) - i128::from(*start.get_or_insert(record.time_ns));
        let event = Event { record, since_start_ns };
        if arguments.wants(&event) {
            shown += 1;
            match &mut timeline {
                Some(timeline) => timeline.add(&event)?,
                None => event.print(&mut out, arguments.verbose, as_json)?,
            }
        }
    }
    out.flush()?;
    timeline.map(Timeline::finish).transpose()?;
    match start {
        None => eprintln!("The trace is empty. Only mlx5 devices and soft0 record."),
        Some(_) if shown == 0 => eprintln!("No record is of that queue or process."),
        Some(_) => {}
    }
    damage.with_context(|| arguments.file.display().to_string())
}
