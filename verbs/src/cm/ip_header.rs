//! The header before a request's private data. The kernel writes and strips it, except for an id at a GID.

use std::net::{IpAddr, SocketAddr};

use bareverbs_uverbs::cm::abi::ConnParam;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The kernel's `struct cma_hdr`. An IPv4 address takes the last four bytes of its field.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct IpHeader {
    version: u8,
    /// In the high four bits. With 0, the server's kernel knows that no IP address is meant.
    ip_version: u8,
    client_port: [u8; 2],
    client: [u8; 16],
    server: [u8; 16],
}

impl IpHeader {
    pub(super) fn without_addresses(client_port: u16) -> Self {
        Self { client_port: client_port.to_be_bytes(), ..Self::new_zeroed() }
    }

    pub(super) fn put_before(&self, offer: &mut ConnParam) {
        offer.private_data.0.rotate_right(size_of::<Self>());
        offer.private_data.0[..size_of::<Self>()].copy_from_slice(self.as_bytes());
        offer.private_data_len += size_of::<Self>() as u8;
    }

    /// The header, and the private data behind it.
    pub(super) fn split(data: &[u8]) -> Option<(Self, &[u8])> {
        Self::read_from_prefix(data).ok()
    }

    /// The server's and the client's address, given those of the path: IP addresses, if the client used any.
    pub(super) fn refine(&self, [server, client]: [SocketAddr; 2]) -> [SocketAddr; 2] {
        let ip = |field: [u8; 16], gid: SocketAddr| match (self.ip_version >> 4, field) {
            (4, [.., a, b, c, d]) => IpAddr::from([a, b, c, d]),
            (6, _) => IpAddr::from(field),
            _ => gid.ip(),
        };
        [
            (ip(self.server, server), server.port()).into(),
            (ip(self.client, client), u16::from_be_bytes(self.client_port)).into(),
        ]
    }
}

#[cfg(test)]
mod tests {
    use bareverbs_uverbs::cm::abi::Bytes;

    use super::*;

    #[test]
    fn a_listener_at_a_gid_learns_the_addresses_of_both_kinds_of_client() {
        let path = ["[fe80::a]:7471", "[fe80::b]:0"].map(|text| text.parse().unwrap());
        let read = |data: &[u8]| {
            let (header, rest) = IpHeader::split(data).unwrap();
            assert_eq!(rest, b"hi");
            header.refine(path).map(|address| address.to_string())
        };
        let mut offer =
            ConnParam { private_data: Bytes::padded(b"hi"), private_data_len: 2, ..Default::default() };
        IpHeader::without_addresses(258).put_before(&mut offer);
        assert_eq!(read(offer.data()), ["[fe80::a]:7471", "[fe80::b]:258"]);

        let over_ip = [&[0, 0x40, 1, 2][..], &[0; 12], &[192, 0, 2, 9], &[0; 12], &[192, 0, 2, 1], b"hi"];
        assert_eq!(read(&over_ip.concat()), ["192.0.2.1:7471", "192.0.2.9:258"]);
    }
}
