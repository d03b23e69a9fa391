//! A ping-pong between two processes. Start one with no argument, and then another with the first's address.

use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use bareverbs::{Descriptor, Device, Endpoint, QpOptions, Request};

fn main() -> bareverbs::Result<()> {
    let device = Device::open_default_or_soft()?;
    let mut cq = device.completion_queue(256)?;
    let mut qp = device.queue_pair(&cq, &QpOptions::new())?;
    qp.post_receive(0, device.alloc(64)?)?;

    let server = std::env::args().nth(1);
    let tcp = match &server {
        Some(address) => TcpStream::connect(address)?,
        None => TcpListener::bind("127.0.0.1:18515")?.accept()?.0,
    };
    qp.endpoint().write_to(&tcp)?;
    qp.connect(&Endpoint::read_from(&tcp)?)?;

    if server.is_some() {
        qp.post(Request::send(b"ping"))?;
    }
    // One send and one receive complete on each side.
    for _ in 0..2 {
        let mut done = cq.wait(Duration::from_secs(5))?.into_result()?;
        if let Some(buffer) = done.take_buffer() {
            println!("{} received {}", device.name(), buffer[..done.received_len()].escape_ascii());
            if server.is_none() {
                qp.post(Request::send(b"pong"))?;
            }
        }
    }
    Ok(())
}
