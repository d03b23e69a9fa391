//! All contact with rdma_cm: listening, dialling, and the greetings in its private data.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use bareverbs::Device;
use bareverbs::cm::{self, CmOptions, EventKind};
use slotmap::{DefaultKey, Key, KeyData, SlotMap};
use zerocopy::IntoBytes;

use super::Core;
use crate::link::{Link, LinkKey, Phase};
use crate::wire::{Greeting, Turndown};
use crate::{Context, Error, ErrorKind, Event, Result, Server, SessionOptions};

/// Marks a listener's tag. It is a bit of a key's index that no context has enough links to use.
const LISTENER: u64 = 1 << 31;
/// Clients that keep coming must not keep the loop from its connections.
const EVENTS_PER_TURN: usize = 16;

pub(super) struct Manager {
    listeners: SlotMap<DefaultKey, (cm::Link, Server)>,
    channel: cm::Channel,
}

fn cm_options(options: &SessionOptions, core: &Core) -> CmOptions {
    let traffic_class = options.traffic_class.unwrap_or(core.options.traffic_class);
    CmOptions::new().timeout(options.connect_timeout).traffic_class(traffic_class)
}

impl Manager {
    pub(super) fn new(device: &Device) -> Result<Self> {
        Ok(Self { listeners: SlotMap::new(), channel: cm::Channel::new(device)? })
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    pub(super) fn listen(
        &mut self,
        at: SocketAddr,
        server: &Server,
        core: &Core,
    ) -> Result<(DefaultKey, SocketAddr)> {
        let options = cm_options(&server.options, core);
        let key = self.listeners.try_insert_with_key(|key| {
            let listener = self.channel.listen(at, &options, key.data().as_ffi() | LISTENER);
            listener.map(|listener| (listener, server.clone()))
        })?;
        Ok((key, self.listeners[key].0.local_addr()))
    }

    pub(super) fn unlisten(&mut self, key: DefaultKey) {
        self.listeners.remove(key);
    }

    pub(super) fn stop_listening(&mut self) {
        self.listeners.clear();
    }

    pub(super) fn dial(
        &self,
        link: &mut Link,
        to: SocketAddr,
        options: &SessionOptions,
        core: &Core,
    ) -> Result<()> {
        let options = cm_options(options, core).source(options.source);
        link.manager = Some(self.channel.connect(to, &link.qp, core.greeting.as_bytes(), &options)?);
        Ok(())
    }
}

impl Context {
    pub(super) fn hear_manager(&mut self) -> Result<()> {
        for _ in 0..EVENTS_PER_TURN {
            let Some(cm::Event { tag, kind, .. }) = self.manager.channel.poll()? else { break };
            let key = KeyData::from_ffi(tag & !LISTENER);
            if tag & LISTENER == 0 {
                self.hear_of_link(key.into(), kind);
            } else if let Err(error) = self.hear_listener(key.into(), kind) {
                self.core.events.push_back(Event::ListenerFailed(error));
            }
        }
        Ok(())
    }

    fn hear_listener(&mut self, key: DefaultKey, kind: EventKind) -> Result<()> {
        let Some((_, server)) = self.manager.listeners.get(key) else { return Ok(()) };
        match kind {
            EventKind::Request(incoming) => {
                let client = incoming.peer_addr();
                self.admit(incoming, server.clone())
                    .map_err(|error| error.context(format_args!("client {client}")))
            }
            EventKind::RequestFailed(cause) => Err(cause.into()),
            EventKind::Failed(cause) => {
                self.manager.unlisten(key);
                Err(cause.into())
            }
            _ => Ok(()),
        }
    }

    fn admit(&mut self, incoming: cm::Incoming, server: Server) -> Result<()> {
        let timeout = server.options.connect_timeout;
        let peer = Greeting::parse(incoming.private_data()).map_err(|error| (error, Turndown::Incompatible));
        let added = peer.and_then(|peer| match self.add_link(Phase::AwaitingHello(server.into()), timeout) {
            Ok(key) => Ok((key, peer)),
            Err(error) => Err((error, Turndown::Busy)),
        });
        let (key, peer) = match added {
            Ok(added) => added,
            Err((error, why)) => {
                // A client that has gone needs no answer.
                let _ = incoming.reject(self.core.greeting.turning_down(why).as_bytes());
                return Err(error);
            }
        };
        let link = &mut self.links[key];
        link.framing.greeted(peer);
        match self.manager.channel.accept(incoming, &mut link.qp, self.core.greeting.as_bytes()) {
            Ok(manager) => link.manager = Some(manager),
            Err(cause) => {
                self.links.remove(key);
                return Err(cause.into());
            }
        }
        Ok(())
    }

    fn hear_of_link(&mut self, key: LinkKey, kind: EventKind) {
        let outcome = match kind {
            EventKind::Accepted => self.establish(key).and_then(|()| self.say_hello(key)),
            EventKind::Disconnected => {
                // The peer's last frames may say why it has gone.
                self.take_all_completions();
                Err(Error::new(
                    ErrorKind::Disconnected,
                    "the peer has disconnected, or its process has ended",
                ))
            }
            EventKind::Failed(cause) => {
                let greeting = cause.rejection().filter(|data| Greeting::begins(data));
                Err(greeting.and_then(|data| Greeting::parse(data).err()).unwrap_or_else(|| cause.into()))
            }
            _ => Ok(()),
        };
        if let Err(cause) = outcome {
            self.lose_link(key, cause);
        }
    }

    fn establish(&mut self, key: LinkKey) -> Result<()> {
        let Some(Link { manager: Some(manager), qp, framing, .. }) = self.links.get_mut(key) else {
            return Err(ErrorKind::Closed.into());
        };
        manager.establish(qp).map_err(|cause| Error::new(ErrorKind::Refused, cause))?;
        framing.greeted(Greeting::parse(&manager.private_data())?);
        Ok(())
    }
}
