//! `rdmo-append` and `rdmo-scatter`. The client is the initiator. The server runs the worker, and holds the
//! target, which does nothing unless it is to verify.
//!
//! The target's memory is filled lap after lap, and a flush ends each. Under `--verify` the initiator then waits
//! until the target has checked it.

mod fetch_add;

use std::net::Ipv4Addr;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use bareverbs::{Access, ExposedBuffer};
use bareverbs_rdmo::{ConnectOptions, Initiator, Log, Piece, Region, Target, Worker, WorkerOptions};

use super::catalog::Test;
use super::meter::{Allowance, Budget, Measurement, Stopwatch};
use super::pattern::Pattern;
use super::side::Side;
use super::verbs::SEND_BW;

pub const RDMO_APPEND: Test = Test {
    name: "rdmo-append",
    about: "rate of appends through a worker, beside bare sends and fetch-add plus write",
    default_size: 64,
    sizes: 1..=16 << 20,
    options: &[&["post-list"]],
    client: |side| {
        let (sends, by_hand) = ((SEND_BW.client)(side)?, fetch_add::client(side)?);
        let appends = client(side, Operation::Append)?;
        let share = (appends.rate() / sends.rate() * 100.0).round() / 100.0;
        Ok(appends
            .with("bare_sends_per_s", sends.rate() as u64)
            .with("share_of_send_rate", share)
            .with("fetch_add_writes_per_s", by_hand.rate() as u64))
    },
    server: |side| {
        (SEND_BW.server)(side)?;
        fetch_add::server(side)?;
        server(side, Operation::Append)
    },
};

pub const RDMO_SCATTER: Test = Test {
    name: "rdmo-scatter",
    about: "rate of records that a worker scatters, 16 to a request unless --post-list is given",
    default_size: 64,
    sizes: 1..=256 << 10,
    options: &[&["post-list"]],
    client: |side| client(side, Operation::Scatter),
    server: |side| server(side, Operation::Scatter),
};

/// About how much of the target's memory a lap fills.
const LAP_BYTES: usize = 2 << 20;
/// The cursor has a cache line to itself.
const DATA_OFFSET: usize = 64;
/// Between two scattered records, so that the worker cannot merge them.
const GAP_BYTES: usize = 8;
/// The clock is read once for about this many bytes.
const BYTES_PER_STRETCH: usize = 32 << 10;
const NAP: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operation {
    Append,
    Scatter,
}

/// Where the records of a lap go.
#[derive(Clone, Copy)]
struct Layout {
    size: usize,
    stride: usize,
    slots: usize,
    /// How many records share a batch, or a scatter.
    list: usize,
}

impl Layout {
    fn new(side: &Side<'_>, operation: Operation) -> Self {
        let (gap, list) = if operation == Operation::Scatter { (GAP_BYTES, 16) } else { (0, 1) };
        let (size, list) = (side.size, side.plan.post_list.map_or(list, |list| list as usize));
        let least = if operation == Operation::Scatter { list } else { 1 };
        Self { size, stride: size + gap, slots: (LAP_BYTES / (size + gap)).max(least), list }
    }

    fn offset(&self, slot: usize) -> usize {
        DATA_OFFSET + slot * self.stride
    }
}

struct Sender<'a> {
    side: &'a Side<'a>,
    operation: Operation,
    layout: Layout,
    initiator: Initiator,
    region: Region,
    /// One record for an append, and a whole list for a scatter.
    records: Vec<u8>,
    pattern: Option<Pattern>,
    sent: u64,
    /// How many slots this lap has filled.
    filled: usize,
    flushes: u64,
}

impl Sender<'_> {
    /// Sends until the budget is spent and all is in the target's memory, and returns the number of records.
    fn pump(&mut self, budget: Budget) -> Result<u64> {
        let (allowance, watch, before) = (Allowance::from(budget), Stopwatch::start(), self.sent);
        let Layout { size, slots, list, .. } = self.layout;
        let stretch = (BYTES_PER_STRETCH / size).clamp(1, 512).next_multiple_of(list);
        while self.sent - before < allowance.messages
            && (self.sent == before || watch.elapsed_ns() < allowance.end_ns)
        {
            let count = (allowance.messages - (self.sent - before))
                .min(stretch.min(slots - self.filled) as u64) as usize;
            for start in (0..count).step_by(list) {
                match self.operation {
                    Operation::Append => self.append(list.min(count - start))?,
                    Operation::Scatter => self.scatter(list.min(count - start))?,
                }
            }
            if self.filled == slots {
                self.end_lap()?;
            }
            self.side.peer.check()?;
        }
        self.end_lap()?;
        self.initiator.flush()?;
        Ok(self.sent - before)
    }

    #[inline(always)]
    fn append(&mut self, count: usize) -> Result<()> {
        let (log, mut batch) = (Log::new(&self.region, 0, &self.region), self.initiator.batch());
        for number in (self.sent..).take(count) {
            if let Some(pattern) = self.pattern {
                pattern.fill(number, &mut self.records);
            }
            batch.append(&log, &self.records)?;
        }
        (self.sent, self.filled) = (self.sent + count as u64, self.filled + count);
        Ok(())
    }

    fn scatter(&mut self, count: usize) -> Result<()> {
        let Self { layout, region, records, .. } = self;
        if let Some(pattern) = self.pattern {
            (self.sent..)
                .zip(records.chunks_mut(layout.size))
                .for_each(|(number, record)| pattern.fill(number, record));
        }
        let slots = (self.filled..).zip(records.chunks(layout.size)).take(count);
        let pieces: Vec<_> =
            slots.map(|(slot, record)| Piece::new(region, layout.offset(slot) as u64, record)).collect();
        self.initiator.scatter(&pieces)?;
        (self.sent, self.filled) = (self.sent + count as u64, self.filled + count);
        Ok(())
    }

    fn end_lap(&mut self) -> Result<()> {
        if self.pattern.is_some() {
            self.initiator.flush()?;
            self.side.peer.exchange(&Some((self.sent - self.filled as u64, self.filled)))?;
        } else {
            self.initiator.start_flush()?;
            self.initiator.poll_flush().transpose()?;
        }
        // Behind a flush no cursor is cached, so a scatter can rewind it.
        let start = self.region.address() + DATA_OFFSET as u64;
        self.initiator.scatter(&[Piece::new(&self.region, 0, &start.to_le_bytes())])?;
        (self.filled, self.flushes) = (0, self.flushes + 1);
        Ok(())
    }
}

/// Spinning helps only while the other side has a CPU of its own.
fn spin(side: &Side<'_>) -> Duration {
    if side.local.is_crowded(side.plan.threads()) { Duration::ZERO } else { Duration::from_micros(200) }
}

fn client(side: &Side<'_>, operation: Operation) -> Result<Measurement> {
    let ((ticket, region), layout) = (side.peer.receive::<(String, String)>()?, Layout::new(side, operation));
    let options = ConnectOptions::new().timeout(side.local.timeout).spin_before_sleep(spin(side));
    let mut sender = Sender {
        side,
        operation,
        layout,
        initiator: Initiator::connect_with(side.device, &ticket.parse()?, &options)?,
        region: region.parse()?,
        records: vec![0x33; layout.size * if operation == Operation::Scatter { layout.list } else { 1 }],
        pattern: side.plan.verify.then(|| Pattern::new(side.thread as u64)),
        sent: 0,
        filled: 0,
        flushes: 0,
    };
    let schedule = side.schedule();
    sender.pump(schedule.warm_up)?;
    let measurement = Measurement::of(|| sender.pump(schedule.run))?;

    let Sender { initiator, sent, flushes, .. } = sender;
    drop(initiator);
    side.peer.send(&None::<()>)?;
    let (writes, reads): (u64, u64) = side.peer.receive()?;
    let records_per = |count: u64| (sent as f64 / count.max(1) as f64 * 10.0).round() / 10.0;
    Ok(measurement
        .with("post_list", layout.list)
        .with("records_per_flush", records_per(flushes))
        .with("records_per_worker_write", records_per(writes))
        .with("records_per_worker_read", records_per(reads)))
}

fn server(side: &Side<'_>, operation: Operation) -> Result<()> {
    let options = WorkerOptions::new().peer_timeout(side.local.timeout).spin_before_sleep(spin(side));
    let host = side.local.server_address.unwrap_or(Ipv4Addr::LOCALHOST.into());
    let mut worker = Worker::bind_with(side.device, (host, 0), &options)?;
    let (layout, address, device) = (Layout::new(side, operation), worker.local_addr(), side.device);
    let memory = device.expose(layout.offset(layout.slots), Access::READ | Access::WRITE)?;
    memory.word(0)?.store(memory.address() + DATA_OFFSET as u64, Ordering::Release);
    let (_target, ticket, region) = thread::scope(|scope| {
        let set_up = scope.spawn(|| -> Result<_> {
            let mut target = Target::connect(device, address)?;
            target.client_init(0)?;
            let (ticket, region) = (target.rq_create()?, target.mr_register(&memory)?);
            Ok((target, ticket, region))
        });
        while !set_up.is_finished() {
            worker.progress(NAP)?;
        }
        set_up.join().map_err(|_| anyhow!("the target has panicked"))?
    })?;
    side.peer.send(&(ticket.to_string(), region.to_string()))?;

    loop {
        while !side.peer.has_message() {
            worker.progress(NAP)?;
            side.peer.check()?;
        }
        let Some(lap) = side.peer.receive::<Option<(u64, usize)>>()? else { break };
        check_lap(&memory, &layout, operation, Pattern::new(side.thread as u64), lap)?;
        side.peer.send(&Some(lap))?;
    }
    side.peer.send(&(worker.counters().rdma_writes, worker.counters().rdma_reads))
}

fn check_lap(
    memory: &ExposedBuffer,
    layout: &Layout,
    operation: Operation,
    pattern: Pattern,
    (first, count): (u64, usize),
) -> Result<()> {
    ensure!(count <= layout.slots, "the client reports a lap of {count} records");
    let cursor = memory.word(0)?.load(Ordering::Acquire).wrapping_sub(memory.address());
    let expected = layout.offset(if operation == Operation::Append { count } else { 0 }) as u64;
    ensure!(cursor == expected, "verification failed: the cursor is at byte {cursor}, not {expected}");
    let mut slot_bytes = vec![0; layout.stride];
    for slot in 0..count {
        memory.read(layout.offset(slot), &mut slot_bytes)?;
        let (record, gap) = slot_bytes.split_at(layout.size);
        pattern.check(first.wrapping_add(slot as u64), record)?;
        ensure!(
            gap.iter().all(|&byte| byte == 0),
            "verification failed: bytes behind record {slot} are written"
        );
    }
    Ok(())
}
