//! Memory that both kernels and the adapter can reach: the GPU's own, or the host's.

use std::fmt;
use std::num::NonZeroU64;
use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use bareverbs::uverbs::page_size;
use bareverbs::{Access, Device, DeviceBuffer, Error, ErrorKind, ExposedBuffer, Result};

use super::driver::Context;
use super::{Gpu, pages};
use crate::invalid;

const POINTER_ATTRIBUTE_SYNC_MEMOPS: i32 = 6;
const HANDLE_TYPE_DMA_BUF_FD: i32 = 1;

/// Host memory that kernels can reach until this is dropped.
pub struct HostMapping {
    gpu: Gpu,
    device_pointer: NonZeroU64,
    address: usize,
    buffer: ExposedBuffer,
}

impl HostMapping {
    /// Where kernels find the range.
    pub fn device_pointer(&self) -> u64 {
        self.device_pointer.get()
    }
}

impl Drop for HostMapping {
    fn drop(&mut self) {
        if self.gpu.peer.check_process().is_ok() {
            pages::unpin(self.address);
        }
    }
}

impl fmt::Debug for HostMapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostMapping({:?} at {:#x} on {})", self.buffer, self.device_pointer, self.gpu.peer.name())
    }
}

/// GPU memory that is freed on drop.
struct Allocation {
    context: Arc<Context>,
    address: u64,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the adapter has let go of it.
        let _ = self.context.call("free GPU memory", |driver| unsafe { (driver.free)(self.address) });
    }
}

impl Gpu {
    /// Lets kernels reach the selected range of a host buffer. This works with every device, `soft0` included.
    pub fn map(&self, buffer: &ExposedBuffer) -> Result<HostMapping> {
        let address = buffer.address() as usize;
        // SAFETY: the mapping keeps a clone of the buffer until it has unpinned it.
        let device_pointer = unsafe { pages::pin(&self.context, address, buffer.len(), false) }
            .map_err(|error| error.context(format_args!("{} cannot reach the buffer", self.peer.name())))?;
        Ok(HostMapping { gpu: self.clone(), device_pointer, address, buffer: buffer.clone() })
    }

    /// Allocates `len` bytes on the GPU, and [registers](Self::register) them with `device`. They are not zeroed.
    /// The buffer's address is its device pointer.
    pub fn alloc(&self, device: &Device, len: usize, rights: Access) -> Result<DeviceBuffer> {
        // The driver aligns small allocations to less than the host page that a dma-buf needs.
        let padded = len.checked_next_multiple_of(page_size()).and_then(|len| len.checked_add(page_size()));
        let padded = padded.ok_or_else(|| invalid(format_args!("cannot allocate {len} bytes")))?;
        let mut address = 0;
        // SAFETY: the result goes to a local.
        self.context.call(format_args!("allocate {len} bytes on {}", self.peer.name()), |driver| unsafe {
            (driver.allocate)(&mut address, padded)
        })?;
        let owner = Allocation { context: Arc::clone(&self.context), address };
        // SAFETY: the aligned range is inside the allocation, which the buffer is going to own.
        unsafe { self.register(device, address.next_multiple_of(page_size() as u64), len, rights, owner) }
    }

    /// Registers GPU memory with `device`: as a dma-buf if both drivers can, and else through `nvidia-peermem`.
    /// If neither route is open, the error says why for each.
    ///
    /// # Safety
    /// The range is memory of this GPU that is not managed, and stays allocated until `owner` is dropped. That
    /// happens once the adapter has let go of it.
    pub unsafe fn register(
        &self,
        device: &Device,
        address: u64,
        len: usize,
        rights: Access,
        owner: impl Send + Sync + 'static,
    ) -> Result<DeviceBuffer> {
        if len == 0 || address.checked_add(len as u64).is_none_or(|end| end > i64::MAX as u64) {
            return Err(invalid(format_args!("cannot register {len} bytes of GPU memory at {address:#x}")));
        }
        // Without this, a synchronous copy may return before the adapter can see its bytes. Memory from the
        // virtual memory API refuses the attribute, and is registered all the same.
        // SAFETY: the attribute's value is a 32-bit flag.
        let _ = self.context.call("set SYNC_MEMOPS", |driver| unsafe {
            (driver.set_pointer_attribute)(
                (&raw const ENABLED).cast(),
                POINTER_ATTRIBUTE_SYNC_MEMOPS,
                address,
            )
        });
        let (owner, offset) = (Arc::new(owner), address % page_size() as u64);
        let by_dma_buf = self.export(address - offset, (len + offset as usize).next_multiple_of(page_size()));
        let by_dma_buf = by_dma_buf.and_then(|file| {
            device.register_dma_buf(file.as_fd(), offset, len, address, rights, Arc::clone(&owner))
        });
        by_dma_buf.or_else(|no_dma_buf| {
            // SAFETY: passed on to the caller.
            unsafe { device.register_device_memory(address, len, rights, owner) }.map_err(|no_peer_memory| {
                let message = format!(
                    "{} cannot reach the memory of {} by either route. dma-buf, which needs NVIDIA's open kernel \
                     module: {no_dma_buf}. Peer memory, which needs the nvidia-peermem module: {no_peer_memory}. \
                     Host memory works through `Gpu::map`",
                    device.name(),
                    self.peer.name()
                );
                Error::new(ErrorKind::Unsupported, message)
            })
        })
    }

    fn export(&self, address: u64, len: usize) -> Result<OwnedFd> {
        if !self.context.features.has_dma_buf {
            return Err(Error::new(ErrorKind::Unsupported, "the GPU lacks DMA_BUF_SUPPORTED"));
        }
        let mut file: RawFd = -1;
        // SAFETY: for this type of handle the driver stores an `int`.
        self.context.call("export a dma-buf", |driver| unsafe {
            (driver.export_range)((&raw mut file).cast(), address, len, HANDLE_TYPE_DMA_BUF_FD, 0)
        })?;
        // SAFETY: the descriptor is new, and ours.
        Ok(unsafe { OwnedFd::from_raw_fd(file) })
    }
}

static ENABLED: u32 = 1;
