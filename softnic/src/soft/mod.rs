//! `soft0`: the engine behind the uverbs ABI, inside the process.

mod arena;
mod attendant;
mod completion_queue;
mod context;
mod dc_target;
mod devx;
mod events;
mod fabric;
mod faults;
mod host;
mod identity;
mod lender;
mod lock;
mod memory;
mod node;
mod queue_pair;
mod service;
mod sharing;
mod uar;

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fmt, io};

use bareverbs_uverbs::cm::CmFile;
use bareverbs_uverbs::discovery::Driver;
use bareverbs_uverbs::{Attendant, Call, DeviceFile, Mapping, Mtu, Process};

use self::context::Context;
use crate::engine::Violation;
use crate::faults::Command;
use crate::lock;

/// How one open [`SoftDevice`] presents itself.
#[derive(Debug, Clone)]
#[must_use]
pub struct SoftOptions {
    mtu: Mtu,
}

impl Default for SoftOptions {
    fn default() -> Self {
        Self { mtu: Mtu::Bytes4096 }
    }
}

impl SoftOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The port's MTU. The default is 4096.
    pub fn mtu(mut self, mtu: Mtu) -> Self {
        self.mtu = mtu;
        self
    }
}

/// One open device file of `soft0`. All of a process's share one engine, and reach those of the user's other
/// processes. It can be made to [misbehave](#faults).
pub struct SoftDevice {
    process: Process,
    context: ManuallyDrop<Mutex<Context>>,
}

impl SoftDevice {
    /// Opens the device.
    pub fn open(options: &SoftOptions) -> io::Result<Arc<Self>> {
        let context = Context::new(node::Membership::join()?, options.clone());
        Ok(Arc::new(Self { process: Process::current(), context: ManuallyDrop::new(Mutex::new(context)) }))
    }

    /// Opens a connection manager for it, which shares its faults.
    #[doc(hidden)]
    pub fn connection_manager(&self) -> io::Result<Arc<dyn CmFile>> {
        let context = self.context()?;
        context.admit(Command::Ordinary)?;
        crate::cm::open(identity::GUID, context.settings.mtu, Arc::clone(&context.script))
    }

    /// The latest violations in this whole process, oldest first. Each has also been printed to standard error.
    pub fn violations(&self) -> Vec<Violation> {
        self.context().map_or_else(
            |_| Vec::new(),
            |context| context.node.enter().host().violations.iter().cloned().collect(),
        )
    }

    /// How many objects have been made on this file and not destroyed.
    pub fn object_count(&self) -> usize {
        self.context().map_or(0, |context| context.objects.len())
    }

    /// A forked child has a copy of the engine but not its thread, and its locks may be held for ever.
    fn context(&self) -> io::Result<MutexGuard<'_, Context>> {
        if self.process.is_current() { Ok(lock(&self.context)) } else { errno(libc::EACCES) }
    }
}

// SAFETY: the engine reaches memory only through rings, records and keys that requests have named, forgets
// each when its object is destroyed, and writes a CQE only behind its request's data.
unsafe impl DeviceFile for SoftDevice {
    unsafe fn ioctl(&self, request: &mut [u8]) -> io::Result<()> {
        // SAFETY: passed on to the caller.
        self.context()?.answer_under_faults(&mut unsafe { Call::new(request, Driver::MLX5) }?)
    }

    fn mmap(&self, offset: u64, len: usize) -> io::Result<Mapping> {
        let context = self.context()?;
        context.admit(Command::Ordinary)?;
        context.map_uar(offset, len)
    }

    fn allocate(&self, len: usize) -> io::Result<Mapping> {
        let (mapping, arena) =
            (Mapping::anonymous(len)?, self.context()?.node.enter().host().fabric.arena.clone());
        match arena {
            Some(arena) => arena.adopt(mapping),
            None => Ok(mapping),
        }
    }

    fn attendant(&self, _object: u16, handle: u32) -> Option<Arc<dyn Attendant>> {
        self.context().ok()?.attendant(handle)
    }
}

impl Drop for SoftDevice {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: the context is not used again.
            unsafe { ManuallyDrop::drop(&mut self.context) };
        }
    }
}

impl fmt::Debug for SoftDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("soft0")
    }
}

fn errno<T>(code: i32) -> io::Result<T> {
    Err(io::Error::from_raw_os_error(code))
}

/// Fails as the kernel does for a bad argument.
fn require(holds: bool) -> io::Result<()> {
    if holds { Ok(()) } else { errno(libc::EINVAL) }
}
