//! Posting: the fast path.
//!
//! Its entry points, and `poll`, are forced into their callers only where debug assertions are off. A debug build
//! would copy the whole path to each call, and gain nothing.

pub(crate) mod batch;
pub(crate) mod deferred;

use std::mem::ManuallyDrop;

use bareverbs_mlx5::wqe::flag;

use crate::provider::{Address, QpRings};
use crate::work::{Parts, Poster, Record};
use crate::{Operation, PostError, QpState, QueuePair, Refusal, Request, Sink, Source};

impl QueuePair {
    /// Posts a request and rings the doorbell. On a card it neither allocates, locks nor enters the kernel.
    ///
    /// The queue keeps the request's buffer until its completion gives it back; a refusal gives it back now.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn post<P: Source>(&mut self, request: Request<P>) -> Result<(), PostError<P>> {
        if !self.process.is_current() {
            return Err(PostError::new(Refusal::Forked, request.payload));
        }
        self.enqueue(request, true)
    }

    /// Posts a receive, which the peer's next send or write with immediate uses up.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn post_receive<P: Sink>(&mut self, id: u64, into: P) -> Result<(), PostError<P>> {
        if let QpRings::Mlx5(qp) = &mut self.rings
            && self.process.is_current()
            && let [segment] = into.segments()
            && !segment.is_empty()
            && let Some(vacancy) = self.receives.renewed_vacancy(|| self.state >= QpState::Init)
            && into.check(&self.receive_limits).and(into.check_as_sink(&self.receive_limits)).is_ok()
        {
            // SAFETY: as in `post_receive_in_general`.
            unsafe {
                let record = Record { id, buffer: into.held(), operation: Operation::Receive };
                qp.receive.post_segment(segment, |counter| vacancy.fill(counter, record));
            }
            std::mem::forget(into);
            return Ok(());
        }
        self.post_receive_in_general(id, into)
    }

    #[cold]
    #[inline(never)]
    fn post_receive_in_general<P: Sink>(&mut self, id: u64, into: P) -> Result<(), PostError<P>> {
        if let Err(refusal) = self.admit_receive(&into) {
            return Err(PostError::new(refusal, into));
        }
        let into = ManuallyDrop::new(into);
        let record = |counter| {
            // SAFETY: there is room, and `into` is forgotten before the device can complete the request.
            unsafe {
                self.receives.push(counter, Record { id, buffer: into.held(), operation: Operation::Receive })
            }
        };
        // SAFETY: the state, the room and the list's length have been checked, the completion queue's room is
        // reserved, and the tracker owns the memory until the request has completed.
        unsafe { self.rings.receive(into.segments(), record) };
        Ok(())
    }

    /// How many more requests the send queue takes now.
    #[inline]
    pub fn send_room(&self) -> u32 {
        self.sends.room()
    }

    /// How many more receives can be posted now.
    #[inline]
    pub fn receive_room(&self) -> u32 {
        self.receives.room()
    }

    /// The common case, with nothing in it that could make the compiler keep the request in memory.
    #[inline(always)]
    fn enqueue<P: Source>(&mut self, request: Request<P>, ring: bool) -> Result<(), PostError<P>> {
        if let Some(vacancy) = self.sends.vacancy()
            && let QpRings::Mlx5(qp) = &mut self.rings
            && let Some(wqe) = qp.send.encode(&request.wqe, request.payload.data())
            && request.check(&self.send_limits).is_ok()
            && !request.lacks_signal(&self.send_limits)
        {
            let Request { id, operation, payload, .. } = request;
            // SAFETY: as in `enqueue_to`.
            unsafe {
                vacancy
                    .fill(wqe.counter(), Record { id, buffer: ManuallyDrop::new(payload).held(), operation });
                if ring { qp.send.post_short(wqe) } else { qp.send.stage_short(wqe) }
            }
            return Ok(());
        }
        let (parts, payload) = request.into_parts();
        self.enqueue_in_general(parts, payload, ring)
    }

    #[cold]
    #[inline(never)]
    fn enqueue_in_general<P: Source>(
        &mut self,
        parts: Parts,
        payload: P,
        ring: bool,
    ) -> Result<(), PostError<P>> {
        self.enqueue_to(None, Request::from_parts(parts, payload), ring)
    }

    /// Whether there is an address is known wherever this is inlined.
    #[inline(always)]
    pub(super) fn enqueue_to<P: Source>(
        &mut self,
        to: Option<&Address>,
        mut request: Request<P>,
        ring: bool,
    ) -> Result<(), PostError<P>> {
        if let Err(refusal) = request.check(&self.send_limits) {
            return Err(PostError::new(refusal, request.payload));
        }
        if request.lacks_signal(&self.send_limits) {
            request.wqe.flags |= flag::COMPLETION;
        }
        if self.sends.is_at_limit() {
            match self.renew_sends(request.wqe.flags) {
                Some(flags) => request.wqe.flags = flags,
                None => {
                    return Err(PostError::new(
                        self.why_not(&self.sends, QpState::ReadyToSend),
                        request.payload,
                    ));
                }
            }
        }
        let Request { wqe, operation, id, payload, .. } = request;
        let payload = ManuallyDrop::new(payload);
        let record = |counter| {
            // SAFETY: there is room, and `payload` is forgotten before the device can complete the request.
            unsafe { self.sends.push(counter, Record { id, buffer: payload.held(), operation }) }
        };
        // SAFETY: the process, the state, the room and the sizes have been checked, the completion queue's
        // room is reserved, and the tracker owns the memory until the request has completed.
        unsafe {
            match to {
                None => self.rings.send(&wqe, payload.data(), ring, record),
                Some(to) => self.rings.send_to(to, &wqe, payload.data(), ring, record),
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn admit_receive(&mut self, into: &impl Sink) -> Result<(), Refusal> {
        into.check(&self.receive_limits)?;
        into.check_as_sink(&self.receive_limits)?;
        if !self.process.is_current() || self.receives.is_at_limit() && self.renew_receives() == 0 {
            return Err(self.why_not(&self.receives, QpState::Init));
        }
        Ok(())
    }

    /// Looks at the tail. If there is room, returns the flags with which a request that has `flags` must go. The
    /// fast path stops short of the last place, so that the request that takes it comes here again.
    #[cold]
    #[inline(never)]
    pub(super) fn renew_sends(&mut self, mut flags: u8) -> Option<u8> {
        let room = self.usable_room(&self.sends, QpState::ReadyToSend);
        self.sends.allow(if room > 1 { room - 1 } else { room });
        match room {
            0 => return None,
            // Were the last request of a full queue unsignalled, nothing might ever make room.
            1 => flags |= flag::COMPLETION,
            _ => {}
        }
        // The two fences are values of one field, and the full one includes the small one.
        if std::mem::take(&mut self.owes_fence) && flags & flag::FENCE == 0 {
            flags |= flag::SMALL_FENCE;
        }
        Some(flags)
    }

    #[cold]
    #[inline(never)]
    fn renew_receives(&mut self) -> u32 {
        let room = self.usable_room(&self.receives, QpState::Init);
        self.receives.allow(room);
        room
    }

    fn usable_room(&self, queue: &Poster, least: QpState) -> u32 {
        if self.state >= least && self.process.is_current() { queue.room() } else { 0 }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn why_not(&self, queue: &Poster, least: QpState) -> Refusal {
        if !self.process.is_current() {
            Refusal::Forked
        } else if self.state < least {
            Refusal::NotReady { state: self.state }
        } else {
            Refusal::Full { depth: queue.depth() }
        }
    }
}
