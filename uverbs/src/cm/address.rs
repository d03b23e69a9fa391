//! Socket addresses in the three families that rdma_cm takes.

use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};

use super::abi::{Bytes, PORT_SPACE_TCP};

const AF_INET: u16 = libc::AF_INET as u16;
const AF_INET6: u16 = libc::AF_INET6 as u16;
const AF_IB: u16 = 27;
const DEFAULT_PARTITION: u16 = 0xffff;

/// One end of a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Address {
    /// An address of RoCE, or of IP over InfiniBand.
    Ip(SocketAddr),
    /// An InfiniBand GID and a port number, which need no IP underneath.
    Gid(Ipv6Addr, u16),
}

impl Address {
    /// The address as IP would write it.
    pub fn to_socket_addr(self) -> SocketAddr {
        match self {
            Self::Ip(address) => address,
            Self::Gid(gid, port) => (gid, port).into(),
        }
    }

    /// The `sockaddr_in`, `sockaddr_in6` or `sockaddr_ib`, and its size.
    pub fn encode(self) -> (Bytes<128>, u16) {
        let bytes = match self {
            Self::Ip(SocketAddr::V4(v4)) => {
                [&AF_INET.to_ne_bytes()[..], &v4.port().to_be_bytes(), &v4.ip().octets(), &[0; 8]].concat()
            }
            Self::Ip(SocketAddr::V6(v6)) => [
                &AF_INET6.to_ne_bytes()[..],
                &v6.port().to_be_bytes(),
                &v6.flowinfo().to_be_bytes(),
                &v6.ip().octets(),
                &v6.scope_id().to_ne_bytes(),
            ]
            .concat(),
            Self::Gid(gid, port) => {
                let service = u64::from(PORT_SPACE_TCP) << 16 | u64::from(port);
                let service_mask = if port == 0 { u64::MAX << 16 } else { u64::MAX };
                [
                    &AF_IB.to_ne_bytes()[..],
                    &DEFAULT_PARTITION.to_be_bytes(),
                    &[0; 4],
                    &gid.octets(),
                    &service.to_be_bytes(),
                    &service_mask.to_be_bytes(),
                    &[0; 8],
                ]
                .concat()
            }
        };
        (Bytes::padded(&bytes), bytes.len() as u16)
    }

    /// Reads a `sockaddr_storage`, unless it is empty or of another family.
    pub fn decode(storage: &Bytes<128>) -> Option<Self> {
        fn at<const N: usize>(storage: &Bytes<128>, offset: usize) -> [u8; N] {
            std::array::from_fn(|index| storage.0[offset + index])
        }
        let port = u16::from_be_bytes(at(storage, 2));
        let long = Ipv6Addr::from(at::<16>(storage, 8));
        match u16::from_ne_bytes(at(storage, 0)) {
            AF_INET => Some(Self::Ip((at::<4>(storage, 4), port).into())),
            AF_INET6 => {
                let (flow, scope) = (u32::from_be_bytes(at(storage, 4)), u32::from_ne_bytes(at(storage, 24)));
                Some(Self::Ip(SocketAddrV6::new(long, port, flow, scope).into()))
            }
            AF_IB => Some(Self::Gid(long, u16::from_be_bytes(at(storage, 30)))),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_family_has_its_size_and_survives_encoding() {
        let ip = |text: &str| Address::Ip(text.parse().unwrap());
        let gid = Address::Gid("fe80::2:c903:1:2".parse().unwrap(), 7174);
        for (address, size) in [(ip("192.0.2.1:7174"), 16), (ip("[fe80::1%3]:7174"), 28), (gid, 48)] {
            let (bytes, len) = address.encode();
            assert_eq!((Address::decode(&bytes), len), (Some(address), size));
        }
        assert_eq!(gid.encode().0.0[24..32], [0, 0, 0, 0, 0x01, 0x06, 0x1c, 0x06], "the service id");
        assert_eq!(Address::decode(&Bytes::default()), None);
    }
}
