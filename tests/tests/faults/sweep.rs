//! Runs a scenario with a fault on its first occasion, its second, and so on until none is left.
//!
//! Every run must end in success or in an error that names the cause. Its buffers come back once each, and it leaves
//! no object on a device, and no descriptor, mapping or allocation in the process.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use bareverbs::soft::Resource;

use crate::residue::{Holdings, is_alone};
use crate::stage::{Fault, Outcome, Stage};

const LONGEST_RUN: Duration = Duration::from_secs(60);

/// The faults that every scenario has an occasion for.
const FAULTS: [Fault; 11] = [
    Fault::Command,
    Fault::Commands,
    Fault::Request,
    Fault::Completion,
    Fault::Receive,
    Fault::Limit(Resource::Regions),
    Fault::Limit(Resource::QueuePairs),
    Fault::FatalError,
    Fault::Outage,
    Fault::Removal,
    Fault::Delay,
];

pub type Scenario = fn(&Stage) -> Outcome;

pub fn sweep(sides: usize, scenario: Scenario) {
    if !is_alone() {
        return;
    }
    // What the process allocates once is there after this.
    run(sides, scenario, Fault::None, 0, 1).unwrap();
    let (mut total, mut failed, mut problems) = (0, 0, Vec::new());
    for fault in FAULTS.into_iter().chain([Fault::Teardown]) {
        let total_before = total;
        for victim in 0..sides {
            for nth in 1.. {
                let before = Holdings::now();
                let outcome = run(sides, scenario, fault, victim, nth);
                let after = Holdings::now();
                let mut complain =
                    |problem| problems.push(format!("{fault:?} {nth} on side {victim}: {problem}"));
                match outcome {
                    Err(problem) => complain(problem),
                    // Where the kernel refuses to stop or destroy something, leaking is the safe thing to do.
                    Ok(_) if after != before && fault != Fault::Teardown => {
                        complain(format!("the process held {before:?}, and now {after:?}"))
                    }
                    Ok(Ending::NotStruck) => break,
                    Ok(ending) => {
                        (total, failed) = (total + 1, failed + usize::from(ending == Ending::Failed))
                    }
                }
                assert!(problems.len() < 20, "{}", problems.join("\n"));
            }
        }
        assert!(total > total_before, "{fault:?} has never struck\n{}", problems.join("\n"));
    }
    assert!(problems.is_empty(), "{}", problems.join("\n"));
    eprintln!("{total} runs were struck, and {failed} of them ended in an error");
}

#[derive(PartialEq, Eq)]
enum Ending {
    NotStruck,
    Survived,
    Failed,
}

/// The scenario gets a thread of its own, which takes its thread-local caches with it.
fn run(sides: usize, scenario: Scenario, fault: Fault, victim: usize, nth: u64) -> Result<Ending, String> {
    let (is_running, has_ended) = mpsc::channel::<()>();
    let thread = thread::spawn(move || {
        let _is_running = is_running;
        judge(&Stage::new(sides, fault, victim, nth).unwrap(), scenario, fault)
    });
    let hangs = has_ended.recv_timeout(LONGEST_RUN) == Err(mpsc::RecvTimeoutError::Timeout);
    assert!(!hangs, "{fault:?} {nth} on side {victim}: the run hangs");
    thread.join().unwrap_or_else(|_| Err("it has panicked".to_owned()))
}

fn judge(stage: &Stage, scenario: Scenario, fault: Fault) -> Result<Ending, String> {
    let has_failed = scenario(stage).map_err(|error| stage.note(error)).is_err();
    let (errors, lent) = (stage.errors.lock().unwrap(), stage.lent.lock().unwrap().len());
    let objects: usize = stage.softs.iter().map(|soft| soft.object_count()).sum();
    let names_cause = fault.causes().iter().any(|cause| errors.iter().any(|error| error.contains(cause)));
    if let Some(violation) = stage.softs[0].violations().first() {
        Err(format!("the device has seen a violation: {violation}"))
    } else if has_failed && !(stage.has_struck() && names_cause) {
        Err(format!("no error names the cause: {errors:?}"))
    } else if (lent, objects) != (0, 0) && fault != Fault::Teardown {
        Err(format!("{lent} buffers have not come back, and {objects} objects are left, after {errors:?}"))
    } else if has_failed {
        Ok(Ending::Failed)
    } else {
        Ok(if stage.has_struck() { Ending::Survived } else { Ending::NotStruck })
    }
}

#[test]
fn the_judge_finds_what_it_looks_for() {
    if !is_alone() {
        return;
    }
    let verdict = |scenario| run(1, scenario, Fault::Command, 0, 1000).err().unwrap_or_default();
    assert_eq!(verdict(|stage| stage.open(0).map(drop)), "");
    assert!(verdict(|_| Err("something".into())).contains("no error names the cause"));
    assert!(verdict(|stage| stage.lend(&stage.open(0)?, 8, 0).map(drop)).starts_with("1 buffers have not"));
    let leaks: [fn(); 3] = [
        || std::mem::forget(std::hint::black_box(vec![1])),
        || std::mem::forget(std::io::pipe()),
        || std::mem::forget(bareverbs::uverbs::Mapping::anonymous(1)),
    ];
    for leak in leaks {
        let before = Holdings::now();
        assert_eq!(Holdings::now(), before);
        leak();
        assert_ne!(Holdings::now(), before);
    }
    assert!(!verdict(|stage| stage.open(0).map(std::mem::forget)).is_empty());
}
