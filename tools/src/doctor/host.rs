//! The checks that concern the whole host. They read only files, so a test can lay out a host of its own.

use std::fs;
use std::path::{Path, PathBuf};

use super::Finding;
use super::Level::{Fail, Note, Warn};
use crate::units;

const OLDEST_KERNEL: (u32, u32) = (6, 1);
const MELLANOX: &str = "0x15b3";
/// The PCI class of network controllers. Mellanox makes bridges too.
const NETWORK_CLASS: &str = "0x02";
const CAP_IPC_LOCK: u32 = 14;
/// Below this, not even the rings of a few queues can be locked.
const LEAST_LOCKED_BYTES: u64 = 1 << 20;
const AMPLE_LOCKED_BYTES: u64 = 1 << 30;

pub struct Host {
    root: PathBuf,
}

impl Host {
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    pub fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        Some(fs::read_to_string(self.root.join(path)).ok()?.trim().to_owned())
    }

    /// What follows `key` on its line of a file.
    pub fn field(&self, path: &str, key: &str) -> Option<String> {
        let text = self.read(path)?;
        Some(text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.to_owned())
    }

    pub fn has(&self, path: impl AsRef<Path>) -> bool {
        self.root.join(path).exists()
    }

    /// The paths within a folder, in order.
    fn list(&self, folder: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.root.join(folder)).into_iter().flatten().flatten();
        let mut paths: Vec<_> = entries.map(|entry| Path::new(folder).join(entry.file_name())).collect();
        paths.sort();
        paths
    }

    pub fn kernel(&self) -> Finding {
        let Some(release) = self.read("proc/sys/kernel/osrelease") else {
            return Finding::bad(Warn, "kernel", "/proc cannot be read", "sudo mount -t proc proc /proc");
        };
        let mut numbers = release.split(['.', '-']).map(|number| number.parse().unwrap_or(0));
        if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= OLDEST_KERNEL {
            return Finding::ok("kernel", format!("Linux {release}"));
        }
        let detail =
            format!("Linux {release} is older than 6.1, and may lack calls unless its vendor added them");
        Finding::bad(Warn, "kernel", detail, "bareverbs selftest  # if it fails, install a newer kernel")
    }

    pub fn modules(&self, has_adapter: bool) -> Vec<Finding> {
        let is_card = |device: &PathBuf| {
            self.read(device.join("vendor")).is_some_and(|vendor| vendor == MELLANOX)
                && self.read(device.join("class")).is_some_and(|class| class.starts_with(NETWORK_CLASS))
        };
        let has_card = self.list("sys/bus/pci/devices").iter().any(is_card);
        if !has_card && !has_adapter && self.list("sys/class/infiniband").is_empty() {
            let detail = "this host has no RDMA adapter; soft0 needs none, and Soft-RoCE reaches other hosts";
            let fix = "sudo modprobe rdma_rxe && sudo rdma link add rxe0 type rxe netdev INTERFACE";
            return vec![Finding::bad(Note, "adapter", detail, fix)];
        }
        // A module that is built in may have no folder of its own, so each is also known by what it provides.
        let needs = [
            ("mlx5_core", has_card, "sys/bus/pci/drivers/mlx5_core", Fail, "the ConnectX has no driver"),
            (
                "mlx5_ib",
                has_card,
                "sys/bus/auxiliary/drivers/mlx5_ib.rdma",
                Fail,
                "the ConnectX has no RDMA device",
            ),
            ("ib_uverbs", true, "sys/class/infiniband_verbs", Fail, "programs cannot open a device"),
            ("rdma_ucm", true, "sys/class/misc/rdma_cm", Warn, "nothing can connect through rdma_cm"),
        ];
        let needs: Vec<_> = needs.into_iter().filter(|need| need.1).collect();
        let missing = needs
            .iter()
            .filter(|(name, _, sign, ..)| !self.has(sign) && !self.has(format!("sys/module/{name}")));
        let mut findings: Vec<_> = missing
            .map(|(name, _, _, level, so)| {
                Finding::bad(
                    *level,
                    "modules",
                    format!("{name} is not loaded, so {so}"),
                    format!("sudo modprobe {name}"),
                )
            })
            .collect();
        if findings.is_empty() {
            let names: Vec<_> = needs.iter().map(|need| need.0).collect();
            findings.push(Finding::ok("modules", format!("{} are loaded", names.join(", "))));
            if !has_adapter {
                let detail = "the drivers are loaded, but offer this process no RDMA device";
                findings.push(Finding::bad(
                    Fail,
                    "adapter",
                    detail,
                    "sudo dmesg | grep mlx5; rdma system show",
                ));
            }
        }
        findings
    }

    pub fn locked_memory(&self, is_needed: bool) -> Finding {
        let capabilities =
            self.field("proc/self/status", "CapEff:").and_then(|hex| u64::from_str_radix(&hex, 16).ok());
        // A capability within a user namespace does not lift the limit.
        let is_real = self.read("proc/self/uid_map").is_none_or(|map| map.ends_with("4294967295"));
        if is_real && capabilities.is_some_and(|set| set & 1 << CAP_IPC_LOCK != 0) {
            return Finding::ok("memlock", "this process may lock any amount of memory (CAP_IPC_LOCK)");
        }
        let limit = self.field("proc/self/limits", "Max locked memory").and_then(|limit| limit.parse().ok());
        let Some(limit) = limit else { return Finding::ok("memlock", "locked memory is unlimited") };
        let detail = format!("registered memory and rings are limited to {}", units::size(limit));
        let fix = "printf '* - memlock unlimited\\n' | sudo tee /etc/security/limits.d/rdma.conf  # then log in \
                   again; for a container, --ulimit memlock=-1";
        match limit {
            AMPLE_LOCKED_BYTES.. => Finding::ok("memlock", detail),
            _ if !is_needed => {
                Finding::ok("memlock", format!("the limit is {}, and soft0 needs none", units::size(limit)))
            }
            LEAST_LOCKED_BYTES.. => Finding::bad(Warn, "memlock", detail, fix),
            _ => Finding::bad(Fail, "memlock", detail, fix),
        }
    }

    pub fn huge_pages(&self) -> Finding {
        let number =
            |key| self.field("proc/meminfo", key).and_then(|text| text.parse::<u64>().ok()).unwrap_or(0);
        match (number("HugePages_Free:"), number("HugePages_Total:")) {
            (0, total) => Finding::bad(
                Note,
                "huge-pages",
                "no huge page is free; large regions in them spare the adapter's address translation",
                format!("sudo sysctl vm.nr_hugepages={}", total + 256),
            ),
            (free, _) => Finding::ok(
                "huge-pages",
                format!("{free} pages of {} are free", units::size(number("Hugepagesize:") << 10)),
            ),
        }
    }

    pub fn governor(&self) -> Finding {
        let policies = self.list("sys/devices/system/cpu/cpufreq");
        let governors: Vec<_> =
            policies.iter().filter_map(|policy| self.read(policy.join("scaling_governor"))).collect();
        match governors.iter().find(|&governor| governor != "performance") {
            None if governors.is_empty() => {
                Finding::ok("governor", "this kernel does not scale the CPUs' frequency")
            }
            None => Finding::ok("governor", "every CPU runs under `performance`"),
            Some(governor) => Finding::bad(
                Warn,
                "governor",
                format!("CPUs run under `{governor}`, so latency varies with their frequency"),
                "echo performance | sudo tee /sys/devices/system/cpu/cpufreq/policy*/scaling_governor",
            ),
        }
    }

    /// Whether this process stays on the adapter's NUMA node.
    pub fn placement(&self, device: &str, node: Option<u32>) -> Finding {
        let near = node.and_then(|node| self.read(format!("sys/devices/system/node/node{node}/cpulist")));
        let allowed = self.field("proc/self/status", "Cpus_allowed_list:");
        let (Some(node), Some(near), Some(allowed)) = (node, near, allowed) else {
            return Finding::ok("numa", format!("{device} is tied to no NUMA node"));
        };
        let near_cpus = cpu_list(&near);
        if cpu_list(&allowed).iter().all(|cpu| near_cpus.contains(cpu)) {
            return Finding::ok("numa", format!("this process runs on node {node}, beside {device}"));
        }
        let detail =
            format!("{device} is on node {node} (CPUs {near}), but this process may run on CPUs {allowed}");
        Finding::bad(Warn, "numa", detail, format!("numactl --cpunodebind={node} --membind={node} PROGRAM"))
    }
}

/// Reads `0-3,8`.
fn cpu_list(text: &str) -> Vec<u16> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
    };
    text.split(',').filter_map(range).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::super::Level;
    use super::*;

    /// Runs `check` on a host that has just these files.
    fn on_host<T>(files: &[(&str, &str)], check: impl FnOnce(&Host) -> T) -> T {
        let name = format!("bareverbs-doctor-{}-{:?}", std::process::id(), std::thread::current().id());
        let root = std::env::temp_dir().join(name);
        fs::create_dir_all(&root).unwrap();
        for (path, text) in files {
            fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            fs::write(root.join(path), text).unwrap();
        }
        let found = check(&Host::at(&root));
        fs::remove_dir_all(root).unwrap();
        found
    }

    fn verdict(finding: &Finding) -> (Level, &str) {
        (finding.level, finding.fix.as_deref().unwrap_or_default())
    }

    #[test]
    fn a_card_without_its_modules_fails_with_modprobe() {
        let card = [
            ("sys/bus/pci/devices/0000:03:00.0/vendor", "0x15b3\n"),
            ("sys/bus/pci/devices/0000:03:00.0/class", "0x020700\n"),
            ("sys/module/mlx5_core/refcnt", "0"),
            ("sys/class/infiniband_verbs/abi_version", "6"),
        ];
        let findings = on_host(&card, |host| host.modules(false));
        let verdicts: Vec<_> = findings.iter().map(verdict).collect();
        assert_eq!(verdicts, [(Fail, "sudo modprobe mlx5_ib"), (Warn, "sudo modprobe rdma_ucm")]);
        assert_eq!(on_host(&[], |host| host.modules(false))[0].level, Note);
    }

    #[test]
    fn the_locked_memory_limit_is_judged_by_its_size() {
        let level = |limit: &str, capabilities: &str, is_needed| {
            let limits = format!("Max locked memory   {limit}   {limit}   bytes\n");
            let files = [("proc/self/limits", &*limits), ("proc/self/status", capabilities)];
            on_host(&files, |host| host.locked_memory(is_needed).level)
        };
        assert_eq!(level("65536", "CapEff:\t0000", true), Fail);
        assert_eq!(level("8388608", "CapEff:\t0000", true), Warn);
        assert_eq!(level("unlimited", "CapEff:\t0000", true), Level::Ok);
        assert_eq!(level("65536", "CapEff:\t4000", true), Level::Ok);
        assert_eq!(level("65536", "CapEff:\t0000", false), Level::Ok);
    }

    #[test]
    fn what_costs_speed_is_found() {
        let files = [
            ("proc/sys/kernel/osrelease", "5.15.0-91-generic\n"),
            ("proc/meminfo", "HugePages_Total:  4\nHugePages_Free:   0\nHugepagesize:  2048 kB\n"),
            ("proc/self/status", "Cpus_allowed_list:\t0-2,8\n"),
            ("sys/devices/system/node/node0/cpulist", "0-3,8-11\n"),
            ("sys/devices/system/node/node1/cpulist", "4-7\n"),
            ("sys/devices/system/cpu/cpufreq/policy0/scaling_governor", "performance\n"),
            ("sys/devices/system/cpu/cpufreq/policy1/scaling_governor", "powersave\n"),
        ];
        on_host(&files, |host| {
            assert_eq!(host.kernel().level, Warn);
            assert_eq!(verdict(&host.huge_pages()), (Note, "sudo sysctl vm.nr_hugepages=260"));
            assert!(host.governor().detail.contains("powersave"));
            assert_eq!(host.placement("mlx5_0", Some(0)).level, Level::Ok);
            let far = host.placement("mlx5_0", Some(1));
            assert_eq!(verdict(&far), (Warn, "numactl --cpunodebind=1 --membind=1 PROGRAM"));
        });
    }
}
