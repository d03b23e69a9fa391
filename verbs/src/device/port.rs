//! Ports and their GIDs.

use bareverbs_uverbs::abi::verbs::port_flag;

use crate::{Device, Error, ErrorKind, GidEntry, GidKind, LinkLayer, Mtu, PortState, Result};

/// A port, as it was when it was queried.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its number, counted from 1.
    pub number: u8,
    /// Its state.
    pub state: PortState,
    /// What it is plugged into.
    pub link_layer: LinkLayer,
    /// The MTU in effect.
    pub mtu: Mtu,
    /// Its LID, on InfiniBand.
    pub lid: u16,
    /// The LID of its subnet manager, on InfiniBand, or 0 if it has none.
    pub subnet_manager_lid: u16,
    /// The longest message, in bytes.
    pub max_message_bytes: u32,
    /// Whether every packet needs a global route header, as on RoCE and on InfiniBand virtual functions.
    pub needs_global_route: bool,
    /// The used slots of its GID table.
    pub gids: Vec<GidEntry>,
}

impl Port {
    /// Whether it carries traffic.
    pub fn is_active(&self) -> bool {
        matches!(self.state, PortState::Active | PortState::ActiveDeferred)
    }

    /// Whether queue pairs can use it. An active port without GIDs carries raw Ethernet only.
    pub(crate) fn is_usable(&self) -> bool {
        self.is_active() && !self.gids.is_empty()
    }

    /// The GID that a queue pair uses unless it is given another: a routable one before a link-local one,
    /// RoCE v2 before v1, IPv4 before IPv6, and then the lowest index.
    pub fn default_gid(&self) -> Option<&GidEntry> {
        self.gids.iter().min_by_key(|entry| match entry.kind {
            GidKind::InfiniBand => (false, false, false, entry.index),
            kind => {
                (kind != GidKind::RoceV2, entry.gid.is_link_local(), entry.gid.to_ip().is_ipv6(), entry.index)
            }
        })
    }
}

impl Device {
    /// Queries one port.
    pub fn port(&self, number: u8) -> Result<Port> {
        let count = self.adapter.attributes.phys_port_cnt;
        if !(1..=count).contains(&number) {
            return Err(self.error(
                ErrorKind::NotFound,
                format_args!("there is no port {number}; the ports are 1 to {count}"),
            ));
        }
        let named = |cause| Error::from(cause).context(self.name());
        let port = self.uverbs().query_port(number).map_err(named)?;
        let mut gids = self.uverbs().query_gids().map_err(named)?;
        gids.retain(|entry| entry.port == number);
        let link_layer = LinkLayer::from_code(port.link_layer).unwrap_or(LinkLayer::InfiniBand);
        Ok(Port {
            number,
            state: PortState::from_code(port.state).unwrap_or(PortState::Down),
            link_layer,
            mtu: Mtu::from_code(port.active_mtu).unwrap_or(Mtu::Bytes256),
            lid: port.lid,
            subnet_manager_lid: port.sm_lid,
            max_message_bytes: port.max_msg_sz,
            needs_global_route: link_layer == LinkLayer::Ethernet
                || port.flags & port_flag::GRH_REQUIRED != 0,
            gids,
        })
    }

    /// Queries every port.
    pub fn ports(&self) -> Result<Vec<Port>> {
        (1..=self.adapter.attributes.phys_port_cnt).map(|number| self.port(number)).collect()
    }

    /// The port that a queue pair uses unless it is given another: the first that is active and has a GID.
    pub fn default_port(&self) -> Result<Port> {
        let ports = self.ports()?;
        ports.iter().find(|port| port.is_usable()).cloned().ok_or_else(|| self.no_usable_port(&ports))
    }

    pub(crate) fn no_usable_port(&self, ports: &[Port]) -> Error {
        if let Some(port) = ports.iter().find(|port| port.is_active()) {
            let advice = "RoCE is turned off, or this is the representor of an embedded switch; check devlink's \
                          `enable_roce`, or use a virtual function or subfunction";
            return self
                .error(ErrorKind::Unsupported, format_args!("port {} has no GIDs", port.number))
                .advice(advice);
        }
        let states: Vec<_> =
            ports.iter().map(|port| format!("port {} is {}", port.number, port.state)).collect();
        let advice = "check the cable, and that the interface is up or a subnet manager runs";
        self.error(ErrorKind::PortDown, states.join(", ")).advice(advice)
    }
}
