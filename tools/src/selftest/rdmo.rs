//! Remote append, scatter and flush. The worker has a thread, and all three roles use the device.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use anyhow::{Context, Result, anyhow};
use bareverbs::{Access, Device, ExposedBuffer};
use bareverbs_rdmo::{
    Counters, ErrorKind, Initiator, Log, MappableBuffer, Piece, Region, Target, Worker, WorkerOptions,
};

use super::cm::require_paths;
use super::support::{Case, Outcome, PATIENCE, cases, contents, equal, pattern, same_bytes};

pub const CASES: &[Case] = cases![
    demo,
    many_appends,
    many_pieces,
    long_payloads,
    mapped_memory,
    refusals,
    departures,
    shutdown_publishes,
    idle_peers_are_probed,
];

const BYTES: usize = 256 << 10;

/// A target whose region begins with a cursor, and one initiator.
struct Scene {
    target: Target,
    initiator: Initiator,
    memory: ExposedBuffer,
    region: Region,
    log: Log,
}

impl Scene {
    fn new(device: &Device, worker: SocketAddr) -> Result<Self> {
        let mut target = Target::connect(device, worker)?;
        target.client_init(0)?;
        let memory = device.expose(BYTES, Access::READ | Access::WRITE)?;
        let region = target.mr_register(&memory)?;
        memory.word(0)?.store(region.address() + 8, Ordering::Release);
        let initiator = Initiator::connect(device, &target.rq_create()?)?;
        Ok(Self { target, initiator, memory, region, log: Log::new(&region, 0, &region) })
    }

    /// The cursor covers exactly these bytes.
    fn has_log(&self, expected: &[u8]) -> Outcome {
        let end = self.memory.word(0)?.load(Ordering::Acquire).wrapping_sub(self.region.address());
        equal("the cursor's offset", end, 8 + expected.len() as u64)?;
        same_bytes("the log", &contents(&self.memory)?[8..end as usize], expected)
    }
}

fn play(device: &Device, act: impl FnOnce(&mut Scene) -> Outcome) -> Result<(Scene, Counters)> {
    play_with(device, WorkerOptions::new().window(16).peer_timeout(PATIENCE), act)
}

/// Runs `act` while there is a worker, and then shuts that down.
fn play_with(
    device: &Device,
    options: WorkerOptions,
    act: impl FnOnce(&mut Scene) -> Outcome,
) -> Result<(Scene, Counters)> {
    require_paths(device)?;
    let (worker, stop) = (Worker::bind_with(device, "127.0.0.1:0", &options)?, AtomicBool::new(false));
    let address = worker.local_addr();
    thread::scope(|scope| {
        let worker = scope.spawn(|| worker.run(&stop));
        let scene = Scene::new(device, address).and_then(|mut scene| act(&mut scene).map(|()| scene));
        stop.store(true, Ordering::Relaxed);
        let counters = worker.join().map_err(|_| anyhow!("the worker has panicked"))?;
        Ok((scene?, counters?))
    })
}

fn failure<T>(outcome: bareverbs_rdmo::Result<T>) -> Option<ErrorKind> {
    outcome.err().map(|error| error.kind())
}

fn demo(device: &Device) -> Outcome {
    let act = |scene: &mut Scene| {
        scene.initiator.append(&scene.log, &[0x33; 8])?;
        scene.initiator.fenced().flush()?;
        scene.has_log(&[0x33; 8])?;
        let pieces: Vec<_> = (0..16).map(|index| Piece::new(&scene.region, index * 8, &[0x33; 8])).collect();
        scene.initiator.scatter(&pieces)?;
        scene.initiator.fenced().flush()?;
        same_bytes("the records", &contents(&scene.memory)?[..129], &[&[0x33; 128][..], &[0]].concat())?;
        Ok(scene.target.mr_deregister(scene.region)?)
    };
    play(device, act).map(drop)
}

/// Many windows' worth, inline and not, alone and in batches.
fn many_appends(device: &Device) -> Outcome {
    let data = pattern(1, 100_000);
    let (scene, counters) = play(device, |Scene { initiator, log, .. }| {
        for (index, run) in data.chunks(1000).enumerate() {
            let mut records = run.chunks([1000, 333, 64][index % 3]);
            match index % 2 {
                0 => records.try_for_each(|record| initiator.append(log, record).map(drop))?,
                _ => records
                    .try_fold(initiator.batch(), |mut batch, record| batch.append(log, record).map(|_| batch))
                    .map(drop)?,
            }
        }
        Ok(initiator.flush()?)
    })?;
    scene.has_log(&data)?;
    equal("the number of reads: of the cursor, and behind the flush", counters.rdma_reads, 2)
}

/// More separate writes than the worker's send queue holds.
fn many_pieces(device: &Device) -> Outcome {
    let (data, mut expected) = (pattern(2, 600 * 5), vec![0; BYTES]);
    let place = |index: usize| BYTES - 7 * (index + 1);
    data.chunks(5)
        .enumerate()
        .for_each(|(index, piece)| expected[place(index)..][..5].copy_from_slice(piece));
    let act = |Scene { initiator, region, memory, .. }: &mut Scene| {
        let pieces =
            data.chunks(5).enumerate().map(|(index, piece)| Piece::new(region, place(index) as u64, piece));
        initiator.scatter(&pieces.collect::<Vec<_>>())?;
        initiator.flush()?;
        same_bytes("the region", &contents(memory)?[8..], &expected[8..])
    };
    play(device, act).map(drop)
}

fn long_payloads(device: &Device) -> Outcome {
    let (first, second) = (pattern(3, BYTES - 8), pattern(4, 70_001));
    let act = |scene: &mut Scene| {
        scene.initiator.append(&scene.log, &first)?;
        scene.initiator.scatter(&[Piece::new(&scene.region, 8, &second)])?;
        scene.initiator.flush()?;
        scene.has_log(&[&second, &first[second.len()..]].concat())
    };
    play(device, act).map(drop)
}

/// The data is copied into mapped memory, and only the cursor crosses the device.
fn mapped_memory(device: &Device) -> Outcome {
    let (memory, data) = (MappableBuffer::new(device, 50_000)?, pattern(5, 50_000));
    let (_, counters) = play(device, |scene| {
        let (mapped, cursor) = (scene.target.mr_register_mappable(&memory)?, scene.memory.word(0)?);
        cursor.store(mapped.address(), Ordering::Release);
        scene.initiator.append(&Log::new(&scene.region, 0, &mapped), &data)?;
        scene.initiator.flush()?;
        equal("the cursor", cursor.load(Ordering::Acquire), mapped.address() + 50_000)?;
        same_bytes("the log", &contents(memory.buffer())?, &data)
    })?;
    equal("the number of writes", counters.rdma_writes, 1)
}

fn refusals(device: &Device) -> Outcome {
    let act = |scene: &mut Scene| {
        let Scene { initiator, log, region, .. } = scene;
        initiator.append(log, b"before ")?;
        let first =
            initiator.scatter(&[Piece::new(region, 8, b"x"), Piece::new(region, BYTES as u64, b"x")])?;
        initiator.append(&Log::new(region, 0, &Region::new(u64::MAX, 0, 0)), b"lost")?;
        initiator.append(log, b"after")?;
        let error = initiator.flush().err().context("the flush has succeeded")?;
        let failed = error.failed_operations().map(|failed| (failed.first, failed.count));
        equal("the flush's report", (error.kind(), failed), (ErrorKind::OutOfBounds, Some((first, 2))))?;
        initiator.flush()?;
        scene.has_log(b"before after")
    };
    play(device, act).map(drop)
}

fn departures(device: &Device) -> Outcome {
    let act = |Scene { target, .. }: &mut Scene| {
        let (leaving, revoked) = (target.rq_create()?, target.rq_create()?);
        drop(Initiator::connect(device, &leaving)?);
        let departure = target.next_departure(PATIENCE)?.context("the target has not been told")?;
        equal("the departure", (departure.rq, failure(departure.result)), (leaving.rq(), None))?;
        equal("a used ticket", failure(Initiator::connect(device, &leaving)), Some(ErrorKind::InUse))?;

        let mut initiator = Initiator::connect(device, &revoked)?;
        target.rq_destroy(revoked.rq())?;
        equal("a flush on a destroyed queue", failure(initiator.flush()), Some(ErrorKind::NotAdmitted))
    };
    play(device, act).map(drop)
}

fn shutdown_publishes(device: &Device) -> Outcome {
    let (mut scene, _) = play(device, |Scene { target, log, .. }| {
        Initiator::connect(device, &target.rq_create()?)?.append(log, b"never flushed")?;
        target.next_departure(PATIENCE)?.context("the target has not been told").map(drop)
    })?;
    scene.has_log(b"never flushed")?;
    equal("the target's wait", failure(scene.target.next_answer(PATIENCE)), Some(ErrorKind::ShuttingDown))
}

/// A probe is an empty write with no key, which the peer's device must take. The first goes out within a quarter
/// of the peer timeout.
fn idle_peers_are_probed(device: &Device) -> Outcome {
    let timeout = PATIENCE / 8;
    let act = |scene: &mut Scene| {
        equal("a departure", scene.target.next_departure(timeout / 3)?.map(|departure| departure.rq), None)?;
        Ok(scene.initiator.flush()?)
    };
    play_with(device, WorkerOptions::new().window(16).peer_timeout(timeout), act).map(drop)
}
