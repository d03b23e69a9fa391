//! A key-value store on several threads, for values from bytes to megabytes.
//!
//! ```text
//! xio_kv serve URI [THREADS]
//! xio_kv put URI KEY < FILE
//! xio_kv get URI KEY > FILE
//! ```
//!
//! One thread decides on sessions, and sends each to a worker's portal. A large value stays in the registered
//! buffer that it arrived in, from which any number of clients read it at once, with no copy on the server.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::process::ExitCode;
use std::sync::{Arc, RwLock, mpsc};
use std::time::Duration;

use bareverbs::{Device, SharedBuffer};
use bareverbs_xio::{
    Context, ContextOptions, Data, Error, ErrorKind, Event, Message, Result, Server, SessionOptions,
};

const TIMEOUT: Duration = Duration::from_secs(60);

/// A request's header is one of these, and the key. A response's header is one of the others.
const GET: u8 = b'G';
const PUT: u8 = b'P';
const DONE: &[u8] = b"done";
const MISSING: &[u8] = b"no such key";
const UNKNOWN: &[u8] = b"no such operation";

enum Value {
    Plain(Vec<u8>),
    Registered(SharedBuffer),
}

type Store = RwLock<HashMap<Vec<u8>, Value>>;

fn execute(store: &Store, mut request: Message) -> Message {
    let header = request.header().to_vec();
    match header.split_first() {
        Some((&GET, key)) => match store.read().expect("no holder panics").get(key) {
            Some(Value::Plain(bytes)) => Message::from(bytes).with_header(DONE),
            Some(Value::Registered(buffer)) => Message::from(buffer.clone()).with_header(DONE),
            None => Message::new().with_header(MISSING),
        },
        Some((&PUT, key)) => {
            // Unless the application supplies buffers, a message arrives in one piece.
            let value = match request.drain().next().map(|entry| entry.data).unwrap_or_default() {
                Data::Buffer(buffer) => Value::Registered(buffer.freeze()),
                other => Value::Plain(other.to_vec()),
            };
            store.write().expect("no holder panics").insert(key.to_vec(), value);
            Message::new().with_header(DONE)
        }
        _ => Message::new().with_header(UNKNOWN),
    }
}

fn small_context(device: &Device) -> Result<Context> {
    Context::with_options(device, &ContextOptions::new().max_connections(16))
}

fn work(
    device: &Device,
    server: &Server,
    at: &str,
    store: &Store,
    portals: mpsc::Sender<String>,
) -> Result<()> {
    let mut context = small_context(device)?;
    portals.send(context.bind_with(at, server)?.uri()).expect("the first thread waits for it");
    drop(portals);
    context.run(Duration::MAX, |context, event| {
        if let Event::Request(request) = event {
            let (responder, request) = request.into_message();
            if let Err(error) = context.respond(responder, execute(store, request)) {
                eprintln!("{error}");
            }
        }
        Ok(())
    })
}

fn serve(device: &Device, uri: &str, threads: usize) -> Result<()> {
    let (server, store) = (Server::screening(&SessionOptions::new()), Arc::<Store>::default());
    let mut context = small_context(device)?;
    let listener = context.bind_with(uri, &server)?;
    let any_port = format!("rdma://{}", std::net::SocketAddr::new(listener.local_addr().ip(), 0));

    let (sender, portals) = mpsc::channel();
    for _ in 0..threads {
        let (device, server, at, store, sender) =
            (device.clone(), server.clone(), any_port.clone(), store.clone(), sender.clone());
        std::thread::spawn(move || {
            work(&device, &server, &at, &store, sender).inspect_err(|error| eprintln!("a worker: {error}"))
        });
    }
    drop(sender);
    let portals: Vec<String> = portals.into_iter().collect();
    let portals: Vec<&str> = portals.iter().map(String::as_str).collect();
    if portals.len() < threads.max(1) {
        return Err(Error::new(ErrorKind::System, format!("only {} workers have started", portals.len())));
    }
    println!("listening at {} on {}, with {threads} workers", listener.uri(), device.name());

    context.run(Duration::MAX, |context, event| {
        if let Event::SessionRequest(request) = event
            && let Err(error) = context.accept(&request, &[], &portals)
        {
            eprintln!("{}: {error}", request.peer_addr());
        }
        Ok(())
    })
}

fn ask(device: &Device, uri: &str, operation: u8, key: &str) -> Result<()> {
    let mut value = Vec::new();
    if operation == PUT {
        std::io::stdin().read_to_end(&mut value)?;
    }
    let mut context = small_context(device)?;
    let connection = context.connect(uri)?;
    let request = Message::from(value).with_header([&[operation], key.as_bytes()].concat());
    let response = context.call(connection, request, TIMEOUT)?;
    if response.header() != DONE {
        return Err(Error::new(ErrorKind::InvalidInput, response.header().escape_ascii()));
    }
    std::io::stdout().write_all(&response.data())?;
    context.shutdown(TIMEOUT, |_, _| Ok(()))
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let device = || Device::open_default_or_soft().map_err(Error::from);
    let outcome = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", uri] => device().and_then(|device| serve(&device, uri, 4)),
        ["serve", uri, threads] if matches!(threads.parse(), Ok(1..=32_usize)) => {
            device().and_then(|device| serve(&device, uri, threads.parse().unwrap_or(1)))
        }
        ["get", uri, key] => device().and_then(|device| ask(&device, uri, GET, key)),
        ["put", uri, key] => device().and_then(|device| ask(&device, uri, PUT, key)),
        _ => {
            eprintln!("usage: xio_kv serve URI [THREADS, 1 to 32] | put URI KEY | get URI KEY");
            return ExitCode::from(2);
        }
    };
    outcome.map_or_else(
        |error| {
            eprintln!("xio_kv: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
