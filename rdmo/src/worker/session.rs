//! One initiator, as the worker sees it: its requests in, and its flushes answered.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::task::{Poll, ready};

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::executor::Executor;
use super::peer::{PATIENCE, Peer};
use super::reassembly::{Budget, LongRequest};
use super::transfers::{Barrier, Transfers, Wire};
use crate::error::error;
use crate::wire::exactly;
use crate::wire::frame::{Entry, Kind, Report};
use crate::wire::request::{self, Operation, Response};
use crate::{Error, Result};

/// An initiator with this many unanswered flushes is not served until it has taken some answers.
const MAX_FLUSHES: usize = 64;

struct Flush {
    id: u64,
    barrier: Barrier,
    failure: Option<Report>,
}

/// What has become of an initiator's requests.
struct Ledger {
    client: u64,
    operations: u64,
    /// The first failure since the last flush, and how many there have been.
    failure: Option<Report>,
    flushes: VecDeque<Flush>,
}

impl Ledger {
    #[inline(always)]
    fn execute(&mut self, request: &[u8], executor: &mut Executor, wire: &mut Wire) -> Poll<()> {
        let outcome = match request::decode(request) {
            Ok((sender, operation)) if sender.client != self.client => {
                let refusal =
                    error!(NotAdmitted, "the connection is not admitted to client {}", sender.client);
                if let Operation::Flush { id } = operation {
                    self.note_failure(refusal, wire);
                    self.queue_flush(id, Barrier::default(), wire);
                    return Poll::Ready(());
                }
                Err(refusal)
            }
            Ok((_, Operation::Append { to, data })) => ready!(executor.append(wire, &to, data)),
            Ok((_, Operation::Scatter { count, records })) => ready!(executor.scatter(wire, count, records)),
            Ok((_, Operation::Flush { id })) => {
                return executor.flush(wire).map(|barrier| self.queue_flush(id, barrier, wire));
            }
            Err(malformed) => Err(malformed),
        };
        if let Err(cause) = outcome {
            self.note_failure(cause, wire);
        }
        self.operations += 1;
        wire.counters.operations += 1;
        Poll::Ready(())
    }

    #[cold]
    fn note_failure(&mut self, cause: Error, wire: &mut Wire) {
        self.failure
            .get_or_insert(Report { subject: self.operations, count: 0, outcome: Err(cause) })
            .count += 1;
        wire.counters.failed_operations += 1;
    }

    fn queue_flush(&mut self, id: u64, barrier: Barrier, wire: &mut Wire) {
        self.flushes.push_back(Flush { id, barrier, failure: self.failure.take() });
        wire.counters.flushes += 1;
    }
}

pub(super) struct Session {
    pub(super) peer: Peer,
    pub(super) rq: u64,
    /// Whether it is in its client's list of those that have something to do.
    pub(super) is_awake: bool,
    ledger: Ledger,
    long: Option<LongRequest>,
    /// How many more messages it is served in the turn that has begun.
    quota: Option<usize>,
}

impl Session {
    pub(super) fn new(peer: Peer, client: u64, rq: u64) -> Self {
        let ledger = Ledger { client, operations: 0, failure: None, flushes: VecDeque::new() };
        Self { peer, rq, is_awake: false, ledger, long: None, quota: None }
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.peer.address
    }

    /// Executes the messages that had arrived when its turn began, even if the initiator has since left. If it
    /// is pending, a request is under way, and nothing else may use the executor.
    pub(super) fn take_turn(
        &mut self,
        executor: &mut Executor,
        wire: &mut Wire,
        budget: &Budget,
    ) -> Poll<()> {
        let mut quota = self.quota.take().unwrap_or(self.peer.link.unread_messages());
        let turn = self.serve(&mut quota, executor, wire, budget);
        self.quota = turn.is_pending().then_some(quota);
        turn.map(|outcome| outcome.unwrap_or_else(|violation| self.close(violation)))
    }

    fn serve(
        &mut self,
        quota: &mut usize,
        executor: &mut Executor,
        wire: &mut Wire,
        budget: &Budget,
    ) -> Poll<Result<()>> {
        while self.ledger.flushes.len() < MAX_FLUSHES {
            if let Some(request) = self.long.as_ref().and_then(LongRequest::whole) {
                ready!(self.ledger.execute(request, executor, wire));
                self.long = None;
                continue;
            }
            let Some(entry) = self.peer.link.peek().filter(|_| *quota > 0) else { break };
            let entry @ Entry { kind, body } = entry?;
            match (kind, &mut self.long) {
                (Kind::Request, None) => ready!(self.ledger.execute(body, executor, wire)),
                (Kind::Part, Some(long)) => long.extend(body)?,
                (Kind::Begin, None) => {
                    match budget.begin(exactly::<U64>(body, "a request's length")?.get())? {
                        None => break,
                        long => self.long = long,
                    }
                }
                _ => return Poll::Ready(Err(entry.unexpected())),
            }
            if self.peer.link.consume(entry.size()) {
                *quota -= 1;
                wire.counters.messages += 1;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Answers the flushes whose writes have landed, and returns credits. Returns whether it answered any.
    pub(super) fn reply(&mut self, transfers: &Transfers) -> bool {
        let (link, before) = (&mut self.peer.link, self.ledger.flushes.len());
        while let Some(flush) =
            self.ledger.flushes.front().filter(|flush| transfers.has_passed(flush.barrier))
        {
            let response = Response::new(flush.id);
            let response = (Kind::Response, response.as_bytes());
            let is_sent = match &flush.failure {
                Some(report) => link.put(&[(Kind::Failure, &report.encode()), response]),
                None => link.put(&[response]),
            };
            if !is_sent && link.end().is_none() {
                break;
            }
            self.ledger.flushes.pop_front();
        }
        link.transmit();
        self.ledger.flushes.len() < before
    }

    pub(super) fn has_requests(&self) -> bool {
        self.peer.link.unread_messages() > 0 || self.long.as_ref().is_some_and(|long| long.whole().is_some())
    }

    pub(super) fn has_work(&self) -> bool {
        self.has_requests() || !self.ledger.flushes.is_empty() || self.peer.link.has_unsent()
    }

    /// Says goodbye, and discards the requests that have not run.
    pub(super) fn close(&mut self, reason: Error) {
        self.peer.link.close(Err(reason));
        self.ledger.flushes.clear();
        (self.long, self.quota) = (None, None);
    }

    /// Drops an initiator that is silent, or that holds on to memory for a request that it does not finish.
    pub(super) fn tick(&mut self) {
        self.peer.tick();
        if !self.has_requests()
            && let Some(long) = &mut self.long
        {
            long.pauses += 1;
            if long.pauses > PATIENCE {
                self.close(error!(TimedOut, "it has stopped in the middle of a long request"));
            }
        }
    }
}
