//! Creating and querying queue pairs.

use bareverbs_mlx5::devx::Status;
use bareverbs_mlx5::devx::capability::general;
use bareverbs_mlx5::devx::layout::qp;
use bareverbs_mlx5::wqe::{BLOCK_BYTES, UNIT_BYTES};
use bareverbs_uverbs::QpState;

use super::capabilities::within;
use super::memory::Placement;
use super::{Job, Kind, Outcome, RESERVED_LKEY, Refusal, require};
use crate::engine::{Host, QpConfig, Receives, Transport};

impl<H: Host> Job<'_, H> {
    pub(super) fn create_qp(&mut self, number: u32) -> Outcome {
        let (command, transport) = (self.command, self.transport()?);
        let is_privileged =
            command.has(qp::RLKY) || matches!(transport, Transport::Management | Transport::Local);
        let is_kernel = self.uid() == 0 && !command.has(qp::UMEM_VALID);
        require(
            is_kernel || !is_privileged,
            Status::BAD_PARAMETER,
            "only the kernel may have such a queue pair",
        )?;
        require(
            !command.has(qp::WQ_SIGNATURE),
            Status::BAD_PARAMETER,
            "the model does not check WQE signatures",
        )?;

        let receives = self.receives(transport)?;
        let send_blocks = if command.has(qp::NO_SQ) { 0 } else { 1 << command.get(qp::LOG_SQ_SIZE) };
        let receive_bytes =
            if let Receives::Own { entries, stride } = receives { entries as usize * stride } else { 0 };
        let mut config = QpConfig {
            user_index: command.get(qp::USER_INDEX) as u32,
            rings: self.ring(&Placement::QP, (receive_bytes + send_blocks as usize * BLOCK_BYTES) as u64)?,
            record: self.record(&Placement::QP)?,
            send_blocks,
            managed_sends: command.has(qp::CD_SLAVE_SEND),
            receives,
            reserved_lkey: command.has(qp::RLKY).then_some(RESERVED_LKEY),
            scatter_receives: command.has(qp::CS_RES),
            scatter_responses: command.has(qp::CS_REQ),
            datagram_source: Some(command.get(qp::DETH_SQPN) as u32).filter(|&source| source != 0),
            ..QpConfig::new(transport)
        };
        // The kernel's UMR queue pair fills keys of every domain.
        if transport != Transport::Local {
            config.domain = Some(self.name(Kind::Domain, command.get(qp::PD))?);
        }
        if send_blocks != 0 {
            config.uar = self.name(Kind::Uar, command.get(qp::UAR_PAGE))?;
            config.send_cq = self.name(Kind::Cq, command.get(qp::CQN_SND))?;
        }
        if receives != Receives::None {
            config.receive_cq = self.name(Kind::Cq, command.get(qp::CQN_RCV))?;
        }
        Ok(self.engine.create_qp(number, config)?)
    }

    /// By `MLX5_QP_ST_*`.
    fn transport(&self) -> Outcome<Transport> {
        match self.command.get(qp::ST) {
            0x0 => Ok(Transport::Rc),
            0x1 => Ok(Transport::Uc),
            // The second is QP0, to which nothing is ever sent, since there is no subnet manager.
            0x2 | 0x7 => Ok(Transport::Ud),
            0x5 => Ok(Transport::DcInitiator),
            0x8 => Ok(Transport::Management),
            0xc => Ok(Transport::Local),
            _ => Err(Refusal::new(Status::BAD_PARAMETER, "the model lacks this service type")),
        }
    }

    fn receives(&mut self, transport: Transport) -> Outcome<Receives> {
        let command = self.command;
        match command.get(qp::RQ_TYPE) {
            // The kernel gives an initiator a shared queue that it never uses.
            _ if transport == Transport::DcInitiator => Ok(Receives::None),
            0 => {
                let stride = UNIT_BYTES << command.get(qp::LOG_RQ_STRIDE);
                within(stride as u64, general::MAX_WQE_SZ_RQ, "the receive WQEs are too large")?;
                Ok(Receives::Own { entries: 1 << command.get(qp::LOG_RQ_SIZE), stride })
            }
            1 => self.name(Kind::Srq, command.get(qp::SRQN_RMPN_XRQN)).map(Receives::Shared),
            3 => Ok(Receives::None),
            _ => Err(Refusal::new(Status::BAD_PARAMETER, "the model lacks this kind of receive queue")),
        }
    }

    pub(super) fn query_qp(&mut self) -> Outcome {
        let number = self.recall(Kind::Qp)?;
        let (state, attributes) = self.engine.query_qp(number)?;
        // The firmware numbers these two the other way round from the verbs.
        let state = match state {
            QpState::SendQueueError => QpState::SendQueueDrained,
            QpState::SendQueueDrained => QpState::SendQueueError,
            other => other,
        };
        self.reply.set(qp::STATE, state.code());
        self.reply.set(qp::NEXT_SEND_PSN, attributes.send_psn.unwrap_or(0));
        self.reply.set(qp::NEXT_RCV_PSN, attributes.receive_psn.unwrap_or(0));
        Ok(())
    }
}
