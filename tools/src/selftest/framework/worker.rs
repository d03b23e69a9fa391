//! Cases run in a child process, so that one that crashes or hangs fails alone and the report is complete.
//!
//! The supervisor writes a case's name as a line. The worker answers with a line that begins with [`MARK`].

use std::io::{self, BufRead, BufReader, Write};
use std::panic::{self, AssertUnwindSafe};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use nix::sys::prctl;
use nix::sys::signal::Signal;

use super::{Case, Verdict, all_cases};
use crate::Common;

/// Sets a verdict apart from whatever a case prints.
const MARK: &str = "\u{1e}verdict ";
/// A process that is stuck in a driver may not die at all.
const TIME_TO_DIE: Duration = Duration::from_secs(10);

/// The worker's side.
pub fn serve(common: &Common) -> anyhow::Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    for name in io::stdin().lines() {
        let name = name?;
        let (_, case) = all_cases().find(|(known, _)| *known == name).context("there is no such case")?;
        let verdict = Verdict::of(run_case(common, case));
        let (result, reason) = verdict.parts();
        writeln!(io::stdout(), "{MARK}{result} {}", reason.unwrap_or_default().replace('\n', " "))?;
    }
    Ok(())
}

fn run_case(common: &Common, case: &Case) -> anyhow::Result<()> {
    let device = common.open_device()?;
    panic::catch_unwind(AssertUnwindSafe(|| (case.run)(&device))).unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        Err(anyhow!("panicked: {}", text.or_else(|| payload.downcast_ref().copied()).unwrap_or_default()))
    })
}

/// Runs cases one at a time, and replaces a worker that has crashed or hung.
pub struct Supervisor {
    command: Box<dyn Fn() -> io::Result<Command>>,
    timeout: Duration,
    worker: Option<Worker>,
}

impl Supervisor {
    pub fn new(device: &str, timeout: Duration) -> Self {
        let device = device.to_owned();
        let command = move || {
            let mut command = Command::new(std::env::current_exe()?);
            command.args(["selftest", "--worker", "--device", &device]).env("BAREVERBS_SOFT_STRICT", "1");
            Ok(command)
        };
        Self { command: Box::new(command), timeout, worker: None }
    }

    pub fn run(&mut self, name: &str) -> anyhow::Result<(Verdict, Duration)> {
        let mut worker = match self.worker.take() {
            Some(worker) => worker,
            None => {
                (self.command)().and_then(Worker::start).context("cannot start the process for the cases")?
            }
        };
        let start = Instant::now();
        // If the worker has gone, the closed channel says so.
        let _ = worker.process.stdin.as_mut().map(|input| writeln!(input, "{name}"));
        let verdict = match worker.verdicts.recv_timeout(self.timeout) {
            Ok(verdict) => {
                self.worker = Some(worker);
                verdict
            }
            Err(RecvTimeoutError::Timeout) => Verdict::Fail(format!("it still ran after {:?}", self.timeout)),
            Err(RecvTimeoutError::Disconnected) => {
                Verdict::Fail(format!("its process has ended with {}", worker.process.wait()?))
            }
        };
        Ok((verdict, start.elapsed()))
    }
}

struct Worker {
    process: Child,
    verdicts: Receiver<Verdict>,
}

impl Worker {
    fn start(mut command: Command) -> io::Result<Self> {
        let (output, writer) = io::pipe()?;
        let process = command.stdin(Stdio::piped()).stdout(writer).spawn()?;
        let (sender, verdicts) = mpsc::channel();
        thread::spawn(move || {
            for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
                let line = String::from_utf8_lossy(&line);
                match line.split_once(MARK).and_then(|(_, verdict)| verdict.split_once(' ')) {
                    Some((result, reason)) => drop(sender.send(Verdict::from_parts(result, reason.into()))),
                    None => eprintln!("{line}"),
                }
            }
        });
        Ok(Self { process, verdicts })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let start = Instant::now();
        while matches!(self.process.try_wait(), Ok(None)) && start.elapsed() < TIME_TO_DIE {
            thread::sleep(Duration::from_millis(2));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_case_that_crashes_or_hangs_fails_alone() {
        let script = r#"while read name; do case $name in
            crash) kill -KILL $$ ;; hang) exec sleep 600 ;; *) echo "$0skip $name" ;;
        esac; done"#;
        let command = move || {
            let mut command = Command::new("sh");
            command.args(["-c", script, MARK]);
            Ok(command)
        };
        let mut supervisor = Supervisor { command: Box::new(command), timeout: Duration::ZERO, worker: None };
        let mut run = |name, milliseconds| {
            supervisor.timeout = Duration::from_millis(milliseconds);
            supervisor.run(name).unwrap().0
        };
        assert_eq!(run("first", 60_000), Verdict::Skip("first".into()));
        assert!(matches!(run("crash", 60_000), Verdict::Fail(reason) if reason.contains("SIGKILL")));
        assert_eq!(run("hang", 50), Verdict::Fail("it still ran after 50ms".into()));
        assert_eq!(run("last", 60_000), Verdict::Skip("last".into()));
    }
}
