//! Type 2 memory windows: access that is granted for one transfer, and revoked.

use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::{fmt, mem};

use bareverbs_mlx5::wqe::DataSegment;
use bareverbs_uverbs::abi::verbs::access;
use bareverbs_uverbs::{Object, Region};

use super::WindowKeys;
use crate::provider::QpObject;
use crate::{AnyBuffer, Device, Error, Held, Refusal, Result, lock};

/// A key that opens one buffer to the peer of one queue pair, from its [bind](crate::QueuePair::post_bind) until
/// it is invalidated. Meanwhile it owns that buffer.
///
/// Either this side [invalidates](crate::QueuePair::post_invalidate) it, or the peer does with a
/// [send](crate::Request::send_with_invalidate), but never both. Once that completion has been polled,
/// [`release`](Self::release) gives the buffer back, and the window can be bound again. On mlx5 neither step
/// enters the kernel. Dropping a window destroys it, and only then frees its buffer.
///
/// ```no_run
/// # use bareverbs::{Access, Buffer, CompletionQueue, Descriptor, QueuePair, Request};
/// # fn grant(qp: &mut QueuePair, cq: &mut CompletionQueue, buffer: Buffer) -> bareverbs::Result<()> {
/// let mut window = qp.device().window()?;
/// let remote = qp.post_bind(None, &mut window, buffer, Access::WRITE)?;
/// qp.post_receive(1, ())?;
/// qp.post(Request::send(remote.to_bytes().as_slice()).unsignalled())?;
/// // The peer writes, and then answers with `Request::send_with_invalidate((), remote.rkey())`.
/// cq.wait(std::time::Duration::from_secs(5))?.check()?;
/// let written: Option<Buffer> = window.release();
/// # Ok(()) }
/// ```
pub struct Window {
    core: Arc<Core>,
    key: u32,
    bound: Option<Bound>,
}

/// What a window owns from its bind on. The region goes before the buffer.
struct Bound {
    /// See [`Window::confine`].
    _region: Option<Region>,
    buffer: AnyBuffer,
    /// The queue pair to whose peer it is open.
    qp_number: u32,
}

/// What requests in flight keep alive. Were the window destroyed under them, they could change whichever key
/// took its number next.
#[repr(align(16))]
struct Core {
    object: Object,
    /// One of [`invalidation`].
    invalidation: AtomicU8,
    /// The buffer of a window that has been dropped.
    orphan: Mutex<Option<Bound>>,
    device: Device,
    /// See [`WindowHold::keep_alive`].
    queue_pair: Mutex<Option<Arc<QpObject>>>,
}

/// How far a local invalidation has come.
mod invalidation {
    pub(super) const NONE: u8 = 0;
    pub(super) const IN_FLIGHT: u8 = 1;
    pub(super) const DONE: u8 = 2;
}

impl Device {
    /// Allocates a window, which opens nothing yet.
    pub fn window(&self) -> Result<Window> {
        let named = |error: Error| error.context(self.name());
        let (object, key) = self.uverbs().alloc_window(&self.domain).map_err(|cause| named(cause.into()))?;
        self.window_keys().map_err(named)?;
        let invalidation = AtomicU8::new(invalidation::NONE);
        let core = Core {
            object,
            invalidation,
            orphan: Mutex::default(),
            device: self.clone(),
            queue_pair: Mutex::default(),
        };
        Ok(Window { core: Arc::new(core), key, bound: None })
    }
}

impl Window {
    /// Its key, whose low byte changes with every bind.
    pub fn rkey(&self) -> u32 {
        self.key
    }

    /// Whether it owns a buffer, and so cannot be bound.
    pub fn has_buffer(&self) -> bool {
        self.bound.is_some()
    }

    /// Whether the peer may still reach its buffer, as far as the completions polled so far say.
    pub fn is_open(&self) -> bool {
        self.has_buffer()
            && match self.core.invalidation.load(Ordering::Acquire) {
                invalidation::NONE => !self.keys().was_invalidated_by_peer(self.key),
                state => state == invalidation::IN_FLIGHT,
            }
    }

    /// Takes the buffer back, if it is a `B` and the window is no longer [open](Self::is_open).
    pub fn release<B: Held>(&mut self) -> Option<B> {
        self.bound.as_ref().filter(|bound| bound.buffer.is::<B>())?;
        self.release_any()?.downcast().ok()
    }

    /// Takes the buffer back, of whichever kind, if the window is no longer [open](Self::is_open).
    pub fn release_any(&mut self) -> Option<AnyBuffer> {
        if self.is_open() { None } else { self.bound.take().map(|bound| bound.buffer) }
    }

    /// Destroys the window, open or not, and returns its buffer. That is the way to it after a failure.
    ///
    /// It fails if the kernel refuses, and until every request that names the window has been polled, has been
    /// covered by a later completion, or has gone with a reset or the drop of its queue pair.
    pub fn close(mut self) -> Result<Option<AnyBuffer>, Self> {
        match Arc::get_mut(&mut self.core).map(|core| core.object.destroy()) {
            Some(Ok(())) => Ok(self.bound.take().map(|bound| bound.buffer)),
            _ => Err(self),
        }
    }

    pub(crate) fn check_bind(&self, device: &Device) -> Result<(), Refusal> {
        self.check_domain(device)?;
        if self.has_buffer() {
            Err(Refusal::window("the window still owns a buffer; release that first"))
        } else if device.uverbs().process().is_current()
            && self.keys().has_stale_invalidation(self.keys().successor(self.key))
        {
            Err(Refusal::window(
                "the peer invalidated the window over 100 binds ago; poll that completion first",
            ))
        } else {
            Ok(())
        }
    }

    pub(crate) fn check_invalidate(&self, device: &Device, qp_number: u32) -> Result<(), Refusal> {
        self.check_domain(device)?;
        match &self.bound {
            _ if self.core.invalidation.load(Ordering::Acquire) == invalidation::IN_FLIGHT => {
                Err(Refusal::window("the window is being invalidated already"))
            }
            Some(bound) if self.is_open() && bound.qp_number == qp_number => Ok(()),
            _ => Err(Refusal::window("the window is not open to this queue pair's peer")),
        }
    }

    fn check_domain(&self, device: &Device) -> Result<(), Refusal> {
        match Arc::ptr_eq(&self.core.device.domain, &device.domain) {
            true => Ok(()),
            false => Err(Refusal::window("the window belongs to another device or domain")),
        }
    }

    /// Soft-RoCE checks a peer's request against the range of the window's region, and not against the window's
    /// own. So there each bind gets a region that ends where `memory` does.
    ///
    /// # Safety
    /// On Soft-RoCE, `memory` is host memory: the address of any other could be that of a borrowed buffer.
    /// The region is dropped, or passed to [`begin_bind`](Self::begin_bind) with the buffer of `memory`.
    pub(crate) unsafe fn confine(&self, memory: &DataSegment) -> Result<Option<Region>, Refusal> {
        let device = &self.core.device;
        if device.mlx5().is_some() {
            return Ok(None);
        }
        let (address, len) = (memory.address.get(), memory.len.get().into());
        // SAFETY: the buffer outlives the region, which by itself opens nothing.
        let region = unsafe {
            device.uverbs().register(&device.domain, address, len, access::LOCAL_WRITE | access::MW_BIND)
        };
        region.map(Some).map_err(|_| {
            Refusal::window("Soft-RoCE cannot register the window's range once more; check `ulimit -l`")
        })
    }

    /// Takes `buffer` and the next key, for a bind that is certain to be posted.
    pub(crate) fn begin_bind(
        &mut self,
        buffer: AnyBuffer,
        region: Option<Region>,
        qp_number: u32,
    ) -> WindowHold {
        self.key = self.keys().successor(self.key);
        self.keys().note_bind(self.key);
        self.core.invalidation.store(invalidation::NONE, Ordering::Relaxed);
        self.bound = Some(Bound { _region: region, buffer, qp_number });
        WindowHold(Arc::clone(&self.core))
    }

    pub(crate) fn begin_invalidation(&mut self) -> WindowHold {
        self.core.invalidation.store(invalidation::IN_FLIGHT, Ordering::Relaxed);
        WindowHold(Arc::clone(&self.core))
    }

    fn keys(&self) -> &WindowKeys {
        self.core.device.adapter.window_keys.get().expect("the first window made the table")
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        match self.bound.take() {
            Some(bound) if self.core.object.context().process().is_current() => {
                *lock(&self.core.orphan) = Some(bound);
            }
            // In a child, the window stays open in the parent, and the lock's holder may no longer exist.
            bound => mem::forget(bound),
        }
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        if self.object.destroy().is_err() {
            mem::forget(self.orphan.get_mut().unwrap_or_else(PoisonError::into_inner).take());
        }
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Window({:#x}, {})", self.key, if self.is_open() { "open" } else { "closed" })
    }
}

/// What a queue keeps of a window while a bind or an invalidation is in flight.
#[repr(transparent)]
pub(crate) struct WindowHold(Arc<Core>);

impl WindowHold {
    /// Soft-RoCE cannot destroy a queue pair to which a window is bound: it waits for 50 s, and then warns and
    /// frees it under the window. So a queue pair that is dropped stays, reset, until the window has gone or is
    /// bound elsewhere.
    pub(crate) fn keep_alive(&self, queue_pair: &Arc<QpObject>) {
        *lock(&self.0.queue_pair) = Some(Arc::clone(queue_pair));
    }

    /// Records how the invalidation ended. After a failure nothing is known, so the window counts as open.
    pub(crate) fn end_invalidation(self, succeeded: bool) {
        self.0
            .invalidation
            .store(if succeeded { invalidation::DONE } else { invalidation::NONE }, Ordering::Release);
    }
}

impl fmt::Debug for WindowHold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("WindowHold")
    }
}
