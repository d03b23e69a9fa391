//! The role that sends appends, scatters and flushes.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use bareverbs::{Access, Device};
use zerocopy::IntoBytes;

use crate::error::error;
use crate::link::{REPLY_WINDOW, Shape};
use crate::uplink::Uplink;
use crate::wire::frame::{Entry, Kind, MAX_BODY_BYTES, Report};
use crate::wire::handshake::Hello;
use crate::wire::request::{MAX_RECORD_BYTES, Record, RecordHeader, Response, Sender};
use crate::{ConnectOptions, Error, FailedOperations, Log, Region, Result, Ticket};

/// The write right is for the worker's probes. The queue pair's domain exposes no memory.
pub(crate) const SHAPE: Shape =
    Shape { send_depth: 256, send_buffers: 32, receive_window: REPLY_WINDOW, access: Access::WRITE };
/// How many flushes can have been started and not collected.
const MAX_FLUSHES: usize = 4096;

/// Bytes, and where a [scatter](Initiator::scatter) puts them.
#[derive(Debug, Clone, Copy)]
pub struct Piece<'a> {
    handle: u64,
    address: u64,
    data: &'a [u8],
}

impl<'a> Piece<'a> {
    /// `data`, bound for `offset` in `region`.
    #[inline]
    pub const fn new(region: &Region, offset: u64, data: &'a [u8]) -> Self {
        Self { handle: region.handle(), address: region.address().saturating_add(offset), data }
    }

    /// A record's length has 16 bits, so a long piece takes several. An empty one takes one.
    #[inline]
    fn record_count(&self) -> usize {
        self.data.len().div_ceil(MAX_RECORD_BYTES).max(1)
    }

    #[inline]
    fn record(&self, index: usize) -> Record<'a> {
        let (offset, handle) = (index * MAX_RECORD_BYTES, self.handle);
        let data = &self.data[offset..self.data.len().min(offset + MAX_RECORD_BYTES)];
        Record { address: self.address.saturating_add(offset as u64), handle, data }
    }
}

/// A connection to a worker, over which operations reach the target that has admitted it.
///
/// [`append`](Self::append) and [`scatter`](Self::scatter) copy their data and return, and wait only when the
/// worker is a whole window behind. Their outcome is known at the next [`flush`](Self::flush). Operations take
/// effect in the order in which they were issued, and one that fails changes nothing.
///
/// Once a call has failed because the connection has ended, every later one does.
pub struct Initiator {
    uplink: Uplink,
    next: Sender,
    operations: u64,
    batches: u32,
    flushes_started: u64,
    flushes_answered: u64,
    /// The failure that belongs to the next response.
    report: Option<Report>,
    /// Of the flushes that have been answered and not collected, oldest first.
    outcomes: VecDeque<Result<()>>,
}

impl Initiator {
    /// Connects to the ticket's worker, and spends the ticket.
    pub fn connect(device: &Device, ticket: &Ticket) -> Result<Self> {
        Self::connect_with(device, ticket, &ConnectOptions::new())
    }

    /// As [`connect`](Self::connect), with other than the default waits.
    pub fn connect_with(device: &Device, ticket: &Ticket, options: &ConnectOptions) -> Result<Self> {
        let hello = Hello::Initiator(ticket.claim).encode();
        Ok(Self {
            uplink: Uplink::connect(&device.with_new_domain()?, ticket.worker, &hello, &SHAPE, options)?,
            next: Sender { client: ticket.claim.client.get(), fence: false },
            operations: 0,
            batches: 0,
            flushes_started: 0,
            flushes_answered: 0,
            report: None,
            outcomes: VecDeque::new(),
        })
    }

    /// Changes how long a call [waits for the worker](ConnectOptions::timeout).
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.uplink.options.timeout = timeout;
    }

    /// The largest payload that the worker takes, in bytes. A scatter's includes 24 for each record.
    pub fn max_payload(&self) -> usize {
        self.uplink.terms.max_payload.get().try_into().unwrap_or(usize::MAX)
    }

    /// Writes `data` where the log's cursor points, and moves the cursor behind it. The target sees the cursor
    /// move at the next flush.
    ///
    /// Returns the operation's number, counted from 0, by which a flush would [name](FailedOperations) it.
    #[inline]
    pub fn append(&mut self, log: &Log, data: &[u8]) -> Result<u64> {
        let header = self.next.append(&log.0);
        self.submit(header.as_bytes(), data.len(), |out| out.put(data))?;
        Ok(self.count_operation())
    }

    /// Writes each piece to its place, in order: all of them, or none if one is out of bounds.
    ///
    /// Returns the operation's number, as [`append`](Self::append) does.
    pub fn scatter(&mut self, pieces: &[Piece<'_>]) -> Result<u64> {
        let count: usize = pieces.iter().map(Piece::record_count).sum();
        let descriptors = count.saturating_mul(size_of::<RecordHeader>());
        let len = pieces.iter().fold(descriptors, |len, piece| len.saturating_add(piece.data.len()));
        let header = self.next.scatter(count as u64);
        self.submit(header.as_bytes(), len, |out| {
            for piece in pieces {
                for record in (0..piece.record_count()).map(|index| piece.record(index)) {
                    out.put(record.header().as_bytes())?;
                    out.put(record.data)?;
                }
            }
            Ok(())
        })?;
        Ok(self.count_operation())
    }

    /// Sets the fence flag on the next request, which then waits for all earlier ones:
    /// `initiator.fenced().flush()`. This crate's worker orders every request so, and the flag costs nothing.
    pub fn fenced(&mut self) -> &mut Self {
        self.next.fence = true;
        self
    }

    /// Begins a run of operations that share messages. The last message goes when the batch is dropped, or
    /// with a flush.
    #[inline]
    pub fn batch(&mut self) -> Batch<'_> {
        self.batches += 1;
        Batch(self)
    }

    /// Publishes all of the target's cursors, and waits until they and every earlier operation are in its memory.
    ///
    /// It fails if [one of those operations has](crate::Error::failed_operations), unless a call has said so
    /// already. It collects any flushes that have been [started](Self::start_flush).
    pub fn flush(&mut self) -> Result<()> {
        self.start_flush()?;
        let mut earliest: Option<(Error, FailedOperations)> = None;
        while self.pending_flushes() > 0 {
            let Err(error) = self.wait_flush() else { continue };
            let Some(failed) = error.failed_operations() else { return Err(error) };
            let (_, all) = earliest.get_or_insert((error, FailedOperations { count: 0, ..failed }));
            all.count = all.count.saturating_add(failed.count);
        }
        earliest.map_or(Ok(()), |(error, all)| Err(error.with_failed_operations(all)))
    }

    /// Sends a flush and does not wait for it, so that operations keep flowing. Its outcome covers those since
    /// the previous flush. Outcomes are collected in order, by [`poll_flush`](Self::poll_flush) or
    /// [`wait_flush`](Self::wait_flush).
    pub fn start_flush(&mut self) -> Result<()> {
        if self.pending_flushes() >= MAX_FLUSHES {
            return Err(error!(Exhausted, "{MAX_FLUSHES} flushes have been started and not collected"));
        }
        let header = self.next.flush(self.flushes_started);
        self.submit(header.as_bytes(), 0, |_| Ok(()))?;
        self.flushes_started += 1;
        self.uplink.link.transmit();
        Ok(())
    }

    /// How many flushes have been started and not collected.
    pub fn pending_flushes(&self) -> usize {
        (self.flushes_started - self.flushes_answered) as usize + self.outcomes.len()
    }

    /// The outcome of the oldest pending flush, if it is known.
    pub fn poll_flush(&mut self) -> Option<Result<()>> {
        self.uplink.poll();
        self.read_replies();
        self.outcomes.pop_front()
    }

    /// Waits for the outcome of the oldest pending flush.
    pub fn wait_flush(&mut self) -> Result<()> {
        if self.pending_flushes() == 0 {
            return Err(error!(InvalidInput, "no flush has been started"));
        }
        self.wait_until("answered a flush", |initiator| !initiator.outcomes.is_empty())?;
        self.outcomes.pop_front().expect("there is an outcome")
    }

    #[inline(always)]
    fn count_operation(&mut self) -> u64 {
        self.operations += 1;
        self.operations - 1
    }

    #[inline(always)]
    fn submit(
        &mut self,
        header: &[u8],
        len: usize,
        payload: impl FnOnce(&mut Out) -> Result<()>,
    ) -> Result<()> {
        if len > self.max_payload() {
            return Err(error!(
                InvalidInput,
                "the payload has {len} bytes, and the worker's limit is {}",
                self.max_payload()
            ));
        }
        let total = len.saturating_add(header.len());
        let mut out = if total <= MAX_BODY_BYTES {
            self.make_room(total)?;
            Out::Whole(self.uplink.link.entry(Kind::Request, total))
        } else {
            self.begin_long(total)?;
            Out::InParts(self)
        };
        out.put(header)?;
        payload(&mut out)?;
        self.next.fence = false;
        if self.batches == 0 {
            self.uplink.link.transmit();
        }
        Ok(())
    }

    fn begin_long(&mut self, len: usize) -> Result<()> {
        let len = (len as u64).to_le_bytes();
        self.make_room(len.len())?;
        self.uplink.link.entry(Kind::Begin, len.len()).copy_from_slice(&len);
        Ok(())
    }

    fn send_parts(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            self.make_room(1)?;
            let (part, rest) = bytes.split_at(self.uplink.link.room().min(bytes.len()));
            self.uplink.link.entry(Kind::Part, part.len()).copy_from_slice(part);
            bytes = rest;
        }
        Ok(())
    }

    #[inline(always)]
    fn make_room(&mut self, len: usize) -> Result<()> {
        if self.uplink.link.make_room(len) {
            return Ok(());
        }
        self.wait_until("taken a message", |initiator| initiator.uplink.link.make_room(len))
    }

    #[inline(never)]
    fn wait_until(&mut self, what: &str, mut is_done: impl FnMut(&mut Self) -> bool) -> Result<()> {
        let (start, mut has_time) = (Instant::now(), true);
        loop {
            self.read_replies();
            if is_done(self) {
                return Ok(());
            }
            self.uplink.check()?;
            if has_time {
                has_time = self.uplink.wait(start, self.uplink.options.timeout);
            } else {
                self.uplink.give_up(what);
            }
        }
    }

    /// Turns responses into outcomes. At the connection's end, every flush that is left fails.
    fn read_replies(&mut self) {
        while let Some(entry) = self.uplink.link.peek() {
            let reply = entry.and_then(|entry| Ok((Reply::decode(entry)?, entry.size())));
            match reply.and_then(|(reply, size)| self.accept(reply).map(|()| size)) {
                Ok(size) => drop(self.uplink.link.consume(size)),
                Err(cause) => self.uplink.link.close(Err(error!(Protocol, "{cause}"))),
            }
        }
        self.uplink.link.transmit();
        if let Err(end) = self.uplink.check() {
            let unanswered =
                self.flushes_started - mem::replace(&mut self.flushes_answered, self.flushes_started);
            self.outcomes.extend((0..unanswered).map(|_| Err(end.clone())));
        }
    }

    fn accept(&mut self, reply: Reply) -> Result<()> {
        match reply {
            Reply::Failure(report) => drop(self.report.get_or_insert(report)),
            Reply::Flushed(id) if id == self.flushes_answered && id < self.flushes_started => {
                self.flushes_answered += 1;
                self.outcomes.push_back(self.report.take().map_or(Ok(()), Report::into_flush_outcome));
            }
            Reply::Flushed(id) => return Err(error!(Protocol, "it has answered flush {id} out of turn")),
        }
        Ok(())
    }
}

enum Reply {
    Failure(Report),
    Flushed(u64),
}

impl Reply {
    fn decode(entry: Entry<'_>) -> Result<Self> {
        match entry.kind {
            Kind::Failure => Report::decode(entry.body).map(Self::Failure),
            Kind::Response => Response::decode(entry.body).map(Self::Flushed),
            _ => Err(entry.unexpected()),
        }
    }
}

/// Where the bytes of one request go.
enum Out<'a> {
    Whole(&'a mut [u8]),
    InParts(&'a mut Initiator),
}

impl Out<'_> {
    #[inline(always)]
    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Whole(rest) => {
                rest.split_off_mut(..bytes.len()).expect("the entry has room").copy_from_slice(bytes);
                Ok(())
            }
            Self::InParts(initiator) => initiator.send_parts(bytes),
        }
    }
}

impl fmt::Debug for Initiator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Initiator(of client {} at {})", self.next.client, self.uplink.worker_addr())
    }
}

/// An [`Initiator`] whose operations share messages, until this is dropped.
#[derive(Debug)]
#[must_use]
pub struct Batch<'a>(&'a mut Initiator);

impl Deref for Batch<'_> {
    type Target = Initiator;

    fn deref(&self) -> &Initiator {
        self.0
    }
}

impl DerefMut for Batch<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Initiator {
        self.0
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        self.0.batches = self.0.batches.saturating_sub(1);
        if self.0.batches == 0 {
            self.0.uplink.link.transmit();
        }
    }
}
