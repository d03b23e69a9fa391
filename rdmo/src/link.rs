//! Messages under credits on one reliable connection, the same at both ends.
//!
//! Every send's immediate is the number of messages that its sender has consumed, so credits ride on traffic.
//! A send with no data carries only that. It needs no credit, and neither does the goodbye: the receiver
//! keeps spare receives for them. No send therefore ever waits for a receive, which on the target's
//! connection would hold up the worker's writes.

use std::collections::VecDeque;

use bareverbs::{
    Access, Buffer, Completion, CqHandle, Device, QpOptions, QueuePair, RemoteBuffer, Request, Source,
};

use crate::error::error;
use crate::wire::frame::{self, Entry, HEADER_BYTES, Kind, MESSAGE_BYTES};
use crate::{Error, Result};

/// How many messages the worker may have outstanding towards a peer. Each holds many answers.
pub(crate) const REPLY_WINDOW: u32 = 8;
/// Credits go by themselves each time this fraction of the window has been consumed, so at most this many
/// such sends are ever unread.
const CREDIT_STEPS: u32 = 4;
const SPARE_RECEIVES: u32 = CREDIT_STEPS + 1;
/// What fits a WQE of four blocks, behind a remote address.
const INLINE_BYTES: u32 = 220;
/// Less than any send depth in use, so that a queue that is nearly full always has a completion coming.
const SIGNAL_INTERVAL: u32 = 16;

/// The ids of requests on the send queue.
pub(crate) mod id {
    pub(crate) const MESSAGE: u64 = 0;
    pub(crate) const GOODBYE: u64 = 1;
    pub(crate) const WRITE: u64 = 2;
    pub(crate) const READ: u64 = 3;
}

/// The sizes of one end.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) send_depth: u32,
    pub(crate) send_buffers: u32,
    pub(crate) receive_window: u32,
    /// What the peer may do to the domain's exposed memory.
    pub(crate) access: Access,
}

impl Shape {
    pub(crate) fn completions(&self) -> u32 {
        self.send_depth + self.receives()
    }

    fn receives(&self) -> u32 {
        self.receive_window + SPARE_RECEIVES
    }
}

/// Cuts one registration into `count` buffers of `len` bytes.
pub(crate) fn buffers(device: &Device, count: usize, len: usize) -> Result<Vec<Buffer>> {
    // Small messages use only a buffer's start, and starts that lie a power of two apart share one cache set.
    let stride = len + 128;
    let mut rest = device.alloc(count * stride)?;
    let cut = |index| {
        let mut buffer = rest.split_off(index * stride)?;
        buffer.split_off(len)?;
        Ok(buffer)
    };
    (0..count).rev().map(cut).collect()
}

struct Message {
    buffer: Buffer,
    len: usize,
}

pub(crate) struct Link {
    pub(crate) qp: QueuePair,
    idle: Vec<Buffer>,
    /// The message being filled. It has its credit already.
    open: Option<Message>,
    unsignalled: u32,
    send_window: u32,
    sent: u32,
    peer_consumed: u32,

    inbox: VecDeque<Message>,
    /// Where the next entry of the oldest message begins.
    read_offset: usize,
    receive_window: u32,
    consumed: u32,
    reported: u32,
    is_deaf: bool,

    /// How it has ended, which is `Ok` for a goodbye with no complaint. The inbox can still be read.
    end: Option<Result<()>>,
    goodbye_in_flight: bool,
    /// How often [`probe`](Self::probe) has been called since the last completion.
    silence: u32,
}

impl Link {
    /// Creates the queue pair and posts its receives. Nothing can be sent until the window has been opened.
    pub(crate) fn new(device: &Device, cq: &CqHandle, shape: &Shape, tag: u64) -> Result<Self> {
        let options = QpOptions::new()
            .send_depth(shape.send_depth)
            .receive_depth(shape.receives())
            .inline_bytes(INLINE_BYTES)
            .access(shape.access)
            .tag(tag);
        let mut qp = device.queue_pair(cq, &options)?;
        let mut idle = buffers(device, (shape.send_buffers + shape.receives()) as usize, MESSAGE_BYTES)?;
        for buffer in idle.drain(shape.send_buffers as usize..).rev() {
            qp.post_receive(id::MESSAGE, buffer).map_err(bareverbs::Error::from)?;
        }
        Ok(Self {
            qp,
            idle,
            open: None,
            unsignalled: 0,
            send_window: 0,
            sent: 0,
            peer_consumed: 0,
            inbox: VecDeque::with_capacity(shape.receive_window as usize),
            read_offset: 0,
            receive_window: shape.receive_window,
            consumed: 0,
            reported: 0,
            is_deaf: false,
            end: None,
            goodbye_in_flight: false,
            silence: 0,
        })
    }

    pub(crate) fn open_window(&mut self, messages: u32) {
        self.send_window = messages;
    }

    /// Makes sure that [`entry`](Self::entry) can add a body of `len` bytes, if that needs no wait.
    #[inline(always)]
    pub(crate) fn make_room(&mut self, len: usize) -> bool {
        match &self.open {
            Some(open) if open.len + HEADER_BYTES + len <= MESSAGE_BYTES => return true,
            Some(_) => self.transmit(),
            None => {}
        }
        let has_credit = self.sent.wrapping_sub(self.peer_consumed) < self.send_window;
        if self.open.is_some() || !has_credit || self.end.is_some() || !self.can_post() {
            return false;
        }
        self.open = self.idle.pop().map(|buffer| Message { buffer, len: 0 });
        self.open.is_some()
    }

    /// The longest body that fits the open message.
    pub(crate) fn room(&self) -> usize {
        self.open.as_ref().map_or(0, |open| (MESSAGE_BYTES - open.len).saturating_sub(HEADER_BYTES))
    }

    /// Adds an entry to the open message, and returns its body to be filled.
    ///
    /// # Panics
    /// Unless room has been made.
    #[inline(always)]
    pub(crate) fn entry(&mut self, kind: Kind, len: usize) -> &mut [u8] {
        let open = self.open.as_mut().expect("room has been made");
        let entry = &mut open.buffer[open.len..][..HEADER_BYTES + len];
        open.len += entry.len();
        let (header, body) = entry.split_at_mut(HEADER_BYTES);
        header.copy_from_slice(&frame::header(kind, len));
        body
    }

    /// Adds all of `entries` to one message, or none if that needs a wait.
    pub(crate) fn put(&mut self, entries: &[(Kind, &[u8])]) -> bool {
        let size: usize = entries.iter().map(|(_, body)| HEADER_BYTES + body.len()).sum();
        let fits = self.make_room(size - HEADER_BYTES);
        if fits {
            entries.iter().for_each(|&(kind, body)| self.entry(kind, body.len()).copy_from_slice(body));
        }
        fits
    }

    /// Sends the open message, or else the credits that are due. A full send queue leaves it for the next call.
    #[inline(always)]
    pub(crate) fn transmit(&mut self) {
        if !self.has_unsent() || !self.can_post() {
            return;
        }
        self.reported = self.consumed;
        match self.open.take() {
            Some(Message { mut buffer, len }) if len > self.qp.inline_bytes() => {
                self.sent = self.sent.wrapping_add(1);
                buffer.select(..len).expect("the message is within its buffer");
                self.post(Request::send_with_immediate(buffer, self.consumed), true);
            }
            Some(Message { buffer, len }) => {
                self.sent = self.sent.wrapping_add(u32::from(len > 0));
                self.post(Request::send_with_immediate(&buffer[..len], self.consumed), false);
                self.idle.push(buffer);
            }
            None => self.post(Request::send_with_immediate((), self.consumed), false),
        }
    }

    /// Whether [`transmit`](Self::transmit) has something to send.
    #[inline(always)]
    pub(crate) fn has_unsent(&self) -> bool {
        self.open.as_ref().is_some_and(|open| open.len > 0)
            || self.consumed.wrapping_sub(self.reported) >= self.receive_window.div_ceil(CREDIT_STEPS)
                && self.end.is_none()
    }

    /// Whether the send queue takes a request. Its last place is kept for the goodbye.
    #[inline(always)]
    pub(crate) fn can_post(&self) -> bool {
        self.qp.send_room() > 1
    }

    /// Posts a request for which there is room. One that has a buffer to give back is to be signalled.
    #[inline(always)]
    pub(crate) fn post<P: Source>(&mut self, request: Request<P>, signalled: bool) {
        let signalled = signalled || self.unsignalled + 1 == SIGNAL_INTERVAL;
        self.unsignalled = if signalled { 0 } else { self.unsignalled + 1 };
        if let Err(refusal) = self.qp.post(request.signalled(signalled)) {
            self.fail(bareverbs::Error::from(refusal).into());
        }
    }

    /// Takes in a completion of its queue pair. Returns it if it is a write's or a read's that has succeeded.
    #[inline(always)]
    pub(crate) fn complete(&mut self, mut done: Completion) -> Option<Completion> {
        self.silence = 0;
        if let Err(cause) = done.check() {
            self.lose(&cause);
        } else if done.is_receive() {
            let (len, peer_consumed) = (done.received_len(), done.immediate());
            self.receive(Message { buffer: done.take_buffer()?, len }, peer_consumed);
        } else if done.id() == id::MESSAGE {
            let mut buffer = done.take_buffer()?;
            buffer.select_all();
            self.idle.push(buffer);
        } else if done.id() == id::GOODBYE {
            self.goodbye_in_flight = false;
        } else {
            return Some(done);
        }
        None
    }

    #[inline(always)]
    fn receive(&mut self, message: Message, peer_consumed: Option<u32>) {
        let outstanding = self.sent.wrapping_sub(self.peer_consumed);
        match peer_consumed.filter(|count| count.wrapping_sub(self.peer_consumed) <= outstanding) {
            Some(count) if message.len <= MESSAGE_BYTES => self.peer_consumed = count,
            _ => return self.abort(error!(Protocol, "the peer has sent a message with impossible credits")),
        }
        if message.len == 0 || self.is_deaf {
            self.repost(message.buffer);
        } else if message.buffer[0] == Kind::Goodbye.code() {
            self.hear_goodbye(&message.buffer[..message.len]);
        } else if self.inbox.len() < self.receive_window as usize {
            self.inbox.push_back(message);
        } else {
            self.abort(error!(
                Protocol,
                "the peer has overrun its window of {} messages", self.receive_window
            ));
        }
    }

    #[inline(always)]
    fn repost(&mut self, buffer: Buffer) {
        if let Err(refusal) = self.qp.post_receive(id::MESSAGE, buffer) {
            self.fail(bareverbs::Error::from(refusal).into());
        }
    }

    /// The oldest entry that has not been [consumed](Self::consume).
    #[inline(always)]
    pub(crate) fn peek(&self) -> Option<Result<Entry<'_>>> {
        self.inbox.front().map(|message| Entry::first(&message.buffer[self.read_offset..message.len]))
    }

    /// Is done with the oldest entry, of `size` bytes. Returns whether that was the last of its message.
    #[inline(always)]
    pub(crate) fn consume(&mut self, size: usize) -> bool {
        self.read_offset += size;
        let Some(message) = self.inbox.pop_front_if(|message| message.len == self.read_offset) else {
            return false;
        };
        self.read_offset = 0;
        self.consumed = self.consumed.wrapping_add(1);
        if self.end.is_none() {
            self.repost(message.buffer);
        }
        true
    }

    pub(crate) fn unread_messages(&self) -> usize {
        self.inbox.len()
    }

    /// Ignores what arrives from now on.
    pub(crate) fn stop_receiving(&mut self) {
        self.is_deaf = true;
    }

    /// Asks for a sign of life from the peer's device, which costs its process nothing, unless there has been
    /// one since the last call. Returns for how many calls there has been none.
    pub(crate) fn probe(&mut self) -> u32 {
        if self.silence == 1 && self.end.is_none() && self.can_post() {
            self.post(Request::write((), RemoteBuffer::new(0, 0, 0)), true);
        }
        self.silence += 1;
        self.silence - 1
    }

    #[inline(always)]
    pub(crate) fn end(&self) -> Option<&Result<()>> {
        self.end.as_ref()
    }

    /// Whether it has ended, and dropping it would cut nothing off.
    pub(crate) fn is_finished(&self) -> bool {
        self.end.is_some() && !self.goodbye_in_flight
    }

    /// Ends it from this side: sends the open message and a goodbye, and discards the inbox.
    pub(crate) fn close(&mut self, outcome: Result<()>) {
        if self.end.is_none() {
            self.transmit();
            let status = outcome.as_ref().err().map_or(0, |error| error.kind().code());
            let goodbye = [&frame::header(Kind::Goodbye, 1)[..], &[status]].concat();
            let request = Request::send_with_immediate(&goodbye[..], self.reported).id(id::GOODBYE);
            self.goodbye_in_flight = self.qp.post(request).is_ok();
            self.end = Some(outcome);
        }
        self.stop_receiving();
        self.inbox.clear();
        (self.open, self.read_offset) = (None, 0);
    }

    /// Ends it for the peer's fault. The inbox stays, since its first request may be under way.
    #[cold]
    fn abort(&mut self, cause: Error) {
        let kept = (std::mem::take(&mut self.inbox), self.read_offset);
        self.close(Err(cause));
        (self.inbox, self.read_offset) = kept;
    }

    /// Ends it because nothing gets through any more.
    #[cold]
    pub(crate) fn fail(&mut self, cause: Error) {
        self.end.get_or_insert(Err(cause));
        (self.open, self.goodbye_in_flight) = (None, false);
    }

    #[cold]
    fn lose(&mut self, cause: &bareverbs::Error) {
        self.fail(error!(Disconnected, "the connection has failed: {cause}"));
    }

    #[cold]
    fn hear_goodbye(&mut self, message: &[u8]) {
        let status = message.get(HEADER_BYTES).map_or(u32::MAX, |&status| status.into());
        let outcome = frame::status(status).map_or(Ok(()), |kind| {
            Err(Error::new(kind, format_args!("it has closed the connection: {kind}")))
        });
        self.end.get_or_insert(outcome);
        (self.open, self.is_deaf) = (None, true);
    }
}
