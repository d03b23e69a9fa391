//! Ways in which safe code could get at memory that the device still uses, were they not closed.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;

use bareverbs::mlx5::cqe::{Cqe, Opcode};
use bareverbs::{
    Access, Buffer, BufferList, CompletionQueue, Device, DeviceBuffer, ErrorKind, QpOptions, QpState,
    QueuePair, Refusal, RemoteBuffer, Request, Result, SrqOptions, mlx5,
};
use bareverbs_tests::null::{CqWriter, NullDevice};
use bareverbs_tests::soft::Side;

const SOMEWHERE: RemoteBuffer = RemoteBuffer::new(0x1000, 4096, 7);

fn connected(device: &Device, cq: &CompletionQueue, options: &QpOptions) -> Result<QueuePair> {
    let mut qp = device.queue_pair(cq, options)?;
    qp.connect(&qp.endpoint())?;
    Ok(qp)
}

/// The null device does not look at the file.
fn device_memory(device: &Device, iova: u64, owner: impl Send + Sync + 'static) -> Result<DeviceBuffer> {
    device.register_dma_buf(File::open("/dev/null")?.as_fd(), 0, 64, iova, Access::empty(), owner)
}

/// Each device numbers its queue pairs from 0, so the other's entry would pass for one of ours.
#[test]
fn a_reset_takes_no_entries_from_another_devices_completion_queue() -> Result<()> {
    let ((_, device), (_, other)) = (NullDevice::open(), NullDevice::open());
    let (mut cq, mut other_cq) = (device.completion_queue(256)?, other.completion_queue(256)?);
    let (pool, mut srq) =
        (device.pool(1, 8)?, device.shared_receive_queue(&cq, &SrqOptions::new().depth(4))?);
    let mut qp = device.queue_pair(&cq, &QpOptions::new().shared_receives(srq.handle().clone()))?;
    let mut other_qp = other.queue_pair(&other_cq, &QpOptions::new())?;
    srq.post_receive(1, pool.take().unwrap())?;
    other_qp.post_receive(2, ())?;
    CqWriter::new(&mut other_cq).complete(Opcode::Received, 0, 0);

    let refusal = qp.reset_split(&mut cq, &mut other_cq).map(drop).map_err(|error| error.kind());
    assert_eq!(pool.available(), 0, "the receive is still posted");
    assert_eq!(refusal, Err(ErrorKind::InvalidInput));
    assert_eq!(other_cq.poll().map(|done| done.id()), Some(2));
    Ok(())
}

/// The ring has one block a request, and such an atomic would take two: it would overwrite a WQE in flight.
#[test]
fn an_atomic_cannot_outgrow_the_send_ring_with_a_list() -> Result<()> {
    let (_, device) = NullDevice::open();
    let cq = device.completion_queue(256)?;
    let mut qp = connected(&device, &cq, &QpOptions::new().send_depth(2).send_segments(2).inline_bytes(0))?;
    let halves = BufferList::from_iter([device.alloc(4)?, device.alloc(4)?]);
    let refusal = qp.post(Request::fetch_add(halves, SOMEWHERE, 1)).unwrap_err().refusal();
    assert!(matches!(refusal, Refusal::SplitAtomic), "{refusal}");
    qp.post(Request::fetch_add(BufferList::from_iter([device.alloc(8)?]), SOMEWHERE, 1))?;
    Ok(())
}

/// A dma-buf's address is the caller's choice, and the keys of two devices can be the same number.
#[test]
fn device_memory_cannot_pose_as_a_buffer_of_another_device() -> Result<()> {
    let ((_, device), (_, other)) = (NullDevice::open(), NullDevice::open());
    let cq = device.completion_queue(512)?;
    let mut qp = connected(&device, &cq, &QpOptions::new().windows(true))?;
    let mut srq = device.shared_receive_queue(&cq, &SrqOptions::new().depth(4))?;
    let (victim, mut window) = (device.alloc(64)?, device.window()?);
    let mut impostor = device_memory(&other, victim.address(), ())?;

    let list = || BufferList::from_iter([impostor.clone()]);
    let refusals = [
        qp.post_receive(0, impostor.clone()).unwrap_err().refusal(),
        qp.post_receive(0, list()).unwrap_err().refusal(),
        srq.post_receive(0, impostor.clone()).unwrap_err().refusal(),
        qp.post(Request::read(impostor.clone(), SOMEWHERE)).unwrap_err().refusal(),
        qp.post(Request::send(list())).unwrap_err().refusal(),
        qp.post_bind(0, &mut window, impostor.clone(), Access::WRITE).unwrap_err().refusal(),
    ];
    assert_eq!(refusals, [Refusal::ForeignMemory; 6]);
    impostor.move_to(&device)?;
    qp.post_receive(0, BufferList::from_iter([impostor.clone()]))?;
    qp.post(Request::send(impostor))?;
    Ok(())
}

/// A queue pair that is reset behind its owner's back would run the WQEs in its ring again.
#[test]
fn an_object_of_one_device_does_not_name_its_namesake_on_another() -> Result<()> {
    let (near, _far) = Side::pair(&QpOptions::new())?;
    let (victim, other) = (near.device.mlx5().unwrap().uverbs(), Device::open("soft0")?);
    let namesakes = [(); 64].map(|()| other.mlx5().unwrap().alloc_pd().unwrap().0);
    let refusals = namesakes.each_ref().map(|namesake| victim.move_qp(namesake, QpState::Reset));
    assert_eq!(near.qp.query()?.state, QpState::ReadyToSend);
    assert!(
        refusals.into_iter().all(|refusal| refusal.unwrap_err().to_string().contains("another open device"))
    );
    let (domain, _) = other.mlx5().unwrap().alloc_pd()?;
    let foreign =
        mlx5::SharedReceiveQueue::new(near.device.mlx5().unwrap(), &Arc::new(domain), &Default::default());
    assert!(foreign.unwrap_err().to_string().contains("another open device"));
    Ok(())
}

/// Dropping a queue pair frees the buffers of earlier ones. Unwinding from there would skip its own retirement.
#[test]
fn a_panic_in_the_owner_of_device_memory_does_not_hand_old_entries_to_a_new_queue_pair() -> Result<()> {
    struct Panics;
    impl Drop for Panics {
        fn drop(&mut self) {
            panic!("on purpose");
        }
    }
    let (_, device) = NullDevice::open();
    let (mut cq, options) = (device.completion_queue(1024)?, QpOptions::new());
    let mut device_side = CqWriter::new(&mut cq);
    let mut srq = device.shared_receive_queue(&cq, &SrqOptions::new().depth(2))?;
    let first = device.queue_pair(&cq, &options.clone().shared_receives(srq.handle().clone()))?;
    let mut second = device.queue_pair(&cq, &options)?;
    srq.post_receive(0, ())?;
    srq.post_receive(0, device_memory(&device, 0, Panics)?)?;
    device_side.complete(Opcode::Received, 0, 0);
    drop((srq, first));
    assert!(cq.poll().is_some());
    second.post_receive(1, ())?;
    device_side.complete(Opcode::Received, 0x100, 0);
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(second)));

    let mut successors = [device.queue_pair(&cq, &options)?, device.queue_pair(&cq, &options)?];
    successors.iter_mut().try_for_each(|qp| qp.post_receive(2, ()))?;
    assert_eq!(cq.poll().map(|done| done.id()), None);
    Ok(())
}

/// A key's low byte comes round after 256 binds, and a completion can wait in its queue for longer than that.
#[test]
fn an_invalidation_that_was_never_polled_does_not_close_a_much_later_bind() -> Result<()> {
    let (_, device) = NullDevice::open();
    let (mut sends, mut receives) = (device.completion_queue(128)?, device.completion_queue(128)?);
    let options = QpOptions::new().windows(true).receive_cq(receives.handle().clone());
    let (mut qp, mut window) = (connected(&device, &sends, &options)?, device.window()?);
    let (mut send_side, mut receive_side) = (CqWriter::new(&mut sends), CqWriter::new(&mut receives));
    let stale_key = qp.post_bind(None, &mut window, device.alloc(8)?, Access::WRITE)?.rkey();
    qp.post_receive(0, ())?;
    let op_own = Opcode::ReceivedWithInvalidate.code() << 4;
    receive_side.write(&Cqe { op_own, immediate: stale_key.into(), ..Cqe::default() });

    // A bind takes three blocks, and an invalidation two.
    let refused = (3..).step_by(5).take(256).find_map(|invalidation| {
        qp.post_invalidate(0, &mut window).unwrap();
        send_side.complete(Opcode::Request, 0, invalidation);
        assert!(sends.poll().is_some());
        let buffer: Buffer = window.release().unwrap();
        let refused = qp.post_bind(None, &mut window, buffer, Access::WRITE).err();
        assert!(refused.is_some() || window.rkey() != stale_key, "the old completion would close this bind");
        refused
    });
    let refused = refused.unwrap();
    assert!(refused.to_string().contains("poll"), "{refused}");
    assert_eq!(receives.poll().and_then(|done| done.invalidated_key()), Some(stale_key));
    qp.post_bind(None, &mut window, refused.into_payload(), Access::WRITE)?;
    assert!(window.is_open());
    Ok(())
}

/// While a window is free its low byte is 0 or its last, and a peer may be able to invalidate that key before the
/// next bind has run.
#[test]
fn a_bind_never_has_the_key_of_the_free_window() -> Result<()> {
    let (mut owner, _peer) = Side::pair(&QpOptions::new().windows(true))?;
    let (mut window, mut buffer) = (owner.device.window()?, owner.device.alloc(8)?);
    for _ in 0..600 {
        let before = window.rkey();
        let key = owner.qp.post_bind(None, &mut window, buffer, Access::WRITE)?.rkey();
        assert!(key != before && key as u8 != 0, "{key:#x} after {before:#x}");
        owner.qp.post_invalidate(0, &mut window)?;
        let _ = owner.success()?;
        buffer = window.release().unwrap();
    }
    Ok(())
}
