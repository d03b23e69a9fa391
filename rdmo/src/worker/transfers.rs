//! One-sided access to a target: writes that merge, and the reads that prove that they have landed.
//!
//! A reliable connection places writes in order, but a write's completion says only that the target's device
//! has it. A read behind it cannot return until it is in memory.

use std::task::{Poll, ready};

use bareverbs::{Buffer, Completion, Device, RemoteBuffer, Request};

use super::Counters;
use crate::Result;
use crate::link::{self, Link, id};

/// The size of a staging buffer, and so of the longest write.
const STAGING_BYTES: usize = 16 << 10;
const STAGING_BUFFERS: usize = 32;

/// A place in the target's memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) address: u64,
    pub(super) rkey: u32,
}

impl Place {
    #[inline(always)]
    pub(super) fn plus(self, bytes: usize) -> Self {
        Self { address: self.address + bytes as u64, ..self }
    }

    #[inline(always)]
    fn with_len(self, len: usize) -> RemoteBuffer {
        RemoteBuffer::new(self.address, len as u64, self.rkey)
    }
}

/// The number of a read. Once that has completed, so has all that was posted before it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Barrier(u64);

struct OpenWrite {
    buffer: Buffer,
    start: Place,
    len: usize,
}

pub(super) struct Transfers {
    idle: Vec<Buffer>,
    /// The write that adjacent bytes can still join.
    open: Option<OpenWrite>,
    /// Where the latest write went, unless a read has been posted since.
    unconfirmed: Option<Place>,
    posted: Barrier,
    passed: Barrier,
    /// The read that [`Wire::read_word`] waits for.
    awaited: Option<Barrier>,
    latest_word: u64,
}

impl Transfers {
    pub(super) fn new(device: &Device) -> Result<Self> {
        Ok(Self {
            idle: link::buffers(device, STAGING_BUFFERS, STAGING_BYTES)?,
            open: None,
            unconfirmed: None,
            posted: Barrier::default(),
            passed: Barrier::default(),
            awaited: None,
            latest_word: 0,
        })
    }

    /// Takes in a write or a read that has succeeded.
    pub(super) fn complete(&mut self, mut done: Completion) {
        let Some(mut buffer) = done.take_buffer() else { return };
        buffer.select_all();
        if done.id() == id::READ {
            self.passed.0 += 1;
            self.latest_word = buffer.first_chunk().map_or(0, |word| u64::from_le_bytes(*word));
        }
        self.idle.push(buffer);
    }

    /// Whether all writes so far are in the target's memory.
    #[inline]
    pub(super) fn is_settled(&self) -> bool {
        self.open.is_none() && self.unconfirmed.is_none() && self.posted == self.passed
    }

    #[inline]
    pub(super) fn has_passed(&self, barrier: Barrier) -> bool {
        self.passed >= barrier
    }
}

/// The transfers with the queue that they use. A call that is pending is repeated after the next completion.
pub(super) struct Wire<'a> {
    pub(super) transfers: &'a mut Transfers,
    pub(super) link: &'a mut Link,
    pub(super) counters: &'a mut Counters,
}

impl Wire<'_> {
    /// Writes the rest of `data`, of which `done` bytes have been taken by earlier calls.
    #[inline(always)]
    pub(super) fn write(&mut self, to: Place, data: &[u8], done: &mut usize) -> Poll<()> {
        while *done < data.len() {
            let (to, rest) = (to.plus(*done), &data[*done..]);
            match &mut self.transfers.open {
                Some(open) if open.start.plus(open.len) == to && open.len < STAGING_BYTES => {
                    let len = rest.len().min(STAGING_BYTES - open.len);
                    open.buffer[open.len..][..len].copy_from_slice(&rest[..len]);
                    open.len += len;
                    *done += len;
                }
                _ => ready!(self.open_write(to)),
            }
        }
        *done = 0;
        Poll::Ready(())
    }

    fn open_write(&mut self, start: Place) -> Poll<()> {
        ready!(self.post_open_write());
        let Some(buffer) = self.transfers.idle.pop() else { return Poll::Pending };
        self.transfers.open = Some(OpenWrite { buffer, start, len: 0 });
        Poll::Ready(())
    }

    pub(super) fn post_open_write(&mut self) -> Poll<()> {
        if self.transfers.open.is_some() && !self.link.can_post() {
            return Poll::Pending;
        }
        let Some(OpenWrite { mut buffer, start, len }) = self.transfers.open.take() else {
            return Poll::Ready(());
        };
        if len <= self.link.qp.inline_bytes() {
            self.post_inline(start, &buffer[..len]);
            self.transfers.idle.push(buffer);
        } else {
            buffer.select(..len).expect("the write is within its buffer");
            self.link.post(Request::write(buffer, start.with_len(len)).id(id::WRITE), true);
            self.count_write(start);
        }
        Poll::Ready(())
    }

    /// Writes a word by itself, so that it lands whole, and after all that came before it.
    pub(super) fn write_word(&mut self, to: Place, word: u64) -> Poll<()> {
        ready!(self.make_way());
        self.post_inline(to, &word.to_le_bytes());
        Poll::Ready(())
    }

    pub(super) fn read_word(&mut self, from: Place) -> Poll<u64> {
        let read = match self.transfers.awaited {
            Some(read) => read,
            None => ready!(self.post_read(from, size_of::<u64>())),
        };
        self.transfers.awaited = Some(read).filter(|&read| !self.transfers.has_passed(read));
        if self.transfers.awaited.is_some() { Poll::Pending } else { Poll::Ready(self.transfers.latest_word) }
    }

    /// A barrier behind all writes so far.
    pub(super) fn barrier(&mut self) -> Poll<Barrier> {
        ready!(self.post_open_write());
        match self.transfers.unconfirmed {
            Some(latest) => self.post_read(latest, 1),
            None => Poll::Ready(self.transfers.posted),
        }
    }

    /// Is ready once all writes so far are in the target's memory.
    #[inline(always)]
    pub(super) fn settle(&mut self) -> Poll<()> {
        if self.transfers.is_settled() {
            return Poll::Ready(());
        }
        let _ = self.barrier();
        Poll::Pending
    }

    /// Posts the open write, and is ready if there is room for a request behind it.
    fn make_way(&mut self) -> Poll<()> {
        ready!(self.post_open_write());
        if self.link.can_post() { Poll::Ready(()) } else { Poll::Pending }
    }

    fn post_inline(&mut self, to: Place, data: &[u8]) {
        self.link.post(Request::write(data, to.with_len(data.len())).id(id::WRITE), false);
        self.count_write(to);
    }

    fn count_write(&mut self, to: Place) {
        self.transfers.unconfirmed = Some(to);
        self.counters.rdma_writes += 1;
    }

    fn post_read(&mut self, from: Place, len: usize) -> Poll<Barrier> {
        ready!(self.make_way());
        let Some(mut buffer) = self.transfers.idle.pop() else { return Poll::Pending };
        buffer.select(..len).expect("a word fits a staging buffer");
        self.link.post(Request::read(buffer, from.with_len(len)).id(id::READ), true);
        self.counters.rdma_reads += 1;
        self.transfers.unconfirmed = None;
        self.transfers.posted.0 += 1;
        Poll::Ready(self.transfers.posted)
    }
}
