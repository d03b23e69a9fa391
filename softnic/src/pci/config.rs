//! PCI configuration space. QEMU emulates the BAR registers and the MSI-X table, so this is plain storage.

use std::ops::Range;

pub(super) const CONFIG_BYTES: usize = 4096;
pub(super) const BAR_BYTES: u64 = 32 << 20;
pub(super) const VECTORS: usize = 16;

const VENDOR_MELLANOX: u16 = 0x15b3;
const CONNECTX_5_VIRTUAL_FUNCTION: u16 = 0x1018;
const STATUS_HAS_CAPABILITIES: u16 = 0x10;
const CLASS_INFINIBAND: u32 = 0x02_07_00;
const BAR_64_BIT_PREFETCHABLE: u32 = 0xc;

const MSIX_CAPABILITY: u8 = 0x40;
const MSIX_TABLE: u32 = 0x2000;
const MSIX_PENDING_BITS: u32 = 0x3000;
const EXPRESS_CAPABILITY: u8 = 0x60;

pub(super) struct ConfigSpace(Box<[u8; CONFIG_BYTES]>);

impl ConfigSpace {
    pub(super) fn new() -> Self {
        let (msix, express) = (usize::from(MSIX_CAPABILITY), usize::from(EXPRESS_CAPABILITY));
        let contents: [(usize, &[u8]); 11] = [
            (0x00, &VENDOR_MELLANOX.to_le_bytes()),
            (0x02, &CONNECTX_5_VIRTUAL_FUNCTION.to_le_bytes()),
            (0x06, &STATUS_HAS_CAPABILITIES.to_le_bytes()),
            (0x08, &(CLASS_INFINIBAND << 8).to_le_bytes()),
            (0x10, &BAR_64_BIT_PREFETCHABLE.to_le_bytes()),
            (0x34, &[MSIX_CAPABILITY]),
            (msix, &[0x11, EXPRESS_CAPABILITY]),
            (msix + 2, &(VECTORS as u16 - 1).to_le_bytes()),
            (msix + 4, &MSIX_TABLE.to_le_bytes()),
            (msix + 8, &MSIX_PENDING_BITS.to_le_bytes()),
            // The last capability: a version 2 endpoint.
            (express, &[0x10, 0, 2]),
        ];
        let mut space = Box::new([0; CONFIG_BYTES]);
        for (offset, bytes) in contents {
            space[offset..][..bytes.len()].copy_from_slice(bytes);
        }
        Self(space)
    }

    /// The bytes of one access, unless it reaches beyond the end.
    pub(super) fn at(&mut self, offset: u64, len: usize) -> Option<&mut [u8]> {
        let start = usize::try_from(offset).ok()?;
        self.0.get_mut(Range { start, end: start.checked_add(len)? })
    }
}
