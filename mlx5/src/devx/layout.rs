//! The fields of firmware commands, under the names that Linux's `mlx5_ifc.h` gives them.
//!
//! Each context lies at the same place in every command and reply that carries it, so its fields are
//! positions in a whole [`Mailbox`](super::Mailbox). A module's `ALL` lists them.

use super::field::layouts;

layouts! {
    /// The start of every command. `NUMBER` names the object that it acts on.
    command @ 0x0 {
        OPCODE = 0x0 / 16, UID = 0x10 / 16, OP_MOD = 0x30 / 16, NUMBER = 0x48 / 24,
    }
    /// The start of every reply. `NUMBER` names the object that was created.
    reply @ 0x0 {
        STATUS = 0x0 / 8, SYNDROME = 0x20 / 32, NUMBER = 0x48 / 24,
    }
    /// A completion queue. With DEVX, `DBR_ADDR` is an offset into the memory `DBR_UMEM_ID`.
    cq @ 0x80 {
        STATUS = 0x0 / 4, DBR_UMEM_VALID = 0x6 / 1, CQE_SZ = 0x8 / 3, CC = 0xb / 1,
        SCQE_BREAK_MODERATION_EN = 0xd / 1, OI = 0xe / 1, CQ_PERIOD_MODE = 0xf / 2, CQE_COMP_EN = 0x11 / 1,
        MINI_CQE_RES_FORMAT = 0x12 / 2, ST = 0x14 / 4, CQE_COMPRESSION_LAYOUT = 0x1e / 2,
        DBR_UMEM_ID = 0x20 / 32, PAGE_OFFSET = 0x54 / 6, LOG_CQ_SIZE = 0x63 / 5, UAR_PAGE = 0x68 / 24,
        CQ_PERIOD = 0x84 / 12, CQ_MAX_COUNT = 0x90 / 16, C_EQN = 0xa0 / 32, LOG_PAGE_SIZE = 0xc3 / 5,
        LAST_NOTIFIED_INDEX = 0x108 / 24, LAST_SOLICIT_INDEX = 0x128 / 24, CONSUMER_COUNTER = 0x148 / 24,
        PRODUCER_COUNTER = 0x168 / 24, DBR_ADDR = 0x1c0 / 64, UMEM_OFFSET = 0x200 / 64, UMEM_ID = 0x240 / 32,
        UMEM_VALID = 0x260 / 1,
    }
    /// Which fields `MODIFY_CQ` changes.
    modify_cq @ 0x60 {
        OVERRUN = 0x1d / 1, MAX_COUNT = 0x1e / 1, PERIOD = 0x1f / 1,
    }
    /// An event queue.
    eq @ 0x80 {
        STATUS = 0x0 / 4, EC = 0xd / 1, OI = 0xe / 1, ST = 0x14 / 4, PAGE_OFFSET = 0x54 / 6,
        LOG_EQ_SIZE = 0x63 / 5, UAR_PAGE = 0x68 / 24, INTR = 0xb4 / 12, LOG_PAGE_SIZE = 0xc3 / 5,
        CONSUMER_COUNTER = 0x148 / 24, PRODUCER_COUNTER = 0x168 / 24, EVENT_BITMASK = 0x240 / 64,
    }
    /// A queue pair. With DEVX, `DBR_ADDR` is an offset into the memory `DBR_UMEM_ID`.
    qp @ 0xc0 {
        STATE = 0x0 / 4, LAG_TX_PORT_AFFINITY = 0x4 / 4, ST = 0x8 / 8, ISOLATE_VL_TC = 0x12 / 1,
        PM_STATE = 0x13 / 2, REQ_E2E_CREDIT_MODE = 0x16 / 2, OFFLOAD_TYPE = 0x18 / 4,
        END_PADDING_MODE = 0x1c / 2, WQ_SIGNATURE = 0x20 / 1, BLOCK_LB_MC = 0x21 / 1,
        ATOMIC_LIKE_WRITE_EN = 0x22 / 1, LATENCY_SENSITIVE = 0x23 / 1, DRAIN_SIGERR = 0x25 / 1,
        PD = 0x28 / 24, MTU = 0x40 / 3, LOG_MSG_MAX = 0x43 / 5, LOG_RQ_SIZE = 0x49 / 4,
        LOG_RQ_STRIDE = 0x4d / 3, NO_SQ = 0x50 / 1, LOG_SQ_SIZE = 0x51 / 4, TS_FORMAT = 0x58 / 2,
        RLKY = 0x5b / 1, ULP_STATELESS_OFFLOAD_MODE = 0x5c / 4, COUNTER_SET_ID = 0x60 / 8,
        UAR_PAGE = 0x68 / 24, USER_INDEX = 0x88 / 24, LOG_PAGE_SIZE = 0xa3 / 5, REMOTE_QPN = 0xa8 / 24,
        LOG_ACK_REQ_FREQ = 0x380 / 4, LOG_SRA_MAX = 0x388 / 3, RETRY_COUNT = 0x38d / 3, RNR_RETRY = 0x390 / 3,
        FRE = 0x394 / 1, CUR_RNR_RETRY = 0x395 / 3, CUR_RETRY_COUNT = 0x398 / 3, NEXT_SEND_PSN = 0x3c8 / 24,
        LOG_NUM_DCI_STREAM_CHANNELS = 0x3e3 / 5, CQN_SND = 0x3e8 / 24,
        LOG_NUM_DCI_ERRORED_STREAMS = 0x403 / 5, DETH_SQPN = 0x408 / 24, LAST_ACKED_PSN = 0x448 / 24,
        SSN = 0x468 / 24, LOG_RRA_MAX = 0x488 / 3, ATOMIC_MODE = 0x48c / 4, RRE = 0x490 / 1, RWE = 0x491 / 1,
        RAE = 0x492 / 1, PAGE_OFFSET = 0x494 / 6, CD_SLAVE_RECEIVE = 0x49d / 1, CD_SLAVE_SEND = 0x49e / 1,
        CD_MASTER = 0x49f / 1, MIN_RNR_NAK = 0x4a3 / 5, NEXT_RCV_PSN = 0x4a8 / 24, XRCD = 0x4c8 / 24,
        CQN_RCV = 0x4e8 / 24, DBR_ADDR = 0x500 / 64, Q_KEY = 0x540 / 32, RQ_TYPE = 0x565 / 3,
        SRQN_RMPN_XRQN = 0x568 / 24, RMSN = 0x588 / 24, HW_SQ_WQEBB_COUNTER = 0x5a0 / 16,
        SW_SQ_WQEBB_COUNTER = 0x5b0 / 16, HW_RQ_COUNTER = 0x5c0 / 32, SW_RQ_COUNTER = 0x5e0 / 32,
        CGS = 0x62f / 1, CS_REQ = 0x630 / 8, CS_RES = 0x638 / 8, DC_ACCESS_KEY = 0x640 / 64,
        DBR_UMEM_VALID = 0x683 / 1, DBR_UMEM_ID = 0x720 / 32, UMEM_OFFSET = 0x740 / 64, UMEM_ID = 0x780 / 32,
        UMEM_VALID = 0x7a0 / 1,
    }
    /// Which optional fields a transition of a queue pair takes, and its enhanced connection options.
    optional @ 0x80 {
        COUNTER_SET_ID = 0x6 / 1, PRI_PORT = 0xf / 1, LAG_TX_AFF = 0x10 / 1, ACK_TIMEOUT = 0x11 / 1,
        RNR_RETRY = 0x12 / 1, RETRY_COUNT = 0x13 / 1, PM_STATE = 0x15 / 1, RRA_MAX = 0x16 / 1,
        SRA_MAX = 0x17 / 1, PRIMARY_ADDR_PATH = 0x18 / 1, RNR_TIMEOUT = 0x19 / 1, Q_KEY = 0x1a / 1,
        PKEY_INDEX = 0x1b / 1, RWE = 0x1c / 1, RAE = 0x1d / 1, RRE = 0x1e / 1, ALT_ADDR_PATH = 0x1f / 1,
        ECE = 0x20 / 32,
    }
    /// A queue pair's primary address path.
    path @ 0x180 {
        FL = 0x0 / 1, FREE_AR = 0x1 / 1, PKEY_INDEX = 0x10 / 16, GRH = 0x28 / 1, MLID = 0x29 / 7,
        RLID = 0x30 / 16, ACK_TIMEOUT = 0x40 / 5, SRC_ADDR_INDEX = 0x48 / 8, STAT_RATE = 0x54 / 4,
        HOP_LIMIT = 0x58 / 8, TCLASS = 0x64 / 8, FLOW_LABEL = 0x6c / 20, RGID_RIP = 0x80 / 128,
        F_DSCP = 0x104 / 1, F_ECN = 0x105 / 1, F_ETH_PRIO = 0x107 / 1, ECN = 0x108 / 2, DSCP = 0x10a / 6,
        UDP_SPORT = 0x110 / 16, DEI_CFI = 0x120 / 1, ETH_PRIO = 0x121 / 3, SL = 0x124 / 4,
        VHCA_PORT_NUM = 0x128 / 8, RMAC = 0x130 / 48,
    }
    /// A memory key.
    mkey @ 0x80 {
        FREE = 0x1 / 1, ACCESS_MODE_4_2 = 0x3 / 3, RELAXED_ORDERING_WRITE = 0xd / 1,
        SMALL_FENCE_ON_RDMA_READ_RESPONSE = 0xf / 1, UMR_EN = 0x10 / 1, A = 0x11 / 1, RW = 0x12 / 1,
        RR = 0x13 / 1, LW = 0x14 / 1, LR = 0x15 / 1, ACCESS_MODE_1_0 = 0x16 / 2,
        MA_TRANSLATION_MODE = 0x1a / 2, QPN = 0x20 / 24, MKEY_7_0 = 0x38 / 8, LENGTH64 = 0x60 / 1,
        BSF_EN = 0x61 / 1, SYNC_UMR = 0x62 / 1, EXPECTED_SIGERR_COUNT = 0x65 / 1, EN_RINVAL = 0x67 / 1,
        PD = 0x68 / 24, START_ADDR = 0x80 / 64, LEN = 0xc0 / 64, BSF_OCTWORD_SIZE = 0x100 / 32,
        TRANSLATIONS_OCTWORD_SIZE = 0x1a0 / 32, RELAXED_ORDERING_READ = 0x1d9 / 1, LOG_PAGE_SIZE = 0x1da / 6,
        TRANSLATIONS_OCTWORD_ACTUAL_SIZE = 0x280 / 32, UMEM_ID = 0x2a0 / 32, UMEM_OFFSET = 0x2c0 / 64,
    }
    /// What `CREATE_MKEY` says of the memory.
    create_mkey @ 0x60 {
        PG_ACCESS = 0x0 / 1, UMEM_VALID = 0x1 / 1,
    }
    /// A DC target.
    dct @ 0x80 {
        STATE = 0x4 / 4, USER_INDEX = 0x28 / 24, CQN = 0x48 / 24, COUNTER_SET_ID = 0x60 / 8,
        ATOMIC_MODE = 0x68 / 4, RRE = 0x6c / 1, RWE = 0x6d / 1, RAE = 0x6e / 1,
        ATOMIC_LIKE_WRITE_EN = 0x6f / 1, LATENCY_SENSITIVE = 0x70 / 1, RLKY = 0x71 / 1, FREE_AR = 0x72 / 1,
        CS_RES = 0x88 / 8, MIN_RNR_NAK = 0x93 / 5, SRQN_XRQN = 0xa8 / 24, PD = 0xc8 / 24, TCLASS = 0xe0 / 8,
        FLOW_LABEL = 0xec / 20, DC_ACCESS_KEY = 0x100 / 64, MTU = 0x145 / 3, PORT = 0x148 / 8,
        PKEY_INDEX = 0x150 / 16, MY_ADDR_INDEX = 0x168 / 8, HOP_LIMIT = 0x178 / 8,
        DC_ACCESS_KEY_VIOLATION_COUNT = 0x180 / 32, DEI_CFI = 0x1b4 / 1, ETH_PRIO = 0x1b5 / 3,
        ECN = 0x1b8 / 2, DSCP = 0x1ba / 6, ECE = 0x1e0 / 32,
    }
    /// A shared receive queue, which the firmware calls a receive memory pool. Its ring is a [`wq`].
    rmp @ 0x100 {
        STATE = 0x8 / 4, BASIC_CYCLIC_RCV_WQE = 0x20 / 1,
    }
    /// The state that `MODIFY_RMP` expects, and which fields it changes.
    modify_rmp @ 0x40 {
        STATE = 0x0 / 4, LWM = 0x7f / 1,
    }
    /// An Ethernet send queue. Its ring is a [`wq`].
    sq @ 0x100 {
        RLKY = 0x0 / 1, FLUSH_IN_ERROR_EN = 0x3 / 1, MIN_WQE_INLINE_MODE = 0x5 / 3, STATE = 0x8 / 4,
        USER_INDEX = 0x28 / 24, CQN = 0x48 / 24, TIS_LST_SZ = 0x100 / 16, TIS_NUM_0 = 0x168 / 24,
    }
    /// The ring of a shared receive queue or an Ethernet queue.
    wq @ 0x280 {
        WQ_TYPE = 0x0 / 4, WQ_SIGNATURE = 0x4 / 1, END_PADDING_MODE = 0x5 / 2, PAGE_OFFSET = 0x2b / 5,
        LWM = 0x30 / 16, PD = 0x48 / 24, UAR_PAGE = 0x68 / 24, DBR_ADDR = 0x80 / 64, HW_COUNTER = 0xc0 / 32,
        SW_COUNTER = 0xe0 / 32, LOG_WQ_STRIDE = 0x10c / 4, LOG_WQ_PG_SZ = 0x113 / 5, LOG_WQ_SZ = 0x11b / 5,
        DBR_UMEM_VALID = 0x120 / 1, UMEM_VALID = 0x121 / 1, DBR_UMEM_ID = 0x140 / 32, UMEM_ID = 0x160 / 32,
        UMEM_OFFSET = 0x180 / 64,
    }
    /// Memory that the kernel has pinned for DEVX.
    umem @ 0x80 {
        ATS = 0x80 / 1, LOG_PAGE_SIZE = 0x9b / 5, PAGE_OFFSET = 0xa0 / 32, NUM_OF_MTT = 0xc0 / 64,
    }
    /// A slot of the RoCE port's GID table. Commands name it by `INDEX`.
    roce_address @ 0x40 {
        INDEX = 0x0 / 16, VHCA_PORT_NUM = 0x1c / 4, SOURCE_L3_ADDRESS = 0x40 / 128, VLAN_VALID = 0xc3 / 1,
        VLAN_ID = 0xc4 / 12, SOURCE_MAC = 0xd0 / 48, ROCE_L3_TYPE = 0x114 / 4, ROCE_VERSION = 0x118 / 8,
    }
    /// An InfiniBand port.
    hca_vport @ 0x80 {
        FIELD_SELECT = 0x0 / 32, SM_VIRT_AWARE = 0x100 / 1, HAS_SMI = 0x101 / 1, HAS_RAW = 0x102 / 1,
        GRH_REQUIRED = 0x103 / 1, PORT_PHYSICAL_STATE = 0x110 / 4, VPORT_STATE_POLICY = 0x114 / 4,
        PORT_STATE = 0x118 / 4, VPORT_STATE = 0x11c / 4, SYSTEM_IMAGE_GUID = 0x140 / 64,
        PORT_GUID = 0x180 / 64, NODE_GUID = 0x1c0 / 64, CAP_MASK1 = 0x200 / 32,
        CAP_MASK1_FIELD_SELECT = 0x220 / 32, CAP_MASK2 = 0x240 / 32, CAP_MASK2_FIELD_SELECT = 0x260 / 32,
        LID = 0x300 / 16, INIT_TYPE_REPLY = 0x314 / 4, LMC = 0x318 / 3, SUBNET_TIMEOUT = 0x31b / 5,
        SM_LID = 0x320 / 16, SM_SL = 0x330 / 4, QKEY_VIOLATION_COUNTER = 0x340 / 16,
        PKEY_VIOLATION_COUNTER = 0x350 / 16,
    }
    /// An Ethernet port.
    nic_vport @ 0x80 {
        MIN_WQE_INLINE_MODE = 0x5 / 3, ROCE_EN = 0x1f / 1, MTU = 0x130 / 16, SYSTEM_IMAGE_GUID = 0x140 / 64,
        PORT_GUID = 0x180 / 64, NODE_GUID = 0x1c0 / 64, PERMANENT_ADDRESS = 0x7b0 / 48,
    }
}
