//! The time of the provider alone, on a device that does nothing.

use std::time::{Duration, Instant};

use bareverbs_benches::{CASES, Rig};
use criterion::Criterion;

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    for case in CASES {
        let mut rig = Rig::default();
        criterion.bench_function(case.name, |bencher| {
            bencher.iter_custom(|calls| {
                let rounds = calls.div_ceil(case.calls as u64);
                let timed_round = |_| {
                    (case.prepare)(&mut rig);
                    let start = Instant::now();
                    (case.run)(&mut rig);
                    start.elapsed()
                };
                let total: Duration = (0..rounds).map(timed_round).sum();
                total.mul_f64(calls as f64 / (rounds * case.calls as u64) as f64)
            });
        });
    }
    criterion.final_summary();
}
