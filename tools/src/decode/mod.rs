//! `bareverbs decode`

mod cqes;
pub mod entry;
#[cfg(test)]
mod fuzz;
mod hex;

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result, anyhow, ensure};
use bareverbs::mlx5::wqe::{Addressing, BLOCK_BYTES, UNIT_BYTES, Wqe};
use clap::builder::TypedValueParser;
use clap::{Subcommand, ValueEnum};

use self::entry::Entry;
use crate::{Common, text};

const MAX_INPUT_BYTES: u64 = 4 << 20;

#[derive(Subcommand)]
pub enum Arguments {
    /// Work queue entries, each beginning on a 64-byte block
    Wqe {
        /// The bytes, in any common spelling [default: standard input]
        hex: Vec<String>,
        /// The queue pair's transport, which the bytes do not say
        #[arg(short = 'c', long, ignore_case = true, default_value = "rc")]
        transport: Transport,
        /// It is from a receive queue
        #[arg(long, conflicts_with = "transport")]
        receive: bool,
    },
    /// Completion queue entries, plain or compressed, or the dump of one in a log
    Cqe {
        /// The bytes, in any common spelling [default: standard input]
        hex: Vec<String>,
        /// The size of the ring's entries [default: 64]
        #[arg(long, value_name = "BYTES")]
        #[arg(value_parser = clap::builder::PossibleValuesParser::new(["64", "128"]).try_map(|size| size.parse::<usize>()))]
        cqe_size: Option<usize>,
    },
}

#[derive(ValueEnum, Clone, Copy)]
pub enum Transport {
    Rc,
    Uc,
    Ud,
    Dc,
}

pub fn run(common: &Common, arguments: &Arguments) -> Result<()> {
    let (Arguments::Wqe { hex, .. } | Arguments::Cqe { hex, .. }) = arguments;
    let input = if hex.is_empty() || hex == &["-"] {
        if io::stdin().is_terminal() {
            eprintln!("Paste the bytes, and end with Ctrl-D.");
        }
        text::read(io::stdin(), MAX_INPUT_BYTES).context("standard input")?
    } else {
        hex.join(" ")
    };
    print(&mut io::stdout().lock(), arguments, &input, common.json)
}

fn print(out: &mut impl Write, arguments: &Arguments, input: &str, as_json: bool) -> Result<()> {
    let pasted = hex::parse(input)?;
    let entries = decode(arguments, &pasted.bytes).map_err(|error| match pasted.first_ignored {
        Some(line) => anyhow!("{error:#} (line {line} is not hexadecimal, and was passed over)"),
        None => error,
    })?;
    for (index, entry) in entries.iter().enumerate() {
        if as_json {
            writeln!(out, "{}", entry.to_json())?;
        } else {
            let note = entry.note.as_ref().map_or_else(String::new, |note| format!("note: {note}\n"));
            write!(
                out,
                "{}{}\n{}{note}",
                if index == 0 { "" } else { "\n" },
                entry.summary,
                entry.details()
            )?;
        }
    }
    Ok(())
}

fn decode(arguments: &Arguments, bytes: &[u8]) -> Result<Vec<Entry>> {
    ensure!(!bytes.is_empty(), "the input holds no hexadecimal bytes");
    match *arguments {
        Arguments::Cqe { cqe_size, .. } => cqes::decode(bytes, cqe_size),
        Arguments::Wqe { receive: true, .. } => {
            let len = bytes.len();
            ensure!(
                len.is_multiple_of(UNIT_BYTES),
                "a receive WQE is made of 16-byte segments, but {len} bytes are given"
            );
            Ok(vec![Entry::receive(bytes)])
        }
        Arguments::Wqe { transport: Transport::Rc | Transport::Uc, .. } => {
            sends(bytes, Addressing::Connected)
        }
        Arguments::Wqe { .. } => sends(bytes, Addressing::PerRequest),
    }
}

fn sends(bytes: &[u8], addressing: Addressing) -> Result<Vec<Entry>> {
    let (mut entries, mut start) = (Vec::new(), 0);
    let is_blank = |bytes: &[u8]| bytes.iter().all(|&byte| byte == 0);
    while start == 0 || bytes.get(start..).is_some_and(|rest| !is_blank(rest)) {
        let rest = &bytes[start..];
        let wqe = Wqe::parse(rest, addressing).map_err(|error| {
            let place = if start == 0 { String::new() } else { format!("the WQE at byte {start}: ") };
            anyhow!("{place}{error}{}", hint(rest, addressing))
        })?;
        let (mut entry, len) = (Entry::send(&wqe), wqe.bytes().len());
        let padding = &rest[len..rest.len().min(len.next_multiple_of(BLOCK_BYTES))];
        if !is_blank(padding) {
            entry.note =
                Some(format!("the device ignores the next {} bytes, which fill its block", padding.len()));
        }
        if addressing == Addressing::Connected && has_address_vector(rest) {
            entry.note = Some("this may be a UD or DC WQE; if so, add --transport ud".to_owned());
        }
        entries.push(entry);
        start += len.next_multiple_of(BLOCK_BYTES);
    }
    Ok(entries)
}

/// Whether the bytes also read as a WQE with an address vector of the long form, which is the one in use.
fn has_address_vector(bytes: &[u8]) -> bool {
    const LONG_FORM: u8 = 0x80;
    Wqe::parse(bytes, Addressing::PerRequest).is_ok_and(|wqe| wqe.address_vector().is_some())
        && bytes[UNIT_BYTES + 8] == LONG_FORM
        && bytes[UNIT_BYTES] & LONG_FORM == 0
}

/// Another reading under which the bytes would be a WQE.
fn hint(bytes: &[u8], addressing: Addressing) -> &'static str {
    let swapped: Vec<u8> = bytes.chunks(4).flat_map(|word| word.iter().rev().copied()).take(1024).collect();
    if addressing == Addressing::Connected && Wqe::parse(bytes, Addressing::PerRequest).is_ok() {
        "; it would fit --transport ud or dc"
    } else if Wqe::parse(&swapped, addressing).is_ok_and(|wqe| wqe.opcode().carries_data()) {
        "; it would fit with each four bytes reversed, so it may have been printed as little-endian words"
    } else {
        ""
    }
}
