//! The seam between a provider and its device: the device file.

use std::any::Any;
use std::fmt::Debug;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::sync::Arc;

use crate::abi::ioctl::RDMA_VERBS_IOCTL;
use crate::{Error, Mapping, Result};

/// An open `/dev/infiniband/uverbsN`, or something that behaves like one.
///
/// # Safety
/// An implementation keeps the kernel's promises. It touches only the memory that a request names, stops
/// using it when the object is destroyed, hands out file descriptors that the caller may own, and reports a
/// completion only when it is done with that request's buffers.
pub unsafe trait DeviceFile: Any + Debug + Send + Sync {
    /// Runs one `RDMA_VERBS_IOCTL`. `request` is a header and its attributes, into which new handles and
    /// file descriptors are written.
    ///
    /// # Safety
    /// Every pointer in the request is valid for its length, and memory that the request hands to the device
    /// stays valid until the object that it creates has been destroyed.
    unsafe fn ioctl(&self, request: &mut [u8]) -> io::Result<()>;

    /// Maps the device pages that an earlier reply described.
    fn mmap(&self, offset: u64, len: usize) -> io::Result<Mapping>;

    /// As [`mmap`](Self::mmap), for pages that the kernel refuses to map for writing.
    fn mmap_read_only(&self, offset: u64, len: usize) -> io::Result<Mapping> {
        self.mmap(offset, len)
    }

    /// Allocates zeroed memory that is going to be registered. A software device returns memory that it can
    /// share with its peers.
    fn allocate(&self, len: usize) -> io::Result<Mapping> {
        Mapping::anonymous(len)
    }

    /// What must be told of activity on the queue with this object id and handle. Hardware needs nothing.
    fn attendant(&self, _object: u16, _handle: u32) -> Option<Arc<dyn Attendant>> {
        None
    }
}

/// Stands in for the silicon that watches one queue's doorbell.
pub trait Attendant: Debug + Send + Sync {
    /// The caller has stored `len` bytes, beginning with `first`, to the register mapped at `address`.
    fn doorbell(&self, address: usize, first: [u8; 8], len: usize);

    /// The caller found the completion queue empty, and lends its thread to the device.
    fn idle(&self);

    /// While a queue pair is watched, its doorbell may be rung by a plain store, of which nobody tells.
    fn watch(&self, _watched: bool) {}
}

/// The kernel's device node.
#[derive(Debug)]
pub struct KernelFile(File);

impl KernelFile {
    /// Opens a node such as `/dev/infiniband/uverbs0`. It is closed on exec.
    pub fn open(node: &Path) -> Result<Self> {
        let file = File::options().read(true).write(true).open(node);
        file.map(Self).map_err(|cause| Error::new(format!("open {}", node.display()), cause))
    }
}

// SAFETY: this is the kernel.
unsafe impl DeviceFile for KernelFile {
    unsafe fn ioctl(&self, request: &mut [u8]) -> io::Result<()> {
        // SAFETY: the caller vouches for the request.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), RDMA_VERBS_IOCTL as _, request.as_mut_ptr()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    fn mmap(&self, offset: u64, len: usize) -> io::Result<Mapping> {
        Mapping::shared(self.0.as_fd(), offset, len)
    }

    fn mmap_read_only(&self, offset: u64, len: usize) -> io::Result<Mapping> {
        Mapping::shared_read_only(self.0.as_fd(), offset, len)
    }
}
