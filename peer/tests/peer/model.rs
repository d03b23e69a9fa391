//! Random posts, commits, rollbacks, peeks, aborts and polls, against a model of the queues.

use std::collections::VecDeque;

use bareverbs::CqeSize;
use bareverbs::{Completion, Request};
use bareverbs_peer::*;

use crate::rig::*;

#[derive(Clone, Copy)]
struct Posted {
    id: u64,
    start: u16,
    /// The address of its buffer, unless it is inline.
    buffer: Option<u64>,
    is_signalled: bool,
}

struct Model<'s> {
    rig: Rig,
    random: fastrand::Rng,
    storage: std::slice::ChunksMut<'s, Op>,
    /// Every request that has been neither polled nor rolled back. Of these the first `started` have had their
    /// doorbell, and of those the first `executed` are done.
    requests: VecDeque<Posted>,
    started: usize,
    executed: usize,
    next_block: u16,
    doorbells: usize,
    commits: VecDeque<Commit<'s>>,
    revoked: Vec<Commit<'s>>,
    peeks: Vec<Peek<'s>>,
    consumed: u64,
    /// How often each of the rarer things has happened: the three rollbacks, a blocked poll, a wake.
    seen: [u32; 5],
}

impl<'s> Model<'s> {
    fn uncommitted(&self) -> usize {
        let committed: u32 = self.commits.iter().map(Commit::requests).sum();
        self.requests.len() - self.started - committed as usize
    }

    fn post(&mut self, id: u64) {
        let (wants_signal, len) = (self.random.bool(), self.random.usize(..=400));
        let (outcome, buffer, size) = if self.random.u8(..4) == 0 {
            let buffer = self.rig.device.alloc(8).unwrap();
            let (address, request) = (buffer.address(), Request::send(buffer).id(id));
            (self.rig.qp.post(request.signalled(wants_signal)).is_ok(), Some(address), 1)
        } else {
            let request = Request::send(&[7; 400][..len]).id(id);
            (self.rig.qp.post(request.signalled(wants_signal)).is_ok(), None, blocks(len))
        };
        assert_eq!(outcome, self.requests.len() < DEPTH as usize);
        if outcome {
            let is_signalled = self.rig.wqe(self.next_block)[11] & 8 != 0;
            assert_eq!(is_signalled, wants_signal || self.requests.len() + 1 == DEPTH as usize);
            self.requests.push_back(Posted { id, start: self.next_block, buffer, is_signalled });
            self.next_block = self.next_block.wrapping_add(size);
        }
    }

    fn commit(&mut self) {
        let commit = self.rig.qp.commit(self.storage.next().unwrap()).unwrap();
        let covered = self.requests.iter().rev().take(self.uncommitted());
        let counts = (covered.len() as u32, covered.filter(|request| request.is_signalled).count() as u32);
        assert_eq!((commit.requests(), commit.completions()), counts);
        if commit.requests() > 0 {
            assert_eq!(numbers(&commit.ops()[0]).3, u64::from(u32::from(self.next_block).to_be()));
            assert_eq!(numbers(&commit.ops()[2]).2, (self.doorbells + self.commits.len()) % 2 * 256);
            self.commits.push_back(commit);
        }
    }

    fn run_commit(&mut self) {
        let mut list = List::new(&self.rig.peer);
        if let Some(revoked) = self.revoked.pop() {
            list.send(revoked);
            assert!(try_run(&mut list).is_err());
        } else if let Some(commit) = self.commits.pop_front() {
            self.started += commit.requests() as usize;
            list.send(commit);
            run(list);
            let end = self.requests.get(self.started).map_or(self.next_block, |request| request.start);
            let last = self.rig.wqe(self.requests[self.started - 1].start);
            assert_eq!(self.rig.record(), u32::from(end));
            assert_eq!(self.rig.read(REGISTER, self.doorbells % 2 * 256, 8), last[..8]);
            self.doorbells += 1;
        }
    }

    fn roll_back(&mut self) {
        let form = if self.commits.is_empty() { 2 } else { self.random.usize(..3) };
        let first = if form == 2 { 0 } else { self.random.usize(..self.commits.len()) };
        let is_latest = first + 1 == self.commits.len() && self.uncommitted() == 0;
        let returned = match form {
            0 => match self.rig.qp.rollback(self.commits.remove(first).unwrap()) {
                Ok(returned) => is_latest.then_some(returned).unwrap(),
                Err(refusal) => {
                    assert!(!is_latest);
                    return self.commits.insert(first, refusal.into_commit());
                }
            },
            1 => self.rig.qp.rollback_from(self.commits.remove(first).unwrap()).unwrap(),
            _ => self.rig.qp.rollback_unsubmitted().unwrap(),
        };
        self.revoked.extend(self.commits.drain(first..));
        let kept: u32 = self.commits.iter().map(Commit::requests).sum();
        let taken = self.requests.split_off(self.started + kept as usize);
        self.next_block = taken.front().map_or(self.next_block, |request| request.start);
        self.seen[form] += u32::from(!taken.is_empty());
        assert_eq!(returned.len(), taken.len());
        returned.into_iter().zip(taken).for_each(|(completion, request)| assert_returns(completion, request));
    }

    /// The device executes one request.
    fn execute(&mut self) {
        if self.executed < self.started {
            let request = self.requests[self.executed];
            self.executed += 1;
            if request.is_signalled {
                self.rig.complete(SENT, request.start);
            }
        }
    }

    fn peek(&mut self) {
        let ahead = self.random.u32(..3).pow(3);
        let index = self.consumed + u64::from(ahead);
        let position =
            if self.random.bool() { Position::Absolute(index) } else { Position::Relative(ahead + 1) };
        let peek = self.rig.cq.peek(position, self.storage.next().unwrap());
        assert_eq!(peek.is_ok(), u64::from(ahead) < ENTRIES && (self.peeks.len() as u64) < ENTRIES);
        self.peeks.extend(peek.inspect(|peek| assert_eq!(peek.index(), index)));
    }

    fn end_peek(&mut self) {
        if self.peeks.is_empty() {
            return;
        }
        let (peek, mut list) =
            (self.peeks.swap_remove(self.random.usize(..self.peeks.len())), List::new(&self.rig.peer));
        if self.random.bool() {
            return peek.abort();
        }
        let is_written = peek.index() < self.rig.written;
        list.wait(peek);
        assert_eq!(try_run(&mut list).unwrap(), is_written);
        self.seen[4] += u32::from(is_written);
    }

    fn poll(&mut self) {
        let found = self.rig.cq.poll();
        let (is_written, is_held) =
            (self.consumed < self.rig.written, self.peeks.iter().any(|peek| peek.index() == self.consumed));
        assert_eq!(found.is_some(), is_written && !is_held);
        self.seen[3] += u32::from(is_written && is_held);
        if let Some(completion) = found {
            let count =
                1 + self.requests.iter().position(|it| it.is_signalled || it.buffer.is_some()).unwrap();
            let request = self.requests.drain(..count).next_back().unwrap();
            (self.started, self.executed) = (self.started - count, self.executed - count);
            self.consumed += u64::from(request.is_signalled);
            assert_returns(completion, request);
        }
    }
}

fn assert_returns(mut completion: Completion, request: Posted) {
    let buffer = completion.take_buffer().map(|buffer| buffer.address());
    assert_eq!((completion.id(), buffer), (request.id, request.buffer));
}

#[test]
fn random_histories_match_the_model() {
    for seed in 0..8 {
        // One history of each kind of wake is long enough for the WQE counter to wrap.
        let steps = if seed < 2 { 400_000 } else { 20_000 };
        let missing = [Capabilities::empty(), Capabilities::POLL_NOR | Capabilities::COPY_BLOCK][seed % 2];
        let size = [CqeSize::Bytes64, CqeSize::Bytes128][seed / 2 % 2];
        let recorder = Recorder { allocates: seed >= 4, ..Recorder::lacking(missing) };
        let mut storage = vec![Op::default(); steps];
        let mut model = Model {
            rig: Rig::with(recorder, size, &qp_options()),
            random: fastrand::Rng::with_seed(seed as u64),
            storage: storage.chunks_mut(Commit::MAX_OPS),
            requests: VecDeque::new(),
            started: 0,
            executed: 0,
            next_block: 0,
            doorbells: 0,
            commits: VecDeque::new(),
            revoked: Vec::new(),
            peeks: Vec::new(),
            consumed: 0,
            seen: [0; 5],
        };
        println!("seed {seed}");
        let mut wraps = 0;
        for step in 0..steps as u64 {
            let before = model.rig.record();
            match model.random.u8(..32) {
                0..6 => model.post(step),
                6..10 => model.commit(),
                10..14 => model.run_commit(),
                14 => model.roll_back(),
                15..21 => model.execute(),
                21..23 => model.peek(),
                23..26 => model.end_peek(),
                _ => model.poll(),
            }
            assert_eq!(model.rig.qp.send_room() as usize, DEPTH as usize - model.requests.len());
            assert_eq!(model.rig.cq.consumed(), model.consumed);
            wraps += usize::from(model.rig.record() < before);
        }
        assert!(model.seen.iter().all(|&count| count > 10), "{:?}", model.seen);
        assert!(seed >= 2 || wraps > 0);
    }
}
