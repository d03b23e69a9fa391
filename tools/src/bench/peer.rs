//! `peer-lat`: a send that a peer triggers, against one that the host posts once it has synchronized with the peer.
//!
//! The peer's stream stands at a flag, as it would at the end of a kernel. The clock starts when the host sets the
//! flag, and stops when the server's echo has arrived. The two ways take turns, so they share the machine's noise.

use std::time::Duration;

use anyhow::Result;
use bareverbs::{Buffer, Completion, CompletionQueue, QpOptions, QueuePair, Request};
use bareverbs_peer::cuda::{CudaExecutor, Gpu};
use bareverbs_peer::{CpuExecutor, CpuOptions, Flag, List, Op, PeerContext, PeerQueuePair};
use hdrhistogram::Histogram;

use super::catalog::{PATH_OPTIONS, Test};
use super::meter::{self, Budget, Measurement, Schedule, Stopwatch, Trip};
use super::patience::Patience;
use super::pattern::Pattern;
use super::side::Side;

pub const PEER_LAT: Test = Test {
    name: "peer-lat",
    about: "From the end of a peer's work to the echo of its send, against a send by the host",
    default_size: 8,
    sizes: 1..=1 << 23,
    options: &[PATH_OPTIONS, &["cuda"]],
    client,
    server,
};

const DEPTH: u32 = 4;

fn queues(side: &Side<'_>) -> Result<(CompletionQueue, QpOptions)> {
    let options = side.local.qp_options(side.plan).send_depth(DEPTH).receive_depth(DEPTH);
    Ok((side.device.completion_queue(4 * DEPTH)?, options))
}

enum Executor {
    Cpu(CpuExecutor),
    Cuda(CudaExecutor),
}

impl Executor {
    fn open(side: &Side<'_>) -> Result<(Self, PeerContext)> {
        if side.plan.cuda {
            let gpu = Gpu::open(0)?;
            return Ok((Self::Cuda(gpu.executor()?), gpu.peer().clone()));
        }
        let options = CpuOptions::new().timeout(side.local.timeout);
        Ok((Self::Cpu(CpuExecutor::with_options(&options)?), PeerContext::cpu()))
    }

    fn submit(&mut self, list: &mut List) -> bareverbs::Result<()> {
        match self {
            Self::Cpu(executor) => executor.submit(list),
            Self::Cuda(executor) => executor.submit(list),
        }
    }

    fn synchronize(&mut self, timeout: Duration) -> bareverbs::Result<()> {
        match self {
            Self::Cpu(executor) => executor.synchronize(timeout),
            Self::Cuda(executor) => executor.synchronize(timeout),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Trigger {
    Peer,
    Host,
}

struct Client {
    executor: Executor,
    list: List,
    /// The stream sets the first when it has reached the second.
    ready: Flag,
    go: Flag,
    by_peer: PeerQueuePair,
    by_host: QueuePair,
    cq: CompletionQueue,
    buffers: Vec<Buffer>,
    pattern: Option<Pattern>,
    timeout: Duration,
    round: u32,
}

impl Client {
    /// Returns the nanoseconds from the flag to the echo. Each way prepares beforehand all that it can.
    fn round_trip(&mut self, trigger: Trigger, patience: &mut Patience) -> Result<u64> {
        self.round = self.round.wrapping_add(1);
        let [mut message, echo] =
            [(); 2].map(|()| self.buffers.pop().expect("each round returns both buffers"));
        self.pattern.inspect(|pattern| pattern.fill(self.round.into(), &mut message));
        self.list.set_flag(&self.ready, self.round);
        self.list.wait_flag(&self.go, self.round);
        let for_host = if trigger == Trigger::Peer {
            self.by_peer.post_receive(0, echo)?;
            self.by_peer.post(Request::send(message))?;
            self.list.send(self.by_peer.commit(&mut [Op::default(); 3])?);
            None
        } else {
            self.by_host.post_receive(0, echo)?;
            Some(Request::send(message))
        };
        self.executor.submit(&mut self.list)?;
        let arrived = self.ready.wait(self.round, self.timeout);

        let watch = Stopwatch::start();
        self.go.set(self.round);
        arrived?;
        if let Some(request) = for_host {
            self.executor.synchronize(self.timeout)?;
            self.by_host.post(request)?;
        }
        let mut elapsed_ns = 0;
        while self.buffers.len() < 2 {
            let completion = patience.until(|| Ok(self.cq.poll()))?;
            let is_echo = completion.is_receive();
            if is_echo {
                elapsed_ns = watch.elapsed_ns();
            }
            let buffer = buffer_of(completion)?;
            self.pattern.filter(|_| is_echo).map(|it| it.check(self.round.into(), &buffer)).transpose()?;
            self.buffers.push(buffer);
        }
        Ok(elapsed_ns)
    }
}

fn buffer_of(completion: Completion) -> Result<Buffer> {
    Ok(completion.into_result()?.take_buffer().expect("every request has a buffer"))
}

fn client(side: &mut Side<'_>) -> Result<Measurement> {
    let ((executor, peer), (cq, options)) = (Executor::open(side)?, queues(side)?);
    let mut by_peer = peer.queue_pair(side.device, &cq, &options)?;
    let mut by_host = side.device.queue_pair(&cq, &options)?;
    let path = side.plan.connect_options();
    by_peer.connect_with(&side.exchange_descriptor(&by_peer.endpoint())?, &path)?;
    by_host.connect_with(&side.exchange_descriptor(&by_host.endpoint())?, &path)?;
    let mut client = Client {
        executor,
        list: List::new(&peer),
        ready: peer.flag()?,
        go: peer.flag()?,
        by_peer,
        by_host,
        cq,
        buffers: vec![side.device.alloc(side.size)?, side.device.alloc(side.size)?],
        pattern: side.plan.verify.then(|| Pattern::new(side.thread as u64)),
        timeout: side.local.timeout,
        round: 0,
    };
    side.peer.barrier()?;

    let (schedule, mut patience) = (side.schedule(), side.patience());
    let mut phase = |run| -> Result<_> {
        let mut samples = [Histogram::<u64>::new(3)?, Histogram::new(3)?];
        let schedule = Schedule { warm_up: Budget::Messages(0), run, ..schedule };
        let measurement = meter::latency(&schedule, Trip::Whole, &mut patience, |_, patience| {
            for (trigger, samples) in [Trigger::Peer, Trigger::Host].into_iter().zip(&mut samples) {
                samples.record(client.round_trip(trigger, patience)?)?;
            }
            Ok(())
        })?;
        Ok((measurement, samples))
    };
    phase(schedule.warm_up)?;
    let (measurement, [by_peer, by_host]) = phase(schedule.run)?;
    client.executor.synchronize(client.timeout)?;
    side.peer.barrier()?;
    let measurement =
        Measurement { latency: Some(by_peer), baseline: Some(("host", by_host)), ..measurement };
    Ok(measurement.with("executor", if side.plan.cuda { "cuda" } else { "cpu" }))
}

/// Sends each message back on the queue pair on which it came.
fn server(side: &mut Side<'_>) -> Result<()> {
    let (mut cq, options) = queues(side)?;
    let mut qps = Vec::new();
    for tag in 0..2 {
        let mut qp = side.device.queue_pair(&cq, &options.clone().tag(tag))?;
        // Two, since a message can overtake the completion of the last echo.
        qp.post_receive(0, side.device.alloc(side.size)?)?;
        qp.post_receive(0, side.device.alloc(side.size)?)?;
        qp.connect_with(&side.exchange_descriptor(&qp.endpoint())?, &side.plan.connect_options())?;
        qps.push(qp);
    }
    side.peer.barrier()?;
    let mut patience = side.patience();
    while !side.peer.has_message() {
        let Some(completion) = cq.poll() else {
            patience.idle()?;
            continue;
        };
        patience.progress();
        let (qp, is_message) = (&mut qps[completion.tag() as usize], completion.is_receive());
        let buffer = buffer_of(completion)?;
        if is_message { qp.post(Request::send(buffer))? } else { qp.post_receive(0, buffer)? }
    }
    side.peer.barrier()
}
