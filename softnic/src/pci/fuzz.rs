//! What a guest can do to the function: firmware commands, and stores to its memory and its registers.

use std::fs::File;

use bareverbs_fuzz::{Input, Script, Target, assert_printable_lines};
use bareverbs_mlx5::devx::capability::Page;
use bareverbs_mlx5::devx::layout::{
    command, cq, create_mkey, dct, eq, mkey, modify_cq, modify_rmp, optional, path, qp, roce_address, sq,
    umem, wq,
};
use bareverbs_mlx5::devx::{Mailbox, Opcode};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::function::Function;
use super::numbers::FIRST_UAR;
use super::tests::guest::{about, with_pages};
use super::{Link, Record};

// The first byte of an input.
const ROCE: u8 = 1;
const LOGGED: u8 = 2;

// The steps.
const COMMAND: u8 = 0;
const REGISTER: u8 = 1;
const MEMORY: u8 = 2;

// Bus addresses.
const COMMAND_QUEUE: u64 = 0;
const COMMAND_BLOCKS: u64 = 0x400;
const REPLY_BLOCK: u64 = 0x1000;
const RECORDS: u64 = 0x1800;
const SEND_RING: u64 = 0x4000;
const SPARE: u64 = 0x5000;
const RAM_BYTES: usize = 0x6000;

// The numbers that the objects of `queues` get.
const FIRST: u32 = 1;
const KEY: u32 = 0x10;
const QP: u32 = 0x100;

/// Passes a command through the first slot. Returns whether it has succeeded.
fn submit(function: &mut Function, command: &[u8], reply_len: u32) -> bool {
    let mut input = Input::new(command);
    let (head, rest) = (input.array::<16>(), input.rest());
    let memory = function.memory();
    for (block, part) in (COMMAND_BLOCKS..REPLY_BLOCK).step_by(1024).zip(rest.chunks(512)) {
        memory.write(block, part).unwrap();
        memory.write(block + 560, &(block + 1024).to_be_bytes()).unwrap();
    }
    memory.write(REPLY_BLOCK + 560, &REPLY_BLOCK.to_be_bytes()).unwrap();
    let slot = Script::new().bytes([7, 0, 0, 0]).bytes((command.len() as u32).to_be_bytes());
    let slot = slot.bytes(COMMAND_BLOCKS.to_be_bytes()).bytes(head).bytes([0; 16]);
    let slot = slot.bytes(REPLY_BLOCK.to_be_bytes()).bytes(reply_len.to_be_bytes()).bytes([0, 0, 0, 1]);
    memory.write(COMMAND_QUEUE, &Vec::from(slot)).unwrap();
    function.write(0x10, &COMMAND_QUEUE.to_be_bytes());
    function.write(0x18, &1u32.to_be_bytes());
    let slot: [u8; 64] = function.memory().load(COMMAND_QUEUE).unwrap();
    (slot[32], slot[63]) == (0, 0)
}

fn queue_pair() -> Mailbox {
    let create = Mailbox::new(Opcode::CREATE_QP).with(qp::PD, FIRST).with(qp::UAR_PAGE, FIRST_UAR);
    create.with(qp::CQN_SND, FIRST).with(qp::CQN_RCV, FIRST).with(qp::LOG_SQ_SIZE, 4u8)
}

fn completion_queue() -> Mailbox {
    let create = Mailbox::new(Opcode::CREATE_CQ).with(cq::LOG_CQ_SIZE, 4u8);
    create.with(cq::UAR_PAGE, FIRST_UAR).with(cq::C_EQN, FIRST)
}

fn connect(number: u32) -> [Mailbox; 3] {
    let ready = about(Opcode::INIT2RTR_QP, number).with(qp::MTU, 5u8).with(qp::REMOTE_QPN, QP);
    [
        about(Opcode::RST2INIT_QP, number).with(path::VHCA_PORT_NUM, 1u8).with(qp::RWE, true),
        ready.with(path::RLID, 1u8),
        about(Opcode::RTR2RTS_QP, number),
    ]
}

/// What every input finds: one object of most kinds, and a queue pair that is connected to itself.
fn queues() -> Vec<Mailbox> {
    let new = Mailbox::new;
    let events = new(Opcode::CREATE_EQ).with(eq::LOG_EQ_SIZE, 2u8).with(eq::UAR_PAGE, FIRST_UAR);
    let key = new(Opcode::CREATE_MKEY).with(mkey::PD, FIRST).with(mkey::QPN, mkey::QPN.max());
    let objects = [
        new(Opcode::ALLOC_UAR),
        new(Opcode::ALLOC_PD),
        with_pages(events.with(eq::EVENT_BITMASK, !(1u64 << 0xa)), &[0x2000]),
        with_pages(completion_queue().with(cq::DBR_ADDR, RECORDS + 8), &[0x3000]),
        key.with(mkey::LENGTH64, true).with(mkey::RW, true).with(mkey::LR, true),
        with_pages(new(Opcode::CREATE_UMEM).with(umem::NUM_OF_MTT, 2u8), &[SPARE, SPARE]),
        with_pages(new(Opcode::CREATE_RMP).with(wq::PD, FIRST).with(wq::LOG_WQ_STRIDE, 5u8), &[SPARE]),
        with_pages(queue_pair().with(qp::RQ_TYPE, 3u8).with(qp::DBR_ADDR, RECORDS), &[SEND_RING]),
    ];
    objects.into_iter().chain(connect(QP)).collect()
}

fn commands(commands: &[Mailbox]) -> Script {
    commands.iter().fold(Script::new(), |script, command| {
        let reply_len = command.blank_reply().as_bytes().len() as u16;
        script.byte(COMMAND).bytes(reply_len.to_be_bytes()).chunk(command.as_bytes())
    })
}

/// Posts a signalled write, and rings for it in pieces of eight bytes.
fn write(script: Script, (queue, ring, record): (u32, u64, u64), pieces: usize) -> Script {
    let words = [8, queue << 8 | 3, 8, 0, 0, SPARE as u32, KEY << 8, 0, 0x8000_0008, 1, 2, 0, 0, 0, 0, 0];
    let wqe = words.map(u32::to_be_bytes).concat();
    let store = |script: Script, step, at: u64, bytes: &[u8]| {
        script.byte(step).bytes((at as u16).to_be_bytes()).chunk(bytes)
    };
    let uar = u64::from(FIRST_UAR) << 12;
    let script = store(store(script, MEMORY, ring, &wqe), MEMORY, record + 4, &[0, 0, 0, 1]);
    let script = store(script, REGISTER, uar + 0x20, &u64::from(FIRST).to_be_bytes());
    let pieces = (uar + 0x800..).step_by(8).zip(wqe.chunks(8).take(pieces));
    let script = pieces.fold(script, |script, (at, piece)| store(script, REGISTER, at, piece));
    store(script, REGISTER, uar + 0x40, &[FIRST as u8, 0, 0, 1])
}

fn seeds() -> Vec<Script> {
    use Opcode as O;
    let new = Mailbox::new;
    let key = |mode: u8| {
        let key = new(O::CREATE_MKEY).with(mkey::PD, FIRST).with(mkey::LEN, 64u8);
        key.with(mkey::ACCESS_MODE_1_0, mode).with(mkey::LOG_PAGE_SIZE, 12u8)
    };
    let pinned = queue_pair().with(qp::UMEM_VALID, true).with(qp::UMEM_ID, FIRST);
    let pinned = pinned.with(qp::DBR_UMEM_VALID, true).with(qp::DBR_UMEM_ID, FIRST);
    let target = new(O::CREATE_DCT).with(dct::PD, FIRST).with(dct::CQN, FIRST).with(dct::SRQN_XRQN, FIRST);
    let moderate = about(O::MODIFY_CQ, FIRST).with(modify_cq::MAX_COUNT, true).with(modify_cq::PERIOD, true);
    let ethernet =
        new(O::CREATE_SQ).with(sq::CQN, FIRST).with(wq::LOG_WQ_SZ, 2u8).with(wq::LOG_WQ_STRIDE, 6u8);
    let second_qp = with_pages(queue_pair().with(qp::DBR_ADDR, RECORDS + 16), &[SPARE]);
    let on_either_link = [
        commands(&[Page::GENERAL.query(), new(O::NOP).with(command::UID, 1u8)]),
        commands(&[new(O::ACCESS_REG), new(O::MAD_IFC), new(O::ALLOC_XRCD), new(O::QUERY_Q_COUNTER)]),
        commands(&[new(O::QUERY_VPORT_COUNTER), new(O::QUERY_VPORT_STATE), about(O::DESTROY_UMEM, FIRST)]),
        commands(&[with_pages(key(1), &[SPARE]), about(O::QUERY_MKEY, KEY + 1), about(O::DESTROY_MKEY, KEY)]),
        commands(&[with_pages(key(2), &[64 << 32 | u64::from(KEY) << 8, SPARE])]),
        commands(&[key(1).with(create_mkey::UMEM_VALID, true).with(mkey::UMEM_ID, FIRST)]),
        commands(&[with_pages(completion_queue(), &[SPARE]), about(O::QUERY_CQ, 2), about(O::DESTROY_CQ, 2)]),
        commands(&[pinned, about(O::QUERY_QP, QP + 1), about(O::DESTROY_QP, QP + 1)]),
        commands(&[about(O::RTS2RTS_QP, QP).with(optional::RRE, true), about(O::TO_ERR_QP, QP)]),
        commands(&[about(O::MODIFY_RMP, FIRST).with(modify_rmp::LWM, true), about(O::QUERY_RMP, FIRST)]),
        commands(&[with_pages(
            new(O::CREATE_RMP).with(wq::PD, FIRST).with(wq::LOG_WQ_STRIDE, 6u8),
            &[SPARE],
        )]),
        commands(&[
            target.with(dct::PORT, 1u8).with(dct::MTU, 3u8),
            about(O::DRAIN_DCT, QP + 1),
            about(O::DESTROY_DCT, QP + 1),
        ]),
        commands(&[
            with_pages(new(O::CREATE_EQ).with(eq::UAR_PAGE, FIRST_UAR), &[SPARE]),
            about(O::DESTROY_EQ, 2),
        ]),
        write(commands(&[moderate.with(cq::CQ_PERIOD, 1u8)]), (QP, SEND_RING, RECORDS), 8),
        write(
            commands(&[&[second_qp][..], &connect(QP + 1)].concat()),
            (QP + 1, SPARE + 16, RECORDS + 16),
            1,
        ),
    ];
    let address = new(O::SET_ROCE_ADDRESS).with(roce_address::SOURCE_L3_ADDRESS, 9u8);
    let on_roce = [
        commands(&[address, Page::ROCE.query(), new(O::QUERY_NIC_VPORT_CONTEXT)]),
        write(commands(&[with_pages(ethernet, &[SPARE])]), (0x80_0000, SPARE, 0x40), 1),
    ];
    let on_infiniband = [commands(&[new(O::QUERY_HCA_VPORT_CONTEXT), new(O::QUERY_HCA_VPORT_GID)])];
    let modes = (on_either_link.into_iter().chain(on_infiniband).zip([0, LOGGED].into_iter().cycle()))
        .chain(on_roce.map(|script| (script, ROCE | LOGGED)));
    modes.map(|(script, mode)| Script::new().byte(mode).bytes(Vec::from(script))).collect()
}

#[test]
fn firmware() {
    let (ram, queues) = (File::from(memfd_create("ram", MFdFlags::MFD_CLOEXEC).unwrap()), queues());
    ram.set_len(RAM_BYTES as u64).unwrap();
    Target::new(seeds()).rounds(1000).run(|bytes| {
        let mut input = Input::new(bytes);
        let mode = input.byte();
        let link = if mode & ROCE == 0 { Link::InfiniBand } else { Link::Roce };
        let mut function = Function::new(link, Box::new(|_| ())).unwrap();
        function.memory().map(0, RAM_BYTES as u64, &ram, 0).unwrap();
        function.memory().write(0, &[0; RAM_BYTES]).unwrap();
        assert!(queues.iter().all(|command| submit(&mut function, command.as_bytes(), 16)));
        if mode & LOGGED != 0 {
            let log = |record: &Record<'_>| assert_printable_lines(record.to_string().as_bytes());
            function.adapter.engine.host_mut().outside.log = Box::new(log);
        }

        let mut succeeded = true;
        while let Some(step) = input.step() {
            let (number, bytes) = (u16::from_be_bytes(input.array()), input.chunk());
            match step % 3 {
                COMMAND => succeeded &= submit(&mut function, bytes, number.into()),
                REGISTER => function.write(number.into(), bytes),
                _ => _ = function.memory().write(number.into(), bytes),
            }
            function.tick();
        }
        function.reset().unwrap();
        assert!(
            submit(&mut function, Mailbox::new(Opcode::NOP).as_bytes(), 16),
            "a reset has not revived it"
        );
        succeeded
    });
}
