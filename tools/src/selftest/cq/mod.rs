//! Completion queues.

pub mod notification;
pub mod polling;
