//! A userspace provider for ConnectX-5 and later adapters.
//!
//! The formats ([`wqe`], [`cqe`]) need no device. The queues ([`SendQueue`], [`ReceiveQueue`],
//! [`CompletionQueue`]) are the rings and doorbells themselves: they keep no request ids and count no room,
//! so posting is `unsafe`. The `bareverbs` crate creates them and builds the safe API on them. It has this crate as
//! `bareverbs::mlx5`, and lends them out through `QueuePair::raw`, `CompletionQueue::raw` and `Device::mlx5`.
//!
//! ```
//! use bareverbs_mlx5::wqe::{Addressing, Opcode, Wqe};
//!
//! let bytes = [
//!     0x00, 0x00, 0x07, 0x0a, 0x00, 0x01, 0x23, 0x02, 0, 0, 0, 0x08, 0, 0, 0, 0, // control
//!     0x80, 0x00, 0x00, 0x02, b'h', b'i', 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, // inline data
//! ];
//! let wqe = Wqe::parse(&bytes, Addressing::Connected)?;
//! assert_eq!(wqe.opcode(), Opcode::Send);
//! assert_eq!(wqe.control().qp_number(), 0x123);
//! println!("{wqe}");
//! # Ok::<(), bareverbs_mlx5::wqe::DecodeError>(())
//! ```
//!
//! # Stability
//!
//! What these pages show is kept in later releases, but for the implementations of `zerocopy`'s traits: use
//! `from_bytes` and `to_bytes`. Whatever else is exported is hidden, serves the other crates of bareverbs, and may
//! change in any release.

#[doc(hidden)]
pub mod abi;
mod address;
mod backing;
pub mod barrier;
mod clock;
mod completion_queue;
mod context;
mod counter;
pub mod cqe;
mod dc_target;
pub mod devx;
mod endian;
mod error;
mod fields;
mod mmio;
mod placement;
mod queue_pair;
mod receive_queue;
mod record;
mod send_queue;
mod shared_receive_queue;
mod sizing;
#[cfg(feature = "trace")]
pub mod trace;
pub mod uar;
pub mod wqe;

pub use completion_queue::{CompletionQueue, CqHandle, CqeSize};
pub use context::Context;
pub use counter::{CqIndex, WqeCounter};
pub use endian::{Be16, Be32, Be64};
pub use fields::Field;
pub use placement::{Placement, Purpose};
pub use queue_pair::{QpHandle, QueuePair, Transport};
pub use receive_queue::ReceiveQueue;
pub use send_queue::SendQueue;
pub use send_queue::deferred::{Doorbell, SendMark, write_blueflame};
pub use uar::DoorbellMode;
#[doc(hidden)]
pub use {
    clock::Clock,
    completion_queue::{CqOptions, Next},
    dc_target::DcTarget,
    error::{Error, Result},
    queue_pair::{QpOptions, WqeReader},
    send_queue::{ShortWqe, stretch::Stretch},
    shared_receive_queue::{SharedReceiveQueue, SrqHandle},
    sizing::Geometry,
};
