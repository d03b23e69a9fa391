//! What `soft0` says about itself: a ConnectX-5 with one RoCE port on the loopback addresses.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};

use bareverbs_mlx5::abi::{self as mlx5, library_capability};
use bareverbs_mlx5::devx;
use bareverbs_uverbs::abi::ioctl::{driver, get_context, invoke_write, query_gid_table, query_port};
use bareverbs_uverbs::abi::verbs::odp_operation::{READ, RECV, SEND, WRITE};
use bareverbs_uverbs::abi::verbs::{self as abi, port_flag};
use bareverbs_uverbs::{Call, GidKind, LinkLayer, Mtu, PortState};
use zerocopy::IntoBytes;

use super::context::Context;
use super::{errno, require};
use crate::engine::MAX_MESSAGE_BYTES;
use crate::firmware::{Firmware, Identity};
use crate::lock;

pub(super) const GUID: u64 = 0x0200_00ff_fe00_0001;
const LINK_LOCAL: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1);

/// Laid out as a card's table is, with link-local entries first, so that a program that assumes index 0 finds
/// out here.
pub(super) const GIDS: [(Ipv6Addr, GidKind); 4] = [
    (LINK_LOCAL, GidKind::RoceV1),
    (LINK_LOCAL, GidKind::RoceV2),
    (Ipv4Addr::LOCALHOST.to_ipv6_mapped(), GidKind::RoceV2),
    (Ipv6Addr::LOCALHOST, GidKind::RoceV2),
];

pub(super) const PORT: u8 = 1;
pub(super) const MAX_RING_ENTRIES: u32 = 1 << 15;
pub(super) const MAX_CQ_ENTRIES: u32 = 1 << 22;
pub(super) const MAX_READS: u8 = 16;
pub(super) const MAX_RECEIVE_STRIDE: u16 = 512;
pub(super) const BLUEFLAME_BYTES: usize = 512;
/// `IB_DEVICE_MEM_WINDOW` and `IB_DEVICE_MEM_WINDOW_TYPE_2B`.
const TYPE_2B_WINDOWS: u32 = 1 << 17 | 1 << 24;
/// The clock counts nanoseconds.
const CLOCK_KHZ: u64 = 1_000_000;

impl Context {
    pub(super) fn get_context(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        let request: mlx5::AllocContext = call.input(driver::UHW_IN)?;
        require(!self.has_user_context && request.num_low_latency_bfregs < request.total_num_bfregs)?;
        let is_plain = request.flags & !devx::abi::CONTEXT_FLAG | request.comp_mask | request.reserved2 == 0;
        if !is_plain
            || request.max_cqe_version == 0
            || request.lib_caps & library_capability::DYNAMIC_UAR == 0
        {
            return errno(libc::EOPNOTSUPP);
        }
        let terms = mlx5::AllocContextResponse {
            qp_tab_size: 1 << 24,
            bf_reg_size: BLUEFLAME_BYTES as u32,
            cache_line_size: 64,
            max_sq_desc_sz: 1024,
            max_rq_desc_sz: MAX_RECEIVE_STRIDE,
            max_send_wqebb: MAX_RING_ENTRIES,
            max_recv_wr: MAX_RING_ENTRIES,
            max_srq_recv_wr: MAX_RING_ENTRIES,
            num_ports: 1,
            response_length: size_of::<mlx5::AllocContextResponse>() as u32,
            cqe_version: 1,
            log_uar_size: 12,
            num_uars_per_page: 1,
            ..Default::default()
        };
        call.output(driver::UHW_OUT, &terms)?;
        call.output(get_context::NUM_COMP_VECTORS, &1u32)?;
        self.has_user_context = true;
        self.firmware =
            (request.flags != 0).then(|| Firmware::new(Identity { link: LinkLayer::Ethernet, guid: GUID }));
        Ok(())
    }

    pub(super) fn query_device(&self, call: &mut Call<'_>) -> io::Result<()> {
        let base = abi::DeviceAttributes {
            fw_ver: 16 << 32 | 35 << 16 | 1000,
            node_guid: GUID.to_be(),
            max_mr_size: u64::MAX,
            page_size_cap: !0xfff,
            vendor_id: 0x02c9,
            vendor_part_id: 0x1017,
            max_qp: 1 << 17,
            max_qp_wr: MAX_RING_ENTRIES,
            max_sge: 30,
            max_sge_rd: 30,
            max_cq: 1 << 24,
            max_cqe: MAX_CQ_ENTRIES - 1,
            max_mr: 1 << 24,
            max_pd: 1 << 24,
            max_qp_rd_atom: MAX_READS.into(),
            max_qp_init_rd_atom: MAX_READS.into(),
            atomic_cap: 1,
            device_cap_flags: TYPE_2B_WINDOWS,
            max_mw: 1 << 24,
            max_ah: i32::MAX as u32,
            max_srq: 1 << 23,
            max_srq_wr: MAX_RING_ENTRIES - 1,
            max_srq_sge: u32::from(MAX_RECEIVE_STRIDE) / 16 - 1,
            max_pkeys: 1,
            phys_port_cnt: 1,
            ..Default::default()
        };
        let response_length = call.size(invoke_write::CORE_OUT)?.min(size_of::<abi::ExDeviceAttributes>());
        let attributes = abi::ExDeviceAttributes {
            base,
            response_length: response_length as u32,
            timestamp_mask: u64::MAX >> 1,
            hca_core_clock: CLOCK_KHZ,
            odp_caps: [abi::odp_capability::SUPPORT, 0, SEND | RECV | WRITE | READ, 0, 0, 0],
            ..Default::default()
        };
        call.output(invoke_write::CORE_OUT, &attributes.as_bytes()[..response_length])
    }

    pub(super) fn query_port(&self, call: &mut Call<'_>) -> io::Result<()> {
        require(call.constant(query_port::PORT_NUM)? == u64::from(PORT))?;
        let port = abi::PortAttributes {
            max_msg_sz: MAX_MESSAGE_BYTES,
            gid_tbl_len: GIDS.len() as u32,
            pkey_tbl_len: 1,
            state: if lock(&self.script).is_port_down { PortState::Down } else { PortState::Active }.code(),
            max_mtu: Mtu::Bytes4096.code(),
            active_mtu: self.settings.mtu.code(),
            link_layer: LinkLayer::Ethernet.code(),
            flags: port_flag::GRH_REQUIRED,
            ..Default::default()
        };
        call.output(query_port::RESP, &port)
    }

    pub(super) fn query_gids(&self, call: &mut Call<'_>) -> io::Result<()> {
        require(call.constant(query_gid_table::ENTRY_SIZE)? == size_of::<abi::GidEntry>() as u64)?;
        let entry = |(gid_index, (gid, kind)): (u32, (Ipv6Addr, GidKind))| abi::GidEntry {
            gid: gid.octets(),
            gid_index,
            port_num: PORT.into(),
            gid_type: kind.code().into(),
            netdev_ifindex: 0,
        };
        call.output(
            query_gid_table::RESP_ENTRIES,
            (0..).zip(GIDS).map(entry).collect::<Vec<_>>().as_slice(),
        )?;
        call.output(query_gid_table::RESP_NUM_ENTRIES, &(GIDS.len() as u64))
    }
}
