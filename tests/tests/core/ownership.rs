//! No buffer is released while the device may use it, and every buffer is released in the end.

use std::time::Duration;

use bareverbs::mlx5::cqe::Opcode;
use bareverbs::{Access, ErrorKind, QpOptions, Request, Result, Status};
use bareverbs_tests::null::{CqWriter, NullDevice};
use bareverbs_tests::soft::{Side, pattern};

/// Stalls a read into a pool's only buffer, abandons it, and checks that whatever memory can be had afterwards
/// survives the read.
fn abandon_a_read(abandon: impl FnOnce(Side) -> Result<Option<Side>>) -> Result<usize> {
    const LEN: usize = 4096;
    let (mut near, far) = Side::pair(&QpOptions::new())?;
    let (device, soft) = (near.device.clone(), near.soft.clone());
    let (source, pool) = (far.device.expose_vec(&mut vec![0xee; LEN], Access::READ)?, device.pool(1, LEN)?);
    soft.set_stalled(true);
    near.qp.post(Request::read(pool.take().unwrap(), source.remote()))?;
    near.qp.post(Request::read(device.register(&mut vec![0; LEN])?, source.remote()))?;

    let near = abandon(near)?;
    let released = pool.available();
    let (mut reused, fresh) = (pool.take(), vec![vec![0x11u8; LEN]; 8]);
    reused.iter_mut().for_each(|buffer| buffer.fill(0x11));
    soft.set_stalled(false);
    // Both devices share one engine, whose loopback link carries this behind the reads.
    let (mut probe, _answerer) = Side::pair(&QpOptions::new())?;
    probe.qp.post(Request::write((), source.remote()))?;
    let _ = probe.success()?;
    assert!(
        fresh.iter().map(|bytes| &bytes[..]).chain(reused.as_deref()).flatten().all(|&byte| byte == 0x11)
    );
    if let Some(mut near) = near {
        assert!(near.success()?.take_buffer().unwrap().iter().all(|&byte| byte == 0xee));
    }
    Ok(released)
}

#[test]
fn a_timeout_releases_nothing() -> Result<()> {
    let time_out = |mut near: Side| {
        assert_eq!(near.cq.wait(Duration::from_millis(5)).unwrap_err().kind(), ErrorKind::TimedOut);
        Ok(Some(near))
    };
    assert_eq!(abandon_a_read(time_out)?, 0);
    Ok(())
}

#[test]
fn dropping_the_queue_pair_stops_the_device_before_it_releases() -> Result<()> {
    assert_eq!(abandon_a_read(|_| Ok(None))?, 1);
    Ok(())
}

#[test]
fn forgetting_the_queue_pair_leaks() -> Result<()> {
    let forget = |near: Side| {
        std::mem::forget(near.qp);
        Ok(None)
    };
    assert_eq!(abandon_a_read(forget)?, 0);
    Ok(())
}

#[test]
fn buffers_are_leaked_where_the_kernel_refuses_to_stop_the_queue_pair() -> Result<()> {
    let (null, device) = NullDevice::open();
    let (mut cq, pool) = (device.completion_queue(256)?, device.pool(1, 8)?);
    let mut qp = device.queue_pair(&cq, &QpOptions::new())?;
    qp.post_receive(0, pool.take().unwrap())?;
    null.log().refuses_changes = true;
    assert_eq!(qp.reset(&mut cq).unwrap_err().errno(), Some(libc::EIO));
    drop((qp, cq));
    assert_eq!(pool.available(), 0);
    Ok(())
}

#[test]
fn a_reset_returns_every_buffer_and_leaves_only_the_entries_of_others() -> Result<()> {
    let (mut near, mut far) = Side::pair(&QpOptions::new())?;
    let mut bystander = far.device.queue_pair(&far.cq, &QpOptions::new())?;
    bystander.connect(&bystander.endpoint())?;
    let region = far.device.expose(8, Access::WRITE)?;
    for id in 0..3 {
        far.qp.post_receive(id, far.device.alloc(8)?)?;
    }
    for id in 0..2 {
        bystander.post(Request::write(b"mine", region.remote()).id(100 + id))?;
        near.qp.post(Request::send(&pattern(8, id)[..]))?;
        let _ = near.success()?;
    }
    let mut returned = far.qp.reset(&mut far.cq)?;
    let outcomes: Vec<_> = returned.iter().map(|done| (done.id(), done.status())).collect();
    assert_eq!(outcomes, [(0, Status::Success), (1, Status::Success), (2, Status::Flushed)]);
    assert_eq!(returned[1].take_buffer().unwrap()[..], pattern(8, 1));
    assert!(returned[2].take_buffer().is_some());
    assert_eq!([far.success()?.id(), far.success()?.id()], [100, 101]);
    assert!(far.cq.poll().is_none());
    Ok(())
}

#[test]
fn a_purge_keeps_the_owner_bits_across_the_end_of_the_ring() -> Result<()> {
    let (_, device) = NullDevice::open();
    let mut cq = device.completion_queue(6)?;
    let (mut device_side, three) = (CqWriter::new(&mut cq), QpOptions::new().send_depth(0).receive_depth(3));
    let mut qps = [device.queue_pair(&cq, &three)?, device.queue_pair(&cq, &three)?];
    // Five entries a round move the start through every slot of the ring of eight.
    for round in 0..16 {
        for (index, id) in [(0, 0), (0, 1), (1, 0), (0, 2), (1, 1)] {
            qps[index].post_receive(id.into(), ())?;
            device_side.complete(
                Opcode::Received,
                (index as u32) << 8,
                if index == 0 { 3 * round + id } else { id },
            );
        }
        assert_eq!(qps[1].reset(&mut cq)?.len(), 2);
        assert_eq!(std::iter::from_fn(|| cq.poll()).map(|done| done.id()).collect::<Vec<_>>(), [0, 1, 2]);
    }
    Ok(())
}

#[test]
fn a_dropped_queue_pairs_entries_never_reach_its_successor() -> Result<()> {
    let (_, device) = NullDevice::open();
    let (mut cq, pool) = (device.completion_queue(512)?, device.pool(2, 8)?);
    let mut device_side = CqWriter::new(&mut cq);
    let mut first = device.queue_pair(&cq, &QpOptions::new())?;
    first.post_receive(1, pool.take().unwrap())?;
    device_side.complete(Opcode::Received, 0, 0);
    drop(first);

    let mut second = device.queue_pair(&cq, &QpOptions::new())?;
    second.post_receive(2, pool.take().unwrap())?;
    assert!(cq.poll().is_none());
    assert_eq!((pool.available(), second.receive_room()), (1, 127));
    Ok(())
}

#[test]
fn handles_can_be_dropped_in_any_order_and_leave_nothing() -> Result<()> {
    for order in 0..24 {
        let (mut near, _far) = Side::pair(&QpOptions::new())?;
        near.qp.post_receive(0, near.device.alloc(8)?)?;
        let buffer = near.device.alloc(8)?;
        let Side { qp, cq, device, soft } = near;
        let mut handles: Vec<Box<dyn std::any::Any>> =
            vec![Box::new(qp), Box::new(cq), Box::new(device), Box::new(buffer)];
        for index in [order % 4, order / 4 % 3, order / 12, 0] {
            handles.remove(index);
        }
        assert_eq!(soft.object_count(), 0, "order {order}");
    }
    Ok(())
}
