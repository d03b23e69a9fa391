//! Sessions and messages. One context is both client and server, and sleeps whenever it has to wait.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use bareverbs::{Access, Device, RemoteBuffer};
use bareverbs_xio::{
    ConnectionId, Context, ContextOptions, ErrorKind, Event, Keepalive, Message, Reconnect, Request,
    Response, Server, SessionOptions,
};

use super::cm::require_paths;
use super::support::{Case, Outcome, PATIENCE, cases, contents, equal, filled, pattern, require, same_bytes};

pub const CASES: &[Case] = cases![
    echo_sizes,
    pipeline,
    rendezvous_through_windows,
    rendezvous_without_windows,
    direct_transfers,
    back_pressure,
    cancel_and_deadline,
    reject_redirect_and_portal,
    reconnect,
    keepalive,
    close,
];

const ANY_PORT: &str = "rdma://127.0.0.1:0";

/// Waits for the first event that matches a pattern, and yields a value from it.
macro_rules! wait {
    ($stage:expr, $pattern:pat $(if $guard:expr)? $(=> $value:expr)?) => {{
        #[allow(unused_variables, reason = "they may be for the value alone")]
        let event = $stage.wait(stringify!($pattern), |event| matches!(event, $pattern $(if $guard)?))?;
        #[allow(unused_variables, reason = "they may be for the guard alone")]
        let $pattern = event else { unreachable!("it has matched") };
        $($value)?
    }};
}

/// A context, and the events that the case has passed over.
struct Stage {
    context: Context,
    backlog: VecDeque<Event>,
}

impl Stage {
    fn new(device: &Device, options: ContextOptions) -> Result<Self> {
        require_paths(device)?;
        let options = options.max_connections(4).receive_depth(8).spin_before_sleep(Duration::ZERO);
        Ok(Self { context: Context::with_options(device, &options)?, backlog: VecDeque::new() })
    }

    /// One that is connected to itself, with the client's name for the connection.
    fn connected(device: &Device, session: SessionOptions) -> Result<(Self, ConnectionId)> {
        let mut stage = Self::new(device, ContextOptions::new())?;
        stage.connect(session).map(|client| (stage, client))
    }

    fn connect(&mut self, options: SessionOptions) -> Result<ConnectionId> {
        let listener = self.context.bind_with(ANY_PORT, &Server::new(&options.clone()))?;
        let client = self.context.connect_with(&listener.uri(), &options)?;
        wait!(self, Event::Connected(id) if *id == client);
        Ok(client)
    }

    fn wait(&mut self, what: &str, is_wanted: impl Fn(&Event) -> bool) -> Result<Event> {
        let start = Instant::now();
        loop {
            let found = self.backlog.iter().position(&is_wanted);
            if let Some(event) = found.and_then(|index| self.backlog.remove(index)) {
                return Ok(event);
            }
            let event = self.context.next_event(PATIENCE.saturating_sub(start.elapsed()))?;
            let event = event.with_context(|| format!("no {what} came, only {:?}", self.backlog))?;
            self.backlog.push_back(event);
        }
    }

    fn request(&mut self) -> Result<Request> {
        Ok(wait!(self, Event::Request(request) => request))
    }

    fn response(&mut self) -> Result<Response> {
        Ok(wait!(self, Event::Response(response) => response))
    }

    fn failure(&mut self) -> Result<(u64, ErrorKind)> {
        Ok(wait!(self, Event::Failed { serial, error, .. } => (serial, error.kind())))
    }

    fn send_request(&mut self, client: ConnectionId, message: impl Into<Message>) -> Result<u64> {
        Ok(self.context.request(client, message).map_err(bareverbs_xio::Error::from)?)
    }

    fn respond_in_kind(&mut self, request: Request) -> Outcome {
        let (responder, message) = request.into_message();
        Ok(self.context.respond(responder, message).map_err(bareverbs_xio::Error::from)?)
    }

    /// Checks the next response against the request that comes back with it, and returns its serial number.
    fn echoed(&mut self) -> Result<u64> {
        let response = self.response()?;
        same_bytes("the response's header", response.header(), response.request().header())?;
        same_bytes("the response", &response.data(), &response.request().to_vec())?;
        Ok(response.serial())
    }

    fn echo(&mut self, client: ConnectionId, message: impl Into<Message>) -> Outcome {
        let message = message.into();
        let (data, serial) = (message.to_vec(), self.send_request(client, message)?);
        let request = self.request()?;
        same_bytes("the request", &request.data(), &data)?;
        self.respond_in_kind(request)?;
        equal("the response's serial number", self.echoed()?, serial)
    }
}

fn patient() -> SessionOptions {
    SessionOptions::new().connect_timeout(PATIENCE)
}

/// Within a work request, within a send, and by rendezvous.
fn echo_sizes(device: &Device) -> Outcome {
    let (mut stage, client) = Stage::connected(device, patient())?;
    for len in [0, 1, 72, 73, 8192, 8193, 100_001] {
        let message = Message::from(pattern(len as u64, len)).with_header("head");
        stage.echo(client, message).with_context(|| format!("at {len} bytes"))?;
    }
    equal("the number of rendezvous", stage.context.counters().rendezvous_sent, 4)
}

/// Many times the send queue and the receives, answered last to first.
fn pipeline(device: &Device) -> Outcome {
    let (mut stage, client) = Stage::connected(device, patient())?;
    for number in 0..300 {
        stage.send_request(client, pattern(number, [8, 300, 5000][number as usize % 3]))?;
    }
    let requests: Vec<_> = (0..300).map(|_| stage.request()).collect::<Result<_>>()?;
    for (number, request) in requests.into_iter().enumerate().rev() {
        same_bytes("a request", &request.data(), &pattern(number as u64, [8, 300, 5000][number % 3]))?;
        stage.respond_in_kind(request)?;
    }
    (0..300).rev().try_for_each(|serial| equal("the next response", stage.echoed()?, serial))
}

/// Echoes a list of registered entries twice, so that windows are reused. Returns how many bytes were copied.
fn echo_lists(device: &Device, windows: bool) -> Result<u64> {
    let mut stage = Stage::new(device, ContextOptions::new().windows(windows))?;
    let client = stage.connect(patient())?;
    let shared = filled(device, &pattern(1, 3000))?.freeze();
    for seed in [2, 3] {
        let mut message = Message::from(filled(device, &pattern(seed, 20_000))?);
        for start in 0..15 {
            message = message.with_data(shared.slice(start * 199..)?);
        }
        stage.echo(client, message)?;
    }
    Ok(stage.context.counters().bytes_copied)
}

fn rendezvous_through_windows(device: &Device) -> Outcome {
    require(device.limits().windows, "the device has no memory windows")?;
    equal("the number of bytes copied", echo_lists(device, true)?, 0)
}

fn rendezvous_without_windows(device: &Device) -> Outcome {
    ensure!(echo_lists(device, false)? > 0, "nothing was copied");
    Ok(())
}

fn direct_transfers(device: &Device) -> Outcome {
    let (mut stage, client) = Stage::connected(device, patient())?;
    let server = wait!(stage, Event::Connected(id) => id);
    let (mut memory, data) = (device.expose(30_000, Access::READ | Access::WRITE)?, pattern(4, 30_000));
    let remote = stage.context.remote_key(server, &mut memory)?;
    let swapped = [remote.slice(10_000, 20_000)?, remote.slice(0, 10_000)?];

    stage.context.write(client, filled(device, &data)?, &swapped).map_err(bareverbs_xio::Error::from)?;
    wait!(stage, Event::Transferred { .. });
    stage.context.read(client, vec![0; 30_000], &swapped).map_err(bareverbs_xio::Error::from)?;
    same_bytes(
        "what was read",
        &wait!(stage, Event::Transferred { message, .. } => message).to_vec(),
        &data,
    )?;
    same_bytes("the memory", &contents(&memory)?, &[&data[20_000..], &data[..20_000]].concat())
}

fn back_pressure(device: &Device) -> Outcome {
    let (mut stage, client) = Stage::connected(device, patient().send_messages(6).receive_messages(2))?;
    for number in 0..6 {
        stage.send_request(client, pattern(number, 100))?;
    }
    let refusal = stage.context.request(client, "too many").err().context("a seventh call was taken")?;
    equal("the refusal", refusal.kind(), ErrorKind::Full)?;
    equal("the refused message", refusal.into_message().map(|back| back.to_vec()), Some(b"too many".into()))?;
    for serial in 0..6 {
        let request = stage.request()?;
        let held = stage.context.info(request.connection()).map(|info| info.held_messages);
        ensure!(matches!(held, Some(1..=2)), "the server holds {held:?} messages, with a window of 2");
        stage.respond_in_kind(request)?;
        equal("the next response", stage.echoed()?, serial)?;
    }
    equal("the connection with room", wait!(stage, Event::Writable(id) => id), client)
}

fn cancel_and_deadline(device: &Device) -> Outcome {
    let (mut stage, client) = Stage::connected(device, patient())?;
    let serial = stage.send_request(client, Message::from("withdrawn").with_receipt())?;
    let request = stage.request()?;
    equal("the receipt", wait!(stage, Event::Receipt { serial, .. } => serial), serial)?;
    ensure!(stage.context.cancel(client, serial), "the request cannot be cancelled");
    equal("the cancellation", wait!(stage, Event::CancelRequested { serial, .. } => serial), serial)?;
    stage.context.respond_cancelled(request);
    equal("the outcome", stage.failure()?, (serial, ErrorKind::Cancelled))?;

    let serial = stage.send_request(client, Message::from("late").with_timeout(Duration::from_millis(20)))?;
    equal("the outcome", stage.failure()?, (serial, ErrorKind::TimedOut))
}

fn reject_redirect_and_portal(device: &Device) -> Outcome {
    let (mut stage, server) = (Stage::new(device, ContextOptions::new())?, Server::screening(&patient()));
    let [front, back, portal] = [(); 3].map(|()| stage.context.bind_with(ANY_PORT, &server));
    let (front, back, portal) = (front?.uri() + "/store", back?, portal?);

    stage.context.connect_with(&front, &patient().private_data(b"who".to_vec()))?;
    let request = wait!(stage, Event::SessionRequest(request) => request);
    equal("the request", (request.resource(), request.private_data()), ("/store", b"who"))?;
    stage.context.reject(&request, b"no")?;
    let error = wait!(stage, Event::Closed { error: Some(error), .. } => error);
    equal("the rejection", error.rejection(), Some(b"no"))?;

    let client = stage.context.connect_with(&front, &patient())?;
    let request = wait!(stage, Event::SessionRequest(request) => request);
    stage.context.redirect(&request, &back.uri())?;
    let request = wait!(stage, Event::SessionRequest(request) => request);
    stage.context.accept(&request, b"yes", &[&portal.uri()])?;
    stage.echo(client, "through the portal")?;
    let info = stage.context.info(client).context("the connection has ended")?;
    equal("the peer's port", info.peer_addr.port(), portal.local_addr().port())?;
    same_bytes("the server's private data", &info.session.private_data(), b"yes")
}

/// A read that the peer's device refuses breaks the link, with messages in every state.
fn reconnect(device: &Device) -> Outcome {
    let (mut stage, client) = Stage::connected(device, patient().reconnect(Reconnect::new()))?;
    let mut serials = vec![stage.send_request(client, "handled before the break")?];
    let mut requests = vec![stage.request()?];
    let nowhere = RemoteBuffer::new(4096, 8, 0);
    let read = stage.context.read(client, vec![0; 8], &[nowhere]).map_err(bareverbs_xio::Error::from)?;
    serials.push(stage.send_request(client, pattern(5, 50_000))?);
    serials.push(stage.send_request(client, "behind a large one")?);
    equal("the read's outcome", stage.failure()?, (read, ErrorKind::Disconnected))?;
    wait!(stage, Event::Reconnected(id) if *id == client);

    requests.extend([stage.request()?, stage.request()?]);
    for (request, serial) in requests.into_iter().zip(serials) {
        stage.respond_in_kind(request)?;
        equal("the next response", stage.echoed()?, serial)?;
    }
    stage.echo(client, "nothing has come twice")
}

/// A side sends its next probe this soon only if the last was answered.
fn keepalive(device: &Device) -> Outcome {
    let keepalive = Keepalive::new().idle(Duration::from_millis(5)).interval(PATIENCE);
    let (mut stage, client) = Stage::connected(device, patient().keepalive(Some(keepalive)))?;
    let start = Instant::now();
    while stage.context.counters().probes_sent < 6 {
        ensure!(start.elapsed() < PATIENCE, "the probes go unanswered");
        stage.context.run(Duration::from_millis(10), |_, _| Ok(()))?;
    }
    stage.echo(client, "alive")
}

fn close(device: &Device) -> Outcome {
    let (mut stage, client) = Stage::connected(device, patient().close_timeout(PATIENCE))?;
    stage.send_request(client, pattern(6, 20_000))?;
    stage.context.close(client, PATIENCE);
    let request = stage.request()?;
    stage.respond_in_kind(request)?;
    stage.echoed()?;
    for _ in 0..2 {
        wait!(stage, Event::Closed { error, .. } => error).map_or(Ok(()), Err)?;
        wait!(stage, Event::SessionEnded(_));
    }
    Ok(())
}
