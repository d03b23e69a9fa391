use std::net::SocketAddr;

use bareverbs::cm::{CmOptions, Connection, Listener};
use bareverbs::task::Engine;
use bareverbs::{ErrorKind, Mtu, QpOptions, Request};
use bareverbs_fuzz::{HOSTILE_TEXT, assert_printable};
use bareverbs_softnic::SoftOptions;

use crate::support::*;

#[test]
fn host_names_and_both_families_connect() {
    let mut engine = Engine::new(&soft0(), &options()).unwrap();
    let listener = engine.listen("localhost:0").unwrap();
    for (host, gid) in [("localhost", "127.0.0.1"), ("::1", "::1"), ("::ffff:127.0.0.1", "127.0.0.1")] {
        let (client, server) = connect(&mut engine, (host, listener.local_addr().port()));
        assert_eq!(engine.queue_pair(client).unwrap().peer().unwrap().gid.to_ip().to_string(), gid);
        assert_eq!(engine.link(client).unwrap().local_addr(), engine.link(server).unwrap().peer_addr());
    }
}

#[test]
fn each_address_is_tried_in_turn() {
    let mut engine = Engine::new(&soft0(), &options()).unwrap();
    let listener = engine.listen("127.0.0.1:0").unwrap();
    let candidates =
        ["203.0.113.1:1".parse().unwrap(), "127.0.0.1:1".parse().unwrap(), listener.local_addr()];
    let (client, _) = connect(&mut engine, &candidates[..]);
    assert_eq!(engine.link(client).unwrap().peer_addr(), listener.local_addr());
}

#[test]
fn bad_addresses_are_named() {
    let device = soft0();
    for address in ["127.0.0.1:65536", "127.0.0.1", ""] {
        let error = device.connect(address).unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains("HOST:PORT"),
            "{error:?}"
        );
    }
    assert_eq!(device.connect(&[] as &[SocketAddr]).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(Listener::bind(&device, "203.0.113.1:0").unwrap_err().kind(), ErrorKind::NotFound);
    let error = device.connect("203.0.113.1:7").unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unreachable && error.to_string().contains("203.0.113.1:7"),
        "{error:?}"
    );
}

#[test]
fn blocking_calls_time_out() {
    let device = soft0();
    let listener = Listener::bind(&device, "127.0.0.1:0").unwrap();
    assert_eq!(listener.accept(MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);

    let cq = device.completion_queue(256).unwrap();
    let qp = device.queue_pair(&cq, &QpOptions::new()).unwrap();
    let error =
        Connection::connect(qp, listener.local_addr(), &[], &CmOptions::new().timeout(MOMENT)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
    assert_eq!(
        listener.accept(MOMENT).unwrap_err().kind(),
        ErrorKind::TimedOut,
        "the client that left is passed over"
    );
}

#[test]
fn ports_with_different_mtus_settle_on_the_smaller() {
    let (small, _) = faulty(SoftOptions::new().mtu(Mtu::Bytes1024));
    let listener = Listener::bind_with(&small, "127.0.0.1:0", &CmOptions::new().timeout(PATIENCE)).unwrap();
    let address = listener.local_addr();
    let client = std::thread::spawn(move || {
        let (mut connection, mut cq) = soft0().connect(address).unwrap();
        let buffer = connection.device().register(&mut vec![7; 64 << 10]).unwrap();
        connection.post(Request::send(buffer)).unwrap();
        cq.wait(PATIENCE).unwrap().check().unwrap();
        connection.query().unwrap().mtu
    });
    let (mut connection, mut cq) = listener.accept(PATIENCE).unwrap();
    connection.post_receive(0, small.alloc(64 << 10).unwrap()).unwrap();
    let buffer = cq.wait(PATIENCE).unwrap().into_result().unwrap().take_buffer().unwrap();
    assert!(buffer.iter().all(|&byte| byte == 7));
    assert_eq!(client.join().unwrap(), Some(Mtu::Bytes1024));
}

#[test]
fn private_data_is_never_printed() {
    let (device, options) = (soft0(), CmOptions::new().timeout(PATIENCE));
    let listener = Listener::bind_with(&device, "127.0.0.1:0", &options).unwrap();
    let qp = device.queue_pair(&device.completion_queue(256).unwrap(), &QpOptions::new()).unwrap();
    let (address, hostile) = (listener.local_addr(), HOSTILE_TEXT.as_bytes());
    let client = std::thread::spawn(move || Connection::connect(qp, address, hostile, &options).unwrap_err());
    let incoming = listener.incoming(PATIENCE).unwrap();
    assert!(incoming.private_data().starts_with(hostile));
    assert_printable(&format!("{incoming:?}"));
    incoming.reject(hostile).unwrap();
    let error = client.join().unwrap();
    assert!(error.rejection().unwrap().starts_with(hostile));
    assert_printable(&format!("{error} {error:?}"));
}
