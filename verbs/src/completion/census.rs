//! Where each queue pair's last entry lies, so that dropping thousands reads the ring once and not once for each.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use bareverbs_mlx5::CqIndex;

use crate::provider::CqObject;
use crate::work::Lease;

/// An index comes round again after 2^32 entries, which no device writes in this time.
const LIFETIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Census {
    /// When it was begun, and the first entry that it has not seen.
    extent: Option<(Instant, CqIndex)>,
    /// By user index. The poller may have passed them since.
    last_entries: HashMap<u32, CqIndex>,
}

impl Census {
    /// The last unconsumed entry of a queue pair that has been stopped.
    ///
    /// # Safety
    /// No thread purges the queue meanwhile, and none has since this census was made.
    pub(super) unsafe fn last_entry(&mut self, object: &CqObject, lease: &Lease) -> Option<CqIndex> {
        let CqObject::Mlx5(cq) = object else {
            // SAFETY: passed on to the caller.
            return unsafe { object.last_entry(|cqe| lease.owns(cqe)) };
        };
        let extent = self.extent.filter(|&(begun, end)| begun.elapsed() < LIFETIME && cq.is_unconsumed(end));
        if extent.is_none() {
            self.last_entries = HashMap::new();
        }
        let begun = extent.map_or_else(Instant::now, |(begun, _)| begun);
        let note = |index, cqe: &bareverbs_mlx5::cqe::Cqe| {
            self.last_entries.insert(cqe.user_index(), index);
        };
        // SAFETY: passed on to the caller.
        self.extent = Some((begun, unsafe { cq.visit_entries(extent.map(|(_, end)| end), note) }));
        self.last_entries.get(&lease.index.into()).copied().filter(|&index| cq.is_unconsumed(index))
    }
}
