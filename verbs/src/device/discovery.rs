//! Listing devices, and choosing one.

use std::path::Path;
use std::sync::Arc;

use bareverbs_uverbs::KernelFile;
use bareverbs_uverbs::discovery::{self, Driver, KernelDevice};

use crate::provider::Provider;
use crate::{Device, Error, ErrorKind, Result};

const SOFT_NAME: &str = "soft0";
const DEVICE_VARIABLE: &str = "BAREVERBS_DEVICE";

/// A device that has not been opened.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DeviceInfo(Origin);

#[derive(Debug, Clone, PartialEq, Eq)]
enum Origin {
    Kernel(KernelDevice),
    InProcess { name: String, driver: Driver },
}

/// Lists the kernel's RDMA devices, supported or not, and then `soft0` if the `soft` feature is on.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    let soft = cfg!(feature = "soft").then(|| DeviceInfo::in_process(SOFT_NAME, Driver::MLX5));
    Ok(adapters()?.into_iter().chain(soft).collect())
}

fn adapters() -> Result<Vec<DeviceInfo>> {
    Ok(discovery::devices()?.into_iter().map(|device| DeviceInfo(Origin::Kernel(device))).collect())
}

impl DeviceInfo {
    pub(super) fn in_process(name: &str, driver: Driver) -> Self {
        Self(Origin::InProcess { name: name.to_owned(), driver })
    }

    fn kernel(&self) -> Option<&KernelDevice> {
        match &self.0 {
            Origin::Kernel(device) => Some(device),
            Origin::InProcess { .. } => None,
        }
    }

    /// Its name, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        let (Origin::Kernel(KernelDevice { name, .. }) | Origin::InProcess { name, .. }) = &self.0;
        name
    }

    /// Its driver, which prints as `mlx5`, `rxe` and so on.
    pub fn driver(&self) -> Driver {
        let (Origin::Kernel(KernelDevice { driver, .. }) | Origin::InProcess { driver, .. }) = &self.0;
        *driver
    }

    /// Whether this library has a provider for its driver.
    pub fn is_supported(&self) -> bool {
        Provider::exists_for(self.driver())
    }

    /// Whether it is known to be software: `soft0` or Soft-RoCE.
    pub fn is_software(&self) -> bool {
        self.kernel().is_none_or(|device| device.driver == Driver::RXE)
    }

    /// Its device node, unless it lives inside this process.
    pub fn node(&self) -> Option<&Path> {
        Some(&self.kernel()?.node)
    }

    /// Its PCI address, such as `0000:03:00.0`.
    pub fn pci_address(&self) -> Option<&str> {
        self.kernel()?.pci_address.as_deref()
    }

    /// The NUMA node that it is attached to.
    pub fn numa_node(&self) -> Option<u32> {
        self.kernel()?.numa_node
    }

    /// The number by which the kernel's connection manager names it.
    pub(crate) fn kernel_index(&self) -> Option<u32> {
        self.kernel()?.index
    }

    /// Its network interface.
    pub fn interface(&self) -> Option<&str> {
        self.kernel()?.interface.as_deref()
    }

    /// Opens it.
    pub fn open(&self) -> Result<Device> {
        let Some(device) = self.kernel() else { return open_soft() };
        Provider::check_exists(device.driver).map_err(|error| error.context(self.name()))?;
        let file = KernelFile::open(&device.node).map_err(|cause| {
            let advice = match cause.errno() {
                Some(libc::ENOENT) => "load `ib_uverbs`, or pass /dev/infiniband into the container",
                _ => "check that this user may read and write the node",
            };
            Error::from(cause).advice(advice).context(self.name())
        })?;
        Device::on_file(self.clone(), Arc::new(file))
    }
}

#[cfg(feature = "soft")]
fn open_soft() -> Result<Device> {
    let file = bareverbs_softnic::open().map_err(|cause| Error::from(cause).context(SOFT_NAME))?;
    Device::from_file(SOFT_NAME, Driver::MLX5, file)
}

#[cfg(not(feature = "soft"))]
fn open_soft() -> Result<Device> {
    Err(Error::new(ErrorKind::Unsupported, "soft0 is not built in; turn on the `soft` feature of bareverbs"))
}

impl Device {
    /// Opens the device with this name. `soft0` is the software device.
    pub fn open(name: &str) -> Result<Self> {
        if name == SOFT_NAME {
            return open_soft();
        }
        let devices = devices()?;
        match devices.iter().find(|device| device.name() == name) {
            Some(device) => device.open(),
            None => {
                let names: Vec<_> = devices.iter().map(DeviceInfo::name).collect();
                let known = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
                Err(Error::new(
                    ErrorKind::NotFound,
                    format_args!("there is no device {name:?}; this host has {known}"),
                ))
            }
        }
    }

    /// Opens the device that `BAREVERBS_DEVICE` names, or else the first adapter with a
    /// [usable port](Self::default_port), cards before Soft-RoCE. It never falls back to `soft0`.
    pub fn open_default() -> Result<Self> {
        Self::choose()?.ok_or_else(|| {
            let message = "this host has no RDMA adapter; open `soft0` to use the software device";
            Error::new(ErrorKind::NotFound, message)
        })
    }

    /// As [`open_default`](Self::open_default), but opens `soft0` on a host with no adapter at all. An adapter
    /// that cannot be used is still an error.
    pub fn open_default_or_soft() -> Result<Self> {
        Self::choose()?.map_or_else(open_soft, Ok)
    }

    fn choose() -> Result<Option<Self>> {
        if let Some(name) = std::env::var_os(DEVICE_VARIABLE).filter(|name| !name.is_empty()) {
            return Self::open(&name.to_string_lossy())
                .map(Some)
                .map_err(|error| error.context(DEVICE_VARIABLE));
        }
        let mut adapters = adapters()?;
        adapters.sort_by_key(|adapter| (!adapter.is_supported(), adapter.is_software()));
        let mut problems: Option<Error> = None;
        for adapter in adapters {
            match adapter.open().and_then(|device| device.default_port().map(|_| device)) {
                Ok(device) => return Ok(Some(device)),
                Err(error) => {
                    problems = Some(match problems {
                        Some(earlier) => earlier.advice(error),
                        None => error,
                    });
                }
            }
        }
        problems.map_or(Ok(None), |problems| Err(problems.context("no adapter can be used")))
    }
}
