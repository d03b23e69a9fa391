//! Any messages on either end of a handshake.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};

use bareverbs_fuzz::{Input, Script, Target};
use bareverbs_uverbs::Mtu;
use bareverbs_uverbs::cm::Address;
use bareverbs_uverbs::cm::abi::{self, ConnParam, event};
use nix::sys::socket::{self, MsgFlags};
use zerocopy::IntoBytes;

use super::end::End;
use super::socket::{Message, Socket, Step};

/// The first byte of an input: whether the end under test is the client.
const CLIENT: u8 = 1;

/// Returns whether the end has heard of a connection or a rejection.
fn converse(mut end: End, peer: &Socket, mut input: Input<'_>) -> bool {
    let mut is_understood = false;
    while let Some(answer) = input.step() {
        _ = socket::send(peer.as_fd().as_raw_fd(), input.chunk(), MsgFlags::MSG_NOSIGNAL);
        let Some(notice) = end.attend() else { continue };
        assert!(notice.param.data().len() <= abi::ACCEPT_DATA_BYTES);
        is_understood |= matches!(notice.event, event::CONNECT_REQUEST | event::CONNECT_RESPONSE);
        end.addresses(0);
        (0..4).for_each(|state| _ = end.qp_attributes(state));
        _ = match answer % 4 {
            0 => end.accept(0, ConnParam::default()),
            1 => end.confirm(),
            2 => end.reject(notice.param.data().get(..8).unwrap_or_default()),
            _ => end.disconnect(),
        };
    }
    end.leave();
    is_understood
}

#[test]
fn handshakes() {
    let (listener, port) = Socket::bind(0).unwrap();
    listener.listen().unwrap();
    let anywhere = SocketAddr::from(([127, 0, 0, 1], 0));
    let mut server = End::new(0, Mtu::Bytes4096);
    server.bind(anywhere).and_then(|()| server.listen()).unwrap();
    let server_port = Address::decode(&server.addresses(0).src_addr).unwrap().to_socket_addr().port();

    let address = Address::Ip(anywhere).encode().0;
    let say = |script: Script, answer, step: Step| {
        let message = Message { step: step.code(), mtu: 3, from: address, to: address, ..Message::default() };
        script.byte(answer).chunk(message.as_bytes())
    };
    let seeds = [
        say(say(Script::new().byte(0), 0, Step::Request), 3, Step::Ready),
        say(say(Script::new().byte(CLIENT), 1, Step::Reply), 3, Step::Reject),
    ];
    Target::new(seeds).rounds(1000).run(|bytes| {
        let mut input = Input::new(bytes);
        if input.byte() & CLIENT == 0 {
            let (peer, _) = Socket::bind(0).unwrap();
            peer.connect(server_port).unwrap();
            return converse(server.take_client(0).unwrap().unwrap(), &peer, input);
        }
        let mut client = End::new(0, Mtu::Bytes4096);
        client.resolve_address(None, (anywhere.ip(), port).into(), false).unwrap();
        client.resolve_route().and_then(|_| client.connect(ConnParam::default())).unwrap();
        converse(client, &listener.accept().unwrap().unwrap(), input)
    });
}
