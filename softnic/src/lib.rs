//! A ConnectX in software.
//!
//! One engine reads the WQE bytes and writes the CQE bytes that the hardware would, and reports by name what
//! a card would drop, misread or hang on. [`SoftDevice`] puts it behind the uverbs ABI, inside the process: that
//! is `soft0`, which `bareverbs::Device::open("soft0")` opens. Applications reach it as `bareverbs::soft`,
//! to give it other options or to make it misbehave:
//!
//! ```
//! use bareverbs::{Device, Driver, ErrorKind, Mtu};
//! use bareverbs_softnic::{SoftDevice, SoftOptions};
//!
//! let soft = SoftDevice::open(&SoftOptions::new().mtu(Mtu::Bytes1024))?;
//! let device = Device::from_file("soft0", Driver::MLX5, soft.clone())?;
//! assert_eq!(device.port(1)?.mtu, Mtu::Bytes1024);
//!
//! soft.remove();
//! assert_eq!(device.alloc(64).unwrap_err().kind(), ErrorKind::DeviceRemoved);
//! # Ok::<(), bareverbs::Error>(())
//! ```
//!
//! With the feature `pci`, the module of that name serves the same engine to QEMU.
//!
//! # Stability
//!
//! What these pages show is kept in later releases. The engine is exported too, but hidden: it serves this crate's
//! tests, and may change in any release.

mod cm;
#[doc(hidden)]
pub mod engine;
mod faults;
mod firmware;
#[cfg(feature = "pci")]
pub mod pci;
mod soft;

use std::io;
use std::sync::Arc;

use bareverbs_uverbs::DeviceFile;
#[doc(inline)]
pub use engine::Violation;
pub use faults::{Resource, When};
pub use soft::{SoftDevice, SoftOptions};

/// Opens `soft0` with the default settings.
#[doc(hidden)]
pub fn open() -> io::Result<Arc<dyn DeviceFile>> {
    Ok(SoftDevice::open(&SoftOptions::new())?)
}

/// Locks a mutex whose contents stay valid if a holder panics.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
