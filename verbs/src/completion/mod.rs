//! Completions, and the queues that they arrive on.

mod entry;
mod handle;
mod queue;
mod status;
mod wait;

pub use entry::{Completion, Operation};
pub use handle::CqHandle;
pub(crate) use handle::Reservation;
pub use queue::{CompletionQueue, CqOptions};
pub use status::Status;
