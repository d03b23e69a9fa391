//! The device's clock, and the timestamps of completions.

use crate::{Device, Error, ErrorKind, Result, mlx5};

/// A reading of the device's clock.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Timestamp {
    pub(super) ticks: u64,
}

impl Timestamp {
    /// The reading in the device's own ticks.
    #[inline]
    pub fn ticks(self) -> u64 {
        self.ticks
    }
}

/// Turns [`Timestamp`]s into nanoseconds.
#[derive(Debug)]
pub struct Clock(mlx5::Clock);

impl Device {
    /// The clock that stamps an mlx5 device's completions.
    pub fn clock(&self) -> Result<Clock> {
        let context = self
            .mlx5()
            .ok_or_else(|| self.error(ErrorKind::Unsupported, "only mlx5 devices have a clock"))?;
        context.clock().map(Clock).map_err(|cause| Error::from(cause).context(self.name()))
    }
}

impl Clock {
    /// Whether times are those of the adapter's PTP clock. If not, they count from the adapter's start.
    pub fn is_ptp(&self) -> bool {
        self.0.is_ptp()
    }

    /// The time of a timestamp, without a system call. The device's counter wraps, so convert within minutes.
    pub fn nanoseconds(&self, timestamp: Timestamp) -> Result<u64> {
        self.0.nanoseconds(timestamp.ticks).ok_or_else(|| {
            Error::new(
                ErrorKind::System,
                "cannot read the clock: this process has forked, or the kernel is stuck",
            )
        })
    }
}
