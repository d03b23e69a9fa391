//! Sessions, requests and responses over RDMA, in the manner of Accelio.
//!
//! A [`Context`] is one thread's event loop. It [binds](Context::bind) and [connects](Context::connect), takes
//! [`Message`]s, and reports [`Event`]s. Queue pairs, credits, keys and reconnecting are its business.
//!
//! ```
//! use std::time::Duration;
//! use bareverbs::Device;
//! use bareverbs_xio::{Context, Event};
//!
//! let mut context = Context::new(&Device::open("soft0")?)?;
//! let listener = context.bind("rdma://127.0.0.1:0")?;
//! let connection = context.connect(&listener.uri())?;
//! context.request(connection, "ping")?;
//!
//! let mut answer = Vec::new();
//! context.run(Duration::from_secs(60), |context, event| {
//!     match event {
//!         Event::Request(request) => context.respond(request, "pong")?,
//!         Event::Response(response) => {
//!             answer = response.data().to_vec();
//!             context.stop();
//!         }
//!         _ => {}
//!     }
//!     Ok(())
//! })?;
//! assert_eq!(answer, b"pong");
//! # Ok::<(), bareverbs_xio::Error>(())
//! ```
//!
//! A context stays on its thread, so sending from another does not compile. Other threads get a [`Handle`], a
//! [`Session`] or a [`Server`].
//!
//! ```compile_fail,E0277
//! # fn misuse(mut context: bareverbs_xio::Context, connection: bareverbs_xio::ConnectionId) {
//! std::thread::spawn(move || context.send(connection, "from elsewhere"));
//! # }
//! ```

#![forbid(unsafe_code)]

#[cfg(feature = "tokio")]
pub mod asynchronous;
mod connection;
mod context;
mod counters;
mod error;
mod event;
#[cfg(test)]
mod fuzz;
mod incoming;
mod link;
mod message;
mod options;
mod pool;
mod session;
mod text;
mod uri;
mod wire;

pub use connection::{ConnectionId, ConnectionInfo, ConnectionState};
pub use context::{Context, Handle, Interest, Listener, SessionRequest, TimerId, WatchId};
pub use counters::Counters;
pub use error::{Error, ErrorKind, Result, SendError};
pub use event::Event;
pub use incoming::{Announcement, Incoming, Request, Responder, Response};
pub use message::{Data, Entry, Message};
pub use options::{ContextOptions, Keepalive, Reconnect, SessionOptions};
pub use pool::{MemoryPool, PoolOptions, Slab, SlabUsage};
pub use session::{Server, Session};

/// The longest header of a message, in bytes.
pub const MAX_HEADER_BYTES: usize = 1024;
/// The most entries in a scatter list.
pub const MAX_ENTRIES: usize = 256;
/// The most data in one message, in bytes.
pub const MAX_MESSAGE_BYTES: usize = 1 << 30;
/// The most private data in a request for a session, or in its answer, in bytes.
pub const MAX_PRIVATE_BYTES: usize = 3840;

/// Locks a mutex whose contents stay valid if a holder panics.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
