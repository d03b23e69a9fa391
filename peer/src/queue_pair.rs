//! A queue pair whose doorbell a peer rings: post, commit and roll back.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

use bareverbs::mlx5::Doorbell;
use bareverbs::mlx5::wqe::BLOCK_BYTES;
use bareverbs::{
    Completion, CompletionQueue, ConnectOptions, CqHandle, Device, Endpoint, PostError, QpOptions, QueuePair,
    Request, Result, SendMark, Sink, Source, mlx5,
};

use crate::completion_queue::Key;
use crate::context::require_mlx5;
use crate::op::room_for;
use crate::order::{SendLink, Ticket};
use crate::registered::{Offer, PeerPages, Registration};
use crate::{
    AnyCompletionQueue, Capabilities, Commit, Directions, Fence, Memory, Op, PeerContext, RollbackError,
};

const ON_MLX5: &str = "a peer queue pair is made on mlx5 devices only";
/// A record has the receive counter, and then the send counter.
const SEND_COUNTER_OFFSET: usize = 4;

/// A queue pair whose sends start when a peer runs their [`Commit`]. Receives are posted as usual.
///
/// It derefs to a [`QueuePair`] for whatever takes `&self`. If it is dropped while lists are running, it fails
/// first, so that waits for its requests end, and it goes when those lists have finished.
pub struct PeerQueuePair {
    inner: ManuallyDrop<QueuePair>,
    link: Arc<SendLink>,
    /// The send queue behind the latest commit.
    committed: SendMark,
    /// For each slot, the send queue before the commit in it.
    marks: Box<[SendMark]>,
    /// The position of the next commit.
    position: u64,
    latest_serial: u64,
    /// The longest WQE that the peer copies to the BlueFlame register; 0 if it copies none.
    copy_bytes: usize,
}

impl PeerContext {
    /// Creates a queue pair whose doorbell this peer rings. `cq` need not be one that the peer can wait on.
    ///
    /// The peer is offered the doorbell record, in place of any placement in `options`. Scatter-to-CQE is off,
    /// since that data would reach its buffer only when the CPU polls.
    pub fn queue_pair(
        &self,
        device: &Device,
        cq: &impl AsRef<CqHandle>,
        options: &QpOptions,
    ) -> Result<PeerQueuePair> {
        let needed = Capabilities::FENCE | Capabilities::STORE_32 | Capabilities::STORE_64;
        self.require("a queue pair", needed, Capabilities::empty())?;
        require_mlx5(device)?;
        let offer = Offer::to(self.peer());
        let options =
            options.clone().scatter_to_cqe(false).placement(Arc::clone(&offer) as Arc<dyn mlx5::Placement>);
        PeerQueuePair::new(self, device.queue_pair(cq, &options)?, offer.memory())
    }
}

impl PeerQueuePair {
    fn new(context: &PeerContext, mut inner: QueuePair, record_memory: Memory) -> Result<Self> {
        // Each commit has a request, so one more than the depth means that a slot is reused only after a later
        // commit has completed. By then the peer is done with the copy in it.
        let slots = inner.send_room() as usize + 1;
        let committed = inner.send_mark().expect(ON_MLX5);
        // SAFETY: nothing is posted or reset.
        let mlx5::QueuePair { send, handle, .. } = unsafe { inner.raw() }.expect(ON_MLX5);
        let (peer, register) = (context.peer(), send.doorbell_register());
        let is_software = handle.attendant().is_some();
        // A register with two halves is always one queue pair's own.
        let is_shared = register.len() == size_of::<u64>();
        let register_memory = if is_software { Memory::Host } else { Memory::Io };
        // SAFETY: the send counter is the record's second word, and the link's handle keeps both mapped.
        let registrations = unsafe {
            let record = send.doorbell_record().cast::<u8>().sub(SEND_COUNTER_OFFSET);
            let record = NonNull::slice_from_raw_parts(record, size_of::<[u32; 2]>());
            [
                Registration::new(peer, "the doorbell record", record, record_memory, false)?,
                Registration::new(peer, "the doorbell", register, register_memory, is_shared)?,
            ]
        };
        let can_copy = context.capabilities().contains(Capabilities::COPY_BLOCK) && send.has_blueflame();
        let longest_copy = if can_copy { peer.max_copy_bytes().min(register.len() / 2) } else { 0 };
        let copy_bytes = longest_copy / BLOCK_BYTES * BLOCK_BYTES;
        let to_peer = Directions::FROM_CPU | Directions::TO_PEER;
        let copies = (copy_bytes > 0).then(|| PeerPages::new(peer, "the WQEs", slots * copy_bytes, to_peer));
        Ok(Self {
            link: Arc::new(SendLink::new(context, handle, registrations, copies.transpose()?, slots)),
            inner: ManuallyDrop::new(inner),
            committed,
            marks: vec![committed; slots].into(),
            position: 0,
            latest_serial: 0,
            copy_bytes,
        })
    }

    /// Writes a request to the ring, where it waits for a [commit](Self::commit) to run. Inline data is copied
    /// now; a buffer is read only once the request has started.
    #[inline(always)]
    pub fn post<P: Source>(&mut self, request: Request<P>) -> Result<(), PostError<P>> {
        self.inner.stage(request)
    }

    /// Posts a receive, which is ready at once.
    #[inline(always)]
    pub fn post_receive<P: Sink>(&mut self, id: u64, into: P) -> Result<(), PostError<P>> {
        self.inner.post_receive(id, into)
    }

    /// Writes to `storage` the descriptors that start every request posted since the last commit: a store to
    /// the doorbell record, a fence, and the doorbell. It neither allocates, locks nor enters the kernel.
    pub fn commit<'s>(&mut self, storage: &'s mut [Op]) -> Result<Commit<'s>> {
        self.link.context.check_process()?;
        let ops = room_for::<{ Commit::MAX_OPS }>("a commit", storage)?;
        let before = self.committed;
        // SAFETY: all since the mark was staged and has not started, and tickets keep doorbells in order.
        let Some(doorbell) = (unsafe { self.send_queue().take_doorbell(before.ring()) }) else {
            return Ok(Commit { ops: &[], ticket: None, requests: 0, completions: 0 });
        };
        let (position, slot) = (self.position, self.link.slot(self.position));
        let record = &self.link.record;
        let memory =
            if record.region().memory == Memory::Peer { Fence::PEER_MEMORY } else { Fence::HOST_MEMORY };
        *ops = [
            Op::Store32 { target: record.target(SEND_COUNTER_OFFSET), value: doorbell.record },
            Op::Fence(Fence::WRITES | Fence::FOR_ADAPTER | memory),
            self.ring_op(&doorbell, slot),
        ];
        self.marks[slot] = before;
        self.committed = self.mark();
        self.position += 1;
        self.latest_serial += 1;
        Ok(Commit {
            ops,
            ticket: Some(Ticket::issue(&self.link, position, self.latest_serial)),
            requests: self.committed.requests_since(before),
            completions: doorbell.signalled,
        })
    }

    /// A peer copies from the commit's slot, not from the ring. There the WQE may wrap, and the record alone can
    /// complete it and free its blocks before the copy has run.
    fn ring_op(&mut self, doorbell: &Doorbell, slot: usize) -> Op {
        let (target, len) = (self.link.register.target(doorbell.offset), doorbell.blueflame_bytes);
        let Some(copies) = self.link.copies.as_ref().filter(|_| (1..=self.copy_bytes).contains(&len)) else {
            return Op::Store64 { target, value: doorbell.first_word };
        };
        // SAFETY: the ring is only read.
        let (send, start) = (&unsafe { self.inner.raw() }.expect(ON_MLX5).send, slot * self.copy_bytes);
        for index in 0..len / BLOCK_BYTES {
            let block = send.read_block(doorbell.last.plus(index as u16));
            // SAFETY: the slot's last commit has run to its end, or never will.
            unsafe { copies.write(start + index * BLOCK_BYTES, &block) };
        }
        mlx5::barrier::to_device();
        Op::CopyBlock { target, source: copies.registration.target(start), len }
    }

    /// Takes back the latest commit, provided that nothing has been posted since.
    ///
    /// Every rollback leaves the queue as if the requests had never been posted. It returns them in order, as
    /// [flushed](bareverbs::Status::Flushed) completions with their buffers; none reaches the completion queue.
    pub fn rollback<'s>(&mut self, commit: Commit<'s>) -> Result<Vec<Completion>, RollbackError<'s>> {
        self.rollback_commit(commit, false)
    }

    /// Takes back a commit, and all that was posted after it. Executors refuse the later commits from now on.
    /// A commit without requests takes back nothing.
    pub fn rollback_from<'s>(&mut self, commit: Commit<'s>) -> Result<Vec<Completion>, RollbackError<'s>> {
        self.rollback_commit(commit, true)
    }

    /// Takes back every request that no executor has, committed or not. That includes the commits that an
    /// executor has given up. Executors refuse all those commits from now on.
    pub fn rollback_unsubmitted(&mut self) -> Result<Vec<Completion>> {
        self.link.context.check_process()?;
        Ok(self.rewind_to(None))
    }

    fn rollback_commit<'s>(
        &mut self,
        commit: Commit<'s>,
        and_later: bool,
    ) -> Result<Vec<Completion>, RollbackError<'s>> {
        let Some(ticket) = &commit.ticket else { return Ok(Vec::new()) };
        match self.check_rollback(ticket, and_later) {
            Ok(()) => Ok(self.rewind_to(Some(ticket.position))),
            Err(error) => Err(RollbackError { error: error.context("cannot roll back"), commit }),
        }
    }

    fn check_rollback(&self, ticket: &Ticket, and_later: bool) -> Result<()> {
        self.link.context.check_process()?;
        if !Arc::ptr_eq(&ticket.link, &self.link) {
            return Err(self.link.error("the commit is another queue pair's"));
        }
        ticket.check_live()?;
        if !and_later && (ticket.position + 1 != self.position || self.mark() != self.committed) {
            return Err(self
                .link
                .error("requests have been posted since the commit; `rollback_from` takes both"));
        }
        Ok(())
    }

    /// Goes back to before the commit at `position`, whose live ticket the caller holds, or else to the first
    /// unsubmitted one.
    fn rewind_to(&mut self, position: Option<u64>) -> Vec<Completion> {
        let turn = self.link.turn();
        let first = position.unwrap_or(turn.next);
        (first..self.position).for_each(|position| self.link.revoke(&turn, position));
        drop(turn);
        if first < self.position {
            (self.committed, self.position) = (self.marks[self.link.slot(first)], first);
        }
        // SAFETY: commits are accepted in order, so none from `first` on has been, and now none can be.
        unsafe { self.inner.rewind(self.committed) }
    }

    /// As [`QueuePair::connect`].
    pub fn connect(&mut self, remote: &Endpoint) -> Result<()> {
        self.inner.connect(remote)
    }

    /// As [`QueuePair::connect_with`].
    pub fn connect_with(&mut self, remote: &Endpoint, options: &ConnectOptions) -> Result<()> {
        self.inner.connect_with(remote, options)
    }

    /// As [`QueuePair::fail`]. That ends the waits for its receives, and for its sends as their commits run.
    pub fn fail(&mut self) -> Result<()> {
        self.inner.fail()
    }

    /// As [`QueuePair::reset`]. Every request must have been run by an executor that has since been
    /// synchronized, or have been rolled back, and no peek may be outstanding on `cq`.
    pub fn reset(&mut self, cq: &mut impl AnyCompletionQueue) -> Result<Vec<Completion>> {
        cq.purging(Key(()), |cq| self.reset_with(|qp| qp.reset(cq)))
    }

    /// As [`reset`](Self::reset), for a queue pair with a separate completion queue for its receives.
    pub fn reset_split(
        &mut self,
        send_cq: &mut impl AnyCompletionQueue,
        receive_cq: &mut impl AnyCompletionQueue,
    ) -> Result<Vec<Completion>> {
        send_cq.purging(Key(()), |sends: &mut CompletionQueue| {
            receive_cq.purging(Key(()), |receives| self.reset_with(|qp| qp.reset_split(sends, receives)))
        })
    }

    fn reset_with(
        &mut self,
        reset: impl FnOnce(&mut QueuePair) -> Result<Vec<Completion>>,
    ) -> Result<Vec<Completion>> {
        self.link.context.check_process()?;
        let turn = self.link.turn();
        if turn.unfinished > 0 {
            return Err(self
                .link
                .error("cannot reset while an executor holds commits; synchronize it first"));
        }
        if turn.next != self.position || self.mark() != self.committed {
            return Err(self.link.error("cannot reset with unsubmitted requests; roll them back first"));
        }
        drop(turn);
        let completions = reset(&mut self.inner);
        self.committed = self.mark();
        completions
    }

    /// The queue pair underneath, for what this type does not pass on.
    ///
    /// # Safety
    /// It is not reset, rewound or replaced, and nothing is put on its send queue but by [`QueuePair::stage`].
    pub unsafe fn inner_mut(&mut self) -> &mut QueuePair {
        &mut self.inner
    }

    fn mark(&self) -> SendMark {
        self.inner.send_mark().expect(ON_MLX5)
    }

    fn send_queue(&mut self) -> &mut mlx5::SendQueue {
        // SAFETY: this module posts nothing through it.
        &mut unsafe { self.inner.raw() }.expect(ON_MLX5).send
    }
}

impl Deref for PeerQueuePair {
    type Target = QueuePair;

    fn deref(&self) -> &QueuePair {
        &self.inner
    }
}

impl Drop for PeerQueuePair {
    fn drop(&mut self) {
        let is_ours = self.rollback_unsubmitted().is_ok();
        // SAFETY: `inner` is not used again.
        let inner = unsafe { ManuallyDrop::take(&mut self.inner) };
        if is_ours {
            self.link.context.retire(inner);
        }
    }
}

impl fmt::Debug for PeerQueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PeerQueuePair").field(&*self.inner).field(&self.link.context.name()).finish()
    }
}
