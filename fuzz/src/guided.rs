//! Handing a harness to libFuzzer, which only `fuzz/run` links.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};
use std::path::Path;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{env, fs, panic, process, slice, thread};

use crate::Target;

/// An input that takes longer than this counts as a hang.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) type Harness<'a> = &'a mut dyn FnMut(&[u8]) -> bool;
type Callback = unsafe extern "C" fn(*const u8, usize) -> c_int;
type Driver = unsafe extern "C" fn(*mut c_int, *mut *mut *const c_char, Callback) -> c_int;

#[cfg(fuzzing)]
unsafe extern "C" {
    fn LLVMFuzzerRunDriver(count: *mut c_int, arguments: *mut *mut *const c_char, each: Callback) -> c_int;
}
#[cfg(fuzzing)]
const DRIVER: Option<Driver> = Some(LLVMFuzzerRunDriver);
#[cfg(not(fuzzing))]
const DRIVER: Option<Driver> = None;

static EXECUTIONS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The [`Harness`] of the call to [`run`] that is under way.
    static HARNESS: Cell<NonNull<()>> = const { Cell::new(NonNull::dangling()) };
}

/// Fuzzes until the time is up or something is found, and ends the process.
pub(crate) fn run(target: &Target, folder: &Path, mut harness: Harness<'_>) {
    let Some(driver) = DRIVER else { panic!("this build has no libFuzzer; use fuzz/run") };
    let corpus = folder.join("corpus");
    fs::create_dir_all(&corpus).unwrap();
    for (index, seed) in target.seeds.iter().enumerate() {
        fs::write(corpus.join(format!("seed-{index}")), seed).unwrap();
    }
    let ours = [
        "fuzz".to_owned(),
        format!("-max_len={}", target.max_len),
        format!("-artifact_prefix={}/", folder.display()),
        corpus.display().to_string(),
    ];
    let theirs = env::var("BAREVERBS_FUZZ_FLAGS").unwrap_or_default();
    let flags = ours.iter().map(String::as_str).chain(theirs.split_whitespace());
    let flags: Vec<_> = flags.map(|flag| CString::new(flag).unwrap()).collect();
    let mut pointers: Vec<_> = flags.iter().map(|flag| flag.as_ptr()).chain([std::ptr::null()]).collect();

    // libFuzzer saves the input when the process aborts. So a panic on any thread, even one that is caught, must.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort();
    }));
    thread::spawn(abort_at_a_hang);
    HARNESS.set(NonNull::from(&mut harness).cast());
    // SAFETY: the arguments are C strings in a list that ends in null, and they and the harness outlive the call.
    unsafe { driver(&mut (flags.len() as c_int), &mut pointers.as_mut_ptr(), execute) };
}

/// # Safety
/// `data` is valid for `len` bytes, and [`run`] is under way on this thread.
unsafe extern "C" fn execute(data: *const u8, len: usize) -> c_int {
    // SAFETY: the caller vouches for both, and libFuzzer passes no null pointer, even for no bytes.
    let (input, harness) =
        unsafe { (slice::from_raw_parts(data, len), HARNESS.get().cast::<Harness<'_>>().as_mut()) };
    harness(input);
    EXECUTIONS.fetch_add(1, Ordering::Relaxed);
    0
}

/// libFuzzer's own timer serves only the main thread, on which no test runs.
fn abort_at_a_hang() {
    loop {
        let before = EXECUTIONS.load(Ordering::Relaxed);
        thread::sleep(PATIENCE);
        assert!(EXECUTIONS.load(Ordering::Relaxed) != before, "an input has run for {PATIENCE:?}");
    }
}
