//! Why a command fails.

use bareverbs_mlx5::devx::layout::reply;
use bareverbs_mlx5::devx::{Mailbox, Status};

use crate::engine::{Refused, Violation};

pub(crate) type Outcome<T = ()> = Result<T, Refusal>;

/// A status, and the reason that real firmware would hide behind a syndrome.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Refusal {
    pub(crate) status: Status,
    pub(crate) reason: &'static str,
}

impl Refusal {
    pub(crate) const UNKNOWN_COMMAND: Self = Self::new(Status::BAD_OPCODE, "the model lacks this command");
    pub(crate) const EXHAUSTED: Self =
        Self::new(Status::NO_RESOURCES, "every number for such an object is taken");

    pub(crate) const fn new(status: Status, reason: &'static str) -> Self {
        Self { status, reason }
    }

    /// As on a card, the syndrome is an arbitrary number that tells one check from another.
    fn syndrome(&self) -> u32 {
        self.reason.bytes().fold(0, |sum, byte| (sum * 31 + u32::from(byte)) & 0xff_ffff)
    }

    pub(crate) fn reply_to(&self, command: &Mailbox) -> Mailbox {
        command.blank_reply().with(reply::STATUS, self.status.code()).with(reply::SYNDROME, self.syndrome())
    }
}

/// Refuses with `status` unless `condition` holds.
pub(crate) fn require(condition: bool, status: Status, reason: &'static str) -> Outcome {
    if condition { Ok(()) } else { Err(Refusal::new(status, reason)) }
}

impl From<Refused> for Refusal {
    fn from(refused: Refused) -> Self {
        match refused {
            Refused::Missing => {
                Self::new(Status::BAD_RESOURCE, "an object that the command names does not exist")
            }
            Refused::InUse => Self::new(Status::BAD_RESOURCE_STATE, "a queue pair still uses this object"),
            Refused::BadSize(_) => {
                Self::new(Status::BAD_PARAMETER, "the size of a ring or of its entries is impossible")
            }
            Refused::Violation(Violation::IllegalTransition { .. }) => {
                Self::new(Status::BAD_QP_STATE, "the transition is illegal")
            }
            Refused::Violation(_) => Self::new(Status::BAD_PARAMETER, "the command is a violation"),
        }
    }
}
