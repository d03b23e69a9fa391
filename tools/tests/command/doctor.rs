//! `doctor`

use serde_json::Value;

use crate::support::run;

#[test]
fn every_finding_that_is_not_ok_has_its_fix() {
    let outcome = run("doctor --json");
    let findings: Vec<Value> =
        outcome.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    for check in ["kernel", "memlock", "huge-pages", "governor", "device"] {
        assert!(findings.iter().any(|finding| finding["check"] == check), "{check}: {outcome:?}");
    }
    assert!(findings.iter().all(|finding| (finding["result"] == "ok") == finding["fix"].is_null()));
    let has_failure = findings.iter().any(|finding| finding["result"] == "fail");
    assert_eq!(outcome.status, Some(has_failure.into()));
    run("doctor -d nonesuch").fails(1, "there is no device \"nonesuch\"");
}
