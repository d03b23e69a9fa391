//! The Linux RDMA kernel ABI, with no libibverbs underneath.
//!
//! This crate finds devices ([`discovery`]), encodes `RDMA_VERBS_IOCTL` requests ([`Command`]) and owns the
//! kernel's objects ([`Context`], [`Object`]). It knows no device: a provider passes its own driver data
//! through. Applications use the `bareverbs` crate instead.
//!
//! Everything reaches the device through [`DeviceFile`], so a software device can stand in for the kernel.
//!
//! ```
//! for device in bareverbs_uverbs::discovery::devices()? {
//!     println!("{} is driven by {} through {}", device.name, device.driver, device.node.display());
//! }
//! # Ok::<(), bareverbs_uverbs::Error>(())
//! ```

pub mod abi;
pub mod cm;
mod command;
mod context;
mod decode;
pub mod discovery;
mod error;
mod events;
mod file;
mod fork;
mod mapping;
mod objects;
mod placement;
mod sharing;
mod types;

pub use command::Command;
pub use context::{Context, DriverData, Object};
pub use decode::Call;
pub use error::{Error, Result};
pub use events::{CompletionChannel, wait_readable};
pub use file::{Attendant, DeviceFile, KernelFile};
pub use fork::Process;
pub use mapping::{Mapping, page_size};
pub use objects::{CqRequest, QpRequest, Region};
pub use placement::huge_page_size;
pub use sharing::{DmaBufRange, SrqRequest};
pub use types::{Gid, GidEntry, GidKind, LinkLayer, Mtu, PortState, QpState};
