//! What the benchmark reads: its control channel, perftest's, and saved results.

use std::io::Write;
use std::net::{Shutdown, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bareverbs::{Endpoint, Gid, Mtu, RemoteBuffer};
use bareverbs_fuzz::{HOSTILE_TEXT, Input, Script, Target, assert_printable, assert_printable_lines};
use serde_json::{Value, json};

use super::{Control, GREETING, PROTOCOL, Shared};
use crate::bench::perftest::wire::{Key, Summary, Wire};
use crate::bench::plan::Plan;
use crate::bench::record::Record;
use crate::bench::session::Agenda;
use crate::bench::{compare, plot, table};

// The first byte of an input.
const AGENDA: u8 = 0;
const RECORD: u8 = 1;
const SAVED: u8 = 2;
const PERFTEST: u8 = 3;

const SAMPLE: &str = include_str!("../../../tests/samples/bench-1.jsonl");
const TIMEOUT: Duration = Duration::from_secs(60);

/// A socket whose peer has sent `bytes` and nothing more, and that peer.
fn socket_holding(bytes: &[u8]) -> (OwnedFd, UnixStream) {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.write_all(bytes).unwrap();
    theirs.shutdown(Shutdown::Write).unwrap();
    (ours.into(), theirs)
}

/// A connection that has been read to its end.
fn hear(bytes: &[u8]) -> Control {
    let (socket, _peer) = socket_holding(bytes);
    let shared = Shared::new(socket, "the client", TIMEOUT);
    shared.listen();
    Control(Arc::new(shared))
}

fn serve_agenda(bytes: &[u8]) -> Result<()> {
    let control = hear(bytes);
    assert_printable(&control.lane(0).check().unwrap_err().to_string());
    Agenda::receive(&control, None, &Plan { verify: true, ..Plan::default() }).map(drop)
}

fn serve_record(bytes: &[u8], out: &mut Vec<u8>) -> Result<()> {
    let record = hear(bytes).lane(0).receive::<Record>()?.adopted("send-lat", 8)?;
    assert_printable(&table::settings(&record));
    for columns in [table::LATENCY, table::THROUGHPUT] {
        table::row(out, columns, &record)?;
    }
    record.latency.iter().try_for_each(|latency| table::histogram(out, latency))?;
    writeln!(out, "{}", serde_json::to_string(&record)?)?;
    let records = [record];
    plot::bars(out, &records)?;
    plot::svg(&records, "").map(drop)
}

fn compare_with_itself(bytes: &[u8], out: &mut Vec<u8>) -> Result<()> {
    let results = compare::load(bytes)?;
    let reversed: Vec<_> = results.iter().map(|group| group.iter().rev().cloned().collect()).collect();
    [false, true]
        .into_iter()
        .try_for_each(|as_json| compare::print(out, [Path::new("a"); 2], [&results, &reversed], as_json))
}

fn meet_perftest(bytes: &[u8]) -> Result<()> {
    let (socket, _peer) = socket_holding(bytes);
    let mut wire = Wire::new(TcpStream::from(socket), false, TIMEOUT)?;
    wire.greet(Mtu::Bytes4096)?;
    let (endpoint, memory) = (Endpoint::new(1, 2, 3, Gid::default()), RemoteBuffer::new(4, 5, 6));
    for has_gid in [false, true] {
        wire.handshake(&Key { endpoint, memory, has_gid })?;
    }
    wire.exchange_summary(Summary::default()).map(drop)
}

fn session(frames: &[Value]) -> String {
    frames.iter().fold(format!("{GREETING}{PROTOCOL}\n"), |text, frame| format!("{text}{frame}\n"))
}

fn message(body: Value) -> Value {
    json!({"message": {"lane": 0, "body": body}})
}

/// All that a client of perftest's says, with a summary of this size.
fn perftest_session(size: u64) -> String {
    let key = "0007:0010:000011:abcdef:000002ff:00007f0000001000";
    let keys = format!("{key}:00000000\0{key}:{}00000000:\0", "0f:".repeat(16));
    let size = String::from_utf8(size.to_be_bytes().into()).unwrap();
    format!("{:\0<16}\0\0\x10\0\0\0\0@3\0{keys}{size:\x01<40}", "6.06")
}

fn seeds() -> Vec<Script> {
    let agenda = |test: &str, plan: Value| {
        let orders = json!([{"test": test, "size": 64, "plan": plan}]);
        let last = json!({"failed": {"reason": HOSTILE_TEXT}});
        (AGENDA, session(&[json!({"alive": {}}), message(json!({"is_tour": false, "orders": orders})), last]))
    };
    let mut seeds = vec![
        agenda("send-bw", json!({"verify": true, "connection": "UD", "mtu": 1024, "threads": 2, "qp": 3})),
        agenda("write-bw", json!({"verify": true, "tx-depth": 9, "post-list": 2, "cq-mod": 4, "all": true})),
        agenda("read-lat", json!({"verify": true, "duration": {"secs": 1, "nanos": 0}, "rdma-cm": true})),
        agenda("rdmo-append", json!({"verify": true, "iters": 5, "size": [8, 64]})),
        (PERFTEST, perftest_session(64)),
    ];
    for line in SAMPLE.lines() {
        let mut record: Value = serde_json::from_str(line).unwrap();
        record["settings"] = json!({"text": HOSTILE_TEXT, HOSTILE_TEXT: [HOSTILE_TEXT], "mtu_bytes": 256});
        record.pointer_mut("/baseline/name").into_iter().for_each(|name| *name = HOSTILE_TEXT.into());
        record["test"] = HOSTILE_TEXT.into();
        seeds.extend([(SAVED, format!("[{record},{record}]")), (RECORD, session(&[message(record)]))]);
    }
    seeds.into_iter().map(|(kind, text)| Script::new().byte(kind).bytes(text)).collect()
}

#[test]
fn bench() {
    Target::new(seeds()).rounds(1500).run(|bytes| {
        let (mut input, mut out) = (Input::new(bytes), Vec::new());
        let outcome = match input.byte() % 4 {
            AGENDA => serve_agenda(input.rest()),
            RECORD => serve_record(input.rest(), &mut out),
            SAVED => compare_with_itself(input.rest(), &mut out),
            _ => meet_perftest(input.rest()),
        };
        assert_printable_lines(&out);
        outcome.inspect_err(|error| assert_printable(&format!("{error:#}"))).is_ok()
    });
}

#[test]
fn the_parsers_quotation_of_a_peer_is_escaped() {
    let error = serve_agenda(session(&[json!({HOSTILE_TEXT: {}})]).as_bytes()).unwrap_err().to_string();
    assert!(error.contains(r"malformed message: unknown variant `a\u{1b}[2J"), "{error}");
}

#[test]
fn a_result_that_could_not_be_kept_or_plotted_is_refused() {
    let settings: serde_json::Map<_, _> = (0..65).map(|key| (key.to_string(), Value::Null)).collect();
    for (record, reason) in [
        (json!({"msgs_per_s": 1, "gbit_per_s": 1.7e308}), "impossible rate"),
        (json!({"settings": settings}), "over 64 settings"),
    ] {
        let error = serve_record(session(&[message(record)]).as_bytes(), &mut Vec::new()).unwrap_err();
        assert!(error.to_string().contains(reason), "{error}");
    }
    let error = meet_perftest(perftest_session(1 << 62).as_bytes()).unwrap_err();
    assert!(error.to_string().contains("reports messages of"), "{error}");
}
