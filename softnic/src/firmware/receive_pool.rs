//! Shared receive queues, which the firmware calls receive memory pools.

use bareverbs_mlx5::devx::Status;
use bareverbs_mlx5::devx::capability::general;
use bareverbs_mlx5::devx::layout::{modify_rmp, wq};

use super::capabilities::within;
use super::memory::Placement;
use super::{Job, Kind, Outcome, require};
use crate::engine::{Host, SrqConfig};

impl<H: Host> Job<'_, H> {
    pub(super) fn create_rmp(&mut self, number: u32) -> Outcome {
        let command = self.command;
        let (log_entries, log_stride) = (command.get(wq::LOG_WQ_SZ), command.get(wq::LOG_WQ_STRIDE));
        within(log_entries, general::LOG_MAX_SRQ_SZ, "the shared receive queue is too large")?;
        require(
            !command.has(wq::WQ_TYPE),
            Status::BAD_PARAMETER,
            "the model's shared receive queues are linked lists",
        )?;
        let config = SrqConfig {
            ring: self.ring(&Placement::WQ, 1 << (log_entries + log_stride))?,
            entries: 1 << log_entries,
            stride: 1 << log_stride,
            record: self.record(&Placement::WQ)?,
            domain: self.name(Kind::Domain, command.get(wq::PD))?,
        };
        self.engine.create_srq(number, config)?;
        Ok(self.engine.arm_srq(number, command.get(wq::LWM) as u16)?)
    }

    pub(super) fn modify_rmp(&mut self) -> Outcome {
        let number = self.subject(Kind::Srq)?;
        if self.command.has(modify_rmp::LWM) {
            self.engine.arm_srq(number, self.command.get(wq::LWM) as u16)?;
        }
        Ok(())
    }

    pub(super) fn query_rmp(&mut self) -> Outcome {
        let number = self.recall(Kind::Srq)?;
        self.reply.set(wq::LWM, self.engine.srq_limit(number)?);
        Ok(())
    }
}
