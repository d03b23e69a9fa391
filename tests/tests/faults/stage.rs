//! One run of a scenario: its devices, the fault on one of them, and the accounts of buffers and errors.

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bareverbs::soft::{Resource, SoftDevice, SoftOptions, When};
use bareverbs::{Buffer, Completion, Device, Driver, Status};
use bareverbs_tests::soft::pattern;

/// Longer than a run may take, so that a timeout cannot pass for a clear error.
pub const FOR_EVER: Duration = Duration::from_secs(3600);
/// No code makes this up, so a message that has its text has kept its cause.
const ERRNO: i32 = libc::EDQUOT;

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    None,
    Command,
    /// This command and every later one.
    Commands,
    Teardown,
    Request,
    Completion,
    Receive,
    Limit(Resource),
    /// The rest strike at a [step](Stage::step).
    FatalError,
    /// The port goes down, and comes back at the next step or error.
    Outage,
    Removal,
    /// Nothing fails, but completions are late as a seed decides.
    Delay,
}

impl Fault {
    /// What an error must say, on some side, to have named the cause.
    pub fn causes(self) -> Vec<String> {
        let errno = |code| std::io::Error::from_raw_os_error(code).to_string();
        match self {
            Self::None | Self::Delay => vec![],
            Self::Command | Self::Commands | Self::Teardown => vec![errno(ERRNO)],
            Self::Limit(_) => vec![errno(libc::ENOMEM)],
            Self::Request => vec![Status::RemoteAccess.to_string()],
            Self::Completion => vec![Status::RetriesExceeded.to_string()],
            Self::Receive => vec![Status::LocalLength.to_string()],
            Self::FatalError => {
                [Status::Flushed, Status::RetriesExceeded].map(|status| status.to_string()).into()
            }
            Self::Outage => vec![Status::RetriesExceeded.to_string(), "port".into(), "unreachable".into()],
            Self::Removal => vec![
                "removed".into(),
                format!("a user context: {}", errno(libc::EIO)),
                Status::RetriesExceeded.to_string(),
            ],
        }
    }
}

pub struct Stage {
    pub softs: Vec<Arc<SoftDevice>>,
    fault: Fault,
    victim: usize,
    /// Which occasion is struck, from 1.
    nth: u64,
    steps: AtomicU64,
    /// The addresses of the buffers that the library has been given.
    pub lent: Mutex<HashSet<u64>>,
    pub errors: Arc<Mutex<Vec<String>>>,
}

impl Stage {
    pub fn new(sides: usize, fault: Fault, victim: usize, nth: u64) -> Outcome<Self> {
        let softs =
            (0..sides).map(|_| SoftDevice::open(&SoftOptions::new())).collect::<Result<Vec<_>, _>>()?;
        let soft = &softs[victim];
        match fault {
            Fault::Command => soft.fail_commands(When::Nth(nth), ERRNO),
            Fault::Commands => soft.fail_commands(When::From(nth), ERRNO),
            Fault::Teardown => soft.fail_teardowns(When::Nth(nth), ERRNO),
            Fault::Request => soft.fail_requests(When::Nth(nth), Status::RemoteAccess)?,
            Fault::Completion => soft.fail_completions(When::Nth(nth), Status::RetriesExceeded)?,
            Fault::Receive => soft.fail_receives(When::Nth(nth), Status::LocalLength)?,
            Fault::Limit(resource) => soft.set_limit(resource, Some(nth - 1)),
            Fault::Delay => {
                soft.set_seed(nth);
                soft.set_completion_delay(Duration::ZERO..=Duration::from_millis(2));
            }
            Fault::None | Fault::FatalError | Fault::Outage | Fault::Removal => {}
        }
        let (steps, lent, errors) = Default::default();
        Ok(Self { softs, fault, victim, nth, steps, lent, errors })
    }

    pub fn open(&self, side: usize) -> Outcome<Device> {
        Ok(Device::from_file("soft0", Driver::MLX5, Arc::clone(&self.softs[side]) as _)?)
    }

    /// Marks a point at which the faults that come from outside can strike.
    pub fn step(&self) {
        let (step, soft) = (self.steps.fetch_add(1, Ordering::Relaxed) + 1, &self.softs[self.victim]);
        match self.fault {
            Fault::FatalError if step == self.nth => soft.fail_queue_pairs(),
            Fault::Removal if step == self.nth => soft.remove(),
            Fault::Outage => soft.set_port_down(step == self.nth),
            _ => {}
        }
    }

    pub fn has_struck(&self) -> bool {
        match self.fault {
            Fault::FatalError | Fault::Outage | Fault::Removal => {
                self.steps.load(Ordering::Relaxed) >= self.nth
            }
            Fault::Delay => self.nth <= 3,
            _ => self.softs[self.victim].injected_failures() > 0,
        }
    }

    /// A buffer that holds [`pattern`], and that has to be [taken back](Self::take_back) once.
    pub fn lend(&self, device: &Device, len: usize, seed: u64) -> Outcome<Buffer> {
        let mut buffer = device.alloc(len)?;
        buffer.copy_from_slice(&pattern(len, seed));
        self.lent.lock().unwrap().insert(buffer.address());
        Ok(buffer)
    }

    /// Returns its bytes.
    #[track_caller]
    pub fn take_back(&self, mut buffer: Buffer) -> Vec<u8> {
        let bytes = buffer.to_vec();
        buffer.select_all();
        assert!(self.lent.lock().unwrap().remove(&buffer.address()), "{buffer:?} has come back twice");
        bytes
    }

    /// Takes back what a refused request was given.
    pub fn posted<T>(&self, outcome: Result<T, bareverbs::PostError<Buffer>>) -> Outcome<T> {
        outcome.map_err(|error| {
            let refusal = error.refusal();
            self.take_back(error.into_payload());
            refusal.into()
        })
    }

    /// Takes a completion's buffer back, and returns its bytes if the request has succeeded.
    pub fn settle(&self, mut done: Completion) -> Outcome<Vec<u8>> {
        let bytes = done.take_buffer().map(|buffer| self.take_back(buffer));
        done.check()?;
        Ok(bytes.unwrap_or_default())
    }

    pub fn settle_all(&self, completions: impl IntoIterator<Item = Completion>) {
        completions.into_iter().for_each(|done| drop(self.settle(done).map_err(|error| self.note(error))));
    }

    /// Records an error that does not end the scenario, such as that of its other side.
    pub fn note(&self, error: impl Display) {
        self.errors.lock().unwrap().push(error.to_string());
        if self.fault == Fault::Outage {
            self.softs[self.victim].set_port_down(false);
        }
    }
}
