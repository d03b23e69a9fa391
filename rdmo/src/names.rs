//! What a target hands to its initiators, and the text in which it can travel.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use crate::error::error;
use crate::wire::handshake::{Claim, Secret};
use crate::wire::request::Append;
use crate::{Error, Result};

const REGION_PREFIX: &str = "rdmo1-region";
const TICKET_PREFIX: &str = "rdmo1-ticket";

/// Memory that a target has registered with the worker. It holds no RDMA key.
///
/// It travels as text, by `to_string` and `parse`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Region {
    handle: u64,
    address: u64,
    len: u64,
}

impl Region {
    /// The region that a target has described by other means.
    pub const fn new(handle: u64, address: u64, len: u64) -> Self {
        Self { handle, address, len }
    }

    /// The worker's name for it, which DOCA calls its `rkey`.
    pub const fn handle(&self) -> u64 {
        self.handle
    }

    /// The address of its first byte in the target. A cursor holds such an address, and not an offset.
    pub const fn address(&self) -> u64 {
        self.address
    }

    /// Its length in bytes.
    pub const fn len(&self) -> u64 {
        self.len
    }

    /// Whether it has no bytes.
    pub const fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{REGION_PREFIX},{:x},{:x},{:x}", self.handle, self.address, self.len)
    }
}

impl FromStr for Region {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let [handle, address, len] = fields(text, REGION_PREFIX)?;
            Some(Self::new(hex(handle)?, hex(address)?, hex(len)?))
        };
        parse().ok_or_else(|| {
            error!(InvalidInput, "a region has the form `{REGION_PREFIX},HANDLE,ADDRESS,LENGTH`")
        })
    }
}

/// A cursor, and the region in which it points: where appends go.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Log(pub(crate) Append);

impl Log {
    /// The log whose cursor is the aligned word at `cursor_offset` in `cursor_region`, and whose records go to
    /// `data_region`. The two may be one region.
    ///
    /// Before the first append, the target stores in the cursor the address at which the log begins.
    pub const fn new(cursor_region: &Region, cursor_offset: u64, data_region: &Region) -> Self {
        Self(Append {
            cursor_address: cursor_region.address.saturating_add(cursor_offset),
            cursor_handle: cursor_region.handle,
            data_handle: data_region.handle,
        })
    }
}

/// Names one of a target's receive queues. Ids count from 0, and are never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RqId(pub(crate) u64);

impl RqId {
    /// The number on the wire.
    pub const fn get(self) -> u64 {
        self.0
    }
}

/// Admits one initiator, once, to one target's regions. Keep it as secret as an RDMA key.
///
/// It travels as text, by `to_string` and `parse`.
#[derive(Clone, PartialEq, Eq)]
pub struct Ticket {
    pub(crate) worker: SocketAddr,
    pub(crate) claim: Claim,
}

impl Ticket {
    pub(crate) fn new(worker: SocketAddr, client: u64, rq: u64, secret: Secret) -> Self {
        Self { worker, claim: Claim { client: client.into(), rq: rq.into(), secret } }
    }

    /// The receive queue that it opens.
    pub fn rq(&self) -> RqId {
        RqId(self.claim.rq.get())
    }

    /// Where the initiator connects: the address at which the target has reached the worker.
    pub fn worker(&self) -> SocketAddr {
        self.worker
    }

    /// The same ticket, for an initiator that reaches the worker at another address.
    #[must_use]
    pub fn with_worker(self, worker: SocketAddr) -> Self {
        Self { worker, ..self }
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Claim { client, rq, secret } = self.claim;
        write!(f, "{TICKET_PREFIX},{},{client:x},{rq:x},{:032x}", self.worker, u128::from_be_bytes(secret))
    }
}

/// Leaves the secret out.
impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ticket(queue {} of client {} at {})", self.claim.rq, self.claim.client, self.worker)
    }
}

impl FromStr for Ticket {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let [worker, client, rq, secret] = fields(text, TICKET_PREFIX)?;
            let secret = u128::from_str_radix(secret, 16).ok().filter(|_| secret.len() == 32)?;
            Some(Self::new(worker.parse().ok()?, hex(client)?, hex(rq)?, secret.to_be_bytes()))
        };
        parse().ok_or_else(|| {
            error!(InvalidInput, "a ticket has the form `{TICKET_PREFIX},WORKER,CLIENT,QUEUE,SECRET`")
        })
    }
}

pub(crate) fn new_secret() -> Result<Secret> {
    let mut secret = Secret::default();
    getrandom::fill(&mut secret).map_err(|cause| error!(System, "cannot draw random bytes: {cause}"))?;
    Ok(secret)
}

fn fields<'a, const N: usize>(text: &'a str, prefix: &str) -> Option<[&'a str; N]> {
    let fields = text.trim().strip_prefix(prefix)?.strip_prefix(',')?;
    fields.splitn(N, ',').collect::<Vec<_>>().try_into().ok()
}

fn hex(field: &str) -> Option<u64> {
    u64::from_str_radix(field, 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// These samples never change.
    #[test]
    fn version_1_still_opens() {
        assert_eq!("rdmo1-region,2,7f00,1a".parse::<Region>().unwrap(), Region::new(2, 0x7f00, 26));
        let ticket = "rdmo1-ticket,[2001:db8::1]:18520,a,b,000102030405060708090a0b0c0d0e0f\r\n";
        let (worker, secret) = ("[2001:db8::1]:18520".parse().unwrap(), std::array::from_fn(|at| at as u8));
        assert_eq!(ticket.parse::<Ticket>().unwrap(), Ticket::new(worker, 10, 11, secret));
    }
}
