//! Another user's process cannot reach `soft0`, and `soft0` tells it nothing.
//!
//! The names of the sockets are no secret, so the stranger uses the right ones. Each test does the same as this
//! user too, to show that it is the user that makes the difference.

use std::fs;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use bareverbs::cm::{Channel, CmOptions, EventKind};
use bareverbs::uverbs::wait_readable;
use bareverbs::{ConnectOptions, ErrorKind, QpOptions, Request, Status};
use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr};
use nix::unistd::geteuid;

use crate::support::*;

/// Queue pair numbers are claimed in blocks of this many.
const BLOCK_NUMBERS: u32 = 1 << 12;

/// A live process, on whose account a socket of ours has connected or listens.
struct Owner(Child);

impl Owner {
    /// The kernel notes whose a socket is in `connect` and in `listen`, so the child makes only that call.
    fn start(user: u32, call: impl Fn() -> i32 + Send + Sync + 'static) -> io::Result<Self> {
        let mut command = Command::new("/bin/cat");
        command.uid(user).current_dir("/").stdin(Stdio::piped());
        // SAFETY: every `call` is one system call, which allocates nothing.
        unsafe { command.pre_exec(move || Ok(Errno::result(call()).map(drop)?)) };
        command.spawn().map(Self)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// This user and another, if this process may start one of another's.
fn users() -> Option<[u32; 2]> {
    let (own, other) = (geteuid().as_raw(), 54_321);
    let Err(cause) = Owner::start(other, || 0) else { return Some([own, other]) };
    assert!(matches!(cause.raw_os_error(), Some(libc::EPERM | libc::EINVAL)), "{cause}");
    // Past the harness, which would swallow it.
    let advice = "run it as root, or under `unshare --map-auto --map-root-user`";
    let _ = writeln!(
        io::stderr(),
        "NOT CHECKED: user {own} cannot start another user's process ({cause}); {advice}"
    );
    None
}

/// One of this process's listening sockets.
struct Door {
    /// Its abstract name, but for the number at the end.
    prefix: String,
    kind: SockType,
}

impl Door {
    fn find(service: &str, number: u32) -> Self {
        let links = fs::read_dir("/proc/self/fd").unwrap().flatten().flat_map(|fd| fs::read_link(fd.path()));
        let own: Vec<_> = links.map(|target| target.display().to_string()).collect();
        let door = |line: &str| {
            let [.., kind, _, inode, name] = line.split_whitespace().collect::<Vec<_>>()[..] else {
                return None;
            };
            let prefix = name.strip_prefix('@')?.strip_suffix(&format!("/{number}"))?;
            let kind = SockType::try_from(kind.parse::<i32>().ok()?).ok()?;
            (prefix.contains(service) && own.contains(&format!("socket:[{inode}]")))
                .then(|| Self { prefix: prefix.to_owned(), kind })
        };
        // The list skips entries while others come and go.
        let look = |_| String::from_utf8_lossy(&fs::read("/proc/net/unix").unwrap()).lines().find_map(door);
        (0..100).find_map(look).expect("this process listens there")
    }

    fn socket(&self) -> OwnedFd {
        socket::socket(AddressFamily::Unix, self.kind, SockFlag::SOCK_CLOEXEC, None).unwrap()
    }

    fn address(&self, number: u32) -> UnixAddr {
        UnixAddr::new_abstract(format!("{}/{number}", self.prefix).as_bytes()).unwrap()
    }

    fn knock(&self, number: u32, user: u32) -> (OwnedFd, Owner) {
        let (socket, address) = (self.socket(), self.address(number));
        let fd = socket.as_raw_fd();
        (socket, Owner::start(user, move || socket::connect(fd, &address).map_or(-1, |()| 0)).unwrap())
    }

    /// Has `user` listen under the name of a number that is free, as if it were `soft0`.
    fn squat(&self, user: u32) -> (OwnedFd, u32, Owner) {
        let socket = self.socket();
        let fd = socket.as_raw_fd();
        let number = (1024..4000).find(|&number| socket::bind(fd, &self.address(number)).is_ok()).unwrap();
        // SAFETY: the call takes no pointer.
        (socket, number, Owner::start(user, move || unsafe { libc::listen(fd, 16) }).unwrap())
    }
}

/// How many bytes have come, or 0 if the other end has hung up, or `None` if it waits.
fn heard(socket: &OwnedFd) -> Option<usize> {
    match socket::recv(socket.as_raw_fd(), &mut [0; 1024], MsgFlags::MSG_DONTWAIT) {
        Err(Errno::EAGAIN) => None,
        received => Some(received.unwrap()),
    }
}

/// Whether the first to connect to a squatter has told it anything.
fn is_told(listener: &OwnedFd) -> bool {
    assert!(wait_readable(listener.as_fd(), PATIENCE).unwrap());
    let caller = socket::accept4(listener, SockFlag::SOCK_CLOEXEC).unwrap();
    assert!(wait_readable(caller.as_fd(), PATIENCE).unwrap());
    heard(&caller) != Some(0)
}

/// The stranger is hung up on before it has said a word, while this user, who came first, is waited for.
fn assert_only_the_stranger_is_turned_away(
    door: &Door,
    number: u32,
    users: [u32; 2],
    mut serve: impl FnMut(),
) {
    let ([own, stranger], start) = (users.map(|user| door.knock(number, user)), Instant::now());
    while !wait_readable(stranger.0.as_fd(), MOMENT).unwrap() {
        assert!(start.elapsed() < PATIENCE, "the stranger has been let in");
        serve();
    }
    assert_eq!((heard(&own.0), heard(&stranger.0)), (None, Some(0)));
}

#[test]
fn a_stranger_cannot_open_a_link() {
    let Some(users) = users() else { return };
    let device = soft0();
    let qp = device.queue_pair(&device.completion_queue(256).unwrap(), &QpOptions::new()).unwrap();
    let block = qp.endpoint().qp_number / BLOCK_NUMBERS;
    assert_only_the_stranger_is_turned_away(&Door::find("/soft0/", block), block, users, || ());
}

#[test]
fn a_stranger_that_holds_a_queue_pair_number_gets_no_link() {
    let Some([own, stranger]) = users() else { return };
    for user in [own, stranger] {
        let device = soft0();
        let mut cq = device.completion_queue(256).unwrap();
        let mut qp = device.queue_pair(&cq, &QpOptions::new()).unwrap();
        let mut endpoint = qp.endpoint();
        let (listener, block, _owner) = Door::find("/soft0/", endpoint.qp_number / BLOCK_NUMBERS).squat(user);
        endpoint.qp_number = block * BLOCK_NUMBERS;
        qp.connect_with(&endpoint, &ConnectOptions::new().ack_timeout(MOMENT / 20)).unwrap();
        qp.post(Request::send(b"secret")).unwrap();
        assert_eq!(is_told(&listener), user == own);
        if user == stranger {
            assert_eq!(cq.wait(PATIENCE).unwrap().status(), Status::RetriesExceeded);
        }
    }
}

#[test]
fn a_stranger_cannot_ask_for_a_connection() {
    let Some(users) = users() else { return };
    let channel = Channel::new(&soft0()).unwrap();
    let listener = channel.listen("127.0.0.1:0", &CmOptions::new(), 0).unwrap();
    let port = listener.local_addr().port().into();
    let serve = || assert!(channel.poll().unwrap().is_none());
    assert_only_the_stranger_is_turned_away(&Door::find("/cm/", port), port, users, serve);
}

#[test]
fn a_stranger_that_holds_a_port_gets_no_request() {
    let Some([own, stranger]) = users() else { return };
    for user in [own, stranger] {
        let (device, options) = (soft0(), CmOptions::new().timeout(PATIENCE));
        let channel = Channel::new(&device).unwrap();
        let example = channel.listen("127.0.0.1:0", &options, 0).unwrap();
        let (listener, port, _owner) = Door::find("/cm/", example.local_addr().port().into()).squat(user);
        let qp = device.queue_pair(&device.completion_queue(256).unwrap(), &QpOptions::new()).unwrap();
        let _link = channel.connect(("127.0.0.1", port as u16), &qp, b"secret", &options).unwrap();
        let (start, mut event) = (Instant::now(), None);
        while event.is_none() && (user == stranger || !wait_readable(listener.as_fd(), MOMENT).unwrap()) {
            assert!(start.elapsed() < PATIENCE);
            event = channel.poll().unwrap().map(|event| event.kind);
        }
        assert_eq!(is_told(&listener), user == own);
        let is_refused =
            matches!(event, Some(EventKind::Failed(error)) if error.kind() == ErrorKind::Refused);
        assert_eq!(is_refused, user == stranger);
    }
}
