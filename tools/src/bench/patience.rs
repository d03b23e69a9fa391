//! What a polling loop does when it has found nothing.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::control::Lane;

/// Reading the clock costs several polls.
const POLLS_PER_LOOK: u32 = 128;
/// After this long, the peer may be waiting for this very CPU.
const SPIN: Duration = Duration::from_micros(50);

/// Spins at first, then offers the CPU to the peer, and fails once the peer has or nothing happens for too long.
pub struct Patience {
    polls_left: u32,
    polls_per_look: u32,
    since: Option<Instant>,
    spin: Duration,
    timeout: Duration,
    lane: Option<Lane>,
}

impl Patience {
    /// `crowded` says that the peer surely shares this CPU, so that spinning cannot help.
    pub fn new(timeout: Duration, crowded: bool, lane: Option<Lane>) -> Self {
        let (polls_per_look, spin) = if crowded { (2, Duration::ZERO) } else { (POLLS_PER_LOOK, SPIN) };
        Self { polls_left: polls_per_look, polls_per_look, since: None, spin, timeout, lane }
    }

    /// The same, for a side that only answers, and so waits for as long as its client lives.
    #[must_use]
    pub fn endless(mut self) -> Self {
        if self.lane.is_some() {
            self.timeout = Duration::MAX;
        }
        self
    }

    /// Something has happened, so the next wait begins afresh.
    #[inline(always)]
    pub fn progress(&mut self) {
        self.polls_left = self.polls_per_look;
        self.since = None;
    }

    /// A poll has found nothing.
    #[inline(always)]
    pub fn idle(&mut self) -> Result<()> {
        self.polls_left -= 1;
        if self.polls_left == 0 { self.look_up() } else { Ok(()) }
    }

    /// Polls until there is a result.
    #[allow(dead_code, reason = "for tests that have no loop of their own")]
    #[inline(always)]
    pub fn until<T>(&mut self, mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        self.progress();
        loop {
            match poll()? {
                Some(found) => return Ok(found),
                None => self.idle()?,
            }
        }
    }

    /// Fails if the peer has, or if the wait has lasted too long.
    #[cold]
    pub fn look_up(&mut self) -> Result<()> {
        self.polls_left = self.polls_per_look;
        self.check_peer()?;
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        ensure!(
            waited < self.timeout,
            "no message has moved for {:?}; --timeout sets that limit",
            self.timeout
        );
        if waited >= self.spin {
            thread::yield_now();
        }
        Ok(())
    }

    /// Fails if the peer has. A loop that never waits calls this now and then.
    #[inline]
    pub fn check_peer(&self) -> Result<()> {
        self.lane.as_ref().map_or(Ok(()), Lane::check)
    }
}
