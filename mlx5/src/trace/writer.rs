//! The process's trace file.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use zerocopy::IntoBytes;

use super::{Header, Kind, MAGIC, VERSION};
use crate::CompletionQueue;
use crate::wqe::DataSegment;

const VARIABLE: &str = "BAREVERBS_TRACE";
/// So that a forgotten variable cannot fill a disk.
const MAX_BYTES_PER_PROCESS: u64 = 1 << 30;
/// Another process holds the file alone only while it empties it.
const LOCK_ATTEMPTS: u32 = 10_000;

static ON: AtomicBool = AtomicBool::new(false);
static FILE: OnceLock<File> = OnceLock::new();
static WRITTEN: AtomicU64 = AtomicU64::new(0);

/// Begins to record if the variable says so, unless this process has already.
pub(crate) fn start() -> bareverbs_uverbs::Result<()> {
    let Some(path) = std::env::var_os(VARIABLE).filter(|path| !path.is_empty() && FILE.get().is_none())
    else {
        return Ok(());
    };
    let file = open(path.as_ref()).map_err(|cause| {
        bareverbs_uverbs::Error::new(format!("record in {} ({VARIABLE})", path.display()), cause)
    })?;
    FILE.get_or_init(|| file);
    ON.store(true, Ordering::Relaxed);
    Ok(())
}

/// Every recording process holds a shared lock. The first replaces an earlier trace, and the others join it.
fn open(path: &Path) -> io::Result<File> {
    let mut file = File::options().read(true).append(true).create(true).open(path)?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    for _ in 0..LOCK_ATTEMPTS {
        if file.try_lock().is_ok() {
            let mut start = Vec::new();
            (&file).take(MAGIC.len() as u64).read_to_end(&mut start)?;
            if !start.is_empty() && start != MAGIC {
                return Err(io::Error::other("it holds something other than a trace, which would be lost"));
            }
            file.set_len(0)?;
            file.write_all(&[&MAGIC[..], &[VERSION]].concat())?;
        }
        match file.try_lock_shared() {
            Err(std::fs::TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(1)),
            locked => return locked.map(|()| file).map_err(io::Error::from),
        }
    }
    Err(io::Error::other("another process keeps it locked"))
}

#[inline(always)]
pub(crate) fn is_on() -> bool {
    ON.load(Ordering::Relaxed)
}

/// Records a receive WQE, which leaves out the empty segments.
#[cold]
#[inline(never)]
pub(crate) fn receive(kind: Kind, queue: u32, position: u16, segments: &[DataSegment]) {
    let used: Vec<_> = segments.iter().filter(|segment| !segment.is_empty()).copied().collect();
    Step::on(queue).add(kind, position.into(), used.as_bytes()).write();
}

/// Records the CQE that is about to be consumed.
#[cold]
#[inline(never)]
pub(crate) fn completion(cq: &CompletionQueue) {
    if let Some(cqe) = cq.peek() {
        Step::on(cq.handle().number())
            .add(Kind::Completion, cq.consumer_index().get(), cqe.as_bytes())
            .write();
    }
}

/// The records of one thing done to one queue, which reach the file together.
pub(crate) struct Step {
    time_ns: u64,
    queue: u32,
    records: Vec<u8>,
}

impl Step {
    pub(crate) fn on(queue: u32) -> Self {
        let now = clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default();
        Self { time_ns: now.as_nanos() as u64, queue, records: Vec::new() }
    }

    #[must_use]
    pub(crate) fn add(mut self, kind: Kind, position: u32, bytes: &[u8]) -> Self {
        let header = Header {
            time_ns: self.time_ns.into(),
            process: std::process::id().into(),
            queue: self.queue.into(),
            position: position.into(),
            kind: kind.code(),
            reserved: 0,
            len: (bytes.len() as u16).into(),
        };
        self.records.extend(header.as_bytes().iter().chain(bytes));
        self
    }

    pub(crate) fn write(mut self) {
        let Some(mut file) = FILE.get() else { return };
        let is_full = WRITTEN.fetch_add(self.records.len() as u64, Ordering::Relaxed) > MAX_BYTES_PER_PROCESS;
        if is_full {
            ON.store(false, Ordering::Relaxed);
            self = self.add(Kind::Stopped, 0, &[]);
        }
        if let Err(error) = file.write_all(&self.records) {
            ON.store(false, Ordering::Relaxed);
            // Posting cannot report this, and a trace that ends in silence would mislead.
            let _ = writeln!(io::stderr(), "bareverbs: the trace ends here: {error}");
        }
    }
}
