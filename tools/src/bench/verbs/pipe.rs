//! One end of a path to the peer, on any transport. RC and UC are inlined; UD and DC cost a call for each request.

use anyhow::{Context, Result};
use bareverbs::{
    AddressHandle, AddressedBatch, Batch, CompletionQueue, ConnectOptions, DatagramQueuePair, DcInitiator,
    DcTarget, Destination, Device, Endpoint, PostError, QpAttributes, QpOptions, QueuePair, RawSegment,
    Refusal, Request, SharedReceiveQueue, Source, SrqOptions, Transport,
};

/// The Q_Key, and the DC key.
const KEY: u64 = 0x1111_1111;

/// Something that requests are posted to.
pub trait Queue {
    fn put<P: Source>(&mut self, request: Request<P>) -> Result<(), Refusal>;
}

#[inline(always)]
fn refusal<P>(error: PostError<P>) -> Refusal {
    error.refusal()
}

#[expect(clippy::large_enum_variant, reason = "the large one is the fast one")]
pub enum Pipe {
    Connected(QueuePair),
    Addressed(Box<Addressed>),
}

/// Queues whose every request names the peer.
pub struct Addressed {
    queues: Queues,
    peer: Option<AddressHandle>,
}

#[expect(clippy::large_enum_variant, reason = "it is in a box")]
enum Queues {
    Datagram(DatagramQueuePair),
    Dynamic { initiator: DcInitiator, target: DcTarget, receives: SharedReceiveQueue },
}

impl Pipe {
    /// `rx_depth` and `transport` are also in `options`, which cannot be read back.
    pub fn new(
        device: &Device,
        cq: &CompletionQueue,
        (transport, rx_depth): (Transport, u32),
        (options, path): (QpOptions, &ConnectOptions),
    ) -> Result<Self> {
        let queues = match transport {
            Transport::Ud => Queues::Datagram(device.datagram_queue_pair(cq, &options.key(KEY))?),
            Transport::Dc => {
                let receives = device.shared_receive_queue(cq, &SrqOptions::new().depth(rx_depth.max(1)))?;
                let initiator = device.dc_initiator_with(cq, &options, path)?;
                Queues::Dynamic {
                    initiator,
                    target: device.dc_target_with(&receives, &options.key(KEY), path)?,
                    receives,
                }
            }
            _ => return Ok(Self::Connected(device.queue_pair(cq, &options.transport(transport))?)),
        };
        Ok(Self::Addressed(Box::new(Addressed { queues, peer: None })))
    }

    pub fn endpoint(&self) -> Endpoint {
        match self {
            Self::Connected(qp) => qp.endpoint(),
            Self::Addressed(addressed) => match &addressed.queues {
                Queues::Datagram(qp) => qp.destination().endpoint,
                Queues::Dynamic { target, .. } => target.destination().endpoint,
            },
        }
    }

    pub fn connect(&mut self, peer: &Endpoint, path: &ConnectOptions) -> Result<()> {
        let to = Destination::new(peer.transport, *peer, KEY);
        match self {
            Self::Connected(qp) => qp.connect_with(peer, path)?,
            Self::Addressed(addressed) => {
                addressed.peer = Some(match &addressed.queues {
                    Queues::Datagram(qp) => qp.address_handle_with(&to, path)?,
                    Queues::Dynamic { initiator, .. } => initiator.address_handle_with(&to, path)?,
                });
            }
        }
        Ok(())
    }

    pub fn into_connected(self) -> Result<QueuePair> {
        if let Self::Connected(qp) = self { Some(qp) } else { None }.context("rdma_cm connects only RC")
    }

    pub fn query(&self) -> bareverbs::Result<QpAttributes> {
        match self {
            Self::Connected(qp) => qp.query(),
            Self::Addressed(addressed) => match &addressed.queues {
                Queues::Datagram(qp) => qp.query(),
                Queues::Dynamic { initiator, .. } => initiator.query(),
            },
        }
    }

    /// `None` on a device that has no doorbell register.
    pub fn has_blueflame(&mut self) -> Option<bool> {
        // SAFETY: nothing is posted through the provider's queue pair.
        let raw = unsafe {
            match self {
                Self::Connected(qp) => qp.raw(),
                Self::Addressed(addressed) => match &mut addressed.queues {
                    Queues::Datagram(qp) => qp.raw(),
                    Queues::Dynamic { initiator, .. } => initiator.raw(),
                },
            }
        };
        raw.map(|qp| qp.send.has_blueflame())
    }

    #[inline(always)]
    pub fn post_receive(&mut self, id: u64, into: RawSegment) -> Result<(), Refusal> {
        match self {
            Self::Connected(qp) => qp.post_receive(id, into).map_err(refusal),
            Self::Addressed(addressed) => addressed.post_receive(id, into),
        }
    }
}

impl Addressed {
    /// Begins a run of requests with one doorbell.
    pub fn batch(&mut self) -> impl Queue {
        let batch = match &mut self.queues {
            Queues::Datagram(qp) => qp.batch(),
            Queues::Dynamic { initiator, .. } => initiator.batch(),
        };
        (batch, self.peer.as_ref().expect("a pipe is connected before it sends"))
    }

    #[inline(never)]
    fn post<P: Source>(&mut self, request: Request<P>) -> Result<(), Refusal> {
        let peer = self.peer.as_ref().expect("a pipe is connected before it sends");
        match &mut self.queues {
            Queues::Datagram(qp) => qp.post(peer, request).map_err(refusal),
            Queues::Dynamic { initiator, .. } => initiator.post(peer, request).map_err(refusal),
        }
    }

    #[inline(never)]
    fn post_receive(&mut self, id: u64, into: RawSegment) -> Result<(), Refusal> {
        match &mut self.queues {
            Queues::Datagram(qp) => qp.post_receive(id, into).map_err(refusal),
            Queues::Dynamic { receives, .. } => receives.post_receive(id, into).map_err(refusal),
        }
    }
}

impl Queue for Pipe {
    #[inline(always)]
    fn put<P: Source>(&mut self, request: Request<P>) -> Result<(), Refusal> {
        match self {
            Self::Connected(qp) => qp.post(request).map_err(refusal),
            Self::Addressed(addressed) => addressed.post(request),
        }
    }
}

impl Queue for Batch<'_> {
    #[inline(always)]
    fn put<P: Source>(&mut self, request: Request<P>) -> Result<(), Refusal> {
        self.post(request).map_err(refusal)
    }
}

impl Queue for (AddressedBatch<'_>, &AddressHandle) {
    #[inline(never)]
    fn put<P: Source>(&mut self, request: Request<P>) -> Result<(), Refusal> {
        self.0.post(self.1, request).map_err(refusal)
    }
}
