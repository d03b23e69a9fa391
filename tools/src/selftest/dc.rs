//! The dynamically connected transport: any initiator reaches any target whose key it knows.

use std::time::Duration;

use anyhow::{Result, ensure};
use bareverbs::{
    Access, CompletionQueue, ConnectOptions, DcInitiator, DcTarget, Descriptor, Destination, Device,
    ErrorKind, Mtu, Operation, QpOptions, Request, SharedReceiveQueue, SrqOptions, Status,
};

use crate::selftest::support::*;

pub const CASES: &[Case] = cases![
    one_initiator_many_targets,
    many_initiators_one_target,
    write_read_and_atomic,
    wrong_key_then_reset,
    only_the_targets_rights,
    receives_outlive_their_target,
    other_mtu_is_refused,
];

struct Target {
    target: DcTarget,
    srq: SharedReceiveQueue,
    cq: CompletionQueue,
}

impl Target {
    fn new(device: &Device, options: &QpOptions) -> Result<Self> {
        let cq = device.completion_queue(16)?;
        let srq = device.shared_receive_queue(&cq, &SrqOptions::new().depth(16))?;
        let target = device.dc_target(&srq, options);
        require(
            !target.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported),
            "the device has no DC",
        )?;
        Ok(Self { target: target?, srq, cq })
    }

    fn receive(&mut self, id: u64, data: &[u8]) -> Outcome {
        let done = self.cq.success(id, Operation::Receive)?;
        equal("the target's number", done.qp_number(), self.target.number())?;
        same_bytes("the message", &returned(done)?, data)
    }
}

fn initiator(device: &Device, path: &ConnectOptions) -> Result<(DcInitiator, CompletionQueue)> {
    let cq = device.completion_queue(8)?;
    Ok((device.dc_initiator_with(&cq, &QpOptions::new().send_depth(8), path)?, cq))
}

/// Requests for different targets are in flight together, and go around the ring several times.
fn one_initiator_many_targets(device: &Device) -> Outcome {
    let mut targets = (0..5).map(|_| Target::new(device, &QpOptions::new())).collect::<Result<Vec<_>>>()?;
    let (mut dci, mut cq) = initiator(device, &patient())?;
    let told = |target: &Target| {
        dci.address_handle(&Destination::from_bytes(&target.target.destination().to_bytes())?)
    };
    let handles = targets.iter().map(told).collect::<Result<Vec<_>, _>>()?;
    for (round, len) in [1, 64, 5000, 29].into_iter().enumerate() {
        let data = |id: u64| pattern(round as u64 * 5 + id, len);
        for (id, (target, handle)) in (0..).zip(targets.iter_mut().zip(&handles)) {
            target.srq.post_receive(id, device.alloc(len)?)?;
            match len <= dci.inline_bytes() {
                true => dci
                    .post(handle, Request::send(data(id).as_slice()).id(id))
                    .map_err(bareverbs::Error::from)?,
                false => dci.post(handle, Request::send(filled(device, &data(id))?).id(id))?,
            }
        }
        for (id, target) in (0..).zip(&mut targets) {
            drop(cq.success(id, Operation::Send)?);
            target.receive(id, &data(id))?;
        }
    }
    Ok(())
}

fn many_initiators_one_target(device: &Device) -> Outcome {
    let mut target = Target::new(device, &QpOptions::new())?;
    let mut initiators = (0..3).map(|_| initiator(device, &patient())).collect::<Result<Vec<_>>>()?;
    let handle = initiators[0].0.address_handle(&target.target.destination())?;
    for id in 0..9 {
        let ((dci, cq), data) = (&mut initiators[id as usize % 3], pattern(id, 6000));
        target.srq.post_receive(id, device.alloc(6000)?)?;
        dci.post(&handle, Request::send(filled(device, &data)?).id(id))?;
        drop(cq.success(id, Operation::Send)?);
        target.receive(id, &data)?;
    }
    Ok(())
}

fn write_read_and_atomic(device: &Device) -> Outcome {
    let (mut target, (mut dci, mut cq)) =
        (Target::new(device, &QpOptions::new())?, initiator(device, &patient())?);
    let (handle, memory, data) = (
        dci.address_handle(&target.target.destination())?,
        device.expose(9000, Access::all())?,
        pattern(1, 9000),
    );
    target.srq.post_receive(1, ())?;
    dci.post(&handle, Request::write_with_immediate(filled(device, &data)?, memory.remote(), 5).id(2))?;
    dci.post(&handle, Request::read(device.alloc(9000)?, memory.remote()).id(3))?;
    drop(cq.success(2, Operation::Write)?);
    same_bytes("what was read", &returned(cq.success(3, Operation::Read)?)?, &data)?;
    equal("the immediate", target.cq.success(1, Operation::ReceiveWrite)?.immediate(), Some(5))?;
    if device.limits().atomics {
        // These values read the same in either byte order.
        memory.write(0, &[3; 8])?;
        let [old, new] = [[3; 8], [9; 8]].map(u64::from_ne_bytes);
        dci.post(&handle, Request::compare_swap(device.alloc(8)?, memory.remote(), old, new).id(4))?;
        same_bytes("the old word", &returned(cq.success(4, Operation::CompareSwap)?)?, &[3; 8])?;
        same_bytes("the new word", &contents(&memory)?[..8], &[9; 8])?;
    }
    Ok(())
}

fn wrong_key_then_reset(device: &Device) -> Outcome {
    let mut target = Target::new(device, &QpOptions::new().key(0x1122_3344_5566_7788))?;
    let (mut dci, mut cq) =
        initiator(device, &ConnectOptions::new().ack_timeout(Duration::from_millis(130)).retries(3))?;
    let (right, mut wrong) = (target.target.destination(), target.target.destination());
    wrong.key ^= 1 << 40;
    let (right, wrong) = (dci.address_handle(&right)?, dci.address_handle(&wrong)?);
    target.srq.post_receive(1, device.alloc(5)?)?;
    dci.post(&wrong, Request::send(b"wrong").id(2))?;
    let refused = cq.wait(PATIENCE)?;
    ensure!(!refused.is_ok(), "a send with the wrong key succeeded");
    dci.reset(&mut cq)?;
    dci.post(&right, Request::send(b"right").id(3))?;
    drop(cq.success(3, Operation::Send)?);
    target.receive(1, b"right")
}

/// The offender fails, and the target goes on serving the others.
fn only_the_targets_rights(device: &Device) -> Outcome {
    let (target, memory) = (Target::new(device, &QpOptions::new())?, device.expose(8, Access::READ)?);
    let ((mut offender, mut its_cq), (mut dci, mut cq)) =
        (initiator(device, &patient())?, initiator(device, &patient())?);
    let handle = dci.address_handle(&target.target.destination())?;
    offender.post(&handle, Request::write(b"intruder", memory.remote()).id(1))?;
    drop(its_cq.failure(1, Status::RemoteAccess)?);
    dci.post(&handle, Request::read(filled(device, &[1; 8])?, memory.remote()).id(2))?;
    same_bytes("what was read", &returned(cq.success(2, Operation::Read)?)?, &[0; 8])
}

fn receives_outlive_their_target(device: &Device) -> Outcome {
    let Target { target, mut srq, cq: mut target_cq } = Target::new(device, &QpOptions::new().tag(8))?;
    let (mut dci, mut cq) = initiator(device, &patient())?;
    srq.post_receive(1, device.alloc(4)?)?;
    let handle = dci.address_handle(&target.destination())?;
    dci.post(&handle, Request::send(b"last").id(2))?;
    drop(cq.success(2, Operation::Send)?);
    drop(target);
    let done = target_cq.success(1, Operation::Receive)?;
    equal("the tag", done.tag(), 8)?;
    same_bytes("the message", &returned(done)?, b"last")
}

fn other_mtu_is_refused(device: &Device) -> Outcome {
    let target = Target::new(device, &QpOptions::new().mtu(Mtu::Bytes256))?;
    let refusal = initiator(device, &patient())?.0.address_handle(&target.target.destination()).err();
    ensure!(
        refusal.as_ref().is_some_and(|error| error.to_string().contains("MTU is 256")),
        "the refusal is {refusal:?}"
    );
    Ok(())
}
