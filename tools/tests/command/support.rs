//! Starting the command, and collecting what it says.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

pub const PATIENCE: Duration = Duration::from_secs(120);

pub fn command(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bareverbs"));
    command.args(line.split_whitespace()).env("BAREVERBS_DEVICE", "soft0").env_remove("BAREVERBS_TRACE");
    command.current_dir(scratch("")).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// A path in the folder where the commands run.
pub fn scratch(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name)
}

/// A running command, which is killed if the test ends first.
pub struct Running {
    pub child: Child,
    stderr: Option<BufReader<ChildStderr>>,
}

#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Running {
    pub fn start(mut command: Command) -> Self {
        let mut child = command.spawn().unwrap();
        Self { stderr: child.stderr.take().map(BufReader::new), child }
    }

    /// Starts `bench --listen` on a free port, and returns its address.
    pub fn server(options: &str) -> (Self, String) {
        let mut server = Self::start(command(&format!("bench {options} --listen -p 0")));
        let mut line = String::new();
        server.stderr.as_mut().unwrap().read_line(&mut line).unwrap();
        let address =
            line.strip_prefix("listening on ").and_then(|rest| rest.split(' ').next()).expect(&line);
        (server, address.to_owned())
    }

    pub fn finish(mut self) -> Outcome {
        fn collect(stream: Option<impl Read + Send + 'static>) -> thread::JoinHandle<String> {
            thread::spawn(|| {
                stream.map_or_else(String::new, |stream| std::io::read_to_string(stream).unwrap())
            })
        }
        drop(self.child.stdin.take());
        let (stdout, stderr, start) =
            (collect(self.child.stdout.take()), collect(self.stderr.take()), Instant::now());
        while self.child.try_wait().unwrap().is_none() {
            assert!(start.elapsed() < PATIENCE, "the command hangs");
            thread::sleep(Duration::from_millis(2));
        }
        let status = self.child.wait().unwrap().code();
        Outcome { status, stdout: stdout.join().unwrap(), stderr: stderr.join().unwrap() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn run(line: &str) -> Outcome {
    Running::start(command(line)).finish()
}

pub fn feed(line: &str, input: impl AsRef<[u8]>) -> Outcome {
    let mut running = Running::start(command(line));
    running.child.stdin.as_mut().unwrap().write_all(input.as_ref()).unwrap();
    running.finish()
}

impl Outcome {
    /// It succeeded, and printed each of `phrases`.
    #[track_caller]
    pub fn says(self, phrases: &[&str]) -> Self {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        for phrase in phrases {
            assert!(self.stdout.contains(phrase), "{phrase:?} is not in:\n{}", self.stdout);
        }
        self
    }

    #[track_caller]
    pub fn fails(&self, status: i32, reason: &str) {
        assert!(self.status == Some(status) && self.stderr.contains(reason), "not {reason:?}: {self:#?}");
    }

    #[track_caller]
    pub fn json(self) -> Vec<Value> {
        self.says(&[]).stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}
