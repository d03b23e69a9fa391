//! A 64-bit word on which programs on different hosts synchronise.

use std::fmt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bareverbs_mlx5::barrier;
use bareverbs_mlx5::wqe::Data;

use crate::descriptor::sealed::{Described, Kind};
use crate::work::{Payload, SendLimits};
use crate::{
    Access, Buffer, CompletionQueue, ConnectOptions, Descriptor, Device, Error, ErrorKind, ExposedBuffer,
    QpOptions, QueuePair, Refusal, RemoteBuffer, Request, Result, Sink, Source, lock,
};

const WORD: usize = size_of::<u64>();
/// Nothing interrupts a thread when memory changes, so a waiter spins for this long and then naps.
const SPIN: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(1);
const LOOPBACK_TIMEOUT: Duration = Duration::from_secs(30);

/// A 64-bit word that this process and its peers can set, read, add to and wait on. It starts at 0.
///
/// What a peer wrote on a connection before it changed the word has arrived when a wait sees the change.
pub struct SyncEvent {
    memory: ExposedBuffer,
    device: Device,
    adder: Mutex<Adder>,
}

/// Who performs local additions.
enum Adder {
    /// No peer can add, so the CPU may.
    Cpu,
    /// The device, through a connection that is made at the first need.
    Device(Option<Box<Loopback>>),
}

impl Device {
    /// Creates a sync event, which peers of this domain's queue pairs can reach once it is exported.
    pub fn sync_event(&self) -> Result<SyncEvent> {
        let rights = if self.limits().atomics { Access::all() } else { Access::READ | Access::WRITE };
        Ok(SyncEvent {
            memory: self.expose(WORD, rights)?,
            device: self.clone(),
            adder: Mutex::new(Adder::Cpu),
        })
    }

    /// Makes a sync event of the aligned word at `offset` in `memory`, which keeps its value. The memory is of
    /// this domain, and exposed with the rights that peers will use.
    ///
    /// Memory with relaxed ordering is refused, since the word could change before the data that it announces.
    pub fn sync_event_in(&self, memory: &ExposedBuffer, offset: usize) -> Result<SyncEvent> {
        if memory.remote().is_relaxed() {
            return Err(Error::invalid("a sync event cannot be in memory with relaxed ordering"));
        }
        memory.word(offset)?;
        let start = memory.offset() + offset;
        let event = SyncEvent {
            memory: memory.slice(start..start + WORD)?,
            device: self.clone(),
            adder: Mutex::new(Adder::Cpu),
        };
        // Peers may have the memory's key already.
        event.export();
        Ok(event)
    }
}

impl SyncEvent {
    /// What a peer needs to reach the event. From now on [`add`](Self::add) goes through the device.
    pub fn export(&self) -> RemoteEvent {
        let mut adder = lock(&self.adder);
        if matches!(*adder, Adder::Cpu)
            && self.device.limits().atomics
            && self.memory.rights().contains(Access::ATOMIC)
        {
            *adder = Adder::Device(None);
        }
        RemoteEvent(self.memory.remote())
    }

    /// Its value.
    #[inline]
    pub fn get(&self) -> u64 {
        let value = self.word().load(Ordering::Acquire);
        barrier::from_device();
        value
    }

    /// Sets its value. On a card, a peer's addition at the same instant may overwrite it.
    #[inline]
    pub fn set(&self, value: u64) {
        barrier::to_device();
        self.word().store(value, Ordering::Release);
    }

    /// Adds, wrapping, and returns the old value. No addition is lost, whether it is local or a peer's.
    ///
    /// A card's atomics are not atomic against the CPU's, so on an exported event the device does it.
    pub fn add(&self, addend: u64) -> Result<u64> {
        self.device.uverbs().check_process("add to a sync event")?;
        let mut adder = lock(&self.adder);
        let Adder::Device(slot) = &mut *adder else {
            return Ok(self.word().fetch_add(addend, Ordering::AcqRel));
        };
        // A connection that fails is not put back, so the next addition makes a new one.
        let loopback = slot.take().map_or_else(|| Loopback::new(&self.device), Ok);
        let added = loopback.and_then(|loopback| loopback.add(self.memory.remote(), addend));
        let (old, loopback) = added.map_err(|error| error.context("cannot add to the sync event"))?;
        *slot = Some(loopback);
        Ok(old)
    }

    /// Waits until the bits of `mask` in it are greater than `value`, unsigned, and returns the whole word.
    pub fn wait_greater(&self, value: u64, mask: u64, timeout: Duration) -> Result<u64> {
        self.wait(timeout, |word| word & mask > value, format_args!("exceed {value:#x} under mask {mask:#x}"))
    }

    /// Waits until the bits of `mask` in it equal `value`, and returns the whole word. A value that the word has
    /// only briefly can be missed.
    pub fn wait_equal(&self, value: u64, mask: u64, timeout: Duration) -> Result<u64> {
        self.wait(timeout, |word| word & mask == value, format_args!("equal {value:#x} under mask {mask:#x}"))
    }

    /// Waits until the bits of `mask` in it differ from `value`, and returns the whole word.
    pub fn wait_not_equal(&self, value: u64, mask: u64, timeout: Duration) -> Result<u64> {
        self.wait(timeout, |word| word & mask != value, format_args!("leave {value:#x} under mask {mask:#x}"))
    }

    fn wait(&self, timeout: Duration, is_met: impl Fn(u64) -> bool, goal: fmt::Arguments<'_>) -> Result<u64> {
        let start = Instant::now();
        loop {
            let (waited, word) = (start.elapsed(), self.get());
            if is_met(word) {
                return Ok(word);
            } else if waited >= timeout {
                let message = format!("the sync event did not {goal} within {timeout:?}; it is {word:#x}");
                return Err(self.device.error(ErrorKind::TimedOut, message));
            } else if waited < SPIN {
                std::hint::spin_loop();
            } else {
                std::thread::sleep((waited / 4).min(LONGEST_NAP).min(timeout - waited));
            }
        }
    }

    #[inline]
    fn word(&self) -> &AtomicU64 {
        self.memory.word(0).expect("the memory is one aligned word")
    }
}

impl fmt::Debug for SyncEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SyncEvent({:#x} on {})", self.get(), self.device.name())
    }
}

/// A queue pair that is connected to itself.
struct Loopback {
    qp: QueuePair,
    cq: CompletionQueue,
    old: Option<Buffer>,
}

impl Loopback {
    fn new(device: &Device) -> Result<Box<Self>> {
        let cq = device.completion_queue(2)?;
        let mut qp = device.queue_pair(&cq, &QpOptions::new().send_depth(1).receive_depth(1))?;
        qp.connect_with(&qp.endpoint(), &ConnectOptions::new().ack_timeout(LOOPBACK_TIMEOUT / 16))?;
        Ok(Box::new(Self { qp, cq, old: Some(device.alloc(WORD)?) }))
    }

    fn add(mut self: Box<Self>, word: RemoteBuffer, addend: u64) -> Result<(u64, Box<Self>)> {
        let old = self.old.take().expect("each addition gives the buffer back");
        self.qp.post(Request::fetch_add(old, word, addend))?;
        self.old = self.cq.wait(LOOPBACK_TIMEOUT)?.into_result()?.take_buffer();
        Ok((RemoteEvent::value(self.old.as_deref().unwrap_or_default())?, self))
    }
}

/// A peer's [`SyncEvent`]. It travels as a [`Descriptor`], and makes requests for any connection to that peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RemoteEvent(RemoteBuffer);

impl RemoteEvent {
    /// A request that sets the event. The value travels inside it.
    pub fn set(&self, value: u64) -> Request<impl Source + Send + use<>> {
        Request::write(InlineWord(value.to_ne_bytes()), self.0)
    }

    /// A request that reads the event into 8 bytes, from which [`value`](Self::value) takes it.
    pub fn get<P: Sink>(&self, into: P) -> Request<P> {
        Request::read(into, self.0)
    }

    /// A request that adds to the event, wrapping. The 8 bytes of `old` receive the value before.
    pub fn add<P: Sink>(&self, old: P, addend: u64) -> Request<P> {
        Request::fetch_add(old, self.0, addend)
    }

    /// The value in the buffer of a completed [`get`](Self::get) or [`add`](Self::add).
    pub fn value(buffer: &[u8]) -> Result<u64> {
        let wrong =
            |_| Error::invalid(format_args!("a sync event has 8 bytes, and the buffer has {}", buffer.len()));
        buffer.try_into().map(u64::from_ne_bytes).map_err(wrong)
    }
}

impl Described for RemoteEvent {
    const KIND: Kind = Kind::SyncEvent;
    type Body = <RemoteBuffer as Described>::Body;

    fn to_body(&self) -> Self::Body {
        self.0.to_body()
    }

    fn from_body(body: Self::Body) -> Result<Self, &'static str> {
        match RemoteBuffer::from_body(body)? {
            word if word.len() != WORD as u64 => Err("length"),
            word if !word.address().is_multiple_of(WORD as u64) => Err("alignment"),
            word if word.is_relaxed() => Err("ordering: a sync event cannot be relaxed"),
            word => Ok(Self(word)),
        }
    }
}

impl Descriptor for RemoteEvent {}

/// Inline data that the request owns.
struct InlineWord([u8; WORD]);

impl Source for InlineWord {}
impl Payload for InlineWord {
    #[inline(always)]
    fn data(&self) -> Data<'_> {
        Data::Inline(&self.0)
    }

    #[inline(always)]
    fn byte_len(&self) -> usize {
        WORD
    }

    #[inline(always)]
    fn check(&self, _: &SendLimits) -> Result<(), Refusal> {
        const { assert!(WORD as u32 <= SendLimits::LEAST_INLINE) };
        Ok(())
    }
}
