//! The kernel's connection manager, rdma_cm.
//!
//! A [`Channel`] is an open `/dev/infiniband/rdma_cm`, and an [`Id`] is a listener or one end of a connection.
//! No call blocks: what involves the network ends in an event. The kernel never touches a queue pair; it only
//! says [with which attributes](Id::qp_attributes) to move one.

pub mod abi;
mod address;

use std::fmt::Debug;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::time::Duration;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use abi::command;
pub use address::Address;

use crate::{Error, Process, QpState, Result};

const NODE: &str = "/dev/infiniband/rdma_cm";

/// An open, non-blocking `/dev/infiniband/rdma_cm`, or something that behaves like one. Its descriptor is
/// readable while an event may wait.
///
/// # Safety
/// An implementation touches only the memory that a request names, and only during the call.
pub unsafe trait CmFile: AsFd + Debug + Send + Sync {
    /// Runs one command: a header and its body.
    ///
    /// # Safety
    /// A response pointer in the body is valid for the header's `out` bytes, and an option's for its length.
    unsafe fn write(&self, request: &[u8]) -> io::Result<()>;
}

// SAFETY: this is the kernel.
unsafe impl CmFile for KernelCm {
    unsafe fn write(&self, request: &[u8]) -> io::Result<()> {
        nix::unistd::write(&self.0, request)?;
        Ok(())
    }
}

#[derive(Debug)]
struct KernelCm(File);

impl AsFd for KernelCm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A queue of events, and the file that its ids live in. Clones share it.
#[derive(Debug, Clone)]
pub struct Channel {
    file: Arc<dyn CmFile>,
    process: Process,
}

/// An event, and for a request the id that the kernel has made for it.
pub type Delivery = (abi::Event, Option<Id>);

impl Channel {
    /// Opens the kernel's connection manager.
    pub fn open() -> Result<Self> {
        let file = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(NODE);
        let file = file.map_err(|cause| Error::new(format!("open {NODE}"), cause))?;
        Ok(Self::on_file(Arc::new(KernelCm(file))))
    }

    /// Uses a connection manager that stands in for the kernel's.
    pub fn on_file(file: Arc<dyn CmFile>) -> Self {
        Self { file, process: Process::current() }
    }

    /// Creates an id for a reliable connection, whose events carry `uid`. That must not be 0.
    pub fn create_id(&self, uid: u64) -> Result<Id> {
        let body = |response| abi::CreateId { uid, response, ps: abi::PORT_SPACE_TCP, ..Default::default() };
        let number = self.call("create a connection id", command::CREATE_ID, body)?;
        Ok(Id { channel: self.clone(), number })
    }

    /// Takes the next event, if one waits.
    pub fn take_event(&self) -> Result<Option<Delivery>> {
        let body = |response| abi::GetEvent { response };
        match self.call::<_, abi::Event>("read a connection event", command::GET_EVENT, body) {
            Ok(event) => {
                let is_request = event.event == abi::event::CONNECT_REQUEST;
                Ok(Some((event, is_request.then(|| Id { channel: self.clone(), number: event.id }))))
            }
            Err(error) if error.errno() == Some(libc::EAGAIN) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Runs the command whose body `body` builds around the address of the response.
    fn call<Body: IntoBytes + Immutable, Response: FromBytes + IntoBytes>(
        &self,
        action: &'static str,
        cmd: u32,
        body: impl FnOnce(u64) -> Body,
    ) -> Result<Response> {
        if !self.process.is_current() {
            return Err(Error::new(
                action,
                io::Error::other("the channel was opened before this process forked"),
            ));
        }
        let mut response = Response::new_zeroed();
        let body = body((&raw mut response).expose_provenance() as u64);
        let header = abi::Header { cmd, r#in: size_of::<Body>() as u16, out: size_of::<Response>() as u16 };
        // SAFETY: `out` is the response's size, and the one caller that passes an option keeps it alive.
        unsafe { self.file.write(&[header.as_bytes(), body.as_bytes()].concat()) }
            .map_err(|cause| Error::new(action, cause))?;
        Ok(response)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// A listener, or one end of a connection. Dropping it tells the peer.
#[derive(Debug)]
pub struct Id {
    channel: Channel,
    number: u32,
}

impl Id {
    /// Gives it a local address. Port 0 picks a free one.
    pub fn bind(&self, address: Address) -> Result<()> {
        let (addr, addr_size) = address.encode();
        self.tell("bind", command::BIND, abi::Bind { id: self.number, addr_size, reserved: 0, addr })
    }

    /// Takes requests, of which `backlog` may wait to be read.
    pub fn listen(&self, backlog: u32) -> Result<()> {
        self.tell("listen", command::LISTEN, abi::Listen { id: self.number, backlog })
    }

    /// Sets the type of service, before the route is resolved.
    pub fn set_type_of_service(&self, value: u8) -> Result<()> {
        let optval = (&raw const value).expose_provenance() as u64;
        let body = abi::SetOption { optval, id: self.number, level: 0, optname: abi::option::TOS, optlen: 1 };
        self.tell("set the type of service", command::SET_OPTION, body)
    }

    /// Begins to look for the device and the link address that lead to `peer`.
    pub fn resolve_address(&self, source: Option<Address>, peer: Address, timeout: Duration) -> Result<()> {
        let ((src_addr, src_size), (dst_addr, dst_size)) =
            (source.map(Address::encode).unwrap_or_default(), peer.encode());
        let (id, timeout_ms) = (self.number, milliseconds(timeout));
        let body = abi::ResolveAddr { id, timeout_ms, src_size, dst_size, reserved: 0, src_addr, dst_addr };
        self.tell("resolve the address", command::RESOLVE_ADDR, body)
    }

    /// Begins to look for the path to the resolved address.
    pub fn resolve_route(&self, timeout: Duration) -> Result<()> {
        let body = abi::ResolveRoute { id: self.number, timeout_ms: milliseconds(timeout) };
        self.tell("resolve the route", command::RESOLVE_ROUTE, body)
    }

    /// Its addresses, and its device once it has one.
    pub fn addresses(&self) -> Result<abi::QueryAddrResponse> {
        let body = |response| abi::Query { response, id: self.number, option: abi::query::ADDR };
        self.channel.call("query the connection's addresses", command::QUERY, body)
    }

    /// The attributes with which this end's queue pair enters `state`.
    pub fn qp_attributes(&self, state: QpState) -> Result<abi::QpAttr> {
        let body = |response| abi::InitQpAttr { response, id: self.number, qp_state: state.code().into() };
        self.channel.call("learn the connection's path", command::INIT_QP_ATTR, body)
    }

    /// Sends the request, once the route is resolved.
    pub fn connect(&self, offer: &abi::ConnParam) -> Result<()> {
        let conn_param = abi::ConnParam { valid: 1, ..*offer };
        let body = abi::Connect { conn_param, id: self.number, ..Default::default() };
        self.tell("send the request", command::CONNECT, body)
    }

    /// Answers the request that it was made for. From now on its events carry `uid`.
    pub fn accept(&self, uid: u64, offer: &abi::ConnParam) -> Result<()> {
        let conn_param = abi::ConnParam { valid: 1, ..*offer };
        let body = abi::Accept { uid, conn_param, id: self.number, ..Default::default() };
        self.tell("accept", command::ACCEPT, body)
    }

    /// Tells the server that its answer has arrived, and that this end's queue pair is ready.
    pub fn confirm(&self) -> Result<()> {
        self.tell(
            "confirm the connection",
            command::ACCEPT,
            abi::Accept { id: self.number, ..Default::default() },
        )
    }

    /// Turns down the request that it was made for. More data than fits is an error.
    pub fn reject(&self, data: &[u8]) -> Result<()> {
        let (private_data, private_data_len) =
            (abi::Bytes::padded(data), data.len().try_into().unwrap_or(u8::MAX));
        let body = abi::Reject { id: self.number, private_data_len, private_data, ..Default::default() };
        self.tell("reject", command::REJECT, body)
    }

    /// Ends the connection, or acknowledges that the peer has.
    pub fn disconnect(&self) -> Result<()> {
        self.tell("disconnect", command::DISCONNECT, abi::Disconnect { id: self.number })
    }

    /// Moves it, and its events, to another channel of the same connection manager.
    pub fn migrate(&mut self, to: &Channel) -> Result<()> {
        if !Arc::ptr_eq(&self.channel.file, &to.file) {
            let (id, fd) = (self.number, self.channel.as_fd().as_raw_fd() as u32);
            let body = |response| abi::MigrateId { response, id, fd };
            to.call::<_, u32>("move the connection to another channel", command::MIGRATE_ID, body)?;
            self.channel = to.clone();
        }
        Ok(())
    }

    fn tell(&self, action: &'static str, cmd: u32, body: impl IntoBytes + Immutable) -> Result<()> {
        self.channel.call(action, cmd, |_| body)
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        let body = |response| abi::DestroyId { response, id: self.number, reserved: 0 };
        // If this fails, the id goes when its file is closed.
        let _ = self.channel.call::<_, u32>("destroy the connection id", command::DESTROY_ID, body);
    }
}

/// The kernel refuses 0, and takes the number as signed.
fn milliseconds(timeout: Duration) -> u32 {
    timeout.as_millis().clamp(1, i32::MAX as u128) as u32
}
