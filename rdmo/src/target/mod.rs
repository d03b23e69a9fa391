//! The role that owns the memory, and tells the worker who may reach it.

mod command;

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use bareverbs::{Access, Device, ExposedBuffer};

use command::Asked;
pub use command::{Answer, Command, Departure, Outcome};

use crate::error::error;
use crate::link::{REPLY_WINDOW, Shape};
use crate::uplink::Uplink;
use crate::wire::control::{self, Notification};
use crate::wire::frame::{self, Kind, Report};
use crate::wire::handshake::Hello;
use crate::{ConnectOptions, Error, MappableBuffer, Region, Result, RqId, Ticket};

pub(crate) const SHAPE: Shape = Shape {
    send_depth: 32,
    send_buffers: 4,
    receive_window: REPLY_WINDOW,
    access: Access::READ.union(Access::WRITE),
};
/// How many commands can have been submitted whose answers have not been collected.
const MAX_COMMANDS: usize = 4096;

type Callback = Box<dyn FnOnce(Answer) + Send>;

/// Who gets an answer.
enum Recipient {
    Poller,
    Callback(Callback),
    BlockedCaller,
}

struct Pending {
    asked: Asked,
    id: u64,
    recipient: Recipient,
}

/// A connection to a worker, over which that reaches this process's memory.
///
/// Once regions are registered and initiators admitted it needs no attention, and the process may sleep.
/// Dropping it disconnects the initiators.
///
/// Commands are answered in order, each exactly once: with an error if the connection ends first. Callbacks run
/// inside this type's methods, and its drop.
pub struct Target {
    uplink: Uplink,
    /// The client's id and the worker's address, which go into tickets.
    client: Option<(u64, SocketAddr)>,
    /// Oldest first. The first `in_flight` have been sent, and the oldest has the context `answered`.
    pending: VecDeque<Pending>,
    in_flight: usize,
    answered: u64,
    /// The failure that belongs to the next notification.
    explanation: Option<Error>,
    answers: VecDeque<Answer>,
    awaited: Option<Result<Outcome>>,
    /// Whether the initiator of each receive queue has left.
    queues: HashMap<RqId, bool>,
    departures: VecDeque<Departure>,
    /// Keeps memory alive for as long as the worker may use it.
    regions: HashMap<u64, ExposedBuffer>,
}

/// Runs a command, and unwraps the one outcome that it can have.
macro_rules! call {
    ($target:ident, $command:expr, $outcome:pat => $value:expr) => {
        match $target.call($command)? {
            $outcome => Ok($value),
            _ => unreachable!("an outcome is of its command's kind"),
        }
    };
}

impl Target {
    /// Connects to a worker, and checks that it speaks this [version](crate::VERSION).
    ///
    /// The worker can then reach whatever is exposed in `device`'s domain, if it knows the key.
    pub fn connect(device: &Device, worker: impl ToSocketAddrs) -> Result<Self> {
        Self::connect_with(device, worker, &ConnectOptions::new())
    }

    /// As [`connect`](Self::connect), with other than the default waits.
    pub fn connect_with(
        device: &Device,
        worker: impl ToSocketAddrs,
        options: &ConnectOptions,
    ) -> Result<Self> {
        Ok(Self {
            uplink: Uplink::connect(device, worker, &Hello::Target.encode(), &SHAPE, options)?,
            client: None,
            pending: VecDeque::new(),
            in_flight: 0,
            answered: 0,
            explanation: None,
            answers: VecDeque::new(),
            awaited: None,
            queues: HashMap::new(),
            departures: VecDeque::new(),
            regions: HashMap::new(),
        })
    }

    /// Changes how long a blocking command [waits for the worker](ConnectOptions::timeout).
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.uplink.options.timeout = timeout;
    }

    /// Becomes the client `id`, which no other target of the worker may be. Returns the worker's address.
    pub fn client_init(&mut self, id: u64) -> Result<SocketAddr> {
        call!(self, Command::ClientInit(id), Outcome::ClientInit(address) => address)
    }

    /// Creates a receive queue, and returns the ticket with which one initiator connects to it.
    pub fn rq_create(&mut self) -> Result<Ticket> {
        call!(self, Command::RqCreate, Outcome::RqCreate(ticket) => ticket)
    }

    /// Disconnects the queue's initiator, or voids its ticket. None of its operations takes effect afterwards.
    pub fn rq_destroy(&mut self, rq: RqId) -> Result<()> {
        call!(self, Command::RqDestroy(rq), Outcome::RqDestroy(_) => ())
    }

    /// Opens the buffer's selected range to the initiators, and keeps it alive until it is deregistered.
    ///
    /// It is exposed in the domain of this target's device, for reading and writing, and without relaxed
    /// ordering: that could let a cursor overtake its data.
    pub fn mr_register(&mut self, buffer: &ExposedBuffer) -> Result<Region> {
        call!(self, Command::MrRegister(buffer), Outcome::MrRegister(region) => region)
    }

    /// As [`mr_register`](Self::mr_register), with a handle by which a worker on this host maps the memory.
    pub fn mr_register_mappable(&mut self, memory: &MappableBuffer) -> Result<Region> {
        call!(self, Command::MrRegisterMappable(memory), Outcome::MrRegister(region) => region)
    }

    /// Publishes the cursors, waits for the worker's writes, and closes the region. Later operations on it fail.
    pub fn mr_deregister(&mut self, region: Region) -> Result<()> {
        call!(self, Command::MrDeregister(region), Outcome::MrDeregister(_) => ())
    }

    /// Submits a command without waiting. Its answer comes from [`poll`](Self::poll) or
    /// [`next_answer`](Self::next_answer).
    ///
    /// If this fails, nothing has been submitted and there is no answer.
    pub fn submit(&mut self, command: Command<'_>, id: u64) -> Result<()> {
        self.enqueue(command, id, Recipient::Poller)
    }

    /// As [`submit`](Self::submit), but the answer goes to `callback`.
    pub fn submit_with(
        &mut self,
        command: Command<'_>,
        id: u64,
        callback: impl FnOnce(Answer) + Send + 'static,
    ) -> Result<()> {
        self.enqueue(command, id, Recipient::Callback(Box::new(callback)))
    }

    /// How many commands have yet to be answered.
    pub fn unanswered(&self) -> usize {
        self.pending.len()
    }

    /// Runs the callbacks that are due, and takes the next answer that has none. It fails once the connection
    /// has ended and every answer has been taken. To spare system calls, it looks for a disconnect or a removed
    /// device only once a millisecond.
    pub fn poll(&mut self) -> Result<Option<Answer>> {
        self.next_answer(Duration::ZERO)
    }

    /// As [`poll`](Self::poll), but waits up to `timeout` for an answer. It returns `None` early if the last
    /// unanswered command goes to a callback. With no command submitted, it just watches the connection.
    pub fn next_answer(&mut self, timeout: Duration) -> Result<Option<Answer>> {
        let had_pending = !self.pending.is_empty();
        self.wait_until(timeout, |target| {
            !target.answers.is_empty() || had_pending && target.pending.is_empty()
        })?;
        Ok(self.answers.pop_front())
    }

    /// Waits up to `timeout` for the news that an initiator has left or died. It is kept until it is taken, or
    /// its queue destroyed.
    pub fn next_departure(&mut self, timeout: Duration) -> Result<Option<Departure>> {
        self.wait_until(timeout, |target| !target.departures.is_empty())?;
        Ok(self.departures.pop_front())
    }

    fn call(&mut self, command: Command<'_>) -> Result<Outcome> {
        self.awaited = None;
        self.enqueue(command, 0, Recipient::BlockedCaller)?;
        if !self.wait_until(self.uplink.options.timeout, |target| target.pending.is_empty())? {
            self.uplink.give_up("answered a command");
            self.exchange();
        }
        self.awaited.take().expect("every command is answered")
    }

    fn enqueue(&mut self, command: Command<'_>, id: u64, recipient: Recipient) -> Result<()> {
        self.uplink.check()?;
        if self.pending.len() + self.answers.len() >= MAX_COMMANDS {
            return Err(error!(Exhausted, "{MAX_COMMANDS} commands have been submitted and not collected"));
        }
        self.pending.push_back(Pending { asked: Asked::new(command)?, id, recipient });
        self.send_commands();
        Ok(())
    }

    /// Returns whether `is_done` came true in time.
    fn wait_until(&mut self, timeout: Duration, is_done: impl Fn(&Self) -> bool) -> Result<bool> {
        let (start, mut has_time) = (Instant::now(), true);
        loop {
            self.exchange();
            if is_done(self) {
                return Ok(true);
            }
            self.uplink.check()?;
            if !has_time {
                return Ok(false);
            }
            has_time = self.uplink.wait(start, timeout);
        }
    }

    /// Reads what has arrived, and sends what fits. At the connection's end, every command that is left fails.
    fn exchange(&mut self) {
        while let Some(entry) = self.uplink.link.peek() {
            let entry = entry.map(|entry| (entry.kind, entry.body.to_vec(), entry.size()));
            let accepted = entry.and_then(|(kind, body, size)| {
                self.uplink.link.consume(size);
                self.accept(frame::Entry { kind, body: &body })
            });
            accepted.unwrap_or_else(|cause| self.uplink.link.close(Err(error!(Protocol, "{cause}"))));
        }
        self.send_commands();
        if let Err(end) = self.uplink.check() {
            while !self.pending.is_empty() {
                self.answer_oldest(Err(end.clone()));
            }
        }
    }

    fn send_commands(&mut self) {
        while let Some(next) = self.pending.get(self.in_flight) {
            let command = next.asked.encode(self.uplink.local_addr());
            let sealed = control::seal_command(self.answered + self.in_flight as u64, &command);
            if !self.uplink.link.put(&[(Kind::Command, &sealed)]) {
                break;
            }
            self.in_flight += 1;
        }
        self.uplink.link.transmit();
    }

    fn accept(&mut self, entry: frame::Entry<'_>) -> Result<()> {
        match entry.kind {
            Kind::Failure => self.explanation = Report::decode(entry.body)?.outcome.err(),
            Kind::Departure => {
                let report = Report::decode(entry.body)?;
                let rq = RqId(report.subject);
                if let Some(has_left @ false) = self.queues.get_mut(&rq) {
                    *has_left = true;
                    self.departures.push_back(Departure { rq, result: report.outcome });
                }
            }
            Kind::Notification => {
                let (context, status, notification) = control::open_notification(entry.body)?;
                if context != self.answered || self.in_flight == 0 {
                    return Err(error!(Protocol, "it has answered command {context} out of turn"));
                }
                let result = match (frame::status(status), self.explanation.take()) {
                    (Some(kind), explanation) => Err(explanation.unwrap_or_else(|| Error::new(kind, kind))),
                    (None, _) => Notification::decode(notification).and_then(|told| self.conclude(told)),
                };
                self.answer_oldest(result);
            }
            _ => return Err(entry.unexpected()),
        }
        Ok(())
    }

    /// Records the success of the oldest command. What it was decides, and not what the notification claims.
    fn conclude(&mut self, notification: Notification<'_>) -> Result<Outcome> {
        Ok(match (&self.pending[0].asked, notification, self.client) {
            (&Asked::ClientInit(id), Notification::ClientInit { address }, _) => {
                let address = str::from_utf8(address).ok().and_then(|text| text.parse().ok());
                let address =
                    address.ok_or_else(|| error!(InvalidInput, "the worker's address is malformed"))?;
                self.client = Some((id, address));
                Outcome::ClientInit(address)
            }
            (&Asked::RqCreate(secret), Notification::RqCreate { rq }, Some((client, worker))) => {
                self.queues.insert(RqId(rq), false);
                Outcome::RqCreate(Ticket::new(worker, client, rq, secret))
            }
            (&Asked::RqDestroy(asked), Notification::RqDestroy { rq }, _) if rq == asked.0 => {
                self.queues.remove(&asked);
                self.departures.retain(|departure| departure.rq != asked);
                Outcome::RqDestroy(asked)
            }
            (Asked::MrRegister { buffer, .. }, Notification::MrRegister { handle }, _) => {
                self.regions.insert(handle, buffer.clone());
                Outcome::MrRegister(Region::new(handle, buffer.remote().address(), buffer.len() as u64))
            }
            (&Asked::MrDeregister(region), Notification::MrDeregister { handle }, _)
                if handle == region.handle() =>
            {
                self.regions.remove(&handle);
                Outcome::MrDeregister(region)
            }
            _ => return Err(error!(InvalidInput, "the notification does not fit its command")),
        })
    }

    fn answer_oldest(&mut self, result: Result<Outcome>) {
        let Some(Pending { id, recipient, .. }) = self.pending.pop_front() else { return };
        self.answered += 1;
        self.in_flight = self.in_flight.saturating_sub(1);
        match recipient {
            Recipient::Poller => self.answers.push_back(Answer { id, result }),
            Recipient::Callback(callback) => callback(Answer { id, result }),
            Recipient::BlockedCaller => self.awaited = Some(result),
        }
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        self.uplink.link.close(Ok(()));
        self.exchange();
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Target({} regions at {})", self.regions.len(), self.uplink.worker_addr())
    }
}
