//! Storage with a stable address, and its registrations.

use std::mem;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError};

use bareverbs_uverbs::abi::verbs::access;
use bareverbs_uverbs::{Mapping, Object, Region};

use crate::{Access, Device, Error, Result, lock};

/// Who frees the bytes.
pub(super) enum Storage {
    Mapped(#[expect(dead_code, reason = "held for its destructor")] Mapping),
    Owned(Vec<u8>),
    /// The caller, who has promised to keep them.
    Foreign,
}

/// The keys of one registration.
#[derive(Debug, Clone, Copy)]
pub(super) struct Keys {
    pub(super) local: u32,
    pub(super) remote: u32,
}

struct Registration {
    region: Region,
    domain: Arc<Object>,
}

/// Memory that is freed only after every device has let go of it.
pub(super) struct Allocation {
    pub(super) start: NonNull<u8>,
    pub(super) len: usize,
    pub(super) rights: Access,
    registrations: Mutex<Vec<Registration>>,
    storage: Storage,
}

// SAFETY: the allocation never touches the bytes behind `start`; the buffers cut from it govern access.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// Allocates `len` zeroed, page-aligned bytes.
    pub(super) fn zeroed(device: &Device, len: usize, rights: Access) -> Result<Self> {
        check_len(device, len)?;
        device.uverbs().check_process("allocate memory")?;
        let mapping = device.uverbs().file().allocate(len);
        let mapping = mapping
            .map_err(|cause| Error::from(cause).context(format_args!("cannot allocate {len} bytes")))?;
        Ok(Self::new(mapping.start(), len, rights, Storage::Mapped(mapping)))
    }

    pub(super) fn mapped(mapping: Mapping, rights: Access) -> Self {
        Self::new(mapping.start(), mapping.size(), rights, Storage::Mapped(mapping))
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
        Self { start, len, rights, registrations: Mutex::default(), storage }
    }

    /// The keys for `device`'s domain, in which the memory is registered at the first call.
    pub(super) fn keys_on(&self, device: &Device) -> Result<Keys> {
        check_len(device, self.len)?;
        device.uverbs().check_process("register memory")?;
        let mut registrations = lock(&self.registrations);
        let keys = |region: &Region| Keys { local: region.lkey, remote: region.rkey };
        if let Some(known) = registrations.iter().find(|known| Arc::ptr_eq(&known.domain, &device.domain)) {
            return Ok(keys(&known.region));
        }
        let address = self.start.as_ptr().expose_provenance() as u64;
        let flags = access::LOCAL_WRITE | (self.rights & Access::all()).bits();
        // SAFETY: `drop` frees the memory only after the region has been destroyed, and memory with remote
        // rights is never lent out as a reference.
        let region = unsafe { device.uverbs().register(&device.domain, address, self.len as u64, flags) }
            .map_err(|cause| Error::pinning(cause, self.len).context(device.name()))?;
        let new = keys(&region);
        registrations.push(Registration { region, domain: Arc::clone(&device.domain) });
        Ok(new)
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
        if !self.deregister() {
            mem::forget(mem::replace(&mut self.storage, Storage::Foreign));
        }
    }
}

fn check_len(device: &Device, len: usize) -> Result<()> {
    if len == 0 {
        return Err(Error::invalid("cannot register 0 bytes; post `()` for a message with no data"));
    }
    Error::check_limit("the region's size in bytes", len as u64, device.limits().region_bytes)
}
