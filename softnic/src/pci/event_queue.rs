//! Event queues, and the interrupts that announce their entries.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;

use bareverbs_mlx5::devx::layout::eq;
use bareverbs_mlx5::devx::{Mailbox, Status};

use super::config::VECTORS;
use super::memory::GuestMemory;
use crate::engine::{Event, QpEvent};
use crate::firmware::{Outcome, require};

const ENTRY_BYTES: usize = 64;
const COUNTER_MASK: u32 = 0xff_ffff;
/// Events wait for room in a full ring up to this many. A guest that is so far behind is not reading.
const MAX_BACKLOG: usize = 1 << 16;

bareverbs_uverbs::abi_numbers! {
    /// `MLX5_EVENT_TYPE_*`
    kind: u8 {
        COMPLETION = 0x00, COMMUNICATION_ESTABLISHED = 0x02, CQ_ERROR = 0x04, QP_FATAL = 0x05, COMMANDS_DONE = 0x0a,
        INVALID_REQUEST = 0x10, ACCESS_ERROR = 0x11, LAST_WQE = 0x13, SRQ_LIMIT = 0x14, DCT_DRAINED = 0x1c,
    }
}

/// One entry of an event queue, less its owner bit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Entry([u8; ENTRY_BYTES]);

impl Entry {
    fn new(kind: u8, words: &[(usize, u32)]) -> Self {
        let mut entry = [0; ENTRY_BYTES];
        entry[1] = kind;
        for &(offset, word) in words {
            entry[offset..][..4].copy_from_slice(&word.to_be_bytes());
        }
        Self(entry)
    }

    /// An event of a queue, whose number has the same place for every kind of queue.
    fn about(kind: u8, number: u32) -> Self {
        Self::new(kind, &[(56, number)])
    }

    pub(super) fn dct_drained(number: u32) -> Self {
        Self::about(kind::DCT_DRAINED, number)
    }

    /// `slots` has a bit for each slot of the command queue.
    pub(super) fn commands_done(slots: u32) -> Self {
        Self::new(kind::COMMANDS_DONE, &[(32, slots)])
    }

    fn kind(&self) -> u8 {
        self.0[1]
    }
}

impl From<Event> for Entry {
    fn from(event: Event) -> Self {
        const OVERRUN: u32 = 1;
        match event {
            Event::Completion(cq) => Self::about(kind::COMPLETION, cq),
            Event::CqError(cq) => Self::new(kind::CQ_ERROR, &[(32, cq), (40, OVERRUN)]),
            Event::SrqLimit(srq) => Self::about(kind::SRQ_LIMIT, srq),
            Event::Qp(qp, QpEvent::CommunicationEstablished) => {
                Self::about(kind::COMMUNICATION_ESTABLISHED, qp)
            }
            Event::Qp(qp, QpEvent::LastWqeReached) => Self::about(kind::LAST_WQE, qp),
            Event::Qp(qp, QpEvent::Fatal) => Self::about(kind::QP_FATAL, qp),
            Event::Qp(qp, QpEvent::InvalidRequest) => Self::about(kind::INVALID_REQUEST, qp),
            Event::Qp(qp, QpEvent::AccessError) => Self::about(kind::ACCESS_ERROR, qp),
        }
    }
}

/// The descriptors through which QEMU raises MSI-X interrupts.
#[derive(Default)]
pub(super) struct Vectors([Option<File>; VECTORS]);

impl Vectors {
    /// Vectors for which no descriptor is given are turned off.
    pub(super) fn connect(&mut self, first: usize, count: usize, files: Vec<File>) {
        let mut files = files.into_iter();
        self.0.iter_mut().skip(first).take(count).for_each(|vector| *vector = files.next());
    }

    fn raise(&self, vector: usize) {
        if let Some(mut file) = self.0[vector].as_ref() {
            // An eventfd refuses only when it is full, and then an interrupt is pending anyway.
            let _ = file.write(&1u64.to_ne_bytes());
        }
    }
}

pub(super) struct EventQueue {
    pub(super) uar: u32,
    vector: usize,
    /// A bit for each kind of asynchronous event that it takes.
    subscriptions: u64,
    pages: Vec<u64>,
    log_page_bytes: u32,
    log_entries: u32,
    produced: u32,
    consumed: u32,
    armed: bool,
    backlog: VecDeque<Entry>,
}

impl EventQueue {
    pub(super) fn new(create: &Mailbox) -> Outcome<Self> {
        let queue = Self {
            uar: create.get(eq::UAR_PAGE) as u32,
            vector: create.get(eq::INTR) as usize,
            subscriptions: create.get(eq::EVENT_BITMASK),
            pages: create.pages().collect(),
            log_page_bytes: 12 + create.get(eq::LOG_PAGE_SIZE) as u32,
            log_entries: create.get(eq::LOG_EQ_SIZE) as u32,
            produced: 0,
            consumed: 0,
            // The driver waits for the event of a command before it first arms the queue.
            armed: true,
            backlog: VecDeque::new(),
        };
        require(queue.vector < VECTORS, Status::BAD_PARAMETER, "there is no such interrupt vector")?;
        require(queue.log_entries <= 22, Status::LIMIT_EXCEEDED, "the event queue is too large")?;
        let pages = ((ENTRY_BYTES as u64) << queue.log_entries).div_ceil(1 << queue.log_page_bytes);
        require(queue.pages.len() as u64 >= pages, Status::BAD_INPUT_LENGTH, "the ring lacks pages")?;
        Ok(queue)
    }

    pub(super) fn subscribes_to(&self, event: &Entry) -> bool {
        self.subscriptions >> event.kind() & 1 != 0
    }

    pub(super) fn post(&mut self, event: Entry, memory: &GuestMemory, vectors: &Vectors) {
        if self.backlog.len() < MAX_BACKLOG {
            self.backlog.push_back(event);
        }
        self.deliver(memory, vectors);
    }

    /// The driver's doorbell: it has read up to `consumed`, and may ask for the next interrupt.
    pub(super) fn update(&mut self, consumed: u32, arm: bool, memory: &GuestMemory, vectors: &Vectors) {
        self.consumed = consumed;
        self.armed |= arm;
        self.deliver(memory, vectors);
    }

    fn unread(&self) -> u32 {
        self.produced.wrapping_sub(self.consumed) & COUNTER_MASK
    }

    fn deliver(&mut self, memory: &GuestMemory, vectors: &Vectors) {
        while self.unread() < 1 << self.log_entries
            && let Some(Entry(mut entry)) = self.backlog.pop_front()
        {
            entry[ENTRY_BYTES - 1] = (self.produced >> self.log_entries & 1) as u8;
            let offset = u64::from(self.produced % (1 << self.log_entries)) * ENTRY_BYTES as u64;
            let page = self.pages[(offset >> self.log_page_bytes) as usize];
            // Like a card, the model loses what it writes to an address where there is no memory.
            let _ = memory.publish(page.wrapping_add(offset % (1 << self.log_page_bytes)), &entry);
            self.produced = self.produced.wrapping_add(1);
        }
        if self.unread() != 0 && std::mem::take(&mut self.armed) {
            vectors.raise(self.vector);
        }
    }
}
