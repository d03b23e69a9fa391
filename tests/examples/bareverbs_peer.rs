//! One end of a conversation with `tests/guest/programs/libibverbs_peer.c`, which takes the same steps.
//!
//! The two swap addresses on standard input and output, and connect. Each reads the other's memory, runs
//! three atomics on it, writes it without and with an immediate, and sends a note with an immediate. Each then
//! checks what the other has done to it. Fed its own output, either program talks to itself.

use std::io;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bareverbs::{
    Access, Buffer, CompletionQueue, ConnectOptions, Device, Endpoint, ExposedBuffer, Gid, Mtu, Operation,
    QpOptions, QueuePair, RemoteBuffer, Request, Result,
};

const LEN: usize = 5000;
const NOTE_LEN: usize = 24;
/// The packet numbers wrap during the conversation.
const PSN: u32 = 0xff_fffa;
const DEPTH: u32 = 16;
const READ_DEPTH: u8 = 4;
const PATIENCE: Duration = Duration::from_secs(120);

const START: u64 = 0x0102_0304_0506_07f8;
const ADDEND: u64 = 0x1_0000_0010;
const SWAPPED: u64 = 0x1122_3344_5566_7788;

/// Exposed memory begins with the word for atomics. These areas follow.
const READABLE: usize = 8;
const WRITTEN: usize = READABLE + LEN;
const ANNOUNCED: usize = WRITTEN + LEN;
const EXPOSED_LEN: usize = ANNOUNCED + LEN;

fn main() -> Result<()> {
    let device = Device::open_default()?;
    let exposed = device.expose(EXPOSED_LEN, Access::all())?;
    let mut data = device.alloc(LEN + NOTE_LEN)?;
    let (mut sends, mut receives) = (device.completion_queue(DEPTH)?, device.completion_queue(DEPTH)?);
    let options =
        QpOptions::new().send_depth(DEPTH).receive_depth(DEPTH).receive_cq(receives.handle().clone());
    let mut qp =
        device.queue_pair(&sends, &options.psn(PSN).mtu(Mtu::Bytes1024).responder_depth(READ_DEPTH))?;

    exposed.word(0)?.store(START, Ordering::Release);
    exposed.write(READABLE, &pattern(qp.number(), LEN))?;
    qp.post_receive(0, ())?;
    qp.post_receive(0, data.split_off(LEN)?)?;
    let (peer, memory) = exchange_addresses(qp.endpoint(), exposed.remote());
    qp.connect_with(&peer, &ConnectOptions::new().ack_timeout(Duration::from_secs(4)))?;
    meet();
    act_on_peer(&mut qp, &mut sends, data, memory)?;
    check_what_peer_did(&mut receives, &exposed, peer.qp_number)?;
    meet();
    eprintln!("bareverbs_peer: verified");
    Ok(())
}

fn pattern(seed: u32, len: usize) -> Vec<u8> {
    (0..len).map(|at| ((seed as usize + at) % 251) as u8).collect()
}

fn read_line() -> String {
    io::stdin().lines().next().expect("the peer has gone").expect("the peer's line is text")
}

fn exchange_addresses(own: Endpoint, memory: RemoteBuffer) -> (Endpoint, RemoteBuffer) {
    let (Endpoint { qp_number, psn, lid, .. }, gid) = (own, u128::from_be_bytes(own.gid.octets()));
    println!(
        "{qp_number:x} {psn:x} {lid:x} {:x} {:x} {:x} {:x}",
        memory.rkey(),
        gid >> 64,
        gid as u64,
        memory.address()
    );

    let fields: Vec<_> =
        read_line().split(' ').map(|field| u64::from_str_radix(field, 16).unwrap()).collect();
    let [qp_number, psn, lid, rkey, subnet, interface, address] = fields.try_into().unwrap();
    let gid = Gid::new((u128::from(subnet) << 64 | u128::from(interface)).to_be_bytes());
    let mut peer = Endpoint::new(qp_number as u32, psn as u32, lid as u16, gid);
    peer.responder_depth = READ_DEPTH;
    (peer, RemoteBuffer::new(address, EXPOSED_LEN as u64, rkey as u32))
}

fn meet() {
    println!("here");
    assert_eq!(read_line(), "here");
}

fn act_on_peer(
    qp: &mut QueuePair,
    cq: &mut CompletionQueue,
    data: Buffer,
    memory: RemoteBuffer,
) -> Result<()> {
    let (own_seed, peer_seed) = (qp.number(), qp.peer().unwrap().qp_number);
    let area = |offset: usize| memory.slice(offset as u64, LEN as u64);
    let mut perform = |request: Request<Buffer>| -> Result<Buffer> {
        qp.post(request)?;
        Ok(cq.wait(PATIENCE)?.into_result()?.take_buffer().unwrap())
    };

    let mut data = perform(Request::read(data, area(READABLE)?))?;
    assert_eq!(data[..], pattern(peer_seed, LEN));
    data.select(..8)?;
    data = perform(Request::fetch_add(data, memory, ADDEND))?;
    assert_eq!(data[..], START.to_ne_bytes());
    for (expected, new) in [(START, 1), (START + ADDEND, SWAPPED)] {
        data = perform(Request::compare_swap(data, memory, expected, new))?;
        assert_eq!(data[..], (START + ADDEND).to_ne_bytes());
    }
    data.select_all();
    data.copy_from_slice(&pattern(own_seed + 1, LEN));
    data = perform(Request::write(data, area(WRITTEN)?))?;
    data.copy_from_slice(&pattern(own_seed + 2, LEN));
    perform(Request::write_with_immediate(data, area(ANNOUNCED)?, 0xa1b2_c3d4))?;
    qp.post(Request::send_with_immediate(&pattern(own_seed + 3, NOTE_LEN)[..], 0x0102_0304))?;
    cq.wait(PATIENCE)?.check()
}

fn check_what_peer_did(cq: &mut CompletionQueue, exposed: &ExposedBuffer, seed: u32) -> Result<()> {
    let (announcement, mut note) = (cq.wait(PATIENCE)?.into_result()?, cq.wait(PATIENCE)?.into_result()?);
    assert_eq!(
        [&announcement, &note].map(|done| (done.operation(), done.received_len(), done.immediate())),
        [
            (Operation::ReceiveWrite, LEN, Some(0xa1b2_c3d4)),
            (Operation::Receive, NOTE_LEN, Some(0x0102_0304))
        ]
    );
    assert_eq!(note.take_buffer().unwrap()[..], pattern(seed + 3, NOTE_LEN));
    assert_eq!(exposed.word(0)?.load(Ordering::Acquire), SWAPPED);
    let mut found = vec![0; 2 * LEN];
    exposed.read(WRITTEN, &mut found)?;
    assert_eq!(found, [pattern(seed + 1, LEN), pattern(seed + 2, LEN)].concat());
    Ok(())
}
