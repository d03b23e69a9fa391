//! Numbers in the device's byte order.

use std::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

macro_rules! big_endian {
    ($($name:ident($native:ty)),*) => {$(
        #[doc = concat!("A `", stringify!($native), "` that is stored big-endian, at any alignment.")]
        #[derive(Default, Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
        #[repr(transparent)]
        pub struct $name([u8; size_of::<$native>()]);

        impl $name {
            /// Zero.
            pub const ZERO: Self = Self::new(0);

            /// Stores `value`.
            #[inline(always)]
            pub const fn new(value: $native) -> Self {
                Self(value.to_be_bytes())
            }

            /// Its value.
            #[inline(always)]
            pub const fn get(self) -> $native {
                <$native>::from_be_bytes(self.0)
            }

            /// Replaces its value.
            #[inline(always)]
            pub const fn set(&mut self, value: $native) {
                *self = Self::new(value);
            }
        }

        impl From<$native> for $name {
            #[inline(always)]
            fn from(value: $native) -> Self {
                Self::new(value)
            }
        }

        impl From<$name> for $native {
            #[inline(always)]
            fn from(value: $name) -> Self {
                value.get()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.get(), f)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:#x}", self.get())
            }
        }
    )*};
}

big_endian!(Be16(u16), Be32(u32), Be64(u64));

impl From<Be32> for u64 {
    #[inline(always)]
    fn from(value: Be32) -> Self {
        value.get().into()
    }
}

/// Gives a structure of the device its conversions from and to bytes.
macro_rules! byte_conversions {
    ($name:ident[$size:literal]) => {
        impl $name {
            /// Reads it from the device's bytes.
            #[inline(always)]
            pub const fn from_bytes(bytes: [u8; $size]) -> Self {
                zerocopy::transmute!(bytes)
            }

            /// The bytes that the device sees.
            #[inline(always)]
            pub const fn to_bytes(self) -> [u8; $size] {
                zerocopy::transmute!(self)
            }
        }
    };
}
pub(crate) use byte_conversions;
