//! The firmware's commands, with the size and the contents of their mailboxes.

use std::fmt;

use super::{Field, layout};

/// A firmware command.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Opcode(u16);

/// One direction of a command.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// The size, less any list at the end.
    pub(super) bytes: usize,
    pub(super) contexts: &'static [&'static [Field]],
}

impl Shape {
    const HEADER: Self = Self { bytes: 16, contexts: &[] };
}

impl Opcode {
    /// The command with this number, whether or not it has a name here.
    pub const fn new(number: u16) -> Self {
        Self(number)
    }

    /// Its number.
    pub const fn number(self) -> u16 {
        self.0
    }

    /// The size of its mailbox, less any list of pages. For a command with no name here, that of the header.
    pub fn command_bytes(self) -> usize {
        self.command().bytes
    }

    /// The size of its reply, less any list.
    pub fn reply_bytes(self) -> usize {
        self.reply().bytes
    }

    pub(super) fn command(self) -> Shape {
        self.describe().map_or(Shape::HEADER, |(_, command, _)| command)
    }

    pub(super) fn reply(self) -> Shape {
        self.describe().map_or(Shape::HEADER, |(_, _, reply)| reply)
    }
}

impl fmt::Display for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.describe() {
            // The firmware's own names for these two begin with a digit.
            Some((name, ..)) if name.starts_with("TO_") => write!(f, "2{}", &name[3..]),
            Some((name, ..)) => f.write_str(name),
            None => write!(f, "{:#x}", self.0),
        }
    }
}

impl fmt::Debug for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

macro_rules! opcodes {
    ($(
        $name:ident = $number:literal:
        $command_bytes:literal $([$($given:ident),*])? => $reply_bytes:literal $([$($returned:ident),*])?,
    )*) => {
        impl Opcode {
            $(
                #[doc = concat!("Command `", stringify!($number), "`.")]
                $($(#[doc = concat!("Takes [`layout::", stringify!($given), "`].")])*)?
                $($(#[doc = concat!("Returns [`layout::", stringify!($returned), "`].")])*)?
                pub const $name: Self = Self($number);
            )*

            fn describe(self) -> Option<(&'static str, Shape, Shape)> {
                match self.0 {
                    $($number => Some((
                        stringify!($name),
                        Shape { bytes: $command_bytes, contexts: &[$($(layout::$given::ALL),*)?] },
                        Shape { bytes: $reply_bytes, contexts: &[$($(layout::$returned::ALL),*)?] },
                    )),)*
                    _ => None,
                }
            }
        }
    };
}

opcodes! {
    QUERY_HCA_CAP = 0x100: 16 => 4112,
    QUERY_ADAPTER = 0x101: 16 => 272,
    INIT_HCA = 0x102: 32 => 16,
    TEARDOWN_HCA = 0x103: 16 => 16,
    ENABLE_HCA = 0x104: 16 => 16,
    DISABLE_HCA = 0x105: 16 => 16,
    QUERY_PAGES = 0x107: 16 => 16,
    MANAGE_PAGES = 0x108: 16 => 16,
    SET_HCA_CAP = 0x109: 4112 => 16,
    QUERY_ISSI = 0x10a: 16 => 112,
    SET_ISSI = 0x10b: 16 => 16,
    CREATE_MKEY = 0x200: 272 [create_mkey, mkey] => 16,
    QUERY_MKEY = 0x201: 16 => 304 [mkey],
    DESTROY_MKEY = 0x202: 16 => 16,
    QUERY_SPECIAL_CONTEXTS = 0x203: 16 => 32,
    CREATE_EQ = 0x301: 272 [eq] => 16,
    DESTROY_EQ = 0x302: 16 => 16,
    CREATE_CQ = 0x400: 272 [cq] => 16,
    DESTROY_CQ = 0x401: 16 => 16,
    QUERY_CQ = 0x402: 16 => 272 [cq],
    MODIFY_CQ = 0x403: 272 [modify_cq, cq] => 16,
    CREATE_QP = 0x500: 272 [optional, qp, path] => 16,
    DESTROY_QP = 0x501: 16 => 16,
    RST2INIT_QP = 0x502: 272 [optional, qp, path] => 16,
    INIT2RTR_QP = 0x503: 272 [optional, qp, path] => 16,
    RTR2RTS_QP = 0x504: 272 [optional, qp, path] => 16,
    RTS2RTS_QP = 0x505: 272 [optional, qp, path] => 16,
    SQERR2RTS_QP = 0x506: 272 [optional, qp, path] => 16,
    TO_ERR_QP = 0x507: 16 => 16,
    TO_RST_QP = 0x50a: 16 => 16,
    QUERY_QP = 0x50b: 16 => 272 [qp, path],
    MAD_IFC = 0x50d: 272 => 272,
    INIT2INIT_QP = 0x50e: 272 [optional, qp, path] => 16,
    ARM_RQ = 0x703: 16 => 16,
    CREATE_XRC_SRQ = 0x705: 272 => 16,
    DESTROY_XRC_SRQ = 0x706: 16 => 16,
    CREATE_DCT = 0x710: 128 [dct] => 16,
    DESTROY_DCT = 0x711: 16 => 16,
    DRAIN_DCT = 0x712: 16 => 16,
    QUERY_DCT = 0x713: 16 => 128 [dct],
    QUERY_VPORT_STATE = 0x750: 16 => 16,
    MODIFY_VPORT_STATE = 0x751: 16 => 16,
    QUERY_NIC_VPORT_CONTEXT = 0x754: 16 => 272 [nic_vport],
    MODIFY_NIC_VPORT_CONTEXT = 0x755: 512 => 16,
    QUERY_ROCE_ADDRESS = 0x760: 16 [roce_address] => 48 [roce_address],
    SET_ROCE_ADDRESS = 0x761: 48 [roce_address] => 16,
    QUERY_HCA_VPORT_CONTEXT = 0x762: 16 => 528 [hca_vport],
    MODIFY_HCA_VPORT_CONTEXT = 0x763: 528 [hca_vport] => 16,
    QUERY_HCA_VPORT_GID = 0x764: 16 => 16,
    QUERY_HCA_VPORT_PKEY = 0x765: 16 => 16,
    QUERY_VNIC_ENV = 0x76f: 16 => 528,
    QUERY_VPORT_COUNTER = 0x770: 32 => 528,
    ALLOC_Q_COUNTER = 0x771: 16 => 16,
    DEALLOC_Q_COUNTER = 0x772: 16 => 16,
    QUERY_Q_COUNTER = 0x773: 32 => 256,
    ALLOC_PD = 0x800: 16 => 16,
    DEALLOC_PD = 0x801: 16 => 16,
    ALLOC_UAR = 0x802: 16 => 16,
    DEALLOC_UAR = 0x803: 16 => 16,
    ACCESS_REG = 0x805: 16 => 16,
    ATTACH_TO_MCG = 0x806: 32 => 16,
    DETACH_FROM_MCG = 0x807: 32 => 16,
    NOP = 0x80d: 16 => 16,
    ALLOC_XRCD = 0x80e: 16 => 16,
    DEALLOC_XRCD = 0x80f: 16 => 16,
    ALLOC_TRANSPORT_DOMAIN = 0x816: 16 => 16,
    DEALLOC_TRANSPORT_DOMAIN = 0x817: 16 => 16,
    CREATE_TIR = 0x900: 272 => 16,
    MODIFY_TIR = 0x901: 272 => 16,
    DESTROY_TIR = 0x902: 16 => 16,
    CREATE_SQ = 0x904: 272 [sq, wq] => 16,
    MODIFY_SQ = 0x905: 272 [sq] => 16,
    DESTROY_SQ = 0x906: 16 => 16,
    CREATE_RQ = 0x908: 272 [wq] => 16,
    MODIFY_RQ = 0x909: 272 => 16,
    DESTROY_RQ = 0x90a: 16 => 16,
    CREATE_RMP = 0x90c: 272 [rmp, wq] => 16,
    MODIFY_RMP = 0x90d: 272 [modify_rmp, rmp, wq] => 16,
    DESTROY_RMP = 0x90e: 16 => 16,
    QUERY_RMP = 0x90f: 16 => 272 [rmp, wq],
    CREATE_TIS = 0x912: 192 => 16,
    MODIFY_TIS = 0x913: 192 => 16,
    DESTROY_TIS = 0x914: 16 => 16,
    CREATE_RQT = 0x916: 272 => 16,
    MODIFY_RQT = 0x917: 272 => 16,
    DESTROY_RQT = 0x918: 16 => 16,
    SET_FLOW_TABLE_ROOT = 0x92f: 64 => 16,
    CREATE_FLOW_TABLE = 0x930: 64 => 16,
    DESTROY_FLOW_TABLE = 0x931: 64 => 16,
    CREATE_FLOW_GROUP = 0x933: 1024 => 16,
    DESTROY_FLOW_GROUP = 0x934: 64 => 16,
    SET_FLOW_TABLE_ENTRY = 0x936: 816 => 16,
    DELETE_FLOW_TABLE_ENTRY = 0x938: 64 => 16,
    MODIFY_FLOW_TABLE = 0x93c: 64 => 16,
    CREATE_GENERAL_OBJECT = 0xa00: 16 => 16,
    MODIFY_GENERAL_OBJECT = 0xa01: 16 => 16,
    QUERY_GENERAL_OBJECT = 0xa02: 16 => 16,
    DESTROY_GENERAL_OBJECT = 0xa03: 16 => 16,
    CREATE_UCTX = 0xa04: 64 => 16,
    DESTROY_UCTX = 0xa06: 16 => 16,
    CREATE_UMEM = 0xa08: 48 [umem] => 16,
    DESTROY_UMEM = 0xa0a: 16 => 16,
}
