//! Asynchronous events: how a responder, which has no request to fail, learns that its queue pair has.

use std::time::Duration;

use anyhow::{Result, ensure};
use bareverbs::uverbs::wait_readable;
use bareverbs::{Access, Device, EventKind, QpOptions, QpState, Request, Status};

use crate::selftest::support::*;

pub const CASES: &[Case] =
    cases![none_without_cause, access_violation, only_for_the_owner, gone_with_the_queue_pair];

const TAG: u64 = 0xfeed_0000_0000_beef;

fn none_without_cause(device: &Device) -> Outcome {
    let (mut a, mut b) = Side::pair(device)?;
    deliver(&mut a, &mut b, b"all is well")?;
    drop((a, b));
    equal("the device's event", device.next_event(SILENCE)?, None)
}

/// Has a queue pair of `intruder` write where it may not, and returns the one of `owner` that refused it.
fn violate(intruder: &Device, owner: &Device) -> Result<Side> {
    let (mut a, mut b) =
        (Side::new(intruder, &QpOptions::new())?, Side::new(owner, &QpOptions::new().tag(TAG))?);
    connect(&mut a.qp, &mut b.qp, &patient())?;
    let closed = owner.expose(8, Access::READ)?;
    a.qp.post(Request::write(b"denied", closed.remote()).id(1))?;
    drop(a.cq.failure(1, Status::RemoteAccess)?);
    if owner.mlx5().is_none() {
        // Where Soft-RoCE has the event, it raises that before it fails the queue pair.
        eventually("the responder has failed", || Ok(b.qp.query()?.state == QpState::Error))?;
        let has_event = wait_readable(owner.event_fd(), Duration::ZERO)?;
        require(has_event, "this kernel's Soft-RoCE raises no event when a responder fails")?;
    }
    ensure!(wait_readable(owner.event_fd(), PATIENCE)?, "the descriptor for events is not readable");
    Ok(b)
}

fn access_violation(device: &Device) -> Outcome {
    let victim = violate(device, device)?;
    let event = await_event(device, EventKind::AccessViolation)?;
    equal("whom the event concerns", (event.qp_number, event.tag), (Some(victim.qp.number()), Some(TAG)))?;
    equal("a second event", device.next_event(SILENCE)?, None)
}

fn only_for_the_owner(device: &Device) -> Outcome {
    let owner = Device::open(device.name())?;
    let _victim = violate(device, &owner)?;
    equal("the intruder's event", device.next_event(SILENCE)?, None)?;
    await_event(&owner, EventKind::AccessViolation).map(drop)
}

/// An event that was never read must not be blamed on the queue pair that takes the place of its own.
fn gone_with_the_queue_pair(device: &Device) -> Outcome {
    drop(violate(device, device)?);
    let _successors = Side::pair(device)?;
    equal("the device's event", device.next_event(Duration::ZERO)?, None)
}
