//! Connections, descriptors, tasks, futures and the examples, on `soft0`. What must hold on every device is in
//! `bareverbs selftest`.

#![cfg(feature = "soft")]

mod addresses;
mod descriptors;
mod examples;
mod futures;
mod scale;
mod strangers;
mod support;
mod tasks;
