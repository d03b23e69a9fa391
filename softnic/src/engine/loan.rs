//! Long messages in one copy: a packet names memory that the peer has mapped, and the peer copies it out.
//!
//! No process ever writes to another's memory, so one that is stopped in mid-copy can spoil nothing. Nor does the
//! lender wait for it: when a key or a request ends early, the loan is recalled. The borrower checks for that
//! between loading each block and storing it, so it never delivers a byte that was written after the recall.

use bareverbs_mlx5::cqe::Syndrome;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::keys::Lendable;
use super::link::SLOTS;
use super::memory::Payload;
use super::packet::{Header, Kind, flag};
use super::{Core, Host, Link, LinkId, Links};

/// Anything shorter is copied through the link's ring.
pub(crate) const MIN_LOAN_BYTES: usize = 512;
/// The most that one packet lends, which bounds how long its copy holds the engine.
pub const MAX_LOAN_BYTES: usize = 256 << 10;

/// What a packet with [`flag::LENT`] has in place of its data.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Loan {
    /// In the lender's shared memory.
    offset: u64,
    len: u64,
}

/// What the lender remembers of a loan.
pub(super) struct Lent {
    packet: u64,
    qp: u32,
    is_response: bool,
    /// The indices of the key that was named, and of the region under it.
    keys: [u32; 2],
}

impl Link {
    /// Sends `prefix`, and a loan of the first `len` bytes of `memory`. Returns whether there was room.
    pub(super) fn lend(&mut self, header: Header, prefix: &[u8], memory: Lendable, len: usize) -> bool {
        let (packet, loan) = (self.packets_sent(), Loan { offset: memory.offset, len: len as u64 });
        let packet_len = prefix.len() + size_of::<Loan>();
        if self.reserve(packet_len).is_none() {
            return false;
        }
        self.forget_returned_loans();
        self.outgoing.lend(packet);
        let is_response = header.kind == Kind::Response.code();
        self.loans.push_back(Lent { packet, qp: header.source, is_response, keys: memory.keys });
        let fill = |room: &mut [u8]| {
            room[..prefix.len()].copy_from_slice(prefix);
            loan.write_to_suffix(room).map_err(drop)
        };
        self.send(Header { flags: header.flags | flag::LENT, ..header }, packet_len, fill).is_some()
    }

    fn forget_returned_loans(&mut self) {
        let (freed, sent) = (&self.freed, self.packets_sent());
        let is_returned = |lent: &mut Lent| freed.covers(lent.packet) || sent - lent.packet > SLOTS as u64;
        while self.loans.pop_front_if(is_returned).is_some() {}
    }

    /// `reason` is the syndrome of a read whose response is among them.
    pub(super) fn recall(&mut self, reason: Syndrome, is_wanted: impl Fn(&Lent) -> bool) {
        if self.loans.is_empty() {
            return;
        }
        self.outgoing.read_freed(&mut self.freed);
        self.forget_returned_loans();
        for lent in self.loans.iter().filter(|lent| is_wanted(lent)) {
            self.outgoing.recall(lent.packet, reason.code());
        }
    }
}

impl Drop for Link {
    /// The peer may outlive the link, with packets that it has yet to handle.
    fn drop(&mut self) {
        self.recall(Syndrome::RetriesExceeded, |_| true);
    }
}

impl Links {
    /// Recalls what has been lent through the key whose upper 24 bits are `index`.
    pub(super) fn recall_key(&mut self, index: u32) {
        self.all
            .iter_mut()
            .for_each(|link| link.recall(Syndrome::RemoteAccess, |lent| lent.keys.contains(&index)));
    }

    /// Recalls the data of a queue pair's requests, or else that of its responses.
    pub(super) fn recall_qp(&mut self, qp: u32, responses: bool) {
        let is_wanted = |lent: &Lent| lent.qp == qp && lent.is_response == responses;
        self.all.iter_mut().for_each(|link| link.recall(Syndrome::RetriesExceeded, is_wanted));
    }
}

impl<H: Host> Core<H> {
    /// The data of the packet that is being handled, given what follows its prefix. It is `None` if the packet
    /// lends what cannot be reached.
    #[inline]
    pub(super) fn data_of<'a>(
        &mut self,
        link: LinkId,
        header: &Header,
        bytes: &'a [u8],
    ) -> Option<Payload<'a>> {
        if !header.has(flag::LENT) {
            return Some(Payload::Bytes(bytes));
        }
        let Loan { offset, len } = Loan::read_from_bytes(bytes).ok()?;
        let len = usize::try_from(len).ok().filter(|&len| len <= MAX_LOAN_BYTES)?;
        let (start, link) = (self.host.borrow(link, offset, len)?, self.links.get_mut(link)?);
        // SAFETY: `bytes` lie in the same mapping as the lane, so that outlives them.
        let lane = unsafe { &*std::ptr::from_ref(&*link.incoming) };
        // SAFETY: the host vouches for the memory until it is next asked to borrow, which is for another packet.
        Some(unsafe { Payload::lent(start, len, lane.loan(link.packets_received() - 1)) })
    }
}
