//! The roles as processes of their own, which can be killed. A child is this binary, running the same test.

use std::io::{self, BufRead, BufReader};
use std::process::{self, Child, Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{self, Receiver};
use std::{env, thread};

use super::stage::*;
use crate::{ErrorKind, Initiator, Log, Region, Result, Target, Ticket, Worker, WorkerOptions};

const ROLE: &str = "RDMO_TEST_ROLE";
/// Sets a child's lines apart from those of the test harness.
const MARK: &str = "says: ";
const SENDERS: u32 = 8;
const RECORDS_EACH: u32 = 125_000;
const HEADER_BYTES: usize = 10;
const LONGEST_BODY: usize = 16;

/// A checksum, the sender, the body's length, a number, and the body.
fn record(sender: u8, number: u32) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(u64::from(sender) << 32 | u64::from(number));
    let len = random.usize(..=LONGEST_BODY);
    let mut record = [&[0, 0, 0, 0, sender, len as u8][..], &number.to_le_bytes()].concat();
    record.extend((0..len).map(|_| random.u8(..)));
    let checksum = crc32fast::hash(&record[4..]);
    record[..4].copy_from_slice(&checksum.to_le_bytes());
    record
}

/// Checks that the log is whole records, in each sender's order, and returns how many each has sent.
fn count_records(mut log: &[u8]) -> [u32; SENDERS as usize] {
    let mut counts = [0; SENDERS as usize];
    while !log.is_empty() {
        let (whole, rest) = log.split_at(HEADER_BYTES + usize::from(log[5]));
        assert_eq!(whole[..4], crc32fast::hash(&whole[4..]).to_le_bytes(), "a record is damaged");
        let count = &mut counts[usize::from(whole[4])];
        assert_eq!(whole[6..10], u32::to_le_bytes(*count), "a record is missing, doubled or out of order");
        (*count, log) = (*count + 1, rest);
    }
    counts
}

fn be_initiator(ticket: &Ticket, region: &Region, sender: u8, records: u32) -> Result<()> {
    let (mut initiator, log) =
        (Initiator::connect_with(&soft(), ticket, &patient())?, Log::new(region, 0, region));
    for number in 0..records {
        initiator.append(&log, &record(sender, number))?;
        if number % 20_000 == 100 {
            initiator.flush()?;
            println!("{MARK}flushed");
        }
    }
    initiator.flush()
}

/// Appends a little, and then keeps the worker busy for as long as there is one.
fn be_restless_initiator(ticket: &Ticket, region: &Region, sender: u8) -> Result<()> {
    let (mut initiator, log) =
        (Initiator::connect_with(&soft(), ticket, &patient())?, Log::new(region, 0, region));
    for number in 0.. {
        initiator.append(&log, &if number < 50_000 { record(sender, number) } else { Vec::new() })?;
        if number % 64 == 0 {
            initiator.flush()?;
        }
        if number == 64 {
            println!("{MARK}flushed");
        }
    }
    Ok(())
}

fn be_target(worker: &str) -> Result<()> {
    let (mut target, memory) = host_log(worker, 4 << 20);
    println!("{MARK}{} {}", target.rq_create()?, memory.region);
    target.next_answer(PATIENCE).map(drop)
}

fn host_log(worker: &str, len: usize) -> (Target, Memory) {
    let device = soft();
    let mut target = Target::connect_with(&device, worker, &patient()).unwrap();
    target.client_init(process::id().into()).unwrap();
    let buffer = device.expose(len, BOTH).unwrap();
    let memory = Memory { region: target.mr_register(&buffer).unwrap(), buffer };
    memory.rewind();
    (target, memory)
}

/// In a child, plays its role, says how that ended, and exits. It also exits with its parent.
fn play_role_if_child() {
    let Ok(role) = env::var(ROLE) else { return };
    thread::spawn(|| io::copy(&mut io::stdin(), &mut io::sink()).map(|_| process::exit(1)));
    let outcome = match role.split(' ').collect::<Vec<_>>()[..] {
        ["worker"] => {
            let worker =
                Worker::bind_with(&soft(), "127.0.0.1:0", &WorkerOptions::new().peer_timeout(PATIENCE))
                    .unwrap();
            println!("{MARK}{}", worker.local_addr());
            worker.run(&AtomicBool::new(false)).map(drop)
        }
        ["target", worker] => be_target(worker),
        [kind, ticket, region, sender] => {
            let (ticket, region, sender) =
                (ticket.parse().unwrap(), region.parse().unwrap(), sender.parse().unwrap());
            match kind {
                "initiator" => be_initiator(&ticket, &region, sender, RECORDS_EACH),
                _ => be_restless_initiator(&ticket, &region, sender),
            }
        }
        _ => panic!("there is no role {role}"),
    };
    println!("{MARK}{:?}", outcome.map_err(|error| error.kind()));
    process::exit(0);
}

/// A child, which is killed when this is dropped.
struct Role(Child, Receiver<String>);

impl Role {
    fn start(role: String) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(ROLE, role);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (output, (lines, heard)) = (BufReader::new(child.stdout.take().unwrap()), mpsc::channel());
        thread::spawn(move || {
            let mut said = output.lines().filter_map(|line| Some(line.ok()?.split_once(MARK)?.1.to_owned()));
            said.try_for_each(|line| lines.send(line))
        });
        Self(child, heard)
    }

    fn worker() -> (Self, String) {
        let worker = Self::start("worker".to_owned());
        let address = worker.next_line();
        (worker, address)
    }

    /// Returns once it is at work.
    fn restless(ticket_and_region: String, sender: u8) -> Self {
        let initiator = Self::start(format!("restless {ticket_and_region} {sender}"));
        assert_eq!(initiator.next_line(), "flushed");
        initiator
    }

    fn next_line(&self) -> String {
        self.1.recv_timeout(PATIENCE).expect("the child has not spoken in time")
    }

    fn outcome(&self) -> String {
        std::iter::repeat_with(|| self.next_line()).find(|line| line != "flushed").unwrap()
    }
}

impl Drop for Role {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn eight_processes_append_a_million_records_while_the_target_sleeps() {
    play_role_if_child();
    let (_worker, address) = Role::worker();
    let room = (SENDERS * RECORDS_EACH) as usize * (HEADER_BYTES + LONGEST_BODY);
    let (mut target, memory) = host_log(&address, LOG_START + room);
    let tickets: Vec<_> = (0..SENDERS).map(|_| target.rq_create().unwrap()).collect();
    let start = |(sender, ticket)| Role::start(format!("initiator {ticket} {} {sender}", memory.region));
    let initiators: Vec<_> = tickets.iter().enumerate().map(start).collect();
    initiators.iter().for_each(|initiator| assert_eq!(initiator.outcome(), "Ok(())"));
    assert_eq!(count_records(&memory.published()), [RECORDS_EACH; SENDERS as usize]);
}

#[test]
fn a_killed_initiator_is_reported_to_the_target_and_leaves_whole_records() {
    play_role_if_child();
    let (_worker, address) = Role::worker();
    let (mut target, memory) = host_log(&address, 4 << 20);
    let ticket = target.rq_create().unwrap();
    drop(Role::restless(format!("{ticket} {}", memory.region), 0));
    let departure = target.next_departure(PATIENCE).unwrap().unwrap();
    assert_eq!(departure.rq, ticket.rq());
    refused(departure.result, ErrorKind::Disconnected, "initiator");

    let mut survivor = Initiator::connect_with(&soft(), &target.rq_create().unwrap(), &patient()).unwrap();
    survivor.append(&memory.log(), &record(1, 0)).unwrap();
    survivor.flush().unwrap();
    assert!(matches!(count_records(&memory.published()), [(65..), 1, ..]));
}

#[test]
fn a_killed_worker_fails_its_targets_and_initiators() {
    play_role_if_child();
    let (worker, address) = Role::worker();
    let (mut target, memory) = host_log(&address, 4 << 20);
    let initiator = Role::restless(format!("{} {}", target.rq_create().unwrap(), memory.region), 0);
    drop(worker);
    assert_eq!(initiator.outcome(), "Err(Disconnected)");
    refused(target.next_answer(PATIENCE), ErrorKind::Disconnected, "worker");
    assert!(count_records(&memory.published())[0] >= 65);
}

#[test]
fn a_killed_target_fails_its_initiators_and_not_the_worker() {
    play_role_if_child();
    let (_worker, address) = Role::worker();
    let target = Role::start(format!("target {address}"));
    let initiator = Role::restless(target.next_line(), 0);
    drop(target);
    assert_eq!(initiator.outcome(), "Err(TargetGone)");
    host_log(&address, 4096);
}
