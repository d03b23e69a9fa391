//! What a completion queue can be asked for: data inside its entries, larger entries, timestamps and moderation.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bareverbs::mlx5::{CqeSize, wqe};
use bareverbs::{
    Access, Buffer, BufferList, CqOptions, Device, ErrorKind, Operation, QpOptions, Refusal, RemoteBuffer,
    Request, SrqOptions, Status,
};

use crate::selftest::memory::device_memory;
use crate::selftest::support::*;

pub const CASES: &[Case] = cases![
    scatter_to_64_bytes,
    scatter_to_128_bytes,
    scatter_to_every_kind_of_buffer,
    scatter_survives_a_purge,
    scatter_and_device_memory,
    timestamps,
    moderation,
    failure_shows_its_wqe,
];

fn mlx5_pair(device: &Device, cq: &CqOptions, qp: &QpOptions) -> Result<(Side, Side)> {
    require(device.mlx5().is_some(), "this is not an mlx5 device")?;
    let side = || -> Result<Side> {
        let cq = device.completion_queue_with(cq)?;
        Ok(Side { qp: device.queue_pair(&cq, qp)?, cq })
    };
    let (mut a, mut b) = (side()?, side()?);
    connect(&mut a.qp, &mut b.qp, &patient())?;
    Ok((a, b))
}

fn scattering(device: &Device, size: CqeSize) -> Result<(Side, Side)> {
    let qp = QpOptions::new()
        .scatter_to_cqe(true)
        .send_depth(4)
        .receive_depth(4)
        .receive_segments(3)
        .inline_bytes(65);
    mlx5_pair(device, &CqOptions::new().capacity(12).entry_size(size), &qp)
}

/// Waits for the next entry, and says whether it carries its data.
fn next_carries_data(side: &mut Side) -> Result<bool> {
    // SAFETY: nothing is consumed.
    let (cq, start) = (unsafe { side.cq.raw() }.context("this is not an mlx5 device")?, Instant::now());
    loop {
        if let Some(entry) = cq.peek_entry() {
            return Ok(entry.data().is_some());
        }
        ensure!(start.elapsed() < PATIENCE, "nothing completed");
        cq.idle();
        std::thread::yield_now();
    }
}

/// Receives and reads of 1 to 65 bytes arrive whole, and nothing behind them changes.
fn scatter_sizes(device: &Device, size: CqeSize, room: usize) -> Outcome {
    let ((mut a, mut b), source) = (scattering(device, size)?, device.expose(65, Access::READ)?);
    let mut buffer = device.alloc(80)?;
    for len in 1..=65 {
        let data = pattern(len as u64, len);
        let expected = [&data[..], &[0; 80][len..]].concat();
        buffer.fill(0);
        b.qp.post_receive(1, buffer)?;
        a.qp.post(Request::send(data.as_slice()).id(2)).map_err(bareverbs::Error::from)?;
        drop(a.cq.success(2, Operation::Send)?);
        equal(
            format_args!("whether {len} received bytes are in the CQE"),
            next_carries_data(&mut b)?,
            len <= room,
        )?;
        buffer = returned(b.cq.success(1, Operation::Receive)?)?;
        same_bytes("a receive", &buffer, &expected)?;

        source.write(0, &data)?;
        buffer.fill(0);
        buffer.select(..len)?;
        a.qp.post(Request::read(buffer, source.remote()).id(3))?;
        equal(
            format_args!("whether {len} read bytes are in the CQE"),
            next_carries_data(&mut a)?,
            len <= room,
        )?;
        buffer = returned(a.cq.success(3, Operation::Read)?)?;
        buffer.select_all();
        same_bytes("a read", &buffer, &expected)?;
    }
    Ok(())
}

fn scatter_to_64_bytes(device: &Device) -> Outcome {
    scatter_sizes(device, CqeSize::Bytes64, 32)
}

fn scatter_to_128_bytes(device: &Device) -> Outcome {
    scatter_sizes(device, CqeSize::Bytes128, 64)
}

fn scatter_to_every_kind_of_buffer(device: &Device) -> Outcome {
    let ((mut a, mut b), data) = (scattering(device, CqeSize::Bytes128)?, pattern(1, 50));
    let (exposed, mut list) = (device.expose(40, Access::all())?, BufferList::new());
    list.push(device.alloc(7)?);
    list.push(exposed.clone());
    list.push(device.alloc(5)?);
    b.qp.post_receive(1, list)?;
    a.qp.post(Request::send(data.as_slice()).unsignalled()).map_err(bareverbs::Error::from)?;
    let list: BufferList = b.cq.success(1, Operation::Receive)?.take().context("the list is gone")?;
    let piece = |index| list.get::<Buffer>(index).map_or_else(Vec::new, |buffer| buffer.to_vec());
    same_bytes(
        "the list",
        &[piece(0), contents(&exposed)?, piece(2)].concat(),
        &[&data[..], &[0; 2]].concat(),
    )?;

    // An unsignalled read gets an entry to arrive in.
    a.qp.post(Request::read(device.alloc(8)?, exposed.remote()).id(2).unsignalled())?;
    a.qp.post(Request::read(device.alloc(9)?, exposed.remote()).id(3))?;
    same_bytes("an unsignalled read", &returned(a.cq.success(2, Operation::Read)?)?, &data[7..15])?;
    same_bytes("the read behind it", &returned(a.cq.success(3, Operation::Read)?)?, &data[7..16])?;
    if device.limits().atomics {
        let word = 0x0102_0304_0506_0708_u64.to_ne_bytes();
        exposed.write(0, &word)?;
        a.qp.post(Request::fetch_add(device.alloc(8)?, exposed.remote(), 0).id(4))?;
        same_bytes("an atomic's result", &returned(a.cq.success(4, Operation::FetchAdd)?)?, &word)?;
    }
    Ok(())
}

/// A reset removes one queue pair's entry from behind another's, which moves. Both are on a shared receive queue.
fn scatter_survives_a_purge(device: &Device) -> Outcome {
    require(device.mlx5().is_some(), "this is not an mlx5 device")?;
    let mut cq = device.completion_queue_with(&CqOptions::new().entry_size(CqeSize::Bytes128))?;
    let mut srq = device.shared_receive_queue(&cq, &SrqOptions::new().depth(2).scatter_to_cqe(true))?;
    let (options, mut qps) =
        (QpOptions::new().scatter_to_cqe(true).shared_receives(srq.handle().clone()), Vec::new());
    for id in 0..2 {
        let (mut qp, mut sender) = (device.queue_pair(&cq, &options)?, Side::new(device, &QpOptions::new())?);
        connect(&mut qp, &mut sender.qp, &patient())?;
        srq.post_receive(id, device.alloc(60)?)?;
        sender.qp.post(Request::send(filled(device, &pattern(id, 60))?))?;
        drop(sender.cq.success(0, Operation::Send)?);
        qps.push(qp);
    }
    let purged = qps[1].reset(&mut cq)?.pop().context("the reset returned nothing")?;
    same_bytes("the purged receive", &returned(purged.into_result()?)?, &pattern(1, 60))?;
    same_bytes("the moved receive", &returned(cq.success(0, Operation::Receive)?)?, &pattern(0, 60))
}

/// The CPU never touches it: by default the device fills it, and a queue pair that scatters refuses it.
fn scatter_and_device_memory(device: &Device) -> Outcome {
    for size in [CqeSize::Bytes64, CqeSize::Bytes128] {
        let (mut a, mut b) =
            mlx5_pair(device, &CqOptions::new().entry_size(size), &QpOptions::new().inline_bytes(65))?;
        let ((memory, contents), source) = (device_memory(device, 130)?, device.expose(65, Access::READ)?);
        for len in 1..=65 {
            let data = pattern(len as u64, len);
            source.write(0, &data)?;
            b.qp.post_receive(1, memory.slice(..len)?)?;
            a.qp.post(Request::send(data.as_slice()).unsignalled()).map_err(bareverbs::Error::from)?;
            a.qp.post(Request::read(memory.slice(65..65 + len)?, source.remote()).id(2))?;
            drop((b.cq.success(1, Operation::Receive)?, a.cq.success(2, Operation::Read)?));
            same_bytes("a receive", &contents()?[..len], &data)?;
            same_bytes("a read", &contents()?[65..65 + len], &data)?;
        }
        let (mut a, _b) = scattering(device, size)?;
        let refusals = [
            a.qp.post_receive(1, memory.clone()).err().map(|error| error.refusal()),
            a.qp.post_receive(1, BufferList::from_iter([memory.clone()])).err().map(|error| error.refusal()),
            a.qp.post(Request::read(memory.slice(..8)?, source.remote())).err().map(|error| error.refusal()),
        ];
        equal("the refusals", refusals, [Some(Refusal::NotCopyable); 3])?;
    }
    Ok(())
}

/// The time between two completions lies between what the host measures inside them and around them.
fn timestamps(device: &Device) -> Outcome {
    let (mut a, _b) = mlx5_pair(device, &CqOptions::new().timestamps(true), &QpOptions::new())?;
    let (clock, target) = (device.clock()?, device.expose(1, Access::WRITE)?);
    let mut stamp = || -> Result<(Instant, u64, Instant)> {
        let before = Instant::now();
        a.qp.post(Request::write(&[1], target.remote()))?;
        let timestamp = a.cq.success(0, Operation::Write)?.timestamp().context("there is no timestamp")?;
        Ok((before, clock.nanoseconds(timestamp)?, Instant::now()))
    };
    let first = stamp()?;
    std::thread::sleep(Duration::from_millis(50));
    let second = stamp()?;
    let (measured, least, most) =
        (Duration::from_nanos(second.1.wrapping_sub(first.1)), second.0 - first.2, second.2 - first.0);
    ensure!(
        (least.mul_f64(0.98)..most.mul_f64(1.02)).contains(&measured),
        "the device measured {measured:?}, and the host between {least:?} and {most:?}"
    );
    Ok(())
}

/// Fewer completions than the count wake the sleeper once the period is over, and no sooner.
fn moderation(device: &Device) -> Outcome {
    const PERIOD: Duration = Duration::from_millis(4);
    let (mut a, mut b) = mlx5_pair(device, &CqOptions::new(), &QpOptions::new())?;
    let refusal = b.cq.moderate(1, Duration::from_millis(5)).err().map(|error| error.kind());
    equal("a period of 5 ms", refusal, Some(ErrorKind::InvalidInput))?;
    b.cq.moderate(16, PERIOD)?;
    b.qp.post_receive(1, ())?;
    b.cq.arm()?;
    let start = Instant::now();
    a.qp.post(Request::send(()).unsignalled())?;
    let fd = b.cq.fd().context("the queue has no descriptor")?;
    ensure!(bareverbs::uverbs::wait_readable(fd, PATIENCE)?, "a lone completion woke nobody");
    ensure!(start.elapsed() >= PERIOD / 2, "it woke the sleeper after only {:?}", start.elapsed());
    drop(b.cq.success(1, Operation::Receive)?);
    Ok(b.cq.moderate(0, Duration::ZERO)?)
}

fn failure_shows_its_wqe(device: &Device) -> Outcome {
    let (mut a, _b) = mlx5_pair(device, &CqOptions::new(), &QpOptions::new())?;
    a.qp.post(Request::write(&[b'x'; 60], RemoteBuffer::new(0xdead_b000, 60, 0xbad0_0bad)).id(1))?;
    a.qp.post(Request::send(()).id(2))?;
    let failed = a.cq.failure(1, Status::RemoteAccess)?;
    let shown = failed.wqe().context("the completion has no WQE")?;
    equal("its opcode", shown.opcode(), wqe::Opcode::Write)?;
    equal("its data", shown.pieces().collect::<Vec<_>>(), vec![wqe::Piece::Inline(&[b'x'; 60])])?;
    ensure!(shown.to_string().contains("0xbad00bad"), "the text lacks the key:\n{shown}");
    ensure!(a.cq.failure(2, Status::Flushed)?.wqe().is_none(), "a flushed request shows a WQE");
    Ok(())
}
