//! Two contexts on one thread, which take turns, each with a device whose faults the test controls.

use std::collections::VecDeque;
use std::sync::Arc;
pub use std::time::{Duration, Instant};

use bareverbs::Driver;
pub use bareverbs::{Buffer, Device};
use bareverbs_softnic::{SoftDevice, SoftOptions};
pub use bareverbs_xio::*;

pub const PATIENCE: Duration = Duration::from_secs(120);
pub const ANY_PORT: &str = "rdma://127.0.0.1:0";

/// Takes the value out of an event, or fails the test.
macro_rules! matched {
    ($event:expr, $pattern:pat $(if $guard:expr)? $(=> $value:expr)?) => {
        match $event {
            $pattern $(if $guard)? => ($($value)?),
            other => panic!("expected {}, but found {other:?}", stringify!($pattern)),
        }
    };
}
pub(crate) use matched;

pub fn soft0() -> Device {
    Device::open("soft0").unwrap()
}

pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn registered(device: &Device, bytes: &[u8]) -> Buffer {
    let mut buffer = device.alloc(bytes.len()).unwrap();
    buffer.copy_from_slice(bytes);
    buffer
}

pub fn few() -> ContextOptions {
    ContextOptions::new().max_connections(8)
}

/// Options whose timeouts a slow machine does not reach.
pub fn patient() -> SessionOptions {
    SessionOptions::new().connect_timeout(PATIENCE).close_timeout(PATIENCE).keepalive(None)
}

pub fn reconnecting() -> SessionOptions {
    let (first, longest) = (Duration::from_millis(1), Duration::from_millis(20));
    patient().reconnect(Reconnect::new().first_delay(first).max_delay(longest).timeout(PATIENCE))
}

/// Repeats `turn` until it holds.
#[track_caller]
pub fn until(mut turn: impl FnMut() -> bool) {
    let start = Instant::now();
    while !turn() {
        assert!(start.elapsed() < PATIENCE, "timed out");
    }
}

/// A context, and the events that the test has not looked at.
pub struct End {
    pub context: Context,
    pub soft: Arc<SoftDevice>,
    pub events: VecDeque<Event>,
}

impl End {
    pub fn new(options: ContextOptions) -> Self {
        let soft = SoftDevice::open(&SoftOptions::new()).unwrap();
        let device = Device::from_file("soft0", Driver::MLX5, soft.clone()).unwrap();
        Self { context: Context::with_options(&device, &options).unwrap(), soft, events: VecDeque::new() }
    }

    pub fn step(&mut self) {
        let keep = |_: &mut Context, event| {
            self.events.push_back(event);
            Ok(())
        };
        self.context.run_once(Duration::ZERO, keep).unwrap();
    }

    /// The next event, while `others` run too.
    #[track_caller]
    pub fn next(&mut self, others: &mut [&mut End]) -> Event {
        until(|| {
            !self.events.is_empty() || {
                self.step();
                others.iter_mut().for_each(|other| other.step());
                false
            }
        });
        self.events.pop_front().unwrap()
    }
}

pub struct Pair {
    pub client: End,
    pub server: End,
    pub to_server: ConnectionId,
    pub to_client: ConnectionId,
    pub listener: Listener,
}

impl Pair {
    pub fn new() -> Self {
        Self::with(few(), patient(), patient())
    }

    pub fn with(
        context: ContextOptions,
        client_options: SessionOptions,
        server_options: SessionOptions,
    ) -> Self {
        let (mut client, mut server) = (End::new(context.clone()), End::new(context));
        let listener = server.context.bind_with(ANY_PORT, &Server::new(&server_options)).unwrap();
        let to_server = client.context.connect_with(&listener.uri(), &client_options).unwrap();
        matched!(client.next(&mut [&mut server]), Event::Connected(id) if id == to_server);
        let to_client = matched!(server.next(&mut []), Event::Connected(id) => id);
        Self { client, server, to_server, to_client, listener }
    }

    #[track_caller]
    pub fn at_client(&mut self) -> Event {
        self.client.next(&mut [&mut self.server])
    }

    #[track_caller]
    pub fn at_server(&mut self) -> Event {
        self.server.next(&mut [&mut self.client])
    }

    #[track_caller]
    pub fn request(&mut self, message: impl Into<Message>) -> u64 {
        self.client.context.request(self.to_server, message).unwrap()
    }

    #[track_caller]
    pub fn next_request(&mut self) -> Request {
        matched!(self.at_server(), Event::Request(request) => request)
    }

    #[track_caller]
    pub fn next_response(&mut self) -> Response {
        matched!(self.at_client(), Event::Response(response) => response)
    }

    #[track_caller]
    pub fn next_failure(&mut self) -> (u64, SendError) {
        matched!(self.at_client(), Event::Failed { serial, error, .. } => (serial, error))
    }

    /// Has the server answer with the request's own contents.
    #[track_caller]
    pub fn echo(&mut self, message: impl Into<Message>) -> Response {
        self.request(message);
        let (responder, message) = self.next_request().into_message();
        self.server.context.respond(responder, message).unwrap();
        self.next_response()
    }

    /// Runs both sides until neither has sent a frame for many turns.
    pub fn settle(&mut self) {
        let (mut last, mut quiet) = (0, 0);
        until(|| {
            self.client.step();
            self.server.step();
            let frames =
                self.client.context.counters().frames_sent + self.server.context.counters().frames_sent;
            quiet = if std::mem::replace(&mut last, frames) == frames { quiet + 1 } else { 0 };
            quiet == 200
        });
    }

    pub fn client_info(&self) -> ConnectionInfo {
        self.client.context.info(self.to_server).unwrap()
    }

    pub fn server_info(&self) -> ConnectionInfo {
        self.server.context.info(self.to_client).unwrap()
    }
}
