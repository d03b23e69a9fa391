//! Telling a forked child from its parent without a system call.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

/// How many forks lie between this process and the one that first asked.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process that made an object.
///
/// A child shares its parent's device file, so its destructors would destroy the parent's objects, and it
/// lacks the parent's doorbell pages. Every handle therefore remembers its process and is inert elsewhere.
/// This relies on `pthread_atfork`, which a bare `clone` system call bypasses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Process(u32);

impl Process {
    /// The calling process.
    pub fn current() -> Self {
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static REGISTER: Once = Once::new();
        REGISTER.call_once(|| {
            // SAFETY: the handler only changes an atomic, which is safe between fork and exec.
            let status = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
            assert_eq!(status, 0, "no memory for a fork handler");
        });
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether the caller is that process, and not a child of it.
    #[inline(always)]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}
