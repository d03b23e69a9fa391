//! The counters that the kernel keeps for a port.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Sub;
use std::path::Path;

use crate::{Device, ErrorKind, Result};

/// The folders of a port that hold counters: those of the InfiniBand architecture, and the driver's own.
const GROUPS: [&str; 2] = ["counters", "hw_counters"];
/// Not a counter, but how many milliseconds the kernel caches the driver's for.
const CACHE_SETTING: &str = "lifespan";

/// A port's counters at one moment, or the change from one moment to another.
///
/// They are named as in sysfs and perftest, such as `counters/port_xmit_data` (which counts in units of four
/// bytes) and `hw_counters/out_of_buffer`. They cover every process that uses the port, and the kernel
/// refreshes the second group only every few milliseconds.
///
/// ```no_run
/// let device = bareverbs::Device::open_default()?;
/// let before = device.counters(1)?;
/// // Move some data.
/// let change = &device.counters(1)? - &before;
/// println!("{:?} messages found no receive", change.get("out_of_buffer"));
/// # Ok::<(), bareverbs::Error>(())
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Counters(BTreeMap<String, u64>);

impl Device {
    /// Reads the counters of a port. A device inside this process, such as `soft0`, has none.
    pub fn counters(&self, port: u8) -> Result<Counters> {
        self.port(port)?;
        if self.info().node().is_none() {
            return Err(
                self.error(ErrorKind::Unsupported, "the kernel keeps no counters for a device in a process")
            );
        }
        let folder = Path::new("/sys/class/infiniband").join(self.name()).join(format!("ports/{port}"));
        let counters = Counters::read(&folder);
        if counters.0.is_empty() {
            return Err(self.error(ErrorKind::NotFound, format_args!("{} has no counters", folder.display())));
        }
        Ok(counters)
    }
}

impl Counters {
    /// A driver leaves out a group that it lacks, and fails to read a counter that the adapter lacks.
    fn read(port: &Path) -> Self {
        let group = |group: &'static str| {
            fs::read_dir(port.join(group)).into_iter().flatten().filter_map(move |entry| {
                let entry = entry.ok()?;
                let name = entry.file_name().into_string().ok().filter(|name| name != CACHE_SETTING)?;
                Some((format!("{group}/{name}"), fs::read_to_string(entry.path()).ok()?.trim().parse().ok()?))
            })
        };
        Self(GROUPS.into_iter().flat_map(group).collect())
    }

    /// The counter with this name, in which the group may be left out.
    pub fn get(&self, name: &str) -> Option<u64> {
        let in_a_group = || GROUPS.iter().find_map(|group| self.0.get(&format!("{group}/{name}")));
        self.0.get(name).or_else(in_a_group).copied()
    }

    /// Every counter's name and value, in the order of the names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(name, &value)| (name.as_str(), value))
    }
}

/// The change since an earlier reading, of the counters that both have. One that has fallen was reset or has
/// wrapped, and counts from 0: the least that it can have moved.
impl Sub for &Counters {
    type Output = Counters;

    fn sub(self, earlier: Self) -> Counters {
        let change = |(name, &now): (&String, &u64)| {
            Some((name.clone(), now.checked_sub(*earlier.0.get(name)?).unwrap_or(now)))
        };
        Counters(self.0.iter().filter_map(change).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_are_read_by_name_and_subtracted() {
        let port = std::env::temp_dir().join(format!("bareverbs-counters-{}", std::process::id()));
        let reading = |files: &[(&str, &str)]| {
            GROUPS.iter().for_each(|group| fs::create_dir_all(port.join(group)).unwrap());
            files.iter().for_each(|(name, text)| fs::write(port.join(name), text).unwrap());
            Counters::read(&port)
        };
        let before = reading(&[
            ("counters/port_xmit_data", "100\n"),
            ("counters/symbol_error", "N/A (no PMA)\n"),
            ("hw_counters/out_of_buffer", "4294967290\n"),
            ("hw_counters/lifespan", "10\n"),
        ]);
        let after = reading(&[("counters/port_xmit_data", "350\n"), ("hw_counters/out_of_buffer", "3\n")]);
        fs::remove_dir_all(&port).unwrap();

        let change = &after - &before;
        let expected = [("counters/port_xmit_data", 250), ("hw_counters/out_of_buffer", 3)];
        assert_eq!(change.iter().collect::<Vec<_>>(), expected);
        assert_eq!((change.get("port_xmit_data"), change.get("lifespan")), (Some(250), None));
    }
}
