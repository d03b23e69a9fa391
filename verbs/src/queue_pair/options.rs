//! What a queue pair is created and connected with.

use std::time::Duration;

use bareverbs_uverbs::abi::verbs::{QpCapacities, qp_create_flag};

use crate::mlx5::{self, DoorbellMode};
use crate::options::options;
use crate::work::SendLimits;
use crate::{Access, CqHandle, Mtu, SrqHandle, Transport};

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
        /// RC or UC. The other transports have [types](crate::DatagramQueuePair) of [their](crate::DcInitiator) own.
        transport: Transport = Transport::Rc,
        /// Whether it can bind and invalidate [windows](crate::Window). That enlarges the send ring.
        windows: bool = false,
        /// Whether an mlx5 device puts up to 32 bytes of a receive, a read or an atomic into its CQE, or 64 with
        /// [larger entries](crate::CqOptions::entry_size), from where polling copies them. That saves the device
        /// one write to memory. Such a queue pair refuses to fill device memory and raw segments.
        scatter_to_cqe: bool = false,
        /// Whether [raw](crate::QueuePair::raw) WQEs on an mlx5 device can wait for and enable other queues.
        cross_channel: bool = false,
        /// Whether its sends start only when another queue enables them.
        managed_sends: bool = false,
        /// Whether its receives count only when another queue enables them.
        managed_receives: bool = false,
    }
    optional {
        /// Where receives complete, if not where sends do.
        receive_cq: CqHandle,
        /// Where it takes its receives from, in place of a queue of its own. They complete on that queue's
        /// completion queue.
        shared_receives: SrqHandle,
        /// What senders must know: the Q_Key of a datagram queue pair, below 2^31, or the key of a DC target, in
        /// place of a random one.
        key: u64,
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
        /// How often it is sent again, at most 7. Soft-RoCE takes 7 to mean for ever.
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

impl QpOptions {
    /// What the provider is asked for.
    pub(super) fn for_provider(&self, user_index: u16) -> mlx5::QpOptions {
        let flag = |wanted, flag| if wanted { flag } else { 0 };
        let mut request = mlx5::QpOptions::default();
        request.capacities = QpCapacities {
            max_send_wr: self.send_depth.max(1),
            max_recv_wr: self.receive_depth,
            max_send_sge: self.send_segments.max(1),
            max_recv_sge: self.receive_segments.max(1),
            max_inline_data: self.inline_bytes.max(SendLimits::LEAST_INLINE),
        };
        (request.user_index, request.user_handle) = (user_index.into(), user_index.into());
        (request.doorbell, request.placement) = (self.doorbell, self.placement.clone());
        (request.transport, request.windows) = (self.transport, self.windows);
        request.scatter_receives = self.scatter_to_cqe;
        request.scatter_responses = self.scatter_to_cqe && self.transport == Transport::Rc;
        request.create_flags = flag(self.cross_channel, qp_create_flag::CROSS_CHANNEL)
            | flag(self.managed_sends, qp_create_flag::MANAGED_SEND)
            | flag(self.managed_receives, qp_create_flag::MANAGED_RECV);
        request
    }
}
