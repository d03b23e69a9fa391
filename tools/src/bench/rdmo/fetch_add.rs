//! A log with no worker: a fetch-and-add reserves a record's place, and a write fills it.
//!
//! It is pipelined as deeply as the queue allows, and leaves out what a real log would need as well: its counter
//! runs ahead of its data, so a reader cannot tell which records are whole.

use std::sync::atomic::Ordering;

use anyhow::{Context, Result, ensure};
use bareverbs::{Access, CompletionQueue, Operation, QueuePair, RemoteBuffer, Request};

use super::{DATA_OFFSET, Layout};
use crate::bench::meter::{self, Measurement};
use crate::bench::side::Side;

/// How many records are under way.
const DEPTH: usize = 64;
const INLINE_BYTES: usize = 220;
const WORD: usize = size_of::<u64>();

fn connect(side: &Side<'_>) -> Result<(QueuePair, CompletionQueue)> {
    let cq = side.device.completion_queue(DEPTH as u32)?;
    let options = side.local.qp_options(side.plan).send_depth(DEPTH as u32).receive_depth(0);
    let mut qp = side.device.queue_pair(&cq, &options.inline_bytes(INLINE_BYTES as u32))?;
    qp.connect_with(&side.exchange_descriptor(&qp.endpoint())?, &side.plan.connect_options())?;
    Ok((qp, cq))
}

pub fn client(side: &Side<'_>) -> Result<Measurement> {
    let ((mut qp, mut cq), layout) = (connect(side)?, Layout::new(side, super::Operation::Append));
    let memory = side.exchange_descriptor(&RemoteBuffer::new(0, 0, 0))?;
    let (counter, record) = (memory.slice(0, WORD as u64)?, side.device.alloc(side.size)?.freeze());
    let pool = side.device.pool(DEPTH, WORD)?;
    let mut words: Vec<_> = std::iter::from_fn(|| pool.take()).collect();
    let (mut under_way, mut total) = (0, 0);
    let measurement = meter::throughput(&side.schedule(), &mut side.patience(), |allowed| {
        let (posted, mut completed) = (allowed.min(DEPTH as u64 - under_way), 0);
        for _ in 0..posted {
            qp.post(Request::fetch_add(words.pop().context("no buffer is left")?, counter, 1))?;
        }
        while let Some(mut done) = cq.poll() {
            done.check()?;
            if done.operation() == Operation::Write {
                completed += 1;
                continue;
            }
            let word = done.take_buffer().context("an atomic gives its buffer back")?;
            let slot = u64::from_ne_bytes(word[..].try_into()?) % layout.slots as u64;
            let place = memory.slice(layout.offset(slot as usize) as u64, side.size as u64)?;
            words.push(word);
            match side.size {
                ..=INLINE_BYTES => {
                    qp.post(Request::write(&record[..], place)).map_err(bareverbs::Error::from)?
                }
                _ => qp.post(Request::write(record.clone(), place))?,
            }
        }
        (under_way, total) = (under_way + posted - completed, total + completed);
        Ok((posted, completed))
    })?;
    side.peer.exchange(&total)?;
    Ok(measurement)
}

pub fn server(side: &Side<'_>) -> Result<()> {
    let ((_qp, mut cq), layout) = (connect(side)?, Layout::new(side, super::Operation::Append));
    let memory = side.device.expose(DATA_OFFSET + layout.slots * layout.stride, Access::all())?;
    side.exchange_descriptor(&memory.remote())?;
    let mut patience = side.patience();
    while side.needs_polling() && !side.peer.has_message() {
        drop(cq.poll());
        patience.idle()?;
    }
    side.peer.await_message()?;
    let (total, counted) = (side.peer.exchange(&0u64)?, memory.word(0)?.load(Ordering::Acquire));
    ensure!(counted == total, "the counter is at {counted} after {total} records");
    Ok(())
}
