//! `bench` between two processes.

use std::fs;

use crate::support::{Running, run, scratch};

#[test]
fn the_tour_verifies_all_eight_tests() {
    let records = run("bench --verify -n 30 --json").json();
    for verb in ["write", "send", "read", "atomic"] {
        for (goal, keys) in
            [("lat", &["p50_ns", "p99_ns", "p999_ns"][..]), ("bw", &["msgs_per_s", "gbit_per_s"])]
        {
            let record = records.iter().find(|record| record["test"] == format!("{verb}-{goal}")).unwrap();
            assert_eq!((&record["device"], &record["verified"]), (&"soft0".into(), &true.into()));
            assert_eq!((&record["size_bytes"], &record["iterations"]), (&8.into(), &30.into()));
            assert!(keys.iter().all(|&key| record[key].as_f64().unwrap() > 0.0), "{record}");
        }
    }
}

#[test]
fn options_take_effect_and_every_byte_still_arrives() {
    for (options, iterations, setting, value) in [
        ("write-bw -n 700 -s 20 -t 8 -l 3 -Q 5 -q 3", 2100, "cq_mod", "5"),
        ("write-bw -n 300 -s 5000 -b -t 16", 600, "bidirectional", "true"),
        ("write-bw -n 50 -s 0 --doorbell plain", 50, "doorbell", "\"plain\""),
        ("send-bw -n 300 -s 100 -I 128 -r 4 --threads 2", 600, "inline_bytes", "128"),
        ("send-bw -n 100 -s 3k -b -e -m 512", 200, "mtu_bytes", "512"),
        ("send-bw -n 100 -R -q 2", 200, "rdma_cm", "true"),
        ("read-bw -n 300 -s 1000 -o 2 -l 128 -Q 128", 300, "read_depth", "2"),
        ("atomic-bw -n 300 -A CMP_AND_SWAP", 300, "atomic", "\"compare-and-swap\""),
        ("write-bw -n 200 -s 3000 -c UC", 200, "transport", "\"UC\""),
        ("send-bw -n 500 -s 3000 -c uc -r 5", 500, "transport", "\"UC\""),
        ("send-bw -n 500 -c UD -r 16 -l 4 -q 2", 1000, "transport", "\"UD\""),
        ("send-lat -n 50 -c UD", 50, "transport", "\"UD\""),
        ("send-bw -n 200 -s 500 -c DC -b -l 2", 400, "transport", "\"DC\""),
        ("write-lat -n 50 -c DC", 50, "transport", "\"DC\""),
        ("atomic-bw -n 50 -c DC", 50, "transport", "\"DC\""),
        ("write-lat -n 300 -s 1 -t 1", 300, "tx_depth", "1"),
        ("write-lat -n 20 -s 70001 --rate 5k", 20, "offered_msgs_per_s", "5000"),
        ("send-lat -n 20 -s 0 -e -r 1", 20, "events", "true"),
        ("ib_read_lat -n 20 -F --report_gbits --perform_warm_up -i 1 -x 0 -u 20", 20, "gid_index", "0"),
    ] {
        let record = &run(&format!("bench {options} --verify --json")).json()[0];
        assert_eq!(record["iterations"], iterations, "{options}");
        assert_eq!(record["settings"][setting].to_string(), value, "{options}");
    }
}

#[test]
fn a_timed_run_lasts_as_long_as_asked_and_keeps_to_its_rate() {
    for test in ["send-lat", "write-bw"] {
        let record = &run(&format!("bench {test} -s 64 -D 50ms --rate 1000 --verify --json")).json()[0];
        let (elapsed, count) =
            (record["elapsed_s"].as_f64().unwrap(), record["iterations"].as_f64().unwrap());
        assert!(elapsed >= 0.05 && count <= elapsed * 1000.0 + 2.0, "{record}");
    }
}

#[test]
fn a_server_takes_its_clients_options_and_prints_the_result() {
    let (server, address) = Running::server("");
    let client = run(&format!("bench send-lat {address} -s 1k -n 25 -H"));
    client.says(&["soft0 (a software device)", "half a round trip", "1 KiB", "p99.99", "100.0000%"]);
    server.finish().says(&["send-lat", "1 KiB           25"]);
}

#[test]
fn a_sweep_is_plotted_and_saved_as_csv() {
    run("bench write-bw -s 64,1k,16k -n 20 --plot sweep.svg").says(&["bandwidth by size", "16 KiB │"]);
    let picture = fs::read_to_string(scratch("sweep.svg")).unwrap();
    assert!(picture.starts_with("<svg") && picture.contains("16 KiB") && picture.contains("polyline"));

    let csv = run("bench read-lat -a -n 2 --csv").says(&["test,device,size_bytes,iterations,"]).stdout;
    let sizes: Vec<u64> =
        csv.lines().skip(1).map(|row| row.split(',').nth(2).unwrap().parse().unwrap()).collect();
    assert_eq!(sizes, (1..=23).map(|shift| 1 << shift).collect::<Vec<_>>());
}

#[test]
fn two_saved_runs_are_compared() {
    let mut record = run("bench send-lat -n 10 --json").json().remove(0);
    record["p50_ns"] = 400.into();
    fs::write(scratch("a.json"), format!("# before\n```json\n{record}\n```\n")).unwrap();
    (record["p50_ns"], record["settings"]["cq_mod"]) = (100.into(), 1.into());
    fs::write(scratch("b.json"), format!("\u{feff}[{record:#}]\r\n")).unwrap();
    run("bench compare a.json b.json")
        .says(&["400 ns       100 ns    0.25  faster", "cq_mod is 32 in A and 1 in B"]);
    assert_eq!(run("bench compare a.json b.json --json").json()[0]["ratio"], 0.25);

    let mut sizeless = record.clone();
    sizeless.as_object_mut().unwrap().remove("size_bytes");
    fs::write(scratch("sizeless.json"), format!("{record}{sizeless}")).unwrap();
    run("bench compare a.json sizeless.json").fails(1, "result 2: it lacks `size_bytes`");
    record["format"] = 2.into();
    fs::write(scratch("newer.json"), record.to_string()).unwrap();
    run("bench compare a.json newer.json").fails(1, "newer.json: result 1: it has format 2");
    fs::write(scratch("table.txt"), "send-lat: latency").unwrap();
    run("bench compare table.txt a.json").fails(1, "table.txt: it is not the output");
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    for (options, reason) in [
        ("write-latency", "there is no test \"write-latency\""),
        ("write-lat -e", "--events does not apply to write-lat"),
        ("read-bw -I 64", "--inline-size does not apply to read-bw"),
        ("-s 64", "--size does not apply to the tour"),
        ("atomic-lat -s 16", "moves 8 bytes at a time"),
        ("write-bw -n 0", "--iters is 0"),
        ("write-bw -t 4 -Q 5", "--cq-mod is 5, but must be from 1 to 4"),
        ("write-bw -m 1500", "--mtu must be"),
        ("write-bw -s 1G -q 100", "pass the limit of 4 GiB"),
        ("write-bw -s 4x", "not a unit of size"),
        ("read-bw -c UC", "--connection UC cannot carry read-bw"),
        ("send-bw -c UD -m 1024 -s 2k", "a datagram is one packet, of at most 1024 bytes"),
        ("write-bw -R -m 512", "--mtu does not apply with --rdma-cm"),
        ("write-bw -a --plot nowhere/plot.svg", "cannot write in nowhere"),
        ("send-bw --perftest --listen --verify", "--verify does not apply to send-bw with --perftest"),
    ] {
        run(&format!("bench {options}")).fails(2, reason);
    }
    run("bench write-bw -W port_xmit_data").fails(1, "--report-counters: soft0");
    run("bench write-bw --use_cuda 0 --verify").fails(1, "--use-cuda rules out --verify");
    run("bench write-bw --pin 100000").fails(1, "there is no CPU 100000");
}
