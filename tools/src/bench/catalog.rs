//! The list of tests. A new one is a [`Test`] in a file of its own, and a line in [`TESTS`].

use std::ops::RangeInclusive;

use anyhow::{Result, anyhow};

use super::meter::Measurement;
use super::side::Side;
use super::verbs;

pub static TESTS: &[&Test] = &[
    &verbs::WRITE_LAT,
    &verbs::WRITE_BW,
    &verbs::SEND_LAT,
    &verbs::SEND_BW,
    &verbs::READ_LAT,
    &verbs::READ_BW,
    &verbs::ATOMIC_LAT,
    &verbs::ATOMIC_BW,
    &super::rpc::RPC_LAT,
    &super::rpc::RPC_BW,
    &super::rdmo::RDMO_APPEND,
    &super::rdmo::RDMO_SCATTER,
    &super::peer::PEER_LAT,
];

/// The options that `Local::qp_options` and `Plan::connect_options` apply.
pub const PATH_OPTIONS: &[&str] = &["mtu", "doorbell", "sl", "tclass", "flow-label", "qp-timeout"];

/// One benchmark. Its two functions run at the same time in two processes, once for each size and thread.
pub struct Test {
    pub name: &'static str,
    /// One line for `--help`, which the report repeats.
    pub about: &'static str,
    pub default_size: u64,
    pub sizes: RangeInclusive<u64>,
    /// The long options that it honours, beside size, count, duration, warm-up, threads and `--verify`, which
    /// every test must. Any other is refused by name.
    pub options: &'static [&'static [&'static str]],
    pub client: fn(&mut Side<'_>) -> Result<Measurement>,
    pub server: fn(&mut Side<'_>) -> Result<()>,
}

/// Finds a test by its name, or by that of its counterpart in perftest.
pub fn find(name: &str) -> Result<&'static Test> {
    let wanted = name.trim_start_matches("ib_").replace('_', "-");
    TESTS.iter().copied().find(|test| test.name == wanted).ok_or_else(|| {
        let names: Vec<_> = TESTS.iter().map(|test| test.name).collect();
        anyhow!("there is no test {name:?}; the tests are {}", names.join(", "))
    })
}

/// The list, for `--help`.
pub fn help() -> String {
    let lines = TESTS.iter().map(|test| format!("  {:<14}{}\n", test.name, test.about));
    format!("Tests:\n{}", lines.collect::<String>())
}
