//! Many requests in flight: their order, their signalling, full queues, and counters that wrap.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bareverbs::{Access, Device, Mtu, Operation, PostError, QpOptions, Refusal, Request};

use crate::selftest::support::*;

pub const CASES: &[Case] = cases![
    both_directions,
    read_after_write,
    fence,
    reads_beyond_the_depth,
    late_receive,
    batch,
    unsignalled_buffers_come_back,
    unsignalled_cannot_wedge,
    refusals,
    ring_wrap,
    counter_wrap,
    psn_wrap,
];

fn both_directions(device: &Device) -> Outcome {
    const COUNT: u64 = 50;
    let ((a, b), pool) = (Side::pair(device)?, device.pool(4 * COUNT as usize, 2000)?);
    let take = || pool.take().context("the pool is empty");
    let mut sides = [a, b];
    for id in 0..COUNT {
        sides.iter_mut().try_for_each(|side| anyhow::Ok(side.qp.post_receive(id, take()?)?))?;
    }
    for id in 0..COUNT {
        for (seed, side) in (2 * id..).zip(&mut sides) {
            let mut message = take()?;
            message.copy_from_slice(&pattern(seed, 2000));
            side.qp.post(Request::send(message).id(id))?;
        }
    }
    for (peer, side) in [1, 0].into_iter().zip(&mut sides) {
        // Sends and receives interleave in any way, but each keep their own order.
        let mut next_ids = [0, 0];
        while next_ids != [COUNT; 2] {
            let completion = side.cq.wait(PATIENCE)?.into_result()?;
            let next_id = &mut next_ids[usize::from(completion.is_receive())];
            equal("the id", completion.id(), *next_id)?;
            if completion.is_receive() {
                same_bytes("the message", &returned(completion)?, &pattern(2 * *next_id + peer, 2000))?;
            }
            *next_id += 1;
        }
    }
    Ok(())
}

fn read_after_write(device: &Device) -> Outcome {
    let ((mut a, _b), memory) = (Side::pair(device)?, device.expose(10_000, Access::all())?);
    for seed in 0..3 {
        a.qp.post(Request::write(filled(device, &pattern(seed, 10_000))?, memory.remote()).id(seed))?;
    }
    a.qp.post(Request::read(device.alloc(10_000)?, memory.remote()).id(3))?;
    (0..3).try_for_each(|id| a.cq.success(id, Operation::Write).map(drop))?;
    same_bytes("what was read", &returned(a.cq.success(3, Operation::Read)?)?, &pattern(2, 10_000))
}

/// A fenced send carries what the read before it has fetched.
fn fence(device: &Device) -> Outcome {
    let ((mut a, mut b), data) = (Side::pair(device)?, pattern(1, 30_000));
    let origin = device.expose_vec(&mut data.clone(), Access::READ)?;
    let relay = device.expose(data.len(), Access::READ)?;
    b.qp.post_receive(1, device.alloc(data.len())?)?;
    let mut batch = a.qp.batch();
    batch.post(Request::read(relay.clone(), origin.remote()).id(1))?;
    batch.post(Request::send(relay).id(2).fenced())?;
    drop(batch);
    drop(a.cq.success(1, Operation::Read)?);
    drop(a.cq.success(2, Operation::Send)?);
    same_bytes("the relayed data", &returned(b.cq.success(1, Operation::Receive)?)?, &data)
}

/// The device holds back the reads that the peer cannot serve at once.
fn reads_beyond_the_depth(device: &Device) -> Outcome {
    const COUNT: usize = 40;
    const SIZE: usize = 3000;
    let data = pattern(1, COUNT * SIZE);
    let (origin, pool) = (device.expose_vec(&mut data.clone(), Access::READ)?, device.pool(COUNT, SIZE)?);
    for depth in [1, device.limits().read_depth.min(16)] {
        let (mut a, _b) = Side::pair_with(device, &QpOptions::new().responder_depth(depth), &patient())?;
        for id in 0..COUNT as u64 {
            let mut into = pool.take().context("the pool is empty")?;
            into.fill(0);
            a.qp.post(Request::read(into, origin.remote().slice(id * SIZE as u64, SIZE as u64)?).id(id))?;
        }
        for (id, expected) in (0..).zip(data.chunks(SIZE)) {
            same_bytes("what was read", &returned(a.cq.success(id, Operation::Read)?)?, expected)?;
        }
    }
    Ok(())
}

/// A send waits for its receive, and holds back the write behind it.
fn late_receive(device: &Device) -> Outcome {
    let path = patient().rnr_delay(Duration::from_millis(5));
    let (mut a, mut b) = Side::pair_with(device, &QpOptions::new(), &path)?;
    let target = device.expose(6, Access::WRITE)?;
    a.qp.post(Request::send(b"early").id(1))?;
    a.qp.post(Request::write(b"behind", target.remote()).id(2))?;
    a.cq.silence()?;
    same_bytes("the target, before the receive", &contents(&target)?, &[0; 6])?;
    b.qp.post_receive(3, device.alloc(5)?)?;
    same_bytes("the message", &returned(b.cq.success(3, Operation::Receive)?)?, b"early")?;
    drop(a.cq.success(1, Operation::Send)?);
    drop(a.cq.success(2, Operation::Write)?);
    settle(&mut a, &mut b)?;
    same_bytes("the target", &contents(&target)?, b"behind")
}

/// One doorbell starts a whole queue of requests.
fn batch(device: &Device) -> Outcome {
    let (mut a, mut b) = Side::pair(device)?;
    let count = u64::from(a.qp.send_room());
    let (target, data) = (device.expose(8 * count as usize, Access::WRITE)?, pattern(1, 8 * count as usize));
    let mut batch = a.qp.batch();
    for (id, word) in (0..).zip(data.chunks(8)) {
        let request = Request::write(word, target.remote().slice(8 * id, 8)?).id(id);
        batch.post(request).map_err(|error| error.refusal())?;
    }
    drop(batch);
    (0..count).try_for_each(|id| a.cq.success(id, Operation::Write).map(drop))?;
    settle(&mut a, &mut b)?;
    same_bytes("the target", &contents(&target)?, &data)
}

fn unsignalled_buffers_come_back(device: &Device) -> Outcome {
    let ((mut a, _b), target) = (Side::pair(device)?, device.expose(8, Access::WRITE)?);
    a.qp.post(Request::write(filled(device, b"buffer")?, target.remote()).id(1).unsignalled())?;
    a.qp.post(Request::write(b"inline", target.remote()).id(2).unsignalled())?;
    a.cq.silence()?;
    a.qp.post(Request::write(b"last", target.remote()).id(3))?;
    same_bytes("the buffer", &returned(a.cq.success(1, Operation::Write)?)?, b"buffer")?;
    drop(a.cq.success(3, Operation::Write)?);
    a.cq.silence()
}

/// Ten times the queue's depth, with no request for a completion.
fn unsignalled_cannot_wedge(device: &Device) -> Outcome {
    const DEPTH: u64 = 8;
    let (mut a, mut b) = Side::pair_with(device, &QpOptions::new().send_depth(DEPTH as u32), &patient())?;
    let (target, data) =
        (device.expose(10 * DEPTH as usize, Access::WRITE)?, pattern(1, 10 * DEPTH as usize));
    for (id, byte) in (0..).zip(data.chunks(1)) {
        let request = Request::write(byte, target.remote().slice(id, 1)?).id(id).unsignalled();
        a.qp.post(request).map_err(|error| error.refusal())?;
        if a.qp.send_room() == 0 {
            drop(a.cq.success(id, Operation::Write)?);
        }
    }
    settle(&mut a, &mut b)?;
    same_bytes("the target", &contents(&target)?, &data)
}

fn refusal<P>(posted: Result<(), PostError<P>>) -> Result<Refusal> {
    Ok(posted.err().context("an impossible request is accepted")?.refusal())
}

/// Each mistake has an error of its own, and the queue pair carries on.
fn refusals(device: &Device) -> Outcome {
    let options = QpOptions::new().send_depth(1).receive_depth(1);
    let (mut a, mut b) = (Side::new(device, &options)?, Side::new(device, &options)?);
    let unconnected = refusal(a.qp.post(Request::send(())))?;
    connect(&mut a.qp, &mut b.qp, &patient())?;
    let memory = device.expose(16, Access::all())?;
    let list: bareverbs::BufferList = [memory.clone(), memory.clone()].into_iter().collect();
    let too_long = vec![0; a.qp.inline_bytes() + 1];
    let mistakes = [
        unconnected,
        refusal(a.qp.post(Request::send(list)))?,
        refusal(a.qp.post(Request::send(&too_long[..])))?,
        refusal(a.qp.post(Request::write(&[0; 17], memory.remote())))?,
    ];
    b.qp.post_receive(1, device.alloc(2)?)?;
    let full_receives = refusal(b.qp.post_receive(2, ()))?;
    a.qp.post(Request::send(b"ok").id(1))?;
    let full_sends = refusal(a.qp.post(Request::send(())))?;

    use Refusal::*;
    let [
        NotReady { .. },
        TooManySegments { given: 2, .. },
        InlineTooLong { .. },
        RemoteTooShort { given: 17, .. },
    ] = mistakes
    else {
        bail!("the refusals are {mistakes:?}");
    };
    for refusal in [full_receives, full_sends] {
        ensure!(matches!(refusal, Full { depth: 1, .. }), "a full queue's refusal is {refusal:?}");
    }
    drop(a.cq.success(1, Operation::Send)?);
    same_bytes("the message", &returned(b.cq.success(1, Operation::Receive)?)?, b"ok")
}

/// WQEs of one to four blocks keep short rings full for many laps, alone and in batches.
fn ring_wrap(device: &Device) -> Outcome {
    const DEPTH: u64 = 5;
    let options = QpOptions::new().send_depth(DEPTH as u32).receive_depth(DEPTH as u32).inline_bytes(220);
    let ((mut a, mut b), pool) =
        (Side::pair_with(device, &options, &patient())?, device.pool(DEPTH as usize, 220)?);
    let message = |id: u64| pattern(id, 1 + id as usize * 37 % 220);
    for lap in 0..60 {
        let ids = lap * DEPTH..(lap + 1) * DEPTH;
        for id in ids.clone() {
            b.qp.post_receive(id, pool.take().context("the pool is empty")?)?;
        }
        let (alone, batched) =
            (ids.clone().take((lap % DEPTH) as usize), ids.clone().skip((lap % DEPTH) as usize));
        for id in alone {
            a.qp.post(Request::send(&message(id)[..]).id(id)).map_err(|error| error.refusal())?;
        }
        let mut batch = a.qp.batch();
        for id in batched {
            batch.post(Request::send(&message(id)[..]).id(id)).map_err(|error| error.refusal())?;
        }
        drop(batch);
        for id in ids {
            drop(a.cq.success(id, Operation::Send)?);
            let received = b.cq.success(id, Operation::Receive)?;
            let len = received.received_len();
            same_bytes(format_args!("message {id}"), &returned(received)?[..len], &message(id))?;
        }
    }
    Ok(())
}

/// The counters of both work queues have 16 bits. Each message carries its number.
fn counter_wrap(device: &Device) -> Outcome {
    /// It does not divide 2^16, so the wrap falls among unsignalled requests.
    const BURST: u32 = 499;
    let options = QpOptions::new().send_depth(BURST + 1).receive_depth(BURST);
    let (mut a, mut b) = Side::pair_with(device, &options, &patient())?;
    for first in (0..(1 << 16) + BURST).step_by(BURST as usize) {
        let (numbers, last) = (first..first + BURST, first + BURST - 1);
        numbers.clone().try_for_each(|number| b.qp.post_receive(number.into(), ()))?;
        let mut batch = a.qp.batch();
        for number in numbers.clone() {
            batch
                .post(Request::send_with_immediate((), number).id(number.into()).signalled(number == last))?;
        }
        drop(batch);
        drop(a.cq.success(last.into(), Operation::Send)?);
        for number in numbers {
            equal(
                "the immediate",
                b.cq.success(number.into(), Operation::Receive)?.immediate(),
                Some(number),
            )?;
        }
    }
    Ok(())
}

/// The 24-bit packet number wraps in the middle of a write, of a read, and of a send.
fn psn_wrap(device: &Device) -> Outcome {
    const PACKETS: u32 = 4;
    let data = pattern(1, 256 * PACKETS as usize);
    for packets_before in [2, PACKETS + 2, 2 * PACKETS + 2] {
        let options = QpOptions::new().mtu(Mtu::Bytes256).psn((1 << 24) - packets_before);
        let (mut a, mut b) = Side::pair_with(device, &options, &patient())?;
        let memory = device.expose(data.len(), Access::all())?;
        b.qp.post_receive(3, device.alloc(data.len())?)?;
        a.qp.post(Request::write(filled(device, &data)?, memory.remote()).id(1))?;
        a.qp.post(Request::read(device.alloc(data.len())?, memory.remote()).id(2))?;
        drop(a.cq.success(1, Operation::Write)?);
        let copy = returned(a.cq.success(2, Operation::Read)?)?;
        a.qp.post(Request::send(copy).id(3))?;
        drop(a.cq.success(3, Operation::Send)?);
        same_bytes("the data", &returned(b.cq.success(3, Operation::Receive)?)?, &data)?;
    }
    Ok(())
}
