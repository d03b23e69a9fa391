//! The engine's own `lane.rs`, compiled on loom's atomics and run in the orders that the memory model allows.

use loom::cell::UnsafeCell;
use loom::sync::atomic::{self, AtomicU8, Ordering};
use loom::sync::{Arc, Notify};
use loom::thread;

use self::lane::{Freed, LINE_BYTES, Position};

#[path = "../../softnic/src/engine/lane.rs"]
mod lane;

/// `LOOM_MAX_PREEMPTIONS` raises it.
const PREEMPTIONS: usize = 3;
const BULK_LINES: usize = 4;

/// So small that three packets lap both rings. Loom fails on any access to a cell that is not ordered.
type Lane = lane::Lane<UnsafeCell<u64>, 2, { BULK_LINES as u32 * LINE_BYTES }>;

#[derive(Default)]
struct Direction {
    lane: Lane,
    bulk: [UnsafeCell<u64>; BULK_LINES],
}

impl Direction {
    /// The cells of the packet at `at`, and the position behind it.
    fn cells(&self, at: Position, lines: u32) -> (impl Iterator<Item = &UnsafeCell<u64>>, Position) {
        let (offset, end) = Lane::place(at, lines * LINE_BYTES);
        let bulk = &self.bulk[offset / LINE_BYTES as usize..][..lines as usize];
        (bulk.iter().chain([self.lane.body(at.packets)]), end)
    }

    fn send(&self, at: Position, lines: u32, freed: &mut Freed) -> Position {
        let (cells, end) = self.cells(at, lines);
        wait_until(|| self.lane.has_room(end, freed));
        // SAFETY: loom checks that.
        cells.for_each(|cell| cell.with_mut(|value| unsafe { *value = end.packets }));
        self.lane.publish(at.packets);
        end
    }

    fn receive(&self, at: Position, lines: u32) -> Position {
        let (cells, end) = self.cells(at, lines);
        // SAFETY: loom checks that.
        cells.for_each(|cell| assert_eq!(cell.with(|value| unsafe { *value }), end.packets));
        self.lane.release(end, end.packets);
        end
    }
}

fn wait_until(mut holds: impl FnMut() -> bool) {
    while !holds() {
        thread::yield_now();
    }
}

/// Runs two processes on the same memory.
fn model<Shared: Default + 'static>(
    first: impl Fn(&Shared) + Copy + Send + Sync + 'static,
    second: impl Fn(&Shared) + Send + Sync + 'static,
) {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound.get_or_insert(PREEMPTIONS);
    checker.check(move || {
        let shared = Arc::new(Shared::default());
        let other = thread::spawn({
            let shared = Arc::clone(&shared);
            move || first(&shared)
        });
        second(&shared);
        other.join().unwrap();
    });
}

/// Sends packets with so many lines of bulk each.
fn stream(packets: [u32; 3]) {
    model(
        move |direction: &Direction| {
            let mut freed = Freed::default();
            packets.into_iter().fold(Position::default(), |at, lines| direction.send(at, lines, &mut freed));
        },
        move |direction| {
            packets.into_iter().fold(Position::default(), |at, lines| {
                wait_until(|| direction.lane.has_packet(at.packets));
                direction.receive(at, lines)
            });
        },
    );
}

#[test]
fn a_slot_is_reused_only_after_its_release() {
    stream([0, 0, 0]);
}

#[test]
fn bulk_lines_are_reused_only_after_their_release() {
    stream([1, 2, 2]);
}

#[test]
fn a_standing_acknowledgement_never_overtakes_a_refusal() {
    model(
        |[requests, answers]: &[Direction; 2]| {
            let end = answers.send(Position::default(), 0, &mut Freed::default());
            requests.lane.release(end, 1);
        },
        |[requests, answers]| assert!(requests.lane.acknowledged() == 0 || answers.lane.has_packet(0)),
    );
}

/// The socket is a [`Notify`], so a lost wake-up is a deadlock, which loom reports.
#[derive(Default)]
struct Link {
    to_sleeper: Direction,
    from_sleeper: Direction,
    socket: Notify,
}

impl Link {
    fn wake_sleeper(&self) {
        if self.to_sleeper.lane.must_wake() {
            self.socket.notify();
        }
    }

    fn sleep_until(&self, holds: impl Fn() -> bool) {
        while !holds() {
            self.to_sleeper.lane.request_wake_up();
            if !holds() {
                self.socket.wait();
            }
        }
    }
}

#[test]
fn a_sleeper_is_woken_for_every_packet() {
    model(
        |link: &Link| {
            (0..2).fold(Position::default(), |at, _| {
                let end = link.to_sleeper.send(at, 0, &mut Freed::default());
                link.wake_sleeper();
                end
            });
        },
        |link| (0..2).for_each(|packet| link.sleep_until(|| link.to_sleeper.lane.has_packet(packet))),
    );
}

#[test]
fn a_sleeper_is_woken_for_an_acknowledgement() {
    model(
        |link: &Link| {
            link.from_sleeper.lane.release(Position { packets: 1, bulk: 0 }, 1);
            link.wake_sleeper();
        },
        |link| link.sleep_until(|| link.from_sleeper.lane.acknowledged() == 1),
    );
}

#[test]
fn a_borrower_never_keeps_what_was_written_after_the_recall_or_the_return() {
    const LENT: u8 = 1;
    const REUSED: u8 = 2;
    model(
        |(lane, memory): &(Lane, AtomicU8)| {
            wait_until(|| lane.accepts_loans());
            memory.store(LENT, Ordering::Relaxed);
            lane.lend(0);
            lane.publish(0);
            let mut freed = Freed::default();
            lane.read_freed(&mut freed);
            if !freed.covers(0) {
                lane.recall(0, 1);
            }
            memory.store(REUSED, Ordering::Relaxed);
        },
        |(lane, memory)| {
            lane.accept_loans();
            wait_until(|| lane.has_packet(0));
            let copied = memory.load(Ordering::Relaxed);
            assert!(lane.loan(0).reason().is_some() || copied == LENT);
            lane.release(Position { packets: 1, bulk: 0 }, 1);
        },
    );
}
