//! A target and an initiator made of bare verbs send any messages to a real worker, on one thread. What a worker
//! sends is given to its parsers directly.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bareverbs::cm::{self, Channel, CmOptions};
use bareverbs::{CompletionQueue, Descriptor, Device, QpOptions, QueuePair, Request};
use bareverbs_fuzz::{HOSTILE_TEXT, Input, Script, Target, assert_printable};
use zerocopy::IntoBytes;

use super::Worker;
use crate::error::error;
use crate::wire::control::{self, Command, Notification};
use crate::wire::frame::{self, Entry, Kind, MESSAGE_BYTES, Report};
use crate::wire::handshake::{self, Claim, Hello, Welcome};
use crate::wire::request::{Append, Record, Response, Sender};
use crate::{MappableBuffer, Region, Result, Ticket, WorkerOptions};

// The steps: who sends a message.
const TARGET: u8 = 0;
const INITIATOR: u8 = 1;
/// The initiator leaves, and another connects with this hello.
const NEWCOMER: u8 = 2;
/// An input that begins with this is one text or message for the parsers.
const PARSE: u8 = 0xff;

/// A word that ends in these bytes stands for an address in the target's memory.
const ADDRESS_MARK: [u8; 6] = *b"OFFSET";
/// Stands for the descriptor of that memory, and is as long.
const KEY_MARK: &[u8; 36] = b"KEY.................................";
/// The part of the memory that is registered, as region 1 for RDMA and as region 2 for mapping.
const REGION: std::ops::Range<usize> = 0..6000;
const MEMORY_BYTES: usize = 8192;
const SECRET: [u8; 16] = [7; 16];
const PATIENCE: Duration = Duration::from_secs(120);

struct Peer {
    qp: QueuePair,
    cq: CompletionQueue,
    _link: cm::Link,
    consumed: u32,
}

impl Peer {
    /// Takes the worker's messages, which must all be well-formed. Returns whether it has reported a failure.
    fn listen(&mut self) -> bool {
        let mut has_failed = false;
        while let Some(mut done) = self.cq.poll() {
            let len = if done.is_receive() && done.is_ok() { done.received_len() } else { continue };
            let buffer = done.take_buffer().unwrap();
            let mut message = &buffer[..len];
            self.consumed += u32::from(len > 0);
            while !message.is_empty() {
                let entry = Entry::first(message).unwrap();
                match entry.kind {
                    Kind::Notification => _ = control::open_notification(entry.body).unwrap(),
                    Kind::Response => _ = Response::decode(entry.body).unwrap(),
                    Kind::Departure => _ = Report::decode(entry.body).unwrap(),
                    _ => has_failed = true,
                }
                message = &message[entry.size()..];
            }
            _ = self.qp.post_receive(0, buffer);
        }
        has_failed
    }
}

struct Scene {
    worker: Worker,
    channel: Channel,
    memory: MappableBuffer,
    /// The target and the initiator.
    peers: [Option<Peer>; 2],
    has_failed: bool,
}

impl Scene {
    fn new() -> Self {
        let device = Device::open("soft0").unwrap();
        let options = WorkerOptions::new().window(4).max_payload(8192).max_cursors(2).max_regions(4);
        let options = options.max_queues(3).peer_timeout(PATIENCE * 100);
        let mut worker = Worker::bind_with(&device, "127.0.0.1:0", &options).unwrap();
        worker.set_logger(|line| assert_printable(&line.to_string()));
        let (channel, memory) = (Channel::new(&device), MappableBuffer::new(&device, MEMORY_BYTES));
        Self {
            worker,
            channel: channel.unwrap(),
            memory: memory.unwrap(),
            peers: [None, None],
            has_failed: false,
        }
    }

    fn run_worker(&mut self) {
        loop {
            let has_worked = self.worker.progress(Duration::ZERO).unwrap();
            self.peers.iter_mut().flatten().for_each(|peer| self.has_failed |= peer.listen());
            if !has_worked {
                return;
            }
        }
    }

    fn run_until(&mut self, mut is_reached: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        while !is_reached(self) {
            assert!(start.elapsed() < PATIENCE, "the worker is stuck at {:?}", self.worker.counters());
            self.worker.handle_events(Instant::now()).unwrap();
            self.run_worker();
        }
    }

    fn connect(&mut self, hello: &[u8]) -> Option<Peer> {
        let device = self.channel.device();
        let cq = device.completion_queue(32).unwrap();
        let mut qp = device.queue_pair(&cq, &QpOptions::new().send_depth(16).receive_depth(16)).unwrap();
        for buffer in crate::link::buffers(device, 16, MESSAGE_BYTES).unwrap() {
            qp.post_receive(0, buffer).unwrap();
        }
        let options = CmOptions::new().timeout(PATIENCE);
        let link = self.channel.connect(self.worker.local_addr(), &qp, hello, &options).ok()?;
        let mut is_accepted = None;
        self.run_until(|scene| {
            is_accepted = match scene.channel.poll().unwrap().map(|event| event.kind) {
                Some(cm::EventKind::Accepted) => Some(true),
                Some(cm::EventKind::Failed(_)) => Some(false),
                _ => None,
            };
            is_accepted.is_some()
        });
        self.has_failed |= is_accepted == Some(false);
        (is_accepted? && link.establish(&mut qp).is_ok()).then_some(Peer { qp, cq, _link: link, consumed: 0 })
    }

    fn send(&mut self, from: u8, bytes: &[u8]) {
        let Some(peer) = self.peers[usize::from(from)].as_mut().filter(|_| !bytes.is_empty()) else { return };
        let memory = self.memory.buffer().remote().slice(0, REGION.end as u64).unwrap();
        let mut message = peer.qp.device().alloc(bytes.len()).unwrap();
        message.copy_from_slice(bytes);
        for at in 0..bytes.len() {
            if let Some([low, high, mark @ ..]) = bytes[at..].first_chunk::<8>()
                && *mark == ADDRESS_MARK
            {
                let address = memory.address() + u64::from(u16::from_le_bytes([*low, *high]));
                message[at..][..8].copy_from_slice(&address.to_le_bytes());
            } else if bytes[at..].starts_with(KEY_MARK) {
                message[at..][..KEY_MARK.len()].copy_from_slice(&memory.to_bytes());
            }
        }
        _ = peer.qp.post(Request::send_with_immediate(message, peer.consumed));
        self.run_worker();
    }

    /// Client 0 with both regions, an empty log at their start, and an initiator.
    fn set_up(&mut self) {
        let (memory, handle) = (self.memory.buffer(), self.memory.memory_handle());
        memory.write(0, &[0; MEMORY_BYTES]).unwrap();
        memory.word(0).unwrap().store(memory.address() + 64, Ordering::Release);
        (self.worker.shared.last_handle, self.worker.shared.options.map_memory) = (0, true);
        self.peers[0] = self.connect(&Hello::Target.encode());
        let init = Command::ClientInit { id: 0, address: &[] };
        self.send(
            TARGET,
            &commands(&[init, register(&[]), register(&handle), Command::RqCreate { address: &SECRET }]),
        );
        // A memory handle names a process, and the fuzzer's might be anybody's.
        self.worker.shared.options.map_memory = false;
        self.peers[1] = self.connect(&claim(0).encode());
        assert_eq!((self.worker.counters().mapped_regions, self.worker.counters().initiators), (1, 1));
        self.has_failed = false;
    }

    /// Returns whether the worker has had nothing to complain of.
    fn play(&mut self, mut input: Input<'_>) -> bool {
        self.set_up();
        for _ in 0..24 {
            let Some(step) = input.step() else { break };
            if step % 3 == NEWCOMER {
                self.peers[1] = None;
                self.peers[1] = self.connect(input.chunk());
            } else {
                self.send(step % 3, input.chunk());
            }
        }
        let is_accepted = !self.has_failed;
        self.peers = [None, None];
        self.run_until(|scene| scene.worker.counters().targets == 0);
        assert_eq!(self.worker.counters().reassembly_bytes, 0);
        let mut outside = [0; MEMORY_BYTES - REGION.end];
        self.memory.buffer().read(REGION.end, &mut outside).unwrap();
        assert!(outside == [0; _], "the worker has written outside its regions");
        is_accepted
    }
}

/// Returns whether any parser takes the bytes.
fn parse(bytes: &[u8]) -> bool {
    fn judge<T>(outcome: Result<T>) -> bool {
        outcome.inspect_err(|error| assert_printable(&error.to_string())).is_ok()
    }
    let text = String::from_utf8_lossy(bytes);
    let notification = control::open_notification(bytes).and_then(|(.., rest)| Notification::decode(rest));
    assert_printable(&handshake::decode_rejection(bytes).to_string());
    judge(notification.map(|parsed| assert_eq!(Notification::decode(&parsed.encode()).unwrap(), parsed)))
        | judge(Report::decode(bytes).map(|report| judge(report.into_flush_outcome())))
        | judge(Response::decode(bytes))
        | judge(Welcome::decode(bytes))
        | judge(text.parse().map(|ticket: Ticket| assert_eq!(ticket.to_string().parse().ok(), Some(ticket))))
        | judge(text.parse().map(|region: Region| assert_eq!(region.to_string().parse().ok(), Some(region))))
}

fn address(offset: u16) -> u64 {
    u64::from_le_bytes([&offset.to_le_bytes()[..], &ADDRESS_MARK].concat().try_into().unwrap())
}

fn claim(rq: u64) -> Hello {
    Hello::Initiator(Claim { client: 0.into(), rq: rq.into(), secret: SECRET })
}

fn register(memory_handle: &[u8]) -> Command<'_> {
    Command::MrRegister { address: address(0), len: REGION.end as u64, key: KEY_MARK, memory_handle }
}

fn entry(kind: Kind, runs: &[&[u8]]) -> Vec<u8> {
    let body = runs.concat();
    [&frame::header(kind, body.len())[..], &body].concat()
}

fn commands(commands: &[Command<'_>]) -> Vec<u8> {
    let sealed =
        |command: &Command<'_>| entry(Kind::Command, &[&control::seal_command(5, &command.encode())]);
    commands.iter().flat_map(sealed).collect()
}

fn seeds() -> Vec<Script> {
    let sender = Sender { client: 0, fence: false };
    let flush = entry(Kind::Request, &[sender.flush(9).as_bytes()]);
    let step = |from: u8, entries: &[&[u8]]| Script::new().byte(from).chunk(entries.concat());
    let mut seeds = Vec::new();
    for handle in [1, 2] {
        let header =
            sender.append(&Append { cursor_address: address(0), cursor_handle: handle, data_handle: handle });
        let append = entry(Kind::Request, &[header.as_bytes(), b"a record"]);
        let record = Record { address: address(5000), handle, data: b"a piece" };
        let record = [record.header().as_bytes(), record.data].concat();
        let scatter = entry(Kind::Request, &[sender.scatter(2).as_bytes(), &record, &record]);
        let begin = entry(Kind::Begin, &[&(header.as_bytes().len() as u64 + 300).to_le_bytes()]);
        let long = [begin, entry(Kind::Part, &[header.as_bytes()]), entry(Kind::Part, &[&[1; 300]])].concat();
        seeds.extend([
            step(INITIATOR, &[&append, &scatter, &append, &flush]),
            step(INITIATOR, &[&long, &flush]),
            step(INITIATOR, &[&append]).byte(TARGET).chunk(commands(&[Command::MrDeregister { handle }])),
        ]);
    }
    let newcomer = step(TARGET, &[&commands(&[register(&[]), Command::RqCreate { address: &SECRET }])]);
    let newcomer = newcomer.byte(NEWCOMER).chunk(claim(1).encode()).byte(INITIATOR).chunk(&flush);
    seeds.push(newcomer.byte(TARGET).chunk(commands(&[Command::RqDestroy { rq: 0 }])));
    seeds.push(step(INITIATOR, &[&entry(Kind::Goodbye, &[&[0]])]));

    let failure = error!(NotFound, "{HOSTILE_TEXT}");
    let parsed = [
        control::seal_notification(1, None, &Notification::ClientInit { address: b"192.0.2.1:7" }.encode()),
        handshake::encode_rejection(&failure),
        Report { subject: 1, count: 2, outcome: Err(failure) }.encode(),
        Response::new(3).as_bytes().to_vec(),
        Welcome { max_payload: 9.into(), window: 4.into() }.encode(),
        Ticket::new(([192, 0, 2, 1], 7).into(), 1, 2, SECRET).to_string().into(),
        Region::new(1, 2, 3).to_string().into(),
    ];
    seeds.into_iter().chain(parsed.map(|bytes| Script::new().byte(PARSE).bytes(bytes))).collect()
}

#[test]
fn rdmo() {
    let mut scene = Scene::new();
    Target::new(seeds()).rounds(400).run(|bytes| match bytes {
        [PARSE, rest @ ..] => parse(rest),
        _ => scene.play(Input::new(bytes)),
    });
}
