//! An engine with a queue pair of every transport, on a host that notices each stray access.

use std::ops::Range;
use std::ptr::NonNull;

use bareverbs_mlx5::cqe::Cqe;
use bareverbs_uverbs::{Gid, GidKind, Mapping, Mtu, QpState};

use crate::engine::{
    Area, CqConfig, Engine, Event, Host, Key, Link, LinkId, Links, MAX_LOAN_BYTES, Path, PortAddress,
    QpAttributes, QpConfig, Receives, SrqConfig, Translation, Transport, Violation, right,
};

// The queue pairs, by index. The first four are connected in twos.
pub const RC: u8 = 0;
pub const UC: u8 = 2;
pub const UD: u8 = 4;
pub const DC_INITIATOR: u8 = 5;
pub const DC_TARGET: u8 = 6;
pub const TRANSPORTS: [Transport; 7] = {
    use Transport::*;
    [Rc, Rc, Uc, Uc, Ud, DcInitiator, DcTarget]
};

// The keys.
pub const OPEN_KEY: u32 = 0x1100;
pub const READ_ONLY_KEY: u32 = 0x1200;
pub const PAGED_KEY: u32 = 0x1300;
pub const WINDOW_KEY: u32 = 0x1400;
const FOREIGN_KEY: u32 = 0x1500;

pub const UAR: u32 = 7;
pub const GID: [u8; 16] = [1; 16];
/// Both the Q_Key and the DC key.
pub const PASSWORD: u32 = 0x11;
const QUEUE: u32 = 1;
const SEND_BLOCKS: u32 = 16;
const RECEIVES: u32 = 4;
const RECEIVE_BYTES: usize = 64;

// Bus addresses. Each queue has a page, with its doorbell record at the end.
const PAGE: u64 = 0x1000;
const RECORD: u64 = PAGE - 8;
const CQ_RING: u64 = 7 * PAGE;
pub const QUEUES: Range<u64> = 0..8 * PAGE;
pub const OPEN: Range<u64> = 0x1_0000..0x2_0000;
pub const READ_ONLY: Range<u64> = 0x2_1000..0x2_1100;
/// Only a key of another protection domain opens it.
const FOREIGN: u64 = 0x2_2000;
/// Stands in for the memory of whoever lends.
const LENT: Range<u64> = 0x3_0000..0x4_0000;

pub fn number(qp: u8) -> u32 {
    0x100 + u32::from(qp)
}

pub fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

pub struct Machine {
    memory: Mapping,
    /// Where every packet goes.
    pub link: LinkId,
    successes: usize,
    failures: usize,
}

// SAFETY: every pointer is into the mapping that the machine owns.
unsafe impl Host for Machine {
    /// `soft0` hands out any address that it is asked for, so asking for a wrong one is the finding.
    fn memory(&self, address: u64, len: usize) -> Option<NonNull<u8>> {
        let holds = |range: &Range<u64>| range.contains(&address) && len as u64 <= range.end - address;
        assert!(
            [QUEUES, OPEN, READ_ONLY].iter().any(holds),
            "{len} bytes at {address:#x} are not the engine's"
        );
        Some(self.memory.at(address as usize))
    }

    fn address(&self, gid_index: u8) -> Option<PortAddress> {
        (gid_index == 0).then_some(PortAddress { gid: Gid::new(GID), kind: GidKind::RoceV2, lid: 0 })
    }

    fn clock(&self) -> u64 {
        0
    }

    fn event(&mut self, _: Event) {}

    fn violation(&mut self, violation: &Violation) {
        bareverbs_fuzz::assert_printable(&violation.to_string());
        self.failures += 1;
    }

    fn route(&mut self, _: u32, _: &mut Links) -> Option<LinkId> {
        Some(self.link)
    }

    fn borrow(&mut self, _: LinkId, offset: u64, len: usize) -> Option<NonNull<u8>> {
        assert!(len <= MAX_LOAN_BYTES);
        (offset.checked_add(len as u64)? <= LENT.end - LENT.start)
            .then(|| self.memory.at((LENT.start + offset) as usize))
    }

    fn cqe(&mut self, _: u32, cqe: &Cqe) {
        *if cqe.is_success() { &mut self.successes } else { &mut self.failures } += 1;
    }
}

pub struct Rig {
    pub engine: Engine<Machine>,
    /// For each queue pair, how many blocks and how many receives have been posted.
    posted: [[u16; 2]; TRANSPORTS.len()],
}

impl Rig {
    pub fn new() -> Self {
        let memory = Mapping::anonymous(LENT.end as usize + 1).unwrap();
        let engine =
            Engine::new(Machine { memory, link: LinkId::LOOPBACK, successes: 0, failures: 0 }).unwrap();
        let mut rig = Self { engine, posted: Default::default() };
        rig.create_keys();
        rig.create_queues();
        for state in [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend] {
            let senders = if state == QpState::ReadyToSend { DC_TARGET } else { DC_TARGET + 1 };
            (0..senders).for_each(|qp| assert!(rig.modify(qp, state)));
        }
        rig.store(OPEN.start, &[0xee; 256]);
        rig
    }

    /// Puts every peer behind `link`.
    pub fn attach(&mut self, link: Link) {
        let (host, links) = self.engine.host_and_links();
        host.link = links.add(link);
    }

    fn create_keys(&mut self) {
        let over = |range: Range<u64>, rights| Key {
            rights,
            start: range.start,
            len: range.end - range.start,
            ..Key::default()
        };
        let pages = Translation::Pages { addresses: vec![OPEN.start + PAGE, OPEN.start], shift: 12 };
        let window = Key { free: true, umr_enabled: true, remote_invalidate: true, ..over(0..0, 0) };
        for (key, config) in [
            (OPEN_KEY, Key { shared_offset: Some(0), ..over(OPEN, u8::MAX) }),
            (READ_ONLY_KEY, over(READ_ONLY, right::LOCAL_READ | right::REMOTE_READ)),
            (PAGED_KEY, Key { translation: pages, ..over(8..2 * PAGE, u8::MAX) }),
            (WINDOW_KEY, Key { translation: Translation::Indirect(Vec::new()), ..window }),
            (FOREIGN_KEY, Key { domain: 1, ..over(FOREIGN..FOREIGN + PAGE, u8::MAX) }),
        ] {
            self.engine.create_key(key >> 8, config).unwrap();
        }
    }

    fn create_queues(&mut self) {
        let (ring, record) = (Area::Contiguous(CQ_RING), CQ_RING + RECORD);
        let cq = CqConfig {
            ring,
            entries: 16,
            entry_bytes: 128,
            record,
            uar: UAR,
            ignore_overrun: false,
            timestamps: true,
        };
        self.engine.create_cq(QUEUE, cq).unwrap();
        let page = u64::from(DC_TARGET) * PAGE;
        let (ring, record) = (Area::Contiguous(page), page + RECORD);
        let srq = SrqConfig { ring, entries: RECEIVES, stride: RECEIVE_BYTES, record, domain: 0 };
        self.engine.create_srq(QUEUE, srq).unwrap();
        for (qp, transport) in (0..).zip(TRANSPORTS) {
            let (page, scatters) = (u64::from(qp) * PAGE, qp % 2 == 1);
            let config = QpConfig {
                domain: Some(0),
                uar: UAR,
                rings: Area::Contiguous(page),
                record: page + RECORD,
                send_blocks: if qp == DC_TARGET { 0 } else { SEND_BLOCKS },
                receives: match qp {
                    DC_TARGET => Receives::Shared(QUEUE),
                    _ => Receives::Own { entries: RECEIVES, stride: RECEIVE_BYTES },
                },
                send_cq: QUEUE,
                receive_cq: QUEUE,
                scatter_receives: scatters,
                scatter_responses: scatters,
                dc_key: PASSWORD.into(),
                ..QpConfig::new(transport)
            };
            self.engine.create_qp(number(qp), config).unwrap();
        }
    }

    /// Returns whether the transition is taken.
    pub fn modify(&mut self, qp: u8, state: QpState) -> bool {
        let attributes = QpAttributes {
            port: Some(1),
            pkey_index: Some(0),
            rights: Some(right::REMOTE_READ | right::REMOTE_WRITE | right::ATOMIC),
            qkey: Some(PASSWORD),
            path: Some(Path { gid: Some(Gid::new(GID)), ..Path::default() }),
            mtu: Some(Mtu::Bytes1024),
            peer: Some(number(qp ^ 1)),
            receive_psn: Some(0),
            responder_depth: Some(2),
            rnr_timer: Some(1),
            send_psn: Some(0),
            ack_timeout: Some(1),
            retries: Some(1),
            rnr_retries: Some(1),
            read_depth: Some(2),
        };
        if state == QpState::Reset && qp != DC_TARGET {
            self.posted[usize::from(qp)] = [0; 2];
            self.store(u64::from(qp) * PAGE + RECORD, &[0; 8]);
        }
        self.engine.modify_qp(number(qp), state, &attributes).is_ok()
    }

    pub fn store(&mut self, address: u64, bytes: &[u8]) {
        let place = self.engine.host().memory(address, bytes.len()).unwrap();
        // SAFETY: the range is inside the mapping, and the engine is not running.
        unsafe { place.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    /// Gives `wqe` the right counter and queue pair, puts it in the ring, and rings with so many of its bytes.
    pub fn post(&mut self, qp: u8, wqe: &[u8], doorbell_bytes: usize) {
        let (page, counter) = (u64::from(qp) * PAGE, self.posted[usize::from(qp)][0]);
        let mut wqe = wqe.to_vec();
        let units = wqe.get(7).map_or(1, |units| usize::from(units & 0x3f).max(1));
        wqe.resize(units.div_ceil(4) * 64, 0);
        wqe[1..3].copy_from_slice(&counter.to_be_bytes());
        wqe[4..7].copy_from_slice(&number(qp).to_be_bytes()[1..]);
        let (ring, mut end) = (page + u64::from(RECEIVES) * RECEIVE_BYTES as u64, counter);
        for block in wqe.chunks(64) {
            self.store(ring + u64::from(u32::from(end) % SEND_BLOCKS) * 64, block);
            end = end.wrapping_add(1);
        }
        self.posted[usize::from(qp)][0] = end;
        self.store(page + RECORD + 4, &words(&[end.into()]));
        self.engine.doorbell(UAR, &wqe[..doorbell_bytes.min(wqe.len())]);
    }

    pub fn post_receive(&mut self, qp: u8, wqe: &[u8]) {
        let (page, counter) = (u64::from(qp) * PAGE, &mut self.posted[usize::from(qp)][1]);
        let slot = u32::from(*counter) % RECEIVES;
        *counter = counter.wrapping_add(1);
        let record = words(&[(*counter).into()]);
        self.store(page + u64::from(slot) * RECEIVE_BYTES as u64, &wqe[..wqe.len().min(RECEIVE_BYTES)]);
        self.store(page + RECORD, &record);
    }

    /// Checks that nothing has been written where no key allows it. Returns whether all has gone well, if
    /// anything has completed or failed.
    pub fn verdict(self) -> Option<bool> {
        let (host, len) = (self.engine.host(), (READ_ONLY.end - READ_ONLY.start) as usize);
        // SAFETY: the range is inside the mapping, and the engine is not running.
        let bytes =
            unsafe { std::slice::from_raw_parts(host.memory(READ_ONLY.start, len).unwrap().as_ptr(), len) };
        assert!(bytes.iter().all(|&byte| byte == 0), "memory under a read-only key has been written");
        (host.successes + host.failures > 0).then_some(host.failures == 0)
    }
}
