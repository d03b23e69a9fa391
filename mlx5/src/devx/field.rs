//! Bit fields of big-endian firmware structures.

use std::fmt::{self, Write};
use std::ops::Range;

/// A named run of bits in a [`Mailbox`](super::Mailbox). Bit 0 is the top bit of the first byte.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Field {
    name: &'static str,
    offset: u32,
    width: u32,
}

impl Field {
    /// A field that [`layout`](super::layout) lacks.
    ///
    /// # Panics
    /// If it is empty or touches more than 16 bytes.
    pub const fn new(name: &'static str, offset: u32, width: u32) -> Self {
        assert!(width != 0 && width <= 128 - offset % 8, "a field covers from 1 bit to 16 bytes");
        Self { name, offset, width }
    }

    /// Its bits.
    pub fn bits(self) -> Range<usize> {
        self.offset as usize..self.offset as usize + self.width as usize
    }

    /// The greatest value that it holds.
    pub fn max(self) -> u128 {
        u128::MAX >> (128 - self.width)
    }

    pub(super) fn bytes(self) -> Range<usize> {
        self.bits().start / 8..self.bits().end.div_ceil(8)
    }

    fn shift(self) -> usize {
        self.bytes().end * 8 - self.bits().end
    }

    fn surroundings(self, bytes: &[u8]) -> u128 {
        self.bytes().fold(0, |word, at| word << 8 | u128::from(bytes.get(at).copied().unwrap_or(0)))
    }

    /// Bits beyond the end of `bytes` read as zero.
    pub(super) fn read(self, bytes: &[u8]) -> u128 {
        self.surroundings(bytes) >> self.shift() & self.max()
    }

    pub(super) fn write(self, bytes: &mut [u8], value: u128) {
        assert!(value <= self.max(), "{value:#x} does not fit the {} bits of {self}", self.width);
        let word = self.surroundings(bytes) & !(self.max() << self.shift()) | value << self.shift();
        bytes[self.bytes()].copy_from_slice(&word.to_be_bytes()[16 - self.bytes().len()..]);
    }
}

/// Prints the name, such as `qp.log_sq_size`.
impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name.trim_start_matches("command.").trim_start_matches("reply.");
        name.chars().try_for_each(|letter| f.write_char(letter.to_ascii_lowercase()))
    }
}

/// Declares a module for each structure: `name @ first bit { FIELD = offset / width, }`.
macro_rules! layouts {
    ($(
        $(#[$attribute:meta])*
        $module:ident @ $base:literal { $($name:ident = $offset:literal / $width:literal,)* }
    )*) => {$(
        $(#[$attribute])*
        pub mod $module {
            use $crate::devx::Field;
            $(
                #[doc = concat!($width, " bits, from bit ", stringify!($offset), " of the structure.")]
                pub const $name: Field =
                    Field::new(concat!(stringify!($module), ".", stringify!($name)), $base + $offset, $width);
            )*
            /// Every field, in order.
            pub const ALL: &[Field] = &[$($name),*];
        }
    )*};
}
pub(super) use layouts;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::devx::capability::Page;
    use crate::devx::layout::{cq, dct, mkey, path, qp, wq};

    #[test]
    fn a_field_that_straddles_bytes_leaves_its_neighbours_alone() {
        let (field, mut bytes) = (Field::new("x", 6, 12), [0xff; 3]);
        field.write(&mut bytes, 0x801);
        assert_eq!(bytes, [0xfe, 0x00, 0x7f]);
        assert_eq!(field.read(&bytes), 0x801);
        assert_eq!(field.read(&bytes[..1]), 0x800);
    }

    #[test]
    #[should_panic(expected = "0x10 does not fit the 4 bits of qp.log_sq_size")]
    fn a_value_is_never_truncated() {
        qp::LOG_SQ_SIZE.write(&mut [0; 272], 16);
    }

    #[test]
    fn no_two_fields_of_a_structure_overlap() {
        let pages = Page::ALL.map(|page| page.fields);
        for fields in [cq::ALL, qp::ALL, path::ALL, mkey::ALL, dct::ALL, wq::ALL].iter().chain(&pages) {
            for pair in fields.windows(2) {
                assert!(pair[0].bits().end <= pair[1].bits().start, "{} and {}", pair[0], pair[1]);
            }
        }
    }
}
