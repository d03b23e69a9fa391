//! The memory that holds the messages, and the one place where requests are built.

use anyhow::{Context, Result, ensure};
use bareverbs::{
    Access, DeviceBuffer, ExposedBuffer, MemoryOptions, Pages, RawSegment, Refusal, RemoteBuffer, Request,
};
use bareverbs_peer::cuda::Gpu;

use super::pipe::{Pipe, Queue};
use crate::bench::pattern::Pattern;
use crate::bench::side::Run;

/// What a request does, and how its data travels.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Write,
    WriteInline,
    Send,
    SendInline,
    Read,
    FetchAdd,
    CompareSwap,
}

/// Where the messages of one queue pair lie, here and at the peer.
#[derive(Debug, Clone, Copy)]
pub struct Route {
    /// The offset of the slots that this side's requests read or fill.
    pub own: usize,
    /// The offset of the slots that the peer's requests reach.
    pub target: usize,
    pub remote: RemoteBuffer,
    pub sent: Pattern,
    pub received: Pattern,
}

/// The messages: their shape, and the memory that holds them.
pub struct Messages {
    pub shape: Shape,
    pub size: usize,
    /// The distance from one slot to the next, and that of the first slot from the end of the last.
    pub stride: usize,
    pub area: usize,
    /// What a receive holds before its message: room for a datagram's route header.
    pub header: usize,
    pub verify: bool,
    /// What travels inline, and where `--verify` builds and checks a message.
    pub scratch: Vec<u8>,
    pub memory: ExposedBuffer,
    /// Where the messages are in place of `memory`, under `--use-cuda`.
    pub on_gpu: Option<DeviceBuffer>,
    pub address: u64,
    pub lkey: u32,
}

impl Messages {
    #[inline(always)]
    fn segment(&self, offset: usize, len: usize) -> RawSegment {
        // SAFETY: the memory is never a Rust reference, and the link drops its queue pairs before it.
        unsafe { RawSegment::new(self.address + offset as u64, len as u32, self.lkey) }
    }

    /// The slot behind the one at `slot`.
    #[inline(always)]
    pub fn next_slot(&self, slot: usize) -> usize {
        if slot + self.stride == self.area { 0 } else { slot + self.stride }
    }

    pub fn is_inline(&self) -> bool {
        matches!(self.shape, Shape::WriteInline | Shape::SendInline)
    }

    /// Posts message `number` from `slot`. Its completion's id is the count of messages up to and with it.
    #[inline(always)]
    pub fn post(
        &self,
        queue: &mut impl Queue,
        route: &Route,
        (number, slot): (u64, usize),
        signalled: bool,
    ) -> Result<(), Refusal> {
        let (data, inline, id) = (self.segment(route.own + slot, self.size), &self.scratch[..], number + 1);
        // A verified atomic counts in one word.
        let is_counter = self.verify && matches!(self.shape, Shape::FetchAdd | Shape::CompareSwap);
        let address = route.remote.address().wrapping_add(if is_counter { 0 } else { slot as u64 });
        let remote = RemoteBuffer::new(address, u64::MAX, route.remote.rkey());
        match self.shape {
            Shape::Write => queue.put(Request::write(data, remote).id(id).signalled(signalled)),
            Shape::WriteInline => queue.put(Request::write(inline, remote).id(id).signalled(signalled)),
            Shape::Send => queue.put(Request::send(data).id(id).signalled(signalled)),
            Shape::SendInline => queue.put(Request::send(inline).id(id).signalled(signalled)),
            Shape::Read => queue.put(Request::read(data, remote).id(id).signalled(signalled)),
            Shape::FetchAdd => queue.put(Request::fetch_add(data, remote, 1).id(id).signalled(signalled)),
            Shape::CompareSwap => {
                queue.put(Request::compare_swap(data, remote, number, id).id(id).signalled(signalled))
            }
        }
    }

    /// Posts a receive into `slot`, which is also its id.
    #[inline(always)]
    pub fn post_receive(&self, qp: &mut Pipe, route: &Route, slot: usize) -> Result<(), Refusal> {
        qp.post_receive(slot as u64, self.segment(route.target + slot, self.stride))
    }
}

/// Memory for the messages: on the host, or on the GPU and then a token amount on the host.
pub fn allocate(
    run: &Run<'_>,
    len: usize,
    rights: Access,
    needs_cpu: bool,
) -> Result<(ExposedBuffer, Option<DeviceBuffer>)> {
    if let Some(ordinal) = run.local.use_cuda {
        ensure!(
            !needs_cpu,
            "--use-cuda rules out --verify, --inline-size and write-lat, in which the CPU touches the messages"
        );
        let on_gpu =
            Gpu::open(ordinal).and_then(|gpu| gpu.alloc(run.device, len, rights)).context("--use-cuda")?;
        return Ok((run.device.expose(1, Access::empty())?, Some(on_gpu)));
    }
    let pages = if run.local.use_hugepages { Pages::Huge } else { Pages::Normal };
    let memory = run.device.expose_with(len, rights, &MemoryOptions::new().pages(pages))?;
    // Pages that were never written would all be the kernel's one page of zeros, which flatters a copy.
    (0..len).step_by(4096).try_for_each(|offset| memory.write(offset, &[0]))?;
    Ok((memory, None))
}
