//! The library counts room, so that no queue can be wedged or overrun.

use bareverbs::{Access, BufferList, ErrorKind, QpOptions, Refusal, Request, Result};
use bareverbs_softnic::SoftOptions;
use bareverbs_tests::soft::{PATIENCE, Side};

#[test]
fn three_mistakes_give_three_errors_and_the_queue_stays_usable() -> Result<()> {
    let (mut near, far) = Side::pair(&QpOptions::new().send_depth(4).send_segments(2).inline_bytes(28))?;
    let region = far.device.expose(64, Access::WRITE)?;
    let list: BufferList = (0..3).map(|_| near.device.alloc(8)).collect::<Result<_>>()?;

    let too_many = near.qp.post(Request::write(list, region.remote())).unwrap_err();
    assert!(matches!(too_many.refusal(), Refusal::TooManySegments { given: 3, limit: 2, .. }));
    assert_eq!(too_many.into_payload().count(), 3);
    let too_long = near.qp.post(Request::write(&[0; 29], region.remote())).unwrap_err();
    assert!(matches!(too_long.refusal(), Refusal::InlineTooLong { given: 29, limit: 28, .. }));
    assert!(too_long.to_string().contains("29") && too_long.to_string().contains("28"));
    (0..4).try_for_each(|id| near.qp.post(Request::write(b"x", region.remote()).id(id)))?;
    let full = near.qp.post(Request::write(near.patterned(8, 0)?, region.remote())).unwrap_err();
    assert!(matches!(full.refusal(), Refusal::Full { depth: 4, .. }));

    assert_eq!(near.success()?.id(), 0);
    near.qp.post(Request::write(full.into_payload(), region.remote()).id(4))?;
    for id in 1..=4 {
        assert_eq!(near.success()?.id(), id);
    }
    Ok(())
}

#[test]
fn unsignalled_requests_cannot_wedge_the_queue() -> Result<()> {
    for depth in [1, 2, 7, 16] {
        let (mut near, far) = Side::pair(&QpOptions::new().send_depth(depth))?;
        let (region, count) = (far.device.expose(8, Access::WRITE)?, 10 * u64::from(depth));
        let mut reported = 0;
        for value in 1..=count {
            while near.qp.post(Request::write(&value.to_ne_bytes(), region.remote()).unsignalled()).is_err() {
                let _ = near.success()?;
                reported += 1;
            }
        }
        let _ = near.success()?;
        assert_eq!((region.word(0)?.load(std::sync::atomic::Ordering::Acquire), reported), (count, 9));
    }
    Ok(())
}

#[test]
fn a_later_completion_returns_the_buffers_of_unsignalled_requests_in_order() -> Result<()> {
    let (mut near, far) = Side::pair(&QpOptions::new())?;
    let region = far.device.expose(8, Access::WRITE)?;
    let buffer = near.device.alloc(8)?;
    let mut batch = near.qp.batch();
    batch.post(Request::write(b"inline", region.remote()).id(1).unsignalled())?;
    batch.post(Request::write(buffer, region.remote()).id(2).unsignalled())?;
    batch.post(Request::write((), region.remote()).id(3))?;
    drop(batch);
    let mut covered = near.success()?;
    assert_eq!((covered.id(), covered.take_buffer().is_some()), (2, true));
    assert_eq!((near.success()?.id(), near.qp.send_room()), (3, 128));
    Ok(())
}

#[test]
fn a_completion_queue_refuses_more_work_than_it_holds() -> Result<()> {
    let device = Side::new(SoftOptions::new(), &QpOptions::new())?.device;
    let mut cq = device.completion_queue(16)?;
    let eight = QpOptions::new().send_depth(8).receive_depth(0);
    let mut qps = [device.queue_pair(&cq, &eight)?, device.queue_pair(&cq, &eight)?];
    let refusal = device.queue_pair(&cq, &eight).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Exhausted);
    assert!(refusal.to_string().contains("room for 8 completions, and 0 of 16"), "{refusal}");

    let region = device.expose(8, Access::WRITE)?;
    for qp in &mut qps {
        qp.connect(&qp.endpoint())?;
        while qp.post(Request::write(b"x", region.remote())).is_ok() {}
    }
    (0..16).try_for_each(|_| cq.wait(PATIENCE)?.check())?;
    assert!(cq.poll().is_none());
    drop(qps);
    device.queue_pair(&cq, &eight.send_depth(16)).map(drop)
}

#[test]
fn requests_that_would_fail_the_connection_are_refused_first() -> Result<()> {
    let mut side = Side::new(SoftOptions::new(), &QpOptions::new())?;
    let region = side.device.expose(16, Access::all())?;
    assert!(matches!(side.qp.post(Request::send(())).unwrap_err().refusal(), Refusal::NotReady { .. }));
    side.qp.connect(&side.qp.endpoint())?;
    let too_long = side.qp.post(Request::write(&[0; 17], region.remote())).unwrap_err();
    assert!(matches!(too_long.refusal(), Refusal::RemoteTooShort { given: 17, limit: 16, .. }));
    let misaligned =
        side.qp.post(Request::fetch_add(side.device.alloc(8)?, region.remote().slice(4, 8)?, 1)).unwrap_err();
    assert!(matches!(misaligned.refusal(), Refusal::BadAtomic { .. }));
    let shared = BufferList::from_iter([side.device.alloc(8)?.freeze()]);
    assert_eq!(side.qp.post_receive(0, shared).unwrap_err().refusal(), Refusal::ReadOnly);
    Ok(())
}
