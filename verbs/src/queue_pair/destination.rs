//! Where a UD or DC request goes: as its owner describes it, and as a sender has resolved it.

use std::fmt;
use std::sync::Arc;

use bareverbs_uverbs::Object;
use zerocopy::big_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::connect::MAX_QKEY;
use super::{MAX_24_BITS, endpoint};
use crate::descriptor::sealed::{Described, Kind};
use crate::provider::Address;
use crate::{ConnectOptions, Descriptor, Endpoint, Error, Mtu, QueuePair, Result, Transport};

/// What a sender must know of a [datagram queue pair](crate::DatagramQueuePair) or a [DC target](crate::DcTarget).
///
/// It travels as a [`Descriptor`]. For a peer that is not built on this library, [`new`](Self::new) makes one
/// from plain fields.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Destination {
    /// Its transport, number, address and MTU. The PSN means nothing here.
    pub endpoint: Endpoint,
    /// Its Q_Key, or its DC key.
    pub key: u64,
}

impl Destination {
    /// The destination of this `transport` at `endpoint`, which admits the senders that know `key`.
    pub const fn new(transport: Transport, endpoint: Endpoint, key: u64) -> Self {
        Self { endpoint: Endpoint { transport, psn: 0, ..endpoint }, key }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.endpoint.transport, self.endpoint)
    }
}

/// The body of the descriptor.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Body {
    endpoint: endpoint::Body,
    key: U64,
}

impl Described for Destination {
    const KIND: Kind = Kind::Destination;
    type Body = Body;

    fn to_body(&self) -> Body {
        Body { endpoint: self.endpoint.to_body(), key: self.key.into() }
    }

    fn from_body(body: Body) -> Result<Self, &'static str> {
        let destination = Self { endpoint: Endpoint::from_body(body.endpoint)?, key: body.key.get() };
        match destination.endpoint.transport {
            Transport::Ud if destination.key > MAX_QKEY => Err("Q_Key"),
            Transport::Ud | Transport::Dc => Ok(destination),
            _ => Err("transport"),
        }
    }
}

impl Descriptor for Destination {}

/// A [`Destination`] and the path to it, ready to go into requests.
///
/// It serves every queue pair of the transport, domain and port that it was made for. Keep it until the requests
/// that name it have completed: Soft-RoCE looks it up only when it sends.
pub struct AddressHandle {
    pub(super) address: Address,
    /// The largest packet that both ends take.
    pub(super) mtu: Mtu,
    destination: Destination,
    port: u8,
    domain: Arc<Object>,
}

impl AddressHandle {
    pub(super) fn new(qp: &QueuePair, to: &Destination, options: &ConnectOptions) -> Result<Self> {
        let (peer, local, transport) = (&to.endpoint, &qp.local, qp.transport());
        Error::check_limit("its queue pair number", peer.qp_number, MAX_24_BITS)?;
        match transport {
            _ if peer.transport != transport => {
                return Err(Error::invalid(format_args!("the sender's transport is {transport}")));
            }
            Transport::Ud => Error::check_limit("its Q_Key", to.key, MAX_QKEY)?,
            // Nothing negotiates it, and the target refuses packets of another size.
            _ if peer.mtu != local.mtu => {
                let message = format!("its MTU is {}, and the initiator's is {}", peer.mtu, local.mtu);
                return Err(Error::invalid(message).advice("create both with the same `QpOptions::mtu`"));
            }
            _ => {}
        }
        let (path, device) = (local.path_to(peer, options)?, qp.device());
        let mut address = device.adapter.provider.create_address(&device.domain, &path, local.gid.kind)?;
        address.vector = match transport {
            Transport::Ud => address.vector.to_queue_pair(peer.qp_number, to.key as u32),
            _ => address.vector.to_dc_target(peer.qp_number, to.key),
        };
        let (mtu, domain) = (local.mtu.min(peer.mtu), Arc::clone(&device.domain));
        Ok(Self { address, mtu, destination: *to, port: local.port, domain })
    }

    /// Where it leads.
    pub fn destination(&self) -> &Destination {
        &self.destination
    }

    /// The bytes that name it in an mlx5 WQE, for the raw path.
    pub fn vector(&self) -> &crate::mlx5::wqe::AddressVector {
        &self.address.vector
    }

    #[inline(always)]
    pub(super) fn serves(&self, qp: &QueuePair) -> bool {
        Arc::ptr_eq(&self.domain, &qp.device.domain)
            && (self.destination.endpoint.transport, self.port) == (qp.send_limits.transport, qp.local.port)
    }
}

impl fmt::Debug for AddressHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AddressHandle({})", self.destination)
    }
}
