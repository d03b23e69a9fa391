//! Where a command says that a ring or a record is: in a list of pages, or in memory pinned for DEVX.

use bareverbs_mlx5::devx::layout::{cq, qp, umem, wq};
use bareverbs_mlx5::devx::{Field, Mailbox, Status};

use super::{Job, Kind, Outcome, Refusal, require};
use crate::engine::{Area, Host};

/// Page sizes in commands count from the adapter's own page.
const LOG_ADAPTER_PAGE_BYTES: u8 = 12;
const RECORD_BYTES: u64 = 8;
const BLOCK_BYTES: u64 = 64;

/// The fields by which one kind of queue places its ring and its doorbell record.
pub(super) struct Placement {
    log_page_size: Field,
    page_offset: Field,
    umem_valid: Field,
    umem_id: Field,
    umem_offset: Field,
    record: Field,
    record_umem_valid: Field,
    record_umem_id: Field,
}

macro_rules! placement {
    ($context:ident, $log_page_size:ident) => {
        Placement {
            log_page_size: $context::$log_page_size,
            page_offset: $context::PAGE_OFFSET,
            umem_valid: $context::UMEM_VALID,
            umem_id: $context::UMEM_ID,
            umem_offset: $context::UMEM_OFFSET,
            record: $context::DBR_ADDR,
            record_umem_valid: $context::DBR_UMEM_VALID,
            record_umem_id: $context::DBR_UMEM_ID,
        }
    };
}

impl Placement {
    pub(super) const CQ: Self = placement!(cq, LOG_PAGE_SIZE);
    pub(super) const QP: Self = placement!(qp, LOG_PAGE_SIZE);
    pub(super) const WQ: Self = placement!(wq, LOG_WQ_PG_SZ);
}

/// A run of bytes in pages of equal size.
pub(super) struct Umem {
    pub(super) addresses: Vec<u64>,
    pub(super) shift: u8,
    /// Where in the first page it begins.
    pub(super) offset: u64,
}

impl Umem {
    /// The pages that `len` bytes from `offset` lie in.
    pub(super) fn slice(&self, offset: u64, len: u64) -> Option<Self> {
        let start = self.offset.checked_add(offset)?;
        let pages = start >> self.shift..start.checked_add(len)?.div_ceil(1 << self.shift);
        let addresses = self.addresses.get(pages.start as usize..pages.end as usize)?.to_vec();
        Some(Self { addresses, shift: self.shift, offset: start % (1 << self.shift) })
    }

    fn into_area(self) -> Area {
        Area::Pages { addresses: self.addresses, shift: self.shift, offset: self.offset }
    }
}

/// The ring of `len` bytes in the pages at the end of `command`. The offset counts 64ths of a page.
pub(crate) fn listed_pages(
    command: &Mailbox,
    log_page_size: Field,
    page_offset: Field,
    len: u64,
) -> Outcome<Area> {
    let shift = LOG_ADAPTER_PAGE_BYTES + command.get(log_page_size) as u8;
    let listed =
        Umem { addresses: command.pages().collect(), shift, offset: command.get(page_offset) << (shift - 6) };
    let short = Refusal::new(Status::BAD_INPUT_LENGTH, "the list of pages is shorter than the ring");
    listed.slice(0, len).map(Umem::into_area).ok_or(short)
}

impl<H: Host> Job<'_, H> {
    pub(super) fn create_umem(&mut self, number: u32) -> Outcome {
        let command = self.command;
        let pages = command.get(umem::NUM_OF_MTT);
        require(
            pages <= command.pages().len() as u64,
            Status::BAD_INPUT_LENGTH,
            "the list of pages is cut short",
        )?;
        let umem = Umem {
            addresses: command.pages().take(pages as usize).collect(),
            shift: LOG_ADAPTER_PAGE_BYTES + command.get(umem::LOG_PAGE_SIZE) as u8,
            offset: command.get(umem::PAGE_OFFSET),
        };
        self.firmware.umems.insert(number, umem);
        Ok(())
    }

    /// `len` bytes of the pinned memory that the command names.
    pub(super) fn pinned(&mut self, id: Field, offset: Field, len: u64) -> Outcome<Umem> {
        let id = self.name(Kind::Umem, self.command.get(id))?;
        let umem = self.firmware.umems.get(&id).ok_or(Kind::Umem.missing())?;
        let beyond =
            Refusal::new(Status::BAD_PARAMETER, "a ring, record or key reaches beyond its pinned memory");
        umem.slice(self.command.get(offset), len).ok_or(beyond)
    }

    pub(super) fn ring(&mut self, at: &Placement, len: u64) -> Outcome<Area> {
        if len == 0 {
            return Ok(Area::Contiguous(0));
        }
        if !self.command.has(at.umem_valid) {
            return listed_pages(self.command, at.log_page_size, at.page_offset, len);
        }
        let ring = self.pinned(at.umem_id, at.umem_offset, len)?;
        require(
            ring.offset.is_multiple_of(BLOCK_BYTES),
            Status::BAD_PARAMETER,
            "the ring is not aligned to 64 bytes",
        )?;
        Ok(ring.into_area())
    }

    /// The bus address of the doorbell record.
    pub(super) fn record(&mut self, at: &Placement) -> Outcome<u64> {
        let address = if self.command.has(at.record_umem_valid) {
            let record = self.pinned(at.record_umem_id, at.record, RECORD_BYTES)?;
            // A page's low bits are its rights.
            (record.addresses[0] & !7).wrapping_add(record.offset)
        } else {
            self.command.get(at.record)
        };
        let is_aligned = address.is_multiple_of(RECORD_BYTES);
        require(is_aligned, Status::BAD_PARAMETER, "the doorbell record is not aligned to 8 bytes")
            .map(|()| address)
    }
}
