//! Memory of another device, such as a GPU, which the CPU may be unable to touch.

use std::any::Any;
use std::ops::RangeBounds;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use bareverbs_uverbs::page_size;

use super::allocation::Allocation;
use super::span::{Span, resolve, span_methods};
use crate::{Access, Device, Error, RemoteBuffer, Result};

/// Registered memory of another device. It can be posted and exposed, and has no accessor for the CPU.
///
/// Clones and slices share the bytes. Only the queues of the domain that it is registered in take it.
#[derive(Clone)]
#[repr(transparent)]
pub struct DeviceBuffer(pub(super) Span);

span_methods!(DeviceBuffer);

impl Device {
    /// Registers `len` bytes at `offset` in a dma-buf, which peers may reach with `rights`.
    ///
    /// Requests call the first of those bytes `iova`: 0, say, or its address on the GPU. It must lie as far into
    /// its page as `offset` does. `owner`, which may be `()`, is dropped after the memory has been deregistered,
    /// perhaps inside a poll or a drop. A panic there is printed, and goes no further.
    pub fn register_dma_buf(
        &self,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        iova: u64,
        rights: Access,
        owner: impl Any + Send + Sync,
    ) -> Result<DeviceBuffer> {
        if !(offset ^ iova).is_multiple_of(page_size() as u64) {
            return Err(Error::invalid(format_args!(
                "the offset, {offset:#x}, and the IOVA, {iova:#x}, must lie equally far into their pages"
            )));
        }
        let mut allocation = untouchable(iova, len, rights, owner)?;
        allocation.dma_buf = Some((fd.try_clone_to_owned()?, offset));
        Span::whole(self, allocation).map(DeviceBuffer).map_err(|(error, _)| error)
    }

    /// Registers `len` bytes at an address that another device's driver has mapped into this process, as a
    /// peer-memory module allows. `owner`, which may be `()`, is dropped after the memory has been deregistered.
    ///
    /// # Safety
    /// The memory stays valid, with no reference to it, until `owner` has been dropped.
    pub unsafe fn register_device_memory(
        &self,
        address: u64,
        len: usize,
        rights: Access,
        owner: impl Any + Send + Sync,
    ) -> Result<DeviceBuffer> {
        Span::whole(self, untouchable(address, len, rights, owner)?)
            .map(DeviceBuffer)
            .map_err(|(error, _)| error)
    }
}

fn untouchable(
    address: u64,
    len: usize,
    rights: Access,
    owner: impl Any + Send + Sync,
) -> Result<Allocation> {
    if isize::try_from(len).is_err() || address.checked_add(len as u64).is_none() {
        return Err(Error::invalid(format_args!("{len} bytes at {address:#x} end beyond the address space")));
    }
    // SAFETY: a device buffer never follows the pointer.
    let mut allocation = unsafe {
        Allocation::kept_by(owner, NonNull::slice_from_raw_parts(NonNull::dangling(), len), rights)
    };
    allocation.address = address;
    Ok(allocation)
}

impl DeviceBuffer {
    /// What a peer needs to reach the selected range.
    pub fn remote(&self) -> RemoteBuffer {
        self.0.remote(self.0.keys().remote)
    }

    /// What peers may do to it.
    pub fn rights(&self) -> Access {
        self.0.rights()
    }

    /// Another buffer over `range`, counted from the start of the whole buffer.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self(self.0.piece(resolve(range, self.capacity())?)))
    }
}
