//! Making and closing an engine's connections.

use std::net::ToSocketAddrs;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::progress::Manager;
use super::roster::Connection;
use super::{ConnectionId, Engine, Event};
use crate::cm::{Channel, Incoming, Link};
use crate::{Completion, Destination, Endpoint, Error, Refusal, Result, Status};

/// A listener's events carry a tag that is no connection's.
pub(super) const LISTENER: u64 = 0;

impl Engine {
    /// Listens at `address` until the link is dropped. Clients appear as [`Event::Request`].
    pub fn listen(&mut self, address: impl ToSocketAddrs) -> Result<Link> {
        self.channel()?.listen(address, &self.options.by_address, LISTENER)
    }

    /// Begins to connect to `address`, and sends `data` with the request. [`Event::Connected`] or
    /// [`Event::Closed`] follows within the timeout.
    pub fn connect(&mut self, address: impl ToSocketAddrs, data: &[u8]) -> Result<ConnectionId> {
        let channel = self.channel()?;
        self.roster.add(|tag| {
            let qp = self.device.queue_pair(&self.cq, &self.options.queue_pair.clone().tag(tag))?;
            let link = channel.connect(address, &qp, data, &self.options.by_address)?;
            Ok(Connection::Reliable(qp, Some(link)))
        })
    }

    /// Accepts a client, which may have come to another engine or listener, and answers with `data`.
    /// [`Event::Connected`] or [`Event::Closed`] follows, and the client's first message may overtake it. After an
    /// error, such as the limit of connections, the client is rejected.
    pub fn accept(&mut self, incoming: Incoming, data: &[u8]) -> Result<ConnectionId> {
        let channel = self.channel()?;
        self.roster.add(|tag| {
            let mut qp = self.device.queue_pair(&self.cq, &self.options.queue_pair.clone().tag(tag))?;
            let link = channel.accept(incoming, &mut qp, data)?;
            Ok(Connection::Reliable(qp, Some(link)))
        })
    }

    /// Makes one end of a connection. Carry the endpoint to the peer by any means, and give the peer's to
    /// [`connect_exported`](Self::connect_exported).
    pub fn export(&mut self) -> Result<(ConnectionId, Endpoint)> {
        let id = self.roster.add(|tag| {
            let qp = self.device.queue_pair(&self.cq, &self.options.queue_pair.clone().tag(tag))?;
            Ok(Connection::Reliable(qp, None))
        })?;
        Ok((id, self.queue_pair(id).expect("it has just been made").endpoint()))
    }

    /// Connects an [exported](Self::export) end to the peer's. It takes tasks at once, and no event follows.
    ///
    /// Nothing tells such a connection that its peer has left, until a task fails.
    pub fn connect_exported(&mut self, connection: ConnectionId, peer: &Endpoint) -> Result<()> {
        match self.roster.get_mut(connection) {
            Some(Connection::Reliable(qp, None)) => qp.connect_with(peer, &self.options.by_descriptor),
            _ => Err(Error::invalid(format_args!("{connection} is closed, or was not exported"))),
        }
    }

    /// Makes a DC target, which any number of peers reach by [`connect_dc`](Self::connect_dc) with nothing more
    /// to do on this side. Their messages use [shared receives](super::EngineOptions::shared_receives), and all
    /// carry this one id.
    pub fn export_dc(&mut self) -> Result<(ConnectionId, Destination)> {
        let receives = self.shared_receives.as_ref().ok_or(Refusal::NoSharedReceives)?;
        let mut destination = None;
        let id = self.roster.add(|tag| {
            let options = self.options.queue_pair.clone().tag(tag);
            let target = self.device.dc_target_with(receives, &options, &self.options.by_descriptor)?;
            destination = Some(target.destination());
            Ok(Connection::Target(Box::new(target)))
        })?;
        Ok((id, destination.expect("the target has been made")))
    }

    /// Makes a connection that takes tasks for a peer's DC target at once. No event follows.
    pub fn connect_dc(&mut self, target: &Destination) -> Result<ConnectionId> {
        self.roster.add(|tag| {
            let options = self.options.queue_pair.clone().tag(tag);
            let initiator = self.device.dc_initiator_with(&self.cq, &options, &self.options.by_descriptor)?;
            let address = initiator.address_handle(target)?;
            Ok(Connection::Initiator(Box::new((initiator, address))))
        })
    }

    /// Closes a connection now, unless it is closed. The next events are its remaining tasks, as completed or as
    /// [flushed](crate::Status::Flushed), and then [`Event::Closed`].
    pub fn disconnect(&mut self, connection: ConnectionId) {
        self.close(connection, None);
    }

    /// Gives what was [submitted](Self::submit) up to `grace` to complete, closes every connection, and returns
    /// each task that had not been reported. Clients that are waiting are rejected.
    pub fn shutdown(mut self, grace: Duration) -> Vec<Completion> {
        let (start, mut events) = (Instant::now(), Vec::new());
        let idle_room = self.options.queue_pair.send_depth;
        for id in self.connections().collect::<Vec<_>>() {
            while self.send_room(id).is_some_and(|room| room < idle_room)
                && let Some(left) = grace.checked_sub(start.elapsed())
            {
                match self.wait(left) {
                    Ok(event @ Event::Completed(..)) => events.push(event),
                    Ok(_) => {}
                    Err(_) => break,
                }
            }
        }
        self.connections().collect::<Vec<_>>().into_iter().for_each(|id| self.close(id, None));
        let task = |event| if let Event::Completed(_, task) = event { Some(task) } else { None };
        let mut tasks: Vec<_> = events.into_iter().chain(self.ready.drain(..)).filter_map(task).collect();
        self.options.queue_pair.shared_receives = None;
        tasks.extend(self.shared_receives.take().and_then(|queue| queue.close().ok()).into_iter().flatten());
        tasks
    }

    /// Stops the device before the peer is told, and queues the connection's last events.
    #[cold]
    pub(super) fn close(&mut self, id: ConnectionId, cause: Option<Error>) {
        let stopped = match self.roster.take(id) {
            None => return,
            Some(Connection::Reliable(mut qp, _link)) => qp.reset(&mut self.cq),
            Some(Connection::Initiator(mut dc)) => dc.0.reset(&mut self.cq),
            Some(Connection::Target(target)) => {
                drop(target);
                self.drain();
                Ok(Vec::new())
            }
        };
        let cause = match stopped {
            Ok(tasks) => {
                let first_failure =
                    tasks.iter().find(|task| !matches!(task.status(), Status::Success | Status::Flushed));
                let cause = cause.or_else(|| first_failure?.check().err());
                self.ready.extend(tasks.into_iter().map(|task| Event::Completed(id, task)));
                cause
            }
            Err(error) => {
                Some(cause.unwrap_or(error).advice("the device could not be stopped, so its tasks are lost"))
            }
        };
        self.ready.push_back(Event::Closed(id, cause));
    }

    fn channel(&mut self) -> Result<Channel> {
        if let Some(manager) = &self.manager {
            return Ok(manager.channel.clone());
        }
        let channel = Channel::new(&self.device)?;
        self.watch(channel.as_fd())?;
        self.manager = Some(Manager::new(channel.clone()));
        Ok(channel)
    }
}
