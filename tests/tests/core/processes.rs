//! `soft0` between two processes.

use std::fs;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use bareverbs::{ConnectOptions, Descriptor, Endpoint, QpOptions, RemoteBuffer, Request, Result, Status};
use bareverbs_softnic::SoftOptions;
use bareverbs_tests::soft::{PATIENCE, Side, pattern};

/// An `echo-peer`, which is killed on drop.
struct Peer(Child);

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn connect() -> Result<(Side, Peer, RemoteBuffer)> {
    let mut near = Side::new(SoftOptions::new(), &QpOptions::new())?;
    let mut peer = Peer(
        Command::new(env!("CARGO_BIN_EXE_echo-peer")).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?,
    );
    near.qp.endpoint().write_to(peer.0.stdin.take().unwrap())?;
    let mut answers = peer.0.stdout.take().unwrap();
    near.qp.connect_with(
        &Endpoint::read_from(&mut answers)?,
        &ConnectOptions::new().ack_timeout(Duration::from_millis(2)),
    )?;
    Ok((near, peer, RemoteBuffer::read_from(answers)?))
}

#[test]
fn messages_of_every_size_come_back_from_a_sleeping_peer() -> Result<()> {
    let (mut near, _peer, _) = connect()?;
    for len in [1, 32, 33, 16_383, 16_384, 16_385, 300_000, 1 << 20] {
        near.qp.post_receive(0, near.device.alloc(len)?)?;
        near.qp.post(Request::send(near.patterned(len, len as u64)?))?;
        let (first, second) = (near.success()?, near.success()?);
        let mut echo = if first.is_receive() { first } else { second };
        assert!(
            echo.received_len() == len && echo.take_buffer().unwrap()[..] == pattern(len, len as u64),
            "{len} bytes"
        );
    }
    Ok(())
}

#[test]
fn one_sided_operations_complete_while_the_target_sleeps() -> Result<()> {
    let (mut near, _peer, region) = connect()?;
    let len = region.len() as usize;
    near.qp.post(Request::write(near.patterned(len, 9)?, region).unsignalled())?;
    near.qp.post(Request::read(near.device.alloc(len)?, region))?;
    near.qp.post(Request::fetch_add(near.device.alloc(8)?, region, 1).fenced())?;
    let _ = near.success()?;
    assert!(near.success()?.take_buffer().unwrap()[..] == pattern(len, 9));
    assert_eq!(near.success()?.take_buffer().unwrap()[..], pattern(8, 9));
    Ok(())
}

#[test]
fn a_killed_peer_ends_in_retries_exceeded_and_had_nothing_in_the_file_system() -> Result<()> {
    let (mut near, mut peer, region) = connect()?;
    near.qp.post(Request::write(b"alive", region))?;
    let _ = near.success()?;

    let process = format!("/proc/{}", peer.0.id());
    let links = fs::read_dir(format!("{process}/fd"))?
        .flatten()
        .filter(|fd| fd.file_name() != "2")
        .flat_map(|fd| fs::read_link(fd.path()));
    let open: Vec<_> = links.map(|target| target.display().to_string()).collect();
    let sockets = fs::read_to_string("/proc/net/unix")?;
    let is_open = |line: &&str| {
        open.contains(&format!("socket:[{}]", line.split_whitespace().nth(6).unwrap_or_default()))
    };
    let names: Vec<_> =
        sockets.lines().filter(is_open).filter_map(|line| line.split_whitespace().nth(7)).collect();
    assert!(!names.is_empty() && names.iter().all(|name| name.starts_with('@')), "{names:?}");
    let maps = fs::read_to_string(format!("{process}/maps"))?;
    let shared: Vec<_> = maps.lines().filter(|line| line.contains(" rw-s ")).collect();
    assert!(!shared.is_empty() && shared.iter().all(|line| line.contains("/memfd:")), "{shared:?}");

    peer.0.kill()?;
    peer.0.wait()?;
    near.qp.post(Request::write(b"dead", region))?;
    assert_eq!(near.cq.wait(PATIENCE)?.status(), Status::RetriesExceeded);
    Ok(())
}
