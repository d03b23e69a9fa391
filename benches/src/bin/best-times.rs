//! Prints the best nanoseconds per call of each case, by the method that `compare.d/libmlx5.c` has for libmlx5.

use std::time::{Duration, Instant};

use bareverbs_benches::{CASES, Rig};

const ROUNDS: usize = 4000;

fn best(rig: &mut Rig, prepare: fn(&mut Rig), run: fn(&mut Rig)) -> Duration {
    let timed_round = |_| {
        prepare(rig);
        let start = Instant::now();
        run(rig);
        start.elapsed()
    };
    (0..ROUNDS).map(timed_round).min().unwrap_or_default()
}

fn main() {
    for case in CASES {
        let mut rig = Rig::default();
        let clock = best(&mut rig, |_| {}, |_| {});
        let round = best(&mut rig, case.prepare, case.run).saturating_sub(clock);
        println!("{} {}", case.name, round.as_nanos() as f64 / case.calls as f64);
    }
}
