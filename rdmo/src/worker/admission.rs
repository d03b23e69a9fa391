//! Who may connect, and what a new connection is given.

use bareverbs::Access;

use super::Worker;
use super::client::{Client, not_admitted};
use super::executor::Executor;
use super::peer::{Peer, Tag};
use super::transfers::Transfers;
use crate::cm::{self, Incoming};
use crate::error::error;
use crate::link::{Link, REPLY_WINDOW, Shape};
use crate::wire::handshake::{Claim, Hello, Welcome};
use crate::{ErrorKind, Result};

/// One less than a power of two, since a ring holds one entry more. Queues are added as peers come.
const CQ_CAPACITY: u32 = 2047;

/// Its send queue also carries the writes and reads.
const TARGET: Shape = Shape { send_depth: 256, send_buffers: 4, receive_window: 16, access: Access::empty() };

enum Newcomer {
    Target(Transfers),
    Initiator { client: usize, claim: Claim },
}

impl Worker {
    pub(super) fn consider(&mut self, incoming: Incoming) {
        let address = incoming.peer_addr();
        let outcome = match self.prepare(&incoming) {
            Ok((newcomer, link, window)) => self.accept(incoming, newcomer, link, window),
            Err(reason) => {
                cm::reject(incoming, &reason);
                Err(reason)
            }
        };
        match outcome {
            Ok(role) => self.shared.log(format_args!("{role} {address} has connected")),
            Err(reason) => self.shared.log(format_args!("{address} is refused: {reason}")),
        }
    }

    /// Checks the request, and only then spends memory on it.
    fn prepare(&mut self, incoming: &Incoming) -> Result<(Newcomer, Link, u32)> {
        let hello = cm::hello_of(incoming)?;
        let limit = self.shared.options.max_connections;
        if self.clients.iter().map(|(_, client)| 1 + client.sessions.len()).sum::<usize>() >= limit {
            return Err(error!(Exhausted, "it has its limit of {limit} connections"));
        }
        let (newcomer, shape, tag) = match hello {
            Hello::Target => {
                let tag = Tag { client: self.clients.vacant_key(), session: None };
                (Newcomer::Target(Transfers::new(&self.device)?), TARGET, tag)
            }
            Hello::Initiator(claim) => {
                let client = *self.shared.client_keys.get(&claim.client.get()).ok_or_else(not_admitted)?;
                self.clients[client].check_claim(&claim)?;
                let tag = Tag { client, session: Some(self.clients[client].sessions.vacant_key()) };
                let shape = Shape { send_depth: 32, receive_window: self.shared.options.window, ..TARGET };
                (Newcomer::Initiator { client, claim }, shape, tag)
            }
        };
        Ok((newcomer, self.new_link(&shape, tag)?, shape.receive_window))
    }

    /// Makes a link on the first completion queue that has room for it.
    fn new_link(&mut self, shape: &Shape, tag: Tag) -> Result<Link> {
        for cq in &self.queues {
            match Link::new(&self.device, cq.handle(), shape, tag.encode()) {
                Err(error) if error.kind() == ErrorKind::Exhausted => {}
                outcome => return outcome,
            }
        }
        let cq = self.device.completion_queue(CQ_CAPACITY)?;
        let link = Link::new(&self.device, cq.handle(), shape, tag.encode())?;
        self.queues.push(cq);
        Ok(link)
    }

    /// Returns the peer's role.
    fn accept(
        &mut self,
        incoming: Incoming,
        newcomer: Newcomer,
        mut link: Link,
        window: u32,
    ) -> Result<&'static str> {
        let options = &self.shared.options;
        let terms = Welcome { max_payload: (options.max_payload as u64).into(), window: window.into() };
        let (address, mut own_address) = (incoming.peer_addr(), incoming.local_addr());
        if !self.address.ip().is_unspecified() {
            own_address = self.address;
        }
        link.open_window(REPLY_WINDOW);
        let peer = Peer { _attachment: self.manager.accept(incoming, &mut link.qp, &terms)?, link, address };
        Ok(match newcomer {
            Newcomer::Target(transfers) => {
                let (key, executor) = (self.clients.vacant_key(), Executor::new(options.max_cursors));
                self.clients.insert(Client::new(key, peer, own_address.to_string(), transfers, executor));
                "target"
            }
            Newcomer::Initiator { client, claim } => {
                self.clients[client].admit(peer, &claim);
                "initiator"
            }
        })
    }
}
