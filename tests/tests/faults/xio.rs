//! Sweeps of xio: with and without memory windows, and with a client that reconnects.

use std::collections::HashSet;
use std::time::Duration;

use bareverbs::Access;
use bareverbs_tests::soft::pattern;
use bareverbs_xio::{
    ConnectionId, Context, ContextOptions, Data, Event, Message, Reconnect, SendError, Server, SessionOptions,
};

use crate::stage::{FOR_EVER, Outcome, Stage};
use crate::sweep::sweep;

const LARGE_BYTES: usize = 20_000;

/// A client and a server that take turns on one thread.
struct Pair<'a> {
    stage: &'a Stage,
    contexts: [Context; 2],
    connections: [Option<ConnectionId>; 2],
    /// The client's messages that have yet to have an outcome, and those that the server has been given.
    unfinished: HashSet<u64>,
    delivered: HashSet<u64>,
    failure: Option<String>,
    is_closed: bool,
}

impl Pair<'_> {
    fn take_back(&self, mut message: Message) -> Vec<u8> {
        let take =
            |data| if let Data::Buffer(buffer) = data { self.stage.take_back(buffer) } else { Vec::new() };
        message.drain().flat_map(|entry| take(entry.data)).collect()
    }

    fn finish(&mut self, serial: u64) {
        assert!(self.unfinished.remove(&serial), "message {serial} has had two outcomes");
    }

    fn fail(&mut self, error: impl ToString) {
        self.stage.note(self.failure.insert(error.to_string()));
    }

    fn handle(&mut self, side: usize, event: Event) {
        match event {
            Event::Connected(connection) => self.connections[side] = Some(connection),
            Event::Request(request) => {
                assert!(self.delivered.insert(request.serial()), "a request has come twice");
                let (responder, echo) = request.into_message();
                self.contexts[side].respond(responder, echo).unwrap();
            }
            Event::Message(message) => {
                assert!(self.delivered.insert(message.serial()), "a message has come twice");
                assert_eq!(message.data(), pattern(LARGE_BYTES, 1));
            }
            Event::Response(response) => {
                self.finish(response.serial());
                let (echo, request) = response.split();
                assert_eq!(echo.data(), self.take_back(request));
            }
            Event::Sent { message, .. } | Event::Transferred { message, .. } => {
                self.unfinished.remove(&message.serial().unwrap());
                let bytes = self.take_back(message);
                assert!(self.failure.is_some() || bytes == pattern(bytes.len(), 1));
            }
            Event::Failed { serial, is_response: false, error, .. } => {
                self.finish(serial);
                self.fail(&error);
                error.into_message().map(|message| self.take_back(message));
            }
            Event::Failed { error, .. } => self.stage.note(error),
            Event::Closed { error, .. } => {
                self.is_closed |= side == 0;
                error.into_iter().for_each(|error| self.fail(error));
            }
            Event::Reconnecting { cause: error, .. } | Event::ListenerFailed(error) => self.stage.note(error),
            _ => {}
        }
    }

    fn until(&mut self, is_done: impl Fn(&Self) -> bool) -> Outcome {
        while !is_done(self) && !self.is_closed {
            for side in [0, 1] {
                if let Some(event) = self.contexts[side].next_event(Duration::ZERO)? {
                    self.handle(side, event);
                }
            }
        }
        self.failure.clone().map_or(Ok(()), |failure| Err(failure.into()))
    }

    fn run(
        &mut self,
        len: usize,
        seed: u64,
        submit: impl FnOnce(&mut Context, Message) -> Result<u64, SendError>,
    ) -> Outcome {
        self.stage.step();
        let message = Message::from(self.stage.lend(self.contexts[0].device(), len, seed)?);
        match submit(&mut self.contexts[0], message) {
            Ok(serial) => drop(self.unfinished.insert(serial)),
            Err(refusal) => {
                self.fail(&refusal);
                self.take_back(refusal.into_message().expect("a refusal gives the message back"));
            }
        }
        self.until(|pair| pair.unfinished.is_empty())
    }

    fn exchange(&mut self, options: &SessionOptions) -> Outcome {
        let listener = self.contexts[1].bind_with("rdma://127.0.0.1:0", &Server::new(options))?;
        self.stage.step();
        let to = self.contexts[0].connect_with(&listener.uri(), options)?;
        self.until(|pair| pair.connections.iter().all(Option::is_some))?;
        self.run(200, 1, |client, message| client.request(to, message))?;
        self.run(LARGE_BYTES, 1, |client, message| client.request(to, message))?;
        self.run(LARGE_BYTES, 1, |client, message| client.send(to, message.with_notice()))?;

        let mut memory = self.contexts[1].device().expose(64, Access::READ | Access::WRITE)?;
        let remote = [self.contexts[1].remote_key(self.connections[1].unwrap(), &mut memory)?];
        self.run(64, 1, |client, message| client.write(to, message, &remote))?;
        self.run(64, 2, |client, message| client.read(to, message, &remote))?;
        self.contexts[0].close(to, FOR_EVER);
        // A server that has finished does not report a failure of its last word, which the client misses.
        self.until(|pair| pair.is_closed)
            .or_else(|error| if self.stage.has_struck() { Ok(()) } else { Err(error) })
    }
}

fn converse(stage: &Stage, windows: bool, reconnect: Option<Reconnect>) -> Outcome {
    let options = ContextOptions::new().max_connections(1).receive_depth(4).spare_buffers(1).windows(windows);
    let context = |side| Outcome::Ok(Context::with_options(&stage.open(side)?, &options)?);
    let (connections, unfinished, delivered, failure, is_closed) = Default::default();
    let contexts = [context(0)?, context(1)?];
    let mut pair = Pair { stage, contexts, connections, unfinished, delivered, failure, is_closed };
    let session = SessionOptions::new().connect_timeout(FOR_EVER).close_timeout(FOR_EVER).keepalive(None);
    let outcome = pair.exchange(&session.reconnect(reconnect));

    for side in [0, 1] {
        let connections: Vec<_> = pair.contexts[side].connections().collect();
        connections.into_iter().for_each(|connection| pair.contexts[side].close(connection, Duration::ZERO));
        while pair.contexts[side].connections().count() + pair.contexts[side].pending_events() > 0 {
            if let Some(event) = pair.contexts[side].next_event(Duration::ZERO)? {
                pair.handle(side, event);
            }
        }
    }
    assert!(pair.unfinished.is_empty(), "messages {:?} have had no outcome", pair.unfinished);
    outcome
}

#[test]
fn with_windows() {
    sweep(2, |stage| converse(stage, true, None));
}

#[test]
fn without_windows() {
    sweep(2, |stage| converse(stage, false, None));
}

#[test]
fn with_reconnecting() {
    sweep(2, |stage| {
        let (delay, timeout) = (Duration::from_millis(1), Duration::from_millis(30));
        converse(stage, true, Some(Reconnect::new().first_delay(delay).timeout(timeout)))
    });
}
