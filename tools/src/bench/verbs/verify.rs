//! What `--verify` does before each request and after it. All of it is out of line.

use anyhow::{Result, ensure};

use super::messages::{Messages, Route, Shape};

impl Messages {
    /// Fills the slots that the peer reads, each with its own pattern.
    pub fn lay_out_for_reading(&mut self, route: &Route) -> Result<()> {
        for (index, slot) in (0..self.area).step_by(self.stride).enumerate() {
            route.sent.fill(index as u64, &mut self.scratch);
            self.memory.write(route.target + slot, &self.scratch)?;
        }
        Ok(())
    }

    /// Builds message `number` in `slot`, or there spoils every byte that its request is to fill.
    #[cold]
    pub fn prepare(&mut self, route: &Route, number: u64, slot: usize) -> Result<()> {
        match self.shape {
            Shape::Read => {
                route.received.fill((slot / self.stride) as u64, &mut self.scratch);
                self.scratch.iter_mut().for_each(|byte| *byte = !*byte);
            }
            Shape::FetchAdd | Shape::CompareSwap => self.scratch.copy_from_slice(&(!number).to_ne_bytes()),
            _ => route.sent.fill(number, &mut self.scratch),
        }
        Ok(self.memory.write(route.own + slot, &self.scratch)?)
    }

    /// Checks what request `number` has fetched into `slot`, if it is a read or an atomic.
    #[cold]
    pub fn check_fetched(&mut self, route: &Route, number: u64, slot: usize) -> Result<()> {
        match self.shape {
            Shape::Read => {
                self.memory.read(route.own + slot, &mut self.scratch)?;
                route.received.check((slot / self.stride) as u64, &self.scratch)
            }
            Shape::FetchAdd | Shape::CompareSwap => {
                let old = self.word(route.own + slot)?;
                ensure!(
                    old == number,
                    "verification failed: atomic {number} fetched {old:#x}, not {number:#x}"
                );
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Checks the first `len` bytes of the peer's message `number`, which has arrived in `slot`.
    #[cold]
    pub fn check_arrived(&mut self, route: &Route, number: u64, slot: usize, len: usize) -> Result<()> {
        self.memory.read(route.target + slot + self.header, &mut self.scratch[..len])?;
        route.received.check(number, &self.scratch[..len])
    }

    /// Checks the peer's send `number`, which has filled `len` bytes of `slot`.
    #[cold]
    pub fn check_received(&mut self, route: &Route, number: u64, slot: usize, len: usize) -> Result<()> {
        let len = len.saturating_sub(self.header);
        ensure!(len == self.size, "verification failed: message {number} has {len} bytes, not {}", self.size);
        self.check_arrived(route, number, slot, len)
    }

    /// Checks that the peer's `count` atomics have all reached their word.
    pub fn check_counter(&self, route: &Route, count: u64) -> Result<()> {
        let word = self.word(route.target)?;
        ensure!(word == count, "verification failed: the counter holds {word} after {count} atomics");
        Ok(())
    }

    fn word(&self, offset: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.memory.read(offset, &mut bytes)?;
        Ok(u64::from_ne_bytes(bytes))
    }
}
