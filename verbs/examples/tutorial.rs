//! The program that the tutorial builds, step by step. It checks its own results.

use std::time::Duration;

use bareverbs::cm::Listener;
use bareverbs::{Access, Descriptor, Device, Endpoint, QpOptions, Request, Status};

const TIMEOUT: Duration = Duration::from_secs(60);

fn main() -> bareverbs::Result<()> {
    // Open a device.
    let device = Device::open_default_or_soft()?;
    let port = device.default_port()?;
    println!("{}, port {}: {}, MTU {}", device.name(), port.number, port.link_layer, port.mtu);

    // Connect two queue pairs.
    let (mut alice_cq, mut bob_cq) = (device.completion_queue(256)?, device.completion_queue(256)?);
    let mut alice = device.queue_pair(&alice_cq, &QpOptions::new())?;
    let mut bob = device.queue_pair(&bob_cq, &QpOptions::new())?;

    let text = alice.endpoint().to_text();
    bob.connect(&Endpoint::from_text(&text)?)?;
    alice.connect(&bob.endpoint())?;

    // Send a message.
    bob.post_receive(1, device.alloc(4096)?)?;

    let mut message = device.alloc(4096)?;
    message[..5].copy_from_slice(b"hello");
    message.select(..5)?;
    alice.post(Request::send(message).id(2))?;

    let mut received = bob_cq.wait(TIMEOUT)?.into_result()?;
    let inbox = received.take_buffer().expect("a receive gives its buffer back");
    assert_eq!((received.id(), &inbox[..received.received_len()]), (1, &b"hello"[..]));

    let mut sent = alice_cq.wait(TIMEOUT)?.into_result()?;
    let mut buffer = sent.take_buffer().expect("so does a send");

    // Write and read the peer's memory.
    let board = device.expose(4096, Access::WRITE | Access::READ)?;
    let remote = board.remote();

    bob.post_receive(3, ())?;
    alice.post(Request::write_with_immediate(b"news", remote, 42).unsignalled())?;
    assert_eq!(bob_cq.wait(TIMEOUT)?.into_result()?.immediate(), Some(42));
    let mut news = [0; 4];
    board.read(0, &mut news)?;
    assert_eq!(&news, b"news");

    buffer.select(..4)?;
    alice.post(Request::read(buffer, remote))?;
    let mut read = alice_cq.wait(TIMEOUT)?.into_result()?;
    assert_eq!(read.take_buffer().as_deref(), Some(&b"news"[..]));

    // Post many requests at once.
    let mut batch = alice.batch();
    for number in 0..32_u64 {
        let slot = remote.slice(8 * number, 8)?;
        batch.post(Request::write(&number.to_ne_bytes(), slot).id(number).signalled(number == 31))?;
    }
    drop(batch);
    assert_eq!(alice_cq.spin(TIMEOUT)?.into_result()?.id(), 31);

    // Handle failures.
    let refused = alice.post(Request::write(device.alloc(8192)?, remote)).unwrap_err();
    println!("refused: {refused}");
    let mut buffer = refused.into_payload();

    let read_only = device.expose(64, Access::READ)?;
    buffer.select(..64)?;
    alice.post(Request::write(buffer, read_only.remote()))?;
    let mut failed = alice_cq.wait(TIMEOUT)?;
    assert_eq!(failed.status(), Status::RemoteAccess);
    println!("failed: {}", failed.check().unwrap_err());
    assert!(failed.take_buffer().is_some());

    // Connect by address.
    let listener = Listener::bind(&device, "127.0.0.1:0")?;
    let address = listener.local_addr();
    let client = std::thread::spawn(move || {
        let (mut connection, mut cq) = Device::open_default_or_soft()?.connect(address)?;
        connection.post(Request::send(b"by address"))?;
        cq.wait(TIMEOUT)?.check()
    });

    let (mut connection, mut cq) = listener.accept(TIMEOUT)?;
    connection.post_receive(0, device.alloc(64)?)?;
    assert_eq!(cq.wait(TIMEOUT)?.into_result()?.received_len(), 10);
    client.join().expect("the client does not panic")?;
    Ok(())
}
