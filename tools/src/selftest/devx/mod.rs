//! Firmware commands, and the objects that they make.

mod queues;

use anyhow::{Result, bail, ensure};
use bareverbs::mlx5::cqe;
use bareverbs::mlx5::devx::capability::{Page, atomic, general};
use bareverbs::mlx5::devx::layout::{command, cq, mkey, modify_cq, qp};
use bareverbs::mlx5::devx::{self, Devx, Mailbox, Object, Opcode, Status, UarKind};
use bareverbs::mlx5::wqe::{self, RemoteAddress};
use bareverbs::{Access, Device, LinkLayer, Operation, QpOptions, Request};

use self::queues::{ENTRIES, Queues};
use crate::selftest::support::*;

pub const CASES: &[Case] = cases![
    capabilities,
    plain_doorbell,
    blueflame,
    receive,
    query_and_modify,
    firmware_refuses,
    kernel_refuses,
    destroyed_on_drop,
];

fn open(device: &Device) -> Result<Devx> {
    let devx = device.mlx5().map(Devx::new);
    require(matches!(devx, Some(Ok(_))), "the device has no DEVX")?;
    Ok(devx.expect("it has been required")?)
}

fn about(object: &Object, opcode: Opcode) -> Mailbox {
    Mailbox::new(opcode).with(command::NUMBER, object.number())
}

/// The firmware and the verbs tell the same.
fn capabilities(device: &Device) -> Outcome {
    let (devx, limits) = (open(device)?, device.limits());
    let general = devx.capabilities(Page::GENERAL)?;
    let is_ethernet = device.port(1)?.link_layer == LinkLayer::Ethernet;
    equal("port_type", general.has(general::PORT_TYPE), is_ethernet)?;
    equal(
        "the largest completion queue",
        (1 << general.get(general::LOG_MAX_CQ_SZ)) - 2,
        limits.completions,
    )?;
    ensure!(1u32 << general.get(general::LOG_MAX_RA_REQ_QP) >= limits.read_depth.into(), "too few reads");
    let has_operations = devx.capabilities(Page::ATOMIC)?.has(atomic::ATOMIC_OPERATIONS);
    ensure!(has_operations || !limits.atomics, "the verbs have atomics, and the firmware has none");
    Ok(())
}

fn plain_doorbell(device: &Device) -> Outcome {
    write_and_read(device, UarKind::NonCached)
}

fn blueflame(device: &Device) -> Outcome {
    open(device)?;
    let can_combine = device.mlx5().is_some_and(|context| context.has_blueflame());
    require(can_combine, "the CPU does not combine writes to the device")?;
    write_and_read(device, UarKind::BlueFlame)
}

/// Moves data to and from a queue pair of the verbs, more than twice around both rings.
fn write_and_read(device: &Device, doorbell: UarKind) -> Outcome {
    let mut peer = Side::new(device, &QpOptions::new())?;
    let mut queues = Queues::new(&open(device)?, doorbell)?;
    queues.connect(device, &mut peer.qp)?;
    let memory = device.expose(1000, Access::READ | Access::WRITE)?;
    let remote = RemoteAddress::new(memory.remote().address(), memory.remote().rkey());
    for round in 0..=u64::from(ENTRIES) {
        let (there, mut back) = (pattern(round, 1000), vec![0; 1000]);
        // Both ranges cross from one page into the next.
        queues.data.write(3600, &there);
        for (opcode, offset) in [(wqe::Opcode::Write, 3600), (wqe::Opcode::Read, 7700)] {
            let counter = queues.post(opcode, remote, offset, 1000);
            let entry = queues.complete()?;
            ensure!(entry.is_success() && entry.counter().get() == counter, "{opcode} has ended as\n{entry}");
        }
        queues.data.read(7700, &mut back);
        same_bytes("what was written", &contents(&memory)?, &there)?;
        same_bytes("what was read", &back, &there)?;
    }
    Ok(())
}

fn receive(device: &Device) -> Outcome {
    let mut peer = Side::new(device, &QpOptions::new())?;
    let mut queues = Queues::new(&open(device)?, UarKind::NonCached)?;
    queues.connect(device, &mut peer.qp)?;
    let (message, mut arrived) = (pattern(1, 300), vec![0; 300]);
    queues.post_receive(100, 500);
    peer.qp.post(Request::send(filled(device, &message)?).id(1))?;
    drop(peer.cq.success(1, Operation::Send)?);
    let entry = queues.complete()?;
    let found = (entry.opcode(), entry.qp_number(), entry.len.get());
    equal("the receive's CQE", found, (cqe::Opcode::Received.code(), queues.qp.number(), 300))?;
    queues.data.read(100, &mut arrived);
    same_bytes("the message", &arrived, &message)
}

fn query_and_modify(device: &Device) -> Outcome {
    let (devx, mut peer) = (open(device)?, Side::new(device, &QpOptions::new())?);
    let queues = Queues::new(&devx, UarKind::NonCached)?;
    let query = || queues.qp.query(&about(&queues.qp, Opcode::QUERY_QP));
    equal("the first state", query()?.get(qp::STATE), 0)?;
    queues.connect(device, &mut peer.qp)?;
    let connected = query()?;
    let found = [qp::STATE, qp::REMOTE_QPN, qp::CQN_SND].map(|field| connected.get(field) as u32);
    equal("state, peer and CQ", found, [3, peer.qp.endpoint().qp_number, queues.cq.number()])?;
    // SAFETY: a queue pair that has failed touches less memory than before.
    unsafe { queues.qp.modify(&about(&queues.qp, Opcode::TO_ERR_QP)) }?;
    equal("the last state", query()?.get(qp::STATE), 6)?;

    let key = queues.key.query(&about(&queues.key, Opcode::QUERY_MKEY))?;
    equal("the key's length", key.get(mkey::LEN), queues.data.memory().len() as u64)?;

    let moderate = about(&queues.cq, Opcode::MODIFY_CQ)
        .with(modify_cq::MAX_COUNT, true)
        .with(cq::CQ_MAX_COUNT, 5u8)
        .with(cq::CQ_PERIOD, 9u8);
    // SAFETY: moderation moves no memory.
    unsafe { queues.cq.modify(&moderate) }?;
    let context = queues.cq.query(&about(&queues.cq, Opcode::QUERY_CQ))?;
    equal(
        "the count, and the period that was not selected",
        [cq::CQ_MAX_COUNT, cq::CQ_PERIOD].map(|field| context.get(field)),
        [5, 0],
    )
}

/// Runs a command that creates an object and that the firmware must refuse.
fn refusal(devx: &Devx, what: &str, command: &Mailbox) -> Result<(Status, u32)> {
    // SAFETY: should it be created after all, it has only pinned memory, and is never used.
    match unsafe { devx.create(command, &[]) } {
        Err(error @ devx::Error::Firmware { status, syndrome, .. }) => {
            let (text, name) = (error.to_string(), command.opcode().to_string());
            ensure!(text.contains(&name) && text.contains(status.meaning()), "the message is: {text}");
            Ok((status, syndrome))
        }
        other => bail!("{what} gives {other:?}, and no refusal by the firmware"),
    }
}

fn firmware_refuses(device: &Device) -> Outcome {
    let devx = open(device)?;
    let queues = Queues::new(&devx, UarKind::NonCached)?;
    let beyond = queues.cq_command.clone().with(cq::LOG_CQ_SIZE, 12u8);
    let (_, first) = refusal(&devx, "a ring beyond its memory", &beyond)?;
    let nowhere = queues.cq_command.clone().with(cq::UMEM_ID, 0xf_fff0u32);
    let (_, second) = refusal(&devx, "a ring in no memory", &nowhere)?;
    ensure!(first != second && first != 0, "the two mistakes have the syndromes {first:#x} and {second:#x}");
    Ok(())
}

fn kernel_refuses(device: &Device) -> Outcome {
    let devx = open(device)?;
    let queues = Queues::new(&devx, UarKind::NonCached)?;
    let stranger = Mailbox::new(Opcode::QUERY_QP).with(command::NUMBER, queues.qp.number() ^ 1);
    let outcomes = [
        // SAFETY: a protection domain reaches no memory.
        ("creating without an object", unsafe { devx.execute(&Mailbox::new(Opcode::ALLOC_PD)) }),
        ("changing through a query", queues.qp.query(&about(&queues.qp, Opcode::TO_RST_QP))),
        ("querying another object", queues.qp.query(&stranger)),
    ];
    for (what, outcome) in outcomes {
        ensure!(matches!(outcome, Err(devx::Error::Rejected { .. })), "{what} gives {outcome:?}");
    }
    Ok(())
}

/// A completion queue lives while a queue pair uses it, whichever handle is dropped first, and no longer.
fn destroyed_on_drop(device: &Device) -> Outcome {
    let devx = open(device)?;
    let spare = Queues::new(&devx, UarKind::NonCached)?;
    let Queues { cq, qp: user, .. } = Queues::new(&devx, UarKind::NonCached)?;
    let another = spare.qp_command.clone().with(qp::CQN_SND, cq.number());
    drop(cq);
    // SAFETY: the queue pair is never used.
    drop(unsafe { devx.create(&another, &[]) }?);
    drop(user);
    refusal(&devx, "naming a completion queue that has gone", &another).map(drop)
}
