//! Completion queues.

use std::time::Duration;

use bareverbs_mlx5::devx::Status;
use bareverbs_mlx5::devx::capability::general;
use bareverbs_mlx5::devx::layout::{command, cq, modify_cq};

use super::capabilities::within;
use super::memory::Placement;
use super::{Job, Kind, Outcome, require};
use crate::engine::{CqConfig, Host};

impl<H: Host> Job<'_, H> {
    pub(super) fn create_cq(&mut self, number: u32) -> Outcome {
        let command = self.command;
        let log_entries = command.get(cq::LOG_CQ_SIZE);
        within(log_entries, general::LOG_MAX_CQ_SZ, "the completion queue is too large")?;
        require(command.get(cq::CQE_SZ) <= 1, Status::BAD_PARAMETER, "a CQE has 64 or 128 bytes")?;
        require(!command.has(cq::CQE_COMP_EN), Status::BAD_PARAMETER, "the model does not compress CQEs")?;
        self.name(Kind::Eq, command.get(cq::C_EQN))?;
        let entry_bytes = 64 << command.get(cq::CQE_SZ);
        let config = CqConfig {
            ring: self.ring(&Placement::CQ, (entry_bytes as u64) << log_entries)?,
            entries: 1 << log_entries,
            entry_bytes,
            record: self.record(&Placement::CQ)?,
            uar: self.name(Kind::Uar, command.get(cq::UAR_PAGE))?,
            ignore_overrun: command.has(cq::OI),
            // A card stamps every CQE, whether or not anyone reads it.
            timestamps: true,
        };
        self.engine.create_cq(number, config)?;
        self.moderate(number, command.get(cq::CQ_MAX_COUNT), command.get(cq::CQ_PERIOD))
    }

    pub(super) fn modify_cq(&mut self) -> Outcome {
        let (command, number) = (self.command, self.subject(Kind::Cq)?);
        let moderates = !command.has(command::OP_MOD) && !command.has(modify_cq::OVERRUN);
        require(moderates, Status::BAD_OPCODE, "the model changes only a completion queue's moderation")?;
        let context = self.context(Kind::Cq, number)?;
        for (selected, field) in
            [(modify_cq::MAX_COUNT, cq::CQ_MAX_COUNT), (modify_cq::PERIOD, cq::CQ_PERIOD)]
        {
            if command.has(selected) {
                context.set(field, command.get(field));
            }
        }
        let (count, period) = (context.get(cq::CQ_MAX_COUNT), context.get(cq::CQ_PERIOD));
        self.moderate(number, count, period)
    }

    fn moderate(&mut self, number: u32, count: u64, microseconds: u64) -> Outcome {
        Ok(self.engine.moderate_cq(number, count as u16, Duration::from_micros(microseconds))?)
    }
}
