//! The ids of one file, and their events.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use bareverbs_uverbs::Mtu;
use bareverbs_uverbs::cm::abi::{self, event};
use nix::errno::Errno;
use nix::poll::PollTimeout;
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use zerocopy::IntoBytes;

use super::end::{End, Notice, Outcome, State};

/// Numbers are unique in the process, since an id keeps its own when it migrates.
static NEXT_NUMBER: AtomicU32 = AtomicU32::new(0);
/// The epoll token that is no id's number.
const BELL: u64 = u64::MAX;

#[derive(Debug)]
pub(super) struct Ids {
    ends: HashMap<u32, End>,
    /// What commands have caused. What peers cause stays in the sockets until it is asked for.
    events: VecDeque<abi::Event>,
    /// Readable while `events` holds any.
    bell: EventFd,
    is_ringing: bool,
    epoll: Arc<Epoll>,
}

impl Ids {
    pub(super) fn new(epoll: Arc<Epoll>) -> io::Result<Self> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        epoll.add(&bell, EpollEvent::new(EpollFlags::EPOLLIN, BELL))?;
        Ok(Self { ends: HashMap::new(), events: VecDeque::new(), bell, is_ringing: false, epoll })
    }

    pub(super) fn get(&mut self, id: u32) -> io::Result<&mut End> {
        Ok(self.ends.get_mut(&id).ok_or(Errno::ENOENT)?)
    }

    pub(super) fn create(&mut self, uid: u64, mtu: Mtu) -> u32 {
        self.insert(End::new(uid, mtu))
    }

    pub(super) fn destroy(&mut self, id: u32) -> io::Result<()> {
        let (mut end, _) = self.release(id)?;
        if end.state == State::Listening {
            let knocking = self.ends.iter().filter(|(_, end)| end.state == State::Knocking { listener: id });
            knocking
                .map(|(&id, _)| id)
                .collect::<Vec<_>>()
                .into_iter()
                .try_for_each(|id| self.destroy(id))?;
        }
        end.leave();
        Ok(())
    }

    /// Runs a command on an id, and queues the event that it causes.
    pub(super) fn act(&mut self, id: u32, command: impl FnOnce(&mut End) -> Outcome) -> io::Result<()> {
        let end = self.get(id)?;
        let (outcome, uid) = (command(end), end.uid);
        self.watch(id)?;
        self.events.extend(outcome?.and_then(|notice| address(notice, uid, id)));
        self.ring()
    }

    pub(super) fn remove_device(&mut self) {
        let mut ids: Vec<_> = self.ends.keys().copied().collect();
        ids.sort_unstable();
        ids.into_iter().for_each(|id| drop(self.act(id, End::lose_device)));
    }

    /// Takes an id and its events out of this file.
    pub(super) fn release(&mut self, id: u32) -> io::Result<(End, VecDeque<abi::Event>)> {
        let mut end = self.ends.remove(&id).ok_or(Errno::ENOENT)?;
        if let Some(socket) = end.socket.as_ref().filter(|_| end.is_watched) {
            self.epoll.delete(socket)?;
        }
        end.is_watched = false;
        let its_events = self.events.iter().filter(|event| event.id == id).copied().collect();
        self.events.retain(|event| event.id != id);
        self.ring()?;
        Ok((end, its_events))
    }

    pub(super) fn adopt(&mut self, id: u32, end: End, events: VecDeque<abi::Event>) -> io::Result<()> {
        self.ends.insert(id, end);
        self.events.extend(events);
        self.watch(id).and_then(|()| self.ring())
    }

    /// Fails with `EAGAIN` if there is none.
    pub(super) fn next_event(&mut self) -> io::Result<abi::Event> {
        if let Some(event) = self.events.pop_front() {
            return self.ring().map(|()| event);
        }
        let mut ready = [EpollEvent::empty()];
        while self.epoll.wait(&mut ready, PollTimeout::ZERO)? > 0 {
            if let Some(event) = self.attend(ready[0].data() as u32)? {
                return Ok(event);
            }
        }
        Err(Errno::EAGAIN.into())
    }

    /// Deals with an id whose socket is readable.
    fn attend(&mut self, id: u32) -> io::Result<Option<abi::Event>> {
        let end = self.get(id)?;
        let (before, uid) = (end.state, end.uid);
        if before == State::Listening {
            let client = end.take_client(id)?.map(|client| self.insert(client));
            return client.map_or(Ok(()), |client| self.watch(client)).map(|()| None);
        }
        let notice = end.attend();
        let after = end.state;
        self.watch(id)?;
        match before {
            State::Knocking { .. } if after == State::Closed => self.destroy(id).map(|()| None),
            State::Knocking { listener } => {
                let uid = self.get(listener)?.uid;
                Ok(notice
                    .filter(|notice| notice.event == event::CONNECT_REQUEST)
                    .and_then(|notice| address(notice, uid, id)))
            }
            _ => Ok(notice.and_then(|notice| address(notice, uid, id))),
        }
    }

    fn insert(&mut self, end: End) -> u32 {
        let id = NEXT_NUMBER.fetch_add(1, Ordering::Relaxed);
        self.ends.insert(id, end);
        id
    }

    /// Keeps an id's socket in the epoll set for as long as it expects traffic.
    fn watch(&mut self, id: u32) -> io::Result<()> {
        let end = self.ends.get_mut(&id).ok_or(Errno::ENOENT)?;
        match (&end.socket, end.is_watched, end.expects_traffic()) {
            (Some(socket), false, true) => {
                self.epoll.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, id.into()))?
            }
            (Some(socket), true, false) => self.epoll.delete(socket)?,
            _ => return Ok(()),
        }
        end.is_watched = !end.is_watched;
        Ok(())
    }

    fn ring(&mut self) -> io::Result<()> {
        match (self.is_ringing, self.events.is_empty()) {
            (false, false) => drop(self.bell.write(1)?),
            (true, true) => drop(self.bell.read()?),
            _ => {}
        }
        self.is_ringing = !self.events.is_empty();
        Ok(())
    }
}

/// As in the kernel, an id with no `uid` gets no events.
fn address(notice: Notice, uid: u64, id: u32) -> Option<abi::Event> {
    let Notice { event, status, param } = notice;
    let param = abi::Bytes::padded(param.as_bytes());
    (uid != 0).then(|| abi::Event { uid, id, event, status, param, ..Default::default() })
}
