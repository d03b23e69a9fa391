//! Both ends of rdma-core's `rping`, which works against the stock tool.
//!
//! ```text
//! rping_peer server 192.0.2.1:7174        stock: rping -c -a 192.0.2.1 -C 10 -V
//! rping_peer client 192.0.2.1:7174 10     stock: rping -s -a 192.0.2.1 -C 10 -V
//! ```
//!
//! In each round the client names a text, which the server reads, and then a place, where the server writes it
//! back. `BAREVERBS_DEVICE` picks the device.

use std::time::Duration;

use bareverbs::cm::{CmOptions, Connection, Listener};
use bareverbs::{
    Access, Buffer, CompletionQueue, Device, Error, ErrorKind, QpOptions, RemoteBuffer, Request, Result,
};

const PATIENCE: Duration = Duration::from_secs(60);
/// An address, a key and a length, all big-endian.
const NOTE_BYTES: usize = 16;
const TEXT_BYTES: usize = 64;
const MAX_TEXT_BYTES: usize = 64 << 10;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["server", address] => serve(&Device::open_default()?, address),
        ["client", address, rounds] => {
            ping(&Device::open_default()?, address, rounds.parse().unwrap_or_else(|_| usage()))
        }
        _ => usage(),
    }
}

fn usage() -> ! {
    eprintln!("usage: rping_peer server ADDRESS:PORT | client ADDRESS:PORT ROUNDS");
    std::process::exit(2)
}

fn ping(device: &Device, address: &str, rounds: u32) -> Result<()> {
    let mut cq = device.completion_queue(256)?;
    let qp = device.queue_pair(&cq, &QpOptions::new())?;
    let mut connection = Connection::connect(qp, address, &[], &CmOptions::new())?;
    let (source, sink) =
        (device.expose(TEXT_BYTES, Access::READ)?, device.expose(TEXT_BYTES, Access::WRITE)?);
    for round in 0..rounds {
        let text = format!("{:.<1$}\0", format!("rdma-ping-{round}: "), TEXT_BYTES - 1);
        source.write(0, text.as_bytes())?;
        for place in [source.remote(), sink.remote()] {
            let note =
                u128::from(place.address()) << 64 | u128::from(place.rkey()) << 32 | u128::from(place.len());
            connection.post_receive(0, device.alloc(NOTE_BYTES)?)?;
            connection.post(Request::send(&note.to_be_bytes()))?;
            cq.wait(PATIENCE)?.check()?;
            cq.wait(PATIENCE)?.check()?;
        }
        let mut echo = [0; TEXT_BYTES];
        sink.read(0, &mut echo)?;
        if echo != text.as_bytes() {
            return Err(Error::new(ErrorKind::InvalidData, format!("round {round} has come back changed")));
        }
    }
    println!("{rounds} rounds verified on {}", device.name());
    connection.disconnect()
}

fn serve(device: &Device, address: &str) -> Result<()> {
    let listener = Listener::bind(device, address)?;
    println!("listening at {} on {}", listener.local_addr(), device.name());
    let (mut sends, mut notes) = (device.completion_queue(128)?, device.completion_queue(128)?);
    let mut qp = device.queue_pair(&sends, &QpOptions::new().receive_cq(notes.handle().clone()))?;
    qp.post_receive(0, device.alloc(NOTE_BYTES)?)?;
    let mut connection = listener.incoming(PATIENCE)?.accept(qp, &[])?;

    let mut text = device.alloc(MAX_TEXT_BYTES)?;
    let mut rounds = 0;
    while let Some(source) = next_note(&mut connection, &mut notes)? {
        text.select(..source.len() as usize)?;
        text = transfer(&mut connection, &mut sends, Request::read(text, source))?;
        let Some(sink) = next_note(&mut connection, &mut notes)? else { break };
        text = transfer(&mut connection, &mut sends, Request::write(text, sink))?;
        rounds += 1;
    }
    println!("{rounds} rounds served");
    Ok(())
}

/// The next place that the client names, or nothing once it has left.
fn next_note(connection: &mut Connection, notes: &mut CompletionQueue) -> Result<Option<RemoteBuffer>> {
    const GLANCE: Duration = Duration::from_millis(100);
    for _ in 0..PATIENCE.div_duration_f32(GLANCE) as u32 {
        match notes.wait(GLANCE) {
            Err(error) if error.kind() == ErrorKind::TimedOut && connection.is_connected() => {}
            Err(error) if error.kind() == ErrorKind::TimedOut => return Ok(None),
            received => {
                let buffer = received?.into_result()?.take_buffer().expect("a receive gives its buffer back");
                let note = u128::from_be_bytes(buffer[..].try_into().expect("it is as long as a note"));
                connection.post_receive(0, buffer)?;
                return Ok(Some(RemoteBuffer::new(
                    (note >> 64) as u64,
                    (note as u32).into(),
                    (note >> 32) as u32,
                )));
            }
        }
    }
    Err(Error::new(ErrorKind::TimedOut, format!("the client has been silent for {PATIENCE:?}")))
}

/// Runs a read or a write, and then tells the client to go on.
fn transfer(
    connection: &mut Connection,
    sends: &mut CompletionQueue,
    request: Request<Buffer>,
) -> Result<Buffer> {
    connection.post(request)?;
    let text = sends.wait(PATIENCE)?.into_result()?.take_buffer().expect("a request gives its buffer back");
    connection.post(Request::send(&[0; NOTE_BYTES]).unsignalled())?;
    Ok(text)
}
