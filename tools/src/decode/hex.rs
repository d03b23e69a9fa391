//! Finding the bytes in what people paste: plain hex, arrays from source code, and dumps within logs.

use anyhow::{Context, Result, bail, ensure};

const ROW_BYTES: usize = 16;
/// A `*` in a dump cannot stand for more than this.
const MAX_GAP: u64 = 1 << 20;
/// A row's offset or text column is looked for at this many places. Each look reads the line from its start.
const MAX_LOOKS: usize = 32;

/// The bytes that were found.
#[derive(Debug, Default)]
pub struct Pasted {
    pub bytes: Vec<u8>,
    /// The first line that was taken for prose, for a message about missing bytes.
    pub first_ignored: Option<usize>,
    /// The offset at which a dump's next row must begin.
    next_offset: Option<u64>,
    /// `hexdump` has left out rows that equal the last.
    repeats: bool,
    /// Its offsets have no colon, so a lone number is one too.
    has_bare_offsets: bool,
}

pub fn parse(text: &str) -> Result<Pasted> {
    let mut pasted = Pasted::default();
    for (index, line) in text.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
        let line: String = line
            .chars()
            .filter(|c| !matches!(c, '\u{feff}' | '\u{200b}'))
            .map(|c| if c.is_whitespace() { ' ' } else { c })
            .collect();
        let is_data = pasted.add_line(&line).with_context(|| format!("line {}", index + 1))?;
        if !is_data {
            pasted.first_ignored.get_or_insert(index + 1);
        }
    }
    Ok(pasted)
}

impl Pasted {
    /// Returns false for prose.
    fn add_line(&mut self, line: &str) -> Result<bool> {
        let line = line.trim_start_matches(['>', ' ']).trim_end();
        if line == "*" {
            self.repeats = true;
            return Ok(true);
        }
        if let Some((offset, row)) = self.split_offset(line) {
            ensure!(
                words(row).all(|word| !has_prefix(word) || word.len() <= 4),
                "a debugger prints words in the host's byte order, not the device's; print bytes, as with `x/64xb`"
            );
            let row = read_words(without_text_column(row))?;
            return self.add_row(offset, &row).map(|()| true);
        }
        let line = without_comment(line).trim_end_matches([']', '}', ')', ';', ',', ' ']);
        let is_byte_list =
            line.split(':').all(|pair| pair.trim().len() == 2) && line.matches(':').count() > 1;
        let label_end = line.rfind([':', ']', '=']).filter(|_| !is_byte_list);
        let data = &line[label_end.map_or(0, |end| end + 1)..];
        let bytes = match read_words(data) {
            Ok(bytes) => bytes,
            Err(error) if resembles_hex(data) => return Err(error),
            Err(_) => return Ok(false),
        };
        // A log's `status: 10` is not a byte, but its row of a dump is sixteen.
        let is_array = data.contains(['[', '{']);
        if label_end.is_some() && !is_array && bytes.len() < ROW_BYTES {
            return Ok(false);
        }
        // A mailer may have wrapped a row.
        self.next_offset = self.next_offset.map(|offset| offset.wrapping_add(bytes.len() as u64));
        self.bytes.extend(bytes);
        Ok(true)
    }

    /// Splits a row of a dump into its offset and what follows.
    fn split_offset<'a>(&mut self, line: &'a str) -> Option<(u64, &'a str)> {
        let (first, rest) = line.split_once(' ').unwrap_or((line, ""));
        let is_byte = |word: &str| word.len() == 2 && is_hex(word);
        let is_bare = rest.split_whitespace().next().map_or(self.has_bare_offsets, is_byte)
            && (rest.is_empty()
                || rest.split_whitespace().take(4).all(|word| is_byte(word) || word.starts_with('|')));
        if (6..=8).contains(&first.len())
            && is_bare
            && let Ok(offset) = u64::from_str_radix(first, 16)
        {
            self.has_bare_offsets = true;
            return Some((offset, rest));
        }
        line.match_indices(": ").take(MAX_LOOKS).find_map(|(at, _)| {
            // A debugger puts a symbol between the address and the colon.
            let label = line[..at].split(" <").next()?;
            let word = label.rsplit([' ', ']']).next()?;
            let is_offset = word.len() >= 4 || word.len() >= 2 && word == label;
            let offset = u64::from_str_radix(digits(word), 16).ok().filter(|_| is_offset)?;
            let row = &line[at + 2..];
            (word.starts_with(|c: char| c.is_ascii_digit()) && is_hex(digits(words(row).next()?)))
                .then_some((offset, row))
        })
    }

    fn add_row(&mut self, offset: u64, row: &[u8]) -> Result<()> {
        if let Some(expected) = self.next_offset.filter(|&expected| offset != 0 && offset != expected) {
            let gap = offset.wrapping_sub(expected);
            ensure!(
                self.repeats
                    && gap <= MAX_GAP
                    && self.bytes.len() as u64 <= MAX_GAP
                    && self.bytes.len() >= ROW_BYTES,
                "the row at offset {offset:#x} should be at {expected:#x}: one is missing, cut short or repeated"
            );
            for _ in 0..gap {
                self.bytes.push(self.bytes[self.bytes.len() - ROW_BYTES]);
            }
        }
        (self.next_offset, self.repeats) = (Some(offset.wrapping_add(row.len() as u64)), false);
        self.bytes.extend(row);
        Ok(())
    }
}

fn without_comment(line: &str) -> &str {
    let start = ["//", "/*", "#", "|"].iter().filter_map(|mark| line.find(mark)).min();
    &line[..start.unwrap_or(line.len())]
}

/// Cuts off the characters that many dumps print beside the bytes.
fn without_text_column(row: &str) -> &str {
    let row = row.trim_start();
    let is_xxd = words(row).next().is_some_and(|word| word.len() == 4 && !has_prefix(word));
    let is_full =
        |at: usize| words(&row[..at]).map(|word| digits(word).len()).sum::<usize>() >= 2 * ROW_BYTES;
    let gap = row.match_indices("  ").take(MAX_LOOKS).map(|(at, _)| at).find(|&at| is_xxd || is_full(at));
    &row[..gap.into_iter().chain(row.find('|')).min().unwrap_or(row.len())]
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split([' ', ',', ';', ':', '-', '"', '\'', '`', '\\', '[', ']', '{', '}', '(', ')', '&', '“', '”'])
        .filter(|word| !word.is_empty())
}

fn digits(word: &str) -> &str {
    ["0x", "0X", "x"].iter().find_map(|prefix| word.strip_prefix(prefix)).unwrap_or(word)
}

fn has_prefix(word: &str) -> bool {
    digits(word).len() < word.len()
}

fn is_hex(digits: &str) -> bool {
    !digits.is_empty() && digits.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// Whether text that cannot be read is more likely damaged data than prose.
fn resembles_hex(text: &str) -> bool {
    let characters = || words(text).flat_map(|word| digits(word).chars());
    characters().filter(char::is_ascii_hexdigit).count() * 10 >= characters().count() * 8
        && characters().any(|c| c.is_ascii_digit())
}

fn read_words(text: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for word in words(text) {
        let shown: String = word.chars().take(40).collect();
        let nibble = |c: char| match c.to_digit(16) {
            Some(value) => Ok(value as u8),
            None => bail!("{shown:?} holds {c:?}, which is not a hexadecimal digit"),
        };
        let nibbles = digits(word).chars().filter(|&c| c != '_').map(nibble).collect::<Result<Vec<_>>>()?;
        match nibbles.as_chunks() {
            ([], [only]) if has_prefix(word) => bytes.push(*only),
            (pairs @ [_, ..], []) => bytes.extend(pairs.iter().map(|[high, low]| high << 4 | low)),
            _ => bail!("{shown:?} has {} digits, and a byte takes two", nibbles.len()),
        }
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROW: [u8; 16] = [0, 0, 7, 0x0a, 0, 1, 0x23, 2, 0, 0, 0, 8, 0x3a, 0x20, 0xbe, 0xef];

    #[test]
    fn every_spelling_gives_the_same_bytes() {
        for text in [
            "0000070a00012302000000083a20beef",
            "0X0000070A00012302000000083A20BEEF\r\n",
            "\u{feff}00 00 07 0a\r00 01 23 02\n\n00\t00\u{a0}00 08 3a 20 be ef",
            "00:00:07:0a:00:01:23:02:00:00:00:08:3a:20:be:ef",
            "0x0000070a, 0x00012302, 0x00000008, 0x3a20_beef",
            "uint8_t wqe[] = { 0x0, 0x0, 0x7, 0xa, // control\n 0x0, 0x1, 0x23, 0x2, 0x0, 0x0, 0x0, 0x8,\n0x3a, 0x20, 0xbe, 0xef };",
            r#""\x00\x00\x07\x0a\x00\x01\x23\x02\x00\x00\x00\x08\x3a\x20\xbe\xef""#,
            "dump wqe at 0x7f00deadb000\n0000070a 00012302 00000008 3a20beef\nstatus: 10",
            "[1,0]<stdout>:0000070a 00012302 00000008 3a20beef",
            "[   12.345678] cqe_dump: 00000000: 00 00 07 0a 00 01 23 02 00 00 00 08 3a 20 be ef",
            "Mar  3 10:11:12 node kernel: 00000000: 00 00 07 0a 00 01 23 02 00 00 00 08 3a 20 be ef",
            "> 00000000: 00 00 07 0a 00 01 23 02 00 00 00 08 3a\n>     20 be ef",
            "00000000: 00 00 07 0A 00 01 23 02 00 00 00 08 3A 20 BE EF | ......#.....: ..",
            "00000000: 0000 070a 0001 2302 0000 0008 3a20 beef  ......#.....: ..",
            "00000000  00 00 07 0a 00 01 23 02  00 00 00 08 3a 20 be ef  |......#.....: ..|\n00000010",
            "0x7ffd10 <ring>:\t0x00\t0x00\t0x07\t0x0a\t0x00\t0x01\t0x23\t0x02\n0x7ffd18 <ring+8>:\t0x00\t0x00\t0x00\t0x08\t0x3a\t0x20\t0xbe\t0xef",
        ] {
            assert_eq!(parse(text).unwrap().bytes, ROW, "{text}");
        }
    }

    #[test]
    fn rows_that_hexdump_left_out_come_back() {
        let text =
            "00000000  00 00 07 0a 00 01 23 02  00 00 00 08 3a 20 be ef  |................|\n*\n00000030";
        assert_eq!(parse(text).unwrap().bytes, ROW.repeat(3));
    }

    /// Each of these would take hours, if the time grew with the square of a line's length.
    #[test]
    fn a_line_of_nothing_but_separators_is_read_once() {
        assert!(parse(&"z: ".repeat(1 << 17)).unwrap().bytes.is_empty());
        assert_eq!(parse(&format!("0000: 01{}02", " ".repeat(1 << 18))).unwrap().bytes, [1, 2]);
    }

    #[test]
    fn damage_is_named_and_never_skipped() {
        for (text, cause) in [
            ("00 00\n07 0g 00", "line 2: \"0g\" holds 'g'"),
            ("0000070", "has 7 digits"),
            ("[0, 0, 7, 10]", "has 1 digits"),
            ("00000000: 00 01\n00000020: 02 03", "offset 0x20 should be at 0x2"),
            ("0x7ffd10: 0x0a070000 0x02230100", "host's byte order"),
        ] {
            let error = format!("{:#}", parse(text).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }
}
