//! What cases are written with.

use std::fmt::{Debug, Display};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bareverbs::{
    Buffer, Completion, CompletionQueue, ConnectOptions, Device, Event, EventKind, ExposedBuffer, Operation,
    QpOptions, QueuePair, Request, Status,
};

pub use super::framework::Case;
use super::framework::Lacks;

/// How a case ends. An error is a failure, unless it comes from [`require`].
pub type Outcome = Result<()>;

/// How long to wait for something that must happen. An emulated guest on a busy host can stall for seconds.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// How long to watch for something that must not happen.
pub const SILENCE: Duration = Duration::from_millis(30);

/// Lists functions as cases. `write_sizes` in the area `rc` is named `rc/write-sizes`.
macro_rules! cases {
    ($($function:ident),* $(,)?) => {
        &[$($crate::selftest::support::Case { function: stringify!($function), run: $function }),*]
    };
}
pub(super) use cases;

/// Skips the case unless the device has a capability. The reason says what it lacks.
pub fn require(has_capability: bool, reason: impl Display) -> Outcome {
    if has_capability { Ok(()) } else { Err(Lacks(reason.to_string()).into()) }
}

/// Fails, showing both values, unless they are equal.
pub fn equal<T: PartialEq + Debug>(what: impl Display, found: T, expected: T) -> Outcome {
    ensure!(found == expected, "{what} is {found:?}, not {expected:?}");
    Ok(())
}

/// Fails, showing the first difference, unless the bytes are the same.
pub fn same_bytes(what: impl Display, found: &[u8], expected: &[u8]) -> Outcome {
    equal(format_args!("the length of {what}"), found.len(), expected.len())?;
    match found.iter().zip(expected).position(|(found, expected)| found != expected) {
        Some(at) => bail!("byte {at} of {what} is {:#04x}, not {:#04x}", found[at], expected[at]),
        None => Ok(()),
    }
}

/// Bytes that differ by seed and do not repeat, so that data in the wrong place shows. None is zero.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        ((state >> 56) as u8).max(1)
    };
    std::iter::repeat_with(next).take(len).collect()
}

/// A new buffer that holds `bytes`.
pub fn filled(device: &Device, bytes: &[u8]) -> Result<Buffer> {
    let mut buffer = device.alloc(bytes.len())?;
    buffer.copy_from_slice(bytes);
    Ok(buffer)
}

/// A copy of what exposed memory holds.
pub fn contents(memory: &ExposedBuffer) -> Result<Vec<u8>> {
    let mut bytes = vec![0; memory.len()];
    memory.read(0, &mut bytes)?;
    Ok(bytes)
}

/// The buffer that a completion gives back.
pub fn returned(mut completion: Completion) -> Result<Buffer> {
    completion.take_buffer().with_context(|| format!("{completion:?} gives no buffer back"))
}

/// Waits for an event of this kind, and passes over others.
pub fn await_event(device: &Device, kind: EventKind) -> Result<Event> {
    let (start, mut others) = (Instant::now(), Vec::new());
    while let Some(event) = device.next_event(PATIENCE.saturating_sub(start.elapsed()))? {
        if event.kind == kind {
            return Ok(event);
        }
        others.push(event.kind);
    }
    bail!("no event \"{kind}\" came within {PATIENCE:?}, only {others:?}")
}

/// Connection settings under which no stall of the host runs out of retries.
pub fn patient() -> ConnectOptions {
    ConnectOptions::new().ack_timeout(Duration::from_secs(4))
}

/// Connects two queue pairs to each other.
pub fn connect(a: &mut QueuePair, b: &mut QueuePair, options: &ConnectOptions) -> Outcome {
    a.connect_with(&b.endpoint(), options)?;
    Ok(b.connect_with(&a.endpoint(), options)?)
}

/// A queue pair with a completion queue of its own.
pub struct Side {
    pub qp: QueuePair,
    pub cq: CompletionQueue,
}

impl Side {
    /// One that is not connected. Its depths add up to 1,000 at most.
    pub fn new(device: &Device, options: &QpOptions) -> Result<Self> {
        let cq = device.completion_queue(1000)?;
        Ok(Self { qp: device.queue_pair(&cq, options)?, cq })
    }

    /// Two with the default options, connected to each other.
    pub fn pair(device: &Device) -> Result<(Self, Self)> {
        Self::pair_with(device, &QpOptions::new(), &patient())
    }

    pub fn pair_with(device: &Device, options: &QpOptions, path: &ConnectOptions) -> Result<(Self, Self)> {
        let (mut a, mut b) = (Self::new(device, options)?, Self::new(device, options)?);
        connect(&mut a.qp, &mut b.qp, path)?;
        Ok((a, b))
    }
}

/// Assertions on what a completion queue yields next.
pub trait Expect {
    /// The next completion is the success of this request.
    fn success(&mut self, id: u64, operation: Operation) -> Result<Completion>;
    /// The next completion is the failure of this request, with this status.
    fn failure(&mut self, id: u64, status: Status) -> Result<Completion>;
    /// Nothing completes for a while.
    fn silence(&mut self) -> Outcome;
}

impl Expect for CompletionQueue {
    fn success(&mut self, id: u64, operation: Operation) -> Result<Completion> {
        let completion = self.wait(PATIENCE).with_context(|| format!("{operation} {id}"))?.into_result()?;
        equal("the next completion", (completion.id(), completion.operation()), (id, operation))?;
        Ok(completion)
    }

    fn failure(&mut self, id: u64, status: Status) -> Result<Completion> {
        let completion =
            self.wait(PATIENCE).with_context(|| format!("request {id}, to end as \"{status}\""))?;
        equal("the next completion", (completion.id(), completion.status()), (id, status))?;
        Ok(completion)
    }

    fn silence(&mut self) -> Outcome {
        match self.wait(SILENCE) {
            Ok(completion) => bail!("nothing should complete, but there is {completion:?}"),
            Err(error) if error.kind() == bareverbs::ErrorKind::TimedOut => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

/// Passes an empty message from `a` to `b`. Once it has arrived, all that `a` has written is in memory.
pub fn settle(a: &mut Side, b: &mut Side) -> Outcome {
    b.qp.post_receive(u64::MAX, ())?;
    a.qp.post(Request::send(()).id(u64::MAX))?;
    drop(a.cq.success(u64::MAX, Operation::Send)?);
    b.cq.success(u64::MAX, Operation::Receive).map(drop)
}

/// Sends `message` from `a` to `b`, and checks that it arrives.
pub fn deliver(a: &mut Side, b: &mut Side, message: &[u8]) -> Outcome {
    b.qp.post_receive(u64::MAX, b.qp.device().alloc(message.len())?)?;
    a.qp.post(Request::send(filled(a.qp.device(), message)?).id(u64::MAX))?;
    drop(a.cq.success(u64::MAX, Operation::Send)?);
    same_bytes("the message", &returned(b.cq.success(u64::MAX, Operation::Receive)?)?, message)
}

/// Whether a completion queue's descriptor is readable, or becomes so within `timeout`.
pub fn is_signalled(cq: &CompletionQueue, timeout: Duration) -> Result<bool> {
    Ok(bareverbs::uverbs::wait_readable(cq.fd().context("the queue has no descriptor")?, timeout)?)
}

/// Waits until `holds` says that `what` is so.
pub fn eventually(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Outcome {
    let start = Instant::now();
    while !holds()? {
        ensure!(start.elapsed() < PATIENCE, "waited {PATIENCE:?} in vain until {what}");
        std::thread::sleep(Duration::from_micros(200));
    }
    Ok(())
}
