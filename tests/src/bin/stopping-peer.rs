//! The other process of a test on `soft0`, which stops itself exactly in mid-copy: one page of its region faults,
//! and the handler raises `SIGSTOP`.
//!
//! `stopping-peer read|write|serve` swaps endpoints and regions through its standard streams, and then reads or
//! writes the other's region, or only serves. When its input ends, it prints its request's status and its region.

use std::io::{Read, Write, stdin, stdout};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering};

use bareverbs::{Access, Descriptor, Device, Endpoint, QpOptions, RemoteBuffer, Request};
use bareverbs_tests::soft::PATIENCE;

const BYTES: usize = 1 << 20;
/// The largest page size, and the offset of the page that faults.
const PAGE_BYTES: usize = 64 << 10;
const OWN: u8 = b'p';

static TRAP: AtomicPtr<libc::c_void> = AtomicPtr::new(ptr::null_mut());

fn protect(protection: i32) {
    // SAFETY: the page belongs to the region, which only the device touches meanwhile.
    unsafe { libc::mprotect(TRAP.load(Ordering::SeqCst), PAGE_BYTES, protection) };
}

extern "C" fn stop(_: i32) {
    protect(libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: both may be called in a handler.
    unsafe {
        libc::signal(libc::SIGSEGV, libc::SIG_DFL);
        libc::raise(libc::SIGSTOP);
    }
}

fn main() -> bareverbs::Result<()> {
    let device = Device::open("soft0")?;
    let mut cq = device.completion_queue(256)?;
    let mut qp = device.queue_pair(&cq, &QpOptions::new())?;
    let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the mapping is new, and is never unmapped.
    let region = unsafe {
        let start = libc::mmap(ptr::null_mut(), BYTES, protection, flags, -1, 0);
        assert_ne!(start, libc::MAP_FAILED);
        TRAP.store(start.add(PAGE_BYTES), Ordering::SeqCst);
        libc::signal(libc::SIGSEGV, stop as extern "C" fn(i32) as libc::sighandler_t);
        device.expose_foreign(
            NonNull::slice_from_raw_parts(NonNull::new_unchecked(start.cast()), BYTES),
            Access::all(),
        )?
    };
    let mut contents = vec![OWN; BYTES];
    region.write(0, &contents)?;
    protect(libc::PROT_NONE);

    qp.connect(&Endpoint::read_from(stdin())?)?;
    qp.endpoint().write_to(stdout())?;
    region.remote().write_to(stdout())?;
    let theirs = RemoteBuffer::read_from(stdin())?;
    let posted = match std::env::args().nth(1).as_deref() {
        Some("read") => Some(qp.post(Request::read(region.clone(), theirs))?),
        Some("write") => Some(qp.post(Request::write(region.clone(), theirs))?),
        _ => None,
    };
    let status = posted.map(|()| cq.wait(PATIENCE)).transpose()?.map(|done| done.status());
    stdin().read_to_end(&mut Vec::new())?;
    // This waits for the engine, and so for a copy that it is still in.
    qp.query()?;
    region.read(0, &mut contents)?;
    println!("{status:?}");
    Ok(stdout().write_all(&contents)?)
}
