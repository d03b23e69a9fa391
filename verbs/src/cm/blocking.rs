//! Listeners and connections that block, like those of `std::net`.

use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use super::{Channel, CmOptions, EventKind, Incoming, Link, failure};
use crate::{CompletionQueue, Device, ErrorKind, QpOptions, QueuePair, Result};

/// Takes connections at an address, until it is dropped. Its descriptor is readable when a request may wait.
#[derive(Debug)]
pub struct Listener(Link);

impl Listener {
    /// Listens at `address`. Port 0 picks a free one.
    pub fn bind(device: &Device, address: impl ToSocketAddrs) -> Result<Self> {
        Self::bind_with(device, address, &CmOptions::new())
    }

    /// As [`bind`](Self::bind), with options for it and its connections.
    pub fn bind_with(device: &Device, address: impl ToSocketAddrs, options: &CmOptions) -> Result<Self> {
        Channel::open(device, false)?.listen(address, options, 0).map(Self)
    }

    /// The address and port that it listens at.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr()
    }

    /// Waits for the next request, which the caller accepts or rejects.
    pub fn incoming(&self, timeout: Duration) -> Result<Incoming> {
        match next_event(&self.0, timeout)? {
            Some(EventKind::Request(incoming)) => Ok(incoming),
            _ => Err(self.0.channel().device().error(
                ErrorKind::TimedOut,
                format_args!("no client came to {} within {timeout:?}", self.local_addr()),
            )),
        }
    }

    /// Waits for the next client and accepts it, with a default queue pair and a completion queue of its own.
    /// Clients that leave before they are connected are passed over.
    pub fn accept(&self, timeout: Duration) -> Result<(Connection, CompletionQueue)> {
        let start = Instant::now();
        let mut incoming = self.incoming(timeout)?;
        loop {
            let (qp, cq) = default_queues(incoming.device())?;
            match incoming.accept(qp, &[]) {
                Err(error) if error.kind() == ErrorKind::Disconnected => {}
                accepted => return Ok((accepted?, cq)),
            }
            incoming = self.incoming(timeout.saturating_sub(start.elapsed()))?;
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.channel().as_fd()
    }
}

/// A [`QueuePair`] that is connected by address. Dropping it disconnects.
///
/// It has a descriptor of its own, which is readable when the peer has left. For many connections, use a
/// [`Channel`] or an [`Engine`](crate::task::Engine).
#[derive(Debug)]
pub struct Connection {
    // The queue pair stops before the peer is told.
    qp: QueuePair,
    link: Link,
    has_ended: bool,
}

impl Device {
    /// Connects to the listener at `address`, with a default queue pair and a completion queue of its own.
    pub fn connect(&self, address: impl ToSocketAddrs) -> Result<(Connection, CompletionQueue)> {
        let (qp, cq) = default_queues(self)?;
        Ok((Connection::connect(qp, address, &[], &CmOptions::new())?, cq))
    }
}

impl Incoming {
    /// Connects `qp` to the client, answers with `data`, and waits until the client is ready.
    pub fn accept(self, mut qp: QueuePair, data: &[u8]) -> Result<Connection> {
        let link = Channel::open(self.device(), false)?.accept(self, &mut qp, data)?;
        match next_event(&link, Duration::MAX)? {
            Some(EventKind::Established) => Ok(Connection { qp, link, has_ended: false }),
            _ => Err(failure::ended().context(format_args!("cannot accept {}", link.peer_addr()))),
        }
    }
}

impl Connection {
    /// Connects `qp` to the listener at `address`, and sends `data` with the request.
    pub fn connect(
        mut qp: QueuePair,
        address: impl ToSocketAddrs,
        data: &[u8],
        options: &CmOptions,
    ) -> Result<Self> {
        let link = Channel::open(qp.device(), false)?.connect(address, &qp, data, options)?;
        // The link's own timeout ends this wait.
        next_event(&link, Duration::MAX)?;
        link.establish(&mut qp)?;
        Ok(Self { qp, link, has_ended: false })
    }

    /// Its own address and port.
    pub fn local_addr(&self) -> SocketAddr {
        self.link.local_addr()
    }

    /// The peer's address and port.
    pub fn peer_addr(&self) -> SocketAddr {
        self.link.peer_addr()
    }

    /// What the peer sent with its request or its acceptance, padded with zeros.
    pub fn private_data(&self) -> Vec<u8> {
        self.link.private_data()
    }

    /// Asks, with a system call, whether both sides are still there. If not, the queue pair is flushed.
    pub fn is_connected(&mut self) -> bool {
        self.watch(Duration::ZERO).is_ok_and(|has_ended| !has_ended)
    }

    /// Waits until the peer has disconnected or ended, and then flushes the queue pair.
    pub fn wait_disconnected(&mut self, timeout: Duration) -> Result<()> {
        if self.watch(timeout)? {
            return Ok(());
        }
        let message = format!("{} did not disconnect within {timeout:?}", self.peer_addr());
        Err(self.device().error(ErrorKind::TimedOut, message))
    }

    /// Flushes the queue pair and tells the peer, without waiting for it.
    pub fn disconnect(&mut self) -> Result<()> {
        self.has_ended = true;
        self.link.disconnect(&mut self.qp)
    }

    /// The queue pair, and the link that must outlive its use.
    pub fn into_parts(self) -> (QueuePair, Link) {
        (self.qp, self.link)
    }

    /// Returns whether the connection has ended.
    fn watch(&mut self, timeout: Duration) -> Result<bool> {
        if !self.has_ended {
            let event = next_event(&self.link, timeout);
            if !matches!(event, Ok(None)) {
                self.has_ended = true;
                let failed = self.qp.fail();
                event.and(failed)?;
            }
        }
        Ok(self.has_ended)
    }
}

impl Deref for Connection {
    type Target = QueuePair;

    #[inline(always)]
    fn deref(&self) -> &QueuePair {
        &self.qp
    }
}

impl DerefMut for Connection {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut QueuePair {
        &mut self.qp
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.link.channel().as_fd()
    }
}

fn default_queues(device: &Device) -> Result<(QueuePair, CompletionQueue)> {
    let options = QpOptions::new();
    let cq = device.completion_queue(options.send_depth + options.receive_depth)?;
    Ok((device.queue_pair(&cq, &options)?, cq))
}

/// The next event that matters, of a link that has its channel to itself.
fn next_event(link: &Link, timeout: Duration) -> Result<Option<EventKind>> {
    let start = Instant::now();
    loop {
        match link.channel().next_event(timeout.saturating_sub(start.elapsed()))?.map(|event| event.kind) {
            Some(EventKind::AddressChanged) => {}
            Some(EventKind::Failed(error) | EventKind::RequestFailed(error)) => return Err(error),
            kind => return Ok(kind),
        }
    }
}
