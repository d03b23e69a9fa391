//! The `bareverbs` command, run as a user runs it.

mod bench;
mod bench_failures;
mod contract;
mod decode;
mod doctor;
mod rdmo;
mod samples;
mod selftest;
mod soak;
mod support;
mod trace;
mod xio;
