//! When cursors move, what they cover, and what appends cost.

use std::thread;

use zerocopy::IntoBytes;

use super::impostors::{CLIENT_0, Raw};
use super::stage::*;
use crate::wire::frame::Kind;
use crate::{Log, Piece};

#[test]
fn the_cursor_moves_only_at_a_flush_and_can_then_be_reset() {
    for mappable in [false, true] {
        let stage = Stage::new();
        let mut target = stage.target(0);
        let (mut initiator, memory) =
            (stage.initiator(&mut target), stage.memory(&mut target, 4096, mappable));
        memory.rewind();
        initiator.append(&memory.log(), b"one").unwrap();
        stage.await_stats(|counters| counters.operations == 1);
        assert_eq!(memory.published(), b"");
        initiator.scatter(&[Piece::new(&memory.region, 0, &[0xff; 8])]).unwrap();
        initiator.flush().unwrap();
        assert_eq!(memory.published(), b"one", "between flushes the cache is the truth");

        memory.rewind();
        initiator.append(&memory.log(), b"2").unwrap();
        initiator.flush().unwrap();
        assert_eq!(memory.published(), b"2");
    }
}

#[test]
fn adjacent_appends_of_several_initiators_become_one_write() {
    let stage = Stage::new();
    let (mut target, mut first, memory) = stage.cast(1 << 16);
    let (mut second, mut flusher) = (stage.initiator(&mut target), stage.initiator(&mut target));
    flusher.append(&memory.log(), b"").unwrap();
    stage.await_stats(|counters| counters.operations == 1);
    let pause = stage.pause();
    (0..10).for_each(|number| assert_eq!(first.append(&memory.log(), &[1; 64]).unwrap(), number));
    let mut batch = second.batch();
    (0..30).for_each(|number| assert_eq!(batch.append(&memory.log(), &[1; 64]).unwrap(), number));
    drop(batch);
    // A goodbye's completion shows that all before it has arrived.
    drop((first, second));
    drop(pause);
    let counters = stage.await_stats(|counters| counters.operations == 41);
    assert_eq!((counters.messages, counters.rdma_writes, counters.rdma_reads), (12, 1, 1));

    flusher.flush().unwrap();
    assert_eq!((stage.counters().rdma_writes, stage.counters().rdma_reads), (2, 2));
    assert_eq!(memory.published(), [1; 40 * 64]);
}

#[test]
fn payloads_of_many_megabytes_arrive() {
    let stage = Stage::with(|options| options.window(128));
    let mut target = stage.target(0);
    let (mut initiator, data) = (stage.initiator(&mut target), bytes(1, (12 << 20) + 3));
    for mappable in [false, true] {
        let memory = stage.memory(&mut target, 13 << 20, mappable);
        memory.rewind();
        initiator.append(&memory.log(), &data).unwrap();
        initiator.flush().unwrap();
        assert!(memory.published() == data);
        initiator.scatter(&[Piece::new(&memory.region, 77, &data)]).unwrap();
        initiator.flush().unwrap();
        assert!(memory.read(77..77 + data.len()) == data);
        target.mr_deregister(memory.region).unwrap();
    }
    assert_eq!(stage.counters().reassembly_bytes, 0);
}

#[test]
fn defect_18_a_mapped_cursor_is_read_at_once_and_needs_no_rdma() {
    for map_memory in [true, false] {
        let stage = Stage::with(|options| options.map_memory(map_memory));
        let mut target = stage.target(0);
        let (mut initiator, memory) = (stage.initiator(&mut target), stage.memory(&mut target, 4096, true));
        memory.rewind();
        initiator.append(&memory.log(), b"direct").unwrap();
        initiator.flush().unwrap();
        assert_eq!(memory.published(), b"direct");
        let counters = stage.counters();
        let expected = if map_memory { (1, 0, 0) } else { (0, 2, 2) };
        assert_eq!((counters.mapped_regions, counters.rdma_reads, counters.rdma_writes), expected);
    }
}

#[test]
fn defect_19_appends_behind_a_fenced_flush_get_places_of_their_own() {
    let stage = Stage::new();
    let (_target, mut initiator, memory) = stage.cast(4096);
    let pause = stage.pause();
    initiator.append(&memory.log(), b"a").unwrap();
    initiator.fenced().start_flush().unwrap();
    initiator.append(&memory.log(), b"bb").unwrap();
    initiator.append(&memory.log(), b"ccc").unwrap();
    drop(pause);
    initiator.fenced().flush().unwrap();
    assert_eq!(memory.published(), b"abbccc");
}

#[test]
fn defect_20_a_flush_does_not_cover_anothers_data_in_transit() {
    let stage = Stage::new();
    let (mut target, mut initiator, memory) = stage.cast(1 << 16);
    let request = [CLIENT_0.append(&memory.log().0).as_bytes(), &[7; 6000]].concat();
    let [mut slow, doomed] = [(); 2].map(|()| {
        let mut raw = Raw::initiator(&stage, &target.rq_create().unwrap());
        raw.send(&[(Kind::Begin, &(request.len() as u64).to_le_bytes()), (Kind::Part, &request[..3000])]);
        raw
    });
    stage.await_stats(|counters| counters.messages == 2);
    initiator.append(&memory.log(), b"quick").unwrap();
    initiator.flush().unwrap();
    assert_eq!(memory.published(), b"quick");

    doomed.die();
    slow.send(&[(Kind::Part, &request[3000..])]);
    slow.flush().unwrap();
    assert_eq!(memory.published(), [&b"quick"[..], &[7; 6000]].concat());
}

#[test]
fn defect_21_one_cursor_has_one_cache_through_any_handle() {
    let stage = Stage::new();
    let (mut target, mut initiator, memory) = stage.cast(4096);
    let alias = target.mr_register(&memory.buffer.slice(..64).unwrap()).unwrap();
    for (region, data) in [(&alias, b"1"), (&memory.region, b"2"), (&alias, b"3")] {
        initiator.append(&Log::new(region, 0, &memory.region), data).unwrap();
    }
    assert_eq!(stage.await_stats(|counters| counters.operations == 3).cursors, 1);
    target.mr_deregister(alias).unwrap();
    initiator.append(&memory.log(), b"4").unwrap();
    initiator.flush().unwrap();
    assert_eq!(memory.published(), b"1234");
}

/// The target watches the cursor all the while, and checks what it covers.
#[test]
fn defect_22_a_cursor_follows_its_data_however_the_two_are_reached() {
    const RECORD: usize = 3001;
    const TOTAL: usize = 200 * RECORD;
    for (maps_cursor, maps_data) in [(true, false), (false, true), (true, true), (false, false)] {
        let stage = Stage::new();
        let mut target = stage.target(0);
        let (cursor, data) =
            (stage.memory(&mut target, 8, maps_cursor), stage.memory(&mut target, TOTAL, maps_data));
        assert_eq!(stage.counters().mapped_regions, usize::from(maps_cursor) + usize::from(maps_data));
        cursor.set_word(0, data.region.address());
        let (mut initiator, log) = (stage.initiator(&mut target), Log::new(&cursor.region, 0, &data.region));
        let writer = thread::spawn(move || {
            for _ in 0..TOTAL / RECORD {
                initiator.append(&log, &[0x5a; RECORD])?;
                initiator.start_flush()?;
            }
            initiator.flush()
        });
        let mut checked = 0;
        while checked < TOTAL {
            let (was_finished, end) =
                (writer.is_finished(), (cursor.word(0) - data.region.address()) as usize);
            assert!(end.is_multiple_of(RECORD) && data.read(checked..end).iter().all(|&byte| byte == 0x5a));
            assert!(end == TOTAL || !was_finished, "the cursor stays at {end}");
            checked = end;
            thread::yield_now();
        }
        writer.join().unwrap().unwrap();
    }
}
