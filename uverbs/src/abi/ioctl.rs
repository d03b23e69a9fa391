//! The framing of `RDMA_VERBS_IOCTL`, and the objects, methods and attributes that it names.

/// The request number: `_IOWR(0x1b, 1, struct ib_uverbs_ioctl_hdr)`.
pub const RDMA_VERBS_IOCTL: u32 = 0xc018_1b01;

/// An input of at most this many bytes travels in [`Attribute::data`]; a longer one is a pointer.
pub const INLINE_INPUT_BYTES: usize = 8;

crate::abi_structs! {
    /// The start of a request. `num_attrs` [`Attribute`]s follow it.
    Header = ib_uverbs_ioctl_hdr[24] {
        0 length: u16, 2 object_id: u16, 4 method_id: u16, 6 num_attrs: u16,
        8 reserved1: u64, 16 driver_id: u32, 20 reserved2: u32,
    }
    /// One argument or result: a value, a pointer, a handle or a file descriptor.
    Attribute = ib_uverbs_attr[16] { 0 attr_id: u16, 2 len: u16, 4 flags: u16, 6 attr_data: u16, 8 data: u64 }
}

/// A method of one kind of object.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Method {
    /// The object's id.
    pub object: u16,
    /// The method's id within the object.
    pub id: u16,
}

/// The methods that every kernel from 6.1 on has.
pub mod method {
    use super::{Method, object};

    macro_rules! methods {
        ($($name:ident = $object:ident . $id:literal),* $(,)?) => {$(
            #[doc = concat!("Method ", $id, " of `UVERBS_OBJECT_", stringify!($object), "`.")]
            pub const $name: Method = Method { object: object::$object, id: $id };
        )*};
    }
    methods! {
        INVOKE_WRITE = DEVICE.0, QUERY_PORT = DEVICE.2, GET_CONTEXT = DEVICE.3, QUERY_GID_TABLE = DEVICE.5,
        PD_DESTROY = PD.0,
        CQ_CREATE = CQ.0, CQ_DESTROY = CQ.1,
        QP_CREATE = QP.0, QP_DESTROY = QP.1,
        SRQ_CREATE = SRQ.0, SRQ_DESTROY = SRQ.1,
        AH_DESTROY = AH.0,
        MR_DESTROY = MR.1, REG_DMABUF_MR = MR.4,
        MW_DESTROY = MW.0,
        ASYNC_EVENT_ALLOC = ASYNC_EVENT.0,
    }
}

crate::abi_numbers! {
    /// `UVERBS_OBJECT_*`
    object: u16 { DEVICE = 0, PD = 1, CQ = 3, QP = 4, SRQ = 5, AH = 6, MR = 7, MW = 8, ASYNC_EVENT = 16 }
    /// `UVERBS_ATTR_F_*`
    attribute_flag: u16 { MANDATORY = 1, VALID_OUTPUT = 2 }
    /// The attributes that carry a driver's own structures.
    driver: u16 { UHW_IN = 0x1000, UHW_OUT = 0x1001 }
    /// Attributes of [`method::INVOKE_WRITE`].
    invoke_write: u16 { CORE_IN = 0, CORE_OUT = 1, WRITE_CMD = 2 }
    /// Attributes of [`method::QUERY_PORT`].
    query_port: u16 { PORT_NUM = 0, RESP = 1 }
    /// Attributes of [`method::GET_CONTEXT`].
    get_context: u16 { NUM_COMP_VECTORS = 0, CORE_SUPPORT = 1 }
    /// Attributes of [`method::QUERY_GID_TABLE`].
    query_gid_table: u16 { ENTRY_SIZE = 0, FLAGS = 1, RESP_ENTRIES = 2, RESP_NUM_ENTRIES = 3 }
    /// Attributes of [`method::CQ_CREATE`].
    create_cq: u16 {
        HANDLE = 0, CQE = 1, USER_HANDLE = 2, COMP_CHANNEL = 3, COMP_VECTOR = 4, FLAGS = 5, RESP_CQE = 6,
    }
    /// Attributes of [`method::QP_CREATE`].
    create_qp: u16 {
        HANDLE = 0, PD_HANDLE = 2, SRQ_HANDLE = 3, SEND_CQ_HANDLE = 4, RECV_CQ_HANDLE = 5, USER_HANDLE = 7,
        CAP = 8, TYPE = 9, FLAGS = 10, RESP_CAP = 13, RESP_QP_NUM = 14,
    }
    /// Attributes of [`method::SRQ_CREATE`].
    create_srq: u16 {
        HANDLE = 0, PD_HANDLE = 1, USER_HANDLE = 4, MAX_WR = 5, MAX_SGE = 6, LIMIT = 7, TYPE = 9,
        RESP_MAX_WR = 11, RESP_MAX_SGE = 12,
    }
    /// Attributes of [`method::REG_DMABUF_MR`].
    reg_dmabuf_mr: u16 {
        HANDLE = 0, PD_HANDLE = 1, OFFSET = 2, LENGTH = 3, IOVA = 4, FD = 5, ACCESS_FLAGS = 6, RESP_LKEY = 7,
        RESP_RKEY = 8,
    }
    /// Attributes of the core's destroy methods. Only queues have a response.
    destroy: u16 { HANDLE = 0, RESP = 1 }
    /// Attributes of [`method::ASYNC_EVENT_ALLOC`].
    alloc_async_event: u16 { FD_HANDLE = 0 }
}
