//! Where allocated memory lies, and how it is registered.

use bareverbs_uverbs::Mapping;
use bareverbs_uverbs::abi::verbs::{access, odp_capability, odp_operation};

use crate::options::options;
use crate::{Device, Error, ErrorKind, Result};

/// The pages behind an allocation. Larger ones spare the device's translation cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pages {
    /// The system's ordinary pages.
    Normal,
    /// Transparent huge pages where the kernel has any to give, and ordinary ones elsewhere.
    Transparent,
    /// Huge pages from the system's reserve. Allocation fails if that is too small.
    Huge,
}

options! {
    /// What memory is allocated with.
    MemoryOptions {
        /// The pages behind it.
        pages: Pages = Pages::Normal,
        /// Whether the device may reorder its writes to it. That speeds some platforms up, but a later write,
        /// or the last byte of one, can then become visible first: only a completion says that data has arrived.
        /// The peer learns of it through [`RemoteBuffer::is_relaxed`](crate::RemoteBuffer::is_relaxed).
        relaxed_ordering: bool = false,
        /// Whether its pages are faulted in as the device touches them, and not pinned.
        on_demand: bool = false,
    }
    optional {
        /// The NUMA node that it should lie on, in place of the device's.
        numa_node: u32,
    }
}

/// Whether every transfer of a reliable connection may fault pages in. A device can have paging for less than that.
fn pages_on_demand(device: &Device) -> Result<bool> {
    use odp_operation::{READ, RECV, SEND, WRITE};
    const TRANSFERS: u32 = SEND | RECV | WRITE | READ;
    let [general, _, reliable, ..] = device.uverbs().query_device()?.odp_caps;
    Ok(general & odp_capability::SUPPORT != 0 && reliable & TRANSFERS == TRANSFERS)
}

impl MemoryOptions {
    /// The kernel's access flags for these options.
    pub(super) fn modes(&self, device: &Device) -> Result<u32> {
        if self.on_demand && device.mlx5().is_none() {
            // Seen on Linux 7.3: a transfer that begins within a page is copied to or from that page's start.
            let problem = "Soft-RoCE's on-demand paging is absent or misplaces data, so it is not used";
            return Err(device.error(ErrorKind::Unsupported, problem));
        }
        if self.on_demand && !pages_on_demand(device)? {
            return Err(
                device.error(ErrorKind::Unsupported, "the device or the kernel has no on-demand paging")
            );
        }
        let flag = |wanted, flag| if wanted { flag } else { 0 };
        Ok(flag(self.on_demand, access::ON_DEMAND) | flag(self.relaxed_ordering, access::RELAXED_ORDERING))
    }

    /// Maps at least `len` bytes of zeros.
    pub(super) fn map(&self, device: &Device, len: usize) -> Result<Mapping> {
        let mapping = match self.pages {
            Pages::Normal if self.on_demand => Mapping::anonymous(len)?,
            Pages::Normal => device.uverbs().file().allocate(len)?,
            Pages::Transparent => Mapping::transparently_huge(len)?,
            Pages::Huge => Mapping::huge(len).map_err(|cause| {
                Error::from(cause).advice("reserve more huge pages with `sysctl vm.nr_hugepages`")
            })?,
        };
        if let Some(node) = self.numa_node {
            let placed = mapping.prefer_node(node);
            placed.map_err(|cause| Error::from(cause).context(format_args!("NUMA node {node}")))?;
        } else if let Some(node) = device.info().numa_node() {
            // A container may forbid memory policies, and nobody asked for this one.
            let _ = mapping.prefer_node(node);
        }
        Ok(mapping)
    }
}
