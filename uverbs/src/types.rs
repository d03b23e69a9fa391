//! Values of the InfiniBand architecture that the kernel's structures carry as plain numbers.

use std::fmt;
use std::net::{AddrParseError, IpAddr, Ipv6Addr};
use std::str::FromStr;

use crate::abi::verbs as abi;

/// A port's 128-bit global address. On RoCE it is an IP address.
#[derive(Default, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Gid([u8; 16]);

impl Gid {
    /// The GID with these bytes, in network order.
    pub const fn new(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }

    /// Its bytes, in network order.
    pub const fn octets(self) -> [u8; 16] {
        self.0
    }

    /// The GID as an IP address. An IPv4-mapped one becomes IPv4.
    pub fn to_ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    /// Whether no router forwards packets from this address.
    pub fn is_link_local(self) -> bool {
        match self.to_ip() {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        }
    }
}

impl From<IpAddr> for Gid {
    fn from(address: IpAddr) -> Self {
        Self(match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        })
    }
}

impl FromStr for Gid {
    type Err = AddrParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.trim().parse::<IpAddr>().map(Self::from)
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// One used slot of a port's GID table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// The port, counted from 1.
    pub port: u8,
    /// The slot.
    pub index: u8,
    /// The address.
    pub gid: Gid,
    /// The protocol that packets from it use.
    pub kind: GidKind,
    /// The index of the network interface that has the address, on RoCE.
    pub interface_index: Option<u32>,
}

impl GidEntry {
    /// Returns `None` for a slot that a queue pair cannot name, since its path holds the index in one byte.
    #[doc(hidden)]
    pub fn from_abi(entry: &abi::GidEntry) -> Option<Self> {
        Some(Self {
            port: entry.port_num.try_into().ok()?,
            index: entry.gid_index.try_into().ok()?,
            gid: Gid(entry.gid),
            kind: GidKind::from_code(entry.gid_type.try_into().ok()?)?,
            interface_index: (entry.netdev_ifindex != 0).then_some(entry.netdev_ifindex),
        })
    }
}

/// Declares an enumeration with a one-byte code and a printed name for each variant.
#[doc(hidden)]
#[macro_export]
macro_rules! coded_enums {
    ($(
        $(#[$attribute:meta])*
        $name:ident { $($(#[$doc:meta])* $variant:ident = $code:literal $text:literal),* $(,)? }
    )*) => {$(
        $(#[$attribute])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum $name { $($(#[$doc])* #[doc = concat!("\n\nPrints as `", $text, "`.")] $variant = $code),* }

        impl $name {
            /// The value with this code, if there is one.
            #[inline]
            pub const fn from_code(code: u8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)*
                    _ => None,
                }
            }

            /// The number that stands for this value.
            #[inline(always)]
            pub const fn code(self) -> u8 {
                self as u8
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self { $(Self::$variant => $text),* })
            }
        }
    )*};
}

coded_enums! {
    /// The protocol of a GID.
    GidKind { InfiniBand = 0 "InfiniBand", RoceV1 = 1 "RoCE v1", RoceV2 = 2 "RoCE v2" }

    /// What a port is plugged into.
    LinkLayer { InfiniBand = 1 "InfiniBand", Ethernet = 2 "Ethernet" }

    /// The largest payload of one packet.
    Mtu {
        Bytes256 = 1 "256", Bytes512 = 2 "512", Bytes1024 = 3 "1024", Bytes2048 = 4 "2048", Bytes4096 = 5 "4096",
    }

    /// The logical state of a port.
    PortState {
        /// There is no link.
        Down = 1 "down",
        /// The link is up, and waits for a subnet manager.
        Initializing = 2 "initializing",
        /// The subnet manager has configured it.
        Armed = 3 "armed",
        /// It carries traffic.
        Active = 4 "active",
        /// It is active, and recovering from a link error.
        ActiveDeferred = 5 "active, deferred",
    }

    /// The state of a queue pair.
    QpState {
        /// It takes no requests.
        Reset = 0 "RESET",
        /// It takes receives, and ignores packets.
        Init = 1 "INIT",
        /// It answers its peer.
        ReadyToReceive = 2 "RTR",
        /// It also sends.
        ReadyToSend = 3 "RTS",
        /// It starts no further sends.
        SendQueueDrained = 4 "SQD",
        /// An unreliable queue pair's send has failed; it still receives.
        SendQueueError = 5 "SQE",
        /// It has failed, and flushes every request.
        Error = 6 "ERROR",
    }
}

impl Mtu {
    /// The size in bytes.
    pub const fn bytes(self) -> u32 {
        128 << self.code()
    }

    /// The MTU of exactly this size, if there is one.
    pub fn from_bytes(bytes: u32) -> Option<Self> {
        (1..=5).filter_map(Self::from_code).find(|mtu| mtu.bytes() == bytes)
    }
}
