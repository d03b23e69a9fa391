//! Connections by address, through the connection manager (rdma_cm).
//!
//! You open the device and may create the queue pair; this module connects it. [`Listener`] and [`Connection`]
//! block, like their namesakes in `std::net`. A [`Channel`] never does, and drives any number of listeners and
//! connections from one descriptor.
//!
//! ```
//! # #[cfg(feature = "soft")] {
//! use std::time::Duration;
//! use bareverbs::{Device, Request, cm::Listener};
//!
//! let (device, patience) = (Device::open("soft0")?, Duration::from_secs(30));
//! let listener = Listener::bind(&device, "127.0.0.1:0")?;
//! let address = listener.local_addr();
//! let client = std::thread::spawn(move || {
//!     let (mut connection, mut cq) = device.connect(address)?;
//!     connection.post(Request::send(b"hello"))?;
//!     cq.wait(patience)?.check()
//! });
//!
//! let (mut connection, mut cq) = listener.accept(patience)?;
//! let buffer = connection.device().alloc(64)?;
//! connection.post_receive(0, buffer)?;
//! assert_eq!(cq.wait(patience)?.into_result()?.received_len(), 5);
//! client.join().unwrap()?;
//! # }
//! # Ok::<(), bareverbs::Error>(())
//! ```
//!
//! # Addresses
//!
//! Anything that `std::net` takes will do, and a GID is written as an IPv6 address. Looking a name up blocks.
//! A loopback address means this host on every device, and a listener on one admits no other host.
//!
//! The path decides the port, the GID, the MTU and the PSNs, whatever the queue pair's options say.

mod address;
mod attempt;
mod blocking;
mod channel;
mod failure;
mod ip_header;
mod link;
mod table;

use std::net::IpAddr;
use std::time::Duration;

use bareverbs_uverbs::cm::abi;

pub(crate) use address::look_up;
pub use blocking::{Connection, Listener};
pub use channel::Channel;
pub use link::{Incoming, Link};

use crate::options::options;
use crate::{Error, Result};

/// The most private data that a request carries. It arrives padded with zeros to this length.
pub const CONNECT_DATA_BYTES: usize = abi::CONNECT_DATA_BYTES;
/// The most private data that an acceptance carries. It arrives padded with zeros to this length.
pub const ACCEPT_DATA_BYTES: usize = abi::ACCEPT_DATA_BYTES;
/// The most private data that a rejection carries. It arrives padded with zeros to this length.
pub const REJECT_DATA_BYTES: usize = abi::REJECT_DATA_BYTES;

options! {
    /// How a connection is made. A listener's options apply to the connections that it takes.
    CmOptions {
        /// How long connecting may take, from the first step to the last, and how long disconnecting may.
        timeout: Duration = Duration::from_secs(10),
        /// How many requests may wait for a listener to read them.
        backlog: u32 = 1024,
        /// As [`ConnectOptions::ack_timeout`](crate::ConnectOptions::ack_timeout).
        ack_timeout: Duration = Duration::from_millis(67),
        /// As [`ConnectOptions::retries`](crate::ConnectOptions::retries).
        retries: u8 = 7,
        /// As [`ConnectOptions::rnr_delay`](crate::ConnectOptions::rnr_delay).
        rnr_delay: Duration = Duration::from_micros(640),
    }
    optional {
        /// As [`ConnectOptions::rnr_retries`](crate::ConnectOptions::rnr_retries).
        rnr_retries: u8,
        /// The traffic class, which rdma_cm calls the type of service. The client's applies to both directions.
        traffic_class: u8,
        /// The local address to connect from, in place of the one that the routing table gives.
        source: IpAddr,
    }
}

impl CmOptions {
    fn check(&self) -> Result<()> {
        Error::check_limit("the number of retries", self.retries, 7u8)?;
        Error::check_limit("the number of RNR retries", self.rnr_retries.unwrap_or(0), 6u8)
    }
}

/// Something that has happened to a listener or a connection.
#[derive(Debug)]
#[non_exhaustive]
pub struct Event {
    /// The listener's tag, or the [tag](crate::QpOptions::tag) of the connection's queue pair.
    pub tag: u64,
    /// What has happened.
    pub kind: EventKind,
}

/// What has happened to a listener or a connection.
#[derive(Debug)]
#[non_exhaustive]
pub enum EventKind {
    /// A client asks this listener for a connection.
    Request(Incoming),
    /// This side has failed to examine a request, and so has rejected it. The listener goes on.
    RequestFailed(Error),
    /// The server has accepted. Call [`Link::establish`], and the connection is up.
    Accepted,
    /// The client of an accepted connection is ready.
    Established,
    /// One side has closed the connection, or the peer's process has ended. No event follows.
    /// [Fail](crate::QueuePair::fail) the queue pair to get its buffers back, or drop it.
    Disconnected,
    /// The connection could not be made, or the device has been removed. No event follows.
    Failed(Error),
    /// The local address has moved to another port, as when a bond fails over.
    AddressChanged,
}

fn check_data(data: &[u8], limit: usize) -> Result<()> {
    Error::check_limit("the length of the private data", data.len() as u64, limit as u64)
}
