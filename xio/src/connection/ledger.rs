//! How a message that the application drops tells its connection.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use crate::ConnectionId;
use crate::wire::{Lane, Volume};

/// The connections that may have something to send.
pub(crate) type Agenda = Rc<RefCell<VecDeque<ConnectionId>>>;

pub(crate) struct Ledger {
    pub(crate) id: ConnectionId,
    released: [Cell<Volume>; 2],
    /// Requests that were dropped unanswered.
    abandoned: RefCell<Vec<u64>>,
    /// Whether the peer has used half a window that it has not been given back. Until then a release can wait.
    pub(super) is_window_low: Cell<bool>,
    is_on_agenda: Cell<bool>,
    agenda: Agenda,
}

impl Ledger {
    pub(crate) fn new(id: ConnectionId, agenda: &Agenda) -> Rc<Self> {
        let (released, abandoned, is_window_low, is_on_agenda) = Default::default();
        Rc::new(Self { id, released, abandoned, is_window_low, is_on_agenda, agenda: Rc::clone(agenda) })
    }

    /// Whether it belongs to the context that has `agenda`.
    #[inline]
    pub(crate) fn is_on(&self, agenda: &Agenda) -> bool {
        Rc::ptr_eq(&self.agenda, agenda)
    }

    #[inline]
    pub(crate) fn put_on_agenda(&self) {
        if !self.is_on_agenda.replace(true) {
            self.agenda.borrow_mut().push_back(self.id);
        }
    }

    #[inline]
    pub(super) fn take_off_agenda(&self) {
        self.is_on_agenda.set(false);
    }

    #[inline]
    pub(crate) fn release(&self, lane: Lane, bytes: u32) {
        self.released[lane].update(|released| released.plus(bytes));
        if self.is_window_low.get() {
            self.put_on_agenda();
        }
    }

    #[inline]
    pub(super) fn released(&self, lane: Lane) -> Volume {
        self.released[lane].get()
    }

    pub(crate) fn abandon(&self, serial: u64) {
        self.abandoned.borrow_mut().push(serial);
        self.put_on_agenda();
    }

    #[inline]
    pub(super) fn take_abandoned(&self) -> Option<u64> {
        self.abandoned.borrow_mut().pop()
    }
}
