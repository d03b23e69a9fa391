//! The options that shape a test. The client sends them to the server, which checks them again.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bareverbs::DoorbellMode;
use bareverbs::{ConnectOptions, Mtu};
use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::catalog::Test;
use crate::units::{self, parse_count, parse_size, parse_time};

const MAX_SIZE: u64 = 1 << 30;
/// For the messages of all queue pairs and threads of one side.
const MAX_MEMORY: u64 = 4 << 30;
const MAX_QUEUE_ENTRIES: u64 = 1 << 22;
const MAX_DURATION: Duration = Duration::from_secs(24 * 60 * 60);
pub const MAX_THREADS: u32 = 256;
pub const DEFAULT_TX_DEPTH: u32 = 128;
pub const DEFAULT_RX_DEPTH: u32 = 512;

/// The options that every test takes.
const UNIVERSAL: [&str; 7] = ["size", "all", "iters", "duration", "warm-up", "verify", "threads"];

const PATH_BY_HAND: [&str; 5] = ["mtu", "sl", "tclass", "flow-label", "outs"];

/// Each field is named as its long option, which is how a [`Test`] lists those that it takes.
#[derive(Args, Serialize, Deserialize, Debug, Default, Clone)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
#[command(next_help_heading = "The test (a server takes these from its client)")]
pub struct Plan {
    /// The message size, such as 512, 4k or 1MiB; several, with commas, make a sweep [default: 8 for latency,
    /// 64KiB for bandwidth]
    #[arg(short, long, value_parser = parse_size, value_delimiter = ',', value_name = "BYTES")]
    pub size: Vec<u64>,
    /// Sweep the sizes from 2 bytes to 8 MiB
    #[arg(short, long, conflicts_with = "size")]
    pub all: bool,
    /// Measure this many messages on each queue pair
    #[arg(short = 'n', long, value_parser = parse_count, value_name = "COUNT")]
    pub iters: Option<u64>,
    /// Measure for this long, such as 10 or 200ms [default: 1s, or 250ms for each size of a sweep]
    #[arg(short = 'D', long, value_parser = parse_time, conflicts_with = "iters", value_name = "SECONDS")]
    pub duration: Option<Duration>,
    /// Send this many messages before measuring [default: a tenth of the run, up to 1000 messages or 100ms]
    #[arg(long, value_parser = parse_count, value_name = "COUNT")]
    pub warm_up: Option<u64>,
    /// Check every byte of every message; the figures then include that work
    #[arg(long)]
    pub verify: bool,
    /// Offer this many messages a second in all, and count latency from when each was due
    #[arg(long, value_parser = parse_count, value_name = "COUNT")]
    pub rate: Option<u64>,
    /// Run this many threads on each side, each with queues of its own [default: 1]
    #[arg(long, value_name = "COUNT")]
    pub threads: Option<u32>,
    /// Queue pairs for each thread [default: 1]
    #[arg(short, long, value_name = "COUNT")]
    pub qp: Option<u32>,
    /// Requests in flight on each queue pair [default: 128]
    #[arg(short, long, value_name = "COUNT")]
    pub tx_depth: Option<u32>,
    /// Receives posted on each queue pair [default: 512]
    #[arg(short, long, value_name = "COUNT")]
    pub rx_depth: Option<u32>,
    /// The transport [default: RC]
    #[arg(short, long, ignore_case = true, value_name = "TYPE")]
    pub connection: Option<Transport>,
    /// The path MTU, from 256 to 4096 [default: the smaller port's]
    #[arg(short, long, value_parser = parse_size, value_name = "BYTES")]
    pub mtu: Option<u64>,
    /// Send messages of up to this size inline [default: 220 for latency, 28 for bandwidth]
    #[arg(short = 'I', long, alias = "inline_size", value_parser = parse_size, value_name = "BYTES")]
    pub inline_size: Option<u64>,
    /// Post this many requests with one doorbell [default: 1]
    #[arg(short = 'l', long, alias = "post_list", value_name = "COUNT")]
    pub post_list: Option<u32>,
    /// Ask for a completion once in this many requests [default: 32, or 1 above 8 KiB]
    #[arg(short = 'Q', long, value_name = "COUNT")]
    pub cq_mod: Option<u32>,
    /// Send in both directions at once, and report the sum
    #[arg(short, long)]
    pub bidirectional: bool,
    /// Sleep on completion events in place of polling
    #[arg(short, long)]
    pub events: bool,
    /// The atomic operation [default: FETCH_AND_ADD]
    #[arg(short = 'A', long, alias = "atomic_type", ignore_case = true, value_name = "TYPE")]
    pub atomic_type: Option<AtomicType>,
    /// Reads or atomics outstanding on the wire [default: the device's limit]
    #[arg(short, long, value_name = "COUNT")]
    pub outs: Option<u8>,
    /// How an mlx5 queue pair rings the device [default: BlueFlame where there is a register]
    #[arg(long, value_name = "KIND")]
    pub doorbell: Option<Doorbell>,
    /// Let a CUDA stream on the first GPU be the peer of peer-lat, in place of a thread
    #[arg(long)]
    pub cuda: bool,
    /// Connect through rdma_cm
    #[arg(short = 'R', long, alias = "rdma_cm")]
    pub rdma_cm: bool,
    /// The type of service of an rdma_cm connection
    #[arg(short = 'T', long, requires = "rdma_cm", value_name = "TOS")]
    pub tos: Option<u8>,
    /// The service level, from 0 to 15 [default: 0]
    #[arg(short = 'S', long, value_name = "LEVEL")]
    pub sl: Option<u8>,
    /// The traffic class [default: 0]
    #[arg(long, value_name = "CLASS")]
    pub tclass: Option<u8>,
    /// The 20-bit flow label [default: 0]
    #[arg(long, alias = "flow_label", value_name = "LABEL")]
    pub flow_label: Option<u32>,
    /// The acknowledgement timeout, as 4.096 µs times 2 to this power; 0 is for ever [default: 14]
    #[arg(short = 'u', long, value_name = "EXPONENT")]
    pub qp_timeout: Option<u8>,
}

#[derive(ValueEnum, Serialize, Deserialize, Debug, Clone, Copy, PartialEq, Eq)]
#[value(rename_all = "UPPER")]
#[serde(rename_all = "UPPERCASE")]
pub enum Transport {
    Rc,
    Uc,
    Ud,
    Dc,
}

#[derive(ValueEnum, Serialize, Deserialize, Debug, Clone, Copy, PartialEq, Eq)]
#[value(rename_all = "SCREAMING_SNAKE_CASE")]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum AtomicType {
    FetchAndAdd,
    CmpAndSwap,
}

#[derive(ValueEnum, Serialize, Deserialize, Debug, Clone, Copy, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Doorbell {
    Blueflame,
    Plain,
}

impl Plan {
    /// The options that were given, by name.
    pub fn given(&self) -> Map<String, Value> {
        let Ok(Value::Object(mut options)) = serde_json::to_value(self) else { return Map::new() };
        options.retain(|_, value| {
            !(value.is_null() || *value == false || value.as_array().is_some_and(Vec::is_empty))
        });
        options
    }

    /// Fails on the first option that was given and is not among `taken`.
    pub fn refuse_all_but(&self, taken: &[&[&str]], by: &str) -> Result<()> {
        match self.given().keys().find(|name| !taken.iter().any(|group| group.contains(&name.as_str()))) {
            Some(name) => bail!("--{name} does not apply to {by}"),
            None => Ok(()),
        }
    }

    /// The sizes at which `test` runs.
    pub fn sizes(&self, test: &Test) -> Vec<u64> {
        match &self.size[..] {
            _ if self.all => (1..=23)
                .map(|shift| 1 << shift)
                .filter(|size| test.sizes.contains(size) && *size <= self.largest())
                .collect(),
            [] => vec![test.default_size.min(self.largest())],
            sizes => sizes.to_vec(),
        }
    }

    /// The longest message of the transport.
    fn largest(&self) -> u64 {
        if self.connection == Some(Transport::Ud) { self.mtu.unwrap_or(4096) } else { u64::MAX }
    }

    pub fn transport(&self) -> bareverbs::Transport {
        match self.connection {
            None | Some(Transport::Rc) => bareverbs::Transport::Rc,
            Some(Transport::Uc) => bareverbs::Transport::Uc,
            Some(Transport::Ud) => bareverbs::Transport::Ud,
            Some(Transport::Dc) => bareverbs::Transport::Dc,
        }
    }

    pub fn is_sweep(&self) -> bool {
        self.all || self.size.len() > 1
    }

    pub fn threads(&self) -> u32 {
        self.threads.unwrap_or(1)
    }

    pub fn tx_depth(&self) -> u32 {
        self.tx_depth.unwrap_or(DEFAULT_TX_DEPTH)
    }

    pub fn path_mtu(&self) -> Option<Mtu> {
        Mtu::from_bytes(self.mtu?.try_into().ok()?)
    }

    pub fn doorbell_mode(&self) -> DoorbellMode {
        if self.doorbell == Some(Doorbell::Plain) { DoorbellMode::Shared } else { DoorbellMode::Automatic }
    }

    pub fn ack_timeout(&self) -> Duration {
        match self.qp_timeout.unwrap_or(14) {
            0 => Duration::MAX,
            exponent => Duration::from_nanos(4096 << exponent),
        }
    }

    pub fn connect_options(&self) -> ConnectOptions {
        ConnectOptions::new()
            .service_level(self.sl.unwrap_or(0))
            .traffic_class(self.tclass.unwrap_or(0))
            .flow_label(self.flow_label.unwrap_or(0))
            // InfiniBand carries these two only in a global route header.
            .global_route(self.tclass.is_some() || self.flow_label.is_some())
            .ack_timeout(self.ack_timeout())
            .rnr_delay(Duration::from_micros(10))
            .read_depth(self.outs)
    }

    fn check_transport(&self, test: &Test, size: u64) -> Result<()> {
        let (transport, is_send) = (self.transport(), test.name.starts_with("send"));
        let has_verb = match self.connection {
            Some(Transport::Ud) => is_send,
            Some(Transport::Uc) => is_send || test.name.starts_with("write"),
            _ => true,
        };
        ensure!(has_verb, "--connection {transport} cannot carry {}", test.name);
        ensure!(!self.rdma_cm || transport == bareverbs::Transport::Rc, "--rdma-cm connects only RC");
        ensure!(
            transport.is_reliable() || !(is_send && self.bidirectional),
            "--bidirectional does not apply to sends on {transport}"
        );
        ensure!(
            transport.is_reliable() || self.qp_timeout.is_none(),
            "--qp-timeout does not apply to {transport}"
        );
        ensure!(size <= self.largest(), "a datagram is one packet, of at most {} bytes", self.largest());
        Ok(())
    }

    /// Checks that `test` takes these options, and that running it at `size` stays within the limits.
    pub fn check(&self, test: &Test, size: u64) -> Result<()> {
        self.refuse_all_but(&[&UNIVERSAL, &test.options.concat()], test.name)?;
        let (least, most) = (*test.sizes.start(), MAX_SIZE.min(*test.sizes.end()));
        ensure!(least < most || size == least, "{} moves {least} bytes at a time, not {size}", test.name);
        let depth = self.tx_depth().into();
        let wide = |value: Option<u32>| value.map(u64::from);
        for (name, value, range) in [
            ("size", Some(size), least..=most),
            ("iters", self.iters, 1..=1 << 40),
            ("warm-up", self.warm_up, 0..=1 << 40),
            ("rate", self.rate, 1..=1_000_000_000),
            ("threads", wide(self.threads), 1..=MAX_THREADS.into()),
            ("qp", wide(self.qp), 1..=4096),
            ("tx-depth", wide(self.tx_depth), 1..=16384),
            ("rx-depth", wide(self.rx_depth), 1..=16384),
            ("inline-size", self.inline_size, 0..=1024),
            ("post-list", wide(self.post_list), 1..=depth),
            ("cq-mod", wide(self.cq_mod), 1..=depth),
            ("outs", self.outs.map(u64::from), 1..=255),
            ("sl", self.sl.map(u64::from), 0..=15),
            ("flow-label", wide(self.flow_label), 0..=0xf_ffff),
            ("qp-timeout", self.qp_timeout.map(u64::from), 0..=31),
        ] {
            if let Some(value) = value.filter(|value| !range.contains(value)) {
                let why = if matches!(name, "post-list" | "cq-mod") { ", the --tx-depth" } else { "" };
                bail!("--{name} is {value}, but must be from {} to {}{why}", range.start(), range.end());
            }
        }
        ensure!(
            self.mtu.is_some() == self.path_mtu().is_some(),
            "--mtu must be 256, 512, 1024, 2048 or 4096"
        );
        ensure!(
            self.duration.is_none_or(|duration| !duration.is_zero() && duration <= MAX_DURATION),
            "--duration must be more than 0, and at most a day"
        );
        self.check_transport(test, size)?;
        let given = self.given();
        if let Some(name) = PATH_BY_HAND.iter().find(|&&name| self.rdma_cm && given.contains_key(name)) {
            bail!("--{name} does not apply with --rdma-cm, which chooses the path; --tos steers that");
        }

        let queue_pairs = u64::from(self.threads() * self.qp.unwrap_or(1));
        ensure!(
            queue_pairs * 2 * size <= MAX_MEMORY,
            "{queue_pairs} queue pairs with two buffers of {} each pass the limit of {} for a side",
            units::size(size),
            units::size(MAX_MEMORY)
        );
        let entries = queue_pairs * (depth + u64::from(self.rx_depth.unwrap_or(DEFAULT_RX_DEPTH)));
        ensure!(
            entries <= MAX_QUEUE_ENTRIES,
            "the queues would hold {entries} requests in all, and the limit is {MAX_QUEUE_ENTRIES}"
        );
        Ok(())
    }
}
