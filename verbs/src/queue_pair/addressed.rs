//! The queue pairs whose every request names its destination: UD, and the DC initiator.

use std::net::IpAddr;

use super::{MAX_24_BITS, QueuePair};
use crate::{
    AddressHandle, Batch, Completion, CompletionQueue, ConnectOptions, CqHandle, Destination, Device,
    Endpoint, Error, Gid, GidKind, Operation, PostError, QpAttributes, QpOptions, Refusal, Request, Result,
    Sink, Source, Transport, mlx5,
};

/// A queue pair that sends and receives single packets, to and from any peer, with no promise that they arrive.
///
/// It is ready from the start. Every receive begins with [`HEADER_BYTES`](Self::HEADER_BYTES) for the route
/// header, which its buffer must have room for and which its length counts.
#[derive(Debug)]
pub struct DatagramQueuePair {
    qp: QueuePair,
    path: ConnectOptions,
}

/// A send queue that reaches any number of [DC targets](crate::DcTarget), reliably and with every operation of RC.
///
/// It is ready from the start. The device connects to one target at a time, so requests to different ones run one
/// after another, and a failure at any of them fails the initiator until it is [reset](Self::reset).
#[derive(Debug)]
pub struct DcInitiator {
    qp: QueuePair,
    path: ConnectOptions,
}

impl Device {
    /// Creates a UD queue pair whose requests complete on `cq`.
    pub fn datagram_queue_pair(
        &self,
        cq: &impl AsRef<CqHandle>,
        options: &QpOptions,
    ) -> Result<DatagramQueuePair> {
        // Data inside a CQE would cover the sender's address.
        let options = options.clone().transport(Transport::Ud).scatter_to_cqe(false);
        let path = ConnectOptions::new();
        Ok(DatagramQueuePair { qp: self.addressed_queue_pair(cq.as_ref(), options, &path)?, path })
    }

    /// Creates a DC initiator whose requests complete on `cq`. Only mlx5 devices have them.
    pub fn dc_initiator(&self, cq: &impl AsRef<CqHandle>, options: &QpOptions) -> Result<DcInitiator> {
        self.dc_initiator_with(cq, options, &ConnectOptions::new())
    }

    /// As [`dc_initiator`](Self::dc_initiator), with other than the default path and retry settings.
    pub fn dc_initiator_with(
        &self,
        cq: &impl AsRef<CqHandle>,
        options: &QpOptions,
        path: &ConnectOptions,
    ) -> Result<DcInitiator> {
        let options = options.clone().transport(Transport::Dc).scatter_to_cqe(false);
        let options = options.receive_depth(0).receive_cq(None).shared_receives(None);
        Ok(DcInitiator { qp: self.addressed_queue_pair(cq.as_ref(), options, path)?, path: path.clone() })
    }

    fn addressed_queue_pair(
        &self,
        cq: &CqHandle,
        options: QpOptions,
        path: &ConnectOptions,
    ) -> Result<QueuePair> {
        let mut qp =
            QueuePair::new(self, cq, &options.windows(false)).map_err(|error| error.context(self.name()))?;
        qp.activate(path).map_err(|error| qp.named(error))?;
        Ok(qp)
    }
}

impl QueuePair {
    #[inline(always)]
    fn enqueue_addressed<P: Source>(
        &mut self,
        to: &AddressHandle,
        request: Request<P>,
        ring: bool,
    ) -> Result<(), PostError<P>> {
        let (transport, given, limit) =
            (self.send_limits.transport, request.payload.byte_len(), to.mtu.bytes());
        let refusal = match transport {
            _ if !self.process.is_current() => Refusal::Forked,
            _ if !to.serves(self) => Refusal::ForeignAddress,
            Transport::Ud if request.operation != Operation::Send => {
                Refusal::NotOnTransport { transport, operation: request.operation }
            }
            Transport::Ud if given > limit as usize => Refusal::TooLong { given, limit },
            _ => return self.enqueue_to(Some(&to.address), request, ring),
        };
        Err(PostError::new(refusal, request.payload))
    }
}

/// Addressed requests that share one doorbell, which rings when the batch is dropped.
#[derive(Debug)]
#[must_use]
pub struct AddressedBatch<'a>(Batch<'a>);

impl AddressedBatch<'_> {
    /// Adds a request. A refusal concerns that request alone.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn post<P: Source>(&mut self, to: &AddressHandle, request: Request<P>) -> Result<(), PostError<P>> {
        self.0.stage_with(|qp| qp.enqueue_addressed(to, request, false))
    }
}

/// Gives both types what they have in common.
macro_rules! addressed_methods {
    ($name:ident) => {
        impl $name {
            /// Finds the path to a destination. On RoCE that enters the kernel, which may have to ask the network.
            pub fn address_handle(&self, to: &Destination) -> Result<AddressHandle> {
                self.address_handle_with(to, &self.path)
            }

            /// As [`address_handle`](Self::address_handle), with the path of `options`.
            pub fn address_handle_with(
                &self,
                to: &Destination,
                options: &ConnectOptions,
            ) -> Result<AddressHandle> {
                AddressHandle::new(&self.qp, to, options)
                    .map_err(|error| self.qp.named(error.context(format_args!("cannot reach {to}"))))
            }

            /// As [`QueuePair::post`], to the destination of `to`.
            #[cfg_attr(not(debug_assertions), inline(always))]
            pub fn post<P: Source>(
                &mut self,
                to: &AddressHandle,
                request: Request<P>,
            ) -> Result<(), PostError<P>> {
                self.qp.enqueue_addressed(to, request, true)
            }

            /// As [`QueuePair::batch`].
            #[inline(always)]
            pub fn batch(&mut self) -> AddressedBatch<'_> {
                AddressedBatch(self.qp.batch())
            }

            /// As [`QueuePair::send_room`].
            #[inline]
            pub fn send_room(&self) -> u32 {
                self.qp.send_room()
            }

            /// As [`QueuePair::device`].
            pub fn device(&self) -> &Device {
                self.qp.device()
            }

            /// As [`QueuePair::number`].
            pub fn number(&self) -> u32 {
                self.qp.number()
            }

            /// As [`QueuePair::inline_bytes`].
            pub fn inline_bytes(&self) -> usize {
                self.qp.inline_bytes()
            }

            /// As [`QueuePair::query`].
            pub fn query(&self) -> Result<QpAttributes> {
                self.qp.query()
            }

            /// As [`QueuePair::fail`].
            pub fn fail(&mut self) -> Result<()> {
                self.qp.fail()
            }

            /// As [`QueuePair::reset`], but it is ready to send again afterwards.
            pub fn reset(&mut self, cq: &mut CompletionQueue) -> Result<Vec<Completion>> {
                self.reset_on(&mut [cq])
            }

            fn reset_on(&mut self, cqs: &mut [&mut CompletionQueue]) -> Result<Vec<Completion>> {
                let completions = self.qp.reset_on(cqs)?;
                // The buffers must reach the caller. If this fails, posting says so.
                let _ = self.qp.activate(&self.path);
                Ok(completions)
            }

            /// As [`QueuePair::raw`].
            ///
            /// # Safety
            /// As for [`QueuePair::raw`].
            pub unsafe fn raw(&mut self) -> Option<&mut mlx5::QueuePair> {
                // SAFETY: passed on to the caller.
                unsafe { self.qp.raw() }
            }
        }
    };
}
addressed_methods!(DatagramQueuePair);
addressed_methods!(DcInitiator);

impl DatagramQueuePair {
    /// How many bytes at the start of every receive are kept for the route header.
    pub const HEADER_BYTES: usize = 40;

    /// What a sender must know to reach it.
    pub fn destination(&self) -> Destination {
        Destination::new(Transport::Ud, self.qp.endpoint(), self.qp.local.key)
    }

    /// As [`QueuePair::post_receive`]. A datagram that finds no receive is lost.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn post_receive<P: Sink>(&mut self, id: u64, into: P) -> Result<(), PostError<P>> {
        self.qp.post_receive(id, into)
    }

    /// As [`QueuePair::receive_room`].
    #[inline]
    pub fn receive_room(&self) -> u32 {
        self.qp.receive_room()
    }

    /// As [`QueuePair::reset_split`], but it is ready to send again afterwards.
    pub fn reset_split(
        &mut self,
        send_cq: &mut CompletionQueue,
        receive_cq: &mut CompletionQueue,
    ) -> Result<Vec<Completion>> {
        self.reset_on(&mut [send_cq, receive_cq])
    }

    /// Where a reply to a datagram goes, given its completion and the bytes of its buffer.
    ///
    /// A datagram carries neither its sender's Q_Key nor its MTU, so the result has this queue pair's.
    pub fn sender(&self, receive: &Completion, received: &[u8]) -> Result<Destination> {
        const HAS_ROUTE_HEADER: u32 = 3 << 28;
        let ours = self.destination();
        let header: &[u8; Self::HEADER_BYTES] = received
            .first_chunk()
            .filter(|_| receive.is_ok() && receive.is_receive() && receive.qp_number() == self.number())
            .ok_or_else(|| self.qp.named(Error::invalid("that is not a datagram that it has received")))?;
        let source = receive.flags_and_source.get();
        let gid = match ours.endpoint.gid_kind {
            _ if source & HAS_ROUTE_HEADER == 0 => Gid::default(),
            // An IPv4 header takes the last 20 bytes.
            Some(GidKind::RoceV2) if ours.endpoint.gid.to_ip().is_ipv4() => {
                IpAddr::from(std::array::from_fn::<u8, 4, _>(|index| header[32 + index])).into()
            }
            _ => Gid::new(std::array::from_fn(|index| header[8 + index])),
        };
        // On RoCE the CQE's field holds part of a MAC address.
        let lid = if ours.endpoint.lid == 0 { 0 } else { receive.source_lid.get() };
        let needs_global_route = lid != 0 && source & HAS_ROUTE_HEADER != 0;
        Ok(Destination {
            endpoint: Endpoint {
                qp_number: source & MAX_24_BITS,
                lid,
                gid,
                needs_global_route,
                ..ours.endpoint
            },
            ..ours
        })
    }
}
