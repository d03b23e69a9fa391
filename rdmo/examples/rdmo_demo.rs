//! DOCA's RDMO demo as three processes: append, flush, scatter, flush.
//!
//! This process is the target. It starts a worker and an initiator, and talks to them over their standard input
//! and output. `BAREVERBS_DEVICE` names the device; with no adapter it is `soft0`.

use std::io::{self, BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, thread};

use bareverbs::{Access, Device};
use bareverbs_rdmo::{Initiator, Log, Piece, Region, Target, Worker};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const RECORD: [u8; 8] = [0x33; 8];
const SCATTERED_RECORDS: usize = 16;

fn main() -> Result {
    let device = match env::var("BAREVERBS_DEVICE") {
        Ok(name) => Device::open(&name)?,
        Err(_) => Device::open_default_or_soft()?,
    };
    match env::args().nth(1).as_deref() {
        Some("--be-worker") => worker(&device),
        Some("--be-initiator") => initiator(&device),
        _ => target(&device),
    }
}

/// Serves until its input ends. `bareverbs rdmo-worker` does the same until it gets a signal.
fn worker(device: &Device) -> Result {
    static STOP: AtomicBool = AtomicBool::new(false);
    let worker = Worker::bind(device, "127.0.0.1:0")?;
    println!("{}", worker.local_addr());
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        STOP.store(true, Ordering::Relaxed);
    });
    worker.run(&STOP)?;
    Ok(())
}

fn initiator(device: &Device) -> Result {
    let mut from_target = io::stdin().lines();
    let mut initiator = Initiator::connect(device, &next(&mut from_target)?.parse()?)?;
    let region: Region = next(&mut from_target)?.parse()?;

    initiator.append(&Log::new(&region, 0, &region), &RECORD)?;
    initiator.fenced().flush()?;
    println!("appended");

    // The scatter overwrites the log, so the target looks at that first.
    next(&mut from_target)?;
    let place = |index| Piece::new(&region, (index * RECORD.len()) as u64, &RECORD);
    initiator.scatter(&(0..SCATTERED_RECORDS).map(place).collect::<Vec<_>>())?;
    initiator.fenced().flush()?;
    println!("scattered");
    Ok(())
}

fn target(device: &Device) -> Result {
    println!("on {}{}", device.name(), if device.info().is_software() { ", a software device" } else { "" });
    let mut worker = Role::start("--be-worker")?;
    let mut target = Target::connect(device, worker.hear()?)?;
    target.client_init(0)?;
    let ticket = target.rq_create()?;

    // The first word is the cursor, and the log begins behind it.
    let memory = device.expose(128 << 10, Access::READ | Access::WRITE)?;
    let region = target.mr_register(&memory)?;
    memory.word(0)?.store(region.address() + 8, Ordering::Release);

    let mut initiator = Role::start("--be-initiator")?;
    initiator.tell(&format!("{ticket}\n{region}"))?;
    initiator.hear()?;
    let (end, mut record) = (memory.word(0)?.load(Ordering::Acquire) - region.address(), [0; 8]);
    memory.read(8, &mut record)?;
    assert_eq!((end, record), (16, RECORD));
    println!("append verified: the cursor is at byte {end}, behind {record:x?}");

    initiator.tell("go on")?;
    initiator.hear()?;
    let mut records = [[0; 8]; SCATTERED_RECORDS];
    memory.read(0, records.as_flattened_mut())?;
    assert_eq!(records, [RECORD; SCATTERED_RECORDS]);
    println!("scatter verified: {SCATTERED_RECORDS} records of {} bytes", RECORD.len());

    initiator.finish()?;
    target.mr_deregister(region)?;
    target.rq_destroy(ticket.rq())?;
    drop(target);
    worker.finish()
}

/// This program in another role. It ends when its input does.
struct Role(Child, Lines<BufReader<ChildStdout>>);

impl Role {
    fn start(role: &str) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        let mut child = command.arg(role).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(child.stdout.take().ok_or("the child has no output")?);
        Ok(Self(child, output.lines()))
    }

    fn tell(&mut self, line: &str) -> Result {
        Ok(writeln!(self.0.stdin.as_mut().ok_or("the child has no input")?, "{line}")?)
    }

    fn hear(&mut self) -> Result<String> {
        next(&mut self.1)
    }

    fn finish(mut self) -> Result {
        if self.0.wait()?.success() { Ok(()) } else { Err("a role has failed".into()) }
    }
}

fn next(lines: &mut Lines<impl BufRead>) -> Result<String> {
    Ok(lines.next().ok_or("the other process has ended")??)
}
