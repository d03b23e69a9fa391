//! What a context counts, readable from any thread.

use std::sync::atomic::{AtomicU64, Ordering};

/// Only the context's thread writes it, so adding takes no atomic read-modify-write.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub(crate) fn add(&self, count: u64) {
        self.0.store(self.0.load(Ordering::Relaxed).wrapping_add(count), Ordering::Relaxed);
    }
}

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// Totals since a [`Context`](crate::Context) was created.
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Counters {
            $($(#[$doc])* pub $name: u64,)*
        }

        #[derive(Default)]
        pub(crate) struct LiveCounters {
            $(pub(crate) $name: Counter,)*
        }

        impl LiveCounters {
            pub(crate) fn read(&self) -> Counters {
                Counters { $($name: self.$name.0.load(Ordering::Relaxed),)* }
            }
        }
    };
}

counters! {
    /// Messages and receipts that have gone out, replays included.
    messages_sent,
    /// Their headers and data, in bytes.
    bytes_sent,
    /// Messages and receipts that have been delivered.
    messages_received,
    /// Their headers and data, in bytes.
    bytes_received,
    /// Sends. One carries up to 32 messages, or only credits.
    frames_sent,
    /// Receives.
    frames_received,
    /// Frames that were copied to the heap, because the application held all the spare buffers.
    frames_copied,
    /// Messages that have gone out by rendezvous.
    rendezvous_sent,
    /// Bytes of large messages and direct transfers that were copied, on the way out or in.
    bytes_copied,
    /// Messages that were refused because the send queue was full.
    sends_refused,
    /// Messages that failed after they had been taken.
    messages_failed,
    /// Messages that were queued again after a reconnect.
    messages_replayed,
    /// Connections that were restored.
    reconnects,
    /// Keepalive probes.
    probes_sent,
    /// Links that were closed because one side broke the protocol.
    protocol_errors,
    /// How often the loop has slept.
    sleeps,
}
