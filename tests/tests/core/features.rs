//! The safety model for windows, shared receive queues and data inside CQEs, where it takes a device that stalls
//! or says what a test wants. `bareverbs selftest` has the cases that any device can run.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::mpsc;

use bareverbs::mlx5::cqe::{Cqe, Opcode};
use bareverbs::mlx5::wqe::flag;
use bareverbs::mlx5::{CqeSize, WqeCounter};
use bareverbs::{
    Access, Buffer, CompletionQueue, CqOptions, Descriptor, Destination, Device, Endpoint, ErrorKind, Gid,
    QpOptions, QueuePair, Request, Result, SrqOptions, Transport,
};
use bareverbs_tests::null::{CqWriter, NullDevice};
use bareverbs_tests::soft::{PATIENCE, Side, pattern};

fn null_connection(device: &Device) -> Result<(QueuePair, CompletionQueue)> {
    let cq = device.completion_queue(256)?;
    let mut qp = device.queue_pair(&cq, &QpOptions::new().windows(true))?;
    qp.connect(&qp.endpoint())?;
    Ok((qp, cq))
}

#[test]
fn only_the_request_behind_a_umr_carries_the_small_fence() -> Result<()> {
    let (_null, device) = NullDevice::open();
    let ((mut qp, _cq), mut window) = (null_connection(&device)?, device.window()?);
    qp.post_bind(None, &mut window, device.alloc(8)?, Access::READ)?;
    qp.batch().post(Request::send(()).unsignalled())?;
    qp.post(Request::send(()).unsignalled())?;
    qp.post_invalidate(1, &mut window)?;
    qp.post(Request::send(()).unsignalled().fenced())?;
    // SAFETY: nothing is posted through it.
    let ring = &unsafe { qp.raw() }.unwrap().send;
    let flags = [0, 3, 4, 5, 7].map(|block| ring.copy_wqe(WqeCounter::new(block))[11]);
    assert_eq!(flags, [0, flag::SMALL_FENCE, 0, flag::COMPLETION, flag::FENCE]);
    Ok(())
}

/// The null device gives every window the same key.
#[test]
fn a_late_invalidation_of_a_destroyed_window_does_not_release_its_successor() -> Result<()> {
    let (_null, device) = NullDevice::open();
    let (mut qp, mut cq) = null_connection(&device)?;
    let mut device_side = CqWriter::new(&mut cq);
    let mut bind = || -> Result<_> {
        let mut window = device.window()?;
        qp.post_receive(0, ())?;
        qp.post_bind(None, &mut window, device.alloc(8)?, Access::WRITE)?;
        Ok(window)
    };
    let (stale_key, mut window) = (bind()?.rkey(), bind()?);
    for (counter, key, releases) in [(0, stale_key, false), (1, window.rkey(), true)] {
        let op_own = Opcode::ReceivedWithInvalidate.code() << 4;
        device_side.write(&Cqe {
            op_own,
            immediate: key.into(),
            wqe_counter: counter.into(),
            ..Cqe::default()
        });
        assert_eq!(cq.poll().and_then(|done| done.invalidated_key()), Some(key));
        assert_eq!(window.release::<Buffer>().is_some(), releases);
    }
    Ok(())
}

#[test]
fn a_window_dropped_under_its_bind_keeps_its_buffer_until_that_completes() -> Result<()> {
    let (mut owner, _peer) = Side::pair(&QpOptions::new().windows(true))?;
    let (pool, mut window) = (owner.device.pool(1, 64)?, owner.device.window()?);
    owner.soft.set_stalled(true);
    owner.qp.post_bind(1, &mut window, pool.take().unwrap(), Access::WRITE)?;
    drop(window);
    let objects = owner.soft.object_count();
    assert_eq!(pool.available(), 0);
    owner.soft.set_stalled(false);
    assert!(owner.success()?.take_any().is_none());
    assert_eq!((pool.available(), owner.soft.object_count()), (1, objects - 1));
    Ok(())
}

#[test]
fn a_shared_queues_buffers_stay_while_a_queue_pair_can_fill_them_and_leak_if_it_cannot_be_stopped()
-> Result<()> {
    for (refuses, available) in [(false, 1), (true, 0)] {
        let (null, device) = NullDevice::open();
        let (cq, pool) = (device.completion_queue(256)?, device.pool(1, 64)?);
        let mut srq = device.shared_receive_queue(&cq, &SrqOptions::new().depth(4))?;
        let qp = device.queue_pair(&cq, &QpOptions::new().shared_receives(srq.handle().clone()))?;
        srq.post_receive(1, pool.take().unwrap())?;
        drop((srq, cq));
        assert_eq!(pool.available(), 0);
        null.log().refuses_changes = refuses;
        drop(qp);
        assert_eq!(pool.available(), available);
    }
    Ok(())
}

/// More receives than the record's 16 bits count.
#[test]
fn a_shared_queue_is_refilled_on_one_thread_and_polled_on_another() -> Result<()> {
    const MESSAGES: u32 = 70_000;
    let device = Device::open("soft0")?;
    let (mut receive_cq, mut send_cq) = (device.completion_queue(2048)?, device.completion_queue(2048)?);
    let mut srq = device.shared_receive_queue(&receive_cq, &SrqOptions::new().depth(1000))?;
    let mut server =
        device.queue_pair(&receive_cq, &QpOptions::new().shared_receives(srq.handle().clone()))?;
    let mut client = device.queue_pair(&send_cq, &QpOptions::new().send_depth(1000))?;
    server.connect(&client.endpoint())?;
    client.connect(&server.endpoint())?;
    let ((give_back, returned), pool) = (mpsc::channel(), device.pool(1000, 4)?);
    std::iter::from_fn(|| pool.take()).for_each(|buffer| give_back.send(buffer).unwrap());
    std::thread::scope(|scope| {
        scope.spawn(move || {
            for expected in 0..MESSAGES {
                let mut done = receive_cq.wait(PATIENCE).unwrap().into_result().unwrap();
                let buffer = done.take_buffer().unwrap();
                assert_eq!((done.id(), &buffer[..]), (u64::from(expected), &expected.to_le_bytes()[..]));
                give_back.send(buffer).unwrap();
            }
        });
        (0..MESSAGES).try_for_each(|number| {
            srq.post_receive(number.into(), returned.recv_timeout(PATIENCE).unwrap())?;
            if client.send_room() == 0 {
                send_cq.wait(PATIENCE)?.check()?;
            }
            Ok(client.post(Request::send(&number.to_le_bytes()).unsignalled())?)
        })
    })
}

/// With both CQE sizes, into ordinary memory through the CQE, and into a dma-buf whose addresses begin at 0.
#[test]
fn reads_and_receives_of_1_to_65_bytes_arrive_whether_or_not_the_cpu_can_touch_the_memory() -> Result<()> {
    let device = Device::open("soft0")?;
    let file = File::from(nix::sys::memfd::memfd_create("gpu", nix::sys::memfd::MFdFlags::empty()).unwrap());
    file.set_len(4096)?;
    let (untouchable, source) = (
        device.register_dma_buf(file.as_fd(), 0, 4096, 0, Access::empty(), ())?,
        device.expose(65, Access::READ)?,
    );
    for size in [CqeSize::Bytes64, CqeSize::Bytes128] {
        let mut cq = device.completion_queue_with(&CqOptions::new().entry_size(size))?;
        let [mut scattering, mut plain] =
            [true, false].map(|on| device.queue_pair(&cq, &QpOptions::new().scatter_to_cqe(on)).unwrap());
        scattering.connect(&scattering.endpoint())?;
        plain.connect(&plain.endpoint())?;
        assert_eq!(
            scattering.post_receive(0, untouchable.clone()).unwrap_err().refusal(),
            bareverbs::Refusal::NotCopyable
        );
        for len in 1..=65 {
            let data = pattern(len, len as u64 + size as u64);
            source.write(0, &data)?;
            scattering.post_receive(0, device.alloc(len)?)?;
            scattering.post(Request::send(data.as_slice()).unsignalled())?;
            scattering.post(Request::read(device.alloc(len)?, source.remote()))?;
            for _ in 0..2 {
                assert_eq!(*cq.wait(PATIENCE)?.into_result()?.take_buffer().unwrap(), *data);
            }
            plain.post_receive(0, untouchable.slice(..len)?)?;
            plain.post(Request::send(data.as_slice()).unsignalled())?;
            plain.post(Request::read(untouchable.slice(len..2 * len)?, source.remote()))?;
            (0..2).try_for_each(|_| cq.wait(PATIENCE)?.check())?;
            let mut found = vec![0; 2 * len];
            file.read_exact_at(&mut found, 0)?;
            assert_eq!(found, data.repeat(2));
        }
    }
    Ok(())
}

#[test]
fn device_memory_is_checked_and_its_owner_outlives_the_last_request() -> Result<()> {
    let (_null, device) = NullDevice::open();
    let ((mut qp, mut cq), file, owner) =
        (null_connection(&device)?, File::open("/dev/null")?, std::sync::Arc::new(()));
    for (offset, len, iova) in [(8, 64, 0), (0, 0, 0), (0, 8192, u64::MAX << 16 | 0xf000), (0, usize::MAX, 0)]
    {
        let refusal = device.register_dma_buf(file.as_fd(), offset, len, iova, Access::READ, ()).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::InvalidInput, "{refusal}");
    }
    // SAFETY: the null device touches no memory.
    let memory = unsafe { device.register_device_memory(0x7000_0000, 64, Access::READ, owner.clone()) }?;
    assert_eq!(memory.slice(8..)?.remote().address(), 0x7000_0008);
    qp.post(Request::send(memory))?;
    assert_eq!(std::sync::Arc::strong_count(&owner), 2);
    drop(qp.reset(&mut cq)?);
    assert_eq!(std::sync::Arc::strong_count(&owner), 1);
    Ok(())
}

#[test]
fn impossible_destinations_are_refused() {
    let endpoint = Endpoint::new(7, 0, 1, Gid::default());
    let travel =
        |transport, key| Destination::from_bytes(&Destination::new(transport, endpoint, key).to_bytes());
    assert_eq!(travel(Transport::Dc, u64::MAX).unwrap(), Destination::new(Transport::Dc, endpoint, u64::MAX));
    assert!(travel(Transport::Ud, 1 << 31).unwrap_err().to_string().contains("impossible Q_Key"));
    assert!(travel(Transport::Rc, 0).unwrap_err().to_string().contains("impossible transport"));
    assert!(
        Destination::from_bytes(&endpoint.to_bytes())
            .unwrap_err()
            .to_string()
            .contains("describes an endpoint")
    );
}
