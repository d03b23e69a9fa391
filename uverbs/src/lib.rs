//! The Linux RDMA kernel ABI, with no libibverbs underneath.
//!
//! This crate finds devices ([`discovery`]), encodes `RDMA_VERBS_IOCTL` requests and owns the kernel's objects. It
//! knows no device: a provider passes its own driver data through. Applications use the `bareverbs` crate, which
//! has this one as `bareverbs::uverbs`.
//!
//! Everything reaches the device through [`DeviceFile`], so a software device can stand in for the kernel.
//!
//! ```
//! for device in bareverbs_uverbs::discovery::devices()? {
//!     println!("{} is driven by {} through {}", device.name, device.driver, device.node.display());
//! }
//! # Ok::<(), bareverbs_uverbs::Error>(())
//! ```
//!
//! # Stability
//!
//! What these pages show is kept in later releases. The kernel's structures and the encoder are exported too, but
//! hidden: they serve the other crates of bareverbs, and may change in any release.

#[doc(hidden)]
pub mod abi;
#[doc(hidden)]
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

#[doc(hidden)]
pub use command::Command;
#[doc(hidden)]
pub use context::{Context, DriverData, Object};
#[doc(hidden)]
pub use decode::Call;
pub use error::{Error, Result};
#[doc(hidden)]
pub use events::CompletionChannel;
pub use events::wait_readable;
pub use file::{Attendant, DeviceFile, KernelFile};
pub use fork::Process;
pub use mapping::{Mapping, page_size};
#[doc(hidden)]
pub use objects::{CqRequest, QpRequest, Region};
pub use placement::huge_page_size;
#[doc(hidden)]
pub use sharing::{DmaBufRange, SrqRequest};
pub use types::{Gid, GidEntry, GidKind, LinkLayer, Mtu, PortState, QpState};
