//! Lists of descriptors, and their way through an executor.

use std::fmt;
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bareverbs::Result;

use crate::blocks::Block;
use crate::context::Era;
use crate::order::Ticket;
use crate::{Commit, Flag, Op, Peek, PeerContext, invalid};

/// Names something that runs lists one after the other.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StreamId(u64);

impl StreamId {
    /// An id that no other stream has.
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// A commit, a peek or an access to a flag.
pub(crate) struct Step {
    ops: [Op; Commit::MAX_OPS],
    len: usize,
    /// Keeps alive what the descriptors name.
    claim: Claim,
}

enum Claim {
    Send(Ticket),
    Wait(Block),
    Flag(Flag),
}

impl Step {
    pub(crate) fn ops(&self) -> &[Op] {
        &self.ops[..self.len]
    }

    /// Lends this thread to the software device that the step waits for, if it does.
    pub(crate) fn idle(&self) {
        if let Claim::Wait(block) = &self.claim
            && let Some(attendant) = &block.link.attendant
        {
            attendant.idle();
        }
    }

    fn accept(&self, context: &PeerContext, stream: StreamId) -> Result<()> {
        let owner = match &self.claim {
            Claim::Send(ticket) => &ticket.link.context,
            Claim::Wait(block) => &block.link.context,
            Claim::Flag(flag) => flag.context(),
        };
        if !owner.is(context) {
            return Err(invalid(format_args!(
                "it was made for another peer ({}) than the list",
                owner.name()
            )));
        }
        if let Claim::Send(ticket) = &self.claim { ticket.accept(stream) } else { Ok(()) }
    }

    fn settle(&mut self, has_run: bool) {
        match &mut self.claim {
            Claim::Send(ticket) => ticket.settle(has_run),
            Claim::Wait(block) if has_run => block.note_cleared(),
            _ => {}
        }
    }
}

/// Steps that an executor is to run in order, on any of one peer's queues and flags.
///
/// It copies the descriptors, so their storage is free at once. Dropping or clearing it is like dropping the
/// tokens in it.
pub struct List {
    context: PeerContext,
    steps: Vec<Step>,
}

impl List {
    /// An empty list.
    pub fn new(peer: &PeerContext) -> Self {
        Self { context: peer.clone(), steps: Vec::new() }
    }

    /// Adds a step that starts the commit's requests.
    pub fn send(&mut self, commit: Commit<'_>) {
        if let Some(ticket) = commit.ticket {
            self.push(commit.ops, Claim::Send(ticket));
        }
    }

    /// Adds a step that waits for the peek's entry.
    pub fn wait(&mut self, peek: Peek<'_>) {
        self.push(peek.ops, Claim::Wait(peek.block));
    }

    /// Adds a step that sets `flag`.
    pub fn set_flag(&mut self, flag: &Flag, value: u32) {
        self.push(&[Op::Store32 { target: flag.target(), value }], Claim::Flag(flag.clone()));
    }

    /// Adds a step that waits until `flag` has reached `value`, counting cyclically.
    pub fn wait_flag(&mut self, flag: &Flag, value: u32) {
        self.push(&[Op::PollGeq { target: flag.target(), value }], Claim::Flag(flag.clone()));
    }

    fn push(&mut self, ops: &[Op], claim: Claim) {
        let mut step = Step { ops: Default::default(), len: ops.len(), claim };
        step.ops[..ops.len()].copy_from_slice(ops);
        self.steps.push(step);
    }

    /// The number of steps.
    pub fn len(&self) -> usize {
        self.steps.len()
    }

    /// Whether it has no steps.
    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    /// Drops every step.
    pub fn clear(&mut self) {
        self.steps.clear();
    }

    /// The peer that it is for.
    pub fn peer(&self) -> &PeerContext {
        &self.context
    }

    /// Moves the steps to an executor of your own, which runs them behind the earlier lists of `stream`.
    ///
    /// It fails, and leaves the list as it was, if a step is another peer's, or if a commit has been rolled back,
    /// is out of order, or follows unfinished commits on another stream.
    pub fn hand_over(&mut self, stream: StreamId) -> Result<InFlight> {
        self.context.check_process()?;
        let era = self.context.era();
        for index in 0..self.steps.len() {
            if let Err(error) = self.steps[index].accept(&self.context, stream) {
                self.steps[..index].iter_mut().for_each(|step| step.settle(false));
                return Err(error.context(format_args!("cannot submit step {index}")));
            }
        }
        Ok(InFlight { steps: ManuallyDrop::new(mem::take(&mut self.steps)), era: ManuallyDrop::new(era) })
    }
}

/// A list in an executor's hands. It keeps the rings and doorbell pages that it names alive until it is
/// [finished](Self::finish), and for ever if it is dropped instead.
#[must_use = "dropping it leaks the queues that it names"]
pub struct InFlight {
    pub(crate) steps: ManuallyDrop<Vec<Step>>,
    era: ManuallyDrop<Arc<Era>>,
}

impl InFlight {
    /// The descriptors of each step.
    pub fn steps(&self) -> impl ExactSizeIterator<Item = &[Op]> {
        self.steps.iter().map(Step::ops)
    }

    /// Gives up all steps but the first `keep`. Their peeks are aborted, and their commits are left to
    /// [`rollback_unsubmitted`](crate::PeerQueuePair::rollback_unsubmitted).
    ///
    /// # Safety
    /// No descriptor of those steps has run or ever will, nor one of a list that the stream has behind this one.
    pub unsafe fn truncate(&mut self, keep: usize) {
        let keep = keep.min(self.steps.len());
        self.steps.drain(keep..).for_each(|mut step| step.settle(false));
    }

    /// Lets go of what the list names.
    ///
    /// # Safety
    /// Each of its descriptors has run once, in order, and none is going to run again.
    pub unsafe fn finish(self) {
        ManuallyDrop::into_inner(self.steps).into_iter().for_each(|mut step| step.settle(true));
        drop(ManuallyDrop::into_inner(self.era));
    }
}

impl fmt::Debug for List {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.steps.iter().map(Step::ops)).finish()
    }
}

impl fmt::Debug for InFlight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.steps()).finish()
    }
}
