//! A client's way from a list of addresses to a request on the wire.

use std::collections::VecDeque;
use std::net::SocketAddr;

use bareverbs_uverbs::cm::{self, Address, Id, abi};

use super::address::ResolvingTime;
use super::ip_header::IpHeader;
use super::{CmOptions, address, failure};
use crate::{Device, Error, ErrorKind, Port, Result};

/// The addresses that a client has yet to try, the current one first.
pub(super) struct Attempt {
    peers: VecDeque<SocketAddr>,
    ports: Vec<Port>,
    /// The routing table chose another adapter, so this one's address is now given as the source.
    insists_on_device: bool,
    pub(super) resolving_time: ResolvingTime,
}

impl Attempt {
    pub(super) fn new(device: &Device, peers: Vec<SocketAddr>) -> Result<Self> {
        Ok(Self {
            peers: peers.into(),
            ports: device.ports()?,
            insists_on_device: false,
            resolving_time: ResolvingTime::FIRST,
        })
    }

    /// The address that is being tried.
    pub(super) fn peer(&self) -> SocketAddr {
        self.peers[0]
    }

    /// Makes an id, and begins to resolve the current address.
    pub(super) fn begin(&self, manager: &cm::Channel, uid: u64, options: &CmOptions) -> Result<Id> {
        let id = manager.create_id(uid)?;
        if let Some(traffic_class) = options.traffic_class {
            id.set_type_of_service(traffic_class)?;
        }
        let peer = address::destination(self.peer(), &self.ports);
        let peer_ip = peer.to_socket_addr().ip();
        let own = address::own_address(&self.ports, peer_ip).filter(|_| self.insists_on_device);
        let source = options.source.or(own).map(|ip| ip.to_canonical());
        if let Some(source) = source.filter(|source| source.is_ipv4() != peer_ip.is_ipv4()) {
            let problem = format!("only one of it and the source address, {source}, is IPv4");
            return Err(Error::new(ErrorKind::Unreachable, problem));
        }
        let source = match (source, peer) {
            // Left to itself the kernel takes the first adapter in the subnet, and most hosts' are all in one.
            (None, Address::Gid(gid, _)) => {
                address::own_gid_beside(&self.ports, gid).map(|own| Address::Gid(own, 0))
            }
            _ => source.map(|ip| address::qualify((ip, 0).into(), &self.ports)),
        };
        id.resolve_address(source, peer, self.resolving_time.get()).map_err(failure::of_resolving)?;
        Ok(id)
    }

    /// Returns whether beginning again could lead through this device.
    pub(super) fn insist_on_device(&mut self, options: &CmOptions) -> bool {
        options.source.is_none() && !std::mem::replace(&mut self.insists_on_device, true)
    }

    /// Moves to the next address, if there is one and it could fare better.
    pub(super) fn skip(&mut self, failure: &Error) -> bool {
        let goes_on =
            self.peers.len() > 1 && matches!(failure.kind(), ErrorKind::Unreachable | ErrorKind::Refused);
        if goes_on {
            self.peers.pop_front();
            (self.insists_on_device, self.resolving_time) = (false, ResolvingTime::FIRST);
        }
        goes_on
    }

    pub(super) fn send_request(&self, id: &Id, offer: &abi::ConnParam, own_port: u16) -> Result<()> {
        let mut offer = *offer;
        if let Address::Gid(..) = address::destination(self.peer(), &self.ports) {
            IpHeader::without_addresses(own_port).put_before(&mut offer);
        }
        Ok(id.connect(&offer)?)
    }
}
