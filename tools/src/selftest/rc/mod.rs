//! Reliable connections.

pub mod transfer;
