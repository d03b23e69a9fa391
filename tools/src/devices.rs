//! `bareverbs devices`

mod capabilities;

use std::io::{self, Write};

use bareverbs::uverbs::discovery::interface_name;
use bareverbs::{Device, DeviceInfo, LinkLayer, Port};
use serde_json::{Value, json};

use crate::Common;
use capabilities::Capabilities;

/// What opening a device has shown.
struct Details {
    firmware: String,
    ports: Vec<Port>,
}

pub fn run(common: &Common, with_capabilities: bool) -> anyhow::Result<()> {
    let mut devices = bareverbs::devices()?;
    if let Some(name) = common.device.as_ref().filter(|name| !name.is_empty()) {
        if !devices.iter().any(|info| info.name() == name) {
            Device::open(name)?;
        }
        devices.retain(|info| info.name() == name);
    }
    let default = common.open_device().ok();
    let mut out = io::stdout().lock();
    for info in &devices {
        let is_default = default.as_ref().is_some_and(|device| device.name() == info.name());
        let details = info
            .open()
            .and_then(|device| Ok(Details { firmware: device.firmware_version(), ports: device.ports()? }));
        let capabilities = (with_capabilities && details.is_ok()).then(|| Capabilities::read(&info.open()?));
        if common.json {
            let mut object = as_json(info, is_default, &details);
            match capabilities {
                Some(Ok(capabilities)) => object["capabilities"] = capabilities.into_json(),
                Some(Err(error)) => object["capabilities_error"] = error.to_string().into(),
                None => {}
            }
            writeln!(out, "{object}")?;
        } else {
            print(&mut out, info, is_default, &details)?;
            match capabilities {
                Some(Ok(capabilities)) => capabilities.print(&mut out)?,
                Some(Err(error)) => writeln!(out, "  no capabilities: {error}")?,
                None => {}
            }
        }
    }
    Ok(())
}

fn print(
    out: &mut impl Write,
    info: &DeviceInfo,
    is_default: bool,
    details: &bareverbs::Result<Details>,
) -> io::Result<()> {
    let mark = |is_default| if is_default { "  (default)" } else { "" };
    let facts = [
        Some(format!(
            "provider {}",
            if info.is_supported() { info.driver().to_string() } else { "none".to_owned() }
        )),
        info.is_software().then(|| "software device".to_owned()),
        details
            .as_ref()
            .ok()
            .filter(|_| !info.is_software())
            .map(|details| format!("firmware {}", details.firmware)),
        info.pci_address().map(|address| format!("PCI {address}")),
        info.numa_node().map(|node| format!("NUMA node {node}")),
        info.interface().map(|name| format!("interface {name}")),
    ];
    writeln!(
        out,
        "{}: {}{}",
        info.name(),
        facts.into_iter().flatten().collect::<Vec<_>>().join(", "),
        mark(is_default)
    )?;
    let ports = match details {
        Ok(details) => &details.ports,
        Err(error) => return writeln!(out, "  {error}"),
    };
    let default_port = ports.iter().find(|port| port.is_active() && !port.gids.is_empty());
    for port in ports {
        let lid = if port.link_layer == LinkLayer::InfiniBand {
            format!(", LID {}", port.lid)
        } else {
            String::new()
        };
        let Port { number, state, link_layer, mtu, .. } = port;
        writeln!(
            out,
            "  port {number}: {state}, {link_layer}, MTU {mtu}{lid}{}",
            mark(default_port == Some(port))
        )?;
        for entry in &port.gids {
            let on = entry
                .interface_index
                .and_then(interface_name)
                .map_or_else(String::new, |name| format!(" on {name}"));
            let is_default = port.default_gid() == Some(entry);
            writeln!(
                out,
                "    GID {:<3} {:<10} {}{on}{}",
                entry.index,
                entry.kind,
                entry.gid,
                mark(is_default)
            )?;
        }
    }
    Ok(())
}

fn as_json(info: &DeviceInfo, is_default: bool, details: &bareverbs::Result<Details>) -> Value {
    let port = |port: &Port| {
        let gids = port.gids.iter().map(|entry| {
            json!({
                "index": entry.index,
                "gid": entry.gid.to_string(),
                "kind": entry.kind.to_string(),
                "default": port.default_gid() == Some(entry),
            })
        });
        json!({
            "number": port.number,
            "state": port.state.to_string(),
            "link_layer": port.link_layer.to_string(),
            "mtu_bytes": port.mtu.bytes(),
            "lid": port.lid,
            "gids": gids.collect::<Vec<_>>(),
        })
    };
    json!({
        "name": info.name(),
        "provider": info.is_supported().then(|| info.driver().to_string()),
        "software": info.is_software(),
        "driver": info.driver().to_string(),
        "default": is_default,
        "pci_address": info.pci_address(),
        "numa_node": info.numa_node(),
        "interface": info.interface(),
        "firmware": details.as_ref().ok().map(|details| &details.firmware),
        "ports": details.iter().flat_map(|details| &details.ports).map(port).collect::<Vec<_>>(),
        "error": details.as_ref().err().map(ToString::to_string),
    })
}
