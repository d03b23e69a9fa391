//! A trace in the JSON event format that Perfetto opens.
//!
//! Each queue is a track of instants. Each WQE is also a span, from its doorbell to the CQE that covers it.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bareverbs::mlx5::trace::Kind;
use serde_json::{Value, json};

use super::Event;

/// Beyond this many queues or open spans, further ones are drawn more plainly, and memory stays bounded.
const MAX_REMEMBERED: usize = 1 << 18;

/// The process, the queue pair, and whether it is the send queue.
type WorkQueue = (u32, u32, bool);

struct Span {
    id: u64,
    counter: u16,
    name: String,
}

pub struct Timeline<W> {
    out: W,
    written: u64,
    tracks: HashMap<(u32, String), usize>,
    in_flight: HashMap<WorkQueue, VecDeque<Span>>,
    open_spans: usize,
}

impl Timeline<BufWriter<File>> {
    pub fn create(path: &Path) -> Result<Self> {
        let is_json = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
        ensure!(is_json, "--perfetto writes JSON, so {} should end in .json", path.display());
        let file = File::create(path).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self::new(BufWriter::new(file))?)
    }
}

impl<W: Write> Timeline<W> {
    pub fn new(mut out: W) -> io::Result<Self> {
        write!(out, "{{\"displayTimeUnit\":\"ns\",\"traceEvents\":[")?;
        Ok(Self { out, written: 0, tracks: HashMap::new(), in_flight: HashMap::new(), open_spans: 0 })
    }

    fn put(&mut self, item: &Value) -> io::Result<()> {
        self.written += 1;
        write!(self.out, "{}\n{item}", if self.written == 1 { "" } else { "," })
    }

    /// The format knows threads, so each queue poses as one.
    fn track(&mut self, event: &Event) -> io::Result<usize> {
        let key = (event.record.process, event.queue_name());
        let next = self.tracks.len() + 1;
        if let Some(&track) = self.tracks.get(&key) {
            return Ok(track);
        }
        if next < MAX_REMEMBERED {
            self.put(&json!({"ph": "M", "name": "thread_name", "pid": key.0, "tid": next, "args": {"name": key.1}}))?;
            self.tracks.insert(key, next);
        }
        Ok(next)
    }

    pub fn add(&mut self, event: &Event) -> io::Result<()> {
        let (record, track) = (&event.record, self.track(event)?);
        let (process, micros) = (record.process, record.time_ns as f64 / 1e3);
        let arguments = json!({"summary": event.entry().summary});
        let name = record.kind.to_string();
        self.put(&json!({"ph": "i", "s": "t", "name": name, "ts": micros, "pid": process, "tid": track, "args": arguments}))?;

        let edge = |phase, span: &Span| json!({"ph": phase, "cat": "wqe", "id": span.id, "name": span.name, "ts": micros, "pid": process, "tid": track});
        let wqe = event.wqe();
        if (wqe.is_some() || record.kind == Kind::Receive) && self.open_spans < MAX_REMEMBERED {
            let is_send = wqe.is_some();
            let what = wqe.map_or("receive".to_owned(), |wqe| {
                wqe.map_or("WQE".to_owned(), |wqe| wqe.opcode().to_string())
            });
            let span = Span {
                id: self.written,
                counter: record.position as u16,
                name: format!("{} {what}", event.queue_name()),
            };
            self.put(&edge("b", &span))?;
            self.in_flight.entry((process, record.queue, is_send)).or_default().push_back(span);
            self.open_spans += 1;
        } else if let Some(cqe) = event.cqe() {
            let key = (process, cqe.qp_number(), cqe.is_for_send_queue());
            let mut spans = self.in_flight.remove(&key).unwrap_or_default();
            let covered =
                spans.iter().position(|span| span.counter == cqe.counter().get()).map_or(0, |at| at + 1);
            self.open_spans -= covered;
            spans.drain(..covered).try_for_each(|span| self.put(&edge("e", &span)))?;
            if !spans.is_empty() {
                self.in_flight.insert(key, spans);
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        writeln!(self.out, "\n]}}")?;
        self.out.flush()
    }
}
