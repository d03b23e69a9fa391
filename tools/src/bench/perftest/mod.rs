//! `--perftest`: being either end of stock `ib_{write,read,send}_{bw,lat}` over RC.

pub(super) mod wire;

use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bareverbs::{Device, LinkLayer};

use self::wire::{Key, Summary, Wire};
use super::catalog::{PATH_OPTIONS, Test};
use super::meter::{Budget, Measurement, Schedule};
use super::patience::Patience;
use super::plan::Plan;
use super::record::Record;
use super::report::Report;
use super::side::{Local, Run};
use super::verbs::link::Link;
use super::verbs::ping::Player;
use super::verbs::stream::Stream;
use super::verbs::{Goal, Verb};

const TAKEN: &[&str] = &[
    "size",
    "all",
    "iters",
    "qp",
    "tx-depth",
    "rx-depth",
    "inline-size",
    "post-list",
    "cq-mod",
    "outs",
    "events",
];

/// A test that perftest has too, with perftest's defaults filled in.
pub struct Match {
    test: &'static Test,
    verb: Verb,
    goal: Goal,
    plan: Plan,
}

impl Match {
    pub fn new(test: Option<&'static Test>, plan: &Plan) -> Result<Self> {
        let test = test.context("--perftest needs the name of a test")?;
        let (verb, goal) = test.name.split_once('-').unwrap_or_default();
        let verb = match verb {
            "write" => Verb::Write,
            "send" => Verb::Send,
            "read" => Verb::Read,
            _ => bail!("--perftest has the write, send and read tests, and not {}", test.name),
        };
        let goal = if goal == "lat" { Goal::Latency } else { Goal::Bandwidth };
        // Where the server only waits, the client alone decides how long a run is.
        let alone: &[&str] = if is_one_sided(verb, goal) { &["duration", "warm-up", "rate"] } else { &[] };
        let mut plan = plan.clone();
        plan.connection.take_if(|transport| *transport == super::plan::Transport::Rc);
        plan.refuse_all_but(&[TAKEN, PATH_OPTIONS, alone], &format!("{} with --perftest", test.name))?;
        ensure!(plan.size.len() < 2, "--perftest takes one --size, or --all");

        if plan.size.is_empty() && goal == Goal::Latency {
            plan.size = vec![2];
        }
        if plan.duration.is_none() {
            plan.iters.get_or_insert(if (verb, goal) == (Verb::Write, Goal::Bandwidth) {
                5000
            } else {
                1000
            });
        }
        plan.sizes(test).into_iter().try_for_each(|size| plan.check(test, size))?;
        ensure!(plan.iters.is_none_or(|count| count >= 5), "perftest needs --iters of at least 5");
        Ok(Self { test, verb, goal, plan })
    }

    /// Plays the test on `stream`. `in_gbits` is whether the peer was given `--report_gbits`.
    pub fn play(
        &self,
        (device, local): (&Device, &Local),
        (stream, is_client): (TcpStream, bool),
        in_gbits: bool,
        mut report: Report<'_>,
    ) -> Result<()> {
        let Self { test, verb, goal, plan } = self;
        let port = local.port(device)?;
        let mut wire = Wire::new(stream, is_client, local.timeout)?;
        let terms = wire.greet(plan.path_mtu().unwrap_or(port.mtu))?;
        local.pin_thread(0)?;

        let sizes = plan.sizes(test);
        let largest = sizes.iter().copied().max().unwrap_or_default() as usize;
        let run = Run { device, plan, local, size: largest, is_client };
        let mut link = Link::new(&run, 0, (*verb, *goal), terms.cycle_bytes)?;
        let has_gid = port.link_layer == LinkLayer::Ethernet || local.gid_index.is_some();
        let key = |index| link.offer(index).map(|(endpoint, memory)| Key { endpoint, memory, has_gid });
        let keys = (0..link.flows.len()).map(key).collect::<Result<Vec<_>>>()?;

        // The six programs differ in how often they repeat their keys, before and after connecting.
        let repeats_before = *goal == Goal::Latency && *verb != Verb::Send;
        if repeats_before {
            wire.handshake(&keys[0])?;
        }
        for (index, key) in keys.iter().enumerate() {
            let Key { mut endpoint, memory, .. } = wire.handshake(key)?;
            endpoint.mtu = terms.mtu;
            link.aim(index, memory)?;
            link.connect(&run, index, &endpoint)?;
        }
        let (first, rest) =
            if *verb == Verb::Send { (&keys[..1], &keys[..]) } else { (&keys[..], &keys[..1]) };
        first.iter().chain(rest).try_for_each(|key| wire.handshake(key).map(drop))?;

        let mut summary = Summary::default();
        let is_passive = !is_client && is_one_sided(*verb, *goal);
        for (index, &size) in sizes.iter().enumerate().filter(|_| !is_passive) {
            report.progress(index, sizes.len(), test.name, size);
            link.resize(size as usize, plan.cq_mod);
            if *verb == Verb::Send {
                wire.handshake(&keys[0])?;
            }
            let counters = local.watch_counters(device)?;
            let measured = self
                .measure(&mut link, &run)
                .context("against perftest, which must have the same options")?;
            if (*verb, *goal) == (Verb::Send, Goal::Bandwidth) && plan.all {
                wire.handshake(&keys[0])?;
            }
            let mut record =
                Record::new(test.name, &Run { size: size as usize, ..run }, link.describe(measured)?);
            record.counters = counters()?;
            summary = summarise(&record, in_gbits);
            report.add(record)?;
        }
        if is_passive {
            wire.await_peer()?;
        }
        if *goal == Goal::Bandwidth && *verb != Verb::Send {
            wire.handshake(&keys[0])?;
            let theirs = wire.exchange_summary(summary)?;
            if is_passive {
                let run = Run { size: theirs.size as usize, ..run };
                report.add(Record::new(test.name, &run, as_measurement(theirs)))?;
            }
        }
        if (*verb, *goal) != (Verb::Write, Goal::Latency) {
            wire.handshake(&keys[0])?;
        }
        report.finish()?;
        wire.linger();
        Ok(())
    }

    fn measure(&self, link: &mut Link, run: &Run<'_>) -> Result<Measurement> {
        let patience = &mut Patience::new(run.local.timeout, run.local.is_crowded(1), None);
        let mut schedule = Schedule::new(&self.plan);
        let count = self.plan.iters.unwrap_or_default();
        if !is_one_sided(self.verb, self.goal) {
            // The peer counts every message. The first waits for it to start, and is not timed.
            (schedule.warm_up, schedule.run) =
                (Budget::Messages(1), Budget::Messages(count.saturating_sub(1)));
        }
        match (self.goal, self.verb, run.is_client) {
            // In perftest's write test it is the server that begins.
            (Goal::Latency, Verb::Write, true) | (Goal::Latency, Verb::Send, false) => {
                Player::new(link).return_serve(&schedule, patience)
            }
            (Goal::Latency, ..) => Player::new(link).serve(&schedule, patience),
            (Goal::Bandwidth, _, true) => Stream::new(link).send(&schedule, patience),
            (Goal::Bandwidth, _, false) => {
                let total = count * link.flows.len() as u64;
                let mut stream = Stream::new(link);
                stream.receive(patience, |stream| stream.received() > 0)?;
                let untimed = stream.received();
                Measurement::of(|| {
                    stream.receive(patience, |stream| stream.received() >= total)?;
                    Ok(stream.received() - untimed)
                })
            }
        }
    }
}

/// Whether the server takes no part in the traffic.
fn is_one_sided(verb: Verb, goal: Goal) -> bool {
    verb == Verb::Read || (verb, goal) == (Verb::Write, Goal::Bandwidth)
}

fn summarise(record: &Record, in_gbits: bool) -> Summary {
    let per_s = record.throughput.map_or(0.0, |throughput| throughput.msgs_per_s);
    let bytes_per_unit = if in_gbits { 1e9 / 8.0 } else { f64::from(1 << 20) };
    Summary {
        size: record.size_bytes,
        iterations: record.iterations,
        bandwidth: per_s * record.size_bytes as f64 / bytes_per_unit,
        million_per_s: per_s / 1e6,
    }
}

/// The client's figures. Its message rate has a known unit, and its bandwidth has not.
fn as_measurement(summary: Summary) -> Measurement {
    let seconds = summary.iterations as f64 / (summary.million_per_s * 1e6);
    let measured = match Duration::try_from_secs_f64(seconds) {
        Ok(elapsed) => Measurement { messages: summary.iterations, elapsed, ..Measurement::default() },
        Err(_) => Measurement::default(),
    };
    measured.with("measured_by", "the client")
}
