//! Files of version 1, which every later release must open. The samples never change.

use std::fs;

use serde_json::json;

use crate::support::{run, scratch};

#[test]
fn a_trace_of_version_1_still_opens() {
    fs::write(scratch("trace-1.bin"), include_bytes!("../samples/trace-1.bin")).unwrap();
    let records = run("trace trace-1.bin --json").json();
    let count = |kind: &str| records.iter().filter(|record| record["kind"] == kind).count();
    let kinds = ["send WQE", "receive WQE", "shared receive WQE", "doorbell", "BlueFlame", "CQE", "arm"];
    assert_eq!((records.len(), kinds.map(count)), (43, [7, 12, 6, 1, 5, 9, 3]));
    let send = ["time_ns", "process", "queue", "position", "hex"].map(|key| &records[4][key]);
    let hex = "0000000aef300102000000080000000000000064000013bf00007f11122cd000";
    assert_eq!(json!(send), json!([964_742_344_095_u64, 29891, 0xef_3001, 0, hex]));
    run("trace trace-1.bin").says(&["SEND of 16 bytes inline, WQE 0 of queue pair 0x37d001"]);
}

#[test]
fn results_of_version_1_still_open() {
    fs::write(scratch("bench-1.jsonl"), include_bytes!("../samples/bench-1.jsonl")).unwrap();
    let rows = run("bench compare bench-1.jsonl bench-1.jsonl --json").json();
    let gist = |row: &serde_json::Value| {
        format!("{} {} {} {:.2}", row["test"], row["size_bytes"], row["metric"], row["a"].as_f64().unwrap())
    };
    assert_eq!(
        rows.iter().map(gist).collect::<Vec<_>>(),
        [
            r#""send-lat" 8 "p50_ns" 44223.00"#,
            r#""send-lat" 8 "p99_ns" 1325055.00"#,
            r#""write-bw" 8 "msgs_per_s" 711933.79"#,
            r#""write-bw" 65536 "gbit_per_s" 5.99"#,
            r#""peer-lat" 8 "p50_ns" 173567.00"#,
            r#""peer-lat" 8 "p99_ns" 7622655.00"#,
        ]
    );
}
