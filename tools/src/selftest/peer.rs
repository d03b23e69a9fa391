//! Doorbells that another thread rings by plain stores, and CQEs that it waits for by plain loads.

use anyhow::{Context, Result, ensure};
use bareverbs::CqeSize;
use bareverbs::DoorbellMode;
use bareverbs::{Access, CqOptions, Device, Operation, QpOptions, Request, Status};
use bareverbs_peer::{
    Capabilities, CpuExecutor, CpuOptions, List, Op, PeerCompletionQueue, PeerContext, PeerQueuePair,
    Position,
};

use crate::selftest::support::*;

pub const CASES: &[Case] = cases![
    copied_doorbell,
    stored_doorbell,
    shared_doorbell,
    large_entries,
    held_until_run,
    rollback,
    blocked_entry,
    errors_wake,
    reset,
];

/// Small, so that the rings take many laps.
const DEPTH: u32 = 6;
/// What a CUDA stream without NOR lacks.
const LUXURIES: Capabilities = Capabilities::COPY_BLOCK.union(Capabilities::POLL_NOR);

/// A sender and a receiver, and a stream that drives both.
struct Rig {
    executor: CpuExecutor,
    list: List,
    sender: PeerQueuePair,
    receiver: PeerQueuePair,
    sends: PeerCompletionQueue,
    receives: PeerCompletionQueue,
    peer: PeerContext,
}

impl Rig {
    fn new(device: &Device, missing: Capabilities) -> Result<Self> {
        Self::with(device, missing, DoorbellMode::Automatic, CqeSize::Bytes64)
    }

    fn with(device: &Device, missing: Capabilities, doorbell: DoorbellMode, size: CqeSize) -> Result<Self> {
        require(device.mlx5().is_some(), "the device has no doorbell that a peer could ring")?;
        let peer = PeerContext::cpu().limited_to(Capabilities::all() - missing);
        let cq = || peer.completion_queue(device, &CqOptions::new().capacity(2 * DEPTH).entry_size(size));
        let (sends, receives) = (cq()?, cq()?);
        let options =
            QpOptions::new().send_depth(DEPTH).receive_depth(DEPTH).inline_bytes(300).doorbell(doorbell);
        let mut rig = Self {
            executor: CpuExecutor::with_options(&CpuOptions::new().timeout(PATIENCE))?,
            list: List::new(&peer),
            sender: peer.queue_pair(device, &sends, &options)?,
            receiver: peer.queue_pair(device, &receives, &options)?,
            sends,
            receives,
            peer,
        };
        rig.connect()?;
        Ok(rig)
    }

    fn connect(&mut self) -> Outcome {
        self.sender.connect_with(&self.receiver.endpoint(), &patient())?;
        Ok(self.receiver.connect_with(&self.sender.endpoint(), &patient())?)
    }

    /// Adds to the list what has been posted, and a wait for the receive that is `ahead` of the CPU.
    fn send_and_wait(&mut self, ahead: u32) -> Outcome {
        let mut storage = [Op::default(); 3];
        self.list.send(self.sender.commit(&mut storage)?);
        self.list.wait(self.receives.peek(Position::Relative(ahead), &mut storage)?);
        Ok(())
    }

    fn run(&mut self) -> Outcome {
        self.executor.submit(&mut self.list)?;
        Ok(self.executor.synchronize(2 * PATIENCE)?)
    }

    /// Sends inline messages of one to five blocks, a queue's worth at a time. Work in the stream checks each
    /// behind its wait, and so before the CPU has polled.
    fn stream_messages(&mut self, device: &Device, count: u64) -> Outcome {
        let inbox = device.expose(300, Access::empty())?;
        let (report, reports) = std::sync::mpsc::channel();
        let message = |id: u64| pattern(id, [8, 44, 45, 120, 236, 237, 300][id as usize % 7]);
        for first in (0..count).step_by(DEPTH as usize) {
            let ids = first..count.min(first + u64::from(DEPTH));
            for id in ids.clone() {
                self.receiver.post_receive(id, inbox.clone())?;
                self.sender.post(Request::send(&message(id)[..]).id(id)).map_err(|error| error.refusal())?;
                self.send_and_wait((id - first + 1) as u32)?;
                self.executor.submit(&mut self.list)?;
                let (inbox, report) = (inbox.clone(), report.clone());
                self.executor.run(move || drop(report.send(contents(&inbox))))?;
            }
            self.run()?;
            for id in ids {
                let (seen, sent) = (reports.try_recv()??, message(id));
                same_bytes(format_args!("message {id}"), &seen[..sent.len()], &sent)?;
                next(&mut self.receives, id, Operation::Receive, Status::Success)?;
                next(&mut self.sends, id, Operation::Send, Status::Success)?;
            }
        }
        Ok(())
    }
}

fn next(cq: &mut PeerCompletionQueue, id: u64, operation: Operation, status: Status) -> Outcome {
    let found = cq.wait(PATIENCE).with_context(|| format!("{operation} {id}"))?;
    equal("the next completion", (found.id(), found.operation(), found.status()), (id, operation, status))
}

fn copied_doorbell(device: &Device) -> Outcome {
    Rig::new(device, Capabilities::empty())?.stream_messages(device, 70)
}

fn stored_doorbell(device: &Device) -> Outcome {
    Rig::new(device, LUXURIES)?.stream_messages(device, 70)
}

fn shared_doorbell(device: &Device) -> Outcome {
    Rig::with(device, Capabilities::empty(), DoorbellMode::Shared, CqeSize::Bytes64)?
        .stream_messages(device, 36)
}

fn large_entries(device: &Device) -> Outcome {
    [Capabilities::empty(), LUXURIES].into_iter().try_for_each(|missing| {
        Rig::with(device, missing, DoorbellMode::Automatic, CqeSize::Bytes128)?.stream_messages(device, 36)
    })
}

/// Nothing is sent before the stream gets to the commit, and then the buffer is read as it is by then.
fn held_until_run(device: &Device) -> Outcome {
    let mut rig = Rig::new(device, Capabilities::empty())?;
    let (outbox, inbox) = (device.expose(500, Access::empty())?, device.expose(500, Access::WRITE)?);
    let gate = rig.peer.flag()?;
    rig.receiver.post_receive(1, ())?;
    rig.sender.post(Request::write(outbox.clone(), inbox.remote()).id(1))?;
    rig.sender.post(Request::send(()).id(2))?;
    rig.list.wait_flag(&gate, 1);
    rig.send_and_wait(1)?;
    rig.executor.submit(&mut rig.list)?;
    ensure!(rig.sends.wait(SILENCE).is_err(), "a request has completed before its doorbell");
    outbox.write(0, &pattern(1, 500))?;
    gate.set(1);
    rig.run()?;
    same_bytes("the written bytes", &contents(&inbox)?, &pattern(1, 500))
}

/// The device never sees what was rolled back, in any of the three ways, and does see what takes its place.
fn rollback(device: &Device) -> Outcome {
    let mut rig = Rig::new(device, Capabilities::empty())?;
    let untouched = device.expose(200, Access::WRITE)?;
    for form in 0..3 {
        let mut storage = [Op::default(); 3];
        rig.sender.post(Request::write(filled(device, &pattern(1, 200))?, untouched.remote()))?;
        rig.sender.post(Request::write(&[7; 200], untouched.remote()))?;
        let commit = rig.sender.commit(&mut storage)?;
        let back = match form {
            0 => rig.sender.rollback(commit).map_err(bareverbs::Error::from)?,
            1 => rig.sender.rollback_from(commit).map_err(bareverbs::Error::from)?,
            _ => rig.sender.rollback_unsubmitted()?,
        };
        equal("the number of requests taken back", back.len(), 2)?;
        let first = back.into_iter().next().context("no request came back")?;
        same_bytes("the buffer", &returned(first)?, &pattern(1, 200))?;
        rig.stream_messages(device, 5)?;
    }
    same_bytes("the target of the writes", &contents(&untouched)?, &[0; 200])
}

fn blocked_entry(device: &Device) -> Outcome {
    let (mut rig, mut storage) = (Rig::new(device, Capabilities::empty())?, [Op::default(); 2]);
    let unrun = rig.receives.peek(Position::NEXT, &mut storage)?;
    rig.receiver.post_receive(1, ())?;
    rig.sender.post(Request::send(()))?;
    rig.send_and_wait(1)?;
    rig.run()?;
    ensure!(rig.receives.poll().is_none(), "the CPU has taken an entry that a peek holds");
    unrun.abort();
    next(&mut rig.receives, 1, Operation::Receive, Status::Success)
}

/// Each kind of wait, on an even lap and an odd one, ends at a failed send and at a flushed receive.
fn errors_wake(device: &Device) -> Outcome {
    for (missing, laps) in [(Capabilities::empty(), 0), (LUXURIES, 0), (LUXURIES, 1), (LUXURIES, 2)] {
        let (mut rig, mut storage) = (Rig::new(device, missing)?, [Op::default(); 3]);
        rig.stream_messages(device, laps * u64::from(rig.sends.entries()))?;
        let read_only = device.expose(8, Access::READ)?;
        rig.sender.post_receive(2, ())?;
        rig.sender.post(Request::write(b"refused", read_only.remote()).id(1))?;
        rig.list.send(rig.sender.commit(&mut storage)?);
        for ahead in [1, 2] {
            rig.list.wait(rig.sends.peek(Position::Relative(ahead), &mut storage)?);
        }
        rig.run()?;
        // The two work queues report in either order.
        let mut found =
            [rig.sends.wait(PATIENCE)?, rig.sends.wait(PATIENCE)?].map(|it| (it.id(), it.status()));
        found.sort_by_key(|&(id, _)| id);
        equal("the completions", found, [(1, Status::RemoteAccess), (2, Status::Flushed)])?;
    }
    Ok(())
}

/// A reset moves the consumer index past entries that nobody has polled.
fn reset(device: &Device) -> Outcome {
    let mut rig = Rig::new(device, LUXURIES)?;
    rig.stream_messages(device, 20)?;
    rig.receiver.post_receive(1, ())?;
    rig.sender.post(Request::send(()))?;
    rig.send_and_wait(1)?;
    rig.run()?;
    equal("the sends given back", rig.sender.reset(&mut rig.sends)?.len(), 1)?;
    equal("the receives given back", rig.receiver.reset(&mut rig.receives)?.len(), 1)?;
    rig.connect()?;
    rig.stream_messages(device, 20)
}
