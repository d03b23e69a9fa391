//! Connections on `soft0`, for tests.

use std::sync::Arc;
use std::time::Duration;

use bareverbs::Driver;
use bareverbs::{Buffer, Completion, CompletionQueue, ConnectOptions, Device, QpOptions, QueuePair, Result};
use bareverbs_softnic::{SoftDevice, SoftOptions};

/// How long a test waits for something that must happen.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// One end of a connection, on a device file of its own.
#[derive(Debug)]
pub struct Side {
    /// Its queue pair.
    pub qp: QueuePair,
    /// Where that completes.
    pub cq: CompletionQueue,
    /// The device.
    pub device: Device,
    /// The same device, for faults.
    pub soft: Arc<SoftDevice>,
}

impl Side {
    /// An end that is not connected.
    pub fn new(settings: SoftOptions, options: &QpOptions) -> Result<Self> {
        let soft = SoftDevice::open(&settings)?;
        let device = Device::from_file("soft0", Driver::MLX5, Arc::clone(&soft) as _)?;
        let cq = device.completion_queue(1024)?;
        Ok(Self { qp: device.queue_pair(&cq, options)?, cq, device, soft })
    }

    /// Two connected ends.
    pub fn pair(options: &QpOptions) -> Result<(Self, Self)> {
        Self::join(
            Self::new(SoftOptions::new(), options)?,
            Self::new(SoftOptions::new(), options)?,
            &ConnectOptions::new(),
        )
    }

    /// Connects two ends.
    pub fn join(mut first: Self, mut second: Self, options: &ConnectOptions) -> Result<(Self, Self)> {
        first.qp.connect_with(&second.qp.endpoint(), options)?;
        second.qp.connect_with(&first.qp.endpoint(), options)?;
        Ok((first, second))
    }

    /// The next completion, which must be a success.
    pub fn success(&mut self) -> Result<Completion> {
        self.cq.wait(PATIENCE)?.into_result()
    }

    /// A buffer that holds [`pattern`].
    pub fn patterned(&self, len: usize, seed: u64) -> Result<Buffer> {
        let mut buffer = self.device.alloc(len)?;
        buffer.copy_from_slice(&pattern(len, seed));
        Ok(buffer)
    }
}

/// Bytes that depend on their position and on `seed`.
pub fn pattern(len: usize, seed: u64) -> Vec<u8> {
    (0..len as u64)
        .map(|index| ((index + (seed << 20) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8)
        .collect()
}
