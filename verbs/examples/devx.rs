//! Builds a completion queue and a queue pair from firmware commands alone, and moves data with them.
//!
//! Each command and its reply is printed. The queue pair is connected to itself.
//!
//!     cargo run -p bareverbs --example devx [DEVICE]

use std::error::Error;
use std::time::{Duration, Instant};

use bareverbs::mlx5::cqe::{Cqe, NEVER_WRITTEN, op_own};
use bareverbs::mlx5::devx::layout::{command, cq, mkey, optional, path, qp, roce_address};
use bareverbs::mlx5::devx::{Devx, Mailbox, Object, Opcode, Resource, UarKind};
use bareverbs::mlx5::wqe::{self, BLOCK_BYTES, Control, DataSegment, RemoteAddress};
use bareverbs::{Device, GidKind, LinkLayer, Port, mlx5};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const MESSAGE: &[u8] = b"written by a queue pair that no verb has touched";
const TARGET_OFFSET: usize = 2048;
const PAGE_BYTES: usize = 4096;
const LOG_ENTRIES: u8 = 4;
/// Where the doorbell records lie in their page. Each has a cache line to itself.
const CQ_RECORD: usize = 0;
const QP_RECORD: usize = 128;
/// The value of `qp.pm_state` for a queue pair with one path.
const MIGRATED: u8 = 3;

fn main() -> Result<()> {
    let device =
        std::env::args().nth(1).map_or_else(Device::open_default_or_soft, |name| Device::open(&name))?;
    println!("on {}{}", device.name(), if device.info().is_software() { " (a software device)" } else { "" });
    let devx = Devx::new(device.mlx5().ok_or("only mlx5 devices have DEVX")?)?;
    let create = |command: Mailbox, uses: &[&dyn Resource]| -> Result<Object> {
        // SAFETY: these objects reach only the pages below, which are never borrowed.
        let object = unsafe { devx.create(&command, uses) }?;
        println!("{command} -> {}", object.reply());
        Ok(object)
    };

    let page = || devx.allocate(PAGE_BYTES);
    let (cq_ring, send_ring, mut records, data) = (page()?, page()?, page()?, page()?);
    let mut uar = devx.uar(UarKind::NonCached)?;
    let domain = create(Mailbox::new(Opcode::ALLOC_PD), &[])?;

    let address = data.memory().addr().get() as u64;
    let region = Mailbox::new(Opcode::CREATE_MKEY)
        .with(mkey::ACCESS_MODE_1_0, 1u8) // a list of pages
        .with(mkey::LR, true)
        .with(mkey::LW, true)
        .with(mkey::RW, true)
        .with(mkey::QPN, mkey::QPN.max()) // any queue pair
        .with(mkey::PD, domain.number())
        .with(mkey::START_ADDR, address)
        .with(mkey::LEN, PAGE_BYTES as u64)
        .with(mkey::LOG_PAGE_SIZE, PAGE_BYTES.ilog2())
        .with(mkey::TRANSLATIONS_OCTWORD_SIZE, 1u8)
        .with(mkey::TRANSLATIONS_OCTWORD_ACTUAL_SIZE, 1u8)
        .with(mkey::UMEM_ID, data.id());
    let region = create(region, &[&domain, &data])?;
    let key = region.number() << 8;

    // An entry of zeros would read as a successful send.
    (1..=1 << LOG_ENTRIES).for_each(|entry| cq_ring.write(entry * size_of::<Cqe>() - 1, &[NEVER_WRITTEN]));
    let completions = Mailbox::new(Opcode::CREATE_CQ)
        .with(cq::LOG_CQ_SIZE, LOG_ENTRIES)
        .with(cq::UMEM_ID, cq_ring.id())
        .with(cq::DBR_UMEM_ID, records.id())
        .with(cq::DBR_ADDR, CQ_RECORD as u64)
        .with(cq::UAR_PAGE, uar.id())
        .with(cq::C_EQN, devx.event_queue(0)?);
    let completions = create(completions, &[&cq_ring, &records, &uar])?;

    let queue_pair = Mailbox::new(Opcode::CREATE_QP)
        .with(qp::ST, 0u8) // reliable connection
        .with(qp::PM_STATE, MIGRATED)
        .with(qp::PD, domain.number())
        .with(qp::LOG_SQ_SIZE, LOG_ENTRIES)
        .with(qp::RQ_TYPE, 3u8) // no receive queue
        .with(qp::CQN_SND, completions.number())
        .with(qp::CQN_RCV, completions.number())
        .with(qp::UAR_PAGE, uar.id())
        .with(qp::UMEM_ID, send_ring.id())
        .with(qp::DBR_UMEM_ID, records.id())
        .with(qp::DBR_ADDR, QP_RECORD as u64);
    let queue_pair = create(queue_pair, &[&domain, &completions, &send_ring, &records, &uar])?;
    for transition in loop_back(&devx, &device.default_port()?, queue_pair.number())? {
        // SAFETY: as for its creation.
        println!("{transition} -> {}", unsafe { queue_pair.modify(&transition) }?);
    }

    data.write(0, MESSAGE);
    let control = Control {
        counter_and_opcode: u32::from(wqe::Opcode::Write.code()).into(),
        qp_and_units: (queue_pair.number() << 8 | 3).into(),
        flags: wqe::flag::COMPLETION,
        ..Default::default()
    };
    let target = RemoteAddress::new(address + TARGET_OFFSET as u64, key);
    let source = DataSegment::new(address, MESSAGE.len() as u32, key);
    let write = [control.to_bytes(), target.to_bytes(), source.to_bytes()].concat();
    send_ring.write(0, &write);
    records.write_record(QP_RECORD + 4, write.len().div_ceil(BLOCK_BYTES) as u32);
    // SAFETY: the write stays inside `data`.
    unsafe { uar.ring(&write) };

    let (mut entry, deadline) = ([0; size_of::<Cqe>()], Instant::now() + Duration::from_secs(30));
    loop {
        let mut last = [0];
        cq_ring.read(entry.len() - 1, &mut last);
        // On the ring's first lap, the device writes an owner bit of 0.
        if last[0] != NEVER_WRITTEN && last[0] & op_own::OWNER == 0 {
            break;
        }
        if Instant::now() > deadline {
            return Err("the write has not completed".into());
        }
        uar.idle();
    }
    mlx5::barrier::from_device();
    cq_ring.read(0, &mut entry);
    let entry = Cqe::from_bytes(entry);
    records.write_record(CQ_RECORD, 1);
    print!("{entry}");

    let mut arrived = vec![0; MESSAGE.len()];
    data.read(TARGET_OFFSET, &mut arrived);
    if !entry.is_success() || arrived != MESSAGE {
        return Err("the write has failed".into());
    }
    println!("arrived: {}", arrived.escape_ascii());
    Ok(())
}

/// The three transitions that connect a queue pair to itself.
fn loop_back(devx: &Devx, port: &Port, number: u32) -> Result<[Mailbox; 3]> {
    let transition = |opcode| Mailbox::new(opcode).with(command::NUMBER, number);
    let initialize = transition(Opcode::RST2INIT_QP)
        .with(qp::PM_STATE, MIGRATED)
        .with(path::VHCA_PORT_NUM, port.number)
        .with(qp::RWE, true);

    let gid = port.default_gid().ok_or("the port has no GID")?;
    let mut receive = transition(Opcode::INIT2RTR_QP)
        .with(optional::RWE, true)
        .with(qp::RWE, true)
        .with(qp::MTU, port.mtu.code())
        .with(qp::LOG_MSG_MAX, port.max_message_bytes.ilog2())
        .with(qp::REMOTE_QPN, number)
        .with(path::VHCA_PORT_NUM, port.number)
        .with(path::SRC_ADDR_INDEX, gid.index)
        .with(path::RGID_RIP, u128::from_be_bytes(gid.gid.octets()))
        .with(path::HOP_LIMIT, 64u8);
    if port.link_layer == LinkLayer::Ethernet {
        let query = Mailbox::new(Opcode::QUERY_ROCE_ADDRESS).with(roce_address::INDEX, gid.index);
        // SAFETY: a query changes nothing.
        receive.set(path::RMAC, unsafe { devx.execute(&query) }?.get(roce_address::SOURCE_MAC));
        receive.set(path::UDP_SPORT, if gid.kind == GidKind::RoceV2 { 0xc000u16 } else { 0 });
    } else {
        receive.set(path::RLID, port.lid);
        receive.set(path::GRH, port.needs_global_route);
    }

    let send = transition(Opcode::RTR2RTS_QP).with(qp::RETRY_COUNT, 7u8).with(path::ACK_TIMEOUT, 14u8);
    Ok([initialize, receive, send])
}
