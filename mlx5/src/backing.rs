//! A kernel object together with the memory that the device uses for it.

use std::mem::ManuallyDrop;
use std::ops::Deref;

use bareverbs_uverbs::{self as uverbs, Mapping, Object};

/// Frees `Memory` only once the device has provably let go of it, and leaks it otherwise.
#[derive(Debug)]
pub(crate) struct Backing<Memory> {
    pub(crate) object: Object,
    memory: ManuallyDrop<Memory>,
    /// Stops the object before it is destroyed, where destroying alone proves nothing.
    quiesce: fn(&Object) -> uverbs::Result<()>,
}

impl<Memory> Backing<Memory> {
    pub(crate) fn new(object: Object, memory: Memory, quiesce: fn(&Object) -> uverbs::Result<()>) -> Self {
        Self { object, memory: ManuallyDrop::new(memory), quiesce }
    }
}

impl<Memory> Deref for Backing<Memory> {
    type Target = Memory;

    fn deref(&self) -> &Memory {
        &self.memory
    }
}

impl<Memory> Drop for Backing<Memory> {
    fn drop(&mut self) {
        let stopped = (self.quiesce)(&self.object);
        if self.object.destroy().and(stopped).is_ok() {
            // SAFETY: `memory` is not used again.
            unsafe { ManuallyDrop::drop(&mut self.memory) };
        }
    }
}

/// Maps zeroed, page-aligned memory for a ring.
pub(crate) fn map_ring(bytes: usize) -> uverbs::Result<Mapping> {
    Mapping::anonymous(bytes)
        .map_err(|cause| uverbs::Error::new(format!("map a ring of {bytes} bytes"), cause))
}
