//! The eight tests of the verbs themselves: write, send, read and atomic, for latency and for bandwidth.

pub mod link;
mod messages;
pub mod ping;
mod pipe;
pub mod stream;
#[cfg(test)]
mod tests;
mod verify;

use std::net::Ipv4Addr;

use anyhow::Result;
use bareverbs::cm::{CmOptions, Connection, Listener};

use self::link::{Flow, Link};
use self::ping::Player;
use self::pipe::Pipe;
use self::stream::Stream;
use super::catalog::{PATH_OPTIONS, Test};
use super::meter::Measurement;
use super::side::{Local, Side};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Write,
    Send,
    Read,
    Atomic,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    Latency,
    Bandwidth,
}

const COMMON: &[&str] = &["rate", "connection", "rdma-cm", "tos", "use-hugepages", "use-cuda"];
const STREAM: &[&str] = &["qp", "tx-depth", "post-list", "cq-mod", "bidirectional", "events"];

macro_rules! tests {
    ($($constant:ident $name:literal $about:literal: $verb:ident, $goal:ident, $default:expr, $sizes:expr, $options:expr;)*) => {$(
        pub const $constant: Test = Test {
            name: $name,
            about: $about,
            default_size: $default,
            sizes: $sizes,
            options: &[PATH_OPTIONS, COMMON, $options, if matches!(Goal::$goal, Goal::Bandwidth) { STREAM } else { &[] }],
            client: |side| measure(side, Verb::$verb, Goal::$goal),
            server: |side| measure(side, Verb::$verb, Goal::$goal).map(drop),
        };
    )*};
}

tests! {
    WRITE_LAT "write-lat" "latency of RDMA writes, as half a round trip":
        Write, Latency, 8, 1..=u64::MAX, &["inline-size", "cq-mod", "tx-depth"];
    WRITE_BW "write-bw" "bandwidth and message rate of RDMA writes":
        Write, Bandwidth, 64 << 10, 0..=u64::MAX, &["inline-size"];
    SEND_LAT "send-lat" "latency of sends, as half a round trip":
        Send, Latency, 8, 0..=u64::MAX, &["inline-size", "cq-mod", "tx-depth", "rx-depth", "events"];
    SEND_BW "send-bw" "bandwidth and message rate of sends":
        Send, Bandwidth, 64 << 10, 0..=u64::MAX, &["inline-size", "rx-depth"];
    READ_LAT "read-lat" "latency of RDMA reads, as a whole round trip":
        Read, Latency, 8, 0..=u64::MAX, &["outs", "events"];
    READ_BW "read-bw" "bandwidth and message rate of RDMA reads":
        Read, Bandwidth, 64 << 10, 0..=u64::MAX, &["outs"];
    ATOMIC_LAT "atomic-lat" "latency of atomics, as a whole round trip":
        Atomic, Latency, 8, 8..=8, &["outs", "events", "atomic-type"];
    ATOMIC_BW "atomic-bw" "rate of atomics":
        Atomic, Bandwidth, 8, 8..=8, &["outs", "atomic-type"];
}

/// Either side of any of the eight. Only the client's measurement counts.
fn measure(side: &mut Side<'_>, verb: Verb, goal: Goal) -> Result<Measurement> {
    let mut link = Link::new(side, side.thread, (verb, goal), 0)?;
    for index in 0..link.flows.len() {
        let (endpoint, memory) = link.offer(index)?;
        link.aim(index, side.exchange_descriptor(&memory)?)?;
        if !side.plan.rdma_cm {
            link.connect(side, index, &side.exchange_descriptor(&endpoint)?)?;
        }
    }
    if side.plan.rdma_cm {
        connect_through_cm(side, &mut link)?;
    }
    side.peer.barrier()?;
    let measurement = match goal {
        Goal::Latency => ping_pong(side, &mut link)?,
        Goal::Bandwidth => stream(side, &mut link)?,
    };
    // Neither side may take its queues down while the other still needs them.
    side.peer.barrier()?;
    Ok(link.describe(measurement)?.with("huge_pages", side.local.use_hugepages))
}

/// The server listens where the control connection reached it, on a port that it tells the client.
fn connect_through_cm(side: &Side<'_>, link: &mut Link) -> Result<()> {
    let Local { server_address, timeout, .. } = *side.local;
    let mut options = CmOptions::new().timeout(timeout).ack_timeout(side.plan.ack_timeout());
    if let Some(tos) = side.plan.tos {
        options = options.traffic_class(tos);
    }
    let address = server_address.unwrap_or(Ipv4Addr::LOCALHOST.into());
    let mut listener =
        (!side.is_client).then(|| Listener::bind_with(side.device, (address, 0), &options)).transpose()?;
    let port = side.peer.exchange(&listener.as_ref().map_or(0, |listener| listener.local_addr().port()))?;
    for Flow { qp, route } in std::mem::take(&mut link.flows) {
        let qp = qp.into_connected()?;
        let (qp, connection) = match &mut listener {
            Some(listener) => listener.incoming(timeout)?.accept(qp, &[])?,
            None => Connection::connect(qp, (address, port), &[], &options)?,
        }
        .into_parts();
        link.flows.push(Flow { qp: Pipe::Connected(qp), route });
        link.connections.push(connection);
    }
    Ok(())
}

fn ping_pong(side: &Side<'_>, link: &mut Link) -> Result<Measurement> {
    let (patience, verb) = (&mut side.patience(), link.verb);
    if side.is_client {
        let mut player = Player::new(link);
        let measurement = player.serve(&side.schedule(), patience)?;
        side.peer.send(&[player.sent()])?;
        return Ok(measurement);
    }
    if matches!(verb, Verb::Write | Verb::Send) {
        Player::new(link).answer(patience, |_| side.peer.has_message())?;
        side.peer.receive::<Vec<u64>>()?;
    } else {
        serve_to_the_end(side, &mut Stream::new(link), verb)?;
    }
    Ok(Measurement::default())
}

fn stream(side: &Side<'_>, link: &mut Link) -> Result<Measurement> {
    let verb = link.verb;
    let mut stream = Stream::new(link);
    let mut measurement = Measurement::default();
    if side.is_client || side.plan.bidirectional {
        measurement = stream.send(&side.schedule(), &mut side.patience())?;
        side.peer.send(&stream.sent())?;
    }
    if !side.is_client || side.plan.bidirectional {
        serve_to_the_end(side, &mut stream, verb)?;
    }
    if side.plan.bidirectional {
        let (messages, elapsed) = side.peer.exchange(&(measurement.messages, measurement.elapsed))?;
        measurement = measurement.merge(Measurement { messages, elapsed, ..Measurement::default() })?;
    }
    Ok(measurement.with("bidirectional", side.plan.bidirectional))
}

/// Is the target of the peer's requests until it says how many it has sent, and checks that against what came.
fn serve_to_the_end(side: &Side<'_>, stream: &mut Stream<'_>, verb: Verb) -> Result<()> {
    let has_receives = verb == Verb::Send || verb == Verb::Write && side.plan.verify;
    if has_receives || side.needs_polling() && !side.plan.events {
        stream.receive(&mut side.patience().endless(), |_| side.peer.has_message())?;
    } else {
        side.peer.await_message()?;
    }
    stream.settle(&side.peer.receive::<Vec<u64>>()?, &mut side.patience())
}
