//! The machine around the engine, as a PCI function sees it.

use std::ptr::NonNull;
use std::time::Instant;

use bareverbs_mlx5::cqe::Cqe;
use bareverbs_mlx5::devx::layout::roce_address;
use bareverbs_mlx5::devx::{Mailbox, Status};
use bareverbs_mlx5::wqe::Wqe;
use bareverbs_uverbs::{Gid, GidKind, LinkLayer};

use super::counters::Counters;
use super::memory::GuestMemory;
use super::{Link, Record, Summary};
use crate::engine::{Event, Host, PortAddress, Violation};
use crate::firmware::{GID_TABLE_LEN, Identity, Outcome, Refusal};

pub(super) type Log = Box<dyn FnMut(&Record<'_>) + Send>;

const GUID: u64 = 0x0200_00ff_fe00_0001;
const LID: u16 = 1;
const LINK_LOCAL_PREFIX: u128 = 0xfe80 << 112;

/// What outlasts a reset of the function.
pub(super) struct Surroundings {
    pub(super) memory: GuestMemory,
    pub(super) summary: Summary,
    pub(super) log: Log,
}

impl Default for Surroundings {
    fn default() -> Self {
        Self { memory: GuestMemory::default(), summary: Summary::default(), log: Box::new(|_| ()) }
    }
}

pub(super) struct Platform {
    pub(super) outside: Surroundings,
    /// What the engine has raised, and no event queue has been given yet.
    pub(super) events: Vec<Event>,
    pub(super) counters: Counters,
    addresses: [Option<PortAddress>; GID_TABLE_LEN as usize],
    powered_on: Instant,
}

impl Link {
    pub(super) fn identity(self) -> Identity {
        let link = if self == Self::Roce { LinkLayer::Ethernet } else { LinkLayer::InfiniBand };
        Identity { link, guid: GUID }
    }
}

impl Platform {
    pub(super) fn new(link: Link) -> Self {
        let mut addresses = [None; _];
        if link == Link::InfiniBand {
            let gid = Gid::new((LINK_LOCAL_PREFIX | u128::from(GUID)).to_be_bytes());
            addresses[0] = Some(PortAddress { gid, kind: GidKind::InfiniBand, lid: LID });
        }
        let (outside, events, counters) = Default::default();
        Self { outside, events, counters, addresses, powered_on: Instant::now() }
    }

    /// `SET_ROCE_ADDRESS`. An address of zeros empties the slot.
    pub(super) fn set_address(&mut self, command: &Mailbox) -> Outcome {
        let slot = self.addresses.get_mut(command.get(roce_address::INDEX) as usize);
        let slot = slot.ok_or(Refusal::new(Status::BAD_INDEX, "the GID table is not that long"))?;
        let gid = command.get_wide(roce_address::SOURCE_L3_ADDRESS);
        let kind = if command.has(roce_address::ROCE_VERSION) { GidKind::RoceV2 } else { GidKind::RoceV1 };
        *slot = (gid != 0).then(|| PortAddress { gid: Gid::new(gid.to_be_bytes()), kind, lid: 0 });
        Ok(())
    }

    pub(super) fn record(&mut self, record: Record<'_>) {
        let summary = &mut self.outside.summary;
        match record {
            Record::Command { reason, .. } => {
                summary.commands += 1;
                summary.refused += u64::from(reason.is_some());
            }
            Record::Wqe { .. } => summary.wqes += 1,
            Record::Violation(_) => summary.violations += 1,
            Record::Cqe { .. } => {}
        }
        (self.outside.log)(&record);
    }
}

// SAFETY: guest memory is unmapped only through `&mut self`, and so never during a call of the engine.
unsafe impl Host for Platform {
    const SEES_WQES: bool = true;

    fn memory(&self, address: u64, len: usize) -> Option<NonNull<u8>> {
        self.outside.memory.translate(address, len)
    }

    fn address(&self, gid_index: u8) -> Option<PortAddress> {
        *self.addresses.get(usize::from(gid_index))?
    }

    fn clock(&self) -> u64 {
        self.powered_on.elapsed().as_nanos() as u64
    }

    fn event(&mut self, event: Event) {
        self.events.push(event);
    }

    fn violation(&mut self, violation: &Violation) {
        self.record(Record::Violation(violation));
    }

    fn wqe(&mut self, qp: u32, wqe: &Wqe<'_>) {
        self.counters.count(wqe);
        self.record(Record::Wqe { qp, wqe });
    }

    fn cqe(&mut self, cq: u32, cqe: &Cqe) {
        self.record(Record::Cqe { cq, cqe });
    }
}
