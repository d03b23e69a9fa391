//! A sweep of RDMO's three roles.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use bareverbs::{Access, ExposedBuffer};
use bareverbs_rdmo::{ConnectOptions, Initiator, Log, Piece, Target, Worker, WorkerOptions};
use bareverbs_tests::soft::pattern;

use crate::stage::{FOR_EVER, Outcome, Stage};
use crate::sweep::sweep;

/// A record that fits a message, and one that does not.
const RECORDS: [usize; 2] = [100, 6000];
const LOG_BYTES: usize = RECORDS[0] + RECORDS[1];
const SCATTERED: usize = 8 + LOG_BYTES;

fn operate(stage: &Stage, worker: std::net::SocketAddr, memory: &mut Option<ExposedBuffer>) -> Outcome {
    let (device, options) = (stage.open(1)?, ConnectOptions::new().timeout(FOR_EVER));
    let options = options.spin_before_sleep(Duration::ZERO);
    let memory = memory.insert(device.expose(SCATTERED + 64, Access::READ | Access::WRITE)?);
    memory.word(0)?.store(memory.address() + 8, Ordering::Release);
    stage.step();
    let mut target = Target::connect_with(&device, worker, &options)?;
    let outcome = (|| -> Outcome {
        target.client_init(0)?;
        let (region, ticket) = (target.mr_register(memory)?, target.rq_create()?);
        let mut initiator = Initiator::connect_with(&stage.open(2)?, &ticket, &options)?;
        stage.step();
        let (log, records) = (Log::new(&region, 0, &region), pattern(LOG_BYTES, 1));
        initiator.append(&log, &records[..RECORDS[0]])?;
        initiator.append(&log, &records[RECORDS[0]..])?;
        initiator.scatter(&[Piece::new(&region, SCATTERED as u64, &pattern(64, 2))])?;
        initiator.flush()?;
        let mut scattered = [0; 64];
        memory.read(SCATTERED, &mut scattered)?;
        assert_eq!((published(memory), &scattered[..]), (LOG_BYTES, &pattern(64, 2)[..]));
        stage.step();
        Ok(target.mr_deregister(region)?)
    })();
    // A target asks the connection manager once a millisecond, and only in a call that finds no completion.
    thread::sleep(Duration::from_millis(1));
    if let Err(end) = target.poll().and_then(|_| target.poll()) {
        stage.note(end);
    }
    outcome
}

/// How much the cursor covers, all of which must be there.
fn published(memory: &ExposedBuffer) -> usize {
    let len = (memory.word(0).unwrap().load(Ordering::Acquire) - memory.address() - 8) as usize;
    let mut bytes = vec![0; len];
    memory.read(8, &mut bytes).unwrap();
    assert!(
        [0, RECORDS[0], LOG_BYTES].contains(&len) && bytes == pattern(len, 1),
        "{len} bytes are published"
    );
    len
}

#[test]
fn worker_target_and_initiator() {
    sweep(3, |stage| {
        let options = WorkerOptions::new().window(4).peer_timeout(FOR_EVER).spin_before_sleep(Duration::ZERO);
        let mut worker = Worker::bind_with(&stage.open(0)?, "127.0.0.1:0", &options)?;
        let (address, errors, is_over) =
            (worker.local_addr(), Arc::clone(&stage.errors), AtomicBool::new(false));
        worker.set_logger(move |line| errors.lock().unwrap().push(line.to_string()));
        let serve = || {
            let mut worker = worker;
            while !is_over.load(Ordering::Relaxed) {
                worker.progress(Duration::from_millis(1))?;
            }
            // Long enough for it to ask the connection manager once more.
            while worker.progress(Duration::from_millis(2))? {}
            Ok::<(), bareverbs_rdmo::Error>(())
        };
        thread::scope(|scope| {
            let (worker, mut memory) = (scope.spawn(|| serve().map_err(|error| stage.note(error))), None);
            let outcome = operate(stage, address, &mut memory);
            is_over.store(true, Ordering::Relaxed);
            let _ = worker.join().unwrap();
            memory.as_ref().map(published);
            outcome
        })
    });
}
