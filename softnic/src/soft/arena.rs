//! The memory that the library allocates for `soft0`, from which peers copy long messages for themselves.
//!
//! It all lies in one sparse `memfd`, so any number of allocations take one descriptor, and nothing is in the file
//! system. Each has a mapping of its own, and its pages go back to the kernel when that is dropped.
//!
//! A forked child would share those mappings with its parent. It gets copies in their place, as it does of the
//! pages that a card has pinned.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, Once, Weak};

use bareverbs_uverbs::{Mapping, page_size};
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};

use crate::engine::MIN_LOAN_BYTES;
use crate::lock;

pub(super) const ARENA_BYTES: u64 = 1 << 40;
/// The kernel cannot merge the mappings of extents, and allows a process about 65,000. So beyond these many,
/// allocations stay private. Short ones may take only half.
const MAX_EXTENTS: usize = 16_384;
const SHORT_BYTES: usize = 64 << 10;

/// What has been allocated. A fork holds this lock throughout.
static LEDGER: Mutex<Ledger> = Mutex::new(Ledger::new());

struct Ledger {
    arena: Weak<Arena>,
    /// By their addresses.
    extents: BTreeMap<u64, Extent>,
    /// The offsets that have been given back, by the size of their place. Each place is a power of two.
    vacant: BTreeMap<u64, Vec<u64>>,
    end: u64,
}

#[derive(Clone, Copy)]
struct Extent {
    file: RawFd,
    offset: u64,
    len: usize,
}

impl Extent {
    fn place_bytes(len: usize) -> u64 {
        (len as u64).next_power_of_two().max(page_size() as u64)
    }

    /// # Safety
    /// The caller owns the extent's length at `address`, and the new contents suit every reference to it.
    unsafe fn map_over(self, address: u64, flags: i32) -> io::Result<()> {
        let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, flags | libc::MAP_FIXED);
        // SAFETY: passed on to the caller.
        let mapped = unsafe {
            libc::mmap(address as *mut c_void, self.len, protection, flags, self.file, self.offset as i64)
        };
        Ok(Errno::result(mapped).map(drop)?)
    }
}

impl Ledger {
    const fn new() -> Self {
        Self { arena: Weak::new(), extents: BTreeMap::new(), vacant: BTreeMap::new(), end: 0 }
    }

    fn vacant(&mut self, len: usize) -> &mut Vec<u64> {
        self.vacant.entry(Extent::place_bytes(len)).or_default()
    }

    fn find_place(&mut self, len: usize) -> Option<u64> {
        self.vacant(len).pop().or_else(|| {
            let end = Some(self.end + Extent::place_bytes(len)).filter(|&end| end <= ARENA_BYTES)?;
            Some(std::mem::replace(&mut self.end, end))
        })
    }
}

pub(super) struct Arena(File);

impl Arena {
    /// It lives as long as the engine or any allocation does.
    pub(super) fn of_process() -> io::Result<Arc<Self>> {
        static REGISTER: Once = Once::new();
        REGISTER.call_once(|| {
            // SAFETY: the handlers take only the ledger's lock, under which no thread forks or waits for another.
            let status = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
            assert_eq!(status, 0, "no memory for a fork handler");
        });
        let mut ledger = lock(&LEDGER);
        if let Some(arena) = ledger.arena.upgrade() {
            return Ok(arena);
        }
        let arena = Arc::new(Self(sealed_file("bareverbs-arena", ARENA_BYTES)?));
        *ledger = Ledger { arena: Arc::downgrade(&arena), ..Ledger::new() };
        Ok(arena)
    }

    pub(super) fn file(&self) -> &File {
        &self.0
    }

    /// Moves a fresh anonymous mapping into the arena, if it is worth it and there is room. Making that mapping
    /// first lets the kernel refuse a size that it could never back.
    pub(super) fn adopt(self: Arc<Self>, mapping: Mapping) -> io::Result<Mapping> {
        let (mut ledger, address, len) = (lock(&LEDGER), mapping.address(), mapping.size());
        let is_welcome =
            len >= MIN_LOAN_BYTES && ledger.extents.len() < MAX_EXTENTS >> u32::from(len < SHORT_BYTES);
        let Some(offset) = is_welcome.then(|| ledger.find_place(len)).flatten() else { return Ok(mapping) };
        let extent = Extent { file: self.0.as_raw_fd(), offset, len };
        // SAFETY: the mapping is the caller's alone, and holds zeros as the vacant place does.
        unsafe { extent.map_over(address, libc::MAP_SHARED) }
            .inspect_err(|_| ledger.vacant(len).push(offset))?;
        ledger.extents.insert(address, extent);
        drop(ledger);
        Ok(mapping.with_companion(Lease { arena: self, address }))
    }

    /// Where the `len` bytes at `address` lie in the arena, if they do.
    pub(super) fn offset_of(&self, address: u64, len: u64) -> Option<u64> {
        let ledger = lock(&LEDGER);
        let (start, extent) = ledger.extents.range(..=address).next_back()?;
        ((address - start).checked_add(len)? <= extent.len as u64).then(|| extent.offset + (address - start))
    }
}

/// Gives an extent back, just before its mapping goes. A forked child never drops it.
struct Lease {
    arena: Arc<Arena>,
    address: u64,
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(Extent { offset, len, .. }) = lock(&LEDGER).extents.remove(&self.address) else { return };
        let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        if fallocate(&self.arena.0, hole, offset as i64, Extent::place_bytes(len) as i64).is_ok() {
            lock(&LEDGER).vacant(len).push(offset);
        }
    }
}

/// A file of zeros in memory, which cannot shrink.
pub(super) fn sealed_file(name: &str, len: u64) -> io::Result<File> {
    // Passing the limit would raise SIGXFSZ.
    if getrlimit(Resource::RLIMIT_FSIZE)?.0 < len {
        return Err(Errno::EFBIG.into());
    }
    let file = File::from(memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?);
    file.set_len(len)?;
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
    Ok(file)
}

/// Whether a peer's file is such a one. Memory that could shrink would fault under the engine.
pub(super) fn is_sealed_at(file: &File, len: u64) -> bool {
    let seals = fcntl(file, FcntlArg::F_GET_SEALS).map(SealFlag::from_bits_retain);
    seals.is_ok_and(|seals| seals.contains(SealFlag::F_SEAL_SHRINK))
        && file.metadata().is_ok_and(|data| data.len() == len)
}

/// What the forking thread holds from before the fork until after it.
struct Fork {
    ledger: MutexGuard<'static, Ledger>,
    /// One for each extent, unless there was no memory for it.
    copies: Vec<Option<Mapping>>,
}

thread_local! {
    /// It has no destructor, so that a thread that is ending can still fork.
    static FORK: ManuallyDrop<RefCell<Option<Fork>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

extern "C" fn before_fork() {
    let ledger = lock(&LEDGER);
    let copy = |(&address, extent): (&u64, &Extent)| {
        let copy = Mapping::anonymous(extent.len).ok()?;
        let original = ptr::with_exposed_provenance::<u8>(address as usize);
        // SAFETY: an extent is mapped while it is in the ledger, and the copy is new.
        unsafe { copy.start().as_ptr().copy_from_nonoverlapping(original, extent.len) };
        Some(copy)
    };
    let copies = ledger.extents.iter().map(copy).collect();
    FORK.with(|fork| fork.replace(Some(Fork { ledger, copies })));
}

extern "C" fn in_parent() {
    FORK.with(|fork| fork.take());
}

extern "C" fn in_child() {
    let Some(Fork { mut ledger, copies }) = FORK.with(|fork| fork.take()) else { return };
    for ((&address, extent), copy) in ledger.extents.iter().zip(copies) {
        let move_in = |copy: Mapping| {
            let (copy, flags) = (ManuallyDrop::new(copy), libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
            // SAFETY: the child has one thread, and the copy holds what the extent did.
            unsafe {
                libc::mremap(
                    copy.start().as_ptr().cast(),
                    extent.len,
                    extent.len,
                    flags,
                    address as *mut c_void,
                )
            }
        };
        // Failing that, the child may see its parent's later stores, but at least keeps its own to itself.
        if copy.map(move_in).is_none_or(|moved| moved == libc::MAP_FAILED)
            // SAFETY: as above.
            && unsafe { extent.map_over(address, libc::MAP_PRIVATE | libc::MAP_NORESERVE) }.is_err()
        {
            std::process::abort();
        }
    }
    *ledger = Ledger::new();
}
