//! When a poller looks at the lines that its peer writes.
//!
//! Each look takes the line away from the peer, whose next store then waits a crossing for it. Only pollers hold
//! back: the service thread, and a thread that is about to sleep, always look at everything.

use super::packet::{Header, flag};

/// How many unacknowledged packets make a burst, and how many a stream, in which rate matters more than delay.
const BURST_PACKETS: u64 = 4;
const STREAM_PACKETS: u64 = 32;
pub(super) const BATCH_PACKETS: usize = 32;
/// Packets with longer payloads take longer to write than a line takes to cross.
const SHORT_BYTES: u16 = 256;
const POLLS_FOR_A_BATCH: u16 = 448;
const POLLS_PER_LOOK_AT_A_BATCH: u16 = 64;

const POLLS_PER_LOOK: u8 = 4;
const POLLS_FOR_AN_ANSWER: u8 = 64;
/// Once an answer has failed to come in time, so many messages expect none.
const MESSAGES_OF_DOUBT: u8 = 16;

/// The flags of a packet that has so many unacknowledged ones before it.
#[inline(always)]
pub(super) fn pace(unacknowledged: u64) -> u8 {
    match unacknowledged {
        ..BURST_PACKETS => 0,
        BURST_PACKETS..STREAM_PACKETS => flag::BURST,
        _ => flag::BURST | flag::STREAM,
    }
}

/// A consumer on the heels of a stream takes each slot away just before it is written, and both ends then wait a
/// crossing for every packet. So for a few microseconds it looks only at the last slot of a whole batch.
#[derive(Default)]
pub(super) struct Gathering {
    polls_left: u16,
}

impl Gathering {
    /// A turn has ended with this packet.
    #[inline(always)]
    pub(super) fn follow(&mut self, last: &Header) {
        let is_stream = last.flags & (flag::STREAM | flag::LENT) == flag::STREAM && last.len <= SHORT_BYTES;
        self.polls_left = if is_stream { POLLS_FOR_A_BATCH } else { 0 };
    }

    #[inline(always)]
    pub(super) fn is_on(&self) -> bool {
        self.polls_left > 0
    }

    /// Counts a poll while it is on, and returns whether that should look.
    #[inline(always)]
    pub(super) fn is_due(&mut self) -> bool {
        self.polls_left -= 1;
        (self.polls_left + 1).is_multiple_of(POLLS_PER_LOOK_AT_A_BATCH)
    }
}

/// Paces the looks at the standing acknowledgement. In a dialogue that rides on the answer anyway, so its line is
/// left alone for about a round trip.
#[derive(Default)]
pub(super) struct Pacing {
    polls_left: u8,
    expects_answer: bool,
    doubt: u8,
    /// How many packets had been received when the previous wait began.
    received: u64,
}

impl Pacing {
    /// A wait for an acknowledgement begins, with so many packets `received` from the peer.
    #[inline]
    pub(super) fn begin(&mut self, received: u64) {
        self.expects_answer = std::mem::replace(&mut self.received, received) != received && self.doubt == 0;
        self.doubt = self.doubt.saturating_sub(1);
        self.polls_left = if self.expects_answer { POLLS_FOR_AN_ANSWER } else { POLLS_PER_LOOK };
    }

    /// Counts a poll, and returns whether it should look.
    #[inline]
    pub(super) fn is_due(&mut self) -> bool {
        if self.polls_left > 1 {
            self.polls_left -= 1;
            return false;
        }
        if std::mem::take(&mut self.expects_answer) {
            self.doubt = MESSAGES_OF_DOUBT;
        }
        self.polls_left = POLLS_PER_LOOK;
        true
    }
}
