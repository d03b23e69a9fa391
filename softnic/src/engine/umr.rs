//! UMR WQEs, by which the kernel fills regions and programs bind and invalidate windows.

use std::borrow::Cow;

use bareverbs_mlx5::cqe::Syndrome;
use bareverbs_mlx5::wqe::{DataSegment, UNIT_BYTES, Wqe};
use zerocopy::FromBytes;

use super::keys::{Accessor, Place};
use super::{Core, Host, IndirectEntry, MAX_INDIRECT_ENTRIES, Translation, right};

bareverbs_uverbs::abi_numbers! {
    /// `MLX5_WQE_UMR_CTRL_FLAG_*`
    flag: u8 { CHECK_QP = 1 << 3, HAS_OFFSET = 1 << 4, MUST_BE_FREE = 1 << 5, MUST_BE_IN_USE = 1 << 6, INLINE = 1 << 7 }
    /// `MLX5_MKEY_MASK_*`
    mask: u64 {
        LEN = 1, PAGE_SIZE = 1 << 1, START = 1 << 6, DOMAIN = 1 << 7, REMOTE_INVALIDATE = 1 << 8, VARIANT = 1 << 13,
        QP = 1 << 14, FREE = 1 << 29,
    }
}

/// Mask bits 17 to 21 select the rights, which are bits 2 to 6 of the access byte.
const RIGHTS_SHIFT: u32 = 15;
const ALL_RIGHTS: u8 = 0x7c;
const NO_QP: u32 = 0xff_ffff;
/// Enough for 64 GiB in 4 KiB pages.
const MAX_TRANSLATION_UNITS: usize = 1 << 23;

impl<H: Host> Core<H> {
    pub(super) fn update_key(&mut self, by: Accessor, wqe: &Wqe<'_>) -> Result<(), Syndrome> {
        let (umr, context) = wqe.umr().ok_or(Syndrome::LocalOperation)?;
        let table = self.translation_of(by, wqe, usize::from(umr.translation_units.get()) * UNIT_BYTES)?;
        let first_unit = match umr.flags & flag::HAS_OFFSET {
            0 => 0,
            _ => {
                (umr.translation_offset_high.get() as usize) << 16 | usize::from(umr.translation_offset.get())
            }
        };
        let key = self.keys.table.get_mut(wqe.control().immediate.get() >> 8).ok_or(Syndrome::WindowBind)?;
        let asks = |flag| umr.flags & flag != 0;
        let is_indirect = matches!(key.translation, Translation::Indirect(_));
        let most_units = if is_indirect { MAX_INDIRECT_ENTRIES } else { MAX_TRANSLATION_UNITS };
        if !key.umr_enabled
            || by.domain.is_some_and(|domain| domain != key.domain)
            || asks(flag::MUST_BE_FREE) && !key.free
            || asks(flag::MUST_BE_IN_USE) && key.free
            || asks(flag::CHECK_QP) && key.bound_qp.is_some_and(|qp| qp != by.qp)
            || first_unit + table.len() / UNIT_BYTES > most_units
        {
            return Err(Syndrome::WindowBind);
        }

        self.links.recall_key(wqe.control().immediate.get() >> 8);
        let takes = |bit| umr.mask.get() & bit != 0;
        let (qp_and_variant, flags_and_domain) =
            (context.qp_and_variant.get(), context.flags_and_domain.get());
        let rights_taken = (umr.mask.get() >> RIGHTS_SHIFT) as u8 & ALL_RIGHTS;
        key.rights = key.rights & !rights_taken | context.access & rights_taken;
        set_if(takes(mask::LEN), &mut key.len, context.len.get());
        set_if(takes(mask::START), &mut key.start, context.start.get());
        set_if(takes(mask::DOMAIN), &mut key.domain, flags_and_domain & 0xff_ffff);
        set_if(takes(mask::REMOTE_INVALIDATE), &mut key.remote_invalidate, flags_and_domain & 1 << 24 != 0);
        set_if(takes(mask::VARIANT), &mut key.variant, qp_and_variant as u8);
        set_if(takes(mask::QP), &mut key.bound_qp, Some(qp_and_variant >> 8).filter(|&qp| qp != NO_QP));
        set_if(takes(mask::FREE), &mut key.free, context.free & 0x40 != 0);
        match &mut key.translation {
            Translation::Pages { addresses, shift } => {
                set_if(takes(mask::PAGE_SIZE), shift, context.log_page_size & 0x3f);
                overwrite(
                    addresses,
                    first_unit * 2,
                    table.as_chunks().0.iter().map(|word| u64::from_be_bytes(*word)),
                );
            }
            Translation::Indirect(entries) => {
                let segments = <[DataSegment]>::ref_from_bytes(&table).unwrap_or_default();
                let entry = |range: &DataSegment| IndirectEntry {
                    key: range.lkey.get(),
                    address: range.address.get(),
                    len: range.len.get(),
                };
                overwrite(entries, first_unit, segments.iter().map(entry));
            }
            Translation::Identity | Translation::Contiguous(_) => {}
        }
        Ok(())
    }

    /// The new translation entries, which follow the key context or are pointed to from there.
    fn translation_of<'a>(
        &self,
        by: Accessor,
        wqe: &'a Wqe<'_>,
        len: usize,
    ) -> Result<Cow<'a, [u8]>, Syndrome> {
        if len == 0 || wqe.umr().is_some_and(|(umr, _)| umr.flags & flag::INLINE != 0) {
            return wqe.rest().get(..len).map(Cow::from).ok_or(Syndrome::LocalOperation);
        }
        let (pointer, _) = DataSegment::ref_from_prefix(wqe.rest()).map_err(|_| Syndrome::LocalOperation)?;
        let (place, mut table) =
            (Place { key: pointer.lkey.get(), address: pointer.address.get() }, vec![0; len]);
        self.keys
            .load(&self.host, by, right::LOCAL_READ, place, &mut table)
            .ok_or(Syndrome::LocalProtection)?;
        Ok(table.into())
    }

    /// Frees the key that a peer's send has named.
    pub(super) fn invalidate_for_peer(&mut self, by: Accessor, value: u32) -> Option<()> {
        self.keys.usable(value, by).filter(|key| key.remote_invalidate)?;
        let key = self.keys.table.get_mut(value >> 8)?;
        (key.free, key.bound_qp) = (true, None);
        self.links.recall_key(value >> 8);
        Some(())
    }
}

fn set_if<T>(taken: bool, field: &mut T, value: T) {
    if taken {
        *field = value;
    }
}

fn overwrite<T: Default + Clone>(table: &mut Vec<T>, first: usize, new: impl ExactSizeIterator<Item = T>) {
    if new.len() > 0 {
        table.resize(table.len().max(first + new.len()), T::default());
        table[first..].iter_mut().zip(new).for_each(|(place, entry)| *place = entry);
    }
}
