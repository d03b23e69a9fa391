//! Taking messages from the application, and giving each back exactly once.

use std::mem;
use std::time::Instant;

use bareverbs::RemoteBuffer;

use super::Connection;
use super::calls::{Call, CallKind};
use super::outbox::Outgoing;
use crate::context::Core;
use crate::error::check_range;
use crate::link::{Link, Loan, Task};
use crate::options::after;
use crate::wire::{Kind, Lane};
use crate::{
    Data, Error, ErrorKind, Event, MAX_ENTRIES, MAX_HEADER_BYTES, MAX_MESSAGE_BYTES, Message, Result,
    SendError,
};

/// A message's length with its header, if it is within the limits.
#[inline(always)]
fn measure(message: &Message, max_data_bytes: usize) -> Result<u32> {
    let (header, entries, data) = (message.header().len(), message.entries().len(), message.data_len());
    if header <= MAX_HEADER_BYTES && entries <= MAX_ENTRIES && data <= max_data_bytes {
        return Ok((header + data) as u32);
    }
    Err(too_large(message, max_data_bytes))
}

#[cold]
pub(super) fn too_large(message: &Message, max_data_bytes: usize) -> Error {
    let (what, given, limit) = match (message.header().len(), message.entries().len()) {
        (header, _) if header > MAX_HEADER_BYTES => ("bytes of header", header, MAX_HEADER_BYTES),
        (_, entries) if entries > MAX_ENTRIES => ("entries", entries, MAX_ENTRIES),
        _ => ("bytes of data", message.data_len(), max_data_bytes),
    };
    Error::new(ErrorKind::TooLarge, format_args!("the message has {given} {what}, but the limit is {limit}"))
}

impl Connection {
    /// Queues a request or a one-way message. With a `link` it may go at once.
    #[inline(always)]
    pub(crate) fn submit(
        &mut self,
        kind: Kind,
        mut message: Message,
        link: Option<&mut Link>,
        core: &mut Core,
    ) -> Result<u64, SendError> {
        let (is_request, wants_receipt) = (kind == Kind::Request, message.body().wants_receipt);
        let bytes =
            match measure(&message, self.peer_max_message_bytes).and_then(|bytes| self.admit(bytes, core)) {
                Ok(bytes) => bytes,
                Err(error) => return Err(SendError::new(error, message)),
            };
        let (serial, replies) = (self.calls.next_serial(), u8::from(is_request) + u8::from(wants_receipt));
        let next = Outgoing { serial, kind, bytes, replies, message: None, loan: None };
        message.body_mut().submitted_at = core.timestamp();
        let is_sent = link.is_some_and(|link| self.send_ahead(Lane::Calls, &next, &message, link));
        let kind = if is_request { CallKind::Request } else { CallKind::OneWay };
        self.add_call(serial, kind, bytes, message, core);
        self.queue(Lane::Calls, next, is_sent, core);
        Ok(serial)
    }

    /// Begins a direct read or write.
    pub(crate) fn submit_direct(
        &mut self,
        task: fn(u64) -> Task,
        mut message: Message,
        remotes: &[RemoteBuffer],
        link: &mut Link,
        core: &mut Core,
    ) -> Result<u64, SendError> {
        let len = message.data_len();
        let mut check = || {
            let room = remotes.iter().fold(0, |room: u64, remote| room.saturating_add(remote.len()));
            check_range("the number of remote buffers", remotes.len(), 1..=MAX_ENTRIES)?;
            check_range("the length of the data, for these remote buffers,", len as u64, 1..=room)?;
            let is_shared = |entry: &crate::Entry| matches!(entry.data, Data::Shared(_));
            if task(0) == Task::Read(0) && message.entries().iter().any(is_shared) {
                return Err(Error::invalid("a read cannot fill a shared buffer"));
            }
            self.admit(measure(&message, MAX_MESSAGE_BYTES)?, core)
        };
        let bytes = match check() {
            Ok(bytes) => bytes,
            Err(error) => return Err(SendError::new(error, message)),
        };
        let serial = self.calls.next_serial();
        message.body_mut().submitted_at = core.timestamp();
        self.add_call(serial, CallKind::Direct, bytes, message, core);
        if let Some(message) = self.calls.get(serial).and_then(|call| call.message.take()) {
            link.mover.begin(task(serial), message, remotes.iter().copied(), len);
        }
        Ok(serial)
    }

    #[inline(always)]
    fn admit(&mut self, bytes: u32, core: &Core) -> Result<u32> {
        if self.closing.is_some() {
            return Err(ErrorKind::Closed.into());
        }
        let with_it = self.calls.unfinished().plus(bytes);
        let is_alone = with_it.messages == 1;
        if with_it.messages > self.options.send_messages.into()
            || with_it.bytes > self.options.send_bytes && !is_alone
        {
            self.calls.is_awaited = true;
            core.counters().sends_refused.add(1);
            return Err(ErrorKind::Full.into());
        }
        Ok(bytes)
    }

    #[inline(always)]
    fn add_call(&mut self, serial: u64, kind: CallKind, bytes: u32, mut message: Message, core: &mut Core) {
        let body = message.body_mut();
        body.serial = Some(serial);
        let deadline = body.timeout.map(|timeout| after(Instant::now(), timeout));
        if let Some(deadline) = deadline {
            self.calls.next_deadline =
                Some(self.calls.next_deadline.map_or(deadline, |next| next.min(deadline)));
            core.schedule(deadline);
        }
        let (is_request, is_direct) = (kind == CallKind::Request, kind == CallKind::Direct);
        self.calls.insert(Call {
            serial,
            kind,
            bytes,
            response_buffers: body.response_buffers.take_if(|_| is_request),
            deadline,
            is_with_link: is_direct,
            awaits_ack: !is_direct,
            awaits_receipt: !is_direct && body.wants_receipt,
            awaits_response: is_request,
            wants_cancel: false,
            is_reported: false,
            message: Some(message),
        });
    }

    /// Queues a response. There is always room, since the peer's window bounds its unanswered requests.
    #[inline(always)]
    pub(crate) fn submit_response(
        &mut self,
        serial: u64,
        mut message: Message,
        link: Option<&mut Link>,
        core: &Core,
    ) -> Result<(), SendError> {
        let bytes = match measure(&message, self.peer_max_message_bytes) {
            Ok(bytes) => bytes,
            Err(error) => return Err(SendError::new(error, message)),
        };
        let body = message.body_mut();
        (body.serial, body.submitted_at) = (Some(serial), core.timestamp());
        let next = Outgoing { serial, kind: Kind::Response, bytes, replies: 0, message: None, loan: None };
        let is_sent = link.is_some_and(|link| self.send_ahead(Lane::Replies, &next, &message, link));
        self.queue(Lane::Replies, Outgoing { message: Some(message), ..next }, is_sent, core);
        Ok(())
    }

    /// Queues a reply that has no message.
    pub(crate) fn submit_reply(&mut self, kind: Kind, serial: u64) {
        self.outboxes[Lane::Replies].push(Outgoing {
            serial,
            kind,
            bytes: 0,
            replies: 0,
            message: None,
            loan: None,
        });
    }

    /// Returns whether there was anything to cancel.
    pub(crate) fn cancel(&mut self, serial: u64, core: &mut Core) -> bool {
        if self.outboxes[Lane::Calls].withdraw(serial) {
            self.drop_call(serial, ErrorKind::Cancelled.into(), core);
            return true;
        }
        let Some(call) = self.calls.get(serial).filter(|call| call.awaits_response) else { return false };
        if !mem::replace(&mut call.wants_cancel, true) {
            self.control.cancels.push_back(serial);
        }
        !call.is_reported
    }

    /// Fails the calls whose deadlines have passed.
    pub(super) fn expire(&mut self, core: &mut Core) {
        let now = core.now;
        if self.calls.next_deadline.is_none_or(|deadline| deadline > now) {
            return;
        }
        for serial in self.calls.serials(|call| call.deadline.is_some_and(|deadline| deadline <= now)) {
            self.report_failure(serial, ErrorKind::TimedOut.into(), core);
            self.cancel(serial, core);
            self.ledger.put_on_agenda();
        }
        self.calls.next_deadline = self.calls.iter().filter_map(|call| call.deadline).min();
    }

    /// Tells the application that a call has failed, unless it has had its outcome.
    pub(super) fn report_failure(&mut self, serial: u64, error: Error, core: &mut Core) {
        let Some(call) = self.calls.get(serial) else { return };
        call.deadline = None;
        if !mem::replace(&mut call.is_reported, true) {
            let message = call.take_message();
            core.fail(self.ledger.id, serial, false, SendError { error, message });
        }
    }

    /// Fails a call of which the peer will say nothing more.
    pub(super) fn drop_call(&mut self, serial: u64, error: Error, core: &mut Core) {
        self.report_failure(serial, error, core);
        self.forget(serial, core);
    }

    #[inline(always)]
    fn forget(&mut self, serial: u64, core: &mut Core) -> Option<Call> {
        if mem::take(&mut self.calls.is_awaited) && self.closing.is_none() {
            core.events.push_back(Event::Writable(self.id()));
        }
        self.calls.remove(serial)
    }

    /// Ends a call if nothing more is to come of it.
    #[inline(always)]
    pub(super) fn settle(&mut self, serial: u64, core: &mut Core) {
        if !self.calls.get(serial).is_some_and(|call| call.is_finished()) {
            return;
        }
        if let Some(Call { kind, message: Some(message), .. }) = self.forget(serial, core) {
            match kind {
                CallKind::Direct => {
                    core.events.push_back(Event::Transferred { connection: self.id(), message })
                }
                _ => core.sent(self.id(), message),
            }
        }
    }

    /// Takes a call's message back from the link.
    pub(super) fn take_back(&mut self, serial: u64, message: Message, core: &mut Core) {
        let Some(call) = self.calls.get(serial) else { return };
        (call.is_with_link, call.message) = (false, Some(message));
        if call.is_reported {
            let connection = self.ledger.id;
            core.events.extend(call.take_message().map(|message| Event::Sent { connection, message }));
        }
    }

    /// Takes back a message that the peer can no longer read.
    pub(crate) fn end_loan(&mut self, loan: Loan, core: &mut Core) {
        // A loan that ends with its link may not have been acknowledged.
        let unacknowledged = self.outboxes[loan.lane].with_loan(loan.key);
        match (loan.lane, unacknowledged) {
            (Lane::Calls, _) => {
                self.take_back(loan.serial, loan.message, core);
                self.settle(loan.serial, core);
            }
            (Lane::Replies, Some(outgoing)) => outgoing.message = Some(loan.message),
            (Lane::Replies, None) => core.sent(self.ledger.id, loan.message),
        }
    }
}

impl Call {
    /// The message as it was submitted, if it is here.
    fn take_message(&mut self) -> Option<Message> {
        let mut message = self.message.take()?;
        if let Some(buffers) = self.response_buffers.take() {
            message.body_mut().response_buffers = Some(buffers);
        }
        Some(message)
    }
}
