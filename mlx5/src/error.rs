//! The crate's error.

/// The result of setting something up.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a context or a queue could not be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The kernel refused.
    #[error(transparent)]
    Kernel(#[from] bareverbs_uverbs::Error),
    /// The kernel refused a queue, for which it had to pin memory.
    #[error("{cause}")]
    Ring {
        /// The size of the ring.
        bytes: usize,
        /// The kernel's answer.
        cause: bareverbs_uverbs::Error,
    },
    /// A size is beyond the device.
    #[error("{what} is {asked}, but the device allows at most {limit}")]
    Limit {
        /// Which size.
        what: &'static str,
        /// Its value.
        asked: u64,
        /// The device's maximum.
        limit: u64,
    },
    /// The kernel or the adapter lacks what this provider needs.
    #[error("{0}")]
    Unsupported(&'static str),
}

impl Error {
    pub(crate) fn check_limit(what: &'static str, asked: u64, limit: impl Into<u64>) -> Result<()> {
        let limit = limit.into();
        if asked > limit { Err(Self::Limit { what, asked, limit }) } else { Ok(()) }
    }
}
