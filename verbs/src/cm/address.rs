//! From what the caller writes to what the connection manager takes.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};

use bareverbs_uverbs::cm::{self, Address, abi};
use bareverbs_uverbs::wait_readable;

use super::{CmOptions, failure};
use crate::{Device, Error, ErrorKind, GidKind, Port, Result, devices};

/// Looks a name up, and returns its addresses with IPv4 first. There is at least one.
pub(crate) fn look_up(address: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    let found = address.to_socket_addrs().map_err(|cause| match cause.kind() {
        std::io::ErrorKind::InvalidInput => Error::invalid(cause)
            .advice("write HOST:PORT, or [ADDRESS]:PORT for IPv6 or a GID, with a port of at most 65535"),
        _ => Error::new(ErrorKind::NotFound, cause),
    })?;
    let mut found: Vec<_> = found
        .map(|address| match address.ip().to_canonical() {
            IpAddr::V4(ip) => (ip, address.port()).into(),
            IpAddr::V6(_) => address,
        })
        .collect();
    found.sort_by_key(SocketAddr::is_ipv6);
    found.dedup();
    if found.is_empty() { Err(Error::new(ErrorKind::NotFound, "the name has no address")) } else { Ok(found) }
}

/// The family and the scope that `address` has on a device with these ports.
pub(super) fn qualify(mut address: SocketAddr, ports: &[Port]) -> Address {
    if let SocketAddr::V6(v6) = &mut address
        && v6.scope_id() == 0
    {
        let gids = || ports.iter().filter(|port| port.is_active()).flat_map(|port| &port.gids);
        let subnet = &v6.ip().octets()[..8];
        if gids().any(|entry| entry.kind == GidKind::InfiniBand && entry.gid.octets().starts_with(subnet)) {
            return Address::Gid(*v6.ip(), v6.port());
        }
        if v6.ip().is_unicast_link_local() {
            v6.set_scope_id(gids().find_map(|entry| entry.interface_index).unwrap_or(0));
        }
    }
    Address::Ip(address)
}

/// The best RoCE address of these ports: of the family of `like`, if they have a routable one.
pub(super) fn own_address(ports: &[Port], like: IpAddr) -> Option<IpAddr> {
    let gids = ports.iter().filter(|port| port.is_active()).flat_map(|port| &port.gids);
    gids.filter(|entry| entry.kind != GidKind::InfiniBand)
        .min_by_key(|entry| (entry.gid.is_link_local(), entry.gid.to_ip().is_ipv4() != like.is_ipv4()))
        .map(|entry| entry.gid.to_ip())
}

/// Where to connect for `peer`. No RoCE port has a loopback address, so the port's own stands in for one.
pub(super) fn destination(peer: SocketAddr, ports: &[Port]) -> Address {
    let means_this_host = peer.ip().is_loopback() || peer.ip().is_unspecified();
    let own = own_address(ports, peer.ip()).filter(|_| means_this_host);
    qualify(own.map_or(peer, |ip| (ip, peer.port()).into()), ports)
}

/// An address that the connection manager reports. One that is not known yet is all zeros.
pub(super) fn reported(storage: &abi::Bytes<128>) -> SocketAddr {
    Address::decode(storage).map_or((Ipv4Addr::UNSPECIFIED, 0).into(), Address::to_socket_addr)
}

pub(super) fn open_kernel_manager() -> Result<cm::Channel> {
    cm::Channel::open().map_err(|cause| {
        let advice = match cause.errno() {
            Some(libc::ENOENT) => "load `rdma_ucm`, or pass /dev/infiniband into the container",
            _ => "check that this user may read and write it",
        };
        Error::from(cause).advice(advice)
    })
}

impl Device {
    /// Opens the adapter that has `address`, or through which the routing table reaches it. For a loopback or
    /// wildcard address that is the [default one](Self::open_default). It never falls back to `soft0`.
    pub fn open_for(address: impl ToSocketAddrs) -> Result<Self> {
        let address = look_up(address)?[0];
        if address.ip().is_loopback() || address.ip().is_unspecified() {
            return Self::open_default();
        }
        let find = || {
            let guid = guid_towards(address)?;
            let adapters = devices()?.into_iter().filter(|info| info.node().is_some());
            adapters.filter_map(|info| info.open().ok()).find(|device| device.guid() == guid).ok_or_else(
                || {
                    let message =
                        format!("its adapter, with GUID {guid:#018x}, is unsupported or cannot be opened");
                    Error::new(ErrorKind::Unsupported, message)
                },
            )
        };
        find().map_err(|error| error.context(format_args!("no device for {}", address.ip())))
    }
}

fn guid_towards(address: SocketAddr) -> Result<u64> {
    let (manager, timeout) = (open_kernel_manager()?, CmOptions::new().timeout);
    let id = manager.create_id(1)?;
    id.resolve_address(None, Address::Ip(address), timeout).map_err(failure::of_resolving)?;
    wait_readable(std::os::fd::AsFd::as_fd(&manager), timeout)?;
    match manager.take_event()? {
        Some((event, _)) if event.event == abi::event::ADDR_RESOLVED => {
            Ok(u64::from_be(id.addresses()?.node_guid))
        }
        Some((event, _)) => Err(failure::of_event(&event)),
        None => Err(failure::unresolved(timeout)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_sort_ipv4_first_and_mapped_gids_become_ipv4() {
        let given: [SocketAddr; 2] =
            ["[2001:db8::1]:7", "[::ffff:192.0.2.1]:7"].map(|text| text.parse().unwrap());
        assert_eq!(look_up(&given[..]).unwrap(), ["192.0.2.1:7".parse().unwrap(), given[0]]);
    }
}
