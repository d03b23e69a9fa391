//! Taking requests back, and resetting.

use bareverbs::ErrorKind::InvalidInput;
use bareverbs::{Request, Status};
use bareverbs_peer::*;

use crate::rig::*;

/// A rig on which one request has come and gone, so that the second BlueFlame half is next.
fn used_rig() -> Rig {
    let mut rig = Rig::new();
    rig.post(0, 100);
    run(rig.commit());
    rig.complete(SENT, 0);
    assert_eq!(rig.cq.poll().unwrap().id(), 0);
    rig
}

/// Checks that the rig goes on exactly as a [`used_rig`] would.
#[track_caller]
fn assert_as_if_never_posted(mut rig: Rig) {
    let go_on = |rig: &mut Rig| {
        let (room, empty) = (rig.qp.send_room(), rig.qp.commit(&mut storage()).unwrap().ops().len());
        rig.post(9, 8);
        let mut storage = storage();
        let commit = rig.qp.commit(&mut storage).unwrap();
        let ops: Vec<_> = commit.ops().iter().map(numbers).collect();
        let mut list = List::new(&rig.peer);
        list.send(commit);
        run(list);
        rig.complete(SENT, 2);
        (room, empty, ops, rig.wqe(2), rig.cq.poll().map(|done| done.id()), rig.cq.poll().is_none())
    };
    assert_eq!(go_on(&mut rig), go_on(&mut used_rig()));
}

#[test]
fn rolling_back_the_latest_commit_returns_its_buffers() {
    let (mut rig, mut storage) = (used_rig(), storage());
    let buffer = rig.device.alloc(64).unwrap();
    let address = buffer.address();
    rig.qp.post(Request::send(buffer).id(1).unsignalled()).unwrap();
    rig.post(2, 300);
    let commit = rig.qp.commit(&mut storage).unwrap();
    let mut back = rig.qp.rollback(commit).unwrap();
    assert_eq!((ids(&back), back[0].status()), (vec![1, 2], Status::Flushed));
    assert_eq!(back[0].take_buffer().unwrap().address(), address);
    assert_as_if_never_posted(rig);
}

#[test]
fn a_refused_rollback_changes_nothing_and_a_late_one_takes_all_that_follows() {
    let (mut rig, mut storage) = (used_rig(), storage());
    rig.post(1, 8);
    let commit = rig.qp.commit(&mut storage).unwrap();
    rig.post(2, 200);
    let refusal = rig.qp.rollback(commit).unwrap_err();
    assert!(refusal.to_string().contains("posted since"), "{refusal}");
    let refusal = Rig::new().qp.rollback_from(refusal.into_commit()).unwrap_err();
    assert!(refusal.to_string().contains("another queue pair's"), "{refusal}");

    let mut later_storage = crate::rig::storage();
    let later = rig.qp.commit(&mut later_storage).unwrap();
    assert_eq!(numbers(&later.ops()[2]), (3, REGISTER, 0, 256), "the halves have kept their turn");
    rig.post(3, 8);
    assert_eq!(ids(&rig.qp.rollback_from(refusal.into_commit()).unwrap()), [1, 2, 3]);
    assert_refused(rig.qp.rollback_from(later), InvalidInput, "has been rolled back");
    assert_as_if_never_posted(rig);
}

#[test]
fn commits_can_be_rolled_back_one_after_the_other() {
    let (mut rig, mut storage) = (used_rig(), [Op::default(); 9]);
    let commit = |(id, storage)| {
        rig.post(id, 50 * id as usize);
        rig.qp.commit(storage).unwrap()
    };
    let commits: Vec<_> = (1..).zip(storage.chunks_mut(3)).map(commit).collect();
    for (commit, id) in commits.into_iter().rev().zip([3, 2, 1]) {
        assert_eq!(ids(&rig.qp.rollback(commit).unwrap()), [id]);
    }
    assert_as_if_never_posted(rig);
}

#[test]
fn a_revoked_commit_never_runs_though_a_new_one_has_its_place() {
    let mut rig = used_rig();
    rig.post(1, 8);
    let mut stale = rig.commit();
    rig.post(2, 8);
    assert_eq!(ids(&rig.qp.rollback_unsubmitted().unwrap()), [1, 2]);
    rig.post(3, 8);
    let fresh = rig.commit();
    assert_refused(try_run(&mut stale), InvalidInput, "has been rolled back");
    drop(fresh);
    assert_eq!(ids(&rig.qp.rollback_unsubmitted().unwrap()), [3]);
    assert_as_if_never_posted(rig);
}

#[test]
fn rollback_spares_what_an_executor_holds_though_the_record_does_not_show_it() {
    let mut rig = used_rig();
    rig.post(1, 8);
    let mut held = rig.commit().hand_over(StreamId::unique()).unwrap();
    rig.post(2, 8);
    assert_eq!((rig.record(), ids(&rig.qp.rollback_unsubmitted().unwrap())), (2, vec![2]));
    // SAFETY: none of it has run.
    unsafe {
        held.truncate(0);
        held.finish();
    }
    assert_eq!(ids(&rig.qp.rollback_unsubmitted().unwrap()), [1]);
    assert_as_if_never_posted(rig);
}

#[test]
fn a_commit_of_a_dropped_queue_pair_is_refused() {
    let mut rig = Rig::new();
    rig.post(1, 8);
    let mut list = rig.commit();
    drop(rig);
    assert_refused(try_run(&mut list), InvalidInput, "its queue pair dropped");
}

#[test]
fn a_reset_waits_for_commits_and_peeks_and_then_starts_afresh() {
    let mut rig = used_rig();
    rig.post(1, 8);
    assert_refused(rig.qp.reset(&mut rig.cq), InvalidInput, "unsubmitted requests");
    let running = rig.commit().hand_over(StreamId::unique()).unwrap();
    assert_refused(rig.qp.reset(&mut rig.cq), InvalidInput, "an executor holds commits");
    // SAFETY: each descriptor runs once, in order.
    unsafe {
        assert!(running.steps().flatten().all(|op| op.try_run()));
        running.finish();
    }
    rig.complete(SENT, 2);
    let peek = rig.peek(Position::Relative(3));
    assert_refused(rig.qp.reset(&mut rig.cq), InvalidInput, "under 1 peeks");
    drop(peek);
    assert_eq!((ids(&rig.qp.reset(&mut rig.cq).unwrap()), rig.cq.consumed()), (vec![1], 2));

    rig.qp.connect(&rig.qp.endpoint()).unwrap();
    rig.post(2, 8);
    run(rig.commit());
    rig.complete(SENT, 0);
    run(rig.peek(Position::Absolute(2)));
    assert_eq!((rig.record(), rig.cq.poll().unwrap().id()), (1, 2));
}
