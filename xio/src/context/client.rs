//! A client's side of the setup: opening a session, joining one, and resuming a connection.

use std::net::SocketAddr;

use crate::connection::{Connection, Ledger};
use crate::link::{LinkKey, Phase};
use crate::session::Membership;
use crate::uri::Uri;
use crate::wire::{Kind, Purpose, Terms};
use crate::{ConnectionId, Context, Error, ErrorKind, Result, Session, SessionOptions};

impl Context {
    /// Opens a session at `rdma://host:port/resource`, with the default options.
    pub fn connect(&mut self, uri: &str) -> Result<ConnectionId> {
        self.connect_with(uri, &SessionOptions::new())
    }

    /// Begins to open a session, and returns its first connection, which queues what is sent until it is up.
    /// [`Event::Connected`](crate::Event::Connected) or [`Event::Closed`](crate::Event::Closed) follows.
    ///
    /// It blocks only to look up a host's name.
    pub fn connect_with(&mut self, uri: &str, options: &SessionOptions) -> Result<ConnectionId> {
        options.check()?;
        self.add_client(&Session::new(Uri::resolve(uri)?, options.clone(), None), None)
    }

    /// Adds a connection in this context to a client's session, which has been accepted and has not ended.
    ///
    /// It goes to the server's portal with the number `portal`, modulo their count, or else to the next in turn.
    pub fn join(&mut self, session: &Session, portal: Option<usize>) -> Result<ConnectionId> {
        if !session.is_client() || session.state().token.is_none() {
            return Err(Error::invalid(
                "only a client's session can be joined, and only once it is connected",
            ));
        }
        self.add_client(session, portal)
    }

    fn add_client(&mut self, session: &Session, portal: Option<usize>) -> Result<ConnectionId> {
        self.has_room_for_connection()?;
        let to = session.state().address(portal);
        let membership =
            session.enter().ok_or_else(|| Error::new(ErrorKind::Closed, "the session has ended"))?;
        let id = self.add_connection(membership, to);
        self.dial(id).inspect_err(|_| drop(self.connections.remove(id.0)))?;
        Ok(id)
    }

    pub(super) fn add_connection(&mut self, membership: Membership, peer: SocketAddr) -> ConnectionId {
        let ledger = |key| Ledger::new(ConnectionId(key), &self.agenda);
        ConnectionId(self.connections.insert_with_key(|key| Connection::new(ledger(key), membership, peer)))
    }

    fn dial(&mut self, id: ConnectionId) -> Result<()> {
        let key = self.add_link(Phase::Opening(id), self.connections[id.0].options.connect_timeout)?;
        let connection = &mut self.connections[id.0];
        let dialled =
            self.manager.dial(&mut self.links[key], connection.peer_addr, &connection.options, &self.core);
        dialled.inspect_err(|_| drop(self.links.remove(key)))?;
        connection.link = Some(key);
        connection.epoch += 1;
        Ok(())
    }

    /// Makes the next attempt for a connection that has no link.
    pub(super) fn redial(&mut self, id: ConnectionId) {
        if let Err(cause) = self.dial(id)
            && !self.connections[id.0].await_link(&cause, &mut self.core)
        {
            self.end_connection(id, Some(cause));
        }
    }

    fn purpose(&self, id: ConnectionId) -> Purpose {
        let connection = &self.connections[id.0];
        match (connection.token, connection.membership.session.state().token) {
            (Some(_), _) => Purpose::Resume,
            (None, Some(_)) => Purpose::Join,
            (None, None) => Purpose::Open,
        }
    }

    pub(super) fn say_hello(&mut self, key: LinkKey) -> Result<()> {
        let Phase::Opening(id) = self.links[key].phase else { return Ok(()) };
        let (purpose, connection) = (self.purpose(id), &self.connections[id.0]);
        let (resource, private_data) = match purpose {
            Purpose::Open => (
                connection.membership.session.state().uri.resource.clone(),
                &connection.options.private_data[..],
            ),
            _ => Default::default(),
        };
        let header = connection.terms(purpose).encode(&resource);
        self.links[key].send_alone(Kind::Hello, connection.epoch, &header, private_data)
    }

    pub(super) fn hear_answer(
        &mut self,
        key: LinkKey,
        id: ConnectionId,
        kind: Kind,
        header: &[u8],
        data: &[u8],
    ) -> Result<()> {
        let (purpose, connection) = (self.purpose(id), &mut self.connections[id.0]);
        let (session, here) = (connection.membership.session.clone(), connection.peer_addr);
        match (kind, purpose) {
            (Kind::Welcome, _) => {
                let (terms, portals) = Terms::parse(header)?;
                if purpose == Purpose::Open {
                    let portals = portals.lines().map(|portal| Ok(parse_uri(portal, here)?.address));
                    let portals: Vec<_> = portals.collect::<Result<_>>()?;
                    let first = portals.first().copied();
                    let mut state = session.state();
                    (state.token, state.portals, state.peer_private_data) =
                        (Some(terms.session), portals, data.to_vec());
                    drop(state);
                    if let Some(portal) = first {
                        self.go_on_to(portal, key, id);
                        return Ok(());
                    }
                }
                let link = &mut self.links[key];
                (connection.token, link.phase) = (Some(terms.connection), Phase::Carrying(id));
                connection.attach(&terms, link, &mut self.core)
            }
            (Kind::Redirect, Purpose::Open) => {
                connection.count_redirect()?;
                let uri = parse_uri(&String::from_utf8_lossy(header), here)?;
                let address = uri.address;
                session.state().uri = uri;
                self.go_on_to(address, key, id);
                Ok(())
            }
            (Kind::Reject, Purpose::Open) => Err(Error::rejected("the server", data)),
            (Kind::Unknown, Purpose::Join | Purpose::Resume) => Err(Error::new(
                ErrorKind::PeerRestarted,
                "the server no longer knows this session or connection: it has restarted, or has given it up",
            )),
            _ => Err(Error::protocol(format_args!("a {kind:?} record is no answer to this hello"))),
        }
    }

    fn go_on_to(&mut self, address: SocketAddr, key: LinkKey, id: ConnectionId) {
        self.release_link(key, &ErrorKind::Closed.into(), false);
        self.connections[id.0].peer_addr = address;
        self.redial(id);
    }
}

/// A URI from the server at `here`. A wildcard address means that server's host.
fn parse_uri(text: &str, here: SocketAddr) -> Result<Uri> {
    let mut uri = Uri::numeric(text).map_err(Error::protocol)?;
    if uri.address.ip().is_unspecified() {
        uri.address.set_ip(here.ip());
    }
    Ok(uri)
}
