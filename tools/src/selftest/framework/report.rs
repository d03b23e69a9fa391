//! The report. Its header carries what a bug report needs.

use std::fmt::Display;
use std::fs;
use std::io::{self, Write};
use std::time::Duration;

use bareverbs::{Device, QpOptions};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use serde_json::{Value, json};

use super::Verdict;

pub struct Report {
    /// With `--json`, the keys that every line has. The header and the totals then go to standard error.
    json: Option<Value>,
    device: String,
    passed: usize,
    skipped: usize,
    failed: Vec<String>,
}

impl Report {
    pub fn begin(device: Device, json: bool) -> io::Result<Self> {
        let is_software = device.info().is_software();
        let report = Self {
            json: json.then(|| {
                json!({
                    "device": device.name(),
                    "software": is_software,
                    "firmware": device.firmware_version(),
                    "kernel": kernel_release(),
                })
            }),
            device: format!("{}{}", device.name(), if is_software { " (software device)" } else { "" }),
            passed: 0,
            skipped: 0,
            failed: Vec::new(),
        };
        for (topic, facts) in header(&device, &report.device) {
            report.remark(format_args!("{topic:<13}{facts}"))?;
        }
        report.remark("")?;
        Ok(report)
    }

    pub fn add(&mut self, name: &str, verdict: &Verdict, duration: Duration) -> io::Result<()> {
        match verdict {
            Verdict::Pass => self.passed += 1,
            Verdict::Skip(_) => self.skipped += 1,
            Verdict::Fail(_) => self.failed.push(name.to_owned()),
        }
        let (result, reason) = verdict.parts();
        match (&mut self.json, reason) {
            (Some(line), _) => {
                line["case"] = name.into();
                line["result"] = result.into();
                line["reason"] = reason.into();
                line["duration_ms"] = json!(duration.as_millis() as u64);
                writeln!(io::stdout(), "{line}")
            }
            (None, Some(reason)) => writeln!(io::stdout(), "{result}  {name}: {reason}"),
            (None, None) => writeln!(io::stdout(), "{result}  {name} ({} ms)", duration.as_millis()),
        }
    }

    /// Prints the totals, and returns the names of the cases that have failed.
    pub fn end(self) -> io::Result<Vec<String>> {
        let Self { passed, skipped, failed, device, .. } = &self;
        self.remark(format_args!(
            "\n{passed} passed, {} failed, {skipped} skipped on {device}",
            failed.len()
        ))?;
        Ok(self.failed)
    }

    fn remark(&self, text: impl Display) -> io::Result<()> {
        match self.json {
            Some(_) => writeln!(io::stderr(), "{text}"),
            None => writeln!(io::stdout(), "{text}"),
        }
    }
}

fn kernel_release() -> String {
    fs::read_to_string("/proc/sys/kernel/osrelease").map_or("unknown".into(), |text| text.trim().into())
}

fn header(device: &Device, name: &str) -> [(&'static str, String); 6] {
    let page_bytes = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).ok().flatten().unwrap_or(0);
    let lockable = match getrlimit(Resource::RLIMIT_MEMLOCK) {
        Ok((RLIM_INFINITY, _)) => "unlimited".to_owned(),
        Ok((bytes, _)) => format!("{bytes} bytes"),
        Err(error) => error.to_string(),
    };
    let host = format!(
        "Linux {} on {}, pages of {page_bytes} bytes, locked memory {lockable}",
        kernel_release(),
        std::env::consts::ARCH
    );
    let identity = format!(
        "{name}, driver {}, firmware {}, GUID {:016x}{}",
        device.info().driver(),
        device.firmware_version(),
        device.guid(),
        device.info().pci_address().map_or_else(String::new, pci_identity)
    );
    [
        ("bareverbs", env!("CARGO_PKG_VERSION").to_owned()),
        ("host", host),
        ("device", identity),
        ("port", port(device).unwrap_or_else(|error| error.to_string())),
        ("capabilities", format!("{:?}", device.limits())),
        ("queue pairs", queue_pairs(device).unwrap_or_else(|error| error.to_string())),
    ]
}

fn pci_identity(address: &str) -> String {
    let id = |file| fs::read_to_string(format!("/sys/bus/pci/devices/{address}/{file}")).unwrap_or_default();
    format!(", PCI {address} ({}:{})", id("vendor").trim(), id("device").trim())
}

fn port(device: &Device) -> bareverbs::Result<String> {
    let port = device.default_port()?;
    let gid =
        port.default_gid().map(|entry| format!("GID {} is {} ({})", entry.index, entry.gid, entry.kind));
    Ok(format!("{}, {}, MTU {}, {}", port.number, port.link_layer, port.mtu, gid.unwrap_or("no GID".into())))
}

fn queue_pairs(device: &Device) -> bareverbs::Result<String> {
    let qp = device.queue_pair(&device.completion_queue(256)?, &QpOptions::new())?;
    let doorbell = if qp.has_blueflame() { "BlueFlame" } else { "no BlueFlame" };
    Ok(format!("{doorbell}, {} bytes inline by default", qp.inline_bytes()))
}
