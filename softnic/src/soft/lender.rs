//! A peer's [arena](super::arena), mapped for reading as its loans need.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::AsFd;
use std::ptr::NonNull;

use bareverbs_uverbs::Mapping;

use super::arena::{ARENA_BYTES, is_sealed_at};
use crate::engine::MAX_LOAN_BYTES;

/// Windows begin at multiples of this, and overlap by the longest loan.
const WINDOW_BYTES: u64 = 64 << 20;
const MAX_WINDOWS: usize = 1024;

pub(super) struct Lender {
    file: File,
    windows: HashMap<u64, Mapping>,
}

impl Lender {
    pub(super) fn new(file: File) -> Option<Self> {
        is_sealed_at(&file, ARENA_BYTES).then(|| Self { file, windows: HashMap::new() })
    }

    /// Where `len` bytes at `offset` are, until the next call.
    pub(super) fn at(&mut self, offset: u64, len: usize) -> Option<NonNull<u8>> {
        if len > MAX_LOAN_BYTES || offset > ARENA_BYTES - len as u64 {
            return None;
        }
        let start = offset - offset % WINDOW_BYTES;
        let within = (offset - start) as usize;
        if let Some(window) = self.windows.get(&start) {
            return Some(window.at(within));
        }
        if self.windows.len() == MAX_WINDOWS {
            self.windows.clear();
        }
        let window =
            Mapping::shared_read_only(self.file.as_fd(), start, WINDOW_BYTES as usize + MAX_LOAN_BYTES);
        Some(self.windows.entry(start).or_insert(window.ok()?).at(within))
    }
}
