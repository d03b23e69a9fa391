//! Which commits of a queue pair may still run, and whose turn it is.
//!
//! The doorbell record is absolute. A commit that ran late would move it back, and one that ran after its rollback
//! would announce WQEs whose buffers are gone. So executors and rollbacks agree here, under one lock that the
//! commit itself does not take.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use bareverbs::uverbs::Attendant;
use bareverbs::{Error, Result, mlx5};

use crate::registered::{PeerPages, Registration};
use crate::{PeerContext, StreamId, invalid, lock};

/// The serial of no commit.
const REVOKED: u64 = 0;

/// What a queue pair shares with its commits.
pub(crate) struct SendLink {
    pub(crate) context: PeerContext,
    pub(crate) record: Registration,
    pub(crate) register: Registration,
    /// A BlueFlame half for each slot, from which a peer copies.
    pub(crate) copies: Option<PeerPages>,
    /// For each slot, the serial of the commit in it.
    serials: Box<[AtomicU64]>,
    turn: Mutex<Turn>,
    attendant: Option<Arc<dyn Attendant>>,
    // Dropped after the registrations, whose pages it keeps mapped.
    handle: mlx5::QpHandle,
}

#[derive(Default)]
pub(crate) struct Turn {
    /// The position of the first commit that no executor has accepted.
    pub(crate) next: u64,
    /// How many commits executors hold.
    pub(crate) unfinished: u32,
    stream: Option<StreamId>,
}

impl SendLink {
    pub(crate) fn new(
        context: &PeerContext,
        handle: &mlx5::QpHandle,
        [record, register]: [Registration; 2],
        copies: Option<PeerPages>,
        slots: usize,
    ) -> Self {
        Self {
            context: context.clone(),
            record,
            register,
            copies,
            serials: (0..slots).map(|_| AtomicU64::new(REVOKED)).collect(),
            turn: Mutex::default(),
            attendant: handle.attendant(),
            handle: handle.clone(),
        }
    }

    pub(crate) fn turn(&self) -> MutexGuard<'_, Turn> {
        lock(&self.turn)
    }

    #[inline]
    pub(crate) fn slot(&self, position: u64) -> usize {
        (position % self.serials.len() as u64) as usize
    }

    /// Makes executors refuse the commit at `position`.
    pub(crate) fn revoke(&self, _: &Turn, position: u64) {
        self.serials[self.slot(position)].store(REVOKED, Ordering::Relaxed);
    }

    #[cold]
    pub(crate) fn error(&self, message: impl std::fmt::Display) -> Error {
        invalid(message).context(format_args!("queue pair {:#x}", self.handle.number()))
    }

    /// A software device polls the record only while it is told to.
    fn watch(&self, on: bool) {
        if let Some(attendant) = &self.attendant {
            attendant.watch(on);
        }
    }
}

/// The right to run one commit.
pub(crate) struct Ticket {
    pub(crate) link: Arc<SendLink>,
    /// How many commits precede it, not counting those that were rolled back.
    pub(crate) position: u64,
    /// Tells it from other commits that have had its position or its slot.
    serial: u64,
}

impl Ticket {
    /// `serial` is not 0, and is new to the queue pair.
    #[inline]
    pub(crate) fn issue(link: &Arc<SendLink>, position: u64, serial: u64) -> Self {
        link.serials[link.slot(position)].store(serial, Ordering::Relaxed);
        Self { link: Arc::clone(link), position, serial }
    }

    fn is_live(&self) -> bool {
        self.link.serials[self.link.slot(self.position)].load(Ordering::Relaxed) == self.serial
    }

    pub(crate) fn check_live(&self) -> Result<()> {
        match self.is_live() {
            true => Ok(()),
            false => Err(self.link.error("the commit has been rolled back, or its queue pair dropped")),
        }
    }

    /// Gives the commit to the executor of `stream`, if it may run there next.
    pub(crate) fn accept(&self, stream: StreamId) -> Result<()> {
        let mut turn = self.link.turn();
        self.check_live()?;
        if self.position != turn.next {
            return Err(self.link.error(format_args!(
                "commit {} cannot run before commit {}; submit that first, or roll back what is unsubmitted",
                self.position, turn.next
            )));
        }
        if turn.unfinished == 0 {
            self.link.watch(true);
        } else if turn.stream != Some(stream) {
            return Err(self.link.error("another stream holds earlier commits; synchronize that one first"));
        }
        *turn = Turn { next: turn.next + 1, unfinished: turn.unfinished + 1, stream: Some(stream) };
        Ok(())
    }

    /// Undoes [`accept`](Self::accept). Unless it `has_run`, the commit counts as unsubmitted again.
    pub(crate) fn settle(&self, has_run: bool) {
        let mut turn = self.link.turn();
        if !has_run && self.is_live() {
            turn.next = turn.next.min(self.position);
        }
        turn.unfinished -= 1;
        if turn.unfinished == 0 {
            self.link.watch(false);
        }
    }
}
