//! The worker processes: starting, signalling and hearing them. Only children that have not been reaped are
//! signalled, so an id cannot have come to name another process.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::protocol::{self, Briefing, Report, WorkerId};

/// A worker's report, or `None` at the end of its output.
pub type Word = (WorkerId, Option<Report>);

pub struct Crew {
    device: String,
    children: BTreeMap<WorkerId, Child>,
    words: (SyncSender<Word>, Receiver<Word>),
}

impl Crew {
    pub fn new(device: &str) -> Self {
        Self { device: device.to_owned(), children: BTreeMap::new(), words: mpsc::sync_channel(1024) }
    }

    pub fn start(&mut self, briefing: &Briefing) -> Result<()> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["soak", "--worker", "--device", &self.device])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let (id, words) = (briefing.id, self.words.0.clone());
        let child = self.children.entry(id).or_insert(command.spawn().context("cannot start a worker")?);
        let lines = BufReader::new(child.stdout.take().context("a worker has no output")?).lines();
        std::thread::Builder::new().spawn(move || {
            let reports = lines.map_while(|line| serde_json::from_str(&line.ok()?).ok());
            reports.map(Some).chain([None]).try_for_each(|report| words.send((id, report)).ok())
        })?;
        protocol::send(child.stdin.as_mut().context("a worker has no input")?, briefing)
    }

    pub fn hear(&self, timeout: Duration) -> Option<Word> {
        self.words.1.recv_timeout(timeout).ok()
    }

    /// Those that have not been killed or reaped, oldest first.
    pub fn ids(&self) -> Vec<WorkerId> {
        self.children.keys().copied().collect()
    }

    pub fn pid(&self, id: WorkerId) -> Option<u32> {
        self.children.get(&id).map(Child::id)
    }

    pub fn signal(&self, id: WorkerId, signal: Signal) -> Result<()> {
        self.pid(id).map_or(Ok(()), |pid| Ok(kill(Pid::from_raw(pid.try_into()?), signal)?))
    }

    /// Kills a worker unless it has ended, and says how it ended.
    pub fn end(&mut self, id: WorkerId) -> Result<ExitStatus> {
        let mut child = self.children.remove(&id).context("the worker has been reaped")?;
        child.kill()?;
        Ok(child.wait()?)
    }

    /// Tells all to stop sending.
    pub fn drain(&mut self) -> Result<()> {
        let mut inputs = self.children.values_mut().filter_map(|child| child.stdin.as_mut());
        inputs.try_for_each(|input| protocol::send(input, &"drain"))
    }

    /// Tells all to leave.
    pub fn dismiss(&mut self) {
        self.children.values_mut().for_each(|child| drop(child.stdin.take()));
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.ids().into_iter().for_each(|id| drop(self.end(id)));
    }
}
