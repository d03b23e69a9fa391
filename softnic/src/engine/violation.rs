//! The rules that a card enforces by dropping, misreading or hanging.

use bareverbs_mlx5::wqe::DecodeError;
use bareverbs_uverbs::QpState;

/// Something that software did which a card would not forgive. It prints as its name and the particulars.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message explains its variant and its fields")]
pub enum Violation {
    #[error(
        "wrong-uar: the doorbell of {object} {number:#x} arrived on UAR {used:#x}, and its own is {own:#x}"
    )]
    WrongUar { object: &'static str, number: u32, used: u32, own: u32 },
    #[error("unknown-queue: a doorbell names {object} {number:#x}, which does not exist")]
    UnknownQueue { object: &'static str, number: u32 },
    #[error("early-doorbell: queue pair {qp:#x} was rung in state {state}")]
    EarlyDoorbell { qp: u32, state: QpState },
    #[error(
        "blueflame-mismatch: the copy of WQE {counter} of queue pair {qp:#x} differs from the ring at byte {offset}"
    )]
    BlueFlameMismatch { qp: u32, counter: u16, offset: usize },
    #[error(
        "record-mismatch: the doorbell of queue pair {qp:#x} announces blocks up to {doorbell}, and its record says {record}"
    )]
    RecordMismatch { qp: u32, doorbell: u16, record: u16 },
    #[error(
        "wqe-index: the WQE at block {position} of queue pair {qp:#x} states counter {counter}, queue pair {stated_qp:#x} and {units} units, with blocks announced up to {announced}"
    )]
    WqeIndex { qp: u32, position: u16, counter: u16, stated_qp: u32, units: usize, announced: u16 },
    #[error("malformed-wqe: WQE {counter} of queue pair {qp:#x}: {cause}")]
    MalformedWqe { qp: u32, counter: u16, cause: DecodeError },
    #[error("unsupported-wqe: WQE {counter} of queue pair {qp:#x} is a {opcode}, which {reason}")]
    UnsupportedWqe { qp: u32, counter: u16, opcode: bareverbs_mlx5::wqe::Opcode, reason: &'static str },
    #[error(
        "zero-length-segment: WQE {counter} of queue pair {qp:#x} has a data segment of length 0, which a card reads as 2 GiB"
    )]
    ZeroLengthSegment { qp: u32, counter: u16 },
    #[error("illegal-transition: queue pair {qp:#x} cannot go from {from} to {to}")]
    IllegalTransition { qp: u32, from: QpState, to: QpState },
    #[error("missing-attribute: queue pair {qp:#x} cannot go to {to} without its {attribute}")]
    MissingAttribute { qp: u32, to: QpState, attribute: &'static str },
    #[error(
        "peer-mismatch: queue pairs {qp:#x} and {peer:#x} disagree on the {attribute}: the first expects {expected}, and the second uses {used}"
    )]
    PeerMismatch { qp: u32, peer: u32, attribute: &'static str, expected: String, used: String },
    #[error(
        "receive-ring-size: the receive ring of queue pair {qp:#x} has {entries} entries, which is no power of two"
    )]
    ReceiveRingSize { qp: u32, entries: u32 },
    #[error("cq-overrun: completion queue {cq:#x} has no room for another entry beside its {entries}")]
    CqOverrun { cq: u32, entries: u32 },
}
