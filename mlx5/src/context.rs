//! An open mlx5 device.

use std::sync::Arc;

use bareverbs_uverbs::discovery::Driver;
use bareverbs_uverbs::{self as uverbs, DeviceFile, DriverData, Object};

use crate::abi::{self, library_capability};
use crate::record::RecordPool;
use crate::uar::UarPool;
use crate::{Error, Result};

/// A user context on an mlx5 device, with the doorbell registers and records that its queues share.
#[derive(Debug)]
pub struct Context {
    pub(crate) uars: Arc<UarPool>,
    pub(crate) records: Arc<RecordPool>,
    pub(crate) has_devx: bool,
    pub(crate) numa_node: Option<u32>,
    terms: abi::AllocContextResponse,
    uverbs: Arc<uverbs::Context>,
}

impl Context {
    /// Negotiates a context with dynamic UARs and version 1 CQEs.
    #[doc(hidden)]
    pub fn open(file: Arc<dyn DeviceFile>) -> Result<Self> {
        #[cfg(feature = "trace")]
        crate::trace::start()?;
        let request = abi::AllocContext {
            // Dynamic UARs make these two meaningless, but the kernel still checks them against each other.
            total_num_bfregs: 16,
            num_low_latency_bfregs: 4,
            max_cqe_version: 1,
            lib_caps: library_capability::UAR_4K | library_capability::DYNAMIC_UAR,
            ..Default::default()
        };
        let mut terms = abi::AllocContextResponse::default();
        let mut open = |flags| {
            let request = abi::AllocContext { flags, ..request };
            uverbs::Context::new(Arc::clone(&file), Driver::MLX5, DriverData::new(&request, &mut terms))
        };
        // Firmware without user contexts refuses DEVX, which the verbs do not need.
        let with_devx = open(crate::devx::abi::CONTEXT_FLAG);
        let has_devx = with_devx.is_ok();
        // A file takes one context, so if the first try failed after making one, the second can only be invalid.
        let cause = |first, second: uverbs::Error| {
            if second.cause().kind() == std::io::ErrorKind::InvalidInput { first } else { second }
        };
        let uverbs = with_devx.or_else(|first| open(0).map_err(|second| cause(first, second)))?;
        if terms.tot_bfregs != 0 {
            return Err(Error::Unsupported("the kernel has no dynamic UARs; Linux 6.1 or later is needed"));
        }
        if terms.cqe_version != 1 {
            return Err(Error::Unsupported(
                "the adapter has no version 1 CQEs; ConnectX-5 or later is needed",
            ));
        }
        let uars = UarPool::new(&uverbs, &terms)?;
        let records = RecordPool::new(uverbs.process(), terms.cache_line_size as usize);
        Ok(Self { uars, records, has_devx, numa_node: None, terms, uverbs })
    }

    /// Places the rings that are created from now on on this NUMA node.
    #[must_use]
    #[doc(hidden)]
    pub fn on_numa_node(mut self, node: Option<u32>) -> Self {
        self.numa_node = node;
        self
    }

    /// Whether the CPU combines writes to this device, as BlueFlame needs.
    pub fn has_blueflame(&self) -> bool {
        self.terms.bf_reg_size != 0
    }

    /// The device-independent context.
    #[doc(hidden)]
    pub fn uverbs(&self) -> &Arc<uverbs::Context> {
        &self.uverbs
    }

    /// The limits and features that the kernel stated.
    #[doc(hidden)]
    pub fn terms(&self) -> &abi::AllocContextResponse {
        &self.terms
    }

    /// Allocates a protection domain, and returns it with the device's number for it.
    #[doc(hidden)]
    pub fn alloc_pd(&self) -> Result<(Object, u32)> {
        let mut response = abi::AllocPdResponse::default();
        let domain = self.uverbs.alloc_pd(DriverData::new(&(), &mut response))?;
        Ok((domain, response.pdn))
    }
}
