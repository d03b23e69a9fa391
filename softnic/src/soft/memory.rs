//! Protection domains, memory regions and windows.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};

use bareverbs_uverbs::abi::ioctl::{driver, invoke_write, reg_dmabuf_mr};
use bareverbs_uverbs::abi::verbs::{self as abi, access};
use bareverbs_uverbs::{Call, Mapping, page_size};

use super::context::{Context, Object, core_request};
use super::node::EngineGuard;
use super::{errno, require};
use crate::engine::{Key, Translation, right};

/// The access flags that a device may ignore, such as relaxed ordering.
const OPTIONAL_ACCESS: u32 = 0x3ff << 20;
/// A hint that the memory is in huge pages.
const HUGETLB: u32 = 1 << 7;

impl Context {
    pub(super) fn alloc_domain(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        let number = self.node.enter().host_mut().next_number();
        call.output(driver::UHW_OUT, &number)?;
        call.output(invoke_write::CORE_OUT, &self.add(Object::Domain(number), &[]))
    }

    /// The engine's number for a protection domain.
    pub(super) fn domain(&self, handle: u32) -> io::Result<u32> {
        if let Some(Object::Domain(number)) = self.get(handle) { Ok(*number) } else { errno(libc::EINVAL) }
    }

    pub(super) fn register(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        let abi::RegMr { start, length, hca_va, pd_handle, access_flags, .. } = core_request(call)?;
        let flags = access_flags & !(OPTIONAL_ACCESS | HUGETLB | access::ON_DEMAND);
        let writable = flags & access::LOCAL_WRITE != 0;
        if flags >= access::MW_BIND << 1 {
            return errno(libc::EOPNOTSUPP);
        }
        require(writable || flags & (access::REMOTE_WRITE | access::REMOTE_ATOMIC) == 0)?;
        require(length > 0 && (start ^ hca_va).is_multiple_of(page_size() as u64))?;
        let domain = self.domain(pd_handle)?;
        // The engine's own accesses fault the pages of an on-demand region in.
        if access_flags & access::ON_DEMAND == 0 {
            fault_in(start, length, writable)?;
        }
        let value = self.create_region(domain, flags, hca_va, length, start)?;
        let mr_handle = self.add(Object::Region(value >> 8), &[pd_handle]);
        call.output(invoke_write::CORE_OUT, &abi::RegMrResponse { mr_handle, lkey: value, rkey: value })
    }

    /// Any file that can be mapped serves as a dma-buf here.
    pub(super) fn register_dma_buf(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        use reg_dmabuf_mr::*;
        let (offset, len, iova): (u64, u64, u64) =
            (call.input(OFFSET)?, call.input(LENGTH)?, call.input(IOVA)?);
        let (fd, flags): (RawFd, u32) =
            (call.input(FD)?, call.input::<u32>(ACCESS_FLAGS)? & !access::RELAXED_ORDERING);
        let (pd_handle, within) = (call.handle(PD_HANDLE)?, offset % page_size() as u64);
        let domain = self.domain(pd_handle)?;
        require(fd >= 0 && len > 0 && flags < access::MW_BIND && iova % page_size() as u64 == within)?;
        // SAFETY: a request's descriptors stay open while it runs.
        let file = unsafe { BorrowedFd::borrow_raw(fd) };
        let mapping = Mapping::shared(file, offset - within, within.saturating_add(len) as usize)?;
        fault_in(mapping.address() + within, len, true).or(errno(libc::EINVAL))?;
        let value = self.create_region(domain, flags, iova, len, mapping.address() + within)?;
        let handle = self.add(Object::DmaBuf { index: value >> 8, _mapping: mapping }, &[pd_handle]);
        call.output(RESP_LKEY, &value)?;
        call.output(RESP_RKEY, &value)?;
        call.created(HANDLE, handle)
    }

    /// Returns the key that calls the `len` bytes at `address` by the addresses from `start`.
    fn create_region(&self, domain: u32, flags: u32, start: u64, len: u64, address: u64) -> io::Result<u32> {
        let (rights, translation) = (right::LOCAL_READ | rights(flags), Translation::Contiguous(address));
        let mut engine = self.node.enter();
        let shared_offset =
            engine.host().fabric.arena.as_ref().and_then(|arena| arena.offset_of(address, len));
        create_key(
            &mut engine,
            Key { domain, rights, start, len, translation, shared_offset, ..Key::default() },
        )
    }

    pub(super) fn alloc_window(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        let abi::AllocMw { pd_handle, mw_type, .. } = core_request(call)?;
        require(matches!(mw_type, 1 | abi::mw_type::TYPE_2))?;
        let key = Key {
            free: true,
            domain: self.domain(pd_handle)?,
            rights: right::LOCAL_READ,
            umr_enabled: true,
            remote_invalidate: mw_type == abi::mw_type::TYPE_2,
            translation: Translation::Indirect(Vec::new()),
            ..Key::default()
        };
        let rkey = create_key(&mut self.node.enter(), key)?;
        let mw_handle = self.add(Object::Window(rkey >> 8), &[pd_handle]);
        call.output(invoke_write::CORE_OUT, &abi::AllocMwResponse { mw_handle, rkey })
    }
}

/// Gives `key` an index and a variant, and returns the two together.
pub(super) fn create_key(engine: &mut EngineGuard<'_>, key: Key) -> io::Result<u32> {
    let index = engine.unused_number(|engine, index| engine.key(index).is_ok());
    // Neighbouring keys differ in both parts, so that a key that is off by a little opens nothing.
    let variant = (index as u8).wrapping_mul(37);
    engine.create_key(index, Key { variant, ..key })?;
    Ok(index << 8 | u32::from(variant))
}

/// The engine's rights for the kernel's access flags.
pub(super) fn rights(flags: u32) -> u8 {
    let pairs = [
        (access::LOCAL_WRITE, right::LOCAL_WRITE),
        (access::REMOTE_READ, right::REMOTE_READ),
        (access::REMOTE_WRITE, right::REMOTE_WRITE),
        (access::REMOTE_ATOMIC, right::ATOMIC),
    ];
    pairs.iter().filter(|(flag, _)| flags & flag != 0).map(|(_, right)| right).sum()
}

/// Stands in for pinning: the pages become present, and memory that is not mapped as needed gives `EFAULT`.
pub(super) fn fault_in(address: u64, len: u64, writable: bool) -> io::Result<()> {
    let first = address - address % page_size() as u64;
    let Some(end) = address.checked_add(len).filter(|&end| end <= isize::MAX as u64) else {
        return errno(libc::EINVAL);
    };
    let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: this advice changes no contents, and fails on a range that is not mapped.
    let advise = |len: u64| unsafe { libc::madvise(first as *mut libc::c_void, len as usize, advice) } == 0;
    // An empty range fails only where the advice is unknown, as under some emulators.
    if advise(end - first) || !advise(0) { Ok(()) } else { errno(libc::EFAULT) }
}
