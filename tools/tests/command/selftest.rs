use std::collections::HashSet;
use std::fs;

use crate::support::{run, scratch};

/// Only root can reserve them. The guests do.
fn host_has_huge_pages() -> bool {
    let facts = fs::read_to_string("/proc/meminfo").unwrap();
    facts.lines().filter_map(|line| line.strip_prefix("HugePages_Free:")).any(|count| count.trim() != "0")
}

#[test]
fn soft0_passes_every_case_but_those_that_it_is_known_to_skip() {
    let mut skips = include_str!("../../../tests/guest/inside/skips/soft0").to_owned();
    if !host_has_huge_pages() {
        skips += "memory/huge-pages\n";
    }
    fs::write(scratch("soft0-skips"), skips).unwrap();
    let outcome = run("selftest --json --skips soft0-skips");
    let failures: Vec<_> =
        outcome.stdout.lines().filter(|line| line.contains(r#""result":"fail""#)).collect();
    assert!(failures.is_empty(), "{failures:#?}");

    let ran: Vec<_> = outcome.json().iter().map(|line| line["case"].clone()).collect();
    let listed: Vec<_> =
        run("selftest --list --json").json().iter().map(|line| line["case"].clone()).collect();
    assert_eq!(ran, listed);
}

#[test]
fn no_two_cases_share_a_name() {
    let mut seen = HashSet::new();
    for name in run("selftest --list").says(&["rc/psn-wrap"]).stdout.lines() {
        assert!(seen.insert(name.to_owned()), "{name}");
    }
}

#[test]
fn a_filter_is_a_prefix_and_the_report_says_where_it_ran() {
    let facts = [
        "Linux ",
        "soft0 (software device)",
        "firmware ",
        "capabilities",
        "pass  rc/psn-wrap",
        "1 passed, 0 failed",
    ];
    run("selftest rc/psn").says(&facts);
    run("selftest psn").fails(2, "no case begins with that");
}

#[test]
fn a_case_that_disagrees_with_the_list_of_skips_fails_the_run() {
    fs::write(scratch("wrong-skips"), "rc/psn-wrap\n").unwrap();
    let outcome = run("selftest rc/psn --json --skips wrong-skips");
    outcome.fails(1, "failed: rc/psn-wrap");
    assert!(
        outcome.stdout.contains(r#""reason":"it passes, but is listed as skipped""#),
        "{}",
        outcome.stdout
    );
}

#[test]
fn a_list_of_skips_that_is_missing_or_names_no_case_is_refused() {
    run("selftest --skips no-such-file").fails(1, "cannot read the skips in no-such-file");
    fs::write(scratch("stale-skips"), "rc/\nrc/gone").unwrap();
    let outcome = run("selftest --skips stale-skips");
    let message = r#"error: cannot read the skips in stale-skips: line 2: no case begins with "rc/gone""#;
    assert_eq!((outcome.status, outcome.stderr.trim_end()), (Some(1), message));
}
