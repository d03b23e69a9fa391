//! One process of a soak: its connections, and its loop.

use std::io;
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bareverbs::cm::{self, Channel, CmOptions, EventKind};
use bareverbs::{CompletionQueue, Device, RemoteBuffer};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Sabotage;
use super::calls::Calls;
use super::protocol::{self, Briefing, Contact, Report, Totals, WorkerId};
use super::stream::{DEPTH, Stream};

const REPORT_EVERY: Duration = Duration::from_millis(50);
const ASK_MANAGER_EVERY: Duration = Duration::from_millis(2);
const LISTENER: u64 = u64::MAX;
/// What a saboteur leaks with each report, and how often.
const LEAKED_BYTES: usize = 4 << 20;
const MOST_LEAKS: usize = 256;

/// The private data of both sides.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Greeting {
    id: WorkerId,
    rkey: u32,
    address: u64,
    len: u64,
}

impl Greeting {
    fn new(id: WorkerId, stream: &Stream) -> Self {
        let own = stream.exposed.remote();
        Self { id, rkey: own.rkey(), address: own.address(), len: own.len() }
    }

    fn parse(data: &[u8]) -> Result<Self> {
        Ok(Self::read_from_prefix(data).ok().context("a peer's greeting is cut short")?.0)
    }
}

struct Worker<'a> {
    device: &'a Device,
    briefing: Briefing,
    streams: Vec<(Stream, cm::Link)>,
    calls: Calls,
    channel: Channel,
    cq: CompletionQueue,
    totals: Totals,
    /// Connections that have ended since the last report.
    lost: Vec<(WorkerId, String)>,
    is_draining: bool,
    leaked: Vec<Vec<u8>>,
}

pub fn run(device: &Device) -> Result<()> {
    // A worker that is stopped would never notice that its input has ended.
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    let (orders, received) = mpsc::channel();
    std::thread::spawn(move || {
        io::stdin().lines().map_while(Result::ok).try_for_each(|line| orders.send(line))
    });
    let briefing =
        serde_json::from_str(&received.recv()?).context("a worker is started by `bareverbs soak`")?;
    work(device, briefing, &received).or_else(|error| tell(&Report::Failed(format!("{error:#}"))))
}

fn tell(report: &Report) -> Result<()> {
    protocol::send(io::stdout(), report)
}

fn work(device: &Device, briefing: Briefing, orders: &Receiver<String>) -> Result<()> {
    // There is room for a worker and its successor together.
    let cq = device.completion_queue(2 * u32::from(briefing.processes) * 2 * DEPTH)?;
    let (channel, patient) = (Channel::new(device)?, CmOptions::new().timeout(Duration::from_secs(3600)));
    let listener = channel.listen("127.0.0.1:0", &patient, LISTENER)?;
    let mut streams = Vec::new();
    for elder in &briefing.elders {
        let stream = Stream::new(device, &cq, &briefing, elder.id)?;
        let link = channel.connect(
            elder.verbs,
            &stream.qp,
            Greeting::new(briefing.id, &stream).as_bytes(),
            &patient,
        )?;
        streams.push((stream, link));
    }
    let calls = Calls::new(device, &briefing)?;
    tell(&Report::Listening(Contact {
        id: briefing.id,
        verbs: listener.local_addr(),
        xio: calls.listener.uri(),
    }))?;
    let (totals, lost, leaked) = Default::default();
    let mut worker =
        Worker { device, briefing, streams, calls, channel, cq, totals, lost, is_draining: false, leaked };
    worker.serve(orders)?;
    worker.streams.into_iter().try_for_each(|(stream, _link)| stream.close(&mut worker.cq))
}

impl Worker<'_> {
    fn serve(&mut self, orders: &Receiver<String>) -> Result<()> {
        let (mut next_report, mut next_question) = (Instant::now(), Instant::now());
        loop {
            let was_busy = self.turn()?;
            let now = Instant::now();
            if now >= next_question {
                self.hear_manager()?;
                next_question = now + ASK_MANAGER_EVERY;
            }
            if now >= next_report {
                match orders.try_recv() {
                    Ok(_) => self.is_draining = true,
                    Err(TryRecvError::Disconnected) => return Ok(()),
                    Err(TryRecvError::Empty) => {}
                }
                self.report()?;
                next_report = now + REPORT_EVERY;
            }
            if !was_busy && !self.briefing.spin && self.sleep()? {
                next_question = now;
            }
        }
    }

    /// Returns whether there was anything to do.
    fn turn(&mut self) -> Result<bool> {
        let mut was_busy = self.take_completions()? | self.calls.turn(&mut self.totals, &mut self.lost)?;
        if !self.is_draining {
            self.calls.fill()?;
            for (stream, _) in &mut self.streams {
                was_busy |= stream.fill().with_context(|| format!("verbs, to process {}", stream.peer))?;
            }
        }
        Ok(was_busy)
    }

    fn take_completions(&mut self) -> Result<bool> {
        for taken in 0..2 * DEPTH {
            let Some(done) = self.cq.poll() else { return Ok(taken > 0) };
            let index = self.index_of(done.tag()).context("a closed connection has had a completion")?;
            let (stream, _) = &mut self.streams[index];
            if let Err(cause) = done.check() {
                drop(done);
                self.close(index, cause.to_string())?;
            } else {
                stream
                    .complete(done, &mut self.totals)
                    .with_context(|| format!("verbs, with process {}", stream.peer))?;
            }
        }
        Ok(true)
    }

    /// Returns whether the connection manager has news.
    fn sleep(&mut self) -> Result<bool> {
        self.cq.arm()?;
        if !self.calls.context.prepare_to_wait()? || self.take_completions()? {
            return Ok(false);
        }
        let descriptors =
            [self.channel.as_fd(), self.calls.context.as_fd(), self.cq.fd().context("no descriptor")?];
        let mut descriptors = descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        // A signal that cuts the sleep short does no harm.
        let _ = poll(&mut descriptors, PollTimeout::try_from(REPORT_EVERY)?);
        Ok(descriptors[0].any() == Some(true))
    }

    fn hear_manager(&mut self) -> Result<()> {
        while let Some(event) = self.channel.poll()? {
            match (event.kind, self.index_of(event.tag)) {
                (EventKind::Request(incoming), _) => self.accept(incoming)?,
                (EventKind::Failed(cause), None) => return Err(cause.into()),
                (EventKind::Failed(cause), Some(index)) => self.close(index, cause.to_string())?,
                (EventKind::Disconnected, Some(index)) => {
                    self.close(index, "it has disconnected".to_owned())?
                }
                (EventKind::Established, Some(index)) => self.begin(index)?,
                (EventKind::Accepted, Some(index)) => {
                    let (stream, link) = &mut self.streams[index];
                    match link.establish(&mut stream.qp) {
                        Ok(()) => self.begin(index)?,
                        Err(cause) => self.close(index, cause.to_string())?,
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn accept(&mut self, incoming: cm::Incoming) -> Result<()> {
        let peer = Greeting::parse(incoming.private_data())?.id;
        let mut stream = Stream::new(self.device, &self.cq, &self.briefing, peer)?;
        let greeting = Greeting::new(self.briefing.id, &stream);
        match self.channel.accept(incoming, &mut stream.qp, greeting.as_bytes()) {
            Ok(link) => self.streams.push((stream, link)),
            Err(cause) => self.lost.push((peer, cause.to_string())),
        }
        Ok(())
    }

    fn begin(&mut self, index: usize) -> Result<()> {
        let (stream, link) = &mut self.streams[index];
        let Greeting { address, len, rkey, .. } = Greeting::parse(&link.private_data())?;
        stream.remote = Some(RemoteBuffer::new(address, len, rkey));
        Ok(())
    }

    fn close(&mut self, index: usize, cause: String) -> Result<()> {
        let (stream, _link) = self.streams.swap_remove(index);
        self.lost.push((stream.peer, cause));
        stream.close(&mut self.cq)
    }

    fn index_of(&self, tag: u64) -> Option<usize> {
        self.streams.iter().position(|(stream, _)| u64::from(stream.peer) == tag)
    }

    fn report(&mut self) -> Result<()> {
        if self.briefing.sabotage == Some(Sabotage::Leak) && self.leaked.len() < MOST_LEAKS {
            self.leaked.push(vec![1; LEAKED_BYTES]);
        }
        self.lost.drain(..).try_for_each(|(peer, cause)| tell(&Report::Lost { peer, cause }))?;
        let flows = self.streams.iter().map(|(stream, _)| stream.flow()).chain(self.calls.flows()).collect();
        tell(&Report::Progress { totals: self.totals, flows, is_draining: self.is_draining })
    }
}
