//! The adapter's capabilities, under the names that Linux's `mlx5_ifc.h` gives them.
//!
//! `QUERY_HCA_CAP` returns one [`Page`] at a time. Each module holds the fields of the page of its name.

use super::field::layouts;
use super::layout::command;
use super::{Field, Mailbox, Opcode};

/// One page of capabilities.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page {
    /// Its name.
    pub name: &'static str,
    /// Its number in `QUERY_HCA_CAP`.
    pub number: u16,
    /// Its fields.
    pub fields: &'static [Field],
    /// The general capability without which the adapter lacks this page.
    pub needs: Option<Field>,
}

impl Page {
    /// Limits, transports and most features.
    pub const GENERAL: Self = Self { name: "general", number: 0, fields: general::ALL, needs: None };
    /// Stateless Ethernet offloads.
    pub const ETHERNET: Self =
        Self { name: "ethernet", number: 1, fields: ethernet::ALL, needs: Some(general::ETH_NET_OFFLOADS) };
    /// Atomic operations and their sizes.
    pub const ATOMIC: Self =
        Self { name: "atomic", number: 3, fields: atomic::ALL, needs: Some(general::ATOMIC) };
    /// RoCE versions and the GID table.
    pub const ROCE: Self = Self { name: "roce", number: 4, fields: roce::ALL, needs: Some(general::ROCE) };
    /// Every page whose fields have names here.
    pub const ALL: [Self; 4] = [Self::GENERAL, Self::ETHERNET, Self::ATOMIC, Self::ROCE];

    /// The command that reads the values now in force, as opposed to the greatest that could be set.
    pub fn query(&self) -> Mailbox {
        Mailbox::new(Opcode::QUERY_HCA_CAP).with(command::OP_MOD, self.number << 1 | 1)
    }
}

layouts! {
    /// Fields of [`Page::GENERAL`].
    general @ 0x80 {
        SHARED_OBJECT_TO_USER_OBJECT_ALLOWED = 0x10 / 1, VHCA_RESOURCE_MANAGER = 0x1f / 1,
        HCA_CAP_2 = 0x20 / 1, DTOR = 0x22 / 1, VHCA_ID = 0x30 / 16, LOG_MAX_SRQ_SZ = 0x80 / 8,
        LOG_MAX_QP_SZ = 0x88 / 8, EVENT_CAP = 0x90 / 1, ISOLATE_VL_TC_NEW = 0x93 / 1,
        PRIO_TAG_REQUIRED = 0x98 / 1, LOG_MAX_QP = 0x9b / 5, ECE_SUPPORT = 0xa3 / 1,
        REG_C_PRESERVE = 0xa9 / 1, LOG_MAX_SRQ = 0xab / 5, UPLINK_FOLLOW = 0xb1 / 1,
        TS_CQE_TO_DEST_CQN = 0xb2 / 1, SHAMPO = 0xba / 1, MAX_SGL_FOR_OPTIMIZED_PERFORMANCE = 0xc0 / 8,
        LOG_MAX_CQ_SZ = 0xc8 / 8, RELAXED_ORDERING_WRITE_UMR = 0xd0 / 1, RELAXED_ORDERING_READ_UMR = 0xd1 / 1,
        LOG_MAX_CQ = 0xdb / 5, LOG_MAX_EQ_SZ = 0xe0 / 8, RELAXED_ORDERING_WRITE = 0xe8 / 1,
        RELAXED_ORDERING_READ = 0xe9 / 1, LOG_MAX_MKEY = 0xea / 6, DUMP_FILL_MKEY = 0xf8 / 1,
        FAST_TEARDOWN = 0xfb / 1, LOG_MAX_EQ = 0xfc / 4, MAX_INDIRECTION = 0x100 / 8,
        FIXED_BUFFER_SIZE = 0x108 / 1, LOG_MAX_MRW_SZ = 0x109 / 7, FORCE_TEARDOWN = 0x110 / 1,
        LOG_MAX_BSF_LIST_SIZE = 0x112 / 6, UMR_EXTENDED_TRANSLATION_OFFSET = 0x118 / 1, NULL_MKEY = 0x119 / 1,
        LOG_MAX_KLM_LIST_SIZE = 0x11a / 6, LOG_MAX_RA_REQ_DC = 0x12a / 6, ETH_WQE_TOO_SMALL = 0x132 / 1,
        VNIC_ENV_CQ_OVERRUN = 0x139 / 1, LOG_MAX_RA_RES_DC = 0x13a / 6, RELEASE_ALL_PAGES = 0x145 / 1,
        ROCE_ACCL = 0x149 / 1, LOG_MAX_RA_REQ_QP = 0x14a / 6, LOG_MAX_RA_RES_QP = 0x15a / 6,
        END_PAD = 0x160 / 1, CC_QUERY_ALLOWED = 0x161 / 1, CC_MODIFY_ALLOWED = 0x162 / 1,
        START_PAD = 0x163 / 1, CACHE_LINE_128BYTE = 0x164 / 1, RTS2RTS_QP_COUNTERS_SET_ID = 0x169 / 1,
        VNIC_ENV_INT_RQ_OOB = 0x16c / 1, SBCAM_REG = 0x16d / 1, QCAM_REG = 0x16f / 1,
        GID_TABLE_SIZE = 0x170 / 16, OUT_OF_SEQ_CNT = 0x180 / 1, VPORT_COUNTERS = 0x181 / 1,
        RETRANSMISSION_Q_COUNTERS = 0x182 / 1, DEBUG = 0x183 / 1, MODIFY_RQ_COUNTER_SET_ID = 0x184 / 1,
        RQ_DELAY_DROP = 0x185 / 1, MAX_QP_CNT = 0x186 / 10, PKEY_TABLE_SIZE = 0x190 / 16,
        VPORT_GROUP_MANAGER = 0x1a0 / 1, VHCA_GROUP_MANAGER = 0x1a1 / 1, IB_VIRT = 0x1a2 / 1,
        ETH_VIRT = 0x1a3 / 1, VNIC_ENV_QUEUE_COUNTERS = 0x1a4 / 1, ETS = 0x1a5 / 1,
        NIC_FLOW_TABLE = 0x1a6 / 1, ESWITCH_MANAGER = 0x1a7 / 1, DEVICE_MEMORY = 0x1a8 / 1,
        MCAM_REG = 0x1a9 / 1, PCAM_REG = 0x1aa / 1, LOCAL_CA_ACK_DELAY = 0x1ab / 5,
        PORT_MODULE_EVENT = 0x1b0 / 1, ENHANCED_ERROR_Q_COUNTERS = 0x1b1 / 1, PORTS_CHECK = 0x1b2 / 1,
        DISABLE_LINK_UP = 0x1b4 / 1, BEACON_LED = 0x1b5 / 1, PORT_TYPE = 0x1b6 / 2, NUM_PORTS = 0x1b8 / 8,
        PPS = 0x1c1 / 1, PPS_MODIFY = 0x1c2 / 1, LOG_MAX_MSG = 0x1c3 / 5, MAX_TC = 0x1cc / 4,
        TEMP_WARN_EVENT = 0x1d0 / 1, DCBX = 0x1d1 / 1, GENERAL_NOTIFICATION_EVENT = 0x1d2 / 1,
        FPGA = 0x1d5 / 1, STAT_RATE_SUPPORT = 0x1e0 / 16, PCI_SYNC_FOR_FW_UPDATE_EVENT = 0x1f1 / 1,
        INIT2_LAG_TX_PORT_AFFINITY = 0x1f8 / 1, CQE_VERSION = 0x1fc / 4, COMPACT_ADDRESS_VECTOR = 0x200 / 1,
        STRIDING_RQ = 0x201 / 1, IPOIB_ENHANCED_OFFLOADS = 0x203 / 1, IPOIB_BASIC_OFFLOADS = 0x204 / 1,
        REPEATED_BLOCK_DISABLED = 0x206 / 1, UMR_MODIFY_ENTITY_SIZE_DISABLED = 0x207 / 1,
        UMR_MODIFY_ATOMIC_DISABLED = 0x208 / 1, UMR_INDIRECT_MKEY_DISABLED = 0x209 / 1, UMR_FENCE = 0x20a / 2,
        DC_REQ_SCAT_DATA_CQE = 0x20c / 1, DRAIN_SIGERR = 0x20f / 1, CMDIF_CHECKSUM = 0x210 / 2,
        SIGERR_CQE = 0x212 / 1, WQ_SIGNATURE = 0x214 / 1, SCTR_DATA_CQE = 0x215 / 1, SHO = 0x217 / 1,
        TPH = 0x218 / 1, RF = 0x219 / 1, DCT = 0x21a / 1, QOS = 0x21b / 1, ETH_NET_OFFLOADS = 0x21c / 1,
        ROCE = 0x21d / 1, ATOMIC = 0x21e / 1, CQ_OI = 0x220 / 1, CQ_RESIZE = 0x221 / 1,
        CQ_MODERATION = 0x222 / 1, CQ_EQ_REMAP = 0x226 / 1, PG = 0x227 / 1, BLOCK_LB_MC = 0x228 / 1,
        SCQE_BREAK_MODERATION = 0x22a / 1, CQ_PERIOD_START_FROM_CQE = 0x22b / 1, CD = 0x22c / 1,
        APM = 0x22e / 1, VECTOR_CALC = 0x22f / 1, UMR_PTR_RLKY = 0x230 / 1, IMAICL = 0x231 / 1,
        QP_PACKET_BASED = 0x232 / 1, QKV = 0x236 / 1, PKV = 0x237 / 1, SET_DETH_SQPN = 0x238 / 1,
        XRC = 0x23c / 1, UD = 0x23d / 1, UC = 0x23e / 1, RC = 0x23f / 1, UAR_4K = 0x240 / 1,
        FL_RC_QP_WHEN_ROCE_DISABLED = 0x248 / 1, REGEXP_PARAMS = 0x249 / 1, UAR_SZ = 0x24a / 6,
        PORT_SELECTION_CAP = 0x250 / 1, UMEM_UID_0 = 0x252 / 1, LOG_PG_SZ = 0x258 / 8, BF = 0x260 / 1,
        DRIVER_VERSION = 0x261 / 1, PAD_TX_ETH_PACKET = 0x262 / 1, MKEY_BY_NAME = 0x266 / 1,
        LOG_BF_REG_SIZE = 0x26b / 5, LAG_DCT = 0x276 / 2, LAG_TX_PORT_AFFINITY = 0x278 / 1,
        LAG_NATIVE_FDB_SELECTION = 0x279 / 1, LAG_MASTER = 0x27b / 1, NUM_LAG_PORTS = 0x27c / 4,
        MAX_WQE_SZ_SQ = 0x290 / 16, MAX_WQE_SZ_RQ = 0x2b0 / 16, MAX_FLOW_COUNTER_31_16 = 0x2c0 / 16,
        MAX_WQE_SZ_SQ_DC = 0x2d0 / 16, MAX_QP_MCG = 0x2e7 / 25, FLOW_COUNTER_BULK_ALLOC = 0x310 / 8,
        LOG_MAX_MCG = 0x318 / 8, LOG_MAX_TRANSPORT_DOMAIN = 0x323 / 5, LOG_MAX_PD = 0x32b / 5,
        LOG_MAX_XRCD = 0x33b / 5, NIC_RECEIVE_STEERING_DISCARD = 0x340 / 1,
        RECEIVE_DISCARD_VPORT_DOWN = 0x341 / 1, TRANSMIT_DISCARD_VPORT_DOWN = 0x342 / 1,
        EQ_OVERRUN_COUNT = 0x343 / 1, INVALID_COMMAND_COUNT = 0x345 / 1, QUOTA_EXCEEDED_COUNT = 0x346 / 1,
        LOG_MAX_FLOW_COUNTER_BULK = 0x348 / 8, MAX_FLOW_COUNTER_15_0 = 0x350 / 16, LOG_MAX_RQ = 0x363 / 5,
        LOG_MAX_SQ = 0x36b / 5, LOG_MAX_TIR = 0x373 / 5, LOG_MAX_TIS = 0x37b / 5,
        BASIC_CYCLIC_RCV_WQE = 0x380 / 1, LOG_MAX_RMP = 0x383 / 5, LOG_MAX_RQT = 0x38b / 5,
        LOG_MAX_RQT_SIZE = 0x393 / 5, LOG_MAX_TIS_PER_SQ = 0x39b / 5, EXT_STRIDE_NUM_RANGE = 0x3a0 / 1,
        ROCE_RW_SUPPORTED = 0x3a1 / 1, LOG_MAX_CURRENT_UC_LIST_WR_SUPPORTED = 0x3a2 / 1,
        LOG_MAX_STRIDE_SZ_RQ = 0x3a3 / 5, LOG_MIN_STRIDE_SZ_RQ = 0x3ab / 5, LOG_MAX_STRIDE_SZ_SQ = 0x3b3 / 5,
        LOG_MIN_STRIDE_SZ_SQ = 0x3bb / 5, HAIRPIN = 0x3c0 / 1, LOG_MAX_WQ_SZ = 0x3db / 5,
        NIC_VPORT_CHANGE_EVENT = 0x3e0 / 1, DISABLE_LOCAL_LB_UC = 0x3e1 / 1, DISABLE_LOCAL_LB_MC = 0x3e2 / 1,
        VHCA_STATE = 0x3ea / 1, LOG_MAX_VLAN_LIST = 0x3eb / 5, LOG_MAX_CURRENT_MC_LIST = 0x3f3 / 5,
        LOG_MAX_CURRENT_UC_LIST = 0x3fb / 5, GENERAL_OBJ_TYPES = 0x400 / 64, SQ_TS_FORMAT = 0x440 / 2,
        RQ_TS_FORMAT = 0x442 / 2, STEERING_FORMAT_VERSION = 0x444 / 4, CREATE_QP_START_HINT = 0x448 / 24,
        ATS = 0x461 / 1, LOG_MAX_UCTX = 0x463 / 5, IPSEC_OFFLOAD = 0x46a / 1, LOG_MAX_UMEM = 0x46b / 5,
        MAX_NUM_EQS = 0x470 / 16, TLS_TX = 0x481 / 1, TLS_RX = 0x482 / 1, LOG_MAX_L2_TABLE = 0x483 / 5,
        LOG_UAR_PAGE_SZ = 0x490 / 16, DEVICE_FREQUENCY_MHZ = 0x4c0 / 32, DEVICE_FREQUENCY_KHZ = 0x4e0 / 32,
        NUM_OF_UARS_PER_PAGE = 0x520 / 32, ADV_VIRTUALIZATION = 0x579 / 1,
        LOG_MAX_DCI_STREAM_CHANNELS = 0x58b / 5, LOG_MAX_DCI_ERRORED_STREAMS = 0x593 / 5,
        ENHANCED_CQE_COMPRESSION = 0x5b0 / 1, LOG_MAX_DEK = 0x5b3 / 5, MINI_CQE_RESP_STRIDE_INDEX = 0x5bc / 1,
        CQE_128_ALWAYS = 0x5bd / 1, CQE_COMPRESSION_128 = 0x5be / 1, CQE_COMPRESSION = 0x5bf / 1,
        CQE_COMPRESSION_TIMEOUT = 0x5c0 / 16, CQE_COMPRESSION_MAX_NUM = 0x5d0 / 16, TAG_MATCHING = 0x5f0 / 1,
        RNDV_OFFLOAD_RC = 0x5f1 / 1, RNDV_OFFLOAD_DC = 0x5f2 / 1, LOG_TAG_MATCHING_LIST_SZ = 0x5f3 / 5,
        LOG_MAX_XRQ = 0x5fb / 5, AFFILIATE_NIC_VPORT_CRITERIA = 0x600 / 8, NATIVE_PORT_NUM = 0x608 / 8,
        NUM_VHCA_PORTS = 0x610 / 8, SW_OWNER_ID = 0x61e / 1, MAX_NUM_SF = 0x640 / 16, SF = 0x680 / 1,
        SF_SET_PARTITION = 0x681 / 1, LOG_MAX_SF = 0x683 / 5, APU = 0x688 / 1, MIGRATION = 0x68d / 1,
        LOG_MIN_SF_SIZE = 0x690 / 8, MAX_NUM_SF_PARTITIONS = 0x698 / 8, UCTX_CAP = 0x6a0 / 32,
        SF_BASE_ID = 0x6f0 / 16, VHCA_TUNNEL_COMMANDS = 0x780 / 64,
    }
    /// Fields of [`Page::ETHERNET`].
    ethernet @ 0x80 {
        CSUM_CAP = 0x0 / 1, VLAN_CAP = 0x1 / 1, LRO_CAP = 0x2 / 1, LRO_PSH_FLAG = 0x3 / 1,
        LRO_TIME_STAMP = 0x4 / 1, WQE_VLAN_INSERT = 0x7 / 1, SELF_LB_EN_MODIFIABLE = 0x8 / 1,
        MAX_LSO_CAP = 0xb / 5, MULTI_PKT_SEND_WQE = 0x10 / 2, WQE_INLINE_MODE = 0x12 / 2,
        RSS_IND_TBL_CAP = 0x14 / 4, REG_UMR_SQ = 0x18 / 1, SCATTER_FCS = 0x19 / 1,
        ENHANCED_MULTI_PKT_SEND_WQE = 0x1a / 1, SWP = 0x20 / 1, SWP_CSUM = 0x21 / 1, SWP_LSO = 0x22 / 1,
        CQE_CHECKSUM_FULL = 0x23 / 1, INSERT_TRAILER = 0x2a / 1, MAX_VXLAN_UDP_PORTS = 0x30 / 8,
        MAX_GENEVE_OPT_LEN = 0x3e / 1, LRO_MIN_MSS_SIZE = 0x50 / 16,
    }
    /// Fields of [`Page::ATOMIC`].
    atomic @ 0x80 {
        ATOMIC_REQ_8B_ENDIANNESS_MODE = 0x40 / 2, SUPPORTED_ATOMIC_REQ_8B_ENDIANNESS_MODE_1 = 0x46 / 1,
        ATOMIC_OPERATIONS = 0x90 / 16, ATOMIC_SIZE_QP = 0xb0 / 16, ATOMIC_SIZE_DC = 0xd0 / 16,
    }
    /// Fields of [`Page::ROCE`].
    roce @ 0x80 {
        ROCE_APM = 0x0 / 1, SW_R_ROCE_SRC_UDP_PORT = 0x4 / 1, FL_RC_QP_WHEN_ROCE_DISABLED = 0x5 / 1,
        FL_RC_QP_WHEN_ROCE_ENABLED = 0x6 / 1, QP_TS_FORMAT = 0x1e / 2, L3_TYPE = 0x8c / 4,
        ROCE_VERSION = 0x98 / 8, R_ROCE_DEST_UDP_PORT = 0xb0 / 16, R_ROCE_MAX_SRC_UDP_PORT = 0xc0 / 16,
        R_ROCE_MIN_SRC_UDP_PORT = 0xd0 / 16, ROCE_ADDRESS_TABLE_SIZE = 0xf0 / 16,
    }
}
