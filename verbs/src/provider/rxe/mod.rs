//! The provider for the kernel's Soft-RoCE, whose rings the kernel allocates and whose doorbell is a system call.

mod abi;
mod completion_queue;
mod queue_pair;
mod ring;
mod shared_receive_queue;

pub(crate) use abi::{CreateAhResponse, ModifySrq};
pub(crate) use completion_queue::{CompletionQueue, CqRing};
pub(crate) use queue_pair::{QpObject, QueuePair};
pub(crate) use shared_receive_queue::{SharedReceiveQueue, SrqObject};

use bareverbs_mlx5::WqeCounter;

/// What a request's `wr_id` carries, so that its completion can be told in mlx5's terms.
#[derive(Clone, Copy)]
struct RequestName {
    user_index: u32,
    is_receive: bool,
    counter: WqeCounter,
}

impl RequestName {
    /// The user index of a receive that any queue pair may take.
    const SHARED: u32 = u32::MAX;

    fn to_id(self) -> u64 {
        u64::from(self.user_index) << 32 | u64::from(self.is_receive) << 16 | u64::from(self.counter.get())
    }

    fn from_id(id: u64) -> Self {
        Self {
            user_index: (id >> 32) as u32,
            is_receive: id >> 16 & 1 != 0,
            counter: WqeCounter::new(id as u16),
        }
    }
}
