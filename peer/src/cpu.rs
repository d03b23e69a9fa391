//! The reference executor: a thread that plays the peer.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, mem};

use bareverbs::uverbs::Process;
use bareverbs::{Error, ErrorKind, Result};

use crate::list::Step;
use crate::patience::Patience;
use crate::{InFlight, List, StreamId, invalid};

/// What a [`CpuExecutor`] is created with.
#[derive(Debug, Clone)]
#[must_use]
pub struct CpuOptions(Patience);

impl CpuOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self(Patience::new(Duration::from_secs(60)))
    }

    /// How long one poll descriptor may wait before the stream fails. The default is a minute.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self(Patience { timeout, ..self.0 })
    }

    /// How long the thread spins, for a poll or for more work, before it sleeps. The default is 50 µs.
    pub fn spin_before_sleep(self, spin: Duration) -> Self {
        Self(Patience { spin, ..self.0 })
    }
}

impl Default for CpuOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// A stream on a thread of its own, which runs lists and closures in the order in which they were given.
///
/// It runs the lists of any peer, through the CPU's mapping of each target. Once a wait has timed out or a closure
/// has panicked, the stream has failed for good, and [gives up](InFlight::truncate) whatever has not run. So does
/// dropping it: [synchronize](Self::synchronize) first.
pub struct CpuExecutor {
    stream: StreamId,
    given: u64,
    progress: Arc<Progress>,
    process: Process,
    worker: Option<(Sender<Job>, JoinHandle<()>)>,
}

enum Job {
    List(InFlight),
    Work(Box<dyn FnOnce() + Send>),
}

#[derive(Default)]
struct Progress {
    /// The jobs that have been run or given up.
    settled: AtomicU64,
    failure: OnceLock<(ErrorKind, String)>,
    is_dropped: AtomicBool,
}

impl CpuExecutor {
    /// Starts the thread.
    pub fn new() -> Result<Self> {
        Self::with_options(&CpuOptions::new())
    }

    /// Starts the thread, with other than the default limits.
    pub fn with_options(options: &CpuOptions) -> Result<Self> {
        let (progress, (sender, jobs)) = (Arc::<Progress>::default(), mpsc::channel());
        let worker = Worker { progress: Arc::clone(&progress), patience: options.0 };
        let thread =
            thread::Builder::new().name("bareverbs-peer".into()).spawn(move || worker.serve(&jobs))?;
        let (stream, process) = (StreamId::unique(), Process::current());
        Ok(Self { stream, given: 0, progress, process, worker: Some((sender, thread)) })
    }

    /// Queues the list's steps, and leaves it empty. After a [refusal](List::hand_over) it is as it was.
    pub fn submit(&mut self, list: &mut List) -> Result<()> {
        self.check()?;
        let list = list.hand_over(self.stream)?;
        self.give(Job::List(list))
    }

    /// Queues work of your own, as a kernel would be on a GPU.
    pub fn run(&mut self, work: impl FnOnce() + Send + 'static) -> Result<()> {
        self.check()?;
        self.give(Job::Work(Box::new(work)))
    }

    /// Waits until all that was queued has run or been given up, and reports the stream's failure if it has one.
    /// After a timeout of its own the stream goes on.
    pub fn synchronize(&mut self, timeout: Duration) -> Result<()> {
        self.check_process()?;
        let left = || self.given - self.progress.settled.load(Ordering::Acquire);
        if Patience::new(timeout).until(|| (left() == 0).then_some(())).is_none() {
            let message = format!("the CPU executor has {} jobs left after {timeout:?}", left());
            return Err(Error::new(ErrorKind::TimedOut, message));
        }
        self.check()
    }

    fn give(&mut self, job: Job) -> Result<()> {
        let sent = self.worker.as_ref().is_some_and(|(sender, _)| sender.send(job).is_ok());
        self.given += u64::from(sent);
        if sent { Ok(()) } else { Err(Error::new(ErrorKind::System, "the CPU executor's thread has ended")) }
    }

    fn check(&self) -> Result<()> {
        self.check_process()?;
        match self.progress.failure.get() {
            Some((kind, reason)) => Err(Error::new(*kind, reason).context("the CPU executor has stopped")),
            None => Ok(()),
        }
    }

    fn check_process(&self) -> Result<()> {
        match self.process.is_current() {
            true => Ok(()),
            false => Err(invalid("the CPU executor was started before this process forked")),
        }
    }
}

impl Drop for CpuExecutor {
    fn drop(&mut self) {
        self.progress.is_dropped.store(true, Ordering::Relaxed);
        match self.worker.take() {
            Some((sender, thread)) if self.process.is_current() => {
                drop(sender);
                // A closure may have owned the executor.
                if thread.thread().id() != thread::current().id() {
                    let _ = thread.join();
                }
            }
            in_child => mem::forget(in_child),
        }
    }
}

impl fmt::Debug for CpuExecutor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CpuExecutor").field(&self.stream).finish()
    }
}

struct Worker {
    progress: Arc<Progress>,
    patience: Patience,
}

impl Worker {
    fn serve(&self, jobs: &Receiver<Job>) {
        let briefly = Patience { timeout: self.patience.spin, ..self.patience };
        let look = || match jobs.try_recv() {
            Err(mpsc::TryRecvError::Empty) => None,
            other => Some(other.ok()),
        };
        while let Some(job) = briefly.until(look).unwrap_or_else(|| jobs.recv().ok()) {
            match job {
                Job::List(list) => self.run_list(list),
                Job::Work(work) if self.has_stopped() => drop(work),
                Job::Work(work) => {
                    if catch_unwind(AssertUnwindSafe(work)).is_err() {
                        self.fail(ErrorKind::InvalidInput, "a closure panicked".to_owned());
                    }
                }
            }
            self.progress.settled.fetch_add(1, Ordering::Release);
        }
    }

    fn run_list(&self, mut list: InFlight) {
        let ran = list.steps.iter().take_while(|step| !self.has_stopped() && self.run_step(step)).count();
        // SAFETY: a step can stop only at its first descriptor, and a stream that has stopped runs nothing more.
        unsafe {
            list.truncate(ran);
            list.finish();
        }
    }

    fn run_step(&self, step: &Step) -> bool {
        step.ops().iter().all(|op| {
            let has_run = self.patience.until(|| {
                // SAFETY: the list is unfinished, and this thread runs its descriptors once and in order.
                if unsafe { op.try_run() } {
                    return Some(true);
                }
                step.idle();
                self.has_stopped().then_some(false)
            });
            has_run.unwrap_or_else(|| {
                self.fail(
                    ErrorKind::TimedOut,
                    format!("{op:x?} did not end within {:?}", self.patience.timeout),
                );
                false
            })
        })
    }

    fn fail(&self, kind: ErrorKind, reason: String) {
        self.progress.failure.get_or_init(|| (kind, reason));
    }

    fn has_stopped(&self) -> bool {
        self.progress.is_dropped.load(Ordering::Relaxed) || self.progress.failure.get().is_some()
    }
}
