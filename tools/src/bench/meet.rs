//! How the two sides find each other: by listening, by connecting, or by one starting the other.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use bareverbs::Device;

use super::side::Local;

/// A client that was started just before its server tries again for this long.
const GRACE: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// Resolves a name or an address, which may bring its own port.
pub fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let addresses = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => Ok(vec![SocketAddr::new(address, port)]),
        Err(_) if host.contains(':') && !host.contains('%') => host.to_socket_addrs().map(Iterator::collect),
        Err(_) => (host, port).to_socket_addrs().map(Iterator::collect),
    };
    addresses.with_context(|| format!("cannot resolve {host:?}"))
}

/// Waits for one client.
pub fn accept(host: &str, port: u16, device: &Device) -> Result<TcpStream> {
    let listener = TcpListener::bind(&resolve(host, port)?[..])
        .with_context(|| format!("cannot listen on {host}, port {port}"))?;
    let address = listener.local_addr()?;
    let hint = if address.ip().is_loopback() { "; --listen=ADDRESS serves other hosts" } else { "" };
    eprintln!("listening on {address} with {}{hint}", device.name());
    let (stream, _) = listener.accept().context("cannot accept a client")?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

pub fn connect(host: &str, port: u16, timeout: Duration) -> Result<TcpStream> {
    let (addresses, start) = (resolve(host, port)?, Instant::now());
    loop {
        let mut failure = (SocketAddr::from(([0; 4], port)), io::Error::from(ErrorKind::AddrNotAvailable));
        for &address in &addresses {
            match TcpStream::connect_timeout(&address, timeout) {
                Ok(stream) => return Ok(stream.set_nodelay(true).map(|()| stream)?),
                Err(error) => failure = (address, error),
            }
        }
        let (address, error) = failure;
        if error.kind() != ErrorKind::ConnectionRefused || start.elapsed() > GRACE {
            return Err(anyhow!(
                "cannot connect to {address}: {error}; check that `bareverbs bench --listen={}` runs there",
                address.ip()
            ));
        }
        thread::sleep(RETRY_PAUSE);
    }
}

/// A server that this process has started. It ends when its connection does.
pub struct OwnPeer(Child);

impl OwnPeer {
    /// Starts it on the same device, and returns the connection to it.
    pub fn start(device: &Device, local: &Local, threads: u32) -> Result<(Self, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["bench", "--serve-stdin", "--device", device.name()]);
        command.arg(format!("--timeout={}ms", local.timeout.as_millis()));
        command.args(local.ib_port.map(|port| format!("--ib-port={port}")));
        command.args(local.gid_index.map(|index| format!("--gid-index={index}")));
        command.args(local.use_hugepages.then_some("--use-hugepages"));
        command.args(local.use_cuda.map(|gpu| format!("--use-cuda={gpu}")));
        let pins = local.pin.iter().cycle().skip(threads as usize).take(local.pin.len());
        command.args(pins.map(|cpu| format!("--pin={cpu}")));
        // Its failures come over the connection.
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        Ok((Self(command.spawn().context("cannot start the peer process")?), ours.into()))
    }

    /// The connection, as the peer finds it.
    pub fn connection() -> io::Result<OwnedFd> {
        io::stdin().as_fd().try_clone_to_owned()
    }
}

impl Drop for OwnPeer {
    fn drop(&mut self) {
        let start = Instant::now();
        while matches!(self.0.try_wait(), Ok(None)) && start.elapsed() < GRACE {
            thread::sleep(RETRY_PAUSE / 10);
        }
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
