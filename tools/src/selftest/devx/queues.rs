//! A queue pair and its completion queue, made of firmware commands, with all their rings in one pinned memory.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bareverbs::mlx5::barrier;
use bareverbs::mlx5::cqe::{Cqe, NEVER_WRITTEN, op_own};
use bareverbs::mlx5::devx::layout::{cq, mkey, optional, path, qp, roce_address};
use bareverbs::mlx5::devx::{Devx, Field, Mailbox, Object, Opcode, Uar, UarKind, Umem};
use bareverbs::mlx5::wqe::{self, BLOCK_BYTES, Control, DataSegment, RemoteAddress, UNIT_BYTES};
use bareverbs::{Device, Endpoint, LinkLayer, QueuePair};
use zerocopy::IntoBytes;

use super::about;
use crate::selftest::support::{Outcome, PATIENCE, patient};

/// The size of each of the three rings.
pub const ENTRIES: u16 = 8;
const DATA_BYTES: usize = 3 * 4096;
const PSN: u32 = 0xff_fffa;

/// Offsets in the pinned memory.
const CQ_RECORD: usize = 128;
const QP_RECORD: usize = 256;
const CQ_RING: usize = 4096;
const RECEIVE_RING: usize = 2 * 4096;
const SEND_RING: usize = RECEIVE_RING + ENTRIES as usize * UNIT_BYTES;

pub struct Queues {
    pub qp: Object,
    pub cq: Object,
    /// Opens `data`.
    pub key: Object,
    pub data: Umem,
    pub qp_command: Mailbox,
    pub cq_command: Mailbox,
    devx: Devx,
    rings: Umem,
    uar: Uar,
    sent: u16,
    received: u16,
    completed: u16,
}

fn filled_in(command: Mailbox, values: &[(Field, u64)]) -> Mailbox {
    values.iter().fold(command, |command, &(field, value)| command.with(field, value))
}

impl Queues {
    pub fn new(devx: &Devx, doorbell: UarKind) -> Result<Self> {
        let (rings, data, uar) = (devx.allocate(3 * 4096)?, devx.allocate(DATA_BYTES)?, devx.uar(doorbell)?);
        let (memory, page, log_entries) = (rings.id().into(), uar.id().into(), ENTRIES.ilog2().into());
        rings.write(CQ_RING, &[NEVER_WRITTEN; ENTRIES as usize * size_of::<Cqe>()]);
        // SAFETY: none of the objects made here reaches any memory but `rings` and `data`.
        let create = |command: &Mailbox, uses: &[_]| unsafe { devx.create(command, uses) };

        let domain = create(&Mailbox::new(Opcode::ALLOC_PD), &[])?;
        let pages = (DATA_BYTES / 4096).div_ceil(2) as u64;
        #[rustfmt::skip]
        let key_command = filled_in(Mailbox::new(Opcode::CREATE_MKEY), &[
            (mkey::ACCESS_MODE_1_0, 1), (mkey::LR, 1), (mkey::LW, 1), (mkey::QPN, 0xff_ffff),
            (mkey::PD, domain.number().into()), (mkey::LEN, DATA_BYTES as u64), (mkey::LOG_PAGE_SIZE, 12),
            (mkey::TRANSLATIONS_OCTWORD_SIZE, pages), (mkey::TRANSLATIONS_OCTWORD_ACTUAL_SIZE, pages),
            (mkey::UMEM_ID, data.id().into()),
        ]);
        let key = create(&key_command, &[&domain, &data])?;

        #[rustfmt::skip]
        let cq_command = filled_in(Mailbox::new(Opcode::CREATE_CQ), &[
            (cq::LOG_CQ_SIZE, log_entries), (cq::UMEM_ID, memory), (cq::UMEM_OFFSET, CQ_RING as u64),
            (cq::DBR_UMEM_ID, memory), (cq::DBR_ADDR, CQ_RECORD as u64), (cq::UAR_PAGE, page),
            (cq::C_EQN, devx.event_queue(0)?.into()),
        ]);
        let cq = create(&cq_command, &[&rings, &uar])?;

        #[rustfmt::skip]
        let qp_command = filled_in(Mailbox::new(Opcode::CREATE_QP), &[
            (qp::PM_STATE, 3), (qp::PD, domain.number().into()), (qp::UAR_PAGE, page),
            (qp::LOG_SQ_SIZE, log_entries), (qp::LOG_RQ_SIZE, log_entries),
            (qp::CQN_SND, cq.number().into()), (qp::CQN_RCV, cq.number().into()),
            (qp::UMEM_ID, memory), (qp::UMEM_OFFSET, RECEIVE_RING as u64),
            (qp::DBR_UMEM_ID, memory), (qp::DBR_ADDR, QP_RECORD as u64),
        ]);
        let qp = create(&qp_command, &[&domain, &cq, &rings, &uar])?;
        let devx = devx.clone();
        Ok(Self {
            qp,
            cq,
            key,
            data,
            qp_command,
            cq_command,
            devx,
            rings,
            uar,
            sent: 0,
            received: 0,
            completed: 0,
        })
    }

    /// Connects it and a queue pair of the verbs to each other.
    pub fn connect(&self, device: &Device, peer: &mut QueuePair) -> Outcome {
        let (theirs, port) = (peer.endpoint(), device.default_port()?);
        let mut ours: Endpoint = theirs;
        (ours.qp_number, ours.psn) = (self.qp.number(), PSN);
        peer.connect_with(&ours, &patient())?;

        let gid_index = port.default_gid().context("the port has no GID")?.index;
        let (mac, udp_port) = if port.link_layer == LinkLayer::Ethernet {
            let query = Mailbox::new(Opcode::QUERY_ROCE_ADDRESS).with(roce_address::INDEX, gid_index);
            // SAFETY: a query changes nothing.
            (unsafe { self.devx.execute(&query) }?.get(roce_address::SOURCE_MAC), 0xc000)
        } else {
            (0, 0)
        };
        let on_port = (path::VHCA_PORT_NUM, port.number.into());
        #[rustfmt::skip]
        let steps: [(_, &[_]); 3] = [
            (Opcode::RST2INIT_QP, &[(qp::PM_STATE, 3), on_port]),
            (Opcode::INIT2RTR_QP, &[
                (qp::MTU, theirs.mtu.code().into()), (qp::LOG_MSG_MAX, 30), (qp::REMOTE_QPN, theirs.qp_number.into()),
                (qp::NEXT_RCV_PSN, theirs.psn.into()), (qp::MIN_RNR_NAK, 12), (optional::RWE, 1), on_port,
                (path::RLID, theirs.lid.into()), (path::GRH, (theirs.lid != 0 && port.needs_global_route).into()),
                (path::SRC_ADDR_INDEX, gid_index.into()), (path::HOP_LIMIT, 64), (path::RMAC, mac),
                (path::UDP_SPORT, udp_port),
            ]),
            (Opcode::RTR2RTS_QP, &[(qp::NEXT_SEND_PSN, PSN.into()), (qp::RETRY_COUNT, 7), (path::ACK_TIMEOUT, 20)]),
        ];
        for (opcode, values) in steps {
            let mut command = filled_in(about(&self.qp, opcode), values);
            if opcode == Opcode::INIT2RTR_QP {
                command.set(path::RGID_RIP, u128::from_be_bytes(theirs.gid.octets()));
            }
            // SAFETY: the queue pair grants no remote right.
            unsafe { self.qp.modify(&command) }?;
        }
        Ok(())
    }

    /// The key's addresses are offsets in `data`.
    fn segment(&self, offset: u64, len: u32) -> DataSegment {
        DataSegment::new(offset, len, self.key.number() << 8)
    }

    /// Posts a write or a read, and returns its counter.
    pub fn post(&mut self, opcode: wqe::Opcode, remote: RemoteAddress, offset: u64, len: u32) -> u16 {
        let counter = self.sent;
        let control = Control {
            counter_and_opcode: (u32::from(counter) << 8 | u32::from(opcode.code())).into(),
            qp_and_units: (self.qp.number() << 8 | 3).into(),
            flags: wqe::flag::COMPLETION,
            ..Control::default()
        };
        let block =
            [control.as_bytes(), remote.as_bytes(), self.segment(offset, len).as_bytes(), &[0; UNIT_BYTES]]
                .concat();
        self.rings.write(SEND_RING + usize::from(counter % ENTRIES) * BLOCK_BYTES, &block);
        self.sent += 1;
        self.rings.write_record(QP_RECORD + 4, self.sent.into());
        // SAFETY: the only local memory that the key opens is `data`.
        unsafe { self.uar.ring(&block) };
        counter
    }

    pub fn post_receive(&mut self, offset: u64, len: u32) {
        let slot = RECEIVE_RING + usize::from(self.received % ENTRIES) * UNIT_BYTES;
        self.rings.write(slot, self.segment(offset, len).as_bytes());
        self.received += 1;
        self.rings.write_record(QP_RECORD, self.received.into());
    }

    /// Waits for the next CQE.
    pub fn complete(&mut self) -> Result<Cqe> {
        let (start, lap) = (Instant::now(), (self.completed / ENTRIES) as u8);
        let (slot, mut entry) =
            (CQ_RING + usize::from(self.completed % ENTRIES) * size_of::<Cqe>(), Cqe::default());
        while {
            self.rings.read(slot, entry.as_mut_bytes());
            entry.op_own == NEVER_WRITTEN || (entry.op_own ^ lap) & op_own::OWNER != 0
        } {
            ensure!(start.elapsed() < PATIENCE, "no CQE has come within {PATIENCE:?}");
            self.uar.idle();
            std::thread::yield_now();
        }
        barrier::from_device();
        self.rings.read(slot, entry.as_mut_bytes());
        self.completed += 1;
        self.rings.write_record(CQ_RECORD, self.completed.into());
        Ok(entry)
    }
}
