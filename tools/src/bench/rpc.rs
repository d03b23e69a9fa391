//! `rpc-lat` and `rpc-bw`: xio's calls, each measured after the bare verb that it is built on.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use bareverbs_xio::{
    ConnectionId, Context, ContextOptions, Data, Event, Incoming, Message, Request, Server, SessionOptions,
};
use hdrhistogram::Histogram;

use super::catalog::Test;
use super::meter::{self, Measurement, Trip};
use super::patience::Patience;
use super::pattern::Pattern;
use super::side::Side;
use super::verbs::{READ_BW, SEND_BW, SEND_LAT};

pub const RPC_LAT: Test = Test {
    name: "rpc-lat",
    about: "latency of xio calls that are echoed, as a whole round trip, beside that of two bare sends",
    default_size: 8,
    sizes: 0..=bareverbs_xio::MAX_MESSAGE_BYTES as u64,
    options: &[&["rate", "events"]],
    client: latency,
    server: |side| (SEND_LAT.server)(side).and_then(|()| serve(side, Answer::Echo)),
};

pub const RPC_BW: Test = Test {
    name: "rpc-bw",
    about: "rate and bandwidth of pipelined xio calls, beside bare sends or, above 8 KiB, reads",
    default_size: 64 << 10,
    sizes: 0..=bareverbs_xio::MAX_MESSAGE_BYTES as u64,
    options: &[&["rate", "events", "tx-depth"]],
    client: bandwidth,
    server: |side| (bare_stream(side).server)(side).and_then(|()| serve(side, Answer::Brief)),
};

/// A larger message goes by rendezvous.
const INLINE_BYTES: usize = 8192;
/// Under `--verify` each call in flight has its own buffer, within this much memory if two fit.
const VERIFY_BYTES: usize = 2 << 20;
/// How long a sleeping side takes to notice that the test is over.
const LONGEST_SLEEP: Duration = Duration::from_millis(20);

/// How much of a request its response repeats.
#[derive(Clone, Copy)]
enum Answer {
    Echo,
    /// The first 8 bytes.
    Brief,
}

impl Answer {
    fn len(self, request_len: usize) -> usize {
        match self {
            Self::Echo => request_len,
            Self::Brief => request_len.min(8),
        }
    }
}

fn bare_stream(side: &Side<'_>) -> &'static Test {
    if side.size <= INLINE_BYTES { &SEND_BW } else { &READ_BW }
}

fn hundredths(ratio: f64) -> f64 {
    (ratio * 100.0).round() / 100.0
}

/// Checks one side's incoming messages under `--verify`.
struct Checker {
    pattern: Option<Pattern>,
    len: usize,
    received: u64,
}

impl Checker {
    fn new(side: &Side<'_>, len: usize) -> Self {
        Self { pattern: side.plan.verify.then(|| Pattern::new(side.thread as u64)), len, received: 0 }
    }

    #[inline(always)]
    fn check(&mut self, incoming: &Incoming) -> Result<()> {
        self.received += 1;
        self.pattern.map_or(Ok(()), |pattern| verify(pattern, self.received - 1, self.len, &incoming.data()))
    }
}

fn verify(pattern: Pattern, number: u64, len: usize, data: &[u8]) -> Result<()> {
    ensure!(data.len() == len, "verification failed: message {number} has {} bytes, not {len}", data.len());
    pattern.check(number, data)
}

/// A context that is polled, or under `--events` slept on.
struct Loop {
    context: Context,
    sleeps: bool,
}

impl Loop {
    fn new(side: &Side<'_>) -> Result<Self> {
        let options = ContextOptions::new()
            .max_connections(1)
            .inline_bytes(INLINE_BYTES as u32)
            .spin_before_sleep(Duration::ZERO);
        Ok(Self { context: Context::with_options(side.device, &options)?, sleeps: side.plan.events })
    }

    /// Handles the events that there are, and returns how many.
    #[inline(always)]
    fn turn(&mut self, mut handle: impl FnMut(&mut Context, Event) -> Result<()>) -> Result<usize> {
        let mut failure = None;
        let handler = |context: &mut Context, event| {
            if let Err(error) = handle(context, event) {
                failure.get_or_insert(error);
            }
            Ok(())
        };
        let count = match self.sleeps {
            true => self.context.run_once(LONGEST_SLEEP, handler)?,
            false => self.context.poll(handler)?,
        };
        failure.map_or(Ok(count), Err)
    }

    #[inline(always)]
    fn idle(&self, patience: &mut Patience) -> Result<()> {
        if self.sleeps { patience.look_up() } else { patience.idle() }
    }
}

/// There is no keepalive, since the control connection watches the peer.
fn session_options(side: &Side<'_>) -> SessionOptions {
    let depth = side.plan.tx_depth();
    SessionOptions::new()
        .connect_timeout(side.local.timeout)
        .keepalive(None)
        .send_messages(depth)
        .send_bytes(u64::MAX)
        .receive_messages(1024.max(2 * depth))
}

/// Any event but a request or a response.
#[cold]
fn fail_on_error(event: Event) -> Result<()> {
    match event {
        Event::Failed { error, .. } => bail!("a call has failed: {error}"),
        Event::Closed { error: Some(error), .. } | Event::ListenerFailed(error) => Err(error.into()),
        _ => Ok(()),
    }
}

struct Client {
    event_loop: Loop,
    connection: ConnectionId,
    /// The requests that are not in flight.
    idle: Vec<Message>,
    checker: Checker,
    sent: u64,
}

impl Client {
    fn connect(side: &Side<'_>, depth: usize, answer: Answer) -> Result<Self> {
        let mut event_loop = Loop::new(side)?;
        let uri = format!("rdma://{}", side.peer.receive::<SocketAddr>()?);
        let connection = event_loop.context.connect_with(&uri, &session_options(side))?;
        loop {
            match event_loop.context.next_event(LONGEST_SLEEP)? {
                Some(Event::Connected(_)) => break,
                Some(other) => fail_on_error(other)?,
                None => side.peer.check()?,
            }
        }
        let idle = if side.size <= INLINE_BYTES {
            (0..depth).map(|_| vec![0x33; side.size].into()).collect()
        } else if side.plan.verify {
            (0..depth).map(|_| side.device.alloc(side.size).map(Message::from)).collect::<Result<_, _>>()?
        } else {
            // The bare reads have one source, too.
            let mut source = side.device.alloc(side.size)?;
            source.fill(0x33);
            std::iter::repeat_n(source.freeze(), depth).map(Message::from).collect()
        };
        Ok(Self { event_loop, connection, idle, checker: Checker::new(side, answer.len(side.size)), sent: 0 })
    }

    /// Sends as many requests as are idle, up to `limit`, and returns how many.
    #[inline(always)]
    fn request(&mut self, limit: u64) -> Result<u64> {
        let Self { event_loop, connection, idle, checker, sent } = self;
        let count = limit.min(idle.len() as u64);
        let mut send_all = |context: &mut Context| {
            for _ in 0..count {
                let mut request = idle.pop().expect("it was counted");
                if let Some(pattern) = checker.pattern {
                    match &mut request.entries_mut()[0].data {
                        Data::Bytes(bytes) => pattern.fill(*sent, bytes),
                        Data::Buffer(buffer) => pattern.fill(*sent, buffer),
                        _ => bail!("a request has come back with other memory"),
                    }
                }
                context.request(*connection, request).map_err(bareverbs_xio::Error::from)?;
                *sent += 1;
            }
            Ok(count)
        };
        if count > 1 { event_loop.context.batch(send_all) } else { send_all(&mut event_loop.context) }
    }

    /// Takes the responses that have come, and returns how many.
    #[inline(always)]
    fn collect(&mut self) -> Result<u64> {
        let Self { event_loop, idle, checker, .. } = self;
        let before = checker.received;
        event_loop.turn(|_, event| {
            let Event::Response(response) = event else { return fail_on_error(event) };
            let (response, request) = response.split();
            idle.push(request);
            checker.check(&response)
        })?;
        Ok(checker.received - before)
    }

    /// Checks the server's count against ours, and adds what the calls cost to `measurement`.
    fn finish(self, side: &Side<'_>, measurement: Measurement) -> Result<Measurement> {
        let counters = self.event_loop.context.counters();
        self.event_loop.context.shutdown(side.local.timeout, |_, _| Ok(()))?;
        let handled = side.peer.exchange(&self.sent)?;
        ensure!(handled == self.sent, "the server has handled {handled} requests of {}", self.sent);
        Ok(measurement
            .with("events", side.plan.events)
            .with("rendezvous", counters.rendezvous_sent > 0)
            .with("copied", counters.bytes_copied > 0)
            .with("calls_per_send", hundredths(self.sent as f64 / counters.frames_sent.max(1) as f64)))
    }
}

fn latency(side: &mut Side<'_>) -> Result<Measurement> {
    let halves = (SEND_LAT.client)(side)?.latency.context("send-lat has measured no latency")?;
    let mut bare = Histogram::new(halves.sigfig())?;
    for step in halves.iter_recorded() {
        bare.record_n(2 * step.value_iterated_to(), step.count_at_value())?;
    }
    let mut client = Client::connect(side, 1, Answer::Echo)?;
    let measurement = meter::latency(&side.schedule(), Trip::Whole, &mut side.patience(), |_, patience| {
        client.request(1)?;
        patience.progress();
        while client.collect()? == 0 {
            client.event_loop.idle(patience)?;
        }
        Ok(())
    })?;
    let median = |samples: &Histogram<u64>| samples.value_at_quantile(0.5).max(1) as f64;
    let ratio = measurement.latency.as_ref().map(|calls| hundredths(median(calls) / median(&bare)));
    let measurement = Measurement { baseline: Some(("sends", bare)), ..measurement };
    client.finish(side, measurement.with("p50_over_bare_sends", ratio))
}

fn bandwidth(side: &mut Side<'_>) -> Result<Measurement> {
    let test = bare_stream(side);
    let bare = (test.client)(side)?;
    let most = if side.plan.verify { (VERIFY_BYTES / side.size.max(1)).max(2) } else { usize::MAX };
    let depth = most.min(side.plan.tx_depth() as usize);
    let mut client = Client::connect(side, depth, Answer::Brief)?;
    let measurement = meter::throughput(&side.schedule(), &mut side.patience(), |allowed| {
        let posted = client.request(allowed)?;
        // With nothing in flight there is nothing to sleep for.
        let completed = if client.idle.len() < depth { client.collect()? } else { 0 };
        Ok((posted, completed))
    })?;
    let share = hundredths(measurement.rate() / bare.rate());
    let measurement = measurement
        .with("tx_depth", depth)
        .with("bare_test", test.name)
        .with("bare_msgs_per_s", bare.rate() as u64)
        .with("share_of_bare_rate", share);
    client.finish(side, measurement)
}

#[inline(always)]
fn respond(context: &mut Context, request: Request, answer: Answer) -> Result<()> {
    let (responder, response) = match answer {
        Answer::Echo => request.into_message(),
        Answer::Brief => {
            let response = Message::from(&request.data()[..answer.len(request.data_len())]);
            (request.into(), response)
        }
    };
    Ok(context.respond(responder, response).map_err(bareverbs_xio::Error::from)?)
}

fn serve(side: &Side<'_>, answer: Answer) -> Result<()> {
    let mut event_loop = Loop::new(side)?;
    let host = side.local.server_address.unwrap_or(Ipv4Addr::LOCALHOST.into());
    let uri = format!("rdma://{}", SocketAddr::new(host, 0));
    let listener = event_loop.context.bind_with(&uri, &Server::new(&session_options(side)))?;
    side.peer.send(&listener.local_addr())?;

    let (mut checker, mut patience, mut is_over) = (Checker::new(side, side.size), side.patience(), false);
    while !is_over {
        let handled = event_loop.turn(|context, event| match event {
            Event::Request(request) => {
                checker.check(&request).and_then(|()| respond(context, request, answer))
            }
            other => {
                is_over |= matches!(other, Event::Closed { .. });
                fail_on_error(other)
            }
        })?;
        if handled > 0 { patience.progress() } else { event_loop.idle(&mut patience)? }
    }
    side.peer.exchange(&checker.received).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_stale_or_damaged_message_fails() {
        let (pattern, mut data) = (Pattern::new(0), [0; 30]);
        pattern.fill(7, &mut data);
        verify(pattern, 7, 30, &data).unwrap();
        verify(pattern, 7, 8, &data[..8]).expect("a brief answer is the start of its request");
        assert!(verify(pattern, 7, 30, &data[..29]).is_err() && verify(pattern, 8, 30, &data).is_err());
        data[29] ^= 1;
        assert!(verify(pattern, 7, 30, &data).unwrap_err().to_string().contains("byte 29 "));
    }
}
