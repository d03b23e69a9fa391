//! Turning the timestamps of CQEs into nanoseconds.

use std::hint::spin_loop;
use std::sync::atomic::{AtomicU32, Ordering, fence};

use bareverbs_uverbs::{self as uverbs, Mapping, Process, page_size};

use crate::abi::{ClockInfo, mmap_command};
use crate::{Context, Error, Result};

/// The kernel rewrites the page in well under a microsecond, with interrupts off.
const MAX_ATTEMPTS: u32 = 1 << 24;
const NANOSECONDS_PER_MILLISECOND: u128 = 1_000_000;

/// The device's clock.
#[derive(Debug)]
pub struct Clock(Source);

#[derive(Debug)]
enum Source {
    /// The kernel's [`ClockInfo`], which a forked child lacks.
    Page(Mapping, Process),
    Kilohertz(u64),
}

impl Context {
    /// The device's clock: as the kernel keeps it where it does, and otherwise by its nominal frequency.
    #[doc(hidden)]
    pub fn clock(&self) -> Result<Clock> {
        let uverbs = self.uverbs();
        uverbs.check_process("map the clock")?;
        if self.terms().clock_info_versions & 1 != 0 {
            let offset = (mmap_command::CLOCK_INFO << 8) * page_size() as u64;
            let page = uverbs.file().mmap_read_only(offset, page_size());
            let page = page.map_err(|cause| uverbs::Error::new("map the clock", cause))?;
            return Ok(Clock(Source::Page(page, uverbs.process())));
        }
        match uverbs.query_device()?.hca_core_clock {
            0 => Err(Error::Unsupported("the adapter states no frequency for its clock")),
            kilohertz => Ok(Clock(Source::Kilohertz(kilohertz))),
        }
    }
}

impl Clock {
    /// Whether times are those of the adapter's PTP clock. If not, they count from the adapter's start.
    pub fn is_ptp(&self) -> bool {
        matches!(self.0, Source::Page(..))
    }

    /// The time of a recent timestamp, without a system call. The counter wraps, so convert within minutes.
    /// It is `None` in a forked child, and if the kernel never finishes updating the clock.
    pub fn nanoseconds(&self, ticks: u64) -> Option<u64> {
        match &self.0 {
            Source::Kilohertz(kilohertz) => {
                Some((u128::from(ticks) * NANOSECONDS_PER_MILLISECOND / u128::from(*kilohertz)) as u64)
            }
            Source::Page(page, process) => {
                process.is_current().then(|| snapshot(page))?.map(|info| convert(&info, ticks))
            }
        }
    }
}

/// Reads the page under its sequence lock.
fn snapshot(page: &Mapping) -> Option<ClockInfo> {
    // SAFETY: the page begins with the sequence number, and a relaxed load works on read-only memory.
    let sequence = || unsafe { page.start().cast::<AtomicU32>().as_ref() }.load(Ordering::Relaxed);
    (0..MAX_ATTEMPTS).find_map(|_| {
        let before = sequence();
        fence(Ordering::Acquire);
        // SAFETY: the page holds this structure. A copy that the kernel has torn is discarded.
        let info = unsafe { page.start().cast::<ClockInfo>().read_volatile() };
        fence(Ordering::Acquire);
        let is_whole = before & 1 == 0 && sequence() == before;
        is_whole.then_some(info).or_else(|| {
            spin_loop();
            None
        })
    })
}

/// The page names one instant in both units. A timestamp lies up to half the counter's range to either side.
fn convert(info: &ClockInfo, ticks: u64) -> u64 {
    let ahead = ticks.wrapping_sub(info.cycles) & info.mask;
    let distance = i128::from(ahead) - if ahead > info.mask / 2 { i128::from(info.mask) + 1 } else { 0 };
    let nanoseconds = (distance * i128::from(info.mult) + i128::from(info.frac)) >> info.shift.min(127);
    info.nsec.wrapping_add(nanoseconds as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timestamps_convert_on_both_sides_of_the_reference_and_of_the_wrap() {
        // 156.25 MHz, so that a tick is 6.4 ns, in a counter of 41 bits that is about to wrap.
        let (mask, mult) = ((1 << 41) - 1, (6.4 * f64::from(1 << 23)).ceil() as u32);
        let info =
            ClockInfo { nsec: 5_000_000, cycles: mask - 9, mult, shift: 23, mask, ..Default::default() };
        assert_eq!(convert(&info, info.cycles), 5_000_000);
        assert_eq!(convert(&info, 990), 5_006_400);
        assert_eq!(convert(&info, 990 + (7 << 41)), 5_006_400, "a CQE has more bits than the counter");
        assert_eq!(convert(&info, info.cycles - 1001), 4_993_593);
    }
}
