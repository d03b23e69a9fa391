//! Raw access to an mlx5 device: WQEs of one's own, the rings and doorbells, and the unusual kinds of queue.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bareverbs::DoorbellMode;
use bareverbs::mlx5::cqe::Cqe;
use bareverbs::mlx5::wqe::{self, Addressing, Data, Opcode, RemoteAddress, Wqe, flag};
use bareverbs::mlx5::{self, Placement, Purpose};
use bareverbs::uverbs::Mapping;
use bareverbs::{Access, CqOptions, Device, ErrorKind, ExposedBuffer, Operation, QpOptions, Request};
use zerocopy::IntoBytes;

use crate::selftest::support::*;

pub const CASES: &[Case] = cases![
    own_bytes,
    post_and_ring_separately,
    doorbell_modes,
    own_ring_memory,
    send_ring_as_a_region,
    cross_channel,
    managed_queues,
    ignore_overrun,
];

/// A connected pair, and memory for the first to write to.
fn rig(device: &Device, options: &QpOptions) -> Result<(Side, Side, ExposedBuffer)> {
    require(device.mlx5().is_some(), "this is not an mlx5 device")?;
    let (a, b) = Side::pair_with(device, options, &patient()).or_else(|error| {
        let lacks = error
            .downcast_ref::<bareverbs::Error>()
            .is_some_and(|error| error.kind() == ErrorKind::Unsupported);
        require(!lacks, &error).and(Err(error))
    })?;
    Ok((a, b, device.expose(256, Access::WRITE)?))
}

fn raw(side: &mut Side) -> Result<(&mut mlx5::SendQueue, &mut mlx5::CompletionQueue)> {
    // SAFETY: a case that calls this posts and polls through the raw path only.
    let (qp, cq) = unsafe { side.qp.raw().zip(side.cq.raw()) }.context("this is not an mlx5 device")?;
    Ok((&mut qp.send, cq))
}

fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return Ok(found);
        }
        ensure!(start.elapsed() < PATIENCE, "{what} did not come");
        std::thread::yield_now();
    }
}

fn success(cq: &mut mlx5::CompletionQueue) -> Result<Cqe> {
    let cqe = wait_for("a CQE", || cq.poll())?;
    ensure!(cqe.is_success(), "the WQE failed:\n{cqe}");
    Ok(cqe)
}

fn signalled_write(target: &ExposedBuffer, offset: u64) -> wqe::Request {
    let mut request = wqe::Request::new(Opcode::Write);
    request.flags = flag::COMPLETION;
    request.remote = RemoteAddress::new(target.address() + offset, target.remote().rkey());
    request
}

/// A NOP, which the safe API does not have, and writes of three blocks, which straddle the ring's end.
fn own_bytes(device: &Device) -> Outcome {
    let (mut a, mut b, target) = rig(device, &QpOptions::new().send_depth(2).inline_bytes(156))?;
    let (send, cq) = raw(&mut a)?;
    let mut nop = send.next_control(Opcode::Nop, 1);
    nop.flags = flag::COMPLETION;
    // SAFETY: the ring is empty.
    unsafe { send.post_bytes(nop.as_bytes()) };
    equal("the NOP's counter", success(cq)?.counter(), nop.counter())?;
    for seed in 0..8 {
        let (mut control, data) = (send.next_control(Opcode::Write, 12), pattern(seed, 156));
        control.flags = flag::COMPLETION;
        let length = (wqe::INLINE_MARK | 156).to_be_bytes();
        let bytes =
            [control.as_bytes(), signalled_write(&target, 0).remote.as_bytes(), &length, &data].concat();
        // SAFETY: the ring is empty, and the WQE is within its sizes.
        unsafe { send.post_bytes(&bytes) };
        equal("the write's counter", success(cq)?.counter(), control.counter())?;
        same_bytes("the WQE in the ring", &send.copy_wqe(control.counter()), &bytes)?;
        wait_for("the data", || (contents(&target).ok()?[..156] == data).then_some(()))?;
    }
    b.cq.silence()
}

fn post_and_ring_separately(device: &Device) -> Outcome {
    let (mut a, _b, target) = rig(device, &QpOptions::new())?;
    let (send, cq) = raw(&mut a)?;
    // SAFETY: the record lives as long as the queue.
    let record = |send: &mlx5::SendQueue| u32::from_be(unsafe { send.doorbell_record().read_volatile() });
    for index in 0..3 {
        // SAFETY: the ring has room, and the data is inline.
        unsafe { send.stage(&signalled_write(&target, index), Data::Inline(&[index as u8 + 1])) };
    }
    std::thread::sleep(SILENCE);
    ensure!(cq.poll().is_none() && record(send) == 0, "staged WQEs were announced before the doorbell");
    // SAFETY: three WQEs have been staged.
    unsafe { send.ring() };
    equal("the record", record(send), 3)?;
    (0..3).try_for_each(|counter| equal("the counter", success(cq)?.counter().get(), counter))?;
    wait_for("the data", || (contents(&target).ok()?[..3] == [1, 2, 3]).then_some(()))
}

/// The two modes that need write-combining go last, since a platform may have none.
fn doorbell_modes(device: &Device) -> Outcome {
    use DoorbellMode::*;
    for (mode, shares) in [(Shared, true), (NonCached, false), (Plain, false), (BlueFlame, false)] {
        let (mut a, mut b, target) = rig(device, &QpOptions::new().doorbell(mode))?;
        equal(format_args!("BlueFlame in mode {mode:?}"), a.qp.has_blueflame(), mode == BlueFlame)?;
        for len in [1, 28, 64] {
            let data = pattern(len as u64, len);
            a.qp.post(Request::write(data.as_slice(), target.remote()).unsignalled())
                .map_err(bareverbs::Error::from)?;
            settle(&mut a, &mut b)?;
            same_bytes("the target", &contents(&target)?[..len], &data)?;
        }
        let same = std::ptr::addr_eq(
            raw(&mut a)?.0.doorbell_register().as_ptr(),
            raw(&mut b)?.0.doorbell_register().as_ptr(),
        );
        equal(format_args!("sharing a register in mode {mode:?}"), same, shares)?;
    }
    Ok(())
}

/// Remembers where the rings that it has supplied are.
#[derive(Debug, Default)]
struct Supplier(Mutex<Vec<std::ops::Range<u64>>>);

// SAFETY: each mapping is new.
unsafe impl Placement for Supplier {
    fn place(&self, purpose: Purpose, len: usize, _align: usize) -> io::Result<Option<Mapping>> {
        let mapping = (purpose == Purpose::WorkQueues).then(|| Mapping::anonymous(len)).transpose()?;
        let mut given = self.0.lock().map_err(|_| io::Error::other("poisoned"))?;
        given.extend(mapping.as_ref().map(|mapping| mapping.address()..mapping.address() + len as u64));
        Ok(mapping)
    }
}

fn own_ring_memory(device: &Device) -> Outcome {
    let supplier = Arc::new(Supplier::default());
    let (mut a, mut b, _) = rig(device, &QpOptions::new().placement(supplier.clone() as Arc<dyn Placement>))?;
    settle(&mut a, &mut b)?;
    let ring = raw(&mut a)?.0.ring_memory().addr().get() as u64;
    ensure!(
        supplier.0.lock().is_ok_and(|given| given.iter().any(|range| range.contains(&ring))),
        "the ring is elsewhere"
    );
    Ok(())
}

/// The peer reads a WQE out of the ring.
fn send_ring_as_a_region(device: &Device) -> Outcome {
    let (mut a, mut b, target) = rig(device, &QpOptions::new())?;
    // SAFETY: nothing writes through it.
    let ring = unsafe { a.qp.expose_send_ring(Access::READ) }?;
    a.qp.post(Request::write(b"in the ring", target.remote()).id(1))?;
    drop(a.cq.success(1, Operation::Write)?);
    b.qp.post(Request::read(device.alloc(64)?, ring.remote()).id(2))?;
    let bytes = returned(b.cq.success(2, Operation::Read)?)?;
    let found = Wqe::parse(&bytes, Addressing::Connected)?;
    equal("its queue pair", found.control().qp_number(), a.qp.number())?;
    equal("its data", found.pieces().collect::<Vec<_>>(), vec![wqe::Piece::Inline(b"in the ring")])
}

/// It is created through the write command, and carries ordinary requests.
fn cross_channel(device: &Device) -> Outcome {
    let (mut a, mut b, _) = rig(device, &QpOptions::new().cross_channel(true))?;
    settle(&mut a, &mut b)
}

/// Nothing enables the send, so it does not start.
fn managed_queues(device: &Device) -> Outcome {
    let (mut a, _b, target) =
        rig(device, &QpOptions::new().cross_channel(true).managed_sends(true).managed_receives(true))?;
    let (send, cq) = raw(&mut a)?;
    // SAFETY: the ring is empty, and the data is inline.
    unsafe { send.post(&signalled_write(&target, 0), Data::Inline(&[1])) };
    std::thread::sleep(SILENCE);
    cq.idle();
    ensure!(cq.poll().is_none(), "a send that nothing has enabled has completed");
    same_bytes("the target", &contents(&target)?[..1], &[0])
}

/// Three laps of entries that nobody polls fail nothing.
fn ignore_overrun(device: &Device) -> Outcome {
    require(device.mlx5().is_some(), "this is not an mlx5 device")?;
    let cq = device.completion_queue_with(&CqOptions::new().capacity(2).ignore_overrun(true))?;
    let qp = device.queue_pair(&cq, &QpOptions::new().send_depth(2).receive_depth(0))?;
    let (mut a, mut b, target) =
        (Side { qp, cq }, Side::new(device, &QpOptions::new())?, device.expose(1, Access::WRITE)?);
    connect(&mut a.qp, &mut b.qp, &patient())?;
    let (send, cq) = raw(&mut a)?;
    let entries = cq.handle().entries() as usize;
    for index in 0..3 * entries {
        let counter = send.next_counter();
        // SAFETY: the last WQE has completed, the data is inline, and the queue may overrun.
        unsafe { send.post(&signalled_write(&target, 0), Data::Inline(&[1])) };
        wait_for("the entry", || {
            cq.idle();
            // SAFETY: the slot is in the ring.
            let cqe = unsafe { cq.ring_memory().cast::<Cqe>().add(index % entries).read_volatile() };
            (cqe.is_success() && cqe.counter() == counter).then_some(())
        })?;
    }
    equal("the event", device.next_event(SILENCE)?, None)
}
