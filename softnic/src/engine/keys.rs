//! Memory keys: who may reach which addresses, and where those are.

use super::Host;
use super::memory::{Payload, Run, visit_pages};
use super::qp::Qp;
use super::table::Table;

bareverbs_uverbs::abi_numbers! {
    /// The rights of a [`Key`] or a queue pair, as the bits of a key context's access byte.
    right: u8 { LOCAL_READ = 1 << 2, LOCAL_WRITE = 1 << 3, REMOTE_READ = 1 << 4, REMOTE_WRITE = 1 << 5, ATOMIC = 1 << 6 }
}

/// How many indirect keys may lie between a request and its memory.
const MAX_INDIRECTION: u8 = 4;
/// How many ranges an indirect key can have, as `log_max_klm_list_size` says.
pub(crate) const MAX_INDIRECT_ENTRIES: usize = 1 << 16;

/// A memory region or a window.
#[derive(Debug, Clone, Default)]
pub struct Key {
    /// The key's low byte.
    pub variant: u8,
    /// Whether it opens nothing, until a UMR fills it.
    pub free: bool,
    /// The number of its protection domain.
    pub domain: u32,
    /// See [`right`].
    pub rights: u8,
    /// The first address that it opens.
    pub start: u64,
    /// How many bytes it opens. `u64::MAX` opens every address.
    pub len: u64,
    /// The only queue pair through which it can be used.
    pub bound_qp: Option<u32>,
    /// Whether a UMR may change it.
    pub umr_enabled: bool,
    /// Whether a peer's send may invalidate it.
    pub remote_invalidate: bool,
    /// Where its addresses are.
    pub translation: Translation,
    /// Where its first byte is in the memory that peers can map, if it lies there in one piece.
    pub shared_offset: Option<u64>,
}

/// Where a key's addresses are.
#[derive(Debug, Clone, Default)]
#[repr(u8)]
pub enum Translation {
    /// They are bus addresses.
    #[default]
    Identity,
    /// In one piece, from this bus address.
    Contiguous(u64),
    /// In pages. The key's start has the same offset in its page as the first byte has in the first.
    Pages {
        /// The bus address of each. Their three low bits are ignored.
        addresses: Vec<u64>,
        /// The logarithm of their size.
        shift: u8,
    },
    /// In ranges of other keys, one after another.
    Indirect(Vec<IndirectEntry>),
}

/// One range of an indirect key.
#[derive(Debug, Clone, Copy, Default)]
pub struct IndirectEntry {
    /// The key that opens it.
    pub key: u32,
    /// Its first address.
    pub address: u64,
    /// Its length in bytes.
    pub len: u32,
}

/// The queue pair on whose behalf memory is reached.
#[derive(Clone, Copy)]
pub(super) struct Accessor {
    pub(super) qp: u32,
    pub(super) domain: Option<u32>,
    pub(super) reserved_lkey: Option<u32>,
}

/// Memory as a request names it.
#[derive(Clone, Copy, Default)]
pub(super) struct Place {
    pub(super) key: u32,
    pub(super) address: u64,
}

impl Place {
    #[inline]
    pub(super) fn plus(self, bytes: usize) -> Self {
        Self { address: self.address.wrapping_add(bytes as u64), ..self }
    }
}

/// Memory that a peer can read for itself.
#[derive(Clone, Copy)]
pub(super) struct Lendable {
    pub(super) offset: u64,
    /// The indices of the key that was named, and of the region under it.
    pub(super) keys: [u32; 2],
}

#[derive(Default)]
pub(super) struct Keys {
    pub(super) table: Table<Key>,
}

impl Keys {
    /// The key that `value` names, if `by` may use it at all.
    #[inline(always)]
    pub(super) fn usable(&self, value: u32, by: Accessor) -> Option<&Key> {
        let key = self.table.get(value >> 8)?;
        let is_foreign = matches!(by.domain, Some(domain) if domain != key.domain)
            || matches!(key.bound_qp, Some(qp) if qp != by.qp);
        if key.free || key.variant != value as u8 || is_foreign { None } else { Some(key) }
    }

    /// The key that grants `right` over all `len` bytes at `place`, and their offset in it.
    #[inline(always)]
    fn open(&self, by: Accessor, right: u8, place: Place, len: usize) -> Option<(&Key, u64)> {
        let key = self.usable(place.key, by).filter(|key| key.rights & right != 0)?;
        let offset = place.address.checked_sub(key.start)?;
        (offset.checked_add(len as u64)? <= key.len).then_some((key, offset))
    }

    /// The `len` bytes at `place`, if they can be [visited](Self::visit) and lie in one piece.
    #[inline(always)]
    pub(super) fn run(&self, host: &impl Host, qp: &Qp, right: u8, place: Place, len: usize) -> Option<Run> {
        let by = qp.accessor();
        if by.reserved_lkey.is_none()
            && let (Key { translation: Translation::Contiguous(start), .. }, offset) =
                self.open(by, right, place, len)?
        {
            return Run::at(host, start.wrapping_add(offset), len);
        }
        self.translated_run(host, qp, right, place, len)
    }

    #[cold]
    fn translated_run(&self, host: &impl Host, qp: &Qp, right: u8, place: Place, len: usize) -> Option<Run> {
        let mut last = None;
        self.visit(host, qp.accessor(), right, place, len, |run| last = Some(run))?;
        last.filter(|run| run.len() == len)
    }

    /// The same bytes, for reading by a peer: those of a region, or of a window on one.
    pub(super) fn lendable(&self, by: Accessor, right: u8, place: Place, len: usize) -> Option<Lendable> {
        let (mut key, mut offset) = self.open(by, right, place, len)?;
        let mut region = place.key;
        if let Translation::Indirect(entries) = &key.translation {
            let entry = entries.first().filter(|entry| offset + len as u64 <= entry.len.into())?;
            let under = Place { key: entry.key, address: entry.address.checked_add(offset)? };
            (region, (key, offset)) = (entry.key, self.open(by, right::LOCAL_READ, under, len)?);
        }
        Some(Lendable {
            offset: key.shared_offset?.checked_add(offset)?,
            keys: [place.key >> 8, region >> 8],
        })
    }

    /// Visits the runs of `len` bytes at `place`. A key that does not grant `right` over all of them visits none.
    #[inline]
    pub(super) fn visit(
        &self,
        host: &impl Host,
        by: Accessor,
        right: u8,
        place: Place,
        len: usize,
        mut visit: impl FnMut(Run),
    ) -> Option<()> {
        self.walk(host, by, right, place, len, MAX_INDIRECTION, &mut visit)
    }

    #[expect(clippy::too_many_arguments, reason = "it is `visit` with a depth")]
    #[inline]
    fn walk(
        &self,
        host: &impl Host,
        by: Accessor,
        right: u8,
        place: Place,
        len: usize,
        depth: u8,
        visit: &mut impl FnMut(Run),
    ) -> Option<()> {
        if len == 0 {
            return Some(());
        }
        if by.reserved_lkey == Some(place.key) && right <= right::LOCAL_WRITE && depth == MAX_INDIRECTION {
            return Run::at(host, place.address, len).map(visit);
        }
        let (key, mut offset) = self.open(by, right, place, len)?;
        match &key.translation {
            Translation::Identity => Run::at(host, place.address, len).map(visit),
            Translation::Contiguous(start) => Run::at(host, start.checked_add(offset)?, len).map(visit),
            Translation::Pages { addresses, shift } => {
                let first = key.start % 1u64.checked_shl((*shift).into())?;
                visit_pages(host, addresses, *shift, first.checked_add(offset)?, len, visit)
            }
            Translation::Indirect(entries) => {
                // The window grants the remote right; the region under it need only be readable or writable.
                let local = if right & (right::LOCAL_READ | right::REMOTE_READ) != 0 {
                    right::LOCAL_READ
                } else {
                    right::LOCAL_WRITE
                };
                let mut left = len;
                for entry in entries {
                    let skipped = offset.min(entry.len.into());
                    let step = left.min(entry.len as usize - skipped as usize);
                    let place = Place { key: entry.key, address: entry.address.checked_add(skipped)? };
                    self.walk(host, by, local, place, step, depth.checked_sub(1)?, visit)?;
                    (offset, left) = (offset - skipped, left - step);
                }
                (left == 0).then_some(())
            }
        }
    }

    #[inline]
    pub(super) fn load(
        &self,
        host: &impl Host,
        by: Accessor,
        right: u8,
        place: Place,
        mut into: &mut [u8],
    ) -> Option<()> {
        self.visit(host, by, right, place, into.len(), |run| run.load(&mut into))
    }

    #[inline]
    pub(super) fn store(
        &self,
        host: &impl Host,
        by: Accessor,
        right: u8,
        place: Place,
        mut from: Payload<'_>,
    ) -> Option<()> {
        self.visit(host, by, right, place, from.len(), |run| run.store_payload(&mut from))
    }
}
