//! Connections by address: both ends are on this host, and meet at a loopback address.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bareverbs::cm::{self, Channel, CmOptions, Connection, EventKind, Incoming, Link, Listener};
use bareverbs::uverbs::wait_readable;
use bareverbs::{
    Access, Device, Error, ErrorKind, GidKind, LinkLayer, Operation, QpOptions, Request, Status,
};

use super::support::{
    Case, Expect, Outcome, PATIENCE, Side, cases, equal, pattern, require, returned, same_bytes,
};

pub const CASES: &[Case] = cases![
    one_call,
    private_data,
    by_gid,
    traffic_class,
    refused,
    rejected,
    unreachable,
    silent_server,
    silent_client,
    address_in_use,
    disconnect_flushes,
    many_on_one_channel,
    reconnect_after_reset,
];

const LOOPBACK: &str = "127.0.0.1:0";
const CLIENT: u64 = 1;
const SERVER: u64 = 2;

fn patient() -> CmOptions {
    CmOptions::new().timeout(PATIENCE).ack_timeout(Duration::from_secs(4))
}

/// On InfiniBand a path comes from the subnet's administrator, which a bare link does not have.
pub(super) fn require_paths(device: &Device) -> Outcome {
    let port = device.default_port()?;
    require(
        port.link_layer != LinkLayer::InfiniBand || port.subnet_manager_lid != 0,
        "the subnet has no manager",
    )
}

/// A listener and its clients on one channel, so that one thread can play both parts.
struct Stage {
    channel: Channel,
    listener: Link,
}

struct Party {
    side: Side,
    link: Link,
}

impl Stage {
    fn new(device: &Device) -> Result<Self> {
        Self::at(device, LOOPBACK.parse()?, &patient())
    }

    fn at(device: &Device, address: SocketAddr, options: &CmOptions) -> Result<Self> {
        require_paths(device)?;
        let channel = Channel::new(device)?;
        Ok(Self { listener: channel.listen(address, options, 0)?, channel })
    }

    fn side(&self, tag: u64) -> Result<Side> {
        Side::new(self.channel.device(), &QpOptions::new().tag(tag))
    }

    /// Waits as a foreign event loop would.
    fn next(&self, tag: u64) -> Result<EventKind> {
        loop {
            if let Some(event) = self.channel.poll()? {
                ensure!(event.tag == tag, "expected an event with tag {tag}, not {event:?}");
                return Ok(event.kind);
            }
            ensure!(wait_readable(self.channel.as_fd(), PATIENCE * 2)?, "no event came for tag {tag}");
        }
    }

    fn expect(&self, tag: u64, kind: &str) -> Outcome {
        equal("the next event", format!("{:?}", self.next(tag)?).as_str(), kind)
    }

    fn request(&self) -> Result<Incoming> {
        match self.next(0)? {
            EventKind::Request(incoming) => Ok(incoming),
            other => bail!("expected a request, not {other:?}"),
        }
    }

    fn failure(&self, tag: u64, kind: ErrorKind) -> Result<Error> {
        match self.next(tag)? {
            EventKind::Failed(error) if error.kind() == kind => Ok(error),
            other => bail!("expected a failure of kind {kind:?}, not {other:?}"),
        }
    }

    fn dial(&self, data: &[u8], options: &CmOptions) -> Result<Party> {
        let side = self.side(CLIENT)?;
        Ok(Party { link: self.channel.connect(self.listener.local_addr(), &side.qp, data, options)?, side })
    }

    fn answer(&self, data: &[u8]) -> Result<Party> {
        let mut side = self.side(SERVER)?;
        Ok(Party { link: self.channel.accept(self.request()?, &mut side.qp, data)?, side })
    }

    /// Accepts `client`, and returns the server's end once a message has crossed.
    fn complete(&self, client: &mut Party, data: &[u8]) -> Result<Party> {
        let mut server = self.answer(data)?;
        self.expect(CLIENT, "Accepted")?;
        client.link.establish(&mut client.side.qp)?;
        self.expect(SERVER, "Established")?;
        super::support::settle(&mut client.side, &mut server.side)?;
        Ok(server)
    }
}

fn one_call(device: &Device) -> Outcome {
    require_paths(device)?;
    let listener = Listener::bind_with(device, LOOPBACK, &patient())?;
    let bytes = pattern(1, 20_000);
    let memory = device.expose_vec(&mut bytes.clone(), Access::READ)?;
    std::thread::scope(|scope| {
        let server = scope.spawn(|| -> Result<SocketAddr> {
            let (mut connection, _cq) = listener.accept(PATIENCE)?;
            connection.wait_disconnected(PATIENCE)?;
            ensure!(!connection.is_connected(), "the server is still connected");
            Ok(connection.peer_addr())
        });
        let Side { qp, mut cq } = Side::new(device, &QpOptions::new())?;
        let mut connection = Connection::connect(qp, listener.local_addr(), &[], &patient())?;
        ensure!(connection.is_connected(), "the client is not connected");
        connection.post(Request::read(device.alloc(bytes.len())?, memory.remote()))?;
        same_bytes("what was read", &returned(cq.success(0, Operation::Read)?)?, &bytes)?;
        let local = connection.local_addr();
        drop(connection);
        equal("the client's address, as the server sees it", server.join().ok().context("panicked")??, local)
    })
}

fn private_data(device: &Device) -> Outcome {
    let stage = Stage::new(device)?;
    let (asked, answered) = (pattern(1, cm::CONNECT_DATA_BYTES), pattern(2, cm::ACCEPT_DATA_BYTES));
    let mut client = stage.dial(&asked, &patient())?;
    let server = stage.complete(&mut client, &answered)?;
    same_bytes("the client's data", &server.link.private_data(), &asked)?;
    same_bytes("the server's data", &client.link.private_data(), &answered)?;

    let too_long =
        stage.dial(&[1; cm::CONNECT_DATA_BYTES + 1], &patient()).err().context("57 bytes were taken")?;
    ensure!(too_long.to_string().contains("is 57, but the limit is 56"), "{too_long}");
    let _client = stage.dial(b"short", &patient())?;
    let mut padded = b"short".to_vec();
    padded.resize(cm::CONNECT_DATA_BYTES, 0);
    same_bytes("short data", stage.request()?.private_data(), &padded)
}

/// Each routable GID of the port, written as text, is an address.
fn by_gid(device: &Device) -> Outcome {
    let mut gids = device.default_port()?.gids;
    // A RoCE port has a link-local GID even if its interface lacks that address.
    gids.retain(|entry| {
        entry.kind == GidKind::InfiniBand || entry.kind == GidKind::RoceV2 && !entry.gid.is_link_local()
    });
    require(!gids.is_empty(), "the port has no routable GID")?;
    for entry in gids {
        let stage = Stage::at(device, (entry.gid.to_ip(), 0).into(), &patient())?;
        let side = stage.side(CLIENT)?;
        let text = format!("[{}]:{}", entry.gid, stage.listener.local_addr().port());
        let mut client = Party { link: stage.channel.connect(&text, &side.qp, &[], &patient())?, side };
        stage.complete(&mut client, &[]).context(text)?;
        equal("the client's GID", client.side.qp.endpoint().gid, entry.gid)?;
        if device.info().node().is_some() && entry.kind == GidKind::RoceV2 {
            equal(
                "the adapter for it",
                Device::open_for(stage.listener.local_addr())?.name(),
                device.name(),
            )?;
        }
    }
    Ok(())
}

fn traffic_class(device: &Device) -> Outcome {
    require(
        device.default_port()?.link_layer == LinkLayer::Ethernet,
        "on InfiniBand the subnet manager maps it",
    )?;
    let stage = Stage::new(device)?;
    let mut client = stage.dial(&[], &patient().traffic_class(0x68).retries(3))?;
    let server = stage.complete(&mut client, &[])?;
    let (ours, theirs) = (client.side.qp.query()?, server.side.qp.query()?);
    equal("the traffic classes", (ours.traffic_class, theirs.traffic_class), (0x68, 0x68))?;
    equal("the retries", (ours.retries, theirs.retries), (3, 7))
}

fn refused(device: &Device) -> Outcome {
    let stage = Stage::new(device)?;
    let vacated = stage.channel.listen(LOOPBACK, &patient(), 0)?.local_addr();
    let side = stage.side(CLIENT)?;
    let _link = stage.channel.connect(vacated, &side.qp, &[], &patient())?;
    let error = stage.failure(CLIENT, ErrorKind::Refused)?.to_string();
    ensure!(error.contains(&format!(":{}", vacated.port())) && error.contains("nothing listens"), "{error}");
    Ok(())
}

fn rejected(device: &Device) -> Outcome {
    let (stage, reason) = (Stage::new(device)?, pattern(3, cm::REJECT_DATA_BYTES));
    let _client = stage.dial(&[], &patient())?;
    stage.request()?.reject(&reason)?;
    same_bytes(
        "the reason",
        stage.failure(CLIENT, ErrorKind::Rejected)?.rejection().unwrap_or_default(),
        &reason,
    )?;

    let _client = stage.dial(&[], &patient())?;
    drop(stage.request()?);
    stage.failure(CLIENT, ErrorKind::Rejected).map(drop)
}

/// A source address that no device has stops the attempt before anything is sent.
fn unreachable(device: &Device) -> Outcome {
    require_paths(device)?;
    let Side { qp, cq: _cq } = Side::new(device, &QpOptions::new())?;
    let nowhere = patient().source("203.0.113.77".parse::<IpAddr>()?);
    let error = Connection::connect(qp, "127.0.0.1:7", &[], &nowhere).err().context("it has connected")?;
    equal(&error, error.kind(), ErrorKind::Unreachable)
}

/// On a slow host the time may run out before the request has even arrived, and then a longer one is tried.
fn silent_server(device: &Device) -> Outcome {
    for timeout in [PATIENCE / 100, PATIENCE / 10, PATIENCE] {
        let stage = Stage::new(device)?;
        let _client = stage.dial(&[], &patient().timeout(timeout))?;
        if let Ok(_unanswered) = stage.request() {
            return stage.failure(CLIENT, ErrorKind::TimedOut).map(drop);
        }
    }
    bail!("no request has reached the listener")
}

fn silent_client(device: &Device) -> Outcome {
    let stage = Stage::at(device, LOOPBACK.parse()?, &patient().timeout(Duration::from_millis(200)))?;
    let elsewhere = Channel::new(device)?;
    let _client = stage.dial(&[], &patient())?;
    let _link = elsewhere.accept(stage.request()?, &mut stage.side(SERVER)?.qp, &[])?;
    match elsewhere.next_event(PATIENCE)?.map(|event| event.kind) {
        Some(EventKind::Failed(error)) => equal(&error, error.kind(), ErrorKind::TimedOut),
        other => bail!("expected a timeout, not {other:?}"),
    }
}

fn address_in_use(device: &Device) -> Outcome {
    let first = Listener::bind(device, LOOPBACK)?;
    let address = first.local_addr();
    let error = Listener::bind(device, address).err().context("two listeners share a port")?;
    equal(&error, error.kind(), ErrorKind::AddressInUse)?;
    drop(first);
    equal("the next listener's address", Listener::bind(device, address)?.local_addr(), address)
}

fn disconnect_flushes(device: &Device) -> Outcome {
    let stage = Stage::new(device)?;
    let mut client = stage.dial(&[], &patient())?;
    let mut server = stage.complete(&mut client, &[])?;
    server.side.qp.post_receive(7, device.alloc(64)?)?;
    server.link.disconnect(&mut server.side.qp)?;
    returned(server.side.cq.failure(7, Status::Flushed)?)?;
    stage.expect(CLIENT, "Disconnected")?;
    stage.expect(SERVER, "Disconnected")
}

/// The clients leave in another order than they came, and each event names the right one.
fn many_on_one_channel(device: &Device) -> Outcome {
    const COUNT: u64 = 12;
    let stage = Stage::new(device)?;
    let cq = device.completion_queue(1000)?;
    let small = |tag| device.queue_pair(&cq, &QpOptions::new().send_depth(4).receive_depth(4).tag(tag));
    let (mut clients, mut servers, mut established) = (Vec::new(), Vec::new(), 0);
    for tag in 0..COUNT {
        let qp = small(tag)?;
        clients
            .push((stage.channel.connect(stage.listener.local_addr(), &qp, &[tag as u8], &patient())?, qp));
    }
    while established < COUNT {
        let event = stage.channel.next_event(PATIENCE)?.context("no event came")?;
        match event.kind {
            EventKind::Request(incoming) => {
                let mut qp = small(COUNT + u64::from(incoming.private_data()[0]))?;
                servers.push((stage.channel.accept(incoming, &mut qp, &[])?, qp));
            }
            EventKind::Accepted => {
                let (link, qp) = &mut clients[event.tag as usize];
                link.establish(qp)?;
            }
            EventKind::Established => established += 1,
            other => bail!("unexpected {other:?}"),
        }
    }
    while !clients.is_empty() {
        let tag = clients.swap_remove(clients.len() / 2).1.tag();
        stage.expect(COUNT + tag, "Disconnected")?;
    }
    Ok(())
}

fn reconnect_after_reset(device: &Device) -> Outcome {
    let stage = Stage::new(device)?;
    let mut client = stage.dial(&[], &patient())?;
    drop(stage.complete(&mut client, &[])?);
    stage.expect(CLIENT, "Disconnected")?;
    let again =
        |client: &Party| stage.channel.connect(stage.listener.local_addr(), &client.side.qp, &[], &patient());
    let error = again(&client).err().context("a connected queue pair was taken")?;
    ensure!(error.to_string().contains("reset it first"), "{error}");
    client.side.qp.reset(&mut client.side.cq)?;
    client.link = again(&client)?;
    stage.complete(&mut client, &[]).map(drop)
}
