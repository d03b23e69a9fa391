//! Memory that a worker on the target's host can map, and the handle that leads to it.
//!
//! The memory is a sealed memfd whose name holds a secret. A handle names a process and a descriptor, so any
//! peer can aim one at any file; the worker opens only a memfd whose name the sender knew.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, process};

use bareverbs::uverbs::Mapping;
use bareverbs::{Access, Device, ExposedBuffer};
use nix::fcntl::{FcntlArg, OFlag, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Result;
use crate::error::error;
use crate::names::new_secret;
use crate::wire::handshake::Secret;

const HANDLE_VERSION: u32 = 1;

#[derive(Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Handle {
    version: U32,
    process: U32,
    descriptor: U32,
    secret: Secret,
}

impl Handle {
    fn file_name(&self) -> String {
        format!("bareverbs-rdmo-{:032x}", u128::from_be_bytes(self.secret))
    }
}

/// Exposed memory that is [registered](crate::Target::mr_register_mappable) with a memory handle.
///
/// A worker of the same user on the same host maps it, and copies into it without the device. Any other worker
/// reaches it by RDMA, like any region.
pub struct MappableBuffer {
    buffer: ExposedBuffer,
    file: File,
    secret: Secret,
}

impl MappableBuffer {
    /// Allocates `len` zeroed bytes, and exposes them on `device` for reading and writing.
    pub fn new(device: &Device, len: usize) -> Result<Self> {
        let secret = new_secret()?;
        let name =
            Handle { version: U32::ZERO, process: U32::ZERO, descriptor: U32::ZERO, secret }.file_name();
        let create = || -> io::Result<_> {
            let file = File::from(memfd_create(&*name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?);
            file.set_len(len as u64)?;
            fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL))?;
            Ok((Mapping::shared(file.as_fd(), 0, len)?, file))
        };
        let (mapping, file) = create()
            .map_err(|cause| error!(System, "cannot allocate {len} bytes of shared memory: {cause}"))?;
        Ok(Self { buffer: device.expose_mapping(mapping, Access::READ | Access::WRITE)?, file, secret })
    }

    /// The memory.
    pub fn buffer(&self) -> &ExposedBuffer {
        &self.buffer
    }

    pub(crate) fn memory_handle(&self) -> Vec<u8> {
        let (process, descriptor) = (process::id().into(), self.file.as_raw_fd().cast_unsigned().into());
        Handle { version: HANDLE_VERSION.into(), process, descriptor, secret: self.secret }
            .as_bytes()
            .to_vec()
    }
}

impl std::fmt::Debug for MappableBuffer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("MappableBuffer").field(&self.buffer).finish()
    }
}

/// A target's [`MappableBuffer`] in the worker, who stands in for the device: it only copies and uses atomics.
pub(crate) struct Mapped(Mapping);

impl Mapped {
    /// Maps the first `len` bytes of what `handle` leads to, if this process can and may.
    pub(crate) fn import(handle: &[u8], len: u64) -> Option<Self> {
        let handle =
            Handle::read_from_bytes(handle).ok().filter(|handle| handle.version == HANDLE_VERSION)?;
        // O_PATH pins the file without opening it, so that a device or a pipe notices nothing.
        let path = format!("/proc/{}/fd/{}", handle.process, handle.descriptor);
        let pinned = File::options().read(true).custom_flags(OFlag::O_PATH.bits()).open(path).ok()?;
        let path = format!("/proc/self/fd/{}", pinned.as_raw_fd());
        if fs::read_link(&path).ok()?.to_str()? != format!("/memfd:{} (deleted)", handle.file_name()) {
            return None;
        }
        let file = File::options().read(true).write(true).open(path).ok()?;
        // A file that could shrink would let its owner kill the worker with SIGBUS.
        let seals = SealFlag::from_bits_truncate(fcntl(&file, FcntlArg::F_GET_SEALS).ok()?);
        if !seals.contains(SealFlag::F_SEAL_SHRINK) || file.metadata().ok()?.len() < len {
            return None;
        }
        Mapping::shared(file.as_fd(), 0, len.try_into().ok()?).ok().map(Self)
    }

    /// # Panics
    /// If the range lies outside the mapping.
    #[inline]
    pub(crate) fn write(&self, offset: usize, data: &[u8]) {
        assert!(data.len() <= self.0.size().saturating_sub(offset));
        // SAFETY: the range is mapped, and no reference leads into it.
        unsafe { self.0.at(offset).as_ptr().copy_from_nonoverlapping(data.as_ptr(), data.len()) };
    }

    pub(crate) fn load(&self, offset: usize) -> u64 {
        u64::from_le(self.word(offset).load(Ordering::Acquire))
    }

    /// Stores a word whole, and after all earlier writes.
    pub(crate) fn store(&self, offset: usize, value: u64) {
        self.word(offset).store(value.to_le(), Ordering::Release);
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8) && self.0.size().saturating_sub(offset) >= 8);
        // SAFETY: the word is aligned and mapped for as long as `self` lives.
        unsafe { self.0.at(offset).cast().as_ref() }
    }
}
