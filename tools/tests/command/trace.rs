//! `BAREVERBS_TRACE` and `trace`

use std::fs;

use serde_json::Value;

use crate::support::{Outcome, Running, command, run, scratch};

fn record(file: &str, line: &str) -> Outcome {
    let mut command = command(line);
    command.env("BAREVERBS_TRACE", file);
    Running::start(command).finish()
}

fn count(items: &[Value], key: &str, value: &str) -> usize {
    items.iter().filter(|item| item[key] == value).count()
}

#[test]
fn every_wqe_doorbell_and_cqe_of_both_processes_is_recorded() {
    // The second run replaces the first.
    for _ in 0..2 {
        record("sends.trace", "bench send-bw -s 100 -n 12 -l 4 -Q 6 -r 16 --warm-up 0").says(&[]);
    }
    let records = run("trace sends.trace --json").json();
    let counts = ["send WQE", "doorbell", "receive WQE", "CQE"].map(|kind| count(&records, "kind", kind));
    assert_eq!(counts, [12, 3, 16 + 16 + 12, 2 + 12]);

    let sender = records.iter().find(|record| record["kind"] == "send WQE").unwrap();
    let (queue, process) = (sender["queue"].as_u64().unwrap(), &sender["process"]);
    let filter = format!("--queue {queue:#x} --process {process}");
    assert_eq!(count(&run(&format!("trace sends.trace --json {filter}")).json(), "kind", "CQE"), 2);
    assert!(run("trace sends.trace --json --queue 16777215").json().is_empty());
    run("trace sends.trace -v").says(&["SEND of 100 bytes, WQE 11", "got 100 bytes", "lkey"]);

    run(&format!("trace sends.trace {filter} --perfetto sends.json")).says(&[]);
    let timeline: Value = serde_json::from_slice(&fs::read(scratch("sends.json")).unwrap()).unwrap();
    let events = timeline["traceEvents"].as_array().unwrap();
    // The sender's receives are never used.
    assert_eq!((count(events, "ph", "b"), count(events, "ph", "e")), (12 + 16, 12));
}

#[test]
fn long_and_addressed_wqes_are_recorded_whole() {
    record("datagrams.trace", "bench send-lat -c UD -s 150 -n 300 --warm-up 0").says(&[]);
    let text = run("trace datagrams.trace").says(&["BlueFlame"]).stdout;
    assert_eq!(text.matches("SEND of 150 bytes inline").count(), 600);
}

#[test]
fn a_damaged_or_foreign_file_is_explained_and_kept() {
    record("cut.trace", "bench write-lat -n 3").says(&[]);
    let mut bytes = fs::read(scratch("cut.trace")).unwrap();
    fs::write(scratch("cut.trace"), &bytes[..bytes.len() - 1]).unwrap();
    let outcome = run("trace cut.trace");
    outcome.fails(1, "the trace ends within the record at byte");
    assert!(outcome.stdout.contains("RDMA_WRITE of 8 bytes inline"));

    bytes[7] = 2;
    fs::write(scratch("newer.trace"), bytes).unwrap();
    run("trace newer.trace").fails(1, "has version 2");

    fs::write(scratch("notes.txt"), "my notes").unwrap();
    run("trace notes.txt").fails(1, "it is not a trace");
    record("notes.txt", "bench write-lat -n 3").fails(1, "something other than a trace");
    assert_eq!(fs::read_to_string(scratch("notes.txt")).unwrap(), "my notes");
}
