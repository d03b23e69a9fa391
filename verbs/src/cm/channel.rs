//! Listening, connecting and accepting without blocking.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bareverbs_uverbs::{Process, cm, wait_readable};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::attempt::Attempt;
use super::table::{Entry, Phase, Surroundings, Table};
use super::{
    ACCEPT_DATA_BYTES, CONNECT_DATA_BYTES, CmOptions, Event, Incoming, Link, address, check_data, failure,
};
use crate::{Device, Error, QueuePair, Result, lock};

/// The events of any number of listeners and connections on one device, behind one descriptor.
///
/// No call but [`next_event`](Self::next_event) blocks. The descriptor is readable while [`poll`](Self::poll) has work to
/// do, timeouts included, and connections advance only while it is called. Clones share the channel.
#[derive(Clone)]
pub struct Channel(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub(super) device: Device,
    pub(super) process: Process,
    pub(super) table: Mutex<Table>,
    manager: cm::Channel,
    /// A channel that is only ever waited on has no use for these two descriptors.
    alarm: Option<Alarm>,
}

/// One descriptor for the connection manager and the next deadline.
struct Alarm {
    epoll: Epoll,
    timer: TimerFd,
}

impl Alarm {
    fn new(manager: &cm::Channel) -> std::io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let timer =
            TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK)?;
        for fd in [manager.as_fd(), timer.as_fd()] {
            epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        }
        Ok(Self { epoll, timer })
    }
}

impl Channel {
    /// Opens a channel for connections on `device`.
    pub fn new(device: &Device) -> Result<Self> {
        Self::open(device, true)
    }

    pub(super) fn open(device: &Device, with_alarm: bool) -> Result<Self> {
        let open = || {
            let manager = match device.info().node() {
                Some(_) => address::open_kernel_manager()?,
                None => open_soft_manager(device)?,
            };
            let alarm = with_alarm.then(|| Alarm::new(&manager)).transpose()?;
            let (device, process) = (device.clone(), Process::current());
            Ok(Self(Arc::new(Shared { device, process, table: Mutex::default(), manager, alarm })))
        };
        open().map_err(|error| failure::or_removal(error, device).context(device.name()))
    }

    /// The device that it was opened for.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Listens at the first of `address` that can be bound, until the link is dropped. Requests carry `tag`.
    ///
    /// A wildcard address takes the requests that arrive on this device, and rejects those on others.
    pub fn listen(&self, address: impl ToSocketAddrs, options: &CmOptions, tag: u64) -> Result<Link> {
        options.check()?;
        let (addresses, ports) = (address::look_up(address)?, self.device().ports()?);
        self.change(|table| {
            let uid = table.new_uid();
            let bind = |address: SocketAddr| {
                let id = self.0.manager.create_id(uid)?;
                id.bind(address::listening(address, &ports)).map_err(|cause| {
                    // A port that a wildcard or loopback address holds is reported like an address that is not ours.
                    let other_port = address::listening(with_any_port(address), &ports);
                    let is_taken =
                        self.0.manager.create_id(uid).is_ok_and(|probe| probe.bind(other_port).is_ok());
                    failure::of_binding(cause, is_taken)
                })?;
                id.listen(options.backlog).map_err(|cause| failure::of_binding(cause, false))?;
                let found = id.addresses()?;
                // A wildcard has no port.
                if found.port_num != 0 && !address::is_on(&found, self.device()) {
                    return Err(failure::other_adapter(&found));
                }
                let mut local = address::reported(&found.src_addr);
                local.set_ip(address.ip());
                Ok((id, local))
            };
            let first = addresses[0];
            let bound = bind(first)
                .or_else(|error| addresses[1..].iter().find_map(|&address| bind(address).ok()).ok_or(error));
            let (id, local) = bound.map_err(|error| {
                error.context(format_args!("{}: cannot listen on {first}", self.device().name()))
            })?;
            let mut entry = Entry::new(Phase::Listening, tag, options);
            (entry.id, entry.local) = (Some(id), local);
            table.insert(uid, entry);
            Ok(uid)
        })
        .map(|uid| Link::new(self, uid))
    }

    /// Begins to connect `qp`, trying each of `address` in turn, and sends `data` with the request. It ends in
    /// [`Accepted`](super::EventKind::Accepted) or [`Failed`](super::EventKind::Failed).
    pub fn connect(
        &self,
        address: impl ToSocketAddrs,
        qp: &QueuePair,
        data: &[u8],
        options: &CmOptions,
    ) -> Result<Link> {
        options.check()?;
        check_data(data, CONNECT_DATA_BYTES)?;
        self.check_device(qp.device())?;
        let mut entry = Entry::new(Phase::Resolving, qp.tag(), options);
        entry.offer = qp.offer(data, options)?;
        entry.attempt = Some(Attempt::new(self.device(), address::look_up(address)?)?);
        self.change(|table| {
            let uid = table.new_uid();
            entry.dial(uid, &self.0.manager).map_err(|error| entry.named(error, self.device()))?;
            table.insert(uid, entry);
            Ok(uid)
        })
        .map(|uid| Link::new(self, uid))
    }

    /// Connects `qp` to the client of `incoming`, which may come from another channel, and answers with `data`.
    /// It ends in [`Established`](super::EventKind::Established), or in one of the two final events. After an
    /// error the client is rejected.
    pub fn accept(&self, incoming: Incoming, qp: &mut QueuePair, data: &[u8]) -> Result<Link> {
        check_data(data, ACCEPT_DATA_BYTES)?;
        self.check_device(qp.device())?;
        self.check_device(incoming.device())?;
        let (mut id, mut entry) = incoming.into_entry(qp.tag());
        entry.offer = qp.offer(data, &entry.options)?;
        let prepared = qp.follow(&id, &mut entry.offer, &entry.options);
        self.change(|table| {
            let uid = table.new_uid();
            prepared
                .and_then(|()| Ok(id.migrate(&self.0.manager).and_then(|()| id.accept(uid, &entry.offer))?))
                .map_err(|error| entry.named(failure::of_answering(error, &id), self.device()))?;
            entry.id = Some(id);
            table.insert(uid, entry);
            Ok(uid)
        })
        .map(|uid| Link::new(self, uid))
    }

    /// Advances the connections, and takes the next event if there is one.
    pub fn poll(&self) -> Result<Option<Event>> {
        let around = Surroundings { device: &self.0.device, manager: &self.0.manager };
        self.change(|table| {
            while let Some(delivery) = around.manager.take_event()? {
                if let Some(event) = table.apply(delivery, around) {
                    return Ok(Some(event));
                }
            }
            Ok(table.expire(around.device))
        })
    }

    /// As [`poll`](Self::poll), but sleeps for at most `timeout` until there is an event.
    pub fn next_event(&self, timeout: Duration) -> Result<Option<Event>> {
        let start = Instant::now();
        loop {
            let event = self.poll()?;
            let left = timeout.saturating_sub(start.elapsed());
            if event.is_some() || left.is_zero() {
                return Ok(event);
            }
            let deadline = lock(&self.0.table).next_deadline();
            let until_deadline =
                deadline.map_or(left, |deadline| deadline.saturating_duration_since(Instant::now()));
            wait_readable(self.as_fd(), left.min(until_deadline))?;
        }
    }

    /// Changes the table, and keeps the alarm at its next deadline.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Table) -> Result<T>) -> Result<T> {
        self.device().uverbs().check_process("use a connection")?;
        let mut table = lock(&self.0.table);
        let before = table.next_deadline();
        let result = change(&mut table).map_err(|error| failure::or_removal(error, self.device()));
        if let Some(Alarm { timer, .. }) = self.0.alarm.as_ref().filter(|_| table.next_deadline() != before) {
            // Setting a timer that is open, to a time that is valid, cannot fail.
            let _ = match table.next_deadline() {
                Some(deadline) => {
                    let left =
                        deadline.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
                    timer.set(Expiration::OneShot(left.into()), TimerSetTimeFlags::empty())
                }
                None => timer.unset(),
            };
        }
        result
    }

    fn check_device(&self, other: &Device) -> Result<()> {
        let ours = self.device();
        if other.info() == ours.info() {
            return Ok(());
        }
        Err(Error::invalid(format_args!(
            "a channel of {} cannot make a connection on {}",
            ours.name(),
            other.name()
        )))
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.alarm.as_ref().map_or(self.0.manager.as_fd(), |alarm| alarm.epoll.0.as_fd())
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Channel").field(&self.device().name()).finish()
    }
}

fn with_any_port(mut address: SocketAddr) -> SocketAddr {
    address.set_port(0);
    address
}

#[cfg(feature = "soft")]
fn open_soft_manager(device: &Device) -> Result<cm::Channel> {
    let Some(soft) = device.soft() else {
        return Err(Error::new(
            crate::ErrorKind::Unsupported,
            "a device of your own has no connection manager",
        ));
    };
    Ok(cm::Channel::on_file(soft.connection_manager()?))
}

#[cfg(not(feature = "soft"))]
fn open_soft_manager(_: &Device) -> Result<cm::Channel> {
    let message = "a device inside this process has a connection manager only with the `soft` feature";
    Err(Error::new(crate::ErrorKind::Unsupported, message))
}
