//! The shape that every public set of flags shares.

/// Declares a set of flags that can hold no unknown bit, and whose signatures name no other crate. It is exported
/// for the crates of this workspace, and is no part of the API.
#[doc(hidden)]
#[macro_export]
macro_rules! flags {
    ($(
        $(#[$attribute:meta])*
        $name:ident { $($(#[$doc:meta])* $flag:ident = $bits:expr,)* }
    )*) => {$(
        $(#[$attribute])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        pub struct $name(u32);

        impl $name {
            $($(#[$doc])* pub const $flag: Self = Self($bits);)*

            /// No flag.
            pub const fn empty() -> Self {
                Self(0)
            }

            /// Every flag, including those that a later release adds.
            pub const fn all() -> Self {
                Self($(Self::$flag.0)|*)
            }

            /// The flags among `bits`. Other bits are dropped.
            pub const fn from_bits_truncate(bits: u32) -> Self {
                Self(bits & Self::all().0)
            }

            /// Its bits.
            pub const fn bits(self) -> u32 {
                self.0
            }

            /// Whether it has no flag.
            pub const fn is_empty(self) -> bool {
                self.0 == 0
            }

            /// Whether it has every flag of `other`.
            pub const fn contains(self, other: Self) -> bool {
                self.0 & other.0 == other.0
            }

            /// Whether it has any flag of `other`.
            pub const fn intersects(self, other: Self) -> bool {
                self.0 & other.0 != 0
            }

            /// As `|`, for constants.
            #[must_use]
            pub const fn union(self, other: Self) -> Self {
                Self(self.0 | other.0)
            }

            /// The names of its flags.
            pub fn names(self) -> impl Iterator<Item = &'static str> {
                let flags = [$((Self::$flag, stringify!($flag))),*];
                flags.into_iter().filter_map(move |(flag, name)| self.contains(flag).then_some(name))
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "{}({})", stringify!($name), self.names().collect::<Vec<_>>().join(" | "))
            }
        }

        $crate::flags!(@operator $name, BitOr::bitor, BitOrAssign::bitor_assign, |left, right| left | right);
        $crate::flags!(@operator $name, BitAnd::bitand, BitAndAssign::bitand_assign, |left, right| left & right);
        $crate::flags!(@operator $name, Sub::sub, SubAssign::sub_assign, |left, right| left & !right);
    )*};
    (
        @operator $name:ident, $trait:ident::$method:ident, $assign_trait:ident::$assign:ident,
        |$left:ident, $right:ident| $result:expr
    ) => {
        impl std::ops::$trait for $name {
            type Output = Self;

            #[inline]
            fn $method(self, other: Self) -> Self {
                let ($left, $right) = (self.0, other.0);
                Self($result)
            }
        }

        impl std::ops::$assign_trait for $name {
            #[inline]
            fn $assign(&mut self, other: Self) {
                *self = std::ops::$trait::$method(*self, other);
            }
        }
    };
}

#[cfg(test)]
mod tests {
    use crate::Access;

    #[test]
    fn flags_combine_as_sets_and_hold_no_unknown_bit() {
        let both = Access::READ | Access::WRITE;
        assert_eq!(format!("{both:?}"), "Access(WRITE | READ)");
        assert_eq!(Access::from_bits_truncate(u32::MAX), both | Access::ATOMIC);
        assert_eq!((Access::all() - both, both & Access::ATOMIC), (Access::ATOMIC, Access::empty()));
        assert!(both.intersects(Access::all()) && !both.contains(Access::all()));
    }
}
