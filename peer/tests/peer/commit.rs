//! The descriptors of a commit, and the order in which commits may run.

use bareverbs::CqeSize;
use bareverbs::DoorbellMode;
use bareverbs::ErrorKind::InvalidInput;
use bareverbs::Request;
use bareverbs_peer::*;

use crate::rig::*;

/// The first eight bytes of an inline send on the null device's first queue pair.
fn first_word(counter: u16, len: usize) -> u64 {
    let units = if len == 0 { 1 } else { 1 + (4 + len).div_ceil(16) as u8 };
    let [high, low] = counter.to_be_bytes();
    u64::from_ne_bytes([0, high, low, 0x0a, 0x01, 0x23, 0x45, units])
}

/// Commits one and two WQEs of every size, past the wrap of the 16-bit counter and so over a thousand laps.
fn pin_commits(recorder: Recorder, doorbell: DoorbellMode, fence: u64, half: usize, longest_copy: usize) {
    let mut rig = Rig::with(recorder, CqeSize::Bytes64, &qp_options().doorbell(doorbell));
    let (mut total, mut commits, mut copies_across_the_end) = (0u32, 0, 0);
    while total < 70_000 {
        let lens = [0, 8, 44, 45, 108, 172, 236, 237, 400, 100, 200];
        let lens = [lens[commits % 11], 30];
        let lens = &lens[..if commits % 7 == 6 { 2 } else { 1 }];
        let (before, mut starts) = (rig.record(), Vec::new());
        for &len in lens {
            rig.post(total.into(), len);
            starts.push(total as u16);
            total += u32::from(blocks(len));
        }
        let (mut storage, last, len) = (storage(), *starts.last().unwrap(), *lens.last().unwrap());
        let commit = rig.qp.commit(&mut storage).unwrap();
        let (bytes, offset) = (usize::from(blocks(len)) * 64, commits % 2 * half);
        let is_copied = lens.len() == 1 && len > 0 && bytes <= longest_copy;
        let ring = if is_copied {
            (3, REGISTER, offset, bytes as u64)
        } else {
            (2, REGISTER, offset, first_word(last, len))
        };
        let expected = [(4, RECORD, 4, (total & 0xffff).to_be().into()), (0, 0, 0, fence), ring];
        assert_eq!(commit.ops().iter().map(numbers).collect::<Vec<_>>(), expected, "commit {commits}");
        if let Op::CopyBlock { source, .. } = commit.ops()[2] {
            assert_eq!(source.id().get(), COPIES);
            copies_across_the_end += usize::from(usize::from(last % 64) * 64 + bytes > 4096);
        }
        assert_eq!(rig.record(), before, "only the peer writes the record");

        let mut list = List::new(&rig.peer);
        list.send(commit);
        run(list);
        let wqe = rig.wqe(last);
        let arrived = if is_copied { wqe.len() } else { 8 };
        assert_eq!(
            (rig.record(), &rig.read(REGISTER, offset, arrived)[..]),
            (total & 0xffff, &wqe[..arrived])
        );
        for start in starts {
            rig.complete(SENT, start);
            assert_eq!(rig.cq.poll().unwrap().id() as u16, start);
        }
        commits += 1;
    }
    assert!(longest_copy <= 64 || copies_across_the_end > 0);
}

#[test]
fn a_peer_without_copies_stores_the_doorbell_to_alternate_halves() {
    pin_commits(Recorder::lacking(Capabilities::COPY_BLOCK), DoorbellMode::Automatic, 26, 256, 0);
}

#[test]
fn a_lone_wqe_that_fits_a_half_is_copied_even_across_the_end_of_the_ring() {
    pin_commits(Recorder { max_copy_bytes: 4096, ..Recorder::able() }, DoorbellMode::Automatic, 26, 256, 256);
}

#[test]
fn no_copy_is_longer_than_the_peer_allows() {
    pin_commits(Recorder { max_copy_bytes: 130, ..Recorder::able() }, DoorbellMode::Automatic, 26, 256, 128);
    pin_commits(Recorder { max_copy_bytes: 63, ..Recorder::able() }, DoorbellMode::Automatic, 26, 256, 0);
}

#[test]
fn a_shared_doorbell_takes_neither_copies_nor_turns() {
    pin_commits(Recorder::able(), DoorbellMode::Shared, 26, 0, 0);
}

#[test]
fn the_fence_names_the_peers_memory_when_the_record_is_there() {
    pin_commits(Recorder { allocates: true, ..Recorder::able() }, DoorbellMode::Automatic, 42, 256, 256);
}

#[test]
fn a_late_copy_is_intact_though_the_record_alone_has_completed_its_request() {
    let mut rig = Rig::with(Recorder::able(), CqeSize::Bytes64, &qp_options().send_depth(1).inline_bytes(28));
    rig.post(1, 8);
    let (wqe, list) = (rig.wqe(0), rig.commit().hand_over(StreamId::unique()).unwrap());
    let ops = list.steps().next().unwrap();
    // SAFETY: each descriptor runs once, in order.
    assert!(unsafe { ops[0].try_run() });
    rig.complete(SENT, 0);
    assert_eq!(rig.cq.poll().unwrap().id(), 1);
    rig.post(2, 8);
    let _next = rig.commit();
    assert_ne!(rig.wqe(0), wqe, "the ring has one block");
    // SAFETY: as above.
    unsafe {
        assert!(ops[1].try_run() && ops[2].try_run());
        list.finish();
    }
    assert_eq!(rig.read(REGISTER, 0, wqe.len()), wqe);
}

#[test]
fn short_storage_is_refused_and_an_empty_commit_has_no_descriptors() {
    let (mut rig, mut storage) = (Rig::new(), storage());
    assert_eq!(rig.qp.commit(&mut storage).unwrap().ops(), []);
    rig.post(1, 8);
    assert_refused(
        rig.qp.commit(&mut storage[..2]),
        InvalidInput,
        "room for 3 descriptors, and the storage holds 2",
    );
    let commit = rig.qp.commit(&mut storage).unwrap();
    assert_eq!((commit.requests(), numbers(&commit.ops()[2])), (1, (3, REGISTER, 0, 64)));
}

#[test]
fn a_commit_counts_the_completion_of_the_request_that_fills_the_queue() {
    let mut rig = Rig::new();
    (0..DEPTH).for_each(|index| rig.qp.post(Request::send(()).signalled(index == 1)).unwrap());
    assert!(rig.qp.post(Request::send(())).unwrap_err().is_full());
    let counts = rig.qp.commit(&mut storage()).map(|commit| (commit.requests(), commit.completions()));
    assert_eq!(counts.unwrap(), (DEPTH, 2));
}

#[test]
fn commits_run_in_order_and_on_one_stream_at_a_time() {
    let mut rig = Rig::new();
    let [mut first, mut second, mut third] = [1, 2, 3].map(|id| {
        rig.post(id, 8);
        rig.commit()
    });
    assert_refused(try_run(&mut second), InvalidInput, "commit 1 cannot run before commit 0");
    let stream = StreamId::unique();
    let running = [first.hand_over(stream).unwrap(), second.hand_over(stream).unwrap()];
    assert_refused(try_run(&mut third), InvalidInput, "another stream holds earlier commits");
    for list in running {
        // SAFETY: each descriptor runs once, in order.
        unsafe {
            assert!(list.steps().flatten().all(|op| op.try_run()));
            list.finish();
        }
    }
    run(third);
    assert_eq!(rig.record(), 3);
}
