//! Runs one harness in two ways.
//!
//! A harness is an ordinary test, in a module named `fuzz` beside the parser, that ends in [`Target::run`]. Under
//! `cargo test` it gets its seeds and a fixed sequence of mutations of them. Under `fuzz/run`, libFuzzer takes
//! over. `BAREVERBS_FUZZ_INPUT=FILE cargo test NAME` replays one input.

mod edges;
mod guided;
mod input;
mod mutator;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::{env, fs};

pub use input::{Input, Script};
use mutator::Mutator;

/// Where a harness's inputs come from.
pub struct Target {
    seeds: Vec<Vec<u8>>,
    max_len: usize,
    rounds: usize,
}

impl Target {
    /// Starts from these inputs, which should be valid ones.
    pub fn new(seeds: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> Self {
        let seeds: Vec<Vec<u8>> = seeds.into_iter().map(Into::into).collect();
        let longest = seeds.iter().map(Vec::len).max().expect("a target needs a seed");
        Self { seeds, max_len: (2 * longest).max(1024), rounds: 3000 }
    }

    /// How many mutations `cargo test` tries. They should take well under a second.
    #[must_use]
    pub fn rounds(self, rounds: usize) -> Self {
        Self { rounds, ..self }
    }

    /// Feeds `harness`, which panics at a finding, and returns whether the parser has accepted the input.
    ///
    /// Every seed must be accepted, so a harness that a change of format has left behind fails.
    pub fn run(self, mut harness: impl FnMut(&[u8]) -> bool) {
        if let Some(path) = env::var_os("BAREVERBS_FUZZ_INPUT") {
            println!("accepted: {}", harness(&fs::read(path).expect("BAREVERBS_FUZZ_INPUT names a file")));
            return;
        }
        for (index, seed) in self.seeds.iter().enumerate() {
            assert!(attempt(&mut harness, seed), "seed {index} is refused: b\"{}\"", seed.escape_ascii());
        }
        match env::var_os("BAREVERBS_FUZZ_FOLDER") {
            Some(folder) if env::var_os("BAREVERBS_FUZZ_EDGES").is_some() => {
                edges::measure(folder.as_ref(), &mut harness);
            }
            Some(folder) => guided::run(&self, folder.as_ref(), &mut harness),
            None => {
                let mutations = Mutator::new(&self.seeds, self.max_len).take(self.rounds);
                let refused = mutations.filter(|input| !attempt(&mut harness, input)).count();
                assert!((1..self.rounds).contains(&refused), "{refused} of {} are refused", self.rounds);
            }
        }
    }
}

/// Prints the input if the harness panics.
fn attempt(harness: &mut impl FnMut(&[u8]) -> bool, input: &[u8]) -> bool {
    catch_unwind(AssertUnwindSafe(|| harness(input))).unwrap_or_else(|panic| {
        eprintln!("the input was b\"{}\"", input.escape_ascii());
        resume_unwind(panic)
    })
}

/// Text that moves the cursor, retitles the window, forges a line of a log, and reverses what follows.
pub const HOSTILE_TEXT: &str = "a\x1b[2J\x1b]0;owned\x07\r\nerror: forged\u{9b}1m\u{202e}z";

/// Panics unless `text` is one line that a terminal shows as it is.
#[track_caller]
pub fn assert_printable(text: &str) {
    let is_harmful = |c: char| {
        // Beside the controls: marks and overrides of direction, and the separators of lines and paragraphs.
        c.is_control()
            || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    assert!(!text.contains(is_harmful), "{text:?} is not fit for a terminal");
}

/// As [`assert_printable`], for each line of a program's output.
#[track_caller]
pub fn assert_printable_lines(output: &[u8]) {
    str::from_utf8(output).expect("output is UTF-8").split('\n').for_each(assert_printable);
}
