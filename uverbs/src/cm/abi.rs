//! Structures and numbers of `<rdma/rdma_user_cm.h>`, version 4.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::{abi_numbers, abi_structs};

/// `RDMA_PS_TCP`: the ports of reliable connections.
pub const PORT_SPACE_TCP: u16 = 0x0106;
/// The private data of a request, behind the kernel's own header.
pub const CONNECT_DATA_BYTES: usize = 56;
/// The private data of a reply.
pub const ACCEPT_DATA_BYTES: usize = 196;
/// The private data of a rejection.
pub const REJECT_DATA_BYTES: usize = 148;

abi_numbers! {
    /// `RDMA_USER_CM_CMD_*`
    command: u32 {
        CREATE_ID = 0, DESTROY_ID = 1, RESOLVE_ROUTE = 4, CONNECT = 6, LISTEN = 7, ACCEPT = 8, REJECT = 9,
        DISCONNECT = 10, INIT_QP_ATTR = 11, GET_EVENT = 12, SET_OPTION = 14, MIGRATE_ID = 18, QUERY = 19,
        BIND = 20, RESOLVE_ADDR = 21,
    }
    /// `RDMA_CM_EVENT_*`
    event: u32 {
        ADDR_RESOLVED = 0, ADDR_ERROR = 1, ROUTE_RESOLVED = 2, ROUTE_ERROR = 3, CONNECT_REQUEST = 4,
        CONNECT_RESPONSE = 5, CONNECT_ERROR = 6, UNREACHABLE = 7, REJECTED = 8, ESTABLISHED = 9,
        DISCONNECTED = 10, DEVICE_REMOVAL = 11, ADDR_CHANGE = 14, TIMEWAIT_EXIT = 15,
    }
    /// `IB_CM_REJ_*`: the status of a rejection.
    reject_reason: i32 {
        NO_RESOURCES = 3, TIMEOUT = 4, INVALID_SERVICE_ID = 8, STALE_CONN = 10, INVALID_GID = 12,
        INVALID_MTU = 26, CONSUMER_DEFINED = 28,
    }
    /// `RDMA_OPTION_ID_*`, all at level 0.
    option: u32 { TOS = 0 }
    /// `RDMA_USER_CM_QUERY_*`
    query: u32 { ADDR = 0 }
}

/// An array that is too long to have a default.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct Bytes<const N: usize>(pub [u8; N]);

impl<const N: usize> Default for Bytes<N> {
    fn default() -> Self {
        Self::new_zeroed()
    }
}

impl<const N: usize> Bytes<N> {
    /// As much of `start` as fits, and then zeros.
    pub fn padded(start: &[u8]) -> Self {
        Self(std::array::from_fn(|index| start.get(index).copied().unwrap_or(0)))
    }
}

abi_structs! {
    /// Precedes every command.
    Header = rdma_ucm_cmd_hdr[8] { 0 cmd: u32, 4 r#in: u16, 6 out: u16 }
    /// Creates an id. One whose `uid` is 0 gets no events.
    CreateId = rdma_ucm_create_id[24] { 0 uid: u64, 8 response: u64, 16 ps: u16, 18 qp_type: u8, 19 reserved: [u8; 5] }
    /// Destroys an id, and its events that have not been read.
    DestroyId = rdma_ucm_destroy_id[16] { 0 response: u64, 8 id: u32, 12 reserved: u32 }
    /// Gives an id its local address.
    Bind = rdma_ucm_bind[136] { 0 id: u32, 4 addr_size: u16, 6 reserved: u16, 8 addr: Bytes<128> }
    /// Finds the device and the link address that lead to a peer.
    ResolveAddr = rdma_ucm_resolve_addr[272] {
        0 id: u32, 4 timeout_ms: u32, 8 src_size: u16, 10 dst_size: u16, 12 reserved: u32,
        16 src_addr: Bytes<128>, 144 dst_addr: Bytes<128>,
    }
    /// Finds the path to a resolved address.
    ResolveRoute = rdma_ucm_resolve_route[8] { 0 id: u32, 4 timeout_ms: u32 }
    /// Asks about an id.
    Query = rdma_ucm_query[16] { 0 response: u64, 8 id: u32, 12 option: u32 }
    /// An id's addresses and device.
    QueryAddrResponse = rdma_ucm_query_addr_resp[280] {
        0 node_guid: u64, 8 port_num: u8, 9 reserved: u8, 10 pkey: u16, 12 src_size: u16, 14 dst_size: u16,
        16 src_addr: Bytes<128>, 144 dst_addr: Bytes<128>, 272 ibdev_index: u32, 276 reserved1: u32,
    }
    /// What one side offers the other. An event states the two depths from its reader's point of view.
    ConnParam = rdma_ucm_conn_param[272] {
        0 qp_num: u32, 4 qkey: u32, 8 private_data: Bytes<256>, 264 private_data_len: u8, 265 srq: u8,
        266 responder_resources: u8, 267 initiator_depth: u8, 268 flow_control: u8, 269 retry_count: u8,
        270 rnr_retry_count: u8, 271 valid: u8,
    }
    /// Sends a request.
    Connect = rdma_ucm_connect[288] { 0 conn_param: ConnParam, 272 id: u32, 276 reserved: u32, 280 ece: [u32; 2] }
    /// Starts to take requests.
    Listen = rdma_ucm_listen[8] { 0 id: u32, 4 backlog: u32 }
    /// Answers a request, or, with parameters that are not `valid`, confirms the answer.
    Accept = rdma_ucm_accept[296] {
        0 uid: u64, 8 conn_param: ConnParam, 280 id: u32, 284 reserved: u32, 288 ece: [u32; 2],
    }
    /// Turns a request down.
    Reject = rdma_ucm_reject[264] {
        0 id: u32, 4 private_data_len: u8, 5 reason: u8, 6 reserved: [u8; 2], 8 private_data: Bytes<256>,
    }
    /// Ends a connection, or acknowledges that the peer has.
    Disconnect = rdma_ucm_disconnect[4] { 0 id: u32 }
    /// Asks for the attributes with which a queue pair enters a state.
    InitQpAttr = rdma_ucm_init_qp_attr[16] { 0 response: u64, 8 id: u32, 12 qp_state: u32 }
    /// The global part of a path.
    GlobalRoute = ib_uverbs_global_route[24] {
        0 dgid: [u8; 16], 16 flow_label: u32, 20 sgid_index: u8, 21 hop_limit: u8, 22 traffic_class: u8,
        23 reserved: u8,
    }
    /// A path.
    AhAttr = ib_uverbs_ah_attr[32] {
        0 grh: GlobalRoute, 24 dlid: u16, 26 sl: u8, 27 src_path_bits: u8, 28 static_rate: u8, 29 is_global: u8,
        30 port_num: u8, 31 reserved: u8,
    }
    /// The answer to [`InitQpAttr`].
    QpAttr = ib_uverbs_qp_attr[144] {
        0 qp_attr_mask: u32, 4 qp_state: u32, 8 cur_qp_state: u32, 12 path_mtu: u32, 16 path_mig_state: u32,
        20 qkey: u32, 24 rq_psn: u32, 28 sq_psn: u32, 32 dest_qp_num: u32, 36 qp_access_flags: u32,
        40 ah_attr: AhAttr, 72 alt_ah_attr: AhAttr, 104 max_send_wr: u32, 108 max_recv_wr: u32,
        112 max_send_sge: u32, 116 max_recv_sge: u32, 120 max_inline_data: u32, 124 pkey_index: u16,
        126 alt_pkey_index: u16, 128 en_sqd_async_notify: u8, 129 sq_draining: u8, 130 max_rd_atomic: u8,
        131 max_dest_rd_atomic: u8, 132 min_rnr_timer: u8, 133 port_num: u8, 134 timeout: u8, 135 retry_cnt: u8,
        136 rnr_retry: u8, 137 alt_port_num: u8, 138 alt_timeout: u8, 139 reserved: [u8; 5],
    }
    /// Takes the next event.
    GetEvent = rdma_ucm_get_event[8] { 0 response: u64 }
    /// An event. A request carries its listener's `uid`, and the `id` that was made for it.
    Event = rdma_ucm_event_resp[336] {
        0 uid: u64, 8 id: u32, 12 event: u32, 16 status: i32, 20 param: Bytes<304>, 324 reserved: u32,
        328 ece: [u32; 2],
    }
    /// Sets an option.
    SetOption = rdma_ucm_set_option[24] { 0 optval: u64, 8 id: u32, 12 level: u32, 16 optname: u32, 20 optlen: u32 }
    /// Moves an id here from the file `fd`.
    MigrateId = rdma_ucm_migrate_id[16] { 0 response: u64, 8 id: u32, 12 fd: u32 }
}

impl ConnParam {
    /// The used part of the private data.
    pub fn data(&self) -> &[u8] {
        &self.private_data.0[..usize::from(self.private_data_len)]
    }
}

impl Event {
    /// The member of the union that reliable connections use.
    pub fn conn_param(&self) -> ConnParam {
        ConnParam::read_from_prefix(&self.param.0).map(|(param, _)| param).unwrap_or_default()
    }
}
