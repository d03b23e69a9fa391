//! The benchmarks of xio.

use crate::support::run;

#[test]
fn calls_are_verified_inline_and_by_rendezvous_beside_the_bare_verb() {
    for line in ["rpc-lat", "rpc-lat -e", "rpc-bw -t 40", "rpc-bw -e --threads 2"] {
        let records = run(&format!("bench {line} -n 60 -s 0,8,8192,70001 --verify --json")).json();
        assert_eq!(records.len(), 4, "{line}");
        for (record, is_large) in records.iter().zip([false, false, false, true]) {
            let (iterations, settings) =
                (if line.contains("threads") { 120 } else { 60 }, &record["settings"]);
            assert!(record["iterations"] == iterations && record["verified"] == true, "{record}");
            assert!(settings["rendezvous"] == is_large && settings["copied"] == false, "{record}");
            if line.starts_with("rpc-lat") {
                assert!(
                    settings["round_trip"] == "whole" && record["baseline"]["p50_ns"].is_u64(),
                    "{record}"
                );
            } else {
                assert_eq!(settings["bare_test"], if is_large { "read-bw" } else { "send-bw" });
            }
        }
    }
}
