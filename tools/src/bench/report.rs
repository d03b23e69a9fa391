//! Where results go: a table, JSON or CSV on standard output, and progress on standard error.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bareverbs::Device;
use clap::Args;
use nix::unistd::{AccessFlags, access};

use super::record::Record;
use super::{catalog, plot, table};
use crate::units;

const PROGRESS_WIDTH: usize = 24;
const CSV_COLUMNS: [&str; 17] = [
    "test",
    "device",
    "size_bytes",
    "iterations",
    "verified",
    "elapsed_s",
    "min_ns",
    "mean_ns",
    "p50_ns",
    "p90_ns",
    "p99_ns",
    "p999_ns",
    "p9999_ns",
    "max_ns",
    "msgs_per_s",
    "gbit_per_s",
    "cpu_ns_per_msg",
];

#[derive(Args, Debug, Clone)]
#[command(next_help_heading = "Output")]
pub struct Output {
    /// Print comma-separated values
    #[arg(long)]
    pub csv: bool,
    /// Print the whole distribution of each latency
    #[arg(short = 'H', long, alias = "report-histogram", conflicts_with = "csv")]
    pub histogram: bool,
    /// Draw the sweep in an SVG file
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
}

impl Output {
    /// Fails now, and not when the sweep is over, if the plot has nowhere to go.
    pub fn check(&self) -> Result<()> {
        let Some(path) = &self.plot else { return Ok(()) };
        let is_svg = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg"));
        ensure!(is_svg, "--plot draws SVG, so {} should end in .svg", path.display());
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        access(folder, AccessFlags::W_OK)
            .with_context(|| format!("--plot: cannot write in {}", folder.display()))
    }
}

/// Prints the records of one session as they come.
pub struct Report<'a> {
    output: &'a Output,
    json: bool,
    /// Which device, and which peer.
    place: String,
    is_tour: bool,
    shows_progress: bool,
    records: Vec<Record>,
}

impl<'a> Report<'a> {
    pub fn new(output: &'a Output, json: bool, device: &Device, peer: &str, is_tour: bool) -> Self {
        let place = format!("{}, {peer}", crate::device_label(device));
        Self { output, json, place, is_tour, shows_progress: false, records: Vec::new() }
    }

    /// Shows that run `index` of `count` is beginning. Nothing is drawn while it lasts.
    pub fn progress(&mut self, index: usize, count: usize, test: &str, size: u64) {
        self.shows_progress = count > 1 && io::stderr().is_terminal();
        if self.shows_progress {
            let done = PROGRESS_WIDTH * index / count;
            let bar = "█".repeat(done) + &"░".repeat(PROGRESS_WIDTH - done);
            eprint!("\r  {bar} {}/{count}  {test}, {}\x1b[K", index + 1, units::size(size));
        }
    }

    fn clear_progress(&mut self) {
        if std::mem::take(&mut self.shows_progress) {
            eprint!("\r\x1b[K");
        }
    }

    pub fn add(&mut self, record: Record) -> Result<()> {
        self.clear_progress();
        let out = &mut io::stdout().lock();
        if self.json {
            writeln!(out, "{}", serde_json::to_string(&record)?)?;
        } else if self.output.csv {
            self.csv_row(out, &record)?;
        } else {
            self.table_row(out, &record)?;
        }
        self.records.push(record);
        Ok(())
    }

    fn csv_row(&self, out: &mut impl Write, record: &Record) -> Result<()> {
        if self.records.is_empty() {
            let names = CSV_COLUMNS.into_iter().chain(record.counters.keys().map(String::as_str));
            writeln!(out, "{}", names.collect::<Vec<_>>().join(","))?;
        }
        let fields = serde_json::to_value(record)?;
        let cells = CSV_COLUMNS.iter().map(|&name| match &fields[name] {
            serde_json::Value::Null => String::new(),
            serde_json::Value::String(text) if text.contains([',', '"']) => {
                format!("\"{}\"", text.replace('"', "\"\""))
            }
            serde_json::Value::String(text) => text.clone(),
            other => other.to_string(),
        });
        let cells: Vec<_> = cells.chain(record.counters.values().map(u64::to_string)).collect();
        Ok(writeln!(out, "{}", cells.join(","))?)
    }

    fn table_row(&self, out: &mut impl Write, record: &Record) -> Result<()> {
        let columns = match &record.latency {
            _ if self.is_tour => table::TOUR,
            Some(_) => table::LATENCY,
            None => table::THROUGHPUT,
        };
        let group = |record: &Record| (record.latency.is_some(), record.size_bytes);
        match self.records.last() {
            None if self.is_tour => writeln!(out, "bareverbs on {}\n", self.place)?,
            None => {
                writeln!(out, "{}: {}", record.test, catalog::find(&record.test)?.about)?;
                writeln!(out, "on {}\n{}\n", self.place, table::settings(record))?;
            }
            Some(last) if self.is_tour && group(last) != group(record) => writeln!(out)?,
            Some(_) => {}
        }
        if self.records.last().is_none_or(|last| self.output.histogram && last.latency.is_some()) {
            table::header(out, columns)?;
        }
        table::row(out, columns, record)?;
        match &record.latency {
            Some(latency) if self.output.histogram => Ok(table::histogram(out, latency)?),
            _ => Ok(()),
        }
    }

    /// Prints what follows the last row.
    pub fn finish(mut self) -> Result<()> {
        self.clear_progress();
        if let (Some(path), Some(first)) = (&self.output.plot, self.records.first()) {
            let picture = plot::svg(&self.records, &format!("{} on {}", first.test, self.place))?;
            std::fs::write(path, picture).with_context(|| format!("cannot write {}", path.display()))?;
        }
        let Some(last) = self.records.last().filter(|_| !self.json && !self.output.csv) else {
            return Ok(());
        };
        if self.records.len() > 2 && !self.is_tour {
            plot::bars(&mut io::stdout(), &self.records)?;
        }
        let notes = [
            (
                self.is_tour,
                "write-lat and send-lat are half a round trip; read-lat and atomic-lat a whole one.",
            ),
            (
                self.is_tour,
                "Small messages are posted 16 to a doorbell. `bareverbs bench --help` lists the options.",
            ),
            (last.verified, "Every byte was verified, and the figures include that work."),
            (
                last.software,
                "A software device runs on this host's CPUs: these figures say nothing about a card.",
            ),
            (cfg!(debug_assertions), "This is a debug build. Measure with `cargo run --release`."),
        ];
        let notes: String =
            notes.iter().filter(|(applies, _)| *applies).map(|(_, note)| format!("\n{note}")).collect();
        if !notes.is_empty() {
            writeln!(io::stdout(), "{notes}")?;
        }
        Ok(())
    }
}

impl Drop for Report<'_> {
    fn drop(&mut self) {
        self.clear_progress();
    }
}
