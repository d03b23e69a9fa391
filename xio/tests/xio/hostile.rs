//! A client made of bare verbs, whose bytes are written from the manual.

use bareverbs::cm::{self, Channel, CmOptions};
use bareverbs::{CompletionQueue, QpOptions, QueuePair, RemoteBuffer, Request as Work, Status};

use crate::support::*;

const GREETING: &[u8] = b"BXIO\0\x01\0\x20\0\0\x20\0\0\0\0\0";
const RENDEZVOUS: u8 = 2;
const OPEN: u32 = 1;
const JOIN: u32 = 2;
const RESUME: u32 = 3;

mod kind {
    pub const REQUEST: u8 = 1;
    pub const ONE_WAY: u8 = 2;
    pub const RESPONSE: u8 = 3;
    pub const WINDOW: u8 = 16;
    pub const FINISH: u8 = 20;
    pub const ABORT: u8 = 21;
    pub const HELLO: u8 = 32;
    pub const WELCOME: u8 = 33;
    pub const UNKNOWN: u8 = 36;
}

fn record(kind: u8, flags: u8, serial: u64, header: &[u8], data: &[u8]) -> Vec<u8> {
    let padded = |bytes: &[u8]| [bytes, &[0; 7][..bytes.len().wrapping_neg() % 8]].concat();
    let (header_len, data_len) = ((header.len() as u16).to_be_bytes(), (data.len() as u32).to_be_bytes());
    [&[kind, flags][..], &header_len, &data_len, &serial.to_be_bytes(), &padded(header), &padded(data)]
        .concat()
}

fn frame(sequence: u16, credits: u16, acks: u16, records: &[u8]) -> Vec<u8> {
    [&sequence.to_be_bytes()[..], &credits.to_be_bytes(), &acks.to_be_bytes(), &[0, 0], records].concat()
}

fn terms(purpose: u32, tokens: [u8; 32], window: u32) -> Vec<u8> {
    let [purpose, patience, largest, window] = [purpose, 100_000, 1 << 30, window].map(u32::to_be_bytes);
    [&purpose[..], &patience, &tokens, &largest, &window, &u64::MAX.to_be_bytes(), &[0; 16]].concat()
}

fn extent(address: u64, len: u32, key: u32) -> Vec<u8> {
    [&address.to_be_bytes()[..], &len.to_be_bytes(), &key.to_be_bytes()].concat()
}

struct Raw {
    qp: QueuePair,
    cq: CompletionQueue,
    _link: cm::Link,
}

impl Raw {
    fn dial(pair: &mut Pair, greeting: &[u8]) -> bareverbs::Result<Self> {
        let device = soft0();
        let (cq, channel) = (device.completion_queue(256)?, Channel::new(&device)?);
        let mut qp = device.queue_pair(&cq, &QpOptions::new())?;
        for _ in 0..32 {
            qp.post_receive(0, device.alloc(9344)?)?;
        }
        let link = channel.connect(
            pair.listener.local_addr(),
            &qp,
            greeting,
            &CmOptions::new().timeout(PATIENCE),
        )?;
        let mut event = None;
        until(|| {
            pair.server.step();
            event = channel.poll().unwrap();
            event.is_some()
        });
        match event.unwrap().kind {
            cm::EventKind::Failed(error) => Err(error),
            _ => link.establish(&mut qp).map(|()| Self { qp, cq, _link: link }),
        }
    }

    fn hello(pair: &mut Pair, epoch: u64, terms: &[u8]) -> Self {
        let mut raw = Self::dial(pair, GREETING).unwrap();
        raw.send(&frame(0, 0, 0, &record(kind::HELLO, 0, epoch, terms, &[])));
        raw
    }

    /// Also returns the server's name for the connection, and the tokens of its welcome.
    fn open(pair: &mut Pair) -> (Self, ConnectionId, [u8; 32]) {
        let mut raw = Self::hello(pair, 1, &terms(OPEN, [0; 32], 100));
        let tokens = raw.await_record(pair, kind::WELCOME)[24..56].try_into().unwrap();
        (raw, matched!(pair.at_server(), Event::Connected(id) => id), tokens)
    }

    fn send(&mut self, bytes: &[u8]) {
        self.qp.post(Work::send(registered(self.qp.device(), bytes))).unwrap();
    }

    fn await_completion(
        &mut self,
        pair: &mut Pair,
        wanted: impl Fn(&bareverbs::Completion) -> bool,
    ) -> bareverbs::Completion {
        let mut found = None;
        until(|| {
            pair.server.step();
            found = self.cq.poll().filter(&wanted);
            found.is_some()
        });
        found.unwrap()
    }

    /// The next frame that begins with a record of this kind, from that record on.
    fn await_record(&mut self, pair: &mut Pair, kind: u8) -> Vec<u8> {
        loop {
            let mut done =
                self.await_completion(pair, bareverbs::Completion::is_receive).into_result().unwrap();
            let bytes = done.take_buffer().unwrap()[8..done.received_len()].to_vec();
            if bytes.first() == Some(&kind) {
                return bytes;
            }
        }
    }

    fn read(&mut self, pair: &mut Pair, from: RemoteBuffer) -> Result<Vec<u8>, Status> {
        self.qp.post(Work::read(self.qp.device().alloc(from.len() as usize).unwrap(), from).id(77)).unwrap();
        let mut done = self.await_completion(pair, |done| done.id() == 77);
        if done.is_ok() { Ok(done.take_buffer().unwrap().to_vec()) } else { Err(done.status()) }
    }
}

/// Runs the server until a connection ends, and returns why.
fn await_end(pair: &mut Pair) -> Error {
    let mut reason = None;
    until(|| match pair.at_server() {
        Event::Closed { error, .. } => std::mem::replace(&mut reason, error).is_some(),
        event => matches!(event, Event::SessionEnded(_)),
    });
    reason.unwrap()
}

#[test]
fn a_malformed_frame_closes_its_connection_with_a_reason_and_the_others_carry_on() {
    let limits = patient().receive_messages(4).max_message_bytes(1 << 20);
    let mut pair = Pair::with(few(), patient(), limits);
    let (plain, empty) = (|records: &[u8]| frame(1, 0, 0, records), |kind| record(kind, 0, 5, &[], &[]));
    let announce = |extents: &[u8]| plain(&record(kind::REQUEST, RENDEZVOUS, 0, &[], extents));
    let cases = [
        (vec![0; 7], "a frame has only 7 bytes"),
        (frame(2, 0, 0, &[]), "frame 2 has come in place of frame 1"),
        (frame(1, 2, 0, &[]), "2 credits are more than have been used"),
        (frame(1, 0, 1, &[]), "1 messages are acknowledged, of 0 in flight"),
        (plain(&[1; 15]), "the frame ends 15 bytes into a record"),
        (plain(&empty(99)), "unknown record: kind 99"),
        (plain(&record(kind::REQUEST, 0x80, 0, &[], &[])), "flags 0x80"),
        (plain(&record(kind::REQUEST, 0, 0, &[], &[0; 64])[..40]), "claims 80 bytes, but its frame has 40"),
        (plain(&record(kind::REQUEST, 0, 0, &[0; 1025], &[])), "1025 bytes of header"),
        (plain(&empty(kind::RESPONSE)), "names message 5, which awaits none"),
        (plain(&empty(kind::HELLO)), "after the setup"),
        (plain(&empty(kind::WINDOW)), "a window update has 0 bytes"),
        (plain(&record(kind::WINDOW, 0, 0, &[], &[1; 32])), "releases what has not been delivered"),
        (plain(&empty(kind::ONE_WAY).repeat(5)), "overrun the receive window"),
        (plain(&[empty(kind::FINISH), empty(kind::ONE_WAY)].concat()), "after the peer's last"),
        (announce(&[1; 17]), "17 bytes are no list"),
        (announce(&extent(0, 1, 0).repeat(257)), "4112 bytes are no list of 1 to 256 extents"),
        (announce(&extent(0, u32::MAX, 0).repeat(2)), "too long"),
        (announce(&extent(0, 2 << 20, 0)), "2097152 of data is over the limit"),
    ];
    let count = cases.len() as u64;
    for (bytes, reason) in cases {
        let (mut raw, ..) = Raw::open(&mut pair);
        raw.send(&bytes);
        let told = raw.await_record(&mut pair, kind::ABORT);
        let error = await_end(&mut pair);
        assert!(error.kind() == ErrorKind::Protocol && error.to_string().contains(reason), "{error}");
        assert!(String::from_utf8_lossy(&told).contains(reason));
        assert_eq!(*pair.echo("fine").data(), *b"fine");
    }
    assert_eq!(pair.server.context.counters().protocol_errors, count);

    for (bytes, reason) in
        [(announce(&extent(4096, 100, 0xbad)), "does not open"), (vec![0; 9345], "length error")]
    {
        let (mut raw, ..) = Raw::open(&mut pair);
        raw.send(&bytes);
        let error = await_end(&mut pair);
        assert!(error.kind() == ErrorKind::Protocol && error.to_string().contains(reason), "{error}");
        assert_eq!(*pair.echo("fine").data(), *b"fine");
    }
}

#[test]
fn random_records_never_harm_the_server() {
    let mut pair =
        Pair::with(few(), patient(), patient().max_message_bytes(1 << 20).resume_timeout(Duration::ZERO));
    let mut random = fastrand::Rng::with_seed(6);
    for _ in 0..150 {
        let (mut raw, id, _) = Raw::open(&mut pair);
        for len in [5, 20_000, 0] {
            pair.server.context.request(id, Message::from(vec![0; len]).with_receipt()).unwrap();
        }
        let (acks, count) = (random.u16(..4), random.usize(1..6));
        let records = (0..count).flat_map(|_| {
            let kind = random.choice([1, 2, 3, 3, 4, 4, 5, 6, 16, 17, 18, 19, 20]).unwrap();
            let data = pattern(random.u64(..), random.choice([0, 0, 0, 3, 16, 32]).unwrap());
            record(kind, random.choice([0, 0, 0, 1, 2, 4]).unwrap(), random.u64(..4), &[], &data)
        });
        raw.send(&frame(1, 0, acks, &records.collect::<Vec<_>>()));
        (0..20).for_each(|_| pair.server.step());
        drop(raw);
        let mut outcomes = 0;
        until(|| match pair.at_server() {
            Event::Response(_) | Event::Failed { is_response: false, .. } => {
                outcomes += 1;
                false
            }
            event => matches!(event, Event::SessionEnded(_)),
        });
        assert_eq!(outcomes, 3);
    }
    assert_eq!(*pair.echo("fine").data(), *b"fine");
}

#[test]
fn a_bad_greeting_or_hello_is_turned_away() {
    let mut pair = Pair::new();
    let greetings: [(&[u8], _); 3] = [
        (b"GET / HTTP/1.1\r\n", "does not speak xio"),
        (b"BXIO\0\x02\0\x20\0\0\x20\0\0\0\0\0", "version 2"),
        (b"BXIO\0\x01\0\x01\0\0\x20\0\0\0\0\0", "out of range"),
    ];
    for (greeting, reason) in greetings {
        let refusal = Raw::dial(&mut pair, greeting).err().unwrap();
        assert!(refusal.rejection().unwrap().starts_with(b"BXIO\0\x01"));
        matched!(pair.at_server(), Event::ListenerFailed(error) if error.to_string().contains(reason));
    }
    let good = terms(OPEN, [0; 32], 1);
    for (terms, reason) in [
        (good[..71].to_vec(), "cut short"),
        ([&good[..], &[0xff]].concat(), "not UTF-8"),
        ([&good[..], &[b'/'; 1025]].concat(), "length is 1025"),
        (terms(9, [0; 32], 1), "unknown purpose 9"),
        (terms(OPEN, [0; 32], 1 << 16), "a window of 65536 messages"),
    ] {
        Raw::hello(&mut pair, 1, &terms).await_record(&mut pair, kind::ABORT);
        matched!(pair.at_server(), Event::ListenerFailed(error) if error.to_string().contains(reason));
    }
}

#[test]
fn only_the_token_resumes_or_joins_and_a_stale_hello_does_not() {
    let mut pair = Pair::new();
    let (_first, id, tokens) = Raw::open(&mut pair);
    assert_ne!(tokens, Raw::open(&mut pair).2);
    pair.settle();
    pair.server.events.clear();
    for (purpose, byte) in [(JOIN, 15), (RESUME, 31)] {
        let mut guess = tokens;
        guess[byte] ^= 1;
        Raw::hello(&mut pair, 2, &terms(purpose, guess, 100)).await_record(&mut pair, kind::UNKNOWN);
    }
    assert_eq!(pair.server.context.info(id).unwrap().state, ConnectionState::Connected);

    let mut second = Raw::hello(&mut pair, 3, &terms(RESUME, tokens, 100));
    second.await_record(&mut pair, kind::WELCOME);
    let _late = Raw::hello(&mut pair, 2, &terms(RESUME, tokens, 100));
    until(
        || matches!(pair.at_server(), Event::ListenerFailed(error) if error.to_string().contains("overtaken")),
    );
    second.send(&frame(1, 0, 0, &record(kind::ONE_WAY, 0, 0, &[], b"still here")));
    until(|| matches!(pair.at_server(), Event::Message(message) if message.connection() == id));
}

/// Has the server announce the middle of a registered buffer, and returns the extent.
fn lend(pair: &mut Pair) -> (Raw, RemoteBuffer) {
    let (mut raw, id, _) = Raw::open(pair);
    let mut buffer = registered(pair.server.context.device(), &pattern(1, 30_000));
    buffer.select(10_000..20_000).unwrap();
    pair.server.context.send(id, Message::from(buffer).with_notice()).unwrap();
    let bytes = raw.await_record(pair, kind::ONE_WAY);
    let number =
        |range: std::ops::Range<usize>| bytes[range].iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
    let lent = RemoteBuffer::new(number(16..24), number(24..28), number(28..32) as u32);
    assert!(raw.read(pair, lent).unwrap() == pattern(1, 30_000)[10_000..20_000]);
    (raw, lent)
}

#[test]
fn a_key_opens_only_its_message_to_reading_on_its_link_and_until_it_is_acknowledged() {
    type Misuse = fn(&mut Pair, &mut Raw, RemoteBuffer) -> Option<Status>;
    let misuses: [Misuse; 5] = [
        |pair, raw, lent| raw.read(pair, RemoteBuffer::new(lent.address() - 1, 1, lent.rkey())).err(),
        |pair, raw, lent| {
            raw.read(pair, RemoteBuffer::new(lent.address(), lent.len() + 1, lent.rkey())).err()
        },
        |pair, _, lent| Raw::open(pair).0.read(pair, lent).err(),
        |pair, raw, lent| {
            raw.qp.post(Work::write(b"x", lent).id(78)).unwrap();
            Some(raw.await_completion(pair, |done| done.id() == 78).status())
        },
        |pair, raw, lent| {
            raw.send(&frame(1, 0, 1, &[]));
            matched!(pair.at_server(), Event::Sent { .. });
            raw.read(pair, lent).err()
        },
    ];
    for misuse in misuses {
        let mut pair = Pair::new();
        let (mut raw, lent) = lend(&mut pair);
        assert_eq!(misuse(&mut pair, &mut raw, lent), Some(Status::RemoteAccess));
    }
}

#[test]
fn without_windows_no_other_connection_can_use_the_key() {
    let mut pair = Pair::with(few().windows(false), patient(), patient());
    let (_holder, lent) = lend(&mut pair);
    assert_eq!(Raw::open(&mut pair).0.read(&mut pair, lent), Err(Status::RemoteAccess));
}
