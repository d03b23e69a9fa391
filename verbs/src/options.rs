//! The shape that every set of options shares.

/// Declares a struct of options: private fields, their defaults, and a setter for each. A field marked
/// `optional` is `None` until it is set. It is exported for the crates of this workspace, and is no part of the API.
#[doc(hidden)]
#[macro_export]
macro_rules! options {
    (
        $(#[$attribute:meta])*
        $name:ident {
            $($(#[$doc:meta])* $field:ident: $type:ty = $default:expr,)*
        }
        $(optional {
            $($(#[$optional_doc:meta])* $optional:ident: $optional_type:ty,)*
        })?
    ) => {
        $(#[$attribute])*
        #[derive(Debug, Clone)]
        #[must_use]
        pub struct $name {
            $(pub(crate) $field: $type,)*
            $($(pub(crate) $optional: Option<$optional_type>,)*)?
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* $($($optional: None,)*)? }
            }
        }

        impl $name {
            /// The defaults.
            pub fn new() -> Self {
                Self::default()
            }
            $(
                $(#[$doc])*
                #[doc = concat!("\n\nThe default is `", stringify!($default), "`.")]
                pub fn $field(mut self, $field: $type) -> Self {
                    self.$field = $field;
                    self
                }
            )*
            $($(
                $(#[$optional_doc])*
                pub fn $optional(mut self, $optional: impl Into<Option<$optional_type>>) -> Self {
                    self.$optional = $optional.into();
                    self
                }
            )*)?
        }
    };
}
pub(crate) use options;
