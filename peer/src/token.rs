//! Descriptors together with the one right to run them.

use std::fmt;

use bareverbs::Error;

use crate::Op;
use crate::blocks::Block;
use crate::order::Ticket;

/// The descriptors that start some requests. It goes into a [list](crate::List::send), or is
/// [rolled back](crate::PeerQueuePair::rollback).
///
/// If it is dropped, later commits are refused until
/// [`rollback_unsubmitted`](crate::PeerQueuePair::rollback_unsubmitted) has taken its requests back.
///
/// ```compile_fail,E0382
/// # use bareverbs_peer::*;
/// fn run_and_roll_back(qp: &mut PeerQueuePair, list: &mut List, commit: Commit<'_>) {
///     list.send(commit);
///     qp.rollback(commit);
/// }
/// ```
#[must_use = "its requests start only when an executor runs it"]
pub struct Commit<'s> {
    pub(crate) ops: &'s [Op],
    /// `None` if nothing had been posted.
    pub(crate) ticket: Option<Ticket>,
    pub(crate) requests: u32,
    pub(crate) completions: u32,
}

impl<'s> Commit<'s> {
    /// The most descriptors that a commit has.
    pub const MAX_OPS: usize = 3;

    /// Its descriptors, in the caller's storage. There are none if nothing had been posted.
    pub fn ops(&self) -> &'s [Op] {
        self.ops
    }

    /// How many requests it starts.
    pub fn requests(&self) -> u32 {
        self.requests
    }

    /// How many CQEs they yield if they succeed, and at least if they fail. That counts an unsignalled request
    /// that filled the send queue, which is always signalled.
    pub fn completions(&self) -> u32 {
        self.completions
    }
}

/// The descriptors that wait for one CQE, which the CPU cannot poll until they have run. It goes into a
/// [list](crate::List::wait), or is aborted.
///
/// ```compile_fail,E0382
/// # use bareverbs_peer::*;
/// fn abort_twice(peek: Peek<'_>) {
///     peek.abort();
///     peek.abort();
/// }
/// ```
#[must_use = "dropping a peek aborts it"]
pub struct Peek<'s> {
    pub(crate) ops: &'s [Op],
    pub(crate) block: Block,
    pub(crate) index: u64,
}

impl<'s> Peek<'s> {
    /// The most descriptors that a peek has.
    pub const MAX_OPS: usize = 2;

    /// Its descriptors, in the caller's storage.
    pub fn ops(&self) -> &'s [Op] {
        self.ops
    }

    /// The [absolute position](crate::Position::Absolute) of its entry.
    pub fn index(&self) -> u64 {
        self.index
    }

    /// Lets the CPU have the entry, as dropping it does.
    pub fn abort(self) {}
}

/// Why a commit was not rolled back, together with the commit. The queue pair is unchanged.
pub struct RollbackError<'s> {
    pub(crate) error: Error,
    pub(crate) commit: Commit<'s>,
}

impl<'s> RollbackError<'s> {
    /// Takes the commit back.
    pub fn into_commit(self) -> Commit<'s> {
        self.commit
    }
}

impl From<RollbackError<'_>> for Error {
    fn from(refusal: RollbackError<'_>) -> Self {
        refusal.error
    }
}

impl std::error::Error for RollbackError<'_> {}

impl fmt::Display for RollbackError<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl fmt::Debug for RollbackError<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl fmt::Debug for Commit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Commit").field("requests", &self.requests).field("ops", &self.ops).finish()
    }
}

impl fmt::Debug for Peek<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Peek").field("index", &self.index).field("ops", &self.ops).finish()
    }
}
