//! A peer together with the queues that are attached to it.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use bareverbs::uverbs::Process;
use bareverbs::{Device, Error, ErrorKind, QueuePair, Result};

use crate::peer::Cpu;
use crate::{Capabilities, Peer, invalid, lock};

/// A [`Peer`], from which queues, flags and lists are made. Clones stand for the same peer.
#[derive(Clone)]
pub struct PeerContext {
    shared: Arc<Shared>,
    capabilities: Capabilities,
}

struct Shared {
    peer: Arc<dyn Peer>,
    process: Process,
    era: Mutex<Arc<Era>>,
}

/// The time up to the drop of a queue pair. A list holds the era in which it was submitted, and each era holds the
/// next, so the queue pair outlives exactly the lists that could be waiting for it.
#[derive(Default)]
pub(crate) struct Era {
    end: OnceLock<(Mutex<QueuePair>, Arc<Era>)>,
}

impl Drop for Era {
    /// Unlinks in a loop, since a recursion would be as deep as the number of queue pairs.
    fn drop(&mut self) {
        let mut end = self.end.take();
        while let Some((_, next)) = end {
            end = Arc::into_inner(next).and_then(|mut era| era.end.take());
        }
    }
}

impl PeerContext {
    /// Takes a peer of your own into use.
    pub fn new(peer: impl Peer) -> Self {
        let capabilities = peer.capabilities();
        let shared = Shared { peer: Arc::new(peer), process: Process::current(), era: Mutex::default() };
        Self { shared: Arc::new(shared), capabilities }
    }

    /// The host's own processor, which runs every descriptor.
    pub fn cpu() -> Self {
        Self::new(Cpu)
    }

    /// The same peer, for new queues that use no descriptors but those in `allowed`.
    #[must_use]
    pub fn limited_to(&self, allowed: Capabilities) -> Self {
        Self { shared: Arc::clone(&self.shared), capabilities: self.capabilities & allowed }
    }

    /// What errors call the peer.
    pub fn name(&self) -> &str {
        self.peer().name()
    }

    /// The descriptors that its queues may use.
    pub fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    pub(crate) fn peer(&self) -> &Arc<dyn Peer> {
        &self.shared.peer
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    #[inline]
    pub(crate) fn check_process(&self) -> Result<()> {
        match self.shared.process.is_current() {
            true => Ok(()),
            false => Err(invalid("the peer was attached before this process forked")),
        }
    }

    /// Fails unless the peer has every capability in `all`, and one of `any` if that has some.
    pub(crate) fn require(&self, what: &str, all: Capabilities, any: Capabilities) -> Result<()> {
        self.check_process()?;
        let names = |set: Capabilities| set.names().collect::<Vec<_>>();
        let either = names(any).join(" or ");
        let mut missing = names(all - self.capabilities);
        if !any.is_empty() && !self.capabilities.intersects(any) {
            missing.push(&either);
        }
        if missing.is_empty() {
            return Ok(());
        }
        let message = format!("{} lacks what {what} needs: {}", self.name(), missing.join(", "));
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    pub(crate) fn era(&self) -> Arc<Era> {
        Arc::clone(&lock(&self.shared.era))
    }

    /// Drops `qp` once the lists that have been submitted so far are finished. Dropping it now would discard its
    /// requests without a CQE, and a peer that waits for one would wait for ever; failing it flushes them.
    pub(crate) fn retire(&self, mut qp: QueuePair) {
        let next = Arc::<Era>::default();
        let ended = std::mem::replace(&mut *lock(&self.shared.era), Arc::clone(&next));
        if Arc::strong_count(&ended) > 1 {
            // A device that refuses this completes nothing more either way.
            let _ = qp.fail();
        }
        ended.end.get_or_init(|| (Mutex::new(qp), next));
    }
}

pub(crate) fn require_mlx5(device: &Device) -> Result<()> {
    let message = "a peer needs an mlx5 device, whose doorbell is a store; this one's is a system call";
    device.mlx5().map(drop).ok_or_else(|| Error::new(ErrorKind::Unsupported, message).context(device.name()))
}

impl fmt::Debug for PeerContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PeerContext").field(&self.name()).field(&self.capabilities).finish()
    }
}
