//! Both ends of rdma-core's `ibv_rc_pingpong`: how to connect to a peer that is not built on this library.
//!
//! ```text
//! rc_pingpong server 192.0.2.1:18515 4096 1000     stock: ibv_rc_pingpong -g GID_INDEX 192.0.2.1
//! rc_pingpong client 192.0.2.1:18515 4096 1000     stock: ibv_rc_pingpong -g GID_INDEX
//! ```
//!
//! The numbers are the size and the count, on which both sides must agree. The stock tool sends back whatever
//! it received last, so every byte is checked. `BAREVERBS_DEVICE` picks the device.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use bareverbs::{
    Buffer, CompletionQueue, Device, Endpoint, Error, ErrorKind, Gid, Mtu, QpOptions, QueuePair, Request,
    Result,
};

const PATIENCE: Duration = Duration::from_secs(60);
/// `LID:QPN:PSN:GID` in 4, 6, 6 and 32 hexadecimal digits, and a NUL.
const ADDRESS_BYTES: usize = 52;
const DONE: &[u8; 5] = b"done\0";

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [role @ ("client" | "server"), address, size, rounds] =
        arguments.iter().map(String::as_str).collect::<Vec<_>>()[..]
    else {
        usage()
    };
    let (Ok(size @ 1..), Ok(rounds @ 1..)) = (size.parse::<usize>(), rounds.parse::<usize>()) else {
        usage()
    };

    let device = Device::open_default()?;
    let mut cq = device.completion_queue(256)?;
    // The stock tool does not tell its MTU. This is its default.
    let mut qp = device.queue_pair(&cq, &QpOptions::new().mtu(Mtu::Bytes1024))?;
    let (mut outgoing, mut incoming) = (device.alloc(size)?, device.alloc(size)?);
    let is_client = role == "client";
    if is_client {
        join(&mut qp, TcpStream::connect(address)?)?;
    } else {
        admit(&mut qp, TcpListener::bind(address)?.accept()?.0)?;
        qp.post_receive(0, incoming)?;
        incoming = next_buffer(&mut cq)?.1;
    }

    for round in 0..rounds {
        // With `-c`, the stock server wants each page to begin with 0.
        outgoing
            .iter_mut()
            .enumerate()
            .for_each(|(at, byte)| *byte = ((at % 4096) * (round + 1) % 251) as u8);
        qp.post(Request::send(outgoing))?;
        // The client has had the first word, so the server's last goes unanswered.
        if !is_client && round + 1 == rounds {
            next_buffer(&mut cq)?;
            break;
        }
        qp.post_receive(0, incoming)?;
        (outgoing, incoming) = match (next_buffer(&mut cq)?, next_buffer(&mut cq)?) {
            ((true, received), (_, sent)) | ((_, sent), (_, received)) => (sent, received),
        };
        if incoming[..] != outgoing[..] {
            return Err(Error::new(
                ErrorKind::InvalidData,
                format!("round {round} has brought other bytes back"),
            ));
        }
    }
    println!("{rounds} rounds of {size} bytes verified on {}", device.name());
    Ok(())
}

fn usage() -> ! {
    eprintln!("usage: rc_pingpong client|server ADDRESS:PORT SIZE ROUNDS");
    std::process::exit(2)
}

/// Whether the next completion is a receive's, and its buffer.
fn next_buffer(cq: &mut CompletionQueue) -> Result<(bool, Buffer)> {
    let mut completion = cq.wait(PATIENCE)?.into_result()?;
    Ok((completion.is_receive(), completion.take_buffer().expect("every request has a buffer")))
}

fn join(qp: &mut QueuePair, mut server: TcpStream) -> Result<()> {
    write_endpoint(&mut server, &qp.endpoint())?;
    qp.connect(&read_endpoint(&mut server)?)?;
    Ok(server.write_all(DONE)?)
}

fn admit(qp: &mut QueuePair, mut client: TcpStream) -> Result<()> {
    qp.connect(&read_endpoint(&mut client)?)?;
    write_endpoint(&mut client, &qp.endpoint())?;
    Ok(client.read_exact(&mut [0; DONE.len()])?)
}

fn write_endpoint(stream: &mut TcpStream, endpoint: &Endpoint) -> Result<()> {
    let Endpoint { lid, qp_number, psn, gid, .. } = endpoint;
    let text = format!("{lid:04x}:{qp_number:06x}:{psn:06x}:{:032x}\0", u128::from_be_bytes(gid.octets()));
    Ok(stream.write_all(text.as_bytes())?)
}

fn read_endpoint(stream: &mut TcpStream) -> Result<Endpoint> {
    let mut bytes = [0; ADDRESS_BYTES];
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.read_exact(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes[..ADDRESS_BYTES - 1]);
    let parse = || {
        let mut fields = text.split(':').map(|field| u128::from_str_radix(field, 16).ok());
        let mut next = || fields.next().flatten();
        let (lid, qp_number, psn) =
            (next()?.try_into().ok()?, next()?.try_into().ok()?, next()?.try_into().ok()?);
        Some(Endpoint::new(qp_number, psn, lid, Gid::new(next()?.to_be_bytes())))
    };
    parse().ok_or_else(|| Error::new(ErrorKind::InvalidData, format!("{text:?} is not LID:QPN:PSN:GID")))
}
