//! Two queue pairs on a bare engine, whose rings the tests write by hand.

use std::ptr::NonNull;
use std::time::{Duration, Instant};

use bareverbs_mlx5::cqe::{Cqe, Syndrome};
use bareverbs_mlx5::wqe::{Control, DataSegment, Opcode, flag};
use bareverbs_softnic::engine::{
    Area, CqConfig, Engine, Event, Host, Key, Path, Pending, PortAddress, QpAttributes, QpConfig, Receives,
    Transport, Violation, right,
};
use bareverbs_uverbs::{Gid, GidKind, Mapping, Mtu, QpState};
use zerocopy::IntoBytes;

pub const ALICE: u32 = 0x100;
pub const BOB: u32 = 0x101;
pub const CQ: u32 = 1;
pub const CQ_ENTRIES: u32 = 4;
pub const UAR: u32 = 7;
pub const KEY: u32 = 0x2000;
const GID: Gid = Gid::new([1; 16]);

// Bus addresses.
const CQ_RING: u64 = 0x1000;
const SEND_RING: u64 = 0x2000;
const RECEIVE_RING: u64 = 0x3000;
const CQ_RECORD: u64 = 0x4000;
const ALICE_RECORD: u64 = 0x4040;
const BOB_RECORD: u64 = 0x4080;
pub const DATA: u64 = 0x5000;
const MEMORY_BYTES: usize = 0x6000;

pub struct Machine {
    memory: Mapping,
    pub events: Vec<Event>,
    violations: Vec<Violation>,
    cqes: Vec<Cqe>,
}

// SAFETY: every pointer is into the mapping that the machine owns.
unsafe impl Host for Machine {
    fn memory(&self, address: u64, len: usize) -> Option<NonNull<u8>> {
        (address.checked_add(len as u64)? <= MEMORY_BYTES as u64).then(|| self.memory.at(address as usize))
    }

    fn address(&self, _gid_index: u8) -> Option<PortAddress> {
        Some(PortAddress { gid: GID, kind: GidKind::RoceV2, lid: 0 })
    }

    fn clock(&self) -> u64 {
        0
    }

    fn event(&mut self, event: Event) {
        self.events.push(event);
    }

    fn violation(&mut self, violation: &Violation) {
        self.violations.push(violation.clone());
    }

    fn cqe(&mut self, _cq_number: u32, cqe: &Cqe) {
        self.cqes.push(*cqe);
    }
}

/// Everything that a connection to `peer` needs.
pub fn attributes(peer: u32) -> QpAttributes {
    QpAttributes {
        port: Some(1),
        pkey_index: Some(0),
        rights: Some(right::REMOTE_READ | right::REMOTE_WRITE | right::ATOMIC),
        qkey: None,
        path: Some(Path { gid: Some(GID), ..Path::default() }),
        mtu: Some(Mtu::Bytes1024),
        peer: Some(peer),
        receive_psn: Some(5),
        responder_depth: Some(1),
        rnr_timer: Some(1),
        send_psn: Some(5),
        ack_timeout: Some(1),
        retries: Some(2),
        rnr_retries: Some(0),
        read_depth: Some(1),
    }
}

/// A signalled WQE of Alice's.
pub fn wqe(counter: u16, opcode: Opcode, segments: &[DataSegment]) -> [u8; 64] {
    let control = Control {
        counter_and_opcode: (u32::from(counter) << 8 | u32::from(opcode.code())).into(),
        qp_and_units: (ALICE << 8 | (1 + segments.len() as u32)).into(),
        flags: flag::COMPLETION,
        ..Control::default()
    };
    let mut block = [control.as_bytes(), segments.as_bytes()].concat();
    block.resize(64, 0);
    block.try_into().unwrap()
}

/// Alice only sends, and Bob only receives.
pub struct Bench {
    pub engine: Engine<Machine>,
}

impl Bench {
    pub fn new() -> Self {
        let memory = Mapping::anonymous(MEMORY_BYTES).unwrap();
        let mut engine =
            Engine::new(Machine { memory, events: Vec::new(), violations: Vec::new(), cqes: Vec::new() })
                .unwrap();
        let cq = CqConfig {
            ring: Area::Contiguous(CQ_RING),
            entries: CQ_ENTRIES,
            entry_bytes: 64,
            record: CQ_RECORD,
            uar: UAR,
            ignore_overrun: false,
            timestamps: false,
        };
        let both = QpConfig {
            domain: Some(0),
            uar: UAR,
            send_cq: CQ,
            receive_cq: CQ,
            ..QpConfig::new(Transport::Rc)
        };
        let receives = Receives::Own { entries: 4, stride: 16 };
        engine.create_cq(CQ, cq).unwrap();
        engine
            .create_key(KEY >> 8, Key { rights: u8::MAX, start: DATA, len: 0x1000, ..Key::default() })
            .unwrap();
        engine
            .create_qp(
                ALICE,
                QpConfig {
                    rings: Area::Contiguous(SEND_RING),
                    record: ALICE_RECORD,
                    send_blocks: 8,
                    scatter_responses: true,
                    ..both.clone()
                },
            )
            .unwrap();
        engine
            .create_qp(
                BOB,
                QpConfig { rings: Area::Contiguous(RECEIVE_RING), record: BOB_RECORD, receives, ..both },
            )
            .unwrap();
        Self { engine }
    }

    /// Connects the two, with Bob's attributes changed by `change`.
    pub fn connected(change: impl FnOnce(&mut QpAttributes)) -> Self {
        let (mut bench, mut bobs) = (Self::new(), attributes(ALICE));
        change(&mut bobs);
        for state in [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend] {
            bench.engine.modify_qp(ALICE, state, &attributes(BOB)).unwrap();
            bench.engine.modify_qp(BOB, state, &bobs).unwrap();
        }
        bench
    }

    fn store(&mut self, address: u64, bytes: &[u8]) {
        let place = self.engine.host().memory(address, bytes.len()).unwrap();
        // SAFETY: the range is inside the mapping, and the engine is not running.
        unsafe { place.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    /// Posts Bob's first receive.
    pub fn post_receive(&mut self, segment: DataSegment) {
        self.store(RECEIVE_RING, segment.as_bytes());
        self.store(BOB_RECORD, &1u32.to_be_bytes());
    }

    pub fn stage(&mut self, position: u16, block: &[u8; 64], record: u32) {
        self.store(SEND_RING + u64::from(position % 8) * 64, block);
        self.store(ALICE_RECORD + 4, &record.to_be_bytes());
    }

    pub fn post(&mut self, counter: u16, opcode: Opcode, segments: &[DataSegment]) {
        let block = wqe(counter, opcode, segments);
        self.stage(counter, &block, u32::from(counter) + 1);
        self.engine.doorbell(UAR, &block);
    }

    /// Runs the engine until Alice's request has completed, and returns the syndromes.
    pub fn settle(&mut self) -> Vec<Option<Syndrome>> {
        let start = Instant::now();
        while self.engine.pending() != Pending::Nothing
            && !self.engine.host().cqes.iter().any(Cqe::is_for_send_queue)
        {
            assert!(start.elapsed() < Duration::from_secs(60));
            self.engine.progress();
        }
        self.syndromes()
    }

    /// For each CQE so far, why it failed.
    pub fn syndromes(&self) -> Vec<Option<Syndrome>> {
        self.engine.host().cqes.iter().map(|cqe| Syndrome::from_code(cqe.syndrome())).collect()
    }

    pub fn violations(&self) -> Vec<Violation> {
        self.engine.host().violations.clone()
    }

    /// The name that each violation so far prints under.
    pub fn names(&self) -> Vec<String> {
        self.violations()
            .iter()
            .map(|violation| violation.to_string().split(':').next().unwrap().to_owned())
            .collect()
    }
}
