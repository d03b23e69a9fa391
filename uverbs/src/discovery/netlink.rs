//! The device list of `NETLINK_RDMA`.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Driver, Listed};
use crate::wait_readable;

const NLDEV: u16 = 5 << 10;
const GET: u16 = NLDEV + 1;
const GET_CHARDEV: u16 = NLDEV + 15;

const DEV_INDEX: u16 = 1;
const DEV_NAME: u16 = 2;
const CHARDEV_TYPE: u16 = 69;
const CHARDEV_NAME: u16 = 70;
const UVERBS_DRIVER_ID: u16 = 73;

const ALIGNMENT: usize = 4;
/// Asking for a node can make the kernel load `ib_uverbs` first.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct MessageHeader {
    len: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

pub(super) fn list() -> io::Result<Vec<Listed>> {
    let socket =
        socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkRDMA)?;
    let mut listed = Vec::new();
    for device in ask(&socket, GET, libc::NLM_F_DUMP, &[])? {
        let (Some(index), Some(name)) = (attribute(&device, DEV_INDEX), text(&device, DEV_NAME)) else {
            continue;
        };
        // A device that only the kernel can use has no node.
        let Ok(replies) = ask(&socket, GET_CHARDEV, 0, &[(DEV_INDEX, index), (CHARDEV_TYPE, b"uverbs\0")])
        else {
            continue;
        };
        listed.extend(replies.first().and_then(|node| {
            let id = attribute(node, UVERBS_DRIVER_ID).and_then(|id| u32::read_from_bytes(id).ok());
            Some(Listed {
                name,
                driver: id.map_or(Driver::UNKNOWN, Driver),
                index: u32::read_from_bytes(index).ok(),
                node_name: text(node, CHARDEV_NAME)?,
            })
        }));
    }
    Ok(listed)
}

/// Sends one request, and returns the attributes of each message in the answer.
fn ask(socket: &OwnedFd, kind: u16, flags: i32, attributes: &[(u16, &[u8])]) -> io::Result<Vec<Vec<u8>>> {
    let body = encode(attributes);
    let len = (size_of::<MessageHeader>() + body.len()) as u32;
    let header =
        MessageHeader { len, kind, flags: (libc::NLM_F_REQUEST | flags) as u16, sequence: 0, port: 0 };
    send(socket.as_raw_fd(), &[header.as_bytes(), &body].concat(), MsgFlags::empty())?;

    let (mut replies, mut datagram) = (Vec::new(), vec![0; 64 << 10]);
    loop {
        if !wait_readable(socket.as_fd(), REPLY_TIMEOUT)? {
            return Err(io::ErrorKind::TimedOut.into());
        }
        let received = recv(socket.as_raw_fd(), &mut datagram, MsgFlags::empty())?;
        let mut rest = &datagram[..received];
        while let Ok((header, _)) = MessageHeader::read_from_prefix(rest) {
            let len = header.len as usize;
            let body = rest.get(size_of::<MessageHeader>()..len).ok_or(io::ErrorKind::InvalidData)?;
            if matches!(header.kind.into(), libc::NLMSG_DONE | libc::NLMSG_ERROR) {
                return match i32::read_from_prefix(body) {
                    Ok((status @ ..0, _)) => Err(io::Error::from_raw_os_error(status.saturating_neg())),
                    _ => Ok(replies),
                };
            }
            replies.push(body.to_vec());
            if flags != libc::NLM_F_DUMP {
                return Ok(replies);
            }
            rest = rest.get(len.next_multiple_of(ALIGNMENT)..).unwrap_or_default();
        }
    }
}

fn encode(attributes: &[(u16, &[u8])]) -> Vec<u8> {
    let mut body = Vec::new();
    for &(kind, value) in attributes {
        body.extend([4 + value.len() as u16, kind].as_bytes());
        body.extend(value);
        body.resize(body.len().next_multiple_of(ALIGNMENT), 0);
    }
    body
}

fn attribute(mut body: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let ([len, kind], _) = <[u16; 2]>::read_from_prefix(body).ok()?;
        let value = body.get(4..len.into())?;
        if kind == wanted {
            return Some(value);
        }
        body = body.get(usize::from(len).next_multiple_of(ALIGNMENT)..)?;
    }
}

fn text(body: &[u8], wanted: u16) -> Option<String> {
    Some(String::from_utf8_lossy(attribute(body, wanted)?).trim_end_matches('\0').to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_are_found_behind_padding_and_never_in_a_cut_message() {
        let body = encode(&[(DEV_NAME, b"mlx5_0\0"), (DEV_INDEX, &[9, 0, 0, 0])]);
        assert_eq!(text(&body, DEV_NAME).as_deref(), Some("mlx5_0"));
        assert_eq!(attribute(&body, DEV_INDEX), Some(&[9, 0, 0, 0][..]));
        for cut in 0..body.len() {
            assert_eq!(attribute(&body[..cut], DEV_INDEX), None);
        }
        assert_eq!(attribute(&[0; 8], DEV_INDEX), None, "a length of zero must end the walk");
    }
}
