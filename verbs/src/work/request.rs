//! A request for the send queue.

use bareverbs_mlx5::wqe::{self, Data, Opcode, RemoteAddress, flag};

use super::SendLimits;
use crate::{Operation, Refusal, RemoteBuffer, Sink, Source};

/// A send, a write, a read or an atomic, ready to be [posted](crate::QueuePair::post).
///
/// It is signalled, and its id is 0, unless it is told otherwise. Built in the call to `post`, it costs
/// nothing: the compiler turns it into the WQE's bytes.
#[derive(Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct Request<P> {
    pub(crate) wqe: wqe::Request,
    pub(crate) operation: Operation,
    pub(crate) id: u64,
    remote_len: u64,
    pub(crate) payload: P,
}

impl<P: Source> Request<P> {
    #[inline(always)]
    fn new(operation: Operation, opcode: Opcode, payload: P) -> Self {
        let mut wqe = wqe::Request::new(opcode);
        wqe.flags = flag::COMPLETION;
        Self { wqe, operation, id: 0, remote_len: u64::MAX, payload }
    }

    #[inline(always)]
    fn aimed_at(mut self, remote: RemoteBuffer) -> Self {
        self.wqe.remote = RemoteAddress::new(remote.address(), remote.rkey());
        self.remote_len = remote.len();
        self
    }

    #[inline(always)]
    fn carrying(mut self, immediate: u32) -> Self {
        self.wqe.immediate = immediate;
        self
    }

    /// Sends `data` into the peer's next receive.
    #[inline(always)]
    pub fn send(data: P) -> Self {
        Self::new(Operation::Send, Opcode::Send, data)
    }

    /// Sends `data`, and a number that the peer finds in its completion. The number is big-endian on the wire.
    #[inline(always)]
    pub fn send_with_immediate(data: P, immediate: u32) -> Self {
        Self::new(Operation::Send, Opcode::SendWithImmediate, data).carrying(immediate)
    }

    /// Sends `data`, and invalidates the peer's [window](crate::Window) with this key. Reads of that window that
    /// are still in flight need the request to be [fenced](Self::fenced).
    #[inline(always)]
    pub fn send_with_invalidate(data: P, rkey: u32) -> Self {
        Self::new(Operation::Send, Opcode::SendWithInvalidate, data).carrying(rkey)
    }

    /// Writes `data` to the start of `to`. The peer is not told.
    #[inline(always)]
    pub fn write(data: P, to: RemoteBuffer) -> Self {
        Self::new(Operation::Write, Opcode::Write, data).aimed_at(to)
    }

    /// Writes `data` to the start of `to`, and then completes the peer's next receive with a number.
    #[inline(always)]
    pub fn write_with_immediate(data: P, to: RemoteBuffer, immediate: u32) -> Self {
        Self::new(Operation::Write, Opcode::WriteWithImmediate, data).aimed_at(to).carrying(immediate)
    }

    /// Sets the number that the completion reports.
    #[inline(always)]
    pub fn id(mut self, id: u64) -> Self {
        self.id = id;
        self
    }

    /// Chooses whether the device writes a completion when the request succeeds.
    ///
    /// An unsignalled request completes along with the next signalled one. It is reported only if it fails,
    /// has a buffer to give back, or fills the send queue: that request is always signalled.
    #[inline(always)]
    pub fn signalled(self, signalled: bool) -> Self {
        self.with_flag(flag::COMPLETION, signalled)
    }

    /// Short for `signalled(false)`.
    #[inline(always)]
    pub fn unsignalled(self) -> Self {
        self.signalled(false)
    }

    /// Holds the request back until all earlier reads and atomics have completed.
    #[inline(always)]
    pub fn fenced(self) -> Self {
        self.with_flag(flag::FENCE, true)
    }

    /// Wakes a peer that [waits for solicited completions](crate::CompletionQueue::arm_solicited).
    #[inline(always)]
    pub fn solicited(self) -> Self {
        self.with_flag(flag::SOLICITED, true)
    }

    #[inline(always)]
    fn with_flag(mut self, flag: u8, set: bool) -> Self {
        self.wqe.flags = self.wqe.flags & !flag | if set { flag } else { 0 };
        self
    }

    /// Most of this vanishes at compile time, since the opcode and often the length are constants.
    #[inline(always)]
    pub(crate) fn check(&self, limits: &SendLimits) -> Result<(), Refusal> {
        let (opcode, len) = (self.wqe.opcode, self.payload.byte_len());
        self.payload.check(limits)?;
        if len as u64 > self.remote_len {
            return Err(Refusal::RemoteTooShort { given: len, limit: self.remote_len });
        }
        if opcode == Opcode::Read || opcode.is_atomic() {
            if !limits.transport.is_reliable() {
                return Err(Refusal::NotOnTransport {
                    transport: limits.transport,
                    operation: self.operation,
                });
            }
            self.payload.check_as_sink(limits)?;
        }
        if opcode == Opcode::SendWithInvalidate && !limits.transport.is_reliable() {
            return Err(Refusal::NotOnTransport {
                transport: limits.transport,
                operation: Operation::Invalidate,
            });
        }
        let address = self.wqe.remote.address.get();
        match opcode.is_atomic() {
            true if !limits.atomics => Err(Refusal::NoAtomics),
            true if len != size_of::<u64>() || !address.is_multiple_of(8) => {
                Err(Refusal::BadAtomic { len, address })
            }
            // The send ring has no room for both its operands and a full list.
            true if matches!(self.payload.data(), Data::Segments([_, _, ..])) => Err(Refusal::SplitAtomic),
            _ => Ok(()),
        }
    }

    /// Whether its response may arrive in a CQE that it has not asked for. It has a buffer to give back, so
    /// signalling it adds no completion.
    #[inline(always)]
    pub(crate) fn lacks_signal(&self, limits: &SendLimits) -> bool {
        (self.wqe.opcode == Opcode::Read || self.wqe.opcode.is_atomic())
            && self.wqe.flags & flag::COMPLETION == 0
            && limits.scatters
            && self.payload.byte_len() != 0
    }
}

/// A request but for its payload, in another layout. Handing this to an out-of-line function, and not the request
/// itself, lets the compiler store it on that path alone.
pub(crate) struct Parts {
    numbers: [u64; 5],
    keys: [u32; 2],
    flags: u8,
    opcode: Opcode,
    operation: Operation,
}

impl<P> Request<P> {
    #[inline(always)]
    pub(crate) fn into_parts(self) -> (Parts, P) {
        let wqe::Request { opcode, flags, immediate, remote, atomic, .. } = self.wqe;
        let numbers =
            [self.id, self.remote_len, remote.address.get(), atomic.swap_or_add.get(), atomic.compare.get()];
        (
            Parts { numbers, keys: [remote.rkey.get(), immediate], flags, opcode, operation: self.operation },
            self.payload,
        )
    }

    #[inline(always)]
    pub(crate) fn from_parts(parts: Parts, payload: P) -> Self {
        let Parts {
            numbers: [id, remote_len, address, operand, compare],
            keys: [rkey, immediate],
            flags,
            opcode,
            operation,
        } = parts;
        let mut wqe = wqe::Request::new(opcode);
        (wqe.flags, wqe.immediate, wqe.remote) = (flags, immediate, RemoteAddress::new(address, rkey));
        wqe.atomic = wqe::Atomic { swap_or_add: operand.into(), compare: compare.into() };
        Self { wqe, operation, id, remote_len, payload }
    }
}

impl<P: Sink> Request<P> {
    /// Fills `into` from the start of `from`.
    #[inline(always)]
    pub fn read(into: P, from: RemoteBuffer) -> Self {
        Self::new(Operation::Read, Opcode::Read, into).aimed_at(from)
    }

    /// Stores `new` in the word at `at` if it equals `expected`. The 8 bytes of `old` receive what was there.
    #[inline(always)]
    pub fn compare_swap(old: P, at: RemoteBuffer, expected: u64, new: u64) -> Self {
        let mut request = Self::new(Operation::CompareSwap, Opcode::CompareSwap, old).aimed_at(at);
        request.wqe.atomic = wqe::Atomic { swap_or_add: new.into(), compare: expected.into() };
        request
    }

    /// Adds `addend` to the word at `at`, wrapping. The 8 bytes of `old` receive what was there.
    #[inline(always)]
    pub fn fetch_add(old: P, at: RemoteBuffer, addend: u64) -> Self {
        let mut request = Self::new(Operation::FetchAdd, Opcode::FetchAdd, old).aimed_at(at);
        request.wqe.atomic.swap_or_add = addend.into();
        request
    }
}
