//! Finding the kernel's RDMA devices: by netlink, or by sysfs where netlink is closed to the process.

mod netlink;
mod sysfs;

use std::fmt;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// The kernel driver behind a device. Every ioctl carries its id.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Driver(u32);

/// The names of `enum rdma_driver_id`, in its order.
const DRIVER_NAMES: [&str; 21] = [
    "unknown",
    "mlx5",
    "mlx4",
    "cxgb3",
    "cxgb4",
    "mthca",
    "bnxt_re",
    "ocrdma",
    "nes",
    "irdma",
    "vmw_pvrdma",
    "qedr",
    "hns",
    "usnic",
    "rxe",
    "hfi1",
    "qib",
    "efa",
    "siw",
    "erdma",
    "mana",
];

impl Driver {
    /// A driver that could not be identified.
    pub const UNKNOWN: Self = Self(0);
    /// ConnectX-4 and later, and BlueField.
    pub const MLX5: Self = Self(1);
    /// Soft-RoCE.
    pub const RXE: Self = Self(14);

    /// Its `RDMA_DRIVER_*` number.
    pub const fn id(self) -> u32 {
        self.0
    }

    /// The driver whose name begins `name`, as `mlx5` begins both `mlx5_core` and `mlx5_0`.
    fn by_prefix(name: &str) -> Option<Self> {
        DRIVER_NAMES.iter().position(|driver| name.starts_with(driver)).map(|id| Self(id as u32))
    }
}

impl fmt::Display for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match DRIVER_NAMES.get(self.0 as usize) {
            Some(name) => f.pad(name),
            None => f.pad(&format!("driver {}", self.0)),
        }
    }
}

/// An RDMA device that the kernel has.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelDevice {
    /// Its name, such as `mlx5_0`.
    pub name: String,
    /// Its driver.
    pub driver: Driver,
    /// The kernel's number for it, which only netlink tells.
    pub index: Option<u32>,
    /// The device node to open.
    pub node: PathBuf,
    /// Its PCI address, such as `0000:03:00.0`.
    pub pci_address: Option<String>,
    /// The NUMA node that it is attached to.
    pub numa_node: Option<u32>,
    /// Its network interface.
    pub interface: Option<String>,
}

/// What both sources know of a device.
#[derive(Debug, PartialEq, Eq)]
struct Listed {
    name: String,
    driver: Driver,
    index: Option<u32>,
    node_name: String,
}

/// Lists the devices that have a uverbs node, in the order of their names.
pub fn devices() -> Result<Vec<KernelDevice>> {
    let sysfs = Path::new("/sys");
    match netlink::list() {
        Ok(listed) => Ok(describe(listed, sysfs)),
        Err(_) => devices_in_sysfs(sysfs),
    }
}

/// Lists the devices from the sysfs that is mounted at `root` alone.
#[doc(hidden)]
pub fn devices_in_sysfs(root: &Path) -> Result<Vec<KernelDevice>> {
    let listed = sysfs::list(root).map_err(|cause| Error::new("list RDMA devices in sysfs", cause))?;
    Ok(describe(listed, root))
}

fn describe(listed: Vec<Listed>, root: &Path) -> Vec<KernelDevice> {
    let describe_one = |Listed { name, driver, index, node_name }| {
        let folder = sysfs::DeviceFolder::new(root, &name);
        KernelDevice {
            name,
            driver,
            index,
            node: Path::new("/dev/infiniband").join(node_name),
            pci_address: folder.pci_address(),
            numa_node: folder.numa_node(),
            interface: folder.interface(),
        }
    };
    let mut devices: Vec<_> = listed.into_iter().map(describe_one).collect();
    devices.sort_by_cached_key(|device| {
        let stem = device.name.trim_end_matches(|c: char| c.is_ascii_digit());
        (stem.to_owned(), device.name[stem.len()..].parse::<u64>().ok())
    });
    devices
}

/// The name of the network interface with this index.
pub fn interface_name(index: u32) -> Option<String> {
    nix::net::if_::if_indextoname(index).ok()?.into_string().ok().filter(|name| !name.is_empty())
}
