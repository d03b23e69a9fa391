//! Running a test's step for as long as was asked, and timing it.

use std::sync::LazyLock;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use hdrhistogram::Histogram;
use nix::time::{ClockId, clock_gettime};
use serde_json::{Map, Value};

use super::patience::Patience;
use super::plan::Plan;

/// The CPU's cycle counter where that is steady, and otherwise the monotonic clock.
static CLOCK: LazyLock<quanta::Clock> = LazyLock::new(quanta::Clock::new);

/// Samples are gathered in runs of this many, and sorted into the histogram while no clock is running.
const SAMPLES_PER_RUN: usize = 512;
const SIGNIFICANT_DIGITS: u8 = 3;
const LONGEST_SAMPLE_NS: u64 = 1 << 47;

/// How long one phase of a test lasts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Budget {
    /// On each queue pair.
    Messages(u64),
    Time(Duration),
}

/// What one thread of the client is to do.
#[derive(Debug, Clone, Copy)]
pub struct Schedule {
    pub warm_up: Budget,
    pub run: Budget,
    /// The time from one message to the next under `--rate`.
    pub interval_ns: Option<f64>,
}

impl Schedule {
    pub fn new(plan: &Plan) -> Self {
        let default = Duration::from_millis(if plan.is_sweep() { 250 } else { 1000 });
        let run = plan.iters.map_or(Budget::Time(plan.duration.unwrap_or(default)), Budget::Messages);
        let warm_up = match (plan.warm_up, run) {
            (Some(count), _) => Budget::Messages(count),
            (None, Budget::Messages(count)) => Budget::Messages((count / 10).min(1000)),
            (None, Budget::Time(time)) => Budget::Time((time / 10).min(Duration::from_millis(100))),
        };
        Self {
            warm_up,
            run,
            interval_ns: plan.rate.map(|rate| 1e9 * f64::from(plan.threads()) / rate as f64),
        }
    }
}

/// The time since a phase began.
pub struct Stopwatch {
    clock: &'static quanta::Clock,
    start: u64,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { clock: &CLOCK, start: CLOCK.raw() }
    }

    #[inline(always)]
    pub fn elapsed_ns(&self) -> u64 {
        self.clock.delta_as_nanos(self.start, self.clock.raw())
    }
}

/// What one phase allows, as a stopwatch runs.
pub struct Allowance {
    pub messages: u64,
    pub end_ns: u64,
}

impl From<Budget> for Allowance {
    fn from(budget: Budget) -> Self {
        match budget {
            Budget::Messages(messages) => Self { messages, end_ns: u64::MAX },
            Budget::Time(time) => Self { messages: u64::MAX, end_ns: time.as_nanos() as u64 },
        }
    }
}

/// What a thread has measured, or several together.
#[derive(Debug, Clone, Default)]
pub struct Measurement {
    pub messages: u64,
    pub elapsed: Duration,
    /// The CPU time of the measuring threads.
    pub cpu: Duration,
    /// In nanoseconds, for a test of latency.
    pub latency: Option<Histogram<u64>>,
    /// Another way to do the same, timed in the same run: its name, and its latency.
    pub baseline: Option<(&'static str, Histogram<u64>)>,
    /// What was in effect, with units in the keys.
    pub settings: Map<String, Value>,
}

impl Measurement {
    /// Records a setting that was in effect.
    #[must_use]
    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.settings.insert(key.to_owned(), value.into());
        self
    }

    /// Messages a second.
    pub fn rate(&self) -> f64 {
        self.messages as f64 / self.elapsed.as_secs_f64().max(1e-9)
    }

    /// Adds what another thread measured at the same time.
    pub fn merge(mut self, other: Self) -> Result<Self> {
        self.messages = self.messages.saturating_add(other.messages);
        self.elapsed = self.elapsed.max(other.elapsed);
        self.cpu += other.cpu;
        if let (Some(ours), Some(theirs)) = (&mut self.latency, &other.latency) {
            ours.add(theirs)?;
        }
        if let (Some((_, ours)), Some((_, theirs))) = (&mut self.baseline, &other.baseline) {
            ours.add(theirs)?;
        }
        Ok(self)
    }

    /// Times `work`, which returns how many messages it has moved.
    pub fn of(work: impl FnOnce() -> Result<u64>) -> Result<Self> {
        let cpu_time = || clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from);
        LazyLock::force(&CLOCK);
        let (cpu_before, watch) = (cpu_time()?, Stopwatch::start());
        let messages = work()?;
        let elapsed = Duration::from_nanos(watch.elapsed_ns());
        Ok(Self { messages, elapsed, cpu: cpu_time()?.saturating_sub(cpu_before), ..Self::default() })
    }
}

/// How much of a round trip a test reports.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trip {
    Half,
    Whole,
}

/// Times each call of `round_trip`, which is given the message's number, counted from 0 with the warm-up.
#[inline(always)]
pub fn latency(
    schedule: &Schedule,
    trip: Trip,
    patience: &mut Patience,
    mut round_trip: impl FnMut(u64, &mut Patience) -> Result<()>,
) -> Result<Measurement> {
    let mut histogram = Histogram::new_with_max(LONGEST_SAMPLE_NS, SIGNIFICANT_DIGITS)?;
    let halvings = u32::from(trip == Trip::Half);
    let (mut next, mut measurement) = (0, Measurement::default());
    for budget in [schedule.warm_up, schedule.run] {
        histogram.reset();
        measurement = Measurement::of(|| {
            let (allowance, watch) = (Allowance::from(budget), Stopwatch::start());
            let mut samples = [0; SAMPLES_PER_RUN];
            let (mut done, mut end) = (0, 0);
            while done < allowance.messages && end < allowance.end_ns {
                patience.check_peer()?;
                let mut taken = 0;
                end = watch.elapsed_ns();
                for sample in &mut samples[..(allowance.messages - done).min(SAMPLES_PER_RUN as u64) as usize]
                {
                    // One reading ends a sample and begins the next.
                    let (mut start, mut late) = (end, 0);
                    if let Some(interval) = schedule.interval_ns {
                        let due = ((done + taken as u64) as f64 * interval) as u64;
                        start = wait_until(due.min(allowance.end_ns), &watch, patience)?;
                        late = start.saturating_sub(due);
                        if due >= allowance.end_ns {
                            end = start;
                            break;
                        }
                    }
                    round_trip(next, patience)?;
                    end = watch.elapsed_ns();
                    *sample = late + (end.saturating_sub(start) >> halvings);
                    (next, taken) = (next + 1, taken + 1);
                    if end >= allowance.end_ns {
                        break;
                    }
                }
                samples[..taken].iter().for_each(|&sample| histogram.saturating_record(sample));
                done += taken as u64;
            }
            Ok(done)
        })?;
    }
    measurement.latency = Some(histogram);
    Ok(measurement.with("round_trip", if trip == Trip::Half { "half" } else { "whole" }))
}

/// Returns the time at which the wait ended. It sleeps through all but the last stretch of a long one.
#[inline(never)]
fn wait_until(due_ns: u64, watch: &Stopwatch, patience: &mut Patience) -> Result<u64> {
    const STRETCH_NS: u64 = 5_000_000;
    loop {
        let now = watch.elapsed_ns();
        match due_ns.saturating_sub(now) {
            0 => return Ok(now),
            1..STRETCH_NS => {}
            _ => {
                patience.check_peer()?;
                thread::sleep(Duration::from_nanos(STRETCH_NS / 2));
            }
        }
    }
}

/// Times a stream. `step` posts what fits, up to the number of further messages that it is allowed, polls, and
/// returns how many it has posted and how many have completed in that call.
#[inline(always)]
pub fn throughput(
    schedule: &Schedule,
    patience: &mut Patience,
    mut step: impl FnMut(u64) -> Result<(u64, u64)>,
) -> Result<Measurement> {
    let mut measurement = Measurement::default();
    for budget in [schedule.warm_up, schedule.run] {
        measurement = Measurement::of(|| {
            let (mut allowance, watch) = (Allowance::from(budget), Stopwatch::start());
            let (mut posted, mut completed) = (0, 0);
            while completed < allowance.messages {
                let now = watch.elapsed_ns();
                if now >= allowance.end_ns && posted > 0 {
                    allowance.messages = posted;
                }
                let due =
                    schedule.interval_ns.map_or(u64::MAX, |interval| (now as f64 / interval) as u64 + 1);
                let (new, finished) = step(allowance.messages.min(due).saturating_sub(posted))?;
                (posted, completed) = (posted + new, completed + finished);
                if new + finished > 0 || posted == completed && due <= posted {
                    patience.progress();
                    patience.check_peer()?;
                } else {
                    patience.idle()?;
                }
            }
            Ok(completed)
        })?;
    }
    Ok(measurement)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patience() -> Patience {
        Patience::new(Duration::from_secs(60), false, None)
    }

    #[test]
    fn the_warm_up_is_run_but_not_counted() {
        let schedule =
            Schedule { warm_up: Budget::Messages(7), run: Budget::Messages(1300), interval_ns: None };
        let mut seen = Vec::new();
        let measured = latency(&schedule, Trip::Whole, &mut patience(), |message, _| {
            seen.push(message);
            Ok(())
        });
        let measured = measured.unwrap();
        assert_eq!(seen, (0..1307).collect::<Vec<_>>());
        assert_eq!((measured.messages, measured.latency.unwrap().len()), (1300, 1300));
    }

    #[test]
    fn under_a_fixed_rate_one_stall_delays_the_messages_behind_it() {
        let schedule =
            Schedule { warm_up: Budget::Messages(0), run: Budget::Messages(100), interval_ns: Some(1000.0) };
        let measured = latency(&schedule, Trip::Half, &mut patience(), |message, _| {
            if message == 0 {
                thread::sleep(Duration::from_millis(20));
            }
            Ok(())
        });
        // A sleep never ends early, so this holds on any machine.
        assert!(measured.unwrap().latency.unwrap().value_at_quantile(0.5) > 15_000_000);
    }
}
