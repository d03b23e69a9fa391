//! A userspace provider for ConnectX-5 and later adapters.
//!
//! The formats ([`wqe`], [`cqe`]) need no device. The queues ([`SendQueue`], [`ReceiveQueue`],
//! [`CompletionQueue`]) are the rings and doorbells themselves: they keep no request ids and count no room,
//! so posting is `unsafe`. The `bareverbs` crate builds the safe API on them.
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

pub use clock::Clock;
pub use completion_queue::{CompletionQueue, CqHandle, CqOptions, CqeSize, Next};
pub use context::Context;
pub use counter::{CqIndex, WqeCounter};
pub use dc_target::DcTarget;
pub use error::{Error, Result};
pub use fields::Field;
pub use placement::{Placement, Purpose};
pub use queue_pair::{QpHandle, QpOptions, QueuePair, Transport, WqeReader};
pub use receive_queue::ReceiveQueue;
pub use send_queue::deferred::{Doorbell, SendMark, write_blueflame};
pub use send_queue::{SendQueue, ShortWqe};
pub use shared_receive_queue::{SharedReceiveQueue, SrqHandle};
pub use sizing::Geometry;
