//! One id: a listener or one end of a connection, and its handshake.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bareverbs_uverbs::abi::verbs::{access, qp_mask};
use bareverbs_uverbs::cm::Address;
use bareverbs_uverbs::cm::abi::{self, ConnParam, event, reject_reason};
use bareverbs_uverbs::{Gid, Mtu, QpState};
use nix::errno::Errno;
use nix::sys::socket::Shutdown;

use super::socket::{Message, Socket, Step, random};

const PORT: u8 = 1;
const LINK_LOCAL: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1);
const PSN_MASK: u32 = 0xff_ffff;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Idle,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    RequestSent,
    ReplyReceived,
    /// A client has reached this listener, and its request has yet to be read.
    Knocking {
        listener: u32,
    },
    RequestReceived,
    ReplySent,
    Established,
    Disconnecting,
    Closed,
}

/// An event, before it is addressed.
pub(super) struct Notice {
    pub(super) event: u32,
    pub(super) status: i32,
    pub(super) param: ConnParam,
}

/// What a command leads to.
pub(super) type Outcome = io::Result<Option<Notice>>;

fn notice(event: u32, status: i32) -> Option<Notice> {
    Some(Notice { event, status, param: ConnParam::default() })
}

#[derive(Debug)]
pub(super) struct End {
    pub(super) uid: u64,
    pub(super) state: State,
    pub(super) socket: Option<Socket>,
    pub(super) type_of_service: u8,
    /// Whether its file's epoll set holds the socket.
    pub(super) is_watched: bool,
    mtu: Mtu,
    local: Option<SocketAddr>,
    peer: Option<SocketAddr>,
    psn: u32,
    /// The peer's request or reply.
    heard: Message,
}

impl End {
    pub(super) fn new(uid: u64, mtu: Mtu) -> Self {
        Self {
            uid,
            state: State::Idle,
            socket: None,
            type_of_service: 0,
            is_watched: false,
            mtu,
            local: None,
            peer: None,
            psn: random() & PSN_MASK,
            heard: Message::default(),
        }
    }

    /// The end for the next client of this listener, whose number is `listener`.
    pub(super) fn take_client(&self, listener: u32) -> io::Result<Option<Self>> {
        Ok(self.socket_in(&[State::Listening])?.accept()?.map(|socket| Self {
            state: State::Knocking { listener },
            socket: Some(socket),
            local: self.local,
            ..Self::new(0, self.mtu)
        }))
    }

    /// Whether its socket can have something to say.
    pub(super) fn expects_traffic(&self) -> bool {
        use State::*;
        !matches!(self.state, Idle | Bound | AddressResolved | RouteResolved | Closed)
    }

    pub(super) fn bind(&mut self, mut address: SocketAddr) -> io::Result<()> {
        self.require(&[State::Idle])?;
        if !is_this_host(address.ip()) {
            return Err(Errno::EADDRNOTAVAIL.into());
        }
        let (socket, port) = Socket::bind(address.port())?;
        address.set_port(port);
        (self.socket, self.local, self.state) = (Some(socket), Some(address), State::Bound);
        Ok(())
    }

    pub(super) fn listen(&mut self) -> Outcome {
        self.socket_in(&[State::Bound])?.listen()?;
        self.state = State::Listening;
        Ok(None)
    }

    pub(super) fn resolve_address(
        &mut self,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        is_port_down: bool,
    ) -> Outcome {
        self.require(&[State::Idle, State::Bound])?;
        if is_port_down || !is_this_host(peer.ip()) {
            return Ok(notice(event::ADDR_ERROR, -libc::EHOSTUNREACH));
        }
        if self.state == State::Idle {
            self.bind(source.unwrap_or((peer.ip(), 0).into()))?;
        }
        (self.peer, self.state) = (Some(peer), State::AddressResolved);
        Ok(notice(event::ADDR_RESOLVED, 0))
    }

    pub(super) fn resolve_route(&mut self) -> Outcome {
        self.require(&[State::AddressResolved])?;
        self.state = State::RouteResolved;
        Ok(notice(event::ROUTE_RESOLVED, 0))
    }

    pub(super) fn connect(&mut self, offer: ConnParam) -> Outcome {
        let socket = self.socket_in(&[State::RouteResolved])?;
        let request = self.message(Step::Request, offer, abi::CONNECT_DATA_BYTES)?;
        let port = self.peer.map_or(0, |peer| peer.port());
        match socket.connect(port).and_then(|()| socket.send(&request)) {
            Ok(()) => {
                self.state = State::RequestSent;
                Ok(None)
            }
            Err(errno) => {
                self.close();
                let is_busy = errno == Errno::EAGAIN;
                let reason =
                    if is_busy { reject_reason::NO_RESOURCES } else { reject_reason::INVALID_SERVICE_ID };
                Ok(notice(event::REJECTED, reason))
            }
        }
    }

    pub(super) fn accept(&mut self, uid: u64, offer: ConnParam) -> Outcome {
        self.require(&[State::RequestReceived])?;
        self.send(&self.message(Step::Reply, offer, abi::ACCEPT_DATA_BYTES)?)?;
        (self.uid, self.state) = (uid, State::ReplySent);
        Ok(None)
    }

    pub(super) fn confirm(&mut self) -> Outcome {
        self.require(&[State::ReplyReceived])?;
        self.send(&self.message(Step::Ready, ConnParam::default(), 0)?)?;
        self.state = State::Established;
        Ok(None)
    }

    pub(super) fn reject(&mut self, data: &[u8]) -> Outcome {
        self.require(&[State::RequestReceived, State::ReplyReceived])?;
        self.turn_down(reject_reason::CONSUMER_DEFINED, data).map(|()| None)
    }

    pub(super) fn disconnect(&mut self) -> Outcome {
        use State::*;
        if !matches!(self.state, Disconnecting | Closed) {
            self.socket_in(&[ReplySent, Established])?.shut_down(Shutdown::Write);
            self.state = Disconnecting;
        }
        Ok(None)
    }

    /// Tells the peer what the kernel would when an id is destroyed.
    pub(super) fn leave(&mut self) {
        if self.state == State::RequestReceived {
            let _ = self.turn_down(reject_reason::CONSUMER_DEFINED, &[]);
        }
        self.close();
    }

    /// Ends an id whose device has been removed.
    pub(super) fn lose_device(&mut self) -> Outcome {
        let was_on_device = !matches!(self.state, State::Idle | State::Closed);
        self.close();
        Ok(notice(event::DEVICE_REMOVAL, 0).filter(|_| was_on_device))
    }

    /// Reads one message, or the end of the stream.
    pub(super) fn attend(&mut self) -> Option<Notice> {
        let message = match self.socket.as_ref()?.receive() {
            Err(Errno::EAGAIN | Errno::EINTR) => return None,
            received => received.unwrap_or_default(),
        };
        let before = self.state;
        match (before, Step::from_code(message.step)) {
            (State::Knocking { .. }, Some(Step::Request)) => return self.consider(message),
            (State::RequestSent, Some(Step::Reply)) => {
                self.state = State::ReplyReceived;
                return self.hear(message, event::CONNECT_RESPONSE, abi::ACCEPT_DATA_BYTES);
            }
            (State::ReplySent, Some(Step::Ready)) => {
                self.state = State::Established;
                return notice(event::ESTABLISHED, 0);
            }
            (State::Disconnecting, Some(Step::Ready)) => return None,
            _ => self.close(),
        }
        match before {
            State::Established | State::Disconnecting => notice(event::DISCONNECTED, 0),
            _ if message.step == Step::Reject.code() => {
                self.hear(message, event::REJECTED, abi::REJECT_DATA_BYTES)
            }
            State::RequestSent => notice(event::REJECTED, reject_reason::INVALID_SERVICE_ID),
            _ => notice(event::REJECTED, reject_reason::TIMEOUT),
        }
    }

    /// One socket stands for a port on every address, so the address is checked here.
    fn consider(&mut self, request: Message) -> Option<Notice> {
        let [from, to] =
            [request.from, request.to].map(|address| Address::decode(&address).map(Address::to_socket_addr));
        let bound = self.local?.ip();
        let takes_all = bound.is_loopback() || bound.is_unspecified();
        if from.is_none() || !to.is_some_and(|to| takes_all || to.ip() == bound) {
            let _ = self.turn_down(reject_reason::INVALID_SERVICE_ID, &[]);
            return None;
        }
        (self.local, self.peer, self.state) = (to, from, State::RequestReceived);
        self.type_of_service = request.type_of_service;
        self.hear(request, event::CONNECT_REQUEST, abi::CONNECT_DATA_BYTES)
    }

    fn hear(&mut self, message: Message, event: u32, padded_len: usize) -> Option<Notice> {
        self.heard = message;
        self.mtu = Mtu::from_code(message.mtu).map_or(self.mtu, |theirs| theirs.min(self.mtu));
        let param = ConnParam {
            private_data_len: padded_len as u8,
            responder_resources: message.offer.initiator_depth,
            initiator_depth: message.offer.responder_resources,
            ..message.offer
        };
        Some(Notice { event, status: message.reason.into(), param })
    }

    pub(super) fn addresses(&self, guid: u64) -> abi::QueryAddrResponse {
        let [(src_addr, src_size), (dst_addr, dst_size)] = [self.local, self.peer].map(encode);
        let (node_guid, pkey) = (guid.to_be(), u16::MAX);
        abi::QueryAddrResponse {
            node_guid,
            port_num: PORT,
            pkey,
            src_size,
            dst_size,
            src_addr,
            dst_addr,
            ..Default::default()
        }
    }

    pub(super) fn qp_attributes(&self, qp_state: u32) -> io::Result<abi::QpAttr> {
        self.require(&[State::RequestReceived, State::ReplySent, State::ReplyReceived, State::Established])?;
        let Message { psn, offer, .. } = self.heard;
        let common = abi::QpAttr { qp_state, ..Default::default() };
        let (mask, attributes) = match qp_state.try_into().ok().and_then(QpState::from_code) {
            Some(QpState::Init) => {
                let qp_access_flags = access::REMOTE_WRITE | access::REMOTE_READ | access::REMOTE_ATOMIC;
                let mask = qp_mask::ACCESS_FLAGS | qp_mask::PKEY_INDEX | qp_mask::PORT;
                (mask, abi::QpAttr { qp_access_flags, port_num: PORT, ..common })
            }
            Some(QpState::ReadyToReceive) => (
                qp_mask::AV
                    | qp_mask::PATH_MTU
                    | qp_mask::DEST_QPN
                    | qp_mask::RQ_PSN
                    | qp_mask::MAX_DEST_RD_ATOMIC
                    | qp_mask::MIN_RNR_TIMER,
                abi::QpAttr {
                    ah_attr: self.path()?,
                    path_mtu: self.mtu.code().into(),
                    dest_qp_num: offer.qp_num,
                    rq_psn: self.psn,
                    max_dest_rd_atomic: offer.initiator_depth,
                    ..common
                },
            ),
            Some(QpState::ReadyToSend) => (
                qp_mask::SQ_PSN | qp_mask::RETRY_CNT | qp_mask::RNR_RETRY | qp_mask::MAX_QP_RD_ATOMIC,
                abi::QpAttr {
                    sq_psn: psn & PSN_MASK,
                    retry_cnt: offer.retry_count,
                    rnr_retry: offer.rnr_retry_count,
                    max_rd_atomic: offer.responder_resources,
                    ..common
                },
            ),
            _ => return Err(Errno::EINVAL.into()),
        };
        Ok(abi::QpAttr { qp_attr_mask: mask | qp_mask::STATE, ..attributes })
    }

    fn path(&self) -> io::Result<abi::AhAttr> {
        let (local, peer) = self.local.zip(self.peer).ok_or(Errno::EINVAL)?;
        let grh = abi::GlobalRoute {
            dgid: gid_for(peer.ip()).1.octets(),
            sgid_index: gid_for(local.ip()).0,
            hop_limit: 64,
            traffic_class: self.type_of_service,
            ..Default::default()
        };
        Ok(abi::AhAttr { grh, is_global: 1, port_num: PORT, ..Default::default() })
    }

    fn message(&self, step: Step, offer: ConnParam, limit: usize) -> io::Result<Message> {
        if offer.data().len() > limit {
            return Err(Errno::EINVAL.into());
        }
        Ok(Message {
            step: step.code(),
            mtu: self.mtu.code(),
            type_of_service: self.type_of_service,
            reason: 0,
            psn: self.psn,
            offer: ConnParam { private_data: abi::Bytes::padded(offer.data()), ..offer },
            from: encode(self.local).0,
            to: encode(self.peer).0,
        })
    }

    fn turn_down(&mut self, reason: i32, data: &[u8]) -> io::Result<()> {
        let (private_data, private_data_len) = (abi::Bytes::padded(data), data.len() as u8);
        let offer = ConnParam { private_data, private_data_len, ..Default::default() };
        self.send(&Message {
            reason: reason as u8,
            ..self.message(Step::Reject, offer, abi::REJECT_DATA_BYTES)?
        })?;
        self.close();
        Ok(())
    }

    /// Fails as the kernel does for an id whose peer has left.
    fn send(&mut self, message: &Message) -> io::Result<()> {
        self.socket.as_ref().ok_or(Errno::EINVAL)?.send(message).map_err(|_| {
            self.close();
            Errno::EINVAL.into()
        })
    }

    fn close(&mut self) {
        self.socket.iter().for_each(|socket| socket.shut_down(Shutdown::Both));
        self.state = State::Closed;
    }

    fn require(&self, states: &[State]) -> io::Result<()> {
        if states.contains(&self.state) { Ok(()) } else { Err(Errno::EINVAL.into()) }
    }

    fn socket_in(&self, states: &[State]) -> io::Result<&Socket> {
        self.require(states)?;
        Ok(self.socket.as_ref().ok_or(Errno::EINVAL)?)
    }
}

fn encode(address: Option<SocketAddr>) -> (abi::Bytes<128>, u16) {
    address.map(|address| Address::Ip(address).encode()).unwrap_or_default()
}

/// The slot and the address of the RoCE v2 GID that stands for one of this host's addresses.
fn gid_for(address: IpAddr) -> (u8, Gid) {
    match address {
        IpAddr::V6(LINK_LOCAL) => (1, address.into()),
        IpAddr::V4(_) => (2, IpAddr::from(Ipv4Addr::LOCALHOST).into()),
        IpAddr::V6(_) => (3, IpAddr::from(Ipv6Addr::LOCALHOST).into()),
    }
}

fn is_this_host(address: IpAddr) -> bool {
    let of_an_interface = || {
        nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|interface| interface.address).any(
            |own| {
                own.as_sockaddr_in().is_some_and(|own| address == own.ip())
                    || own.as_sockaddr_in6().is_some_and(|own| address == own.ip())
            },
        )
    };
    address.is_loopback() || address.is_unspecified() || address == LINK_LOCAL || of_an_interface()
}
