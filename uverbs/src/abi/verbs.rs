//! The arguments and results of the verbs.
//!
//! A write command goes through `INVOKE_WRITE` without its header. Its leading `response` field stays zero.

crate::abi_numbers! {
    /// `IB_USER_VERBS_CMD_*`, with bit 31 set for the extended form.
    write_command: u32 {
        ALLOC_PD = 3, REG_MR = 9, CREATE_COMP_CHANNEL = 17, REQ_NOTIFY_CQ = 23, QUERY_QP = 25, MODIFY_QP = 26,
        POST_SEND = 28, EX_QUERY_DEVICE = 0x8000_0001,
        CREATE_AH = 5, ALLOC_MW = 14, MODIFY_SRQ = 33,
        EX_CREATE_QP = 0x8000_0018, EX_MODIFY_QP = 0x8000_001a, EX_MODIFY_CQ = 0x8000_0039,
    }
    /// `IB_UVERBS_ACCESS_*`
    access: u32 {
        LOCAL_WRITE = 1, REMOTE_WRITE = 1 << 1, REMOTE_READ = 1 << 2, REMOTE_ATOMIC = 1 << 3, MW_BIND = 1 << 4,
        ON_DEMAND = 1 << 6, RELAXED_ORDERING = 1 << 20,
    }
    /// `IB_UVERBS_QPT_*`
    qp_type: u8 { RC = 2, UC = 3, UD = 4, DRIVER = 0xff }
    /// `IB_UVERBS_QP_CREATE_*`
    qp_create_flag: u32 { CROSS_CHANNEL = 1 << 2, MANAGED_SEND = 1 << 3, MANAGED_RECV = 1 << 4, SQ_SIG_ALL = 1 << 12 }
    /// `IB_UVERBS_CQ_FLAGS_*`
    cq_create_flag: u32 { TIMESTAMP_COMPLETION = 1, IGNORE_OVERRUN = 1 << 1 }
    /// `IB_CQ_*`: the fields of [`ExModifyCq`] that a request sets.
    cq_mask: u32 { MODERATE = 1 }
    /// `IB_SRQ_*`: the fields of [`ModifySrq`] that a request sets.
    srq_mask: u32 { MAX_WR = 1, LIMIT = 1 << 1 }
    /// `IB_UVERBS_SRQT_*`
    srq_type: u8 { BASIC = 0 }
    /// `IB_MW_TYPE_*`
    mw_type: u8 { TYPE_2 = 2 }
    /// `IB_ODP_*`: bits of the first word of [`ExDeviceAttributes::odp_caps`].
    odp_capability: u32 { SUPPORT = 1 }
    /// `IB_ODP_SUPPORT_*`: the operations that may fault, in the words of [`ExDeviceAttributes::odp_caps`] for RC, UC
    /// and UD, which begin with the third.
    odp_operation: u32 { SEND = 1, RECV = 1 << 1, WRITE = 1 << 2, READ = 1 << 3 }
    /// `IB_QP_*`: the fields of [`ModifyQp`] that a request sets.
    qp_mask: u32 {
        STATE = 1, CUR_STATE = 1 << 1, ACCESS_FLAGS = 1 << 3, PKEY_INDEX = 1 << 4, PORT = 1 << 5, QKEY = 1 << 6,
        AV = 1 << 7, PATH_MTU = 1 << 8, TIMEOUT = 1 << 9, RETRY_CNT = 1 << 10, RNR_RETRY = 1 << 11,
        RQ_PSN = 1 << 12, MAX_QP_RD_ATOMIC = 1 << 13, ALT_PATH = 1 << 14, MIN_RNR_TIMER = 1 << 15,
        SQ_PSN = 1 << 16, MAX_DEST_RD_ATOMIC = 1 << 17, PATH_MIG_STATE = 1 << 18, CAP = 1 << 19,
        DEST_QPN = 1 << 20,
    }
    /// `IB_UVERBS_QPF_*`
    port_flag: u8 { GRH_REQUIRED = 1 }
    /// `IB_EVENT_*`
    event: u32 {
        CQ_ERR = 0, QP_FATAL = 1, QP_REQ_ERR = 2, QP_ACCESS_ERR = 3, COMM_EST = 4, SQ_DRAINED = 5, PATH_MIG = 6,
        PATH_MIG_ERR = 7, DEVICE_FATAL = 8, PORT_ACTIVE = 9, PORT_ERR = 10, LID_CHANGE = 11, PKEY_CHANGE = 12,
        SM_CHANGE = 13, SRQ_ERR = 14, SRQ_LIMIT_REACHED = 15, QP_LAST_WQE_REACHED = 16, CLIENT_REREGISTER = 17,
        GID_CHANGE = 18,
    }
}

crate::abi_structs! {
    /// What a device is and how much it holds. The GUIDs are big-endian.
    DeviceAttributes = ib_uverbs_query_device_resp[176] {
        0 fw_ver: u64, 8 node_guid: u64, 16 sys_image_guid: u64, 24 max_mr_size: u64, 32 page_size_cap: u64,
        40 vendor_id: u32, 44 vendor_part_id: u32, 48 hw_ver: u32, 52 max_qp: u32, 56 max_qp_wr: u32,
        60 device_cap_flags: u32, 64 max_sge: u32, 68 max_sge_rd: u32, 72 max_cq: u32, 76 max_cqe: u32,
        80 max_mr: u32, 84 max_pd: u32, 88 max_qp_rd_atom: u32, 92 max_ee_rd_atom: u32, 96 max_res_rd_atom: u32,
        100 max_qp_init_rd_atom: u32, 104 max_ee_init_rd_atom: u32, 108 atomic_cap: u32, 112 max_ee: u32,
        116 max_rdd: u32, 120 max_mw: u32, 124 max_raw_ipv6_qp: u32, 128 max_raw_ethy_qp: u32,
        132 max_mcast_grp: u32, 136 max_mcast_qp_attach: u32, 140 max_total_mcast_qp_attach: u32,
        144 max_ah: u32, 148 max_fmr: u32, 152 max_map_per_fmr: u32, 156 max_srq: u32, 160 max_srq_wr: u32,
        164 max_srq_sge: u32, 168 max_pkeys: u16, 170 local_ca_ack_delay: u8, 171 phys_port_cnt: u8,
        172 reserved: [u8; 4],
    }
    /// The request for [`ExDeviceAttributes`].
    ExQueryDevice = ib_uverbs_ex_query_device[8] { 0 comp_mask: u32, 4 reserved: u32 }
    /// The device's attributes, as far as the extended capability flags.
    ExDeviceAttributes = ib_uverbs_ex_query_device_resp[232] {
        0 base: DeviceAttributes, 176 comp_mask: u32, 180 response_length: u32, 184 odp_caps: [u32; 6],
        208 timestamp_mask: u64, 216 hca_core_clock: u64, 224 device_cap_flags_ex: u64,
    }
    /// The state of a port.
    PortAttributes = ib_uverbs_query_port_resp[40] {
        0 port_cap_flags: u32, 4 max_msg_sz: u32, 8 bad_pkey_cntr: u32, 12 qkey_viol_cntr: u32,
        16 gid_tbl_len: u32, 20 pkey_tbl_len: u16, 22 lid: u16, 24 sm_lid: u16, 26 state: u8, 27 max_mtu: u8,
        28 active_mtu: u8, 29 lmc: u8, 30 max_vl_num: u8, 31 sm_sl: u8, 32 subnet_timeout: u8,
        33 init_type_reply: u8, 34 active_width: u8, 35 active_speed: u8, 36 phys_state: u8, 37 link_layer: u8,
        38 flags: u8, 39 reserved: u8,
    }
    /// The answer of the query-port method. Its tail was reserved before Linux 6.7.
    ExPortAttributes = ib_uverbs_query_port_resp_ex[48] {
        0 legacy_resp: PortAttributes, 40 port_cap_flags2: u16, 42 reserved: [u8; 6],
    }
    /// One used slot of a GID table.
    GidEntry = ib_uverbs_gid_entry[32] {
        0 gid: [u8; 16], 16 gid_index: u32, 20 port_num: u32, 24 gid_type: u32, 28 netdev_ifindex: u32,
    }
    /// Allocates a protection domain.
    AllocPd = ib_uverbs_alloc_pd[8] { 0 response: u64 }
    /// The new protection domain.
    AllocPdResponse = ib_uverbs_alloc_pd_resp[4] { 0 pd_handle: u32 }
    /// Registers memory.
    RegMr = ib_uverbs_reg_mr[40] {
        0 response: u64, 8 start: u64, 16 length: u64, 24 hca_va: u64, 32 pd_handle: u32, 36 access_flags: u32,
    }
    /// The new memory region.
    RegMrResponse = ib_uverbs_reg_mr_resp[12] { 0 mr_handle: u32, 4 lkey: u32, 8 rkey: u32 }
    /// Creates a completion channel.
    CreateCompChannel = ib_uverbs_create_comp_channel[8] { 0 response: u64 }
    /// The new completion channel.
    CreateCompChannelResponse = ib_uverbs_create_comp_channel_resp[4] { 0 fd: u32 }
    /// Arms a completion queue whose driver has no doorbell for it.
    ReqNotifyCq = ib_uverbs_req_notify_cq[8] { 0 cq_handle: u32, 4 solicited_only: u32 }
    /// The sizes of a queue pair's rings.
    QpCapacities = ib_uverbs_qp_cap[20] {
        0 max_send_wr: u32, 4 max_recv_wr: u32, 8 max_send_sge: u32, 12 max_recv_sge: u32,
        16 max_inline_data: u32,
    }
    /// The path to a peer.
    QpDestination = ib_uverbs_qp_dest[32] {
        0 dgid: [u8; 16], 16 flow_label: u32, 20 dlid: u16, 22 reserved: u16, 24 sgid_index: u8,
        25 hop_limit: u8, 26 traffic_class: u8, 27 sl: u8, 28 src_path_bits: u8, 29 static_rate: u8,
        30 is_global: u8, 31 port_num: u8,
    }
    /// Changes the attributes of a queue pair that `attr_mask` names.
    ModifyQp = ib_uverbs_modify_qp[112] {
        0 dest: QpDestination, 32 alt_dest: QpDestination, 64 qp_handle: u32, 68 attr_mask: u32, 72 qkey: u32,
        76 rq_psn: u32, 80 sq_psn: u32, 84 dest_qp_num: u32, 88 qp_access_flags: u32, 92 pkey_index: u16,
        94 alt_pkey_index: u16, 96 qp_state: u8, 97 cur_qp_state: u8, 98 path_mtu: u8, 99 path_mig_state: u8,
        100 en_sqd_async_notify: u8, 101 max_rd_atomic: u8, 102 max_dest_rd_atomic: u8, 103 min_rnr_timer: u8,
        104 port_num: u8, 105 timeout: u8, 106 retry_cnt: u8, 107 rnr_retry: u8, 108 alt_port_num: u8,
        109 alt_timeout: u8, 110 reserved: [u8; 2],
    }
    /// Asks for a queue pair's attributes.
    QueryQp = ib_uverbs_query_qp[16] { 0 response: u64, 8 qp_handle: u32, 12 attr_mask: u32 }
    /// A queue pair's attributes.
    QueryQpResponse = ib_uverbs_query_qp_resp[128] {
        0 dest: QpDestination, 32 alt_dest: QpDestination, 64 max_send_wr: u32, 68 max_recv_wr: u32,
        72 max_send_sge: u32, 76 max_recv_sge: u32, 80 max_inline_data: u32, 84 qkey: u32, 88 rq_psn: u32,
        92 sq_psn: u32, 96 dest_qp_num: u32, 100 qp_access_flags: u32, 104 pkey_index: u16,
        106 alt_pkey_index: u16, 108 qp_state: u8, 109 cur_qp_state: u8, 110 path_mtu: u8,
        111 path_mig_state: u8, 112 sq_draining: u8, 113 max_rd_atomic: u8, 114 max_dest_rd_atomic: u8,
        115 min_rnr_timer: u8, 116 port_num: u8, 117 timeout: u8, 118 retry_cnt: u8, 119 rnr_retry: u8,
        120 alt_port_num: u8, 121 alt_timeout: u8, 122 sq_sig_all: u8, 123 reserved: [u8; 5],
    }
    /// Posts sends through the kernel. With no requests it is Soft-RoCE's doorbell.
    PostSend = ib_uverbs_post_send[24] {
        0 response: u64, 8 qp_handle: u32, 12 wr_count: u32, 16 sge_count: u32, 20 wqe_size: u32,
    }
    /// Allocates a memory window.
    AllocMw = ib_uverbs_alloc_mw[16] { 0 response: u64, 8 pd_handle: u32, 12 mw_type: u8, 13 reserved: [u8; 3] }
    /// The new memory window.
    AllocMwResponse = ib_uverbs_alloc_mw_resp[8] { 0 mw_handle: u32, 4 rkey: u32 }
    /// The global part of an [`AhAttributes`].
    GlobalRoute = ib_uverbs_global_route[24] {
        0 dgid: [u8; 16], 16 flow_label: u32, 20 sgid_index: u8, 21 hop_limit: u8, 22 traffic_class: u8,
        23 reserved: u8,
    }
    /// The path of an address handle.
    AhAttributes = ib_uverbs_ah_attr[32] {
        0 grh: GlobalRoute, 24 dlid: u16, 26 sl: u8, 27 src_path_bits: u8, 28 static_rate: u8, 29 is_global: u8,
        30 port_num: u8, 31 reserved: u8,
    }
    /// Creates an address handle.
    CreateAh = ib_uverbs_create_ah[56] {
        0 response: u64, 8 user_handle: u64, 16 pd_handle: u32, 20 reserved: u32, 24 attr: AhAttributes,
    }
    /// The new address handle.
    CreateAhResponse = ib_uverbs_create_ah_resp[4] { 0 ah_handle: u32 }
    /// Changes the attributes of a shared receive queue that `attr_mask` names.
    ModifySrq = ib_uverbs_modify_srq[16] { 0 srq_handle: u32, 4 attr_mask: u32, 8 max_wr: u32, 12 srq_limit: u32 }
    /// How long a completion queue holds its event back: in entries, and in microseconds.
    CqModeration = ib_uverbs_cq_moderation[4] { 0 cq_count: u16, 2 cq_period: u16 }
    /// Changes the attributes of a completion queue that `attr_mask` names.
    ExModifyCq = ib_uverbs_ex_modify_cq[16] {
        0 cq_handle: u32, 4 attr_mask: u32, 8 attr: CqModeration, 12 reserved: u32,
    }
    /// Creates a queue pair with flags that the ioctl method does not take.
    ExCreateQp = ib_uverbs_ex_create_qp[64] {
        0 user_handle: u64, 8 pd_handle: u32, 12 send_cq_handle: u32, 16 recv_cq_handle: u32, 20 srq_handle: u32,
        24 max_send_wr: u32, 28 max_recv_wr: u32, 32 max_send_sge: u32, 36 max_recv_sge: u32,
        40 max_inline_data: u32, 44 sq_sig_all: u8, 45 qp_type: u8, 46 is_srq: u8, 47 reserved: u8,
        48 comp_mask: u32, 52 create_flags: u32, 56 rwq_ind_tbl_handle: u32, 60 source_qpn: u32,
    }
    /// The new queue pair.
    CreateQpResponse = ib_uverbs_create_qp_resp[32] {
        0 qp_handle: u32, 4 qpn: u32, 8 max_send_wr: u32, 12 max_recv_wr: u32, 16 max_send_sge: u32,
        20 max_recv_sge: u32, 24 max_inline_data: u32, 28 reserved: u32,
    }
    /// The answer to [`ExCreateQp`].
    ExCreateQpResponse = ib_uverbs_ex_create_qp_resp[40] {
        0 base: CreateQpResponse, 32 comp_mask: u32, 36 response_length: u32,
    }
    /// The form of [`ModifyQp`] that has an answer.
    ExModifyQp = ib_uverbs_ex_modify_qp[120] { 0 base: ModifyQp, 112 rate_limit: u32, 116 reserved: u32 }
    /// The answer to [`ExModifyQp`].
    ExModifyQpResponse = ib_uverbs_ex_modify_qp_resp[8] { 0 comp_mask: u32, 4 response_length: u32 }
    /// What a read from the asynchronous event descriptor yields.
    AsyncEvent = ib_uverbs_async_event_desc[16] { 0 element: u64, 8 event_type: u32, 12 reserved: u32 }
    /// What a read from a completion channel yields.
    CompletionEvent = ib_uverbs_comp_event_desc[8] { 0 cq_handle: u64 }
}
