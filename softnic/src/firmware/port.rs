//! What the firmware tells of the adapter and its one port, which is always up.

use bareverbs_mlx5::devx::layout::{hca_vport, nic_vport, roce_address};
use bareverbs_mlx5::devx::{Field, Mailbox, Opcode, Status};
use bareverbs_mlx5::wqe::DataSegment;
use bareverbs_uverbs::{GidKind, LinkLayer};

use super::capabilities::GID_TABLE_LEN;
use super::{Outcome, RESERVED_LKEY, Refusal, require};
use crate::engine::Host;

const VENDOR_OUI: Field = Field::new("ieee_vendor_id", 0x148, 24);
const SUPPORTED_INTERFACES: Field = Field::new("supported_issi", 0x360, 32);
const CURRENT_INTERFACE: Field = Field::new("current_issi", 0x50, 16);
const SPECIAL_RESERVED_LKEY: Field = Field::new("resd_lkey", 0x60, 32);
const SPECIAL_TERMINATOR: Field = Field::new("terminate_scatter_list_mkey", 0xa0, 32);
const ADMINISTRATIVE_STATE: Field = Field::new("admin_state", 0x78, 4);
const OPERATIONAL_STATE: Field = Field::new("state", 0x7c, 4);
const TABLE_INDEX: Field = Field::new("index", 0x70, 16);
const GID_COUNT: Field = Field::new("gids_num", 0x60, 16);
const GID: Field = Field::new("gid", 0x80, 128);
const PKEY: Field = Field::new("pkey", 0x90, 16);

const MELLANOX: u64 = 0x02c9;
const PHYSICAL_LINK_UP: u64 = 5;
const ACTIVE: u64 = 4;
const HAS_CONNECTION_MANAGER: u64 = 1 << 16;
const FULL_DEFAULT_PARTITION: u64 = 0xffff;
const FRAME_BYTES: u64 = 1522;

/// Who an adapter is.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Identity {
    pub(crate) link: LinkLayer,
    pub(crate) guid: u64,
}

impl Identity {
    /// A GUID is a MAC address with two bytes put into its middle.
    fn mac(&self) -> u64 {
        self.guid >> 40 << 24 | self.guid & 0xff_ffff
    }

    pub(super) fn query(&self, host: &impl Host, command: &Mailbox, reply: &mut Mailbox) -> Outcome {
        let mut answer =
            |fields: &[(Field, u64)]| fields.iter().for_each(|&(field, value)| reply.set(field, value));
        let is_first = !command.has(TABLE_INDEX);
        match (command.opcode(), self.link == LinkLayer::Ethernet) {
            (Opcode::QUERY_ADAPTER, _) => answer(&[(VENDOR_OUI, MELLANOX)]),
            (Opcode::QUERY_ISSI, _) => answer(&[(SUPPORTED_INTERFACES, 1 << 1), (CURRENT_INTERFACE, 1)]),
            (Opcode::QUERY_SPECIAL_CONTEXTS, _) => answer(&[
                (SPECIAL_RESERVED_LKEY, RESERVED_LKEY.into()),
                (SPECIAL_TERMINATOR, DataSegment::END_OF_LIST.lkey.get().into()),
            ]),
            (Opcode::QUERY_VPORT_STATE, _) => answer(&[(ADMINISTRATIVE_STATE, 1), (OPERATIONAL_STATE, 1)]),
            (Opcode::QUERY_NIC_VPORT_CONTEXT, _) => answer(&[
                (nic_vport::MTU, FRAME_BYTES),
                (nic_vport::SYSTEM_IMAGE_GUID, self.guid),
                (nic_vport::PORT_GUID, self.guid),
                (nic_vport::NODE_GUID, self.guid),
                (nic_vport::PERMANENT_ADDRESS, self.mac()),
            ]),
            (Opcode::QUERY_HCA_VPORT_CONTEXT, _) => {
                let lid = host.address(0).map_or(0, |address| address.lid.into());
                answer(&[
                    (hca_vport::PORT_PHYSICAL_STATE, PHYSICAL_LINK_UP),
                    (hca_vport::PORT_STATE, ACTIVE),
                    (hca_vport::VPORT_STATE, ACTIVE),
                    (hca_vport::SYSTEM_IMAGE_GUID, self.guid),
                    (hca_vport::PORT_GUID, self.guid),
                    (hca_vport::NODE_GUID, self.guid),
                    (hca_vport::CAP_MASK1, HAS_CONNECTION_MANAGER),
                    (hca_vport::CAP_MASK1_FIELD_SELECT, HAS_CONNECTION_MANAGER),
                    (hca_vport::LID, lid),
                ]);
            }
            (Opcode::QUERY_HCA_VPORT_PKEY, _) => {
                answer(&[(PKEY, if is_first { FULL_DEFAULT_PARTITION } else { 0 })])
            }
            (Opcode::QUERY_HCA_VPORT_GID, false) => {
                answer(&[(GID_COUNT, 1)]);
                let address = host.address(0).filter(|_| is_first);
                reply.set(GID, address.map_or(0, |address| u128::from_be_bytes(address.gid.octets())));
            }
            (Opcode::QUERY_ROCE_ADDRESS, true) => {
                let index = command.get(roce_address::INDEX);
                require(index < GID_TABLE_LEN.into(), Status::BAD_INDEX, "the GID table is not that long")?;
                let Some(address) = host.address(index as u8) else { return Ok(()) };
                let is_routable = address.kind == GidKind::RoceV2;
                answer(&[
                    (roce_address::SOURCE_MAC, self.mac()),
                    (roce_address::ROCE_VERSION, if is_routable { 2 } else { 0 }),
                    (roce_address::ROCE_L3_TYPE, (is_routable && address.gid.to_ip().is_ipv6()).into()),
                ]);
                reply.set(roce_address::SOURCE_L3_ADDRESS, u128::from_be_bytes(address.gid.octets()));
            }
            _ => return Err(Refusal::UNKNOWN_COMMAND),
        }
        Ok(())
    }
}
