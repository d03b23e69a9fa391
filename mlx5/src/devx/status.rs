//! How the firmware says that a command failed.

use std::fmt;

/// The first byte of a reply. It prints as its name.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Status(u8);

macro_rules! statuses {
    ($($name:ident = $code:literal: $meaning:literal,)*) => {
        impl Status {
            $(#[doc = concat!("Means that ", $meaning, ".")] pub const $name: Self = Self($code);)*

            fn describe(self) -> Option<(&'static str, &'static str)> {
                match self.0 {
                    $($code => Some((stringify!($name), $meaning)),)*
                    _ => None,
                }
            }
        }
    };
}

statuses! {
    OK = 0x00: "the command succeeded",
    INTERNAL_ERROR = 0x01: "the firmware failed",
    BAD_OPCODE = 0x02: "this adapter lacks the command or its modifier",
    BAD_PARAMETER = 0x03: "a field is out of range or unsupported",
    BAD_SYSTEM_STATE = 0x04: "the adapter is not in a state to run the command",
    BAD_RESOURCE = 0x05: "an object that the command names does not exist, or is another user's",
    RESOURCE_BUSY = 0x06: "the object is busy",
    LIMIT_EXCEEDED = 0x08: "a size or a count is beyond the adapter's capabilities",
    BAD_RESOURCE_STATE = 0x09: "the object is in the wrong state, or is still in use",
    BAD_INDEX = 0x0a: "an index lies outside its table",
    NO_RESOURCES = 0x0f: "the adapter has run out of such objects",
    BAD_QP_STATE = 0x10: "the queue pair is not in the state from which this transition starts",
    BAD_PACKET = 0x30: "the management packet was malformed",
    BAD_CQ_SIZE = 0x40: "the completion queue holds more entries than its new size",
    BAD_INPUT_LENGTH = 0x50: "the command's mailbox is too short",
    BAD_OUTPUT_LENGTH = 0x51: "there is too little room for the reply",
}

impl Status {
    /// The status with this code, whether or not it has a name here.
    pub const fn new(code: u8) -> Self {
        Self(code)
    }

    /// Its code.
    pub const fn code(self) -> u8 {
        self.0
    }

    /// What it means, as a clause.
    pub fn meaning(self) -> &'static str {
        self.describe().map_or("the status is not a known one", |(_, meaning)| meaning)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.describe() {
            Some((name, _)) => f.write_str(name),
            None => write!(f, "STATUS_{:#04x}", self.0),
        }
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
