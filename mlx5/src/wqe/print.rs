//! The fields of a send WQE, for people.

use std::fmt;

use bareverbs_uverbs::Gid;

use super::{Opcode, Piece, UNIT_BYTES, Wqe, flag};
use crate::fields::{self, Field, FieldList};

impl Wqe<'_> {
    /// Every field, in the order of its bytes.
    pub fn fields(&self) -> Vec<Field> {
        let mut list = FieldList::default();
        let data_offset = self.bytes().len() - self.rest().len();
        self.list_control(&mut list);
        let mut offset = UNIT_BYTES;
        if let Some(vector) = self.address_vector() {
            list.segment("address vector", offset)
                .hex(0..8, "key", vector.key)
                .hex(8..12, "destination", vector.qp_number())
                .hex(12..13, "rate and SL", vector.rate_and_service_level)
                .add(13..14, "path bits", vector.path_bits)
                .add(14..16, "LID or UDP port", vector.lid_or_udp_port)
                .add(20..26, "MAC", vector.mac.map(|byte| format!("{byte:02x}")).join(":"))
                .add(26..27, "traffic class", vector.traffic_class)
                .add(27..28, "hop limit", vector.hop_limit)
                .add(28..29, "GRH", vector.is_global())
                .add(28..30, "GID index", vector.gid_index())
                .hex(29..32, "flow label", vector.flow_label())
                .add(32..48, "GID", Gid::new(vector.gid));
            offset += size_of_val(vector);
        }
        if let Some(remote) = self.remote() {
            list.segment("remote address", offset).hex(0..8, "address", remote.address).hex(
                8..12,
                "rkey",
                remote.rkey,
            );
            offset += size_of_val(remote);
        }
        match self.atomic() {
            Some(atomic) if self.opcode() == Opcode::FetchAdd => {
                list.segment("atomic", offset).hex(0..8, "add", atomic.swap_or_add);
            }
            Some(atomic) => {
                list.segment("atomic", offset).hex(0..8, "swap", atomic.swap_or_add).hex(
                    8..16,
                    "compare",
                    atomic.compare,
                );
            }
            None => {}
        }
        if let Some((umr, key)) = self.umr() {
            list.segment("UMR control", offset)
                .hex(0..1, "flags", umr.flags)
                .add(4..6, "translation", format_args!("{} units", umr.translation_units))
                .hex(8..16, "mask", umr.mask)
                .segment("key context", offset + size_of_val(umr))
                .add(0..1, "free", key.free & 0x40 != 0)
                .hex(2..3, "access", key.access)
                .hex(4..7, "queue pair", key.qp_and_variant.get() >> 8)
                .hex(7..8, "variant", key.qp_and_variant.get() as u8)
                .hex(16..24, "start", key.start)
                .add(24..32, "length", key.len);
        }
        self.list_data(&mut list, data_offset);
        list.fields
    }

    fn list_control(&self, list: &mut FieldList) {
        let control = self.control();
        let known = [
            (flag::COMPLETION, "completion"),
            (flag::SOLICITED, "solicited"),
            (flag::FENCE, "fence"),
            (flag::SMALL_FENCE, "small fence"),
        ];
        let set: Vec<_> =
            known.iter().filter(|(bit, _)| control.flags & bit != 0).map(|(_, name)| *name).collect();
        let last_word = match self.opcode() {
            Opcode::SendWithInvalidate | Opcode::Umr => "key",
            _ => "immediate",
        };
        list.segment("control", 0)
            .add(1..3, "counter", control.counter().get())
            .add(3..4, "opcode", self.opcode())
            .hex(4..7, "queue pair", control.qp_number())
            .add(7..8, "size", format_args!("{} units, {} bytes", control.units(), self.bytes().len()))
            .add(11..12, "flags", if set.is_empty() { "none".to_owned() } else { set.join(", ") })
            .hex(12..16, last_word, control.immediate);
    }

    fn list_data(&self, list: &mut FieldList, mut offset: usize) {
        if !self.opcode().carries_data() && !self.rest().is_empty() {
            let len = self.rest().len();
            list.segment("rest", offset).add(0..len, "bytes", len);
        }
        for piece in self.pieces() {
            match piece {
                Piece::Segment(segment) => {
                    let len = if segment.is_empty() {
                        "0, which means 2 GiB".to_owned()
                    } else {
                        segment.len.to_string()
                    };
                    list.segment("data", offset).add(0..4, "length", len).hex(4..8, "lkey", segment.lkey).hex(
                        8..16,
                        "address",
                        segment.address,
                    )
                }
                Piece::Inline(bytes) => list
                    .segment("inline data", offset)
                    .add(0..4, "length", bytes.len())
                    .add(4..4 + bytes.len(), "bytes", format_args!("\"{}\"", bytes.escape_ascii())),
            };
            offset += piece.encoded_len();
        }
    }
}

impl fmt::Display for Wqe<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fields::print(f, self.bytes(), &self.fields())
    }
}
