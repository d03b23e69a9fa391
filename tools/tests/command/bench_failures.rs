//! When one side of a benchmark fails, both end, and both name the real reason.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::{PATIENCE, Running, command, run};

/// A server and a client in the middle of a sweep that would take about a minute.
fn in_mid_run(test: &str, timeout: &str) -> (Running, Running) {
    let (server, address) = Running::server(&format!("--timeout {timeout}"));
    let sizes = ["64"; 256].join(",");
    let line = format!("bench {test} {address} -s {sizes} -D 200ms --json --timeout {timeout}");
    let mut client = Running::start(command(&line));
    let mut first = String::new();
    BufReader::new(client.child.stdout.as_mut().unwrap()).read_line(&mut first).unwrap();
    assert!(first.contains(test), "{:?}", client.finish());
    (server, client)
}

#[test]
fn a_side_that_is_killed_ends_the_other() {
    let (server, mut client) = in_mid_run("send-bw", "60");
    client.child.kill().unwrap();
    server.finish().fails(1, "the client hung up");

    let (mut server, client) = in_mid_run("write-lat", "60");
    server.child.kill().unwrap();
    client.finish().fails(1, "the server hung up");
}

#[test]
fn a_side_that_freezes_ends_the_other() {
    let (server, client) = in_mid_run("send-lat", "5");
    kill(Pid::from_raw(client.child.id() as i32), Signal::SIGSTOP).unwrap();
    server.finish().fails(1, "the client has been silent for 5s");
}

#[test]
fn a_client_that_fails_in_mid_run_tells_the_server_why() {
    let (server, mut client) = in_mid_run("read-bw", "60");
    // Its next result has nowhere to go.
    drop(client.child.stdout.take());
    server.finish().fails(1, "the client failed: Broken pipe");
}

#[test]
fn a_failure_to_set_up_reaches_the_other_side() {
    let (server, address) = Running::server("-x 200");
    run(&format!("bench write-bw {address}"))
        .fails(1, "the server failed: soft0: port 1 has no GID at index 200");
    server.finish().fails(1, "no GID at index 200");

    let (server, address) = Running::server("");
    run(&format!("bench write-bw {address} --threads 2 --pin 0,100000"))
        .fails(1, "error: --pin: there is no CPU");
    server.finish().fails(1, "the client failed: --pin: there is no CPU");
}

#[test]
fn differing_options_are_named_on_both_sides() {
    for (given, reason) in [
        ("write-bw -s 64", "the server has --size 64, and the client has --size 128"),
        ("send-bw", "the server was started for send-bw, and the client asks for write-bw"),
    ] {
        let (server, address) = Running::server(given);
        run(&format!("bench write-bw {address} -s 128")).fails(1, reason);
        server.finish().fails(1, reason);
    }
}

#[test]
fn another_protocol_is_named() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = Running::start(command(&format!("bench write-bw {}", listener.local_addr().unwrap())));
    let (mut newer_server, _) = listener.accept().unwrap();
    newer_server.write_all(b"bareverbs bench protocol 2\n").unwrap();
    client.finish().fails(1, "the server speaks version 2 of the protocol, and this side version 1");

    let order = |plan: &str| {
        let agenda =
            format!(r#"{{"is_tour":false,"orders":[{{"test":"write-bw","size":8,"plan":{plan}}}]}}"#);
        format!("bareverbs bench protocol 1\n{{\"message\":{{\"lane\":0,\"body\":{agenda}}}}}\n")
    };
    for (words, reason) in [
        ("bareverbs bench protocol 0\n".to_owned(), "the client speaks version 0"),
        ("6.06\0\0\0\0\0\0\0\0\0\0\0\0".to_owned(), "add --perftest"),
        ("bareverbs bench protocol 1\n{\n".to_owned(), "the client sent a malformed message"),
        (order(r#"{"threads":100000}"#), "--threads is 100000, but must be from 1 to 256"),
        (order(r#"{"pin":[0]}"#), "unknown field `pin`"),
    ] {
        let (server, address) = Running::server("");
        let mut client = TcpStream::connect(address).unwrap();
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        client.write_all(words.as_bytes()).unwrap();
        // It is told the reason too, and then hangs up.
        let told: Vec<_> = BufReader::new(client).lines().map_while(Result::ok).collect();
        assert!(told.iter().any(|line| line.contains(reason)), "{told:?}");
        server.finish().fails(1, reason);
    }
}
