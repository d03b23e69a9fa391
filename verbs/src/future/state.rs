//! What the futures of one reactor share: the engine, the events that wait to be claimed, and the wakers.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Mutex;
use std::task::{Context, Poll, Waker};

use super::connection::Introduction;
use crate::cm::Incoming;
use crate::task::{ConnectionId, Engine, Event};
use crate::{Completion, Error, ErrorKind, Result, lock};

/// How many events one turn handles, so that a flood does not keep the lock or a runtime's thread.
const EVENTS_PER_TURN: usize = 256;

/// What a future can wait for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Topic {
    /// The submitted task with this serial number.
    Task(ConnectionId, u64),
    Room(ConnectionId),
    Message(ConnectionId),
    /// Its coming up, or its end.
    Standing(ConnectionId),
    SharedMessage,
    Request(SocketAddr),
}

/// The record of a connection, for as long as its handle or a future of one of its tasks lives.
#[derive(Default)]
pub(super) struct Inbox {
    /// There once the connection has come up, until its handle takes it.
    pub(super) introduction: Option<Introduction>,
    pub(super) end: Option<Result<()>>,
    pub(super) messages: VecDeque<Completion>,
    /// Tasks complete in order, so two counts match them with their futures and leave their ids to the caller.
    pub(super) submitted: u64,
    completed: u64,
    /// The tasks that have a future.
    pub(super) tasks: HashMap<u64, Option<Completion>>,
    pub(super) is_abandoned: bool,
}

impl Inbox {
    /// Why nothing more will come, if that is so.
    pub(super) fn ended(&self, id: ConnectionId) -> Option<Error> {
        let closed = || Error::new(ErrorKind::Disconnected, format_args!("{id} is closed"));
        self.end.as_ref().map(|end| end.as_ref().err().map_or_else(closed, Error::clone))
    }
}

pub(super) struct State {
    pub(super) engine: Engine,
    pub(super) inboxes: HashMap<ConnectionId, Inbox>,
    pub(super) shared_messages: VecDeque<(ConnectionId, Completion)>,
    pub(super) requests: HashMap<SocketAddr, VecDeque<Incoming>>,
    listener_failure: Option<Error>,
    /// Why no future will be woken again.
    failure: Option<Error>,
    waiters: BTreeMap<(Topic, u64), Waker>,
    latest_ticket: u64,
    /// Woken once the lock has been released.
    due: Vec<Waker>,
}

impl State {
    pub(super) fn inbox(&mut self, id: ConnectionId) -> &mut Inbox {
        self.inboxes.entry(id).or_default()
    }

    pub(super) fn forget_if_unused(&mut self, id: ConnectionId) {
        if self.inboxes.get(&id).is_some_and(|inbox| inbox.is_abandoned && inbox.tasks.is_empty()) {
            self.inboxes.remove(&id);
        }
    }

    /// Closes a connection. Its last events do not make the descriptor readable, so they are handled here.
    pub(super) fn disconnect(&mut self, id: ConnectionId) {
        self.engine.disconnect(id);
        self.turn();
    }

    /// Hands events out, and returns whether there may be more.
    pub(super) fn turn(&mut self) -> bool {
        let mut handled = 0;
        while handled < EVENTS_PER_TURN || self.engine.has_ready_events() {
            match self.engine.poll() {
                Ok(Some(event)) => self.deliver(event),
                Ok(None) => return false,
                // Such as a process out of descriptors: those who accept are told, and tasks go on.
                Err(error) => self.fail_listeners(error),
            }
            handled += 1;
        }
        true
    }

    pub(super) fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.due.extend(std::mem::take(&mut self.waiters).into_values());
    }

    /// The connection manager's latest error. It is reported once, unless it is for good.
    pub(super) fn take_listener_failure(&mut self) -> Option<Error> {
        let passing = self.listener_failure.take_if(|error| error.kind() != ErrorKind::DeviceRemoved);
        passing.or_else(|| self.listener_failure.clone())
    }

    fn fail_listeners(&mut self, error: Error) {
        self.listener_failure = Some(error);
        self.requests
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|at| self.wake(Topic::Request(at)));
    }

    fn deliver(&mut self, event: Event) {
        match event {
            Event::Request(incoming) => {
                let (at, backlog) =
                    (incoming.listener_addr(), self.engine.options().by_address.backlog as usize);
                if let Some(waiting) =
                    self.requests.get_mut(&at).filter(|waiting| waiting.len() < backlog.max(1))
                {
                    waiting.push_back(incoming);
                    self.wake(Topic::Request(at));
                }
            }
            // As with a full backlog, only the client learns of it.
            Event::RequestFailed(_) => {}
            Event::ListenerFailed(error) => self.fail_listeners(error),
            Event::Completed(id, task)
                if task.is_receive() && self.engine.options().shared_receives.is_some() =>
            {
                self.shared_messages.push_back((id, task));
                self.wake(Topic::SharedMessage);
            }
            Event::Completed(id, task) => {
                let Some(inbox) = self.inboxes.get_mut(&id) else { return };
                if task.is_receive() {
                    inbox.messages.push_back(task);
                    return self.wake(Topic::Message(id));
                }
                let serial = inbox.completed;
                inbox.completed += 1;
                inbox.tasks.entry(serial).and_modify(|slot| *slot = Some(task));
                self.wake(Topic::Task(id, serial));
                self.wake(Topic::Room(id));
            }
            Event::Connected(id) => {
                let introduction = self.engine.link(id).map(Introduction::of);
                self.inboxes.entry(id).and_modify(|inbox| inbox.introduction = introduction);
                self.wake(Topic::Standing(id));
            }
            Event::Closed(id, cause) => {
                self.inboxes.entry(id).and_modify(|inbox| inbox.end = Some(cause.map_or(Ok(()), Err)));
                self.wake_between(Topic::Task(id, 0), Topic::Task(id, u64::MAX));
                [Topic::Room(id), Topic::Message(id), Topic::Standing(id)]
                    .into_iter()
                    .for_each(|topic| self.wake(topic));
            }
        }
    }

    fn wake(&mut self, topic: Topic) {
        self.wake_between(topic, topic);
    }

    fn wake_between(&mut self, first: Topic, last: Topic) {
        self.due.extend(
            self.waiters.extract_if((first, 0)..=(last, u64::MAX), |_, _| true).map(|(_, waker)| waker),
        );
    }
}

pub(super) struct Shared {
    state: Mutex<State>,
}

impl Shared {
    pub(super) fn new(engine: Engine) -> Self {
        let state = State {
            engine,
            inboxes: HashMap::new(),
            shared_messages: VecDeque::new(),
            requests: HashMap::new(),
            listener_failure: None,
            failure: None,
            waiters: BTreeMap::new(),
            latest_ticket: 0,
            due: Vec::new(),
        };
        Self { state: Mutex::new(state) }
    }

    pub(super) fn with<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        let mut state = lock(&self.state);
        let (result, due) = (work(&mut state), std::mem::take(&mut state.due));
        drop(state);
        due.into_iter().for_each(Waker::wake);
        result
    }

    /// Waits until `check` finds something, which can only change with `topic`.
    pub(super) async fn until<T>(
        &self,
        topic: Topic,
        mut check: impl FnMut(&mut State) -> Option<Result<T>>,
    ) -> Result<T> {
        struct Waiting<'a>(&'a Shared, Waiter);
        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                if self.1.ticket.is_some() {
                    // A waker may own anything, so it is dropped after the lock has been released.
                    drop(self.0.with(|state| self.1.leave(state)));
                }
            }
        }
        let mut waiting = Waiting(self, Waiter::new(topic));
        std::future::poll_fn(|context| waiting.1.poll(self, context, &mut check)).await
    }
}

/// A future's place among the waiters.
#[derive(Debug)]
pub(super) struct Waiter {
    topic: Topic,
    ticket: Option<u64>,
}

impl Waiter {
    pub(super) fn new(topic: Topic) -> Self {
        Self { topic, ticket: None }
    }

    /// Looks at the engine itself before it sleeps, so that what has already happened costs no wake-up.
    pub(super) fn poll<T>(
        &mut self,
        shared: &Shared,
        context: &Context<'_>,
        mut check: impl FnMut(&mut State) -> Option<Result<T>>,
    ) -> Poll<Result<T>> {
        let (found, _earlier_waker) = shared.with(|state| {
            let earlier_waker = self.leave(state);
            let found = check(state)
                .or_else(|| {
                    state.turn();
                    check(state)
                })
                .or_else(|| state.failure.as_ref().map(|failure| Err(failure.clone())));
            if found.is_none() {
                state.latest_ticket += 1;
                self.ticket = Some(state.latest_ticket);
                state.waiters.insert((self.topic, state.latest_ticket), context.waker().clone());
            }
            (found, earlier_waker)
        });
        found.map_or(Poll::Pending, Poll::Ready)
    }

    pub(super) fn leave(&mut self, state: &mut State) -> Option<Waker> {
        state.waiters.remove(&(self.topic, self.ticket.take()?))
    }
}
