//! The async server, and the thread behind it.

use std::ops::{Deref, DerefMut};
use std::sync::mpsc as blocking;
use std::time::Duration;

use bareverbs::Device;
use slotmap::{DefaultKey, SlotMap};
use tokio::sync::mpsc;

use super::{Started, start};
use crate::{
    ConnectionId, Context, ContextOptions, Counters, Event, Handle, Listener, Message, Result, Server,
    SessionOptions,
};

/// A listener that accepts every session, and the stream of its clients' messages.
///
/// Dropping it [closes](Context::close) the connections, within their `close_timeout`.
#[derive(Debug)]
pub struct Service {
    calls: mpsc::UnboundedReceiver<Call>,
    listener: Listener,
    handle: Handle,
}

/// A request or a one-way message, to which it dereferences.
///
/// It counts against its connection's window until it is answered or dropped, which is what bounds a service's
/// backlog. A request that is dropped fails as [`Unanswered`](crate::ErrorKind::Unanswered).
#[derive(Debug)]
pub struct Call {
    message: Message,
    connection: ConnectionId,
    is_request: bool,
    ticket: DefaultKey,
    response: Option<Message>,
    endings: blocking::Sender<(DefaultKey, Option<Message>)>,
    handle: Handle,
}

impl Service {
    /// Listens with the default options.
    pub async fn bind(device: &Device, uri: &str) -> Result<Self> {
        Self::bind_with(device, uri, &ContextOptions::new(), &SessionOptions::new()).await
    }

    /// Listens at `uri`.
    pub async fn bind_with(
        device: &Device,
        uri: &str,
        context: &ContextOptions,
        session: &SessionOptions,
    ) -> Result<Self> {
        let (uri, session) = (uri.to_owned(), session.clone());
        start(device, context.clone(), move |context, started| drive(context, &uri, session, started)).await
    }

    /// Where it listens.
    pub fn listener(&self) -> &Listener {
        &self.listener
    }

    /// Waits for the next message of any client. `None` means that the device has failed. Dropping the future
    /// loses nothing.
    pub async fn next(&mut self) -> Option<Call> {
        self.calls.recv().await
    }

    /// Its context's counters.
    pub fn counters(&self) -> Counters {
        self.handle.counters()
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.handle.stop();
    }
}

impl Call {
    /// Tells one client from another.
    pub fn connection(&self) -> ConnectionId {
        self.connection
    }

    /// Whether the client waits for a response.
    pub fn is_request(&self) -> bool {
        self.is_request
    }

    /// Answers a request. If the response cannot be sent, the request fails at the client.
    pub fn respond(mut self, message: impl Into<Message>) {
        self.response = Some(message.into());
    }
}

impl Deref for Call {
    type Target = Message;

    fn deref(&self) -> &Message {
        &self.message
    }
}

impl DerefMut for Call {
    fn deref_mut(&mut self) -> &mut Message {
        &mut self.message
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if self.endings.send((self.ticket, self.response.take())).is_ok() {
            self.handle.wake();
        }
    }
}

fn drive(
    mut context: Context,
    uri: &str,
    options: SessionOptions,
    started: &mut Started<Service>,
) -> Result<()> {
    let close_timeout = options.close_timeout;
    let listener = context.bind_with(uri, &Server::new(&options))?;
    let ((stream, calls), (endings, ended)) = (mpsc::unbounded_channel(), blocking::channel());
    started.report(Ok(Service { calls, listener, handle: context.handle() }));

    let mut held = SlotMap::new();
    let mut handle = |context: &mut Context, event| {
        let (mut incoming, responder) = match event {
            Event::Message(incoming) => (incoming, None),
            Event::Request(request) => (request.incoming, Some(request.responder)),
            Event::Woken => {
                context.batch(|context| {
                    for (ticket, response) in ended.try_iter() {
                        if let (Some((_, Some(responder))), Some(response)) = (held.remove(ticket), response)
                        {
                            // A refusal drops the responder, which tells the client.
                            let _ = context.respond(responder, response);
                        }
                    }
                });
                return Ok(());
            }
            _ => return Ok(()),
        };
        let (message, connection, is_request) =
            (incoming.take_message(), incoming.connection(), responder.is_some());
        let (ticket, endings, handle) =
            (held.insert((incoming, responder)), endings.clone(), context.handle());
        // If the service has gone, the call is dropped like any other.
        let _ =
            stream.send(Call { message, connection, is_request, ticket, response: None, endings, handle });
        Ok(())
    };
    context.run(Duration::MAX, &mut handle)?;
    context.shutdown(close_timeout, handle)
}
