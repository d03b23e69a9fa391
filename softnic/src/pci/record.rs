//! What the function tells of its work.

use std::fmt;

use bareverbs_mlx5::Field;
use bareverbs_mlx5::cqe::Cqe;
use bareverbs_mlx5::devx::Mailbox;
use bareverbs_mlx5::wqe::Wqe;

use crate::engine::Violation;

/// One thing that has happened. It prints as one line, whose first word is its kind.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Record<'a> {
    /// A firmware command has run. The guest has not seen the reply yet.
    #[non_exhaustive]
    Command {
        /// The command.
        command: &'a Mailbox,
        /// Its reply.
        reply: &'a Mailbox,
        /// Why it was refused, if it was.
        reason: Option<&'a str>,
    },
    /// The execution of a send WQE begins, or begins again.
    #[non_exhaustive]
    Wqe {
        /// The queue pair's number.
        qp: u32,
        /// The WQE.
        wqe: &'a Wqe<'a>,
    },
    /// A CQE is being written.
    #[non_exhaustive]
    Cqe {
        /// The completion queue's number.
        cq: u32,
        /// The CQE.
        cqe: &'a Cqe,
    },
    /// The guest has done what a card would not forgive.
    Violation(&'a Violation),
}

impl fmt::Display for Record<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Command { command, reply, reason: None } => write!(f, "command {command} -> {reply}"),
            Self::Command { command, reply, reason: Some(why) } => {
                write!(f, "command {command} -> {reply} ({why})")
            }
            Self::Wqe { qp, wqe } => write!(f, "wqe qp={qp:#x}{}", OneLine(&wqe.fields())),
            Self::Cqe { cq, cqe } => write!(f, "cqe cq={cq:#x}{}", OneLine(&cqe.fields())),
            Self::Violation(violation) => write!(f, "violation {violation}"),
        }
    }
}

struct OneLine<'a>(&'a [Field]);

impl fmt::Display for OneLine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut segment = "";
        for field in self.0 {
            match std::mem::replace(&mut segment, field.segment) == field.segment {
                true => write!(f, ", {} {}", field.name, field.value)?,
                false => write!(f, " | {segment}: {} {}", field.name, field.value)?,
            }
        }
        Ok(())
    }
}

/// What has happened over a whole connection.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// Firmware commands.
    pub commands: u64,
    /// Those of them that were refused.
    pub refused: u64,
    /// Send WQEs of queue pairs, counted once for each try.
    pub wqes: u64,
    /// Doorbells that carried a copy of their WQE.
    pub blueflame_copies: u64,
    /// Arms that were ignored because their sequence number was stale.
    pub stale_arms: u64,
    /// Violations.
    pub violations: u64,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { commands, refused, wqes, blueflame_copies, stale_arms, violations } = self;
        write!(
            f,
            "summary commands={commands} refused={refused} wqes={wqes} blueflame_copies={blueflame_copies} \
             stale_arms={stale_arms} violations={violations}"
        )
    }
}
