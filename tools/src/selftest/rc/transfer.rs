//! Sends, writes and reads: the right bytes arrive in the right place, and no others change.

use anyhow::{Context, Result};
use bareverbs::DoorbellMode;
use bareverbs::{Access, Buffer, BufferList, Device, Gather, Operation, QpOptions, Request};

use crate::selftest::support::*;

pub const CASES: &[Case] = cases![
    send_sizes,
    send_inline_sizes,
    send_with_immediate,
    write_sizes,
    write_inline_sizes,
    write_with_immediate,
    read_sizes,
    empty_messages,
    large_messages,
    gather_and_scatter,
    shared_doorbell,
    shared_buffer_on_two_connections,
    registered_vector,
];

/// Untouched bytes on each side of a transfer. The odd length also keeps the transfer unaligned.
const GUARD: usize = 67;

/// Each side of the sizes where something changes: a word, a segment, what a CQE holds, a BlueFlame copy, each
/// MTU, a page, and 16 bits of length.
fn boundary_sizes() -> impl Iterator<Item = usize> {
    let boundaries = [4, 8, 16, 32, 64, 256, 512, 1024, 2048, 4096, 8192, 65_536];
    [1, 2].into_iter().chain(boundaries.into_iter().flat_map(|size| [size - 1, size, size + 1]))
}

const LARGEST: usize = 65_537;

/// What zeroed memory holds once `data` has landed between its guards.
fn guarded(data: &[u8]) -> Vec<u8> {
    [&[0; GUARD], data, &[0; GUARD]].concat()
}

/// Puts `data` at an odd offset of `buffer`, and selects it.
fn holding(mut buffer: Buffer, data: &[u8]) -> Result<Buffer> {
    buffer.select(3..3 + data.len())?;
    buffer.copy_from_slice(data);
    Ok(buffer)
}

/// Zeroes `len` bytes and their guards, and selects the former.
fn awaiting(mut buffer: Buffer, len: usize) -> Result<Buffer> {
    buffer.select(..len + 2 * GUARD)?;
    buffer.fill(0);
    buffer.select(GUARD..GUARD + len)?;
    Ok(buffer)
}

/// Checks that a buffer from [`awaiting`] holds `data`, and that its guards are intact.
fn arrived(mut buffer: Buffer, data: &[u8]) -> Result<Buffer> {
    buffer.select(..data.len() + 2 * GUARD)?;
    same_bytes(format_args!("{} bytes and their guards", data.len()), &buffer, &guarded(data))?;
    Ok(buffer)
}

fn send_each(
    device: &Device,
    options: &QpOptions,
    sizes: impl Iterator<Item = usize>,
    most: usize,
) -> Outcome {
    let (mut a, mut b) = Side::pair_with(device, options, &patient())?;
    let (mut source, mut sink) = (device.alloc(most + 3)?, device.alloc(most + 2 * GUARD)?);
    for size in sizes {
        let (id, data) = (size as u64, pattern(size as u64, size));
        b.qp.post_receive(id, awaiting(sink, size)?)?;
        a.qp.post(Request::send(holding(source, &data)?).id(id))?;
        source = returned(a.cq.success(id, Operation::Send)?)?;
        let received = b.cq.success(id, Operation::Receive)?;
        equal("the length and the immediate", (received.received_len(), received.immediate()), (size, None))?;
        equal("the receiver's number", received.qp_number(), b.qp.number())?;
        sink = arrived(returned(received)?, &data)?;
    }
    Ok(())
}

fn write_each(device: &Device, sizes: impl Iterator<Item = usize>, most: usize) -> Outcome {
    let (mut a, mut b) = Side::pair(device)?;
    let (mut source, target) = (device.alloc(most + 3)?, device.expose(most + 2 * GUARD, Access::WRITE)?);
    for size in sizes {
        let (id, data) = (size as u64, pattern(size as u64, size));
        let to = target.slice(GUARD..GUARD + size)?.remote();
        a.qp.post(Request::write(holding(source, &data)?, to).id(id))?;
        source = returned(a.cq.success(id, Operation::Write)?)?;
        // Only a completion at the target, or a read, shows that a write has reached memory.
        settle(&mut a, &mut b)?;
        let found = contents(&target.slice(..size + 2 * GUARD)?)?;
        same_bytes(format_args!("{size} bytes and their guards"), &found, &guarded(&data))?;
    }
    Ok(())
}

fn read_each(device: &Device, sizes: impl Iterator<Item = usize>, most: usize) -> Outcome {
    let (mut a, _b) = Side::pair(device)?;
    let (origin, mut sink) = (device.expose(most + 3, Access::READ)?, device.alloc(most + 2 * GUARD)?);
    for size in sizes {
        let (id, data) = (size as u64, pattern(size as u64, size));
        origin.write(3, &data)?;
        a.qp.post(Request::read(awaiting(sink, size)?, origin.slice(3..3 + size)?.remote()).id(id))?;
        sink = arrived(returned(a.cq.success(id, Operation::Read)?)?, &data)?;
    }
    Ok(())
}

fn send_sizes(device: &Device) -> Outcome {
    send_each(device, &QpOptions::new(), boundary_sizes(), LARGEST)
}

fn write_sizes(device: &Device) -> Outcome {
    write_each(device, boundary_sizes(), LARGEST)
}

fn read_sizes(device: &Device) -> Outcome {
    read_each(device, boundary_sizes(), LARGEST)
}

fn large_messages(device: &Device) -> Outcome {
    const SIZE: usize = (1 << 20) + 1;
    send_each(device, &QpOptions::new(), [SIZE].into_iter(), SIZE).context("send")?;
    write_each(device, [SIZE].into_iter(), SIZE).context("write")?;
    read_each(device, [SIZE].into_iter(), SIZE).context("read")
}

fn shared_doorbell(device: &Device) -> Outcome {
    send_each(device, &QpOptions::new().doorbell(DoorbellMode::Shared), boundary_sizes().take(20), LARGEST)
}

/// Inline sizes that reach past the largest BlueFlame copy. The ring is short, so WQEs straddle its end.
fn long_inline() -> QpOptions {
    QpOptions::new().send_depth(3).inline_bytes(300)
}

fn send_inline_sizes(device: &Device) -> Outcome {
    let (mut a, mut b) = Side::pair_with(device, &long_inline(), &patient())?;
    let mut sink = device.alloc(a.qp.inline_bytes() + 2 * GUARD)?;
    for size in 1..=a.qp.inline_bytes() {
        let (id, data) = (size as u64, pattern(size as u64, size));
        b.qp.post_receive(id, awaiting(sink, size)?)?;
        match size % 2 {
            0 => a.qp.post(Request::send(&data[..]).id(id)).map_err(|error| error.refusal())?,
            _ => {
                let pieces = [&data[..size / 3], &[], &data[size / 3..]];
                a.qp.post(Request::send(Gather(&pieces)).id(id)).map_err(|error| error.refusal())?;
            }
        }
        drop(a.cq.success(id, Operation::Send)?);
        let received = b.cq.success(id, Operation::Receive)?;
        equal("the received length", received.received_len(), size)?;
        sink = arrived(returned(received)?, &data)?;
    }
    Ok(())
}

fn write_inline_sizes(device: &Device) -> Outcome {
    let (mut a, mut b) = Side::pair_with(device, &long_inline(), &patient())?;
    let (most, mut expected) = (a.qp.inline_bytes(), Vec::new());
    let target = device.expose(most * (most + 2 * GUARD), Access::WRITE)?;
    for size in 1..=most {
        let (id, data) = (size as u64, pattern(size as u64, size));
        let to = target.slice(expected.len() + GUARD..)?.remote();
        a.qp.post(Request::write(&data[..], to).id(id)).map_err(|error| error.refusal())?;
        drop(a.cq.success(id, Operation::Write)?);
        expected.extend(guarded(&data));
    }
    settle(&mut a, &mut b)?;
    same_bytes("the target", &contents(&target.slice(..expected.len())?)?, &expected)
}

const IMMEDIATES: [u32; 4] = [0x0102_0304, 0, 0x8000_0000, u32::MAX];

fn send_with_immediate(device: &Device) -> Outcome {
    let (mut a, mut b) = Side::pair(device)?;
    for (immediate, size) in IMMEDIATES.into_iter().zip([1, 32, 65, 5000]) {
        let data = pattern(immediate.into(), size);
        b.qp.post_receive(1, awaiting(device.alloc(size + 2 * GUARD)?, size)?)?;
        a.qp.post(Request::send_with_immediate(filled(device, &data)?, immediate).id(2))?;
        drop(a.cq.success(2, Operation::Send)?);
        let received = b.cq.success(1, Operation::Receive)?;
        equal(
            "the immediate and length",
            (received.immediate(), received.received_len()),
            (Some(immediate), size),
        )?;
        arrived(returned(received)?, &data)?;
    }
    Ok(())
}

fn write_with_immediate(device: &Device) -> Outcome {
    let (mut a, mut b) = Side::pair(device)?;
    for (immediate, size) in IMMEDIATES.into_iter().zip([1, 32, 65, 5000]) {
        let (data, target) =
            (pattern(immediate.into(), size), device.expose(size + 2 * GUARD, Access::WRITE)?);
        b.qp.post_receive(1, filled(device, b"untouched")?)?;
        let to = target.slice(GUARD..)?.remote();
        a.qp.post(Request::write_with_immediate(filled(device, &data)?, to, immediate).id(2))?;
        drop(a.cq.success(2, Operation::Write)?);
        let received = b.cq.success(1, Operation::ReceiveWrite)?;
        equal(
            "the immediate and length",
            (received.immediate(), received.received_len()),
            (Some(immediate), size),
        )?;
        same_bytes("the receive's buffer", &returned(received)?, b"untouched")?;
        same_bytes("the target", &contents(&target)?, &guarded(&data))?;
    }
    Ok(())
}

/// To a card, a data segment of length 0 means 2 GiB, so an empty message must have none.
fn empty_messages(device: &Device) -> Outcome {
    let (mut a, mut b) = Side::pair(device)?;
    let target = device.expose(64, Access::all())?;
    let empty = || awaiting(device.alloc(2 * GUARD)?, 0);
    b.qp.post_receive(1, ())?;
    b.qp.post_receive(2, empty()?)?;
    b.qp.post_receive(3, ())?;
    a.qp.post(Request::send(empty()?).id(1))?;
    a.qp.post(Request::send_with_immediate((), 7).id(2))?;
    a.qp.post(Request::write_with_immediate((), target.remote(), 8).id(3))?;
    a.qp.post(Request::write(empty()?, target.remote()).id(4))?;
    a.qp.post(Request::read(empty()?, target.remote()).id(5))?;

    use Operation::*;
    for (id, operation) in (1..).zip([Send, Send, Write, Write, Read]) {
        drop(a.cq.success(id, operation)?);
    }
    for (id, (operation, immediate)) in
        (1..).zip([(Receive, None), (Receive, Some(7)), (ReceiveWrite, Some(8))])
    {
        let received = b.cq.success(id, operation)?;
        equal(
            "the length and the immediate",
            (received.received_len(), received.immediate()),
            (0, immediate),
        )?;
    }
    same_bytes("the target", &contents(&target)?, &[0; 64])
}

/// Buffers of these lengths that hold `data`, in one registration but in the opposite order.
fn list_of(device: &Device, lengths: &[usize], data: &[u8]) -> Result<BufferList> {
    let (mut whole, mut rest, mut list) = (device.alloc(data.len() + 1)?, data, BufferList::new());
    for &len in lengths {
        let mut piece = whole.split_off(whole.capacity() - len)?;
        piece.copy_from_slice(rest.split_off(..len).context("the data is too short")?);
        list.push(piece);
    }
    Ok(list)
}

fn flatten(mut completion: bareverbs::Completion) -> Result<Vec<u8>> {
    let list: BufferList = completion.take().context("the completion gives no list back")?;
    Ok((0..list.count()).filter_map(|index| Some(list.get::<Buffer>(index)?.to_vec())).flatten().collect())
}

/// Lists of each length up to the limit, cut differently on the two sides, some with an empty member.
fn gather_and_scatter(device: &Device) -> Outcome {
    let most = device.limits().segments.min(13);
    let options = QpOptions::new().send_depth(2).receive_depth(2).send_segments(most).receive_segments(most);
    let (mut a, mut b) = Side::pair_with(device, &options, &patient())?;
    let memory = device.expose(1 << 14, Access::all())?;
    for count in 1..=most as usize {
        let lengths = &[5, 1500, 0, 1, 64, 4097, 15, 16, 17, 300, 0, 2, 1024][..count];
        let reversed: Vec<_> = lengths.iter().rev().copied().collect();
        let data = pattern(count as u64, lengths.iter().sum());
        let blank = || list_of(device, &reversed, &vec![0; data.len()]);

        b.qp.post_receive(1, blank()?)?;
        a.qp.post(Request::send(list_of(device, lengths, &data)?).id(1))?;
        let sent: BufferList =
            a.cq.success(1, Operation::Send)?.take().context("the list is not given back")?;
        let received = b.cq.success(1, Operation::Receive)?;
        equal("the received length", received.received_len(), data.len())?;
        same_bytes(format_args!("a receive into {count} buffers"), &flatten(received)?, &data)?;

        a.qp.post(Request::write(sent, memory.remote()).id(2))?;
        a.qp.post(Request::read(blank()?, memory.remote()).id(3))?;
        drop(a.cq.success(2, Operation::Write)?);
        same_bytes(
            format_args!("a read into {count} buffers"),
            &flatten(a.cq.success(3, Operation::Read)?)?,
            &data,
        )?;
    }
    Ok(())
}

fn shared_buffer_on_two_connections(device: &Device) -> Outcome {
    let data = pattern(1, 3000);
    let shared = filled(device, &data)?.freeze();
    let mut connections = [Side::pair(device)?, Side::pair(device)?];
    for (a, b) in &mut connections {
        b.qp.post_receive(1, device.alloc(data.len())?)?;
        a.qp.post(Request::send(shared.clone()).id(2))?;
    }
    drop(shared);
    for (a, b) in &mut connections {
        drop(a.cq.success(2, Operation::Send)?);
        same_bytes("the message", &returned(b.cq.success(1, Operation::Receive)?)?, &data)?;
    }
    Ok(())
}

/// Memory from the heap, whose regions begin and end in the middle of a page.
fn registered_vector(device: &Device) -> Outcome {
    let (mut a, _b) = Side::pair(device)?;
    let data = pattern(1, 10_001);
    let origin = device.expose_vec(&mut data.clone(), Access::READ)?;
    a.qp.post(Request::read(device.register(&mut vec![0; data.len()])?, origin.remote()).id(1))?;
    let vector = returned(a.cq.success(1, Operation::Read)?)?.into_vec();
    same_bytes("the vector", &vector.ok().context("the vector is not given back")?, &data)
}
