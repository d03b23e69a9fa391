//! The descriptors of a peek, when they wake, and the block.

use std::time::Duration;

use bareverbs::CqeSize;
use bareverbs::ErrorKind::{Exhausted, InvalidInput, TimedOut};
use bareverbs_peer::*;

use crate::rig::*;

/// A user index that no queue pair has, whose entries the CPU passes over.
const NOBODY: u32 = 77;

/// Peeks at the nearest and the farthest entry over many laps, on which every opcode meets every slot and parity.
fn pin_peeks(rig: &mut Rig, stride: usize, even_lap: (u32, u64)) {
    for step in 0..7 * 2 * ENTRIES {
        let next = rig.written;
        for (position, index) in [(Position::NEXT, next), (Position::Absolute(next + 7), next + 7)] {
            let mut storage = storage();
            let peek = rig.cq.peek(position, &mut storage).unwrap();
            let (code, data) = if index & ENTRIES != 0 { (12, 0x0100_0000) } else { even_lap };
            let last_word = (index % ENTRIES + 1) as usize * stride - 4;
            let [poll, (store, region, slot, value)] = [0, 1].map(|op| numbers(&peek.ops()[op]));
            assert_eq!((peek.index(), peek.ops().len(), poll), (index, 2, (code, RING, last_word, data)));
            assert_eq!(
                (store, region, value, rig.read(SLOTS, slot, 4)),
                (4, SLOTS, 0, 1u32.to_ne_bytes().into())
            );
            let mut list = List::new(&rig.peer);
            list.wait(peek);
            assert!(!try_run(&mut list).unwrap(), "entry {index} wakes before it is written");
        }
        let (list, opcode) = (rig.peek(Position::NEXT), [0, 1, 2, 3, 4, 13, 14][step as usize % 7]);
        rig.complete_for(NOBODY, opcode, 0xffff);
        assert!(rig.cq.poll().is_none() && rig.cq.consumed() == next);
        run(list);
        assert!(rig.cq.poll().is_none() && rig.cq.consumed() == next + 1);
    }
}

const NOR: (u32, u64) = (13, 0xfeff_ffff);
const GEQ: (u32, u64) = (14, 0xd000_0000);

#[test]
fn each_capability_set_waits_for_its_entry_and_wakes_on_successes_and_errors() {
    for size in [CqeSize::Bytes64, CqeSize::Bytes128] {
        for (missing, even_lap) in
            [(Capabilities::empty(), NOR), (Capabilities::POLL_GEQ, NOR), (Capabilities::POLL_NOR, GEQ)]
        {
            pin_peeks(
                &mut Rig::with(Recorder::lacking(missing), size, &qp_options()),
                size as usize,
                even_lap,
            );
        }
    }
}

#[test]
fn peeks_go_on_across_the_wrap_of_the_devices_24_bit_index() {
    let mut rig = Rig::with(Recorder::lacking(Capabilities::POLL_NOR), CqeSize::Bytes128, &qp_options());
    while rig.written < (1 << 24) - 40 {
        (0..6).for_each(|_| rig.complete_for(NOBODY, SENT, 0));
        assert!(rig.cq.poll().is_none());
    }
    pin_peeks(&mut rig, 128, GEQ);
    assert!(rig.cq.consumed() > 1 << 24);
}

#[test]
fn the_cpu_gets_an_entry_only_when_every_peek_of_it_has_run_or_been_aborted() {
    let mut rig = Rig::new();
    (1..=3).for_each(|id| rig.post(id, 8));
    run(rig.commit());
    let [first, second] = [(); 2].map(|()| rig.peek(Position::Relative(3)));
    rig.complete(SENT, 0);
    rig.complete_for(NOBODY, SENT, 0);
    rig.complete(SEND_FAILED, 1);
    rig.complete(SEND_FAILED, 2);
    assert_eq!(rig.cq.poll().unwrap().id(), 1);
    assert!(rig.cq.poll().is_none() && rig.cq.is_blocked(), "passing a dead entry must stop at the block");
    assert_refused(rig.cq.wait(Duration::ZERO), TimedOut, "a peek for the next entry has not run");
    run(second);
    assert!(rig.cq.poll().is_none());
    drop(first);
    let failed = rig.cq.poll().unwrap();
    assert_eq!((failed.id(), failed.is_ok(), rig.cq.poll().unwrap().id()), (2, false, 3));
}

#[test]
fn a_finished_peek_does_not_release_the_next_owner_of_its_slot() {
    let (mut rig, mut storage) = (Rig::new(), storage());
    rig.complete_for(NOBODY, SENT, 0);
    let first = rig.peek(Position::NEXT).hand_over(StreamId::unique()).unwrap();
    let release = first.steps().next().unwrap()[1];
    // SAFETY: each descriptor runs once, in order.
    assert!(first.steps().flatten().all(|op| unsafe { op.try_run() }));
    assert!(rig.cq.poll().is_none());
    let second = rig.cq.peek(Position::NEXT, &mut storage).unwrap();
    assert_eq!(second.ops()[1], release, "the slot is reused");
    // SAFETY: it has run.
    unsafe { first.finish() };
    assert!(rig.cq.is_blocked());
    second.abort();
    assert!(!rig.cq.is_blocked());
}

#[test]
fn a_peek_out_of_reach_is_refused_and_blocks_nothing() {
    let (mut rig, mut storage) = (Rig::new(), storage());
    rig.complete_for(NOBODY, SENT, 0);
    assert!(rig.cq.poll().is_none());
    for (position, words) in [
        (Position::Absolute(0), "has been consumed; a peek can reach 1 to 8"),
        (Position::Relative(0), "has been consumed"),
        (Position::Absolute(9), "more than one lap ahead"),
        (Position::Relative(9), "more than one lap ahead"),
        (Position::Absolute(u64::MAX), "more than one lap ahead"),
    ] {
        assert_refused(rig.cq.peek(position, &mut storage), InvalidInput, words);
    }
    assert_refused(rig.cq.peek(Position::NEXT, &mut storage[..1]), InvalidInput, "room for 2 descriptors");
    assert_eq!(rig.read(SLOTS, 0, 32), [0; 32]);
}

#[test]
fn aborted_slots_are_reused_before_the_cpu_reaches_their_entry() {
    let mut rig = Rig::new();
    let mut held: Vec<_> = (0..ENTRIES).map(|_| rig.peek(Position::Relative(5))).collect();
    for round in 0..100 {
        assert_refused(rig.cq.peek(Position::NEXT, &mut storage()), Exhausted, "all 8 peek slots are in use");
        held[round % 8].clear();
        held[round % 8] = rig.peek(Position::Relative(2 + round as u32 % 3));
    }
}
