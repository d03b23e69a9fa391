//! What the model says that it can do. The drivers use nothing that is not declared here.

use bareverbs_mlx5::devx::capability::{Page, atomic, ethernet, general, roce};
use bareverbs_mlx5::devx::layout::command;
use bareverbs_mlx5::devx::{Field, Mailbox, Status};
use bareverbs_uverbs::LinkLayer;

use super::refusal::{Outcome, Refusal, require};

type Values = &'static [(Field, u32)];

pub(crate) const LOG_BLUEFLAME_REGISTER_BYTES: u32 = 9;
pub(crate) const GID_TABLE_LEN: u32 = 16;

const LIMITS: Values = &[
    (general::NUM_PORTS, 1),
    (general::LOG_MAX_QP, 18),
    (general::LOG_MAX_QP_SZ, 15),
    (general::LOG_MAX_SRQ, 16),
    (general::LOG_MAX_SRQ_SZ, 15),
    (general::LOG_MAX_RMP, 16),
    (general::LOG_MAX_CQ, 16),
    (general::LOG_MAX_CQ_SZ, 22),
    (general::LOG_MAX_EQ, 6),
    (general::LOG_MAX_EQ_SZ, 22),
    (general::LOG_MAX_MKEY, 20),
    (general::LOG_MAX_KLM_LIST_SIZE, 16),
    (general::LOG_MAX_PD, 16),
    (general::LOG_MAX_UCTX, 15),
    (general::LOG_MAX_UMEM, 20),
    (general::LOG_MAX_MSG, 30),
    // Sets of counters, without which the driver has no `hw_counters`.
    (general::MAX_QP_CNT, 255),
    (general::LOG_MAX_RA_REQ_QP, 4),
    (general::LOG_MAX_RA_RES_QP, 4),
    (general::LOG_MAX_RA_REQ_DC, 4),
    (general::LOG_MAX_RA_RES_DC, 4),
    (general::MAX_WQE_SZ_SQ, 1024),
    (general::MAX_WQE_SZ_SQ_DC, 1024),
    (general::MAX_WQE_SZ_RQ, 512),
    (general::LOG_PG_SZ, 12),
    (general::LOG_BF_REG_SIZE, LOG_BLUEFLAME_REGISTER_BYTES),
    // The kernel's write-combining test sizes its queue by this, on either link layer.
    (general::LOG_MAX_SQ, 16),
    // One tick is one nanosecond.
    (general::DEVICE_FREQUENCY_MHZ, 1000),
    (general::DEVICE_FREQUENCY_KHZ, 1_000_000),
];

const FEATURES: Values = &[
    (general::RC, 1),
    (general::UC, 1),
    (general::UD, 1),
    (general::DCT, 1),
    // `mlx5_ib` does not load without XRC. Its domains and queues can be made, but no XRC queue pair can.
    (general::XRC, 1),
    (general::ATOMIC, 1),
    (general::BF, 1),
    (general::CQE_VERSION, 1),
    (general::CQ_MODERATION, 1),
    (general::CQ_OI, 1),
    (general::CD, 1),
    (general::VPORT_COUNTERS, 1),
    (general::SCTR_DATA_CQE, 1),
    (general::DC_REQ_SCAT_DATA_CQE, 1),
    // Memory windows.
    (general::IMAICL, 1),
    // The driver registers a dma-buf only if there is paging. Its own page of capabilities grants it to no transport.
    (general::PG, 1),
    (general::RELAXED_ORDERING_WRITE, 1),
    (general::RELAXED_ORDERING_READ, 1),
];

/// With `ib_virt`, the driver asks the firmware about the port, and not a subnet management agent.
const INFINIBAND: Values = &[(general::IB_VIRT, 1)];

const ETHERNET: Values = &[
    (general::PORT_TYPE, 1),
    (general::NIC_FLOW_TABLE, 1),
    (general::ETH_NET_OFFLOADS, 1),
    (general::ROCE, 1),
    (general::LOG_MAX_TRANSPORT_DOMAIN, 16),
    (general::LOG_MAX_RQT_SIZE, 8),
    (general::LOG_MAX_WQ_SZ, 15),
    (general::LOG_MAX_VLAN_LIST, 7),
    (general::LOG_MAX_CURRENT_MC_LIST, 7),
    (general::LOG_MAX_CURRENT_UC_LIST, 7),
];

/// The least for which the kernel makes a network interface, without which RoCE has no addresses.
const OFFLOADS: Values = &[
    (ethernet::CSUM_CAP, 1),
    (ethernet::VLAN_CAP, 1),
    (ethernet::SELF_LB_EN_MODIFIABLE, 1),
    (ethernet::MAX_LSO_CAP, 16),
    (ethernet::WQE_INLINE_MODE, 2),
    (ethernet::RSS_IND_TBL_CAP, 8),
];

const PAGING_PAGE: u16 = 2;
const FLOW_TABLE_PAGE: u16 = 7;
const FLOW_TABLES: Values = &[
    (Field::new("nic_receive.ft_support", 0x280, 1), 1),
    (Field::new("nic_receive.modifiable", 0x283, 4), 0xf),
    (Field::new("nic_receive.log_max_ft_size", 0x2a2, 6), 17),
    (Field::new("nic_receive.max_ft_level", 0x2b8, 8), 255),
];

/// Compare-and-swap and fetch-and-add, of 8 bytes, in the host's byte order.
const ATOMICS: Values = &[
    (atomic::ATOMIC_REQ_8B_ENDIANNESS_MODE, 1),
    (atomic::SUPPORTED_ATOMIC_REQ_8B_ENDIANNESS_MODE_1, 1),
    (atomic::ATOMIC_OPERATIONS, 0b11),
    (atomic::ATOMIC_SIZE_QP, 8),
    (atomic::ATOMIC_SIZE_DC, 8),
];

/// Versions 1 and 2, over IPv4 and IPv6.
const ROCE: Values = &[
    (roce::L3_TYPE, 0b111),
    (roce::ROCE_VERSION, 0b101),
    (roce::R_ROCE_DEST_UDP_PORT, 4791),
    (roce::R_ROCE_MIN_SRC_UDP_PORT, 0xc000),
    (roce::R_ROCE_MAX_SRC_UDP_PORT, 0xffff),
    (roce::ROCE_ADDRESS_TABLE_SIZE, GID_TABLE_LEN),
];

/// `QUERY_HCA_CAP`. The current values and the greatest are the same.
pub(super) fn query(link: LinkLayer, command: &Mailbox, reply: &mut Mailbox) -> Outcome {
    const GENERAL: u16 = Page::GENERAL.number;
    const ATOMIC: u16 = Page::ATOMIC.number;
    const OFFLOAD_PAGE: u16 = Page::ETHERNET.number;
    const ROCE_PAGE: u16 = Page::ROCE.number;
    let lists: &[Values] = match (command.get(command::OP_MOD) as u16 >> 1, link == LinkLayer::Ethernet) {
        (GENERAL, false) => &[LIMITS, FEATURES, INFINIBAND],
        (GENERAL, true) => &[LIMITS, FEATURES, ETHERNET],
        (PAGING_PAGE, _) => &[],
        (ATOMIC, _) => &[ATOMICS],
        (OFFLOAD_PAGE, true) => &[OFFLOADS],
        (ROCE_PAGE, true) => &[ROCE],
        (FLOW_TABLE_PAGE, true) => &[FLOW_TABLES],
        _ => return Err(Refusal::new(Status::BAD_PARAMETER, "the model lacks this page of capabilities")),
    };
    lists.iter().copied().flatten().for_each(|&(field, value)| reply.set(field, value));
    Ok(())
}

/// The value of one of the general capabilities that is a limit.
fn limit(field: Field) -> u64 {
    LIMITS.iter().find(|(limit, _)| *limit == field).map_or(0, |&(_, value)| value.into())
}

/// Refuses a `value` above the general capability `field`.
pub(crate) fn within(value: u64, field: Field, reason: &'static str) -> Outcome {
    require(value <= limit(field), Status::LIMIT_EXCEEDED, reason)
}
