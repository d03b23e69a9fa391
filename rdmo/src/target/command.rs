//! A target's commands, and what comes of them.

use std::net::SocketAddr;

use bareverbs::{Access, Descriptor, ExposedBuffer};

use crate::error::error;
use crate::names::new_secret;
use crate::wire::control;
use crate::wire::handshake::Secret;
use crate::{MappableBuffer, Region, Result, RqId, Ticket};

/// What a target can [submit](crate::Target::submit). Each has a blocking method of the same name.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Command<'a> {
    /// Becomes the client with this id. It comes first, and once.
    ClientInit(u64),
    /// Admits one initiator.
    RqCreate,
    /// Disconnects that initiator, or voids its ticket.
    RqDestroy(RqId),
    /// Opens the buffer's selected range to the initiators.
    MrRegister(&'a ExposedBuffer),
    /// The same, with a memory handle.
    MrRegisterMappable(&'a MappableBuffer),
    /// Publishes the cursors, and closes the region.
    MrDeregister(Region),
}

/// What a [`Command`] has achieved.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The address at which the worker listens.
    ClientInit(SocketAddr),
    /// The ticket for the initiator.
    RqCreate(Ticket),
    /// The queue is gone.
    RqDestroy(RqId),
    /// What initiators need to know of the memory.
    MrRegister(Region),
    /// The worker has finished with the memory.
    MrDeregister(Region),
}

/// The one answer to a [`Command`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Answer {
    /// The number that it was submitted with.
    pub id: u64,
    /// What came of it.
    pub result: Result<Outcome>,
}

/// The news that an initiator's connection has ended. Its receive queue is still to be destroyed.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Departure {
    /// The queue that its ticket named.
    pub rq: RqId,
    /// `Ok` if it said goodbye, and otherwise why it was lost.
    pub result: Result<()>,
}

/// A command as it is kept until its answer.
pub(super) enum Asked {
    ClientInit(u64),
    RqCreate(Secret),
    RqDestroy(RqId),
    MrRegister { buffer: ExposedBuffer, memory_handle: Vec<u8> },
    MrDeregister(Region),
}

impl Asked {
    pub(super) fn new(command: Command<'_>) -> Result<Self> {
        Ok(match command {
            Command::ClientInit(id) => Self::ClientInit(id),
            Command::RqCreate => Self::RqCreate(new_secret()?),
            Command::RqDestroy(rq) => Self::RqDestroy(rq),
            Command::MrRegister(buffer) => Self::registration(buffer, Vec::new())?,
            Command::MrRegisterMappable(memory) => {
                Self::registration(memory.buffer(), memory.memory_handle())?
            }
            Command::MrDeregister(region) => Self::MrDeregister(region),
        })
    }

    /// The worker cannot see a region's rights, and an access without them would fail the whole connection.
    fn registration(buffer: &ExposedBuffer, memory_handle: Vec<u8>) -> Result<Self> {
        if !buffer.rights().contains(Access::READ | Access::WRITE) {
            return Err(error!(
                InvalidInput,
                "the worker reads and writes a region; expose it with both rights"
            ));
        }
        Ok(Self::MrRegister { buffer: buffer.clone(), memory_handle })
    }

    pub(super) fn encode(&self, target: SocketAddr) -> Vec<u8> {
        match self {
            &Self::ClientInit(id) => {
                control::Command::ClientInit { id, address: target.to_string().as_bytes() }.encode()
            }
            Self::RqCreate(secret) => control::Command::RqCreate { address: secret }.encode(),
            Self::RqDestroy(rq) => control::Command::RqDestroy { rq: rq.0 }.encode(),
            Self::MrRegister { buffer, memory_handle } => {
                let remote = buffer.remote();
                let (address, len, key) = (remote.address(), remote.len(), &remote.to_bytes());
                control::Command::MrRegister { address, len, key, memory_handle }.encode()
            }
            Self::MrDeregister(region) => control::Command::MrDeregister { handle: region.handle() }.encode(),
        }
    }
}
