//! Polling: every completion comes once, in order, from the right queue.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use bareverbs::{CompletionQueue, Device, ErrorKind, Operation, QpOptions, QueuePair, Request};

use crate::selftest::support::*;

pub const CASES: &[Case] = cases![
    empty,
    laps,
    filled_to_capacity,
    overrun_is_refused,
    many_queue_pairs,
    separate_receive_queue,
    dropped_queue_pair,
    reset_keeps_other_entries,
    polled_on_another_thread,
];

/// A queue pair that only receives, on `cq`, and the side that sends to it.
fn receiver(device: &Device, cq: &CompletionQueue, depth: u32, tag: u64) -> Result<(QueuePair, Side)> {
    let mut qp = device.queue_pair(cq, &QpOptions::new().send_depth(0).receive_depth(depth).tag(tag))?;
    let mut sender = Side::new(device, &QpOptions::new())?;
    connect(&mut qp, &mut sender.qp, &patient())?;
    Ok((qp, sender))
}

/// Completes a receive with each of these ids, which its message also carries, and leaves it unpolled.
fn complete((qp, sender): &mut (QueuePair, Side), ids: impl IntoIterator<Item = u32>) -> Outcome {
    ids.into_iter().try_for_each(|id| {
        qp.post_receive(id.into(), ())?;
        sender.qp.post(Request::send_with_immediate((), id))?;
        sender.cq.success(0, Operation::Send).map(drop)
    })
}

fn yields(cq: &mut CompletionQueue, ids: impl IntoIterator<Item = u32>) -> Outcome {
    ids.into_iter().try_for_each(|id| {
        equal("the immediate", cq.success(id.into(), Operation::Receive)?.immediate(), Some(id))
    })
}

fn empty(device: &Device) -> Outcome {
    let mut cq = device.completion_queue(1)?;
    ensure!(cq.poll().is_none(), "a new queue yields a completion");
    for wait in [CompletionQueue::wait, CompletionQueue::spin] {
        for timeout in [Duration::ZERO, SILENCE] {
            let start = Instant::now();
            equal(
                "the outcome",
                wait(&mut cq, timeout).err().map(|error| error.kind()),
                Some(ErrorKind::TimedOut),
            )?;
            ensure!(start.elapsed() >= timeout, "a wait of {timeout:?} has ended early");
        }
    }
    Ok(())
}

/// An entry of the lap before must never pass for a new one.
fn laps(device: &Device) -> Outcome {
    for capacity in [1, 3, 4] {
        let mut cq = device.completion_queue(capacity)?;
        let mut link = receiver(device, &cq, capacity, 0)?;
        for first in (0..40).step_by(capacity as usize) {
            complete(&mut link, first..first + capacity)?;
            yields(&mut cq, first..first + capacity)?;
            ensure!(cq.poll().is_none(), "there is a stale entry behind completion {}", first + capacity - 1);
        }
    }
    Ok(())
}

/// Around a power of two, which is where the ring's size is rounded.
fn filled_to_capacity(device: &Device) -> Outcome {
    for capacity in [62, 63, 64] {
        let mut cq = device.completion_queue(capacity)?;
        let mut link = receiver(device, &cq, capacity, 0)?;
        complete(&mut link, 0..capacity)?;
        yields(&mut cq, 0..capacity)?;
    }
    equal("the device's event", device.next_event(Duration::ZERO)?, None)
}

fn overrun_is_refused(device: &Device) -> Outcome {
    let cq = device.completion_queue(16)?;
    let attach = |depth| device.queue_pair(&cq, &QpOptions::new().send_depth(depth).receive_depth(0));
    let first = attach(10)?;
    equal("the refusal", attach(7).err().map(|error| error.kind()), Some(ErrorKind::Exhausted))?;
    let _second = attach(6)?;
    drop(first);
    attach(10).map(drop).context("the room of a dropped queue pair is not free again")
}

fn many_queue_pairs(device: &Device) -> Outcome {
    const COUNT: u64 = 12;
    let mut cq = device.completion_queue(2 * COUNT as u32)?;
    let mut links = (0..COUNT).map(|tag| receiver(device, &cq, 2, !tag)).collect::<Result<Vec<_>>>()?;
    for id in 0..2 {
        links.iter_mut().try_for_each(|link| complete(link, [id]))?;
    }
    let mut ids = vec![Vec::new(); links.len()];
    for _ in 0..2 * COUNT {
        let completion = cq.wait(PATIENCE)?.into_result()?;
        let index = !completion.tag() as usize;
        let (qp, _) =
            links.get(index).with_context(|| format!("no queue pair has the tag of {completion:?}"))?;
        equal("the queue pair's number", completion.qp_number(), qp.number())?;
        ids[index].push(completion.id());
    }
    equal("each queue pair's completions", ids, vec![vec![0, 1]; links.len()])
}

fn separate_receive_queue(device: &Device) -> Outcome {
    let mut receives = device.completion_queue(128)?;
    let mut a = Side::new(device, &QpOptions::new().receive_cq(receives.handle().clone()))?;
    let mut b = Side::new(device, &QpOptions::new())?;
    connect(&mut a.qp, &mut b.qp, &patient())?;
    deliver(&mut a, &mut b, b"out")?;
    a.qp.post_receive(1, device.alloc(2)?)?;
    b.qp.post(Request::send(b"in"))?;
    same_bytes("the message", &returned(receives.success(1, Operation::Receive)?)?, b"in")?;
    a.cq.silence()?;
    a.qp.post_receive(2, ())?;
    equal("the requests left", a.qp.reset_split(&mut a.cq, &mut receives)?.len(), 1)
}

/// Its entries vanish, and are not taken for those of the queue pair that replaces it.
fn dropped_queue_pair(device: &Device) -> Outcome {
    let mut cq = device.completion_queue(6)?;
    let mut survivor = receiver(device, &cq, 2, 0)?;
    for _ in 0..3 {
        let mut doomed = receiver(device, &cq, 2, 0)?;
        complete(&mut doomed, [100])?;
        complete(&mut survivor, [1])?;
        complete(&mut doomed, [101])?;
        drop(doomed);
        let mut successor = receiver(device, &cq, 2, 0)?;
        yields(&mut cq, [1])?;
        complete(&mut successor, [2])?;
        yields(&mut cq, [2])?;
    }
    cq.silence()
}

/// A reset closes the gaps that it leaves in the ring, at every position of it.
fn reset_keeps_other_entries(device: &Device) -> Outcome {
    let mut cq = device.completion_queue(6)?;
    let (mut kept, mut reset) = (receiver(device, &cq, 3, 0)?, receiver(device, &cq, 3, 0)?);
    for _ in 0..8 {
        for id in 0..2 {
            complete(&mut kept, [id])?;
            complete(&mut reset, [100 + id])?;
        }
        complete(&mut kept, [2])?;
        let (qp, sender) = &mut reset;
        let ids: Vec<_> = qp.reset(&mut cq)?.iter().map(|completion| completion.id()).collect();
        equal("what the reset returns", ids, vec![100, 101])?;
        yields(&mut cq, 0..3)?;
        sender.qp.reset(&mut sender.cq)?;
        connect(qp, &mut sender.qp, &patient())?;
    }
    cq.silence()
}

fn polled_on_another_thread(device: &Device) -> Outcome {
    const COUNT: u64 = 1000;
    let (Side { mut qp, mut cq }, _b) = Side::pair(device)?;
    let target = device.expose(8, bareverbs::Access::WRITE)?;
    thread::scope(|scope| {
        let poller =
            scope.spawn(move || (0..COUNT).try_for_each(|id| cq.success(id, Operation::Write).map(drop)));
        let posted = (0..COUNT).try_for_each(|id| {
            eventually("the send queue has room", || Ok(qp.send_room() > 0 || poller.is_finished()))?;
            anyhow::Ok(qp.post(Request::write(b"12345678", target.remote()).id(id))?)
        });
        poller.join().map_err(|_| anyhow!("the poller has panicked"))?.and(posted)
    })
}
