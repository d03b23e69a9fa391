//! Sessions and servers: the only state that threads share.

use std::collections::HashMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use crate::uri::Uri;
use crate::wire::Token;
use crate::{SessionOptions, lock};

/// The relation between one client and one server. It lasts while it has a connection.
///
/// Clones are the same session, and can go to other threads, whose contexts can [join](crate::Context::join) it.
#[derive(Clone)]
pub struct Session(Arc<Shared>);

struct Shared {
    options: SessionOptions,
    /// Where a server's session is listed.
    server: Option<Server>,
    tag: AtomicU64,
    state: Mutex<State>,
}

pub(crate) struct State {
    pub(crate) uri: Uri,
    /// Known to a client once the server has accepted.
    pub(crate) token: Option<Token>,
    pub(crate) peer_private_data: Vec<u8>,
    pub(crate) portals: Vec<SocketAddr>,
    /// How many connections it has ever had.
    joined: usize,
    members: usize,
    ended: bool,
}

impl State {
    /// Where a client's next connection goes.
    pub(crate) fn address(&self, portal: Option<usize>) -> SocketAddr {
        let index = portal.unwrap_or(self.joined).checked_rem(self.portals.len());
        index.map_or(self.uri.address, |index| self.portals[index])
    }
}

impl Session {
    pub(crate) fn new(uri: Uri, options: SessionOptions, server: Option<Server>) -> Self {
        let (peer_private_data, portals) = Default::default();
        let state =
            State { uri, token: None, peer_private_data, portals, joined: 0, members: 0, ended: false };
        Self(Arc::new(Shared { options, server, tag: AtomicU64::new(0), state: Mutex::new(state) }))
    }

    /// The server's URI, with the host as a number, and after any redirection.
    pub fn uri(&self) -> String {
        self.state().uri.to_string()
    }

    /// What the client sent with its request, or the server with its acceptance.
    pub fn private_data(&self) -> Vec<u8> {
        self.state().peer_private_data.clone()
    }

    /// How many connections it has now, on this side.
    pub fn connection_count(&self) -> usize {
        self.state().members
    }

    /// A number of yours, at first 0.
    pub fn tag(&self) -> u64 {
        self.0.tag.load(Ordering::Acquire)
    }

    /// Sets that number.
    pub fn set_tag(&self, tag: u64) {
        self.0.tag.store(tag, Ordering::Release);
    }

    pub(crate) fn options(&self) -> &SessionOptions {
        &self.0.options
    }

    pub(crate) fn server(&self) -> Option<&Server> {
        self.0.server.as_ref()
    }

    pub(crate) fn is_client(&self) -> bool {
        self.0.server.is_none()
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0.state)
    }

    /// Counts one more connection, unless the session has ended.
    pub(crate) fn enter(&self) -> Option<Membership> {
        let mut state = self.state();
        (!state.ended).then(|| {
            (state.members, state.joined) = (state.members + 1, state.joined + 1);
            Membership { session: self.clone(), is_leading: state.joined == 1, has_left: false }
        })
    }

    /// Ends a session whose client never came to a portal. Returns whether it did.
    pub(crate) fn end_if_unused(&self) -> bool {
        let state = self.state();
        state.joined == 0 && self.end(state)
    }

    fn end(&self, mut state: MutexGuard<'_, State>) -> bool {
        state.ended = true;
        let token = state.token;
        drop(state);
        if let (Some(server), Some(token)) = (&self.0.server, token) {
            lock(&server.sessions).remove(&token);
        }
        true
    }
}

impl PartialEq for Session {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Session {}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Session({})", self.uri())
    }
}

/// One connection's place in a session.
pub(crate) struct Membership {
    pub(crate) session: Session,
    pub(crate) is_leading: bool,
    has_left: bool,
}

impl Membership {
    /// Returns whether that has ended the session.
    pub(crate) fn leave(&mut self) -> bool {
        if std::mem::replace(&mut self.has_left, true) {
            return false;
        }
        let mut state = self.session.state();
        state.members -= 1;
        state.members == 0 && self.session.end(state)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.leave();
    }
}

/// The options and sessions behind any number of listeners.
///
/// To spread sessions over threads, [bind](crate::Context::bind_with) a clone in each thread's context, and
/// [accept](crate::Context::accept) with those listeners as portals.
#[derive(Clone, Default)]
pub struct Server {
    pub(crate) options: SessionOptions,
    pub(crate) screens: bool,
    sessions: Arc<Mutex<HashMap<Token, Weak<Shared>>>>,
}

impl Server {
    /// A server that accepts every session.
    pub fn new(options: &SessionOptions) -> Self {
        Self { options: options.clone(), ..Self::default() }
    }

    /// A server whose application decides on each [`SessionRequest`](crate::SessionRequest).
    pub fn screening(options: &SessionOptions) -> Self {
        Self { screens: true, ..Self::new(options) }
    }

    /// How many sessions it has now.
    pub fn session_count(&self) -> usize {
        lock(&self.sessions).values().filter(|session| session.strong_count() > 0).count()
    }

    pub(crate) fn list(&self, token: Token, session: &Session) {
        session.state().token = Some(token);
        lock(&self.sessions).insert(token, Arc::downgrade(&session.0));
    }

    pub(crate) fn find(&self, token: &Token) -> Option<Session> {
        lock(&self.sessions).get(token)?.upgrade().map(Session)
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Server({} sessions)", self.session_count())
    }
}
