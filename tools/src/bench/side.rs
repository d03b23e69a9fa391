//! What a test is given to work with, on the client and on the server.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::num::NonZero;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bareverbs::{Descriptor, Device, Port, QpOptions};
use clap::Args;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::{Pid, SysconfVar, sysconf};

use super::catalog::Test;
use super::control::{Control, Interruption, Lane};
use super::meter::Schedule;
use super::patience::Patience;
use super::plan::Plan;
use crate::units::parse_time;

/// The kernel caches a driver's counters for 10 ms.
const COUNTER_CACHE: Duration = Duration::from_millis(25);

/// The options that concern one host, and never travel.
#[derive(Args, Debug, Clone)]
#[command(next_help_heading = "This side")]
pub struct Local {
    /// The device's port [default: the first that is active]
    #[arg(short, long, value_name = "PORT")]
    pub ib_port: Option<u8>,
    /// The source GID [default: the one that `bareverbs devices` marks]
    #[arg(short = 'x', long, value_name = "INDEX")]
    pub gid_index: Option<u8>,
    /// Pin the threads to these CPUs in turn; a peer process of its own takes those that follow
    #[arg(long, value_delimiter = ',', value_name = "CPU,...")]
    pub pin: Vec<usize>,
    /// Put the messages in huge pages
    #[arg(long, alias = "use_hugepages")]
    pub use_hugepages: bool,
    /// Put the messages in the memory of this GPU
    #[arg(long, alias = "use_cuda", value_name = "GPU")]
    pub use_cuda: Option<u32>,
    /// Report how these counters of the port change, such as counters/port_xmit_data or out_of_buffer
    #[arg(short = 'W', long, value_delimiter = ',', value_name = "NAME,...")]
    pub report_counters: Vec<String>,
    /// Give up after this long without a message or a sign of life
    #[arg(long, value_parser = parse_time, default_value = "20s", value_name = "SECONDS")]
    pub timeout: Duration,
    /// Whether the peer is known to run on this host, with the same CPUs.
    #[arg(skip)]
    pub peer_is_here: bool,
    /// Where the client has reached the server, unless it started it.
    #[arg(skip)]
    pub server_address: Option<IpAddr>,
}

impl Local {
    pub fn check(&self) -> Result<()> {
        ensure!((1..=86_400).contains(&self.timeout.as_secs()), "--timeout must be from a second to a day");
        ensure!(
            !self.use_hugepages || self.use_cuda.is_none(),
            "--use-hugepages and --use-cuda exclude each other"
        );
        Ok(())
    }

    /// Fails if an option on memory was given that `test` does not honour.
    pub fn check_taken_by(&self, test: &Test) -> Result<()> {
        for (name, given) in [("use-hugepages", self.use_hugepages), ("use-cuda", self.use_cuda.is_some())] {
            ensure!(
                !given || test.options.concat().contains(&name),
                "--{name} does not apply to {}",
                test.name
            );
        }
        Ok(())
    }

    pub fn port(&self, device: &Device) -> bareverbs::Result<Port> {
        self.ib_port.map_or_else(|| device.default_port(), |number| device.port(number))
    }

    /// Reads the counters that were asked for, and returns a function that says how they have changed since.
    pub fn watch_counters(&self, device: &Device) -> Result<impl FnOnce() -> Result<BTreeMap<String, u64>>> {
        let names = &self.report_counters;
        let read = move || device.counters(self.port(device)?.number).context("--report-counters");
        let before = (!names.is_empty()).then(read).transpose()?;
        if let Some(name) =
            names.iter().find(|name| before.as_ref().is_some_and(|all| all.get(name).is_none()))
        {
            bail!("--report-counters: there is no counter {name:?}; `bareverbs counters` lists them");
        }
        Ok(move || {
            let Some(before) = before else { return Ok(BTreeMap::new()) };
            thread::sleep(COUNTER_CACHE);
            let change = &read()? - &before;
            Ok(names.iter().filter_map(|name| Some((name.clone(), change.get(name)?))).collect())
        })
    }

    /// Whether the two sides cannot each have a CPU for each of `threads`.
    pub fn is_crowded(&self, threads: u32) -> bool {
        let mut pins = self.pin.clone();
        pins.sort_unstable();
        pins.dedup();
        let cpus = match pins.len() {
            _ if !self.peer_is_here => return sysconf(SysconfVar::_NPROCESSORS_ONLN) == Ok(Some(1)),
            0 => thread::available_parallelism().map_or(1, NonZero::get),
            pinned => pinned,
        };
        cpus < 2 * threads as usize
    }

    /// Moves the calling thread to its CPU, if it has one.
    pub fn pin_thread(&self, thread: usize) -> Result<()> {
        let Some(&cpu) = self.pin.iter().cycle().nth(thread) else { return Ok(()) };
        let mut set = CpuSet::new();
        let pinned = set.set(cpu).and_then(|()| sched_setaffinity(Pid::from_raw(0), &set));
        pinned.map_err(|_| anyhow!("--pin: there is no CPU {cpu} that this process may run on"))
    }

    /// A queue pair's options, with this side's port and GID and the plan's MTU and doorbell.
    pub fn qp_options(&self, plan: &Plan) -> QpOptions {
        QpOptions::new()
            .port(self.ib_port)
            .gid_index(self.gid_index)
            .mtu(plan.path_mtu())
            .doorbell(plan.doorbell_mode())
    }
}

/// One run of one test at one size.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub device: &'a Device,
    pub plan: &'a Plan,
    pub local: &'a Local,
    /// The message size in bytes.
    pub size: usize,
    pub is_client: bool,
}

/// One thread's view of a [`Run`], to which it dereferences.
pub struct Side<'a> {
    run: Run<'a>,
    /// This thread's number, counted from 0.
    pub thread: usize,
    /// The conversation with the peer's thread of the same number.
    pub peer: Lane,
    crowded: bool,
}

impl<'a> std::ops::Deref for Side<'a> {
    type Target = Run<'a>;

    fn deref(&self) -> &Run<'a> {
        &self.run
    }
}

impl Side<'_> {
    pub fn schedule(&self) -> Schedule {
        Schedule::new(self.plan)
    }

    /// For every loop that polls. The server's does not time out while the client lives.
    pub fn patience(&self) -> Patience {
        let patience = Patience::new(self.local.timeout, self.crowded, Some(self.peer.clone()));
        if self.is_client { patience } else { patience.endless() }
    }

    /// Sends a descriptor, and receives the peer's.
    pub fn exchange_descriptor<D: Descriptor>(&self, ours: &D) -> Result<D> {
        Ok(D::from_text(&self.peer.exchange(&ours.to_text())?)?)
    }
}

impl<'a> Run<'a> {
    /// Runs `work` on each of the plan's threads. The first failure stops the others, and the peer.
    pub fn on_threads<T: Send>(
        self,
        control: &Control,
        work: fn(&mut Side<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let crowded = self.local.is_crowded(self.plan.threads());
        let run_one = |thread| {
            let mut side = Side { run: self, thread, peer: control.lane(thread + 1), crowded };
            let outcome = self.local.pin_thread(thread).and_then(|()| work(&mut side));
            outcome.map_err(|error| control.abort(error))
        };
        let mut outcomes: Vec<_> = thread::scope(|scope| {
            let spawn = |index| {
                let thread = thread::Builder::new().spawn_scoped(scope, move || run_one(index));
                thread.context("cannot start a thread").map_err(|error| control.abort(error))
            };
            let threads: Vec<_> = (0..self.plan.threads() as usize).map(spawn).collect();
            let join = |thread: Result<thread::ScopedJoinHandle<'_, _>>| {
                thread?.join().unwrap_or_else(|_| Err(anyhow!("a measuring thread panicked")))
            };
            threads.into_iter().map(join).collect()
        });
        // A thread's own error says more than the interruptions that it caused.
        outcomes.sort_by_key(|outcome| outcome.as_ref().err().map(|error| error.is::<Interruption>()));
        outcomes.into_iter().collect()
    }

    /// Whether the device runs on the threads that poll it, so that even a passive target should.
    pub fn needs_polling(&self) -> bool {
        self.device.info().node().is_none()
    }
}
