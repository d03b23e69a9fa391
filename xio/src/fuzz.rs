//! A client made of bare verbs sends any greeting and any frames to a real server, which has calls of its own
//! under way.

use std::time::{Duration, Instant};

use bareverbs::cm::{self, Channel, CmOptions};
use bareverbs::{Access, CompletionQueue, Device, ExposedBuffer, QpOptions, QueuePair, Request as Work};
use bareverbs_fuzz::{HOSTILE_TEXT, Input, Script, Target, assert_printable};
use zerocopy::IntoBytes;

use crate::uri::Uri;
use crate::wire::{
    Extent, FRAME_HEADER_BYTES, Greeting, Kind, Purpose, Record, Terms, Token, Volume, WindowUpdate, flag,
    record_len, write_record,
};
use crate::{ConnectionId, Context, ContextOptions, Event, Listener, Message, Server, SessionOptions};

// The client's steps.
/// Connects with this greeting, and drops the link that it had.
const DIAL: u8 = 0;
/// Sends a frame. What cannot be guessed is put in: its sequence number, and whatever the marks stand for.
const FRAME: u8 = 1;
// The server's steps.
const CALL: u8 = 2;
const CANCEL: u8 = 3;
/// Answers or drops the messages that it holds.
const RELEASE: u8 = 4;
const CLOSE: u8 = 5;
/// A client would dial a URI from its server, so here that is only parsed.
const REDIRECT: u8 = 6;

const TOKENS_MARK: &[u8; 32] = b"TOKENS..........................";
const EXTENT_MARK: &[u8; 16] = b"EXTENT..........";
/// Where the two tokens are in the terms.
const TOKENS: std::ops::Range<usize> = 8..40;
const RECEIVES: u16 = 8;
const PATIENCE: Duration = Duration::from_secs(120);

fn greeting() -> Greeting {
    Greeting::new(RECEIVES, 256)
}

struct Client {
    qp: QueuePair,
    link: cm::Link,
    sequence: u16,
}

struct Scene {
    server: Context,
    listener: Listener,
    channel: Channel,
    cq: CompletionQueue,
    lent: ExposedBuffer,
    client: Option<Client>,
    tokens: [u8; 32],
    connection: Option<ConnectionId>,
    held: Vec<Event>,
    /// The server's requests that have had no outcome.
    calls: Vec<(ConnectionId, u64)>,
    has_failed: bool,
}

impl Scene {
    fn new() -> Self {
        let device = Device::open("soft0").unwrap();
        let options = ContextOptions::new().receive_depth(RECEIVES).spare_buffers(1).max_connections(8);
        let mut server = Context::with_options(&device, &options).unwrap();
        let terms = SessionOptions::new().receive_messages(4).max_message_bytes(1 << 16);
        let terms = terms.connect_timeout(PATIENCE).close_timeout(PATIENCE).keepalive(None);
        Self {
            listener: server.bind_with("rdma://127.0.0.1:0", &Server::new(&terms)).unwrap(),
            server,
            channel: Channel::new(&device).unwrap(),
            cq: device.completion_queue(1024).unwrap(),
            lent: device.expose(1000, Access::READ).unwrap(),
            client: None,
            tokens: [0; 32],
            connection: None,
            held: Vec::new(),
            calls: Vec::new(),
            has_failed: false,
        }
    }

    fn run_server(&mut self) {
        while let Some(event) = self.server.next_event(Duration::ZERO).unwrap() {
            assert_printable(&format!("{event:?}"));
            let mut settle = |call| {
                let at = self.calls.iter().position(|&open| open == call);
                self.calls.swap_remove(at.expect("a request has one outcome"));
            };
            match event {
                Event::Connected(id) => self.connection = Some(id),
                Event::Response(ref response) => settle((response.connection(), response.serial())),
                Event::Failed { connection, serial, is_response: false, .. } => settle((connection, serial)),
                Event::Closed { error: Some(ref error), .. } | Event::ListenerFailed(ref error) => {
                    assert_printable(&error.to_string());
                    self.has_failed |= error.kind() != crate::ErrorKind::Closed;
                }
                _ => {}
            }
            self.held.push(event);
        }
    }

    /// Takes the server's frames, and remembers the tokens of a welcome.
    fn run_client(&mut self) {
        while let Some(mut done) = self.cq.poll() {
            let len = if done.is_receive() && done.is_ok() { done.received_len() } else { continue };
            let frame = done.take_buffer().unwrap();
            match Record::parse(&frame[..len], FRAME_HEADER_BYTES) {
                Ok(record) if record.kind == Kind::Welcome => {
                    self.tokens.copy_from_slice(&frame[record.header()][TOKENS]);
                }
                parsed => assert!(parsed.is_ok() || len == FRAME_HEADER_BYTES, "the server's frame is bad"),
            }
            self.client.as_mut().map(|client| client.qp.post_receive(0, frame));
        }
    }

    fn run_until(&mut self, mut is_reached: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        while !is_reached(self) {
            assert!(start.elapsed() < PATIENCE, "the server is stuck");
            self.run_server();
        }
    }

    fn hang_up(&mut self) {
        self.client = None;
        self.run_client();
        self.run_server();
    }

    fn dial(&mut self, private_data: &[u8]) {
        self.hang_up();
        let device = self.channel.device();
        let options = QpOptions::new().send_depth(16).receive_depth(RECEIVES.into());
        let mut qp = device.queue_pair(&self.cq, &options).unwrap();
        for _ in 0..RECEIVES {
            qp.post_receive(0, device.alloc(greeting().frame_bytes()).unwrap()).unwrap();
        }
        let (to, options) = (self.listener.local_addr(), CmOptions::new().timeout(PATIENCE));
        let Ok(link) = self.channel.connect(to, &qp, private_data, &options) else { return };
        let mut is_accepted = None;
        self.run_until(|scene| {
            is_accepted = match scene.channel.poll().unwrap().map(|event| event.kind) {
                Some(cm::EventKind::Accepted) => Some(true),
                Some(cm::EventKind::Failed(_)) => Some(false),
                _ => None,
            };
            is_accepted.is_some()
        });
        let client = Client { qp, link, sequence: 0 };
        self.client = (is_accepted == Some(true)).then_some(client);
        self.client.take_if(|client| client.link.establish(&mut client.qp).is_err());
    }

    fn send(&mut self, bytes: &[u8]) {
        let Some(client) = self.client.as_mut().filter(|_| !bytes.is_empty()) else { return };
        let mut frame = client.qp.device().alloc(bytes.len()).unwrap();
        frame.copy_from_slice(bytes);
        frame.iter_mut().zip(client.sequence.to_be_bytes()).for_each(|(byte, right)| *byte ^= right);
        let extent = Extent::new(self.lent.remote());
        for (mark, meaning) in [(&TOKENS_MARK[..6], &self.tokens[..]), (&EXTENT_MARK[..6], extent.as_bytes())]
        {
            for at in (0..bytes.len().saturating_sub(meaning.len() - 1)).step_by(8) {
                if bytes[at..].starts_with(mark) {
                    frame[at..][..meaning.len()].copy_from_slice(meaning);
                }
            }
        }
        client.sequence += u16::from(client.qp.post(Work::send(frame)).is_ok());
    }

    fn take_step(&mut self, step: u8, input: &mut Input<'_>) {
        match (step % 7, self.connection) {
            (DIAL, _) => self.dial(input.chunk()),
            (FRAME, _) => self.send(input.chunk()),
            (CALL, Some(id)) => {
                let how = input.byte();
                let message = Message::from(vec![0; usize::from(how & !1) * 8]);
                let message = if how % 2 == 1 { message.with_receipt() } else { message };
                self.calls.extend(self.server.request(id, message).map(|serial| (id, serial)));
            }
            (CANCEL, Some(id)) => _ = self.server.cancel(id, input.byte().into()),
            (RELEASE, _) => {
                for event in std::mem::take(&mut self.held) {
                    if let Event::Request(request) = event {
                        let (responder, message) = request.into_message();
                        _ = self.server.respond(responder, message);
                    }
                }
            }
            (CLOSE, Some(id)) => self.server.close(id, PATIENCE),
            (REDIRECT, _) => match Uri::numeric(&String::from_utf8_lossy(input.chunk())) {
                Ok(uri) => assert_printable(&uri.to_string()),
                Err(error) => assert_printable(&error.to_string()),
            },
            _ => {}
        }
        self.run_server();
        self.run_client();
    }

    /// Returns whether the server has had nothing to complain of.
    fn play(&mut self, bytes: &[u8]) -> bool {
        let mut input = Input::new(bytes);
        for _ in 0..32 {
            let Some(step) = input.step() else { break };
            self.take_step(step, &mut input);
        }
        let is_accepted = self.connection.take().is_some() && !self.has_failed;
        for id in self.server.connections().collect::<Vec<_>>() {
            self.server.close(id, Duration::ZERO);
        }
        self.hang_up();
        self.run_until(|scene| scene.server.connections().next().is_none());
        self.held.clear();
        assert_eq!(self.calls, [], "these requests have had no outcome");
        (self.tokens, self.has_failed) = ([0; 32], false);
        is_accepted
    }
}

fn record(kind: Kind, flags: u8, serial: u64, header: &[u8], data: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0; record_len(header.len(), data.len())];
    write_record(&mut bytes, (kind, flags, serial), header, data.len()).copy_from_slice(data);
    bytes
}

/// Adds a frame that acknowledges so many calls.
fn frame(script: Script, acks: u8, records: &[Vec<u8>]) -> Script {
    script.byte(FRAME).chunk([&[0, 0, 0, 0, 0, acks, 0, 0][..], &records.concat()].concat())
}

fn hello(script: Script, purpose: Purpose, epoch: u64, resource: &str) -> Script {
    let terms = Terms {
        purpose,
        session: Token::default(),
        connection: Token::default(),
        window: Volume { messages: 4, bytes: 1 << 20 },
        max_message_bytes: 1 << 20,
        patience: PATIENCE,
        delivered: [0; 2],
    };
    let mut header = terms.encode(resource);
    header[TOKENS].copy_from_slice(TOKENS_MARK);
    let script = script.byte(DIAL).chunk(greeting().as_bytes());
    frame(script, 0, &[record(Kind::Hello, 0, epoch, &header, b"private")])
}

fn seeds() -> Vec<Script> {
    let open = || hello(Script::new(), Purpose::Open, 1, "/resource");
    let call = |how: u8| open().byte(CALL).byte(how);
    let empty = |kind, serial| record(kind, 0, serial, &[], &[]);
    let large = |kind, serial| record(kind, flag::RENDEZVOUS, serial, b"header", &EXTENT_MARK.repeat(2));
    let request = record(Kind::Request, flag::RECEIPT | flag::PROMPT, 0, b"header", b"data");
    let released = WindowUpdate::new([Volume { messages: 1, bytes: 16 }, Volume::default()]);
    let window = record(Kind::Window, 0, 0, &[], released.as_bytes());
    vec![
        frame(open(), 0, &[request.clone(), empty(Kind::Cancel, 0), empty(Kind::Ping, 0)]).byte(RELEASE),
        frame(open(), 0, &[large(Kind::Request, 0), empty(Kind::OneWay, 1)]).byte(RELEASE).byte(CLOSE),
        frame(call(3), 1, &[empty(Kind::Receipt, 0), record(Kind::Response, 0, 0, &[], b"data"), window]),
        frame(call(200), 1, &[large(Kind::Response, 0), empty(Kind::Pong, 0)]),
        frame(call(0).byte(CANCEL).byte(0), 1, &[empty(Kind::Cancelled, 0), empty(Kind::Finish, 0)]),
        frame(hello(call(200), Purpose::Resume, 2, ""), 1, &[empty(Kind::Unanswered, 0)]),
        frame(hello(open(), Purpose::Join, 1, ""), 0, &[request]),
        frame(call(1), 0, &[record(Kind::Abort, 0, 0, &[], HOSTILE_TEXT.as_bytes())]),
        open().byte(REDIRECT).chunk("rdma://[::1]:7/caf\u{e9}\u{202e}"),
    ]
}

#[test]
fn xio() {
    let mut scene = Scene::new();
    Target::new(seeds()).rounds(400).run(|bytes| scene.play(bytes));
}

#[test]
fn a_resource_that_is_unfit_for_a_terminal_is_refused() {
    let mut scene = Scene::new();
    let mut open = |resource| scene.play(&Vec::from(hello(Script::new(), Purpose::Open, 1, resource)));
    assert!(open("/caf\u{e9}'s/\u{939}\u{93f}\u{902}"));
    assert!(!open("/\x1b[2J") && !open("/\u{202e}"));
}
