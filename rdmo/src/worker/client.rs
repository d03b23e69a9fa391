//! One target with its initiators, and the order in which their work is done.

use std::collections::{HashMap, VecDeque};
use std::task::{Poll, ready};

use bareverbs::Completion;
use slab::Slab;

use super::executor::Executor;
use super::peer::Peer;
use super::session::Session;
use super::transfers::{Transfers, Wire};
use super::{Counters, Shared};
use crate::error::error;
use crate::link::Link;
use crate::wire::frame::{Kind, Report};
use crate::wire::handshake::{Claim, Secret};
use crate::{Error, Result};

/// What is left of a receive queue once its ticket is spent is a few bytes, until the target destroys it.
pub(super) struct Queue {
    pub(super) secret: Secret,
    pub(super) state: QueueState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum QueueState {
    Waiting,
    Connected(usize),
    Left,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Serving,
    /// It executes what has arrived, publishes, and closes. After a tick it no longer waits for requests that
    /// are held up, by an initiator that takes no answers or by a lack of memory.
    Draining {
        is_patient: bool,
    },
    /// Only goodbyes are under way.
    Closed,
}

pub(super) struct Client {
    /// Its place among the worker's clients.
    pub(super) key: usize,
    pub(super) peer: Peer,
    pub(super) id: Option<u64>,
    /// The worker's address, as the target has reached it.
    pub(super) worker_address: String,
    pub(super) transfers: Transfers,
    pub(super) executor: Executor,
    pub(super) queues: HashMap<u64, Queue>,
    pub(super) next_rq: u64,
    pub(super) sessions: Slab<Session>,
    /// At most one for each queue.
    pub(super) departures: VecDeque<Report>,
    /// The sessions that have something to do, in the order of their turns.
    awake: VecDeque<usize>,
    /// Whether the first of them has a request under way.
    is_mid_turn: bool,
    is_stirred: bool,
    phase: Phase,
}

impl Client {
    pub(super) fn new(
        key: usize,
        peer: Peer,
        worker_address: String,
        transfers: Transfers,
        executor: Executor,
    ) -> Self {
        Self {
            key,
            peer,
            id: None,
            worker_address,
            transfers,
            executor,
            queues: HashMap::new(),
            next_rq: 0,
            sessions: Slab::new(),
            departures: VecDeque::new(),
            awake: VecDeque::new(),
            is_mid_turn: false,
            is_stirred: false,
            phase: Phase::Serving,
        }
    }

    /// Whether the target has admitted the holder of `claim`, who has not come before.
    pub(super) fn check_claim(&self, claim: &Claim) -> Result<()> {
        // One comparison of two numbers takes the same time wherever they differ.
        let is_right =
            |queue: &&Queue| u128::from_ne_bytes(queue.secret) == u128::from_ne_bytes(claim.secret);
        match self.queues.get(&claim.rq.get()).filter(is_right).ok_or_else(not_admitted)?.state {
            QueueState::Waiting => Ok(()),
            _ => Err(error!(InUse, "the ticket has been used")),
        }
    }

    /// Attaches an initiator whose claim has been checked, under the slab's vacant key.
    pub(super) fn admit(&mut self, peer: Peer, claim: &Claim) {
        let rq = claim.rq.get();
        let key = self.sessions.insert(Session::new(peer, claim.client.get(), rq));
        self.queues.entry(rq).and_modify(|queue| queue.state = QueueState::Connected(key));
    }

    #[inline(always)]
    pub(super) fn complete(&mut self, session: Option<usize>, done: Completion) {
        if let Some(transfer) = self.stir(session).and_then(|link| link.complete(done)) {
            self.transfers.complete(transfer);
        }
    }

    /// The link of a session, or the target's, which is looked at in the next turn.
    #[inline(always)]
    pub(super) fn stir(&mut self, session: Option<usize>) -> Option<&mut Link> {
        self.is_stirred = true;
        let Some(key) = session else { return Some(&mut self.peer.link) };
        let session = self.sessions.get_mut(key)?;
        if !std::mem::replace(&mut session.is_awake, true) {
            self.awake.push_back(key);
        }
        Some(&mut session.peer.link)
    }

    fn stir_all(&mut self, mut visit: impl FnMut(&mut Session)) {
        self.is_stirred = true;
        for (key, session) in &mut self.sessions {
            visit(session);
            if !std::mem::replace(&mut session.is_awake, true) {
                self.awake.push_back(key);
            }
        }
    }

    pub(super) fn tick(&mut self) {
        if let Phase::Draining { is_patient } = &mut self.phase {
            *is_patient = false;
        }
        self.peer.tick();
        self.stir_all(Session::tick);
    }

    /// Takes nothing new, and closes once what has arrived is in the target's memory.
    pub(super) fn drain(&mut self) {
        if self.phase == Phase::Serving {
            self.phase = Phase::Draining { is_patient: true };
            self.peer.link.stop_receiving();
            self.stir_all(|session| session.peer.link.stop_receiving());
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.phase == Phase::Closed
    }

    /// Does all that can be done without waiting. Returns whether the client is finished, and can be dropped.
    #[inline]
    pub(super) fn turn(&mut self, shared: &mut Shared) -> bool {
        if !std::mem::take(&mut self.is_stirred) && self.awake.is_empty() {
            return false;
        }
        if self.phase != Phase::Closed && self.peer.link.end().is_none() {
            let is_idle = self.execute(shared).is_ready();
            let _ = self.with_wire(&mut shared.counters, |_, wire| wire.post_open_write());
            if let Phase::Draining { is_patient } = self.phase
                && is_idle
                && !(is_patient && self.sessions.iter().any(|(_, session)| session.has_requests()))
            {
                self.finish_draining(shared);
            }
        }
        if self.phase != Phase::Closed && self.peer.link.end().is_some() {
            let has_lost = self.executor.cached_cursors() > 0 || !self.transfers.is_settled();
            shared.cursors_lost |= has_lost && self.phase != Phase::Serving;
            self.close(&error!(TargetGone, "its target has gone"), shared);
        }
        self.attend_sessions(shared);
        while let Some(departure) = self.departures.front()
            && self.peer.link.put(&[(Kind::Departure, &departure.encode())])
        {
            self.departures.pop_front();
        }
        self.peer.link.transmit();
        self.is_closed() && self.sessions.is_empty() && self.peer.link.is_finished()
    }

    pub(super) fn with_wire<T>(
        &mut self,
        counters: &mut Counters,
        act: impl FnOnce(&mut Executor, &mut Wire) -> T,
    ) -> T {
        act(
            &mut self.executor,
            &mut Wire { transfers: &mut self.transfers, link: &mut self.peer.link, counters },
        )
    }

    /// Gives each session that is awake one turn, and the target's commands theirs in between.
    fn execute(&mut self, shared: &mut Shared) -> Poll<()> {
        let mut turns = self.awake.len();
        loop {
            if !self.is_mid_turn {
                ready!(self.run_commands(shared));
            }
            if turns == 0 || self.peer.link.end().is_some() {
                return Poll::Ready(());
            }
            let (link, counters) = (&mut self.peer.link, &mut shared.counters);
            let mut wire = Wire { transfers: &mut self.transfers, link, counters };
            self.is_mid_turn = true;
            ready!(self.sessions[self.awake[0]].take_turn(&mut self.executor, &mut wire, &shared.budget));
            self.is_mid_turn = false;
            self.awake.rotate_left(1);
            turns -= 1;
        }
    }

    fn finish_draining(&mut self, shared: &mut Shared) {
        if self.with_wire(&mut shared.counters, Executor::quiesce).is_ready() {
            let reason = error!(ShuttingDown, "the worker is shutting down");
            self.peer.link.close(Err(reason.clone()));
            self.close(&reason, shared);
        }
    }

    /// Frees what the target had, and says goodbye to its initiators.
    #[cold]
    fn close(&mut self, reason: &Error, shared: &mut Shared) {
        shared.log_end("target", self.peer.address, self.peer.link.end());
        for (_, session) in &mut self.sessions {
            session.reply(&self.transfers);
        }
        self.stir_all(|session| session.close(reason.clone()));
        self.peer.link.close(Ok(()));
        if let Some(id) = self.id.take() {
            shared.client_keys.remove(&id);
        }
        (self.executor, self.queues, self.departures) = (Executor::new(0), HashMap::new(), VecDeque::new());
        (self.phase, self.is_mid_turn) = (Phase::Closed, false);
    }

    /// Sends replies, lets sessions with nothing to do sleep, and drops those that have ended.
    fn attend_sessions(&mut self, shared: &mut Shared) {
        self.awake.retain(|&key| {
            let session = &mut self.sessions[key];
            shared.has_progressed |= session.reply(&self.transfers);
            session.is_awake = session.has_work();
            if session.is_awake || !session.peer.link.is_finished() {
                return session.is_awake;
            }
            let session = self.sessions.remove(key);
            let end = session.peer.link.end();
            shared.log_end("initiator", session.address(), end);
            shared.has_progressed = true;
            if let (Some(queue), Some(end)) = (self.queues.get_mut(&session.rq), end) {
                queue.state = QueueState::Left;
                let outcome = end
                    .clone()
                    .map_err(|cause| cause.context(format_args!("initiator {}", session.address())));
                self.departures.push_back(Report { subject: session.rq, count: 0, outcome });
            }
            false
        });
    }
}

/// The one answer to every wrong claim, which does not tell which part of it was wrong.
pub(super) fn not_admitted() -> Error {
    error!(NotAdmitted, "no target has issued this ticket, or it has been voided")
}
