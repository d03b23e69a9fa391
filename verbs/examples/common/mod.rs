//! What the seven pairs share: finding the peer, by address or through files, and waiting for tasks.

#![allow(dead_code, reason = "each example uses a part")]

mod options;

use bareverbs::task::{ConnectionId, Engine, EngineOptions, Event};
use bareverbs::{
    Access, Buffer, Completion, Descriptor, DescriptorFile, Device, Error, ErrorKind, Operation, QpOptions,
    Request, Result, Source, cm::CmOptions,
};

use options::TransportType;
pub use options::{Options, Role};

pub const MESSAGE_BYTES: usize = 256;
pub const IMMEDIATE: u32 = 0xabcd;

/// One side of a pair, connected.
pub struct Side {
    pub device: Device,
    pub engine: Engine,
    pub connections: Vec<ConnectionId>,
    pub options: Options,
    files: Vec<DescriptorFile>,
}

impl Side {
    /// Connects. On a responder the peer gets `rights`, and on a requester none.
    pub fn open(options: Options, rights: Access) -> Result<Self> {
        let (device, count) = (options.open_device()?, options.num_connections);
        let rights = if options.role == Role::Responder { rights } else { Access::empty() };
        let engine = EngineOptions::new()
            .max_connections(count)
            .shared_receives(count)
            .queue_pair(QpOptions::new().send_depth(2).access(rights).gid_index(options.gid_index))
            .by_address(CmOptions::new().timeout(options.timeout));
        let engine = Engine::new(&device, &engine)?;
        let mut side = Self { device, engine, connections: Vec::new(), options, files: Vec::new() };
        if side.options.use_rdma_cm {
            side.connect_by_address()?;
        } else {
            (0..count).try_for_each(|number| side.connect_by_files(number))?;
        }
        Ok(side)
    }

    fn connect_by_address(&mut self) -> Result<()> {
        let Options { listen_port: port, num_connections: count, timeout, .. } = self.options;
        let mut listener = None;
        if let Some(host) = &self.options.server_addr {
            (0..count).try_for_each(|_| self.engine.connect((host.as_str(), port), &[]).map(drop))?;
        } else {
            let link = listener.insert(self.engine.listen((self.options.listen_addr.as_str(), port))?);
            println!("listening at {}", link.local_addr());
        }
        while self.connections.len() < count as usize {
            match self.engine.wait(timeout)? {
                Event::Request(incoming) => match self.engine.accept(incoming, &[]) {
                    Err(error) if error.kind() == ErrorKind::Exhausted => {
                        eprintln!("rejected a client: {error}")
                    }
                    accepted => drop(accepted?),
                },
                Event::Connected(connection) => self.connections.push(connection),
                Event::Closed(_, cause) => return Err(cause.unwrap_or_else(left_early)),
                Event::ListenerFailed(error) => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    /// The responder writes its file last, so the requester never sends to a side that is not connected yet.
    fn connect_by_files(&mut self, number: u32) -> Result<()> {
        let ([ours, theirs], timeout) = (self.options.descriptor_paths(number), self.options.timeout);
        let connection = match (self.options.transport_type, self.options.role) {
            (TransportType::Rc, Role::Requester) => {
                let (connection, endpoint) = self.engine.export()?;
                self.files.push(endpoint.save(ours)?);
                self.engine.connect_exported(connection, &Descriptor::wait_for_file(theirs, timeout)?)?;
                connection
            }
            (TransportType::Rc, Role::Responder) => {
                let (connection, endpoint) = self.engine.export()?;
                self.engine.connect_exported(connection, &Descriptor::wait_for_file(theirs, timeout)?)?;
                self.files.push(endpoint.save(ours)?);
                connection
            }
            (TransportType::Dc, Role::Requester) => {
                self.engine.connect_dc(&Descriptor::wait_for_file(theirs, timeout)?)?
            }
            (TransportType::Dc, Role::Responder) => {
                let (connection, destination) = self.engine.export_dc()?;
                self.files.push(destination.save(ours)?);
                connection
            }
        };
        self.connections.push(connection);
        Ok(())
    }

    /// Tells the requester of the responder's memory or event: in a message, or else in a file.
    pub fn publish(&mut self, resource: &impl Descriptor) -> Result<()> {
        if self.options.use_rdma_cm {
            return self.run(Request::send(&resource.to_bytes()[..])).map(drop);
        }
        self.files.push(resource.save(&self.options.remote_resource_descriptor_path)?);
        Ok(())
    }

    /// Learns what the responder has [published](Self::publish).
    pub fn fetch<D: Descriptor>(&mut self) -> Result<D> {
        match self.options.use_rdma_cm {
            true => D::from_bytes(&message(self.receive()?)?),
            false => D::wait_for_file(&self.options.remote_resource_descriptor_path, self.options.timeout),
        }
    }

    /// A registered copy of the text from the command line.
    pub fn text(&self) -> Result<Buffer> {
        let mut buffer = self.device.alloc(MESSAGE_BYTES)?;
        buffer.select(..self.options.string.len())?;
        buffer.copy_from_slice(self.options.string.as_bytes());
        Ok(buffer)
    }

    /// Runs one task on the first connection.
    pub fn run<P: Source>(&mut self, request: Request<P>) -> Result<Completion> {
        self.engine.submit(self.connections[0], request)?;
        Ok(self.completed()?.1)
    }

    /// Receives one message.
    pub fn receive(&mut self) -> Result<Completion> {
        self.engine.post_shared_receive(0, self.device.alloc(MESSAGE_BYTES)?)?;
        Ok(self.completed()?.1)
    }

    /// Waits for the next task to succeed.
    pub fn completed(&mut self) -> Result<(ConnectionId, Completion)> {
        loop {
            let event = match self.engine.connections().count() {
                0 => self.engine.poll()?.ok_or_else(left_early)?,
                _ => self.engine.wait(self.options.timeout)?,
            };
            match event {
                Event::Completed(connection, task) => return Ok((connection, task.into_result()?)),
                Event::Closed(_, Some(error)) => return Err(error),
                _ => {}
            }
        }
    }

    /// A responder stays until the requester has left, in case its last acknowledgement must be repeated.
    pub fn finish(mut self) -> Result<()> {
        while self.options.use_rdma_cm
            && self.options.role == Role::Responder
            && self.engine.connections().next().is_some()
        {
            self.engine.wait(self.options.timeout)?;
        }
        Ok(())
    }
}

pub fn open_device(name: Option<&str>) -> Result<Device> {
    let device = name.map_or_else(Device::open_default_or_soft, Device::open)?;
    eprintln!("on {}{}", device.name(), if device.info().is_software() { " (software device)" } else { "" });
    Ok(device)
}

/// The bytes that a receive has brought, and none behind them.
pub fn message(mut receive: Completion) -> Result<Buffer> {
    let mut buffer = receive.take_buffer().expect("the receive had a buffer");
    buffer.select(..receive.received_len())?;
    Ok(buffer)
}

/// Fails unless the peer did what this example's other side does.
pub fn expect(receive: &Completion, operation: Operation, immediate: Option<u32>) -> Result<()> {
    let (found, wanted) = ((receive.operation(), receive.immediate()), (operation, immediate));
    if found == wanted {
        return Ok(());
    }
    Err(Error::new(ErrorKind::InvalidData, format!("expected {wanted:x?}, but the peer caused {found:x?}")))
}

pub fn show(verb: &str, bytes: &[u8]) -> Result<()> {
    let text = str::from_utf8(bytes).map_err(|error| Error::new(ErrorKind::InvalidData, error))?;
    println!("{verb} {text:?}");
    Ok(())
}

fn left_early() -> Error {
    Error::new(ErrorKind::Disconnected, "the peer has left before the work was done")
}
