//! The CPU executor, moving real messages through `soft0`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bareverbs::ErrorKind::{InvalidInput, TimedOut};
use bareverbs::{Access, ConnectOptions, CqOptions, Device, ExposedBuffer, QpOptions, Request, Status};
use bareverbs_peer::*;

use crate::rig::*;

/// A queue pair with a completion queue for each direction.
pub struct End {
    pub qp: PeerQueuePair,
    pub sends: PeerCompletionQueue,
    pub receives: PeerCompletionQueue,
}

pub fn connected(device: &Device, peer: &PeerContext) -> [End; 2] {
    let [mut a, mut b] = [(); 2].map(|()| {
        let [sends, receives] =
            [(); 2].map(|()| peer.completion_queue(device, &CqOptions::new().capacity(128)).unwrap());
        let options = QpOptions::new().receive_cq(receives.handle().clone());
        End { qp: peer.queue_pair(device, &sends, &options).unwrap(), sends, receives }
    });
    let patient = ConnectOptions::new().ack_timeout(Duration::from_secs(20));
    a.qp.connect_with(&b.qp.endpoint(), &patient).unwrap();
    b.qp.connect_with(&a.qp.endpoint(), &patient).unwrap();
    [a, b]
}

pub fn soft0() -> Device {
    Device::open("soft0").unwrap()
}

fn executor() -> CpuExecutor {
    CpuExecutor::with_options(&CpuOptions::new().timeout(PATIENCE)).unwrap()
}

/// Each message is the same number eight times over, and each hop adds one to it.
fn ping_pong(peer: &PeerContext, rounds: u64) {
    const BATCH: u64 = 50;
    let (device, mut executor, verified) = (soft0(), executor(), Arc::new(AtomicU64::new(0)));
    let mut ends = connected(&device, peer);
    let message = || device.expose(64, Access::empty()).unwrap();
    let (outboxes, inboxes) = ([message(), message()], [message(), message()]);
    let (mut list, mut storage) = (List::new(peer), storage());
    for round in 0..rounds + 2 * BATCH {
        // The CPU clears up two batches behind, so the stream always has one queued.
        if round % BATCH == 0 && round >= 2 * BATCH {
            for cq in ends.iter_mut().flat_map(|end| [&mut end.sends, &mut end.receives]) {
                for old in round - 2 * BATCH..round - BATCH {
                    assert_eq!(cq.wait(PATIENCE).unwrap().into_result().unwrap().id(), old);
                }
            }
        }
        for (from, to) in [(0, 1), (1, 0)].into_iter().filter(|_| round < rounds) {
            ends[to].qp.post_receive(round, inboxes[to].clone()).unwrap();
            ends[from].qp.post(Request::send(outboxes[from].clone()).id(round)).unwrap();
            list.send(ends[from].qp.commit(&mut storage).unwrap());
            list.wait(ends[to].receives.peek(Position::Absolute(round), &mut storage).unwrap());
            executor.submit(&mut list).unwrap();
            let (inbox, outbox, verified) =
                (inboxes[to].clone(), outboxes[to].clone(), Arc::clone(&verified));
            executor.run(move || answer(&inbox, &outbox, &verified)).unwrap();
        }
    }
    executor.synchronize(PATIENCE).unwrap();
    assert_eq!(verified.load(Ordering::Relaxed), 2 * rounds);
}

fn answer(inbox: &ExposedBuffer, outbox: &ExposedBuffer, hops: &AtomicU64) {
    let hop = hops.fetch_add(1, Ordering::Relaxed);
    for offset in (0..64).step_by(8) {
        assert_eq!(inbox.word(offset).unwrap().load(Ordering::Relaxed), hop);
        outbox.word(offset).unwrap().store(hop + 1, Ordering::Relaxed);
    }
}

#[test]
fn ten_thousand_rounds_of_ping_pong_are_driven_by_the_executor_alone() {
    ping_pong(&PeerContext::cpu(), 10_000);
}

#[test]
fn a_peer_with_the_least_capabilities_and_memory_of_its_own_plays_ping_pong() {
    let least = Recorder::lacking(Capabilities::POLL_NOR | Capabilities::COPY_BLOCK);
    ping_pong(&PeerContext::new(Recorder { allocates: true, ..least }), 1000);
}

#[test]
fn soft0_notices_a_doorbell_that_is_only_a_store() {
    let (device, peer) = (soft0(), PeerContext::cpu());
    let [mut a, _b] = connected(&device, &peer);
    let target = device.expose(8, Access::WRITE).unwrap();
    let mut list = List::new(&peer);
    a.qp.post(Request::write(&7u64.to_ne_bytes(), target.remote())).unwrap();
    list.send(a.qp.commit(&mut storage()).unwrap());
    list.wait(a.sends.peek(Position::NEXT, &mut storage()).unwrap());
    let list = list.hand_over(StreamId::unique()).unwrap();
    std::thread::sleep(Duration::from_millis(20));
    assert_eq!(target.word(0).unwrap().load(Ordering::Acquire), 0);
    let start = std::time::Instant::now();
    for op in list.steps().flatten() {
        // SAFETY: each descriptor runs once, in order.
        while !unsafe { op.try_run() } {
            assert!(start.elapsed() < PATIENCE);
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    assert_eq!(target.word(0).unwrap().load(Ordering::Acquire), 7);
    // SAFETY: it has run.
    unsafe { list.finish() };
}

#[test]
fn received_bytes_are_in_their_buffer_before_the_cpu_polls() {
    let (device, peer, mut executor) = (soft0(), PeerContext::cpu(), executor());
    let mut cq = peer.completion_queue(&device, &CqOptions::new()).unwrap();
    let mut receiver = peer.queue_pair(&device, &cq, &QpOptions::new().scatter_to_cqe(true)).unwrap();
    let sends = device.completion_queue(256).unwrap();
    let mut sender = device.queue_pair(&sends, &QpOptions::new()).unwrap();
    sender.connect(&receiver.endpoint()).unwrap();
    receiver.connect(&sender.endpoint()).unwrap();
    let (inbox, mut list) = (device.expose(8, Access::empty()).unwrap(), List::new(&peer));
    receiver.post_receive(1, inbox.clone()).unwrap();
    list.wait(cq.peek(Position::NEXT, &mut storage()).unwrap());
    executor.submit(&mut list).unwrap();
    sender.post(Request::send(&9u64.to_ne_bytes())).unwrap();
    executor.synchronize(PATIENCE).unwrap();
    assert_eq!(inbox.word(0).unwrap().load(Ordering::Acquire), 9);
}

#[test]
fn dropping_a_queue_pair_ends_the_waits_for_its_requests() {
    let (device, recorder, mut executor) = (soft0(), Recorder::able(), executor());
    let peer = PeerContext::new(recorder.clone());
    let [End { mut qp, mut sends, mut receives }, b] = connected(&device, &peer);
    let (mut list, gate) = (List::new(&peer), peer.flag().unwrap());
    qp.post_receive(1, device.alloc(8).unwrap()).unwrap();
    qp.post(Request::send(device.alloc(8).unwrap())).unwrap();
    list.wait_flag(&gate, 1);
    list.wait(receives.peek(Position::NEXT, &mut storage()).unwrap());
    list.send(qp.commit(&mut storage()).unwrap());
    list.wait(sends.peek(Position::NEXT, &mut storage()).unwrap());
    executor.submit(&mut list).unwrap();
    drop((qp, sends, receives, b));
    gate.set(1);
    executor.synchronize(PATIENCE).unwrap();
    drop(gate);
    assert_eq!(recorder.outstanding(), 0);
}

#[test]
fn a_wait_that_times_out_stops_the_stream_and_loses_nothing() {
    let (device, peer) = (soft0(), PeerContext::cpu());
    let mut hasty = CpuExecutor::with_options(&CpuOptions::new().timeout(Duration::from_millis(10))).unwrap();
    let [mut a, mut b] = connected(&device, &peer);
    let mut list = List::new(&peer);
    a.qp.post(Request::send(device.alloc(8).unwrap()).id(5)).unwrap();
    list.wait(a.receives.peek(Position::NEXT, &mut storage()).unwrap());
    list.send(a.qp.commit(&mut storage()).unwrap());
    hasty.submit(&mut list).unwrap();
    assert_refused(hasty.synchronize(PATIENCE), TimedOut, "did not end within 10ms");
    assert_refused(hasty.run(|| ()), TimedOut, "the CPU executor has stopped");
    assert!(!a.receives.is_blocked());

    let mut back = a.qp.rollback_unsubmitted().unwrap();
    assert_eq!((ids(&back), back[0].status()), (vec![5], Status::Flushed));
    b.qp.post_receive(6, device.alloc(8).unwrap()).unwrap();
    a.qp.post(Request::send(back[0].take_buffer().unwrap())).unwrap();
    list.send(a.qp.commit(&mut storage()).unwrap());
    let mut second = executor();
    second.submit(&mut list).unwrap();
    assert_eq!(b.receives.wait(PATIENCE).unwrap().received_len(), 8);
}

#[test]
fn nothing_runs_behind_a_panic_or_after_a_drop() {
    let peer = PeerContext::cpu();
    let (gate, reached, mut list) = (peer.flag().unwrap(), peer.flag().unwrap(), List::new(&peer));
    for panics in [true, false] {
        let mut executor = executor();
        list.wait_flag(&gate, if panics { 1 } else { 2 });
        executor.submit(&mut list).unwrap();
        executor.run(|| panic!("on purpose")).unwrap();
        list.set_flag(&reached, 1);
        executor.submit(&mut list).unwrap();
        assert_refused(executor.synchronize(Duration::from_millis(5)), TimedOut, "3 jobs left");
        if panics {
            gate.set(1);
            assert_refused(executor.synchronize(PATIENCE), InvalidInput, "a closure panicked");
        }
    }
    assert_eq!(reached.get(), 0);
}
