//! The unfinished requests, one-way messages and direct transfers of one connection, by serial number.

use std::time::Instant;

use crate::Message;
use crate::wire::Volume;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum CallKind {
    Request,
    OneWay,
    Direct,
}

pub(super) struct Call {
    pub(super) serial: u64,
    pub(super) kind: CallKind,
    pub(super) bytes: u32,
    /// Absent while the link has it, and once it has gone back to the application.
    pub(super) message: Option<Message>,
    pub(super) response_buffers: Option<Message>,
    pub(super) deadline: Option<Instant>,
    pub(super) is_with_link: bool,
    pub(super) awaits_ack: bool,
    pub(super) awaits_receipt: bool,
    pub(super) awaits_response: bool,
    pub(super) wants_cancel: bool,
    /// The application has had its outcome. What the peer still says about it is dropped.
    pub(super) is_reported: bool,
}

impl Call {
    #[inline]
    pub(super) fn is_finished(&self) -> bool {
        !(self.is_with_link || self.awaits_ack || self.awaits_receipt || self.awaits_response)
    }
}

/// A table indexed by the low bits of the serial number, and never more than half full.
///
/// A number whose place an old call still has is skipped, so one slow call neither blocks nor grows the table.
pub(super) struct Calls {
    places: Vec<Option<Call>>,
    next_serial: u64,
    unfinished: Volume,
    /// No deadline is earlier.
    pub(super) next_deadline: Option<Instant>,
    /// A message has been refused since the last call finished.
    pub(super) is_awaited: bool,
}

impl Calls {
    pub(super) fn new(initial_serial: u64) -> Self {
        let (places, unfinished) = (vec![None, None], Volume::default());
        Self { places, next_serial: initial_serial, unfinished, next_deadline: None, is_awaited: false }
    }

    #[inline]
    pub(super) fn unfinished(&self) -> Volume {
        self.unfinished
    }

    #[inline]
    fn index(&self, serial: u64) -> usize {
        serial as usize & (self.places.len() - 1)
    }

    /// The serial number of the next call.
    #[inline(always)]
    pub(super) fn next_serial(&mut self) -> u64 {
        if self.unfinished.messages as usize * 2 >= self.places.len() {
            self.grow();
        }
        while self.places[self.index(self.next_serial)].is_some() {
            self.next_serial += 1;
        }
        self.next_serial
    }

    /// Adds the call that has the [next serial number](Self::next_serial).
    #[inline(always)]
    pub(super) fn insert(&mut self, call: Call) {
        let index = self.index(call.serial);
        (self.next_serial, self.unfinished) = (call.serial + 1, self.unfinished.plus(call.bytes));
        // The place is empty, and this spares the code that would drop its call.
        std::mem::forget(self.places[index].replace(call));
    }

    #[cold]
    fn grow(&mut self) {
        let larger = (0..self.places.len() * 2).map(|_| None).collect();
        for call in std::mem::replace(&mut self.places, larger).into_iter().flatten() {
            let index = self.index(call.serial);
            self.places[index] = Some(call);
        }
    }

    /// Any number is safe to look up, such as one from the peer.
    #[inline(always)]
    pub(super) fn get(&mut self, serial: u64) -> Option<&mut Call> {
        let index = self.index(serial);
        self.places[index].as_mut().filter(|call| call.serial == serial)
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, serial: u64) -> Option<Call> {
        let index = self.index(serial);
        let call = self.places[index].take_if(|call| call.serial == serial)?;
        self.unfinished = self.unfinished.minus(call.bytes);
        Some(call)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Call> {
        self.places.iter().flatten()
    }

    /// The serial numbers of the calls that `chosen` holds for, oldest first.
    pub(super) fn serials(&self, chosen: impl Fn(&Call) -> bool) -> Vec<u64> {
        let mut serials: Vec<_> = self.iter().filter(|call| chosen(call)).map(|call| call.serial).collect();
        serials.sort_unstable();
        serials
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(calls: &mut Calls) -> u64 {
        let serial = calls.next_serial();
        calls.insert(Call {
            serial,
            kind: CallKind::Request,
            bytes: 1,
            message: None,
            response_buffers: None,
            deadline: None,
            is_with_link: false,
            awaits_ack: true,
            awaits_receipt: false,
            awaits_response: true,
            wants_cancel: false,
            is_reported: false,
        });
        serial
    }

    #[test]
    fn one_slow_call_neither_blocks_nor_grows_the_table() {
        let mut calls = Calls::new(5);
        let mut last = add(&mut calls);
        for _ in 0..1000 {
            let serial = add(&mut calls);
            assert!(serial > last && calls.remove(serial).is_some() && calls.get(serial).is_none());
            last = serial;
        }
        assert_eq!((calls.serials(|_| true), calls.places.len()), (vec![5], 4));
        assert!(calls.get(5 + 4).is_none(), "a number that shares a place is not mistaken for it");
    }
}
