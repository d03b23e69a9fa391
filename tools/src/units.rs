//! Reading and printing quantities. A label always says which of 1000 and 1024 it means.

use std::time::Duration;

/// Splits `4k` into its number and its lower-case suffix.
fn split(text: &str) -> Result<(f64, String), String> {
    let text = text.trim().replace('_', "");
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let number = text[..end].parse().map_err(|_| "it does not begin with a number of 0 or more")?;
    Ok((number, text[end..].trim().to_ascii_lowercase()))
}

fn whole(number: f64, scale: u64, what: &str) -> Result<u64, String> {
    let value = number * scale as f64;
    if (value - value.round()).abs() > 1e-6 {
        return Err(format!("it is not a whole number of {what}"));
    }
    if value > (1u64 << 53) as f64 { Err("it is too large".to_owned()) } else { Ok(value.round() as u64) }
}

/// Reads `4096`, `4k` or `4KiB`, which are the same, or `4kB`, which is 4000.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let (number, suffix) = split(text)?;
    let scale = match suffix.as_str() {
        "" | "b" => 1,
        "k" | "ki" | "kib" => 1 << 10,
        "m" | "mi" | "mib" => 1 << 20,
        "g" | "gi" | "gib" => 1 << 30,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        _ => return Err(format!("{suffix:?} is not a unit of size; write 512, 4k or 1MiB")),
    };
    whole(number, scale, "bytes")
}

/// Reads `5000`, `5k` or `1.5M`, in powers of 1000.
pub fn parse_count(text: &str) -> Result<u64, String> {
    let (number, suffix) = split(text)?;
    let scale = match suffix.as_str() {
        "" => 1,
        "k" => 1_000,
        "m" => 1_000_000,
        "g" => 1_000_000_000,
        _ => return Err(format!("{suffix:?} is not a multiplier; write 5000, 5k or 1.5M")),
    };
    whole(number, scale, "messages")
}

/// Reads `10`, `0.5s`, `200ms` or `2min`.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    let (number, suffix) = split(text)?;
    let seconds = match suffix.as_str() {
        "ms" => 1e-3,
        "" | "s" => 1.0,
        "min" => 60.0,
        _ => return Err(format!("{suffix:?} is not a unit of time; write 10, 200ms or 2min")),
    };
    Duration::try_from_secs_f64(number * seconds).map_err(|_| "it is too long".to_owned())
}

/// An exact size, in the largest binary unit that divides it.
pub fn size(bytes: u64) -> String {
    let unit = [(30, "GiB"), (20, "MiB"), (10, "KiB")]
        .into_iter()
        .find(|(shift, _)| bytes != 0 && bytes.is_multiple_of(1 << shift));
    let (shift, name) = unit.unwrap_or((0, "B"));
    format!("{} {name}", bytes >> shift)
}

/// A number with at least three significant digits.
pub fn figure(value: f64) -> String {
    let decimals = match value.abs() {
        0.0 | 99.95.. => 0,
        9.995.. => 1,
        small => (2.0 - (small * 1.0005).log10().floor()).min(9.0) as usize,
    };
    format!("{value:.decimals$}")
}

/// A time, in the unit that suits it.
pub fn time(nanoseconds: f64) -> String {
    match nanoseconds {
        ..999.5 => format!("{nanoseconds:.0} ns"),
        ..999.5e3 => format!("{} µs", figure(nanoseconds / 1e3)),
        ..999.5e6 => format!("{} ms", figure(nanoseconds / 1e6)),
        _ => format!("{} s", figure(nanoseconds / 1e9)),
    }
}

/// A number of events a second, with a decimal prefix.
pub fn rate(per_second: f64) -> String {
    match per_second {
        ..999.5 => format!("{} /s", figure(per_second)),
        ..999.5e3 => format!("{} k/s", figure(per_second / 1e3)),
        _ => format!("{} M/s", figure(per_second / 1e6)),
    }
}

/// A count, with its thousands set apart.
pub fn count(value: u64) -> String {
    match value {
        ..1000 => value.to_string(),
        _ => format!("{},{:03}", count(value / 1000), value % 1000),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_follow_their_unit() {
        let sizes =
            ["512", "4k", "4K", "1MiB", "1.5 KiB", "1MB", "65_536"].map(|text| parse_size(text).unwrap());
        assert_eq!(sizes, [512, 4096, 4096, 1 << 20, 1536, 1_000_000, 65536]);
        for bad in ["", "k", "-1", "1.5", "4x", "1e99", "99999999999999999999"] {
            assert!(parse_size(bad).is_err(), "{bad:?}");
        }
        assert_eq!([8, 1000, 4096, 1 << 20].map(size), ["8 B", "1000 B", "4 KiB", "1 MiB"]);
    }

    #[test]
    fn counts_and_times_are_decimal() {
        assert_eq!(parse_count("1.1M"), Ok(1_100_000));
        assert_eq!(parse_time("250ms"), Ok(Duration::from_millis(250)));
        assert_eq!([87.0, 999.6, 12_340.0, 2e9].map(time), ["87 ns", "1.00 µs", "12.3 µs", "2.00 s"]);
        assert_eq!([0.01234, 0.99996, 8.0, 1234.0].map(figure), ["0.0123", "1.00", "8.00", "1234"]);
        assert_eq!(count(1_002_003), "1,002,003");
    }
}
