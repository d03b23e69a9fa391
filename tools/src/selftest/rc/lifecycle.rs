//! Connecting, resetting and tearing down.

use std::any::Any;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bareverbs::{Access, Device, Mtu, Operation, QpOptions, QpState, Request, Status};

use crate::selftest::support::*;

pub const CASES: &[Case] = cases![
    attributes,
    different_mtus,
    receive_before_connecting,
    change_of_rights,
    two_open_devices,
    many_queue_pairs_on_threads,
    reset_gives_buffers_back,
    reconnect_after_failure,
    drop_with_a_read_in_flight,
    teardown_in_every_order,
];

/// The device reports what it was told.
fn attributes(device: &Device) -> Outcome {
    let options = QpOptions::new().mtu(Mtu::Bytes512).responder_depth(2).access(Access::READ);
    let (mut a, mut b) = (Side::new(device, &options)?, Side::new(device, &options)?);
    equal("a new queue pair's state", a.qp.query()?.state, QpState::Init)?;
    let path = patient().retries(5).rnr_retries(3).rnr_delay(Duration::from_micros(320)).read_depth(1);
    connect(&mut a.qp, &mut b.qp, &path)?;
    let (found, peer) = (a.qp.query()?, b.qp.endpoint());
    equal(
        "the state, MTU and rights",
        (found.state, found.mtu, found.access),
        (QpState::ReadyToSend, Some(Mtu::Bytes512), Access::READ),
    )?;
    equal("the peer's number", found.peer_qp_number, peer.qp_number)?;
    equal("the PSNs", (found.send_psn, found.receive_psn), (a.qp.endpoint().psn, peer.psn))?;
    equal("the retries", (found.retries, found.rnr_retries), (5, Some(3)))?;
    equal("the RNR delay", found.rnr_delay, Duration::from_micros(320))?;
    equal("the read and responder depths", (found.read_depth, found.responder_depth), (1, 2))?;
    match peer.lid {
        0 => equal("the peer's GID", found.peer_gid, peer.gid),
        lid => equal("the peer's LID", found.peer_lid, lid),
    }
}

/// Both sides settle on the smaller one.
fn different_mtus(device: &Device) -> Outcome {
    let mut a = Side::new(device, &QpOptions::new())?;
    let mut b = Side::new(device, &QpOptions::new().mtu(Mtu::Bytes256))?;
    connect(&mut a.qp, &mut b.qp, &patient())?;
    equal("the MTUs", [a.qp.query()?.mtu, b.qp.query()?.mtu], [Some(Mtu::Bytes256); 2])?;
    deliver(&mut a, &mut b, &pattern(1, 1 << 16))?;
    deliver(&mut b, &mut a, &pattern(2, 1 << 16))
}

fn receive_before_connecting(device: &Device) -> Outcome {
    let (mut a, mut b) = (Side::new(device, &QpOptions::new())?, Side::new(device, &QpOptions::new())?);
    b.qp.post_receive(1, device.alloc(5)?)?;
    connect(&mut a.qp, &mut b.qp, &patient().rnr_retries(0))?;
    a.qp.post(Request::send(b"first").id(2))?;
    drop(a.cq.success(2, Operation::Send)?);
    same_bytes("the message", &returned(b.cq.success(1, Operation::Receive)?)?, b"first")
}

fn change_of_rights(device: &Device) -> Outcome {
    let (mut a, mut b) = Side::pair_with(device, &QpOptions::new().access(Access::READ), &patient())?;
    let target = device.expose(7, Access::WRITE)?;
    b.qp.set_access(Access::WRITE)?;
    a.qp.post(Request::write(b"granted", target.remote()).id(1))?;
    drop(a.cq.success(1, Operation::Write)?);
    settle(&mut a, &mut b)?;
    b.qp.set_access(Access::READ)?;
    a.qp.post(Request::write(b"revoked", target.remote()).id(2))?;
    ensure!(!a.cq.wait(PATIENCE)?.is_ok(), "a write succeeds after its right has been revoked");
    same_bytes("the target", &contents(&target)?, b"granted")
}

/// One allocation is registered with both.
fn two_open_devices(device: &Device) -> Outcome {
    let other = Device::open(device.name())?;
    let (mut a, mut b) = (Side::new(device, &QpOptions::new())?, Side::new(&other, &QpOptions::new())?);
    connect(&mut a.qp, &mut b.qp, &patient())?;
    let (mut first, data) = (device.alloc(10_000)?, pattern(1, 5000));
    let mut second = first.split_off(5000)?;
    second.move_to(&other)?;
    first.copy_from_slice(&data);
    b.qp.post_receive(1, second)?;
    a.qp.post(Request::send(first).id(2))?;
    drop(a.cq.success(2, Operation::Send)?);
    same_bytes("the message", &returned(b.cq.success(1, Operation::Receive)?)?, &data)
}

/// More queue pairs than there are BlueFlame registers, so that some share a doorbell, all ring at once.
fn many_queue_pairs_on_threads(device: &Device) -> Outcome {
    const THREADS: u64 = 4;
    const CONNECTIONS_EACH: u64 = 8;
    let talk = |first_seed: u64| {
        let options = QpOptions::new().send_depth(1).receive_depth(1).inline_bytes(100);
        let connections = (0..CONNECTIONS_EACH).map(|_| Side::pair_with(device, &options, &patient()));
        let (mut connections, pool) =
            (connections.collect::<Result<Vec<_>>>()?, device.pool(CONNECTIONS_EACH as usize, 100)?);
        for first_seed in (first_seed..).step_by(CONNECTIONS_EACH as usize).take(10) {
            for (seed, (a, b)) in (first_seed..).zip(&mut connections) {
                b.qp.post_receive(seed, pool.take().context("the pool is empty")?)?;
                a.qp.post(Request::send(&pattern(seed, 100)[..]).id(seed))
                    .map_err(|error| error.refusal())?;
            }
            for (seed, (a, b)) in (first_seed..).zip(&mut connections) {
                drop(a.cq.success(seed, Operation::Send)?);
                same_bytes(
                    "a message",
                    &returned(b.cq.success(seed, Operation::Receive)?)?,
                    &pattern(seed, 100),
                )?;
                std::mem::swap(a, b);
            }
        }
        anyhow::Ok(connections)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|index| scope.spawn(move || talk(index << 32))).collect();
        let joined: Vec<_> = threads.into_iter().map(|thread| thread.join()).collect();
        joined
            .into_iter()
            .try_for_each(|talked| talked.map_err(|_| anyhow!("a thread has panicked"))?.map(drop))
    })
}

/// One request has completed unseen, one is stuck, and a receive waits.
fn reset_gives_buffers_back(device: &Device) -> Outcome {
    let (mut a, mut b) =
        Side::pair_with(device, &QpOptions::new(), &patient().rnr_delay(Duration::from_millis(5)))?;
    b.qp.post_receive(0, device.alloc(4)?)?;
    a.qp.post_receive(3, filled(device, b"waits")?)?;
    a.cq.arm()?;
    a.qp.post(Request::send(filled(device, b"done")?).id(1))?;
    a.qp.post(Request::send(filled(device, b"stuck")?).id(2))?;
    ensure!(is_signalled(&a.cq, PATIENCE)?, "the first send does not complete");

    let completions = a.qp.reset(&mut a.cq)?.into_iter();
    let found = completions.map(|done| Ok((done.id(), done.status(), returned(done)?.to_vec())));
    let expected =
        [(1, Status::Success, "done"), (2, Status::Flushed, "stuck"), (3, Status::Flushed, "waits")];
    equal(
        "what the reset returns",
        found.collect::<Result<Vec<_>>>()?,
        expected.map(|(id, status, text)| (id, status, text.into())).into(),
    )?;
    a.cq.silence()
}

/// The rings start afresh each time, from wherever the last connection had left them.
fn reconnect_after_failure(device: &Device) -> Outcome {
    let (mut a, mut b) = Side::pair(device)?;
    let closed = device.expose(8, Access::READ)?;
    for round in 1..=3 {
        (0..round).try_for_each(|seed| deliver(&mut a, &mut b, &pattern(seed, 100)))?;
        b.qp.post_receive(1, ())?;
        a.qp.post(Request::write(b"denied", closed.remote()).id(2))?;
        drop(a.cq.failure(2, Status::RemoteAccess)?);
        equal("the requests left to the writer", a.qp.reset(&mut a.cq)?.len(), 0)?;
        equal("the requests left to its peer", b.qp.reset(&mut b.cq)?.len(), 1)?;
        connect(&mut a.qp, &mut b.qp, &patient())?;
    }
    deliver(&mut b, &mut a, b"and back")
}

/// Once the drop has returned, the device no longer writes the buffer.
fn drop_with_a_read_in_flight(device: &Device) -> Outcome {
    const LEN: usize = 256 << 10;
    let (origin, pool) = (device.expose_vec(&mut pattern(1, LEN), Access::READ)?, device.pool(1, LEN)?);
    let (mut a, _b) = Side::pair(device)?;
    a.qp.post(Request::read(pool.take().context("the pool is empty")?, origin.remote()))?;
    drop(a.qp);
    equal("the completion of a dropped queue pair", a.cq.poll().map(|done| done.id()), None)?;
    let mut buffer = pool.take().context("the buffer has not come back")?;
    buffer.fill(0);
    a.cq.silence()?;
    same_bytes("the reused buffer", &buffer, &vec![0; LEN])
}

/// Each time with one completion unseen and one receive waiting. Every buffer must come home.
fn teardown_in_every_order(device: &Device) -> Outcome {
    const NAMES: [&str; 4] = ["device", "completion queue", "queue pair", "memory"];
    let mut peer = Side::new(device, &QpOptions::new())?;
    for order in permutations(NAMES.len()) {
        let own = Device::open(device.name())?;
        let (mut side, pool) = (Side::new(&own, &QpOptions::new())?, own.pool(2, 64)?);
        let memory = own.expose(64, Access::WRITE)?;
        connect(&mut side.qp, &mut peer.qp, &patient())?;
        (0..2).try_for_each(|id| {
            anyhow::Ok(side.qp.post_receive(id, pool.take().context("the pool is empty")?)?)
        })?;
        peer.qp.post(Request::write_with_immediate(b"last words", memory.remote(), 0))?;
        drop(peer.cq.success(0, Operation::Write)?);

        let handles: [Box<dyn Any>; 4] =
            [Box::new(own), Box::new(side.cq), Box::new(side.qp), Box::new(memory)];
        let mut handles = handles.map(Some);
        order.iter().for_each(|&index| handles[index] = None);
        let order: Vec<_> = order.iter().map(|&index| NAMES[index]).collect();
        equal(format_args!("the number of buffers at home after dropping {order:?}"), pool.available(), 2)?;
        peer.qp.reset(&mut peer.cq)?;
    }
    Ok(())
}

fn permutations(count: usize) -> Vec<Vec<usize>> {
    (0..count).fold(vec![Vec::new()], |orders, next| {
        let with_next = |order: &[usize], at| [&order[..at], &[next], &order[at..]].concat();
        orders.iter().flat_map(|order| (0..=next).map(move |at| with_next(order, at))).collect()
    })
}
