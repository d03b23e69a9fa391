//! Two engines on one link. Beside what their programs ask for, either sends any packet, or spoils their
//! shared memory.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use bareverbs_fuzz::{Input, Script, Target};
use bareverbs_mlx5::wqe::Opcode;
use bareverbs_uverbs::Mapping;
use nix::sys::memfd::{MFdFlags, memfd_create};
use zerocopy::{FromBytes, IntoBytes};

use super::rig::*;
use super::{BLUEFLAME, BORROW, DATA, RECEIVE, SEND, receive, requests, take_step, wqe};
use crate::engine::Link;
use crate::engine::packet::{Header, Hello, Kind, MAX_PAYLOAD, flag};

// The byte before each step. Its lowest bit says which side takes it.
const PROGRAM: u8 = 0;
const PACKET: u8 = 2;
const SPOIL: u8 = 4;
const OTHER: u8 = 6;
const FAR: u8 = 1;

/// Each direction begins with its counters and its first packets.
const SPOILT_BYTES: usize = 1024;

fn play(memory: &File, mut input: Input<'_>) -> bool {
    // Cutting the file off is the fastest way to zero it.
    memory.set_len(0).and_then(|()| memory.set_len(Link::SHARED_BYTES as u64)).unwrap();
    let mut sides = [true, false].map(|is_first| {
        let mut rig = Rig::new();
        rig.attach(Link::new(Mapping::shared(memory.as_fd(), 0, Link::SHARED_BYTES).unwrap(), is_first));
        rig
    });
    while let Some(step) = input.step() {
        let rig = &mut sides[usize::from(step & FAR)];
        let (host, links) = rig.engine.host_and_links();
        match step & 6 {
            PROGRAM => take_step(rig, input.byte(), &mut input),
            PACKET => {
                let header = Header::read_from_bytes(&input.array::<{ size_of::<Header>() }>()).unwrap();
                let mut payload = input.chunk().to_vec();
                payload.resize(payload.len().max(header.len.into()).min(MAX_PAYLOAD), 0);
                _ = links.get_mut(host.link).is_some_and(|link| link.send_bytes(header, &payload));
            }
            SPOIL => {
                let within = usize::from(input.byte()) * 4 % SPOILT_BYTES;
                let at = usize::from(step & FAR) * Link::SHARED_BYTES / 2 + within;
                memory.write_all_at(&input.array::<4>(), at as u64).unwrap();
            }
            _ if input.byte() == u8::MAX => {
                let link = host.link;
                rig.engine.close_link(link);
            }
            _ => _ = rig.engine.progress(),
        }
    }
    for side in [0, 1].repeat(4) {
        sides[side].engine.progress();
    }
    let [near, far] = sides.map(Rig::verdict);
    matches!((near, far), (Some(true), None | Some(true)) | (None, Some(true)))
}

fn packet(script: Script, kind: Kind, header: Header, payload: &[u8]) -> Script {
    script.byte(PACKET | FAR).bytes(Header { kind: kind.code(), ..header }.as_bytes()).chunk(payload)
}

fn seeds() -> Vec<Script> {
    // The far side sends. The near one receives, and opens its window.
    let is_near = |step| step & 0x70 == RECEIVE || step == BLUEFLAME | (RC + 1);
    let side = |step| if is_near(step) { PROGRAM } else { FAR };
    let seeds =
        [0, BORROW].map(|borrow| requests(|script, step| script.byte(side(step)).byte(step | borrow)));
    let mut seeds = seeds.concat();

    let (source, destination) = (number(RC), number(RC + 1));
    let request = |opcode: Opcode, total, flags| Header {
        source,
        destination,
        total,
        opcode: opcode.code(),
        flags,
        ..Header::default()
    };
    let hello = Hello {
        source_gid: GID,
        destination_gid: GID,
        gid_kind: 2,
        is_global: 1,
        mtu: 3,
        ..Hello::default()
    };
    let greeted = || {
        let script = Script::new().byte(PROGRAM).byte(BORROW | RECEIVE | (RC + 1)).chunk(receive(RC + 1));
        packet(script, Kind::Hello, request(Opcode::Send, 0, 0), hello.as_bytes())
    };
    let remote = words(&[0, DATA, OPEN_KEY, 0]);
    let first = packet(greeted(), Kind::Request, request(Opcode::Send, 48, flag::FIRST), &[1; 40]);
    let write = request(Opcode::WriteWithImmediate, 8, flag::FIRST);
    let datagram =
        Header { source: number(UD), destination: number(UD), ..request(Opcode::Send, 3, flag::FIRST) };
    let loan = [64u64, 4096].map(u64::to_ne_bytes).concat();
    seeds.extend([
        packet(greeted(), Kind::Request, request(Opcode::Send, 4096, flag::FIRST | flag::LENT), &loan),
        packet(first, Kind::Request, request(Opcode::Send, 48, 0), &[2; 8]),
        packet(greeted(), Kind::Request, write, &[&remote[..], &[3; 8]].concat()),
        packet(
            Script::new().byte(PROGRAM).byte(RECEIVE | UD).chunk(receive(UD)),
            Kind::Datagram,
            datagram,
            &[Hello { key: PASSWORD.into(), ..hello }.as_bytes(), b"abc"].concat(),
        )
        .byte(SPOIL)
        .bytes([0; 5]),
    ]);

    // The near side reads, and gets each kind of answer before the data.
    let read = wqe(Opcode::Read, 0, &[&[0, DATA, OPEN_KEY, 0], &[8, OPEN_KEY, 0, DATA]]);
    let reading = || Script::new().byte(PROGRAM).byte(SEND | (RC + 1)).chunk(&read);
    let answer = request(Opcode::Read, 8, flag::FIRST);
    seeds.push(packet(reading(), Kind::Response, answer, &[4; 8]).byte(OTHER).byte(0));
    for kind in [Kind::NoAnswer, Kind::NotReady, Kind::Failed, Kind::Resume] {
        let stale = Header { attempt: 1, value: 1, ..answer };
        seeds.push(packet(packet(reading(), kind, stale, &[]), Kind::Response, answer, &[4; 8]));
    }
    seeds
}

#[test]
fn peers() {
    let memory = File::from(memfd_create("link", MFdFlags::MFD_CLOEXEC).unwrap());
    Target::new(seeds()).rounds(1000).run(|bytes| play(&memory, Input::new(bytes)));
}
