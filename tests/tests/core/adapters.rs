//! What the sources of Linux, rdma-core and UCX say that adapters do, played by the null device.

use bareverbs::mlx5::WqeCounter;
use bareverbs::mlx5::cqe::{Cqe, Opcode, Syndrome, op_own};
use bareverbs::mlx5::wqe::{self, flag};
use bareverbs::uverbs::abi::verbs::{port_flag, qp_mask};
use bareverbs::{
    Access, CompletionQueue, ConnectOptions, Descriptor, Device, Endpoint, ErrorKind, QpOptions, QueuePair,
    RemoteBuffer, Request, Result, Status,
};
use bareverbs_tests::null::{CqWriter, NullDevice};
use bareverbs_tests::soft::Side;

const REMOTE: RemoteBuffer = RemoteBuffer::new(0x1000, 64, 7);
const WORD: u64 = 0x0102_0304_0506_0708;

fn connection(options: &QpOptions) -> Result<(Device, QueuePair, CompletionQueue, CqWriter)> {
    let (_null, device) = NullDevice::open();
    let mut cq = device.completion_queue(256)?;
    let mut qp = device.queue_pair(&cq, options)?;
    qp.connect(&qp.endpoint())?;
    let writer = CqWriter::new(&mut cq);
    Ok((device, qp, cq, writer))
}

/// An entry that carries `WORD` as it came off the wire.
fn carrying_word(opcode: Opcode, request: wqe::Opcode, counter: u16) -> Cqe {
    let mut cqe = Cqe {
        op_own: opcode.code() << 4 | op_own::DATA_IN_32_BYTES,
        opcode_and_qp: (u32::from(request.code()) << 24).into(),
        wqe_counter: counter.into(),
        len: 8.into(),
        ..Cqe::default()
    };
    cqe.reserved0[..8].copy_from_slice(&WORD.to_be_bytes());
    cqe
}

#[test]
fn an_atomics_result_is_big_endian_in_a_cqe_and_a_reads_is_as_it_was() -> Result<()> {
    let (device, mut qp, mut cq, mut writer) = connection(&QpOptions::new().scatter_to_cqe(true))?;
    qp.post(Request::fetch_add(device.alloc(8)?, REMOTE, 1))?;
    qp.post(Request::read(device.alloc(8)?, REMOTE))?;
    writer.write(&carrying_word(Opcode::Request, wqe::Opcode::FetchAdd, 0));
    writer.write(&carrying_word(Opcode::Request, wqe::Opcode::Read, 1));
    for expected in [WORD.to_ne_bytes(), WORD.to_be_bytes()] {
        assert_eq!(cq.poll().unwrap().into_result()?.take_buffer().unwrap()[..], expected);
    }
    Ok(())
}

#[test]
fn soft0_puts_an_atomics_result_into_a_cqe_as_a_card_does() -> Result<()> {
    let (mut near, far) = Side::pair(&QpOptions::new().scatter_to_cqe(true))?;
    let word = far.device.expose(8, Access::ATOMIC)?;
    word.write(0, &WORD.to_ne_bytes())?;
    near.qp.post(Request::fetch_add(near.device.alloc(8)?, word.remote(), 0).unsignalled())?;
    assert_eq!(near.success()?.take_buffer().unwrap()[..], WORD.to_ne_bytes());
    // SAFETY: nothing is consumed, and the device has no reason to write the ring again.
    let first = unsafe { near.cq.raw().unwrap().ring_memory().cast::<[u8; 8]>().read() };
    assert_eq!(first, WORD.to_be_bytes());
    Ok(())
}

#[test]
fn a_response_that_may_arrive_in_a_cqe_is_always_signalled() -> Result<()> {
    for (scatters, for_responses) in [(true, flag::COMPLETION), (false, 0)] {
        let (device, mut qp, ..) = connection(&QpOptions::new().scatter_to_cqe(scatters))?;
        qp.post(Request::write(device.alloc(8)?, REMOTE).unsignalled())?;
        qp.post(Request::read(device.alloc(8)?, REMOTE).unsignalled())?;
        qp.batch().post(Request::compare_swap(device.alloc(8)?, REMOTE, 0, 1).unsignalled())?;
        // SAFETY: nothing is posted through it.
        let ring = &unsafe { qp.raw() }.unwrap().send;
        let flags = [0, 1, 2].map(|block| ring.copy_wqe(WqeCounter::new(block))[11]);
        assert_eq!(flags, [0, for_responses, for_responses]);
    }
    Ok(())
}

#[test]
fn data_in_a_cqe_that_exceeds_its_buffer_fails_the_receive() -> Result<()> {
    let (device, mut qp, mut cq, mut writer) = connection(&QpOptions::new().scatter_to_cqe(true))?;
    qp.post_receive(0, device.alloc(8)?)?;
    qp.post_receive(1, device.alloc(7)?)?;
    qp.post_receive(2, ())?;
    for (counter, status) in (0..).zip([Status::Success, Status::LocalLength, Status::LocalLength]) {
        writer.write(&carrying_word(Opcode::Received, wqe::Opcode::Nop, counter));
        let mut done = cq.poll().unwrap();
        assert_eq!((done.status(), done.take_buffer().is_some()), (status, counter < 2));
    }
    Ok(())
}

#[test]
fn a_flushed_receive_completes_whatever_the_high_bits_of_its_counter() -> Result<()> {
    let (device, mut qp, mut cq, mut writer) = connection(&QpOptions::new())?;
    qp.post_receive(41, device.alloc(8)?)?;
    writer.write(&Cqe {
        op_own: Opcode::ReceiveError.code() << 4,
        timestamp: u64::from(Syndrome::Flushed.code()).into(),
        wqe_counter: 0x8000.into(),
        ..Cqe::default()
    });
    assert_eq!(cq.poll().map(|done| (done.id(), done.status())), Some((41, Status::Flushed)));
    Ok(())
}

#[test]
fn a_dc_initiator_settles_for_the_read_depth_that_dc_has() -> Result<()> {
    let (null, device) = NullDevice::open();
    let cq = device.completion_queue(256)?;
    null.log().most_reads = Some(4);
    device.dc_initiator(&cq, &QpOptions::new())?;
    assert_eq!(null.log().changes.iter().map(|change| change.max_rd_atomic).max(), Some(4));
    let insisting = device.dc_initiator_with(&cq, &QpOptions::new(), &ConnectOptions::new().read_depth(8));
    assert_eq!(insisting.unwrap_err().errno(), Some(libc::EINVAL));
    Ok(())
}

#[test]
fn an_active_port_without_gids_is_no_default() {
    let (null, device) = NullDevice::open();
    null.log().lacks_gids = true;
    let error = device.default_port().unwrap_err();
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("enable_roce"), "{error}");
}

#[test]
fn an_infiniband_virtual_function_is_sent_a_global_route_header() -> Result<()> {
    for (port_flags, is_global) in [(port_flag::GRH_REQUIRED, 1), (0, 0)] {
        let [(near, ours), (far, theirs)] = [NullDevice::open(), NullDevice::open()];
        far.log().port_flags = port_flags;
        let peer = theirs.queue_pair(&theirs.completion_queue(256)?, &QpOptions::new())?.endpoint();
        let mut qp = ours.queue_pair(&ours.completion_queue(256)?, &QpOptions::new())?;
        qp.connect(&Endpoint::from_bytes(&peer.to_bytes())?)?;
        let change = near.log().changes.iter().copied().find(|change| change.attr_mask & qp_mask::AV != 0);
        assert_eq!(change.unwrap().dest.is_global, is_global);
    }
    Ok(())
}

#[test]
fn a_datagram_with_a_global_route_header_is_answered_with_one() -> Result<()> {
    let (_null, device) = NullDevice::open();
    let mut cq = device.completion_queue(256)?;
    let (mut qp, mut writer) = (device.datagram_queue_pair(&cq, &QpOptions::new())?, CqWriter::new(&mut cq));
    for (counter, has_header) in (0..).zip([true, false]) {
        qp.post_receive(0, ())?;
        writer.write(&Cqe {
            op_own: Opcode::Received.code() << 4,
            wqe_counter: counter.into(),
            source_lid: 9.into(),
            flags_and_source: (u32::from(has_header) << 28).into(),
            ..Cqe::default()
        });
        // The sender's GID is in the port's own subnet.
        let sender = qp.sender(&cq.poll().unwrap(), &[0xfe; 40])?;
        assert_eq!(qp.address_handle(&sender)?.vector().is_global(), has_header);
    }
    Ok(())
}
