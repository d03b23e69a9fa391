//! Completions, and the queues that they arrive on.

mod census;
mod entry;
mod handle;
mod queue;
mod settle;
mod status;
mod timestamp;
mod wait;

pub use entry::{Completion, Operation};
pub use handle::CqHandle;
pub(crate) use handle::{LingeringRoom, Reservation, Shared as CqShared};
pub use queue::{CompletionQueue, CqOptions};
pub use status::Status;
pub use timestamp::{Clock, Timestamp};
