//! One decoded entry, as `decode` and `trace` print it.

use std::fmt::Write as _;
use std::ops::Range;

use bareverbs::mlx5::cqe::{self, Cqe, Syndrome};
use bareverbs::mlx5::wqe::{self, DataSegment, Piece, Wqe, flag};
use serde_json::{Value, json};

const BYTES_PER_LINE: usize = 8;

pub struct Entry {
    /// `wqe`, `receive-wqe`, `cqe` or `mini-cqe`.
    pub kind: &'static str,
    /// The gist, in one line.
    pub summary: String,
    pub note: Option<String>,
    bytes: Vec<u8>,
    fields: Vec<Field>,
}

struct Field {
    segment: &'static str,
    name: &'static str,
    bytes: Range<usize>,
    value: String,
}

pub fn hex(bytes: &[u8], separator: &str) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(separator)
}

impl Entry {
    pub fn new(kind: &'static str, summary: String, bytes: &[u8]) -> Self {
        Self { kind, summary, note: None, bytes: bytes.to_vec(), fields: Vec::new() }
    }

    pub fn add(
        &mut self,
        segment: &'static str,
        bytes: Range<usize>,
        name: &'static str,
        value: impl ToString,
    ) {
        self.fields.push(Field { segment, name, bytes, value: value.to_string() });
    }

    fn with_fields(mut self, fields: Vec<bareverbs::mlx5::Field>) -> Self {
        fields.into_iter().for_each(|field| self.add(field.segment, field.bytes, field.name, field.value));
        self
    }

    pub fn rename(&mut self, from: &str, to: &'static str) {
        self.fields.iter_mut().filter(|field| field.name == from).for_each(|field| field.name = to);
    }

    pub fn send(wqe: &Wqe<'_>) -> Self {
        let mut summary = wqe.opcode().to_string();
        if wqe.opcode().carries_data() {
            let len = |piece| match piece {
                Piece::Segment(segment) if segment.is_empty() => 1 << 31,
                Piece::Segment(segment) => u64::from(segment.len.get()),
                Piece::Inline(bytes) => bytes.len() as u64,
            };
            let inline =
                if wqe.pieces().any(|piece| matches!(piece, Piece::Inline(_))) { " inline" } else { "" };
            let _ = write!(summary, " of {} bytes{inline}", wqe.pieces().map(len).sum::<u64>());
        }
        if let Some(remote) = wqe.remote() {
            let _ = write!(summary, " at {:#x}", remote.address.get());
        }
        let control = wqe.control();
        let signalled = if control.flags & flag::COMPLETION == 0 { "" } else { ", signalled" };
        let _ = write!(
            summary,
            ", WQE {} of queue pair {:#x}{signalled}",
            control.counter().get(),
            control.qp_number()
        );
        Self::new("wqe", summary, wqe.bytes()).with_fields(wqe.fields())
    }

    /// A list of data segments, which ends with the bytes or at the key that marks its end.
    pub fn receive(bytes: &[u8]) -> Self {
        let (mut entry, mut total) = (Self::new("receive-wqe", String::new(), bytes), 0);
        for (index, unit) in bytes.chunks(wqe::UNIT_BYTES).enumerate() {
            let (Ok(segment), at) = (unit.try_into().map(DataSegment::from_bytes), index * wqe::UNIT_BYTES)
            else {
                break;
            };
            if segment.lkey == DataSegment::END_OF_LIST.lkey {
                entry.add("end of list", at + 4..at + 8, "lkey", format_args!("{:#x}", segment.lkey.get()));
                break;
            }
            let len = if segment.is_empty() { 1 << 31 } else { u64::from(segment.len.get()) };
            entry.add("data", at..at + 4, "length", len);
            entry.add("data", at + 4..at + 8, "lkey", format_args!("{:#x}", segment.lkey.get()));
            entry.add("data", at + 8..at + 16, "address", format_args!("{:#x}", segment.address.get()));
            total += len;
        }
        entry.summary = format!("receive of up to {total} bytes");
        entry
    }

    pub fn completion(cqe: &Cqe) -> Self {
        let opcode = cqe::Opcode::from_code(cqe.opcode());
        let request = match wqe::Opcode::from_code((cqe.opcode_and_qp.get() >> 24) as u8) {
            Some(opcode) if cqe.is_for_send_queue() => opcode.to_string(),
            _ if cqe.is_for_send_queue() => "the request".to_owned(),
            _ => "the receive".to_owned(),
        };
        let subject =
            format!("{request} in WQE {} of queue pair {:#x}", cqe.counter().get(), cqe.qp_number());
        let gist = match Syndrome::from_code(cqe.syndrome()) {
            Some(syndrome) if cqe.is_failure() => format!("{subject} failed: {syndrome}"),
            None if cqe.is_failure() => format!("{subject} failed with syndrome {:#04x}", cqe.syndrome()),
            _ if cqe.is_success() && cqe.is_for_send_queue() => format!("{subject} succeeded"),
            _ if cqe.is_success() => format!("{subject} got {} bytes", cqe.len.get()),
            _ if opcode == Some(cqe::Opcode::Invalid) => "the device has not written this entry".to_owned(),
            _ => "not the completion of a WQE".to_owned(),
        };
        let name = opcode.map_or_else(|| format!("opcode {}", cqe.opcode()), |opcode| opcode.to_string());
        let mut entry =
            Self::new("cqe", format!("{name}: {gist}"), &cqe.to_bytes()).with_fields(cqe.fields());
        let status = bareverbs::Status::from_code(cqe.syndrome()).filter(|_| cqe.is_failure());
        entry.note = status.map(|status| status.advice().to_owned());
        entry
    }

    /// Each field beside its offset and its bytes, under the name of its segment.
    pub fn details(&self) -> String {
        let (mut text, mut segment) = (String::new(), "");
        for field in &self.fields {
            if std::mem::replace(&mut segment, field.segment) != field.segment {
                let _ = writeln!(text, "{segment}");
            }
            for (index, bytes) in self.bytes[field.bytes.clone()].chunks(BYTES_PER_LINE).enumerate() {
                let (name, value) = if index == 0 { (field.name, field.value.as_str()) } else { ("", "") };
                let offset = field.bytes.start + index * BYTES_PER_LINE;
                let line = format!("  {offset:>4}  {:<23}  {name:<16} {value}", hex(bytes, " "));
                let _ = writeln!(text, "{}", line.trim_end());
            }
        }
        text
    }

    pub fn to_json(&self) -> Value {
        let field = |field: &Field| {
            json!({
                "segment": field.segment,
                "name": field.name,
                "offset_bytes": field.bytes.start,
                "hex": hex(&self.bytes[field.bytes.clone()], ""),
                "value": field.value,
            })
        };
        json!({
            "kind": self.kind,
            "summary": self.summary,
            "note": self.note,
            "hex": hex(&self.bytes, ""),
            "fields": self.fields.iter().map(field).collect::<Vec<_>>(),
        })
    }
}
