//! `rdma://host:port/resource`.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};

use crate::text::is_printable;
use crate::{Error, Result};

const SCHEME: &str = "rdma://";
pub(crate) const MAX_URI_BYTES: usize = 1024;

/// A URI whose host has been resolved.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Uri {
    pub(crate) address: SocketAddr,
    /// With its leading slash, or empty.
    pub(crate) resource: String,
}

impl Uri {
    /// Looks the host up, which blocks unless it is a number. An empty host is loopback.
    pub(crate) fn resolve(text: &str) -> Result<Self> {
        Self::parse(text, |authority| match authority.strip_prefix(':') {
            Some(port) => port.parse().map(|port: u16| (Ipv4Addr::LOCALHOST, port).into()).map_err(text_of),
            None => authority.to_socket_addrs().map_err(text_of)?.next().ok_or("no such host".into()),
        })
    }

    /// For URIs from a peer, who must not be able to make the loop wait for a name server.
    pub(crate) fn numeric(text: &str) -> Result<Self> {
        Self::parse(text, |authority| authority.parse().map_err(text_of))
    }

    fn parse(text: &str, find: impl Fn(&str) -> Result<SocketAddr, String>) -> Result<Self> {
        if text.len() > MAX_URI_BYTES {
            let len = text.len();
            return Err(Error::invalid(format_args!(
                "the URI has {len} bytes; the limit is {MAX_URI_BYTES}"
            )));
        }
        let invalid =
            |why: &str| Error::invalid(format_args!("{text:?} is no rdma://host:port/resource: {why}"));
        let rest = text.strip_prefix(SCHEME).ok_or_else(|| invalid("it has another scheme"))?;
        if !is_printable(text) {
            return Err(invalid("it has a control character, or an invisible one"));
        }
        let (authority, resource) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        Ok(Self { address: find(authority).map_err(|why| invalid(&why))?, resource: resource.to_owned() })
    }
}

fn text_of(error: impl ToString) -> String {
    error.to_string()
}

impl std::fmt::Display for Uri {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{SCHEME}{}{}", self.address, self.resource)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_ports_and_resources_are_told_apart() {
        for text in ["rdma://192.0.2.1:2061", "rdma://[::1]:7/a/b:c", "rdma://127.0.0.1:0/"] {
            assert_eq!(Uri::resolve(text).unwrap().to_string(), text);
        }
        assert_eq!(Uri::resolve("rdma://:9/x").unwrap().to_string(), "rdma://127.0.0.1:9/x");
    }

    #[test]
    fn bad_uris_say_what_is_wrong() {
        let long = format!("rdma://127.0.0.1:1/{}", "x".repeat(1024));
        for (text, why) in [
            ("tcp://127.0.0.1:1", "another scheme"),
            ("rdma://127.0.0.1", "invalid socket address"),
            ("rdma://127.0.0.1:65536", "invalid port"),
            ("rdma://127.0.0.1:1/a\nb", "control character"),
            (&long, "the limit is 1024"),
        ] {
            let error = Uri::resolve(text).unwrap_err().to_string();
            assert!(error.contains(why), "{error}");
        }
        assert!(Uri::numeric("rdma://localhost:1").is_err());
    }
}
