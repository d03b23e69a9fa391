//! Waiting for something that announces itself by nothing but a store.

use std::time::{Duration, Instant};
use std::{hint, thread};

/// Reading the clock costs many looks.
const LOOKS_PER_CLOCK_READING: u32 = 32;
/// A nap gets the processor back sooner than a yield, which gives a busy neighbour a whole time slice.
const NAP: Duration = Duration::from_micros(20);

/// How long to spin, and when to give up.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Patience {
    pub(crate) spin: Duration,
    pub(crate) timeout: Duration,
}

impl Patience {
    pub(crate) const fn new(timeout: Duration) -> Self {
        Self { spin: Duration::from_micros(50), timeout }
    }

    /// Calls `look` until it finds something, or the time is up.
    pub(crate) fn until<T>(self, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        let (mut start, mut looks) = (None, LOOKS_PER_CLOCK_READING);
        loop {
            for _ in 0..looks {
                if let Some(found) = look() {
                    return Some(found);
                }
                hint::spin_loop();
            }
            let waited = start.get_or_insert_with(Instant::now).elapsed();
            if waited >= self.timeout {
                return look();
            }
            if waited >= self.spin {
                looks = 1;
                thread::sleep(NAP);
            }
        }
    }
}
