//! Long messages on `soft0`, which a peer copies straight out of the memory that the library has allocated.

use std::fs;
use std::io::Read;
use std::process::{Child, Command, Stdio};

use bareverbs::{
    Access, Buffer, Descriptor, Endpoint, ExposedBuffer, QpOptions, RemoteBuffer, Request, Result, Status,
};
use bareverbs_softnic::SoftOptions;
use bareverbs_tests::soft::{PATIENCE, Side, pattern};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};

const BYTES: usize = 1 << 20;
/// What the memory holds before and after its reuse, and what the peer's holds at first.
const OLD: u8 = b'o';
const NEW: u8 = b'n';
const PEERS_OWN: u8 = b'p';

/// A `stopping-peer`, which is killed on drop.
struct Peer {
    child: Child,
    region: RemoteBuffer,
}

impl Peer {
    fn start(role: &str) -> Result<(Side, Self)> {
        let mut near = Side::new(SoftOptions::new(), &QpOptions::new().windows(true))?;
        let mut command = Command::new(env!("CARGO_BIN_EXE_stopping-peer"));
        let child = command.arg(role).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut peer = Self { child, region: RemoteBuffer::new(0, 0, 0) };
        near.qp.endpoint().write_to(peer.child.stdin.as_mut().unwrap())?;
        let mut answers = peer.child.stdout.as_mut().unwrap();
        near.qp.connect(&Endpoint::read_from(&mut answers)?)?;
        peer.region = RemoteBuffer::read_from(answers)?;
        // The peer accepts loans by the time that it acknowledges anything.
        near.qp.post(Request::write(&[PEERS_OWN], peer.region))?;
        near.success().map(|_| (near, peer))
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    /// Tells the peer of `memory`, and waits until it has stopped in mid-copy.
    fn stop_on(&mut self, memory: RemoteBuffer) -> Result<()> {
        memory.write_to(self.child.stdin.as_mut().unwrap())?;
        let stopped = waitpid(self.pid(), Some(WaitPidFlag::WUNTRACED));
        assert_eq!(stopped, Ok(WaitStatus::Stopped(self.pid(), Signal::SIGSTOP)));
        Ok(())
    }

    /// Lets it go on, and returns the status of its request and what its region then holds.
    fn finish(mut self) -> Result<(String, Vec<u8>)> {
        kill(self.pid(), Signal::SIGCONT).unwrap();
        self.child.stdin = None;
        let mut report = String::new();
        self.child.stdout.take().unwrap().read_to_string(&mut report)?;
        let (status, contents) = report.split_once('\n').expect("a report");
        Ok((status.to_owned(), contents.into()))
    }

    /// The same for a peer that was stopped while it copied out of a loan, and must have kept only what was lent.
    fn finish_borrowing(self, expected: Option<Status>) -> Result<()> {
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.pid()))?;
        assert!(
            maps.lines().any(|line| line.contains(" r--s ") && line.contains("bareverbs-arena")),
            "{maps}"
        );
        let (status, mut contents) = self.finish()?;
        contents.dedup();
        assert_eq!((status, contents), (format!("{expected:?}"), vec![OLD, PEERS_OWN]));
        Ok(())
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

fn exposed(side: &Side, byte: u8) -> Result<ExposedBuffer> {
    let region = side.device.expose(BYTES, Access::all())?;
    region.write(0, &vec![byte; BYTES]).map(|()| region)
}

fn holds_only(region: &ExposedBuffer, byte: u8) -> Result<bool> {
    let mut contents = vec![0; BYTES];
    region.read(0, &mut contents).map(|()| contents.iter().all(|&found| found == byte))
}

fn old_buffer(side: &Side) -> Result<Buffer> {
    let mut buffer = side.device.alloc(BYTES)?;
    buffer.fill(OLD);
    Ok(buffer)
}

#[test]
fn a_stopped_writer_cannot_spoil_memory_that_has_been_deregistered_and_reused() -> Result<()> {
    let (near, mut peer) = Peer::start("write")?;
    let region = exposed(&near, OLD)?;
    peer.stop_on(region.remote())?;
    drop(region);
    let reused = exposed(&near, NEW)?;
    assert_eq!(peer.finish()?.0, format!("{:?}", Some(Status::RemoteAccess)));
    assert!(holds_only(&reused, NEW)?);
    Ok(())
}

#[test]
fn a_stopped_reader_gets_nothing_of_memory_that_has_been_deregistered_and_reused() -> Result<()> {
    let (near, mut peer) = Peer::start("read")?;
    let region = exposed(&near, OLD)?;
    peer.stop_on(region.remote())?;
    drop(region);
    let reused = exposed(&near, NEW)?;
    peer.finish_borrowing(Some(Status::RemoteAccess))?;
    assert!(holds_only(&reused, NEW)?);
    Ok(())
}

#[test]
fn a_stopped_reader_gets_nothing_more_through_an_invalidated_window() -> Result<()> {
    let (mut near, mut peer) = Peer::start("read")?;
    let (mut window, buffer) = (near.device.window()?, old_buffer(&near)?);
    let opened = near.qp.post_bind(1, &mut window, buffer, Access::READ)?;
    let _ = near.success()?;
    peer.stop_on(opened)?;
    near.qp.post_invalidate(2, &mut window)?;
    let _ = near.success()?;
    let mut buffer: Buffer = window.release().unwrap();
    buffer.fill(NEW);
    peer.finish_borrowing(Some(Status::RemoteAccess))
}

#[test]
fn a_stopped_target_gets_nothing_more_of_a_flushed_write() -> Result<()> {
    let (mut near, mut peer) = Peer::start("serve")?;
    near.qp.post(Request::write(old_buffer(&near)?, peer.region))?;
    peer.stop_on(peer.region)?;
    near.qp.fail()?;
    let mut flushed = near.cq.wait(PATIENCE)?;
    let mut buffer = flushed.take_buffer().unwrap();
    buffer.fill(NEW);
    assert_eq!(flushed.status(), Status::Flushed);
    peer.finish_borrowing(None)
}

#[test]
fn loans_of_every_length_and_alignment_arrive_whole() -> Result<()> {
    let (mut near, mut far) = Side::pair(&QpOptions::new())?;
    for (skip, len) in
        [(0, 511), (0, 512), (1, 519), (7, 520), (9, 2048 + 135), (3, (256 << 10) + 1), (0, BYTES)]
    {
        let mut buffer = near.patterned(skip + len, len as u64)?;
        buffer.select(skip..)?;
        far.qp.post_receive(0, far.device.alloc(len + 1)?)?;
        near.qp.post(Request::send(buffer))?;
        let (_, mut arrival) = (near.success()?, far.success()?);
        let expected = [&pattern(skip + len, len as u64)[skip..], &[0]].concat();
        assert!(arrival.take_buffer().unwrap()[..] == expected, "{len} bytes from {skip}");
    }
    Ok(())
}

#[test]
fn ten_thousand_regions_take_no_descriptors_and_begin_as_zeros() -> Result<()> {
    let near = Side::new(SoftOptions::new(), &QpOptions::new())?;
    for _ in 0..2 {
        let mut buffers = (0..10_000).map(|_| near.device.alloc(4096)).collect::<Result<Vec<_>>>()?;
        assert!(fs::read_dir("/proc/self/fd")?.count() < 1000);
        assert!(buffers.iter_mut().all(|buffer| std::mem::replace(&mut buffer[4095], 1) == 0));
    }
    Ok(())
}

#[test]
fn a_forked_child_has_a_copy_of_its_own() -> Result<()> {
    let near = Side::new(SoftOptions::new(), &QpOptions::new())?;
    let (mut buffer, (mut parent_wrote, writer)) = (old_buffer(&near)?, std::io::pipe()?);
    // SAFETY: the child only reads a pipe and touches memory, and ends without unwinding.
    let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
        let is_old = parent_wrote.read_exact(&mut [0]).is_ok() && buffer.iter().all(|&byte| byte == OLD);
        buffer.fill(PEERS_OWN);
        std::hint::black_box(&buffer);
        // SAFETY: it ends the process at once.
        unsafe { libc::_exit((!is_old).into()) }
    };
    buffer.fill(NEW);
    std::io::Write::write_all(&mut &writer, &[0])?;
    assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
    assert!(buffer.iter().all(|&byte| byte == NEW));
    Ok(())
}
