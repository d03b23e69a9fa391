//! Peers that send whatever a test tells them to, and the tests of how targets and initiators take a bad worker.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::stage::*;
use crate::cm::{self, Event, Manager};
use crate::error::error;
use crate::link::{Link, REPLY_WINDOW, Shape};
use crate::uplink::Uplink;
use crate::wire::control::{self, Notification};
use crate::wire::frame::{Kind, Report};
use crate::wire::handshake::{Hello, Welcome};
use crate::wire::request::{Response, Sender};
use crate::{Command, ErrorKind, Initiator, Result, Target, Ticket, initiator, target};

pub const CLIENT_0: Sender = Sender { client: 0, fence: false };

/// A target or an initiator with no manners.
pub struct Raw(pub Uplink);

impl Raw {
    pub fn target(stage: &Stage) -> Self {
        Self::greeting(stage, &Hello::Target.encode()).unwrap()
    }

    pub fn greeting(stage: &Stage, hello: &[u8]) -> Result<Self> {
        Uplink::connect(&stage.device, stage.address, hello, &target::SHAPE, &patient()).map(Self)
    }

    pub fn initiator(stage: &Stage, ticket: &Ticket) -> Self {
        let hello = Hello::Initiator(ticket.claim).encode();
        Self(Uplink::connect(&stage.device, stage.address, &hello, &initiator::SHAPE, &patient()).unwrap())
    }

    pub fn send(&mut self, entries: &[(Kind, &[u8])]) {
        let start = Instant::now();
        while !self.0.link.put(entries) {
            assert!(self.0.check().is_ok() && self.0.wait(start, PATIENCE), "{:?}", self.0.check());
        }
        self.0.link.transmit();
    }

    pub fn request(&mut self, runs: &[&[u8]]) {
        self.send(&[(Kind::Request, &runs.concat())]);
    }

    /// The body of the next entry but a failure, or that failure, or else how the connection has ended.
    pub fn answer(&mut self) -> Result<Vec<u8>> {
        let (start, mut failure) = (Instant::now(), Ok(()));
        loop {
            let Some(entry) = self.0.link.peek().transpose()? else {
                self.0.check()?;
                assert!(self.0.wait(start, PATIENCE), "the worker does not answer");
                continue;
            };
            let (kind, body, size) = (entry.kind, entry.body.to_vec(), entry.size());
            self.0.link.consume(size);
            self.0.link.transmit();
            match kind {
                Kind::Failure => failure = Report::decode(&body)?.into_flush_outcome(),
                _ => return failure.map(|()| body),
            }
        }
    }

    pub fn flush(&mut self) -> Result<()> {
        self.request(&[CLIENT_0.flush(0xbeef).as_bytes()]);
        assert_eq!(Response::decode(&self.answer()?)?, 0xbeef);
        Ok(())
    }

    /// Returns the first word of the notification's result.
    pub fn command(&mut self, command: &[u8]) -> Result<u64> {
        self.send(&[(Kind::Command, &control::seal_command(77, command))]);
        let answer = self.answer()?;
        let (context, status, notification) = control::open_notification(&answer)?;
        assert_eq!((context, status, &notification[..8]), (77, 0, &command[..8]));
        Ok(u64::from_le_bytes(notification[8..16].try_into().unwrap()))
    }

    /// Goes with no goodbye.
    pub fn die(mut self) {
        self.0.link.fail(error!(Disconnected, "dead"));
    }
}

/// Accepts one connection, and answers each entry that arrives with the next of its replies, while there are any.
struct FalseWorker {
    address: SocketAddr,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl FalseWorker {
    fn new(replies: Vec<(Kind, Vec<u8>)>) -> Self {
        let (device, stop) = (soft(), Arc::new(AtomicBool::new(false)));
        let manager = Manager::new(&device).unwrap();
        let (listener, address) = manager.listen("127.0.0.1:0", 1).unwrap();
        let shape = Shape { receive_window: 16, ..target::SHAPE };
        let mut cq = device.completion_queue(shape.completions()).unwrap();
        let mut link = Link::new(&device, cq.handle(), &shape, 0).unwrap();
        link.open_window(REPLY_WINDOW);
        let (stopped, mut replies) = (Arc::clone(&stop), replies.into_iter());
        let thread = thread::spawn(move || {
            let mut attachments = vec![listener];
            while !stopped.load(Ordering::Relaxed) {
                if let Some((_, Event::Request(incoming))) = manager.poll().unwrap() {
                    assert!(cm::hello_of(&incoming).is_ok());
                    let terms = Welcome { max_payload: 4096.into(), window: 16.into() };
                    attachments.push(manager.accept(incoming, &mut link.qp, &terms).unwrap());
                }
                drop(cq.wait(Duration::from_millis(1)).map(|done| link.complete(done)));
                while let Some(size) = link.peek().map(|entry| entry.unwrap().size()) {
                    link.consume(size);
                    if let Some((kind, body)) = replies.next() {
                        assert!(link.put(&[(kind, &body)]));
                    }
                    link.transmit();
                }
            }
        });
        Self { address, stop, thread: Some(thread) }
    }

    fn initiator(&self) -> Initiator {
        Initiator::connect_with(&soft(), &Ticket::new(self.address, 0, 0, [0; 16]), &patient()).unwrap()
    }
}

impl Drop for FalseWorker {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.thread.take().unwrap().join().unwrap();
    }
}

#[test]
fn defect_07_a_bad_notification_fails_the_command_that_it_answers() {
    let notify =
        |context, bytes: &[u8]| (Kind::Notification, control::seal_notification(context, None, bytes));
    let good = Notification::ClientInit { address: b"192.0.2.1:7" }.encode();
    let worker = FalseWorker::new(vec![
        notify(0, &good[..20]),
        notify(1, &good[..good.len() - 1]),
        notify(2, &Notification::MrRegister { handle: 5 }.encode()),
        notify(3, &good),
        notify(9, &Notification::RqCreate { rq: 0 }.encode()),
    ]);
    let mut target = Target::connect_with(&soft(), worker.address, &patient()).unwrap();
    refused(target.client_init(0), ErrorKind::InvalidInput, "has 20 bytes, and needs at least 24");
    refused(target.client_init(0), ErrorKind::InvalidInput, "states 11 bytes behind its fields, and has 10");

    let (callback, answers) = mpsc::channel();
    target.submit_with(Command::ClientInit(0), 42, move |answer| callback.send(answer).unwrap()).unwrap();
    assert!(target.next_answer(PATIENCE).unwrap().is_none());
    let answer = answers.try_recv().unwrap();
    assert_eq!(answer.id, 42);
    refused(answer.result, ErrorKind::InvalidInput, "does not fit its command");

    assert_eq!(target.client_init(0).unwrap().to_string(), "192.0.2.1:7");
    refused(target.rq_create(), ErrorKind::Protocol, "answered command 9 out of turn");
}

#[test]
fn defect_08_a_bad_response_is_no_success() {
    let good = Response::new(0).as_bytes().to_vec();
    for (response, words) in [
        (good[..11].to_vec(), "has 11 bytes, not 12"),
        ([&good[..], &[0]].concat(), "has 13 bytes, not 12"),
        ([&[1], &good[1..]].concat(), "no response of type 1"),
        (Response::new(1).as_bytes().to_vec(), "answered flush 1 out of turn"),
    ] {
        let worker = FalseWorker::new(vec![(Kind::Response, response)]);
        refused(worker.initiator().flush(), ErrorKind::Protocol, words);
    }
    FalseWorker::new(vec![(Kind::Response, good)]).initiator().flush().unwrap();
}

#[test]
fn defect_08_a_silent_worker_times_out() {
    let brief = Duration::from_millis(50);
    let worker = FalseWorker::new(Vec::new());
    let mut initiator = worker.initiator();
    initiator.set_timeout(brief);
    refused(initiator.flush(), ErrorKind::TimedOut, "has not answered a flush within 50ms");
    refused(initiator.flush(), ErrorKind::TimedOut, "has not answered a flush");

    let worker = FalseWorker::new(Vec::new());
    let mut target = Target::connect_with(&soft(), worker.address, &patient()).unwrap();
    target.submit(Command::ClientInit(0), 7).unwrap();
    assert!(target.next_answer(brief).unwrap().is_none());
    target.set_timeout(brief);
    refused(target.rq_create(), ErrorKind::TimedOut, "has not answered a command");
    refused(target.poll().unwrap().unwrap().result, ErrorKind::TimedOut, "has not answered a command");
    refused(target.poll(), ErrorKind::TimedOut, "");
}

#[test]
fn a_peers_text_is_escaped() {
    let report = Report { subject: 0, count: 1, outcome: Err(error!(NotFound, "\x1b[2J\n\u{202e}")) };
    refused(Report::decode(&report.encode()).unwrap().outcome, ErrorKind::NotFound, r"\u{1b}[2J\n\u{202e}");
}
