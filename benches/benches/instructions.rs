//! The exact number of instructions that each case takes, its caller included.
//!
//! A forked child runs the case while this process single-steps it, so the count needs no profiler and no
//! performance counter, and is the same on every run.

use std::process::ExitCode;

use bareverbs_benches::{CASES, Case, Rig};
use nix::sys::ptrace;
use nix::sys::signal::{Signal, raise};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

/// Together as deep as the queues, so that the poster's occasional look at the tail is counted in proportion.
const ROUNDS: usize = 4;

/// The steps between each `SIGUSR1` that the child raises and the `SIGUSR2` after it.
fn steps(case: &Case) -> nix::Result<usize> {
    // SAFETY: this program has one thread.
    let ForkResult::Parent { child } = (unsafe { fork() })? else {
        ptrace::traceme()?;
        let mut rig = Rig::default();
        for round in 0..2 * ROUNDS {
            (case.prepare)(&mut rig);
            // The first rounds warm the queues up.
            raise(if round < ROUNDS { Signal::SIGUSR2 } else { Signal::SIGUSR1 })?;
            (case.run)(&mut rig);
            raise(Signal::SIGUSR2)?;
        }
        std::process::exit(0);
    };
    let mut count = 0;
    loop {
        match waitpid(child, None)? {
            WaitStatus::Stopped(_, Signal::SIGUSR1 | Signal::SIGTRAP) => {
                count += 1;
                ptrace::step(child, None)?;
            }
            WaitStatus::Stopped(_, Signal::SIGUSR2) => ptrace::cont(child, None)?,
            WaitStatus::Exited(_, 0) => return Ok(count),
            other => panic!("{}: the child ended with {other:?}", case.name),
        }
    }
}

fn main() -> nix::Result<ExitCode> {
    // `cargo test --all-targets` runs this in a profile whose counts mean nothing.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(ExitCode::SUCCESS);
    }
    let markers = steps(&Case { name: "markers", calls: 1, prepare: |_| {}, run: |_| {} })?;
    println!("{:<42}{:>14}", "case", "instructions");
    for case in CASES {
        let per_call = (steps(case)? - markers) as f64 / (ROUNDS * case.calls) as f64;
        println!("{:<42}{per_call:>14.1}", case.name);
    }
    Ok(ExitCode::SUCCESS)
}
