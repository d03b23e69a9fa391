//! The connection manager's failures, as errors that say what to check.

use std::io;
use std::time::Duration;

use bareverbs_uverbs::cm::abi::{self, event, reject_reason};

use crate::{Device, Error, ErrorKind, uverbs};

const ROUTE_ADVICE: &str = "check that ping reaches it through an interface of this device (`soft0` reaches only \
                            this host)";

/// The error that an event of failure stands for.
pub(super) fn of_event(failure: &abi::Event) -> Error {
    let cause = io::Error::from_raw_os_error(failure.status.saturating_neg());
    let unreachable = |what| Error::new(ErrorKind::Unreachable, format_args!("{what}: {cause}"));
    match failure.event {
        event::ADDR_ERROR => unreachable("the address is unreachable").advice(ROUTE_ADVICE),
        event::ROUTE_ERROR => {
            unreachable("there is no path to it").advice("check the port and the subnet manager")
        }
        event::UNREACHABLE => silent(None),
        event::REJECTED => rejected(failure.status, failure.conn_param().data()),
        event::DEVICE_REMOVAL => Error::new(ErrorKind::DeviceRemoved, "the device has been removed"),
        _ => Error::new(ErrorKind::System, format_args!("the connection manager has failed: {cause}")),
    }
}

fn rejected(reason: i32, data: &[u8]) -> Error {
    let problem = match reason {
        reject_reason::CONSUMER_DEFINED => return Error::rejected(data),
        reject_reason::TIMEOUT => {
            return Error::new(ErrorKind::Disconnected, "the peer has given up waiting");
        }
        reject_reason::INVALID_SERVICE_ID => "nothing listens at that address and port",
        reject_reason::NO_RESOURCES => "the peer has too many requests waiting",
        reject_reason::STALE_CONN => {
            "the peer still knows an earlier connection of this queue pair; try again"
        }
        reject_reason::INVALID_GID => {
            "the peer has no such GID; check that both sides use the same RoCE version"
        }
        reject_reason::INVALID_MTU => "the peer's MTU is too small; give both interfaces the same",
        _ => "the peer's connection manager objects",
    };
    Error::new(ErrorKind::Refused, format_args!("refused (reason {reason}): {problem}"))
}

/// The kernel's refusal even to begin resolving an address.
pub(super) fn of_resolving(cause: uverbs::Error) -> Error {
    match cause.errno() {
        Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ENODEV | libc::EADDRNOTAVAIL) => {
            Error::new(ErrorKind::Unreachable, cause).advice(ROUTE_ADVICE)
        }
        _ => cause.into(),
    }
}

/// The kernel's refusal to bind or listen.
pub(super) fn of_binding(cause: uverbs::Error, other_ports_bind: bool) -> Error {
    match cause.errno() {
        Some(errno) if errno == libc::EADDRINUSE || errno == libc::EADDRNOTAVAIL && other_ports_bind => {
            Error::new(ErrorKind::AddressInUse, "the port is in use")
        }
        Some(libc::EADDRNOTAVAIL | libc::ENODEV) => {
            Error::new(ErrorKind::NotFound, cause).advice("no RDMA interface of this host has that address")
        }
        _ => cause.into(),
    }
}

pub(super) fn unresolved(timeout: Duration) -> Error {
    Error::new(ErrorKind::Unreachable, format_args!("no way to the address was found within {timeout:?}"))
        .advice(ROUTE_ADVICE)
}

pub(super) fn silent(timeout: Option<Duration>) -> Error {
    let within = timeout.map_or_else(String::new, |timeout| format!(" within {timeout:?}"));
    Error::new(ErrorKind::TimedOut, format_args!("the peer did not answer{within}"))
        .advice("check that it runs and attends to its connections, and that the network passes RDMA traffic")
}

pub(super) fn other_adapter(found: &abi::QueryAddrResponse) -> Error {
    let guid = u64::from_be(found.node_guid);
    Error::new(
        ErrorKind::Unreachable,
        format_args!("the address belongs to another adapter, GUID {guid:#018x}"),
    )
    .advice("`Device::open_for` opens that one")
}

pub(super) fn ended() -> Error {
    Error::new(ErrorKind::Disconnected, "the connection has ended")
}

/// An error while answering the peer. The connection manager says only `EINVAL` if the peer has since left.
pub(super) fn of_answering(error: Error, id: &uverbs::cm::Id) -> Error {
    let has_left =
        error.errno() == Some(libc::EINVAL) && id.qp_attributes(uverbs::QpState::ReadyToSend).is_err();
    if has_left { ended() } else { error }
}

/// The connection manager has only general error numbers for a device that is gone.
pub(super) fn or_removal(error: Error, device: &Device) -> Error {
    match matches!(error.errno(), Some(libc::EIO | libc::ENXIO | libc::ENODEV))
        && device.uverbs().is_removed()
    {
        true => Error::new(ErrorKind::DeviceRemoved, error).advice("the device has been removed"),
        false => error,
    }
}
