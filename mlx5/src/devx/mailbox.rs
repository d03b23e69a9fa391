//! The bytes of a firmware command or of its reply.

use std::fmt;
use std::ops::Range;

use super::layout::{command, reply};
use super::opcode::Shape;
use super::{Field, Opcode, Status};

/// A firmware command, or the reply to one.
///
/// It prints as one line of `name=value` pairs. Fields that are zero are left out, and bits that have no name
/// appear as `bits@OFFSET`, so two mailboxes that print alike differ at most in their lists of pages.
///
/// ```
/// use bareverbs_mlx5::devx::layout::cq;
/// use bareverbs_mlx5::devx::{Mailbox, Opcode};
///
/// let create = Mailbox::new(Opcode::CREATE_CQ).with(cq::LOG_CQ_SIZE, 6u8).with(cq::OI, true);
/// assert_eq!(create.to_string(), "CREATE_CQ cq.oi=0x1 cq.log_cq_size=0x6");
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Mailbox {
    bytes: Vec<u8>,
    /// For a reply, the command that it answers.
    answers: Option<Opcode>,
    reply_bytes: Option<usize>,
}

impl Mailbox {
    /// A command whose other fields are zero.
    pub fn new(opcode: Opcode) -> Self {
        Self::from_bytes(vec![0; opcode.command_bytes()]).with(command::OPCODE, opcode.number())
    }

    /// A command that was encoded elsewhere.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Self {
        Self { bytes: bytes.into(), answers: None, reply_bytes: None }
    }

    /// A reply of zeros, which means success, with the room that this command leaves for it.
    pub fn blank_reply(&self) -> Self {
        let len = self.reply_bytes.unwrap_or_else(|| self.opcode().reply_bytes());
        Self { bytes: vec![0; len], answers: Some(self.opcode()), reply_bytes: None }
    }

    /// Sets the room for the reply, where [`Opcode::reply_bytes`] is not what is wanted.
    #[must_use]
    pub fn with_reply_bytes(mut self, len: usize) -> Self {
        self.reply_bytes = Some(len);
        self
    }

    /// The command that this is, or that this answers.
    pub fn opcode(&self) -> Opcode {
        self.answers.unwrap_or_else(|| Opcode::new(self.get(command::OPCODE) as u16))
    }

    /// [Sets](Self::set) a field, and returns the mailbox.
    #[must_use]
    pub fn with(mut self, field: Field, value: impl Into<u128>) -> Self {
        self.set(field, value);
        self
    }

    /// Sets a field. The mailbox grows to hold it.
    ///
    /// # Panics
    /// If the value is greater than [`Field::max`].
    pub fn set(&mut self, field: Field, value: impl Into<u128>) {
        let len = field.bytes().end.next_multiple_of(4).max(self.bytes.len());
        self.bytes.resize(len, 0);
        field.write(&mut self.bytes, value.into());
    }

    /// The low 64 bits of a field. What lies beyond the mailbox's end reads as zero.
    pub fn get(&self, field: Field) -> u64 {
        self.get_wide(field) as u64
    }

    /// A field of up to 128 bits, such as a GID.
    pub fn get_wide(&self, field: Field) -> u128 {
        field.read(&self.bytes)
    }

    /// Whether a field is other than zero.
    pub fn has(&self, field: Field) -> bool {
        self.get_wide(field) != 0
    }

    /// The encoded bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The encoded bytes, to be changed in place.
    pub fn as_mut_bytes(&mut self) -> &mut [u8] {
        &mut self.bytes
    }

    /// The 64-bit entries that follow the fixed part of a command: the addresses of its pages.
    pub fn pages(&self) -> impl ExactSizeIterator<Item = u64> + '_ {
        let list = self.bytes.get(self.shape().bytes..).unwrap_or_default();
        list.as_chunks().0.iter().copied().map(u64::from_be_bytes)
    }

    fn shape(&self) -> Shape {
        self.answers.map_or_else(|| self.opcode().command(), Opcode::reply)
    }

    fn lists_pages(&self) -> bool {
        use Opcode as O;
        let with_pages = [
            O::CREATE_MKEY,
            O::CREATE_EQ,
            O::CREATE_CQ,
            O::MODIFY_CQ,
            O::CREATE_QP,
            O::CREATE_RMP,
            O::CREATE_SQ,
            O::CREATE_RQ,
            O::CREATE_XRC_SRQ,
            O::CREATE_UMEM,
        ];
        self.answers.is_none() && with_pages.contains(&self.opcode())
    }
}

impl fmt::Display for Mailbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let header = match self.answers {
            None => write!(f, "{}", self.opcode()).map(|()| command::ALL),
            Some(_) => write!(f, "{}", Status::new(self.get(reply::STATUS) as u8)).map(|()| reply::ALL),
        }?;
        let shape = self.shape();
        let mut unnamed = self.clone();
        if self.lists_pages() {
            unnamed.bytes.truncate(shape.bytes);
        }
        unnamed.set(header[0], 0u8);
        let contexts = shape.contexts.iter().copied().flatten();
        // A context that uses bits of the header has the better name for them.
        let overlap = |a: Range<usize>, b: Range<usize>| a.start < b.end && b.start < a.end;
        let header =
            header.iter().filter(|own| !contexts.clone().any(|field| overlap(own.bits(), field.bits())));
        for &field in header.chain(contexts.clone()) {
            if unnamed.has(field) {
                write!(f, " {field}={:#x}", unnamed.get_wide(field))?;
                unnamed.set(field, 0u8);
            }
        }
        for (index, word) in unnamed.bytes.chunks(4).enumerate() {
            match Field::new("", 0, 32).read(word) {
                0 => {}
                word => write!(f, " bits@{:#x}={word:#x}", index * 32)?,
            }
        }
        match self.pages().len() {
            pages @ 1.. if self.lists_pages() => write!(f, " pages={pages}"),
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for Mailbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::devx::layout::{path, qp, roce_address};

    #[test]
    fn every_bit_that_is_set_is_printed() {
        let mut bytes = Mailbox::new(Opcode::CREATE_QP)
            .with(command::UID, 2u8)
            .with(qp::PD, 7u8)
            .with(path::RGID_RIP, u128::MAX)
            .with(Field::new("reserved", 0x147, 1), true)
            .as_bytes()
            .to_vec();
        bytes.extend([0xaa; 24]);
        assert_eq!(
            Mailbox::from_bytes(bytes).to_string(),
            format!(
                "CREATE_QP uid=0x2 qp.pd=0x7 path.rgid_rip={:#x} bits@0x140=0x1000000 pages=3",
                u128::MAX
            )
        );
    }

    #[test]
    fn short_unknown_and_failed_mailboxes_print() {
        assert_eq!(Mailbox::from_bytes([0x12]).to_string(), "0x1200");
        assert_eq!(
            Mailbox::new(Opcode::TO_RST_QP).with(command::NUMBER, 9u8).to_string(),
            "2RST_QP number=0x9"
        );
        let query = Mailbox::new(Opcode::QUERY_ROCE_ADDRESS).with(roce_address::INDEX, 3u8);
        assert_eq!(query.to_string(), "QUERY_ROCE_ADDRESS roce_address.index=0x3");
        let failed = query.blank_reply().with(reply::STATUS, 3u8).with(reply::SYNDROME, 0xabu8);
        assert_eq!(failed.to_string(), "BAD_PARAMETER syndrome=0xab");
    }
}
