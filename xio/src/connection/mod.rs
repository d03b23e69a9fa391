//! A connection: two reliable, ordered lanes of messages each way, over one link after another.
//!
//! Every message stays with its sender until the peer has acknowledged its delivery. After a break the two sides
//! exchange their counts of deliveries and send the rest again, so nothing is lost and nothing comes twice.

mod calls;
mod ledger;
mod lifecycle;
mod outbox;
mod receive;
mod submit;
mod transmit;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use calls::Calls;
pub(crate) use ledger::{Agenda, Ledger};
pub(crate) use lifecycle::{Due, Farewell};
use outbox::Outbox;
use receive::Inbox;

use crate::link::LinkKey;
use crate::session::Membership;
use crate::wire::{Token, Volume};
use crate::{MAX_MESSAGE_BYTES, Session, SessionOptions};

/// Names a connection within its [`Context`](crate::Context). It never comes to name another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub(crate) slotmap::DefaultKey);

/// Where a connection stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConnectionState {
    /// It is being set up, and queues what is sent.
    Connecting,
    /// It is up.
    Connected,
    /// It has lost its link, and queues what is sent.
    Reconnecting,
    /// It finishes what it has, and takes only responses.
    Closing,
}

/// A snapshot of a connection.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ConnectionInfo {
    /// Where it stands.
    pub state: ConnectionState,
    /// The session that it belongs to.
    pub session: Session,
    /// Whether it was that session's first.
    pub is_leading: bool,
    /// This side's address, once it has been connected.
    pub local_addr: Option<SocketAddr>,
    /// The peer's address.
    pub peer_addr: SocketAddr,
    /// The traffic class of its path, once it has been connected.
    pub traffic_class: Option<u8>,
    /// Requests, one-way messages and direct transfers that have not finished.
    pub unfinished_messages: u64,
    /// Their headers and data, in bytes.
    pub unfinished_bytes: u64,
    /// Received messages that the application has not dropped.
    pub held_messages: u64,
    /// Their headers and data, in bytes.
    pub held_bytes: u64,
    /// Responses and receipts that this side owes, or that the peer has not acknowledged.
    pub replies_owed: u64,
    /// The [number of yours](crate::Context::set_tag).
    pub tag: u64,
}

enum State {
    Opening {
        redirects: u8,
    },
    Up {
        probes: u32,
        last_probe: Instant,
    },
    /// A client dials at `retry_at`, which is `None` during an attempt, and on a server.
    Broken {
        cause: crate::Error,
        give_up_at: Instant,
        retry_at: Option<Instant>,
        delay: Duration,
    },
}

struct Closing {
    deadline: Instant,
    finish_sent: bool,
    finish_received: bool,
}

/// What concerns only the present link, and is waiting for a frame.
#[derive(Default)]
struct Control {
    ping: bool,
    pong: bool,
    /// Send the acknowledgements and the window without waiting for them to pile up.
    ack: bool,
    window: bool,
    cancels: VecDeque<u64>,
}

pub(crate) struct Connection {
    pub(crate) ledger: Rc<Ledger>,
    pub(crate) membership: Membership,
    pub(crate) options: SessionOptions,
    pub(crate) link: Option<LinkKey>,
    pub(crate) local_addr: Option<SocketAddr>,
    pub(crate) peer_addr: SocketAddr,
    traffic_class: Option<u8>,
    pub(crate) tag: u64,
    /// Set once it has been up.
    pub(crate) token: Option<Token>,
    /// Counts a client's attempts, so that a late hello cannot displace a newer link.
    pub(crate) epoch: u64,
    state: State,
    closing: Option<Closing>,
    /// How long it survives without a link.
    patience: Duration,
    last_heard: Instant,

    window: Volume,
    half_window: Volume,
    peer_window: Volume,
    peer_max_message_bytes: usize,
    calls: Calls,
    outboxes: [Outbox; 2],
    inboxes: [Inbox; 2],
    control: Control,
    /// Replies that messages which have gone out will bring.
    replies_awaited: u64,
    /// Replies that delivered messages call for, until the peer has acknowledged them.
    replies_owed: u64,
    /// Each delivered request may be cancelled once, which bounds the events that a peer can cause.
    cancels_allowed: u64,
    /// Reads of announced messages, and their bytes.
    reading: Volume,
    /// Whether it is listed for acknowledging when the loop is idle.
    owes_lazy_ack: bool,
}

impl Connection {
    pub(crate) fn new(ledger: Rc<Ledger>, membership: Membership, peer_addr: SocketAddr) -> Self {
        let options = membership.session.options().clone();
        let window = Volume { messages: options.receive_messages.into(), bytes: options.receive_bytes };
        Self {
            ledger,
            membership,
            link: None,
            local_addr: None,
            peer_addr,
            traffic_class: None,
            tag: 0,
            token: None,
            epoch: 0,
            state: State::Opening { redirects: 0 },
            closing: None,
            patience: Duration::ZERO,
            last_heard: Instant::now(),
            window,
            half_window: window.half(),
            peer_window: Volume::default(),
            peer_max_message_bytes: MAX_MESSAGE_BYTES,
            calls: Calls::new(options.initial_serial),
            outboxes: Default::default(),
            inboxes: Default::default(),
            control: Control::default(),
            replies_awaited: 0,
            replies_owed: 0,
            cancels_allowed: 0,
            reading: Volume::default(),
            owes_lazy_ack: false,
            options,
        }
    }

    #[inline]
    pub(crate) fn id(&self) -> ConnectionId {
        self.ledger.id
    }

    #[inline]
    fn is_up(&self) -> bool {
        matches!(self.state, State::Up { .. })
    }

    /// Its link, if that carries messages.
    #[inline]
    pub(crate) fn live_link(&self) -> Option<LinkKey> {
        self.link.filter(|_| self.is_up())
    }

    pub(crate) fn info(&self) -> ConnectionInfo {
        let held = crate::wire::Lane::BOTH
            .map(|lane| self.inboxes[lane].delivered.since(self.ledger.released(lane)));
        ConnectionInfo {
            state: match self.state {
                _ if self.closing.is_some() => ConnectionState::Closing,
                State::Opening { .. } => ConnectionState::Connecting,
                State::Up { .. } => ConnectionState::Connected,
                State::Broken { .. } => ConnectionState::Reconnecting,
            },
            session: self.membership.session.clone(),
            is_leading: self.membership.is_leading,
            local_addr: self.local_addr,
            peer_addr: self.peer_addr,
            traffic_class: self.traffic_class,
            unfinished_messages: self.calls.unfinished().messages,
            unfinished_bytes: self.calls.unfinished().bytes,
            held_messages: held[0].messages + held[1].messages,
            held_bytes: held[0].bytes + held[1].bytes,
            replies_owed: self.replies_owed,
            tag: self.tag,
        }
    }
}
