//! The process that starts the workers, disturbs them, and judges the run.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::signal::Signal;
use serde_json::json;

use super::Arguments;
use super::audit::Audit;
use super::crew::Crew;
use super::footprint::{Footprint, History, LEAST_SAMPLES};
use super::protocol::{Briefing, Contact, Report, Totals, WorkerId};
use super::record::scramble;
use crate::{Common, Usage, device_label, units};

const TICK: Duration = Duration::from_millis(10);
const SAMPLE_EVERY: Duration = Duration::from_millis(50);
const ANNOUNCE_EVERY: Duration = Duration::from_secs(30);
/// Longer than all the retries of a request take.
const LONGEST_STOP: Duration = Duration::from_secs(1);
/// It is stopped like the others but never killed, so that whatever it leaks adds up.
const VETERAN: WorkerId = 0;

struct Supervisor<'a> {
    arguments: &'a Arguments,
    seed: u64,
    draws: u64,
    crew: Crew,
    contacts: Vec<Contact>,
    audit: Audit,
    history: History,
    next_id: WorkerId,
    /// The live workers' own, and under `None` the sum of the dead ones'.
    totals: BTreeMap<Option<WorkerId>, Totals>,
    /// Who is stopped, since when, and for how long.
    stopped: Vec<(WorkerId, Instant, Duration)>,
    kills: u64,
    stops: u64,
}

pub fn run(common: &Common, arguments: &Arguments) -> Result<()> {
    if arguments.hang_timeout < 2 * LONGEST_STOP {
        let problem = anyhow!("--hang-timeout must be at least {:?}, to outlast a stop", 2 * LONGEST_STOP);
        return Err(Usage(problem).into());
    }
    let (name, label) =
        common.open_device().map(|device| (device.name().to_owned(), device_label(&device)))?;
    let seed = arguments.seed.unwrap_or_else(|| RandomState::new().hash_one(()) >> 32);
    eprintln!("{} processes on {label}, with seed {seed}", arguments.processes);
    let mut supervisor = Supervisor::new(arguments, seed, &name);
    let start = Instant::now();
    let [early, late] = supervisor.soak().with_context(|| {
        let done = units::count(supervisor.total().operations);
        format!("the soak has failed after {:.1?} and {done} operations, with seed {seed}", start.elapsed())
    })?;

    let (Totals { operations, bytes }, seconds) = (supervisor.total(), start.elapsed().as_secs_f64());
    let Supervisor { kills, stops, .. } = supervisor;
    let summary = match common.json {
        true => json!({
            "device": name, "seed": seed, "processes": arguments.processes, "duration_s": seconds,
            "operations": operations, "checked_bytes": bytes, "kills": kills, "stops": stops,
            "early": early, "late": late,
        })
        .to_string(),
        false => format!(
            "{} operations ({}) and {} GB in {seconds:.1} s on {label}, through {kills} kills and {stops} stops\n\
             nothing was lost, doubled, reordered or hung\n\
             process {VETERAN}, second quarter: {early}\n\
             process {VETERAN}, last quarter:   {late}",
            units::count(operations),
            units::rate(operations as f64 / seconds),
            units::figure(bytes as f64 / 1e9),
        ),
    };
    Ok(writeln!(io::stdout(), "{summary}")?)
}

impl<'a> Supervisor<'a> {
    fn new(arguments: &'a Arguments, seed: u64, device: &str) -> Self {
        let (contacts, audit, history, totals, stopped) = Default::default();
        let crew = Crew::new(device);
        Self {
            arguments,
            seed,
            draws: 0,
            crew,
            contacts,
            audit,
            history,
            next_id: 0,
            totals,
            stopped,
            kills: 0,
            stops: 0,
        }
    }

    fn soak(&mut self) -> Result<[Footprint; 2]> {
        let start = Instant::now();
        (0..self.arguments.processes).try_for_each(|_| self.recruit())?;
        self.settle()?;
        let (mut calm, mut sampled, mut announced) = ((Instant::now(), self.draw_calm()), start, start);
        loop {
            self.attend()?;
            self.audit.check_moving(self.arguments.hang_timeout)?;
            if sampled.elapsed() >= SAMPLE_EVERY && self.audit.is_settled() {
                self.history.add(Footprint::of(self.crew.pid(VETERAN).context("process 0 is gone")?)?);
                sampled = Instant::now();
            }
            let operations = self.total().operations;
            if announced.elapsed() >= ANNOUNCE_EVERY {
                let (seconds, done) = (start.elapsed().as_secs(), units::count(operations));
                eprintln!("{seconds} s: {done} operations, {} kills, {} stops", self.kills, self.stops);
                announced = Instant::now();
            }
            let has_done_enough =
                start.elapsed() >= self.arguments.duration && operations >= self.arguments.operations;
            if has_done_enough && self.history.len() >= LEAST_SAMPLES {
                break;
            }
            if !has_done_enough && !self.arguments.disturb_every.is_zero() && calm.0.elapsed() >= calm.1 {
                self.disturb()?;
                calm = (Instant::now(), self.draw_calm());
            }
        }
        self.wind_down()?;
        self.history.check_flat(usize::from(self.arguments.processes) - 1)
    }

    fn settle(&mut self) -> Result<()> {
        while !self.audit.is_settled() || !self.stopped.is_empty() {
            self.attend()?;
            self.audit.check_moving(self.arguments.hang_timeout)?;
        }
        Ok(())
    }

    fn wind_down(&mut self) -> Result<()> {
        self.settle()?;
        self.crew.drain()?;
        self.attend_until(|supervisor| supervisor.audit.check_drained())?;
        self.crew.dismiss();
        let start = Instant::now();
        while !self.crew.ids().is_empty() {
            ensure!(
                start.elapsed() < self.arguments.hang_timeout,
                "processes {:?} do not end",
                self.crew.ids()
            );
            match self.crew.hear(TICK) {
                Some((id, Some(Report::Failed(problem)))) => bail!("process {id}: {problem}"),
                Some((id, None)) if self.crew.pid(id).is_some() => {
                    let status = self.crew.end(id)?;
                    ensure!(status.success(), "process {id} has ended with {status}");
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Starts a worker, which connects to all the others.
    fn recruit(&mut self) -> Result<()> {
        let (id, &Arguments { processes, spin, sabotage, .. }) = (self.next_id, self.arguments);
        let (sabotage, elders) = (sabotage.filter(|_| id == VETERAN), self.contacts.clone());
        self.next_id += 1;
        self.crew.start(&Briefing { id, seed: self.seed, processes, spin, sabotage, elders })?;
        self.audit.admit(id);
        self.attend_until(|supervisor| {
            ensure!(
                supervisor.contacts.iter().any(|contact| contact.id == id),
                "process {id} does not start"
            );
            Ok(())
        })
    }

    fn disturb(&mut self) -> Result<()> {
        let ids = self.crew.ids();
        let (victim, kills) = (ids[self.draw() as usize % ids.len()], self.draw().is_multiple_of(2));
        if kills && victim != VETERAN {
            // While the newest is connecting it alone is killed, or it might dial a port that has a new owner.
            let victim = if self.audit.is_settled() { victim } else { self.next_id - 1 };
            self.crew.end(victim)?;
            self.audit.bury(victim);
            self.contacts.retain(|contact| contact.id != victim);
            let (last, dead) =
                (self.totals.remove(&Some(victim)).unwrap_or_default(), self.totals.entry(None));
            let dead = dead.or_default();
            (dead.operations, dead.bytes) = (dead.operations + last.operations, dead.bytes + last.bytes);
            self.kills += 1;
            return self.recruit();
        }
        // Each gets to run between two stops, or a connection could stand still for ever.
        if self.stopped.is_empty() && self.audit.is_settled() {
            self.crew.signal(victim, Signal::SIGSTOP)?;
            let pause = LONGEST_STOP.min(self.arguments.disturb_every).mul_f64(self.draw_fraction());
            self.stopped.push((victim, Instant::now(), pause));
            self.stops += 1;
        }
        Ok(())
    }

    fn attend_until(&mut self, check: impl Fn(&Self) -> Result<()>) -> Result<()> {
        let start = Instant::now();
        loop {
            match check(self) {
                Err(_) if start.elapsed() < self.arguments.hang_timeout => self.attend()?,
                outcome => return outcome,
            }
        }
    }

    /// Takes the reports that come within a tick, and resumes whoever is due.
    fn attend(&mut self) -> Result<()> {
        for (id, ..) in self.stopped.extract_if(.., |(_, since, pause)| since.elapsed() >= *pause) {
            self.crew.signal(id, Signal::SIGCONT)?;
        }
        let start = Instant::now();
        while let Some((id, report)) = self.crew.hear(TICK.saturating_sub(start.elapsed())) {
            let is_live = |id| self.crew.pid(id).is_some();
            match report {
                Some(Report::Failed(problem)) => bail!("process {id}: {problem}"),
                _ if !is_live(id) => {}
                None => bail!("process {id} has ended by itself, with {}", self.crew.end(id)?),
                Some(Report::Lost { peer, cause }) if is_live(peer) => {
                    return Err(self.explain_loss(id, peer, &cause));
                }
                Some(Report::Lost { .. }) => {}
                Some(Report::Listening(contact)) => self.contacts.push(contact),
                Some(Report::Progress { totals, flows, is_draining }) => {
                    self.totals.insert(Some(id), totals);
                    self.audit.note(id, &flows, is_draining);
                }
            }
        }
        Ok(())
    }

    /// A worker that fails closes its connections first, so its own account may be on its way.
    fn explain_loss(&self, id: WorkerId, peer: WorkerId, cause: &str) -> anyhow::Error {
        let start = Instant::now();
        while let Some(left) =
            self.arguments.hang_timeout.min(Duration::from_secs(10)).checked_sub(start.elapsed())
        {
            if let Some((failed, Some(Report::Failed(problem)))) = self.crew.hear(left) {
                return anyhow!("process {failed}: {problem}");
            }
        }
        anyhow!("process {id} has lost process {peer}, which was not killed: {cause}")
    }

    fn total(&self) -> Totals {
        let sum = |field: fn(&Totals) -> u64| self.totals.values().map(field).sum();
        Totals { operations: sum(|totals| totals.operations), bytes: sum(|totals| totals.bytes) }
    }

    fn draw(&mut self) -> u64 {
        self.draws += 1;
        scramble(scramble(self.seed).wrapping_add(self.draws))
    }

    fn draw_fraction(&mut self) -> f64 {
        f64::from(self.draw() as u32) / f64::from(u32::MAX)
    }

    fn draw_calm(&mut self) -> Duration {
        let seconds = 2.0 * self.draw_fraction() * self.arguments.disturb_every.as_secs_f64();
        Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
    }
}
