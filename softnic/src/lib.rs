//! A ConnectX in software.
//!
//! One engine reads the WQE bytes and writes the CQE bytes that the hardware would, and reports by name what
//! a card would drop, misread or hang on. [`SoftDevice`] puts it behind the uverbs ABI, inside the process: that
//! is `soft0`, which `bareverbs::Device::open("soft0")` opens. Open it from here to change its settings or to
//! make it misbehave:
//!
//! ```
//! use bareverbs_softnic::{SoftOptions, SoftDevice};
//! use bareverbs_uverbs::Mtu;
//!
//! let soft = SoftDevice::open(&SoftOptions::new().mtu(Mtu::Bytes1024))?;
//! // `bareverbs::Device::from_file("soft0", Driver::MLX5, soft.clone())` puts the safe API on it.
//! let context = bareverbs_mlx5::Context::open(soft.clone())?;
//! assert_eq!(context.uverbs().query_port(1)?.active_mtu, Mtu::Bytes1024.code());
//! soft.set_unplugged(true);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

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
