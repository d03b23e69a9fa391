//! Sync events.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bareverbs::{Access, Descriptor, Device, ErrorKind, MemoryOptions, Operation, RemoteEvent, Request};

use super::support::{
    Case, Expect, Outcome, PATIENCE, Side, cases, contents, equal, filled, pattern, require, returned,
    same_bytes,
};

pub const CASES: &[Case] = cases![set_and_get, waits, announces_data, concurrent_adds, relaxed_is_refused];

const ALL: u64 = u64::MAX;

/// A set and a get are in flight together, and all 64 bits count.
fn set_and_get(device: &Device) -> Outcome {
    let (event, (mut peer, _owner)) = (device.sync_event()?, Side::pair(device)?);
    let remote = RemoteEvent::from_text(&event.export().to_text())?;
    equal("a new event", event.get(), 0)?;
    for value in [0x8000_0000, 0x0102_0304_0000_0000, u64::MAX] {
        peer.qp.post(remote.set(value).id(1))?;
        peer.qp.post(remote.get(device.alloc(8)?).id(2))?;
        drop(peer.cq.success(1, Operation::Write)?);
        equal(
            "what the peer reads back",
            RemoteEvent::value(&returned(peer.cq.success(2, Operation::Read)?)?)?,
            value,
        )?;
        equal("what the owner sees", event.wait_greater(value - 1, ALL, PATIENCE)?, value)?;
    }
    event.set(5);
    peer.qp.post(remote.get(device.alloc(8)?))?;
    equal("the owner's value", RemoteEvent::value(&returned(peer.cq.success(0, Operation::Read)?)?)?, 5)
}

fn waits(device: &Device) -> Outcome {
    let (event, moment) = (device.sync_event()?, Duration::from_millis(2));
    event.set(0xff00);
    equal("a met wait", event.wait_equal(0x0f00, 0x0fff, moment)?, 0xff00)?;
    equal("a met wait", event.wait_greater(0x0eff, 0x0fff, Duration::ZERO)?, 0xff00)?;
    equal("a met wait", event.wait_not_equal(0, ALL, moment)?, 0xff00)?;
    for unmet in [
        event.wait_greater(0xff00, ALL, moment),
        event.wait_greater(0, 0xff, moment),
        event.wait_equal(0x0f00, ALL, moment),
        event.wait_not_equal(0, 0xff, moment),
    ] {
        let error = unmet.err().context("a wait has ended without its condition")?;
        ensure!(error.kind() == ErrorKind::TimedOut && error.to_string().contains("it is 0xff00"), "{error}");
    }
    Ok(())
}

/// The owner polls no queue, and the event is one word of the memory that it announces.
fn announces_data(device: &Device) -> Outcome {
    let (memory, bytes) = (device.expose(20_008, Access::WRITE)?, pattern(1, 20_000));
    ensure!(device.sync_event_in(&memory, 4).is_err(), "a word that is not aligned was taken");
    let (event, (mut peer, _owner)) = (device.sync_event_in(&memory, bytes.len())?, Side::pair(device)?);
    peer.qp.post(Request::write(filled(device, &bytes)?, memory.remote()).unsignalled())?;
    peer.qp.post(event.export().set(1))?;
    event.wait_equal(1, ALL, PATIENCE)?;
    same_bytes("the data", &contents(&memory)?[..bytes.len()], &bytes)
}

/// Each addition, local or remote, sees an old value that no other sees.
fn concurrent_adds(device: &Device) -> Outcome {
    const EACH: u64 = 100;
    require(device.limits().atomics, "the device has no atomics")?;
    let (event, (mut peer, _owner)) = (device.sync_event()?, Side::pair(device)?);
    let mut seen = vec![event.add(1)?];
    let (remote, mut old) = (event.export(), device.alloc(8)?);
    std::thread::scope(|scope| -> Result<()> {
        let local = scope.spawn(|| (0..EACH).map(|_| event.add(1)).collect::<Result<Vec<_>, _>>());
        for _ in 0..EACH {
            peer.qp.post(remote.add(old, 1))?;
            old = returned(peer.cq.success(0, Operation::FetchAdd)?)?;
            seen.push(RemoteEvent::value(&old)?);
        }
        seen.extend(local.join().ok().context("the adding thread has panicked")??);
        Ok(())
    })?;
    seen.sort_unstable();
    equal("the old values", seen, (0..=2 * EACH).collect())?;
    equal("the sum", event.get(), 2 * EACH + 1)
}

fn relaxed_is_refused(device: &Device) -> Outcome {
    let memory = device.expose_with(8, Access::WRITE, &MemoryOptions::new().relaxed_ordering(true))?;
    let error = device.sync_event_in(&memory, 0).err().context("relaxed memory was taken")?;
    ensure!(error.to_string().contains("relaxed ordering"), "{error}");
    Ok(())
}
