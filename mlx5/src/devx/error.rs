//! Why a firmware command failed.

use bareverbs_uverbs as uverbs;

use super::layout::reply;
use super::{Mailbox, Opcode, Status};

/// The result of a DEVX request.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a DEVX request failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The device was opened without DEVX, because it was refused.
    #[error("the device has no DEVX: its firmware lacks user contexts (the capability log_max_uctx is 0)")]
    Unavailable,
    /// The firmware refused a command.
    #[error("the firmware refused {opcode} with {status}, syndrome {syndrome:#x}: {}", status.meaning())]
    #[non_exhaustive]
    Firmware {
        /// The command.
        opcode: Opcode,
        /// The kind of failure.
        status: Status,
        /// The firmware's own number for the check that failed.
        syndrome: u32,
    },
    /// The kernel did not pass a command on.
    #[error(
        "{opcode} did not reach the firmware: {}; the kernel takes only certain opcodes through each of \
         execute, create, modify and query, and only for the object that the command names",
        cause.cause()
    )]
    #[non_exhaustive]
    Rejected {
        /// The command.
        opcode: Opcode,
        /// The kernel's answer.
        cause: uverbs::Error,
    },
    /// The kernel refused something other than a command.
    #[error(transparent)]
    Kernel(#[from] uverbs::Error),
}

impl Error {
    /// The kernel hands back a reply only with `EREMOTEIO`, so a status in it is the firmware's.
    pub(super) fn of_command(reply: &Mailbox, cause: uverbs::Error) -> Self {
        let opcode = reply.opcode();
        match Status::new(reply.get(reply::STATUS) as u8) {
            Status::OK if cause.errno().is_none() => Self::Kernel(cause),
            Status::OK => Self::Rejected { opcode, cause },
            status => Self::Firmware { opcode, status, syndrome: reply.get(reply::SYNDROME) as u32 },
        }
    }

    /// The firmware's status, if it was the firmware that refused.
    pub fn status(&self) -> Option<Status> {
        match self {
            Self::Firmware { status, .. } => Some(*status),
            _ => None,
        }
    }
}
