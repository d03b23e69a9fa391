//! The async client, and the thread behind it.

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bareverbs::Device;
use tokio::sync::{mpsc, oneshot, watch};

use super::{Started, start, thread_has_ended};
use crate::{
    ConnectionId, Context, ContextOptions, Counters, ErrorKind, Event, Handle, Message, Result, SendError,
    Session, SessionOptions, lock,
};

/// How many messages may be on their way to the thread.
const HANDOVER_DEPTH: usize = 64;

type Outcome = Result<Message, SendError>;

struct Submission {
    message: Message,
    is_request: bool,
    outcome: oneshot::Sender<Outcome>,
}

/// What reaches the thread even while submissions have to wait.
#[derive(Default)]
struct Signals {
    close_within: Mutex<Option<Duration>>,
    has_dropped_futures: AtomicBool,
}

/// One connection to a server, for any number of tasks. Clones share it, and dropping the last closes it.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    submissions: mpsc::Sender<Submission>,
    signals: Arc<Signals>,
    ended: watch::Receiver<Option<Result<()>>>,
    handle: Handle,
    session: Session,
}

impl Client {
    /// Connects with the default options.
    pub async fn connect(device: &Device, uri: &str) -> Result<Self> {
        Self::connect_with(device, uri, &ContextOptions::new().max_connections(1), &SessionOptions::new())
            .await
    }

    /// Opens a session at `uri`, and waits until it is up.
    pub async fn connect_with(
        device: &Device,
        uri: &str,
        context: &ContextOptions,
        session: &SessionOptions,
    ) -> Result<Self> {
        let (uri, session) = (uri.to_owned(), session.clone());
        start(device, context.clone(), move |context, started| drive(context, &uri, session, started)).await
    }

    /// Sends a request, waiting for room if need be, and returns the response.
    ///
    /// Dropping the future cancels the request. Its buffers are freed once the peer cannot read them.
    pub async fn call(&self, message: impl Into<Message>) -> Result<Message, SendError> {
        self.submit(message.into(), true).await
    }

    /// Sends a one-way message, and gives it back when the peer has it.
    pub async fn send(&self, message: impl Into<Message>) -> Result<Message, SendError> {
        self.submit(message.into().with_notice(), false).await
    }

    async fn submit(&self, message: Message, is_request: bool) -> Outcome {
        let (outcome, receiver) = oneshot::channel();
        let mut awaited = Awaited { receiver, client: &self.0 };
        if let Err(unsent) = self.0.submissions.send(Submission { message, is_request, outcome }).await {
            return Err(SendError::new(self.end().unwrap_or(ErrorKind::Closed.into()), unsent.0.message));
        }
        self.0.handle.wake();
        let outcome = (&mut awaited.receiver).await;
        outcome.unwrap_or_else(|_| Err(SendError { error: thread_has_ended(), message: None }))
    }

    fn end(&self) -> Option<crate::Error> {
        self.0.ended.borrow().clone()?.err()
    }

    /// [Closes](Context::close) the connection, for all clones, and returns how it ended.
    pub async fn close(&self, timeout: Duration) -> Result<()> {
        self.0.begin_close(timeout);
        let mut ended = self.0.ended.clone();
        let end = ended.wait_for(Option::is_some).await.ok().and_then(|end| end.clone());
        end.unwrap_or_else(|| Err(thread_has_ended()))
    }

    /// The session, with the server's private data.
    pub fn session(&self) -> &Session {
        &self.0.session
    }

    /// Its context's counters.
    pub fn counters(&self) -> Counters {
        self.0.handle.counters()
    }
}

impl Shared {
    fn begin_close(&self, timeout: Duration) {
        let mut within = lock(&self.signals.close_within);
        *within = Some(within.map_or(timeout, |earlier| earlier.min(timeout)));
        self.handle.wake();
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.begin_close(self.session.options().close_timeout);
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(self.session()).finish()
    }
}

/// Tells the thread if it is dropped before the outcome has come.
struct Awaited<'a> {
    receiver: oneshot::Receiver<Outcome>,
    client: &'a Shared,
}

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        if !self.receiver.is_terminated() {
            self.receiver.close();
            self.client.signals.has_dropped_futures.store(true, Ordering::Release);
            self.client.handle.wake();
        }
    }
}

struct Driver {
    connection: ConnectionId,
    submissions: mpsc::Receiver<Submission>,
    signals: Arc<Signals>,
    /// The submission that found the queue full.
    blocked: Option<Submission>,
    unfinished: HashMap<u64, oneshot::Sender<Outcome>>,
}

fn drive(
    mut context: Context,
    uri: &str,
    options: SessionOptions,
    started: &mut Started<Client>,
) -> Result<()> {
    let connection = context.connect_with(uri, &options)?;
    let session = context.info(connection).ok_or(ErrorKind::Closed)?.session;
    let ((submissions, receiver), (end, ended)) = (mpsc::channel(HANDOVER_DEPTH), watch::channel(None));
    let signals = Arc::<Signals>::default();
    let mut driver = Driver {
        connection,
        submissions: receiver,
        signals: signals.clone(),
        blocked: None,
        unfinished: HashMap::new(),
    };
    let mut client =
        Some(Client(Arc::new(Shared { submissions, signals, ended, handle: context.handle(), session })));
    let outcome = context.run(Duration::MAX, |context, event| {
        match event {
            Event::Connected(_) => client.take().into_iter().for_each(|client| started.report(Ok(client))),
            Event::Woken | Event::Writable(_) => context.batch(|context| driver.take_work(context)),
            Event::Response(response) => {
                driver.finish(response.serial(), Ok(response.split().0.into_message()))
            }
            Event::Sent { message, .. } => driver.finish(message.serial().unwrap_or_default(), Ok(message)),
            Event::Failed { serial, is_response: false, error, .. } => driver.finish(serial, Err(error)),
            Event::Closed { error: Some(error), .. } => return Err(error),
            Event::Closed { error: None, .. } => context.stop(),
            _ => {}
        }
        Ok(())
    });
    end.send_replace(Some(outcome.clone()));
    driver.submissions.close();
    while let Some(unsent) = driver.blocked.take().or_else(|| driver.submissions.blocking_recv()) {
        let error = outcome.clone().err().unwrap_or(ErrorKind::Closed.into());
        let _ = unsent.outcome.send(Err(SendError::new(error, unsent.message)));
    }
    outcome
}

impl Driver {
    fn take_work(&mut self, context: &mut Context) {
        while let Some(Submission { message, is_request, outcome }) =
            self.blocked.take().or_else(|| self.submissions.try_recv().ok())
        {
            let submit = if is_request { Context::request } else { Context::send };
            if outcome.is_closed() {
                continue;
            }
            match submit(context, self.connection, message) {
                Ok(serial) => drop(self.unfinished.insert(serial, outcome)),
                Err(SendError { error, message: Some(message) }) if error.kind() == ErrorKind::Full => {
                    self.blocked = Some(Submission { message, is_request, outcome });
                    break;
                }
                Err(error) => drop(outcome.send(Err(error))),
            }
        }
        if self.signals.has_dropped_futures.swap(false, Ordering::AcqRel) {
            for (serial, _) in self.unfinished.extract_if(|_, outcome| outcome.is_closed()) {
                context.cancel(self.connection, serial);
            }
        }
        if let Some(timeout) = lock(&self.signals.close_within).take() {
            context.close(self.connection, timeout);
        }
    }

    fn finish(&mut self, serial: u64, outcome: Outcome) {
        if let Some(waiter) = self.unfinished.remove(&serial) {
            // A future that has been dropped wants nothing.
            let _ = waiter.send(outcome);
        }
    }
}
