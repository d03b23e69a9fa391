//! Each violation is provoked on the bare engine, beside the correct use that must pass.

mod bench;

use bareverbs_mlx5::cqe::Syndrome;
use bareverbs_mlx5::wqe::{DataSegment, Opcode};
use bareverbs_softnic::engine::{
    Event, Path, QpAttributes, QpConfig, Receives, Refused, Transport, Violation,
};
use bareverbs_uverbs::{Gid, Mtu, QpState};
use bench::{ALICE, BOB, Bench, CQ, CQ_ENTRIES, DATA, KEY, UAR, attributes, wqe};

const SEGMENT: DataSegment = DataSegment::new(DATA, 8, KEY);

/// A connection on which Bob has posted a receive, and Alice has written a send and its record but has not rung.
fn about_to_ring() -> (Bench, [u8; 64]) {
    let (mut bench, send) = (Bench::connected(|_| {}), wqe(0, Opcode::Send, &[SEGMENT]));
    bench.post_receive(SEGMENT);
    bench.stage(0, &send, 1);
    (bench, send)
}

#[test]
fn a_correct_send_passes_with_either_kind_of_doorbell() {
    for len in [8, 64] {
        let (mut bench, send) = about_to_ring();
        bench.engine.doorbell(UAR, &send[..len]);
        assert_eq!((bench.syndromes(), bench.violations()), (vec![None, None], vec![]));
    }
}

#[test]
fn a_doorbell_on_the_wrong_uar_is_dropped() {
    let (mut bench, send) = about_to_ring();
    bench.engine.doorbell(UAR + 1, &send);
    bench.engine.arm(UAR + 1, u64::from(CQ).to_be_bytes());
    assert_eq!((bench.names(), bench.syndromes()), (vec!["wrong-uar".to_owned(); 2], vec![]));
}

#[test]
fn a_blueflame_copy_must_equal_the_ring_as_far_as_the_wqe_goes() {
    let (mut bench, mut send) = about_to_ring();
    send[31] ^= 1;
    bench.engine.doorbell(UAR, &send);
    assert_eq!(bench.violations(), [Violation::BlueFlameMismatch { qp: ALICE, counter: 0, offset: 31 }]);

    let (mut bench, mut send) = about_to_ring();
    send[32] ^= 1;
    bench.engine.doorbell(UAR, &send);
    assert_eq!(bench.violations(), []);
}

#[test]
fn the_kernels_write_combining_test_completes_by_its_blueflame_copy() {
    let (mut bench, copy) = (Bench::connected(|_| {}), wqe(0, Opcode::Nop, &[]));
    let mut in_ring = copy;
    in_ring[11] = 0;
    bench.stage(0, &in_ring, 1);
    bench.engine.doorbell(UAR, &copy);
    assert_eq!((bench.syndromes(), bench.violations()), (vec![None], vec![]));
}

#[test]
fn the_record_may_be_ahead_of_the_doorbell_but_not_behind_it() {
    for (record, names) in [(0, vec!["record-mismatch"]), (2, vec![])] {
        let (mut bench, send) = about_to_ring();
        bench.stage(0, &send, record);
        bench.engine.doorbell(UAR, &send);
        assert_eq!(bench.names(), names);
    }
}

#[test]
fn a_wqe_larger_than_the_record_allows_is_named() {
    let (mut bench, mut send) = about_to_ring();
    send[7] = 5;
    bench.stage(0, &send, 1);
    bench.engine.doorbell(UAR, &send[..8]);
    assert_eq!(bench.violations(), [Violation::RecordMismatch { qp: ALICE, doorbell: 2, record: 1 }]);
}

#[test]
fn a_wqe_must_state_its_own_position() {
    let (mut bench, last) = (Bench::connected(|_| {}), wqe(1, Opcode::Nop, &[]));
    bench.stage(0, &wqe(7, Opcode::Nop, &[]), 1);
    bench.stage(1, &last, 2);
    bench.engine.doorbell(UAR, &last[..8]);
    assert_eq!(bench.names(), ["wqe-index"]);
    assert_eq!(bench.syndromes(), [Some(Syndrome::LocalOperation), Some(Syndrome::Flushed)]);
}

#[test]
fn a_segment_of_length_0_is_named_unless_it_ends_a_receive_list() {
    let empty = DataSegment::new(DATA, 0, KEY);
    for (sent, receive, names) in [
        (&[empty][..], SEGMENT, vec!["zero-length-segment"]),
        (&[], empty, vec!["zero-length-segment"]),
        (&[], DataSegment::END_OF_LIST, vec![]),
    ] {
        let mut bench = Bench::connected(|_| {});
        bench.post_receive(receive);
        bench.post(0, Opcode::Send, sent);
        assert_eq!(bench.names(), names);
    }
}

#[test]
fn opcodes_that_the_engine_lacks_are_refused_by_name() {
    let mut bench = Bench::connected(|_| {});
    bench.post(0, Opcode::Wait, &[]);
    assert!(bench.violations()[0].to_string().contains("is a WAIT"));
}

#[test]
fn a_response_for_a_cqe_must_be_signalled() {
    // In the place of the first segment, the engine finds the remote address.
    let (mut bench, mut read) = (Bench::connected(|_| {}), wqe(0, Opcode::Read, &[SEGMENT; 2]));
    read[11] = 0;
    bench.stage(0, &read, 1);
    bench.engine.doorbell(UAR, &read);
    assert!(bench.violations()[0].to_string().contains("must be signalled"));
}

#[test]
fn an_atomic_has_one_data_segment() {
    let half = DataSegment::new(DATA, 4, KEY);
    let (mut bench, mut atomic) = (Bench::connected(|_| {}), wqe(0, Opcode::FetchAdd, &[half; 3]));
    atomic[7] = 5;
    bench.stage(0, &atomic, 2);
    bench.stage(1, &atomic[16..].repeat(2)[..64].try_into().unwrap(), 2);
    bench.engine.doorbell(UAR, &atomic[..8]);
    assert!(bench.violations()[0].to_string().contains("takes one data segment"));
}

#[test]
fn a_transition_must_be_legal_and_complete() {
    let mut bench = Bench::new();
    let mut enter = |state, change: QpAttributes| bench.engine.modify_qp(ALICE, state, &change);
    let illegal = Violation::IllegalTransition { qp: ALICE, from: QpState::Reset, to: QpState::ReadyToSend };
    assert_eq!(enter(QpState::ReadyToSend, attributes(BOB)), Err(Refused::Violation(illegal)));
    assert_eq!(enter(QpState::Init, attributes(BOB)), Ok(()));
    let missing =
        Violation::MissingAttribute { qp: ALICE, to: QpState::ReadyToReceive, attribute: "path MTU" };
    assert_eq!(
        enter(QpState::ReadyToReceive, QpAttributes { mtu: None, ..attributes(BOB) }),
        Err(Refused::Violation(missing))
    );
    bench.post(0, Opcode::Nop, &[]);
    assert_eq!(bench.names(), ["illegal-transition", "missing-attribute", "early-doorbell"]);
}

#[test]
fn the_two_sides_must_agree() {
    type Change = fn(&mut QpAttributes);
    let changes: [(&str, Change); 4] = [
        ("PSN", |bob| bob.receive_psn = Some(99)),
        ("MTU", |bob| bob.mtu = Some(Mtu::Bytes256)),
        ("source GID", |bob| bob.path = Some(Path { gid: Some(Gid::new([9; 16])), ..Path::default() })),
        ("destination", |bob| bob.peer = Some(0x999)),
    ];
    for (name, change) in changes {
        let mut bench = Bench::connected(change);
        bench.post_receive(DataSegment::new(DATA, 512, KEY));
        bench.post(0, Opcode::Send, &[DataSegment::new(DATA, 512, KEY)]);
        assert!(
            matches!(&bench.violations()[..], [Violation::PeerMismatch { attribute, .. }] if *attribute == name),
            "{name}"
        );
        let expected = if name == "MTU" { Syndrome::RemoteInvalidRequest } else { Syndrome::RetriesExceeded };
        assert_eq!(bench.settle().last(), Some(&Some(expected)), "{name}");
    }
}

#[test]
fn a_receive_ring_must_be_a_power_of_two() {
    let config = QpConfig {
        receives: Receives::Own { entries: 3, stride: 16 },
        receive_cq: CQ,
        ..QpConfig::new(Transport::Rc)
    };
    let refused = Bench::new().engine.create_qp(0x300, config);
    assert_eq!(refused, Err(Refused::Violation(Violation::ReceiveRingSize { qp: 0x300, entries: 3 })));
}

#[test]
fn an_overrun_is_named_and_overwrites_nothing() {
    let mut bench = Bench::connected(|_| {});
    (0..CQ_ENTRIES as u16).for_each(|counter| bench.post(counter, Opcode::Nop, &[]));
    assert_eq!(bench.violations(), []);
    bench.post(CQ_ENTRIES as u16, Opcode::Nop, &[]);
    assert_eq!(
        (bench.names(), bench.syndromes().len()),
        (vec!["cq-overrun".to_owned()], CQ_ENTRIES as usize)
    );
    assert_eq!(bench.engine.host().events, [Event::CqError(CQ)]);
}

#[test]
fn an_arm_with_a_stale_sequence_number_is_ignored_and_counted() {
    let mut bench = Bench::connected(|_| {});
    let arm = |sequence: u64| (sequence << 60 | u64::from(CQ)).to_be_bytes();
    bench.post(0, Opcode::Nop, &[]);
    for (sequence, events, stale) in [(0, 1, 0), (0, 1, 1), (1, 2, 1)] {
        bench.engine.arm(UAR, arm(sequence));
        assert_eq!((bench.engine.host().events.len(), bench.engine.stale_arms()), (events, stale));
    }
    assert_eq!(bench.violations(), []);
}
