//! An engine's connections, by id.

use std::fmt;

use crate::cm::Link;
use crate::{AddressHandle, Completion, DcInitiator, DcTarget, Error, ErrorKind, QueuePair, Result};

/// Names one connection of an [`Engine`](super::Engine). No later connection has the same id.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId {
    index: u32,
    /// Never 0, so that no id is the tag of a listener or of the shared receive queue.
    generation: u32,
}

impl ConnectionId {
    /// A number below the engine's [limit](super::EngineOptions::max_connections), for tables of your own. A
    /// connection that is made after this one's [`Closed`](super::Event::Closed) may have it again.
    #[inline]
    pub fn index(self) -> usize {
        self.index as usize
    }

    /// The connection of a task that [`shutdown`](super::Engine::shutdown) returned. A shared receive that no
    /// message has used has none.
    pub fn of(task: &Completion) -> Option<Self> {
        Some(Self::from_tag(task.tag())).filter(|id| id.generation != 0)
    }

    #[inline(always)]
    pub(super) fn from_tag(tag: u64) -> Self {
        Self { index: tag as u32, generation: (tag >> 32) as u32 }
    }

    pub(super) fn tag(self) -> u64 {
        u64::from(self.generation) << 32 | u64::from(self.index)
    }
}

impl fmt::Display for ConnectionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "connection {}.{}", self.index, self.generation)
    }
}

impl fmt::Debug for ConnectionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[expect(clippy::large_enum_variant, reason = "the large one is the common one, and is on the fast path")]
pub(super) enum Connection {
    /// Made by address if it has a link, and otherwise by descriptor.
    Reliable(QueuePair, Option<Link>),
    /// An initiator of its own keeps one target's failure from the others.
    Initiator(Box<(DcInitiator, AddressHandle)>),
    Target(Box<DcTarget>),
}

struct Slot {
    id: ConnectionId,
    connection: Option<Connection>,
}

pub(super) struct Roster {
    slots: Vec<Slot>,
    vacant: Vec<u32>,
    limit: u32,
}

impl Roster {
    pub(super) fn new(limit: u32) -> Self {
        Self { slots: Vec::new(), vacant: Vec::new(), limit }
    }

    /// Adds the connection that `make` builds around its tag.
    pub(super) fn add(&mut self, make: impl FnOnce(u64) -> Result<Connection>) -> Result<ConnectionId> {
        if self.vacant.is_empty() && self.slots.len() < self.limit as usize {
            let index = self.slots.len() as u32;
            self.slots.push(Slot { id: ConnectionId { index, generation: 1 }, connection: None });
            self.vacant.push(index);
        }
        let Some(&index) = self.vacant.last() else {
            let message = format!("the engine has its limit of {} connections", self.limit);
            return Err(
                Error::new(ErrorKind::Exhausted, message).advice("raise `EngineOptions::max_connections`")
            );
        };
        let slot = &mut self.slots[index as usize];
        slot.connection = Some(make(slot.id.tag())?);
        self.vacant.pop();
        Ok(slot.id)
    }

    #[inline(always)]
    pub(super) fn get(&self, id: ConnectionId) -> Option<&Connection> {
        self.slots.get(id.index()).filter(|slot| slot.id == id)?.connection.as_ref()
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        self.slots.get_mut(id.index()).filter(|slot| slot.id == id)?.connection.as_mut()
    }

    /// Takes a connection out. Its index stays taken until it is [vacated](Self::vacate).
    pub(super) fn take(&mut self, id: ConnectionId) -> Option<Connection> {
        self.slots.get_mut(id.index()).filter(|slot| slot.id == id)?.connection.take()
    }

    pub(super) fn vacate(&mut self, id: ConnectionId) {
        // A slot that has used up its generations is retired.
        if let Some(generation) = id.generation.checked_add(1) {
            self.slots[id.index()].id.generation = generation;
            self.vacant.push(id.index);
        }
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = ConnectionId> {
        self.slots.iter().filter(|slot| slot.connection.is_some()).map(|slot| slot.id)
    }
}
