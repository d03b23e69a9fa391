//! The queues of one thread, sized and connected as the plan says.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bareverbs::{
    Access, Completion, CompletionQueue, CqOptions, DatagramQueuePair, DeviceBuffer, Endpoint, ErrorKind,
    RemoteBuffer, Transport, cm,
};

use super::messages::{Messages, Route, Shape, allocate};
use super::pipe::Pipe;
use super::{Goal, Verb};
use crate::bench::meter::Measurement;
use crate::bench::patience::Patience;
use crate::bench::pattern::Pattern;
use crate::bench::plan::{AtomicType, DEFAULT_RX_DEPTH, Doorbell};
use crate::bench::side::Run;

const CACHE_LINE: usize = 64;
/// Small messages take turns over this much memory, as in perftest: an adapter stalls on one hot line.
const CYCLE_BYTES: usize = 4096;
/// Under `--verify` each message in flight has its own slot, within this much memory if two fit.
const VERIFY_BYTES: usize = 2 << 20;
/// Room in each queue for the notices that `--verify` sends beside the messages.
pub const SPARE_REQUESTS: u32 = 16;
/// How long a sleeping side takes to notice that the test is over.
const LONGEST_SLEEP: Duration = Duration::from_millis(20);

/// One queue pair.
pub struct Flow {
    pub qp: Pipe,
    pub route: Route,
}

/// A completion queue, polled or slept on.
pub struct Completions {
    pub cq: CompletionQueue,
    pub sleeps: bool,
}

impl Completions {
    /// Follows an empty poll. Under `--events` it sleeps, and may then have a completion.
    #[inline(always)]
    pub fn idle(&mut self, patience: &mut Patience) -> Result<Option<Completion>> {
        if self.sleeps { self.sleep(patience) } else { patience.idle().map(|()| None) }
    }

    #[inline(never)]
    fn sleep(&mut self, patience: &mut Patience) -> Result<Option<Completion>> {
        match self.cq.wait(LONGEST_SLEEP) {
            Ok(completion) => Ok(Some(completion)),
            Err(error) if error.kind() == ErrorKind::TimedOut => patience.look_up().map(|()| None),
            Err(error) => Err(error.into()),
        }
    }
}

/// Everything that one thread measures with. The queue pairs come first, since they must be dropped first.
pub struct Link {
    pub flows: Vec<Flow>,
    pub connections: Vec<cm::Link>,
    pub completions: Completions,
    pub messages: Messages,
    pub verb: Verb,
    goal: Goal,
    pub transport: Transport,
    pub tx_depth: u32,
    pub rx_depth: u32,
    pub post_list: u32,
    pub cq_mod: u32,
    inline_limit: usize,
}

impl Link {
    /// Creates the queues, with their receives posted, for messages of up to the run's size.
    /// The peer may reach `margin` bytes beyond the slots.
    pub fn new(run: &Run<'_>, thread: usize, (verb, goal): (Verb, Goal), margin: usize) -> Result<Self> {
        let Run { device, plan, local, size, is_client } = *run;
        let count = plan.qp.unwrap_or(1) as usize;
        let transport = plan.transport();
        let header = if transport == Transport::Ud { DatagramQueuePair::HEADER_BYTES } else { 0 };
        let stride = (header + size).max(1).next_multiple_of(CACHE_LINE);
        let (mut tx_depth, mut rx_depth) = (plan.tx_depth(), plan.rx_depth.unwrap_or(DEFAULT_RX_DEPTH));
        let slots = match goal {
            Goal::Latency => 1,
            Goal::Bandwidth if plan.verify => {
                let slots = (VERIFY_BYTES / (stride * count)).max(2) as u32;
                (tx_depth, rx_depth) = (tx_depth.min(slots), rx_depth.min(slots));
                if verb == Verb::Send { tx_depth.max(rx_depth) as usize } else { tx_depth as usize }
            }
            Goal::Bandwidth => (CYCLE_BYTES / stride).max(1),
        };
        rx_depth = match verb {
            Verb::Send => rx_depth,
            Verb::Write if plan.verify && goal == Goal::Bandwidth => SPARE_REQUESTS,
            _ => 0,
        };
        let default_inline = match goal {
            _ if local.use_cuda.is_some() => 0,
            Goal::Latency => 220,
            Goal::Bandwidth => 28,
        };
        let inline_limit = plan.inline_size.unwrap_or(default_inline) as usize;

        let send_depth = tx_depth + SPARE_REQUESTS;
        let cq_options = CqOptions::new().blocking(plan.events).spin_before_sleep(Duration::ZERO);
        let cq = device
            .completion_queue_with(&cq_options.capacity(count as u32 * (send_depth + rx_depth.max(1))))?;
        let area = slots * stride;
        let rights = match verb {
            Verb::Write => Access::WRITE,
            Verb::Send => Access::empty(),
            Verb::Read => Access::READ,
            Verb::Atomic => Access::ATOMIC,
        };
        let needs_cpu = plan.verify || inline_limit > 0 || (verb, goal) == (Verb::Write, Goal::Latency);
        let (memory, on_gpu) = allocate(run, 2 * count * area + margin, rights, needs_cpu)?;
        let messages = Messages {
            shape: match (verb, plan.atomic_type) {
                (Verb::Write, _) => Shape::Write,
                (Verb::Send, _) => Shape::Send,
                (Verb::Read, _) => Shape::Read,
                (Verb::Atomic, Some(AtomicType::CmpAndSwap)) => Shape::CompareSwap,
                (Verb::Atomic, _) => Shape::FetchAdd,
            },
            size,
            stride,
            area,
            verify: plan.verify,
            scratch: Vec::new(),
            header,
            address: on_gpu.as_ref().map_or(memory.address(), DeviceBuffer::address),
            lkey: on_gpu.as_ref().map_or(memory.lkey(), DeviceBuffer::lkey),
            on_gpu,
            memory,
        };
        let mut link = Self {
            flows: Vec::new(),
            connections: Vec::new(),
            completions: Completions { cq, sleeps: plan.events },
            messages,
            verb,
            goal,
            transport,
            tx_depth,
            rx_depth,
            post_list: plan.post_list.unwrap_or(1).min(tx_depth),
            cq_mod: 1,
            inline_limit: if matches!(verb, Verb::Write | Verb::Send) { inline_limit } else { 0 },
        };
        link.resize(size, plan.cq_mod);

        let options = local.qp_options(plan).send_depth(send_depth).receive_depth(rx_depth);
        let options = options.inline_bytes(link.inline_limit.min(size) as u32);
        for index in 0..count {
            let options = (options.clone().tag(index as u64), &plan.connect_options());
            let mut qp = Pipe::new(device, &link.completions.cq, (transport, rx_depth), options)?;
            ensure!(
                plan.doorbell != Some(Doorbell::Blueflame) || qp.has_blueflame() == Some(true),
                "--doorbell blueflame: {} has no BlueFlame register for queue pair {}",
                device.name(),
                index + 1
            );
            let pattern = |from_client| {
                Pattern::new((thread as u64) << 32 | (index as u64) << 1 | u64::from(from_client))
            };
            let route = Route {
                own: 2 * index * area,
                target: (2 * index + 1) * area,
                remote: RemoteBuffer::new(0, 0, 0),
                sent: pattern(is_client),
                received: pattern(!is_client),
            };
            for slot in (0..area).step_by(stride).cycle().take(rx_depth as usize) {
                link.messages.post_receive(&mut qp, &route, slot)?;
            }
            if plan.verify && verb == Verb::Read {
                link.messages.lay_out_for_reading(&route)?;
            }
            link.flows.push(Flow { qp, route });
        }
        Ok(link)
    }

    /// Goes on with messages of `size`, which is at most what the link was made for.
    pub fn resize(&mut self, size: usize, cq_mod: Option<u32>) {
        let (messages, inline) = (&mut self.messages, size <= self.inline_limit && self.inline_limit > 0);
        messages.size = size;
        messages.shape = match messages.shape {
            Shape::Write | Shape::WriteInline if inline => Shape::WriteInline,
            Shape::Send | Shape::SendInline if inline => Shape::SendInline,
            Shape::WriteInline => Shape::Write,
            Shape::SendInline => Shape::Send,
            other => other,
        };
        messages.scratch = vec![0; if inline || messages.verify { size } else { 0 }];
        let awaits_each = self.goal == Goal::Latency && matches!(self.verb, Verb::Read | Verb::Atomic);
        let default = if size > 8192 || awaits_each { 1 } else { (self.tx_depth / 4).clamp(1, 32) };
        self.cq_mod = cq_mod.unwrap_or(default).min(self.tx_depth);
    }

    /// What the peer must know of queue pair `index`.
    pub fn offer(&self, index: usize) -> Result<(Endpoint, RemoteBuffer)> {
        let Flow { qp, route } = &self.flows[index];
        let Messages { memory, on_gpu, area, .. } = &self.messages;
        let whole = on_gpu.as_ref().map_or(memory.remote(), DeviceBuffer::remote);
        Ok((qp.endpoint(), whole.slice(route.target as u64, *area as u64)?))
    }

    /// Aims the requests of queue pair `index` at the peer's memory.
    pub fn aim(&mut self, index: usize, memory: RemoteBuffer) -> Result<()> {
        let slots = memory.slice(0, self.messages.area as u64).context("the peer's buffer is too short")?;
        self.flows[index].route.remote = slots;
        Ok(())
    }

    /// Connects queue pair `index` to the peer's.
    pub fn connect(&mut self, run: &Run<'_>, index: usize, peer: &Endpoint) -> Result<()> {
        self.flows[index].qp.connect(peer, &run.plan.connect_options())
    }

    /// Adds the settings that were in effect.
    pub fn describe(&mut self, measurement: Measurement) -> Result<Measurement> {
        let qp = &mut self.flows[0].qp;
        let attributes = qp.query()?;
        let doorbell = match qp.has_blueflame() {
            Some(true) if self.post_list == 1 => "blueflame",
            Some(_) => "plain",
            None => "system call",
        };
        let mut described = measurement
            .with("transport", self.transport.to_string())
            .with("gpu_memory", self.messages.on_gpu.is_some())
            .with(
                "mtu_bytes",
                attributes.mtu.filter(|_| self.transport != Transport::Ud).map(|mtu| mtu.bytes()),
            )
            .with("gid_index", attributes.gid_index)
            .with("queue_pairs", self.flows.len())
            .with("tx_depth", self.tx_depth)
            .with("post_list", self.post_list)
            .with("cq_mod", self.cq_mod)
            .with("doorbell", doorbell)
            .with("rdma_cm", !self.connections.is_empty())
            .with("events", self.completions.sleeps);
        described = match self.verb {
            Verb::Write | Verb::Send => described.with("inline_bytes", self.inline_limit),
            Verb::Read | Verb::Atomic => described.with("read_depth", attributes.read_depth),
        };
        Ok(match self.messages.shape {
            Shape::Send | Shape::SendInline => described.with("rx_depth", self.rx_depth),
            Shape::FetchAdd => described.with("atomic", "fetch-and-add"),
            Shape::CompareSwap => described.with("atomic", "compare-and-swap"),
            _ => described,
        })
    }
}
