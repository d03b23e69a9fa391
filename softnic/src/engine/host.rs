//! What the engine needs from its door.

use std::ptr::NonNull;

use bareverbs_mlx5::cqe::Cqe;
use bareverbs_mlx5::wqe::Wqe;
use bareverbs_uverbs::{Gid, GidKind};

use super::{LinkId, Links, Violation};

/// Something that the engine tells the driver outside a completion queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    /// The armed completion queue with this number has a new entry.
    Completion(u32),
    /// The completion queue with this number has overrun.
    CqError(u32),
    /// The shared receive queue with this number has fallen below its limit.
    SrqLimit(u32),
    /// Something has happened to the queue pair with this number.
    Qp(u32, QpEvent),
}

/// What has happened to a queue pair.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum QpEvent {
    /// Its first packet has arrived while it was only ready to receive.
    CommunicationEstablished,
    /// It has failed, and will take no more receives from its shared queue.
    LastWqeReached,
    /// Its rings cannot be read.
    Fatal,
    /// The peer's request was impossible.
    InvalidRequest,
    /// The peer reached for memory that is closed to it.
    AccessError,
}

/// The source address that a GID index stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PortAddress {
    /// The GID.
    pub gid: Gid,
    /// Its protocol, and so the port's link layer.
    pub kind: GidKind,
    /// The port's LID, or 0 on RoCE.
    pub lid: u16,
}

/// The machine around an [`Engine`](super::Engine).
///
/// # Safety
/// A pointer from [`memory`](Self::memory) is valid for reads and writes of that length until the engine's
/// call returns, for every address in a ring, a record or a key that the door has given the engine.
/// One from [`borrow`](Self::borrow) is valid for reads until then, or until the next call of that.
pub unsafe trait Host {
    /// Whether [`wqe`](Self::wqe) does anything.
    const SEES_WQES: bool = false;

    /// Where `len` bytes at a bus address are, if they exist.
    fn memory(&self, address: u64, len: usize) -> Option<NonNull<u8>>;

    /// The entry of the port's GID table. InfiniBand paths without a GRH ask for index 0.
    fn address(&self, gid_index: u8) -> Option<PortAddress>;

    /// The device's clock, for completion queues with timestamps.
    fn clock(&self) -> u64;

    /// Delivers an event.
    fn event(&mut self, event: Event);

    /// Reports a violation.
    fn violation(&mut self, violation: &Violation);

    /// The link that leads to the queue pair with this number, which may be added to `links` now.
    fn route(&mut self, _qp_number: u32, _links: &mut Links) -> Option<LinkId> {
        Some(LinkId::LOOPBACK)
    }

    /// Where `len` bytes at `offset` in the [shared memory](super::Key::shared_offset) of a link's peer are. It is
    /// asked only of links that [accept loans](Links::accept_loans), and for at most
    /// [`MAX_LOAN_BYTES`](super::MAX_LOAN_BYTES).
    fn borrow(&mut self, _link: LinkId, _offset: u64, _len: usize) -> Option<NonNull<u8>> {
        None
    }

    /// Whether to make the checks that cost time on every doorbell.
    fn is_strict(&self) -> bool {
        true
    }

    /// Sees every WQE as its execution starts, which a retry repeats.
    fn wqe(&mut self, _qp_number: u32, _wqe: &Wqe<'_>) {}

    /// Sees every CQE.
    fn cqe(&mut self, _cq_number: u32, _cqe: &Cqe) {}
}
