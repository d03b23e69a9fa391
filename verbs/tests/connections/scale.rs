use std::collections::HashMap;
use std::process::Command;

use bareverbs::task::{Engine, Event};
use bareverbs::{QpOptions, Request};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::support::*;

/// Runs the calling test again in a process of its own, whose resources no other test touches. Returns whether
/// this is that process.
fn is_alone() -> bool {
    const MARK: &str = "BAREVERBS_TEST_IS_ALONE";
    if std::env::var_os(MARK).is_some() {
        return true;
    }
    let mut again = Command::new(std::env::current_exe().unwrap());
    let output =
        again.args(["--exact", std::thread::current().name().unwrap()]).env(MARK, "1").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
    false
}

#[test]
fn one_thread_serves_a_thousand_connections() {
    const COUNT: u32 = 1000;
    if !is_alone() {
        return;
    }
    // Each end of a connection by address holds one socket on `soft0`.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let options =
        options().max_connections(COUNT).queue_pair(QpOptions::new().send_depth(1).receive_depth(1));
    let mut server = Engine::new(&soft0(), &options.clone().shared_receives(32)).unwrap();
    let listener = server.listen("127.0.0.1:0").unwrap();
    let address = listener.local_addr();

    // Every client is up before the first one sends, and each gets its own number back.
    let clients = std::thread::spawn(move || {
        let mut engine = Engine::new(&soft0(), &options).unwrap();
        let mut ids = Vec::new();
        for number in 0..COUNT {
            ids.push(engine.connect(address, &number.to_be_bytes()).unwrap());
            assert!(matches!(engine.wait(PATIENCE).unwrap(), Event::Connected(_)));
        }
        for (number, &id) in (0..).zip(&ids) {
            engine.post_receive(id, number.into(), ()).unwrap();
            engine.submit(id, Request::send_with_immediate((), number)).unwrap();
        }
        for _ in 0..2 * COUNT {
            let Event::Completed(_, task) = engine.wait(PATIENCE).unwrap() else { panic!("no task") };
            task.check().unwrap();
            assert!(!task.is_receive() || task.immediate() == Some(task.id() as u32));
        }
    });

    (0..32).for_each(|id| server.post_shared_receive(id, ()).unwrap());
    let (mut numbers, mut answered, mut closed) = (HashMap::new(), 0, 0);
    while closed < COUNT {
        match server.wait(PATIENCE).unwrap() {
            Event::Request(incoming) => {
                let number = u32::from_be_bytes(*incoming.private_data().first_chunk().unwrap());
                numbers.insert(server.accept(incoming, &[]).unwrap(), number);
            }
            Event::Completed(from, task) if task.is_receive() => {
                assert_eq!(
                    (task.immediate(), server.connections().count()),
                    (Some(numbers[&from]), COUNT as usize)
                );
                server.post_shared_receive(task.id(), ()).unwrap();
                server.submit(from, Request::send_with_immediate((), numbers[&from])).unwrap();
                answered += 1;
            }
            Event::Closed(..) => closed += 1,
            _ => {}
        }
    }
    clients.join().unwrap();
    assert_eq!(answered, COUNT);
}

/// Open descriptors, mappings, and resident KiB.
fn resources() -> [usize; 3] {
    let read = |name| std::fs::read_to_string(format!("/proc/self/{name}")).unwrap();
    let pages: usize = read("statm").split(' ').nth(1).unwrap().parse().unwrap();
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().count();
    [descriptors, read("maps").lines().count(), pages * bareverbs::uverbs::page_size() / 1024]
}

#[test]
fn ten_thousand_cycles_leave_resources_flat() {
    if !is_alone() {
        return;
    }
    let mut engine = Engine::new(&soft0(), &options()).unwrap();
    let listener = engine.listen("127.0.0.1:0").unwrap();
    let mut cycles = |count| {
        for cycle in 0..count {
            let (client, server) = connect(&mut engine, listener.local_addr());
            engine.post_receive(server, 0, ()).unwrap();
            engine.submit(client, Request::send(b"")).unwrap();
            for _ in 0..2 {
                assert!(matches!(engine.wait(PATIENCE).unwrap(), Event::Completed(_, task) if task.is_ok()));
            }
            engine.disconnect(if cycle % 2 == 0 { client } else { server });
            for _ in 0..2 {
                engine.arm().unwrap();
                assert!(matches!(engine.wait(PATIENCE).unwrap(), Event::Closed(_, None)));
            }
        }
        resources()
    };
    let (before, after) = (cycles(200), cycles(10_000));
    println!("descriptors, mappings and resident KiB: {before:?}, then {after:?}");
    assert_eq!(after[0], before[0], "descriptors");
    assert!(after[1] <= before[1] + 4, "mappings: {before:?}, then {after:?}");
    assert!(after[2] <= before[2] + 512, "resident KiB: {before:?}, then {after:?}");
}
