use crate::support::*;

#[test]
fn a_short_soak_survives_kills_and_stops() {
    let report = &run("soak -D 2s -n 100k -p 3 --disturb-every 50ms --seed 1 --json").json()[0];
    let count = |key: &str| report[key].as_u64().unwrap();
    assert!(count("operations") >= 100_000 && report["duration_s"].as_f64().unwrap() >= 2.0, "{report}");
    assert!(count("kills") + count("stops") > 0 && count("checked_bytes") > count("operations"), "{report}");
}

#[test]
fn the_checker_notices_each_kind_of_sabotage() {
    let findings = [
        ("lose", "record 1100 was lost or reordered: 1101 came in its place"),
        ("reorder", "record 1100 was lost or reordered"),
        ("double", "record 1099 was doubled"),
        ("corrupt", "record 1100 is damaged"),
        ("leak", "process 0 has grown"),
    ];
    for (sabotage, finding) in findings {
        run(&format!("soak -D 0 -n 10k -p 2 --disturb-every 0 --sabotage {sabotage}")).fails(1, finding);
    }
}

#[test]
fn the_checker_notices_what_never_comes() {
    let start =
        |options| Running::start(command(&format!("soak -p 2 --disturb-every 0 --hang-timeout 8 {options}")));
    let (hang, tail) = (start("-D 100 --sabotage hang"), start("-D 0 --sabotage lose-last"));
    hang.finish().fails(1, "a connection has hung");
    tail.finish().fails(1, "messages were lost: process 0 has sent");
}

#[test]
fn impossible_options_are_usage_errors() {
    run("soak -p 1").fails(2, "2..=16");
    run("soak --hang-timeout 1").fails(2, "to outlast a stop");
}

#[test]
fn spinning_processes_that_outnumber_the_cores_all_make_progress() {
    let processes = (std::thread::available_parallelism().unwrap().get() + 2).min(16);
    run(&format!("soak -D 0 -n 50k -p {processes} --spin --disturb-every 0")).says(&["nothing was lost"]);
}

#[test]
fn every_layer_makes_progress_on_a_single_core() {
    use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
    // This thread's children inherit it.
    let mut core = CpuSet::new();
    core.set(sched_getcpu().unwrap()).unwrap();
    sched_setaffinity(nix::unistd::Pid::from_raw(0), &core).unwrap();

    run("soak -D 0 -n 50k -p 3 --spin --disturb-every 0").says(&["nothing was lost"]);
    for test in ["write-lat", "send-lat", "read-lat", "rpc-lat", "rdmo-append", "peer-lat"] {
        let reports = run(&format!("bench {test} -n 100 --json")).json();
        assert!(
            !reports.is_empty() && reports.iter().all(|report| report["iterations"] == 100),
            "{reports:?}"
        );
    }
}
