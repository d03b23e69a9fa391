//! What fails is reported, and changes nothing.

use bareverbs::{Descriptor, RemoteBuffer};

use super::impostors::Raw;
use super::stage::*;
use crate::ErrorKind::{Disconnected, InvalidInput, NotFound, OutOfBounds, ShuttingDown, TargetGone};
use crate::wire::control::Command;
use crate::{FailedOperations, Initiator, Log, Piece, Region, Target, Ticket};

fn unknown(memory: &Memory) -> Region {
    Region::new(999, memory.region.address(), memory.region.len())
}

#[test]
fn defect_13_a_flush_reports_its_own_initiators_failures_once() {
    let stage = Stage::new();
    let (mut target, mut initiator, memory) = stage.cast(4096);
    let (mut other, bad) = (stage.initiator(&mut target), Log::new(&unknown(&memory), 0, &memory.region));
    initiator.append(&memory.log(), b"a").unwrap();
    let first = initiator.append(&bad, b"b").unwrap();
    initiator.append(&memory.log(), b"c").unwrap();
    initiator.scatter(&[Piece::new(&memory.region, 4096, b"d")]).unwrap();
    stage.await_stats(|counters| counters.operations == 4);
    other.flush().unwrap();

    let error = refused(
        initiator.flush(),
        NotFound,
        "2 operations failed, first operation 1: the target has no region 999",
    );
    assert_eq!(error.failed_operations(), Some(FailedOperations { first, count: 2 }));
    initiator.flush().unwrap();
    assert_eq!(memory.published(), b"ac");
}

#[test]
fn a_flush_reports_what_uncollected_flushes_would() {
    let stage = Stage::new();
    let (_target, mut initiator, memory) = stage.cast(4096);
    refused(initiator.wait_flush(), InvalidInput, "no flush has been started");
    for offset in [0, 5000, 0, 5000, 5000] {
        initiator.scatter(&[Piece::new(&memory.region, offset, b"x")]).unwrap();
        initiator.start_flush().unwrap();
    }
    initiator.wait_flush().unwrap();
    assert_eq!(initiator.wait_flush().unwrap_err().failed_operations().unwrap().first, 1);
    assert_eq!(
        initiator.flush().unwrap_err().failed_operations(),
        Some(FailedOperations { first: 3, count: 2 })
    );
    assert!(initiator.pending_flushes() == 0 && initiator.poll_flush().is_none());
}

#[test]
fn defect_13_a_write_that_the_device_refuses_fails_the_flush() {
    let stage = Stage::new();
    let (mut target, buffer) =
        (Raw::target(&stage), stage.device.expose(4096, bareverbs::Access::READ).unwrap());
    let remote: RemoteBuffer = buffer.remote();
    let (address, len, key) = (remote.address(), remote.len(), &remote.to_bytes());
    target.command(&Command::ClientInit { id: 0, address: &[] }.encode()).unwrap();
    let handle =
        target.command(&Command::MrRegister { address, len, key, memory_handle: &[] }.encode()).unwrap();
    let rq = target.command(&Command::RqCreate { address: &[9; 16] }.encode()).unwrap();
    let ticket = Ticket::new(stage.address, 0, rq, [9; 16]);
    let mut initiator = Initiator::connect_with(&stage.device, &ticket, &patient()).unwrap();
    let (_other_target, mut other) = {
        let mut other = stage.target(1);
        let initiator = stage.initiator(&mut other);
        (other, initiator)
    };

    initiator.scatter(&[Piece::new(&Region::new(handle, address, len), 0, b"x")]).unwrap();
    refused(initiator.flush(), TargetGone, "");
    other.flush().unwrap();
}

#[test]
fn defect_14_a_fence_behind_a_failure_goes_on() {
    let stage = Stage::new();
    let (_target, mut initiator, memory) = stage.cast(4096);
    initiator.append(&memory.log(), &[1; 100_000]).unwrap();
    initiator.fenced().append(&memory.log(), b"after").unwrap();
    refused(initiator.fenced().flush(), OutOfBounds, "operation 0 failed");
    initiator.fenced().flush().unwrap();
    assert_eq!(memory.published(), b"after");
}

#[test]
fn defect_15_a_refused_append_leaves_no_hole() {
    let stage = Stage::new();
    let (_target, mut initiator, memory) = stage.cast(LOG_START + 6);
    let nowhere = Log::new(&memory.region, 0, &unknown(&memory));
    for (log, data) in
        [(memory.log(), "ab"), (nowhere, "??"), (memory.log(), "!!!!!"), (memory.log(), "cdef")]
    {
        initiator.append(&log, data.as_bytes()).unwrap();
    }
    assert_eq!(
        initiator.flush().unwrap_err().failed_operations(),
        Some(FailedOperations { first: 1, count: 2 })
    );
    assert_eq!(memory.published(), b"abcdef");

    initiator.append(&memory.log(), b"").unwrap();
    initiator.flush().unwrap();
    initiator.append(&memory.log(), b"g").unwrap();
    refused(initiator.flush(), OutOfBounds, "the appended data, 1 bytes at");
    assert_eq!(memory.published(), b"abcdef");
}

#[test]
fn defect_16_a_scatter_is_applied_whole_or_not_at_all() {
    let stage = Stage::new();
    let (_target, mut initiator, memory) = stage.cast(1 << 18);
    let (before, good) = (memory.all(), Piece::new(&memory.region, 8, &[3; 200_000]));
    initiator.scatter(&[good, Piece::new(&unknown(&memory), 8, b"x"), good]).unwrap();
    refused(initiator.flush(), NotFound, "record 4 of 9");
    initiator.scatter(&[good, Piece::new(&memory.region, (1 << 18) - 1, b"xy")]).unwrap();
    refused(initiator.flush(), OutOfBounds, "record 4 of 5");
    assert!(memory.all() == before);
}

#[test]
fn a_shutdown_executes_what_has_arrived_and_publishes_it() {
    let mut stage = Stage::new();
    let (mut target, mut initiator, memory) = stage.cast(4096);
    let pause = stage.pause();
    initiator.append(&memory.log(), b"flushed, ").unwrap();
    initiator.start_flush().unwrap();
    initiator.append(&memory.log(), b"and not").unwrap();
    // A goodbye's completion shows that all before it has arrived.
    drop(initiator);
    assert_eq!(stage.shut_down(pause).unwrap().operations, 2);
    assert_eq!(memory.published(), b"flushed, and not");
    refused(target.next_answer(PATIENCE), ShuttingDown, "");
    refused(Target::connect_with(&stage.device, stage.address, &patient()), Disconnected, "");
}

#[test]
fn a_shutdown_tells_the_initiators() {
    let mut stage = Stage::new();
    let (_target, mut initiator, _) = stage.cast(4096);
    stage.shut_down(stage.pause()).unwrap();
    refused(initiator.flush(), ShuttingDown, "");
}
