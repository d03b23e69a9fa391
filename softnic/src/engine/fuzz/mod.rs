//! What reaches the engine from outside: a program's WQEs, and a peer's packets.

mod peers;
mod rig;

use bareverbs_fuzz::{Input, Script, Target};
use bareverbs_mlx5::wqe::{Opcode, flag};
use bareverbs_uverbs::QpState;

use self::rig::*;

// A step is one of these in its upper bits, and a queue pair in the lower four.
const SEND: u8 = 0x00;
const BLUEFLAME: u8 = 0x10;
const RECEIVE: u8 = 0x20;
const MODIFY: u8 = 0x30;
/// Stores to the queue pair's rings or its record.
const SCRIBBLE: u8 = 0x40;
const DOORBELL: u8 = 0x50;
const ARM: u8 = 0x60;
/// With any of them: from now on, long messages may come as loans.
const BORROW: u8 = 0x80;

const DATA: u32 = OPEN.start as u32;

fn take_step(rig: &mut Rig, step: u8, input: &mut Input<'_>) {
    let qp = (step & 0xf) % TRANSPORTS.len() as u8;
    if step & BORROW != 0 {
        let (host, links) = rig.engine.host_and_links();
        links.accept_loans(host.link);
    }
    match step & 0x70 {
        SEND => rig.post(qp, input.chunk(), 8),
        BLUEFLAME => rig.post(qp, input.chunk(), 256),
        RECEIVE => rig.post_receive(qp, input.chunk()),
        MODIFY => {
            QpState::from_code(input.byte() % 8).into_iter().for_each(|state| _ = rig.modify(qp, state))
        }
        SCRIBBLE => {
            let address = u64::from(u16::from_be_bytes(input.array()) & !3) % QUEUES.end;
            rig.store(address, &input.array::<4>());
        }
        DOORBELL => rig.engine.doorbell(UAR, input.chunk()),
        ARM => rig.engine.arm(UAR, input.array()),
        _ => rig.engine.watch(number(qp), true),
    }
    rig.engine.progress();
}

/// A signalled WQE, but for its counter and its queue pair.
fn wqe(opcode: Opcode, immediate: u32, segments: &[&[u32]]) -> Vec<u8> {
    let segments = segments.concat();
    let control = [opcode.code().into(), 1 + segments.len() as u32 / 4, flag::COMPLETION.into(), immediate];
    words(&[&control, &segments[..]].concat())
}

/// Opens the window on 64 bytes. It writes four ranges, the first of them at `index`.
fn bind(index: u16) -> Vec<u8> {
    let flags_and_mask = [0xb000_0000, 4 << 16 | u32::from(index), 0, 0x203e_6041, 0, 0, 0, 0, 0, 0, 0, 0];
    let context = [0x7c00, 0xffff_ff00, 0, 0, 0, 0, 0, 64, 0, 0, 0, 0, 0, 0, 0, 0];
    wqe(Opcode::Umr, WINDOW_KEY, &[&flags_and_mask, &context, &[64, OPEN_KEY, 0, DATA], &[0; 12]])
}

fn receive(qp: u8) -> Vec<u8> {
    let link: &[u32] = if qp == DC_TARGET { &[1, 0, 0, 0] } else { &[] };
    let room = [0x8000, OPEN_KEY, 0, DATA + 0x8000, 0x4000, OPEN_KEY, 0, DATA + 0x4000];
    words(&[link, &room, &[0, 0x100, 0, 0]].concat())
}

/// Each opcode on each transport, behind the receive that it needs. `step` begins a step.
fn requests(step: impl Fn(Script, u8) -> Script) -> Vec<Script> {
    let (data, word, long) = ([24, OPEN_KEY, 0, DATA], [8, PAGED_KEY, 0, 8], [40_000, OPEN_KEY, 0, DATA]);
    let (inline, operands) = ([0x8000_0005, 0x6865_6c6c, 0x6f00_0000, 0], [0, 1, 0, 0]);
    let (remote, paged) = ([0, DATA + 0x100, OPEN_KEY, 0], [0, 0xff8, PAGED_KEY, 0]);
    let read_only = [0, READ_ONLY.start as u32, READ_ONLY_KEY, 0];
    let gid = u32::from_be_bytes([GID[0]; 4]);
    let address =
        |key: [u32; 2], to| [key[0], key[1], 1 << 31 | number(to), 0, 0, 0, 0, 1 << 30, gid, gid, gid, gid];
    let (to_ud, to_dc) = (address([PASSWORD, 0], UD), address([0, PASSWORD], DC_TARGET));

    let ready = |qp: u8| step(Script::new(), RECEIVE | qp).chunk(receive(qp));
    let send = |(from, to): (u8, u8), opcode, segments: &[&[u32]]| {
        step(ready(to), SEND | from).chunk(wqe(opcode, 7, segments))
    };
    let (rc, back, uc, dc) = ((RC, RC + 1), (RC + 1, RC), (UC, UC + 1), (DC_INITIATOR, DC_TARGET));
    let windowed = step(ready(RC + 1), BLUEFLAME | (RC + 1)).chunk(bind(0));
    let windowed = step(windowed, SEND).chunk(wqe(Opcode::Write, 0, &[&[0, 8, WINDOW_KEY, 0], &inline]));
    let reconnected = [QpState::Reset, QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend]
        .into_iter()
        .fold(Script::new(), |script, state| step(script, MODIFY).byte(state.code()));
    vec![
        step(send(rc, Opcode::Send, &[&data, &word]), ARM).bytes(words(&[0, 1])),
        send(rc, Opcode::SendWithImmediate, &[&long]),
        send(rc, Opcode::WriteWithImmediate, &[&paged, &data]),
        send(rc, Opcode::Read, &[&remote, &long]),
        send(back, Opcode::Read, &[&read_only, &data]),
        send(rc, Opcode::FetchAdd, &[&remote, &operands, &word]),
        send(back, Opcode::CompareSwap, &[&remote, &operands, &word]),
        send(uc, Opcode::Send, &[&inline]),
        send(uc, Opcode::Write, &[&remote, &long]),
        send((UD, UD), Opcode::SendWithImmediate, &[&to_ud, &data]),
        send(dc, Opcode::Send, &[&to_dc, &inline]),
        send(dc, Opcode::Read, &[&to_dc, &remote, &data]),
        step(windowed, BLUEFLAME).chunk(wqe(Opcode::SendWithInvalidate, WINDOW_KEY, &[&inline])),
        step(reconnected, SEND).chunk(wqe(Opcode::Nop, 0, &[])),
    ]
}

#[test]
fn wqes() {
    let seeds = [0, BORROW].map(|borrow| requests(|script, step| script.byte(step | borrow)));
    Target::new(seeds.concat()).rounds(2000).run(|bytes| {
        let (mut rig, mut input) = (Rig::new(), Input::new(bytes));
        while let Some(step) = input.step() {
            take_step(&mut rig, step, &mut input);
        }
        rig.engine.progress();
        rig.verdict() == Some(true)
    });
}

#[test]
fn a_window_cannot_grow_beyond_the_longest_list() {
    for (index, fits) in [(0xfffc, true), (0xfffd, false)] {
        let mut rig = Rig::new();
        rig.post(RC, &bind(index), 8);
        assert_eq!(rig.verdict(), Some(fits));
    }
}
