//! One result, in the form that `--json` prints and `bench compare` reads.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::meter::Measurement;
use super::side::Run;
use crate::text::printable;

pub const FORMAT: u32 = 1;
/// The histogram has this many buckets for each doubling of the time.
const BUCKETS_PER_OCTAVE: u32 = 4;
/// Enough for all 64 octaves.
const MAX_BUCKETS: usize = 256;
const MAX_SETTINGS: usize = 64;
/// No rate comes near this, and a plot of one that passes it could not be scaled.
const MAX_RATE: f64 = 1e30;

#[derive(Serialize, Deserialize, Debug, Clone, Default)]
#[serde(default)]
pub struct Record {
    pub format: u32,
    pub test: String,
    pub device: String,
    pub software: bool,
    pub size_bytes: u64,
    /// On all queue pairs and threads together.
    pub iterations: u64,
    pub verified: bool,
    pub elapsed_s: f64,
    #[serde(flatten)]
    pub latency: Option<Latency>,
    #[serde(flatten)]
    pub throughput: Option<Throughput>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<Baseline>,
    pub cpu_ns_per_msg: f64,
    pub settings: Map<String, Value>,
    /// How far each counter that was asked for has moved.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub counters: BTreeMap<String, u64>,
}

/// What a test of latency compares itself with.
#[derive(Serialize, Deserialize, Debug, Clone)]
pub struct Baseline {
    pub name: String,
    #[serde(flatten)]
    pub latency: Latency,
}

#[derive(Serialize, Deserialize, Debug, Clone)]
pub struct Latency {
    pub min_ns: u64,
    pub mean_ns: f64,
    pub p50_ns: u64,
    pub p90_ns: u64,
    pub p99_ns: u64,
    pub p999_ns: u64,
    pub p9999_ns: u64,
    pub max_ns: u64,
    /// The buckets that are not empty, in rising order.
    pub histogram: Vec<Bucket>,
}

#[derive(Serialize, Deserialize, Debug, Clone, Copy, PartialEq, Eq)]
pub struct Bucket {
    pub below_ns: u64,
    pub count: u64,
}

#[derive(Serialize, Deserialize, Debug, Clone, Copy)]
pub struct Throughput {
    pub msgs_per_s: f64,
    /// Of payload, in units of 10^9 bits.
    pub gbit_per_s: f64,
}

impl Record {
    pub fn new(test: &str, run: &Run<'_>, measurement: Measurement) -> Self {
        let mut measurement = measurement.with("threads", run.plan.threads());
        if let Some(rate) = run.plan.rate {
            measurement = measurement.with("offered_msgs_per_s", rate);
        }
        Self {
            test: test.to_owned(),
            device: run.device.name().to_owned(),
            software: run.device.info().is_software(),
            verified: run.plan.verify,
            ..Self::of(run.size as u64, measurement)
        }
    }

    /// A client's record of `test`, made fit for the server to keep and to print. It names no device.
    pub fn adopted(mut self, test: &str, size_bytes: u64) -> Result<Self> {
        let mut latencies = self.latency.iter().chain(self.baseline.iter().map(|other| &other.latency));
        let mut rates = self.throughput.iter().flat_map(|speed| [speed.msgs_per_s, speed.gbit_per_s]);
        ensure!(
            self.settings.len() <= MAX_SETTINGS
                && latencies.all(|times| times.histogram.len() <= MAX_BUCKETS),
            "the client's result has over {MAX_SETTINGS} settings, or over {MAX_BUCKETS} buckets"
        );
        ensure!(rates.all(|rate| (0.0..MAX_RATE).contains(&rate)), "the client reports an impossible rate");
        if let Some(baseline) = &mut self.baseline {
            baseline.name = printable(&baseline.name);
        }
        let plain = |(key, value): (String, Value)| match value {
            Value::String(text) => (printable(&key), printable(&text).into()),
            Value::Array(_) | Value::Object(_) => (printable(&key), printable(&value.to_string()).into()),
            scalar => (printable(&key), scalar),
        };
        let settings = self.settings.into_iter().map(plain).collect();
        let (test, device, counters) = (test.to_owned(), String::new(), BTreeMap::new());
        Ok(Self { test, device, size_bytes, settings, counters, ..self })
    }

    /// The figures alone.
    pub fn of(size_bytes: u64, measurement: Measurement) -> Self {
        let Measurement { messages, elapsed, cpu, latency, baseline, settings } = measurement;
        let msgs_per_s = messages as f64 / elapsed.as_secs_f64().max(1e-9);
        let throughput = Throughput { msgs_per_s, gbit_per_s: msgs_per_s * size_bytes as f64 * 8.0 / 1e9 };
        Self {
            format: FORMAT,
            size_bytes,
            iterations: messages,
            elapsed_s: elapsed.as_secs_f64(),
            throughput: latency.is_none().then_some(throughput),
            latency: latency.as_ref().map(Latency::new),
            baseline: baseline
                .map(|(name, samples)| Baseline { name: name.to_owned(), latency: Latency::new(&samples) }),
            cpu_ns_per_msg: cpu.as_nanos() as f64 / messages.max(1) as f64,
            settings,
            ..Self::default()
        }
    }
}

impl Latency {
    fn new(samples: &Histogram<u64>) -> Self {
        let mut histogram: Vec<Bucket> = Vec::new();
        for step in samples.iter_recorded() {
            let (time, count) = (step.value_iterated_to(), step.count_at_value());
            let width = 1 << time.max(1).ilog2().saturating_sub(BUCKETS_PER_OCTAVE.ilog2());
            let below_ns = (time / width + 1) * width;
            match histogram.last_mut() {
                Some(last) if last.below_ns == below_ns => last.count += count,
                _ => histogram.push(Bucket { below_ns, count }),
            }
        }
        Self {
            min_ns: samples.min(),
            mean_ns: samples.mean(),
            p50_ns: samples.value_at_quantile(0.5),
            p90_ns: samples.value_at_quantile(0.9),
            p99_ns: samples.value_at_quantile(0.99),
            p999_ns: samples.value_at_quantile(0.999),
            p9999_ns: samples.value_at_quantile(0.9999),
            max_ns: samples.max(),
            histogram,
        }
    }
}
