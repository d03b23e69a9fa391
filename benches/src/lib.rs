//! The provider's data path as a program in another crate sees it, on a device that does nothing.
//!
//! Each [`Case`] is a loop that builds its requests, checks their results and keeps their ids, as a program
//! would. The device's side, which writes the CQEs, runs outside the measured part.

// A link to the file in `tests`: `cargo package --workspace` admits no dependency on an unpublished crate.
pub mod null;

use std::collections::VecDeque;
use std::hint::black_box;

use bareverbs::mlx5::cqe::Opcode;
use bareverbs::mlx5::wqe::{self, Data, RemoteAddress, flag};
use bareverbs::{Buffer, CompletionQueue, QpOptions, QueuePair, RemoteBuffer, Request};

use self::null::{CqWriter, NullDevice};

/// How many requests one round of a case posts or polls.
pub const ROUND: usize = 256;
const BATCH: usize = 32;
const CROWD: u32 = 1000;
const POLL_BATCH: usize = 16;
/// Deep enough that the poster looks at the tail only now and then.
const DEPTH: u32 = 4 * ROUND as u32;

/// One thing to measure.
#[derive(Debug, Clone, Copy)]
pub struct Case {
    /// Its name.
    pub name: &'static str,
    /// How many times one round does what the name says.
    pub calls: usize,
    /// Sets the queues up for one round.
    pub prepare: fn(&mut Rig),
    /// The measured part.
    pub run: fn(&mut Rig),
}

/// Every case.
pub const CASES: &[Case] = &[
    Case { name: "cycle, safe", calls: ROUND, prepare: Rig::complete_ahead, run: cycle },
    Case { name: "cycle, raw", calls: ROUND, prepare: Rig::complete_ahead, run: raw_cycle },
    Case { name: "post an inline write", calls: ROUND, prepare: Rig::settle, run: post_inline_writes },
    Case {
        name: "post an inline write of run-time length",
        calls: ROUND,
        prepare: Rig::settle,
        run: post_slices,
    },
    Case { name: "post a send", calls: ROUND, prepare: Rig::settle, run: post_sends },
    Case { name: "post 32 writes", calls: ROUND / BATCH, prepare: Rig::settle, run: post_batches },
    Case { name: "post a receive", calls: ROUND, prepare: Rig::settle, run: post_receives },
    Case {
        name: "poll 16 completions",
        calls: ROUND / POLL_BATCH,
        prepare: |rig| rig.post_and_complete(post_inline_writes),
        run: poll_ids,
    },
    Case {
        name: "poll 16 completions with buffers",
        calls: ROUND / POLL_BATCH,
        prepare: |rig| rig.post_and_complete(post_sends),
        run: poll_buffers,
    },
    Case {
        name: "poll 16 completions of 1,000 queue pairs",
        calls: ROUND / POLL_BATCH,
        prepare: Rig::complete_on_many,
        run: poll_ids,
    },
    Case { name: "poll an empty queue", calls: ROUND, prepare: Rig::settle, run: poll_empty },
];

/// A connected queue pair on the null device. It serves one case.
#[derive(Debug)]
pub struct Rig {
    qp: QueuePair,
    /// More on the same completion queue, each with its user index and how many requests it has had.
    crowd: VecDeque<(QueuePair, u32, u16)>,
    cq: CompletionQueue,
    device_side: CqWriter,
    remote: RemoteBuffer,
    payloads: Box<[[u8; 8]; ROUND]>,
    payload_len: usize,
    buffers: Box<[Option<Buffer>; ROUND]>,
    /// The raw path's own record of its requests.
    raw_ids: Box<[u64; DEPTH as usize]>,
    raw_tail: u16,
    sends_completed: u16,
    receives_completed: u16,
    id_sum: u64,
}

impl Default for Rig {
    fn default() -> Self {
        Self::new().expect("the null device grants everything")
    }
}

impl Rig {
    fn new() -> bareverbs::Result<Self> {
        let (_, device) = NullDevice::open();
        let mut cq = device.completion_queue(2 * DEPTH + CROWD)?;
        let mut qp = device
            .queue_pair(&cq, &QpOptions::new().send_depth(DEPTH).receive_depth(DEPTH).inline_bytes(8))?;
        qp.connect(&qp.endpoint())?;
        assert!(qp.has_blueflame());
        let pool = device.pool(ROUND, 8)?;
        Ok(black_box(Self {
            device_side: CqWriter::new(&mut cq),
            qp,
            crowd: VecDeque::new(),
            cq,
            remote: RemoteBuffer::new(0x7f11_2233_4000, 8 * ROUND as u64, 0x4d_5e6f),
            payloads: Box::new([[7; 8]; ROUND]),
            payload_len: 8,
            buffers: Box::new(std::array::from_fn(|_| pool.take())),
            raw_ids: Box::new([0; DEPTH as usize]),
            raw_tail: 0,
            sends_completed: 0,
            receives_completed: 0,
            id_sum: 0,
        }))
    }

    fn complete_sends(&mut self, count: usize) {
        for _ in 0..count {
            self.device_side.complete(Opcode::Request, 0, self.sends_completed);
            self.sends_completed = self.sends_completed.wrapping_add(1);
        }
    }

    /// Writes the CQEs of a round that is yet to be posted, so that each is there when the cycle polls.
    fn complete_ahead(&mut self) {
        self.complete_sends(ROUND);
    }

    fn post_and_complete(&mut self, post: fn(&mut Self)) {
        post(self);
        self.complete_sends(ROUND);
    }

    /// Completes one request on each of the next queue pairs of the crowd.
    fn complete_on_many(&mut self) {
        for place in self.crowd.len() as u16 + 1..=CROWD as u16 {
            let options = QpOptions::new().send_depth(1).receive_depth(0);
            let mut qp = given(self.qp.device().queue_pair(&self.cq, &options).ok());
            expect(qp.connect(&qp.endpoint()).is_ok());
            self.crowd.push_back((qp, place.swap_bytes().into(), 0));
        }
        self.crowd.rotate_left(ROUND);
        for (qp, user_index, posted) in self.crowd.iter_mut().take(ROUND) {
            expect(qp.post(Request::send(b"x")).is_ok());
            self.device_side.complete(Opcode::Request, *user_index, *posted);
            *posted = posted.wrapping_add(1);
        }
    }

    /// Completes whatever the last round has left in flight, and takes its buffers back.
    fn settle(&mut self) {
        self.complete_sends((DEPTH - self.qp.send_room()) as usize);
        for _ in self.qp.receive_room()..DEPTH {
            self.device_side.complete(Opcode::Received, 0, self.receives_completed);
            self.receives_completed = self.receives_completed.wrapping_add(1);
        }
        while let Some(mut done) = self.cq.poll() {
            if let Some(buffer) = done.take_buffer() {
                self.buffers[done.id() as usize] = Some(buffer);
            }
        }
    }

    /// Request `index` aims at slot `index` of the remote buffer.
    #[inline(always)]
    fn target(&self, index: usize) -> RemoteBuffer {
        RemoteBuffer::new(self.remote.address() + 8 * index as u64, 8, self.remote.rkey())
    }
}

#[inline(always)]
fn expect(holds: bool) {
    if !holds {
        std::process::abort();
    }
}

#[inline(always)]
fn given<T>(value: Option<T>) -> T {
    value.unwrap_or_else(|| std::process::abort())
}

fn cycle(rig: &mut Rig) {
    for index in 0..ROUND {
        expect(rig.qp.post(Request::write(&rig.payloads[index], rig.target(index)).id(index as u64)).is_ok());
        let done = given(rig.cq.poll());
        expect(done.is_ok());
        rig.id_sum = rig.id_sum.wrapping_add(done.id());
    }
}

/// The provider alone, with the caller checking for room and keeping the ids.
fn raw_cycle(rig: &mut Rig) {
    let (address, rkey) = (rig.remote.address(), rig.remote.rkey());
    // SAFETY: this rig posts and polls through the raw path only.
    let (qp, cq) = unsafe { (given(rig.qp.raw()), given(rig.cq.raw())) };
    for index in 0..ROUND {
        let counter = qp.send.next_counter().get();
        expect(counter.wrapping_sub(rig.raw_tail) < DEPTH as u16);
        rig.raw_ids[usize::from(counter) % DEPTH as usize] = index as u64;
        let mut request = wqe::Request::new(wqe::Opcode::Write);
        request.flags = flag::COMPLETION;
        request.remote = RemoteAddress::new(address + 8 * index as u64, rkey);
        // SAFETY: the queue pair is connected, both rings have room, and the data is inline.
        unsafe { qp.send.post(&request, Data::Inline(&rig.payloads[index])) };

        let cqe = given(cq.peek());
        expect(cqe.is_success());
        let completed = cqe.counter().get();
        // SAFETY: the entry has been seen.
        unsafe { cq.consume() };
        rig.raw_tail = completed.wrapping_add(1);
        rig.id_sum = rig.id_sum.wrapping_add(rig.raw_ids[usize::from(completed) % DEPTH as usize]);
    }
}

fn post_inline_writes(rig: &mut Rig) {
    for index in 0..ROUND {
        expect(rig.qp.post(Request::write(&rig.payloads[index], rig.target(index)).id(index as u64)).is_ok());
    }
}

fn post_slices(rig: &mut Rig) {
    for index in 0..ROUND {
        let bytes = &rig.payloads.as_flattened()[8 * index..][..black_box(rig.payload_len)];
        expect(rig.qp.post(Request::write(bytes, rig.target(index)).id(index as u64)).is_ok());
    }
}

fn post_sends(rig: &mut Rig) {
    for index in 0..ROUND {
        expect(rig.qp.post(Request::send(given(rig.buffers[index].take())).id(index as u64)).is_ok());
    }
}

/// As libmlx5's caller does, it posts the last request of each batch, the signalled one, outside the loop.
fn post_batches(rig: &mut Rig) {
    let (address, rkey) = (rig.remote.address(), rig.remote.rkey());
    let write = |index: usize, buffer: &mut Option<Buffer>| {
        let target = RemoteBuffer::new(address + 8 * index as u64, 8, rkey);
        Request::write(given(buffer.take()), target).id(index as u64)
    };
    for (first, buffers) in (0..).step_by(BATCH).zip(rig.buffers.as_chunks_mut::<BATCH>().0) {
        let [buffers @ .., last] = buffers;
        let mut batch = rig.qp.batch();
        for (index, buffer) in (first..).zip(buffers) {
            expect(batch.post(write(index, buffer).unsignalled()).is_ok());
        }
        expect(batch.post(write(first + BATCH - 1, last)).is_ok());
    }
}

fn post_receives(rig: &mut Rig) {
    for index in 0..ROUND {
        expect(rig.qp.post_receive(index as u64, given(rig.buffers[index].take())).is_ok());
    }
}

fn poll_ids(rig: &mut Rig) {
    for _ in 0..ROUND {
        let done = given(rig.cq.poll());
        expect(done.is_ok());
        rig.id_sum = rig.id_sum.wrapping_add(done.id());
    }
}

fn poll_buffers(rig: &mut Rig) {
    for _ in 0..ROUND {
        let mut done = given(rig.cq.poll());
        expect(done.is_ok());
        // The place is empty, since its buffer was posted.
        std::mem::forget(std::mem::replace(&mut rig.buffers[done.id() as usize % ROUND], done.take_buffer()));
    }
}

fn poll_empty(rig: &mut Rig) {
    for _ in 0..ROUND {
        expect(black_box(&mut rig.cq).poll().is_none());
    }
}
