//! The port's counters. All traffic loops back, so what is sent also counts as received.

use bareverbs_mlx5::devx::{Field, Mailbox};
use bareverbs_mlx5::wqe::{Opcode, Piece, Wqe};

const RECEIVED_PACKETS: Field = Field::new("received_ib_unicast.packets", 0x180, 64);
const RECEIVED_BYTES: Field = Field::new("received_ib_unicast.octets", 0x1c0, 64);
const SENT_PACKETS: Field = Field::new("transmitted_ib_unicast.packets", 0x200, 64);
const SENT_BYTES: Field = Field::new("transmitted_ib_unicast.octets", 0x240, 64);
const WRITES: Field = Field::new("rx_write_requests", 0x80, 32);
const READS: Field = Field::new("rx_read_requests", 0xc0, 32);
const ATOMICS: Field = Field::new("rx_atomic_requests", 0x100, 32);

/// A message counts as one packet without headers, each time that it is tried.
#[derive(Default)]
pub(super) struct Counters {
    messages: u64,
    bytes: u64,
    writes: u32,
    reads: u32,
    atomics: u32,
}

impl Counters {
    pub(super) fn count(&mut self, wqe: &Wqe<'_>) {
        let opcode = wqe.opcode();
        let len = |piece| match piece {
            Piece::Segment(segment) => u64::from(segment.len.get()),
            Piece::Inline(bytes) => bytes.len() as u64,
        };
        self.messages += u64::from(opcode.carries_data());
        self.bytes = self.bytes.wrapping_add(wqe.pieces().map(len).sum());
        let requests = match opcode {
            Opcode::Write | Opcode::WriteWithImmediate => &mut self.writes,
            Opcode::Read => &mut self.reads,
            _ if opcode.is_atomic() => &mut self.atomics,
            _ => return,
        };
        *requests = requests.wrapping_add(1);
    }

    /// `QUERY_VPORT_COUNTER`
    pub(super) fn of_port(&self, command: &Mailbox) -> Mailbox {
        let sent = command.blank_reply().with(SENT_PACKETS, self.messages).with(SENT_BYTES, self.bytes);
        sent.with(RECEIVED_PACKETS, self.messages).with(RECEIVED_BYTES, self.bytes)
    }

    /// `QUERY_Q_COUNTER`. Every set of counters reads the same.
    pub(super) fn of_queues(&self, command: &Mailbox) -> Mailbox {
        command.blank_reply().with(WRITES, self.writes).with(READS, self.reads).with(ATOMICS, self.atomics)
    }
}
