//! DC targets. One command makes a target ready to receive, and it is drained before it is destroyed.

use bareverbs_mlx5::devx::Status;
use bareverbs_mlx5::devx::layout::dct;
use bareverbs_uverbs::{Mtu, QpState};

use super::transition::remote_rights;
use super::{Job, Kind, Outcome, require};
use crate::engine::{Host, QpAttributes, QpConfig, Receives, Transport};

/// `MLX5_DCTC_STATE_DRAINED`
const DRAINED: u64 = 2;

impl<H: Host> Job<'_, H> {
    pub(super) fn create_dct(&mut self, number: u32) -> Outcome {
        let command = self.command;
        let config = QpConfig {
            domain: Some(self.name(Kind::Domain, command.get(dct::PD))?),
            user_index: command.get(dct::USER_INDEX) as u32,
            receives: Receives::Shared(self.name(Kind::Srq, command.get(dct::SRQN_XRQN))?),
            receive_cq: self.name(Kind::Cq, command.get(dct::CQN))?,
            scatter_receives: command.has(dct::CS_RES),
            dc_key: command.get(dct::DC_ACCESS_KEY),
            ..QpConfig::new(Transport::DcTarget)
        };
        let attributes = QpAttributes {
            port: Some(command.get(dct::PORT) as u8).filter(|&port| port == 1),
            pkey_index: Some(command.get(dct::PKEY_INDEX) as u16),
            rights: Some(remote_rights(command, [dct::RRE, dct::RWE, dct::RAE])),
            mtu: Mtu::from_code(command.get(dct::MTU) as u8),
            rnr_timer: Some(command.get(dct::MIN_RNR_NAK) as u8),
            ..QpAttributes::default()
        };
        self.engine.create_qp(number, config)?;
        for state in [QpState::Init, QpState::ReadyToReceive] {
            if let Err(refused) = self.engine.modify_qp(number, state, &attributes) {
                self.engine.destroy_qp(number)?;
                return Err(refused.into());
            }
        }
        Ok(())
    }

    /// The engine has nothing in flight between two calls, so the target is drained at once.
    pub(super) fn drain_dct(&mut self) -> Outcome {
        let number = self.subject(Kind::Dct)?;
        self.engine.modify_qp(number, QpState::Reset, &QpAttributes::default())?;
        self.context(Kind::Dct, number)?.set(dct::STATE, DRAINED);
        Ok(())
    }

    pub(super) fn destroy_dct(&mut self, number: u32) -> Outcome {
        let is_drained = self.context(Kind::Dct, number)?.get(dct::STATE) == DRAINED;
        require(is_drained, Status::BAD_RESOURCE_STATE, "the DC target has not been drained")?;
        Ok(self.engine.destroy_qp(number)?)
    }
}
