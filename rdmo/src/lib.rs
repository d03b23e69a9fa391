//! Remote append, scatter and flush over RDMA.
//!
//! An [`Initiator`] sends an operation to a [`Worker`], on a DPU or in any process, which applies it to the
//! memory of a [`Target`] by one-sided access. The target spends no CPU on it. An append costs its sender no
//! round trip, and a published cursor never covers bytes that have not arrived.
//!
//! ```
//! use std::sync::atomic::{AtomicBool, Ordering};
//! use bareverbs::{Access, Device};
//! use bareverbs_rdmo::{Initiator, Log, Target, Worker};
//!
//! static STOP: AtomicBool = AtomicBool::new(false);
//! let device = Device::open("soft0")?;
//! let worker = Worker::bind(&device, "127.0.0.1:0")?;
//! let address = worker.local_addr();
//! let worker = std::thread::spawn(|| worker.run(&STOP));
//!
//! // The target's first word is a cursor, which points just behind itself.
//! let mut target = Target::connect(&device, address)?;
//! target.client_init(0)?;
//! let memory = device.expose(4096, Access::READ | Access::WRITE)?;
//! let region = target.mr_register(&memory)?;
//! memory.word(0)?.store(region.address() + 8, Ordering::Release);
//! let ticket = target.rq_create()?;
//!
//! // The ticket and the region can travel to another host as text.
//! let mut initiator = Initiator::connect(&device, &ticket)?;
//! initiator.append(&Log::new(&region, 0, &region), b"hello")?;
//! initiator.flush()?;
//!
//! let mut record = [0; 5];
//! assert_eq!(memory.word(0)?.load(Ordering::Acquire), region.address() + 13);
//! memory.read(8, &mut record)?;
//! assert_eq!(&record, b"hello");
//!
//! STOP.store(true, Ordering::Relaxed);
//! worker.join().expect("the worker does not panic")?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The commands and requests are those of DOCA's RDMO, byte for byte. DOCA carries them over UCX and this crate
//! over reliable connections, so the two do not interoperate.

mod cm;
mod error;
mod initiator;
mod link;
mod mappable;
mod names;
mod options;
mod target;
#[cfg(test)]
mod tests;
mod uplink;
mod wire;
mod worker;

pub use error::{Error, ErrorKind, FailedOperations, Result};
pub use initiator::{Batch, Initiator, Piece};
pub use mappable::MappableBuffer;
pub use names::{Log, Region, RqId, Ticket};
pub use options::{ConnectOptions, WorkerOptions};
pub use target::{Answer, Command, Departure, Outcome, Target};
pub use worker::{Counters, Worker};

/// The version of RDMO that all roles speak. A connection to any other is refused.
pub const VERSION: u8 = 1;
/// The port of `bareverbs rdmo-worker`, unless it is given another.
pub const DEFAULT_PORT: u16 = 18520;
