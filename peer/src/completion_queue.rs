//! A completion queue whose entries a peer can wait for.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use bareverbs::mlx5::cqe::op_own;
use bareverbs::mlx5::{self, CqIndex, barrier};
use bareverbs::{Completion, CompletionQueue, CqHandle, CqOptions, Device, Error, ErrorKind, Result};

use crate::blocks::{Chains, WaitLink};
use crate::context::require_mlx5;
use crate::op::room_for;
use crate::patience::Patience;
use crate::registered::{Offer, PeerPages, Registration};
use crate::wake::Wake;
use crate::{Capabilities, Directions, Op, Peek, PeerContext, invalid};

/// Which entry of a completion queue to wait for. Entries count CQEs, and so not the unsignalled requests that
/// succeed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Position {
    /// Counted from the queue's creation, where 0 is the first entry. It never wraps.
    Absolute(u64),
    /// Counted from what the CPU has [consumed](PeerCompletionQueue::consumed), where 1 is the next entry.
    Relative(u32),
}

impl Position {
    /// The entry that the CPU would poll next.
    pub const NEXT: Self = Self::Relative(1);
}

/// A completion queue that a peer can wait on.
///
/// The peer neither consumes an entry nor learns its status, so the CPU still polls every one, at its leisure. A
/// plain queue pair may complete here too, provided that it does not use scatter-to-CQE.
pub struct PeerCompletionQueue {
    inner: CompletionQueue,
    link: Arc<WaitLink>,
    chains: Chains,
    wake: Wake,
    consumed: u64,
    entries: u32,
    stride: usize,
}

impl PeerContext {
    /// Creates a completion queue that this peer can wait on. The peer is offered the ring, in place of any
    /// placement in `options`.
    pub fn completion_queue(&self, device: &Device, options: &CqOptions) -> Result<PeerCompletionQueue> {
        let (all, any) = (
            Capabilities::STORE_32 | Capabilities::POLL_AND,
            Capabilities::POLL_NOR | Capabilities::POLL_GEQ,
        );
        self.require("a completion queue", all, any)?;
        require_mlx5(device)?;
        let (peer, offer) = (self.peer(), Offer::to(self.peer()));
        let options =
            options.clone().blocking(false).placement(Arc::clone(&offer) as Arc<dyn mlx5::Placement>);
        let mut inner = device.completion_queue_with(&options)?;
        let (handle, memory) = (ring_of(&mut inner).handle().clone(), ring_of(&mut inner).ring_memory());
        let entries = handle.entries();
        let (slot_bytes, to_cpu) =
            (entries as usize * size_of::<u32>(), Directions::FROM_PEER | Directions::TO_CPU);
        let link = WaitLink {
            context: self.clone(),
            // SAFETY: the link's handle keeps the ring mapped.
            ring: unsafe { Registration::new(peer, "the completion ring", memory, offer.memory(), false) }?,
            slots: PeerPages::new(peer, "the peek slots", slot_bytes, to_cpu)?,
            attendant: handle.attendant(),
            _handle: handle,
        };
        let cq = PeerCompletionQueue {
            inner,
            link: Arc::new(link),
            chains: Chains::new(entries),
            wake: Wake::best_of(self.capabilities()),
            consumed: 0,
            entries,
            stride: memory.len() / entries as usize,
        };
        (0..entries.into()).for_each(|index| cq.vacate(index));
        Ok(cq)
    }
}

impl PeerCompletionQueue {
    /// How many entries the CPU has consumed, which is the absolute position of the next.
    pub fn consumed(&self) -> u64 {
        self.consumed
    }

    /// The size of the ring: how many entries a peek can choose from, and how many peeks can be outstanding.
    pub fn entries(&self) -> u32 {
        self.entries
    }

    /// A handle with which another thread can attach queue pairs.
    pub fn handle(&self) -> &CqHandle {
        self.inner.handle()
    }

    /// Writes to `storage` the descriptors that wait for an entry, whether it reports a success or a failure, and
    /// then let the CPU have it. It neither allocates, locks nor enters the kernel.
    pub fn peek<'s>(&mut self, position: Position, storage: &'s mut [Op]) -> Result<Peek<'s>> {
        self.link.context.check_process()?;
        let ops = room_for::<{ Peek::MAX_OPS }>("a peek", storage)?;
        let index = locate(position, self.consumed, self.entries)?;
        let entry = self.entry(index);
        let block = self.chains.block(&self.link, entry).ok_or_else(|| {
            let message = format!("all {} peek slots are in use; run or abort a peek", self.entries);
            Error::new(ErrorKind::Exhausted, message)
        })?;
        let last_word = self.link.ring.target((entry + 1) * self.stride - size_of::<u32>());
        *ops = [self.wake.poll(last_word, self.is_odd_lap(index)), block.release_op()];
        Ok(Peek { ops, block, index })
    }

    /// Whether the next entry is held for a peek that has neither run nor been aborted.
    #[inline]
    pub fn is_blocked(&mut self) -> bool {
        let entry = self.entry(self.consumed);
        self.link.ring.is_ours() && self.chains.is_blocked(&self.link, entry)
    }

    /// Takes the next completion, if there is one and it is not [blocked](Self::is_blocked).
    pub fn poll(&mut self) -> Option<Completion> {
        if ring_of(&mut self.inner).peek().is_none() {
            ring_of(&mut self.inner).idle();
        }
        while !self.is_blocked() {
            let (before, found) = (self.consumed, self.inner.poll_entry());
            self.catch_up(Self::vacate);
            if found.is_some() || self.consumed == before {
                return found;
            }
        }
        None
    }

    /// Takes the next completion, polling and then napping for at most `timeout`. It cannot sleep on an
    /// interrupt, since the end of a block raises none.
    pub fn wait(&mut self, timeout: Duration) -> Result<Completion> {
        self.link.context.check_process()?;
        Patience::new(timeout).until(|| self.poll()).ok_or_else(|| {
            let reason = if self.is_blocked() { "; a peek for the next entry has not run" } else { "" };
            Error::new(ErrorKind::TimedOut, format_args!("no request completed within {timeout:?}{reason}"))
        })
    }

    /// Follows the provider's consumer index, and calls `vacate` for the entries passed that need it.
    #[inline]
    fn catch_up(&mut self, vacate: fn(&Self, u64)) {
        let passed = ring_of(&mut self.inner).consumer_index().since(CqIndex::new(self.consumed as u32));
        let (first, end) = (self.consumed, self.consumed + u64::from(passed));
        if self.wake == Wake::Geq {
            (first..end).filter(|&index| self.is_odd_lap(index)).for_each(|index| vacate(self, index));
        }
        self.consumed = end;
    }

    /// Prepares an entry for an even lap. The device cannot be writing it: the queue's capacity is less than the
    /// ring's, so more must be polled before it gets there again.
    #[inline]
    fn vacate(&self, index: u64) {
        self.last_byte(index).store(self.wake.vacant(), Ordering::Release);
        barrier::to_device();
    }

    /// A purge passes many entries at once, and another thread may have put their room to use since.
    fn vacate_unless_rewritten(&self, index: u64) {
        let vacate = |byte| (byte & op_own::OWNER != 0).then_some(self.wake.vacant());
        let _ = self.last_byte(index).fetch_update(Ordering::Release, Ordering::Relaxed, vacate);
        barrier::to_device();
    }

    fn last_byte(&self, index: u64) -> &AtomicU8 {
        let byte = self.link.ring.target((self.entry(index) + 1) * self.stride - 1);
        // SAFETY: the byte is inside the ring, and the provider reads it atomically too.
        unsafe { AtomicU8::from_ptr(byte.host_pointer()) }
    }

    fn entry(&self, index: u64) -> usize {
        CqIndex::new(index as u32).slot(self.entries)
    }

    fn is_odd_lap(&self, index: u64) -> bool {
        CqIndex::new(index as u32).owner_bit(self.entries) != 0
    }
}

#[inline]
fn ring_of(cq: &mut CompletionQueue) -> &mlx5::CompletionQueue {
    // SAFETY: nothing can be consumed through a shared reference.
    unsafe { cq.raw() }.expect("a peer completion queue is made on mlx5 devices only")
}

/// The absolute position. Beyond one lap the owner bit of an older entry would end the wait at once.
#[inline]
fn locate(position: Position, consumed: u64, entries: u32) -> Result<u64> {
    let ahead = match position {
        Position::Absolute(index) => index.checked_sub(consumed),
        Position::Relative(count) => u64::from(count).checked_sub(1),
    };
    let problem = match ahead {
        Some(ahead) if ahead < entries.into() => return Ok(consumed + ahead),
        Some(_) => "is more than one lap ahead",
        None => "has been consumed",
    };
    let last = consumed + u64::from(entries) - 1;
    Err(invalid(format_args!("the entry at {position:?} {problem}; a peek can reach {consumed} to {last}")))
}

/// A [`CompletionQueue`] or a [`PeerCompletionQueue`], for [resetting](crate::PeerQueuePair::reset).
///
/// It does not lend out the queue inside, which could then be swapped for another:
///
/// ```compile_fail,E0061
/// fn swap(cq: &mut impl bareverbs_peer::AnyCompletionQueue, other: &mut bareverbs::CompletionQueue) {
///     let _ = cq.purging(|inner| Ok(std::mem::swap(inner, other)));
/// }
/// ```
pub trait AnyCompletionQueue: sealed::Purge {}

impl AnyCompletionQueue for CompletionQueue {}
impl AnyCompletionQueue for PeerCompletionQueue {}

pub(crate) use sealed::Key;

mod sealed {
    use super::{CompletionQueue, Result};

    /// A bound on the public trait brings this one's method into scope anywhere, but only this crate can make its
    /// argument.
    pub struct Key(pub(crate) ());

    pub trait Purge {
        /// Lends out the plain queue to something that removes and moves entries.
        fn purging<T>(&mut self, _: Key, purge: impl FnOnce(&mut CompletionQueue) -> Result<T>) -> Result<T>;
    }
}

impl sealed::Purge for CompletionQueue {
    fn purging<T>(&mut self, _: Key, purge: impl FnOnce(&mut CompletionQueue) -> Result<T>) -> Result<T> {
        purge(self)
    }
}

impl sealed::Purge for PeerCompletionQueue {
    fn purging<T>(&mut self, _: Key, purge: impl FnOnce(&mut CompletionQueue) -> Result<T>) -> Result<T> {
        self.link.context.check_process()?;
        let busy = self.chains.sweep(&self.link);
        if busy > 0 {
            return Err(invalid(format_args!("cannot reset under {busy} peeks; run or abort them first")));
        }
        let result = purge(&mut self.inner);
        self.catch_up(Self::vacate_unless_rewritten);
        result
    }
}

impl AsRef<CqHandle> for PeerCompletionQueue {
    fn as_ref(&self) -> &CqHandle {
        self.handle()
    }
}

impl fmt::Debug for PeerCompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PeerCompletionQueue").field(self.handle()).field(&self.link.context.name()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reach_of_a_peek_holds_across_the_32_bit_wrap() {
        let consumed = u64::from(u32::MAX) - 2;
        let locate = |position| locate(position, consumed, 8).ok();
        assert_eq!(locate(Position::Absolute(consumed - 1)), None);
        assert_eq!(locate(Position::Absolute(consumed)), Some(consumed));
        assert_eq!(locate(Position::Absolute(consumed + 7)), Some((1 << 32) + 4));
        assert_eq!(locate(Position::Absolute(consumed + 8)), None);
        assert_eq!(locate(Position::Absolute(4)), None);
        assert_eq!(locate(Position::Relative(8)), Some((1 << 32) + 4));
        assert_eq!(locate(Position::Relative(u32::MAX)), None);
    }
}
