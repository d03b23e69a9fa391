//! `line-probe A B` prints how many nanoseconds a cache line takes from CPU A to CPU B.
//!
//! On a virtual machine that changes from second to second, as the host moves the CPUs between core complexes.

use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Instant;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

const RUNS: u32 = 101;
const TRIPS_PER_RUN: u32 = 200;

#[repr(align(128))]
struct Line(AtomicU32);

static THERE: Line = Line(AtomicU32::new(0));
static BACK: Line = Line(AtomicU32::new(0));

impl Line {
    fn wait_for(&self, trip: u32) {
        while self.0.load(Ordering::Acquire) != trip {}
    }
}

fn pin(cpu: usize) {
    let mut set = CpuSet::new();
    if let Err(error) = set.set(cpu).and_then(|()| sched_setaffinity(Pid::from_raw(0), &set)) {
        eprintln!("line-probe: cannot run on CPU {cpu}: {error}");
        std::process::exit(1);
    }
}

fn main() {
    let cpus: Result<Vec<usize>, _> = std::env::args().skip(1).map(|cpu| cpu.parse()).collect();
    let (here, there) = match cpus.as_deref() {
        Ok(&[here, there]) if here != there => (here, there),
        _ => {
            eprintln!("usage: line-probe CPU OTHER_CPU");
            std::process::exit(2);
        }
    };
    thread::spawn(move || {
        pin(there);
        for trip in 1..=RUNS * TRIPS_PER_RUN {
            THERE.wait_for(trip);
            BACK.0.store(trip, Ordering::Release);
        }
    });
    pin(here);
    let time_run = |run| {
        let start = Instant::now();
        for trip in run * TRIPS_PER_RUN + 1..=(run + 1) * TRIPS_PER_RUN {
            THERE.0.store(trip, Ordering::Release);
            BACK.wait_for(trip);
        }
        start.elapsed()
    };
    let mut runs: Vec<_> = (0..RUNS).map(time_run).collect();
    runs.sort();
    println!("{:.1}", runs[runs.len() / 2].as_nanos() as f64 / f64::from(2 * TRIPS_PER_RUN));
}
