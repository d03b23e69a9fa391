//! Batches, whose fast path ends at each ring's end, at a long WQE and at a refusal.

use bareverbs::{QpOptions, Refusal, Request, Result};
use bareverbs_tests::soft::{Side, pattern};

const DEPTH: u32 = 24;

/// It goes on until the 16-bit counter of blocks has wrapped.
#[test]
fn batches_of_every_length_keep_their_order_across_both_rings_ends() -> Result<()> {
    let (mut near, mut far) =
        Side::pair(&QpOptions::new().send_depth(DEPTH).receive_depth(DEPTH).inline_bytes(100))?;
    let pool = far.device.pool(DEPTH as usize, 100)?;
    let message = |id: u64| pattern(if id.is_multiple_of(37) { 100 } else { 8 }, id);
    let mut first = 0;
    for count in (1..=DEPTH).cycle().take(5400) {
        let ids = first..first + u64::from(count);
        first = ids.end;
        while let Some(buffer) = pool.take() {
            far.qp.post_receive(0, buffer)?;
        }
        let mut batch = near.qp.batch();
        for (id, room) in ids.clone().zip((0..DEPTH).rev()) {
            if id.is_multiple_of(11) {
                let refused = batch.post(Request::send(&[0; 1000])).unwrap_err();
                assert!(matches!(refused.refusal(), Refusal::InlineTooLong { .. }));
            }
            batch.post(Request::send(&message(id)[..]).id(id))?;
            assert_eq!(batch.room(), room);
        }
        drop(batch);
        for id in ids {
            let mut received = far.success()?;
            assert_eq!(received.take_buffer().unwrap()[..received.received_len()], message(id));
            assert_eq!(near.success()?.id(), id);
        }
    }
    assert!(first > u16::MAX.into() && near.cq.poll().is_none());
    Ok(())
}

#[test]
fn a_forgotten_batch_leaves_the_queue_in_order() -> Result<()> {
    let (mut near, mut far) = Side::pair(&QpOptions::new().send_depth(DEPTH))?;
    far.qp.post_receive(0, ())?;
    near.qp.post(Request::send(()).id(1))?;
    assert_eq!(near.success()?.id(), 1);

    let mut batch = near.qp.batch();
    batch.post(Request::send(b"never").id(2))?;
    std::mem::forget(batch);

    far.qp.post_receive(0, ())?;
    near.qp.post(Request::send(()).id(3))?;
    assert_eq!((near.success()?.id(), near.qp.send_room()), (3, DEPTH));
    assert!(near.qp.reset(&mut near.cq)?.is_empty());
    Ok(())
}
