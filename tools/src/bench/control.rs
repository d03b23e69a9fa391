//! The connection over which the two sides agree on a test, and tell each other why they stop.
//!
//! It carries one JSON object a line. A thread reads it, so a measuring loop learns of a message, or of the
//! peer's failure, from one load. Each side sends a sign of life every second.

#[cfg(test)]
mod fuzz;

use std::collections::VecDeque;
use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::socket::{Shutdown, setsockopt, shutdown, sockopt};
use nix::sys::time::{TimeVal, TimeValLike};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::plan::MAX_THREADS;
use crate::text::printable;

const GREETING: &str = "bareverbs bench protocol ";
const PROTOCOL: u32 = 1;
const MAX_LINE_BYTES: usize = 2 << 20;
/// How much may wait to be received, in all.
const MAX_BACKLOG_BYTES: usize = 16 << 20;
const HEARTBEAT: Duration = Duration::from_secs(1);
/// Setting up may take this many times the timeout, as long as the peer shows signs of life.
const SETUP_TIMEOUTS: u32 = 8;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Frame {
    Alive {},
    Failed { reason: String },
    Message { lane: usize, body: Value },
}

/// Why a side stops, when the cause is not its own.
#[derive(Debug, Clone)]
pub struct Interruption(String);

impl fmt::Display for Interruption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Interruption {}

/// One end of the connection. Dropping it hangs up.
pub struct Control(Arc<Shared>);

struct Shared {
    /// `the client` or `the server`.
    peer: &'static str,
    timeout: Duration,
    socket: File,
    writing: Mutex<()>,
    inbox: Mutex<Inbox>,
    arrival: Condvar,
    waiting: Vec<AtomicUsize>,
    interruption: OnceLock<Interruption>,
}

struct Inbox {
    /// Each message, with the length of its line.
    lanes: Vec<VecDeque<(Value, usize)>>,
    bytes: usize,
}

/// One conversation on the connection. Lane 0 is the session's, and each measuring thread has the next.
#[derive(Clone)]
pub struct Lane {
    shared: Arc<Shared>,
    index: usize,
}

impl Control {
    /// Greets `peer` on a connected stream socket. It counts as lost after `timeout` of silence.
    pub fn open(socket: OwnedFd, peer: &'static str, timeout: Duration) -> Result<Self> {
        let time_value = |time: Duration| TimeVal::milliseconds(time.as_millis() as i64);
        setsockopt(&socket, sockopt::ReceiveTimeout, &time_value(HEARTBEAT.min(timeout) / 2))?;
        setsockopt(&socket, sockopt::SendTimeout, &time_value(timeout))?;
        let shared = Arc::new(Shared::new(socket, peer, timeout));
        shared.write_line(format!("{GREETING}{PROTOCOL}")).with_context(|| format!("cannot greet {peer}"))?;
        let reader = Arc::clone(&shared);
        thread::Builder::new().name("control".to_owned()).spawn(move || reader.listen())?;
        Ok(Self(shared))
    }

    pub fn lane(&self, index: usize) -> Lane {
        Lane { shared: Arc::clone(&self.0), index }
    }

    /// Tells the peer and this side's other threads of `error`, and returns the error that was the real cause.
    pub fn abort(&self, error: anyhow::Error) -> anyhow::Error {
        // A peer that has gone fails our requests too, and its own account may still be on its way.
        let is_symptom = |error: &bareverbs::Error| {
            use bareverbs::Status::{
                Flushed, RemoteAccess, RemoteInvalidRequest, RemoteOperation, RetriesExceeded,
            };
            matches!(
                error.kind(),
                bareverbs::ErrorKind::Completion(
                    Flushed | RetriesExceeded | RemoteAccess | RemoteOperation | RemoteInvalidRequest
                )
            )
        };
        if error.downcast_ref().is_some_and(is_symptom) {
            let lane = self.lane(0);
            if let Err(cause) = lane.sleep_until(HEARTBEAT / 4, |_| false) {
                return cause;
            }
        }
        let reason = format!("{error:#}");
        // If the peer cannot be told, it has gone, or will notice the silence.
        let _ = self.0.write(&Frame::Failed { reason: reason.clone() });
        self.0.interrupt(reason);
        error
    }
}

impl Drop for Control {
    /// Closing a socket with unread input resets it, and the peer might lose our last words. So this only stops
    /// writing, and gives the peer a moment to hang up too.
    fn drop(&mut self) {
        let _ = shutdown(self.0.socket.as_raw_fd(), Shutdown::Write);
        let _ = self.lane(0).sleep_until(HEARTBEAT, |_| false);
    }
}

impl Shared {
    fn new(socket: OwnedFd, peer: &'static str, timeout: Duration) -> Self {
        let lanes = MAX_THREADS as usize + 1;
        Self {
            peer,
            timeout,
            socket: socket.into(),
            writing: Mutex::new(()),
            inbox: Mutex::new(Inbox { lanes: vec![VecDeque::new(); lanes], bytes: 0 }),
            arrival: Condvar::new(),
            waiting: (0..lanes).map(|_| AtomicUsize::new(0)).collect(),
            interruption: OnceLock::new(),
        }
    }

    fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self, frame: &Frame) -> io::Result<()> {
        self.write_line(serde_json::to_string(frame)?)
    }

    fn write_line(&self, line: String) -> io::Result<()> {
        let _turn = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        (&self.socket).write_all((line + "\n").as_bytes())
    }

    /// Only the first reason counts.
    fn interrupt(&self, reason: String) {
        let _ = self.interruption.set(Interruption(reason));
        let _inbox = self.inbox();
        self.arrival.notify_all();
    }

    /// Reads until the connection ends.
    fn listen(&self) {
        let Err(error) = self.read_frames();
        self.interrupt(format!("{error:#}"));
    }

    fn read_frames(&self) -> Result<std::convert::Infallible> {
        let peer = self.peer;
        let mut lines =
            Lines { shared: self, input: BufReader::new(&self.socket), last_beat: Instant::now() };
        let stranger =
            || format!("{peer} is not `bareverbs bench`; for ib_write_bw and its kin, add --perftest");
        let greeting = lines.next(GREETING.len() + 10).map_err(|(error, partial)| {
            if GREETING.as_bytes().starts_with(&partial) { error } else { anyhow!(stranger()) }
        })?;
        let version = str::from_utf8(&greeting).ok().and_then(|line| line.strip_prefix(GREETING));
        let version: u32 = version.and_then(|text| text.trim().parse().ok()).with_context(stranger)?;
        ensure!(
            version == PROTOCOL,
            "{peer} speaks version {version} of the protocol, and this side version {PROTOCOL}; run the same release on both"
        );
        loop {
            let line = lines.next(MAX_LINE_BYTES).map_err(|(error, _)| error)?;
            // The parser's message quotes the peer.
            let frame = serde_json::from_slice(&line).map_err(|error| {
                anyhow!("{peer} sent a malformed message: {}", printable(&error.to_string()))
            });
            match frame? {
                Frame::Alive {} => {}
                Frame::Failed { reason } => bail!("{peer} failed: {}", printable(&reason)),
                Frame::Message { lane, body } => {
                    let mut inbox = self.inbox();
                    inbox.bytes += line.len();
                    ensure!(inbox.bytes <= MAX_BACKLOG_BYTES, "{peer} sends more than it is asked for");
                    let queue = inbox.lanes.get_mut(lane);
                    let queue = queue.with_context(|| format!("{peer} addresses thread {lane}"))?;
                    queue.push_back((body, line.len()));
                    self.waiting[lane].store(queue.len(), Ordering::Release);
                    self.arrival.notify_all();
                }
            }
        }
    }
}

struct Lines<'a> {
    shared: &'a Shared,
    input: BufReader<&'a File>,
    last_beat: Instant,
}

impl Lines<'_> {
    /// Waits for a line, and sends signs of life meanwhile. An error comes with the part that had arrived.
    fn next(&mut self, limit: usize) -> Result<Vec<u8>, (anyhow::Error, Vec<u8>)> {
        let Shared { peer, timeout, .. } = *self.shared;
        let (start, mut line) = (Instant::now(), Vec::new());
        let error = loop {
            if self.last_beat.elapsed() >= HEARTBEAT / 2 {
                self.last_beat = Instant::now();
                // Reading will show what has become of the peer.
                let _ = self.shared.write(&Frame::Alive {});
            }
            use io::ErrorKind::{ConnectionReset, Interrupted, WouldBlock};
            match (&mut self.input).take((limit - line.len()) as u64).read_until(b'\n', &mut line) {
                Ok(_) if line.ends_with(b"\n") => return Ok(line),
                Ok(_) if line.len() == limit => break anyhow!("{peer} sent a line of over {limit} bytes"),
                Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => {
                    // perftest's greeting has no line end.
                    if line.contains(&0) {
                        break anyhow!("{peer} sent binary data");
                    } else if start.elapsed() > timeout {
                        break anyhow!("{peer} has been silent for {timeout:?}: it is stopped, or cut off");
                    }
                }
                Err(error) if error.kind() != ConnectionReset => break anyhow!("lost {peer}: {error}"),
                _ => break anyhow!("{peer} hung up without a reason: it was killed, or crashed"),
            }
        };
        Err((error, line))
    }
}

impl Lane {
    pub fn send(&self, message: &impl Serialize) -> Result<()> {
        let frame = Frame::Message { lane: self.index, body: serde_json::to_value(message)? };
        let Err(error) = self.shared.write(&frame) else { return Ok(()) };
        // The reader is about to learn why.
        self.sleep_until(HEARTBEAT, |_| false)?;
        Err(error).with_context(|| format!("cannot write to {}", self.shared.peer))
    }

    /// Takes the peer's next message, which is due now.
    pub fn receive<T: DeserializeOwned>(&self) -> Result<T> {
        let Shared { peer, timeout, .. } = *self.shared;
        let patience = timeout * SETUP_TIMEOUTS;
        self.sleep_until(patience, Self::has_message)?;
        let mut inbox = self.shared.inbox();
        let next = inbox.lanes[self.index].pop_front();
        let (body, bytes) = next.with_context(|| format!("{peer} has not answered in {patience:?}"))?;
        inbox.bytes -= bytes;
        self.shared.waiting[self.index].fetch_sub(1, Ordering::Relaxed);
        serde_json::from_value(body)
            .map_err(|error| anyhow!("{peer} sent an unexpected message: {}", printable(&error.to_string())))
    }

    /// Sends a message, and receives its counterpart.
    pub fn exchange<T: Serialize + DeserializeOwned>(&self, message: &T) -> Result<T> {
        self.send(message)?;
        self.receive()
    }

    /// Waits until the peer has come here too.
    pub fn barrier(&self) -> Result<()> {
        self.exchange(&())
    }

    /// Whether a message waits. It costs one load.
    #[inline]
    pub fn has_message(&self) -> bool {
        self.shared.waiting[self.index].load(Ordering::Acquire) != 0
    }

    /// Sleeps until a message waits, for as long as the peer shows signs of life.
    pub fn await_message(&self) -> Result<()> {
        self.sleep_until(Duration::MAX, Self::has_message)
    }

    /// Fails if the peer or another thread has.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.shared.interruption.get().map_or(Ok(()), |interruption| Err(interruption.clone().into()))
    }

    fn sleep_until(&self, timeout: Duration, is_ready: impl Fn(&Self) -> bool) -> Result<()> {
        let is_quiet = |_: &mut Inbox| !is_ready(self) && self.shared.interruption.get().is_none();
        drop(self.shared.arrival.wait_timeout_while(self.shared.inbox(), timeout, is_quiet));
        if is_ready(self) { Ok(()) } else { self.check() }
    }
}
