//! Copies a file of any size by RDMA read, and checks its CRC-32. It is written with futures.
//!
//! ```text
//! copy_file serve original.bin & copy_file fetch copy.bin
//! copy_file serve original.bin --address 192.0.2.1:13579      # for another host
//! ```
//!
//! The server loads one piece at a time into exposed memory, and says how long it is. The client reads it, and
//! asks for the next. A piece of length 0 ends the file, and comes with the checksum.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bareverbs::future::{Connection, Reactor, block_on};
use bareverbs::task::{Engine, EngineOptions};
use bareverbs::{
    Access, Descriptor, Device, Error, ErrorKind, RemoteBuffer, Request, Result, Status, cm::CmOptions,
};
use clap::{Parser, ValueEnum};

const PIECE_BYTES: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, ValueEnum)]
enum Role {
    /// Offer FILE to one client
    Serve,
    /// Create FILE as a copy of the server's
    Fetch,
}

#[derive(Parser)]
struct Options {
    role: Role,
    file: PathBuf,
    /// The server's address, on both sides
    #[arg(short, long, value_name = "HOST:PORT", default_value = "127.0.0.1:13579")]
    address: String,
    /// The device, such as mlx5_0 or soft0 [default: the first adapter, or soft0 on a host with none]
    #[arg(short, long)]
    device: Option<String>,
}

fn main() -> Result<()> {
    let Options { role, file, address, device } = Options::parse();
    let device = device.as_deref().map_or_else(Device::open_default_or_soft, Device::open)?;
    eprintln!("on {}{}", device.name(), if device.info().is_software() { " (software device)" } else { "" });
    let options = EngineOptions::new().max_connections(1).by_address(CmOptions::new().timeout(PATIENCE));
    let reactor = Reactor::with_thread(Engine::new(&device, &options)?)?;
    let (bytes, checksum) = match role {
        Role::Serve => serve(&reactor, &address, &file),
        Role::Fetch => fetch(&reactor, &address, &file),
    }
    .map_err(|error| error.context(file.display()))?;
    println!("copied {bytes} bytes, CRC-32 {checksum:08x}");
    Ok(())
}

fn serve(reactor: &Reactor, address: &str, path: &Path) -> Result<(u64, u32)> {
    let (file, memory) = (File::open(path)?, reactor.device().expose(PIECE_BYTES, Access::READ)?);
    let listener = reactor.listen(address)?;
    println!("listening at {}", listener.local_addr());
    let client =
        step(async { reactor.accept(listener.incoming().await?, &memory.remote().to_bytes()).await })?;
    drop(listener);

    let (mut piece, mut total, mut checksum) = (Vec::new(), 0, crc32fast::Hasher::new());
    loop {
        piece.clear();
        (&file).take(PIECE_BYTES as u64).read_to_end(&mut piece)?;
        memory.write(0, &piece)?;
        checksum.update(&piece);
        total += piece.len() as u64;
        step(tell(&client, piece.len() as u32))?;
        if piece.is_empty() {
            let checksum = checksum.finalize();
            // The client leaves once it has the checksum. If that is before its acknowledgement has got through,
            // the send is flushed.
            let last = step(client.run(Request::send_with_immediate((), checksum)))?;
            if last.status() != Status::Flushed {
                last.check()?;
            }
            return Ok((total, checksum));
        }
        step(hear(&client))?;
    }
}

/// Leaves no file behind unless the copy is whole.
fn fetch(reactor: &Reactor, address: &str, path: &Path) -> Result<(u64, u32)> {
    let file = File::create_new(path)?;
    fetch_into(reactor, address, file).inspect_err(|_| drop(fs::remove_file(path)))
}

fn fetch_into(reactor: &Reactor, address: &str, mut file: File) -> Result<(u64, u32)> {
    let server = step(reactor.connect(address, &[]))?;
    let memory = RemoteBuffer::read_from(server.private_data())?;
    let (mut piece, mut total, mut checksum) =
        (reactor.device().alloc(PIECE_BYTES)?, 0, crc32fast::Hasher::new());
    while let len @ 1.. = step(hear(&server))? {
        piece.select(..len as usize)?;
        let read = step(server.run(Request::read(piece, memory)))?;
        piece = read.into_result()?.take_buffer().expect("a read gives its buffer back");
        // The server loads the next piece while this one goes to the disk.
        step(tell(&server, 0))?;
        file.write_all(&piece)?;
        checksum.update(&piece);
        total += u64::from(len);
    }
    match (checksum.finalize(), step(hear(&server))?) {
        (ours, theirs) if ours == theirs => Ok((total, ours)),
        (ours, theirs) => {
            Err(Error::new(ErrorKind::InvalidData, format!("its CRC-32 is {ours:08x}, not {theirs:08x}")))
        }
    }
}

async fn tell(peer: &Connection, number: u32) -> Result<()> {
    peer.run(Request::send_with_immediate((), number)).await?.check()
}

async fn hear(peer: &Connection) -> Result<u32> {
    peer.post_receive(0, ())?;
    let number = peer.received().await?.into_result()?.immediate();
    number.ok_or_else(|| Error::new(ErrorKind::InvalidData, "the peer is not copy_file"))
}

/// Each step has its own time limit, so a file may take as long as it needs.
fn step<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    block_on(PATIENCE, future)?
}
