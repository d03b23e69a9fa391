//! From what the caller writes to what the connection manager takes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use bareverbs_uverbs::cm::{self, Address, abi};
use bareverbs_uverbs::wait_readable;

use super::{CmOptions, failure};
use crate::{Device, Error, ErrorKind, GidEntry, GidKind, LinkLayer, Port, Result, devices};

/// How long the kernel is given for one try at an address. It misses a neighbour's answer that comes at once, as
/// over a veth pair, and looks again only when its time is up. So the first try is short, and each later one longer.
pub(super) struct ResolvingTime(Duration);

impl ResolvingTime {
    pub(super) const FIRST: Self = Self(Duration::from_millis(100));

    pub(super) fn get(&self) -> Duration {
        self.0
    }

    /// Returns whether `event` only says that this time is up. The next try then gets twice as much.
    pub(super) fn renew(&mut self, event: &abi::Event) -> bool {
        let is_up = event.event == abi::event::ADDR_ERROR && event.status == -libc::ETIMEDOUT;
        if is_up {
            self.0 = self.0.saturating_mul(2);
        }
        is_up
    }
}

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
        if own_gid_beside(ports, *v6.ip()).is_some() {
            return Address::Gid(*v6.ip(), v6.port());
        }
        if v6.ip().is_unicast_link_local() {
            v6.set_scope_id(active_gids(ports).find_map(|entry| entry.interface_index).unwrap_or(0));
        }
    }
    Address::Ip(address)
}

fn active_gids(ports: &[Port]) -> impl Iterator<Item = &GidEntry> {
    ports.iter().filter(|port| port.is_active()).flat_map(|port| &port.gids)
}

fn infiniband_gids(ports: &[Port]) -> impl Iterator<Item = Ipv6Addr> {
    active_gids(ports)
        .filter(|entry| entry.kind == GidKind::InfiniBand)
        .map(|entry| entry.gid.octets().into())
}

/// The InfiniBand GID of these ports that is `peer`, or else their first in its subnet.
pub(super) fn own_gid_beside(ports: &[Port], peer: Ipv6Addr) -> Option<Ipv6Addr> {
    infiniband_gids(ports)
        .filter(|own| own.octets()[..8] == peer.octets()[..8])
        .min_by_key(|&own| own != peer)
}

fn means_this_host(address: SocketAddr) -> bool {
    address.ip().is_loopback() || address.ip().is_unspecified()
}

/// The best RoCE address of these ports: of the family of `like`, if they have a routable one.
pub(super) fn own_address(ports: &[Port], like: IpAddr) -> Option<IpAddr> {
    active_gids(ports)
        .filter(|entry| entry.kind != GidKind::InfiniBand)
        .min_by_key(|entry| (entry.gid.is_link_local(), entry.gid.to_ip().is_ipv4() != like.is_ipv4()))
        .map(|entry| entry.gid.to_ip())
}

/// Where to connect for `peer`. The kernel drops a request for a loopback address, so the port's own stands in.
pub(super) fn destination(peer: SocketAddr, ports: &[Port]) -> Address {
    let own = own_address(ports, peer.ip()).or_else(|| infiniband_gids(ports).next().map(IpAddr::V6));
    qualify(own.filter(|_| means_this_host(peer)).map_or(peer, |ip| (ip, peer.port()).into()), ports)
}

/// Where to listen for `local`. On InfiniBand only the wildcard GID takes both clients that use IP and those that
/// name a GID, as the ones on this host do.
pub(super) fn listening(local: SocketAddr, ports: &[Port]) -> Address {
    if means_this_host(local) && ports.iter().any(|port| port.link_layer == LinkLayer::InfiniBand) {
        return Address::Gid(Ipv6Addr::UNSPECIFIED, local.port());
    }
    qualify(local, ports)
}

/// Whether an id is on `device`. GUIDs alone cannot tell: a virtual function's is 0 until someone sets it.
pub(super) fn is_on(found: &abi::QueryAddrResponse, device: &Device) -> bool {
    names_adapter(found, device.guid(), device.info().kernel_index())
}

fn names_adapter(found: &abi::QueryAddrResponse, guid: u64, index: Option<u32>) -> bool {
    u64::from_be(found.node_guid) == guid && index.is_none_or(|index| index == found.ibdev_index)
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
    /// Opens the adapter that has `address`, or through which the routing table reaches it, or the first in
    /// the subnet of an InfiniBand GID. For a loopback or wildcard address that is the
    /// [default one](Self::open_default). It never falls back to `soft0`.
    pub fn open_for(address: impl ToSocketAddrs) -> Result<Self> {
        let address = look_up(address)?[0];
        if means_this_host(address) {
            return Self::open_default();
        }
        let find = || {
            let listed = devices()?;
            let adapters =
                || listed.iter().filter(|info| info.node().is_some()).filter_map(|info| info.open().ok());
            if let SocketAddr::V6(v6) = address
                && v6.scope_id() == 0
                && let Some((_, device)) = adapters()
                    .filter_map(|device| Some((own_gid_beside(&device.ports().ok()?, *v6.ip())?, device)))
                    .min_by_key(|(own, _)| own != v6.ip())
            {
                return Ok(device);
            }
            let found = adapter_towards(address)?;
            adapters().find(|device| is_on(&found, device)).ok_or_else(|| {
                let guid = u64::from_be(found.node_guid);
                let message =
                    format!("its adapter, with GUID {guid:#018x}, is unsupported or cannot be opened");
                Error::new(ErrorKind::Unsupported, message)
            })
        };
        find().map_err(|error| error.context(format_args!("no device for {}", address.ip())))
    }
}

fn adapter_towards(address: SocketAddr) -> Result<abi::QueryAddrResponse> {
    let (manager, timeout) = (open_kernel_manager()?, CmOptions::new().timeout);
    let (start, mut time) = (Instant::now(), ResolvingTime::FIRST);
    while let Some(left) = timeout.checked_sub(start.elapsed()) {
        let id = manager.create_id(1)?;
        id.resolve_address(None, Address::Ip(address), time.get()).map_err(failure::of_resolving)?;
        wait_readable(std::os::fd::AsFd::as_fd(&manager), left)?;
        match manager.take_event()? {
            Some((event, _)) if event.event == abi::event::ADDR_RESOLVED => return Ok(id.addresses()?),
            Some((event, _)) if !time.renew(&event) => return Err(failure::of_event(&event)),
            _ => {}
        }
    }
    Err(failure::unresolved(timeout))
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

    #[test]
    fn virtual_functions_without_guids_are_told_apart() {
        let found = abi::QueryAddrResponse { ibdev_index: 3, port_num: 1, ..Default::default() };
        assert!(names_adapter(&found, 0, Some(3)) && names_adapter(&found, 0, None));
        assert!(!names_adapter(&found, 0, Some(2)) && !names_adapter(&found, 7, None));
    }

    #[test]
    fn on_infiniband_this_host_is_reached_by_gid() {
        let gid = |text: &str| text.parse::<Ipv6Addr>().unwrap();
        let port = |number, text: &str| Port {
            number,
            state: crate::PortState::Active,
            link_layer: LinkLayer::InfiniBand,
            mtu: crate::Mtu::Bytes4096,
            lid: number.into(),
            subnet_manager_lid: 9,
            max_message_bytes: 1 << 30,
            needs_global_route: false,
            gids: Vec::from_iter(GidEntry::from_abi(&bareverbs_uverbs::abi::verbs::GidEntry {
                gid: gid(text).octets(),
                port_num: number.into(),
                ..Default::default()
            })),
        };
        let (ports, at) = ([port(1, "fe80::a"), port(2, "fe80::b")], |text: &str| text.parse().unwrap());
        for local in ["127.0.0.1:7", "[::1]:7", "0.0.0.0:7"] {
            assert_eq!(destination(at(local), &ports), Address::Gid(gid("fe80::a"), 7));
            assert_eq!(listening(at(local), &ports), Address::Gid(Ipv6Addr::UNSPECIFIED, 7));
        }
        assert_eq!(destination(at("192.0.2.1:7"), &ports), Address::Ip(at("192.0.2.1:7")));
        assert_eq!(listening(at("192.0.2.1:7"), &ports), Address::Ip(at("192.0.2.1:7")));
        let sources = ["fe80::b", "fe80::c", "fec0::b"].map(|peer| own_gid_beside(&ports, gid(peer)));
        assert_eq!(sources, [Some(gid("fe80::b")), Some(gid("fe80::a")), None]);
    }
}
