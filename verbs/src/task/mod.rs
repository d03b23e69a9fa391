//! One thread's progress engine: any number of connections, their tasks, and one stream of events.
//!
//! A task is a [`Request`](crate::Request) or a receive. Each that the engine takes is reported exactly once,
//! with its buffer: when it completes, when its connection closes, or by [`Engine::shutdown`].
//!
//! ```
//! # #[cfg(feature = "soft")] {
//! use std::time::Duration;
//! use bareverbs::task::{Engine, EngineOptions, Event};
//! use bareverbs::{Device, Request};
//!
//! let device = Device::open("soft0")?;
//! let mut engine = Engine::new(&device, &EngineOptions::new().shared_receives(16))?;
//! let listener = engine.listen("127.0.0.1:0")?;
//! let client = engine.connect(listener.local_addr(), &[])?;
//! engine.post_shared_receive(0, device.alloc(64)?)?;
//! loop {
//!     match engine.wait(Duration::from_secs(30))? {
//!         Event::Request(incoming) => drop(engine.accept(incoming, &[])?),
//!         Event::Connected(connection) if connection == client => engine.submit(client, Request::send(b"hello"))?,
//!         Event::Completed(from, task) if task.is_receive() => {
//!             println!("{} bytes from {from}", task.received_len());
//!             break;
//!         }
//!         Event::Closed(_, Some(error)) => return Err(error),
//!         _ => {}
//!     }
//! }
//! # }
//! # Ok::<(), bareverbs::Error>(())
//! ```

mod connect;
mod engine;
mod progress;
mod roster;

use std::time::Duration;

pub use engine::Engine;
pub use roster::ConnectionId;

use crate::cm::{CmOptions, Incoming};
use crate::options::options;
use crate::{Completion, ConnectOptions, Error, QpOptions};

options! {
    /// What an [`Engine`] is created with.
    EngineOptions {
        /// How many connections it can have at once. Its completion queue has room for all their tasks.
        max_connections: u32 = 16,
        /// What each connection's queue pair is created with. The engine sets the tag and the queues.
        queue_pair: QpOptions = QpOptions::new(),
        /// How connections by address are made.
        by_address: CmOptions = CmOptions::new(),
        /// How connections by descriptor are made.
        by_descriptor: ConnectOptions = ConnectOptions::new(),
        /// How long [`Engine::wait`] polls before it sleeps. `Duration::MAX` never sleeps.
        spin_before_sleep: Duration = Duration::from_micros(20),
    }
    optional {
        /// The depth of one receive queue that all connections share, in place of one for each.
        shared_receives: u32,
    }
}

/// What an engine reports.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A client asks for a connection. [Accept](Engine::accept) it, [reject](Incoming::reject) it, or drop it.
    Request(Incoming),
    /// This side has failed to examine a request, and so has rejected it. The listener goes on.
    RequestFailed(Error),
    /// A connection by address is up.
    Connected(ConnectionId),
    /// A task has ended, well or not. A shared receive names the connection that its message came from.
    Completed(ConnectionId, Completion),
    /// A connection has ended, or could not be made, and all its tasks have been reported. There is an error
    /// unless one of the two sides chose to close it.
    Closed(ConnectionId, Option<Error>),
    /// A listener has stopped, because the device has been removed.
    ListenerFailed(Error),
}
