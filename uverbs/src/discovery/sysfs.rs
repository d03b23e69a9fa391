//! What sysfs says about devices.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use super::{Driver, Listed};

pub(super) fn list(root: &Path) -> io::Result<Vec<Listed>> {
    let nodes = match fs::read_dir(root.join("class/infiniband_verbs")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        nodes => nodes?,
    };
    let mut listed = Vec::new();
    for node in nodes {
        let node = node?;
        if let Some(name) = read_line(&node.path().join("ibdev")) {
            let driver = DeviceFolder::new(root, &name).driver().or_else(|| Driver::by_prefix(&name));
            let node_name = node.file_name().to_string_lossy().into_owned();
            listed.push(Listed { name, driver: driver.unwrap_or(Driver::UNKNOWN), index: None, node_name });
        }
    }
    Ok(listed)
}

/// `class/infiniband/NAME`. A container may lack any part of it.
pub(super) struct DeviceFolder(PathBuf);

impl DeviceFolder {
    pub(super) fn new(root: &Path, name: &str) -> Self {
        Self(root.join("class/infiniband").join(name))
    }

    /// Sysfs lacks the driver's id, so it is inferred from the bus driver or Soft-RoCE's node description.
    fn driver(&self) -> Option<Driver> {
        Driver::by_prefix(
            &link_name(&self.0.join("device/driver")).or_else(|| read_line(&self.0.join("node_desc")))?,
        )
    }

    pub(super) fn pci_address(&self) -> Option<String> {
        let on_pci = link_name(&self.0.join("device/subsystem"))? == "pci";
        link_name(&self.0.join("device")).filter(|_| on_pci)
    }

    pub(super) fn numa_node(&self) -> Option<u32> {
        read_line(&self.0.join("device/numa_node"))?.parse().ok()
    }

    pub(super) fn interface(&self) -> Option<String> {
        read_line(&self.0.join("ports/1/gid_attrs/ndevs/0"))
            .or_else(|| read_line(&self.0.join("parent")))
            .or_else(|| {
                let interfaces = fs::read_dir(self.0.join("device/net")).ok()?;
                interfaces.flatten().filter_map(|entry| entry.file_name().into_string().ok()).min()
            })
    }
}

fn read_line(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

fn link_name(path: &Path) -> Option<String> {
    Some(fs::read_link(path).ok()?.file_name()?.to_str()?.to_owned())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;
    use crate::discovery::devices_in_sysfs;

    #[test]
    fn renamed_and_virtual_devices_get_their_drivers() -> io::Result<()> {
        let root = std::env::temp_dir().join(format!("bareverbs-sysfs-{}", std::process::id()));
        let write = |path: &str, text: &str| {
            fs::create_dir_all(root.join(path).parent().expect("the path has a folder"))?;
            fs::write(root.join(path), text)
        };
        write("class/infiniband_verbs/abi_version", "6\n")?;
        write("class/infiniband_verbs/uverbs0/ibdev", "rocep3s0\n")?;
        write("class/infiniband_verbs/uverbs1/ibdev", "lab10\n")?;
        write("class/infiniband_verbs/uverbs2/ibdev", "lab9\n")?;
        write("class/infiniband/lab10/node_desc", "rxe\n")?;
        write("class/infiniband/rocep3s0/node_desc", "host HCA-1\n")?;
        write("0000:03:00.0/numa_node", "1\n")?;
        write("0000:03:00.0/net/eth2/mtu", "1500\n")?;
        symlink(root.join("0000:03:00.0"), root.join("class/infiniband/rocep3s0/device"))?;
        symlink("../drivers/mlx5_core", root.join("0000:03:00.0/driver"))?;
        symlink("../bus/pci", root.join("0000:03:00.0/subsystem"))?;

        let devices = devices_in_sysfs(&root).expect("the tree is readable");
        fs::remove_dir_all(&root)?;
        let found: Vec<_> = devices.iter().map(|device| (device.name.as_str(), device.driver)).collect();
        assert_eq!(found, [("lab9", Driver::UNKNOWN), ("lab10", Driver::RXE), ("rocep3s0", Driver::MLX5)]);
        let card = &devices[2];
        assert_eq!(card.node, Path::new("/dev/infiniband/uverbs0"));
        assert_eq!(card.pci_address.as_deref(), Some("0000:03:00.0"));
        assert_eq!((card.numa_node, card.interface.as_deref()), (Some(1), Some("eth2")));
        Ok(())
    }
}
