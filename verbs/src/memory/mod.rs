//! Registered memory, in the kinds that the safety model allows.

mod allocation;
mod any;
mod buffer;
mod device_buffer;
mod exposed;
mod list;
mod options;
mod pool;
mod remote;
mod span;
mod window;
mod window_keys;

pub(crate) use any::sealed::Spanned;
pub use any::{AnyBuffer, Held};
use bareverbs_uverbs::abi::verbs::access;
pub use buffer::{Buffer, SharedBuffer};
pub use device_buffer::DeviceBuffer;
pub use exposed::ExposedBuffer;
pub use list::BufferList;
pub use options::{MemoryOptions, Pages};
pub use pool::Pool;
pub use remote::RemoteBuffer;
pub use window::Window;
pub(crate) use window::WindowHold;
pub(crate) use window_keys::WindowKeys;

crate::flags! {
    /// What a peer may do. It needs the right on both the memory and the queue pair.
    Access {
        /// It may write.
        WRITE = access::REMOTE_WRITE,
        /// It may read.
        READ = access::REMOTE_READ,
        /// It may compare-and-swap and fetch-and-add.
        ATOMIC = access::REMOTE_ATOMIC,
    }
}
