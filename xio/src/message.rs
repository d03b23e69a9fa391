//! A message to send: a header and a scatter list.

use std::cell::RefCell;
use std::fmt;
use std::mem;
use std::ops::{Deref, Range};
use std::time::{Duration, Instant};

use bareverbs::{Buffer, Device, SharedBuffer};

/// How many dropped messages a thread keeps for reuse, and how large a copy each may keep room for.
const CACHED_MESSAGES: usize = 2048;
const CACHED_BYTES: usize = 8192;

thread_local! {
    #[expect(clippy::vec_box, reason = "it is the boxes that are reused")]
    static CACHE: RefCell<Vec<Box<Body>>> = const { RefCell::new(Vec::new()) };
}

/// The bytes of one entry of a scatter list.
#[derive(Debug)]
#[non_exhaustive]
pub enum Data {
    /// Ordinary memory. In a large message it is copied to registered memory, or registered where it is.
    Bytes(Vec<u8>),
    /// The selected range of registered memory. In a large message it is not copied.
    Buffer(Buffer),
    /// As `Buffer`, for memory that many messages carry at once.
    Shared(SharedBuffer),
}

impl Data {
    /// The selected range, if it is registered.
    pub(crate) fn selection(&self) -> Option<Range<usize>> {
        let start = match self {
            Self::Bytes(_) => return None,
            Self::Buffer(buffer) => buffer.offset(),
            Self::Shared(buffer) => buffer.offset(),
        };
        Some(start..start + self.len())
    }

    /// Selects a range within an earlier [selection](Self::selection).
    pub(crate) fn select(&mut self, range: Range<usize>) {
        let selected = match self {
            Self::Bytes(_) => Ok(()),
            Self::Buffer(buffer) => buffer.select(range),
            Self::Shared(buffer) => buffer.select(range),
        };
        debug_assert!(selected.is_ok());
    }

    pub(crate) fn truncate(&mut self, len: usize) {
        match (self.selection(), self) {
            (_, Self::Bytes(bytes)) => bytes.truncate(len),
            (Some(range), data) if len < range.len() => data.select(range.start..range.start + len),
            _ => {}
        }
    }

    /// Its bytes, or none if they are shared.
    pub(crate) fn writable(&mut self) -> &mut [u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Buffer(buffer) => buffer,
            Self::Shared(_) => &mut [],
        }
    }

    /// Gives registered memory the keys of `device`, in case it was made for another.
    pub(crate) fn move_to(&mut self, device: &Device) -> bareverbs::Result<()> {
        match self {
            Self::Bytes(_) => Ok(()),
            Self::Buffer(buffer) => buffer.move_to(device),
            Self::Shared(buffer) => buffer.move_to(device),
        }
    }
}

impl Default for Data {
    fn default() -> Self {
        Self::Bytes(Vec::new())
    }
}

impl Deref for Data {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Buffer(buffer) => buffer,
            Self::Shared(buffer) => buffer,
        }
    }
}

/// One entry of a scatter list.
#[derive(Debug)]
#[non_exhaustive]
pub struct Entry {
    /// Its bytes.
    pub data: Data,
    /// A number of yours, which does not travel.
    pub tag: u64,
}

/// A header and a scatter list, owned by the connection from when it is sent until it comes back.
///
/// Anything that converts into one can be sent: `"text"`, `&[u8]`, a `Vec<u8>`, a registered buffer. A dropped
/// message is reused by the next that its thread makes, so the steady state does not allocate.
#[must_use]
pub struct Message(Option<Box<Body>>);

#[derive(Default)]
pub(crate) struct Body {
    pub(crate) header: Vec<u8>,
    pub(crate) entries: Vec<Entry>,
    /// An emptied copy, kept for its capacity.
    spare: Vec<u8>,
    tag: u64,
    pub(crate) serial: Option<u64>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) submitted_at: Option<Instant>,
    pub(crate) response_buffers: Option<Message>,
    pub(crate) wants_receipt: bool,
    pub(crate) wants_notice: bool,
    pub(crate) wants_rendezvous: bool,
}

impl Message {
    /// An empty message.
    #[inline]
    pub fn new() -> Self {
        let cached = CACHE.try_with(|cache| cache.borrow_mut().pop());
        Self(Some(cached.ok().flatten().unwrap_or_default()))
    }

    /// Sets the header, of at most [`MAX_HEADER_BYTES`](crate::MAX_HEADER_BYTES). It always travels in a send.
    #[inline]
    pub fn with_header(mut self, header: impl AsRef<[u8]>) -> Self {
        header.as_ref().clone_into(&mut self.body_mut().header);
        self
    }

    /// Appends an entry. A message has at most [`MAX_ENTRIES`](crate::MAX_ENTRIES), whose boundaries the
    /// receiver does not see.
    #[inline]
    pub fn with_data(self, data: impl Into<Data>) -> Self {
        self.with_entry(data, 0)
    }

    /// Appends an entry that has a number of yours.
    #[inline]
    pub fn with_entry(mut self, data: impl Into<Data>, tag: u64) -> Self {
        self.body_mut().entries.push(Entry { data: data.into(), tag });
        self
    }

    /// Appends a copy of `bytes`.
    #[inline]
    pub fn with_copy(mut self, bytes: impl AsRef<[u8]>) -> Self {
        let mut copy = mem::take(&mut self.body_mut().spare);
        copy.extend_from_slice(bytes.as_ref());
        self.with_data(copy)
    }

    /// Sets a number of yours, which does not travel.
    #[inline]
    pub fn with_tag(mut self, tag: u64) -> Self {
        self.body_mut().tag = tag;
        self
    }

    /// Makes a request or one-way message fail as [`TimedOut`](crate::ErrorKind::TimedOut) unless it has finished
    /// this long after it was submitted. The peer is then asked to cancel it.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.body_mut().timeout = Some(timeout);
        self
    }

    /// Asks for [`Event::Receipt`](crate::Event::Receipt) when the peer's application is given this request or
    /// one-way message.
    pub fn with_receipt(mut self) -> Self {
        self.body_mut().wants_receipt = true;
        self
    }

    /// Has this response or one-way message come back in [`Event::Sent`](crate::Event::Sent) when the peer has
    /// it. Otherwise it is dropped then, which returns its buffers to their pools.
    pub fn with_notice(mut self) -> Self {
        self.body_mut().wants_notice = true;
        self
    }

    /// Has the peer read the data, however small.
    pub fn with_rendezvous(mut self) -> Self {
        self.body_mut().wants_rendezvous = true;
        self
    }

    /// Appends a buffer for the response's data. The selected ranges are filled in order and cut to what
    /// arrived, and the context supplies more if they are too short.
    pub fn with_response_buffer(mut self, buffer: Buffer) -> Self {
        let buffers = &mut self.body_mut().response_buffers;
        *buffers = Some(buffers.take().unwrap_or_default().with_data(buffer));
        self
    }

    /// Takes back the buffers for a response that never came, as the entries of a message.
    pub fn take_response_buffers(&mut self) -> Option<Self> {
        self.body_mut().response_buffers.take()
    }

    /// The header.
    #[inline]
    pub fn header(&self) -> &[u8] {
        &self.body().header
    }

    /// The scatter list.
    #[inline]
    pub fn entries(&self) -> &[Entry] {
        &self.body().entries
    }

    /// The scatter list, to change its bytes before it is sent again.
    #[inline]
    pub fn entries_mut(&mut self) -> &mut [Entry] {
        &mut self.body_mut().entries
    }

    /// Removes every entry, first to last.
    pub fn drain(&mut self) -> impl Iterator<Item = Entry> {
        self.body_mut().entries.drain(..)
    }

    /// The length of the data, in bytes.
    #[inline]
    pub fn data_len(&self) -> usize {
        self.entries().iter().map(|entry| entry.data.len()).sum()
    }

    /// A copy of all the data.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.data_len());
        self.entries().iter().for_each(|entry| bytes.extend_from_slice(&entry.data));
        bytes
    }

    /// The number of yours.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.body().tag
    }

    /// The serial number that it was last sent with. A response has its request's.
    pub fn serial(&self) -> Option<u64> {
        self.body().serial
    }

    /// When it was last submitted, if the context takes [timestamps](crate::ContextOptions::timestamps).
    pub fn submitted_at(&self) -> Option<Instant> {
        self.body().submitted_at
    }

    #[inline]
    pub(crate) fn body(&self) -> &Body {
        self.0.as_deref().expect("only drop takes the body")
    }

    #[inline]
    pub(crate) fn body_mut(&mut self) -> &mut Body {
        self.0.as_deref_mut().expect("only drop takes the body")
    }
}

/// Copies the data of `entries` into `place`, which has its length.
#[inline(always)]
pub(crate) fn gather(entries: &[Entry], mut place: &mut [u8]) {
    for entry in entries {
        let (filled, rest) = place.split_at_mut(entry.data.len());
        filled.copy_from_slice(&entry.data);
        place = rest;
    }
}

impl Drop for Message {
    #[inline]
    fn drop(&mut self) {
        if let Some(body) = self.0.take() {
            recycle(body);
        }
    }
}

fn recycle(mut body: Box<Body>) {
    if body.header.capacity() > CACHED_BYTES || body.entries.capacity() > 2 * crate::MAX_ENTRIES {
        return;
    }
    while let Some(entry) = body.entries.pop() {
        if let Data::Bytes(mut bytes) = entry.data
            && (body.spare.capacity() + 1..=CACHED_BYTES).contains(&bytes.capacity())
        {
            bytes.clear();
            body.spare = bytes;
        }
    }
    body.header.clear();
    (body.tag, body.serial, body.timeout, body.submitted_at) = (0, None, None, None);
    (body.wants_receipt, body.wants_notice, body.wants_rendezvous) = (false, false, false);
    body.response_buffers = None;
    // While the thread is ending there is no cache, and the body is freed.
    let _ = CACHE.try_with(|cache| {
        let mut cache = cache.borrow_mut();
        if cache.len() < CACHED_MESSAGES {
            cache.push(body);
        }
    });
}

impl Default for Message {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (header, data, entries) = (self.header().len(), self.data_len(), self.entries().len());
        write!(f, "Message({header} bytes of header, {data} of data in {entries} entries)")
    }
}

macro_rules! owned_data {
    ($($type:ty => $variant:ident,)*) => {$(
        impl From<$type> for Data {
            #[inline]
            fn from(data: $type) -> Self {
                Self::$variant(data.into())
            }
        }

        impl From<$type> for Message {
            #[inline]
            fn from(data: $type) -> Self {
                Self::new().with_data(data)
            }
        }
    )*};
}
owned_data! {
    Vec<u8> => Bytes,
    String => Bytes,
    Buffer => Buffer,
    SharedBuffer => Shared,
}

impl<T: AsRef<[u8]> + ?Sized> From<&T> for Message {
    #[inline]
    fn from(bytes: &T) -> Self {
        Self::new().with_copy(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_message_remembers_nothing() {
        let first = Message::from("secret").with_header("h").with_tag(7).with_receipt().with_notice();
        let place = first.entries()[0].data.as_ptr();
        drop(first.with_timeout(Duration::ZERO).with_rendezvous());
        let second = Message::from("new");
        assert_eq!(second.entries()[0].data.as_ptr(), place, "the copy's room is reused");
        assert_eq!((second.header(), second.to_vec(), second.tag()), (&b""[..], b"new".to_vec(), 0));
        let Body { wants_receipt, wants_notice, wants_rendezvous, timeout, .. } = *second.body();
        assert_eq!((wants_receipt, wants_notice, wants_rendezvous, timeout), (false, false, false, None));
    }
}
