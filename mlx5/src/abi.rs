//! The driver-private half of the kernel ABI: `<rdma/mlx5-abi.h>` and `<rdma/mlx5_user_ioctl_cmds.h>`.

use bareverbs_uverbs::abi::ioctl::Method;
use bareverbs_uverbs::{abi_numbers, abi_structs};

/// Allocates a page of doorbell registers.
pub const UAR_ALLOC: Method = Method { object: 0x1008, id: 0x1000 };
/// Frees a page of doorbell registers.
pub const UAR_DESTROY: Method = Method { object: 0x1008, id: 0x1001 };

abi_numbers! {
    /// Attributes of [`UAR_ALLOC`].
    alloc_uar: u16 { HANDLE = 0x1000, TYPE = 0x1001, MMAP_OFFSET = 0x1002, MMAP_LENGTH = 0x1003, PAGE_ID = 0x1004 }
    /// `MLX5_IB_UAPI_UAR_ALLOC_TYPE_*`
    uar_type: u8 { BLUEFLAME = 0, NON_CACHED = 1 }
    /// `MLX5_LIB_CAP_*`
    library_capability: u64 { UAR_4K = 1, DYNAMIC_UAR = 2 }
    /// `MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_*`
    context_mask: u32 { ECE = 1 << 2 }
    /// `MLX5_IB_CREATE_CQ_FLAGS_*`
    cq_flag: u16 { UAR_PAGE_INDEX = 1 << 1 }
    /// `MLX5_QP_FLAG_*`
    qp_flag: u32 {
        SCATTER_CQE = 1 << 1, TYPE_DCT = 1 << 4, TYPE_DCI = 1 << 5, ALLOW_SCATTER_CQE = 1 << 8,
        UAR_PAGE_INDEX = 1 << 10,
    }
    /// `MLX5_IB_MMAP_*`: bits 8 to 15 of a page offset.
    mmap_command: u64 { CLOCK_INFO = 7 }
}

abi_structs! {
    /// What the provider can do.
    AllocContext = mlx5_ib_alloc_ucontext_req_v2[32] {
        0 total_num_bfregs: u32, 4 num_low_latency_bfregs: u32, 8 flags: u32, 12 comp_mask: u32,
        16 max_cqe_version: u8, 17 reserved0: u8, 18 reserved1: u16, 20 reserved2: u32, 24 lib_caps: u64,
    }
    /// What the provider must obey.
    AllocContextResponse = mlx5_ib_alloc_ucontext_resp[72] {
        0 qp_tab_size: u32, 4 bf_reg_size: u32, 8 tot_bfregs: u32, 12 cache_line_size: u32,
        16 max_sq_desc_sz: u16, 18 max_rq_desc_sz: u16, 20 max_send_wqebb: u32, 24 max_recv_wr: u32,
        28 max_srq_recv_wr: u32, 32 num_ports: u16, 34 flow_action_flags: u16, 36 comp_mask: u32,
        40 response_length: u32, 44 cqe_version: u8, 45 cmds_supp_uhw: u8, 46 eth_min_inline: u8,
        47 clock_info_versions: u8, 48 hca_core_clock_offset: u64, 56 log_uar_size: u32,
        60 num_uars_per_page: u32, 64 num_dyn_bfregs: u32, 68 dump_fill_mkey: u32,
    }
    /// The device's number for a new protection domain.
    AllocPdResponse = mlx5_ib_alloc_pd_resp[4] { 0 pdn: u32 }
    /// Where a completion queue's ring and record are.
    CreateCq = mlx5_ib_create_cq[32] {
        0 buf_addr: u64, 8 db_addr: u64, 16 cqe_size: u32, 20 cqe_comp_en: u8, 21 cqe_comp_res_format: u8,
        22 flags: u16, 24 uar_page_index: u16, 26 reserved0: u16, 28 reserved1: u32,
    }
    /// The device's number for a new completion queue.
    CreateCqResponse = mlx5_ib_create_cq_resp[8] { 0 cqn: u32, 4 reserved: u32 }
    /// Where a queue pair's rings and record are.
    CreateQp = mlx5_ib_create_qp[56] {
        0 buf_addr: u64, 8 db_addr: u64, 16 sq_wqe_count: u32, 20 rq_wqe_count: u32, 24 rq_wqe_shift: u32,
        28 flags: u32, 32 uidx: u32, 36 bfreg_index: u32, 40 access_key: u64, 48 ece_options: u32,
        52 dci_streams: [u8; 2], 54 reserved: u16,
    }
    /// Where a shared receive queue's ring and record are.
    CreateSrq = mlx5_ib_create_srq[32] {
        0 buf_addr: u64, 8 db_addr: u64, 16 flags: u32, 20 reserved0: u32, 24 uidx: u32, 28 reserved1: u32,
    }
    /// The device's number for a new shared receive queue.
    CreateSrqResponse = mlx5_ib_create_srq_resp[8] { 0 srqn: u32, 4 reserved: u32 }
    /// The next hop of a RoCE address handle.
    CreateAhResponse = mlx5_ib_create_ah_resp[16] { 0 response_length: u32, 4 dmac: [u8; 6], 10 reserved: [u8; 6] }
    /// The number of a DC target that has become ready to receive.
    ModifyQpResponse = mlx5_ib_modify_qp_resp[16] {
        0 response_length: u32, 4 dctn: u32, 8 ece_options: u32, 12 reserved: u32,
    }
    /// The page that relates the device's ticks to its clock. `sign` is odd while the kernel rewrites it.
    ClockInfo = mlx5_ib_clock_info[56] {
        0 sign: u32, 4 resv: u32, 8 nsec: u64, 16 cycles: u64, 24 frac: u64, 32 mult: u32, 36 shift: u32,
        40 mask: u64, 48 overflow_period: u64,
    }
    /// What the driver chose for a new queue pair.
    CreateQpResponse = mlx5_ib_create_qp_resp[40] {
        0 bfreg_index: u32, 4 ece_options: u32, 8 comp_mask: u32, 12 tirn: u32, 16 tisn: u32, 20 rqn: u32,
        24 sqn: u32, 28 reserved1: u32, 32 tir_icm_addr: u64,
    }
}
