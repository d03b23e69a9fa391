//! Results as a table, printed a row at a time.

use std::io::{self, Write};

use serde_json::Value;

use super::record::{Latency, Record, Throughput};
use crate::units;

const BAR_WIDTH: f64 = 40.0;

/// A column that has nothing to say of a record shows nothing.
pub struct Column {
    title: &'static str,
    width: usize,
    cell: fn(&Record) -> Option<String>,
}

fn time(record: &Record, pick: fn(&Latency) -> u64) -> Option<String> {
    record.latency.as_ref().map(|latency| units::time(pick(latency) as f64))
}

fn speed(record: &Record, show: fn(Throughput) -> String) -> Option<String> {
    record.throughput.map(show)
}

macro_rules! columns {
    ($($name:ident $title:literal $width:literal $cell:expr;)*) => {
        $(const $name: Column = Column { title: $title, width: $width, cell: $cell };)*
    };
}

columns! {
    TEST "test" 10 |record| Some(format!("{:<10}", record.test));
    SIZE "size" 9 |record| Some(units::size(record.size_bytes));
    COUNT "messages" 11 |record| Some(units::count(record.iterations));
    MIN "min" 7 |record| time(record, |latency| latency.min_ns);
    MEAN "mean" 7 |record| time(record, |latency| latency.mean_ns as u64);
    P50 "p50" 7 |record| time(record, |latency| latency.p50_ns);
    P99 "p99" 7 |record| time(record, |latency| latency.p99_ns);
    P999 "p99.9" 7 |record| time(record, |latency| latency.p999_ns);
    P9999 "p99.99" 7 |record| time(record, |latency| latency.p9999_ns);
    MAX "max" 7 |record| time(record, |latency| latency.max_ns);
    RATE "rate" 9 |record| speed(record, |speed| units::rate(speed.msgs_per_s));
    BITS "bandwidth" 13 |record| speed(record, |speed| format!("{} Gb/s", units::figure(speed.gbit_per_s)));
    BYTES "" 12 |record| speed(record, |speed| match speed.gbit_per_s / 8.0 {
        giga @ 0.9995.. => format!("{} GB/s", units::figure(giga)),
        giga => format!("{} MB/s", units::figure(giga * 1e3)),
    });
    CPU "CPU/msg" 7 |record| (record.cpu_ns_per_msg > 0.0).then(|| units::time(record.cpu_ns_per_msg));
}

pub const TOUR: &[Column] = &[TEST, SIZE, P50, P99, P999, RATE, BITS];
pub const LATENCY: &[Column] = &[SIZE, COUNT, MIN, MEAN, P50, P99, P999, P9999, MAX, CPU];
pub const THROUGHPUT: &[Column] = &[SIZE, COUNT, RATE, BITS, BYTES, CPU];

fn line(out: &mut impl Write, columns: &[Column], text: impl Fn(&Column) -> String) -> io::Result<()> {
    let cells = columns.iter().map(|column| format!("  {:>1$}", text(column), column.width));
    writeln!(out, "{}", cells.collect::<String>().trim_end())
}

pub fn header(out: &mut impl Write, columns: &[Column]) -> io::Result<()> {
    line(out, columns, |column| match column.title {
        "test" => format!("{:<1$}", column.title, column.width),
        title => title.to_owned(),
    })
}

pub fn row(out: &mut impl Write, columns: &[Column], record: &Record) -> io::Result<()> {
    line(out, columns, |column| (column.cell)(record).unwrap_or_default())?;
    if let Some(baseline) = &record.baseline {
        let other = Record { latency: Some(baseline.latency.clone()), cpu_ns_per_msg: 0.0, ..record.clone() };
        line(out, columns, |column| match column.title {
            "size" => baseline.name.clone(),
            _ => (column.cell)(&other).unwrap_or_default(),
        })?;
    }
    record.counters.iter().try_for_each(|(name, change)| writeln!(out, "{:13}{name} +{change}", ""))
}

/// The settings in effect, as a phrase.
pub fn settings(record: &Record) -> String {
    let phrase = |(key, value): (&String, &Value)| {
        let (name, unit) = key.strip_suffix("_bytes").map_or((key.as_str(), ""), |name| (name, " B"));
        let name = name.replace('_', " ");
        match value {
            Value::Null | Value::Bool(false) => None,
            _ if key == "round_trip" => None,
            _ if *value == 1 && matches!(key.as_str(), "threads" | "queue_pairs" | "post_list") => None,
            Value::Bool(true) => Some(name),
            Value::String(text) => Some(format!("{name} {text}")),
            other => Some(format!("{name} {other}{unit}")),
        }
    };
    record.settings.iter().filter_map(phrase).collect::<Vec<_>>().join(", ")
}

/// The whole distribution. The bars are logarithmic, or the tail would not show.
pub fn histogram(out: &mut impl Write, latency: &Latency) -> io::Result<()> {
    let height = |count: u64| (count as f64).ln_1p();
    let tallest = latency.histogram.iter().map(|bucket| height(bucket.count)).fold(1.0, f64::max);
    let total: f64 = latency.histogram.iter().map(|bucket| bucket.count as f64).sum();
    writeln!(out, "\n  {:>9}  {:>11}  {:>10}  (logarithmic)", "below", "messages", "cumulative")?;
    let mut so_far = 0.0;
    for bucket in &latency.histogram {
        so_far += bucket.count as f64;
        writeln!(
            out,
            "  {:>9}  {:>11}  {:>9.4}%  {}",
            units::time(bucket.below_ns as f64),
            units::count(bucket.count),
            100.0 * so_far / total.max(1.0),
            "█".repeat((height(bucket.count) / tallest * BAR_WIDTH).ceil() as usize)
        )?;
    }
    writeln!(out)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::bench::meter::Measurement;

    /// Another tool's column of MB/s held MiB/s, and so disagreed with everyone by 5%.
    #[test]
    fn a_billion_bytes_in_a_second_are_8_gigabits_and_1_gigabyte() {
        let text = |messages| {
            let measured =
                Measurement { messages, elapsed: Duration::from_secs(1), ..Measurement::default() };
            let (record, mut out) = (Record::of(1000, measured), Vec::new());
            row(&mut out, THROUGHPUT, &record).unwrap();
            (String::from_utf8(out).unwrap(), serde_json::to_value(record).unwrap())
        };
        let (row, json) = text(1_000_000);
        for cell in ["8.00 Gb/s", "1.00 GB/s", "1.00 M/s"] {
            assert!(row.contains(cell), "{row}");
        }
        assert_eq!((&json["gbit_per_s"], &json["msgs_per_s"]), (&8.0.into(), &1e6.into()));
        assert_eq!((&json["size_bytes"], &json["elapsed_s"]), (&1000.into(), &1.0.into()));
        assert!(text(500_000).0.contains("500 MB/s"));
    }
}
