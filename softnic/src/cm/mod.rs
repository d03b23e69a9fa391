//! The connection manager of `soft0`: the write ABI of rdma_cm, answered inside the process.
//!
//! Each id is a Unix socket with an abstract name, so no daemon runs, nothing is left in the file system, and
//! the kernel tells a peer when this process ends. There is no thread either. The file's descriptor is an epoll
//! set of those sockets, and reading an event is what attends to them.

mod end;
#[cfg(test)]
mod fuzz;
mod ids;
mod socket;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use bareverbs_uverbs::Mtu;
use bareverbs_uverbs::cm::abi::{self, command};
use bareverbs_uverbs::cm::{Address, CmFile};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use ids::Ids;

use crate::faults::{self, Script};

/// The open files by their descriptors, which is how a migration names its source.
static FILES: Mutex<BTreeMap<RawFd, Weak<SoftCm>>> = Mutex::new(BTreeMap::new());

/// Opens the connection manager of the software device that has this GUID, and a port with this MTU.
pub(crate) fn open(guid: u64, mtu: Mtu, script: Arc<Mutex<Script>>) -> io::Result<Arc<dyn CmFile>> {
    let epoll = Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?);
    let file = Arc::new(SoftCm { ids: Mutex::new(Ids::new(Arc::clone(&epoll))?), epoll, guid, mtu, script });
    lock(&FILES).insert(file.as_fd().as_raw_fd(), Arc::downgrade(&file));
    Ok(file)
}

/// Ends the ids of the device that `script` belongs to.
pub(crate) fn remove_device(script: &Arc<Mutex<Script>>) {
    // A file that is dropped here takes the lock of the list.
    let files: Vec<_> = lock(&FILES).values().filter_map(Weak::upgrade).collect();
    for file in files.iter().filter(|file| Arc::ptr_eq(&file.script, script)) {
        lock(&file.ids).remove_device();
    }
}

#[derive(Debug)]
struct SoftCm {
    ids: Mutex<Ids>,
    epoll: Arc<Epoll>,
    guid: u64,
    mtu: Mtu,
    script: Arc<Mutex<Script>>,
}

/// A command's body, and the room for its response.
struct Command<'a> {
    body: &'a [u8],
    room: usize,
}

impl Command<'_> {
    fn body<Body: FromBytes>(&self) -> io::Result<Body> {
        Ok(Body::read_from_prefix(self.body).map_err(|_| Errno::EINVAL)?.0)
    }

    /// Runs `work` only if its response has room, and stores that at `address`.
    fn answer<R: IntoBytes + Immutable>(
        &self,
        address: u64,
        work: impl FnOnce() -> io::Result<R>,
    ) -> io::Result<()> {
        if self.room < size_of::<R>() {
            return Err(Errno::ENOSPC.into());
        }
        let response = work()?;
        // SAFETY: a `Command` is made only in `write`, whose caller vouches for `room` bytes at the address.
        unsafe { std::ptr::with_exposed_provenance_mut::<R>(address as usize).write_unaligned(response) };
        Ok(())
    }
}

// SAFETY: the only addresses that are followed are those of responses and options, within their lengths.
unsafe impl CmFile for SoftCm {
    unsafe fn write(&self, request: &[u8]) -> io::Result<()> {
        let (header, rest) = abi::Header::read_from_prefix(request).map_err(|_| Errno::EINVAL)?;
        let body = rest.get(..header.r#in.into()).ok_or(Errno::EINVAL)?;
        let command = Command { body, room: header.out.into() };
        // The kernel cannot refuse these two.
        if !matches!(header.cmd, command::GET_EVENT | command::DESTROY_ID) {
            let mut script = lock(&self.script);
            if script.is_removed {
                return Err(Errno::ENXIO.into());
            }
            script.pass_command(faults::Command::Ordinary)?;
        }
        match header.cmd {
            command::MIGRATE_ID => self.migrate(&command),
            command::SET_OPTION => {
                let abi::SetOption { optval, id, level, optname, optlen } = command.body()?;
                if (level, optname, optlen) != (0, abi::option::TOS, 1) {
                    return Err(Errno::ENOSYS.into());
                }
                // SAFETY: the caller vouches for `optlen` bytes.
                let value = unsafe { std::ptr::with_exposed_provenance::<u8>(optval as usize).read() };
                lock(&self.ids).get(id)?.type_of_service = value;
                Ok(())
            }
            code => self.run(code, &command),
        }
    }
}

impl SoftCm {
    fn run(&self, code: u32, command: &Command<'_>) -> io::Result<()> {
        let mut ids = lock(&self.ids);
        match code {
            command::CREATE_ID => match command.body()? {
                abi::CreateId { uid, response, ps: abi::PORT_SPACE_TCP, .. } => {
                    command.answer(response, || Ok(ids.create(uid, self.mtu)))
                }
                _ => Err(Errno::EPROTONOSUPPORT.into()),
            },
            command::DESTROY_ID => {
                let abi::DestroyId { response, id, .. } = command.body()?;
                command.answer(response, || ids.destroy(id).map(|()| 0u32))
            }
            command::GET_EVENT => {
                command.answer(command.body::<abi::GetEvent>()?.response, || ids.next_event())
            }
            command::BIND => {
                let abi::Bind { id, addr, .. } = command.body()?;
                ids.get(id)?.bind(ip_address(&addr)?)
            }
            command::LISTEN => ids.act(command.body::<abi::Listen>()?.id, end::End::listen),
            command::RESOLVE_ADDR => {
                let abi::ResolveAddr { id, src_size, src_addr, dst_addr, .. } = command.body()?;
                let source = (src_size != 0).then(|| ip_address(&src_addr)).transpose()?;
                let peer = ip_address(&dst_addr)?;
                let is_port_down = lock(&self.script).is_port_down;
                ids.act(id, |end| end.resolve_address(source, peer, is_port_down))
            }
            command::RESOLVE_ROUTE => {
                ids.act(command.body::<abi::ResolveRoute>()?.id, end::End::resolve_route)
            }
            command::CONNECT => {
                let abi::Connect { conn_param, id, .. } = command.body()?;
                ids.act(id, |end| end.connect(conn_param))
            }
            command::ACCEPT => match command.body()? {
                abi::Accept { conn_param, id, .. } if conn_param.valid == 0 => ids.act(id, end::End::confirm),
                abi::Accept { conn_param, id, uid, .. } => ids.act(id, |end| end.accept(uid, conn_param)),
            },
            command::REJECT => {
                let abi::Reject { id, private_data, private_data_len, .. } = command.body()?;
                ids.act(id, |end| end.reject(&private_data.0[..private_data_len.into()]))
            }
            command::DISCONNECT => ids.act(command.body::<abi::Disconnect>()?.id, end::End::disconnect),
            command::INIT_QP_ATTR => {
                let abi::InitQpAttr { response, id, qp_state } = command.body()?;
                command.answer(response, || ids.get(id)?.qp_attributes(qp_state))
            }
            command::QUERY => match command.body()? {
                abi::Query { response, id, option: abi::query::ADDR } => {
                    command.answer(response, || Ok(ids.get(id)?.addresses(self.guid)))
                }
                _ => Err(Errno::ENOSYS.into()),
            },
            _ => Err(Errno::ENOSYS.into()),
        }
    }

    /// Locks one file at a time, so that migrations in opposite directions cannot deadlock.
    fn migrate(&self, command: &Command<'_>) -> io::Result<()> {
        let abi::MigrateId { response, id, fd } = command.body()?;
        let source = lock(&FILES).get(&(fd as RawFd)).and_then(Weak::upgrade).ok_or(Errno::ENOENT)?;
        command.answer(response, || {
            let (end, events) = lock(&source.ids).release(id)?;
            lock(&self.ids).adopt(id, end, events).map(|()| 0u32)
        })
    }
}

impl AsFd for SoftCm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}

impl Drop for SoftCm {
    fn drop(&mut self) {
        lock(&FILES).remove(&self.as_fd().as_raw_fd());
    }
}

fn ip_address(storage: &abi::Bytes<128>) -> io::Result<std::net::SocketAddr> {
    match Address::decode(storage) {
        Some(Address::Ip(address)) => Ok(address),
        _ => Err(Errno::EAFNOSUPPORT.into()),
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
