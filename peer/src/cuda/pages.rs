//! The host pages that GPUs can reach.
//!
//! The driver registers a page once for the whole process, while doorbell records and registers share theirs. So
//! pages are counted here, and unregistered when their last user goes: before they can be unmapped.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::num::NonZeroU64;
use std::ptr;
use std::sync::{Arc, Mutex};

use bareverbs::uverbs::page_size;
use bareverbs::{Error, Result};

use super::driver::{Context, status};
use crate::{invalid, lock};

const PORTABLE: u32 = 1;
const DEVICE_MAP: u32 = 2;
const IO_MEMORY: u32 = 4;

struct Run {
    end: usize,
    users: usize,
    /// The context that registered it, or `None` if the application had.
    registrar: Option<Arc<Context>>,
}

/// By first address. No two overlap.
static RUNS: Mutex<BTreeMap<usize, Run>> = Mutex::new(BTreeMap::new());

fn pointer(address: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address)
}

/// Makes a range reachable, and returns its device pointer.
///
/// # Safety
/// Its pages stay mapped until [`unpin`].
pub(super) unsafe fn pin(
    context: &Arc<Context>,
    address: usize,
    len: usize,
    is_io: bool,
) -> Result<NonZeroU64> {
    let _current = context.enter()?;
    let (start, end) =
        (address - address % page_size(), (address + len.max(1)).next_multiple_of(page_size()));
    let mut runs = lock(&RUNS);
    match runs.range_mut(..end).next_back().filter(|(_, run)| run.end > start) {
        Some((&first, run)) if first <= start && end <= run.end => run.users += 1,
        Some(_) => return Err(invalid("some of its pages are mapped already; map the whole buffer first")),
        None => {
            let flags = PORTABLE | DEVICE_MAP | if is_io { IO_MEMORY } else { 0 };
            // SAFETY: passed on to the caller.
            let status = unsafe { (context.driver.register_host)(pointer(start), end - start, flags) };
            if status != status::ALREADY_REGISTERED {
                context.driver.check("register its pages", status).map_err(|error| advise(error, is_io))?;
            }
            let registrar = (status == status::SUCCESS).then(|| Arc::clone(context));
            runs.insert(start, Run { end, users: 1, registrar });
        }
    }
    drop(runs);
    let mut device_pointer = 0;
    // SAFETY: the result goes to a local.
    let status = unsafe { (context.driver.device_pointer)(&mut device_pointer, pointer(address), 0) };
    (context.driver.check("get its device pointer", status))
        .and_then(|()| NonZeroU64::new(device_pointer).ok_or_else(|| invalid("its device pointer is null")))
        .inspect_err(|_| unpin(address))
}

fn advise(error: Error, is_io: bool) -> Error {
    let advice = "mapping an adapter's doorbell needs root, or the nvidia module's option \
                  NVreg_RegistryDwords=\"PeerMappingOverride=1;\"";
    if is_io { Error::new(error.kind(), format_args!("{error}; {advice}")) } else { error }
}

/// Undoes one [`pin`] of `address`.
pub(super) fn unpin(address: usize) {
    let mut runs = lock(&RUNS);
    let Some((&start, run)) = runs.range_mut(..=address).next_back() else { return };
    run.users -= 1;
    if run.users == 0
        && let Some(Run { registrar: Some(context), .. }) = runs.remove(&start)
    {
        // A context that refuses this has died, and has let go of its pages.
        // SAFETY: the run was registered at that address, and has no user left.
        let _ =
            context.call("unregister pages", |driver| unsafe { (driver.unregister_host)(pointer(start)) });
    }
}
