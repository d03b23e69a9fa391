//! Opening a device, and asking about it.

mod counters;
mod discovery;
mod events;
mod port;

use std::fmt;
use std::sync::{Arc, OnceLock};

use bareverbs_uverbs::abi::verbs::DeviceAttributes;
use bareverbs_uverbs::discovery::Driver;
use bareverbs_uverbs::{Context, DeviceFile, Object};

pub use counters::Counters;
pub use discovery::{DeviceInfo, devices};
use events::Inbox;
pub use events::{Event, EventKind};
pub use port::Port;

use crate::memory::WindowKeys;
use crate::provider::Provider;
use crate::work::Registry;
use crate::{Error, ErrorKind, Result};

/// `IB_DEVICE_MEM_WINDOW_TYPE_2A` and `IB_DEVICE_MEM_WINDOW_TYPE_2B`.
const TYPE_2_WINDOWS: u32 = 3 << 23;

/// An open adapter, and a protection domain on it.
///
/// Clones share both. The adapter is closed when the last clone, queue and buffer has gone.
#[derive(Clone)]
pub struct Device {
    pub(crate) adapter: Arc<Adapter>,
    pub(crate) domain: Arc<Object>,
}

pub(crate) struct Adapter {
    pub(crate) info: DeviceInfo,
    pub(crate) provider: Provider,
    pub(crate) attributes: DeviceAttributes,
    pub(crate) registry: Registry,
    pub(crate) window_keys: OnceLock<WindowKeys>,
    inbox: Inbox,
}

/// Tells a protection domain from every other that is alive, on any device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct DomainId(usize);

/// How much a device holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Queue pairs on one open device.
    pub queue_pairs: u32,
    /// Requests in one work queue, if each is of the smallest size.
    pub queue_depth: u32,
    /// Buffers in one request.
    pub segments: u32,
    /// Reads and atomics in flight on one queue pair.
    pub read_depth: u8,
    /// Completions in one completion queue.
    pub completions: u32,
    /// Bytes in one registered region.
    pub region_bytes: u64,
    /// Whether it has atomics.
    pub atomics: bool,
    /// Whether it has type 2 memory [windows](crate::Window).
    pub windows: bool,
    /// Receives in one shared receive queue.
    pub shared_receive_depth: u32,
}

impl Device {
    /// Opens a device through a file of your own, such as a software device with other settings.
    pub fn from_file(name: &str, driver: Driver, file: Arc<dyn DeviceFile>) -> Result<Self> {
        Self::on_file(DeviceInfo::in_process(name, driver), file)
    }

    fn on_file(info: DeviceInfo, file: Arc<dyn DeviceFile>) -> Result<Self> {
        let name = info.name().to_owned();
        let open = || {
            let provider = Provider::open(info.driver(), file)?.on_numa_node(info.numa_node());
            let inbox = Inbox::new(provider.uverbs().async_event_fd())?;
            let attributes = provider.uverbs().query_device()?.base;
            let domain = Arc::new(provider.alloc_pd()?);
            Ok(Self {
                adapter: Arc::new(Adapter {
                    info,
                    provider,
                    attributes,
                    registry: Registry::new()?,
                    window_keys: OnceLock::new(),
                    inbox,
                }),
                domain,
            })
        };
        open().map_err(|error: Error| error.context(name))
    }

    /// The same adapter with a new protection domain. A queue pair reaches only the memory of its own
    /// domain, and so does its peer. Completion queues belong to no domain.
    pub fn with_new_domain(&self) -> Result<Self> {
        let domain = self.adapter.provider.alloc_pd().map_err(|error| error.context(self.name()))?;
        Ok(Self { adapter: Arc::clone(&self.adapter), domain: Arc::new(domain) })
    }

    /// Its name, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        self.info().name()
    }

    /// What it is, and where in the machine.
    pub fn info(&self) -> &DeviceInfo {
        &self.adapter.info
    }

    /// Its firmware's version, such as `16.35.1000`.
    pub fn firmware_version(&self) -> String {
        let version = self.adapter.attributes.fw_ver;
        format!("{}.{}.{:04}", version >> 32 & 0xffff, version >> 16 & 0xffff, version & 0xffff)
    }

    /// Its node GUID.
    pub fn guid(&self) -> u64 {
        u64::from_be(self.adapter.attributes.node_guid)
    }

    /// How much it holds.
    pub fn limits(&self) -> Limits {
        let attributes = &self.adapter.attributes;
        let read_depth = attributes.max_qp_rd_atom.min(attributes.max_qp_init_rd_atom);
        Limits {
            queue_pairs: attributes.max_qp.min(Registry::CAPACITY as u32),
            queue_depth: attributes.max_qp_wr.min(Registry::MAX_DEPTH),
            segments: attributes.max_sge,
            read_depth: read_depth.try_into().unwrap_or(u8::MAX),
            completions: attributes.max_cqe.saturating_sub(1),
            region_bytes: attributes.max_mr_size,
            atomics: attributes.atomic_cap != 0,
            windows: attributes.device_cap_flags & TYPE_2_WINDOWS != 0,
            shared_receive_depth: attributes.max_srq_wr.min(Registry::MAX_DEPTH - 1),
        }
    }

    /// The provider's context, if this is an mlx5 device.
    pub fn mlx5(&self) -> Option<&crate::mlx5::Context> {
        match &self.adapter.provider {
            Provider::Mlx5(context) => Some(context),
            Provider::Rxe(_) => None,
        }
    }

    /// The software device behind it, if this is `soft0`: a test's way to its [faults](crate::soft).
    #[cfg(feature = "soft")]
    pub fn soft(&self) -> Option<&crate::soft::SoftDevice> {
        (self.uverbs().file() as &dyn std::any::Any).downcast_ref()
    }

    pub(crate) fn domain_id(&self) -> DomainId {
        DomainId(Arc::as_ptr(&self.domain).addr())
    }

    pub(crate) fn uverbs(&self) -> &Arc<Context> {
        self.adapter.provider.uverbs()
    }

    pub(crate) fn error(&self, kind: ErrorKind, message: impl fmt::Display) -> Error {
        Error::new(kind, message).context(self.name())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}
