//! Two threads on one core, each of which spins for the other's answer.

use std::thread;
use std::time::Duration;

use bareverbs::{Device, QpOptions, Request, Result};
use bareverbs_tests::soft::{PATIENCE, Side};
use bareverbs_xio::{Context, ContextOptions, Event};
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;

const ROUNDS: u32 = 100;
/// A spinner that kept its core would use up a time slice for each answer, and none is shorter than this.
const SHORTEST_SLICE: Duration = Duration::from_micros(700);

/// Runs `ROUNDS` of each side on this core. It counts the CPU time that they use, which a busy machine does not add to.
fn share_a_core<Round: FnMut()>(sides: [impl FnOnce() -> Round + Send; 2]) {
    let mut core = CpuSet::new();
    core.set(sched_getcpu().unwrap()).unwrap();
    let cpu_time = || Duration::from(clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap());
    let play = |mut round: Round| {
        sched_setaffinity(Pid::from_raw(0), &core).unwrap();
        round();
        let start = cpu_time();
        (0..ROUNDS).for_each(|_| round());
        (cpu_time() - start) / ROUNDS
    };
    let spent = thread::scope(|scope| {
        sides.map(|side| scope.spawn(|| play(side()))).map(|side| side.join().unwrap())
    });
    println!("each side has spent {spent:?} on a round trip");
    assert!(spent.iter().all(|&spent| spent < SHORTEST_SLICE), "{spent:?}");
}

#[test]
fn a_loop_that_only_polls_lets_its_peer_run() -> Result<()> {
    let (near, far) = Side::pair(&QpOptions::new())?;
    share_a_core([(near, true), (far, false)].map(|(mut side, serves_first)| {
        move || {
            move || {
                side.qp.post_receive(0, ()).unwrap();
                for is_sending in [serves_first, !serves_first] {
                    match is_sending {
                        true => side.qp.post(Request::send(()).unsignalled()).unwrap(),
                        false => side.cq.spin(PATIENCE).unwrap().check().unwrap(),
                    }
                }
            }
        }
    }));
    Ok(())
}

#[test]
fn a_wait_on_a_sync_event_lets_its_peer_run() -> Result<()> {
    let device = Device::open("soft0")?;
    let event = &device.sync_event()?;
    share_a_core([0, 1].map(|mut turn| {
        move || {
            move || {
                event.wait_equal(turn, u64::MAX, PATIENCE).unwrap();
                event.set(turn + 1);
                turn += 2;
            }
        }
    }));
    Ok(())
}

#[test]
fn an_xio_loop_that_never_sleeps_lets_its_peer_run() {
    let (uri, has_left) = (&std::sync::OnceLock::new(), &std::sync::Barrier::new(2));
    let rounds = |is_server| {
        let options = ContextOptions::new().max_connections(1).spin_before_sleep(Duration::MAX);
        let mut context = Context::with_options(&Device::open("soft0").unwrap(), &options).unwrap();
        let server = match is_server {
            true => uri.set(context.bind("rdma://127.0.0.1:0").unwrap().uri()).map(|()| None).unwrap(),
            false => Some(context.connect(uri.wait()).unwrap()),
        };
        let mut left = ROUNDS + 1;
        move || {
            match server {
                Some(server) => drop(context.call(server, "ping", PATIENCE).unwrap()),
                None => loop {
                    if let Event::Request(request) = context.next_event(PATIENCE).unwrap().unwrap() {
                        break context.respond(request, "pong").unwrap();
                    }
                },
            }
            left -= 1;
            if left == 0 {
                has_left.wait();
            }
        }
    };
    share_a_core([true, false].map(|is_server| move || rounds(is_server)));
}
