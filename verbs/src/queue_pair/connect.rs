//! Moving a queue pair through its states to a connection, and reading them back.

mod negotiated;

use std::time::Duration;

use bareverbs_uverbs::abi::verbs::{ModifyQp, QpDestination, qp_mask};

use super::{MAX_24_BITS, random, random_psn, timers};
use crate::{
    Access, ConnectOptions, Device, Endpoint, Error, ErrorKind, Gid, GidEntry, GidKind, LinkLayer, Mtu,
    QpOptions, QpState, QueuePair, Result, Transport, lock,
};

/// The RNR retry count that means for ever.
const FOR_EVER: u8 = 7;
/// Larger Q_Keys are privileged, and in a request they stand for the sender's own.
pub(super) const MAX_QKEY: u64 = (1 << 31) - 1;

/// This side of a connection, with every default filled in.
pub(super) struct LocalEnd {
    pub(super) port: u8,
    link_layer: LinkLayer,
    needs_global_route: bool,
    lid: u16,
    pub(super) gid: GidEntry,
    pub(super) mtu: Mtu,
    psn: u32,
    psn_is_fixed: bool,
    responder_depth: u8,
    pkey_index: u16,
    access: Access,
    transport: Transport,
    /// The Q_Key, or the DC key.
    pub(super) key: u64,
}

impl LocalEnd {
    pub(super) fn choose(device: &Device, options: &QpOptions) -> Result<Self> {
        let port = options.port.map_or_else(|| device.default_port(), |number| device.port(number))?;
        if !port.is_usable() {
            return Err(device.no_usable_port(&[port]));
        }
        let gid = match options.gid_index {
            Some(index) => port.gids.iter().find(|entry| entry.index == index),
            None => port.default_gid(),
        };
        let Some(&gid) = gid else {
            let used: Vec<_> = port.gids.iter().map(|entry| entry.index).collect();
            let wanted = options.gid_index.map_or_else(String::new, |index| format!(" at index {index}"));
            let message = format!("port {} has no GID{wanted}; the indices in use are {used:?}", port.number);
            return Err(Error::new(ErrorKind::NotFound, message));
        };
        let (mtu, psn) = (options.mtu.unwrap_or(port.mtu), options.psn.unwrap_or_else(random_psn));
        let responder_depth = options.responder_depth.unwrap_or(device.limits().read_depth);
        Error::check_limit("the MTU", mtu.bytes(), port.mtu.bytes())?;
        Error::check_limit("the PSN", psn, MAX_24_BITS)?;
        Error::check_limit("the responder depth", responder_depth, device.limits().read_depth)?;
        let largest_key = if options.transport == Transport::Ud { MAX_QKEY } else { u64::MAX };
        let key = options.key.unwrap_or_else(|| random() & largest_key);
        Error::check_limit("the Q_Key", key, largest_key)?;
        Ok(Self {
            port: port.number,
            link_layer: port.link_layer,
            needs_global_route: port.needs_global_route,
            lid: if port.link_layer == LinkLayer::InfiniBand { port.lid } else { 0 },
            gid,
            mtu,
            psn,
            psn_is_fixed: options.psn.is_some(),
            responder_depth,
            pkey_index: options.pkey_index,
            access: options.access,
            transport: options.transport,
            key,
        })
    }

    /// What a peer must know of the queue pair with this number.
    pub(super) fn endpoint(&self, number: u32) -> Endpoint {
        let Self { psn, lid, gid, mtu, responder_depth, transport, .. } = *self;
        Endpoint {
            gid_kind: Some(gid.kind),
            needs_global_route: self.needs_global_route && self.link_layer == LinkLayer::InfiniBand,
            mtu,
            responder_depth,
            transport,
            ..Endpoint::new(number, psn, lid, gid.gid)
        }
    }

    /// The attributes of the move from RESET to INIT. A DC initiator has neither rights nor a key.
    pub(super) fn initial_attributes(&self, device: &Device, has_rights: bool) -> ModifyQp {
        let mut change = ModifyQp {
            attr_mask: qp_mask::STATE | qp_mask::PKEY_INDEX | qp_mask::PORT,
            qp_state: QpState::Init.code(),
            pkey_index: self.pkey_index,
            port_num: self.port,
            ..Default::default()
        };
        if has_rights {
            change.attr_mask |= qp_mask::ACCESS_FLAGS;
            change.qp_access_flags = self.rights(device, self.access);
        } else if self.transport == Transport::Ud {
            change.attr_mask |= qp_mask::QKEY;
            change.qkey = self.key as u32;
        }
        change
    }

    /// The kernel refuses the atomic right on a device without atomics.
    fn rights(&self, device: &Device, access: Access) -> u32 {
        let possible = match (self.transport.is_reliable(), device.limits().atomics) {
            (true, true) => Access::all(),
            (true, false) => Access::READ | Access::WRITE,
            (false, _) => Access::WRITE,
        };
        (access & possible).bits()
    }

    /// Packets of the last connection that are still on their way must not fit the next.
    pub(super) fn renew_psn(&mut self) {
        if !self.psn_is_fixed {
            self.psn = random_psn();
        }
    }

    pub(super) fn path_to(&self, peer: &Endpoint, options: &ConnectOptions) -> Result<QpDestination> {
        Error::check_limit("the service level", options.service_level, 15u8)?;
        Error::check_limit("the flow label", options.flow_label, 0xf_ffffu32)?;
        let (ours, has_gid) = (&self.gid, peer.gid != Gid::default());
        let other_subnet = has_gid && peer.gid.octets()[..8] != ours.gid.octets()[..8];
        let is_global =
            self.needs_global_route || peer.needs_global_route || options.global_route || other_subnet;
        let other_family = ours.gid.to_ip().is_ipv4() != peer.gid.to_ip().is_ipv4();
        let problem = match peer.gid_kind {
            Some(kind) if kind != ours.kind => format!("the peer's GID is {kind}, and ours is {}", ours.kind),
            _ if is_global && !has_gid => {
                "the peer's endpoint has no GID, and this path needs one".to_owned()
            }
            _ if self.link_layer == LinkLayer::InfiniBand && peer.lid == 0 => {
                "the peer's endpoint has no LID, and InfiniBand needs one".to_owned()
            }
            _ if ours.kind == GidKind::RoceV2 && other_family => {
                format!(
                    "only one of the peer's GID, {}, and ours, {}, is IPv4",
                    peer.gid.to_ip(),
                    ours.gid.to_ip()
                )
            }
            _ => {
                let local = QpDestination {
                    dlid: peer.lid,
                    sl: options.service_level,
                    src_path_bits: options.source_path_bits,
                    port_num: self.port,
                    ..Default::default()
                };
                let global = QpDestination {
                    is_global: 1,
                    dgid: peer.gid.octets(),
                    sgid_index: ours.index,
                    flow_label: options.flow_label,
                    hop_limit: options.hop_limit,
                    traffic_class: options.traffic_class,
                    ..local
                };
                return Ok(if is_global { global } else { local });
            }
        };
        Err(Error::invalid(problem).advice("check which port and GID index each side uses"))
    }
}

/// A queue pair's attributes, as the device reports them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each field is the option of the same name")]
pub struct QpAttributes {
    pub state: QpState,
    pub access: Access,
    pub port: u8,
    pub pkey_index: u16,
    pub gid_index: u8,
    /// The MTU that the two sides have settled on.
    pub mtu: Option<Mtu>,
    pub peer_qp_number: u32,
    pub peer_lid: u16,
    pub peer_gid: Gid,
    pub send_psn: u32,
    pub receive_psn: u32,
    pub traffic_class: u8,
    pub service_level: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
    pub ack_timeout: Duration,
    pub retries: u8,
    pub rnr_delay: Duration,
    pub rnr_retries: Option<u8>,
    pub read_depth: u8,
    pub responder_depth: u8,
}

impl QueuePair {
    /// What the peer must know to connect to this queue pair.
    pub fn endpoint(&self) -> Endpoint {
        self.local.endpoint(self.number())
    }

    /// Connects to `peer`, which must connect to this queue pair's [endpoint](Self::endpoint) in turn.
    ///
    /// Nothing is sent. A request that is posted before the peer has connected is retried, for about half a
    /// second with the default settings.
    pub fn connect(&mut self, peer: &Endpoint) -> Result<()> {
        self.connect_with(peer, &ConnectOptions::new())
    }

    /// As [`connect`](Self::connect), with other than the default path and retry settings.
    pub fn connect_with(&mut self, peer: &Endpoint, options: &ConnectOptions) -> Result<()> {
        self.try_connect(peer, options)
            .map_err(|error| self.named(error.context(format_args!("cannot connect to {peer}"))))
    }

    fn try_connect(&mut self, peer: &Endpoint, options: &ConnectOptions) -> Result<()> {
        let most_reads = peer.responder_depth.min(self.device.limits().read_depth);
        let read_depth = options.read_depth.unwrap_or(most_reads);
        Error::check_limit("the peer's queue pair number", peer.qp_number, MAX_24_BITS)?;
        Error::check_limit("the peer's PSN", peer.psn, MAX_24_BITS)?;
        Error::check_limit("the read depth", read_depth, most_reads)?;
        let sending = self.sending_attributes(options, read_depth)?;
        if peer.transport != self.transport() {
            return Err(Error::invalid(format_args!(
                "the peer's transport is {}, and ours is {}",
                peer.transport,
                self.transport()
            )));
        }
        let dest = self.local.path_to(peer, options)?;
        match self.state {
            QpState::Reset => self.initialise()?,
            QpState::Init => {}
            state => return Err(Error::invalid(format_args!("it is in state {state}; reset it first"))),
        }

        let receiving = ModifyQp {
            attr_mask: qp_mask::AV
                | qp_mask::PATH_MTU
                | qp_mask::DEST_QPN
                | qp_mask::RQ_PSN
                | self.if_reliable(qp_mask::MAX_DEST_RD_ATOMIC | qp_mask::MIN_RNR_TIMER),
            dest,
            path_mtu: self.local.mtu.min(peer.mtu).code(),
            dest_qp_num: peer.qp_number,
            rq_psn: peer.psn,
            max_dest_rd_atomic: self.local.responder_depth,
            min_rnr_timer: timers::code_for(options.rnr_delay, timers::rnr_delay),
            ..Default::default()
        };
        self.enter(QpState::ReadyToReceive, receiving).map_err(|error| match error.errno() {
            Some(libc::ETIMEDOUT | libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ENODATA | libc::ENODEV) => {
                error.advice(format_args!(
                    "the kernel found no way to that address from {} (GID index {}); check that ping does",
                    self.local.gid.gid.to_ip(),
                    self.local.gid.index
                ))
            }
            _ => error,
        })?;
        *lock(&self.owner().peer) = Some(*peer);
        self.enter(QpState::ReadyToSend, sending)
    }

    /// Moves a UD queue pair or a DC initiator, which have no peer, from INIT to RTS.
    pub(super) fn activate(&mut self, options: &ConnectOptions) -> Result<()> {
        let most_reads = self.device.limits().read_depth;
        let read_depth = options.read_depth.unwrap_or(most_reads);
        Error::check_limit("the read depth", read_depth, most_reads)?;
        let mut sending = self.sending_attributes(options, read_depth)?;
        let receiving = ModifyQp {
            attr_mask: self.if_reliable(qp_mask::AV | qp_mask::PATH_MTU),
            // Of this path the device takes the port and the source address.
            dest: self.local.path_to(&self.endpoint(), options)?,
            path_mtu: self.local.mtu.code(),
            ..Default::default()
        };
        if self.state == QpState::Reset {
            self.initialise()?;
        }
        self.enter(QpState::ReadyToReceive, receiving)?;
        // DC has limits of its own for reads in flight, which the kernel enforces and does not report.
        let may_lower = self.transport() == Transport::Dc && options.read_depth.is_none();
        loop {
            match self.enter(QpState::ReadyToSend, sending) {
                Err(error)
                    if may_lower && sending.max_rd_atomic > 1 && error.errno() == Some(libc::EINVAL) =>
                {
                    sending.max_rd_atomic /= 2;
                }
                entered => return entered,
            }
        }
    }

    fn if_reliable(&self, attributes: u32) -> u32 {
        if self.transport().is_reliable() { attributes } else { 0 }
    }

    fn sending_attributes(&self, options: &ConnectOptions, read_depth: u8) -> Result<ModifyQp> {
        Error::check_limit("the number of retries", options.retries, 7u8)?;
        Error::check_limit("the number of RNR retries", options.rnr_retries.unwrap_or(0), FOR_EVER - 1)?;
        Ok(ModifyQp {
            attr_mask: qp_mask::SQ_PSN
                | self.if_reliable(
                    qp_mask::TIMEOUT | qp_mask::RETRY_CNT | qp_mask::RNR_RETRY | qp_mask::MAX_QP_RD_ATOMIC,
                ),
            sq_psn: self.local.psn,
            timeout: timers::code_for(options.ack_timeout, timers::ack_timeout),
            retry_cnt: options.retries,
            rnr_retry: options.rnr_retries.unwrap_or(FOR_EVER),
            max_rd_atomic: read_depth,
            ..Default::default()
        })
    }

    /// Changes what the peer may do. The queue pair is connected, or has not been yet.
    pub fn set_access(&mut self, access: Access) -> Result<()> {
        let change = ModifyQp {
            attr_mask: qp_mask::ACCESS_FLAGS,
            qp_access_flags: self.local.rights(&self.device, access),
            ..Default::default()
        };
        self.enter(self.state, change).map_err(|error| self.named(error))?;
        self.local.access = access;
        Ok(())
    }

    /// Asks the device for the queue pair's state and attributes.
    pub fn query(&self) -> Result<QpAttributes> {
        let found = self.device.uverbs().query_qp(self.rings.object()).map_err(|cause| self.named(cause))?;
        Ok(QpAttributes {
            state: QpState::from_code(found.qp_state).unwrap_or(QpState::Error),
            access: Access::from_bits_truncate(found.qp_access_flags),
            port: found.port_num,
            pkey_index: found.pkey_index,
            gid_index: found.dest.sgid_index,
            mtu: Mtu::from_code(found.path_mtu),
            peer_qp_number: found.dest_qp_num,
            peer_lid: found.dest.dlid,
            peer_gid: Gid::new(found.dest.dgid),
            send_psn: found.sq_psn,
            receive_psn: found.rq_psn,
            traffic_class: found.dest.traffic_class,
            service_level: found.dest.sl,
            flow_label: found.dest.flow_label,
            hop_limit: found.dest.hop_limit,
            ack_timeout: timers::ack_timeout(found.timeout),
            retries: found.retry_cnt,
            rnr_delay: timers::rnr_delay(found.min_rnr_timer),
            rnr_retries: Some(found.rnr_retry).filter(|&count| count != FOR_EVER),
            read_depth: found.max_rd_atomic,
            responder_depth: found.max_dest_rd_atomic,
        })
    }

    /// Moves from RESET to INIT, where receives can be posted.
    pub(super) fn initialise(&mut self) -> Result<()> {
        let is_connected = matches!(self.transport(), Transport::Rc | Transport::Uc);
        self.enter(QpState::Init, self.local.initial_attributes(&self.device, is_connected))
    }

    fn enter(&mut self, state: QpState, change: ModifyQp) -> Result<()> {
        let change =
            ModifyQp { attr_mask: change.attr_mask | qp_mask::STATE, qp_state: state.code(), ..change };
        let moved = self.device.uverbs().modify_qp(self.rings.object(), &change);
        moved.map_err(|cause| Error::from(cause).context(format_args!("{} to {state}", self.state)))?;
        self.state = state;
        Ok(())
    }
}
