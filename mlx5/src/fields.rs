//! Printing a queue entry field by field.

use std::fmt::{self, Display};
use std::ops::Range;

/// One field of a WQE or a CQE.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Field {
    /// The segment that holds it.
    pub segment: &'static str,
    /// Its name.
    pub name: &'static str,
    /// The bytes of the entry that hold it.
    pub bytes: Range<usize>,
    /// What those bytes mean.
    pub value: String,
}

/// Collects the fields of an entry, segment by segment.
#[derive(Default)]
pub(crate) struct FieldList {
    pub(crate) fields: Vec<Field>,
    segment: &'static str,
    base: usize,
}

impl FieldList {
    pub(crate) fn segment(&mut self, name: &'static str, offset: usize) -> &mut Self {
        (self.segment, self.base) = (name, offset);
        self
    }

    /// Adds a field whose `bytes` count from the start of the segment.
    pub(crate) fn add(&mut self, bytes: Range<usize>, name: &'static str, value: impl Display) -> &mut Self {
        let bytes = self.base + bytes.start..self.base + bytes.end;
        self.fields.push(Field { segment: self.segment, name, bytes, value: value.to_string() });
        self
    }

    pub(crate) fn hex(
        &mut self,
        bytes: Range<usize>,
        name: &'static str,
        value: impl Into<u64>,
    ) -> &mut Self {
        self.add(bytes, name, format_args!("{:#x}", value.into()))
    }
}

/// The name of a code, or the code itself where it has none.
pub(crate) fn named<T: Display>(code: u8, lookup: fn(u8) -> Option<T>) -> String {
    lookup(code).map_or_else(|| format!("unknown ({code:#04x})"), |name| name.to_string())
}

/// Prints each field beside its offset and its bytes, under the name of its segment.
pub(crate) fn print(f: &mut fmt::Formatter<'_>, entry: &[u8], fields: &[Field]) -> fmt::Result {
    const BYTES_PER_LINE: usize = 8;
    let mut segment = "";
    for field in fields {
        if std::mem::replace(&mut segment, field.segment) != field.segment {
            writeln!(f, "{segment}")?;
        }
        for (line, bytes) in entry[field.bytes.clone()].chunks(BYTES_PER_LINE).enumerate() {
            let offset = field.bytes.start + line * BYTES_PER_LINE;
            let hex = bytes.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(" ");
            match line {
                0 => writeln!(f, "  {offset:>4}  {hex:<23}  {:<16} {}", field.name, field.value)?,
                _ => writeln!(f, "  {offset:>4}  {hex}")?,
            }
        }
    }
    Ok(())
}
