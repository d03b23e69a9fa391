//! perftest's TCP protocol. At each step the client writes a field of fixed size and the server answers in kind.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bareverbs::{Endpoint, Gid, Mtu, RemoteBuffer};

use crate::text::printable;

/// Releases from 6.28 on send a raw C structure to any peer as new as they are, so we claim to be older.
const VERSION: &str = "6.06";
const OLDEST_VERSION: f64 = 5.70;
const VERSION_BYTES: usize = 16;
const CYCLE_BYTES: u32 = 4096;
const CACHE_LINE: u32 = 64;
/// A peer's cycle buffer is its page size, unless it was told otherwise.
const MAX_CYCLE_BYTES: u32 = 64 << 20;
/// The longest message of InfiniBand.
const MAX_REPORTED_BYTES: u64 = 1 << 31;
const SHORT_KEY_BYTES: usize = 59;
const LONG_KEY_BYTES: usize = 108;

pub struct Wire {
    stream: TcpStream,
    is_client: bool,
    timeout: Duration,
}

/// What the two sides settle on before they create their queues.
pub struct Terms {
    pub mtu: Mtu,
    /// The peer spreads its small messages over this much of our memory.
    pub cycle_bytes: usize,
}

/// One side's queue pair and memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Key {
    pub endpoint: Endpoint,
    pub memory: RemoteBuffer,
    /// It is always there on RoCE, and on InfiniBand when a GID index is given.
    pub has_gid: bool,
}

/// The client's result, which the server prints.
#[derive(Debug, Clone, Copy, Default)]
pub struct Summary {
    pub size: u64,
    pub iterations: u64,
    /// In MiB/s, or in Gb/s under `--report_gbits`.
    pub bandwidth: f64,
    pub million_per_s: f64,
}

impl Wire {
    pub fn new(stream: TcpStream, is_client: bool, timeout: Duration) -> Result<Self> {
        stream.set_read_timeout(Some(timeout))?;
        stream.set_write_timeout(Some(timeout))?;
        Ok(Self { stream, is_client, timeout })
    }

    fn exchange<const N: usize>(&mut self, ours: [u8; N]) -> Result<[u8; N]> {
        let mut theirs = [0; N];
        self.exchange_into(&ours, &mut theirs).map(|()| theirs)
    }

    fn exchange_into(&mut self, ours: &[u8], theirs: &mut [u8]) -> Result<()> {
        let stream = &mut self.stream;
        let exchanged = match self.is_client {
            true => stream.write_all(ours).and_then(|()| stream.read_exact(theirs)),
            false => stream.read_exact(theirs).and_then(|()| stream.write_all(ours)),
        };
        exchanged.map_err(|error| {
            let what = match error.kind() {
                io::ErrorKind::WouldBlock => format!("has been silent for {:?}", self.timeout),
                _ => "has hung up, and its own output says why".to_owned(),
            };
            anyhow!("perftest {what}; it exchanges no options, so give both sides the same test, -s, -a, -n, -q and -x")
        })
    }

    pub fn greet(&mut self, mtu: Mtu) -> Result<Terms> {
        let mut version = [0; VERSION_BYTES];
        version[..VERSION.len()].copy_from_slice(VERSION.as_bytes());
        let version = self.exchange(version)?;
        let version = printable(String::from_utf8_lossy(&version).split('\0').next().unwrap_or_default());
        let number: f64 = version.parse().ok().with_context(|| {
            format!("the peer is not perftest: it began with {version:?}; use --perftest on one side only")
        })?;
        ensure!(
            number >= OLDEST_VERSION,
            "the peer is perftest {version}, and the oldest that works is {OLDEST_VERSION:.2}"
        );

        let cycle = u32::from_be_bytes(self.exchange(CYCLE_BYTES.to_be_bytes())?);
        ensure!(cycle <= MAX_CYCLE_BYTES, "perftest asks for a cycle buffer of {cycle} bytes");
        self.exchange(CACHE_LINE.to_be_bytes())?;
        let [code, _] = self.exchange([b'0' + mtu.code(), 0])?;
        let theirs = Mtu::from_code(code.wrapping_sub(b'0')).context("perftest states an impossible MTU")?;
        Ok(Terms { mtu: mtu.min(theirs), cycle_bytes: cycle.max(CYCLE_BYTES) as usize })
    }

    /// Exchanges keys. Beyond the first time it serves as a barrier.
    pub fn handshake(&mut self, ours: &Key) -> Result<Key> {
        let ours = ours.to_bytes();
        let mut theirs = vec![0; ours.len()];
        self.exchange_into(&ours, &mut theirs)?;
        Key::parse(&theirs).with_context(|| {
            format!(
                "perftest's key {:?} cannot be read; on InfiniBand, give -x to both sides or to neither",
                printable(&String::from_utf8_lossy(&theirs))
            )
        })
    }

    pub fn exchange_summary(&mut self, ours: Summary) -> Result<Summary> {
        let size = u64::from_be_bytes(self.exchange(ours.size.to_be_bytes())?);
        let iterations = u64::from_be_bytes(self.exchange(ours.iterations.to_be_bytes())?);
        // The peak, which we do not measure. perftest prints 0 for that too.
        self.exchange(0f64.to_be_bytes())?;
        let bandwidth = f64::from_be_bytes(self.exchange(ours.bandwidth.to_be_bytes())?);
        let million_per_s = f64::from_be_bytes(self.exchange(ours.million_per_s.to_be_bytes())?);
        // Only a side that has measured nothing uses the other's summary. A passive perftest sends stack garbage.
        let is_used = ours.iterations == 0;
        ensure!(!is_used || size <= MAX_REPORTED_BYTES, "perftest reports messages of {size} bytes");
        Ok(Summary { size, iterations, bandwidth, million_per_s })
    }

    /// Waits until the peer has finished a run in which this side is passive. Nothing says how long that is, so
    /// the kernel's keepalive stands guard, and the limit is a day.
    pub fn await_peer(&mut self) -> Result<()> {
        nix::sys::socket::setsockopt(&self.stream, nix::sys::socket::sockopt::KeepAlive, &true)?;
        self.stream.set_read_timeout(Some(Duration::from_secs(24 * 60 * 60)))?;
        // The next step reports a failure.
        let _ = self.stream.peek(&mut [0]);
        Ok(self.stream.set_read_timeout(Some(self.timeout))?)
    }

    /// Waits for the peer to leave, since it may need our queue pair until then.
    pub fn linger(mut self) {
        let _ = io::copy(&mut (&mut self.stream).take(LONG_KEY_BYTES as u64), &mut io::sink());
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

impl Key {
    fn to_bytes(self) -> Vec<u8> {
        let Endpoint { lid, responder_depth, qp_number, psn, gid, .. } = self.endpoint;
        let (rkey, address) = (self.memory.rkey(), self.memory.address());
        let head =
            format!("{lid:04x}:{responder_depth:04x}:{qp_number:06x}:{psn:06x}:{rkey:08x}:{address:016x}");
        // The last number is that of a shared receive queue.
        match self.has_gid {
            true => {
                format!("{head}:{}:00000000:\0", gid.octets().map(|byte| format!("{byte:02x}")).join(":"))
            }
            false => format!("{head}:00000000\0"),
        }
        .into_bytes()
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let text = str::from_utf8(bytes).ok()?.strip_suffix('\0')?.trim_end_matches(':');
        let fields: Vec<u64> =
            text.split(':').map(|field| u64::from_str_radix(field, 16).ok()).collect::<Option<_>>()?;
        let &[lid, reads, qp_number, psn, rkey, address, ref gid @ .., _] = &fields[..] else { return None };
        let gid: Vec<u8> = gid.iter().map(|&byte| byte.try_into().ok()).collect::<Option<_>>()?;
        let has_gid = bytes.len() != SHORT_KEY_BYTES;
        let gid = if has_gid { Gid::new(gid.try_into().ok()?) } else { Gid::default() };
        let mut endpoint =
            Endpoint::new(qp_number.try_into().ok()?, psn.try_into().ok()?, lid.try_into().ok()?, gid);
        endpoint.responder_depth = reads.clamp(1, u8::MAX.into()) as u8;
        // The key has no length: each side trusts the other's options.
        Some(Self { endpoint, memory: RemoteBuffer::new(address, u64::MAX, rkey.try_into().ok()?), has_gid })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_have_perftests_two_forms() {
        let mut endpoint = Endpoint::new(0x11, 0xabcdef, 7, "192.0.2.1".parse().unwrap());
        endpoint.responder_depth = 16;
        let long =
            Key { endpoint, memory: RemoteBuffer::new(0x7f00_0000_1000, u64::MAX, 0x2ff), has_gid: true };
        assert_eq!(long.to_bytes().len(), LONG_KEY_BYTES);
        assert_eq!(Key::parse(&long.to_bytes()), Some(long));

        let short = Key { has_gid: false, ..long }.to_bytes();
        assert_eq!(short, b"0007:0010:000011:abcdef:000002ff:00007f0000001000:00000000\0");
        assert_eq!(Key::parse(&short).unwrap().endpoint.psn, 0xabcdef);
        assert_eq!(Key::parse(&long.to_bytes()[..SHORT_KEY_BYTES]), None);
    }
}
