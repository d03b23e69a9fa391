//! Doorbells, and fetching the WQEs that they announce.

use bareverbs_mlx5::WqeCounter;
use bareverbs_mlx5::wqe::{BLOCK_BYTES, Control, MAX_UNITS, Opcode, UNIT_BYTES, flag};
use bareverbs_uverbs::QpState;
use zerocopy::{FromZeros, IntoBytes};

use super::memory::read_record;
use super::qp::Qp;
use super::{Core, Engine, Host, Violation};

/// Room for the largest WQE.
pub(super) const WQE_ROOM: usize = (MAX_UNITS * UNIT_BYTES).next_multiple_of(BLOCK_BYTES);

impl<H: Host> Engine<H> {
    /// Takes a write to a send doorbell of a UAR: its first eight bytes, or a whole BlueFlame copy.
    #[inline(always)]
    pub fn doorbell(&mut self, uar: u32, bytes: &[u8]) {
        let Some(first) = bytes.first_chunk::<8>() else { return };
        let mut control = Control::new_zeroed();
        control.as_mut_bytes()[..first.len()].copy_from_slice(first);
        let (core, number, object) = (&mut self.core, control.qp_number(), "queue pair");
        let Some(qp) = self.qps.get_mut(number) else {
            return core.host.violation(&Violation::UnknownQueue { object, number });
        };
        if qp.config.uar != uar {
            return core.host.violation(&Violation::WrongUar {
                object,
                number,
                used: uar,
                own: qp.config.uar,
            });
        }
        if let Some(link) = qp.requester.link.and_then(|id| core.links.get_mut(id)) {
            link.claim_next_slot();
        }
        match qp.accept_doorbell(core, &control, bytes) {
            Ok(()) => qp.transmit_fresh(core),
            Err(violation) => core.host.violation(&violation),
        }
        self.run_loopback();
    }

    /// The WQE that a send ring now holds at `counter`, for a door to which BlueFlame copies come after their
    /// doorbell. It is empty if there is none.
    pub fn peek_wqe(&self, qp_number: u32, counter: WqeCounter) -> Vec<u8> {
        let qp = self.qps.get(qp_number).filter(|qp| qp.config.send_blocks != 0);
        let fetch = |qp: &Qp| qp.fetch(&self.core.host, counter, &mut [0; WQE_ROOM]).map(<[u8]>::to_vec);
        qp.and_then(fetch).unwrap_or_default()
    }
}

impl Qp {
    /// Only the WQEs up to the doorbell's own are announced, even if the record is ahead. A card may fetch
    /// more, but then a slot could be reused before its BlueFlame copy has been compared with it.
    #[inline(always)]
    fn accept_doorbell(
        &mut self,
        core: &Core<impl Host>,
        control: &Control,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let (qp, counter) = (self.number, control.counter());
        if self.state < QpState::ReadyToSend || self.config.send_blocks == 0 {
            return if self.faults.removed || self.config.managed_sends {
                Ok(())
            } else {
                Err(Violation::EarlyDoorbell { qp, state: self.state })
            };
        }
        let end = counter.plus(control.blocks().max(1));
        let fresh = end.since(self.requester.announced);
        let record = self.send_record(core);
        if fresh == 0 || u32::from(fresh) > self.config.send_blocks {
            // Polling the record may have overtaken the doorbell.
            let overtaken = u32::from(self.requester.announced.since(end)) <= self.config.send_blocks;
            return if overtaken {
                Ok(())
            } else {
                Err(Violation::RecordMismatch { qp, doorbell: end.get(), record: record.get() })
            };
        }
        if record.since(self.requester.announced) < fresh
            || u32::from(record.since(end)) > self.config.send_blocks
        {
            return Err(Violation::RecordMismatch { qp, doorbell: end.get(), record: record.get() });
        }
        if control.opcode() == Opcode::Nop.code() {
            // The kernel tests write-combining by asking for a completion in the BlueFlame copy alone.
            let signalled = bytes
                .get(std::mem::offset_of!(Control, flags))
                .is_some_and(|flags| flags & flag::COMPLETION != 0);
            self.requester.signalled_nop = signalled.then_some(counter);
        } else if core.host.is_strict()
            && let Some(offset) = self.first_difference(&core.host, counter, bytes)
        {
            return Err(Violation::BlueFlameMismatch { qp, counter: counter.get(), offset });
        }
        self.requester.announced = end;
        Ok(())
    }

    /// Where what was written to the register departs from the WQE in the ring.
    #[inline(never)]
    fn first_difference(&self, host: &impl Host, counter: WqeCounter, bytes: &[u8]) -> Option<usize> {
        let mut room = [0; WQE_ROOM];
        let ring = self.fetch(host, counter, &mut room).unwrap_or_default();
        let cut_short = (bytes.len() > 8 && bytes.len() < ring.len()).then_some(bytes.len());
        ring.iter().zip(bytes).position(|(ring, copy)| ring != copy).or(cut_short)
    }

    #[inline(always)]
    pub(super) fn send_record(&self, core: &Core<impl Host>) -> WqeCounter {
        let record = read_record(&core.host, self.config.record.wrapping_add(4));
        record.map_or(self.requester.announced, |record| WqeCounter::new(record as u16))
    }

    /// Announces what the record shows. Returns whether that was anything new.
    pub(super) fn follow_record(&mut self, core: &mut Core<impl Host>) -> bool {
        let record = self.send_record(core);
        let fresh = u32::from(record.since(self.requester.announced));
        let is_new = self.state >= QpState::ReadyToSend && (1..=self.config.send_blocks).contains(&fresh);
        if is_new {
            self.requester.announced = record;
            self.transmit(core);
        }
        is_new
    }

    /// Copies the WQE at `counter` out of the ring, to its stated size or at least its control segment.
    #[inline]
    pub(super) fn fetch<'a>(
        &self,
        host: &impl Host,
        counter: WqeCounter,
        room: &'a mut [u8; WQE_ROOM],
    ) -> Option<&'a [u8]> {
        let (first, rest) = room.split_at_mut(BLOCK_BYTES);
        self.config.rings.read(host, self.config.block_offset(counter), first)?;
        let len = (usize::from(first[7]) & MAX_UNITS).max(1) * UNIT_BYTES;
        for (block, index) in
            rest.as_chunks_mut::<BLOCK_BYTES>().0.iter_mut().zip(1..len.div_ceil(BLOCK_BYTES) as u16)
        {
            self.config.rings.read(host, self.config.block_offset(counter.plus(index)), block)?;
        }
        Some(&room[..len])
    }
}
