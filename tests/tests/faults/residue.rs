//! What a process holds, measured exactly enough that one leaked allocation shows.

use std::alloc::{GlobalAlloc, Layout, System};
use std::process::Command;
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs, thread};

static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.fetch_add(layout.size(), Ordering::Relaxed);
        // SAFETY: passed on to the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Ordering::Relaxed);
        // SAFETY: passed on to the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[derive(Debug, PartialEq, Eq)]
pub struct Holdings {
    heap_bytes: usize,
    descriptors: usize,
    /// Bytes, since the kernel merges neighbouring mappings.
    mapped_bytes: usize,
}

impl Holdings {
    pub fn now() -> Self {
        // The list of a closed arena's vacant places stays until the next arena is made.
        drop(bareverbs::Device::open("soft0").unwrap());
        let heap_bytes = HEAP_BYTES.load(Ordering::Relaxed);
        let size = |line: &str| {
            let mut bounds = line.split(['-', ' ']).map(|bound| usize::from_str_radix(bound, 16).unwrap());
            let start = bounds.next().unwrap();
            bounds.next().unwrap() - start
        };
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let mapped_bytes = match env::var_os("BAREVERBS_TEST_IS_SANITIZED") {
            // The sanitizer's allocator keeps mapping more, since it holds freed memory back.
            Some(_) => 0,
            None => maps.lines().filter(|line| !line.ends_with(']')).map(size).sum(),
        };
        Self { heap_bytes, descriptors: fs::read_dir("/proc/self/fd").unwrap().count(), mapped_bytes }
    }
}

/// Runs the calling test again in a process of its own, in which `malloc` maps nothing but its heap. Returns
/// whether this is that process.
pub fn is_alone() -> bool {
    const MARK: &str = "BAREVERBS_TEST_IS_ALONE";
    if env::var_os(MARK).is_some() {
        fill_stack_cache();
        return true;
    }
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap(), "--nocapture", "--test-threads=1"])
        .envs([(MARK, "1"), ("MALLOC_ARENA_MAX", "1"), ("MALLOC_MMAP_MAX_", "0")])
        .output()
        .unwrap();
    let (report, log) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && report.contains("1 passed"), "{report}\n{log}");
    print!("{log}");
    false
}

/// The C library keeps the stacks of threads that have ended, so later threads map none.
fn fill_stack_cache() {
    const THREADS: usize = 8;
    static ALL_STARTED: Barrier = Barrier::new(THREADS);
    let threads: Vec<_> = (0..THREADS).map(|_| thread::spawn(|| ALL_STARTED.wait())).collect();
    for thread in threads {
        thread.join().unwrap();
    }
}
