//! What the drivers need in order to load, and RDMA between two queue pairs does not: objects that are only a
//! number, settings that are accepted and have no effect, and port registers with fixed values.

use std::collections::HashMap;
use std::ops::Range;

use bareverbs_mlx5::devx::layout::{command, reply};
use bareverbs_mlx5::devx::{Field, Mailbox, Opcode, Status};

use super::Link;
use super::numbers::Numbers;
use crate::firmware::{Outcome, Refusal, require};

/// Commands that succeed with a reply of zeros, which for the first two means that the firmware wants no pages.
#[rustfmt::skip]
const ACKNOWLEDGED: &[Opcode] = &[
    Opcode::QUERY_PAGES, Opcode::MANAGE_PAGES,
    Opcode::ENABLE_HCA, Opcode::DISABLE_HCA, Opcode::INIT_HCA, Opcode::TEARDOWN_HCA,
    Opcode::SET_HCA_CAP, Opcode::SET_ISSI, Opcode::MODIFY_VPORT_STATE, Opcode::MODIFY_NIC_VPORT_CONTEXT,
    Opcode::MODIFY_HCA_VPORT_CONTEXT, Opcode::MODIFY_TIR,
    Opcode::MODIFY_TIS, Opcode::MODIFY_SQ, Opcode::MODIFY_RQ, Opcode::MODIFY_RQT, Opcode::SET_FLOW_TABLE_ROOT,
    Opcode::SET_FLOW_TABLE_ENTRY, Opcode::DELETE_FLOW_TABLE_ENTRY, Opcode::MODIFY_FLOW_TABLE,
];

struct Stub {
    create: Opcode,
    destroy: Opcode,
    numbers: Range<u32>,
    /// Where the command that destroys one names it.
    named_by: Field,
}

const fn stub(create: Opcode, destroy: Opcode, numbers: Range<u32>) -> Stub {
    Stub { create, destroy, numbers, named_by: command::NUMBER }
}

const MANY: Range<u32> = 1..1 << 16;
const STUBS: &[Stub] = &[
    // A user context is only the mark by which the firmware tells whose an object is.
    stub(Opcode::CREATE_UCTX, Opcode::DESTROY_UCTX, 1..1 << 15),
    stub(Opcode::ALLOC_XRCD, Opcode::DEALLOC_XRCD, MANY),
    // The kernel keeps these in one table with the other shared receive queues.
    stub(Opcode::CREATE_XRC_SRQ, Opcode::DESTROY_XRC_SRQ, 1 << 16..1 << 17),
    stub(Opcode::ALLOC_Q_COUNTER, Opcode::DEALLOC_Q_COUNTER, 1..1 << 8),
    stub(Opcode::ALLOC_TRANSPORT_DOMAIN, Opcode::DEALLOC_TRANSPORT_DOMAIN, MANY),
    stub(Opcode::CREATE_TIR, Opcode::DESTROY_TIR, MANY),
    stub(Opcode::CREATE_TIS, Opcode::DESTROY_TIS, MANY),
    stub(Opcode::CREATE_RQ, Opcode::DESTROY_RQ, 0x90_0000..0x91_0000),
    stub(Opcode::CREATE_RQT, Opcode::DESTROY_RQT, MANY),
    Stub {
        named_by: Field::new("table_id", 0xa8, 24),
        ..stub(Opcode::CREATE_FLOW_TABLE, Opcode::DESTROY_FLOW_TABLE, MANY)
    },
    Stub {
        named_by: Field::new("group_id", 0xc0, 32),
        ..stub(Opcode::CREATE_FLOW_GROUP, Opcode::DESTROY_FLOW_GROUP, MANY)
    },
];

#[derive(Default)]
pub(super) struct Stubs {
    /// By the command that creates them.
    numbers: HashMap<Opcode, Numbers>,
}

impl Stubs {
    /// `None` if the command is not one of these.
    pub(super) fn execute(&mut self, link: Link, command: &Mailbox) -> Option<Outcome<Mailbox>> {
        match command.opcode() {
            Opcode::ACCESS_REG => Some(Ok(read_register(link, command))),
            Opcode::MAD_IFC => Some(Ok(echo_packet(command))),
            opcode if ACKNOWLEDGED.contains(&opcode) => Some(Ok(command.blank_reply())),
            opcode => {
                let stub = STUBS.iter().find(|stub| opcode == stub.create || opcode == stub.destroy)?;
                Some(self.create_or_destroy(stub, command))
            }
        }
    }

    fn create_or_destroy(&mut self, stub: &Stub, command: &Mailbox) -> Outcome<Mailbox> {
        let numbers = self.numbers.entry(stub.create).or_insert_with(|| Numbers::new(stub.numbers.clone()));
        if command.opcode() == stub.create {
            return Ok(command.blank_reply().with(reply::NUMBER, numbers.take().ok_or(Refusal::EXHAUSTED)?));
        }
        let existed = numbers.release(command.get(stub.named_by) as u32);
        require(existed, Status::BAD_RESOURCE, "there is no such object").map(|()| command.blank_reply())
    }
}

fn read_register(link: Link, command: &Mailbox) -> Mailbox {
    const REGISTER: Field = Field::new("register_id", 0x50, 16);
    const PORT_MTU: u64 = 0x5003;
    const PORT_SPEED: u64 = 0x5004;
    const PORT_LANES: u64 = 0x500f;
    const ETHERNET_100G: u32 = 1 << 20;
    const INFINIBAND_4X: u32 = 4;
    const INFINIBAND_EDR: u32 = 32;

    let mtu = if link == Link::Roce { 10_000 } else { 4096 };
    let values: &[(&str, u32, u32, u32)] = match command.get(REGISTER) {
        PORT_MTU => &[("max_mtu", 0x20, 16, mtu), ("admin_mtu", 0x40, 16, mtu), ("oper_mtu", 0x60, 16, mtu)],
        PORT_SPEED => &[
            ("eth_proto_capability", 0x60, 32, ETHERNET_100G),
            ("eth_proto_admin", 0xc0, 32, ETHERNET_100G),
            ("eth_proto_oper", 0x120, 32, ETHERNET_100G),
            ("ib_link_width_oper", 0x140, 16, INFINIBAND_4X),
            ("ib_proto_oper", 0x150, 16, INFINIBAND_EDR),
        ],
        PORT_LANES => &[("vl_hw_cap", 0x3c, 4, 1)],
        _ => &[],
    };
    let set = |reply: Mailbox, &(name, offset, width, value)| {
        reply.with(Field::new(name, 0x80 + offset, width), value)
    };
    values.iter().fold(command.blank_reply(), set)
}

/// The management packet comes back as it went, marked as a response.
fn echo_packet(command: &Mailbox) -> Mailbox {
    const IS_RESPONSE: Field = Field::new("response", 0x98, 1);
    let mut reply = command.blank_reply();
    let places = reply.as_mut_bytes().iter_mut().zip(command.as_bytes());
    places.skip(Opcode::NOP.command_bytes()).for_each(|(place, byte)| *place = *byte);
    reply.with(IS_RESPONSE, true)
}
