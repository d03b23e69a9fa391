//! The kinds of memory, and what can be done with them off the wire.

use bareverbs::{
    Access, Buffer, BufferList, Device, QpOptions, Refusal, Request, Result, SharedBuffer, Status,
};
use bareverbs_tests::null::NullDevice;
use bareverbs_tests::soft::{PATIENCE, Side, pattern};

#[test]
fn a_vector_is_registered_in_place_and_comes_back() -> Result<()> {
    let (device, mut bytes) = (Device::open("soft0")?, pattern(100, 1));
    let address = bytes.as_ptr() as u64;
    let mut first = device.register(&mut bytes)?;
    let second = first.split_off(40)?;
    assert_eq!((first.address(), second.address(), bytes.len()), (address, address + 40, 0));
    let first = first.into_vec().expect_err("the second part still lives");
    drop(second);
    assert_eq!(first.into_vec().unwrap(), pattern(100, 1));
    Ok(())
}

#[test]
fn one_allocation_serves_two_devices() -> Result<()> {
    let (mut near, mut far) = Side::pair(&QpOptions::new())?;
    let mut source = near.patterned(128, 2)?;
    let mut target = source.split_off(64)?;
    target.move_to(&far.device)?;
    far.qp.post_receive(0, target)?;
    near.qp.post(Request::send(source))?;
    assert_eq!(far.success()?.take_buffer().unwrap()[..], pattern(64, 2));

    let _ = near.success()?;
    near.qp.post(Request::send(far.device.alloc(8)?))?;
    assert_eq!(near.cq.wait(PATIENCE)?.status(), Status::LocalProtection);
    Ok(())
}

#[test]
fn a_local_buffer_has_no_remote_right() -> Result<()> {
    let (mut near, far) = Side::pair(&QpOptions::new())?;
    let private = far.patterned(8, 3)?;
    near.qp.post(Request::write(
        b"intruder",
        bareverbs::RemoteBuffer::new(private.address(), 8, private.lkey()),
    ))?;
    assert_eq!(near.cq.wait(PATIENCE)?.status(), Status::RemoteAccess);
    assert_eq!(private[..], pattern(8, 3));
    Ok(())
}

#[test]
fn a_pools_buffer_returns_whole_when_its_last_piece_is_dropped() -> Result<()> {
    let pool = Device::open("soft0")?.pool(1, 100)?;
    let mut first = pool.take().unwrap();
    let shared = first.split_off(10)?.freeze();
    let slice = shared.slice(5..)?;
    drop((first, shared));
    assert!(pool.take().is_none());
    drop(slice);
    assert_eq!(pool.take().map(|buffer| (buffer.len(), buffer.offset())), Some((100, 0)));
    Ok(())
}

#[test]
fn exposed_memory_is_copied_exactly_at_every_alignment() -> Result<()> {
    let region = Device::open("soft0")?.expose(48, Access::READ)?;
    for (offset, len) in (0..16).flat_map(|offset| (0..=32).map(move |len| (offset, len))) {
        let (mut expected, mut whole, mut part) = ([0; 48], [1; 48], vec![1; len]);
        region.write(0, &expected)?;
        region.write(offset, &pattern(len, 4))?;
        expected[offset..offset + len].copy_from_slice(&pattern(len, 4));
        region.read(0, &mut whole)?;
        region.read(offset, &mut part)?;
        assert_eq!((whole, part), (expected, pattern(len, 4)));
    }
    assert!(
        region.write(41, &[0; 8]).is_err()
            && region.read(usize::MAX, &mut [0]).is_err()
            && region.word(4).is_err()
    );
    Ok(())
}

#[test]
fn a_list_gives_each_buffer_back_as_what_it_was() -> Result<()> {
    let (device, mut list) = (Device::open("soft0")?, BufferList::new());
    list.push(device.alloc(3)?);
    list.push(device.alloc(5)?.freeze());
    assert_eq!((list.total_len(), list.get::<Buffer>(0).map(|buffer| buffer.len())), (8, Some(3)));
    let last = list.pop().unwrap().downcast::<Buffer>().expect_err("a shared buffer must stay shared");
    assert_eq!((last.downcast::<SharedBuffer>().unwrap().len(), list.total_len()), (5, 3));
    Ok(())
}

#[test]
fn impossible_sizes_are_errors() -> Result<()> {
    let (_, device) = NullDevice::open();
    assert!(
        device.alloc(0).is_err()
            && device.alloc(usize::MAX).is_err()
            && device.register(&mut Vec::new()).is_err()
    );
    assert!(
        device.pool(0, 8).is_err() && device.pool(8, 0).is_err() && device.pool(1 << 20, usize::MAX).is_err()
    );
    let mut buffer = device.alloc(8)?;
    assert!(
        buffer.select(4..9).is_err() && buffer.select(..=usize::MAX).is_err() && buffer.split_off(9).is_err()
    );

    // Bit 31 of a length would turn the segment into inline data. The null device touches none of this memory.
    let mut qp = device.queue_pair(&device.completion_queue(256)?, &QpOptions::new())?;
    assert!(matches!(
        qp.post_receive(0, device.alloc(1 << 31)?).unwrap_err().refusal(),
        Refusal::TooLong { .. }
    ));
    Ok(())
}
