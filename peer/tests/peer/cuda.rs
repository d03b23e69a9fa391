//! The CUDA executor, against the stand-in driver.

#[path = "../../examples/cuda_stream.rs"]
#[expect(dead_code, reason = "its `main` wants the real driver")]
mod example;

use std::sync::atomic::Ordering;
use std::time::Duration;

use bareverbs::DoorbellMode;
use bareverbs::ErrorKind::{InvalidInput, NotFound, System, TimedOut, Unsupported};
use bareverbs::uverbs::page_size;
use bareverbs::{Access, QpOptions, Request};
use bareverbs_peer::cuda::Gpu;
use bareverbs_peer::*;
use bareverbs_tests::null::NullDevice;

use crate::rig::*;
use crate::stand_in::{self, DEVICE_BIT, EVERYTHING, HOST_REGISTER, plug_in, state};
use crate::streams::{connected, soft0};

fn open(ordinal: u32) -> bareverbs::Result<Gpu> {
    // SAFETY: the stand-in behaves like the driver.
    unsafe { Gpu::open_with(ordinal, stand_in::find) }
}

pub fn gpu_with(attributes: &[i32]) -> (Gpu, u32) {
    let ordinal = plug_in(attributes);
    (open(ordinal).unwrap(), ordinal)
}

/// The device pointer of a descriptor's target.
fn pointer(op: &Op) -> u64 {
    let (_, id, offset, _) = numbers(op);
    id + offset as u64
}

#[test]
fn a_send_and_a_wait_become_one_batch_in_which_every_write_is_fenced() {
    for attributes in [EVERYTHING, &[HOST_REGISTER]] {
        let (device, (gpu, ordinal)) = (soft0(), gpu_with(attributes));
        let ([mut a, mut b], mut executor) = (connected(&device, gpu.peer()), gpu.executor().unwrap());
        b.qp.post_receive(1, device.alloc(8).unwrap()).unwrap();
        a.qp.post(Request::send(b"hello")).unwrap();
        let (mut sending, mut waiting, mut list) = (storage(), storage(), List::new(gpu.peer()));
        list.send(a.qp.commit(&mut sending).unwrap());
        list.wait(b.receives.peek(Position::NEXT, &mut waiting).unwrap());
        executor.submit(&mut list).unwrap();
        executor.synchronize(PATIENCE).unwrap();
        assert_eq!(&b.receives.poll().unwrap().take_buffer().unwrap()[..5], b"hello");

        let (register, word, entry) = (pointer(&sending[2]), numbers(&sending[2]).3, pointer(&waiting[0]));
        let mut expected = vec![(2, pointer(&sending[0]), 1u32.to_be().into(), 0)];
        if attributes == EVERYTHING {
            expected.extend([(5, register, word, 0), (1, entry, 0xfeff_ffff, 3 | 1 << 30)]);
        } else {
            expected.extend([(2, register, word & 0xffff_ffff, 0), (2, register + 4, word >> 32, 0)]);
            expected.push((1, entry, 0xd000_0000, 0));
        }
        expected.push((2, pointer(&waiting[1]), 0, 0));
        let batches = state(ordinal).batches.clone();
        // The last operation is the executor's own, which tells it that the batch has run.
        assert_eq!((batches.len(), batches[0].split_last().unwrap().1), (1, &expected[..]));
        assert_eq!(gpu.sees_remote_writes(), attributes == EVERYTHING);
    }
}

#[test]
fn long_lists_are_split_and_run_over_several_laps() {
    for attributes in [EVERYTHING, &[HOST_REGISTER]] {
        let (device, (gpu, ordinal)) = (soft0(), gpu_with(attributes));
        let ([mut a, mut b], mut executor) = (connected(&device, gpu.peer()), gpu.executor().unwrap());
        let mut list = List::new(gpu.peer());
        for first in (0..600).step_by(100) {
            for index in first..first + 100 {
                b.qp.post_receive(index, ()).unwrap();
                a.qp.post(Request::send_with_immediate((), index as u32)).unwrap();
                list.send(a.qp.commit(&mut storage()).unwrap());
                list.wait(b.receives.peek(Position::Absolute(index), &mut storage()).unwrap());
            }
            executor.submit(&mut list).unwrap();
            for index in first..first + 100 {
                assert_eq!(b.receives.wait(PATIENCE).unwrap().immediate(), Some(index as u32));
                a.sends.wait(PATIENCE).unwrap().check().unwrap();
            }
        }
        executor.synchronize(PATIENCE).unwrap();
        assert_eq!(state(ordinal).batches.len(), 12);
    }
}

#[test]
fn what_the_driver_refuses_can_be_rolled_back() {
    let (device, (gpu, ordinal)) = (soft0(), gpu_with(EVERYTHING));
    let ([mut a, mut b], mut executor) = (connected(&device, gpu.peer()), gpu.executor().unwrap());
    let mut list = List::new(gpu.peer());
    for id in 0..128 {
        b.qp.post_receive(id, ()).unwrap();
        a.qp.post(Request::send(()).id(id)).unwrap();
        list.send(a.qp.commit(&mut storage()).unwrap());
    }
    list.wait(b.receives.peek(Position::NEXT, &mut storage()).unwrap());
    state(ordinal).batch_limit = Some(1);
    let words = "only 126 of 129 steps were submitted: cannot queue stream memory operations: CUDA_ERROR_INVALID_VALUE";
    assert_refused(executor.submit(&mut list), InvalidInput, words);
    assert_eq!(ids(&a.qp.rollback_unsubmitted().unwrap()), [126, 127]);
    executor.synchronize(PATIENCE).unwrap();
    (0..126).for_each(|id| assert_eq!(b.receives.wait(PATIENCE).unwrap().id(), id));
    assert!(b.receives.poll().is_none());
}

#[test]
fn shared_pages_are_registered_once_and_unregistered_with_their_last_user() {
    let ((null, device), (gpu, ordinal)) = (NullDevice::open(), gpu_with(EVERYTHING));
    let cq = device.completion_queue(1024).unwrap();
    let queue_pair = || gpu.peer().queue_pair(&device, &cq, &QpOptions::new().doorbell(DoorbellMode::Shared));
    for _ in 0..2 {
        let (first, second) = (queue_pair().unwrap(), queue_pair().unwrap());
        let (registered, page) = (state(ordinal).registered.clone(), page_size() as u64);
        // Both are PORTABLE and DEVICEMAP, and the doorbell's is IOMEMORY.
        assert_eq!(registered, [(registered[0].0, page, 3), (null.log().uars[0] as u64, page, 7)]);
        drop(first);
        assert_eq!(state(ordinal).registered, registered);
        drop(second);
        assert_eq!(state(ordinal).registered, []);
    }
    state(ordinal).refuses_io_memory = true;
    assert_refused(
        queue_pair(),
        System,
        "CUDA_ERROR_NOT_PERMITTED (800); mapping an adapter's doorbell needs root",
    );
    assert_eq!(state(ordinal).registered, []);
}

#[test]
fn host_buffers_are_mapped_whole_or_within_a_mapping_and_the_applications_own_stay() {
    let (device, (gpu, ordinal), page) = (soft0(), gpu_with(EVERYTHING), page_size());
    let buffer = device.expose(2 * page, Access::empty()).unwrap();
    let first_page = gpu.map(&buffer.slice(8..16).unwrap()).unwrap();
    assert_eq!(first_page.device_pointer(), (buffer.address() + 8) ^ DEVICE_BIT);
    assert_refused(gpu.map(&buffer), InvalidInput, "some of its pages are mapped already");
    drop(first_page);
    let applications = (buffer.address(), 2 * page as u64, 2);
    state(ordinal).registered.push(applications);
    drop(gpu.map(&buffer).unwrap());
    assert_eq!(state(ordinal).registered, [applications]);
}

#[test]
fn a_stream_keeps_what_it_names_until_it_has_run() {
    let (device, (gpu, ordinal)) = (soft0(), gpu_with(EVERYTHING));
    let ([mut a, b], owner) = (connected(&device, gpu.peer()), gpu.executor().unwrap());
    // SAFETY: `owner` outlives it.
    let mut executor = unsafe { gpu.executor_on(owner.stream()) }.unwrap();
    let (gate, mut list) = (gpu.peer().flag().unwrap(), List::new(gpu.peer()));
    a.qp.post(Request::send(())).unwrap();
    list.wait_flag(&gate, 1);
    list.send(a.qp.commit(&mut storage()).unwrap());
    list.wait(a.sends.peek(Position::NEXT, &mut storage()).unwrap());
    executor.submit(&mut list).unwrap();
    drop((a, b, list, gpu));
    assert_refused(executor.synchronize(Duration::from_millis(5)), TimedOut, "still busy");
    gate.set(1);
    executor.synchronize(PATIENCE).unwrap();
    drop((executor, gate));
    assert_eq!(state(ordinal).streams, 1, "the caller's stream is not destroyed");
    drop(owner);
    let state = state(ordinal);
    assert_eq!((state.registered.len(), state.streams, state.retained), (0, 0, 0));
}

#[test]
fn what_is_missing_is_named() {
    let old = |name: &std::ffi::CStr| stand_in::find(name).filter(|_| name != c"cuStreamBatchMemOp_v2");
    // SAFETY: the stand-in behaves like the driver.
    assert_refused(unsafe { Gpu::open_with(0, old) }, Unsupported, "lacks \"cuStreamBatchMemOp_v2\"");
    assert_refused(open(u32::MAX), NotFound, "cannot find GPU 4294967295: CUDA_ERROR_INVALID_DEVICE");
    assert_refused(open(plug_in(&[])), Unsupported, "lacks HOST_REGISTER_SUPPORTED");
    // No machine has that GPU, whether or not it has a driver.
    let error = Gpu::open(u32::MAX).unwrap_err().to_string();
    assert!(error.contains("CUDA"), "{error}");

    let (device, (gpu, _)) = (NullDevice::open().1, gpu_with(&[HOST_REGISTER]));
    let (cq, shared) =
        (device.completion_queue(256).unwrap(), QpOptions::new().doorbell(DoorbellMode::Shared));
    assert_refused(gpu.peer().queue_pair(&device, &cq, &shared), Unsupported, "lacks STORE_64");
    let mut executor = gpu.executor().unwrap();
    assert_refused(
        executor.submit(&mut List::new(&PeerContext::cpu())),
        InvalidInput,
        "another peer (the CPU)",
    );
    // SAFETY: the stand-in's streams are of this type.
    unsafe { &*executor.stream().cast::<stand_in::Stream>() }.fault.store(719, Ordering::SeqCst);
    assert_refused(executor.synchronize(PATIENCE), System, "(719)");
}

#[test]
fn the_example_runs_kernel_send_wait_kernel() {
    example::run(&soft0(), &gpu_with(EVERYTHING).0).unwrap();
}
