//! The examples, each as two processes.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStdout, Command, Stdio};

use bareverbs::cm::Listener;
use bareverbs::{Request, Status};

use crate::support::*;

const SINGLE_PAIRS: [&str; 6] = ["send", "send_immediate", "write", "write_immediate", "read", "sync_event"];

/// A running example, with no standard input. It is killed if the test fails.
struct Running {
    child: Child,
    stdout: BufReader<ChildStdout>,
}

#[derive(Debug)]
struct Ended {
    status: Option<i32>,
    output: String,
}

fn start(folder: &Folder, example: &str, arguments: &[&[&str]]) -> Running {
    let program = std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples").join(example);
    assert!(program.exists(), "{} is missing: run `cargo build -p bareverbs --examples`", program.display());
    let mut command = Command::new(program);
    command.args(arguments.concat()).env("BAREVERBS_DEVICE", "soft0").current_dir(folder.path(""));
    let mut child =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    Running { stdout: BufReader::new(child.stdout.take().unwrap()), child }
}

impl Running {
    fn port(&mut self) -> String {
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        let address = line.split(' ').nth(2).unwrap_or_else(|| panic!("it does not listen: {line:?}"));
        address.trim().rsplit_once(':').unwrap().1.to_owned()
    }

    fn end(mut self) -> Ended {
        let mut output = String::new();
        self.stdout.read_to_string(&mut output).unwrap();
        self.child.stderr.take().unwrap().read_to_string(&mut output).unwrap();
        Ended { status: self.child.wait().unwrap().code(), output }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Ended {
    #[track_caller]
    fn expect(&self, status: i32, text: &str) {
        assert!(
            self.status == Some(status) && self.output.contains(text),
            "expected {status} and {text:?}: {self:?}"
        );
    }
}

#[derive(Debug, Clone, Copy)]
enum Way {
    Files,
    Dc,
    ResponderListens,
    RequesterListens,
}

/// Runs a responder and a requester, and returns their ends in that order.
fn run_pair(folder: &Folder, [responder, requester]: [&str; 2], way: Way, extra: &[&str]) -> [Ended; 2] {
    let mut sides = [(responder, "responder"), (requester, "requester")];
    let begin = |(example, role), arguments: &[&str]| start(folder, example, &[&[role], arguments, extra]);
    let mut running = match way {
        Way::Files => sides.map(|side| begin(side, &[])),
        Way::Dc => sides.map(|side| begin(side, &["--transport-type", "DC"])),
        Way::ResponderListens | Way::RequesterListens => {
            sides.rotate_left(matches!(way, Way::RequesterListens).into());
            let mut server = begin(sides[0], &["--use-rdma-cm", "--listen-port", "0"]);
            let port = server.port();
            [
                server,
                begin(sides[1], &["--use-rdma-cm", "--server-addr", "localhost", "--listen-port", &port]),
            ]
        }
    };
    running.rotate_left(matches!(way, Way::RequesterListens).into());
    running.map(Running::end)
}

fn check_pair(folder: &Folder, example: &str, way: Way, text: &str) {
    let [responder, requester] = run_pair(folder, [example; 2], way, &["-s", text]);
    let received = format!("received {text:?}");
    let (at_responder, at_requester) = match example {
        "sync_event" => ("set 0xffffffffffffffff", "answered 0xd0cb"),
        "read" => ("", received.as_str()),
        _ => (received.as_str(), ""),
    };
    responder.expect(0, at_responder);
    requester.expect(0, at_requester);
    assert_eq!(folder.names(), [""; 0], "{example} over {way:?} has left files");
}

#[test]
fn each_single_pair_runs_each_way() {
    let folder = Folder::new();
    for example in SINGLE_PAIRS {
        for way in [Way::Files, Way::Dc, Way::ResponderListens, Way::RequesterListens] {
            check_pair(&folder, example, way, "Grüße from the other side");
        }
    }
}

/// A full message has no room for a terminator, and the shorter ones must not show what lies behind them.
#[test]
fn texts_arrive_whole_from_empty_to_full() {
    let folder = Folder::new();
    for example in &SINGLE_PAIRS[..5] {
        check_pair(&folder, example, Way::Files, &"x".repeat(256));
        check_pair(&folder, example, Way::Files, "");
    }
}

#[test]
fn many_connections_runs_each_way_and_again() {
    let folder = Folder::new();
    for way in [Way::Files, Way::Files, Way::ResponderListens, Way::RequesterListens] {
        let [responder, requester] = run_pair(&folder, ["many_connections"; 2], way, &["-n", "12"]);
        requester.expect(0, "");
        (0..12).for_each(|index| {
            responder.expect(0, &format!("connection {index}.1 received \"Hi bareverbs!\""))
        });
        assert_eq!(folder.names(), [""; 0]);
    }
}

#[test]
fn one_server_takes_several_client_processes() {
    let folder = Folder::new();
    let mut server = start(&folder, "many_connections", &[&["receiver", "-c", "-p", "0", "-n", "3"]]);
    let port = server.port();
    let texts = ["one", "two", "three"];
    let clients = texts.map(|text| {
        start(&folder, "many_connections", &[&["sender", "-c", "-a", "::1", "-p", &port, "-s", text]])
    });
    clients.into_iter().for_each(|client| client.end().expect(0, "has sent"));
    let server = server.end();
    texts.iter().for_each(|text| server.expect(0, &format!("received {text:?}")));
}

#[test]
fn a_file_is_copied_whatever_its_size() {
    for len in [0, 1, (2 << 20) + 77] {
        let (folder, bytes) =
            (Folder::new(), (0..len).map(|index: u32| (index % 251) as u8).collect::<Vec<_>>());
        std::fs::write(folder.path("original"), &bytes).unwrap();
        let mut server = start(&folder, "copy_file", &[&["serve", "original", "-a", "127.0.0.1:0"]]);
        let address = format!("127.0.0.1:{}", server.port());
        let fetch = |name| start(&folder, "copy_file", &[&["fetch", name, "-a", &address]]).end();
        fetch("original").expect(1, "exists");
        let summary = format!("copied {len} bytes, CRC-32 {:08x}", crc32fast::hash(&bytes));
        fetch("copy").expect(0, &summary);
        server.end().expect(0, &summary);
        assert!(std::fs::read(folder.path("copy")).unwrap() == bytes);
        fetch("late").expect(1, "nothing listens");
        assert!(!folder.path("late").exists());
    }
}

#[test]
fn our_two_ends_of_rping_agree() {
    let folder = Folder::new();
    let mut server = start(&folder, "rping_peer", &[&["server", "127.0.0.1:0"]]);
    let address = format!("127.0.0.1:{}", server.port());
    start(&folder, "rping_peer", &[&["client", &address, "5"]]).end().expect(0, "5 rounds verified");
    server.end().expect(0, "5 rounds served");
}

#[test]
fn bad_options_are_usage_errors() {
    let (folder, long) = (Folder::new(), "x".repeat(257));
    for (example, arguments, reason) in [
        ("send", &["-s", &long][..], "a message holds 256"),
        ("send", &["-c", "-p", "65536"], "65536"),
        ("send", &["-c", "-t", "dc"], "DC goes with descriptor files"),
        ("send", &["-n", "2"], "only many_connections"),
        ("send", &["--timeout=-1"], "negative"),
        ("many_connections", &["-n", "0"], "1..=1024"),
        ("many_connections", &["-n", "2", "-t", "dc"], "one connection"),
    ] {
        start(&folder, example, &[&["requester"], arguments]).end().expect(2, reason);
    }
    // A label of more than 63 bytes is refused by the C library, before any name server is asked.
    start(&folder, "send", &[&["requester", "-c", "-a", &long]]).end().expect(1, "NotFound");
}

#[test]
fn a_wrong_message_is_a_failure() {
    let folder = Folder::new();
    for pair in [["send_immediate", "send"], ["send", "send_immediate"]] {
        run_pair(&folder, pair, Way::ResponderListens, &[])[0].expect(1, "but the peer caused");
    }
    let [responder, requester] = run_pair(&folder, ["write", "sync_event"], Way::ResponderListens, &[]);
    requester.expect(1, "describes a remote buffer, not a sync event");
    responder.expect(1, "");
}

#[test]
fn a_side_that_stays_alone_gives_up_and_removes_only_its_own_files() {
    let folder = Folder::new();
    let alone =
        |example, arguments: &[&str]| start(&folder, example, &[arguments, &["--timeout", "0.05"]]).end();
    alone("many_connections", &["requester", "-n", "2"]).expect(1, "responder.desc-0000: no descriptor came");
    alone("write", &["responder", "-t", "dc"]).expect(1, "TimedOut");
    alone("sync_event", &["responder", "-t", "dc"]).expect(1, "TimedOut");
    assert_eq!(folder.names(), [""; 0]);
    std::fs::write(folder.path("resource.desc"), "somebody else's").unwrap();
    alone("write", &["responder", "-c", "-p", "0"]).expect(1, "TimedOut");
    assert_eq!(folder.names(), ["resource.desc"]);
}

#[test]
fn a_peer_that_is_killed_yields_a_disconnect() {
    let (folder, listener) = (Folder::new(), Listener::bind(&soft0(), "127.0.0.1:0").unwrap());
    let port = listener.local_addr().port().to_string();
    let client = start(&folder, "read", &[&["responder", "-c", "-a", "127.0.0.1", "-p", &port]]);
    let (mut connection, mut cq) = listener.accept(PATIENCE).unwrap();
    assert!(connection.is_connected());
    drop(client);
    connection.wait_disconnected(PATIENCE).unwrap();
    connection.post(Request::send(())).unwrap();
    assert_eq!(cq.wait(PATIENCE).unwrap().status(), Status::Flushed);
}
