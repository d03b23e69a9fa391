//! Completion queues.

pub mod features;
pub mod notification;
pub mod polling;
