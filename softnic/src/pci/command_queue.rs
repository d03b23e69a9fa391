//! The queue through which the driver hands commands to the firmware.
//!
//! A slot holds the first 16 bytes of a command and of its reply. The rest of each lies in a chain of blocks.

use bareverbs_mlx5::devx::Mailbox;
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned};

use super::memory::GuestMemory;

pub(super) const LOG_SLOTS: u32 = 5;
pub(super) const LOG_SLOT_BYTES: u32 = 6;

const HEAD_BYTES: usize = 16;
const BLOCK_DATA_BYTES: usize = 512;
const BLOCK_NEXT_OFFSET: u64 = 560;
/// Enough for the page list of 8 GiB.
const MAX_MAILBOX_BYTES: usize = 16 << 20;

/// Whether a command reached the firmware, which is not whether it succeeded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Delivery {
    Done = 0,
    BadOutputPointer = 4,
    BadInputPointer = 5,
    BadInputLength = 7,
    BadOutputLength = 8,
}

#[derive(FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
struct Entry {
    kind: [u8; 4],
    command_len: U32,
    command_chain: U64,
    command_head: [u8; HEAD_BYTES],
    reply_head: [u8; HEAD_BYTES],
    reply_chain: U64,
    reply_len: U32,
    token_and_signature: [u8; 3],
    /// Bit 0 is set while the firmware owns the slot, and the rest is a [`Delivery`].
    status_and_owner: u8,
}

/// A slot that the driver has rung for.
pub(super) struct Slot {
    address: u64,
    entry: Entry,
}

impl Slot {
    pub(super) fn read(memory: &GuestMemory, queue: u64, index: u32) -> Option<Self> {
        let address = queue.checked_add(u64::from(index) << LOG_SLOT_BYTES)?;
        Some(Self { address, entry: memory.load(address)? })
    }

    pub(super) fn command(&self, memory: &GuestMemory) -> Result<Mailbox, Delivery> {
        let checked = |len: U32| Some(len.get() as usize).filter(|len| (8..=MAX_MAILBOX_BYTES).contains(len));
        let len = checked(self.entry.command_len).ok_or(Delivery::BadInputLength)?;
        let reply_len = checked(self.entry.reply_len).ok_or(Delivery::BadOutputLength)?;
        let mut bytes = vec![0; len];
        let (head, rest) = bytes.split_at_mut(len.min(HEAD_BYTES));
        head.copy_from_slice(&self.entry.command_head[..head.len()]);
        let mut blocks = chain(memory, self.entry.command_chain);
        for part in rest.chunks_mut(BLOCK_DATA_BYTES) {
            blocks.next().and_then(|block| memory.read(block, part)).ok_or(Delivery::BadInputPointer)?;
        }
        Ok(Mailbox::from_bytes(bytes).with_reply_bytes(reply_len))
    }

    /// Writes as much of `reply` as the driver has left room for.
    pub(super) fn answer(&self, memory: &GuestMemory, reply: &Mailbox) -> Result<(), Delivery> {
        let reply = reply.as_bytes();
        let reply = &reply[..reply.len().min(self.entry.reply_len.get() as usize)];
        let (head, rest) = reply.split_at(reply.len().min(HEAD_BYTES));
        let own = self.address + std::mem::offset_of!(Entry, reply_head) as u64;
        let mut places = std::iter::once(own).chain(chain(memory, self.entry.reply_chain));
        for part in std::iter::once(head).chain(rest.chunks(BLOCK_DATA_BYTES)) {
            places.next().and_then(|place| memory.write(place, part)).ok_or(Delivery::BadOutputPointer)?;
        }
        Ok(())
    }

    /// Gives the slot back to the driver.
    pub(super) fn release(self, memory: &GuestMemory, delivery: Delivery) {
        let status = self.address + std::mem::offset_of!(Entry, status_and_owner) as u64;
        // The slot has just been read from there.
        let _ = memory.publish(status, &[(delivery as u8) << 1]);
    }
}

fn chain(memory: &GuestMemory, first: U64) -> impl Iterator<Item = u64> {
    std::iter::successors(Some(first.get()), |block| {
        memory.load::<U64>(block.checked_add(BLOCK_NEXT_OFFSET)?).map(U64::get)
    })
}
