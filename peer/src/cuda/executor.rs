//! Running lists on a CUDA stream.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::time::Duration;
use std::{fmt, mem, ptr};

use bareverbs::{Error, ErrorKind, Result};

use super::Gpu;
use super::driver::{Handle, status};
use super::translate::{MemOp, translate};
use crate::op::has_reached;
use crate::patience::Patience;
use crate::{Commit, Flag, InFlight, List, StreamId, invalid};

/// The driver takes fewer than 256 operations in a call.
const MAX_BATCH: usize = 255;
const STREAM_NON_BLOCKING: u32 = 1;
/// How long a drop waits for the stream before it leaks what is left.
const DROP_TIMEOUT: Duration = Duration::from_secs(5);

/// Puts lists on a CUDA stream, in order with the kernels that you launch on it.
///
/// A stream cannot be stopped, so a wait ends only with its CQE; [failing](crate::PeerQueuePair::fail) a queue pair
/// brings one for each request. Dropping the executor waits five seconds for its lists, and leaks what they name
/// if they have not run by then.
pub struct CudaExecutor {
    gpu: Gpu,
    stream: Handle,
    owns_stream: bool,
    id: StreamId,
    /// Each batch ends by writing its number here, so that seeing what has run takes no call into the driver.
    progress: Flag,
    batches: u32,
    /// Each list, with the number of its last batch.
    running: VecDeque<(u32, InFlight)>,
    batch: Vec<MemOp>,
}

// SAFETY: a stream belongs to its context, not to a thread.
unsafe impl Send for CudaExecutor {}

impl Gpu {
    /// An executor on a new stream, which does not synchronize with the default one.
    pub fn executor(&self) -> Result<CudaExecutor> {
        // SAFETY: the stream is replaced before it is used.
        let mut executor = unsafe { self.executor_on(ptr::null_mut()) }?;
        // SAFETY: the result goes to the executor.
        self.context.call("create a stream", |driver| unsafe {
            (driver.create_stream)(&mut executor.stream, STREAM_NON_BLOCKING)
        })?;
        executor.owns_stream = true;
        Ok(executor)
    }

    /// An executor on a `CUstream` or `cudaStream_t` of yours.
    ///
    /// # Safety
    /// The stream is of this GPU's primary context, is not the per-thread default one, and outlives the executor.
    /// It is not being captured into a graph when a list is submitted, since descriptors must run exactly once.
    pub unsafe fn executor_on(&self, stream: *mut c_void) -> Result<CudaExecutor> {
        Ok(CudaExecutor {
            gpu: self.clone(),
            stream,
            owns_stream: false,
            id: StreamId::unique(),
            progress: self.peer.flag()?,
            batches: 0,
            running: VecDeque::new(),
            batch: Vec::with_capacity(MAX_BATCH),
        })
    }
}

impl CudaExecutor {
    /// The `CUstream`, to launch kernels on. It must not be destroyed, or be capturing when a list is submitted.
    pub fn stream(&self) -> *mut c_void {
        self.stream
    }

    /// Puts the list's steps on the stream, in as few `cuStreamBatchMemOp` calls as hold them, and leaves it empty.
    ///
    /// After a [refusal](List::hand_over) the list is as it was. If the driver refuses a call, the steps from that
    /// call on are [given up](InFlight::truncate), and the error says how many went before.
    pub fn submit(&mut self, list: &mut List) -> Result<()> {
        if !list.peer().is(&self.gpu.peer) {
            let (ours, theirs) = (self.gpu.peer.name(), list.peer().name());
            return Err(invalid(format_args!(
                "the list was made for another peer ({theirs}) than this {ours}"
            )));
        }
        self.reap();
        let mut list = list.hand_over(self.id)?;
        let (total, mut queued) = (list.steps().len(), 0);
        let outcome = self.queue(&list, &mut queued);
        // SAFETY: the driver checks a batch before it queues any of it, and no list is behind this one.
        unsafe { list.truncate(queued) };
        if queued > 0 {
            self.running.push_back((self.batches, list));
        } else {
            // SAFETY: it has no descriptors left.
            unsafe { list.finish() };
        }
        outcome.map_err(|error| error.context(format_args!("only {queued} of {total} steps were submitted")))
    }

    /// Counts in `queued` the steps that the driver has taken.
    fn queue(&mut self, list: &InFlight, queued: &mut usize) -> Result<()> {
        self.batch.clear();
        let total = list.steps().len();
        for (index, step) in list.steps().enumerate() {
            translate(step, &self.gpu.context.features, &mut self.batch);
            // A step takes no more operations than descriptors: a split store replaces the fence.
            if index + 1 == total || self.batch.len() + Commit::MAX_OPS >= MAX_BATCH {
                self.send_batch()?;
                *queued = index + 1;
            }
        }
        Ok(())
    }

    fn send_batch(&mut self) -> Result<()> {
        let number = self.batches.wrapping_add(1);
        self.batch.push(MemOp::write(self.progress.target(), number));
        // SAFETY: `running` is going to keep every address registered until the batch has run.
        self.gpu.context.call("queue stream memory operations", |driver| unsafe {
            (driver.run_batch)(self.stream, self.batch.len() as u32, self.batch.as_mut_ptr(), 0)
        })?;
        self.batches = number;
        self.batch.clear();
        Ok(())
    }

    /// Waits until the stream is empty, kernels included, and lets go of what its lists name. It reports a kernel
    /// that has crashed. After a timeout the stream goes on.
    pub fn synchronize(&mut self, timeout: Duration) -> Result<()> {
        let context = &self.gpu.context;
        let current = context.enter()?;
        // SAFETY: the stream outlives the executor.
        let query = || unsafe { (context.driver.query_stream)(self.stream) };
        let outcome =
            match Patience::new(timeout).until(|| Some(query()).filter(|&is| is != status::NOT_READY)) {
                Some(status) => context.driver.check("finish the stream", status),
                None => Err(Error::new(
                    ErrorKind::TimedOut,
                    format_args!("the stream of {} is still busy after {timeout:?}", context.name),
                )),
            };
        drop(current);
        self.reap();
        outcome
    }

    fn reap(&mut self) {
        let (progress, is_ours) = (self.progress.get(), self.gpu.peer.check_process().is_ok());
        while let Some((_, list)) =
            self.running.pop_front_if(|(last, _)| is_ours && has_reached(progress, *last))
        {
            // SAFETY: the stream has passed its last batch.
            unsafe { list.finish() };
        }
    }
}

impl Drop for CudaExecutor {
    fn drop(&mut self) {
        if !self.running.is_empty() && self.gpu.peer.check_process().is_ok() {
            let _ = self.progress.wait(self.batches, DROP_TIMEOUT);
            self.reap();
        }
        if !self.running.is_empty() {
            mem::forget((self.progress.clone(), self.gpu.clone()));
        }
        if self.owns_stream {
            // SAFETY: the stream is ours, and the driver keeps it until its work is done.
            let _ = self
                .gpu
                .context
                .call("destroy a stream", |driver| unsafe { (driver.destroy_stream)(self.stream) });
        }
    }
}

impl fmt::Debug for CudaExecutor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CudaExecutor").field(&self.gpu.peer.name()).field(&self.stream).finish()
    }
}
