//! The worker's end of one connection.

use std::net::SocketAddr;

use crate::cm::Attachment;
use crate::error::error;
use crate::link::Link;

/// Into how many ticks the peer timeout is divided. Counting them, and not reading the clock, keeps a worker
/// that was itself stopped from blaming its peers.
pub(super) const PATIENCE: u32 = 8;

pub(super) struct Peer {
    pub(super) _attachment: Attachment,
    pub(super) link: Link,
    pub(super) address: SocketAddr,
}

impl Peer {
    pub(super) fn tick(&mut self) {
        if self.link.probe() >= PATIENCE {
            self.link.fail(error!(TimedOut, "its device has been silent for the whole peer timeout"));
        }
    }
}

/// Whose completion or event it is: a target's, or that of one of its initiators.
#[derive(Debug, Clone, Copy)]
pub(super) struct Tag {
    pub(super) client: usize,
    pub(super) session: Option<usize>,
}

impl Tag {
    pub(super) const LISTENER: u64 = u64::MAX;

    pub(super) fn encode(self) -> u64 {
        (self.client as u64) << 32 | self.session.map_or(0, |key| key as u64 + 1)
    }

    #[inline(always)]
    pub(super) fn decode(tag: u64) -> Self {
        Self { client: (tag >> 32) as usize, session: (tag as u32 as usize).checked_sub(1) }
    }
}
