//! The handles of a channel: a listener or connection, and a request that waits for its answer.

use std::fmt;
use std::net::SocketAddr;

use bareverbs_uverbs::cm::{Address, Id, abi};

use super::ip_header::IpHeader;
use super::table::{Entry, Phase};
use super::{Channel, CmOptions, REJECT_DATA_BYTES, address, check_data, failure};
use crate::{Device, Error, LinkLayer, QpState, QueuePair, Result, lock};

/// A listener or one end of a connection, on a [`Channel`].
///
/// Dropping it stops listening, or disconnects. The peer is told, and no event of it is delivered afterwards.
#[must_use = "dropping a link closes it"]
pub struct Link {
    channel: Channel,
    uid: u64,
}

impl Link {
    pub(super) fn new(channel: &Channel, uid: u64) -> Self {
        Self { channel: channel.clone(), uid }
    }

    /// The channel that delivers its events.
    pub fn channel(&self) -> &Channel {
        &self.channel
    }

    /// Its own address and port. A client's is all zeros until the peer's address has been resolved.
    pub fn local_addr(&self) -> SocketAddr {
        self.read(|entry| entry.local)
    }

    /// The peer's address and port. A listener's is all zeros.
    pub fn peer_addr(&self) -> SocketAddr {
        self.read(|entry| entry.peer)
    }

    /// What the peer sent with its request or its acceptance, padded with zeros. It is empty before that.
    pub fn private_data(&self) -> Vec<u8> {
        self.read(|entry| entry.peer_data.clone())
    }

    /// Finishes a client's side after [`Accepted`](super::EventKind::Accepted): connects `qp`, which is the
    /// queue pair that the request was made for, and tells the server.
    pub fn establish(&self, qp: &mut QueuePair) -> Result<()> {
        self.channel.change(|table| {
            let entry = table.entry(self.uid);
            let mut offer = entry.offer;
            let mut establish = || {
                let id = entry.id()?;
                check_queue_pair(entry, qp)?;
                if entry.phase != Phase::Answered {
                    return Err(Error::invalid("`establish` follows the event `Accepted`, once"));
                }
                qp.follow(id, &mut offer, &entry.options)
                    .and_then(|()| Ok(id.confirm()?))
                    .map_err(|error| failure::of_answering(error, id))
            };
            establish().map_err(|error| entry.named(error, self.channel.device()))?;
            entry.phase = Phase::Connected;
            Ok(())
        })
    }

    /// [Fails](QueuePair::fail) `qp`, which flushes its requests, and tells the peer. Unless the link has had its
    /// final event, [`Disconnected`](super::EventKind::Disconnected) follows when the peer has answered or the
    /// timeout has passed. To give up a connection that has not been made yet, drop the link.
    pub fn disconnect(&self, qp: &mut QueuePair) -> Result<()> {
        self.channel.change(|table| {
            let entry = table.entry(self.uid);
            check_queue_pair(entry, qp)?;
            match entry.phase {
                Phase::Closing | Phase::Ended => qp.fail(),
                Phase::Accepted | Phase::Connected => {
                    let failed = qp.fail();
                    entry
                        .id()?
                        .disconnect()
                        .map_err(|cause| entry.named(cause.into(), self.channel.device()))?;
                    entry.phase = Phase::Closing;
                    table.start_clock(self.uid);
                    failed
                }
                _ => Err(Error::invalid("the link is not connected; drop it to give up")),
            }
        })
    }

    fn read<T>(&self, read: impl FnOnce(&Entry) -> T) -> T {
        read(lock(&self.channel.0.table).entry(self.uid))
    }
}

fn check_queue_pair(entry: &Entry, qp: &QueuePair) -> Result<()> {
    match qp.number() {
        number if number == entry.offer.qp_num => Ok(()),
        number => Err(Error::invalid(format_args!("the link was not made for queue pair {number:#x}"))),
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if self.channel.0.process.is_current() {
            // The id is destroyed after the table has been unlocked.
            drop(self.channel.change(|table| Ok(table.remove(self.uid))));
        }
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (phase, local, peer) = self.read(|entry| (entry.phase, entry.local, entry.peer));
        write!(f, "Link({local} to {peer}, {phase:?})")
    }
}

/// A client's request. [Accept](Self::accept) it, here or [on a channel](Channel::accept), on any thread.
/// Dropping it rejects the client.
#[must_use = "dropping a request rejects it"]
pub struct Incoming {
    id: Id,
    device: Device,
    /// The listener's address and options.
    listener: Box<(SocketAddr, CmOptions)>,
    local: SocketAddr,
    peer: SocketAddr,
    data: Vec<u8>,
}

impl Incoming {
    /// Returns `None` for a request that the kernel has matched, but that is not meant for `listener`.
    pub(super) fn admit(
        id: Id,
        request: &abi::Event,
        listener: &Entry,
        device: &Device,
    ) -> Result<Option<Self>> {
        let found = id.addresses()?;
        // The kernel treats a loopback address as a wildcard.
        if !address::is_on(&found, device)
            || listener.local.ip().is_loopback() && !leads_to_this_host(&id, device)?
        {
            return Ok(None);
        }
        let (offer, reported) =
            (request.conn_param(), [found.src_addr, found.dst_addr].map(|end| address::reported(&end)));
        let ([local, peer], data) = match (Address::decode(&found.src_addr), IpHeader::split(offer.data())) {
            (Some(Address::Gid(..)), Some((header, data))) => (header.refine(reported), data),
            _ => (reported, offer.data()),
        };
        Ok(Some(Self {
            id,
            device: device.clone(),
            listener: Box::new((listener.local, listener.options.clone())),
            local,
            peer,
            data: data.to_vec(),
        }))
    }

    pub(super) fn into_entry(self, tag: u64) -> (Id, Entry) {
        let mut entry = Entry::new(Phase::Accepted, tag, &self.listener.1);
        (entry.local, entry.peer, entry.peer_data) = (self.local, self.peer, self.data);
        (self.id, entry)
    }

    /// The listener's device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The address and port of the listener that it came to.
    pub fn listener_addr(&self) -> SocketAddr {
        self.listener.0
    }

    /// The address and port that the client asked for.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// The client's address and port, as it states them.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// What the client sent along, padded with zeros to [`CONNECT_DATA_BYTES`](super::CONNECT_DATA_BYTES).
    pub fn private_data(&self) -> &[u8] {
        &self.data
    }

    /// Turns the client down. It finds `data` in its error's [`rejection`](Error::rejection).
    pub fn reject(self, data: &[u8]) -> Result<()> {
        check_data(data, REJECT_DATA_BYTES)?;
        self.id.reject(data).map_err(|cause| failure::of_answering(cause.into(), &self.id))
    }
}

/// Judges by the path that the data would take, since the addresses in a request are only the client's word.
fn leads_to_this_host(id: &Id, device: &Device) -> Result<bool> {
    let path = id.qp_attributes(QpState::ReadyToReceive)?.ah_attr;
    Ok(device.ports()?.iter().any(|port| match port.link_layer {
        LinkLayer::InfiniBand => port.lid == path.dlid,
        _ => port.gids.iter().any(|entry| entry.gid.octets() == path.grh.dgid),
    }))
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Incoming({} to {})", self.peer, self.local)
    }
}
