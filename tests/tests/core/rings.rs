//! Counters that wrap, registers that are shared, and entries that a device thread writes.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;

use bareverbs::mlx5::cqe::Cqe;
use bareverbs::mlx5::uar::MAX_BLUEFLAME_REGISTERS;
use bareverbs::{Access, Device, QpOptions, QueuePair, Request, Result};
use bareverbs_softnic::SoftOptions;
use bareverbs_tests::null::{CqWriter, NullDevice};
use bareverbs_tests::soft::{PATIENCE, Side, pattern};

/// The library's 32-bit counters start 100 short of their wrap, and the device's 16-bit ones are run through.
#[test]
fn every_request_completes_once_and_in_order_across_each_wrap() -> Result<()> {
    const COUNT: u64 = 70_000;
    const LENGTHS: [usize; 5] = [8, 44, 45, 200, 109];
    let (mut near, mut far) =
        Side::pair(&QpOptions::new().send_depth(24).receive_depth(24).inline_bytes(200).psn(0xff_fff0))?;
    let pool = far.device.pool(24, 200)?;
    let message = |id: u64| pattern(LENGTHS[id as usize % LENGTHS.len()], id);
    let (mut posted, mut receives) = (0, 0);
    for id in 0..COUNT {
        while let Some(buffer) = pool.take() {
            far.qp.post_receive(receives, buffer)?;
            receives += 1;
        }
        while posted < COUNT && near.qp.post(Request::send(&message(posted)[..]).id(posted)).is_ok() {
            posted += 1;
        }
        let mut received = far.success()?;
        assert_eq!((near.success()?.id(), received.id()), (id, id));
        assert_eq!(received.take_buffer().unwrap()[..received.received_len()], message(id));
    }
    assert!(near.cq.poll().is_none() && far.cq.poll().is_none());
    assert_eq!(
        (near.qp.query()?.send_psn, far.qp.query()?.receive_psn),
        (COUNT as u32 - 0x10, COUNT as u32 - 0x10)
    );
    Ok(())
}

#[test]
fn sixty_four_queue_pairs_on_four_threads_never_share_a_blueflame_register() -> Result<()> {
    let Side { device, soft, qp, .. } = Side::new(SoftOptions::new(), &QpOptions::new())?;
    drop(qp);
    let make_lane = |_| {
        let cq = device.completion_queue(16 * 8)?;
        let qps = (0..16).map(|_| {
            device.queue_pair(&cq, &QpOptions::new().send_depth(4).receive_depth(4).inline_bytes(200))
        });
        Ok((qps.collect::<Result<Vec<_>>>()?, cq))
    };
    let lanes = (0..4).map(make_lane).collect::<Result<Vec<_>>>()?;
    let all = || lanes.iter().flat_map(|(qps, _)| qps);
    assert_eq!(all().filter(|qp| qp.has_blueflame()).count(), MAX_BLUEFLAME_REGISTERS);
    let numbers: Vec<_> = all().map(|qp| format!("{:#x}", qp.number())).collect();

    let exercise =
        |device: &Device, qps: &mut [QueuePair], cq: &mut bareverbs::CompletionQueue| -> Result<()> {
            let pool = device.pool(qps.len(), 200)?;
            qps.iter_mut().try_for_each(|qp| qp.connect(&qp.endpoint()))?;
            for round in 0..200 {
                let message = |number: u32| pattern(1 + round, u64::from(number) * 200 + round as u64);
                for qp in qps.iter_mut() {
                    qp.post_receive(0, pool.take().unwrap())?;
                    qp.post(Request::send(&message(qp.number())[..]))?;
                }
                for _ in 0..2 * qps.len() {
                    let mut done = cq.wait(PATIENCE)?.into_result()?;
                    if let Some(buffer) = done.take_buffer() {
                        assert_eq!(buffer[..done.received_len()], message(done.qp_number()));
                    }
                }
            }
            Ok(())
        };
    thread::scope(|scope| {
        let device = &device;
        let threads: Vec<_> = lanes
            .into_iter()
            .map(|(mut qps, mut cq)| scope.spawn(move || exercise(device, &mut qps, &mut cq)))
            .collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    // The device compares each BlueFlame copy with its ring, so an interleaved one would be reported.
    let ours = |violation: &String| numbers.iter().any(|number| violation.contains(number));
    assert_eq!(soft.violations().iter().map(ToString::to_string).find(ours), None);
    Ok(())
}

#[test]
fn a_blueflame_register_keeps_its_turn_for_its_next_owner() -> Result<()> {
    let (null, device) = NullDevice::open();
    let cq = device.completion_queue(256)?;
    for half in [0x800, 0x900, 0x800] {
        let mut qp = device.queue_pair(&cq, &QpOptions::new())?;
        qp.connect(&qp.endpoint())?;
        qp.post(Request::send(b"turn"))?;
        // SAFETY: the null device's UAR is ordinary memory, which `device` keeps mapped.
        let rung_for = unsafe { ((null.log().uars[1] + half + 4) as *const u32).read() };
        assert_eq!(u32::from_be(rung_for) >> 8, qp.number());
    }
    Ok(())
}

/// x86-64 cannot show a missing load barrier; `tests/portability` checks the one in the aarch64 code.
#[test]
fn no_field_of_an_entry_is_read_before_its_owner_bit() -> Result<()> {
    const COUNT: u32 = 300_000;
    let (_, device) = NullDevice::open();
    let mut cq = device.completion_queue(62)?;
    let mut device_side = CqWriter::new(&mut cq);
    // SAFETY: no queue pair uses this queue.
    let (ring, consumed) = (unsafe { cq.raw() }.unwrap(), AtomicU32::new(0));
    let entry = |index: u32| Cqe {
        len: index.into(),
        immediate: (!index).into(),
        flags_and_source: index.into(),
        ..Cqe::default()
    };
    let stale = thread::scope(|scope| {
        scope.spawn(|| {
            for index in 0..COUNT {
                while index - consumed.load(Ordering::Acquire) >= 63 {
                    thread::sleep(std::time::Duration::from_micros(1));
                }
                device_side.write(&entry(index));
            }
        });
        let is_stale = |&index: &u32| {
            let cqe = std::iter::repeat_with(|| ring.poll()).flatten().next().unwrap();
            consumed.store(index + 1, Ordering::Release);
            Cqe { op_own: 0, ..cqe } != entry(index)
        };
        (0..COUNT).filter(is_stale).count()
    });
    assert_eq!(stale, 0);
    Ok(())
}

#[test]
fn one_thread_posts_while_another_polls_and_a_third_replaces_queue_pairs() -> Result<()> {
    const COUNT: u64 = 20_000;
    let (Side { mut qp, mut cq, device, .. }, far) = Side::pair(&QpOptions::new().tag(1))?;
    let (region, pool, handle) =
        (far.device.expose(8, Access::WRITE)?, device.pool(256, 8)?, cq.handle().clone());
    let own_region = device.expose(8, Access::WRITE)?;
    thread::scope(|scope| {
        scope.spawn(|| {
            for id in 0..COUNT {
                while qp.send_room() == 0 {
                    thread::sleep(std::time::Duration::from_micros(50));
                }
                qp.post(Request::write(pool.take().unwrap(), region.remote()).id(id).signalled(id % 4 == 3))
                    .unwrap();
            }
        });
        scope.spawn(|| {
            let mut visitors = VecDeque::new();
            for tag in 2..100 {
                let mut visitor = device
                    .queue_pair(&handle, &QpOptions::new().send_depth(2).receive_depth(0).tag(tag))
                    .unwrap();
                visitor.connect(&visitor.endpoint()).unwrap();
                visitor.post(Request::write(device.alloc(8).unwrap(), own_region.remote()).id(tag)).unwrap();
                visitors.push_front(visitor);
                visitors.truncate(2);
            }
        });
        let mut next = 0;
        while next < COUNT {
            let mut done = cq.wait(PATIENCE)?.into_result()?;
            assert_eq!(
                (done.id(), done.take_buffer().is_some()),
                (if done.tag() == 1 { next } else { done.tag() }, true)
            );
            next += u64::from(done.tag() == 1);
        }
        Ok(())
    })
}
