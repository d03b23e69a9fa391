//! A target's commands, each of which gets exactly one notification.

use std::task::{Poll, ready};

use super::Shared;
use super::client::{Client, Queue, QueueState};
use super::executor::Executor;
use super::region::Region;
use crate::Result;
use crate::error::error;
use crate::wire::control::{self, Command, Notification};
use crate::wire::frame::{Kind, Report};

/// More than any failure's report with its notification.
const ANSWER_BYTES: usize = 1024;

impl Client {
    /// Runs the commands that can be answered now. One that is pending holds up the initiators.
    #[inline]
    pub(super) fn run_commands(&mut self, shared: &mut Shared) -> Poll<()> {
        while self.peer.link.unread_messages() > 0 && self.peer.link.make_room(ANSWER_BYTES) {
            let entry =
                self.peer.link.peek().expect("there is a message").and_then(|entry| match entry.kind {
                    Kind::Command => Ok((entry.body.to_vec(), entry.size())),
                    _ => Err(entry.unexpected()),
                });
            match entry {
                Ok((sealed, size)) => {
                    ready!(self.answer(&sealed, shared));
                    self.peer.link.consume(size);
                    shared.has_progressed = true;
                }
                Err(violation) => self.peer.link.close(Err(violation)),
            }
        }
        Poll::Ready(())
    }

    fn answer(&mut self, sealed: &[u8], shared: &mut Shared) -> Poll<()> {
        let (context, command) = control::open_command(sealed);
        let outcome = match command.clone().and_then(Command::decode) {
            Ok(command) => ready!(self.run_command(command, shared)),
            Err(malformed) => Err(malformed),
        };
        // There is room for the answer, unless the link has just failed.
        match outcome {
            Ok(notification) => {
                let notification = control::seal_notification(context, None, &notification);
                self.peer.link.put(&[(Kind::Notification, &notification)]);
            }
            Err(cause) => {
                let blank = Notification::encode_blank(command.unwrap_or_default());
                let notification = control::seal_notification(context, Some(cause.kind()), &blank);
                let report = Report { subject: context, count: 1, outcome: Err(cause) }.encode();
                self.peer.link.put(&[(Kind::Failure, &report), (Kind::Notification, &notification)]);
            }
        }
        Poll::Ready(())
    }

    fn run_command(&mut self, command: Command<'_>, shared: &mut Shared) -> Poll<Result<Vec<u8>>> {
        let notification = match command {
            Command::ClientInit { id, .. } => {
                self.client_init(id, shared)?;
                Notification::ClientInit { address: self.worker_address.as_bytes() }
            }
            _ if self.id.is_none() => {
                return Poll::Ready(Err(error!(
                    NotFound,
                    "the connection has no client; client-init comes first"
                )));
            }
            Command::RqCreate { address } => Notification::RqCreate { rq: self.rq_create(address, shared)? },
            Command::RqDestroy { rq } => {
                ready!(self.rq_destroy(rq, shared))?;
                Notification::RqDestroy { rq }
            }
            Command::MrRegister { address, len, key, memory_handle } => {
                check_limit("regions", self.executor.regions.count(), shared.options.max_regions)?;
                let memory_handle = if shared.options.map_memory { memory_handle } else { &[] };
                let handle = shared.last_handle + 1;
                self.executor.regions.insert(Region::import(handle, address, len, key, memory_handle)?);
                shared.last_handle = handle;
                Notification::MrRegister { handle }
            }
            Command::MrDeregister { handle } => {
                self.executor.regions.get(handle)?;
                ready!(self.with_wire(&mut shared.counters, Executor::quiesce));
                self.executor.regions.remove(handle);
                Notification::MrDeregister { handle }
            }
        };
        Poll::Ready(Ok(notification.encode()))
    }

    fn client_init(&mut self, id: u64, shared: &mut Shared) -> Result<()> {
        if let Some(own) = self.id {
            return Err(error!(AlreadyExists, "the connection is client {own} already"));
        }
        if shared.client_keys.contains_key(&id) {
            return Err(error!(InUse, "another target is client {id}"));
        }
        shared.client_keys.insert(id, self.key);
        self.id = Some(id);
        Ok(())
    }

    /// Where DOCA has the initiator's address, we have the secret by which the initiator makes itself known.
    fn rq_create(&mut self, secret: &[u8], shared: &Shared) -> Result<u64> {
        let secret = crate::wire::exactly(secret, "the initiator's secret")?;
        check_limit("receive queues", self.queues.len(), shared.options.max_queues)?;
        self.queues.insert(self.next_rq, Queue { secret, state: QueueState::Waiting });
        self.next_rq += 1;
        Ok(self.next_rq - 1)
    }

    fn rq_destroy(&mut self, rq: u64, shared: &mut Shared) -> Poll<Result<()>> {
        let state =
            self.queues.get(&rq).ok_or_else(|| error!(NotFound, "there is no receive queue {rq}"))?.state;
        ready!(self.with_wire(&mut shared.counters, |_, wire| wire.settle()));
        if let QueueState::Connected(key) = state {
            self.sessions[key].reply(&self.transfers);
            self.sessions[key].close(error!(NotAdmitted, "the target has destroyed its receive queue"));
            self.stir(Some(key));
        }
        self.queues.remove(&rq);
        self.departures.retain(|departure| departure.subject != rq);
        Poll::Ready(Ok(()))
    }
}

fn check_limit(what: &str, count: usize, limit: usize) -> Result<()> {
    if count < limit { Ok(()) } else { Err(error!(Exhausted, "the target has its limit of {limit} {what}")) }
}
