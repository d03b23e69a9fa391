//! Random operations of several initiators, against an oracle that applies them one after another.
//!
//! Each initiator has a region of its own, with two logs and room for overlapping scatters, where the oracle
//! predicts every byte and every failure. All of them also append to one log. The order between initiators is
//! free, so there the oracle takes the sender of each record from the log, and predicts the rest.

use std::collections::VecDeque;

use fastrand::Rng;

use super::stage::*;
use crate::{FailedOperations, Initiator, Log, Piece, Region, Result, Target};

const INITIATORS: usize = 4;
const STEPS: usize = 1500;
const OWN_BYTES: usize = 1 << 18;
const SHARED_BYTES: usize = 4 << 20;
/// Where an initiator's logs begin. The first runs into the second, and that into the region's end.
const LOG_STARTS: [usize; 2] = [OWN_BYTES - 100_000, OWN_BYTES - 60_000];
const CURSOR_BYTES: usize = 8 * LOG_STARTS.len();

/// One initiator's region, as sequential execution leaves it after a flush.
struct Oracle {
    base: u64,
    bytes: Vec<u8>,
    operations: u64,
    failed: Option<FailedOperations>,
}

impl Oracle {
    fn cursor(&mut self, log: usize) -> &mut [u8; 8] {
        &mut self.bytes.as_chunks_mut().0[log]
    }

    fn append(&mut self, log: usize, data: &[u8]) -> u64 {
        let address = u64::from_le_bytes(*self.cursor(log));
        let fits = self.write_all(&[((address - self.base) as usize, data)]);
        if fits {
            *self.cursor(log) = (address + data.len() as u64).to_le_bytes();
        }
        self.count(fits)
    }

    fn write_all(&mut self, writes: &[(usize, &[u8])]) -> bool {
        let fits = writes.iter().all(|(offset, data)| offset + data.len() <= self.bytes.len());
        for (offset, data) in writes.iter().filter(|_| fits) {
            self.bytes[*offset..][..data.len()].copy_from_slice(data);
        }
        fits
    }

    fn count(&mut self, has_succeeded: bool) -> u64 {
        if !has_succeeded {
            self.failed.get_or_insert(FailedOperations { first: self.operations, count: 0 }).count += 1;
        }
        self.operations += 1;
        self.operations - 1
    }
}

struct Player {
    number: u8,
    initiator: Initiator,
    own: Memory,
    oracle: Oracle,
    /// What each pending flush will report.
    reports: VecDeque<Option<FailedOperations>>,
    /// Its records that have not been found in the shared log yet.
    unseen: VecDeque<Vec<u8>>,
}

fn random_bytes(random: &mut Rng) -> Vec<u8> {
    let longest = [0, 8, 64, 64, 64, 300, 300, 4200, 4200, 70_000][random.usize(..10)];
    let len = if longest > 5000 && random.u8(..4) > 0 {
        random.usize(4040..4070)
    } else {
        random.usize(..=longest)
    };
    bytes(random.u64(..), len)
}

impl Player {
    fn new(stage: &Stage, target: &mut Target, number: u8, mappable: bool) -> Self {
        let own = stage.memory(target, OWN_BYTES, mappable);
        let oracle =
            Oracle { base: own.region.address(), bytes: vec![0; OWN_BYTES], operations: 0, failed: None };
        let (initiator, reports, unseen) = (stage.initiator(target), VecDeque::new(), VecDeque::new());
        let mut player = Self { number, initiator, own, oracle, reports, unseen };
        player.rewind();
        player
    }

    fn rewind(&mut self) {
        for (log, start) in LOG_STARTS.into_iter().enumerate() {
            let address = self.oracle.base + start as u64;
            self.own.set_word(8 * log, address);
            *self.oracle.cursor(log) = address.to_le_bytes();
        }
    }

    fn operate(&mut self, random: &mut Rng, shared: &Log) -> Result<()> {
        let Self { number, initiator, own, oracle, unseen, .. } = self;
        let mut batch = initiator.batch();
        for _ in 0..[1, 1, 1, 6][random.usize(..4)] {
            if random.u8(..4) == 0 {
                batch.fenced();
            }
            let (found, expected) = match random.u8(..16) {
                0..6 => {
                    unseen.push_back([&[*number][..], &random_bytes(random)].concat());
                    unseen.back_mut().unwrap().truncate(5000);
                    (batch.append(shared, unseen.back().unwrap())?, oracle.count(true))
                }
                6..11 => {
                    let (log, data) = (random.usize(..LOG_STARTS.len()), random_bytes(random));
                    let to = Log::new(&own.region, 8 * log as u64, &own.region);
                    (batch.append(&to, &data)?, oracle.append(log, &data))
                }
                11..15 => {
                    let data: Vec<_> = (0..random.usize(..5)).map(|_| random_bytes(random)).collect();
                    let writes: Vec<_> = data
                        .iter()
                        .map(|data| (random.usize(CURSOR_BYTES..OWN_BYTES + 5000), &data[..]))
                        .collect();
                    let pieces: Vec<_> = writes
                        .iter()
                        .map(|&(offset, data)| Piece::new(&own.region, offset as u64, data))
                        .collect();
                    let fits = oracle.write_all(&writes);
                    (batch.scatter(&pieces)?, oracle.count(fits))
                }
                _ => {
                    let nowhere = Log::new(&own.region, 0, &Region::new(u64::MAX, 0, 0));
                    (batch.append(&nowhere, &random_bytes(random))?, oracle.count(false))
                }
            };
            assert_eq!(found, expected);
        }
        Ok(())
    }

    fn start_flush(&mut self, fenced: bool) {
        if fenced { self.initiator.fenced() } else { &mut self.initiator }.start_flush().unwrap();
        self.reports.push_back(self.oracle.failed.take());
    }

    fn flush(&mut self, fenced: bool) {
        self.start_flush(fenced);
        for expected in self.reports.drain(..) {
            let found = self
                .initiator
                .wait_flush()
                .err()
                .map(|error| error.failed_operations().ok_or(error).unwrap());
            assert_eq!(found, expected);
        }
        let difference =
            self.own.all().iter().zip(&self.oracle.bytes).position(|(found, expected)| found != expected);
        assert_eq!(difference, None, "in the region of initiator {}", self.number);
    }
}

/// Checks that what the shared cursor has newly covered is whole records, each its sender's next.
fn check_shared_log(shared: &Memory, checked: &mut usize, players: &mut [Player]) {
    let end = (shared.word(0) - shared.region.address()) as usize;
    let fresh = shared.read(*checked..end);
    let mut rest = &fresh[..];
    while let Some(&sender) = rest.first() {
        let record = players[usize::from(sender)].unseen.pop_front().expect("a record was never sent");
        rest = rest.strip_prefix(&record[..]).expect("a record is damaged or out of order");
    }
    *checked = end;
}

fn play(seed: u64) {
    println!("seed {seed}");
    let mut random = Rng::with_seed(seed);
    let (window, max_cursors) = ([4, 7, 64][random.usize(..3)], [1, 3, 64][random.usize(..3)]);
    let stage = Stage::with(|options| options.window(window).max_cursors(max_cursors));
    let mut target = stage.target(seed);
    let shared = stage.memory(&mut target, SHARED_BYTES, random.bool());
    shared.rewind();
    let mut players: Vec<_> =
        (0..INITIATORS).map(|number| Player::new(&stage, &mut target, number as u8, random.bool())).collect();

    let mut checked = LOG_START;
    for step in 0..STEPS + INITIATORS {
        let (number, choice) =
            step.checked_sub(STEPS).map_or((random.usize(..INITIATORS), random.u8(..32)), |last| (last, 0));
        match choice {
            0 => {
                players[number].flush(random.bool());
                check_shared_log(&shared, &mut checked, &mut players);
                assert!(players[number].unseen.is_empty(), "a flush has left records unpublished");
                if random.u8(..3) == 0 {
                    players[number].rewind();
                }
            }
            1..4 => players[number].start_flush(random.bool()),
            _ => players[number].operate(&mut random, &shared.log()).unwrap(),
        }
        check_shared_log(&shared, &mut checked, &mut players);
    }
    let counters = stage.counters();
    assert_eq!(counters.operations, players.iter().map(|player| player.oracle.operations).sum::<u64>());
    assert!((1..counters.operations / 2).contains(&counters.failed_operations), "{counters:?}");
}

/// `RDMO_SEEDS=N` plays more games.
#[test]
fn random_operations_of_several_initiators_match_the_oracle() {
    (0..std::env::var("RDMO_SEEDS").map_or(8, |count| count.parse().unwrap())).for_each(play);
}
