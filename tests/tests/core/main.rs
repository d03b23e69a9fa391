//! The provider and the safe API, on the null device and on `soft0`.

mod accounting;
mod adapters;
mod allocation;
mod batches;
mod connecting;
mod features;
mod fork;
mod formats;
mod loans;
mod loopholes;
mod manual;
mod memory;
mod ownership;
mod processes;
mod rings;
mod vectors;
