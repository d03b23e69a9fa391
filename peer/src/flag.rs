//! A word through which the host and a stream signal each other.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bareverbs::mlx5::barrier;
use bareverbs::{Error, ErrorKind, Result};

use crate::op::has_reached;
use crate::patience::Patience;
use crate::registered::PeerPages;
use crate::{Capabilities, Directions, PeerContext, Target};

/// A 32-bit counter that both the host and a [list](crate::List::set_flag) can set and wait for. It starts at 0,
/// takes a page, and is shared by its clones. In a forked child it reads as 0 and ignores stores.
#[derive(Clone)]
pub struct Flag(Arc<Shared>);

struct Shared {
    context: PeerContext,
    page: PeerPages,
}

impl PeerContext {
    /// Creates a flag that this peer can reach.
    pub fn flag(&self) -> Result<Flag> {
        self.require("a flag", Capabilities::STORE_32 | Capabilities::POLL_GEQ, Capabilities::empty())?;
        let both_ways =
            Directions::FROM_CPU | Directions::FROM_PEER | Directions::TO_CPU | Directions::TO_PEER;
        let page = PeerPages::new(self.peer(), "a flag", size_of::<u32>(), both_ways)?;
        Ok(Flag(Arc::new(Shared { context: self.clone(), page })))
    }
}

impl Flag {
    /// Its value. Later reads see what was written before that value was.
    #[inline]
    pub fn get(&self) -> u32 {
        let page = &self.0.page;
        let value = if page.registration.is_ours() { page.word(0).load(Ordering::Acquire) } else { 0 };
        barrier::from_device();
        value
    }

    /// Sets it, behind this thread's earlier writes.
    #[inline]
    pub fn set(&self, value: u32) {
        if self.0.page.registration.is_ours() {
            barrier::to_device();
            self.0.page.word(0).store(value, Ordering::Release);
        }
    }

    /// Waits until it has reached `value`, counting cyclically.
    pub fn wait(&self, value: u32, timeout: Duration) -> Result<()> {
        Patience::new(timeout).until(|| has_reached(self.get(), value).then_some(())).ok_or_else(|| {
            let message =
                format!("the flag is {}, and has not reached {value} within {timeout:?}", self.get());
            Error::new(ErrorKind::TimedOut, message)
        })
    }

    pub(crate) fn context(&self) -> &PeerContext {
        &self.0.context
    }

    pub(crate) fn target(&self) -> Target {
        self.0.page.word_target(0)
    }
}

impl fmt::Debug for Flag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Flag").field(&self.get()).finish()
    }
}
