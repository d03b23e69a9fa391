//! Routing completions to connections, and what follows when a link or a connection ends.

use std::rc::Rc;
use std::time::{Duration, Instant};

use bareverbs::Completion;
use slotmap::KeyData;

use super::SPARE_LINKS;
use crate::connection::Farewell;
use crate::link::{Frame, Link, LinkKey, Outcome, Phase};
use crate::options::after;
use crate::wire::{FRAME_HEADER_BYTES, Kind, Record};
use crate::{ConnectionId, Context, Error, ErrorKind, Event, Result, Server};

/// How long a link stays for its last frame to arrive.
const LINGER: Duration = Duration::from_secs(1);

impl Context {
    /// Sends now whatever is waiting for the end of a batch.
    #[inline(always)]
    pub fn flush(&mut self) {
        if !self.agenda.borrow().is_empty() {
            self.serve_agenda();
        }
    }

    #[inline(never)]
    fn serve_agenda(&mut self) {
        loop {
            let Some(id) = self.agenda.borrow_mut().pop_front() else { return };
            if let Some(connection) = self.connections.get_mut(id.0) {
                connection.take_turn();
                self.serve(id);
            }
        }
    }

    #[inline(always)]
    pub(super) fn serve_unless_corked(&mut self, id: ConnectionId) {
        if !self.is_corked {
            self.serve(id);
        } else if let Some(connection) = self.connections.get(id.0) {
            connection.ledger.put_on_agenda();
        }
    }

    fn serve(&mut self, id: ConnectionId) {
        let Some(connection) = self.connections.get_mut(id.0) else { return };
        let Some(key) = connection.live_link() else { return };
        let link = &mut self.links[key];
        match connection.transmit(link, &mut self.core) {
            Err(cause) => self.lose_link(key, cause),
            Ok(()) if connection.has_closed(link) => self.end_connection(id, None),
            Ok(()) => {}
        }
    }

    /// Returns whether there was one.
    #[inline(never)]
    pub(super) fn take_completion(&mut self) -> bool {
        let Some(done) = self.cq.poll() else { return false };
        let key = KeyData::from_ffi(done.tag()).into();
        if let Err(cause) = if done.is_receive() { self.receive(key, done) } else { self.complete(key, done) }
        {
            self.lose_link(key, cause);
        }
        true
    }

    pub(super) fn take_all_completions(&mut self) {
        for _ in 0..self.cq.handle().capacity() {
            if !self.take_completion() {
                break;
            }
        }
    }

    #[inline(always)]
    fn receive(&mut self, key: LinkKey, done: Completion) -> Result<()> {
        let Some(link) = self.links.get_mut(key) else { return Ok(()) };
        let frame = link.receive(done, &self.core)?;
        let Phase::Carrying(id) = link.phase else { return self.hear_setup(key, &frame) };
        let connection = &mut self.connections[id.0];
        connection.receive(&frame, link, &mut self.core)?;
        if connection.has_work(link) {
            connection.ledger.put_on_agenda();
        }
        Ok(())
    }

    #[inline(never)]
    fn complete(&mut self, key: LinkKey, done: Completion) -> Result<()> {
        let Some(link) = self.links.get_mut(key) else { return Ok(()) };
        let outcome = link.complete(done, &self.core)?;
        let (Phase::Carrying(id), core) = (&link.phase, &mut self.core) else {
            if matches!(link.phase, Phase::Lingering) && link.framing.is_drained() {
                self.links.remove(key);
            }
            return Ok(());
        };
        let connection = &mut self.connections[id.0];
        match outcome {
            Outcome::Room => {}
            Outcome::Returned(loan) => connection.end_loan(loan, core),
            Outcome::Moved(transfer) => connection.moved(transfer, core),
        }
        connection.advance_inboxes(link, core)?;
        if connection.has_work(link) {
            connection.ledger.put_on_agenda();
        }
        Ok(())
    }

    #[cold]
    fn hear_setup(&mut self, key: LinkKey, frame: &Rc<Frame>) -> Result<()> {
        let link = &mut self.links[key];
        if let Phase::Lingering = link.phase {
            return Ok(());
        }
        let (acks, record) = (link.framing.open(frame)?, Record::parse(frame, FRAME_HEADER_BYTES)?);
        let (header, data) = (&frame[record.header()], &frame[record.data()]);
        if acks != [0; 2]
            || record.end() != frame.len()
            || data.len() > crate::MAX_PRIVATE_BYTES && record.kind != Kind::Abort
        {
            return Err(Error::protocol("a setup frame has more than one record, or too much private data"));
        }
        match (&link.phase, record.kind) {
            (_, Kind::Abort) => Err(Farewell::parse(record.serial, data)),
            (&Phase::Opening(id), kind) => self.hear_answer(key, id, kind, header, data),
            (Phase::AwaitingHello(server), Kind::Hello) => {
                let server = Server::clone(server);
                self.hear_hello(key, server, record.serial, header, data)
            }
            (_, kind) => Err(Error::protocol(format_args!("a {kind:?} record has come during the setup"))),
        }
    }

    pub(super) fn add_link(&mut self, phase: Phase, timeout: Duration) -> Result<LinkKey> {
        let limit = self.core.options.max_connections;
        if self.links.len() >= (limit + SPARE_LINKS) as usize {
            return Err(Error::new(
                ErrorKind::Exhausted,
                format_args!("the context has its limit of {limit} connections"),
            ));
        }
        let deadline = after(Instant::now(), timeout);
        self.core.schedule(deadline);
        self.links.try_insert_with_key(|key| Link::new(&self.core, &self.cq, key, phase, deadline))
    }

    /// Sends a link's last frame, and keeps the link until that has arrived.
    pub(super) fn part_with(&mut self, key: LinkKey, kind: Kind, code: u64, header: &[u8], data: &[u8]) {
        let link = &mut self.links[key];
        (link.phase, link.deadline) = (Phase::Lingering, Instant::now() + LINGER);
        self.core.schedule(link.deadline);
        if link.send_alone(kind, code, header, data).is_err() {
            self.links.remove(key);
        }
    }

    /// Takes a link from its connection, if it has one, and ends it. With a `farewell` the peer is told why.
    pub(super) fn release_link(&mut self, key: LinkKey, cause: &Error, farewell: bool) {
        let Some(link) = self.links.get(key) else { return };
        let (Phase::Opening(id) | Phase::Carrying(id)) = link.phase else {
            return self.dismiss(key, farewell.then_some(cause));
        };
        let link = &mut self.links[key];
        let mut returned = Default::default();
        if link.holds_messages() {
            // The messages have to come back now, so the farewell has only until the reset to get out.
            if farewell {
                let _ =
                    link.send_alone(Kind::Abort, Farewell::code(cause), &[], cause.to_string().as_bytes());
            }
            returned = link.stop(&mut self.cq, &self.core);
            self.links.remove(key);
        } else {
            self.dismiss(key, farewell.then_some(cause));
        }
        self.connections[id.0].detach(returned, cause, &mut self.core);
    }

    fn dismiss(&mut self, key: LinkKey, farewell: Option<&Error>) {
        match farewell {
            Some(why) => {
                self.part_with(key, Kind::Abort, Farewell::code(why), &[], why.to_string().as_bytes())
            }
            None => drop(self.links.remove(key)),
        }
    }

    #[cold]
    pub(super) fn lose_link(&mut self, key: LinkKey, cause: Error) {
        let Some(link) = self.links.get(key) else { return };
        if cause.kind() == ErrorKind::Protocol {
            self.core.counters().protocol_errors.add(1);
        }
        match link.phase {
            Phase::Lingering => drop(self.links.remove(key)),
            Phase::AwaitingHello(_) | Phase::Screening(_) => {
                let client =
                    link.manager.as_ref().map(|manager| manager.peer_addr().to_string()).unwrap_or_default();
                self.core
                    .events
                    .push_back(Event::ListenerFailed(cause.context(format_args!("client {client}"))));
                self.dismiss(key, (!cause.is_transient()).then_some(&cause));
            }
            Phase::Opening(id) | Phase::Carrying(id) if !cause.is_transient() => {
                self.end_connection(id, Some(cause))
            }
            Phase::Opening(id) | Phase::Carrying(id) => {
                self.release_link(key, &cause, false);
                let connection = &mut self.connections[id.0];
                if connection.has_wound_down() {
                    self.end_connection(id, None);
                } else if !connection.await_link(&cause, &mut self.core) {
                    self.end_connection(id, Some(cause));
                }
            }
        }
    }

    #[cold]
    pub(super) fn end_connection(&mut self, id: ConnectionId, error: Option<Error>) {
        if let Some(key) = self.connections[id.0].link {
            self.release_link(key, error.as_ref().unwrap_or(&ErrorKind::Closed.into()), error.is_some());
        }
        let Some(connection) = self.connections.remove(id.0) else { return };
        if let Some(token) = connection.token.filter(|_| !connection.membership.session.is_client()) {
            self.resumable.remove(&token);
        }
        let error =
            error.map(|error| error.context(format_args!("connection with {}", connection.peer_addr)));
        connection.end(error, &mut self.core);
    }
}
