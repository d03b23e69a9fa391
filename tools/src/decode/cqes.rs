//! A run of completion entries, plain or compressed.
//!
//! A compressed run of N completions takes N slots. The first holds a title, which is a CQE with what they have
//! in common and with N for its length. What differs is in arrays of eight mini-CQEs: the first in slot 1, and
//! the others in slots 8, 16 and so on. The remaining slots hold nothing.

use anyhow::{Context, Result, ensure};
use bareverbs::mlx5::cqe::{Cqe, Opcode, op_own};
use bareverbs::mlx5::wqe;

use super::entry::Entry;

const CQE_BYTES: usize = size_of::<Cqe>();
const MINI_BYTES: usize = 8;
const MINIS_PER_SLOT: usize = CQE_BYTES / MINI_BYTES;
/// Both bits together mean that the entry is a title.
const FORMAT: u8 = op_own::DATA_IN_32_BYTES | op_own::DATA_IN_64_BYTES;

pub fn decode(bytes: &[u8], stride: Option<usize>) -> Result<Vec<Entry>> {
    // Only an entry of 128 bytes can carry 64 of data.
    let carries_64 = bytes.len() == 2 * CQE_BYTES
        && bytes[2 * CQE_BYTES - 1] & FORMAT == op_own::DATA_IN_64_BYTES
        && bytes[2 * CQE_BYTES - 1] >> 4 < Opcode::Resize.code();
    let stride = stride.unwrap_or(if carries_64 { 2 * CQE_BYTES } else { CQE_BYTES });
    ensure!(bytes.len().is_multiple_of(stride), "a CQE has {stride} bytes, but {} are given", bytes.len());
    let slots: Vec<_> = bytes.chunks(stride).map(|slot| slot.split_at(stride - CQE_BYTES)).collect();
    let (mut entries, mut index) = (Vec::new(), 0);
    while let Some(&(room, bytes)) = slots.get(index) {
        let cqe = &bytes.try_into().map(Cqe::from_bytes).ok().context("a CQE has 64 bytes")?;
        ensure!(
            Opcode::from_code(cqe.opcode()).is_some(),
            "the entry at byte {} ends in {:#04x}, and no CQE has opcode {}{}",
            index * stride,
            cqe.op_own,
            cqe.opcode(),
            if slots.len() > 1 && room.is_empty() {
                "; for entries of 128 bytes, add --cqe-size 128"
            } else {
                ""
            }
        );
        let mut entry = Entry::completion(cqe);
        match cqe.op_own & FORMAT {
            FORMAT if cqe.is_success() => {
                let arrays: Vec<_> = slots[index..].iter().map(|slot| slot.1).collect();
                entries.extend(expand(cqe, &arrays)?);
                index += (cqe.len.get() as usize).max(2);
                continue;
            }
            op_own::DATA_IN_64_BYTES if cqe.is_success() => {
                let data = &room[..room.len().min(cqe.len.get() as usize)];
                entry.note = Some(match room {
                    [] => "its data is in the 64 bytes before it, which are not given".to_owned(),
                    _ => format!("the 64 bytes before it carry its data: \"{}\"", data.escape_ascii()),
                });
            }
            _ if *cqe == Cqe::default() => {
                entry.note =
                    Some("every byte is 0, so this may be memory that the device never wrote".to_owned());
            }
            _ => {}
        }
        entries.push(entry);
        index += 1;
    }
    Ok(entries)
}

/// The title in `slots[0]`, and each of its completions.
fn expand(title: &Cqe, slots: &[&[u8]]) -> Result<Vec<Entry>> {
    let count = title.len.get() as usize;
    ensure!(count > 0, "the entry is the title of a compressed run, but counts no completions");
    let slot_of = |index: usize| (index - index % MINIS_PER_SLOT).max(1);
    let mut head = Entry::completion(title);
    head.summary = format!("title of {count} compressed completions of queue pair {:#x}", title.qp_number());
    head.rename("length", "completions");
    let given = (0..count).take_while(|&index| slot_of(index) < slots.len()).count();
    if given < count {
        head.note = Some(format!(
            "{given} of them are given; all {count} take the first {} entries from the title on",
            slot_of(count - 1) + 1
        ));
    }
    let mini = |index: usize| {
        let bytes = &slots[slot_of(index)][index % MINIS_PER_SLOT * MINI_BYTES..][..MINI_BYTES];
        let half = |at: usize| u16::from_be_bytes([bytes[at], bytes[at + 1]]);
        let len = u32::from(half(4)) << 16 | u32::from(half(6));
        // A receive's WQE is not stated: they are used in order.
        let counter = if title.is_for_send_queue() {
            half(0)
        } else {
            title.counter().get().wrapping_add(index as u16)
        };
        let summary = format!("completion {} of {count}: WQE {counter}, {len} bytes", index + 1);
        let mut entry = Entry::new("mini-cqe", summary, bytes);
        if title.is_for_send_queue() {
            let opcode = wqe::Opcode::from_code(bytes[2]);
            entry.add("mini-CQE", 0..2, "WQE counter", counter);
            entry.add(
                "mini-CQE",
                2..3,
                "WQE opcode",
                opcode.map_or("unknown".to_owned(), |known| known.to_string()),
            );
        } else {
            // Which of the two it is was chosen when the queue was created.
            entry.add(
                "mini-CQE",
                0..4,
                "hash",
                format_args!("or checksum {:#06x} and stride {}", half(0), half(2)),
            );
        }
        entry.add("mini-CQE", 4..8, "length", len);
        entry
    };
    Ok(std::iter::once(head).chain((0..given).map(mini)).collect())
}
