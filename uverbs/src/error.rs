//! The crate's error.

use std::borrow::Cow;
use std::io;

/// The result of a request to the kernel.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A request that the kernel, or the device standing in for it, refused.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {cause}")]
pub struct Error {
    action: Cow<'static, str>,
    cause: io::Error,
}

#[derive(Debug, thiserror::Error)]
#[error("the device has been removed")]
pub(crate) struct Removed;

impl Error {
    /// Records that `action`, a phrase that can follow "cannot", failed.
    #[doc(hidden)]
    pub fn new(action: impl Into<Cow<'static, str>>, cause: impl Into<io::Error>) -> Self {
        Self { action: action.into(), cause: cause.into() }
    }

    /// Records that `action` failed because the device is gone.
    pub(crate) fn removal(action: &'static str) -> Self {
        Self::new(action, io::Error::other(Removed))
    }

    /// Whether the cause is that the device has been removed.
    pub fn is_removal(&self) -> bool {
        self.cause.get_ref().is_some_and(|cause| cause.is::<Removed>())
    }

    /// The operating system's error.
    pub fn cause(&self) -> &io::Error {
        &self.cause
    }

    /// The `errno` value, if there is one.
    pub fn errno(&self) -> Option<i32> {
        self.cause.raw_os_error()
    }
}
