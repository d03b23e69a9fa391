//! A target's commands: the version check, the three ways to be answered, and the refusals.

use std::sync::mpsc;

use bareverbs::{Access, MemoryOptions};

use super::impostors::Raw;
use super::stage::*;
use crate::ErrorKind::{
    self, AlreadyExists, InUse, InvalidInput, NotFound, Protocol, Unsupported, UnsupportedVersion,
};
use crate::wire::control;
use crate::wire::frame::Kind;
use crate::wire::handshake::Hello;
use crate::{Command, Outcome, Region, RqId, Worker, WorkerOptions};

#[test]
fn another_version_or_protocol_is_refused() {
    let stage = Stage::new();
    for (at, kind, words) in [
        (0, Protocol, "does not speak RDMO"),
        (4, UnsupportedVersion, "speaks RDMO 2 in framing 1"),
        (5, UnsupportedVersion, "speaks RDMO 1 in framing 2"),
        (6, Protocol, "no role 2"),
    ] {
        let mut hello = Hello::Target.encode();
        hello[at] = 2;
        refused(Raw::greeting(&stage, &hello).map(drop), kind, words);
    }
    assert_eq!(stage.counters().targets, 0);
}

#[test]
fn many_commands_are_answered_in_order_by_poll_and_by_callback() {
    let stage = Stage::new();
    let (mut target, buffer) = (stage.connect().unwrap(), stage.device.expose(64, BOTH).unwrap());
    let (callback, called) = mpsc::channel();
    target.submit(Command::ClientInit(5), 1000).unwrap();
    for id in 0..500 {
        let callback = callback.clone();
        target.submit(Command::RqCreate, id).unwrap();
        target
            .submit_with(Command::MrRegister(&buffer), id, move |answer| callback.send(answer).unwrap())
            .unwrap();
    }
    assert_eq!(
        target.next_answer(PATIENCE).unwrap().unwrap().result.unwrap(),
        Outcome::ClientInit(stage.address)
    );
    for id in 0..500 {
        let answer = target.next_answer(PATIENCE).unwrap().unwrap();
        assert_eq!(answer.id, id);
        assert!(matches!(answer.result, Ok(Outcome::RqCreate(ticket)) if ticket.rq().get() == id));
    }
    target.rq_destroy(RqId(499)).unwrap();
    let answers: Vec<_> = called.try_iter().map(|answer| (answer.id, answer.result.unwrap())).collect();
    let region = |id| Region::new(id + 1, buffer.address(), 64);
    assert_eq!(answers, (0..500).map(|id| (id, Outcome::MrRegister(region(id)))).collect::<Vec<_>>());
    assert!(target.unanswered() == 0 && target.poll().unwrap().is_none());
}

#[test]
fn defect_17_every_command_of_a_batch_is_answered() {
    let stage = Stage::new();
    let (_first, mut target) = (stage.target(0), stage.connect().unwrap());
    let (buffer, region) = (stage.device.expose(64, BOTH).unwrap(), Region::new(1, 0, 0));
    let batch = [
        (Command::RqDestroy(RqId(0)), Some(NotFound)),
        (Command::MrDeregister(region), Some(NotFound)),
        (Command::RqCreate, Some(NotFound)),
        (Command::MrRegister(&buffer), Some(NotFound)),
        (Command::ClientInit(0), Some(InUse)),
        (Command::ClientInit(1), None),
        (Command::ClientInit(2), Some(AlreadyExists)),
        (Command::RqDestroy(RqId(0)), Some(NotFound)),
        (Command::MrDeregister(region), Some(NotFound)),
        (Command::RqCreate, None),
    ];
    (0..).zip(batch).for_each(|(id, (command, _))| target.submit(command, id).unwrap());
    for (id, (_, failure)) in (0..).zip(batch) {
        let answer = target.next_answer(PATIENCE).unwrap().unwrap();
        assert_eq!((answer.id, answer.result.err().map(|error| error.kind())), (id, failure));
    }
}

#[test]
fn defect_17_a_malformed_command_is_answered() {
    let stage = Stage::new();
    let (mut raw, good) =
        (Raw::target(&stage), control::Command::ClientInit { id: 0, address: b"a" }.encode());
    refused(raw.command(&[&[5], &good[1..]].concat()), InvalidInput, "no command of type 5");
    refused(raw.command(&good[..55]), InvalidInput, "has 55 bytes, and needs at least 56");
    refused(raw.command(&good[..56]), InvalidInput, "states 1 bytes behind its fields, and has 0");
    refused(raw.command(&[&good[..], &[0; 4000]].concat()), InvalidInput, "and has 4001");
    raw.send(&[(Kind::Command, &[0; 3])]);
    refused(raw.answer(), InvalidInput, "the command's envelope has 3 bytes");
    raw.command(&good).unwrap();
}

#[test]
fn a_dropped_target_answers_its_callbacks() {
    let stage = Stage::new();
    let (mut target, (callback, called)) = (stage.target(0), mpsc::channel());
    let _pause = stage.pause();
    target.submit_with(Command::RqCreate, 3, move |answer| callback.send(answer).unwrap()).unwrap();
    drop(target);
    let answers: Vec<_> =
        called.iter().map(|answer| (answer.id, answer.result.unwrap_err().kind())).collect();
    assert_eq!(answers, [(3, ErrorKind::Disconnected)]);
}

#[test]
fn memory_with_relaxed_ordering_or_too_few_rights_is_refused() {
    let stage = Stage::new();
    let mut target = stage.target(0);
    let relaxed = stage.device.expose_with(64, BOTH, &MemoryOptions::new().relaxed_ordering(true)).unwrap();
    refused(target.mr_register(&relaxed), Unsupported, "relaxed ordering");
    refused(
        target.mr_register(&stage.device.expose(64, Access::WRITE).unwrap()),
        InvalidInput,
        "both rights",
    );
    assert_eq!(stage.counters().regions, 0);
}

#[test]
fn a_worker_checks_its_options() {
    let bind = |options: WorkerOptions| Worker::bind_with(&soft(), "127.0.0.1:0", &options);
    refused(bind(WorkerOptions::new().window(3)), InvalidInput, "the window is 3");
    refused(bind(WorkerOptions::new().window(1025)), InvalidInput, "the window is 1025");
    refused(bind(WorkerOptions::new().peer_timeout(std::time::Duration::ZERO)), InvalidInput, "peer timeout");
}
