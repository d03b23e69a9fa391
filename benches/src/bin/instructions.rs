//! The exact number of instructions that each case takes, its caller included.
//!
//! A forked child runs the case while this process single-steps it, so the count needs no profiler and no
//! performance counter, and is the same on every run. With `--check`, a count above the one that
//! `docs/performance.md` states is a failure.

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
    if cfg!(debug_assertions) {
        eprintln!("error: only the counts of a release build mean anything; add --release");
        return Ok(ExitCode::FAILURE);
    }
    let markers = steps(&Case { name: "markers", calls: 1, prepare: |_| {}, run: |_| {} })?;
    let check = std::env::args().any(|argument| argument == "--check");
    let mut outcome = ExitCode::SUCCESS;
    println!("{:<42}{:>14}", "case", "instructions");
    for case in CASES {
        let count = (steps(case)? - markers + ROUNDS * case.calls / 2) / (ROUNDS * case.calls);
        println!("{:<42}{count:>14}", case.name);
        if check && documented(case).is_none_or(|stated| count > stated) {
            eprintln!("error: docs/performance.md states {:?} for that case", documented(case));
            outcome = ExitCode::FAILURE;
        }
    }
    Ok(outcome)
}

/// The first figure in the case's row of the manual.
fn documented(case: &Case) -> Option<usize> {
    let manual =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/performance.md")).ok()?;
    let row = manual.lines().find_map(|line| line.strip_prefix(&format!("| {} |", case.name)))?;
    row.split('|').next()?.trim().parse().ok()
}
