//! Arming a completion queue, and sleeping on its descriptor.

use std::thread;

use anyhow::{anyhow, ensure};
use bareverbs::{CqOptions, Device, Operation, QpOptions, Request, Status};

use crate::selftest::support::*;

pub const CASES: &[Case] =
    cases![arming, solicited_only, failure_is_solicited, wakes_a_sleeper, without_a_descriptor];

/// One arming yields one event. The rounds take its two-bit sequence number through several wraps.
fn arming(device: &Device) -> Outcome {
    let (mut a, mut b) = Side::pair(device)?;
    b.qp.post_receive(0, ())?;
    a.qp.post(Request::send(()))?;
    drop(b.cq.spin(PATIENCE)?);
    ensure!(!is_signalled(&b.cq, SILENCE)?, "a queue that was never armed has signalled");
    for round in 1..=10 {
        b.cq.arm()?;
        if round % 4 == 0 {
            b.cq.arm()?;
            ensure!(!is_signalled(&b.cq, SILENCE)?, "an empty queue has signalled in round {round}");
        }
        b.qp.post_receive(round, ())?;
        a.qp.post(Request::send(()))?;
        ensure!(is_signalled(&b.cq, PATIENCE)?, "an armed queue has not signalled in round {round}");
        equal("the completion behind the signal", b.cq.poll().map(|done| done.id()), Some(round))?;
    }
    Ok(())
}

fn solicited_only(device: &Device) -> Outcome {
    let (mut a, mut b) = Side::pair(device)?;
    (1..=2).try_for_each(|id| b.qp.post_receive(id, ()))?;
    b.cq.arm_solicited()?;
    a.qp.post(Request::send(()).id(1))?;
    drop(a.cq.success(1, Operation::Send)?);
    ensure!(!is_signalled(&b.cq, SILENCE)?, "an unsolicited message has signalled");
    a.qp.post(Request::send(()).id(2).solicited())?;
    ensure!(is_signalled(&b.cq, PATIENCE)?, "a solicited message has not signalled");
    (1..=2).try_for_each(|id| b.cq.success(id, Operation::Receive).map(drop))
}

fn failure_is_solicited(device: &Device) -> Outcome {
    require(device.mlx5().is_some(), "Soft-RoCE does not count a flushed request as solicited")?;
    let (_a, mut b) = Side::pair(device)?;
    b.qp.post_receive(1, ())?;
    b.cq.arm_solicited()?;
    b.qp.fail()?;
    ensure!(is_signalled(&b.cq, PATIENCE)?, "a failure has not signalled");
    b.cq.failure(1, Status::Flushed).map(drop)
}

/// Two threads that never spin take turns, so a completion often races with the arming. A lost wake-up
/// would end only with the wait's timeout.
fn wakes_a_sleeper(device: &Device) -> Outcome {
    const ROUNDS: u64 = 200;
    let sleeper = || {
        let cq =
            device.completion_queue_with(&CqOptions::new().spin_before_sleep(std::time::Duration::ZERO))?;
        let mut qp =
            device.queue_pair(&cq, &QpOptions::new().receive_depth(ROUNDS as u32).send_depth(256))?;
        (0..ROUNDS).try_for_each(|id| qp.post_receive(id, ()))?;
        anyhow::Ok(Side { qp, cq })
    };
    let take_turns = |side: &mut Side, serves: bool| {
        for round in 0..ROUNDS {
            if serves {
                side.qp.post(Request::send(()).unsignalled())?;
            }
            let start = std::time::Instant::now();
            drop(side.cq.success(round, Operation::Receive)?);
            ensure!(start.elapsed() < PATIENCE, "the wake-up of round {round} is lost");
            if !serves {
                side.qp.post(Request::send(()).unsignalled())?;
            }
        }
        Ok(())
    };
    let (mut a, mut b) = (sleeper()?, sleeper()?);
    connect(&mut a.qp, &mut b.qp, &patient())?;
    thread::scope(|scope| {
        let other = scope.spawn(|| take_turns(&mut b, false));
        take_turns(&mut a, true).and(other.join().map_err(|_| anyhow!("the other thread has panicked"))?)
    })
}

fn without_a_descriptor(device: &Device) -> Outcome {
    let cq = device.completion_queue_with(&CqOptions::new().blocking(false))?;
    let mut a = Side { qp: device.queue_pair(&cq, &QpOptions::new())?, cq };
    let mut b = Side::new(device, &QpOptions::new())?;
    ensure!(a.cq.fd().is_none() && a.cq.arm().is_err(), "a queue that does not block can be armed");
    connect(&mut a.qp, &mut b.qp, &patient())?;
    deliver(&mut b, &mut a, b"polled")
}
