//! The commands that move a queue pair from state to state.
//!
//! Each takes some fields always, and others if `opt_param_mask` selects them. A field that was left out
//! reads as zero, so the engine can miss only those attributes for which zero is impossible.

use bareverbs_mlx5::devx::capability::general;
use bareverbs_mlx5::devx::layout::{optional, path, qp};
use bareverbs_mlx5::devx::{Field, Mailbox, Opcode};
use bareverbs_uverbs::{Gid, LinkLayer, Mtu, QpState};

use super::capabilities::within;
use super::{Job, Kind, Outcome};
use crate::engine::{Host, Path, QpAttributes, Refused, Violation, right};

#[derive(Clone, Copy)]
pub(super) struct Transition {
    /// The states that it can start from. None listed means any.
    from: &'static [QpState],
    to: QpState,
    takes: &'static [Field],
}

const TO_INIT: &[Field] = &[
    qp::PM_STATE,
    qp::COUNTER_SET_ID,
    path::PKEY_INDEX,
    path::VHCA_PORT_NUM,
    qp::Q_KEY,
    qp::RRE,
    qp::RWE,
    qp::RAE,
];
#[rustfmt::skip]
const TO_RTR: &[Field] = &[
    qp::MTU, qp::LOG_MSG_MAX, qp::REMOTE_QPN, qp::LOG_RRA_MAX, qp::ATOMIC_MODE, qp::MIN_RNR_NAK, qp::NEXT_RCV_PSN,
    path::FL, path::GRH, path::MLID, path::RLID, path::SRC_ADDR_INDEX, path::STAT_RATE, path::HOP_LIMIT, path::TCLASS,
    path::FLOW_LABEL, path::RGID_RIP, path::DSCP, path::UDP_SPORT, path::ETH_PRIO, path::SL, path::RMAC,
];
const TO_RTS: &[Field] = &[
    qp::LOG_ACK_REQ_FREQ,
    qp::LOG_SRA_MAX,
    qp::RETRY_COUNT,
    qp::RNR_RETRY,
    qp::NEXT_SEND_PSN,
    path::ACK_TIMEOUT,
];

/// Each bit of the mask that the model heeds, and the field that it selects.
const OPTIONAL: [(Field, Field); 8] = [
    (optional::RRE, qp::RRE),
    (optional::RWE, qp::RWE),
    (optional::RAE, qp::RAE),
    (optional::PKEY_INDEX, path::PKEY_INDEX),
    (optional::Q_KEY, qp::Q_KEY),
    (optional::RNR_TIMEOUT, qp::MIN_RNR_NAK),
    (optional::PRI_PORT, path::VHCA_PORT_NUM),
    (optional::COUNTER_SET_ID, qp::COUNTER_SET_ID),
];

pub(super) fn started_by(opcode: Opcode) -> Option<Transition> {
    use QpState::*;
    let (from, to, takes): (&[_], _, &[_]) = match opcode {
        Opcode::RST2INIT_QP => (&[Reset], Init, TO_INIT),
        Opcode::INIT2INIT_QP => (&[Init], Init, &[]),
        Opcode::INIT2RTR_QP => (&[Init], ReadyToReceive, TO_RTR),
        Opcode::RTR2RTS_QP => (&[ReadyToReceive], ReadyToSend, TO_RTS),
        // The kernel learns that a send queue has failed only if it is asked to query it.
        Opcode::RTS2RTS_QP | Opcode::SQERR2RTS_QP => (&[ReadyToSend, SendQueueError], ReadyToSend, &[]),
        Opcode::TO_ERR_QP => (&[], Error, &[]),
        Opcode::TO_RST_QP => (&[], Reset, &[]),
        _ => return None,
    };
    Some(Transition { from, to, takes })
}

/// The remote rights that three flags grant.
pub(super) fn remote_rights(context: &Mailbox, [read, write, atomic]: [Field; 3]) -> u8 {
    let rights = [(read, right::REMOTE_READ), (write, right::REMOTE_WRITE), (atomic, right::ATOMIC)];
    rights.iter().filter(|(field, _)| context.has(*field)).map(|(_, right)| right).sum()
}

impl<H: Host> Job<'_, H> {
    pub(super) fn modify_qp(&mut self, Transition { from, to, takes }: Transition) -> Outcome {
        let (command, number) = (self.command, self.subject(Kind::Qp)?);
        let (state, _) = self.engine.query_qp(number)?;
        if !from.is_empty() && !from.contains(&state) {
            let violation = Violation::IllegalTransition { qp: number, from: state, to };
            self.engine.host_mut().violation(&violation);
            return Err(Refused::Violation(violation).into());
        }
        within(
            command.get(qp::LOG_SRA_MAX),
            general::LOG_MAX_RA_REQ_QP,
            "too many reads are to be in flight",
        )?;
        within(
            command.get(qp::LOG_RRA_MAX),
            general::LOG_MAX_RA_RES_QP,
            "too many reads are to be served at once",
        )?;

        let selected = OPTIONAL.iter().filter(|(bit, _)| command.has(*bit)).map(|(_, field)| field);
        let taken: Vec<Field> = takes.iter().chain(selected).copied().collect();
        let mut context = self.context(Kind::Qp, number)?.clone();
        taken.iter().for_each(|&field| context.set(field, command.get_wide(field)));
        self.engine.modify_qp(number, to, &attributes(&context, &taken, self.firmware.identity.link))?;
        *self.context(Kind::Qp, number)? = context;
        Ok(())
    }
}

/// What the engine must learn of a context in which the fields `taken` have just been set.
fn attributes(context: &Mailbox, taken: &[Field], link: LinkLayer) -> QpAttributes {
    let new = |field| taken.contains(&field).then(|| context.get(field) as u32);
    let byte = |field| new(field).map(|value| value as u8);
    let is_global = link == LinkLayer::Ethernet || context.has(path::GRH);
    QpAttributes {
        port: byte(path::VHCA_PORT_NUM).filter(|&port| port == 1),
        pkey_index: new(path::PKEY_INDEX).map(|index| index as u16),
        rights: Some(remote_rights(context, [qp::RRE, qp::RWE, qp::RAE])),
        qkey: new(qp::Q_KEY),
        path: new(path::RLID).map(|lid| Path {
            lid: lid as u16,
            gid: is_global.then(|| Gid::new(context.get_wide(path::RGID_RIP).to_be_bytes())),
            gid_index: context.get(path::SRC_ADDR_INDEX) as u8,
        }),
        mtu: byte(qp::MTU).and_then(Mtu::from_code),
        peer: new(qp::REMOTE_QPN),
        receive_psn: new(qp::NEXT_RCV_PSN),
        responder_depth: new(qp::LOG_RRA_MAX).map(|log| 1 << log),
        rnr_timer: byte(qp::MIN_RNR_NAK),
        send_psn: new(qp::NEXT_SEND_PSN),
        ack_timeout: byte(path::ACK_TIMEOUT),
        retries: byte(qp::RETRY_COUNT),
        rnr_retries: byte(qp::RNR_RETRY),
        read_depth: new(qp::LOG_SRA_MAX).map(|log| 1 << log),
    }
}
