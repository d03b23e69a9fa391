//! Messages that have arrived. Dropping one gives its place in the window back to the sender.

use std::borrow::Cow;
use std::fmt;
use std::ops::Deref;
use std::rc::Rc;
use std::time::Instant;

use bareverbs::Buffer;

use crate::connection::Ledger;
use crate::link::Frame;
use crate::wire::{Lane, Record};
use crate::{ConnectionId, Message};

/// A message from the peer. It counts against the receive window until it is dropped.
///
/// A small one is read in place, in the buffer that the device wrote, and its data is aligned to 8 bytes.
pub struct Incoming {
    pub(crate) ledger: Rc<Ledger>,
    pub(crate) frame: Rc<Frame>,
    pub(crate) record: Record,
    /// The data, unless it is in the frame.
    pub(crate) body: Option<Message>,
    pub(crate) bytes: u32,
    pub(crate) lane: Lane,
}

impl Incoming {
    /// The connection on which it came.
    #[inline]
    pub fn connection(&self) -> ConnectionId {
        self.ledger.id
    }

    /// The serial number that its sender gave it. A response has its request's.
    #[inline]
    pub fn serial(&self) -> u64 {
        self.record.serial
    }

    /// The header.
    #[inline]
    pub fn header(&self) -> &[u8] {
        &self.frame[self.record.header()]
    }

    /// The data. It is copied only if it arrived in several supplied buffers; see [`chunks`](Self::chunks).
    #[inline]
    pub fn data(&self) -> Cow<'_, [u8]> {
        match &self.body {
            None => Cow::Borrowed(&self.frame[self.record.data()]),
            Some(body) if body.entries().len() == 1 => Cow::Borrowed(&body.entries()[0].data),
            Some(body) => Cow::Owned(body.to_vec()),
        }
    }

    /// The data, in the pieces in which it lies.
    pub fn chunks(&self) -> impl Iterator<Item = &[u8]> {
        let in_place = self.body.is_none().then(|| &self.frame[self.record.data()]);
        in_place.into_iter().chain(self.body.iter().flat_map(Message::entries).map(|entry| &*entry.data))
    }

    /// The length of the data, in bytes.
    #[inline]
    pub fn data_len(&self) -> usize {
        self.bytes as usize - self.record.header().len()
    }

    /// When it began to arrive, if the context takes [timestamps](crate::ContextOptions::timestamps).
    pub fn received_at(&self) -> Option<Instant> {
        self.frame.received_at
    }

    /// Its header and data as a message, which can be kept, sent, or moved to another thread. A large message's
    /// buffers move, and a small one is copied.
    #[inline]
    pub fn into_message(mut self) -> Message {
        self.take_message()
    }

    /// Leaves only its place in the window, which is all that may be used afterwards.
    #[inline]
    pub(crate) fn take_message(&mut self) -> Message {
        let message = self.body.take().unwrap_or_else(|| Message::from(&self.frame[self.record.data()]));
        if self.record.header().is_empty() { message } else { message.with_header(self.header()) }
    }
}

impl Drop for Incoming {
    #[inline]
    fn drop(&mut self) {
        self.ledger.release(self.lane, self.bytes);
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (serial, header, data) = (self.serial(), self.header().len(), self.data_len());
        write!(f, "Incoming(#{serial}, {header} bytes of header, {data} of data)")
    }
}

/// The right and duty to [answer](crate::Context::respond) one request. If it is dropped, the request fails as
/// [`Unanswered`](crate::ErrorKind::Unanswered).
pub struct Responder {
    pub(crate) ledger: Rc<Ledger>,
    pub(crate) serial: u64,
    pub(crate) answered: bool,
}

impl Responder {
    /// The connection on which the request came.
    pub fn connection(&self) -> ConnectionId {
        self.ledger.id
    }

    /// The request's serial number.
    pub fn serial(&self) -> u64 {
        self.serial
    }
}

impl Drop for Responder {
    #[inline]
    fn drop(&mut self) {
        if !self.answered {
            self.ledger.abandon(self.serial);
        }
    }
}

impl fmt::Debug for Responder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Responder(#{})", self.serial)
    }
}

/// A request from the peer, to be [answered](crate::Context::respond) at any time and in any order.
#[derive(Debug)]
pub struct Request {
    pub(crate) incoming: Incoming,
    pub(crate) responder: Responder,
}

impl Request {
    /// Parts the message from the duty to answer it, so that either can end first.
    #[inline]
    pub fn split(self) -> (Incoming, Responder) {
        (self.incoming, self.responder)
    }

    /// The duty to answer it, and its contents as a [message](Incoming::into_message).
    #[inline]
    pub fn into_message(self) -> (Responder, Message) {
        (self.responder, self.incoming.into_message())
    }
}

impl Deref for Request {
    type Target = Incoming;

    #[inline]
    fn deref(&self) -> &Incoming {
        &self.incoming
    }
}

impl From<Request> for Responder {
    #[inline]
    fn from(request: Request) -> Self {
        request.responder
    }
}

/// The peer's response, together with the request that it answers.
#[derive(Debug)]
pub struct Response {
    pub(crate) incoming: Incoming,
    pub(crate) request: Message,
}

impl Response {
    /// The request, as it was sent.
    #[inline]
    pub fn request(&self) -> &Message {
        &self.request
    }

    /// The response, and the request, which can be sent again.
    #[inline]
    pub fn split(self) -> (Incoming, Message) {
        (self.incoming, self.request)
    }
}

impl Deref for Response {
    type Target = Incoming;

    #[inline]
    fn deref(&self) -> &Incoming {
        &self.incoming
    }
}

/// A large message whose data is about to be read, for which the application may
/// [supply](crate::Context::supply_buffers) buffers.
#[derive(Debug)]
pub struct Announcement<'a> {
    pub(crate) connection: ConnectionId,
    pub(crate) header: &'a [u8],
    pub(crate) data_len: usize,
    pub(crate) buffers: &'a mut Message,
}

impl Announcement<'_> {
    /// The connection on which it comes.
    pub fn connection(&self) -> ConnectionId {
        self.connection
    }

    /// Its header.
    pub fn header(&self) -> &[u8] {
        self.header
    }

    /// The length of its data, in bytes.
    pub fn data_len(&self) -> usize {
        self.data_len
    }

    /// Appends a buffer, with a number of yours. The selected ranges are filled in order and cut to what
    /// arrived, and the context supplies more if they are too short. [`Incoming::into_message`] gives them back.
    pub fn supply(&mut self, buffer: Buffer, tag: u64) {
        self.buffers.body_mut().entries.push(crate::Entry { data: buffer.into(), tag });
    }
}
