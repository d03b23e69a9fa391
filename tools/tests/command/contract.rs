//! What other programs rely on: exit statuses, JSON keys and the choice of device.

use std::process::Command;

use serde_json::Value;

use crate::support::{Running, command, run};

/// The objects that `line` prints, each of which has all of `keys`.
#[track_caller]
fn objects_with(line: &str, keys: &[&str]) -> Vec<Value> {
    let objects = run(line).json();
    assert!(!objects.is_empty(), "{line} prints nothing");
    for (object, key) in objects.iter().flat_map(|object| keys.iter().map(move |key| (object, key))) {
        assert!(object.get(key).is_some(), "{line} prints no {key}: {object}");
    }
    objects
}

#[test]
fn json_has_the_promised_keys() {
    let devices = objects_with("devices --json", &["name", "provider", "software"]);
    assert!(
        devices[0]["name"] == "soft0" && devices[0]["provider"] == "mlx5" && devices[0]["software"] == true
    );

    let common = ["test", "device", "size_bytes", "iterations", "verified"];
    objects_with("bench send-lat -n 2 --json", &[&common[..], &["p50_ns", "p99_ns", "p999_ns"]].concat());
    objects_with("bench write-bw -n 2 --json", &[&common[..], &["msgs_per_s", "gbit_per_s"]].concat());

    let cases = objects_with("selftest rc/psn-wrap --json", &["case", "result", "reason"]);
    assert!(cases[0]["case"] == "rc/psn-wrap" && cases[0]["result"] == "pass");
}

#[test]
fn a_usage_error_has_status_2_and_prints_no_result() {
    let lines = [
        "",
        "nonesuch",
        "devices --nonesuch",
        "bench nonesuch",
        "bench write-lat -s many",
        "selftest nonesuch",
        "decode",
        "trace",
        "completions nonesuch",
    ];
    for line in lines {
        let outcome = run(line);
        assert!(outcome.status == Some(2) && outcome.stdout.is_empty(), "{line:?}: {outcome:?}");
    }
}

#[test]
fn the_option_picks_the_device_before_the_variable_does() {
    let with_variable = |line: &str| {
        let mut command = command(line);
        command.env("BAREVERBS_DEVICE", "nonesuch");
        Running::start(command).finish()
    };
    for line in ["devices", "bench", "selftest", "doctor", "counters", "rdmo-worker"] {
        let outcome = with_variable(line);
        outcome.fails(1, "there is no device \"nonesuch\"");
        assert_eq!(outcome.stdout, "", "{line}");
    }
    // These two pass the choice on to processes of their own.
    with_variable("bench send-lat -n 2 -d soft0").says(&["soft0"]);
    with_variable("-d soft0 selftest rc/psn-wrap").says(&["1 passed"]);
}

#[test]
fn it_states_its_version() {
    assert_eq!(run("--version").says(&[]).stdout, concat!("bareverbs ", env!("CARGO_PKG_VERSION"), "\n"));
}

#[test]
fn shells_complete_its_arguments() {
    for shell in ["zsh", "fish"] {
        run(&format!("completions {shell}")).says(&["rdmo-worker", "verify"]);
    }
    let script = r#"source <("$0" completions bash)
        COMP_WORDS=(bareverbs bench --veri) COMP_CWORD=2
        _bareverbs bareverbs --veri bench
        echo "${COMPREPLY[@]}""#;
    let bash = Command::new("bash").args(["-c", script, env!("CARGO_BIN_EXE_bareverbs")]).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&bash.stdout), "--verify\n", "{bash:?}");
}
