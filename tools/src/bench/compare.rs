//! `bareverbs bench compare`: two saved runs, side by side.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::record::{FORMAT, Record};
use crate::text::{self, printable};
use crate::units;

const MAX_FILE_BYTES: u64 = 16 << 20;

/// A figure on which two runs are compared.
struct Metric {
    key: &'static str,
    title: &'static str,
    of: fn(&Record) -> Option<f64>,
    show: fn(f64) -> String,
    /// What a greater and a smaller value are called.
    words: [&'static str; 2],
}

const SLOWER: [&str; 2] = ["slower", "faster"];
const METRICS: [Metric; 4] = [
    Metric {
        key: "p50_ns",
        title: "p50",
        of: |r| Some(r.latency.as_ref()?.p50_ns as f64),
        show: units::time,
        words: SLOWER,
    },
    Metric {
        key: "p99_ns",
        title: "p99",
        of: |r| Some(r.latency.as_ref()?.p99_ns as f64),
        show: units::time,
        words: SLOWER,
    },
    Metric {
        key: "msgs_per_s",
        title: "rate",
        of: |record| Some(record.throughput.filter(|_| record.size_bytes < 1024)?.msgs_per_s),
        show: units::rate,
        words: ["faster", "slower"],
    },
    Metric {
        key: "gbit_per_s",
        title: "bandwidth",
        of: |record| Some(record.throughput.filter(|_| record.size_bytes >= 1024)?.gbit_per_s),
        show: |gbit| format!("{} Gb/s", units::figure(gbit)),
        words: ["faster", "slower"],
    },
];

/// The records of one file, with those of the same test and size together, in the order of the first.
pub(super) fn load(input: impl Read) -> Result<Vec<Vec<Record>>> {
    let text = text::read(input, MAX_FILE_BYTES)?;
    // Fences and comments come along from a bug report. Their lines stay, so that an error has the right number.
    let is_remark = |line: &str| ["```", "#", "//"].iter().any(|mark| line.trim_start().starts_with(mark));
    let text: String =
        text.split_inclusive('\n').map(|line| if is_remark(line) { "\n" } else { line }).collect();
    let (mut groups, mut count) = (Vec::<Vec<Record>>::new(), 0);
    let mut places = HashMap::new();
    for value in serde_json::Deserializer::from_str(&text).into_iter() {
        // `jq -s` makes an array of the lines.
        let values = match value.context("it is not the output of `bareverbs bench --json`")? {
            Value::Array(values) => values,
            value => vec![value],
        };
        for value in values {
            count += 1;
            let record = read_record(value).with_context(|| format!("result {count}"))?;
            let place = *places.entry((record.test.clone(), record.size_bytes)).or_insert(groups.len());
            groups.resize_with(groups.len().max(place + 1), Vec::new);
            groups[place].push(record);
        }
    }
    ensure!(!groups.is_empty(), "it holds no results");
    Ok(groups)
}

fn read_record(value: Value) -> Result<Record> {
    let format = value.get("format").context("it is JSON, but not from `bareverbs bench --json`")?;
    ensure!(
        *format == FORMAT,
        "it has format {}, and this release reads format {FORMAT}",
        printable(&format.to_string())
    );
    for key in ["test", "size_bytes"] {
        ensure!(value.get(key).is_some(), "it lacks `{key}`");
    }
    let record: Record = serde_json::from_value(value)?;
    ensure!(
        record.latency.is_some() || record.throughput.is_some(),
        "a figure is missing, or is not a number"
    );
    Ok(record)
}

fn median(records: &[Record], metric: &Metric) -> Option<f64> {
    let mut values: Vec<f64> = records.iter().filter_map(metric.of).collect();
    values.sort_by(f64::total_cmp);
    Some(values.get(values.len() / 2)?.midpoint(values[(values.len() - 1) / 2]))
}

/// What was not the same in the two runs.
fn differences(a: &Record, b: &Record) -> Vec<String> {
    let facts = |record: &Record| {
        let mut facts = record.settings.clone();
        facts.extend([
            ("device".to_owned(), json!(record.device)),
            ("verified".to_owned(), json!(record.verified)),
        ]);
        Value::Object(facts)
    };
    let (a, b) = (facts(a), facts(b));
    let keys = [&a, &b].into_iter().filter_map(Value::as_object).flat_map(|facts| facts.keys());
    keys.filter(|&key| a[key] != b[key])
        .map(|key| format!("{key} is {} in A and {} in B", a[key], b[key]))
        .collect()
}

pub fn run(paths: [&Path; 2], as_json: bool) -> Result<()> {
    let open = |path| load(File::open(path)?);
    let [a, b] = paths.map(|path| open(path).with_context(|| path.display().to_string()));
    print(&mut io::stdout().lock(), paths, [&a?, &b?], as_json)
}

pub(super) fn print(
    out: &mut impl Write,
    paths: [&Path; 2],
    [a, b]: [&[Vec<Record>]; 2],
    as_json: bool,
) -> Result<()> {
    let in_b: HashMap<_, _> = b.iter().map(|group| ((&group[0].test, group[0].size_bytes), group)).collect();
    let pairs: Vec<_> =
        a.iter().filter_map(|ours| Some((ours, *in_b.get(&(&ours[0].test, ours[0].size_bytes))?))).collect();
    ensure!(!pairs.is_empty(), "the two files have no test and size in common");

    if !as_json {
        writeln!(out, "A is {}, and B is {}\n", paths[0].display(), paths[1].display())?;
        writeln!(out, "  {:<12} {:>9}  {:<9} {:>12} {:>12} {:>7}", "test", "size", "", "A", "B", "B/A")?;
    }
    let mut notes = BTreeSet::new();
    for &(ours, theirs) in &pairs {
        let (test, size) = (printable(&ours[0].test), ours[0].size_bytes);
        notes.extend(differences(&ours[0], &theirs[0]));
        for metric in &METRICS {
            let (Some(a), Some(b)) = (median(ours, metric), median(theirs, metric)) else { continue };
            if as_json {
                let row = json!({"test": test, "size_bytes": size, "metric": metric.key, "a": a, "b": b, "ratio": b / a});
                writeln!(out, "{row}")?;
                continue;
            }
            let verdict = if (0.95..=1.05).contains(&(b / a)) || a == b {
                ""
            } else {
                metric.words[usize::from(b < a)]
            };
            let (size, title, shown) = (units::size(size), metric.title, [a, b].map(metric.show));
            let row = format!(
                "  {test:<12} {size:>9}  {title:<9} {:>12} {:>12} {:>7.2}  {verdict}",
                shown[0],
                shown[1],
                b / a
            );
            writeln!(out, "{}", row.trim_end())?;
        }
    }
    for (name, groups) in [("A", a), ("B", b)] {
        if groups.len() > pairs.len() {
            notes.insert(format!(
                "{} of the results in {name} have no counterpart",
                groups.len() - pairs.len()
            ));
        }
        if groups.iter().any(|group| group.len() > 1) {
            notes.insert(format!("{name} repeats a test, and the median is shown"));
        }
    }
    if !as_json && !notes.is_empty() {
        writeln!(out)?;
        notes.iter().try_for_each(|note| writeln!(out, "note: {}", printable(note)))?;
    }
    Ok(())
}
