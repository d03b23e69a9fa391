//! The device itself: keys, queues, the execution of WQEs and the writing of CQEs.
//!
//! A door creates the objects, passes on doorbells, and calls [`Engine::progress`] while there is work. The
//! engine runs on whichever thread calls it. Its requester turns WQEs into packets, and its responder executes
//! them, over a [`Link`] that leads to another engine or back to this one.
//!
//! It is strict: what a card would drop, misread or hang on, it reports as a [`Violation`].

mod acknowledge;
mod cq;
mod datagram;
mod doorbell;
mod express;
mod faults;
#[cfg(test)]
mod fuzz;
mod greeting;
mod host;
mod keys;
mod lane;
mod link;
mod loan;
mod memory;
mod pacing;
mod packet;
mod prefetch;
mod progress;
mod qp;
mod receive;
mod reply;
mod requester;
mod responder;
mod table;
mod transition;
mod umr;
mod violation;

use std::sync::atomic;
use std::time::Instant;

use bareverbs_mlx5::wqe::{DataSegment, UNIT_BYTES};
use bareverbs_uverbs::QpState;
pub use cq::CqConfig;
pub(crate) use faults::Faults;
pub use host::{Event, Host, PortAddress, QpEvent};
pub(crate) use keys::MAX_INDIRECT_ENTRIES;
pub use keys::{IndirectEntry, Key, Translation, right};
pub use link::{Link, LinkId, Links};
pub use loan::MAX_LOAN_BYTES;
pub(crate) use loan::MIN_LOAN_BYTES;
pub use memory::Area;
pub use progress::Pending;
pub use qp::{Path, QpConfig, Receives, Transport};
pub use receive::SrqConfig;
pub use transition::QpAttributes;
pub use violation::Violation;

use self::cq::Cq;
use self::doorbell::WQE_ROOM;
use self::keys::Keys;
use self::qp::Qp;
use self::receive::{MAX_STRIDE, Srq};
use self::table::Table;

/// The longest message, in bytes.
pub const MAX_MESSAGE_BYTES: u32 = 1 << 30;

/// Why the engine has refused a command.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Refused {
    /// The command names an object that does not exist.
    #[error("there is no such object")]
    Missing,
    /// The number is taken, or another object depends on this one.
    #[error("the object is in use")]
    InUse,
    /// A size is impossible.
    #[error("{0} is impossible")]
    BadSize(&'static str),
    /// The command breaks a rule. The host has been told.
    #[error(transparent)]
    Violation(Violation),
}

/// One adapter.
pub struct Engine<H> {
    qps: Table<Qp>,
    core: Core<H>,
}

/// Everything but the queue pairs, so that one of those can be borrowed beside it.
struct Core<H> {
    host: H,
    keys: Keys,
    cqs: Table<Cq>,
    srqs: Table<Srq>,
    links: Links,
    /// The queue pair that datagrams to number 1 go to.
    management_qp: Option<u32>,
    /// Queue pairs that need the clock: to retry, or to flush receives, which have no doorbell.
    timed: Vec<u32>,
    /// Completion queues whose event is held back.
    moderated: Vec<u32>,
    next_timer: Option<Instant>,
    /// Queue pairs that have turned a message away, and tell its sender once a receive is posted.
    starved: Vec<u32>,
    /// Queue pairs whose doorbell record is polled.
    watched: Vec<u32>,
    /// Where a WQE is assembled.
    scratch: Option<Box<[u8; WQE_ROOM]>>,
    /// The same for a receive WQE.
    segments: [DataSegment; MAX_STRIDE / UNIT_BYTES],
    stale_arms: u64,
}

impl<H: Host> Engine<H> {
    /// An adapter with no objects.
    pub fn new(host: H) -> std::io::Result<Self> {
        let core = Core {
            host,
            keys: Keys::default(),
            cqs: Table::default(),
            srqs: Table::default(),
            links: Links::new()?,
            management_qp: None,
            timed: Vec::new(),
            moderated: Vec::new(),
            next_timer: None,
            starved: Vec::new(),
            watched: Vec::new(),
            scratch: None,
            segments: [DataSegment::END_OF_LIST; _],
            stale_arms: 0,
        };
        Ok(Self { qps: Table::default(), core })
    }

    /// The door's side.
    pub fn host(&self) -> &H {
        &self.core.host
    }

    /// The door's side.
    pub fn host_mut(&mut self) -> &mut H {
        &mut self.core.host
    }

    /// The door's side, and the links to other engines.
    pub fn host_and_links(&mut self) -> (&mut H, &mut Links) {
        (&mut self.core.host, &mut self.core.links)
    }

    /// How many arms have been ignored because their sequence number was stale.
    pub fn stale_arms(&self) -> u64 {
        self.core.stale_arms
    }

    /// Creates the memory key whose upper 24 bits are `index`.
    pub fn create_key(&mut self, index: u32, key: Key) -> Result<(), Refused> {
        self.core.keys.table.add(index, key)
    }

    /// A memory key, by its upper 24 bits.
    pub fn key(&self, index: u32) -> Result<&Key, Refused> {
        self.core.keys.table.get(index).ok_or(Refused::Missing)
    }

    /// Destroys a memory key. Neither this engine nor a peer uses its memory again.
    pub fn destroy_key(&mut self, index: u32) -> Result<(), Refused> {
        self.core.links.recall_key(index);
        self.core.keys.table.remove(index).map(drop)
    }

    /// Creates a completion queue.
    pub fn create_cq(&mut self, number: u32, config: CqConfig) -> Result<(), Refused> {
        self.core.cqs.add(number, Cq::new(number, config)?)
    }

    /// Destroys a completion queue that no queue pair uses.
    pub fn destroy_cq(&mut self, number: u32) -> Result<(), Refused> {
        if self.core.cqs.get(number).is_some_and(|cq| cq.users > 0) {
            return Err(Refused::InUse);
        }
        self.core.cqs.remove(number).map(drop)
    }

    /// Creates a shared receive queue.
    pub fn create_srq(&mut self, number: u32, config: SrqConfig) -> Result<(), Refused> {
        self.core.srqs.add(number, Srq::new(number, config)?)
    }

    /// Asks for one [`Event::SrqLimit`] when fewer than `limit` receives are left. 0 withdraws the request.
    pub fn arm_srq(&mut self, number: u32, limit: u16) -> Result<(), Refused> {
        self.core.srqs.get_mut(number).map(|srq| srq.limit = limit).ok_or(Refused::Missing)
    }

    /// The limit that a shared receive queue is armed with.
    pub fn srq_limit(&self, number: u32) -> Result<u16, Refused> {
        self.core.srqs.get(number).map(|srq| srq.limit).ok_or(Refused::Missing)
    }

    /// Destroys a shared receive queue that no queue pair uses.
    pub fn destroy_srq(&mut self, number: u32) -> Result<(), Refused> {
        if self.core.srqs.get(number).is_some_and(|srq| srq.users > 0) {
            return Err(Refused::InUse);
        }
        self.core.srqs.remove(number).map(drop)
    }

    /// Creates a queue pair, or a DC target, in the RESET state.
    pub fn create_qp(&mut self, number: u32, mut config: QpConfig) -> Result<(), Refused> {
        let core = &mut self.core;
        if let Receives::Own { entries, .. } = config.receives
            && !entries.is_power_of_two()
        {
            return Err(core.refuse(Violation::ReceiveRingSize { qp: number, entries }));
        }
        config.check_sizes()?;
        let srq_exists = config.srq().is_none_or(|srq| core.srqs.get(srq).is_some());
        if !srq_exists || !config.cqs().all(|cq| core.cqs.get(cq).is_some()) {
            return Err(Refused::Missing);
        }
        if config.managed_sends {
            config.send_blocks = 0;
        }
        self.qps.add(number, Qp::new(number, config.clone()))?;
        core.count_users(&config, 1);
        if config.transport == Transport::Management {
            core.management_qp = Some(number);
        }
        Ok(())
    }

    /// Moves a queue pair to `state`, setting the attributes that are given.
    pub fn modify_qp(&mut self, number: u32, state: QpState, change: &QpAttributes) -> Result<(), Refused> {
        let qp = self.qps.get_mut(number).ok_or(Refused::Missing)?;
        qp.modify(&mut self.core, state, change).map_err(|violation| self.core.refuse(violation))
    }

    /// A queue pair's state, and every attribute that has been set. The PSNs are those of the next packets.
    pub fn query_qp(&self, number: u32) -> Result<(QpState, QpAttributes), Refused> {
        self.qps.get(number).map(|qp| (qp.state, qp.attributes)).ok_or(Refused::Missing)
    }

    /// What a queue pair was created with.
    pub fn qp_config(&self, number: u32) -> Result<&QpConfig, Refused> {
        self.qps.get(number).map(|qp| &qp.config).ok_or(Refused::Missing)
    }

    /// Destroys a queue pair. The engine never touches its rings or its requests' memory again.
    pub fn destroy_qp(&mut self, number: u32) -> Result<(), Refused> {
        let mut qp = self.qps.remove(number)?;
        let core = &mut self.core;
        qp.reset(core);
        core.count_users(&qp.config, -1);
        core.management_qp.take_if(|management| *management == number);
        if qp.watchers > 0 {
            core.watched.retain(|&watched| watched != number);
        }
        Ok(())
    }

    /// Adds or removes a reason to poll a queue pair's doorbell record, for doorbells that no door can see.
    pub fn watch(&mut self, number: u32, watched: bool) {
        let Some(qp) = self.qps.get_mut(number) else { return };
        qp.follow_record(&mut self.core);
        qp.watchers = if watched { qp.watchers + 1 } else { qp.watchers.saturating_sub(1) };
        self.core.watched.retain(|&other| other != number);
        if qp.watchers > 0 {
            self.core.watched.push(number);
        }
    }
}

impl<H: Host> Core<H> {
    fn refuse(&mut self, violation: Violation) -> Refused {
        self.host.violation(&violation);
        Refused::Violation(violation)
    }

    fn count_users(&mut self, config: &QpConfig, change: i32) {
        for number in config.cqs() {
            self.cqs.get_mut(number).into_iter().for_each(|cq| cq.users += change);
        }
        config
            .srq()
            .and_then(|number| self.srqs.get_mut(number))
            .into_iter()
            .for_each(|srq| srq.users += change);
    }
}
