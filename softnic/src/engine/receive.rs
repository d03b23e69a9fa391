//! Receive WQEs: taking them from a queue pair's own ring or a shared one, and filling them.

use bareverbs_mlx5::WqeCounter;
use bareverbs_mlx5::cqe::{self, Cqe, Syndrome};
use bareverbs_mlx5::wqe::{DataSegment, Piece, UNIT_BYTES};
use zerocopy::IntoBytes;

use super::keys::{Accessor, Place};
use super::memory::{Payload, read_record};
use super::qp::Qp;
use super::{Area, Core, Event, Host, Receives, Refused, Violation, right};

/// The largest receive WQE, in bytes.
pub(super) const MAX_STRIDE: usize = 1024;

/// What a shared receive queue is created with.
#[derive(Debug, Clone)]
pub struct SrqConfig {
    /// Its ring. Each entry is a 16-byte link and then data segments.
    pub ring: Area,
    /// The number of entries: a power of two.
    pub entries: u32,
    /// Their size in bytes: a power of two, from 32.
    pub stride: usize,
    /// The bus address of its doorbell record.
    pub record: u64,
    /// The protection domain of its buffers.
    pub domain: u32,
}

pub(super) struct Srq {
    number: u32,
    config: SrqConfig,
    /// The entry that the links lead to next.
    head: u16,
    taken: WqeCounter,
    pub(super) limit: u16,
    pub(super) users: i32,
}

impl Srq {
    pub(super) fn new(number: u32, config: SrqConfig) -> Result<Self, Refused> {
        let SrqConfig { entries, stride, .. } = config;
        if !entries.is_power_of_two()
            || entries > 1 << 16
            || !stride.is_power_of_two()
            || !(32..=MAX_STRIDE).contains(&stride)
        {
            return Err(Refused::BadSize("the shared receive queue's size"));
        }
        Ok(Self { number, config, head: 0, taken: WqeCounter::default(), limit: 0, users: 0 })
    }

    fn posted(&self, host: &impl Host) -> u16 {
        read_record(host, self.config.record)
            .map_or(0, |record| WqeCounter::new(record as u16).since(self.taken))
    }

    fn take(&mut self, host: &mut impl Host) -> Option<u16> {
        let left = self.posted(host).checked_sub(1)?;
        let (index, mut link) = (self.head, [0; 4]);
        self.config.ring.read(host, usize::from(index) * self.config.stride, &mut link)?;
        self.head = u16::from_be_bytes([link[2], link[3]]) & (self.config.entries - 1) as u16;
        self.taken = self.taken.plus(1);
        if left < self.limit {
            self.limit = 0;
            host.event(Event::SrqLimit(self.number));
        }
        Some(index)
    }
}

impl Qp {
    #[inline(always)]
    pub(super) fn has_receive(&self, core: &Core<impl Host>) -> bool {
        match self.config.receives {
            Receives::None => false,
            Receives::Own { .. } => read_record(&core.host, self.config.record)
                .is_some_and(|posted| posted as u16 != self.received.get()),
            Receives::Shared(srq) => core.srqs.get(srq).is_some_and(|srq| srq.posted(&core.host) > 0),
        }
    }

    /// Takes the next receive, and returns what its CQE will name it by.
    #[inline]
    pub(super) fn take_receive(&mut self, core: &mut Core<impl Host>) -> Option<u16> {
        if let Receives::Shared(srq) = self.config.receives {
            return core.srqs.get_mut(srq)?.take(&mut core.host);
        }
        let taken = self.has_receive(core).then_some(self.received)?;
        self.received = taken.plus(1);
        Some(taken.get())
    }

    /// Checks that a receive holds `total` bytes, and stores `data` at `offset` within it.
    #[inline]
    pub(super) fn fill_receive(
        &self,
        core: &mut Core<impl Host>,
        receive: u16,
        total: usize,
        offset: usize,
        data: Payload<'_>,
    ) -> Result<(), Syndrome> {
        let (ring, at, len, by) = match self.config.receives {
            Receives::None => return Err(Syndrome::LocalOperation),
            Receives::Own { entries, stride } => (
                &self.config.rings,
                (usize::from(receive) & (entries as usize - 1)) * stride,
                stride,
                self.accessor(),
            ),
            Receives::Shared(srq) => {
                let SrqConfig { ring, stride, domain, .. } =
                    &core.srqs.get(srq).ok_or(Syndrome::LocalOperation)?.config;
                let by = Accessor { domain: Some(*domain), ..self.accessor() };
                (ring, usize::from(receive) * stride + UNIT_BYTES, stride - UNIT_BYTES, by)
            }
        };
        let segments = &mut core.segments[..len / UNIT_BYTES];
        ring.read(&core.host, at, segments.as_mut_bytes()).ok_or(Syndrome::LocalOperation)?;
        let (mut count, mut room) = (0, 0);
        for segment in segments.iter().take_while(|segment| segment.lkey != DataSegment::END_OF_LIST.lkey) {
            if segment.is_empty() {
                core.host.violation(&Violation::ZeroLengthSegment { qp: self.number, counter: receive });
                return Err(Syndrome::LocalProtection);
            }
            (count, room) = (count + 1, room + segment.len.get() as usize);
        }
        if total > room {
            return Err(Syndrome::LocalLength);
        }
        core.scatter(by, core.segments[..count].iter().map(Piece::Segment), offset, data)
    }

    /// The CQE for a receive, with the fields that every kind has.
    #[inline(always)]
    pub(super) fn receive_cqe(&self, opcode: cqe::Opcode, receive: u16) -> Cqe {
        Cqe {
            user_index: self.config.user_index.into(),
            opcode_and_qp: self.number.into(),
            wqe_counter: receive.into(),
            op_own: opcode.code() << 4,
            ..Cqe::default()
        }
    }

    pub(super) fn fail_receive(&self, core: &mut Core<impl Host>, receive: u16, syndrome: Syndrome) {
        let cqe = Cqe {
            timestamp: u64::from(syndrome.code()).into(),
            ..self.receive_cqe(cqe::Opcode::ReceiveError, receive)
        };
        core.write_cqe(self.config.receive_cq, cqe, &[]);
    }

    pub(super) fn flush_receives(&mut self, core: &mut Core<impl Host>) {
        let Receives::Own { entries, .. } = self.config.receives else { return };
        for _ in 0..entries {
            let Some(receive) = self.take_receive(core) else { break };
            self.fail_receive(core, receive, Syndrome::Flushed);
        }
    }
}

impl<H: Host> Core<H> {
    /// Stores `data` at `offset` within a list of segments that is long enough.
    #[inline]
    pub(super) fn scatter<'a>(
        &self,
        by: Accessor,
        pieces: impl Iterator<Item = Piece<'a>>,
        mut offset: usize,
        mut data: Payload<'_>,
    ) -> Result<(), Syndrome> {
        for piece in pieces {
            let Piece::Segment(segment) = piece else { return Err(Syndrome::LocalOperation) };
            let skipped = offset.min(segment.len.get() as usize);
            let now = data.split_off(data.len().min(segment.len.get() as usize - skipped));
            let place = Place::from(segment).plus(skipped);
            self.keys
                .store(&self.host, by, right::LOCAL_WRITE, place, now)
                .ok_or(Syndrome::LocalProtection)?;
            offset -= skipped;
        }
        Ok(())
    }
}

impl From<&DataSegment> for Place {
    #[inline(always)]
    fn from(segment: &DataSegment) -> Self {
        Self { key: segment.lkey.get(), address: segment.address.get() }
    }
}
