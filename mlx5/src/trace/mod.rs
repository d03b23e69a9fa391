//! Recording every WQE, doorbell and CQE, and reading such a record back.
//!
//! With the `trace` feature, a process whose `BAREVERBS_TRACE` names a file records there what it does to its
//! queues. Each step is one `write`, so a crash loses nothing, and processes that run at the same time can share
//! the file. While the variable is unset each step costs one branch, and without the feature nothing.
//!
//! The file begins with `BVRBTRC` and a byte for the version, 1. Then come records, with little-endian headers:
//!
//! | Bytes | Field |
//! |---|---|
//! | 8 | nanoseconds on `CLOCK_MONOTONIC` |
//! | 4 | the process |
//! | 4 | the queue's number |
//! | 4 | the position in the queue |
//! | 1 | the [`Kind`] |
//! | 1 | 0 |
//! | 2 | the length of what follows |
//! | any | the bytes that the device sees |

mod reader;
mod writer;

pub use reader::{Reader, Record};
pub(crate) use writer::{Step, completion, is_on, receive, start};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const MAGIC: &[u8; 7] = b"BVRBTRC";
const VERSION: u8 = 1;

bareverbs_uverbs::coded_enums! {
    /// What a [`Record`] records.
    Kind {
        /// A WQE of a connected queue pair, at the time of its doorbell.
        Send = 1 "send WQE",
        /// A WQE with an address vector, at the time of its doorbell.
        AddressedSend = 2 "send WQE",
        Receive = 3 "receive WQE",
        /// The data segments of a WQE on a shared receive queue.
        SharedReceive = 4 "shared receive WQE",
        /// A doorbell of eight bytes. The position is that of the next WQE, as in the doorbell record.
        Doorbell = 5 "doorbell",
        /// A doorbell that carried its whole WQE, of which the record has the first eight bytes.
        BlueFlame = 6 "BlueFlame",
        /// A doorbell that was left to another agent to ring.
        Deferred = 7 "deferred doorbell",
        /// A CQE, at the time when it was consumed.
        Completion = 8 "CQE",
        Arm = 9 "arm",
        /// The process has reached its share of the file, and records no more.
        Stopped = 10 "stopped",
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    time_ns: U64,
    process: U32,
    queue: U32,
    position: U32,
    kind: u8,
    reserved: u8,
    len: U16,
}
