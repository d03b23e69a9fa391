//! `bareverbs selftest`: one set of conformance cases that runs on any device.
//!
//! A case is a function from a freshly opened device to an [`Outcome`](support::Outcome). To add one, name it in
//! its area's `CASES`. To add an area, give it a file here and a line in [`AREAS`].

mod async_events;
mod cm;
mod cq;
mod dc;
mod devx;
mod event;
mod framework;
mod memory;
mod mw;
mod oob;
mod peer;
mod raw;
mod rc;
mod rdmo;
mod srq;
mod support;
mod uc;
mod ud;
mod xio;

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;

use self::framework::{Case, PinnedSkips, Report, Supervisor, all_cases, is_known_prefix};
use crate::Common;

/// Each area's cases, in the order in which they run.
const AREAS: &[(&str, &[Case])] = &[
    // An area that spans several files has a line for each.
    ("rc", rc::transfer::CASES),
    ("rc", rc::atomic::CASES),
    ("rc", rc::flow::CASES),
    ("rc", rc::failure::CASES),
    ("rc", rc::lifecycle::CASES),
    ("uc", uc::CASES),
    ("ud", ud::CASES),
    ("srq", srq::CASES),
    ("dc", dc::CASES),
    ("mw", mw::CASES),
    ("memory", memory::CASES),
    ("cq", cq::polling::CASES),
    ("cq", cq::notification::CASES),
    ("cq", cq::features::CASES),
    ("raw", raw::CASES),
    ("async", async_events::CASES),
    ("cm", cm::CASES),
    ("devx", devx::CASES),
    ("oob", oob::CASES),
    ("event", event::CASES),
    ("peer", peer::CASES),
    ("rdmo", rdmo::CASES),
    ("xio", xio::CASES),
];

#[derive(clap::Args)]
pub struct Args {
    /// Run only the cases whose names begin with this, such as `rc` or `rc/write`
    #[arg(value_parser = known_prefix)]
    filter: Option<String>,
    /// Print the names of the cases, and run none
    #[arg(long)]
    list: bool,
    /// Fail a case that has run for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// Fail unless the skipped cases are exactly those that FILE lists, one name or prefix a line
    #[arg(long, value_name = "FILE")]
    skips: Option<PathBuf>,
    /// Run the cases that standard input names, for the process that supervises them
    #[arg(long, hide = true)]
    worker: bool,
}

fn known_prefix(prefix: &str) -> Result<String, String> {
    if is_known_prefix(prefix) {
        return Ok(prefix.to_owned());
    }
    let mut areas: Vec<_> = AREAS.iter().map(|(area, _)| *area).collect();
    areas.sort_unstable();
    areas.dedup();
    Err(format!("no case begins with that; the areas are {}", areas.join(", ")))
}

pub fn run(common: &Common, args: &Args) -> anyhow::Result<()> {
    if args.worker {
        return framework::serve(common);
    }
    let prefix = args.filter.as_deref().unwrap_or_default();
    let mut names = all_cases().map(|(name, _)| name).filter(|name| name.starts_with(prefix));
    if args.list {
        return Ok(names.try_for_each(|name| match common.json {
            true => writeln!(io::stdout(), "{}", serde_json::json!({ "case": name })),
            false => writeln!(io::stdout(), "{name}"),
        })?);
    }

    let pinned = args.skips.as_deref().map(PinnedSkips::read).transpose()?;
    let device = common.open_device()?;
    let mut supervisor = Supervisor::new(device.name(), Duration::from_secs(args.timeout.into()));
    let mut report = Report::begin(device, common.json)?;
    for name in names {
        let (verdict, duration) = supervisor.run(&name)?;
        let verdict = pinned.iter().fold(verdict, |verdict, pinned| pinned.judge(&name, verdict));
        report.add(&name, &verdict, duration)?;
    }
    let failed = report.end()?;
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    Ok(())
}
