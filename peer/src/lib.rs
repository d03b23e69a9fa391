//! Lets a peer device, such as a GPU, start sends and wait for their completions with the CPU out of the way.
//!
//! The CPU posts requests to a [`PeerQueuePair`], which rings no doorbell. A [`Commit`] holds the descriptors
//! that would ring it, and a [`Peek`] those that wait for an entry of a [`PeerCompletionQueue`]. They go into a
//! [`List`], which an executor runs later, in order with its other work: the [`CpuExecutor`] on a thread, or
//! `cuda::CudaExecutor` (feature `cuda`) on a CUDA stream.
//!
//! ```
//! use std::time::Duration;
//! use bareverbs::{CqOptions, Device, QpOptions, Request};
//! use bareverbs_peer::{CpuExecutor, List, Op, PeerContext, Position};
//!
//! let (device, peer) = (Device::open("soft0")?, PeerContext::cpu());
//! let mut receives = peer.completion_queue(&device, &CqOptions::new())?;
//! let sends = device.completion_queue(1024)?;
//! let mut alice = peer.queue_pair(&device, &sends, &QpOptions::new())?;
//! let mut bob = peer.queue_pair(&device, &receives, &QpOptions::new())?;
//! alice.connect(&bob.endpoint())?;
//! bob.connect(&alice.endpoint())?;
//! bob.post_receive(1, device.alloc(64)?)?;
//! alice.post(Request::send(b"hello"))?;
//!
//! let (mut list, mut storage) = (List::new(&peer), [Op::default(); 3]);
//! list.send(alice.commit(&mut storage)?);
//! list.wait(receives.peek(Position::NEXT, &mut storage)?);
//! let mut executor = CpuExecutor::new()?;
//! executor.run(|| println!("before the send"))?;
//! executor.submit(&mut list)?;
//! executor.run(|| println!("after the receive"))?;
//! executor.synchronize(Duration::from_secs(30))?;
//! assert_eq!(receives.wait(Duration::from_secs(30))?.into_result()?.received_len(), 5);
//! # Ok::<(), bareverbs::Error>(())
//! ```
//!
//! # Safety model
//!
//! A token cannot be cloned, and running it, rolling it back or aborting it uses it up. Commits are accepted only
//! in their order, on one stream at a time, and a rollback stops at the first that an executor holds. So no buffer
//! comes back while its request may still start. An executor keeps alive whatever its descriptors name.

mod blocks;
mod completion_queue;
mod context;
mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod flag;
mod list;
mod op;
mod order;
mod patience;
mod peer;
mod queue_pair;
mod registered;
mod token;
mod wake;

use bareverbs::{Error, ErrorKind};
pub use completion_queue::{AnyCompletionQueue, PeerCompletionQueue, Position};
pub use context::PeerContext;
pub use cpu::{CpuExecutor, CpuOptions};
pub use flag::Flag;
pub use list::{InFlight, List, StreamId};
pub use op::{Capabilities, Fence, Op, Target};
pub use peer::{BufferRequest, Directions, Memory, Peer, Region};
pub use queue_pair::PeerQueuePair;
pub use token::{Commit, Peek, RollbackError};

fn invalid(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

/// Locks a mutex whose contents stay valid if a holder panics.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
