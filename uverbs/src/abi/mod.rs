//! Structures and numbers of the kernel's `<rdma/*.h>` headers, in native byte order.
//!
//! Fields keep the kernel's names, so that its headers and sources document them.

pub mod ioctl;
pub mod timers;
pub mod verbs;

/// Where the kernel's header puts each field of one structure.
#[derive(Debug, Clone, Copy)]
pub struct Layout {
    /// The structure's name in C.
    pub c_name: &'static str,
    /// Its size in bytes. A newer header may have added fields behind it.
    pub size: usize,
    /// Each field's name, offset and size.
    pub fields: &'static [(&'static str, usize, usize)],
}

/// Declares kernel structures, asserts their sizes and offsets, and lists them in a `LAYOUTS` constant, from
/// which the same numbers are checked against the C headers.
#[doc(hidden)]
#[macro_export]
macro_rules! abi_structs {
    ($(
        $(#[$attribute:meta])*
        $name:ident = $c_name:ident[$size:literal] { $($offset:literal $field:ident: $type:ty),* $(,)? }
    )*) => {
        $(
            $(#[$attribute])*
            #[doc = concat!("\n\n`struct ", stringify!($c_name), "`")]
            #[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
            #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable, zerocopy::KnownLayout)]
            #[repr(C)]
            pub struct $name {
                $(#[doc = concat!("At byte ", $offset, ".")] pub $field: $type,)*
            }
            const _: () = {
                assert!(size_of::<$name>() == $size);
                $(assert!(std::mem::offset_of!($name, $field) == $offset);)*
            };
        )*
        /// The layout of every structure in this module.
        pub const LAYOUTS: &[$crate::abi::Layout] = &[$($crate::abi::Layout {
            c_name: stringify!($c_name),
            size: $size,
            fields: &[$((stringify!($field), $offset, size_of::<$type>())),*],
        }),*];
    };
}

/// Declares a module of numbers that keep the kernel's names.
#[doc(hidden)]
#[macro_export]
macro_rules! abi_numbers {
    ($($(#[$attribute:meta])* $module:ident: $type:ty { $($name:ident = $value:expr),* $(,)? })*) => {$(
        $(#[$attribute])*
        pub mod $module {
            $(#[doc = concat!("`", stringify!($value), "`")] pub const $name: $type = $value;)*
        }
    )*};
}
