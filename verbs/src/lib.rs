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
//!
//! # Conventions
//!
//! These hold in `bareverbs-xio`, `bareverbs-rdmo` and `bareverbs-peer` too.
//!
//! - Options start from `new()`, have a setter for each field, and are passed by reference. Where a call has a short
//!   form with the defaults, the long one ends in `_with`.
//! - `poll` never blocks. When its time is up, a `wait` fails as [`TimedOut`](ErrorKind::TimedOut), and a `next_`
//!   returns `None`. `Duration::MAX` is no limit.
//! - An error's `kind()` is for programs, and its text for people. A call that refuses a buffer hands it back.
//! - A number of yours is an `id` on a request to a device or a worker, and a `tag` on anything else.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `soft` (default) | The software device, `soft0`. |
//! | `tokio` | Futures that a Tokio runtime wakes, with no thread of their own. |
//! | `trace` | A record of every WQE, doorbell and CQE, in the file that `BAREVERBS_TRACE` names. |
//!
//! # Stability
//!
//! What these pages show is kept in later releases. Hidden items serve the other crates of bareverbs, and may change
//! in any release, as may the text of errors and the defaults that tune speed.

pub mod cm;
mod completion;
mod descriptor;
mod device;
mod error;
mod flags;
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
pub use bareverbs_mlx5::{CqeSize, DoorbellMode, Transport};
/// The kernel ABI underneath, for [devices of your own](Device::from_file).
pub use bareverbs_uverbs as uverbs;
pub use bareverbs_uverbs::discovery::Driver;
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
