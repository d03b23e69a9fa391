//! `<rdma/rdma_user_rxe.h>`, and the parts of `<rdma/ib_user_verbs.h>` that only Soft-RoCE needs.

use bareverbs_uverbs::{abi_numbers, abi_structs};

abi_numbers! {
    /// `IB_WR_*`
    opcode: u32 {
        WRITE = 0, WRITE_WITH_IMM = 1, SEND = 2, SEND_WITH_IMM = 3, READ = 4, COMPARE_SWAP = 5, FETCH_ADD = 6,
        LOCAL_INV = 7, BIND_MW = 8, SEND_WITH_INV = 9,
    }
    /// `IB_SEND_*`
    send_flag: u32 { FENCE = 1, SIGNALED = 2, SOLICITED = 4, INLINE = 8 }
    /// `IB_WC_RECV_RDMA_WITH_IMM`, `IB_WC_GRH`, `IB_WC_WITH_IMM` and `IB_WC_WITH_INVALIDATE`
    completion: u32 { RECEIVED_WRITE = 129, WITH_GRH = 1, WITH_IMMEDIATE = 2, WITH_INVALIDATE = 4 }
}

abi_structs! {
    /// Where to map a ring.
    MapInfo = mminfo[16] { 0 offset: u64, 8 size: u32, 12 pad: u32 }
    /// A queue pair's two rings.
    CreateQpResponse = rxe_create_qp_resp[32] { 0 rq_mi: MapInfo, 16 sq_mi: MapInfo }
    /// A shared receive queue's ring.
    CreateSrqResponse = rxe_create_srq_resp[24] { 0 mi: MapInfo, 16 srq_num: u32, 20 reserved: u32 }
    /// Where a resize would report the new ring.
    ModifySrq = rxe_modify_srq_cmd[8] { 0 mmap_info_addr: u64 }
    /// The number by which requests name an address handle.
    CreateAhResponse = rxe_create_ah_resp[8] { 0 ah_num: u32, 4 reserved: u32 }
    /// A reference to local memory.
    Segment = rxe_sge[16] { 0 addr: u64, 8 length: u32, 12 lkey: u32 }
    /// The sizes of a request's data, which follows.
    DataInfo = rxe_dma_info[24] {
        0 length: u32, 4 resid: u32, 8 cur_sge: u32, 12 num_sge: u32, 16 sge_offset: u32, 20 reserved: u32,
    }
    /// What a send asks for. `ex` is big-endian if it is an immediate, and `wr` is a union.
    SendRequest = rxe_send_wr[144] {
        0 wr_id: u64, 8 reserved: u32, 12 opcode: u32, 16 send_flags: u32, 20 ex: u32, 24 wr: [u64; 15],
    }
    /// The start of a send slot.
    SendSlot = rxe_send_wqe[208] {
        0 wr: SendRequest, 144 status: u32, 148 state: u32, 152 iova: u64, 160 mask: u32, 164 first_psn: u32,
        168 last_psn: u32, 172 ack_length: u32, 176 ssn: u32, 180 has_rd_atomic: u32, 184 dma: DataInfo,
    }
    /// The start of a receive slot.
    ReceiveSlot = rxe_recv_wqe[40] { 0 wr_id: u64, 8 reserved: u32, 12 padding: u32, 16 dma: DataInfo }
    /// A completion.
    WorkCompletion = ib_uverbs_wc[48] {
        0 wr_id: u64, 8 status: u32, 12 opcode: u32, 16 vendor_err: u32, 20 byte_len: u32, 24 ex: u32,
        28 qp_num: u32, 32 src_qp: u32, 36 wc_flags: u32, 40 pkey_index: u16, 42 slid: u16, 44 sl: u8,
        45 dlid_path_bits: u8, 46 port_num: u8, 47 reserved: u8,
    }
}
