//! The peer crate, on a device that does nothing, on `soft0`, and on a stand-in for the CUDA driver.

mod allocations;
mod attach;
mod commit;
mod cuda;
mod gpu_memory;
mod model;
mod peek;
mod rig;
mod rollback;
mod stand_in;
mod streams;
