//! Type 2 memory windows: a peer reaches a buffer from the bind to the invalidation, and at no other time.

use anyhow::{Context, Result, anyhow, ensure};
use bareverbs::{
    Access, Buffer, Device, Operation, QpOptions, Refusal, RemoteBuffer, Request, SharedBuffer, Status,
    Window,
};

use crate::selftest::support::*;

pub const CASES: &[Case] = cases![
    local_invalidation,
    remote_invalidation,
    every_key_in_turn,
    shared_buffer_for_reading,
    atomic,
    closed_after_invalidation,
    closed_after_destruction,
    only_its_range,
    only_its_rights,
    only_its_connection,
    buffer_back_after_failure,
    refusals,
];

/// The side that owns the memory, its peer, and a window.
fn sides(device: &Device) -> Result<(Side, Side, Window)> {
    require(device.limits().windows, "the device has no type 2 windows")?;
    let (owner, peer) = Side::pair_with(device, &QpOptions::new().windows(true).send_depth(8), &patient())?;
    Ok((owner, peer, device.window()?))
}

fn bind(owner: &mut Side, window: &mut Window, buffer: Buffer, rights: Access) -> Result<RemoteBuffer> {
    let remote = owner.qp.post_bind(1, window, buffer, rights).map_err(bareverbs::Error::from)?;
    drop(owner.cq.success(1, Operation::Bind)?);
    Ok(remote)
}

fn invalidate(owner: &mut Side, window: &mut Window) -> Outcome {
    owner.qp.post_invalidate(2, window)?;
    owner.cq.success(2, Operation::Invalidate).map(drop)
}

fn write_is_refused(peer: &mut Side, to: RemoteBuffer) -> Outcome {
    peer.qp.post(Request::write(b"intruder", to).id(9))?;
    peer.cq.failure(9, Status::RemoteAccess).map(drop)
}

fn close(window: Window) -> Result<Buffer> {
    let buffer = window.close().map_err(|window| anyhow!("{window:?} cannot be closed"))?;
    buffer.and_then(|buffer| buffer.downcast().ok()).context("the window gives no buffer back")
}

fn local_invalidation(device: &Device) -> Outcome {
    let ((mut owner, mut peer, mut window), data) = (sides(device)?, pattern(1, 5000));
    let mut buffer = device.alloc(6000)?;
    buffer.select(333..5333)?;
    let remote = bind(&mut owner, &mut window, buffer, Access::WRITE)?;
    peer.qp.post(Request::write(filled(device, &data)?, remote).id(3))?;
    drop(peer.cq.success(3, Operation::Write)?);
    settle(&mut peer, &mut owner)?;

    ensure!(window.release::<Buffer>().is_none(), "an open window released its buffer");
    owner.qp.post_invalidate(2, &mut window)?;
    ensure!(window.release::<Buffer>().is_none(), "the buffer was released before the completion was polled");
    drop(owner.cq.success(2, Operation::Invalidate)?);
    let mut buffer: Buffer = window.release().context("the window keeps its buffer")?;
    buffer.select_all();
    same_bytes("the buffer", &buffer, &[&[0; 333], &data[..], &[0; 667]].concat())
}

/// The key travels in the request right behind an unsignalled bind, so only the fence keeps them in order.
fn transfer_and_revoke(
    owner: &mut Side,
    peer: &mut Side,
    window: &mut Window,
    buffer: Buffer,
    seed: u64,
) -> Result<Buffer> {
    owner.qp.post_receive(4, ())?;
    peer.qp.post_receive(5, ())?;
    let remote = owner.qp.post_bind(None, window, buffer, Access::WRITE).map_err(bareverbs::Error::from)?;
    owner.qp.post(Request::send_with_immediate((), remote.rkey()).id(6))?;
    drop(owner.cq.success(6, Operation::Send)?);

    let key = peer.cq.success(5, Operation::Receive)?.immediate().context("the key is missing")?;
    let data = pattern(seed, 24);
    peer.qp
        .post(Request::write(data.as_slice(), RemoteBuffer::new(remote.address(), 24, key)).unsignalled())
        .map_err(bareverbs::Error::from)?;
    peer.qp.post(Request::send_with_invalidate((), key).id(7))?;
    drop(peer.cq.success(7, Operation::Send)?);

    ensure!(window.is_open(), "the window counts as closed before the receive has been polled");
    equal("the invalidated key", owner.cq.success(4, Operation::Receive)?.invalidated_key(), Some(key))?;
    let buffer: Buffer = window.release().context("the window keeps its buffer")?;
    same_bytes("the buffer", &buffer, &data)?;
    Ok(buffer)
}

fn remote_invalidation(device: &Device) -> Outcome {
    let (mut owner, mut peer, mut window) = sides(device)?;
    let buffer = transfer_and_revoke(&mut owner, &mut peer, &mut window, device.alloc(24)?, 1)?;
    write_is_refused(&mut peer, RemoteBuffer::new(buffer.address(), 24, window.rkey()))?;
    same_bytes("the buffer", &buffer, &pattern(1, 24))
}

/// More binds than a key has variants, of three blocks each, so that they also straddle the ring's end.
fn every_key_in_turn(device: &Device) -> Outcome {
    let ((mut owner, mut peer, mut window), mut buffer) = (sides(device)?, device.alloc(24)?);
    for round in 0..260 {
        if round % 3 == 0 {
            bind(&mut owner, &mut window, buffer, Access::READ)?;
            invalidate(&mut owner, &mut window)?;
            buffer = window.release().context("the window keeps its buffer")?;
        } else {
            buffer = transfer_and_revoke(&mut owner, &mut peer, &mut window, buffer, round)?;
        }
    }
    Ok(())
}

fn shared_buffer_for_reading(device: &Device) -> Outcome {
    let ((mut owner, mut peer, mut window), data) = (sides(device)?, pattern(2, 3000));
    let shared = filled(device, &data)?.freeze();
    let remote =
        owner.qp.post_bind(1, &mut window, shared.clone(), Access::READ).map_err(bareverbs::Error::from)?;
    drop(owner.cq.success(1, Operation::Bind)?);
    peer.qp.post(Request::read(device.alloc(3000)?, remote).id(3))?;
    same_bytes("what was read", &returned(peer.cq.success(3, Operation::Read)?)?, &data)?;
    invalidate(&mut owner, &mut window)?;
    window.release::<SharedBuffer>().map(drop).context("the window keeps its buffer")
}

fn atomic(device: &Device) -> Outcome {
    require(device.limits().atomics, "the device has no atomics")?;
    let (mut owner, mut peer, mut window) = sides(device)?;
    // These values read the same in either byte order.
    let remote = bind(&mut owner, &mut window, filled(device, &[3; 8])?, Access::ATOMIC)?;
    peer.qp.post(Request::fetch_add(device.alloc(8)?, remote, u64::from_ne_bytes([4; 8])).id(3))?;
    same_bytes("the old word", &returned(peer.cq.success(3, Operation::FetchAdd)?)?, &[3; 8])?;
    invalidate(&mut owner, &mut window)?;
    same_bytes("the new word", &window.release::<Buffer>().context("the window keeps its buffer")?, &[7; 8])
}

/// Even once the window is open again, under its next key.
fn closed_after_invalidation(device: &Device) -> Outcome {
    let (mut owner, mut peer, mut window) = sides(device)?;
    let stale = bind(&mut owner, &mut window, device.alloc(8)?, Access::WRITE)?;
    invalidate(&mut owner, &mut window)?;
    let buffer = window.release().context("the window keeps its buffer")?;
    bind(&mut owner, &mut window, buffer, Access::WRITE)?;
    write_is_refused(&mut peer, stale)?;
    same_bytes("the buffer", &close(window)?, &[0; 8])
}

fn closed_after_destruction(device: &Device) -> Outcome {
    let (mut owner, mut peer, mut window) = sides(device)?;
    let remote = bind(&mut owner, &mut window, device.alloc(8)?, Access::WRITE)?;
    let buffer = close(window)?;
    write_is_refused(&mut peer, remote)?;
    same_bytes("the buffer", &buffer, &[0; 8])
}

fn only_its_range(device: &Device) -> Outcome {
    let ((mut owner, mut peer, mut window), mut buffer) = (sides(device)?, device.alloc(64)?);
    let neighbour = buffer.split_off(32)?;
    let remote = bind(&mut owner, &mut window, buffer, Access::WRITE)?;
    write_is_refused(&mut peer, RemoteBuffer::new(remote.address() + 25, 8, remote.rkey()))?;
    same_bytes("the next buffer of the region", &neighbour, &[0; 32])
}

fn only_its_rights(device: &Device) -> Outcome {
    let (mut owner, mut peer, mut window) = sides(device)?;
    let remote = bind(&mut owner, &mut window, device.alloc(8)?, Access::READ)?;
    write_is_refused(&mut peer, remote)?;
    same_bytes("the buffer", &close(window)?, &[0; 8])
}

fn only_its_connection(device: &Device) -> Outcome {
    let ((mut owner, _peer, mut window), (_other, mut stranger)) = (sides(device)?, Side::pair(device)?);
    let remote = bind(&mut owner, &mut window, device.alloc(8)?, Access::WRITE)?;
    write_is_refused(&mut stranger, remote)?;
    same_bytes("the buffer", &close(window)?, &[0; 8])
}

/// A flushed invalidation proves nothing, so only destroying the window frees the buffer.
fn buffer_back_after_failure(device: &Device) -> Outcome {
    let (mut owner, _peer, mut window) = sides(device)?;
    bind(&mut owner, &mut window, filled(device, b"precious")?, Access::WRITE)?;
    owner.qp.fail()?;
    owner.qp.post_invalidate(2, &mut window)?;
    let Err(mut window) = window.close() else { anyhow::bail!("a window was destroyed under a request") };
    let ended: Vec<_> =
        owner.qp.reset(&mut owner.cq)?.iter().map(|done| (done.id(), done.status())).collect();
    equal("what the reset returned", ended, vec![(2, Status::Flushed)])?;
    ensure!(window.release::<Buffer>().is_none(), "a failed invalidation released the buffer");
    same_bytes("the buffer", &close(window)?, b"precious")
}

fn refusals(device: &Device) -> Outcome {
    let ((mut owner, mut peer, mut window), (mut plain, _other)) = (sides(device)?, Side::pair(device)?);
    let says = |refusal: Option<Refusal>, words: &str| {
        ensure!(
            refusal.is_some_and(|refusal| refusal.to_string().contains(words)),
            "{refusal:?} does not say {words:?}"
        );
        Ok(())
    };
    let refuse = |side: &mut Side, window: &mut Window, buffer: Buffer| {
        side.qp.post_bind(1, window, buffer, Access::WRITE).err().map(|error| error.refusal())
    };
    says(refuse(&mut plain, &mut window, device.alloc(8)?), "not created for windows")?;
    says(
        refuse(&mut owner, &mut device.with_new_domain()?.window()?, device.alloc(8)?),
        "another device or domain",
    )?;
    says(refuse(&mut owner, &mut window, device.alloc(8)?.split_off(8)?), "at least 1 byte")?;
    let writable = owner.qp.post_bind(1, &mut window, device.alloc(8)?.freeze(), Access::WRITE);
    says(writable.err().map(|error| error.refusal()), "reading only")?;
    says(owner.qp.post_invalidate(2, &mut window).err(), "not open")?;

    bind(&mut owner, &mut window, device.alloc(8)?, Access::WRITE)?;
    says(refuse(&mut owner, &mut window, device.alloc(8)?), "still owns a buffer")?;
    says(peer.qp.post_invalidate(2, &mut window).err(), "not open to this queue pair")?;
    invalidate(&mut owner, &mut window)
}
