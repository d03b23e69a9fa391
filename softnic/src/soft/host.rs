//! The machine around `soft0`'s engine: this process.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Write};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use bareverbs_uverbs::Gid;
use bareverbs_uverbs::abi::verbs::event;
use nix::time::{ClockId, clock_gettime};

use super::events::{Channel, Listener};
use super::fabric::Fabric;
use super::identity::GIDS;
use super::service::Schedule;
use crate::engine::{Event, Host, LinkId, Links, PortAddress, QpEvent, Violation};

const STRICT_VARIABLE: &str = "BAREVERBS_SOFT_STRICT";
const VIOLATIONS_KEPT: usize = 256;
/// Keys below this have a meaning of their own, such as the end of a receive list.
const FIRST_NUMBER: u32 = 0x10;

pub(super) struct SoftHost {
    pub(super) fabric: Fabric,
    pub(super) schedule: Schedule,
    pub(super) cqs: HashMap<u32, (Listener, Option<Arc<Channel>>)>,
    pub(super) qps: HashMap<u32, Listener>,
    pub(super) srqs: HashMap<u32, Listener>,
    pub(super) violations: VecDeque<Violation>,
    /// How often the program has found a completion queue empty since the service thread last looked, or since
    /// it armed one.
    pub(super) recent_polls: u32,
    last_number: u32,
    is_strict: bool,
}

impl SoftHost {
    pub(super) fn new(fabric: Fabric) -> Self {
        Self {
            fabric,
            schedule: Schedule::Soon,
            cqs: HashMap::new(),
            qps: HashMap::new(),
            srqs: HashMap::new(),
            violations: VecDeque::new(),
            recent_polls: 0,
            last_number: FIRST_NUMBER,
            is_strict: std::env::var_os(STRICT_VARIABLE).map_or(cfg!(debug_assertions), |value| value != "0"),
        }
    }

    /// The next 24-bit number for a domain, a key or a queue. Numbers come round again only after all the
    /// others, so a stale one is likely to name nothing.
    pub(super) fn next_number(&mut self) -> u32 {
        self.last_number = if self.last_number == 0xff_fffe { FIRST_NUMBER } else { self.last_number + 1 };
        self.last_number
    }

    pub(super) fn unused_qp_number(&mut self) -> io::Result<u32> {
        self.fabric.unused_qp_number(self.qps.len(), |number| self.qps.contains_key(&number))
    }

    #[inline]
    pub(super) fn note_poll(&mut self) {
        self.recent_polls = self.recent_polls.saturating_add(1);
    }
}

// SAFETY: a bus address is an address of this process, and `DeviceFile::ioctl`'s caller keeps what it hands to
// the device valid until the object has been destroyed. A lender's windows stay mapped as `borrow` promises.
unsafe impl Host for SoftHost {
    #[inline]
    fn memory(&self, address: u64, _len: usize) -> Option<NonNull<u8>> {
        NonNull::new(ptr::with_exposed_provenance_mut(address as usize))
    }

    fn address(&self, gid_index: u8) -> Option<PortAddress> {
        GIDS.get(usize::from(gid_index)).map(|&(gid, kind)| PortAddress {
            gid: Gid::new(gid.octets()),
            kind,
            lid: 0,
        })
    }

    fn clock(&self) -> u64 {
        clock_gettime(ClockId::CLOCK_REALTIME)
            .map_or(0, |now| std::time::Duration::from(now).as_nanos() as u64)
    }

    fn event(&mut self, happened: Event) {
        let (listener, code) = match happened {
            Event::Completion(number) => {
                if let Some((listener, Some(channel))) = self.cqs.get(&number) {
                    channel.tell(listener.user_handle);
                }
                return;
            }
            Event::CqError(number) => (self.cqs.get(&number).map(|(listener, _)| listener), event::CQ_ERR),
            Event::SrqLimit(number) => (self.srqs.get(&number), event::SRQ_LIMIT_REACHED),
            Event::Qp(number, kind) => {
                let code = match kind {
                    QpEvent::CommunicationEstablished => event::COMM_EST,
                    QpEvent::LastWqeReached => event::QP_LAST_WQE_REACHED,
                    QpEvent::Fatal => event::QP_FATAL,
                    QpEvent::InvalidRequest => event::QP_REQ_ERR,
                    QpEvent::AccessError => event::QP_ACCESS_ERR,
                };
                (self.qps.get(&number), code)
            }
        };
        listener.into_iter().for_each(|listener| listener.tell(code));
    }

    #[cold]
    fn violation(&mut self, violation: &Violation) {
        let _ = writeln!(io::stderr(), "soft0: violation: {violation}");
        if self.violations.len() == VIOLATIONS_KEPT {
            self.violations.pop_front();
        }
        self.violations.push_back(violation.clone());
    }

    fn route(&mut self, qp_number: u32, links: &mut Links) -> Option<LinkId> {
        self.fabric.route(qp_number, links)
    }

    fn borrow(&mut self, link: LinkId, offset: u64, len: usize) -> Option<NonNull<u8>> {
        self.fabric.borrow(link, offset, len)
    }

    #[inline]
    fn is_strict(&self) -> bool {
        self.is_strict
    }
}
