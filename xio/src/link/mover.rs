//! Reads and writes between a scatter list here and one at the peer.
//!
//! A transfer goes in steps, each as long as both lists run on unbroken. Memory that the link's domain cannot
//! reach goes through a scratch buffer.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use bareverbs::{Buffer, Completion, QueuePair, RemoteBuffer, Request, Status};

use super::lender::data_of;
use super::{has_room, work};
use crate::context::Core;
use crate::wire::Lane;
use crate::{Data, Error, Message, Result};

/// Other traffic, keepalive included, gets its turn at least this often.
const STEP_BYTES: usize = 8 << 20;
const SCRATCH_BYTES: usize = 256 << 10;
const SCRATCH_BUFFERS: usize = 4;

/// Whom a transfer is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Task {
    /// The message with this ordinal in its lane.
    Rendezvous(Lane, u64),
    /// The direct operation with this serial number.
    Read(u64),
    Write(u64),
}

pub(crate) struct Transfer {
    pub(crate) task: Task,
    pub(crate) message: Message,
    /// What remains of the peer's list, last first.
    remotes: Vec<RemoteBuffer>,
    entry: usize,
    offset: usize,
    left: usize,
    /// The length of the step in flight, and the selection of the entry's buffer if that is what was posted.
    step_bytes: usize,
    selection: Option<Range<usize>>,
}

pub(crate) struct Mover {
    /// Whether the link is in the same domain as the application's memory.
    shares_domain: bool,
    waiting: VecDeque<Transfer>,
    /// In the order in which their steps complete.
    posted: VecDeque<Transfer>,
    scratch: Vec<Buffer>,
    scratch_count: usize,
    /// Small, but there when no more memory can be locked.
    reserve: Option<Buffer>,
    spare_lists: Vec<Vec<RemoteBuffer>>,
}

impl Mover {
    pub(super) fn new(shares_domain: bool, reserve: Buffer) -> Self {
        let (waiting, posted, scratch, spare_lists) = Default::default();
        Self {
            shares_domain,
            waiting,
            posted,
            scratch,
            scratch_count: 0,
            reserve: Some(reserve),
            spare_lists,
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.posted.is_empty()
    }

    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Queues a transfer of `len` bytes, at least one, which neither list is too short for.
    pub(crate) fn begin(
        &mut self,
        task: Task,
        message: Message,
        list: impl DoubleEndedIterator<Item = RemoteBuffer>,
        len: usize,
    ) {
        let mut remotes = self.spare_lists.pop().unwrap_or_default();
        remotes.extend(list.rev().filter(|remote| !remote.is_empty()));
        let transfer = Transfer {
            task,
            message,
            remotes,
            entry: 0,
            offset: 0,
            left: len,
            step_bytes: 0,
            selection: None,
        };
        self.waiting.push_back(transfer);
    }

    /// Posts the next step of as many transfers as there is room for.
    pub(crate) fn advance(&mut self, qp: &mut QueuePair, core: &Core) -> Result<()> {
        while has_room(qp)
            && let Some(mut transfer) = self.waiting.pop_front()
        {
            let posted = self.step(&mut transfer, qp, core);
            if !matches!(posted, Ok(true)) {
                self.waiting.push_front(transfer);
                return posted.map(drop);
            }
            self.posted.push_back(transfer);
        }
        Ok(())
    }

    /// Returns false if it has to wait for a scratch buffer.
    fn step(&mut self, transfer: &mut Transfer, qp: &mut QueuePair, core: &Core) -> Result<bool> {
        let entries = &mut transfer.message.body_mut().entries;
        while transfer.offset == entries[transfer.entry].data.len() {
            (transfer.entry, transfer.offset) = (transfer.entry + 1, 0);
        }
        let (data, offset) = (&mut entries[transfer.entry].data, transfer.offset);
        let remote = *transfer.remotes.last().expect("the peer's list is long enough");
        let remote_len = remote.len().min(STEP_BYTES as u64) as usize;
        let mut len = (data.len() - offset).min(remote_len).min(transfer.left);
        let is_write = matches!(transfer.task, Task::Write(_));

        let selection = data.selection().filter(|_| self.shares_domain && data.move_to(&core.device).is_ok());
        let posted = if let Some(selection) = &selection {
            data.select(selection.start + offset..selection.start + offset + len);
            mem::take(data)
        } else {
            let Some(mut scratch) = self.take_scratch(qp) else { return Ok(false) };
            len = len.min(scratch.capacity());
            scratch.select(..len)?;
            if is_write {
                scratch.copy_from_slice(&data[offset..offset + len]);
            }
            scratch.into()
        };
        (transfer.step_bytes, transfer.selection) = (len, selection);
        match posted {
            Data::Buffer(from) if is_write => qp.post(Request::write(from, remote).id(work::TRANSFER))?,
            Data::Shared(from) if is_write => qp.post(Request::write(from, remote).id(work::TRANSFER))?,
            Data::Buffer(into) => qp.post(Request::read(into, remote).id(work::TRANSFER))?,
            _ => unreachable!("reads into shared buffers are refused when they are submitted"),
        }
        transfer.remotes.pop();
        if remote.len() > len as u64 {
            transfer.remotes.push(remote.slice(len as u64, remote.len() - len as u64)?);
        }
        Ok(true)
    }

    fn take_scratch(&mut self, qp: &QueuePair) -> Option<Buffer> {
        if self.scratch.is_empty() && self.scratch_count < SCRATCH_BUFFERS {
            let more = qp.device().alloc(SCRATCH_BYTES).ok();
            self.scratch.extend(more.or_else(|| self.reserve.take()));
            self.scratch_count += self.scratch.len();
        }
        self.scratch.pop()
    }

    /// Takes the completion of the oldest step. Returns its transfer, if that was its last.
    pub(super) fn completed(&mut self, done: &mut Completion, core: &Core) -> Result<Option<Transfer>> {
        let Some(mut transfer) = self.posted.pop_front() else { return Ok(None) };
        self.take_back(&mut transfer, done, core);
        if let Err(cause) = done.check() {
            let is_lie =
                done.status() == Status::RemoteAccess && matches!(transfer.task, Task::Rendezvous(..));
            self.waiting.push_back(transfer);
            let lie =
                |cause| Error::protocol(format_args!("the peer's key does not open its message: {cause}"));
            return Err(if is_lie { lie(cause) } else { cause.into() });
        }
        transfer.offset += transfer.step_bytes;
        transfer.left -= transfer.step_bytes;
        if transfer.left > 0 {
            // The oldest goes on first, since later messages are delivered only behind it.
            self.waiting.push_front(transfer);
            return Ok(None);
        }
        transfer.remotes.clear();
        self.spare_lists.push(mem::take(&mut transfer.remotes));
        Ok(Some(transfer))
    }

    fn take_back(&mut self, transfer: &mut Transfer, done: &mut Completion, core: &Core) {
        let data = &mut transfer.message.body_mut().entries[transfer.entry].data;
        if let Some(selection) = transfer.selection.take() {
            *data = done.take_any().map(data_of).unwrap_or_default();
            data.select(selection);
        } else if let Some(scratch) = done.take_buffer() {
            if done.is_ok() && !matches!(transfer.task, Task::Write(_)) {
                data.writable()[transfer.offset..][..scratch.len()].copy_from_slice(&scratch);
            }
            core.counters().bytes_copied.add(scratch.len() as u64);
            self.scratch.push(scratch);
        }
    }

    /// Gives every transfer up. `flushed` has the completions of the steps in flight.
    pub(super) fn abandon(
        &mut self,
        flushed: impl Iterator<Item = Completion>,
        core: &Core,
    ) -> Vec<Transfer> {
        let mut transfers: Vec<_> = self.posted.drain(..).collect();
        for (transfer, mut done) in transfers.iter_mut().zip(flushed) {
            self.take_back(transfer, &mut done, core);
        }
        transfers.extend(self.waiting.drain(..));
        transfers
    }
}
