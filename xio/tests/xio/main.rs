//! The crate as its users see it, on `soft0`.

mod allocation;
#[cfg(feature = "tokio")]
mod asynchronous;
mod closing;
mod event_loop;
mod flow;
mod hostile;
mod large;
mod messages;
mod pools;
mod reconnect;
mod sessions;
mod support;
