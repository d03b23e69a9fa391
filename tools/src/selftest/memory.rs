//! The kinds of memory: each is registered, filled by the device, and read back by it.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};
use bareverbs::uverbs::{huge_page_size, page_size};
use bareverbs::{
    Access, Descriptor, Device, DeviceBuffer, ErrorKind, ExposedBuffer, MemoryOptions, Operation, Pages,
    RemoteBuffer, Request,
};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::libc;
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::selftest::support::*;

pub const CASES: &[Case] =
    cases![relaxed_ordering, transparent_huge_pages, huge_pages, numa_node, on_demand, dma_buf];

const LEN: usize = 70_000;

/// Writes to `remote` and reads it back. Returns the bytes.
fn round_trip(device: &Device, remote: RemoteBuffer) -> Result<Vec<u8>> {
    let ((mut a, mut b), data) = (Side::pair(device)?, pattern(4, remote.len() as usize));
    a.qp.post(Request::write(filled(device, &data)?, remote).id(1))?;
    drop(a.cq.success(1, Operation::Write)?);
    settle(&mut a, &mut b)?;
    a.qp.post(Request::read(device.alloc(data.len())?, remote).id(2))?;
    same_bytes("what was read back", &returned(a.cq.success(2, Operation::Read)?)?, &data)?;
    Ok(data)
}

/// Skips the case if the failure is of the kind that means `lack`.
fn exercised(device: &Device, options: &MemoryOptions, lack: Option<ErrorKind>) -> Result<ExposedBuffer> {
    let memory = device.expose_with(LEN, Access::READ | Access::WRITE, options);
    if let Err(error) = &memory {
        require(Some(error.kind()) != lack, error)?;
    }
    let memory = memory?;
    let data = round_trip(device, memory.remote())?;
    same_bytes("the memory", &contents(&memory)?, &data)?;
    Ok(memory)
}

/// What the kernel says of the mapping that holds `address`, in one of the files that have a paragraph for each.
fn mapping_facts(file: &str, address: u64) -> Result<String> {
    let text = std::fs::read_to_string(format!("/proc/self/{file}"))?;
    let start_of = |line: &str| u64::from_str_radix(line.split(['-', ' ']).next()?, 16).ok();
    let first = text.lines().filter_map(start_of).filter(|&start| start <= address).max();
    let mut lines = text.lines().skip_while(|line| start_of(line) != first);
    Ok(lines
        .next()
        .into_iter()
        .chain(lines.take_while(|line| start_of(line).is_none()))
        .collect::<Vec<_>>()
        .join("\n"))
}

fn relaxed_ordering(device: &Device) -> Outcome {
    let memory = exercised(device, &MemoryOptions::new().relaxed_ordering(true), None)?;
    let told = RemoteBuffer::from_text(&memory.slice(8..)?.remote().to_text())?;
    ensure!(told.slice(8, 8)?.is_relaxed(), "the descriptor does not say that the memory is relaxed");
    ensure!(!device.expose(8, Access::WRITE)?.remote().is_relaxed(), "relaxed ordering is the default");
    Ok(())
}

fn transparent_huge_pages(device: &Device) -> Outcome {
    let memory = exercised(device, &MemoryOptions::new().pages(Pages::Transparent), None)?;
    equal("its offset in a huge page", memory.address() % (2 << 20), 0)
}

fn huge_pages(device: &Device) -> Outcome {
    require(huge_page_size().is_ok(), "the kernel has no huge pages")?;
    let memory = exercised(device, &MemoryOptions::new().pages(Pages::Huge), Some(ErrorKind::Exhausted))?;
    let facts = mapping_facts("smaps", memory.address())?;
    ensure!(facts.split_whitespace().any(|flag| flag == "ht"), "the mapping is not of huge pages:\n{facts}");
    Ok(())
}

fn numa_node(device: &Device) -> Outcome {
    require(std::fs::exists("/proc/self/numa_maps")?, "the kernel has no NUMA")?;
    let node = device.info().numa_node().unwrap_or(0);
    // A container's filter of system calls answers with `EPERM`.
    let memory = exercised(device, &MemoryOptions::new().numa_node(node), Some(ErrorKind::System))?;
    let facts = mapping_facts("numa_maps", memory.address())?;
    ensure!(facts.contains(&format!("prefer:{node} ")), "the mapping has no policy for node {node}: {facts}");
    ensure!(device.alloc_with(1, &MemoryOptions::new().numa_node(1000)).is_err(), "there is a node 1000");
    Ok(())
}

fn on_demand(device: &Device) -> Outcome {
    exercised(device, &MemoryOptions::new().on_demand(true), Some(ErrorKind::Unsupported)).map(drop)
}

/// Registers `len` bytes of a new file, from 100 bytes into its second page, at an IOVA where the CPU has nothing.
pub fn device_memory(
    device: &Device,
    len: usize,
) -> Result<(DeviceBuffer, impl Fn() -> Result<Vec<u8>> + use<>)> {
    let (offset, file) =
        (page_size() as u64 + 100, File::from(memfd_create("dma-buf", MFdFlags::MFD_ALLOW_SEALING)?));
    let size = (offset + len as u64).next_multiple_of(page_size() as u64);
    file.set_len(size)?;
    // `soft0` takes the file itself.
    let fd = if device.info().node().is_none() { file.try_clone()?.into() } else { export(&file, size)? };
    let memory = device.register_dma_buf(fd.as_fd(), offset, len, 100, Access::READ | Access::WRITE, ());
    require(
        !memory.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported),
        "the device has no dma-buf",
    )?;
    let contents = move || {
        let mut bytes = vec![0; len];
        file.read_exact_at(&mut bytes, offset)?;
        Ok(bytes)
    };
    Ok((memory?, contents))
}

/// Makes a dma-buf of a file, through the kernel's `udmabuf`.
fn export(file: &File, size: u64) -> Result<OwnedFd> {
    /// `struct udmabuf_create`
    #[repr(C)]
    struct Create {
        memfd: i32,
        flags: u32,
        offset: u64,
        size: u64,
    }
    const CREATE: u32 = 0x4018_7542;
    let exporter = File::options().write(true).open("/dev/udmabuf");
    require(exporter.is_ok(), "/dev/udmabuf cannot be opened, so there is no dma-buf to try")?;
    fcntl(file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
    let (exporter, request) = (exporter?, Create { memfd: file.as_raw_fd(), flags: 0, offset: 0, size });
    // SAFETY: the request is the structure that this ioctl reads.
    let fd = nix::errno::Errno::result(unsafe { libc::ioctl(exporter.as_raw_fd(), CREATE as _, &request) })?;
    // SAFETY: the descriptor is new.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

fn dma_buf(device: &Device) -> Outcome {
    let (memory, contents) = device_memory(device, LEN)?;
    equal("its address", memory.remote().address(), 100)?;
    let data = round_trip(device, memory.remote())?;
    same_bytes("the file", &contents()?, &data)?;

    let (mut a, mut b) = Side::pair(device)?;
    b.qp.post_receive(1, device.alloc(5000)?)?;
    a.qp.post(Request::send(memory.slice(7..5007)?).id(2))?;
    ensure!(
        a.cq.success(2, Operation::Send)?.take::<DeviceBuffer>().is_some(),
        "the buffer did not come back"
    );
    same_bytes("what was sent from it", &returned(b.cq.success(1, Operation::Receive)?)?, &data[7..5007])
}
