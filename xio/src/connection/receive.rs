//! Checking what arrives, reading what is announced, and delivering each lane in order.

use std::collections::VecDeque;
use std::mem;
use std::rc::Rc;

use super::{Connection, Farewell, State};
use crate::context::Core;
use crate::link::{Frame, Link, Task, Transfer};
use crate::wire::{Extent, FRAME_HEADER_BYTES, Kind, Lane, Record, Volume, WindowUpdate, flag};
use crate::{
    Announcement, Data, Error, ErrorKind, Event, Incoming, MAX_HEADER_BYTES, Message, Request, Responder,
    Response, Result,
};

/// No further read begins while this much is being read. That is enough to fill a link, and keeps the rest of a
/// window from taking memory before its turn.
const READING: Volume = Volume { messages: 64, bytes: 2 << 20 };

/// A message that has not been delivered.
pub(super) struct Arrival {
    frame: Rc<Frame>,
    record: Record,
    bytes: u32,
    /// The data of a rendezvous, once it has been read.
    body: Option<Message>,
    is_cancelled: bool,
}

#[derive(Default)]
pub(super) struct Inbox {
    pub(super) queue: VecDeque<Arrival>,
    /// How many of the first in the queue need no read to be begun.
    begun: usize,
    /// Running totals. `advertised` is what the peer was last told of the releases.
    pub(super) arrived: Volume,
    pub(super) delivered: Volume,
    pub(super) advertised: Volume,
    acknowledged: u64,
}

impl Inbox {
    #[inline]
    pub(super) fn owes_acks(&self) -> bool {
        self.acknowledged != self.delivered.messages
    }

    #[inline]
    pub(super) fn acks(&self) -> u16 {
        (self.delivered.messages - self.acknowledged) as u16
    }

    #[inline]
    pub(super) fn note_acks_sent(&mut self) {
        self.acknowledged = self.delivered.messages;
    }
}

impl Connection {
    /// Takes a frame. An error means that the link is lost.
    #[inline(always)]
    pub(crate) fn receive(&mut self, frame: &Rc<Frame>, link: &mut Link, core: &mut Core) -> Result<()> {
        let bytes: &[u8] = frame;
        let acks = link.framing.open(bytes)?;
        self.hear(core);
        self.acknowledge(Lane::Calls, acks[Lane::Calls].into(), link, core)?;
        self.acknowledge(Lane::Replies, acks[Lane::Replies].into(), link, core)?;
        let mut at = FRAME_HEADER_BYTES;
        while at < bytes.len() {
            let record = Record::parse(bytes, at)?;
            match record.kind.lane() {
                // Each lane gets a copy of the code, with no test of the lane in it.
                Some(Lane::Calls) => self.arrive(Lane::Calls, record, frame, core)?,
                Some(Lane::Replies) => self.arrive(Lane::Replies, record, frame, core)?,
                None => self.obey(record, &bytes[record.data()], core)?,
            }
            at = record.end();
        }
        self.advance_inboxes(link, core)
    }

    #[inline]
    fn hear(&mut self, core: &Core) {
        self.last_heard = core.now;
        if let State::Up { probes, .. } = &mut self.state {
            *probes = 0;
        }
    }

    #[inline(never)]
    fn obey(&mut self, record: Record, data: &[u8], core: &mut Core) -> Result<()> {
        match record.kind {
            Kind::Window => {
                for (outbox, released) in self.outboxes.iter_mut().zip(WindowUpdate::parse(data)?) {
                    if !outbox.released.is_within(released) || !released.is_within(outbox.acknowledged) {
                        return Err(Error::protocol("a window update releases what has not been delivered"));
                    }
                    outbox.released = released;
                }
            }
            Kind::Cancel => {
                let mut undelivered = self.inboxes[Lane::Calls].queue.iter_mut();
                match undelivered.find(|arrival| arrival.record.serial == record.serial) {
                    Some(arrival) => arrival.is_cancelled = true,
                    None => self.report_cancel(record.serial, core),
                }
            }
            Kind::Ping => self.control.pong = true,
            Kind::Pong => {}
            Kind::Finish => self.begin_close(self.options.close_timeout, core).finish_received = true,
            Kind::Abort => return Err(Farewell::parse(record.serial, data)),
            kind => return Err(Error::protocol(format_args!("a {kind:?} record has come after the setup"))),
        }
        Ok(())
    }

    fn report_cancel(&mut self, serial: u64, core: &mut Core) {
        if self.cancels_allowed > 0 && self.replies_owed > 0 {
            self.cancels_allowed -= 1;
            core.events.push_back(Event::CancelRequested { connection: self.id(), serial });
        }
    }

    #[inline(always)]
    fn arrive(&mut self, lane: Lane, record: Record, frame: &Rc<Frame>, core: &mut Core) -> Result<()> {
        let is_announced = record.has(flag::RENDEZVOUS);
        let header_len = record.header().len();
        let data_len =
            if is_announced { Extent::parse_list(&frame[record.data()])?.1 } else { record.data().len() };
        if header_len > MAX_HEADER_BYTES || data_len > self.options.max_message_bytes {
            return Err(Error::protocol(format_args!(
                "a message with {header_len} bytes of header and {data_len} of data is over the limit"
            )));
        }
        let inbox = &mut self.inboxes[lane];
        if inbox.arrived.since(inbox.advertised).fills(self.window) {
            return Err(Error::protocol("a message has overrun the receive window"));
        }
        if lane == Lane::Calls && self.closing.as_ref().is_some_and(|closing| closing.finish_received) {
            return Err(Error::protocol("a message has come after the peer's last"));
        }
        let bytes = (header_len + data_len) as u32;
        inbox.arrived = inbox.arrived.plus(bytes);
        if self.is_low(lane) {
            self.ledger.is_window_low.set(true);
        }
        let arrival = || Arrival { frame: Rc::clone(frame), record, bytes, body: None, is_cancelled: false };
        let is_next = self.inboxes[lane].queue.is_empty() && !is_announced;
        if is_next && (lane == Lane::Calls || !self.awaits_its_request(record)) {
            return self.deliver(lane, arrival(), core);
        }
        self.inboxes[lane].queue.push_back(arrival());
        Ok(())
    }

    /// A response comes with its request, whose windows may not have closed yet.
    #[inline(always)]
    fn awaits_its_request(&mut self, record: Record) -> bool {
        matches!(record.kind, Kind::Response | Kind::Cancelled | Kind::Unanswered)
            && self
                .calls
                .get(record.serial)
                .is_some_and(|call| call.is_with_link && call.awaits_response && !call.awaits_ack)
    }

    /// Delivers what is complete, and begins the reads that have their turn.
    #[inline(always)]
    pub(crate) fn advance_inboxes(&mut self, link: &mut Link, core: &mut Core) -> Result<()> {
        if self.inboxes.iter().all(|inbox| inbox.queue.is_empty()) {
            return Ok(());
        }
        self.advance_inbox(Lane::Replies, link, core)?;
        self.advance_inbox(Lane::Calls, link, core)
    }

    #[inline(never)]
    fn advance_inbox(&mut self, lane: Lane, link: &mut Link, core: &mut Core) -> Result<()> {
        while let Some(&Arrival { record, ref body, .. }) = self.inboxes[lane].queue.front()
            && (body.is_some() || !record.has(flag::RENDEZVOUS))
            && !self.awaits_its_request(record)
            && let Some(arrival) = self.inboxes[lane].queue.pop_front()
        {
            self.inboxes[lane].begun = self.inboxes[lane].begun.saturating_sub(1);
            self.deliver(lane, arrival, core)?;
        }
        while let inbox = &mut self.inboxes[lane]
            && let Some(Arrival { frame, record, .. }) = inbox.queue.get(inbox.begun)
        {
            if record.has(flag::RENDEZVOUS) {
                // Each lane may always read its oldest, so that neither can starve the other.
                if inbox.begun > 0 && self.reading.fills(READING) {
                    break;
                }
                let (extents, len) = Extent::parse_list(&frame[record.data()])?;
                let supplied = self.calls.get(record.serial).filter(|_| record.kind == Kind::Response);
                let buffers = supplied.and_then(|call| call.response_buffers.take());
                let buffers = destination(buffers, self.ledger.id, &frame[record.header()], len, core)?;
                let task = Task::Rendezvous(lane, inbox.delivered.messages + inbox.begun as u64);
                link.mover.begin(task, buffers, extents.iter().map(Extent::remote), len);
                self.reading = self.reading.plus(len as u32);
            }
            inbox.begun += 1;
        }
        Ok(())
    }

    /// Notes a step of a transfer, which shows that the peer is there, and takes a transfer that has completed.
    pub(crate) fn moved(&mut self, completed: Option<Transfer>, core: &mut Core) {
        self.hear(core);
        let Some(transfer) = completed else { return };
        match transfer.task {
            Task::Rendezvous(..) => self.shelve_read(transfer),
            Task::Read(serial) | Task::Write(serial) => {
                self.take_back(serial, transfer.message, core);
                self.settle(serial, core);
            }
        }
    }

    /// Puts the buffers of a read that has ended, whole or not, with their message.
    pub(super) fn shelve_read(&mut self, transfer: Transfer) {
        if let Task::Rendezvous(lane, ordinal) = transfer.task {
            let inbox = &mut self.inboxes[lane];
            let arrival = &mut inbox.queue[(ordinal - inbox.delivered.messages) as usize];
            self.reading = self.reading.minus(arrival.bytes - arrival.record.header().len() as u32);
            arrival.body = Some(transfer.message);
        }
    }

    /// Forgets what a lost link had not delivered. The peer sends it again.
    pub(super) fn empty_inboxes(&mut self) {
        for inbox in &mut self.inboxes {
            for Arrival { record, body, .. } in inbox.queue.drain(..) {
                if let Some(call) = self.calls.get(record.serial).filter(|_| record.kind == Kind::Response) {
                    call.response_buffers = body.or(call.response_buffers.take());
                }
            }
            (inbox.begun, inbox.arrived, inbox.acknowledged) = (0, inbox.delivered, inbox.delivered.messages);
        }
        self.reading = Volume::default();
    }

    #[inline(always)]
    fn deliver(&mut self, lane: Lane, arrival: Arrival, core: &mut Core) -> Result<()> {
        let Arrival { frame, record, bytes, mut body, is_cancelled } = arrival;
        if let Some(body) = &mut body {
            cut_to(body, bytes as usize - record.header().len());
        }
        self.inboxes[lane].delivered = self.inboxes[lane].delivered.plus(bytes);
        self.control.ack |= record.has(flag::PROMPT) || self.closing.is_some();
        if !mem::replace(&mut self.owes_lazy_ack, true) {
            core.lazy_acks.push(self.id());
        }
        core.counters().messages_received.add(1);
        core.counters().bytes_received.add(bytes.into());
        let incoming = Incoming { ledger: Rc::clone(&self.ledger), frame, record, body, bytes, lane };
        if lane == Lane::Replies {
            return self.deliver_reply(incoming, core);
        }
        let is_request = record.kind == Kind::Request;
        let replies = u64::from(is_request) + u64::from(record.has(flag::RECEIPT));
        if replies > 0 && self.replies_owed >= self.window.messages {
            return Err(Error::protocol("the peer has more unanswered requests than the window allows"));
        }
        self.replies_owed += replies;
        if !is_request {
            core.events.push_back(Event::Message(incoming));
            return Ok(());
        }
        let responder = Responder { ledger: Rc::clone(&self.ledger), serial: record.serial, answered: false };
        core.events.push_back(Event::Request(Request { incoming, responder }));
        self.cancels_allowed = (self.cancels_allowed + 1).min(2 * self.window.messages);
        if is_cancelled {
            self.report_cancel(record.serial, core);
        }
        Ok(())
    }

    #[inline(always)]
    fn deliver_reply(&mut self, mut incoming: Incoming, core: &mut Core) -> Result<()> {
        let Record { kind, serial, .. } = incoming.record;
        let call = self.calls.get(serial).filter(|call| !call.awaits_ack).and_then(|call| {
            let awaited =
                if kind == Kind::Receipt { &mut call.awaits_receipt } else { &mut call.awaits_response };
            mem::take(awaited).then_some(call)
        });
        let Some(call) = call else {
            return Err(Error::protocol(format_args!(
                "a {kind:?} names message {serial}, which awaits none"
            )));
        };
        self.replies_awaited -= 1;
        match kind {
            _ if call.is_reported => {}
            Kind::Receipt => core.events.push_back(Event::Receipt { connection: self.ledger.id, serial }),
            Kind::Response => {
                if let Some(buffers) = call.response_buffers.take() {
                    incoming.body = Some(scatter(&incoming.data(), buffers));
                }
                (call.is_reported, call.deadline) = (true, None);
                let request = call.message.take().unwrap_or_default();
                core.events.push_back(Event::Response(Response { incoming, request }));
            }
            Kind::Cancelled => self.report_failure(serial, ErrorKind::Cancelled.into(), core),
            _ => self.report_failure(serial, ErrorKind::Unanswered.into(), core),
        }
        self.settle(serial, core);
        Ok(())
    }

    /// Asks for a frame if acknowledgements have found none to ride on.
    pub(crate) fn acknowledge_now(&mut self) {
        self.owes_lazy_ack = false;
        if self.inboxes.iter().any(Inbox::owes_acks) {
            self.control.ack = true;
            self.ledger.put_on_agenda();
        }
    }
}

/// Room for `len` bytes: what the requester gave, or else what the application supplies, and then our own.
fn destination(
    given: Option<Message>,
    connection: crate::ConnectionId,
    header: &[u8],
    len: usize,
    core: &mut Core,
) -> Result<Message> {
    let buffers = given.unwrap_or_else(|| {
        let mut buffers = Message::new();
        if let Some(supplier) = &mut core.supplier {
            supplier(&mut Announcement { connection, header, data_len: len, buffers: &mut buffers });
        }
        buffers
    });
    let missing = len.saturating_sub(buffers.data_len());
    if missing == 0 {
        return Ok(buffers);
    }
    if core.options.registered_pool && core.has_windows {
        let own = || core.device.alloc(missing).ok();
        let from_pool = core.pool.take(missing).ok();
        if let Some(buffer) = from_pool.or_else(|| (missing > core.pool.largest_block()).then(own).flatten())
        {
            return Ok(buffers.with_data(buffer));
        }
    }
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(missing).map_err(|_| {
        Error::new(ErrorKind::Exhausted, format_args!("there is no memory for a message of {len} bytes"))
    })?;
    bytes.resize(missing, 0);
    Ok(buffers.with_data(bytes))
}

/// Shortens the entries to `len` bytes in all.
fn cut_to(buffers: &mut Message, mut len: usize) {
    for entry in buffers.entries_mut() {
        entry.data.truncate(len);
        len -= entry.data.len();
    }
}

/// Copies a small response into the buffers that its requester gave.
#[inline(never)]
fn scatter(mut data: &[u8], mut buffers: Message) -> Message {
    cut_to(&mut buffers, data.len());
    for place in buffers.entries_mut().iter_mut().map(|entry| Data::writable(&mut entry.data)) {
        let (part, rest) = data.split_at(place.len());
        place.copy_from_slice(part);
        data = rest;
    }
    if data.is_empty() { buffers } else { buffers.with_copy(data) }
}
