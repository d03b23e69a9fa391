//! Every error completion that a reliable connection can be led into, and what follows it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bareverbs::{
    Access, Completion, ConnectOptions, Device, Operation, QpOptions, QpState, RawSegment, RemoteBuffer,
    Request, Status,
};

use super::atomic::require_atomics;
use crate::selftest::support::*;

pub const CASES: &[Case] = cases![
    wrong_remote_key,
    remote_range_outside,
    memory_lacks_the_right,
    atomic_without_the_right,
    queue_pair_lacks_the_right,
    remote_memory_of_another_domain,
    remote_memory_deregistered,
    wrong_local_key,
    local_range_outside,
    local_memory_of_another_domain,
    receive_of_another_domain,
    receive_too_short,
    no_receive,
    silent_peer,
    unsignalled_failure,
    flush,
    post_after_failure,
];

const LEN: usize = 64;
const SECRET: u8 = 0x5e;

/// Posts request 1: a write, a read or an atomic on all of `remote`.
fn reach(side: &mut Side, operation: Operation, remote: RemoteBuffer) -> Outcome {
    let device = side.qp.device().clone();
    Ok(match operation {
        Operation::Write => side.qp.post(Request::write(filled(&device, &[1; LEN])?, remote).id(1)),
        Operation::Read => side.qp.post(Request::read(device.alloc(LEN)?, remote).id(1)),
        _ => side.qp.post(Request::fetch_add(device.alloc(8)?, remote, 1).id(1)),
    }?)
}

/// Request 1 ends with `status`, which fails the queue pair.
fn fails(side: &mut Side, status: Status) -> Result<Completion> {
    let completion = side.cq.failure(1, status)?;
    has_failed(side)?;
    Ok(completion)
}

/// As [`fails`], for a fault in this side's own memory. Soft-RoCE does not tell those apart: it reports most as
/// an operation error, and newer kernels flush a faulty send along with those behind it.
fn fails_locally(side: &mut Side, status: Status) -> Result<Completion> {
    if side.qp.device().mlx5().is_some() {
        return fails(side, status);
    }
    let completion = side.cq.wait(PATIENCE)?;
    let is_known = [status, Status::LocalOperation, Status::Flushed].contains(&completion.status());
    ensure!(
        completion.id() == 1 && is_known,
        "request 1 should end as \"{status}\", but there is {completion:?}"
    );
    has_failed(side)?;
    Ok(completion)
}

/// The completion can be seen before the state has changed.
fn has_failed(side: &Side) -> Outcome {
    eventually("the queue pair is in the error state", || Ok(side.qp.query()?.state == QpState::Error))
}

/// The peer refuses the operation, and the buffer comes back with nothing read into it.
fn is_denied(device: &Device, operation: Operation, remote: RemoteBuffer) -> Outcome {
    let (mut a, _b) = Side::pair(device)?;
    reach(&mut a, operation, remote)?;
    let buffer = returned(fails(&mut a, Status::RemoteAccess).with_context(|| operation.to_string())?)?;
    ensure!(!buffer.contains(&SECRET), "a refused {operation} has fetched data");
    Ok(())
}

/// Tries each operation on what `aim` makes of secret memory with `rights`, which must stay as it is.
fn all_are_denied(
    (device, owner): (&Device, &Device),
    rights: Access,
    operations: &[Operation],
    aim: impl Fn(RemoteBuffer) -> RemoteBuffer,
) -> Outcome {
    let memory = owner.expose(LEN, rights)?;
    memory.write(0, &[SECRET; LEN])?;
    operations.iter().try_for_each(|&operation| is_denied(device, operation, aim(memory.remote())))?;
    same_bytes("the protected memory", &contents(&memory)?, &[SECRET; LEN])
}

const WRITE_AND_READ: &[Operation] = &[Operation::Write, Operation::Read];
const WRITABLE_AND_READABLE: Access = Access::WRITE.union(Access::READ);

/// The key's low byte is a tag, so this names the right region with the wrong tag.
fn wrong_remote_key(device: &Device) -> Outcome {
    all_are_denied((device, device), WRITABLE_AND_READABLE, WRITE_AND_READ, |remote| {
        RemoteBuffer::new(remote.address(), remote.len(), remote.rkey() ^ 1)
    })
}

fn remote_range_outside(device: &Device) -> Outcome {
    [-1, 1].into_iter().try_for_each(|shift| {
        all_are_denied((device, device), WRITABLE_AND_READABLE, WRITE_AND_READ, |remote| {
            RemoteBuffer::new(remote.address().wrapping_add_signed(shift), remote.len(), remote.rkey())
        })
        .with_context(|| format!("{shift:+} byte"))
    })
}

fn memory_lacks_the_right(device: &Device) -> Outcome {
    all_are_denied((device, device), Access::READ, &[Operation::Write], |remote| remote)?;
    all_are_denied((device, device), Access::WRITE, &[Operation::Read], |remote| remote)?;
    // The key of a local buffer opens nothing to a peer.
    let local = filled(device, &[SECRET; LEN])?;
    let remote = RemoteBuffer::new(local.address(), LEN as u64, local.lkey());
    WRITE_AND_READ.iter().try_for_each(|&operation| is_denied(device, operation, remote))
}

fn atomic_without_the_right(device: &Device) -> Outcome {
    require_atomics(device)?;
    all_are_denied((device, device), WRITABLE_AND_READABLE, &[Operation::FetchAdd], |remote| remote)
}

/// The specification lets a device call this an access error or an invalid request.
fn queue_pair_lacks_the_right(device: &Device) -> Outcome {
    let memory = device.expose(LEN, WRITABLE_AND_READABLE)?;
    for (operation, rights) in [(Operation::Write, Access::READ), (Operation::Read, Access::WRITE)] {
        let (mut a, _b) = Side::pair_with(device, &QpOptions::new().access(rights), &patient())?;
        reach(&mut a, operation, memory.remote())?;
        let status = a.cq.wait(PATIENCE)?.status();
        let is_refusal = matches!(status, Status::RemoteAccess | Status::RemoteInvalidRequest);
        ensure!(is_refusal, "a {operation} without the right ends as \"{status}\"");
    }
    same_bytes("the protected memory", &contents(&memory)?, &[0; LEN])
}

fn remote_memory_of_another_domain(device: &Device) -> Outcome {
    all_are_denied((device, &device.with_new_domain()?), WRITABLE_AND_READABLE, WRITE_AND_READ, |remote| {
        remote
    })
}

/// The key has just worked, so a device that caches it must forget it.
fn remote_memory_deregistered(device: &Device) -> Outcome {
    let (mut a, mut b) = Side::pair(device)?;
    let memory = device.expose_vec(&mut vec![0; LEN], Access::WRITE)?;
    let remote = memory.remote();
    a.qp.post(Request::write(&[1; 8], remote))?;
    drop(a.cq.success(0, Operation::Write)?);
    settle(&mut a, &mut b)?;
    let vector = memory.into_vec().ok().context("the vector is not given back")?;
    a.qp.post(Request::write(&[2; 8], remote).id(1))?;
    drop(fails(&mut a, Status::RemoteAccess)?);
    same_bytes("the vector", &vector[..8], &[1; 8])
}

/// A send from `len` bytes of a buffer, under a changed key, fails here and never reaches the peer.
fn raw_send_fails(device: &Device, len: u32, key_change: u32) -> Outcome {
    let source = device.alloc(LEN)?;
    let (mut a, mut b) = Side::pair(device)?;
    b.qp.post_receive(2, device.alloc(2 * LEN)?)?;
    // SAFETY: the device only reads, and `source` outlives the queue pair.
    let segment = unsafe { RawSegment::new(source.address(), len, source.lkey() ^ key_change) };
    a.qp.post(Request::send(segment).id(1))?;
    drop(fails_locally(&mut a, Status::LocalProtection)?);
    b.cq.silence()
}

fn wrong_local_key(device: &Device) -> Outcome {
    raw_send_fails(device, LEN as u32, 1)
}

fn local_range_outside(device: &Device) -> Outcome {
    raw_send_fails(device, LEN as u32 + 1, 0)
}

/// Long enough that no device carries the data in a CQE, where the CPU would copy it without a key.
const BEYOND_A_CQE: usize = 200;

fn local_memory_of_another_domain(device: &Device) -> Outcome {
    let (foreign, memory) = (device.with_new_domain()?, device.expose(BEYOND_A_CQE, WRITABLE_AND_READABLE)?);
    for request in [Request::write, Request::read] {
        let (mut a, _b) = Side::pair(device)?;
        a.qp.post(request(filled(&foreign, &[SECRET; BEYOND_A_CQE])?, memory.remote()).id(1))?;
        same_bytes(
            "the buffer",
            &returned(fails_locally(&mut a, Status::LocalProtection)?)?,
            &[SECRET; BEYOND_A_CQE],
        )?;
    }
    same_bytes("the peer's memory", &contents(&memory)?, &[0; BEYOND_A_CQE])
}

fn receive_of_another_domain(device: &Device) -> Outcome {
    let (mut a, mut b) = Side::pair(device)?;
    b.qp.post_receive(1, device.with_new_domain()?.alloc(BEYOND_A_CQE)?)?;
    a.qp.post(Request::send(filled(device, &[1; BEYOND_A_CQE])?).id(1))?;
    same_bytes(
        "the buffer",
        &returned(fails_locally(&mut b, Status::LocalProtection)?)?,
        &[0; BEYOND_A_CQE],
    )?;
    fails(&mut a, Status::RemoteOperation).map(drop)
}

/// Both sides learn of it, nothing lands behind the buffer, and the next receive is flushed.
fn receive_too_short(device: &Device) -> Outcome {
    let (mut a, mut b) = Side::pair(device)?;
    let mut short = device.alloc(2 * BEYOND_A_CQE)?;
    short.select(..BEYOND_A_CQE)?;
    b.qp.post_receive(1, short)?;
    b.qp.post_receive(2, device.alloc(1000)?)?;
    a.qp.post(Request::send(filled(device, &[1; BEYOND_A_CQE + 1])?).id(1))?;
    let mut short = returned(fails_locally(&mut b, Status::LocalLength)?)?;
    short.select(BEYOND_A_CQE..)?;
    same_bytes("what lies behind the buffer", &short, &[0; BEYOND_A_CQE])?;
    returned(b.cq.failure(2, Status::Flushed)?)?;
    let status = if device.mlx5().is_some() { Status::RemoteInvalidRequest } else { Status::RemoteOperation };
    fails(&mut a, status).map(drop)
}

fn no_receive(device: &Device) -> Outcome {
    for retries in [0, 3] {
        let (mut a, b) = Side::pair_with(device, &QpOptions::new(), &patient().rnr_retries(retries))?;
        a.qp.post(Request::send(b"unwanted").id(1))?;
        drop(fails(&mut a, Status::RnrRetriesExceeded)?);
        equal("the receiver's state", b.qp.query()?.state, QpState::ReadyToSend)?;
    }
    Ok(())
}

/// The first error names the peer and the operation, and those behind it are told apart from it.
fn silent_peer(device: &Device) -> Outcome {
    let hasty = ConnectOptions::new().ack_timeout(Duration::from_millis(8)).retries(2);
    let (mut a, mut b) = Side::pair_with(device, &QpOptions::new(), &hasty)?;
    b.qp.fail()?;
    let mut batch = a.qp.batch();
    batch.post(Request::send(b"anyone?").id(1))?;
    batch.post(Request::send(b"hello?").id(2))?;
    drop(batch);
    let error =
        fails(&mut a, Status::RetriesExceeded)?.check().err().context("the failure passes `check`")?;
    let (message, peer) = (error.to_string(), b.qp.endpoint().to_string());
    ensure!(
        message.contains(&peer) && message.contains("send 1"),
        "{message:?} should name {peer} and send 1"
    );
    a.cq.failure(2, Status::Flushed).map(drop)
}

/// What came before it has succeeded, and what follows it is flushed, signalled or not.
fn unsignalled_failure(device: &Device) -> Outcome {
    let (mut a, _b) = Side::pair(device)?;
    let (open, closed) = (device.expose(LEN, Access::WRITE)?, device.expose(LEN, Access::READ)?);
    let mut batch = a.qp.batch();
    for (id, target) in (0..).zip([&open, &closed, &open]) {
        batch.post(
            Request::write(filled(device, &[id + 1; LEN])?, target.remote()).id(id.into()).unsignalled(),
        )?;
    }
    drop(batch);
    returned(a.cq.success(0, Operation::Write)?)?;
    returned(fails(&mut a, Status::RemoteAccess)?)?;
    returned(a.cq.failure(2, Status::Flushed)?)?;
    same_bytes("the open memory", &contents(&open)?, &[1; LEN])
}

/// The next completions flush these sends and receives, each queue in its order, and give their buffers back.
fn are_flushed(side: &mut Side, sends: &[u64], receives: &[u64]) -> Outcome {
    let mut ids = [Vec::new(), Vec::new()];
    for _ in 0..sends.len() + receives.len() {
        let completion = side.cq.wait(PATIENCE).with_context(|| format!("after flushing {ids:?}"))?;
        equal("the status", completion.status(), Status::Flushed)?;
        ids[usize::from(completion.is_receive())].push(completion.id());
        returned(completion)?;
    }
    equal("the flushed sends and receives", ids, [sends.to_vec(), receives.to_vec()])?;
    side.cq.silence()
}

/// The sends are stuck, since the peer has no receive.
fn flush(device: &Device) -> Outcome {
    let (mut a, _b) =
        Side::pair_with(device, &QpOptions::new(), &patient().rnr_delay(Duration::from_millis(5)))?;
    for id in 1..=3 {
        a.qp.post(Request::send(device.alloc(LEN)?).id(id).signalled(id != 2))?;
        a.qp.post_receive(id + 10, device.alloc(LEN)?)?;
    }
    a.qp.fail()?;
    are_flushed(&mut a, &[1, 2, 3], &[11, 12, 13])
}

fn post_after_failure(device: &Device) -> Outcome {
    let (mut a, _b) = Side::pair(device)?;
    a.qp.fail()?;
    a.qp.post(Request::send(device.alloc(LEN)?).id(1))?;
    are_flushed(&mut a, &[1], &[]).context("a send")?;
    a.qp.post_receive(2, device.alloc(LEN)?)?;
    are_flushed(&mut a, &[], &[2]).context("a receive")
}
