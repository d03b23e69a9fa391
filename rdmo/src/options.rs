//! What a connection and a worker are made with.

use std::time::Duration;

bareverbs::options! {
    /// How a [`Target`](crate::Target) or an [`Initiator`](crate::Initiator) waits for the worker.
    ConnectOptions {
        /// How long a blocking call waits for the worker. Then the call fails, and the connection is closed.
        timeout: Duration = Duration::from_secs(30),
        /// How long a wait polls before it sleeps.
        spin_before_sleep: Duration = Duration::from_micros(50),
    }
}

bareverbs::options! {
    /// The limits of a [`Worker`](crate::Worker). Together they bound its memory.
    WorkerOptions {
        /// How many messages of up to 4 KiB an initiator may have outstanding, from 4 to 1024. Each takes a
        /// registered buffer.
        window: u32 = 128,
        /// The largest payload of one request, in bytes.
        max_payload: usize = 64 << 20,
        /// The memory for all requests that are too long for one message, in bytes. One that finds too little
        /// waits. There is always enough for the largest payload.
        reassembly_bytes: usize = 256 << 20,
        /// How many targets and initiators can be connected, together.
        max_connections: usize = 1024,
        /// How many receive queues one target can have.
        max_queues: usize = 4096,
        /// How many regions one target can have.
        max_regions: usize = 1024,
        /// How many cursors are cached for one target. One more publishes them all, as a flush would.
        max_cursors: usize = 1024,
        /// Whether a region's memory handle is used, where it leads to memory that can be mapped.
        map_memory: bool = true,
        /// How long a peer's device may be silent, and an initiator may pause within a request, before the
        /// peer is dropped. It also limits a shutdown.
        peer_timeout: Duration = Duration::from_secs(20),
        /// How long an idle worker polls before it sleeps.
        spin_before_sleep: Duration = Duration::from_micros(100),
    }
}
