//! Every address, length and header is checked.

use std::fs::File;
use std::os::fd::AsRawFd;

use bareverbs::{Descriptor, RemoteBuffer};
use nix::sys::memfd::{MFdFlags, memfd_create};
use zerocopy::IntoBytes;

use super::impostors::{CLIENT_0, Raw};
use super::stage::*;
use crate::ErrorKind::{InvalidInput, NotFound, OutOfBounds, Protocol, Unsupported};
use crate::wire::control::Command;
use crate::wire::frame::Kind;
use crate::wire::request::Record;
use crate::{Log, MappableBuffer, Piece, Region};

fn raw_client(stage: &Stage, id: u64) -> Raw {
    let mut target = Raw::target(stage);
    target.command(&Command::ClientInit { id, address: &[] }.encode()).unwrap();
    target
}

fn registration(range: RemoteBuffer, key: &[u8], memory_handle: &[u8]) -> Vec<u8> {
    Command::MrRegister { address: range.address(), len: range.len(), key, memory_handle }.encode()
}

#[test]
fn defect_01_a_scatter_is_held_to_its_payload() {
    let stage = Stage::new();
    let (mut target, _, memory) = stage.cast(4096);
    let (mut raw, before) = (Raw::initiator(&stage, &target.rq_create().unwrap()), memory.all());
    let record =
        Record { address: memory.region.address() + 64, handle: memory.region.handle(), data: &[7; 100] };
    let whole = [record.header().as_bytes(), record.data].concat();
    for (count, payload, words) in [
        (2, &whole[..], "record 1 of 2: the descriptor has 0 bytes"),
        (u64::MAX, &whole[..], "record 1 of"),
        (1, &whole[..123], "it states 100 bytes, and 99 are left"),
        (0, &whole[..], "124 bytes behind its 0 records"),
    ] {
        raw.request(&[CLIENT_0.scatter(count).as_bytes(), payload]);
        refused(raw.flush(), InvalidInput, words);
    }
    assert_eq!(memory.all(), before);
}

#[test]
fn defect_02_a_cursor_is_aligned_and_in_its_region() {
    let stage = Stage::new();
    let (_target, mut initiator, Memory { region, .. }) = stage.cast(4096);
    let below = Region::new(region.handle(), region.address() - 8, 8);
    for (log, kind, words) in [
        (Log::new(&region, 4096, &region), OutOfBounds, "the cursor, 8 bytes at"),
        (Log::new(&region, 4092, &region), OutOfBounds, "the cursor, 8 bytes at"),
        (Log::new(&region, u64::MAX, &region), OutOfBounds, "the cursor, 8 bytes at"),
        (Log::new(&below, 0, &region), OutOfBounds, "the cursor, 8 bytes at"),
        (Log::new(&region, 4, &region), InvalidInput, "not aligned"),
    ] {
        initiator.append(&log, b"x").unwrap();
        refused(initiator.flush(), kind, words);
    }
    assert_eq!((stage.counters().rdma_reads, stage.counters().rdma_writes), (0, 0));
}

#[test]
fn defect_03_no_sum_wraps() {
    let stage = Stage::new();
    let (_target, mut initiator, memory) = stage.cast(4096);
    memory.set_word(0, u64::MAX - 3);
    initiator.append(&memory.log(), &[1; 8]).unwrap();
    refused(initiator.flush(), OutOfBounds, "8 bytes at 0xfffffffffffffffc");
    let top = Region::new(memory.region.handle(), u64::MAX - 3, 8);
    initiator.scatter(&[Piece::new(&top, 0, &[1; 8])]).unwrap();
    refused(initiator.flush(), OutOfBounds, "8 bytes at 0xfffffffffffffffc");

    let (mut raw, remote) = (raw_client(&stage, 1), memory.buffer.remote());
    for (address, len) in
        [(remote.address(), u64::MAX), (u64::MAX, 2), (remote.address() + 1, 4096), (remote.address(), 0)]
    {
        let command = registration(RemoteBuffer::new(address, len, 0), &remote.to_bytes(), &[]);
        refused(raw.command(&command), InvalidInput, "not a range that the key opens");
    }
    // The blobs' lengths add up to what is there, modulo 2^64.
    let mut command = registration(remote, &remote.to_bytes(), &[]);
    command[32..40].copy_from_slice(&u64::MAX.to_le_bytes());
    command[48..56].copy_from_slice(&(remote.to_bytes().len() as u64 + 1).to_le_bytes());
    refused(raw.command(&command), InvalidInput, "bytes behind its fields");
}

#[test]
fn defect_04_a_header_of_the_wrong_length_is_reported() {
    let stage = Stage::new();
    let (mut target, _, memory) = stage.cast(4096);
    let mut raw = Raw::initiator(&stage, &target.rq_create().unwrap());
    let append = CLIENT_0.append(&memory.log().0);
    for header in [append.as_bytes(), CLIENT_0.scatter(0).as_bytes(), CLIENT_0.flush(1).as_bytes()] {
        (0..header.len()).for_each(|len| raw.request(&[&header[..len]]));
        let error = refused(raw.flush(), InvalidInput, "has 0 bytes, and needs at least 16");
        assert_eq!(error.failed_operations().unwrap().count, header.len() as u64);
    }
    raw.request(&[CLIENT_0.flush(1).as_bytes(), &[0; 48]]);
    refused(raw.flush(), InvalidInput, "has 56 bytes, not 8");
    raw.request(&[&[0; 8], &3u64.to_le_bytes()]);
    refused(raw.flush(), Unsupported, "no operation 3");

    raw.request(&[append.as_bytes(), b"fine"]);
    raw.flush().unwrap();
    assert_eq!(memory.published(), b"fine");
}

#[test]
fn defect_05_no_handle_is_special() {
    let stage = Stage::new();
    let (_target, mut initiator, memory) = stage.cast(4096);
    for handle in [u64::MAX, 0] {
        initiator.scatter(&[Piece::new(&Region::new(handle, memory.region.address(), 8), 0, b"x")]).unwrap();
        refused(initiator.flush(), NotFound, &format!("record 0 of 1: the target has no region {handle}"));
    }
}

#[test]
fn defect_06_blobs_are_read_within_their_lengths() {
    let stage = Stage::new();
    let (mut raw, memory) = (raw_client(&stage, 0), MappableBuffer::new(&stage.device, 4096).unwrap());
    let (remote, handle) = (memory.buffer().remote(), memory.memory_handle());
    let key = remote.to_bytes();
    for len in [0, 5, key.len() - 1] {
        refused(raw.command(&registration(remote, &key[..len], &key[len..])), InvalidInput, "is truncated");
    }
    refused(
        raw.command(&Command::RqCreate { address: &[1; 5] }.encode()),
        InvalidInput,
        "has 5 bytes, not 16",
    );
    for len in [0, 1, handle.len() - 1] {
        raw.command(&registration(remote, &key, &handle[..len])).unwrap();
    }
    assert_eq!((stage.counters().regions, stage.counters().mapped_regions), (3, 0));
    raw.command(&registration(remote, &key, &handle)).unwrap();
    assert_eq!(stage.counters().mapped_regions, 1);
}

#[test]
fn a_memory_handle_opens_only_a_sealed_memfd_whose_secret_it_has() {
    let stage = Stage::new();
    let (mut raw, memory) = (raw_client(&stage, 0), MappableBuffer::new(&stage.device, 4096).unwrap());
    let (remote, handle) = (memory.buffer().remote(), memory.memory_handle());
    let mut register = |range: RemoteBuffer, handle: &[u8]| {
        raw.command(&registration(range, &range.to_bytes(), handle)).unwrap();
        stage.counters().mapped_regions
    };
    let mut wrong_secret = handle.clone();
    wrong_secret[20] ^= 1;
    assert_eq!(register(remote, &wrong_secret), 0);

    let name = format!("bareverbs-rdmo-{:032x}", u128::from_be_bytes(handle[12..].try_into().unwrap()));
    let unsealed = File::from(memfd_create(&*name, MFdFlags::MFD_CLOEXEC).unwrap());
    unsealed.set_len(4096).unwrap();
    assert_eq!(
        register(remote, &[&handle[..8], &unsealed.as_raw_fd().to_le_bytes(), &handle[12..]].concat()),
        0
    );

    assert_eq!(register(RemoteBuffer::new(remote.address(), 8192, remote.rkey()), &handle), 0, "too short");
    assert_eq!(register(RemoteBuffer::new(remote.address() + 1, 64, remote.rkey()), &handle), 0, "unaligned");
    assert_eq!(register(remote, &handle), 1);
}

#[test]
fn defect_08_a_scatter_keeps_every_byte_of_a_long_piece() {
    let stage = Stage::new();
    let (_target, mut initiator, memory) = stage.cast(1 << 20);
    for len in [65_535, 65_536, 3 * 65_535 + 1] {
        let data = bytes(len as u64, len);
        initiator
            .scatter(&[Piece::new(&memory.region, 9, &data), Piece::new(&memory.region, 1 << 20, &[])])
            .unwrap();
        initiator.flush().unwrap();
        assert!(memory.read(9..10 + len) == [&data[..], &[0]].concat());
    }
}

#[test]
fn an_append_may_not_cover_its_own_cursor() {
    let stage = Stage::new();
    let (_target, mut initiator, memory) = stage.cast(4096);
    let log = Log::new(&memory.region, 64, &memory.region);
    memory.set_word(64, memory.region.address() + 60);
    initiator.append(&log, b"four").unwrap();
    initiator.append(&log, b"1").unwrap();
    refused(
        initiator.flush(),
        OutOfBounds,
        "operation 1 failed: the appended data would cover its own cursor",
    );
    assert_eq!((&memory.read(60..64)[..], memory.word(64)), (&b"four"[..], memory.region.address() + 64));
}

#[test]
fn a_payload_beyond_the_limit_is_refused_before_memory_is_spent() {
    let stage = Stage::with(|options| options.max_payload(10_000));
    let (mut target, mut initiator, memory) = stage.cast(1 << 16);
    refused(initiator.append(&memory.log(), &[1; 10_001]), InvalidInput, "the worker's limit is 10000");
    assert_eq!(initiator.append(&memory.log(), &[1; 10_000]).unwrap(), 0);
    initiator.flush().unwrap();
    assert_eq!(memory.published(), [1; 10_000]);

    let (huge, small) = (&u64::MAX.to_le_bytes()[..], &5u64.to_le_bytes()[..]);
    for entries in [
        &[(Kind::Begin, huge)][..],
        &[(Kind::Begin, small), (Kind::Part, &[0; 6])],
        &[(Kind::Begin, small), (Kind::Begin, small)],
        &[(Kind::Part, small)],
        &[(Kind::Command, &[])],
    ] {
        let mut raw = Raw::initiator(&stage, &target.rq_create().unwrap());
        raw.send(entries);
        refused(raw.answer(), Protocol, "has closed the connection");
    }
    stage.await_stats(|counters| (counters.initiators, counters.reassembly_bytes) == (1, 0));
}
