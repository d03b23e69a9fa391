//! Trace files, printed and exported.

use bareverbs::mlx5::trace::Reader;
use bareverbs_fuzz::{Input, Script, Target, assert_printable, assert_printable_lines};
use serde_json::Value;

use super::{Arguments, Timeline, show};

// The first byte of an input.
const VERBOSE: u8 = 1;
const JSON: u8 = 2;
const PERFETTO: u8 = 4;
const FILTERED: u8 = 8;

const SAMPLE: &[u8] = include_bytes!("../../tests/samples/trace-1.bin");

/// Short traces: each run of four records in the sample.
fn seeds() -> Vec<Script> {
    let (start, mut rest) = SAMPLE.split_at(8);
    let lengths = Reader::new(SAMPLE).unwrap().map(|record| 24 + record.unwrap().bytes.len());
    let records: Vec<_> = lengths.map(|len| rest.split_off(..len).unwrap()).collect();
    let modes = [VERBOSE, PERFETTO, JSON | VERBOSE, PERFETTO, JSON].into_iter().cycle();
    let seed = |(run, mode): (&[&[u8]], u8)| Script::new().byte(mode).bytes(start).bytes(run.concat());
    records.windows(4).zip(modes).map(seed).collect()
}

#[test]
fn trace() {
    Target::new(seeds()).rounds(1000).run(|bytes| {
        let mut input = Input::new(bytes);
        let (mode, file) = (input.byte(), input.rest());
        let has = |flag| mode & flag != 0;
        let Ok(reader) = Reader::new(file) else { return false };
        let queue = if has(FILTERED) { vec![0x12] } else { Vec::new() };
        let arguments =
            Arguments { file: "file".into(), queue, process: None, verbose: has(VERBOSE), perfetto: None };
        let (mut out, mut exported) = (Vec::new(), Vec::new());
        let timeline = has(PERFETTO).then(|| Timeline::new(&mut exported).unwrap());
        let outcome = show(reader, &arguments, timeline, &mut out, has(JSON));
        assert_printable_lines(&out);
        if has(PERFETTO) {
            serde_json::from_slice::<Value>(&exported).expect("even a damaged trace gives a whole timeline");
        }
        outcome.inspect_err(|error| assert_printable(&format!("{error:#}"))).is_ok()
    });
}
