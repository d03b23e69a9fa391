//! Which edges of the program a corpus reaches. `fuzz/run` sorts them by source file.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use crate::guided::Harness;

/// The compiler's tables, with an entry for each edge.
struct Tables {
    counters: *mut u8,
    /// An address and a word of flags.
    places: *const [usize; 2],
    len: usize,
    /// Where the program is loaded.
    base: usize,
}

#[cfg(fuzzing)]
fn tables() -> Option<Tables> {
    // The linker defines these.
    unsafe extern "C" {
        static mut __start___sancov_cntrs: u8;
        static __stop___sancov_cntrs: u8;
        static __start___sancov_pcs: [usize; 2];
        static __ehdr_start: u8;
    }
    let counters = &raw mut __start___sancov_cntrs;
    let len = (&raw const __stop___sancov_cntrs).addr() - counters.addr();
    Some(Tables {
        counters,
        places: &raw const __start___sancov_pcs,
        len,
        base: (&raw const __ehdr_start).addr(),
    })
}

#[cfg(not(fuzzing))]
fn tables() -> Option<Tables> {
    None
}

/// Replays the corpus, and writes a line for each edge: its address in the file, and 1 if it was reached.
pub(crate) fn measure(folder: &Path, harness: Harness<'_>) {
    let Tables { counters, places, len, base } = tables().expect("this build has no counters; use fuzz/run");
    for file in fs::read_dir(folder.join("corpus")).unwrap() {
        harness(&fs::read(file.unwrap().path()).unwrap());
    }
    let mut lines = String::new();
    for edge in 0..len {
        // SAFETY: both tables have `len` entries.
        let (count, [address, _]) = unsafe { (counters.add(edge).read_volatile(), places.add(edge).read()) };
        // A counter wraps, so one edge in some hundreds is missed: the figure errs on the low side.
        writeln!(lines, "{:#x} {}", address.wrapping_sub(base), count.min(1)).unwrap();
    }
    fs::write(folder.join("edges"), lines).unwrap();
}
