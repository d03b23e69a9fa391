//! The state of a channel's listeners and connections, and how events and deadlines change it.

use std::collections::{BTreeSet, HashMap};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Instant;

use bareverbs_uverbs::cm::abi::{self, event};
use bareverbs_uverbs::cm::{self, Id};

use super::attempt::Attempt;
use super::{CmOptions, Event, EventKind, Incoming, address, failure};
use crate::{Device, Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Listening,
    /// A client looks for the address and the route.
    Resolving,
    /// A client waits for the server's answer.
    Requested,
    /// A client has the answer, and its owner has yet to establish.
    Answered,
    /// A server waits for the client's confirmation.
    Accepted,
    Connected,
    /// This side waits for the peer to acknowledge its disconnect.
    Closing,
    Ended,
}

/// A listener or one end of a connection.
pub(super) struct Entry {
    /// Gone once it has ended.
    pub(super) id: Option<Id>,
    pub(super) phase: Phase,
    pub(super) tag: u64,
    pub(super) options: CmOptions,
    pub(super) local: SocketAddr,
    pub(super) peer: SocketAddr,
    pub(super) offer: abi::ConnParam,
    pub(super) peer_data: Vec<u8>,
    pub(super) attempt: Option<Attempt>,
    deadline: Option<Instant>,
}

/// What a step needs beside its entry.
#[derive(Clone, Copy)]
pub(super) struct Surroundings<'a> {
    pub(super) device: &'a Device,
    pub(super) manager: &'a cm::Channel,
}

impl Entry {
    pub(super) fn new(phase: Phase, tag: u64, options: &CmOptions) -> Self {
        let unknown = (Ipv4Addr::UNSPECIFIED, 0).into();
        Self {
            id: None,
            phase,
            tag,
            options: options.clone(),
            local: unknown,
            peer: unknown,
            offer: abi::ConnParam::default(),
            peer_data: Vec::new(),
            attempt: None,
            deadline: None,
        }
    }

    pub(super) fn id(&self) -> Result<&Id> {
        self.id.as_ref().ok_or_else(failure::ended)
    }

    /// Begins with a client's current address, or with the first behind it that does not fail at once.
    pub(super) fn dial(&mut self, uid: u64, manager: &cm::Channel) -> Result<()> {
        (self.id, self.phase) = (None, Phase::Resolving);
        let attempt = self.attempt.as_mut().ok_or_else(failure::ended)?;
        while self.id.is_none() {
            self.peer = attempt.peer();
            match attempt.begin(manager, uid, &self.options) {
                Ok(id) => self.id = Some(id),
                Err(error) if attempt.skip(&error) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Says whose error it is.
    pub(super) fn named(&self, error: Error, device: &Device) -> Error {
        let subject = match self.phase {
            Phase::Listening => format!("listening on {}", self.local),
            Phase::Resolving | Phase::Requested | Phase::Answered => {
                format!("cannot connect to {}", self.peer)
            }
            Phase::Accepted => format!("cannot accept {}", self.peer),
            _ => format!("the connection with {}", self.peer),
        };
        error.context(subject).context(device.name())
    }

    /// Takes one step, and returns what the owner must be told.
    fn step(&mut self, (raw, new_id): cm::Delivery, around: Surroundings<'_>) -> Result<Option<EventKind>> {
        match (raw.event, self.phase) {
            (event::CONNECT_REQUEST, Phase::Listening) => {
                // A request that cannot be examined is rejected by being dropped, and spares the listener.
                return Ok(new_id.and_then(|id| match Incoming::admit(id, &raw, self, around.device) {
                    Ok(incoming) => incoming.map(EventKind::Request),
                    // The client has left already.
                    Err(error) if error.errno() == Some(libc::EINVAL) => None,
                    Err(error) => {
                        let error =
                            error.context("a client was rejected, since its request could not be examined");
                        Some(EventKind::RequestFailed(self.named(error, around.device)))
                    }
                }));
            }
            (event::ADDR_RESOLVED, Phase::Resolving) => {
                let found = self.id()?.addresses()?;
                if address::is_on(&found, around.device) {
                    (self.local, self.peer) =
                        (address::reported(&found.src_addr), address::reported(&found.dst_addr));
                    self.id()?.resolve_route(self.options.timeout)?;
                } else if self.attempt.as_mut().is_some_and(|attempt| attempt.insist_on_device(&self.options))
                {
                    self.dial(raw.uid, around.manager)?;
                } else {
                    return Err(failure::other_adapter(&found));
                }
            }
            (event::ADDR_ERROR, Phase::Resolving) => {
                if !self.attempt.as_mut().is_some_and(|attempt| attempt.resolving_time.renew(&raw)) {
                    return Err(failure::of_event(&raw));
                }
                self.dial(raw.uid, around.manager)?;
            }
            (event::ROUTE_RESOLVED, Phase::Resolving) => {
                self.attempt.as_ref().ok_or_else(failure::ended)?.send_request(
                    self.id()?,
                    &self.offer,
                    self.local.port(),
                )?;
                self.phase = Phase::Requested;
            }
            (event::CONNECT_RESPONSE, Phase::Requested) => {
                (self.phase, self.attempt) = (Phase::Answered, None);
                self.peer_data = raw.conn_param().data().to_vec();
                return Ok(Some(EventKind::Accepted));
            }
            (event::ESTABLISHED, Phase::Accepted) => {
                self.phase = Phase::Connected;
                return Ok(Some(EventKind::Established));
            }
            // A server that gives up just before the confirmation arrives rejects a client that is connected.
            (event::DISCONNECTED, _) | (event::REJECTED, Phase::Connected | Phase::Closing) => {
                return Ok(Some(EventKind::Disconnected));
            }
            (event::ADDR_CHANGE, _) => return Ok(Some(EventKind::AddressChanged)),
            (event::REJECTED, Phase::Accepted) => return Err(failure::ended()),
            (
                event::ADDR_ERROR
                | event::ROUTE_ERROR
                | event::CONNECT_ERROR
                | event::UNREACHABLE
                | event::REJECTED
                | event::DEVICE_REMOVAL,
                _,
            ) => return Err(failure::of_event(&raw)),
            _ => {}
        }
        Ok(None)
    }
}

#[derive(Default)]
pub(super) struct Table {
    entries: HashMap<u64, Entry>,
    deadlines: BTreeSet<(Instant, u64)>,
    latest_uid: u64,
}

impl Table {
    /// A number that no entry has had, and that is not 0.
    pub(super) fn new_uid(&mut self) -> u64 {
        self.latest_uid += 1;
        self.latest_uid
    }

    pub(super) fn insert(&mut self, uid: u64, entry: Entry) {
        let is_listener = entry.phase == Phase::Listening;
        self.entries.insert(uid, entry);
        if !is_listener {
            self.start_clock(uid);
        }
    }

    pub(super) fn entry(&mut self, uid: u64) -> &mut Entry {
        self.entries.get_mut(&uid).expect("an entry lives as long as its link")
    }

    pub(super) fn remove(&mut self, uid: u64) -> Option<Entry> {
        self.stop_clock(uid);
        self.entries.remove(&uid)
    }

    pub(super) fn start_clock(&mut self, uid: u64) {
        self.stop_clock(uid);
        let entry = self.entry(uid);
        entry.deadline = Instant::now().checked_add(entry.options.timeout);
        let deadline = entry.deadline;
        self.deadlines.extend(deadline.map(|deadline| (deadline, uid)));
    }

    fn stop_clock(&mut self, uid: u64) {
        if let Some(deadline) = self.entry(uid).deadline.take() {
            self.deadlines.remove(&(deadline, uid));
        }
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    /// Applies one of the connection manager's events.
    pub(super) fn apply(&mut self, delivery: cm::Delivery, around: Surroundings<'_>) -> Option<Event> {
        let uid = delivery.0.uid;
        let entry = self.entries.get_mut(&uid).filter(|entry| entry.phase != Phase::Ended)?;
        let stepped = entry.step(delivery, around).or_else(|error| {
            match entry.attempt.as_mut().is_some_and(|attempt| attempt.skip(&error)) {
                true => entry.dial(uid, around.manager).map(|()| None),
                false => Err(error),
            }
        });
        let kind =
            stepped.unwrap_or_else(|error| Some(EventKind::Failed(entry.named(error, around.device))))?;
        Some(self.report(uid, kind))
    }

    /// Ends the entry whose deadline passed first, if one has.
    pub(super) fn expire(&mut self, device: &Device) -> Option<Event> {
        let &(_, uid) = self.deadlines.first().filter(|(deadline, _)| *deadline <= Instant::now())?;
        let entry = self.entry(uid);
        let timeout = entry.options.timeout;
        let kind = match entry.phase {
            Phase::Closing => EventKind::Disconnected,
            Phase::Resolving => EventKind::Failed(entry.named(failure::unresolved(timeout), device)),
            _ => EventKind::Failed(entry.named(failure::silent(Some(timeout)), device)),
        };
        Some(self.report(uid, kind))
    }

    fn report(&mut self, uid: u64, kind: EventKind) -> Event {
        match kind {
            EventKind::Accepted | EventKind::Established => self.stop_clock(uid),
            EventKind::Disconnected | EventKind::Failed(_) => self.end(uid),
            _ => {}
        }
        Event { tag: self.entry(uid).tag, kind }
    }

    /// Destroys the id, which sends the peer whichever reply or rejection it is owed.
    fn end(&mut self, uid: u64) {
        self.stop_clock(uid);
        let entry = self.entry(uid);
        (entry.id, entry.attempt, entry.phase) = (None, None, Phase::Ended);
    }
}
