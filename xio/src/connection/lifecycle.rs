//! Coming up, losing a link, keepalive, and closing.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use super::{Closing, Connection, Control, Inbox, State};
use crate::context::Core;
use crate::link::{Link, Loan, Task, Transfer};
use crate::options::after;
use crate::wire::{Lane, Purpose, Terms};
use crate::{Error, ErrorKind, Event, Result, SendError};

const MAX_REDIRECTS: u8 = 8;

/// What the clock asks of the context.
pub(crate) enum Due {
    Dial,
    /// The link counts as lost.
    LoseLink(Error),
    End(Error),
}

/// The reason in an abort record: a code in place of the serial number, and text.
pub(crate) struct Farewell;

impl Farewell {
    const CODES: [ErrorKind; 3] = [ErrorKind::Closed, ErrorKind::Protocol, ErrorKind::Refused];

    pub(crate) fn code(error: &Error) -> u64 {
        Self::CODES.iter().position(|&kind| kind == error.kind()).unwrap_or(0) as u64
    }

    pub(crate) fn parse(code: u64, text: &[u8]) -> Error {
        let kind = usize::try_from(code).ok().and_then(|code| Self::CODES.get(code));
        let text = crate::text::printable(&String::from_utf8_lossy(text));
        Error::new(*kind.unwrap_or(&ErrorKind::Closed), format_args!("the peer has hung up: {text}"))
    }
}

impl Connection {
    /// What this side says in its hello or welcome.
    pub(crate) fn terms(&self, purpose: Purpose) -> Terms {
        let session = &self.membership.session;
        Terms {
            purpose,
            session: session.state().token.unwrap_or_default(),
            connection: self.token.unwrap_or_default(),
            window: self.window,
            max_message_bytes: self.options.max_message_bytes,
            patience: self.own_patience(),
            delivered: Lane::BOTH.map(|lane| self.inboxes[lane].delivered.messages),
        }
    }

    fn own_patience(&self) -> Duration {
        match self.membership.session.is_client() {
            true => self.options.reconnect.as_ref().map_or(Duration::ZERO, |reconnect| reconnect.timeout),
            false => self.options.resume_timeout,
        }
    }

    /// Fails if the client has been sent on too often.
    pub(crate) fn count_redirect(&mut self) -> Result<()> {
        match &mut self.state {
            State::Opening { redirects } if *redirects < MAX_REDIRECTS => *redirects += 1,
            _ => {
                return Err(Error::protocol(format_args!("more than {MAX_REDIRECTS} redirections in a row")));
            }
        }
        Ok(())
    }

    /// Begins to use a link whose setup has ended with the peer's `terms`.
    pub(crate) fn attach(&mut self, terms: &Terms, link: &mut Link, core: &mut Core) -> Result<()> {
        for lane in Lane::BOTH {
            let Some(count) = terms.delivered[lane].checked_sub(self.outboxes[lane].acknowledged.messages)
            else {
                return Err(Error::protocol("the peer has forgotten messages that it had acknowledged"));
            };
            self.acknowledge(lane, count, link, core)?;
        }
        self.control = Control::default();
        self.rewind(core);
        if let State::Broken { .. } = self.state {
            self.control.window = true;
            self.cancels_allowed = self.replies_owed;
            core.counters().reconnects.add(1);
            core.events.push_back(Event::Reconnected(self.id()));
        } else {
            (self.peer_window, self.peer_max_message_bytes) = (terms.window, terms.max_message_bytes);
            self.patience = self.own_patience().min(terms.patience);
            core.events.push_back(Event::Connected(self.id()));
        }
        if let Some(manager) = &link.manager {
            self.local_addr = Some(manager.local_addr());
        }
        self.traffic_class = link.qp.query().ok().map(|attributes| attributes.traffic_class);
        self.last_heard = Instant::now();
        self.state = State::Up { probes: 0, last_probe: self.last_heard };
        if let Some(keepalive) = &self.options.keepalive {
            core.schedule(after(self.last_heard, keepalive.idle));
        }
        self.ledger.put_on_agenda();
        Ok(())
    }

    /// Takes back what a stopped link had. Direct transfers cannot be repeated safely, and fail.
    pub(crate) fn detach(
        &mut self,
        (loans, transfers): (Vec<Loan>, Vec<Transfer>),
        cause: &Error,
        core: &mut Core,
    ) {
        self.link = None;
        loans.into_iter().for_each(|loan| self.end_loan(loan, core));
        for transfer in transfers {
            if let Task::Read(serial) | Task::Write(serial) = transfer.task {
                self.take_back(serial, transfer.message, core);
                self.drop_call(serial, cause.clone(), core);
            } else {
                self.shelve_read(transfer);
            }
        }
        self.empty_inboxes();
    }

    /// Waits for a new link, if both sides have agreed to and `cause` allows. Returns whether it does.
    pub(crate) fn await_link(&mut self, cause: &Error, core: &mut Core) -> bool {
        let (now, is_client) = (Instant::now(), self.membership.session.is_client());
        match (&mut self.state, &self.options.reconnect) {
            (State::Broken { retry_at, delay, .. }, Some(reconnect)) if is_client => {
                let at = after(now, jittered(*delay));
                (*retry_at, *delay) = (Some(at), delay.saturating_mul(2).min(reconnect.max_delay));
                core.schedule(at);
            }
            (State::Broken { .. }, _) => {}
            (State::Up { .. }, reconnect) if !self.patience.is_zero() && self.closing.is_none() => {
                self.state = State::Broken {
                    cause: cause.clone(),
                    give_up_at: after(now, self.patience),
                    retry_at: is_client.then_some(now),
                    delay: reconnect.as_ref().map_or(Duration::ZERO, |reconnect| reconnect.first_delay),
                };
                core.schedule(now);
                core.events.push_back(Event::Reconnecting { connection: self.id(), cause: cause.clone() });
            }
            _ => return false,
        }
        true
    }

    /// Does what has fallen due, and schedules the next look.
    pub(crate) fn tick(&mut self, core: &mut Core) -> Option<Due> {
        self.expire(core);
        let now = core.now;
        let mut next =
            [self.calls.next_deadline, self.closing.as_ref().map(|closing| closing.deadline), None, None];
        if next[1].is_some_and(|deadline| deadline <= now) {
            return Some(Due::End(Error::new(ErrorKind::TimedOut, "the close has reached its deadline")));
        }
        let mut due = None;
        match (&mut self.state, &self.options.keepalive) {
            (State::Broken { cause, give_up_at, .. }, _) if *give_up_at <= now => {
                let message =
                    format!("no new link within {:?}; the old one was lost thus: {cause}", self.patience);
                return Some(Due::End(Error::new(ErrorKind::Disconnected, message)));
            }
            (State::Broken { give_up_at, retry_at, .. }, _) => {
                due = retry_at.take_if(|at| *at <= now).map(|_| Due::Dial);
                (next[2], next[3]) = (Some(*give_up_at), *retry_at);
            }
            (State::Up { probes, last_probe }, Some(keepalive)) => {
                let mut at = match *probes {
                    0 => after(self.last_heard, keepalive.idle),
                    _ => after(*last_probe, keepalive.interval),
                };
                if at <= now && *probes == keepalive.probes {
                    let silence = now.saturating_duration_since(self.last_heard);
                    let message =
                        format!("the peer has been silent for {silence:.1?}, through {probes} probes");
                    due = Some(Due::LoseLink(Error::new(ErrorKind::TimedOut, message)));
                } else if at <= now {
                    (*probes, *last_probe, at) = (*probes + 1, now, after(now, keepalive.interval));
                    self.control.ping = true;
                    self.ledger.put_on_agenda();
                    core.counters().probes_sent.add(1);
                }
                // An answer starts the idle time afresh, which may end before the probe's interval does.
                (next[2], next[3]) = (Some(at), Some(after(now, keepalive.idle)));
            }
            _ => {}
        }
        next.into_iter().flatten().for_each(|at| core.schedule(at));
        due
    }

    pub(super) fn begin_close(&mut self, timeout: Duration, core: &mut Core) -> &mut Closing {
        let deadline = after(Instant::now(), timeout);
        core.schedule(deadline);
        self.control.ack |= self.inboxes.iter().any(Inbox::owes_acks);
        self.ledger.put_on_agenda();
        let closing =
            self.closing.get_or_insert(Closing { deadline, finish_sent: false, finish_received: false });
        closing.deadline = closing.deadline.min(deadline);
        closing
    }

    pub(crate) fn close(&mut self, timeout: Duration, core: &mut Core) {
        self.begin_close(timeout, core);
    }

    /// Whether both sides have said their last, and this one has nothing unfinished.
    #[inline]
    pub(crate) fn has_wound_down(&self) -> bool {
        self.closing.as_ref().is_some_and(|closing| closing.finish_sent && closing.finish_received)
            && self.calls.unfinished().messages == 0
            && self.replies_owed == 0
            && self.inboxes.iter().all(|inbox| inbox.queue.is_empty())
    }

    /// Whether the peer has also been told all that it is waiting for.
    #[inline]
    pub(crate) fn has_closed(&self, link: &Link) -> bool {
        self.has_wound_down()
            && !self.inboxes.iter().any(Inbox::owes_acks)
            && link.framing.is_drained()
            && !link.holds_messages()
    }

    /// Fails whatever is left, and reports the end. It has been [detached](Self::detach).
    pub(crate) fn end(mut self, error: Option<Error>, core: &mut Core) {
        let (connection, cause) = (self.id(), error.clone().unwrap_or(ErrorKind::Closed.into()));
        for serial in self.calls.serials(|_| true) {
            self.report_failure(serial, cause.clone(), core);
        }
        for outgoing in
            self.outboxes[Lane::Replies].queue.drain(..).filter(|outgoing| outgoing.message.is_some())
        {
            core.fail(
                connection,
                outgoing.serial,
                true,
                SendError { error: cause.clone(), message: outgoing.message },
            );
        }
        core.events.push_back(Event::Closed { connection, tag: self.tag, error });
        if self.membership.leave() {
            core.events.push_back(Event::SessionEnded(self.membership.session.clone()));
        }
    }
}

/// Keeps clients that lost their links together from coming back together.
fn jittered(delay: Duration) -> Duration {
    delay - (delay / 2048).saturating_mul(RandomState::new().hash_one(()) as u32 % 1024)
}
