//! Naming, running and reporting cases.

mod report;
mod skips;
mod worker;

use std::fmt;

use bareverbs::Device;

pub use self::report::Report;
pub use self::skips::PinnedSkips;
pub use self::worker::{Supervisor, serve};

/// One check of a device.
pub struct Case {
    /// The function's name.
    pub function: &'static str,
    pub run: fn(&Device) -> anyhow::Result<()>,
}

/// Every case, with its name: `area/function-name`.
pub fn all_cases() -> impl Iterator<Item = (String, &'static Case)> {
    super::AREAS.iter().flat_map(|(area, cases)| {
        cases.iter().map(move |case| (format!("{area}/{}", case.function.replace('_', "-")), case))
    })
}

/// Whether the name of any case begins so.
pub fn is_known_prefix(prefix: &str) -> bool {
    all_cases().any(|(name, _)| name.starts_with(prefix))
}

/// The error with which a case says that the device lacks what it is about.
#[derive(Debug)]
pub struct Lacks(pub String);

impl fmt::Display for Lacks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Lacks {}

/// How a case ended, and why.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    Fail(String),
    Skip(String),
}

impl Verdict {
    fn of(outcome: anyhow::Result<()>) -> Self {
        match outcome.map_err(anyhow::Error::downcast) {
            Ok(()) => Self::Pass,
            Err(Ok(Lacks(reason))) => Self::Skip(reason),
            Err(Err(error)) => Self::Fail(format!("{error:#}")),
        }
    }

    fn from_parts(result: &str, reason: String) -> Self {
        match result {
            "pass" => Self::Pass,
            "skip" => Self::Skip(reason),
            _ => Self::Fail(reason),
        }
    }

    fn parts(&self) -> (&'static str, Option<&str>) {
        match self {
            Self::Pass => ("pass", None),
            Self::Fail(reason) => ("fail", Some(reason)),
            Self::Skip(reason) => ("skip", Some(reason)),
        }
    }
}

// A unit test that named any case would have them all compiled a second time.
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_missing_capability_is_a_skip() {
        let lacks = anyhow::Error::new(Lacks("no atomics".into())).context("at 8 bytes");
        assert_eq!(Verdict::of(Err(lacks)), Verdict::Skip("no atomics".into()));
        let failure = anyhow::anyhow!("wrong byte").context("at 8 bytes");
        assert_eq!(Verdict::of(Err(failure)), Verdict::Fail("at 8 bytes: wrong byte".into()));
    }
}
