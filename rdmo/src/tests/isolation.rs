//! Who reaches what, and how long anything is kept.

use std::collections::HashSet;
use std::thread;
use std::time::Duration;

use zerocopy::IntoBytes;

use super::impostors::{CLIENT_0, Raw};
use super::stage::*;
use crate::ErrorKind::{
    Disconnected, Exhausted, InUse, NotAdmitted, NotFound, Protocol, TargetGone, TimedOut,
};
use crate::wire::control::Command;
use crate::wire::frame::Kind;
use crate::wire::request::Sender;
use crate::{Counters, Initiator, Log, Piece, Ticket};

#[test]
fn defect_09_an_initiator_reaches_only_the_target_that_admitted_it() {
    let stage = Stage::new();
    let (mut ours, mut initiator, _) = stage.cast(4096);
    let mut theirs = stage.target(1);
    let foreign = stage.memory(&mut theirs, 4096, false);
    foreign.rewind();
    let before = foreign.all();

    initiator.append(&foreign.log(), b"x").unwrap();
    refused(initiator.flush(), NotFound, "no region");
    let (mut raw, as_client_1) =
        (Raw::initiator(&stage, &ours.rq_create().unwrap()), Sender { client: 1, fence: false });
    raw.request(&[as_client_1.append(&foreign.log().0).as_bytes(), b"x"]);
    raw.request(&[as_client_1.flush(0).as_bytes()]);
    refused(raw.answer(), NotAdmitted, "not admitted to client 1");
    refused(ours.mr_deregister(foreign.region), NotFound, "no region");
    assert_eq!(foreign.all(), before);
}

#[test]
fn a_ticket_admits_one_initiator_once() {
    let stage = Stage::new();
    let (mut ours, mut theirs) = (stage.target(0), stage.target(1));
    let (ticket, voided, _) =
        (ours.rq_create().unwrap(), ours.rq_create().unwrap(), theirs.rq_create().unwrap());
    ours.rq_destroy(voided.rq()).unwrap();
    let connect = |ticket: &Ticket| Initiator::connect_with(&stage.device, ticket, &patient());
    let with = |client, secret| Ticket::new(stage.address, client, 0, secret);
    for wrong in [with(0, [0; 16]), with(1, ticket.claim.secret), with(2, ticket.claim.secret), voided] {
        refused(connect(&wrong), NotAdmitted, "no target has issued this ticket");
    }
    let first = connect(&ticket).unwrap();
    refused(connect(&ticket), InUse, "the ticket has been used");
    drop(first);
    let departure = ours.next_departure(PATIENCE).unwrap().unwrap();
    assert!(departure.rq == ticket.rq() && departure.result.is_ok(), "{departure:?}");
    refused(connect(&ticket), InUse, "the ticket has been used");
    ours.rq_destroy(ticket.rq()).unwrap();
    assert_eq!(ours.rq_create().unwrap().rq().get(), 2);
}

#[test]
fn defect_10_handles_are_no_addresses_and_never_return() {
    let stage = Stage::new();
    let (mut target, mut initiator, memory) = stage.cast(4096);
    let (mut region, mut seen) = (memory.region, HashSet::new());
    for count in 1..=20 {
        assert!(seen.insert(region.handle()) && region.handle() <= count, "{region:?}");
        target.mr_deregister(region).unwrap();
        region = target.mr_register(&memory.buffer).unwrap();
    }
    initiator.append(&memory.log(), b"stale").unwrap();
    refused(initiator.flush(), NotFound, "no region");
    assert_eq!(memory.published(), b"");
}

#[test]
fn defect_11_deregistration_publishes_and_memory_outlives_it() {
    let stage = Stage::new();
    let mut target = stage.target(0);
    let mut initiator = stage.initiator(&mut target);
    let buffer = stage.device.expose_vec(&mut vec![0; 4096], BOTH).unwrap();
    let memory = Memory { region: target.mr_register(&buffer).unwrap(), buffer };
    memory.rewind();
    initiator.append(&memory.log(), b"unflushed").unwrap();
    stage.await_stats(|counters| counters.operations == 1);

    let buffer = memory.buffer.into_vec().expect_err("the target holds on to registered memory");
    target.mr_deregister(memory.region).unwrap();
    let bytes = buffer.into_vec().unwrap();
    assert_eq!(
        (&bytes[..8], &bytes[8..17]),
        (&(memory.region.address() + 17).to_le_bytes()[..], &b"unflushed"[..])
    );
}

#[test]
fn defect_11_nothing_is_written_once_a_region_or_a_queue_is_gone() {
    for destroys_queue in [false, true] {
        let stage = Stage::new();
        let (mut target, _, memory) = stage.cast(1 << 20);
        let (ticket, region) = (target.rq_create().unwrap(), memory.region);
        let mut initiator = Initiator::connect_with(&stage.device, &ticket, &patient()).unwrap();
        let writer = thread::spawn(move || {
            let (long, short) = (vec![1; 700_000], [2; 9]);
            loop {
                initiator.scatter(&[Piece::new(&region, 0, &long), Piece::new(&region, 800_000, &short)])?;
                initiator.start_flush()?;
                initiator.poll_flush().transpose()?;
            }
        });
        stage.await_stats(|counters| counters.operations > 1);
        match destroys_queue {
            true => target.rq_destroy(ticket.rq()).unwrap(),
            false => target.mr_deregister(region).unwrap(),
        }
        memory.buffer.write(0, &vec![0; 1 << 20]).unwrap();
        let ended: crate::Result<()> = writer.join().unwrap();
        refused(ended, if destroys_queue { NotAdmitted } else { NotFound }, "");
        assert!(memory.all().iter().all(|&byte| byte == 0));
    }
}

#[test]
fn defect_12_an_initiator_gets_no_further_ahead_than_its_window() {
    let stage = Stage::with(|options| options.window(8));
    let (mut target, mut initiator, memory) = stage.cast(4096);
    let mut greedy = Raw::initiator(&stage, &target.rq_create().unwrap());
    let pause = stage.pause();
    initiator.set_timeout(Duration::from_millis(50));
    for _ in 0..8 {
        initiator.append(&memory.log(), b"x").unwrap();
    }
    refused(initiator.append(&memory.log(), b"x"), TimedOut, "has not taken a message");
    drop(pause);

    // Answers that it does not read stop its requests from being served, so it soon overruns its window.
    greedy.0.link.open_window(1000);
    let (flush, start) = (CLIENT_0.flush(0), std::time::Instant::now());
    while greedy.0.check().is_ok() && start.elapsed() < PATIENCE {
        greedy.0.link.put(&[(Kind::Request, flush.as_bytes()); 100]);
        greedy.0.wait(std::time::Instant::now(), Duration::from_millis(1));
    }
    refused(greedy.0.check(), Protocol, "has closed the connection");
    stage.await_stats(|counters| counters.initiators == 0);
}

#[test]
fn defect_12_tables_and_caches_have_limits() {
    let stage = Stage::with(|options| options.max_cursors(4).max_regions(1).max_queues(2).max_connections(2));
    let (mut target, mut initiator, memory) = stage.cast(4096);
    refused(target.mr_register(&memory.buffer), Exhausted, "limit of 1 regions");
    let ticket = target.rq_create().unwrap();
    refused(target.rq_create(), Exhausted, "limit of 2 receive queues");
    refused(stage.connect(), Exhausted, "limit of 2 connections");
    refused(Initiator::connect_with(&stage.device, &ticket, &patient()), Exhausted, "limit of 2 connections");

    (0..10).for_each(|log| memory.set_word(log * 8, memory.region.address() + 1000 + log as u64 * 10));
    for round in 0..3 {
        for log in 0..10 {
            initiator.append(&Log::new(&memory.region, log * 8, &memory.region), &[round + 1]).unwrap();
        }
        assert!(
            stage.await_stats(|counters| counters.operations == 10 * (u64::from(round) + 1)).cursors <= 4
        );
    }
    initiator.flush().unwrap();
    assert_eq!(memory.read(1000..1100), [1, 2, 3, 0, 0, 0, 0, 0, 0, 0].repeat(10));
    assert_eq!(memory.word(72), memory.region.address() + 1093);
}

#[test]
fn defect_12_a_dead_peer_leaves_nothing_behind() {
    let stage = Stage::new();
    let (mut target, mut initiator, memory) = stage.cast(4096);
    let ticket = target.rq_create().unwrap();
    let mut doomed = Raw::initiator(&stage, &ticket);
    doomed.send(&[(Kind::Begin, &1000u64.to_le_bytes())]);
    stage.await_stats(|counters| counters.reassembly_bytes == 1000);
    doomed.die();
    let departure = target.next_departure(PATIENCE).unwrap().unwrap();
    assert_eq!(departure.rq, ticket.rq());
    refused(departure.result, Disconnected, "initiator");
    assert_eq!((stage.counters().initiators, stage.counters().reassembly_bytes), (1, 0));

    initiator.append(&memory.log(), b"cached").unwrap();
    stage.await_stats(|counters| counters.cursors == 1);
    drop(target);
    let Counters { initiators, queues, regions, cursors, .. } =
        stage.await_stats(|counters| counters.targets == 0);
    assert_eq!([initiators, queues, regions, cursors], [0; 4]);
    refused(initiator.flush(), TargetGone, "");

    let mut raw = Raw::target(&stage);
    raw.command(&Command::ClientInit { id: 0, address: &[] }.encode()).unwrap();
    raw.die();
    stage.await_stats(|counters| counters.targets == 0);
    stage.target(0);
}

#[test]
fn long_requests_wait_for_memory_that_another_holds() {
    let stage = Stage::with(|options| options.max_payload(8000).reassembly_bytes(0));
    let (mut target, mut initiator, memory) = stage.cast(1 << 16);
    let mut holder = Raw::initiator(&stage, &target.rq_create().unwrap());
    holder.send(&[(Kind::Begin, &8000u64.to_le_bytes())]);
    stage.await_stats(|counters| counters.reassembly_bytes == 8000);
    initiator.append(&memory.log(), &[5; 8000]).unwrap();
    initiator.start_flush().unwrap();
    stage.initiator(&mut target).flush().unwrap();
    assert_eq!((stage.counters().operations, stage.counters().reassembly_bytes), (0, 8000));
    drop(holder);
    initiator.wait_flush().unwrap();
    assert_eq!(memory.published(), [5; 8000]);
}

#[test]
fn an_initiator_that_stalls_in_a_long_request_is_dropped_and_idle_peers_are_not() {
    let stage = Stage::with(|options| options.peer_timeout(Duration::from_secs(4)));
    let (mut target, mut idle, _) = stage.cast(4096);
    let mut stalled = Raw::initiator(&stage, &target.rq_create().unwrap());
    stalled.send(&[(Kind::Begin, &8000u64.to_le_bytes())]);
    refused(stalled.answer(), TimedOut, "has closed the connection");
    refused(
        target.next_departure(PATIENCE).unwrap().unwrap().result,
        TimedOut,
        "in the middle of a long request",
    );
    assert_eq!(stage.counters().reassembly_bytes, 0);
    idle.flush().unwrap();
}
