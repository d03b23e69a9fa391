//! Where memory lies: on which NUMA node, and in pages of which size.

use std::ptr::NonNull;
use std::{fs, io};

use crate::Mapping;

const MPOL_PREFERRED: libc::c_ulong = 1;
/// The most nodes that a kernel can be built for.
const MAX_NODES: usize = 1024;

/// The size of the system's default huge page, in bytes.
pub fn huge_page_size() -> io::Result<usize> {
    let meminfo = fs::read_to_string("/proc/meminfo")?;
    let kibibytes = meminfo.lines().find_map(|line| {
        line.strip_prefix("Hugepagesize:")?
            .split_whitespace()
            .next()?
            .parse::<usize>()
            .ok()
            .filter(|&size| size > 0)
    });
    kibibytes
        .map(|size| size << 10)
        .ok_or_else(|| io::Error::new(io::ErrorKind::Unsupported, "the kernel has no huge pages"))
}

impl Mapping {
    /// Maps at least `len` private bytes of zeros from the system's reserve of huge pages.
    pub fn huge(len: usize) -> io::Result<Self> {
        let len = len.checked_next_multiple_of(huge_page_size()?).ok_or(io::ErrorKind::OutOfMemory)?;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_HUGETLB;
        Self::map(len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0)
    }

    /// Maps at least `len` private bytes of zeros, aligned so that the kernel can back them with transparent
    /// huge pages, and asks it to. It falls back to ordinary pages by itself.
    pub fn transparently_huge(len: usize) -> io::Result<Self> {
        // What one entry of the second level of the page table covers.
        let huge = crate::page_size().pow(2) / size_of::<u64>();
        let len = len.checked_next_multiple_of(huge).ok_or(io::ErrorKind::OutOfMemory)?;
        let padded = Self::anonymous(len.checked_add(huge).ok_or(io::ErrorKind::OutOfMemory)?)?;
        let start = padded.at(padded.start().align_offset(huge));
        // SAFETY: the range lies in `padded`, and the advice changes no contents.
        unsafe { libc::madvise(start.as_ptr().cast(), len, libc::MADV_HUGEPAGE) };
        // SAFETY: the owner keeps the range mapped.
        Ok(unsafe { Self::foreign(NonNull::slice_from_raw_parts(start, len), padded) })
    }

    /// Asks that the pages that have not been touched yet come from this NUMA node, while it has any.
    pub fn prefer_node(&self, node: u32) -> io::Result<()> {
        let mut nodes = [0u64; MAX_NODES / u64::BITS as usize];
        *nodes.get_mut((node / u64::BITS) as usize).ok_or(io::ErrorKind::InvalidInput)? =
            1 << (node % u64::BITS);
        // SAFETY: the range is this mapping, a policy changes no contents, and the kernel reads one bit less
        // than it is told.
        let status = unsafe {
            let (start, no_flags) = (self.start().as_ptr(), 0 as libc::c_ulong);
            libc::syscall(
                libc::SYS_mbind,
                start,
                self.size(),
                MPOL_PREFERRED,
                nodes.as_ptr(),
                MAX_NODES + 1,
                no_flags,
            )
        };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}
