//! The sender's half of a rendezvous: opening a message's bytes to the peer, and closing them again.
//!
//! Each piece gets a read-only window of its own, which works on this queue pair alone. Without windows the
//! message is copied to memory in the link's own protection domain.

use std::collections::VecDeque;
use std::mem;

use bareverbs::{Access, AnyBuffer, Buffer, ExposedBuffer, QueuePair, SharedBuffer, Window};
use slotmap::SlotMap;

use super::{has_room, work};
use crate::context::Core;
use crate::wire::{Extent, Lane};
use crate::{Data, Entry, Message, Result};

slotmap::new_key_type! {
    pub(crate) struct LoanKey;
}

/// Unregistered entries are gathered into blocks of at most this size. A larger one is registered where it is.
const STAGING_BYTES: usize = 1 << 20;
/// No further loan begins while this many windows are out, or this much memory is pinned for loans alone.
const MAX_WINDOWS: usize = 512;
const MAX_PINNED_BYTES: usize = 2 << 20;
/// How much bounce memory an idle link keeps.
const KEPT_BOUNCE_BYTES: usize = 4 << 20;

/// A message that the peer can read, or soon will.
pub(crate) struct Loan {
    pub(crate) key: LoanKey,
    pub(crate) lane: Lane,
    pub(crate) serial: u64,
    pub(crate) message: Message,
    parts: Parts,
    bounce: Option<ExposedBuffer>,
    pinned_bytes: usize,
    /// How many pieces have had their bind posted, their invalidation posted, and that completed.
    bound: usize,
    revoked: usize,
    closed: usize,
}

/// The lists of a loan, which the next one reuses.
#[derive(Default)]
struct Parts {
    pieces: Vec<Piece>,
    extents: Vec<Extent>,
}

struct Piece {
    /// Registered memory, until it moves into the window.
    data: Data,
    window: Option<Window>,
    origin: Origin,
}

#[derive(Clone, Copy)]
enum Origin {
    /// The entry with this index, which was registered already.
    Entry(usize),
    /// The vector of the entry with this index.
    Vector(usize),
    Copy,
}

impl Loan {
    /// What the peer needs to read the message, once every bind is in the send queue.
    pub(crate) fn extents(&self) -> Option<&[Extent]> {
        (self.bound == self.parts.pieces.len()).then_some(&self.parts.extents)
    }

    /// Moves the message's bytes to registered pieces.
    fn stage(&mut self, core: &Core) -> Result<()> {
        let entries = &mut self.message.body_mut().entries;
        let mut index = 0;
        while index < entries.len() {
            let (run, run_bytes) = copied_run(&entries[index..]);
            let (data, origin) = match &mut entries[index].data {
                _ if run > 0 && run_bytes == 0 => (Data::default(), Origin::Copy),
                _ if run > 0 => {
                    let mut block = core.pool.take(run_bytes).or_else(|_| core.device.alloc(run_bytes))?;
                    crate::message::gather(&entries[index..index + run], &mut block);
                    core.counters().bytes_copied.add(run_bytes as u64);
                    (block.into(), Origin::Copy)
                }
                Data::Bytes(bytes) => (core.device.register(bytes)?.into(), Origin::Vector(index)),
                data => {
                    data.move_to(&core.device)?;
                    (mem::take(data), Origin::Entry(index))
                }
            };
            if !matches!(origin, Origin::Entry(_)) {
                self.pinned_bytes += data.len();
            }
            if !data.is_empty() {
                self.parts.pieces.push(Piece { data, window: None, origin });
            }
            index += run.max(1);
        }
        Ok(())
    }
}

/// How many of the first entries go into one staging block, and their bytes. Empty ones of any kind do.
fn copied_run(entries: &[Entry]) -> (usize, usize) {
    let mut bytes = 0;
    let joins = |entry: &&Entry| {
        let fits = matches!(&entry.data, Data::Bytes(more) if bytes + more.len() <= STAGING_BYTES);
        bytes += if fits { entry.data.len() } else { 0 };
        fits || entry.data.is_empty()
    };
    (entries.iter().take_while(joins).count(), bytes)
}

pub(crate) struct Lender {
    has_windows: bool,
    loans: SlotMap<LoanKey, Loan>,
    /// Loans whose invalidations have not all been posted, and those whose have not all completed.
    recalled: VecDeque<LoanKey>,
    closing: VecDeque<LoanKey>,
    windows_out: usize,
    pinned_bytes: usize,
    spare_windows: Vec<Window>,
    spare_bounces: Vec<ExposedBuffer>,
    spare_parts: Vec<Parts>,
}

impl Lender {
    pub(super) fn new(has_windows: bool) -> Self {
        Self {
            has_windows,
            loans: SlotMap::default(),
            recalled: VecDeque::new(),
            closing: VecDeque::new(),
            windows_out: 0,
            pinned_bytes: 0,
            spare_windows: Vec::new(),
            spare_bounces: Vec::new(),
            spare_parts: Vec::new(),
        }
    }

    pub(crate) fn has_loans(&self) -> bool {
        !self.loans.is_empty()
    }

    /// Whether the next loan has to wait for an earlier one to end.
    pub(crate) fn is_busy(&self) -> bool {
        self.windows_out >= MAX_WINDOWS || self.pinned_bytes >= MAX_PINNED_BYTES
    }

    /// Takes a message that has data, and gets hold of all that its loan needs. A failure hands it back whole.
    pub(crate) fn lend(
        &mut self,
        qp: &QueuePair,
        (lane, serial): (Lane, u64),
        message: Message,
        core: &Core,
    ) -> Result<LoanKey, (crate::Error, Message)> {
        let mut loan = Loan {
            key: LoanKey::default(),
            lane,
            serial,
            message,
            parts: self.spare_parts.pop().unwrap_or_default(),
            bounce: None,
            pinned_bytes: 0,
            bound: 0,
            revoked: 0,
            closed: 0,
        };
        let prepared = if self.has_windows {
            self.give_windows(&mut loan, core)
        } else {
            self.bounce(&mut loan, qp, core)
        };
        self.windows_out += loan.parts.pieces.len();
        self.pinned_bytes += loan.pinned_bytes;
        match prepared {
            Ok(()) => Ok(self.loans.insert_with_key(|key| Loan { key, ..loan })),
            Err(error) => Err((error, self.settle(loan).message)),
        }
    }

    fn give_windows(&mut self, loan: &mut Loan, core: &Core) -> Result<()> {
        loan.stage(core)?;
        for piece in &mut loan.parts.pieces {
            piece.window = Some(self.spare_windows.pop().map_or_else(|| core.device.window(), Ok)?);
        }
        Ok(())
    }

    fn bounce(&mut self, loan: &mut Loan, qp: &QueuePair, core: &Core) -> Result<()> {
        let len = loan.message.data_len();
        let size = if len <= KEPT_BOUNCE_BYTES { len.next_power_of_two() } else { len };
        let mut bounce = match self.spare_bounces.iter().position(|spare| spare.capacity() == size) {
            Some(index) => self.spare_bounces.remove(index),
            None => qp.device().expose(size, Access::READ).or_else(|_| {
                self.spare_bounces.clear();
                qp.device().expose(size, Access::READ)
            })?,
        };
        bounce.select(..len)?;
        let mut offset = 0;
        for entry in loan.message.entries() {
            bounce.write(offset, &entry.data)?;
            offset += entry.data.len();
        }
        core.counters().bytes_copied.add(len as u64);
        loan.parts.extents.push(Extent::new(bounce.remote()));
        (loan.bounce, loan.pinned_bytes) = (Some(bounce), size);
        Ok(())
    }

    /// Posts as many of a loan's binds as there is room for.
    pub(crate) fn open(&mut self, key: LoanKey, qp: &mut QueuePair) -> Result<&Loan> {
        let loan = &mut self.loans[key];
        while has_room(qp)
            && let Some(Piece { data, window: Some(window), .. }) = loan.parts.pieces.get_mut(loan.bound)
        {
            let remote = match mem::take(data) {
                Data::Buffer(buffer) => qp.post_bind(Some(work::BIND), window, buffer, Access::READ)?,
                Data::Shared(buffer) => qp.post_bind(Some(work::BIND), window, buffer, Access::READ)?,
                Data::Bytes(_) => unreachable!("staging leaves only registered pieces"),
            };
            loan.parts.extents.push(Extent::new(remote));
            loan.bound += 1;
        }
        Ok(loan)
    }

    /// Ends a loan that the peer has read. It comes back now, or when its windows have closed.
    pub(crate) fn recall(&mut self, key: LoanKey) -> Option<Loan> {
        if self.has_windows {
            self.recalled.push_back(key);
            return None;
        }
        self.loans.remove(key).map(|loan| self.settle(loan))
    }

    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        !self.recalled.is_empty()
    }

    /// Posts as many invalidations as there is room for.
    pub(crate) fn advance(&mut self, qp: &mut QueuePair) -> Result<()> {
        while has_room(qp)
            && let Some(&key) = self.recalled.front()
        {
            let loan = &mut self.loans[key];
            if let Some(window) = &mut loan.parts.pieces[loan.revoked].window {
                qp.post_invalidate(work::INVALIDATE, window).map_err(crate::Error::unposted)?;
            }
            self.closing.push_back(key);
            loan.revoked += 1;
            if loan.revoked == loan.parts.pieces.len() {
                self.recalled.pop_front();
            }
        }
        Ok(())
    }

    /// Notes that the oldest invalidation has completed. Returns its loan, if that was its last.
    pub(super) fn invalidated(&mut self) -> Option<Loan> {
        let key = self.closing.pop_front()?;
        let loan = &mut self.loans[key];
        let piece = &mut loan.parts.pieces[loan.closed];
        let window = piece.window.as_mut()?;
        piece.data = match window.release::<Buffer>() {
            Some(buffer) => buffer.into(),
            None => window.release::<SharedBuffer>().map(Data::from).unwrap_or_default(),
        };
        loan.closed += 1;
        if loan.closed < loan.parts.pieces.len() {
            return None;
        }
        self.loans.remove(key).map(|loan| self.settle(loan))
    }

    /// Ends every loan by destroying its windows.
    pub(super) fn close(&mut self) -> Vec<Loan> {
        self.recalled.clear();
        self.closing.clear();
        let mut loans: Vec<_> = self.loans.drain().map(|(_, loan)| loan).collect();
        for piece in loans.iter_mut().flat_map(|loan| &mut loan.parts.pieces) {
            if let Some(Ok(Some(buffer))) = piece.window.take().map(Window::close) {
                piece.data = data_of(buffer);
            }
        }
        loans.into_iter().map(|loan| self.settle(loan)).collect()
    }

    /// Puts the pieces back into the message, and keeps the rest for later loans.
    fn settle(&mut self, mut loan: Loan) -> Loan {
        self.windows_out -= loan.parts.pieces.len();
        self.pinned_bytes -= loan.pinned_bytes;
        let entries = &mut loan.message.body_mut().entries;
        for Piece { data, window, origin } in loan.parts.pieces.drain(..) {
            self.spare_windows.extend(window);
            match (origin, data) {
                (Origin::Copy, _) => {}
                (Origin::Vector(index), Data::Buffer(buffer)) => {
                    entries[index].data = buffer.into_vec().map_or_else(Data::Buffer, Data::Bytes);
                }
                (Origin::Entry(index) | Origin::Vector(index), data) => entries[index].data = data,
            }
        }
        loan.parts.extents.clear();
        self.spare_parts.push(mem::take(&mut loan.parts));
        self.spare_bounces.extend(loan.bounce.take());
        while self.spare_bounces.iter().map(ExposedBuffer::capacity).sum::<usize>() > KEPT_BOUNCE_BYTES {
            self.spare_bounces.remove(0);
        }
        loan
    }
}

pub(super) fn data_of(buffer: AnyBuffer) -> Data {
    match buffer.downcast::<Buffer>() {
        Ok(buffer) => buffer.into(),
        Err(other) => other.downcast::<SharedBuffer>().map(Data::from).unwrap_or_default(),
    }
}
