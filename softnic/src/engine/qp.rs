//! A queue pair: what it is created with, and what it remembers.

use bareverbs_mlx5::WqeCounter;
use bareverbs_mlx5::wqe::{Addressing, BLOCK_BYTES};
use bareverbs_uverbs::{Gid, Mtu, QpState};

use super::keys::Accessor;
use super::receive::MAX_STRIDE;
use super::requester::Requester;
use super::responder::Responder;
use super::{Area, Faults, QpAttributes, Refused};

/// A queue pair's service.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    /// Reliable connected.
    Rc,
    /// Unreliable connected.
    Uc,
    /// Unreliable datagram.
    Ud,
    /// QP1: datagrams to number 1 arrive here.
    Management,
    /// The initiator of dynamic connections.
    DcInitiator,
    /// Their target. It has no rings, takes receives from a shared queue, and stops at RTR.
    DcTarget,
    /// It executes only UMRs and NOPs, and so needs no attributes.
    Local,
}

impl Transport {
    pub(super) fn is_datagram(self) -> bool {
        matches!(self, Self::Ud | Self::Management)
    }

    pub(super) fn is_reliable(self) -> bool {
        matches!(self, Self::Rc | Self::DcInitiator | Self::DcTarget)
    }

    /// Whether its WQEs name their destination.
    pub fn addressing(self) -> Addressing {
        if self.is_datagram() || self == Self::DcInitiator {
            Addressing::PerRequest
        } else {
            Addressing::Connected
        }
    }
}

/// Where a queue pair's receives come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Receives {
    /// It has none.
    None,
    /// From the start of its rings.
    Own {
        /// The number of WQEs.
        entries: u32,
        /// Their size in bytes.
        stride: usize,
    },
    /// From the shared receive queue with this number.
    Shared(u32),
}

/// What a queue pair is created with.
#[derive(Debug, Clone)]
pub struct QpConfig {
    /// Its service.
    pub transport: Transport,
    /// Its protection domain. The kernel's UMR queue pair has none, and may use every key.
    pub domain: Option<u32>,
    /// The number that its CQEs carry.
    pub user_index: u32,
    /// The UAR on which it is rung.
    pub uar: u32,
    /// The receive ring, and directly behind it the send ring.
    pub rings: Area,
    /// The bus address of its doorbell record.
    pub record: u64,
    /// The number of blocks in the send ring: a power of two, or 0.
    pub send_blocks: u32,
    /// Whether its sends wait for an ENABLE. The engine has none, so it never looks at such a ring.
    pub managed_sends: bool,
    /// Where its receives come from.
    pub receives: Receives,
    /// Where sends complete. It is ignored without a send ring.
    pub send_cq: u32,
    /// Where receives complete. It is ignored without receives.
    pub receive_cq: u32,
    /// A local key that stands for all bus addresses, which only the kernel may have.
    pub reserved_lkey: Option<u32>,
    /// Whether small messages go into their CQE, and not into the receive's buffer.
    pub scatter_receives: bool,
    /// The same for the data of signalled reads and atomics.
    pub scatter_responses: bool,
    /// The source number of its datagrams, if not its own.
    pub datagram_source: Option<u32>,
    /// The key that a DC target asks of its initiators.
    pub dc_key: u64,
}

impl QpConfig {
    /// A queue pair with no rings and no optional feature, for struct update syntax.
    pub fn new(transport: Transport) -> Self {
        Self {
            transport,
            domain: None,
            user_index: 0,
            uar: 0,
            rings: Area::Contiguous(0),
            record: 0,
            send_blocks: 0,
            managed_sends: false,
            receives: Receives::None,
            send_cq: 0,
            receive_cq: 0,
            reserved_lkey: None,
            scatter_receives: false,
            scatter_responses: false,
            datagram_source: None,
            dc_key: 0,
        }
    }

    pub(super) fn check_sizes(&self) -> Result<(), Refused> {
        match self.receives {
            _ if self.send_blocks > 1 << 15 || self.send_blocks.count_ones() > 1 => {
                Err(Refused::BadSize("the send ring's size"))
            }
            Receives::Own { entries, stride }
                if entries > 1 << 15 || !stride.is_power_of_two() || !(16..=MAX_STRIDE).contains(&stride) =>
            {
                Err(Refused::BadSize("the receive ring's size"))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn cqs(&self) -> impl Iterator<Item = u32> {
        let (sends, receives) = (self.send_blocks > 0, self.receives != Receives::None);
        sends.then_some(self.send_cq).into_iter().chain(receives.then_some(self.receive_cq))
    }

    pub(super) fn srq(&self) -> Option<u32> {
        if let Receives::Shared(number) = self.receives { Some(number) } else { None }
    }

    /// Where in the rings the block at `counter` is.
    #[inline(always)]
    pub(super) fn block_offset(&self, counter: WqeCounter) -> usize {
        let receive_bytes =
            if let Receives::Own { entries, stride } = self.receives { entries as usize * stride } else { 0 };
        receive_bytes + (u32::from(counter.get()) & self.send_blocks.wrapping_sub(1)) as usize * BLOCK_BYTES
    }
}

/// The way to a peer's port.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Path {
    /// The peer's LID, on InfiniBand.
    pub lid: u16,
    /// The peer's GID, if packets carry a global route header, as they always do on RoCE.
    pub gid: Option<Gid>,
    /// The index of this side's GID.
    pub gid_index: u8,
}

pub(super) struct Qp {
    pub(super) number: u32,
    pub(super) config: QpConfig,
    pub(super) state: QpState,
    pub(super) attributes: QpAttributes,
    pub(super) requester: Requester,
    pub(super) responder: Responder,
    /// The receives taken from its own ring.
    pub(super) received: WqeCounter,
    /// Counts resets, so that replies that were queued before one are dropped.
    pub(super) life: u32,
    pub(super) faults: Faults,
    pub(super) watchers: u32,
    /// Whether it is in the engine's list of timed queue pairs.
    pub(super) is_timed: bool,
}

impl Qp {
    pub(super) fn new(number: u32, config: QpConfig) -> Self {
        Self {
            number,
            config,
            state: QpState::Reset,
            attributes: QpAttributes::default(),
            requester: Requester::default(),
            responder: Responder::default(),
            received: WqeCounter::default(),
            life: 0,
            faults: Faults::default(),
            watchers: 0,
            is_timed: false,
        }
    }

    #[inline(always)]
    pub(super) fn accessor(&self) -> Accessor {
        Accessor { qp: self.number, domain: self.config.domain, reserved_lkey: self.config.reserved_lkey }
    }

    #[inline]
    pub(super) fn mtu(&self) -> Mtu {
        self.attributes.mtu.unwrap_or(Mtu::Bytes4096)
    }

    /// The PSN behind a message of `len` bytes that begins at `psn`.
    #[inline(always)]
    pub(super) fn psn_after(&self, psn: Option<u32>, len: u32) -> Option<u32> {
        let packets = if len <= Mtu::Bytes256.bytes() { 1 } else { len.div_ceil(self.mtu().bytes()) };
        psn.map(|psn| psn.wrapping_add(packets) & 0xff_ffff)
    }

    #[inline]
    pub(super) fn is_receiving(&self) -> bool {
        (QpState::ReadyToReceive..QpState::Error).contains(&self.state) && !self.faults.unplugged
    }
}
