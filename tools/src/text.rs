//! Text from elsewhere: reading what a person has saved or pasted, and printing what a peer has sent.

use std::io::Read;

use anyhow::{Result, ensure};

/// Text from a peer is cut off behind this many characters.
const MAX_SHOWN_CHARACTERS: usize = 2000;

/// Text from a peer or a file, with whatever a terminal would act on, or not show, escaped.
pub fn printable(text: &str) -> String {
    let mut safe = String::new();
    for c in text.chars().take(MAX_SHOWN_CHARACTERS) {
        if c.is_ascii_graphic() { safe.push(c) } else { safe.extend(c.escape_debug()) }
    }
    safe
}

/// Reads at most `limit` bytes of UTF-8, or of UTF-16 with a byte-order mark, as Windows writes it.
pub fn read(input: impl Read, limit: u64) -> Result<String> {
    let mut bytes = Vec::new();
    input.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= limit, "it is longer than {} MiB", limit >> 20);
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    };
    ensure!(!text.contains('\0'), "it is binary, not text");
    Ok(text)
}
