//! What a card reads from every packet's headers, sent once ahead of a connection's first message, and
//! checked against what the responder was told to expect.

use bareverbs_mlx5::wqe::Wqe;
use bareverbs_uverbs::{Gid, GidKind, Mtu, QpState};
use zerocopy::FromBytes;

use super::packet::{Header, Hello, Kind, flag};
use super::qp::Qp;
use super::responder::Conversation;
use super::{Core, Event, Host, LinkId, QpEvent, Transport, Violation};

/// A Q_Key with this bit stands for the sending queue pair's own.
const OWN_QKEY: u32 = 1 << 31;

impl Qp {
    /// `None` if the source GID does not exist.
    pub(super) fn hello(&self, host: &impl Host, wqe: &Wqe<'_>) -> Option<Hello> {
        let path = self.attributes.path.unwrap_or_default();
        let source =
            host.address(wqe.address_vector().map_or(path.gid_index, |vector| vector.gid_index()))?;
        let on_roce = source.kind != GidKind::InfiniBand;
        let common = Hello {
            source_gid: source.gid.octets(),
            source_lid: source.lid,
            gid_kind: source.kind.code(),
            mtu: self.mtu().code(),
            psn: self.attributes.send_psn.unwrap_or(0),
            ..Hello::default()
        };
        let Some(vector) = wqe.address_vector() else {
            let (destination_gid, is_global) =
                (path.gid.unwrap_or_default().octets(), path.gid.is_some().into());
            return Some(Hello {
                destination_gid,
                is_global,
                destination_lid: if on_roce { 0 } else { path.lid },
                ..common
            });
        };
        let key = match (vector.key.get() >> 32) as u32 {
            _ if self.config.transport == Transport::DcInitiator => vector.key.get(),
            qkey if qkey & OWN_QKEY != 0 => self.attributes.qkey.unwrap_or(qkey).into(),
            qkey => qkey.into(),
        };
        Some(Hello {
            key,
            destination_gid: vector.gid,
            destination_lid: if on_roce { 0 } else { vector.lid_or_udp_port.get() },
            is_global: (on_roce || vector.is_global()).into(),
            flow_label: vector.flow_label(),
            service_level: vector.rate_and_service_level & 0xf,
            traffic_class: vector.traffic_class,
            hop_limit: vector.hop_limit,
            ..common
        })
    }

    /// Takes a greeting. One that is not accepted needs no answer: the message behind it gets that.
    pub(super) fn take_hello(
        &mut self,
        core: &mut Core<impl Host>,
        link: LinkId,
        header: &Header,
        payload: &[u8],
    ) {
        let (Ok(hello), true) = (Hello::read_from_bytes(payload), self.is_receiving()) else { return };
        match (self.config.transport, header.has(flag::DYNAMIC), header.has(flag::UNRELIABLE)) {
            (Transport::DcTarget, true, _) if hello.key == self.config.dc_key => {
                self.responder.initiators.entry(header.source).or_default().longest_message = u32::MAX;
            }
            (Transport::DcTarget, true, _) => core.refuse_packet(link, header, Kind::Failed, DC_KEY_REFUSED),
            (Transport::Rc, false, false) | (Transport::Uc, false, true) => {
                self.accept_peer(core, link, header, &hello)
            }
            _ => {}
        }
    }

    fn accept_peer(&mut self, core: &mut Core<impl Host>, link: LinkId, header: &Header, hello: &Hello) {
        let (qp, peer) = (self.number, header.source);
        let mismatch = |attribute, expected: String, used: String| Violation::PeerMismatch {
            qp,
            peer,
            attribute,
            expected,
            used,
        };
        if let Some((attribute, expected, used)) = self.disagreement(&core.host, peer, hello) {
            // The requester repeats its greeting with each retry, and one report is enough.
            if !std::mem::replace(&mut self.responder.has_reported, true) {
                core.host.violation(&mismatch(attribute, expected, used));
            }
            if self.attributes.peer == Some(peer) {
                self.responder.connection.longest_message = 0;
            }
            return;
        }
        // On a card, differing MTUs go unnoticed until a message needs a second packet.
        let mut longest_message = u32::MAX;
        if let Some(theirs) = Mtu::from_code(hello.mtu).filter(|&theirs| theirs != self.mtu()) {
            core.host.violation(&mismatch("MTU", self.mtu().to_string(), theirs.to_string()));
            longest_message = theirs.min(self.mtu()).bytes();
        }
        if self.state == QpState::ReadyToReceive && self.responder.connection.longest_message == 0 {
            core.host.event(Event::Qp(qp, QpEvent::CommunicationEstablished));
        }
        self.responder.connection =
            Conversation { longest_message, refused_attempt: None, ..self.responder.connection };
        // Requests that go back by the same link carry the acknowledgements.
        self.requester.link.get_or_insert(link);
    }

    /// The first attribute on which the two sides disagree, with what this one expects and the other uses.
    fn disagreement(
        &self,
        host: &impl Host,
        peer: u32,
        hello: &Hello,
    ) -> Option<(&'static str, String, String)> {
        let path = self.attributes.path.unwrap_or_default();
        let own = host.address(path.gid_index)?;
        let hex = |number: Option<u32>| format!("{:#x}", number.unwrap_or(0));
        let kind = |code| GidKind::from_code(code).map_or_else(String::new, |kind| kind.to_string());
        let (is_global, has_lids) = (hello.is_global != 0, own.kind == GidKind::InfiniBand);
        let [source_gid, destination_gid] =
            [hello.source_gid, hello.destination_gid].map(|gid| Gid::new(gid).to_string());
        [
            (true, "destination", hex(self.attributes.peer), hex(Some(peer))),
            (
                self.config.transport.is_reliable(),
                "PSN",
                hex(self.attributes.receive_psn),
                hex(Some(hello.psn)),
            ),
            (true, "kind of GID", own.kind.to_string(), kind(hello.gid_kind)),
            (is_global, "destination GID", own.gid.to_string(), destination_gid),
            (
                is_global && path.gid.is_some(),
                "source GID",
                path.gid.unwrap_or_default().to_string(),
                source_gid,
            ),
            (has_lids, "destination LID", own.lid.to_string(), hello.destination_lid.to_string()),
            (has_lids, "source LID", path.lid.to_string(), hello.source_lid.to_string()),
        ]
        .into_iter()
        .find(|(applies, _, expected, used)| *applies && expected != used)
        .map(|(_, attribute, expected, used)| (attribute, expected, used))
    }
}

const DC_KEY_REFUSED: u8 = bareverbs_mlx5::cqe::Syndrome::RemoteAccess.code();
