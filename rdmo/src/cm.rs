//! The contact with rdma_cm, and sleeping on its descriptor beside those of completion queues.

use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::AsFd;
use std::time::Duration;

use bareverbs::cm::{Channel, CmOptions, EventKind};
use bareverbs::{CompletionQueue, QueuePair};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};

use crate::error::error;
use crate::wire::handshake::{self, Hello, Welcome};
use crate::{Error, ErrorKind, Result};

pub(crate) use bareverbs::cm::{Incoming, Link as Attachment};

/// No sleep is longer, which keeps any timeout within a `timespec`.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// What has happened to the listener or the connection with some tag.
pub(crate) enum Event {
    Request(Incoming),
    RequestFailed(Error),
    Ended(Error),
}

/// The events of any number of listeners and connections.
pub(crate) struct Manager(Channel);

impl Manager {
    pub(crate) fn new(device: &bareverbs::Device) -> Result<Self> {
        Ok(Self(Channel::new(device)?))
    }

    pub(crate) fn listen(&self, address: impl ToSocketAddrs, tag: u64) -> Result<(Attachment, SocketAddr)> {
        let listener = self.0.listen(address, &CmOptions::new(), tag)?;
        let address = listener.local_addr();
        Ok((listener, address))
    }

    pub(crate) fn accept(
        &self,
        incoming: Incoming,
        qp: &mut QueuePair,
        terms: &Welcome,
    ) -> Result<Attachment> {
        Ok(self.0.accept(incoming, qp, &terms.encode())?)
    }

    /// Connects `qp`, and waits for the worker's welcome. The manager has no other connection.
    pub(crate) fn connect(
        &self,
        worker: impl ToSocketAddrs,
        qp: &mut QueuePair,
        hello: &[u8],
        timeout: Duration,
    ) -> Result<(Attachment, Welcome)> {
        let attachment = self.0.connect(worker, qp, hello, &CmOptions::new().timeout(timeout))?;
        loop {
            // The channel reports the timeout itself.
            match self.0.next_event(LONGEST_SLEEP)?.map(|event| event.kind) {
                Some(EventKind::Accepted) => break,
                Some(EventKind::Failed(cause)) => return Err(refusal(cause)),
                Some(EventKind::Disconnected) => return Err(disconnected()),
                _ => {}
            }
        }
        attachment.establish(qp)?;
        let welcome = Welcome::decode(&attachment.private_data())?;
        Ok((attachment, welcome))
    }

    pub(crate) fn poll(&self) -> Result<Option<(u64, Event)>> {
        while let Some(event) = self.0.poll()? {
            let kind = match event.kind {
                EventKind::Request(incoming) => Event::Request(incoming),
                EventKind::RequestFailed(cause) => Event::RequestFailed(cause.into()),
                EventKind::Disconnected => Event::Ended(disconnected()),
                EventKind::Failed(cause) => Event::Ended(Error::new(ErrorKind::Disconnected, cause)),
                _ => continue,
            };
            return Ok(Some((event.tag, kind)));
        }
        Ok(None)
    }

    /// Sleeps until there is an event or a signal, or one of the armed `queues` has a completion.
    pub(crate) fn sleep(&self, queues: &[CompletionQueue], timeout: Duration) -> Result<()> {
        let descriptors = queues.iter().filter_map(CompletionQueue::fd).chain([self.0.as_fd()]);
        let mut watched: Vec<_> = descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        match ppoll(&mut watched, Some(timeout.min(LONGEST_SLEEP).into()), None) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(cause) => Err(error!(System, "cannot wait for events: {cause}")),
        }
    }
}

pub(crate) fn hello_of(incoming: &Incoming) -> Result<Hello> {
    Hello::decode(incoming.private_data())
}

pub(crate) fn reject(incoming: Incoming, reason: &Error) {
    // A peer that has gone needs no reason.
    let _ = incoming.reject(&handshake::encode_rejection(reason));
}

fn refusal(cause: bareverbs::Error) -> Error {
    match (cause.rejection(), cause.kind()) {
        (Some(reason), _) => handshake::decode_rejection(reason).context("the worker refuses"),
        (None, bareverbs::ErrorKind::Refused | bareverbs::ErrorKind::Unreachable) => {
            Error::new(ErrorKind::Disconnected, cause)
        }
        (None, _) => cause.into(),
    }
}

fn disconnected() -> Error {
    error!(Disconnected, "it has disconnected with no goodbye; its process may have died")
}
