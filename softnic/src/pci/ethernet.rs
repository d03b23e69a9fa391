//! Ethernet send queues, which complete their WQEs and drop the frames.
//!
//! The network driver needs them, and since Linux 6.11 so does the test of write-combining.

use bareverbs_mlx5::WqeCounter;
use bareverbs_mlx5::cqe::Cqe;
use bareverbs_mlx5::devx::Mailbox;
use bareverbs_mlx5::devx::capability::general;
use bareverbs_mlx5::devx::layout::{sq, wq};
use bareverbs_mlx5::wqe::{BLOCK_BYTES, Control, flag};
use zerocopy::{FromZeros, IntoBytes};

use super::platform::Platform;
use crate::engine::{Area, Engine};
use crate::firmware::{Outcome, listed_pages, within};

pub(super) struct SendQueue {
    ring: Area,
    blocks: usize,
    cq: u32,
    next: WqeCounter,
}

impl SendQueue {
    pub(super) fn new(create: &Mailbox) -> Outcome<Self> {
        let log_blocks = create.get(wq::LOG_WQ_SZ);
        within(log_blocks, general::LOG_MAX_QP_SZ, "the send queue is too large")?;
        let blocks = 1 << log_blocks;
        let ring = listed_pages(create, wq::LOG_WQ_PG_SZ, wq::PAGE_OFFSET, (blocks * BLOCK_BYTES) as u64)?;
        Ok(Self { ring, blocks, cq: create.get(sq::CQN) as u32, next: WqeCounter::default() })
    }

    /// Consumes the WQEs up to the one whose control segment is `last`, of which a plain doorbell has only the
    /// first half. The test of write-combining asks for a completion in that copy alone.
    pub(super) fn ring(&mut self, engine: &mut Engine<Platform>, last: &Control) {
        while usize::from(last.counter().since(self.next)) < self.blocks {
            let (counter, mut control) = (self.next, Control::new_zeroed());
            let offset = usize::from(counter.get()) % self.blocks * BLOCK_BYTES;
            if self.ring.read(engine.host(), offset, control.as_mut_bytes()).is_none() {
                return;
            }
            let copied_flags = if counter == last.counter() { last.flags } else { 0 };
            if (control.flags | copied_flags) & flag::COMPLETION != 0 {
                let opcode_and_qp = (u32::from(control.opcode()) << 24 | last.qp_number()).into();
                engine.complete(
                    self.cq,
                    Cqe { opcode_and_qp, wqe_counter: counter.get().into(), ..Cqe::default() },
                );
            }
            self.next = counter.plus(control.blocks().max(1));
        }
    }
}
