//! The options of a context and of a session. None belongs to the process.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use bareverbs::options;

use crate::error::check_range;
use crate::{MAX_MESSAGE_BYTES, MAX_PRIVATE_BYTES, MemoryPool, Result, wire};

options! {
    /// What a [`Context`](crate::Context) is created with.
    ContextOptions {
        /// How long the loop polls after the last completion before it sleeps. `Duration::MAX` never sleeps.
        spin_before_sleep: Duration = Duration::from_micros(50),
        /// A number of yours.
        tag: u64 = 0,
        /// How many connections it holds at once. Clients beyond that are refused.
        max_connections: u32 = 100,
        /// How many receives each connection keeps posted, from 4 to 4096. One takes many small messages.
        receive_depth: u16 = 32,
        /// How many more receive buffers each connection allocates up front, at most 4096. Messages are read
        /// in place until the application holds all of these, and are copied out of the way after that.
        spare_buffers: u16 = 8,
        /// The most data that travels in a send, at most 1 MiB. A connection uses the smaller side's.
        inline_bytes: u32 = 8192,
        /// Whether large messages arrive in registered memory from the [pool](Self::pool), with no copy. If not,
        /// they are copied to the heap.
        registered_pool: bool = true,
        /// Whether to use memory windows where the device has them. Without, each connection gets a protection
        /// domain of its own, and large messages are copied through it.
        windows: bool = true,
        /// The traffic class of its connections: on RoCE v2, the DSCP shifted left by two.
        traffic_class: u8 = 0,
        /// Whether messages are stamped with the time at which they were submitted and received.
        timestamps: bool = false,
    }
    optional {
        /// The CPU to which the creating thread is pinned.
        cpu: usize,
        /// The pool that stages and receives large messages, in place of one with slabs from 16 KiB to 16 MiB.
        pool: MemoryPool,
    }
}

impl ContextOptions {
    pub(crate) fn check(&self) -> Result<()> {
        check_range("max_connections", self.max_connections, 1..=60_000)?;
        check_range("receive_depth", self.receive_depth, wire::RECEIVE_DEPTHS)?;
        check_range("spare_buffers", self.spare_buffers, 0..=4096)?;
        check_range("inline_bytes", self.inline_bytes, 0..=wire::MAX_INLINE_BYTES)
    }
}

options! {
    /// One side's terms for every connection of a session.
    SessionOptions {
        /// What a client tells the server with its request for a session, at most [`MAX_PRIVATE_BYTES`].
        private_data: Vec<u8> = Vec::new(),
        /// The serial number of each connection's first message, below 2⁶³.
        initial_serial: u64 = 0,
        /// How many requests and one-way messages may be unfinished before sending fails as
        /// [`Full`](crate::ErrorKind::Full).
        send_messages: u32 = 1024,
        /// As [`send_messages`](Self::send_messages), in bytes. A larger message is taken when it is alone.
        send_bytes: u64 = 64 << 20,
        /// How many received messages the application may hold before the peer has to wait, at most 32,768.
        /// Responses count separately, and so do unanswered requests.
        receive_messages: u32 = 1024,
        /// As [`receive_messages`](Self::receive_messages), in bytes. The last message may overshoot it.
        receive_bytes: u64 = 64 << 20,
        /// The most data that the peer may send in one message.
        max_message_bytes: usize = MAX_MESSAGE_BYTES,
        /// How long each step of setting up a connection may take, including the server's decision.
        connect_timeout: Duration = Duration::from_secs(10),
        /// How long a close that the peer began may take here.
        close_timeout: Duration = Duration::from_secs(10),
        /// When a silent peer is probed and given up, if ever.
        keepalive: Option<Keepalive> = Some(Keepalive::new()),
        /// How long a server keeps a broken connection for a client that [reconnects](Self::reconnect), at most.
        resume_timeout: Duration = Duration::from_secs(120),
    }
    optional {
        /// Makes a client restore a broken connection, with nothing lost or repeated.
        reconnect: Reconnect,
        /// The address that a client connects from.
        source: IpAddr,
        /// The traffic class, in place of the context's.
        traffic_class: u8,
    }
}

impl SessionOptions {
    pub(crate) fn check(&self) -> Result<()> {
        let (least, any) = (Duration::from_millis(1), Duration::MAX);
        check_range("the length of private_data", self.private_data.len(), 0..=MAX_PRIVATE_BYTES)?;
        check_range("initial_serial", self.initial_serial, 0..=u64::MAX >> 1)?;
        check_range("send_messages", self.send_messages, 1..=1 << 20)?;
        check_range("send_bytes", self.send_bytes, 1..=u64::MAX)?;
        check_range("receive_messages", self.receive_messages, wire::WINDOW_MESSAGES)?;
        check_range("receive_bytes", self.receive_bytes, 1..=u64::MAX)?;
        check_range("max_message_bytes", self.max_message_bytes, 0..=MAX_MESSAGE_BYTES)?;
        check_range("connect_timeout", self.connect_timeout, least..=any)?;
        if let Some(keepalive) = &self.keepalive {
            check_range("keepalive's idle time", keepalive.idle, least..=any)?;
            check_range("keepalive's interval", keepalive.interval, least..=any)?;
            check_range("keepalive's number of probes", keepalive.probes, 1..=u32::MAX)?;
        }
        if let Some(reconnect) = &self.reconnect {
            check_range("reconnect's first_delay", reconnect.first_delay, least..=reconnect.max_delay)?;
        }
        Ok(())
    }
}

options! {
    /// A peer is given up after `idle + probes × interval` of silence. Its event loop has to run to answer.
    Keepalive {
        /// The silence after which the first probe goes out.
        idle: Duration = Duration::from_secs(30),
        /// How long each probe waits for any sign of life.
        interval: Duration = Duration::from_secs(10),
        /// How many probes go out.
        probes: u32 = 3,
    }
}

options! {
    /// A client tries again at once, and then after delays that double, each shortened at random by up to half.
    Reconnect {
        /// The delay before the second attempt.
        first_delay: Duration = Duration::from_millis(10),
        /// The longest delay.
        max_delay: Duration = Duration::from_secs(5),
        /// How long after the break it gives up.
        timeout: Duration = Duration::from_secs(60),
    }
}

/// The time `delay` after `now`, where a delay of more than ten years means ten years.
pub(crate) fn after(now: Instant, delay: Duration) -> Instant {
    now + delay.min(Duration::from_secs(10 * 365 * 24 * 3600))
}
