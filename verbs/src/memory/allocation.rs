//! Storage with a stable address, and its registrations.

use std::any::Any;
use std::mem::{self, ManuallyDrop};
use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError};

use bareverbs_uverbs::abi::verbs::access;
use bareverbs_uverbs::{DmaBufRange, Mapping, Object, Region};

use crate::device::DomainId;
use crate::{Access, Device, Error, MemoryOptions, Result, lock};

/// Who frees the bytes.
pub(super) enum Storage {
    /// This value, when it is dropped.
    Kept(#[expect(dead_code, reason = "held for its destructor")] Box<dyn Any + Send + Sync>),
    Owned(Vec<u8>),
    /// The caller, who has promised to keep them.
    Foreign,
}

/// The keys of one registration.
#[derive(Debug, Clone, Copy)]
pub(super) struct Keys {
    pub(super) local: u32,
    pub(super) remote: u32,
    pub(super) domain: DomainId,
}

struct Registration {
    region: Region,
    domain: Arc<Object>,
}

/// Memory that is freed only after every device has let go of it.
pub(super) struct Allocation {
    /// It dangles if the memory is another device's.
    pub(super) start: NonNull<u8>,
    /// What requests call the first byte.
    pub(super) address: u64,
    pub(super) len: usize,
    pub(super) rights: Access,
    /// The kernel's flags for on-demand paging and relaxed ordering.
    pub(super) modes: u32,
    /// The dma-buf that it is a part of, and the part's offset.
    pub(super) dma_buf: Option<(OwnedFd, u64)>,
    registrations: Mutex<Vec<Registration>>,
    storage: Storage,
}

// SAFETY: the allocation never touches the bytes behind `start`; the buffers cut from it govern access.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// Allocates `len` zeroed, page-aligned bytes.
    pub(super) fn zeroed(
        device: &Device,
        len: usize,
        rights: Access,
        options: &MemoryOptions,
    ) -> Result<Self> {
        check_len(device, len)?;
        device.uverbs().check_process("allocate memory")?;
        let modes = options.modes(device)?;
        let mapping = options
            .map(device, len)
            .map_err(|error| error.context(format_args!("cannot allocate {len} bytes")))?;
        let mut allocation = Self::new(mapping.start(), len, rights, Storage::Kept(Box::new(mapping)));
        allocation.modes = modes;
        Ok(allocation)
    }

    /// # Safety
    /// The memory stays valid until `owner` has been dropped.
    pub(super) unsafe fn kept_by(
        owner: impl Any + Send + Sync,
        memory: NonNull<[u8]>,
        rights: Access,
    ) -> Self {
        Self::new(memory.cast(), memory.len(), rights, Storage::Kept(Box::new(owner)))
    }

    pub(super) fn mapped(mapping: Mapping, rights: Access) -> Self {
        Self::new(mapping.start(), mapping.size(), rights, Storage::Kept(Box::new(mapping)))
    }

    pub(super) fn owning(mut bytes: Vec<u8>, rights: Access) -> Self {
        let start = NonNull::new(bytes.as_mut_ptr()).unwrap_or(NonNull::dangling());
        Self::new(start, bytes.len(), rights, Storage::Owned(bytes))
    }

    /// # Safety
    /// The memory stays valid until this value has been dropped.
    pub(super) unsafe fn foreign(memory: NonNull<[u8]>, rights: Access) -> Self {
        Self::new(memory.cast(), memory.len(), rights, Storage::Foreign)
    }

    fn new(start: NonNull<u8>, len: usize, rights: Access, storage: Storage) -> Self {
        let address = start.as_ptr().expose_provenance() as u64;
        Self {
            start,
            address,
            len,
            rights,
            modes: 0,
            dma_buf: None,
            registrations: Mutex::default(),
            storage,
        }
    }

    /// The keys for `device`'s domain, in which the memory is registered at the first call.
    pub(super) fn keys_on(&self, device: &Device) -> Result<Keys> {
        check_len(device, self.len)?;
        device.uverbs().check_process("register memory")?;
        let mut registrations = lock(&self.registrations);
        let keys =
            |region: &Region| Keys { local: region.lkey, remote: region.rkey, domain: device.domain_id() };
        if let Some(known) = registrations.iter().find(|known| Arc::ptr_eq(&known.domain, &device.domain)) {
            return Ok(keys(&known.region));
        }
        let region = self.register_on(device).map_err(|error| error.context(device.name()))?;
        let new = keys(&region);
        registrations.push(Registration { region, domain: Arc::clone(&device.domain) });
        Ok(new)
    }

    fn register_on(&self, device: &Device) -> Result<Region> {
        let (context, len) = (device.uverbs(), self.len as u64);
        let flags = access::LOCAL_WRITE | self.rights.bits() | self.modes;
        if let Some((fd, offset)) = &self.dma_buf {
            let range = DmaBufRange { fd: fd.as_fd(), offset: *offset, len, iova: self.address };
            return Ok(context.register_dma_buf(&device.domain, &range, flags)?);
        }
        // The right to bind windows opens nothing by itself.
        // SAFETY: `drop` frees the memory only after the region has been destroyed, and memory with remote
        // rights is never lent out as a reference. Nor is any other while a queue or a window holds it.
        unsafe { context.register(&device.domain, self.address, len, flags | access::MW_BIND) }
            .map_err(|cause| Error::pinning(cause, self.len))
    }

    /// Gives back the vector that the allocation was made from, once no device can reach it.
    pub(super) fn release_vec(&mut self) -> Option<Vec<u8>> {
        if !matches!(self.storage, Storage::Owned(_)) || !self.deregister() {
            return None;
        }
        match mem::replace(&mut self.storage, Storage::Foreign) {
            Storage::Owned(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// Returns whether every device has let go.
    fn deregister(&mut self) -> bool {
        let registrations = self.registrations.get_mut().unwrap_or_else(PoisonError::into_inner);
        registrations.retain_mut(|registration| registration.region.object.destroy().is_err());
        registrations.is_empty()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let storage = ManuallyDrop::new(mem::replace(&mut self.storage, Storage::Foreign));
        if !self.deregister() {
            return;
        }
        // This is the one place where a caller's code runs in the middle of the accounting: between a request and
        // its CQE, or before a queue pair has been retired. Unwinding from there would leave stale entries behind.
        if let Err(payload) = catch_unwind(AssertUnwindSafe(|| drop(ManuallyDrop::into_inner(storage)))) {
            mem::forget(payload);
        }
    }
}

fn check_len(device: &Device, len: usize) -> Result<()> {
    if len == 0 {
        return Err(Error::invalid("cannot register 0 bytes; post `()` for a message with no data"));
    }
    Error::check_limit("the region's size in bytes", len as u64, device.limits().region_bytes)
}
