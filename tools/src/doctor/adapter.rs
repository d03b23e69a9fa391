//! The checks of one device and its ports.

use std::path::Path;

use bareverbs::uverbs::discovery::interface_name;
use bareverbs::{DeviceInfo, GidKind, LinkLayer, Mtu, Port, PortState};
use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

use super::Finding;
use super::Level::{Fail, Note, Warn};
use super::host::Host;

/// The interface MTU that holds a RoCE packet of 4096 bytes with all its headers.
const JUMBO_MTU: u32 = 4200;

pub fn examine(host: &Host, info: &DeviceInfo) -> Vec<Finding> {
    let name = info.name();
    if !info.is_supported() {
        let detail = format!("{name} has the {} driver, for which there is no provider", info.driver());
        return vec![Finding::bad(Warn, "device", detail, "bareverbs devices  # and choose another with -d")];
    }
    let mut findings: Vec<_> = info.node().map(|path| node(path, Fail)).into_iter().collect();
    if findings.iter().any(|finding| finding.level == Fail) {
        return findings;
    }
    if info.node().is_some() && host.has("sys/class/misc/rdma_cm") {
        findings.push(node(Path::new("/dev/infiniband/rdma_cm"), Warn));
    }
    let opened = info.open().and_then(|device| {
        // These two pin memory, which is what a new host most often refuses.
        device.completion_queue(16)?;
        device.alloc(4096)?;
        Ok((device.ports()?, crate::device_label(&device)))
    });
    let (ports, label) = match opened {
        Ok(opened) => opened,
        Err(error) => {
            findings.push(Finding::bad(
                Fail,
                "device",
                error.to_string(),
                "sudo dmesg | tail  # the driver says why",
            ));
            return findings;
        }
    };
    findings.push(Finding::ok("device", format!("{label} opens, creates a queue and registers memory")));
    if info.node().is_some() {
        let has_active = ports.iter().any(Port::is_active);
        for port in &ports {
            let of_gid = port.default_gid().and_then(|entry| interface_name(entry.interface_index?));
            let interface = of_gid.as_deref().or(info.interface()).unwrap_or("INTERFACE");
            findings.extend(examine_port(
                &format!("{name} port {}", port.number),
                port,
                interface,
                has_active,
            ));
        }
        findings.push(host.placement(name, info.numa_node()));
    }
    findings
}

fn node(path: &Path, level: super::Level) -> Finding {
    let shown = path.display();
    match access(path, AccessFlags::R_OK | AccessFlags::W_OK) {
        Ok(()) => Finding::ok("node", format!("{shown} can be read and written")),
        Err(Errno::ENOENT) => Finding::bad(
            level,
            "node",
            format!("{shown} does not exist"),
            "sudo udevadm trigger --action=add  # for a container, --device /dev/infiniband",
        ),
        Err(errno) => Finding::bad(
            level,
            "node",
            format!("{shown}: {}", errno.desc()),
            format!("sudo chmod a+rw {shown}"),
        ),
    }
}

fn examine_port(label: &str, port: &Port, interface: &str, device_has_active_port: bool) -> Vec<Finding> {
    let is_roce = port.link_layer == LinkLayer::Ethernet;
    if !port.is_active() {
        let (why, fix) = match port.state {
            _ if is_roce => {
                ("its interface is down, or has no cable", format!("sudo ip link set {interface} up"))
            }
            PortState::Down => {
                ("it has no link", "ibstat  # and check the cable and the switch's port".to_owned())
            }
            _ => ("no subnet manager has configured it", "sudo systemctl start opensm".to_owned()),
        };
        let level = if device_has_active_port { Note } else { Fail };
        return vec![Finding::bad(level, "port", format!("{label} is {}: {why}", port.state), fix)];
    }
    let give_address = format!("sudo ip address add ADDRESS/PREFIX dev {interface}");
    let gid = match port.default_gid() {
        None => Finding::bad(
            Fail,
            "gid",
            format!("{label} has no GID: RoCE is turned off, or it represents an embedded switch"),
            "devlink dev param show  # and set enable_roce, or use a virtual function or subfunction",
        ),
        Some(entry) => {
            let detail = format!("{label} uses GID {}: {}, {}", entry.index, entry.gid.to_ip(), entry.kind);
            if is_roce && (entry.gid.is_link_local() || entry.kind != GidKind::RoceV2) {
                Finding::bad(Warn, "gid", format!("{detail}, which no router forwards"), give_address)
            } else {
                Finding::ok("gid", detail)
            }
        }
    };
    let detail = format!("{label} has an MTU of {}", port.mtu);
    let mtu = if is_roce && port.mtu < Mtu::Bytes4096 {
        let fix =
            format!("sudo ip link set {interface} mtu {JUMBO_MTU}  # on both hosts, and on the switches");
        Finding::bad(Note, "mtu", format!("{detail}; 4096 gives more bandwidth"), fix)
    } else {
        Finding::ok("mtu", detail)
    };
    vec![Finding::ok("port", format!("{label} is active, on {}", port.link_layer)), gid, mtu]
}
