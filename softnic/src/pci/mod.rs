//! The PCI door: the engine as a ConnectX-5 virtual function, for a QEMU guest's unmodified drivers.
//!
//! ```no_run
//! use bareverbs_softnic::pci::{Link, Server};
//!
//! let summary = Server::bind("connectx.socket", Link::Roce)?.serve(|record| eprintln!("{record}"))?;
//! assert_eq!(summary.violations, 0);
//! # Ok::<(), std::io::Error>(())
//! ```

mod bursts;
mod command_queue;
mod commands;
mod config;
mod counters;
mod ethernet;
mod event_queue;
mod function;
#[cfg(test)]
mod fuzz;
mod memory;
mod numbers;
mod platform;
mod record;
mod server;
mod stubs;
#[cfg(test)]
mod tests;

pub use self::record::{Record, Summary};
pub use self::server::Server;

/// What the function's port is plugged into.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Link {
    /// InfiniBand. There is no subnet administrator, so rdma_cm does not work.
    InfiniBand,
    /// RoCE. The guest gets a network interface too, which drops every frame.
    Roce,
}
