//! RDMA from Rust with nothing underneath but the kernel.
//!
//! Open a [`Device`], allocate [`Buffer`]s, connect a [`QueuePair`] to a peer's [`Endpoint`], post
//! [`Request`]s, and take their [`Completion`]s from a [`CompletionQueue`].
//!
//! ```
//! # #[cfg(feature = "soft")] {
//! use std::time::Duration;
//! use bareverbs::{Device, QpOptions, Request};
//!
//! let device = Device::open("soft0")?;
//! let mut cq = device.completion_queue(1024)?;
//! let mut alice = device.queue_pair(&cq, &QpOptions::new())?;
//! let mut bob = device.queue_pair(&cq, &QpOptions::new())?;
//! alice.connect(&bob.endpoint())?;
//! bob.connect(&alice.endpoint())?;
//!
//! bob.post_receive(1, device.alloc(64)?)?;
//! alice.post(Request::send(b"hello").unsignalled())?;
//! let mut done = cq.wait(Duration::from_secs(5))?.into_result()?;
//! let buffer = done.take_buffer().expect("a receive returns its buffer");
//! assert_eq!(&buffer[..done.received_len()], b"hello");
//! # }
//! # Ok::<(), bareverbs::Error>(())
//! ```
//!
//! [`cm`] connects by address, [`task`] drives many connections from one thread, and [`future`] makes that async.
//!
//! # Safety model
//!
//! Safe code cannot free or touch memory that the device may still use. Posting moves a buffer into the
//! queue. It comes back with its completion, with a later completion that covers it, or from a successful
//! [reset](QueuePair::reset). A timeout releases nothing, and where the kernel refuses to stop a queue pair
//! its buffers are leaked. Memory that a peer can reach is an [`ExposedBuffer`], and never a Rust reference.
//!
//! Handles may be dropped in any order. In a forked child they are inert.

pub mod cm;
mod completion;
mod descriptor;
mod device;
mod error;
pub mod future;
mod memory;
mod options;
mod provider;
mod queue_pair;
mod shared_receive_queue;
#[cfg(feature = "soft")]
pub mod soft;
mod sync_event;
pub mod task;
mod work;

/// The provider underneath, for [raw access](QueuePair::raw) and for the formats of WQEs and CQEs.
pub use bareverbs_mlx5 as mlx5;
pub use bareverbs_mlx5::Transport;
/// The kernel ABI underneath, for [devices of your own](Device::from_file).
pub use bareverbs_uverbs as uverbs;
pub use bareverbs_uverbs::{Gid, GidEntry, GidKind, LinkLayer, Mtu, PortState, QpState};
pub use completion::{Clock, Completion, CompletionQueue, CqHandle, CqOptions, Operation, Status, Timestamp};
pub use descriptor::{Descriptor, DescriptorFile};
pub use device::{Counters, Device, DeviceInfo, Event, EventKind, Limits, Port, devices};
pub use error::{Error, ErrorKind, Result};
pub use memory::{
    Access, AnyBuffer, Buffer, BufferList, DeviceBuffer, ExposedBuffer, Held, MemoryOptions, Pages, Pool,
    RemoteBuffer, SharedBuffer, Window,
};
pub use queue_pair::{
    AddressHandle, AddressedBatch, Batch, ConnectOptions, DatagramQueuePair, DcInitiator, DcTarget,
    Destination, Endpoint, QpAttributes, QpOptions, QueuePair, SendMark,
};
pub use shared_receive_queue::{SharedReceiveQueue, SrqHandle, SrqOptions};
pub use sync_event::{RemoteEvent, SyncEvent};
pub use work::{Gather, PostError, RawSegment, Refusal, Request, Sink, Source};

/// Locks a mutex whose contents stay valid if a holder panics.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
