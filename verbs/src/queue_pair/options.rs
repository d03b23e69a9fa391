//! What a queue pair is created and connected with.

use std::time::Duration;

use crate::mlx5::uar::DoorbellMode;
use crate::options::options;
use crate::{Access, CqHandle, Mtu};

options! {
    /// What a [`QueuePair`](crate::QueuePair) is created with.
    QpOptions {
        /// How many sends, writes, reads and atomics can be in flight.
        send_depth: u32 = 128,
        /// How many receives can be posted.
        receive_depth: u32 = 128,
        /// How many buffers a [list](crate::BufferList) on the send queue can have.
        send_segments: u32 = 1,
        /// How many buffers a [list](crate::BufferList) on the receive queue can have.
        receive_segments: u32 = 1,
        /// How many bytes can travel inline. At least 28 always can, and more enlarges the send ring.
        inline_bytes: u32 = 64,
        /// What the peer may do to memory that is exposed with the same right.
        access: Access = Access::all(),
        /// The slot of the partition key.
        pkey_index: u16 = 0,
        /// How an mlx5 queue pair rings its doorbell.
        doorbell: DoorbellMode = DoorbellMode::Automatic,
        /// A number of yours that its completions and events carry.
        tag: u64 = 0,
    }
    optional {
        /// Where receives complete, if not where sends do.
        receive_cq: CqHandle,
        /// The port, in place of the [first active one](crate::Device::default_port).
        port: u8,
        /// The slot of the source GID, in place of the [best one](crate::Port::default_gid).
        gid_index: u8,
        /// The largest MTU to offer, in place of the port's. A connection uses the smaller side's.
        mtu: Mtu,
        /// The 24-bit number of the first packet sent, in place of a random one.
        psn: u32,
        /// How many of the peer's reads and atomics can be served at once, in place of the device's limit.
        responder_depth: u8,
        /// Who supplies the memory of an mlx5 queue pair's rings and doorbell record.
        placement: std::sync::Arc<dyn crate::mlx5::Placement>,
    }
}

options! {
    /// The path and the retry settings of a connection.
    ConnectOptions {
        /// The traffic class: on RoCE v2, the DSCP shifted left by two.
        traffic_class: u8 = 0,
        /// The service level, from 0 to 15.
        service_level: u8 = 0,
        /// The 20-bit flow label. On RoCE v2 it picks the UDP source port, and 0 lets the kernel choose.
        flow_label: u32 = 0,
        /// The hop limit.
        hop_limit: u8 = 64,
        /// The low bits of the source LID, on an InfiniBand port that has several.
        source_path_bits: u8 = 0,
        /// Whether InfiniBand packets carry a global route header even where they need none.
        global_route: bool = false,
        /// How long a packet may go unacknowledged before it is sent again, rounded up to 4.096 µs times a
        /// power of two. Anything beyond 2.4 hours means for ever.
        ack_timeout: Duration = Duration::from_millis(67),
        /// How often it is sent again, at most 7.
        retries: u8 = 7,
        /// How long the peer waits before it repeats a message that found no receive here, rounded up to one
        /// of 32 steps from 10 µs to 655 ms.
        rnr_delay: Duration = Duration::from_micros(640),
    }
    optional {
        /// How often a message that found no receive is repeated, at most 6, in place of for ever.
        rnr_retries: u8,
        /// How many reads and atomics can be in flight, in place of as many as the peer serves.
        read_depth: u8,
    }
}
