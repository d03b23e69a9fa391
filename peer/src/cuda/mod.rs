//! A CUDA stream as the peer. The driver is loaded at run time, and must be that of CUDA 11.7 or later.
//!
//! This module has been tested against a stand-in for the driver. It has not run on a GPU.
//!
//! ```no_run
//! use bareverbs::{CqOptions, Device, QpOptions};
//! use bareverbs_peer::{List, cuda::Gpu};
//!
//! let (device, gpu) = (Device::open("mlx5_0")?, Gpu::open(0)?);
//! let cq = gpu.peer().completion_queue(&device, &CqOptions::new())?;
//! let qp = gpu.peer().queue_pair(&device, &cq, &QpOptions::new())?;
//! let (mut executor, mut list) = (gpu.executor()?, List::new(gpu.peer()));
//! // Post, fill the list, and launch kernels on `executor.stream()` around this:
//! executor.submit(&mut list)?;
//! # Ok::<(), bareverbs::Error>(())
//! ```

mod driver;
mod executor;
mod memory;
mod pages;
mod translate;

use std::ffi::{CStr, c_void};
use std::fmt;
use std::num::NonZeroU64;
use std::ptr::NonNull;
use std::sync::Arc;

use bareverbs::{Error, ErrorKind, Result};
use driver::{Context, Symbols};
pub use executor::CudaExecutor;
pub use memory::HostMapping;

use crate::{Capabilities, Memory, Peer, PeerContext, Region};

/// One GPU, in its primary context: the one that the CUDA runtime uses too.
#[derive(Clone)]
pub struct Gpu {
    context: Arc<Context>,
    peer: PeerContext,
}

impl Gpu {
    /// Loads `libcuda.so.1`, and opens the GPU with this ordinal.
    pub fn open(ordinal: u32) -> Result<Self> {
        Self::new(driver::load()?, ordinal)
    }

    /// As [`open`](Self::open), with the driver that `find` looks symbols up in.
    ///
    /// # Safety
    /// What it finds is the CUDA driver's export of that name, or behaves like it, and stays loaded.
    pub unsafe fn open_with(
        ordinal: u32,
        find: impl Fn(&CStr) -> Option<NonNull<c_void>> + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::new(Box::new(find), ordinal)
    }

    fn new(symbols: Symbols, ordinal: u32) -> Result<Self> {
        let context = Arc::new(Context::open(symbols, ordinal)?);
        Ok(Self { peer: PeerContext::new(CudaPeer(Arc::clone(&context))), context })
    }

    /// The peer from which its queues, flags and lists are made.
    pub fn peer(&self) -> &PeerContext {
        &self.peer
    }

    /// Whether kernels behind a wait are sure to see what the adapter has written to this GPU's own memory: either
    /// the GPU keeps such writes in order, or the wait flushes them. If not, receive into [host memory](Self::map).
    pub fn sees_remote_writes(&self) -> bool {
        self.context.features.orders_remote_writes || self.context.features.can_flush
    }

    /// Runs `call` with the GPU's context current on this thread, for driver calls of your own.
    pub fn with_context<T>(&self, call: impl FnOnce() -> T) -> Result<T> {
        let _current = self.context.enter()?;
        Ok(call())
    }

    /// The address of one of the driver's functions, such as `cuLaunchKernel`.
    pub fn symbol(&self, name: &CStr) -> Result<NonNull<c_void>> {
        self.context.symbol(name)
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gpu").field(&self.context.name).field(&self.context.features).finish()
    }
}

/// Knows a region by its device pointer, and leaves every buffer in host memory.
struct CudaPeer(Arc<Context>);

// SAFETY: it allocates nothing.
unsafe impl Peer for CudaPeer {
    fn name(&self) -> &str {
        &self.0.name
    }

    fn capabilities(&self) -> Capabilities {
        let capabilities = Capabilities::all() - Capabilities::COPY_BLOCK;
        if self.0.features.has_nor { capabilities } else { capabilities - Capabilities::POLL_NOR }
    }

    unsafe fn register(&self, region: &Region) -> Result<NonZeroU64> {
        if region.is_shared && !self.0.features.has_64_bit_stores {
            let message = "it lacks STORE_64, and only a write-combining register of the queue pair's own takes a \
                           doorbell in two halves";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        // SAFETY: passed on to the caller.
        unsafe { pages::pin(&self.0, region.address, region.len, region.memory == Memory::Io) }
    }

    unsafe fn unregister(&self, _: NonZeroU64, region: &Region) {
        pages::unpin(region.address);
    }
}
