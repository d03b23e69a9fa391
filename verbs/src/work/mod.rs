//! Work requests, and the accounting of those in flight.

mod payload;
mod refusal;
mod registry;
mod request;
mod shared_slots;
mod tracker;

pub(crate) use payload::SendLimits;
pub(crate) use payload::sealed::Payload;
pub use payload::{Gather, RawSegment, Sink, Source};
pub use refusal::{PostError, Refusal};
pub(crate) use registry::{Lease, Owner, Registry, Table};
pub(crate) use request::Parts;
pub use request::Request;
pub(crate) use shared_slots::SharedSlots;
pub(crate) use tracker::{Poster, Record, Sequence, SlotStretch, Tracker};
