//! Posting the requests that open and close memory windows.

use bareverbs_mlx5::wqe::{KeyChange, flag};

use crate::memory::{Spanned, WindowHold};
use crate::provider::QpRings;
use crate::work::Record;
use crate::{
    Access, AnyBuffer, Held, Operation, PostError, QpState, QueuePair, Refusal, RemoteBuffer, Window,
};

impl QueuePair {
    /// Opens the selected range of `buffer` to the peer through `window`, which owns the buffer from now on.
    ///
    /// Returns what the peer needs to reach it, which the very next request may carry. The bind is signalled if
    /// it has an `id`. The queue pair was created for [windows](crate::QpOptions::windows), and its own
    /// [rights](crate::QpOptions::access) apply too.
    pub fn post_bind<B: Held + Spanned>(
        &mut self,
        id: impl Into<Option<u64>>,
        window: &mut Window,
        buffer: B,
        rights: Access,
    ) -> Result<RemoteBuffer, PostError<B>> {
        let (id, mut memory, key) = (id.into(), *buffer.span().segment(), window.rkey());
        let admitted = if memory.is_empty() {
            Err(Refusal::window("a window opens at least 1 byte and less than 2 GiB"))
        } else if !B::WRITABLE && rights.intersects(Access::WRITE | Access::ATOMIC) {
            Err(Refusal::window("a shared buffer can be opened for reading only"))
        } else if B::IS_DEVICE_MEMORY
            && let Err(foreign) = buffer.span().check_domain(self.device.domain_id())
        {
            Err(foreign)
        } else if B::IS_DEVICE_MEMORY && self.device.mlx5().is_none() {
            Err(Refusal::window("a window on Soft-RoCE opens host memory only"))
        } else {
            window.check_bind(&self.device).and_then(|()| {
                // SAFETY: on Soft-RoCE this is host memory. Unless the request is refused, the region goes to the
                // window with `buffer`.
                let region = unsafe { window.confine(&memory) }?;
                Ok((region, self.admit_key_change(id.is_some())?))
            })
        };
        let (region, flags) = match admitted {
            Ok(admitted) => admitted,
            Err(refusal) => return Err(PostError::new(refusal, buffer)),
        };
        let range = buffer.span().remote(key);
        if let Some(region) = &region {
            memory.lkey.set(region.lkey);
        }
        let hold = window.begin_bind(AnyBuffer::new(buffer), region, self.number());
        let change = KeyChange::Bind { key, variant: window.rkey() as u8, memory, rights: rights.bits() };
        // SAFETY: the request has been admitted, and the window keeps the buffer until it is invalid.
        unsafe { self.change_key(id.unwrap_or(0), &change, flags, hold) };
        Ok(RemoteBuffer::new(range.address(), range.len(), window.rkey())
            .with_relaxed_ordering(range.is_relaxed()))
    }

    /// Closes a window that was bound through this queue pair. The request is signalled, and once its completion
    /// has been polled the window [releases](Window::release) its buffer.
    pub fn post_invalidate(&mut self, id: u64, window: &mut Window) -> Result<(), Refusal> {
        window.check_invalidate(&self.device, self.number())?;
        let flags = self.admit_key_change(true)?;
        let change = KeyChange::Invalidate { key: window.rkey() };
        // SAFETY: the request has been admitted.
        unsafe { self.change_key(id, &change, flags, window.begin_invalidation()) };
        Ok(())
    }

    /// Returns the flags with which the request must now be posted.
    fn admit_key_change(&mut self, signalled: bool) -> Result<u8, Refusal> {
        if !self.has_windows {
            return Err(Refusal::window(
                "the queue pair was not created for windows; see `QpOptions::windows`",
            ));
        }
        let flags = self.renew_sends(if signalled { flag::COMPLETION } else { 0 });
        flags.ok_or_else(|| self.why_not(&self.sends, QpState::ReadyToSend))
    }

    /// # Safety
    /// The request has just been [admitted](Self::admit_key_change), and the window of `hold` owns what it opens.
    unsafe fn change_key(&mut self, id: u64, change: &KeyChange, flags: u8, hold: WindowHold) {
        let operation = match change {
            KeyChange::Bind { .. } => Operation::Bind,
            _ => Operation::Invalidate,
        };
        if let QpRings::Rxe(qp) = &self.rings {
            hold.keep_alive(&qp.object);
        }
        // SAFETY: there is room.
        let record = |counter| unsafe { self.sends.push(counter, Record::for_window(id, hold, operation)) };
        // SAFETY: passed on to the caller.
        unsafe { self.rings.change_key(change, flags, record) };
        // The next request leaves the fast path, and gets its fence there.
        self.owes_fence = true;
        self.sends.allow(0);
    }
}
