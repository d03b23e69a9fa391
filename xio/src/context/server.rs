//! A server's side of the setup: listening, deciding on sessions, and taking connections back.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use slotmap::DefaultKey;

use crate::error::check_range;
use crate::link::{LinkKey, Phase};
use crate::options::after;
use crate::text::is_printable;
use crate::uri::Uri;
use crate::wire::{Kind, MAX_PORTAL_BYTES, Purpose, Terms, Token};
use crate::{ConnectionId, Context, Error, ErrorKind, Event, MAX_PRIVATE_BYTES, Result, Server, Session};

/// Where a context listens, until it is [unbound](Context::unbind) or dropped.
#[derive(Debug, Clone)]
pub struct Listener {
    key: DefaultKey,
    uri: Uri,
}

impl Listener {
    /// Its address, with the port that was chosen if it asked for 0.
    pub fn local_addr(&self) -> SocketAddr {
        self.uri.address
    }

    /// What a client connects to.
    pub fn uri(&self) -> String {
        self.uri.to_string()
    }
}

/// A client that waits to be [accepted](Context::accept), [rejected](Context::reject) or
/// [redirected](Context::redirect), now or later. Without an answer it times out.
#[derive(Debug)]
pub struct SessionRequest {
    link: LinkKey,
    session: Session,
    resource: String,
    private_data: Vec<u8>,
    peer_addr: SocketAddr,
}

impl SessionRequest {
    /// What follows the port in the client's URI, such as `/store`, or nothing.
    pub fn resource(&self) -> &str {
        &self.resource
    }

    /// The client's [private data](crate::SessionOptions::private_data).
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// The client's address, as it states it.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer_addr
    }

    /// The session that it would become, to give it a [tag](Session::set_tag) before any portal sees it.
    pub fn session(&self) -> &Session {
        &self.session
    }
}

impl Context {
    /// Listens at `rdma://host:port`, and accepts every session with the default options. No host means loopback,
    /// and port 0 a free one.
    pub fn bind(&mut self, uri: &str) -> Result<Listener> {
        self.bind_with(uri, &Server::default())
    }

    /// As [`bind`](Self::bind), for a server of your own.
    pub fn bind_with(&mut self, uri: &str, server: &Server) -> Result<Listener> {
        server.options.check()?;
        let uri = Uri::resolve(uri)?;
        let (key, address) = self.manager.listen(uri.address, server, &self.core)?;
        Ok(Listener { key, uri: Uri { address, ..uri } })
    }

    /// Stops listening. The listener's connections carry on, but cannot be resumed once they break.
    pub fn unbind(&mut self, listener: &Listener) {
        self.manager.unlisten(listener.key);
    }

    /// Accepts a session, and tells the client `private_data`.
    ///
    /// With no `portals` its connections come to this listener. Otherwise they are spread over those URIs, at which
    /// clones of the same [`Server`] listen, and each is reported in the context that it comes to.
    pub fn accept(&mut self, request: &SessionRequest, private_data: &[u8], portals: &[&str]) -> Result<()> {
        let terms = self.screened(request, private_data)?;
        let mut portals: Vec<_> = portals.iter().map(|portal| Uri::resolve(portal)).collect::<Result<_>>()?;
        if !portals.is_empty() {
            let first = self.next_portal % portals.len();
            portals.rotate_left(first);
            self.next_portal = first + 1;
        }
        let line = |portal: Uri| format!("{}\n", Uri { resource: String::new(), ..portal });
        let portals: String = portals.into_iter().map(line).collect();
        check_range("the length of the list of portals", portals.len(), 0..=MAX_PORTAL_BYTES)?;
        if let Err(cause) = self.open_session(request.link, &request.session, &terms, private_data, &portals)
        {
            self.lose_link(request.link, cause);
        }
        Ok(())
    }

    /// Turns a session down. The client finds `private_data` in its error's [`rejection`](Error::rejection).
    pub fn reject(&mut self, request: &SessionRequest, private_data: &[u8]) -> Result<()> {
        self.screened(request, private_data)?;
        self.part_with(request.link, Kind::Reject, 0, &[], private_data);
        Ok(())
    }

    /// Has the client ask at `uri` instead, which is usually another server.
    pub fn redirect(&mut self, request: &SessionRequest, uri: &str) -> Result<()> {
        self.screened(request, &[])?;
        self.part_with(request.link, Kind::Redirect, 0, Uri::resolve(uri)?.to_string().as_bytes(), &[]);
        Ok(())
    }

    /// The terms of a client that is still waiting.
    fn screened(&self, request: &SessionRequest, private_data: &[u8]) -> Result<Terms> {
        check_range("the length of the private data", private_data.len(), 0..=MAX_PRIVATE_BYTES)?;
        match self.links.get(request.link).map(|link| &link.phase) {
            Some(Phase::Screening(terms)) => Ok(**terms),
            _ => Err(Error::new(ErrorKind::Closed, "the client has gone, or has been answered already")),
        }
    }

    pub(super) fn hear_hello(
        &mut self,
        key: LinkKey,
        server: Server,
        epoch: u64,
        header: &[u8],
        data: &[u8],
    ) -> Result<()> {
        let (terms, resource) = Terms::parse(header)?;
        match terms.purpose {
            Purpose::Open => {
                check_range("the resource's length", resource.len(), 0..=crate::uri::MAX_URI_BYTES)
                    .map_err(Error::protocol)?;
                if !is_printable(resource) {
                    return Err(Error::protocol(format_args!("the resource {resource:?} is not printable")));
                }
                let (address, peer_addr) = self.addresses(key);
                let uri = Uri { address, resource: resource.to_owned() };
                let session = Session::new(uri, server.options.clone(), Some(server.clone()));
                session.state().peer_private_data = data.to_vec();
                if !server.screens {
                    return self.open_session(key, &session, &terms, &[], "");
                }
                self.links[key].phase = Phase::Screening(Box::new(terms));
                let (resource, private_data) = (resource.to_owned(), data.to_vec());
                let request = SessionRequest { link: key, session, resource, private_data, peer_addr };
                self.core.events.push_back(Event::SessionRequest(Box::new(request)));
                Ok(())
            }
            Purpose::Join => match server.find(&terms.session) {
                Some(session) => self.welcome_new(key, &session, &terms, &[]),
                None => self.disown(key),
            },
            Purpose::Resume => match self.resumable.get(&terms.connection) {
                Some(&id) => self.resume(key, id, epoch, &terms),
                None => self.disown(key),
            },
        }
    }

    fn addresses(&self, key: LinkKey) -> (SocketAddr, SocketAddr) {
        let manager = self.links[key].manager.as_ref().expect("a link that has had a frame is connected");
        (manager.local_addr(), manager.peer_addr())
    }

    fn disown(&mut self, key: LinkKey) -> Result<()> {
        self.part_with(key, Kind::Unknown, 0, &[], &[]);
        Ok(())
    }

    fn open_session(
        &mut self,
        key: LinkKey,
        session: &Session,
        terms: &Terms,
        data: &[u8],
        portals: &str,
    ) -> Result<()> {
        let token = Token::random()?;
        session.server().expect("it is a server's session").list(token, session);
        if portals.is_empty() {
            let welcomed = self.welcome_new(key, session, terms, data);
            session.end_if_unused();
            return welcomed;
        }
        // The client's own terms stand in for ours, which it learns at the portal.
        let header = Terms { session: token, patience: Duration::ZERO, ..*terms }.encode(portals);
        self.part_with(key, Kind::Welcome, 0, &header, data);
        let deadline = after(Instant::now(), session.options().connect_timeout.saturating_mul(2));
        self.core.schedule(deadline);
        self.expected.push((deadline, session.clone()));
        Ok(())
    }

    fn welcome_new(&mut self, key: LinkKey, session: &Session, terms: &Terms, data: &[u8]) -> Result<()> {
        if let Err(full) = self.has_room_for_connection() {
            self.release_link(key, &Error::new(ErrorKind::Refused, &full), true);
            self.core.events.push_back(Event::ListenerFailed(full));
            return Ok(());
        }
        let token = Token::random()?;
        let Some(membership) = session.enter() else { return self.disown(key) };
        let id = self.add_connection(membership, self.addresses(key).1);
        self.connections[id.0].token = Some(token);
        self.resumable.insert(token, id);
        self.welcome(key, id, terms, data)
    }

    fn resume(&mut self, key: LinkKey, id: ConnectionId, epoch: u64, terms: &Terms) -> Result<()> {
        if epoch <= self.connections[id.0].epoch {
            return Err(Error::new(ErrorKind::Disconnected, "its hello has been overtaken by a later one"));
        }
        if let Some(old) = self.connections[id.0].link {
            self.lose_link(
                old,
                Error::new(ErrorKind::Disconnected, "the client has come back on a new link"),
            );
        }
        let peer_addr = self.addresses(key).1;
        let Some(connection) = self.connections.get_mut(id.0) else { return self.disown(key) };
        (connection.epoch, connection.peer_addr) = (epoch, peer_addr);
        self.welcome(key, id, terms, &[])
    }

    fn welcome(&mut self, key: LinkKey, id: ConnectionId, terms: &Terms, data: &[u8]) -> Result<()> {
        let (link, connection) = (&mut self.links[key], &mut self.connections[id.0]);
        (link.phase, connection.link) = (Phase::Carrying(id), Some(key));
        connection.attach(terms, link, &mut self.core)?;
        link.send_alone(Kind::Welcome, 0, &connection.terms(terms.purpose).encode(""), data)
    }
}
