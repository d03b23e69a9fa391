//! Unreliable datagrams, and the 40 bytes of route header before each.

use bareverbs_mlx5::cqe::{self, Cqe, Syndrome};
use bareverbs_mlx5::wqe::{Opcode, Wqe};
use bareverbs_uverbs::{Gid, GidKind};
use zerocopy::{FromBytes, IntoBytes};

use super::memory::Payload;
use super::packet::{Header, Hello, Kind};
use super::qp::Qp;
use super::requester::{Stop, gather};
use super::{Core, Host, Transport};
use crate::faults::Stage;

const ROUTE_HEADER_BYTES: usize = 40;
/// The transport headers and the checksum that a packet's length includes.
const TRANSPORT_BYTES: usize = 12 + 8 + 4;
const UDP_HEADER_BYTES: usize = 8;
const UDP: u8 = 17;
const INFINIBAND_TRANSPORT: u8 = 0x1b;
const DEFAULT_PKEY: u32 = 0xffff;

impl Qp {
    /// Sends a datagram. One that has nowhere to go is lost, which its sender never learns.
    pub(super) fn send_datagram(
        &mut self,
        core: &mut Core<impl Host>,
        wqe: &Wqe<'_>,
        len: usize,
    ) -> Result<(), Stop> {
        if len > self.mtu().bytes() as usize {
            return Err(Syndrome::LocalLength.into());
        }
        let destination = wqe.address_vector().ok_or(Syndrome::LocalOperation)?.qp_number();
        let Core { host, keys, links, .. } = core;
        let link = host.route(destination, links).and_then(|id| links.get_mut(id));
        let (Some(link), Some(hello), false) = (link, self.hello(host, wqe), self.faults.unplugged) else {
            return Ok(());
        };
        let own = if self.config.transport == Transport::Management { 1 } else { self.number };
        let header = Header {
            source: self.config.datagram_source.unwrap_or(own),
            ..self.header(Kind::Datagram, destination, wqe.control(), len)
        };
        let fill = |room: &mut [u8]| {
            let (prefix, data) = room.split_at_mut(size_of::<Hello>());
            prefix.copy_from_slice(hello.as_bytes());
            gather(keys, host, self.accessor(), wqe, 0, data)
        };
        Ok(link.send(header, size_of::<Hello>() + len, fill).ok_or(Stop::NoRoom(link.id))??)
    }

    pub(super) fn take_datagram(&mut self, core: &mut Core<impl Host>, header: &Header, payload: &[u8]) {
        let Ok((hello, data)) = Hello::read_from_prefix(payload) else { return };
        let is_management = self.config.transport == Transport::Management;
        let is_welcome =
            self.config.transport == Transport::Ud && self.attributes.qkey.map(u64::from) == Some(hello.key);
        if !self.is_receiving() || !is_welcome && !is_management {
            return;
        }
        let Some(receive) = self.take_receive(core) else { return };
        let (route_header, flags) = route_header(&hello, data.len());
        let total = ROUTE_HEADER_BYTES + data.len();
        let filled = self
            .faults
            .pass(Stage::Receive)
            .and_then(|()| {
                self.fill_receive(
                    core,
                    receive,
                    total,
                    0,
                    Payload::Bytes(route_header.as_ref().map_or(&[], |bytes| bytes)),
                )
            })
            .and_then(|()| self.fill_receive(core, receive, total, ROUTE_HEADER_BYTES, Payload::Bytes(data)));
        if let Err(syndrome) = filled {
            self.fail_receive(core, receive, syndrome);
            return self.fail(core);
        }
        let has_immediate = header.opcode() == Opcode::SendWithImmediate;
        let cqe = self.arrival_cqe(
            if has_immediate { cqe::Opcode::ReceivedWithImmediate } else { cqe::Opcode::Received },
            receive,
            header,
        );
        let cqe = Cqe {
            source_lid: hello.source_lid.into(),
            flags_and_source: (cqe.flags_and_source.get() | u32::from(flags) << 24).into(),
            immediate: if is_management { DEFAULT_PKEY.into() } else { cqe.immediate },
            len: (total as u32).into(),
            ..cqe
        };
        core.write_cqe(self.config.receive_cq, cqe, &[]);
    }
}

/// The bytes before the payload, if the packet has a route header, and the CQE's byte that describes them: the
/// header's kind in its high half, and the service level or RoCE's packet type in its low half.
fn route_header(hello: &Hello, len: usize) -> (Option<[u8; ROUTE_HEADER_BYTES]>, u8) {
    let mut bytes = [0; ROUTE_HEADER_BYTES];
    let (len, kind) = (len.next_multiple_of(4) + TRANSPORT_BYTES, GidKind::from_code(hello.gid_kind));
    let (next_header, len, flags) = match kind {
        Some(GidKind::RoceV2) if Gid::new(hello.source_gid).to_ip().is_ipv4() => {
            bytes[20..].copy_from_slice(&ipv4_header(hello, UDP_HEADER_BYTES + len));
            return (Some(bytes), 0x22);
        }
        Some(GidKind::RoceV2) => (UDP, UDP_HEADER_BYTES + len, 0x11),
        Some(GidKind::RoceV1) => (INFINIBAND_TRANSPORT, len, 0x10),
        _ if hello.is_global != 0 => (INFINIBAND_TRANSPORT, len, 0x10 | hello.service_level & 0xf),
        _ => return (None, hello.service_level & 0xf),
    };
    let first_word = 6 << 28 | u32::from(hello.traffic_class) << 20 | hello.flow_label & 0xf_ffff;
    bytes[..4].copy_from_slice(&first_word.to_be_bytes());
    bytes[4..6].copy_from_slice(&(len as u16).to_be_bytes());
    bytes[6..8].copy_from_slice(&[next_header, hello.hop_limit]);
    bytes[8..24].copy_from_slice(&hello.source_gid);
    bytes[24..].copy_from_slice(&hello.destination_gid);
    (Some(bytes), flags)
}

fn ipv4_header(hello: &Hello, payload_len: usize) -> [u8; 20] {
    const DO_NOT_FRAGMENT: u8 = 0x40;
    let mut bytes = [0; 20];
    let [high, low] = ((bytes.len() + payload_len) as u16).to_be_bytes();
    bytes[..10].copy_from_slice(&[
        0x45,
        hello.traffic_class,
        high,
        low,
        0,
        0,
        DO_NOT_FRAGMENT,
        0,
        hello.hop_limit,
        UDP,
    ]);
    bytes[12..16].copy_from_slice(&hello.source_gid[12..]);
    bytes[16..].copy_from_slice(&hello.destination_gid[12..]);
    let sum: u32 = bytes.as_chunks().0.iter().map(|word| u32::from(u16::from_be_bytes(*word))).sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    bytes[10..12].copy_from_slice(&(!((folded + (folded >> 16)) as u16)).to_be_bytes());
    bytes
}
