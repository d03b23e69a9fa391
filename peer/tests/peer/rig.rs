//! A peer that remembers its hooks' calls, and queues on a device whose side the test plays.

use std::alloc::{self, Layout};
use std::fmt::Debug;
use std::num::NonZeroU64;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bareverbs::CqeSize;
use bareverbs::{Completion, CqOptions, Device, Error, ErrorKind, QpOptions, Request, Result};
use bareverbs_peer::*;
use bareverbs_tests::null::NullDevice;

pub const PATIENCE: Duration = Duration::from_secs(120);

/// The ids that a [`Rig`]'s regions get, in the order of their registration.
pub const RING: u64 = 1;
pub const SLOTS: u64 = 2;
pub const RECORD: u64 = 3;
pub const REGISTER: u64 = 4;
pub const COPIES: u64 = 5;

/// CQE opcodes.
pub const SENT: u8 = 0;
pub const SEND_FAILED: u8 = 13;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Call {
    Allocate(usize, BufferRequest),
    Release(usize),
    Register(Region),
    Unregister(Region),
}

#[derive(Clone)]
pub struct Recorder {
    pub capabilities: Capabilities,
    pub max_copy_bytes: usize,
    pub allocates: bool,
    /// Its buffers begin this far behind an aligned address.
    pub misalignment: usize,
    /// It refuses the registration that would get this id.
    pub refuses: u64,
    pub calls: Arc<Mutex<Vec<Call>>>,
}

impl Recorder {
    pub fn lacking(missing: Capabilities) -> Self {
        let (capabilities, calls) = (Capabilities::all() - missing, Arc::default());
        Self { capabilities, max_copy_bytes: 256, allocates: false, misalignment: 0, refuses: 0, calls }
    }

    pub fn able() -> Self {
        Self::lacking(Capabilities::empty())
    }

    pub fn calls(&self) -> Vec<Call> {
        self.calls.lock().unwrap().clone()
    }

    pub fn regions(&self) -> Vec<Region> {
        let registered = |call| if let Call::Register(region) = call { Some(region) } else { None };
        self.calls().into_iter().filter_map(registered).collect()
    }

    /// How many regions and buffers have yet to be given back.
    pub fn outstanding(&self) -> isize {
        let sign = |call: &Call| if matches!(call, Call::Allocate(..) | Call::Register(_)) { 1 } else { -1 };
        self.calls().iter().map(sign).sum()
    }

    fn layout(&self, request: &BufferRequest) -> Layout {
        Layout::from_size_align(request.len + self.misalignment, request.align).unwrap()
    }
}

// SAFETY: its buffers come from the global allocator.
unsafe impl Peer for Recorder {
    fn name(&self) -> &str {
        "the recorder"
    }

    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn max_copy_bytes(&self) -> usize {
        self.max_copy_bytes
    }

    fn allocate(&self, request: &BufferRequest) -> Result<Option<NonNull<u8>>> {
        // SAFETY: the buffer lies inside a new allocation, which is not empty.
        Ok(self.allocates.then(|| unsafe {
            let buffer = NonNull::new(alloc::alloc(self.layout(request))).unwrap().add(self.misalignment);
            buffer.write_bytes(0xa5, request.len);
            self.calls.lock().unwrap().push(Call::Allocate(buffer.addr().get(), *request));
            buffer
        }))
    }

    unsafe fn release(&self, buffer: NonNull<u8>, request: &BufferRequest) {
        self.calls.lock().unwrap().push(Call::Release(buffer.addr().get()));
        // SAFETY: this undoes `allocate`.
        unsafe { alloc::dealloc(buffer.sub(self.misalignment).as_ptr(), self.layout(request)) }
    }

    unsafe fn register(&self, region: &Region) -> Result<NonZeroU64> {
        let id = self.regions().len() as u64 + 1;
        if id == self.refuses {
            return Err(Error::new(ErrorKind::Exhausted, "its aperture is full"));
        }
        self.calls.lock().unwrap().push(Call::Register(*region));
        Ok(NonZeroU64::new(id).unwrap())
    }

    unsafe fn unregister(&self, id: NonZeroU64, region: &Region) {
        assert_eq!(self.regions()[id.get() as usize - 1], *region);
        self.calls.lock().unwrap().push(Call::Unregister(*region));
    }
}

/// One connected queue pair and its completion queue, on a [`NullDevice`].
pub struct Rig {
    pub qp: PeerQueuePair,
    pub cq: PeerCompletionQueue,
    pub peer: PeerContext,
    pub device: Device,
    pub recorder: Recorder,
    regions: Vec<Region>,
    stride: usize,
    /// The CQEs written so far.
    pub written: u64,
}

/// What a [`Rig`]'s queue pair holds. Its completion queue has [`ENTRIES`].
pub const DEPTH: u32 = 6;
pub const ENTRIES: u64 = 8;

pub fn qp_options() -> QpOptions {
    QpOptions::new().send_depth(DEPTH).receive_depth(0).inline_bytes(400)
}

pub fn cq_options(size: CqeSize) -> CqOptions {
    CqOptions::new().capacity(DEPTH).entry_size(size)
}

impl Rig {
    pub fn new() -> Self {
        Self::with(Recorder::able(), CqeSize::Bytes64, &qp_options())
    }

    pub fn with(recorder: Recorder, size: CqeSize, options: &QpOptions) -> Self {
        let (device, peer) = (NullDevice::open().1, PeerContext::new(recorder.clone()));
        let cq = peer.completion_queue(&device, &cq_options(size)).unwrap();
        let mut qp = peer.queue_pair(&device, &cq, options).unwrap();
        qp.connect(&qp.endpoint()).unwrap();
        assert_eq!(u64::from(cq.entries()), ENTRIES);
        Self {
            qp,
            cq,
            peer,
            device,
            regions: recorder.regions(),
            recorder,
            stride: size as usize,
            written: 0,
        }
    }

    /// Posts an inline send.
    pub fn post(&mut self, id: u64, len: usize) {
        self.qp.post(Request::send(&[id as u8; 400][..len]).id(id)).unwrap();
    }

    /// Commits into a new list.
    pub fn commit(&mut self) -> List {
        let mut list = List::new(&self.peer);
        list.send(self.qp.commit(&mut storage()).unwrap());
        list
    }

    /// Peeks into a new list.
    pub fn peek(&mut self, position: Position) -> List {
        let mut list = List::new(&self.peer);
        list.wait(self.cq.peek(position, &mut storage()).unwrap());
        list
    }

    /// Writes the next CQE as a card does: all of it, with the parity of the lap in the last byte.
    pub fn complete(&mut self, opcode: u8, counter: u16) {
        self.complete_for(0, opcode, counter);
    }

    pub fn complete_for(&mut self, user_index: u32, opcode: u8, counter: u16) {
        let mut body = [0; 63];
        body[32..36].copy_from_slice(&user_index.to_be_bytes());
        body[60..62].copy_from_slice(&counter.to_be_bytes());
        let end = (self.written % ENTRIES + 1) as usize * self.stride;
        let owner = (self.written / ENTRIES % 2) as u8;
        // SAFETY: the entry is in the ring.
        unsafe {
            self.pointer(RING, end - 64).copy_from_nonoverlapping(body.as_ptr(), body.len());
            AtomicU8::from_ptr(self.pointer(RING, end - 1)).store(opcode << 4 | owner, Ordering::Release);
        }
        self.written += 1;
    }

    pub fn read(&self, region: u64, offset: usize, len: usize) -> Vec<u8> {
        assert!(offset + len <= self.regions[region as usize - 1].len);
        // SAFETY: the range is in a region, and no other thread uses it.
        unsafe { std::slice::from_raw_parts(self.pointer(region, offset), len) }.to_vec()
    }

    /// The send counter in the doorbell record.
    pub fn record(&self) -> u32 {
        u32::from_be_bytes(self.read(RECORD, 4, 4).try_into().unwrap())
    }

    /// The WQE that begins at this block.
    pub fn wqe(&mut self, counter: u16) -> Vec<u8> {
        // SAFETY: the ring is only read.
        let raw = unsafe { self.qp.inner_mut().raw() }.unwrap();
        raw.send.copy_wqe(bareverbs::mlx5::WqeCounter::new(counter))
    }

    fn pointer(&self, region: u64, offset: usize) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.regions[region as usize - 1].address + offset)
    }
}

pub fn storage() -> [Op; 3] {
    Default::default()
}

/// The blocks of an inline send.
pub fn blocks(len: usize) -> u16 {
    if len == 0 { 1 } else { (16 + 4 + len).div_ceil(64) as u16 }
}

/// A descriptor as the numbers of PeerDirect Async: its code, its target's id and offset, and its data.
pub fn numbers(op: &Op) -> (u32, u64, usize, u64) {
    let (target, data) = match *op {
        Op::Fence(flags) => return (op.code(), 0, 0, flags.bits().into()),
        Op::Store64 { target, value } => (target, value),
        Op::CopyBlock { target, len, .. } => (target, len as u64),
        Op::Store32 { target, value } | Op::PollGeq { target, value } => (target, value.into()),
        Op::PollAnd { target, mask } | Op::PollNor { target, mask } => (target, mask.into()),
        _ => panic!("{op:?} is new"),
    };
    (op.code(), target.id().get(), target.offset(), data)
}

/// Runs a list on this thread, up to a poll that would wait, and gives up the rest. Returns whether all ran.
pub fn try_run(list: &mut List) -> Result<bool> {
    let mut list = list.hand_over(StreamId::unique())?;
    // SAFETY: the descriptors run once and in order, and only a step's first can stop it.
    unsafe {
        let (all, ran) =
            (list.steps().len(), list.steps().take_while(|ops| ops.iter().all(|op| op.try_run())).count());
        list.truncate(ran);
        list.finish();
        Ok(ran == all)
    }
}

#[track_caller]
pub fn run(mut list: List) {
    assert!(try_run(&mut list).unwrap(), "a poll would wait");
}

pub fn ids(completions: &[Completion]) -> Vec<u64> {
    completions.iter().map(Completion::id).collect()
}

#[track_caller]
pub fn assert_refused<T: Debug, E: Into<Error>>(result: Result<T, E>, kind: ErrorKind, words: &str) {
    let error: Error = result.map_err(Into::into).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}
