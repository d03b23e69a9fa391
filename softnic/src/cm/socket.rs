//! The sockets between connection managers, and the messages on them.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use bareverbs_uverbs::cm::abi::{Bytes, ConnParam};
use nix::errno::Errno;
use nix::sys::socket::{
    self, AddressFamily, Backlog, MsgFlags, Shutdown, SockFlag, SockType, UnixAddr, sockopt,
};
use nix::unistd::geteuid;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Part of each socket's name, so that releases with other messages never meet.
const VERSION: u32 = 1;
const EPHEMERAL_PORTS: Range<u16> = 32768..61000;
const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);

bareverbs_uverbs::coded_enums! {
    /// The steps of a handshake. A disconnect is the end of the stream.
    Step { Request = 1 "request", Reply = 2 "reply", Ready = 3 "ready", Reject = 4 "reject" }
}

/// One step of a handshake.
#[derive(Debug, Default, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Message {
    pub(super) step: u8,
    pub(super) mtu: u8,
    pub(super) type_of_service: u8,
    /// Why a request is rejected.
    pub(super) reason: u8,
    /// The first PSN that the sender expects.
    pub(super) psn: u32,
    pub(super) offer: ConnParam,
    pub(super) from: Bytes<128>,
    pub(super) to: Bytes<128>,
}

/// A non-blocking socket that talks only to processes of this user.
#[derive(Debug)]
pub(super) struct Socket(OwnedFd);

impl Socket {
    /// Claims `port`, or a free one for 0, and returns which.
    pub(super) fn bind(port: u16) -> io::Result<(Self, u16)> {
        let fd = socket::socket(AddressFamily::Unix, SockType::SeqPacket, FLAGS, None)?;
        let start = EPHEMERAL_PORTS.start + (random() % EPHEMERAL_PORTS.len() as u32) as u16;
        let candidates = match port {
            0 => (start..=EPHEMERAL_PORTS.end - 1).chain(EPHEMERAL_PORTS.start..start),
            port => (port..=port).chain(0..0),
        };
        for port in candidates {
            match socket::bind(fd.as_raw_fd(), &name(port)?) {
                Err(Errno::EADDRINUSE) => {}
                bound => return Ok((Self(fd), bound.map(|()| port)?)),
            }
        }
        Err(Errno::EADDRINUSE.into())
    }

    /// The kernel's rdma_cm has clients beyond the backlog try again, so the closest match is the longest queue.
    pub(super) fn listen(&self) -> io::Result<()> {
        Ok(socket::listen(&self.0, Backlog::MAXCONN)?)
    }

    pub(super) fn connect(&self, port: u16) -> nix::Result<()> {
        socket::connect(self.0.as_raw_fd(), &name(port)?)?;
        if self.peer_is_this_user() { Ok(()) } else { Err(Errno::ECONNREFUSED) }
    }

    /// Takes one client that waits. That of another user is turned away.
    pub(super) fn accept(&self) -> io::Result<Option<Self>> {
        match socket::accept4(&self.0, FLAGS) {
            Ok(fd) => Ok(Some(Self(fd)).filter(Self::peer_is_this_user)),
            Err(Errno::EAGAIN | Errno::ECONNABORTED) => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }

    /// A handshake is too short to fill a socket's buffer, so this fails only if the peer has left.
    pub(super) fn send(&self, message: &Message) -> nix::Result<()> {
        socket::send(self.0.as_raw_fd(), message.as_bytes(), MsgFlags::MSG_NOSIGNAL).map(drop)
    }

    /// Fails with `EAGAIN` if nothing waits, and otherwise if the peer has left or makes no sense.
    pub(super) fn receive(&self) -> nix::Result<Message> {
        let mut message = Message::default();
        match socket::recv(self.0.as_raw_fd(), message.as_mut_bytes(), MsgFlags::MSG_TRUNC) {
            Ok(len) if len == size_of::<Message>() => Ok(message),
            Ok(_) => Err(Errno::EPIPE),
            // A reset is reported once, ahead of what the peer had sent before it left.
            Err(Errno::ECONNRESET) => Err(Errno::EAGAIN),
            Err(errno) => Err(errno),
        }
    }

    /// Unlike closing, this reaches the peer even while a forked child holds a copy of the descriptor.
    pub(super) fn shut_down(&self, how: Shutdown) {
        let _ = socket::shutdown(self.0.as_raw_fd(), how);
    }

    fn peer_is_this_user(&self) -> bool {
        socket::getsockopt(&self.0, sockopt::PeerCredentials)
            .is_ok_and(|peer| peer.uid() == geteuid().as_raw())
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn name(port: u16) -> nix::Result<UnixAddr> {
    UnixAddr::new_abstract(format!("bareverbs/cm/{VERSION}/{}/{port}", geteuid()).as_bytes())
}

pub(super) fn random() -> u32 {
    RandomState::new().hash_one(()) as u32
}
