//! How the processes of one user find each other, with no daemon and nothing in the file system.
//!
//! A process claims blocks of queue pair numbers by listening on an abstract socket named after each. To reach a
//! number, another connects there and passes the memory of a [`Link`], and each passes its [`Arena`]. From then on
//! the socket carries only wake-ups, and its end says that the peer has gone.

use std::collections::HashMap;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use bareverbs_uverbs::Mapping;
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::socket::{self, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, UnixAddr, sockopt};
use nix::unistd::geteuid;

use super::arena::{Arena, is_sealed_at, sealed_file};
use super::lender::Lender;
use crate::engine::{Link, LinkId, Links};

/// Changes whenever a link's layout or packets do. Processes of different versions do not see each other.
const LINK_VERSION: u32 = 2;
const BLOCK_NUMBERS: u32 = 1 << 12;
/// The first block holds the management queue pairs' numbers, and the last the multicast one.
const BLOCKS: std::ops::Range<u32> = 1..(1 << 24) / BLOCK_NUMBERS - 1;
const INTERRUPT: u64 = 0;
const QUIET: MsgFlags = MsgFlags::MSG_DONTWAIT.union(MsgFlags::MSG_NOSIGNAL);

/// What the service thread sleeps on.
pub(super) struct Switchboard {
    epoll: Epoll,
    interrupt: EventFd,
}

impl Switchboard {
    pub(super) fn new() -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let interrupt = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        epoll.add(&interrupt, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, INTERRUPT))?;
        Ok(Self { epoll, interrupt })
    }

    pub(super) fn interrupt(&self) {
        let _ = self.interrupt.write(1);
    }

    /// The tokens of the descriptors that need [attention](Fabric::attend).
    pub(super) fn wait(&self, timeout: Option<Duration>) -> impl Iterator<Item = u64> + use<> {
        let millis =
            timeout.map(|timeout| u16::try_from(timeout.as_micros().div_ceil(1000)).unwrap_or(u16::MAX));
        let mut events = [EpollEvent::empty(); 16];
        let count = self.epoll.wait(&mut events, EpollTimeout::from(millis)).unwrap_or(0);
        events.into_iter().take(count).map(|event| event.data())
    }
}

enum Source {
    Listener(UnixListener),
    /// A process that has connected, and has yet to pass its link.
    Joining(UnixStream),
    Peer(LinkId),
    Exit(LinkId),
}

struct Peer {
    socket: UnixStream,
    /// A forked child keeps the socket open, so the peer's end is also watched for itself.
    process: Option<OwnedFd>,
}

pub(super) struct Fabric {
    switchboard: Arc<Switchboard>,
    sources: HashMap<u64, Source>,
    last_token: u64,
    own_blocks: Vec<u32>,
    /// Counts through the numbers of the own blocks, so that one is reused as late as can be.
    cursor: u32,
    routes: HashMap<u32, LinkId>,
    peers: HashMap<LinkId, Peer>,
    /// Without it, every message is copied twice.
    pub(super) arena: Option<Arc<Arena>>,
    lenders: HashMap<LinkId, Lender>,
}

fn block_name(block: u32) -> String {
    format!("bareverbs/soft0/v{LINK_VERSION}/{}/{block}", geteuid())
}

impl Fabric {
    pub(super) fn new(switchboard: &Arc<Switchboard>) -> Self {
        Self {
            switchboard: Arc::clone(switchboard),
            sources: HashMap::new(),
            last_token: INTERRUPT,
            own_blocks: Vec::new(),
            cursor: 0,
            routes: HashMap::new(),
            peers: HashMap::new(),
            arena: Arena::of_process().ok(),
            lenders: HashMap::new(),
        }
    }

    pub(super) fn borrow_from_self(&mut self, links: &mut Links) {
        let file = self.arena.as_ref().and_then(|arena| arena.file().try_clone().ok());
        self.add_lender(LinkId::LOOPBACK, file, links);
    }

    fn add_lender(&mut self, link: LinkId, arena: Option<File>, links: &mut Links) {
        if let Some(lender) = arena.and_then(Lender::new) {
            self.lenders.insert(link, lender);
            links.accept_loans(link);
        }
    }

    pub(super) fn borrow(&mut self, link: LinkId, offset: u64, len: usize) -> Option<NonNull<u8>> {
        self.lenders.get_mut(&link)?.at(offset, len)
    }

    /// Passes `link`, if there is one, and behind it the arena.
    fn pass_files(&self, stream: &UnixStream, link: Option<&File>) -> io::Result<()> {
        let files = link.into_iter().chain(self.arena.as_deref().map(Arena::file));
        let passed: Vec<_> = files.map(AsRawFd::as_raw_fd).collect();
        let control = [ControlMessage::ScmRights(&passed)];
        Ok(socket::sendmsg::<()>(stream.as_raw_fd(), &[IoSlice::new(&[0])], &control, QUIET, None)
            .map(drop)?)
    }

    /// A number that is unique on the host, given that `live` of this process's are used.
    pub(super) fn unused_qp_number(&mut self, live: usize, is_used: impl Fn(u32) -> bool) -> io::Result<u32> {
        if live >= self.own_blocks.len() * (BLOCK_NUMBERS as usize * 3 / 4) {
            self.claim_block()?;
        }
        loop {
            self.cursor = (self.cursor + 1) % (self.own_blocks.len() as u32 * BLOCK_NUMBERS);
            let number = self.own_blocks[(self.cursor / BLOCK_NUMBERS) as usize] * BLOCK_NUMBERS
                + self.cursor % BLOCK_NUMBERS;
            if !is_used(number) {
                return Ok(number);
            }
        }
    }

    /// Starts at a random block, so that a process seldom inherits the numbers of one that has just ended.
    fn claim_block(&mut self) -> io::Result<()> {
        let count = BLOCKS.len();
        for block in BLOCKS.cycle().skip(RandomState::new().hash_one(()) as usize % count).take(count) {
            match UnixListener::bind_addr(&SocketAddr::from_abstract_name(block_name(block))?) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                listener => {
                    let listener = listener?;
                    listener.set_nonblocking(true)?;
                    let token = self.register(&listener, EpollFlags::EPOLLET)?;
                    self.sources.insert(token, Source::Listener(listener));
                    self.own_blocks.push(block);
                    return Ok(());
                }
            }
        }
        Err(Errno::ENOMEM.into())
    }

    fn register(&mut self, fd: impl AsFd, flags: EpollFlags) -> io::Result<u64> {
        self.last_token += 1;
        self.switchboard.epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN | flags, self.last_token))?;
        Ok(self.last_token)
    }

    pub(super) fn route(&mut self, qp_number: u32, links: &mut Links) -> Option<LinkId> {
        let block = qp_number / BLOCK_NUMBERS;
        if self.own_blocks.contains(&block) {
            return Some(LinkId::LOOPBACK);
        }
        if !self.routes.contains_key(&block) {
            let link = self.connect(block, links).ok()?;
            self.routes.insert(block, link);
        }
        self.routes.get(&block).copied()
    }

    /// Packets can be sent at once: they wait in the link until the other process has accepted it.
    fn connect(&mut self, block: u32, links: &mut Links) -> io::Result<LinkId> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let stream = UnixStream::from(socket::socket(
            socket::AddressFamily::Unix,
            socket::SockType::Stream,
            flags,
            None,
        )?);
        socket::connect(stream.as_raw_fd(), &UnixAddr::new_abstract(block_name(block).as_bytes())?)?;
        let process = identify(&stream)?;
        let file = sealed_file("bareverbs-link", Link::SHARED_BYTES as u64)?;
        let link = Link::new(Mapping::shared(file.as_fd(), 0, Link::SHARED_BYTES)?, true);
        self.pass_files(&stream, Some(&file))?;
        self.add_peer(Peer { socket: stream, process }, link, links)
    }

    fn add_peer(&mut self, peer: Peer, link: Link, links: &mut Links) -> io::Result<LinkId> {
        let socket_token = self.register(&peer.socket, EpollFlags::empty())?;
        let exit_token =
            peer.process.as_ref().and_then(|process| self.register(process, EpollFlags::empty()).ok());
        let id = links.add(link);
        links.request_wake_ups();
        self.sources.insert(socket_token, Source::Peer(id));
        self.sources.extend(exit_token.map(|token| (token, Source::Exit(id))));
        self.peers.insert(id, peer);
        Ok(id)
    }

    /// Looks after one ready descriptor. Returns the link whose peer has gone, if that is what it says.
    pub(super) fn attend(&mut self, token: u64, links: &mut Links) -> Option<LinkId> {
        match self.sources.get(&token)? {
            Source::Exit(link) => return Some(*link),
            &Source::Peer(link) => match receive_files(&self.peers.get(&link)?.socket) {
                Ok(mut files) => self.add_lender(link, files.next(), links),
                Err(error) => return (error.kind() != io::ErrorKind::WouldBlock).then_some(link),
            },
            Source::Listener(listener) => {
                let accepted = std::iter::from_fn(|| listener.accept().ok()).map(|(stream, _)| stream);
                for stream in accepted
                    .filter(|stream| is_same_user(stream) && stream.set_nonblocking(true).is_ok())
                    .collect::<Vec<_>>()
                {
                    if let Ok(token) = self.register(&stream, EpollFlags::empty()) {
                        self.sources.insert(token, Source::Joining(stream));
                    }
                }
            }
            Source::Joining(_) => {
                let Some(Source::Joining(socket)) = self.sources.remove(&token) else { return None };
                let _ = self.switchboard.epoll.delete(&socket);
                // A peer that has ended meanwhile still has its last messages delivered.
                let process = identify(&socket).unwrap_or(None);
                let _ = self.welcome(Peer { socket, process }, links);
            }
        }
        None
    }

    fn welcome(&mut self, peer: Peer, links: &mut Links) -> io::Result<()> {
        let mut files = receive_files(&peer.socket)?;
        let file =
            files.next().filter(|file| is_sealed_at(file, Link::SHARED_BYTES as u64)).ok_or(Errno::EPROTO)?;
        let link = Link::new(Mapping::shared(file.as_fd(), 0, Link::SHARED_BYTES)?, false);
        let _ = self.pass_files(&peer.socket, None);
        let id = self.add_peer(peer, link, links)?;
        self.add_lender(id, files.next(), links);
        Ok(())
    }

    #[cold]
    pub(super) fn wake(&self, link: LinkId) {
        if let Some(peer) = self.peers.get(&link) {
            let _ = socket::send(peer.socket.as_raw_fd(), &[0], QUIET);
        }
    }

    pub(super) fn forget(&mut self, link: LinkId) {
        self.lenders.remove(&link);
        self.routes.retain(|_, route| *route != link);
        self.sources
            .retain(|_, source| !matches!(source, Source::Peer(id) | Source::Exit(id) if *id == link));
        if let Some(peer) = self.peers.remove(&link) {
            // Closing is not enough while a forked child has the descriptors too.
            let _ = self.switchboard.epoll.delete(&peer.socket);
            let _ = peer.process.as_ref().map(|process| self.switchboard.epoll.delete(process));
            let _ = peer.socket.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        self.peers.keys().copied().collect::<Vec<_>>().into_iter().for_each(|link| self.forget(link));
        for source in self.sources.values() {
            if let Source::Listener(listener) = source {
                let _ = socket::shutdown(listener.as_raw_fd(), socket::Shutdown::Both);
            }
        }
    }
}

fn is_same_user(stream: &UnixStream) -> bool {
    socket::getsockopt(stream, sockopt::PeerCredentials).is_ok_and(|peer| peer.uid() == geteuid().as_raw())
}

/// Checks that the other end is a live process of this user, and returns a descriptor that is readable once it
/// has ended. There is none for a process in another PID namespace.
fn identify(stream: &UnixStream) -> io::Result<Option<OwnedFd>> {
    if !is_same_user(stream) {
        return Err(Errno::EACCES.into());
    }
    let pid = socket::getsockopt(stream, sockopt::PeerCredentials)?.pid();
    // SAFETY: the call takes no pointer.
    match Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) }) {
        // SAFETY: the descriptor is new.
        Ok(fd) => Ok(Some(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })),
        Err(Errno::ESRCH) => Err(Errno::ESRCH.into()),
        Err(_) => Ok(None),
    }
}

/// Reads what has arrived, and returns the descriptors that came with it. The end of the stream is an error.
fn receive_files(stream: &UnixStream) -> io::Result<impl Iterator<Item = File> + use<>> {
    let (mut bytes, mut control) = ([0; 64], nix::cmsg_space!([RawFd; 2]));
    let mut data = [IoSliceMut::new(&mut bytes)];
    let message =
        socket::recvmsg::<()>(stream.as_raw_fd(), &mut data, Some(&mut control), MsgFlags::MSG_CMSG_CLOEXEC)?;
    let passed = (message.cmsgs().into_iter().flatten())
        .flat_map(|control| if let ControlMessageOwned::ScmRights(fds) = control { fds } else { Vec::new() });
    // SAFETY: the kernel has just made these descriptors.
    let files: Vec<File> = passed.map(|fd| unsafe { File::from_raw_fd(fd) }).collect();
    if message.bytes == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(files.into_iter()) }
}
