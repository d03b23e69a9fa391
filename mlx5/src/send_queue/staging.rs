//! WQEs beyond the common kind: addressed ones, changes to windows, and bytes of your own.
//!
//! Each is staged, and then announced with [`ring`](SendQueue::ring) or [`ring_one`](SendQueue::ring_one).

use super::SendQueue;
use crate::wqe::{AddressVector, Control, Data, KeyChange, Opcode, Request, UNIT_BYTES};

impl SendQueue {
    /// Writes one WQE of a UD queue pair or a DC initiator.
    ///
    /// # Safety
    /// As for [`post`](Self::post).
    #[inline]
    pub unsafe fn stage_to(&mut self, to: &AddressVector, request: &Request, data: Data<'_>) {
        let request = self.with_standing_flags(request);
        // SAFETY: passed on to the caller.
        unsafe { self.store_with(|counter, queue, ring| request.write(Some(to), data, counter, queue, ring)) }
    }

    /// Writes the UMR that binds or invalidates a window. The next WQE must carry
    /// [`SMALL_FENCE`](crate::wqe::flag::SMALL_FENCE), unless it carries the full fence.
    ///
    /// # Safety
    /// As for [`post`](Self::post), and the ring was sized for [windows](crate::QpOptions::windows). The peer may
    /// use the memory that a bind opens until the window has been invalidated or destroyed.
    pub unsafe fn stage_key_change(&mut self, change: &KeyChange, flags: u8) {
        let flags = flags | self.standing_flags;
        // SAFETY: passed on to the caller.
        unsafe { self.store_with(|counter, queue, ring| change.write(flags, counter, queue, ring)) }
    }

    /// The control segment that the next WQE needs, if it has this opcode and is `units` long in all.
    pub fn next_control(&self, opcode: Opcode, units: u8) -> Control {
        zerocopy::transmute!(self.with_standing_flags(&Request::new(opcode)).control(
            self.next,
            self.queue,
            units.into()
        ))
    }

    /// Copies `wqe` into the ring as it is, following the ring around its end. Nothing is checked or filled in.
    ///
    /// # Safety
    /// As for [`post`](Self::post), for whatever the bytes ask of the device. They begin with a control segment.
    pub unsafe fn stage_bytes(&mut self, wqe: &[u8]) {
        // SAFETY: passed on to the caller.
        unsafe {
            self.store_with(|_, _, mut ring| {
                ring.put(wqe);
                wqe.len().div_ceil(UNIT_BYTES)
            });
        }
    }

    /// [Stages](Self::stage_bytes) `wqe` and [announces](Self::ring_one) it.
    ///
    /// # Safety
    /// As for those two.
    pub unsafe fn post_bytes(&mut self, wqe: &[u8]) {
        // SAFETY: passed on to the caller.
        unsafe {
            self.stage_bytes(wqe);
            self.ring_one();
        }
    }
}
