//! The loop: polling, keeping time, sleeping, and handing events to the application.

use std::mem;
use std::time::{Duration, Instant};

use crate::connection::Due;
use crate::link::Phase;
use crate::options::after;
use crate::wire::{Kind, flag};
use crate::{ConnectionId, Context, Error, ErrorKind, Event, Result};

/// Reading the clock costs many polls.
const POLLS_PER_CLOCK_READING: u32 = 64;
/// How often a loop that does not sleep asks the kernel about its descriptors.
const GLANCE_INTERVAL: Duration = Duration::from_micros(500);

pub(super) fn deadline_in(timeout: Duration) -> Option<Instant> {
    (timeout != Duration::MAX).then(|| after(Instant::now(), timeout))
}

impl Context {
    /// Hands every event to `handler` until the loop is [stopped](Self::stop), `timeout` has passed, or the handler
    /// fails. `Duration::MAX` is no timeout. Events that were not handled stay for the next call.
    ///
    /// What the handler sends while more events are waiting goes out together, after the last of them.
    pub fn run(
        &mut self,
        timeout: Duration,
        mut handler: impl FnMut(&mut Self, Event) -> Result<()>,
    ) -> Result<()> {
        let deadline = deadline_in(timeout);
        loop {
            self.advance(deadline, 0, true)?;
            self.dispatch(&mut handler)?;
            if self.core.handle.take_stop() || deadline.is_some_and(|deadline| deadline <= self.core.now) {
                return Ok(());
            }
        }
    }

    /// As [`run`](Self::run), but returns after the first events, with their number.
    pub fn run_once(
        &mut self,
        timeout: Duration,
        mut handler: impl FnMut(&mut Self, Event) -> Result<()>,
    ) -> Result<usize> {
        self.advance(deadline_in(timeout), 0, true)?;
        let count = self.dispatch(&mut handler)?;
        self.core.handle.take_stop();
        Ok(count)
    }

    /// Looks at the completion queue once, and handles the events that it has. Returns their number.
    ///
    /// This is for a thread that spins in a loop of its own: only every 64th call sees to timers and descriptors.
    #[inline]
    pub fn poll(&mut self, mut handler: impl FnMut(&mut Self, Event) -> Result<()>) -> Result<usize> {
        self.flush();
        self.take_completion();
        self.polls = self.polls.wrapping_add(1);
        if self.polls.is_multiple_of(POLLS_PER_CLOCK_READING) {
            self.keep_time(Instant::now())?;
        }
        if self.core.events.is_empty() {
            return Ok(0);
        }
        let count = self.dispatch(&mut handler)?;
        self.core.handle.take_stop();
        Ok(count)
    }

    /// Runs until there is an event, and returns it. `None` means that `timeout` has passed, or a stop.
    pub fn next_event(&mut self, timeout: Duration) -> Result<Option<Event>> {
        let deadline = deadline_in(timeout);
        loop {
            let is_over = !self.advance(deadline, 0, true)?;
            if self.core.handle.take_stop() {
                return Ok(None);
            }
            let event = self.take_event();
            if event.is_some() || is_over {
                self.flush();
                return Ok(event);
            }
        }
    }

    /// Makes the present or the next [`run`](Self::run) return, when the event in hand has been handled. Other
    /// threads use a [handle](Self::handle).
    pub fn stop(&self) {
        self.core.handle.stop();
    }

    /// How many events are waiting. In a handler, 0 means that its event is the last of a batch.
    #[inline]
    pub fn pending_events(&self) -> usize {
        self.core.events.len()
    }

    /// Readies the context's [descriptor](std::os::fd::AsFd) for a loop of your own, and returns whether you may
    /// wait for it to be readable. If not, there is work: call [`run_once`](Self::run_once) with no time, and ask
    /// again. Ask after every other use of the context, too.
    pub fn prepare_to_wait(&mut self) -> Result<bool> {
        self.next_glance = Instant::now();
        self.keep_time(self.next_glance)?;
        Ok(self.prepare_to_sleep()? && self.core.events.is_empty())
    }

    #[inline(always)]
    fn dispatch(&mut self, handler: &mut impl FnMut(&mut Self, Event) -> Result<()>) -> Result<usize> {
        let (was_corked, mut count, mut outcome) = (self.is_corked, 0, Ok(()));
        // A handler that keeps making events must not keep the loop from its other duties.
        for _ in 0..self.core.events.len() {
            if outcome.is_err() || self.core.handle.is_stopping() {
                break;
            }
            let Some(event) = self.take_event() else { break };
            self.is_corked = was_corked || !self.core.events.is_empty();
            outcome = handler(self, event);
            count += 1;
        }
        self.is_corked = was_corked;
        self.flush();
        outcome.map(|()| count)
    }

    #[inline(always)]
    fn take_event(&mut self) -> Option<Event> {
        loop {
            let is_plain = match self.core.events.front()? {
                Event::Request(request) => !request.record.has(flag::RECEIPT),
                Event::Message(incoming) => !incoming.record.has(flag::RECEIPT),
                event => matches!(event, Event::Response(_)),
            };
            if is_plain || self.prepare_first_event() {
                return self.core.events.pop_front();
            }
        }
    }

    /// Does what falls due as the first event is handed over. Returns false if it has dropped that as stale.
    #[inline(never)]
    fn prepare_first_event(&mut self) -> bool {
        let incoming = match &mut self.core.events[0] {
            Event::Request(request) => &request.incoming,
            Event::Message(incoming) => incoming,
            other => {
                let is_current = self.poller.hand_over(other);
                self.core.events.pop_front_if(|_| !is_current);
                return is_current;
            }
        };
        if let Some(connection) = self.connections.get_mut(incoming.connection().0) {
            connection.submit_reply(Kind::Receipt, incoming.serial());
            connection.ledger.put_on_agenda();
        }
        true
    }

    /// Works until more than `known` events are waiting, and returns true, or until the deadline or a stop.
    #[inline]
    pub(super) fn advance(
        &mut self,
        deadline: Option<Instant>,
        known: usize,
        heed_stop: bool,
    ) -> Result<bool> {
        loop {
            self.flush();
            let now = Instant::now();
            let is_late = deadline.is_some_and(|deadline| deadline <= now);
            if is_late {
                self.next_glance = now;
            }
            self.keep_time(now)?;
            let mut was_busy = false;
            for _ in 0..POLLS_PER_CLOCK_READING {
                if self.core.events.len() > known {
                    self.last_activity = now;
                    return Ok(true);
                }
                self.flush();
                match self.take_completion() {
                    true => was_busy = true,
                    false if is_late || self.core.options.spin_before_sleep.is_zero() => break,
                    false => {}
                }
            }
            if self.core.events.len() > known {
                self.last_activity = now;
                return Ok(true);
            } else if is_late || heed_stop && self.core.handle.is_stopping() {
                return Ok(false);
            } else if was_busy {
                self.last_activity = now;
            } else if now.saturating_duration_since(self.last_activity) >= self.core.options.spin_before_sleep
                && self.prepare_to_sleep()?
                && self.core.events.len() == known
            {
                self.core.counters().sleeps.add(1);
                self.consult_kernel(deadline.map_or(Duration::MAX, |deadline| deadline - now))?;
            }
        }
    }

    /// Sends what is owed, and arms the descriptors. Returns false if a completion has come meanwhile.
    fn prepare_to_sleep(&mut self) -> Result<bool> {
        self.send_lazy_acks();
        self.cq.arm()?;
        if self.take_completion() {
            return Ok(false);
        }
        self.poller.set_alarm(self.core.next_scan)?;
        Ok(true)
    }

    fn send_lazy_acks(&mut self) {
        while let Some(id) = self.core.lazy_acks.pop() {
            if let Some(connection) = self.connections.get_mut(id.0) {
                connection.acknowledge_now();
            }
        }
        self.flush();
    }

    #[inline]
    fn keep_time(&mut self, now: Instant) -> Result<()> {
        self.core.now = now;
        if now >= self.core.next_scan {
            self.scan();
        }
        if now >= self.next_glance {
            self.send_lazy_acks();
            self.consult_kernel(Duration::ZERO)?;
        }
        self.poller.collect(now, &mut self.core.events);
        Ok(())
    }

    fn consult_kernel(&mut self, timeout: Duration) -> Result<()> {
        let has_news = self.poller.wait(timeout, &mut self.core.events)?;
        self.core.now = Instant::now();
        self.next_glance = self.core.now + GLANCE_INTERVAL;
        if has_news { self.hear_manager() } else { Ok(()) }
    }

    /// Sees to every deadline that has passed.
    #[cold]
    fn scan(&mut self) {
        // What has arrived in time counts, however late the loop looks at it.
        self.take_all_completions();
        let now = self.core.now;
        self.core.next_scan = after(now, Duration::MAX);
        for id in self.connections.keys().map(ConnectionId).collect::<Vec<_>>() {
            let connection = &mut self.connections[id.0];
            match (connection.tick(&mut self.core), connection.link) {
                (Some(Due::Dial), _) => self.redial(id),
                (Some(Due::LoseLink(cause)), Some(link)) => self.lose_link(link, cause),
                (Some(Due::End(error)), _) => self.end_connection(id, Some(error)),
                _ => {}
            }
        }
        let unfinished = self.links.iter().filter(|(_, link)| !matches!(link.phase, Phase::Carrying(_)));
        for (key, deadline) in unfinished.map(|(key, link)| (key, link.deadline)).collect::<Vec<_>>() {
            match deadline <= now {
                true => self.lose_link(key, Error::new(ErrorKind::TimedOut, "the setup has timed out")),
                false => self.core.schedule(deadline),
            }
        }
        for (deadline, session) in mem::take(&mut self.expected) {
            if deadline > now {
                self.core.schedule(deadline);
                self.expected.push((deadline, session));
            } else if session.end_if_unused() {
                self.core.events.push_back(Event::SessionEnded(session));
            }
        }
    }
}
