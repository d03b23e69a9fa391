//! The list of cases that a device is known to skip, so that no new skip goes unseen.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};

use super::{Verdict, is_known_prefix};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Names and prefixes of cases, one a line. `#` begins a comment.
pub struct PinnedSkips(Vec<String>);

impl PinnedSkips {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            let mut text = String::new();
            let len = File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)?;
            ensure!(len as u64 <= MAX_FILE_BYTES, "it is longer than {MAX_FILE_BYTES} bytes");
            Self::parse(&text, is_known_prefix)
        };
        read().with_context(|| format!("cannot read the skips in {}", path.display()))
    }

    fn parse(text: &str, is_known: fn(&str) -> bool) -> anyhow::Result<Self> {
        let mut prefixes = Vec::new();
        for (line, number) in text.lines().zip(1..) {
            let prefix = line.split('#').next().unwrap_or_default().trim();
            if !prefix.is_empty() {
                ensure!(is_known(prefix), "line {number}: no case begins with {prefix:?}");
                prefixes.push(prefix.to_owned());
            }
        }
        Ok(Self(prefixes))
    }

    /// Turns a verdict that disagrees with the list into a failure.
    pub fn judge(&self, name: &str, verdict: Verdict) -> Verdict {
        match (verdict, self.0.iter().any(|prefix| name.starts_with(prefix))) {
            (Verdict::Pass, true) => Verdict::Fail("it passes, but is listed as skipped".to_owned()),
            (Verdict::Skip(reason), false) => {
                Verdict::Fail(format!("it is skipped, but not listed: {reason}"))
            }
            (verdict, _) => verdict,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_list_binds_in_both_directions() {
        let pinned = PinnedSkips::parse("# none\n\nrc/send  # a prefix\n", |_| true).unwrap();
        let skip = || Verdict::Skip("why".into());
        assert_eq!(pinned.judge("rc/send-sizes", skip()), skip());
        assert_eq!(pinned.judge("rc/read-sizes", Verdict::Pass), Verdict::Pass);
        assert!(matches!(pinned.judge("rc/send-sizes", Verdict::Pass), Verdict::Fail(_)));
        assert!(matches!(pinned.judge("rc/read-sizes", skip()), Verdict::Fail(_)));
    }
}
