//! `bareverbs doctor`

mod adapter;
mod host;

use std::io::{self, Write};

use anyhow::{Result, ensure};
use serde::Serialize;

use self::host::Host;
use crate::Common;

#[derive(Serialize, Debug, Clone, Copy, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    /// Worth knowing, and matters to some.
    Note,
    /// It works, but slowly or not for everything.
    Warn,
    /// RDMA does not work.
    Fail,
}

#[derive(Serialize, Debug)]
struct Finding {
    check: &'static str,
    #[serde(rename = "result")]
    level: Level,
    detail: String,
    /// The command that mends it.
    fix: Option<String>,
}

impl Finding {
    fn ok(check: &'static str, detail: impl Into<String>) -> Self {
        Self { check, level: Level::Ok, detail: detail.into(), fix: None }
    }

    fn bad(level: Level, check: &'static str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { check, level, detail: detail.into(), fix: Some(fix.into()) }
    }
}

pub fn run(common: &Common) -> Result<()> {
    let host = Host::at("/");
    let mut adapters = bareverbs::devices()?;
    let wanted = common.device.as_deref().filter(|name| !name.is_empty());
    if let Some(name) = wanted.filter(|&name| adapters.iter().all(|info| info.name() != name)) {
        bareverbs::Device::open(name)?;
    }
    let has_adapter = adapters.iter().any(|info| info.node().is_some());
    adapters.retain(|info| wanted.map_or(info.node().is_some() || !has_adapter, |name| name == info.name()));

    let needs_kernel = adapters.iter().any(|info| info.node().is_some());
    let mut findings = vec![host.kernel()];
    findings.extend(host.modules(has_adapter));
    findings.extend([host.locked_memory(needs_kernel), host.huge_pages(), host.governor()]);
    findings.extend(adapters.iter().flat_map(|info| adapter::examine(&host, info)));

    let mut out = io::stdout().lock();
    for finding in &findings {
        if common.json {
            writeln!(out, "{}", serde_json::to_string(finding)?)?;
            continue;
        }
        let level = match finding.level {
            Level::Ok => "ok",
            Level::Note => "note",
            Level::Warn => "WARN",
            Level::Fail => "FAIL",
        };
        writeln!(out, "{level:<5} {:<11} {}", finding.check, finding.detail)?;
        if let Some(fix) = &finding.fix {
            writeln!(out, "{:17} $ {fix}", "")?;
        }
    }
    let failures = findings.iter().filter(|finding| finding.level == Level::Fail).count();
    ensure!(failures == 0, "{failures} of {} checks failed", findings.len());
    Ok(())
}
