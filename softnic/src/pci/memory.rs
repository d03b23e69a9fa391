//! The guest's RAM, as QEMU shares it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::atomic::{Ordering, fence};

use bareverbs_uverbs::Mapping;
use zerocopy::{FromBytes, IntoBytes};

/// Windows of bus addresses, by their first.
#[derive(Default)]
pub(super) struct GuestMemory(BTreeMap<u64, Mapping>);

impl GuestMemory {
    pub(super) fn map(&mut self, address: u64, len: u64, file: &File, offset: u64) -> io::Result<()> {
        // Touching a mapping beyond the end of its file would raise SIGBUS.
        let metadata = file.metadata()?;
        if offset.checked_add(len).is_none_or(|end| metadata.is_file() && end > metadata.len()) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "the range lies beyond the end of its file",
            ));
        }
        self.0.insert(address, Mapping::shared(file.as_fd(), offset, len as usize)?);
        Ok(())
    }

    pub(super) fn unmap(&mut self, address: u64, len: u64) {
        self.0.retain(|start, _| start.checked_sub(address).is_none_or(|within| within >= len));
    }

    /// Where `len` bytes at a bus address are in this process, until the next change of the windows.
    pub(super) fn translate(&self, address: u64, len: usize) -> Option<NonNull<u8>> {
        let (start, window) = self.0.range(..=address).next_back()?;
        let offset = usize::try_from(address - start).ok()?;
        (offset.checked_add(len)? <= window.size()).then(|| window.at(offset))
    }

    pub(super) fn read(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        let source = self.translate(address, bytes.len())?;
        // SAFETY: the range is mapped, and no reference points into guest memory.
        unsafe { source.as_ptr().copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
        Some(())
    }

    pub(super) fn load<T: FromBytes + IntoBytes>(&self, address: u64) -> Option<T> {
        let mut value = T::new_zeroed();
        self.read(address, value.as_mut_bytes()).map(|()| value)
    }

    pub(super) fn write(&self, address: u64, bytes: &[u8]) -> Option<()> {
        let target = self.translate(address, bytes.len())?;
        // SAFETY: the range is mapped, and no reference points into guest memory.
        unsafe { target.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Some(())
    }

    /// Writes an entry whose last byte hands it to the guest, and so must arrive after all else.
    pub(super) fn publish(&self, address: u64, entry: &[u8]) -> Option<()> {
        let (_, body) = entry.split_last()?;
        self.write(address, body)?;
        fence(Ordering::Release);
        self.write(address + body.len() as u64, &entry[body.len()..])
    }
}
