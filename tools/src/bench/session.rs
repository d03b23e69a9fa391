//! The conversation between a client and a server: a list of runs, each set up afresh.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bareverbs::Device;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::catalog::{self, Test};
use super::control::Control;
use super::meter::Measurement;
use super::plan::Plan;
use super::record::Record;
use super::report::Report;
use super::side::{Local, Run};
use super::verbs::{ATOMIC_BW, ATOMIC_LAT, READ_BW, READ_LAT, SEND_BW, SEND_LAT, WRITE_BW, WRITE_LAT};

/// A server keeps each run's record until the session ends.
pub const MAX_RUNS: usize = 256;

/// One test at one size.
#[derive(Serialize, Deserialize)]
pub struct Order {
    test: String,
    size: u64,
    plan: Plan,
}

/// What the client says first.
#[derive(Serialize, Deserialize)]
pub struct Agenda {
    pub is_tour: bool,
    orders: Vec<Order>,
}

impl Agenda {
    pub fn of(test: &Test, plan: &Plan) -> Result<Self> {
        let sizes = plan.sizes(test);
        ensure!(sizes.len() <= MAX_RUNS, "a sweep has at most {MAX_RUNS} sizes");
        let order = |size| Order { test: test.name.to_owned(), size, plan: plan.clone() };
        Self { is_tour: false, orders: sizes.into_iter().map(order).collect() }.checked()
    }

    /// Latency, message rate and bandwidth, in about ten seconds.
    pub fn tour(plan: &Plan) -> Result<Self> {
        let taken = ["iters", "duration", "warm-up", "verify", "threads", "rdma-cm", "tos"];
        plan.refuse_all_but(&[&taken, catalog::PATH_OPTIONS], "the tour; name a test")?;
        let stops: [(&[Test], u64, Option<u32>); 4] = [
            (&[WRITE_LAT, SEND_LAT, READ_LAT, ATOMIC_LAT], 8, None),
            (&[WRITE_BW, SEND_BW, READ_BW, ATOMIC_BW], 8, Some(16)),
            (&[WRITE_BW, SEND_BW, READ_BW], 64 << 10, None),
            (&[WRITE_BW, SEND_BW, READ_BW], 1 << 20, None),
        ];
        let duration = plan.duration.or(plan.iters.is_none().then_some(Duration::from_millis(600)));
        let orders = stops.iter().flat_map(|&(tests, size, post_list)| {
            let plan = Plan { duration, post_list, ..plan.clone() };
            tests.iter().map(move |test| Order { test: test.name.to_owned(), size, plan: plan.clone() })
        });
        Self { is_tour: true, orders: orders.collect() }.checked()
    }

    fn checked(self) -> Result<Self> {
        ensure!((1..=MAX_RUNS).contains(&self.orders.len()), "a session has from 1 to {MAX_RUNS} runs");
        for order in &self.orders {
            order.plan.check(catalog::find(&order.test)?, order.size)?;
        }
        Ok(self)
    }

    /// Takes the client's agenda. A test or an option that the server was given too must be the same.
    pub fn receive(control: &Control, test: Option<&Test>, plan: &Plan) -> Result<Self> {
        let agenda = control.lane(0).receive::<Self>()?.checked()?;
        for order in &agenda.orders {
            if let Some(test) = test.filter(|test| test.name != order.test) {
                let asked = if agenda.is_tour { "the tour" } else { &order.test };
                bail!("the server was started for {}, and the client asks for {asked}", test.name);
            }
            let theirs =
                Plan { size: order.plan.sizes(catalog::find(&order.test)?), ..order.plan.clone() }.given();
            for (name, value) in plan.given() {
                ensure!(
                    theirs.get(&name) == Some(&value),
                    "the server has {}, and the client has {}; a server needs no test options, since it takes \
                     its client's",
                    as_option(&name, Some(&value)),
                    as_option(&name, theirs.get(&name))
                );
            }
        }
        Ok(agenda)
    }
}

/// An option as it would be typed.
fn as_option(name: &str, value: Option<&Value>) -> String {
    match value {
        None => format!("no --{name}"),
        Some(Value::Bool(_)) => format!("--{name}"),
        Some(value) => match serde_json::from_value::<Duration>(value.clone()) {
            Ok(time) if value.is_object() => format!("--{name} {time:?}"),
            _ => format!("--{name} {}", value.to_string().trim_matches(['[', ']', '"'])),
        },
    }
}

/// One side of a session.
pub struct Session<'a> {
    pub device: &'a Device,
    pub local: &'a Local,
    pub control: &'a Control,
}

impl Session<'_> {
    fn run<'a>(&'a self, order: &'a Order, is_client: bool) -> Run<'a> {
        Run {
            device: self.device,
            plan: &order.plan,
            local: self.local,
            size: order.size as usize,
            is_client,
        }
    }

    pub fn lead(&self, agenda: &Agenda, mut report: Report<'_>) -> Result<()> {
        let server = self.control.lane(0);
        server.send(agenda)?;
        server.barrier()?;
        for (index, order) in agenda.orders.iter().enumerate() {
            report.progress(index, agenda.orders.len(), &order.test, order.size);
            let (test, run) = (catalog::find(&order.test)?, self.run(order, true));
            self.local.check_taken_by(test)?;
            let counters = self.local.watch_counters(self.device)?;
            let mut measurements = run.on_threads(self.control, test.client)?.into_iter();
            let first = measurements.next().context("no thread has run")?;
            let mut record = Record::new(test.name, &run, measurements.try_fold(first, Measurement::merge)?);
            record.counters = counters()?;
            // The server's own checks count too.
            server.receive::<()>()?;
            server.send(&record)?;
            report.add(record)?;
        }
        report.finish()
    }

    /// Serves the agenda, and prints the client's figures if there is a report to print them to.
    pub fn follow(&self, agenda: &Agenda, mut report: Option<Report<'_>>) -> Result<()> {
        let client = self.control.lane(0);
        client.barrier()?;
        for order in &agenda.orders {
            let test = catalog::find(&order.test)?;
            self.local.check_taken_by(test)?;
            let counters = self.local.watch_counters(self.device)?;
            self.run(order, false).on_threads(self.control, test.server)?;
            client.send(&())?;
            let mut record = client.receive::<Record>()?.adopted(test.name, order.size)?;
            if let Some(report) = &mut report {
                record.device = self.device.name().to_owned();
                record.software = self.device.info().is_software();
                record.counters = counters()?;
                report.add(record)?;
            }
        }
        report.map_or(Ok(()), Report::finish)
    }
}
