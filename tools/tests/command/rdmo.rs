//! `rdmo-worker`, and the benchmarks of RDMO.

use std::io::{BufRead, BufReader};
use std::sync::atomic::Ordering;

use bareverbs::{Access, Device};
use bareverbs_rdmo::{ErrorKind, Initiator, Log, Target};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::support::{PATIENCE, Running, command, run};

#[test]
fn sigterm_makes_the_worker_publish_before_it_exits() {
    let mut worker = Running::start(command("rdmo-worker --listen 127.0.0.1:0 --max-payload 1k --json"));
    let first_line = BufReader::new(worker.child.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let listening: Value = serde_json::from_str(&first_line).unwrap();
    let address = listening["address"].as_str().unwrap();
    run(&format!("rdmo-worker --listen {address}")).fails(1, "in use");

    let device = Device::open("soft0").unwrap();
    let mut target = Target::connect(&device, address).unwrap();
    target.client_init(0).unwrap();
    let memory = device.expose(4096, Access::READ | Access::WRITE).unwrap();
    let (region, cursor) = (target.mr_register(&memory).unwrap(), memory.word(0).unwrap());
    cursor.store(region.address() + 8, Ordering::Release);
    let mut initiator = Initiator::connect(&device, &target.rq_create().unwrap()).unwrap();
    assert_eq!(initiator.max_payload(), 1024);
    initiator.append(&Log::new(&region, 0, &region), b"eight by").unwrap();
    drop(initiator);
    target.next_departure(PATIENCE).unwrap().unwrap();
    assert_eq!(cursor.load(Ordering::Acquire), region.address() + 8);

    kill(Pid::from_raw(worker.child.id().cast_signed()), Signal::SIGTERM).unwrap();
    let outcome = worker.finish().says(&[r#""event":"stopped""#, r#""operations":1"#]);
    assert!(outcome.stderr.contains("initiator 127.0.0.1"), "{}", outcome.stderr);
    assert_eq!(cursor.load(Ordering::Acquire), region.address() + 16);
    assert_eq!(&memory.word(8).unwrap().load(Ordering::Acquire).to_ne_bytes(), b"eight by");
    assert_eq!(target.next_answer(PATIENCE).unwrap_err().kind(), ErrorKind::ShuttingDown);
}

#[test]
fn the_worker_refuses_bad_options() {
    run("rdmo-worker --window 2").fails(2, "4..=1024");
    run("rdmo-worker --listen 127.0.0.1:0 --peer-timeout 0").fails(1, "the peer timeout is 0");
}

#[test]
fn the_benchmarks_verify_lap_after_lap() {
    for (line, iterations) in [
        ("rdmo-append -n 500 -l 7", 500),
        ("rdmo-append -n 50 -s 100k", 50),
        ("rdmo-scatter -n 99 -s 70001", 99),
    ] {
        let [record] = &run(&format!("bench {line} --verify --json")).json()[..] else { panic!("{line}") };
        assert!(record["iterations"] == iterations && record["verified"] == true, "{record}");
        assert_eq!(record["settings"]["bare_sends_per_s"].is_u64(), line.starts_with("rdmo-append"));
    }
}
