//! The data path does not allocate.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use bareverbs::mlx5::cqe::Opcode;
use bareverbs::{Access, BufferList, Gather, QpOptions, Request, Result};
use bareverbs_tests::null::{CqWriter, NullDevice};
use bareverbs_tests::soft::{PATIENCE, Side};

thread_local! {
    static CALLS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.set(CALLS.get() + 1);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        CALLS.set(CALLS.get() + 1);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocator_calls(work: impl FnOnce() -> Result<()>) -> Result<usize> {
    let before = CALLS.get();
    work()?;
    Ok(CALLS.get() - before)
}

#[test]
fn posting_and_polling_never_call_the_allocator() -> Result<()> {
    let (_, device) = NullDevice::open();
    let mut cq = device.completion_queue(16)?;
    let mut qp = device.queue_pair(&cq, &QpOptions::new().send_depth(8).receive_depth(8).send_segments(2))?;
    qp.connect(&qp.endpoint())?;
    let (mut device_side, pool, remote) =
        (CqWriter::new(&mut cq), device.pool(4, 8)?, device.expose(64, Access::all())?.remote());
    let mut list = Some(BufferList::from_iter([device.alloc(8)?, device.alloc(8)?]));
    assert!(allocator_calls(|| device.alloc(8).map(drop))? > 0, "the counter must see allocations");

    let rounds = || {
        for round in 0..1000 {
            qp.post_receive(0, pool.take().unwrap())?;
            qp.post(Request::send(Gather(&[&[1; 30], &[2; 30]])).unsignalled())?;
            qp.post(Request::read(pool.take().unwrap(), remote).unsignalled())?;
            let mut batch = qp.batch();
            batch.post(Request::write(list.take().unwrap(), remote).unsignalled())?;
            batch.post(Request::fetch_add(pool.take().unwrap(), remote, 1))?;
            drop(batch);
            assert!(qp.post(Request::send(&[0; 500])).is_err());
            device_side.complete(Opcode::Received, 0, round);
            device_side.complete(Opcode::Request, 0, 5 * round + 4);
            while let Some(mut done) = cq.poll() {
                list = list.take().or(done.take());
            }
        }
        Ok(())
    };
    assert_eq!(allocator_calls(rounds)?, 0);
    Ok(())
}

#[test]
fn nor_does_soft0_once_it_is_warm() -> Result<()> {
    let (mut near, mut far) = Side::pair(&QpOptions::new())?;
    let pool = far.device.pool(1, 8)?;
    let mut round = || {
        far.qp.post_receive(0, pool.take().unwrap())?;
        near.qp.post(Request::send(b"warm"))?;
        near.cq.spin(PATIENCE)?.check().and(far.cq.spin(PATIENCE)?.check())
    };
    (0..10).try_for_each(|_| round())?;
    // Other tests share the engine, and this thread may do some of their work, so one quiet stretch must do.
    let stretches: Result<Vec<_>> =
        (0..100).map(|_| allocator_calls(|| (0..100).try_for_each(|_| round()))).collect();
    assert_eq!(stretches?.into_iter().min(), Some(0));
    Ok(())
}
