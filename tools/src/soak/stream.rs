//! One end of a queue pair's traffic: sends, writes, reads and atomics, each of which is checked.
//!
//! Both ends work out each message's length from its number. So a receive fits its message, and deep queues take
//! little memory.

use std::collections::VecDeque;

use anyhow::{Context, Result, bail, ensure};
use bareverbs::{
    Access, Batch, Buffer, Completion, CompletionQueue, Device, ExposedBuffer, Operation, Pool, QpOptions,
    QueuePair, RemoteBuffer, Request,
};

use super::Sabotage;
use super::protocol::{Briefing, Flow, Layer, Totals, WorkerId};
use super::record::Key;

/// Deep, so that a process gets much done in each turn on a crowded core.
pub const DEPTH: u32 = 512;
const LONGEST_BATCH: u32 = 32;
const INLINE_BYTES: usize = 28;
const SMALL_BYTES: usize = 256;
const LARGE_BYTES: usize = 40 << 10;
/// One message in so many is large.
const LARGE_EVERY: u64 = 512;
/// Each round of so many requests has short writes, a longer one, the read that checks them all, an atomic, and
/// then messages.
const ROUND: u64 = 64;
const SHORT_WRITES: u64 = 32;
/// The room for each short write.
const CELL_BYTES: usize = 32;
const CELLS_BYTES: usize = SHORT_WRITES as usize * CELL_BYTES;

/// A write with immediate cannot come round to its slot again before the receive that reported it is reposted.
const INBOX_SLOTS: u64 = 2 * DEPTH as u64;
/// Nor can a write before the read of its slot has completed.
const SCRATCH_SLOTS: u64 = 2 * DEPTH as u64 / ROUND;
const SCRATCH_BYTES: usize = 2048;
const SCRATCH_START: u64 = INBOX_SLOTS * SMALL_BYTES as u64;
const COUNTER_START: u64 = SCRATCH_START + SCRATCH_SLOTS * SCRATCH_BYTES as u64;
const SABOTAGED_MESSAGE: u64 = 1100;

pub struct Stream {
    pub peer: WorkerId,
    pub qp: QueuePair,
    /// What the peer writes to, reads and counts in.
    pub exposed: ExposedBuffer,
    /// The peer's, once the connection is up.
    pub remote: Option<RemoteBuffer>,
    sender: Sender,
    incoming: Key,
    received: u64,
    /// The ids that completions must have, in order.
    awaited: VecDeque<u64>,
    completed: u64,
}

/// All that posting needs beside the queue pair.
struct Sender {
    key: Key,
    buffers: Buffers,
    posted: u64,
    messages: u64,
    sabotage: Option<Sabotage>,
}

struct Buffers([Pool; 3]);

impl Buffers {
    fn new(device: &Device) -> Result<Self> {
        let both_queues = 2 * DEPTH as usize;
        Ok(Self([
            device.pool(both_queues + 2, SMALL_BYTES)?,
            device.pool(2 * SCRATCH_SLOTS as usize, SCRATCH_BYTES)?,
            device.pool(both_queues / LARGE_EVERY as usize + 3, LARGE_BYTES)?,
        ]))
    }

    fn take(&self, len: usize) -> Result<Buffer> {
        let pool = self.0.iter().find(|pool| pool.buffer_len() >= len);
        let mut buffer = pool.and_then(Pool::take).context("buffers have been lost")?;
        buffer.select(..len)?;
        Ok(buffer)
    }
}

fn message_len(key: Key, number: u64) -> usize {
    let most = match key.dice(number) % 8 {
        _ if number.is_multiple_of(LARGE_EVERY) => LARGE_BYTES,
        0 => SMALL_BYTES,
        _ => INLINE_BYTES,
    };
    key.length(number, most)
}

fn write_len(key: Key, id: u64) -> usize {
    key.length(id, if id % ROUND < SHORT_WRITES { INLINE_BYTES } else { SCRATCH_BYTES - CELLS_BYTES })
}

impl Stream {
    pub fn new(device: &Device, cq: &CompletionQueue, briefing: &Briefing, peer: WorkerId) -> Result<Self> {
        let options =
            QpOptions::new().send_depth(DEPTH).receive_depth(DEPTH).inline_bytes(0).tag(peer.into());
        let key = Key::new(briefing.seed, briefing.id, peer);
        let mut stream = Self {
            peer,
            qp: device.queue_pair(cq, &options)?,
            exposed: device.expose(COUNTER_START as usize + size_of::<u64>(), Access::all())?,
            remote: None,
            sender: Sender {
                key,
                buffers: Buffers::new(device)?,
                posted: 0,
                messages: 0,
                sabotage: briefing.sabotage,
            },
            incoming: Key::new(briefing.seed, peer, briefing.id),
            received: 0,
            awaited: VecDeque::with_capacity(DEPTH as usize),
            completed: 0,
        };
        (0..DEPTH.into()).try_for_each(|number| stream.post_receive(number))?;
        Ok(stream)
    }

    fn post_receive(&mut self, number: u64) -> Result<()> {
        let buffer = self.sender.buffers.take(message_len(self.incoming, number).max(SMALL_BYTES))?;
        Ok(self.qp.post_receive(number, buffer).map_err(bareverbs::Error::from)?)
    }

    /// Posts batches of random length while there is room. Returns whether there was any.
    pub fn fill(&mut self) -> Result<bool> {
        let (Some(remote), sender) = (self.remote, &mut self.sender) else { return Ok(false) };
        let before = sender.posted;
        // The request that filled the queue would be signalled unasked.
        while self.qp.send_room() > LONGEST_BATCH && !sender.is_on_strike() {
            let end = sender.posted + 1 + sender.key.dice(!sender.posted) % u64::from(LONGEST_BATCH);
            let mut batch = self.qp.batch();
            for id in sender.posted..end {
                if sender.post(&mut batch, remote, id, id + 1 == end)? {
                    self.awaited.push_back(id);
                }
            }
            sender.posted = end;
        }
        Ok(sender.posted != before)
    }

    /// Checks a successful completion.
    pub fn complete(&mut self, mut done: Completion, totals: &mut Totals) -> Result<()> {
        if done.is_receive() {
            return self.receive(done, totals);
        }
        let (id, due) = (done.id(), self.awaited.pop_front());
        ensure!(due == Some(id), "request {id} has completed where {due:?} was due");
        totals.operations += id + 1 - std::mem::replace(&mut self.completed, id + 1);
        let (round, buffer) = (id / ROUND, done.take_buffer());
        match (done.operation(), buffer) {
            (Operation::Read, Some(buffer)) => {
                let (cells, long) = buffer.split_at(CELLS_BYTES);
                let records = cells.chunks(CELL_BYTES).chain([long]);
                for (id, record) in (round * ROUND..).zip(records) {
                    let record = &record[..write_len(self.sender.key, id)];
                    self.sender.key.check(id, record).context("reading a write back")?;
                    totals.bytes += record.len() as u64;
                }
                Ok(())
            }
            (Operation::FetchAdd | Operation::CompareSwap, Some(buffer)) => {
                let old = u64::from_ne_bytes(buffer[..].try_into()?);
                ensure!(old == round, "atomic {round} has found its counter at {old}");
                Ok(())
            }
            (Operation::Send | Operation::Write, _) => Ok(()),
            (operation, _) => bail!("{operation} {id} has completed without its buffer"),
        }
    }

    fn receive(&mut self, mut done: Completion, totals: &mut Totals) -> Result<()> {
        let (due, len) = (self.received, done.received_len());
        ensure!(done.id() == due, "receive {} has completed where {due} was due", done.id());
        let mut buffer = done.take_buffer().context("a receive has completed without its buffer")?;
        let record = buffer.get_mut(..len).context("a message is longer than its receive")?;
        if let (Operation::ReceiveWrite, Some(slot)) = (done.operation(), done.immediate()) {
            self.exposed.read(slot as usize * SMALL_BYTES, record)?;
        }
        self.incoming.check(due, record)?;
        drop(buffer);
        totals.bytes += len as u64;
        self.received += 1;
        self.post_receive(due + u64::from(DEPTH))
    }

    pub fn flow(&self) -> Flow {
        let unsent = u64::from(self.sender.sabotage == Some(Sabotage::LoseLast));
        let (sent, in_flight) = (self.sender.messages + unsent, self.awaited.len());
        Flow { peer: self.peer, layer: Layer::Verbs, sent, received: self.received, in_flight }
    }

    /// Stops the queue pair, and checks that every buffer has come back.
    pub fn close(mut self, cq: &mut CompletionQueue) -> Result<()> {
        drop(self.qp.reset(cq)?);
        for pool in &self.sender.buffers.0 {
            ensure!(pool.available() == pool.count(), "buffers have been lost: {pool:?} are back");
        }
        Ok(())
    }
}

impl Sender {
    /// Returns whether the request will be reported.
    fn post(&mut self, batch: &mut Batch<'_>, remote: RemoteBuffer, id: u64, is_last: bool) -> Result<bool> {
        let (round, step, key) = (id / ROUND, id % ROUND, self.key);
        let scratch = |offset: u64, len: usize| {
            remote.slice(SCRATCH_START + round % SCRATCH_SLOTS * SCRATCH_BYTES as u64 + offset, len as u64)
        };
        let request = match step.checked_sub(SHORT_WRITES) {
            None => {
                let record = &mut [0; INLINE_BYTES][..write_len(key, id)];
                key.stamp(id, record);
                let write = Request::write(&*record, scratch(step * CELL_BYTES as u64, record.len())?);
                batch.post(write.id(id).signalled(is_last)).map_err(bareverbs::Error::from)?;
                return Ok(is_last);
            }
            Some(0) => {
                let mut buffer = self.buffers.take(write_len(key, id))?;
                key.stamp(id, &mut buffer);
                Request::write(buffer, scratch(CELLS_BYTES as u64, SCRATCH_BYTES - CELLS_BYTES)?)
            }
            Some(1) => {
                let buffer = self.buffers.take(CELLS_BYTES + write_len(key, id - 1))?;
                Request::read(buffer, scratch(0, SCRATCH_BYTES)?)
            }
            Some(2) => {
                let (old, counter) = (self.buffers.take(size_of::<u64>())?, remote.slice(COUNTER_START, 8)?);
                match round % 2 {
                    0 => Request::fetch_add(old, counter, 1),
                    _ => Request::compare_swap(old, counter, round, round + 1),
                }
            }
            _ => return self.post_message(batch, remote, id, is_last),
        };
        batch.post(request.id(id).signalled(is_last)).map_err(bareverbs::Error::from)?;
        Ok(true)
    }

    fn post_message(
        &mut self,
        batch: &mut Batch<'_>,
        remote: RemoteBuffer,
        id: u64,
        is_last: bool,
    ) -> Result<bool> {
        let (number, is_corrupt) = self.next_message();
        let (len, slot) = (message_len(self.key, number), number % INBOX_SLOTS);
        let is_write = len <= SMALL_BYTES && self.key.dice(number) >> 3 & 3 == 0;
        let inbox = remote.slice(slot * SMALL_BYTES as u64, SMALL_BYTES as u64)?;
        let stamp = |record: &mut [u8]| {
            self.key.stamp(number, record);
            record[len / 2] ^= u8::from(is_corrupt);
        };
        macro_rules! post {
            ($payload:expr) => {{
                let request = match is_write {
                    true => Request::write_with_immediate($payload, inbox, slot as u32),
                    false => Request::send($payload),
                };
                batch.post(request.id(id).signalled(is_last)).map_err(bareverbs::Error::from)?
            }};
        }
        if len <= INLINE_BYTES {
            let record = &mut [0; INLINE_BYTES][..len];
            stamp(record);
            post!(&*record);
            return Ok(is_last);
        }
        let mut buffer = self.buffers.take(len)?;
        stamp(&mut buffer);
        post!(buffer);
        Ok(true)
    }

    /// The number of the next message, and whether to damage it.
    fn next_message(&mut self) -> (u64, bool) {
        let number = self.messages;
        self.messages += 1;
        match (self.sabotage, number.checked_sub(SABOTAGED_MESSAGE)) {
            (Some(Sabotage::Lose), Some(_)) | (Some(Sabotage::Reorder), Some(0)) => (number + 1, false),
            (Some(Sabotage::Double), Some(_)) | (Some(Sabotage::Reorder), Some(1)) => (number - 1, false),
            (Some(Sabotage::Corrupt), Some(0)) => (number, true),
            _ => (number, false),
        }
    }

    fn is_on_strike(&self) -> bool {
        self.sabotage == Some(Sabotage::Hang) && self.messages > SABOTAGED_MESSAGE
    }
}
