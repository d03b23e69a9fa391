//! Reliable connections.

pub mod atomic;
pub mod failure;
pub mod flow;
pub mod lifecycle;
pub mod transfer;
