//! A worker on a thread, and a target with a log.

use std::fmt::Debug;
use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bareverbs::{Access, Device, ExposedBuffer};

use crate::{
    ConnectOptions, Counters, Error, ErrorKind, Initiator, Log, MappableBuffer, Region, Result, Target,
    Worker, WorkerOptions,
};

/// How long to wait for something that must happen.
pub const PATIENCE: Duration = Duration::from_secs(120);
pub const BOTH: Access = Access::READ.union(Access::WRITE);
/// Where a test's log begins: behind its cursor.
pub const LOG_START: usize = 8;

pub fn soft() -> Device {
    Device::open("soft0").unwrap()
}

pub fn patient() -> ConnectOptions {
    ConnectOptions::new().timeout(PATIENCE).spin_before_sleep(Duration::ZERO)
}

pub fn bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// The error of a call that must fail so, with `words` in its message.
#[track_caller]
pub fn refused<T: Debug>(outcome: Result<T>, kind: ErrorKind, words: &str) -> Error {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?} is not {kind:?}: {words}");
    error
}

type Errand = Box<dyn FnOnce(&mut Worker) + Send>;

pub struct Stage {
    pub device: Device,
    pub address: SocketAddr,
    errands: Option<Sender<Errand>>,
    thread: Option<JoinHandle<Result<Counters>>>,
}

impl Stage {
    pub fn new() -> Self {
        Self::with(|options| options)
    }

    pub fn with(adjust: impl FnOnce(WorkerOptions) -> WorkerOptions) -> Self {
        let options =
            WorkerOptions::new().window(16).peer_timeout(PATIENCE).spin_before_sleep(Duration::ZERO);
        let mut worker = Worker::bind_with(&soft(), "127.0.0.1:0", &adjust(options)).unwrap();
        let (address, (errands, inbox)) = (worker.local_addr(), mpsc::channel::<Errand>());
        let thread = thread::spawn(move || {
            loop {
                match inbox.try_recv() {
                    Ok(errand) => errand(&mut worker),
                    Err(TryRecvError::Empty) => drop(worker.progress(Duration::from_millis(2))?),
                    Err(TryRecvError::Disconnected) => return worker.shutdown(),
                }
            }
        });
        Self { device: soft(), address, errands: Some(errands), thread: Some(thread) }
    }

    fn on_worker(&self, errand: impl FnOnce(&mut Worker) + Send + 'static) {
        self.errands.as_ref().unwrap().send(Box::new(errand)).unwrap();
    }

    pub fn counters(&self) -> Counters {
        let (reply, counters) = mpsc::channel();
        self.on_worker(move |worker| reply.send(worker.counters()).unwrap());
        counters.recv().unwrap()
    }

    /// Waits until the worker's state is as described.
    #[track_caller]
    pub fn await_stats(&self, is_reached: impl Fn(&Counters) -> bool) -> Counters {
        let start = Instant::now();
        loop {
            let counters = self.counters();
            if is_reached(&counters) {
                return counters;
            }
            assert!(start.elapsed() < PATIENCE, "the worker stays at {counters:?}");
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Stops the worker, though not its device, until the result is dropped.
    pub fn pause(&self) -> Sender<()> {
        let ((has_paused, paused), (resume, resumed)) = (mpsc::channel(), mpsc::channel::<()>());
        self.on_worker(move |_| {
            has_paused.send(()).unwrap();
            let _ = resumed.recv();
        });
        paused.recv().unwrap();
        resume
    }

    /// Shuts the worker down, as the first thing that it does after `pause`.
    pub fn shut_down(&mut self, pause: Sender<()>) -> Result<Counters> {
        self.errands = None;
        drop(pause);
        self.thread.take().unwrap().join().unwrap()
    }

    pub fn connect(&self) -> Result<Target> {
        Target::connect_with(&self.device, self.address, &patient())
    }

    pub fn target(&self, id: u64) -> Target {
        let mut target = self.connect().unwrap();
        assert_eq!(target.client_init(id).unwrap(), self.address);
        target
    }

    pub fn initiator(&self, target: &mut Target) -> Initiator {
        Initiator::connect_with(&self.device, &target.rq_create().unwrap(), &patient()).unwrap()
    }

    /// Registers `len` bytes, which the worker maps if they are `mappable`.
    pub fn memory(&self, target: &mut Target, len: usize, mappable: bool) -> Memory {
        let (buffer, region) = if mappable {
            let memory = MappableBuffer::new(&self.device, len).unwrap();
            (memory.buffer().clone(), target.mr_register_mappable(&memory))
        } else {
            let buffer = self.device.expose(len, BOTH).unwrap();
            (buffer.clone(), target.mr_register(&buffer))
        };
        Memory { buffer, region: region.unwrap() }
    }

    /// Client 0, an initiator, and a region of `len` bytes that holds an empty log.
    pub fn cast(&self, len: usize) -> (Target, Initiator, Memory) {
        let mut target = self.target(0);
        let (initiator, memory) = (self.initiator(&mut target), self.memory(&mut target, len, false));
        memory.rewind();
        (target, initiator, memory)
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        self.errands = None;
        if let Some(worker) = self.thread.take().filter(|_| !thread::panicking()) {
            // Its targets may be leaving at this moment, which a shutdown reports. A panic is another matter.
            drop(worker.join().unwrap());
        }
    }
}

#[derive(Clone)]
pub struct Memory {
    pub buffer: ExposedBuffer,
    pub region: Region,
}

impl Memory {
    pub fn log(&self) -> Log {
        Log::new(&self.region, 0, &self.region)
    }

    pub fn word(&self, offset: usize) -> u64 {
        self.buffer.word(offset).unwrap().load(Ordering::Acquire)
    }

    pub fn set_word(&self, offset: usize, value: u64) {
        self.buffer.word(offset).unwrap().store(value, Ordering::Release);
    }

    pub fn rewind(&self) {
        self.set_word(0, self.region.address() + LOG_START as u64);
    }

    pub fn read(&self, range: std::ops::Range<usize>) -> Vec<u8> {
        let mut bytes = vec![0; range.len()];
        self.buffer.read(range.start, &mut bytes).unwrap();
        bytes
    }

    pub fn all(&self) -> Vec<u8> {
        self.read(0..self.buffer.len())
    }

    /// What the log's cursor covers.
    pub fn published(&self) -> Vec<u8> {
        self.read(LOG_START..(self.word(0) - self.region.address()) as usize)
    }
}
