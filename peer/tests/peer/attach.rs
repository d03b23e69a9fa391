//! Creating and dropping queues: capabilities, and the peer's hooks.

use bareverbs::CqeSize;
use bareverbs::ErrorKind::{Exhausted, InvalidInput, Unsupported};
use bareverbs::uverbs::page_size;
use bareverbs_peer::*;
use bareverbs_tests::null::NullDevice;

use crate::rig::*;

#[test]
fn a_peer_that_lacks_a_capability_is_refused_by_its_name() {
    use Capabilities as Can;
    let device = NullDevice::open().1;
    let cq = device.completion_queue(64).unwrap();
    let lacking = |missing| PeerContext::new(Recorder::lacking(missing));
    for (missing, names) in [
        (Can::FENCE, "FENCE"),
        (Can::STORE_32, "STORE_32"),
        (Can::STORE_64 | Can::FENCE | Can::POLL_AND, "FENCE, STORE_64"),
    ] {
        let words = format!("the recorder lacks what a queue pair needs: {names}");
        assert_refused(lacking(missing).queue_pair(&device, &cq, &qp_options()), Unsupported, &words);
    }
    for (missing, names) in [
        (Can::STORE_32, "STORE_32"),
        (Can::POLL_AND, "POLL_AND"),
        (Can::POLL_NOR | Can::POLL_GEQ, "POLL_NOR or POLL_GEQ"),
    ] {
        let made = lacking(missing).completion_queue(&device, &cq_options(CqeSize::Bytes64));
        assert_refused(made, Unsupported, &format!("a completion queue needs: {names}"));
    }
    assert_refused(PeerContext::cpu().limited_to(Can::STORE_32).flag(), Unsupported, "POLL_GEQ");
}

#[test]
fn host_memory_is_registered_though_the_peer_allocates_nothing() {
    let rig = Rig::new();
    let found: Vec<_> = rig.recorder.regions().iter().map(|region| (region.len, region.memory)).collect();
    let (host, page) = (Memory::Host, page_size());
    // The doorbell is both BlueFlame halves.
    assert_eq!(found, [(512, host), (page, host), (8, host), (512, Memory::Io), (page, host)]);
}

#[test]
fn a_peer_is_offered_each_buffer_and_gets_it_back_after_its_registration_has_ended() {
    let recorder = Recorder { allocates: true, ..Recorder::able() };
    let rig = Rig::with(recorder.clone(), CqeSize::Bytes128, &qp_options());
    let asked = |call| if let Call::Allocate(at, request) = call { Some((at, request)) } else { None };
    let buffers: Vec<_> = recorder.calls().into_iter().filter_map(asked).collect();
    let shapes: Vec<_> = buffers.iter().map(|(_, it)| (it.directions.bits(), it.len, it.align)).collect();
    let page = page_size();
    assert_eq!(shapes, [(42, 1024, page), (12, page, page), (20, 64, 64), (33, page, page)]);
    assert_eq!(rig.read(RECORD, 0, 8), [0; 8], "the peer's buffers come dirty");

    drop(rig);
    let calls = recorder.calls();
    for (address, _) in buffers {
        let is_it = |region: &Region| region.address == address && region.memory == Memory::Peer;
        let ends_it = |call: &Call| matches!(call, Call::Unregister(region) if is_it(region));
        let unregistered = calls.iter().position(ends_it).unwrap();
        assert!(calls[unregistered..].contains(&Call::Release(address)));
    }
    assert_eq!(recorder.outstanding(), 0);
}

#[test]
fn a_failing_hook_fails_the_creation_and_leaks_nothing() {
    let create = |recorder: &Recorder| {
        let (device, peer) = (NullDevice::open().1, PeerContext::new(recorder.clone()));
        peer.queue_pair(
            &device,
            &peer.completion_queue(&device, &cq_options(CqeSize::Bytes64))?,
            &qp_options(),
        )
    };
    let regions = ["completion ring", "peek slots", "doorbell record", "doorbell", "WQEs"];
    for (refuses, what) in (1..).zip(regions) {
        let recorder = Recorder { allocates: true, refuses, ..Recorder::able() };
        assert_refused(
            create(&recorder),
            Exhausted,
            &format!("cannot reach the {what}: its aperture is full"),
        );
        assert_eq!(recorder.outstanding(), 0);
    }
    let crooked = Recorder { allocates: true, misalignment: 8, ..Recorder::able() };
    assert!(create(&crooked).unwrap_err().to_string().contains("not aligned"));
    assert_eq!(crooked.outstanding(), 0);
}

#[test]
fn an_executor_keeps_the_rings_and_the_doorbell_when_the_queues_are_dropped() {
    let mut rig =
        Rig::with(Recorder { allocates: true, ..Recorder::able() }, CqeSize::Bytes64, &qp_options());
    rig.post(1, 8);
    let mut list = rig.commit();
    list.wait(rig.cq.peek(Position::NEXT, &mut storage()).unwrap());
    let list = list.hand_over(StreamId::unique()).unwrap();
    rig.complete(SENT, 0);
    let (recorder, before) = (rig.recorder.clone(), rig.recorder.calls());
    drop(rig);
    assert_eq!(recorder.calls(), before);
    // SAFETY: each descriptor runs once, in order.
    unsafe {
        assert!(list.steps().flatten().all(|op| op.try_run()));
        list.finish();
    }
    assert_eq!(recorder.outstanding(), 0);
}

#[test]
fn a_list_takes_only_its_own_peers_steps() {
    let (mut rig, mut list) = (Rig::new(), List::new(&PeerContext::cpu()));
    list.wait(rig.cq.peek(Position::NEXT, &mut storage()).unwrap());
    assert_refused(try_run(&mut list), InvalidInput, "step 0: it was made for another peer (the recorder)");
    assert_eq!(list.len(), 1);
}

#[test]
fn in_a_forked_child_everything_is_inert() {
    let (mut rig, mut executor) = (Rig::new(), CpuExecutor::new().unwrap());
    rig.post(1, 8);
    let mut list = rig.commit();
    // SAFETY: the child takes no lock but the allocator's, which `fork` keeps usable, and ends with `_exit`.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let all_refused = rig.qp.commit(&mut storage()).is_err()
                && rig.qp.rollback_unsubmitted().is_err()
                && rig.cq.peek(Position::NEXT, &mut storage()).is_err()
                && executor.submit(&mut list).is_err();
            let recorder = rig.recorder.clone();
            let before = recorder.calls();
            drop((rig, list, executor));
            libc::_exit(i32::from(!all_refused || recorder.calls() != before));
        }
        let mut status = -1;
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
    run(list);
}
