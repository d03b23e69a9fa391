//! Unreliable connections: sends and writes, with no acknowledgement and no retry.

use anyhow::{Result, ensure};
use bareverbs::{Access, Device, ErrorKind, Operation, QpOptions, Refusal, Request, Transport};

use crate::selftest::support::*;

pub const CASES: &[Case] = cases![send_sizes, write_with_immediate, lost_without_a_receive, refusals];

fn pair(device: &Device) -> Result<(Side, Side)> {
    Side::pair_with(device, &QpOptions::new().transport(Transport::Uc), &patient())
}

fn send_sizes(device: &Device) -> Outcome {
    let (mut a, mut b) = pair(device)?;
    for len in [1, 64, 1024, 1025, 4096, 4097, 20_000] {
        let data = pattern(len as u64, len);
        b.qp.post_receive(1, device.alloc(len)?)?;
        a.qp.post(Request::send(filled(device, &data)?).id(2))?;
        drop(a.cq.success(2, Operation::Send)?);
        same_bytes("the message", &returned(b.cq.success(1, Operation::Receive)?)?, &data)?;
    }
    Ok(())
}

fn write_with_immediate(device: &Device) -> Outcome {
    let ((mut a, mut b), target, data) =
        (pair(device)?, device.expose(9000, Access::WRITE)?, pattern(1, 9000));
    b.qp.post_receive(1, ())?;
    a.qp.post(Request::write(&data[..20], target.remote()).unsignalled()).map_err(bareverbs::Error::from)?;
    a.qp.post(
        Request::write_with_immediate(filled(device, &data[20..])?, target.remote().slice(20, 8980)?, 7)
            .id(2),
    )?;
    drop(a.cq.success(2, Operation::Write)?);
    equal("the immediate", b.cq.success(1, Operation::ReceiveWrite)?.immediate(), Some(7))?;
    same_bytes("the target", &contents(&target)?, &data)
}

/// The sender is not told, and the connection carries on.
fn lost_without_a_receive(device: &Device) -> Outcome {
    let ((mut a, mut b), flag) = (pair(device)?, device.expose(1, Access::WRITE)?);
    a.qp.post(Request::send(b"lost").id(1))?;
    a.qp.post(Request::write(&[1], flag.remote()).unsignalled())?;
    drop(a.cq.success(1, Operation::Send)?);
    let start = std::time::Instant::now();
    while contents(&flag)? != [1] {
        ensure!(start.elapsed() < PATIENCE, "the write behind the lost message did not arrive");
        b.cq.silence()?;
    }
    b.qp.post_receive(2, device.alloc(4)?)?;
    a.qp.post(Request::send(b"next").unsignalled())?;
    same_bytes("the message", &returned(b.cq.success(2, Operation::Receive)?)?, b"next")
}

fn refusals(device: &Device) -> Outcome {
    let ((mut a, _b), target) = (pair(device)?, device.expose(8, Access::all())?.remote());
    for request in [
        Request::read(device.alloc(8)?, target),
        Request::fetch_add(device.alloc(8)?, target, 1),
        Request::send_with_invalidate(device.alloc(8)?, 1),
    ] {
        let refusal = a.qp.post(request).err().map(|error| error.refusal());
        ensure!(matches!(refusal, Some(Refusal::NotOnTransport { .. })), "the refusal is {refusal:?}");
    }
    let mixed = Side::new(device, &QpOptions::new())?.qp.connect(&a.qp.endpoint());
    equal("connecting RC to UC", mixed.err().map(|error| error.kind()), Some(ErrorKind::InvalidInput))
}
