//! The calls into the CUDA driver, with the names and numbers of `cuda.h`.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fmt::Display;
use std::ptr::{self, NonNull};

use bareverbs::uverbs::Process;
use bareverbs::{Error, ErrorKind, Result};

use super::translate::MemOp;
use crate::invalid;

const LIBRARY: &str = "libcuda.so.1";

pub(super) type Symbols = Box<dyn Fn(&CStr) -> Option<NonNull<c_void>> + Send + Sync>;
/// A context or a stream.
pub(super) type Handle = *mut c_void;
pub(super) type Status = c_int;

pub(super) mod status {
    pub const SUCCESS: super::Status = 0;
    pub const INVALID_VALUE: super::Status = 1;
    pub const OUT_OF_MEMORY: super::Status = 2;
    pub const NO_DEVICE: super::Status = 100;
    pub const INVALID_DEVICE: super::Status = 101;
    pub const NOT_READY: super::Status = 600;
    pub const ALREADY_REGISTERED: super::Status = 712;
    pub const NOT_SUPPORTED: super::Status = 801;
}

mod attribute {
    pub const CAN_FLUSH_REMOTE_WRITES: i32 = 98;
    pub const HOST_REGISTER_SUPPORTED: i32 = 99;
    pub const GPU_DIRECT_RDMA_WRITES_ORDERING: i32 = 118;
    pub const CAN_USE_64_BIT_STREAM_MEM_OPS: i32 = 122;
    pub const CAN_USE_STREAM_WAIT_VALUE_NOR: i32 = 123;
    pub const DMA_BUF_SUPPORTED: i32 = 124;
}

/// From this level on, the GPU itself sees remote writes in order.
const WRITES_ORDERING_OWNER: c_int = 100;

macro_rules! functions {
    ($($field:ident = $symbol:literal ($($argument:ty),*);)*) => {
        pub(super) struct Functions {
            $(pub(super) $field: unsafe extern "C" fn($($argument),*) -> Status,)*
        }

        impl Functions {
            fn find(symbols: &Symbols) -> Result<Self> {
                Ok(Self {$(
                    $field: {
                        type Function = unsafe extern "C" fn($($argument),*) -> Status;
                        // SAFETY: the driver's export of that name has this signature.
                        unsafe { std::mem::transmute::<NonNull<c_void>, Function>(find(symbols, $symbol)?) }
                    },
                )*})
            }
        }
    };
}

functions! {
    init = c"cuInit" (c_uint);
    error_name = c"cuGetErrorName" (Status, *mut *const c_char);
    device = c"cuDeviceGet" (*mut c_int, c_int);
    attribute = c"cuDeviceGetAttribute" (*mut c_int, c_int, c_int);
    retain_context = c"cuDevicePrimaryCtxRetain" (*mut Handle, c_int);
    release_context = c"cuDevicePrimaryCtxRelease_v2" (c_int);
    push_context = c"cuCtxPushCurrent_v2" (Handle);
    pop_context = c"cuCtxPopCurrent_v2" (*mut Handle);
    register_host = c"cuMemHostRegister_v2" (*mut c_void, usize, c_uint);
    unregister_host = c"cuMemHostUnregister" (*mut c_void);
    device_pointer = c"cuMemHostGetDevicePointer_v2" (*mut u64, *mut c_void, c_uint);
    create_stream = c"cuStreamCreate" (*mut Handle, c_uint);
    destroy_stream = c"cuStreamDestroy_v2" (Handle);
    query_stream = c"cuStreamQuery" (Handle);
    run_batch = c"cuStreamBatchMemOp_v2" (Handle, c_uint, *mut MemOp, c_uint);
    allocate = c"cuMemAlloc_v2" (*mut u64, usize);
    free = c"cuMemFree_v2" (u64);
    set_pointer_attribute = c"cuPointerSetAttribute" (*const c_void, c_int, u64);
    export_range = c"cuMemGetHandleForAddressRange" (*mut c_void, u64, usize, c_int, u64);
}

fn find(symbols: &Symbols, name: &CStr) -> Result<NonNull<c_void>> {
    symbols(name).ok_or_else(|| {
        let message = format!("the CUDA driver lacks {name:?}; that of CUDA 11.7 or later is needed");
        Error::new(ErrorKind::Unsupported, message)
    })
}

/// Loads the driver for good: it starts threads, so it cannot be unloaded.
pub(super) fn load() -> Result<Symbols> {
    // SAFETY: the driver's initialisers have no preconditions.
    let library = unsafe { libloading::Library::new(LIBRARY) }.map_err(|error| {
        let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
        let message = format!(
            "cannot load the CUDA driver, {LIBRARY}: {cause}; install NVIDIA's driver, and link the program \
             dynamically"
        );
        Error::new(ErrorKind::NotFound, message)
    })?;
    let library = &*Box::leak(Box::new(library));
    Ok(Box::new(|name| {
        // SAFETY: the symbol is only taken as an address.
        NonNull::new(*unsafe { library.get::<*mut c_void>(name.to_bytes_with_nul()) }.ok()?)
    }))
}

impl Functions {
    /// Turns a failure to do `what` into an error with the driver's name for it.
    pub(super) fn check(&self, what: impl Display, status: Status) -> Result<()> {
        let kind = match status {
            status::SUCCESS => return Ok(()),
            status::INVALID_VALUE => ErrorKind::InvalidInput,
            status::OUT_OF_MEMORY => ErrorKind::Exhausted,
            status::NO_DEVICE | status::INVALID_DEVICE => ErrorKind::NotFound,
            status::NOT_SUPPORTED => ErrorKind::Unsupported,
            _ => ErrorKind::System,
        };
        let mut name = ptr::null();
        // SAFETY: the driver stores a static string, or null.
        let name = unsafe {
            (self.error_name)(status, &mut name);
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        Err(Error::new(kind, format_args!("cannot {what}: {} ({status})", name.to_string_lossy())))
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Features {
    pub(super) has_64_bit_stores: bool,
    pub(super) has_nor: bool,
    pub(super) can_flush: bool,
    pub(super) orders_remote_writes: bool,
    pub(super) has_dma_buf: bool,
}

/// A reference to one GPU's primary context.
pub(super) struct Context {
    pub(super) driver: Functions,
    pub(super) features: Features,
    pub(super) name: String,
    symbols: Symbols,
    device: c_int,
    handle: Handle,
    process: Process,
}

// SAFETY: the driver lets any number of threads use a context.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub(super) fn open(symbols: Symbols, ordinal: u32) -> Result<Self> {
        let (driver, name) = (Functions::find(&symbols)?, format!("GPU {ordinal}"));
        let (mut device, mut handle) = (0, ptr::null_mut());
        // SAFETY: the flags must be 0.
        driver.check("start the CUDA driver", unsafe { (driver.init)(0) })?;
        // SAFETY: the result goes to a local.
        let found = unsafe { (driver.device)(&mut device, ordinal.try_into().unwrap_or(c_int::MAX)) };
        driver.check(format_args!("find {name}"), found)?;
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: as above.
            let known = unsafe { (driver.attribute)(&mut value, which, device) } == status::SUCCESS;
            if known { value } else { 0 }
        };
        if attribute(attribute::HOST_REGISTER_SUPPORTED) == 0 {
            let message =
                format!("{name} lacks HOST_REGISTER_SUPPORTED, so it cannot reach a ring or a doorbell");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let features = Features {
            has_64_bit_stores: attribute(attribute::CAN_USE_64_BIT_STREAM_MEM_OPS) != 0,
            has_nor: attribute(attribute::CAN_USE_STREAM_WAIT_VALUE_NOR) != 0,
            can_flush: attribute(attribute::CAN_FLUSH_REMOTE_WRITES) != 0,
            orders_remote_writes: attribute(attribute::GPU_DIRECT_RDMA_WRITES_ORDERING)
                >= WRITES_ORDERING_OWNER,
            has_dma_buf: attribute(attribute::DMA_BUF_SUPPORTED) != 0,
        };
        // SAFETY: as above.
        driver.check(format_args!("open {name}"), unsafe { (driver.retain_context)(&mut handle, device) })?;
        Ok(Self { driver, features, name, symbols, device, handle, process: Process::current() })
    }

    pub(super) fn symbol(&self, name: &CStr) -> Result<NonNull<c_void>> {
        find(&self.symbols, name)
    }

    /// Makes the context current on this thread until the result is dropped.
    pub(super) fn enter(&self) -> Result<Current<'_>> {
        if !self.process.is_current() {
            return Err(invalid(format_args!("{} was opened before this process forked", self.name)));
        }
        // SAFETY: the context is retained.
        self.driver.check("enter the CUDA context", unsafe { (self.driver.push_context)(self.handle) })?;
        Ok(Current(&self.driver))
    }

    /// Makes one call in the context.
    pub(super) fn call(&self, what: impl Display, call: impl FnOnce(&Functions) -> Status) -> Result<()> {
        let _current = self.enter()?;
        self.driver.check(what, call(&self.driver))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: this undoes one retain.
            unsafe { (self.driver.release_context)(self.device) };
        }
    }
}

pub(super) struct Current<'a>(&'a Functions);

impl Drop for Current<'_> {
    fn drop(&mut self) {
        // SAFETY: this undoes one push.
        unsafe { (self.0.pop_context)(&mut ptr::null_mut()) };
    }
}
