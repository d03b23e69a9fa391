//! Polling and waiting.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use bareverbs_uverbs::wait_readable;

use super::connect::LISTENER;
use super::roster::Connection;
use super::{ConnectionId, Engine, Event};
use crate::cm::{self, Channel};
use crate::{Completion, Error, ErrorKind, Result};

/// Asking the connection manager is a system call, so an engine that spins does it only this often.
const ASK_EVERY: Duration = Duration::from_micros(250);
/// A stream of completions reads the clock once in this many.
const COMPLETIONS_PER_CLOCK_READING: u8 = 64;

/// The connection manager, and when to ask it next.
pub(super) struct Manager {
    pub(super) channel: Channel,
    /// When it last had nothing to say, unless it may have something now.
    quiet_since: Option<Instant>,
    completions: u8,
}

impl Manager {
    pub(super) fn new(channel: Channel) -> Self {
        Self { channel, quiet_since: None, completions: 0 }
    }

    fn poll(&mut self) -> Result<Option<cm::Event>> {
        if self.quiet_since.is_some_and(|since| since.elapsed() < ASK_EVERY) {
            return Ok(None);
        }
        let event = self.channel.poll();
        self.quiet_since = (!matches!(event, Ok(Some(_)))).then(Instant::now);
        event
    }

    /// Counts a poll, and says whether tasks have had so many that connections get a turn.
    #[inline(always)]
    fn is_overdue(&mut self) -> bool {
        self.completions = self.completions.wrapping_add(1);
        self.completions.is_multiple_of(COMPLETIONS_PER_CLOCK_READING)
    }
}

impl Engine {
    /// Takes the next event, if there is one. An error is the connection manager's, and loses no task.
    #[inline]
    pub fn poll(&mut self) -> Result<Option<Event>> {
        if self.ready.is_empty()
            && !self.manager.as_mut().is_some_and(Manager::is_overdue)
            && let Some(task) = self.cq.poll()
        {
            return Ok(Some(self.report(task)));
        }
        self.poll_everything()
    }

    /// Takes the next event, waiting at most `timeout` for it. A timeout releases no buffer.
    pub fn wait(&mut self, timeout: Duration) -> Result<Event> {
        if let Some(event) = self.poll()? {
            return Ok(event);
        }
        let start = Instant::now();
        let spin = self.options.spin_before_sleep;
        loop {
            let waited = start.elapsed();
            if waited >= spin {
                self.arm()?;
            }
            if let Some(event) = self.poll()? {
                return Ok(event);
            } else if waited >= timeout {
                return Err(self
                    .device
                    .error(ErrorKind::TimedOut, format_args!("nothing happened within {timeout:?}")));
            } else if waited >= spin {
                wait_readable(self.as_fd(), timeout - waited)?;
                if let Some(event) = self.poll()? {
                    return Ok(event);
                }
            }
        }
    }

    /// Makes the descriptor readable at the next event, and has the next [`poll`](Self::poll) miss none.
    pub fn arm(&mut self) -> Result<()> {
        self.manager.iter_mut().for_each(|manager| manager.quiet_since = None);
        self.cq.arm()
    }

    /// Moves every completion into the queue of events.
    pub(super) fn drain(&mut self) {
        self.close_broken(BTreeMap::new());
    }

    /// Empties the completion queue, and then closes the `broken` connections and those that turn out to be. Each
    /// close searches that queue, so thousands that break together must not find it full.
    #[cold]
    fn close_broken(&mut self, mut broken: BTreeMap<u64, Error>) {
        while let Some(task) = self.cq.poll() {
            self.note_failure(&task, &mut broken);
            self.ready.push_back(Event::Completed(ConnectionId::from_tag(task.tag()), task));
        }
        broken.into_iter().for_each(|(tag, cause)| self.close(ConnectionId::from_tag(tag), Some(cause)));
    }

    /// A task that has failed has broken its connection, unless that is a DC target, which serves others too.
    fn note_failure(&self, task: &Completion, broken: &mut BTreeMap<u64, Error>) {
        let is_target =
            matches!(self.roster.get(ConnectionId::from_tag(task.tag())), Some(Connection::Target(_)));
        if !is_target && !broken.contains_key(&task.tag()) {
            broken.extend(task.check().err().map(|cause| (task.tag(), cause)));
        }
    }

    #[inline(always)]
    fn report(&mut self, task: Completion) -> Event {
        if !task.is_ok() {
            let mut broken = BTreeMap::new();
            self.note_failure(&task, &mut broken);
            self.close_broken(broken);
        }
        Event::Completed(ConnectionId::from_tag(task.tag()), task)
    }

    #[inline(never)]
    fn poll_everything(&mut self) -> Result<Option<Event>> {
        while self.ready.is_empty()
            && let Some(manager) = &mut self.manager
            && let Some(event) = manager.poll()?
        {
            self.attend(event);
        }
        let Some(event) = self.ready.pop_front() else {
            return Ok(self.cq.poll().map(|task| self.report(task)));
        };
        if let Event::Closed(id, _) = event {
            self.roster.vacate(id);
        }
        Ok(Some(event))
    }

    fn attend(&mut self, cm::Event { tag, kind }: cm::Event) {
        let id = ConnectionId::from_tag(tag);
        match kind {
            cm::EventKind::Request(incoming) => self.ready.push_back(Event::Request(incoming)),
            cm::EventKind::RequestFailed(error) => self.ready.push_back(Event::RequestFailed(error)),
            cm::EventKind::Failed(error) if tag == LISTENER => {
                self.ready.push_back(Event::ListenerFailed(error))
            }
            cm::EventKind::Failed(error) => self.close(id, Some(error)),
            cm::EventKind::Disconnected => self.close(id, None),
            cm::EventKind::Established => self.ready.push_back(Event::Connected(id)),
            cm::EventKind::Accepted => {
                let Some(Connection::Reliable(qp, Some(link))) = self.roster.get_mut(id) else { return };
                match link.establish(qp) {
                    Ok(()) => self.ready.push_back(Event::Connected(id)),
                    Err(error) => self.close(id, Some(error)),
                }
            }
            cm::EventKind::AddressChanged => {}
        }
    }
}
