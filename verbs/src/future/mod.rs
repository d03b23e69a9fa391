//! Connections and tasks as futures, which depend on no runtime.
//!
//! A [`Reactor`] shares an [`Engine`](crate::task::Engine) among futures, and wakes them when its descriptor
//! says so: from a thread of its own, or with the `tokio` feature from a task. The engine owns every buffer in
//! flight, so a future can be dropped at any time. Its task then runs on, and the buffer is freed once the device
//! has finished with it.
//!
//! ```
//! # #[cfg(feature = "soft")] {
//! use std::time::Duration;
//! use bareverbs::future::{Reactor, block_on};
//! use bareverbs::task::{Engine, EngineOptions};
//! use bareverbs::{Device, Request};
//!
//! let device = Device::open("soft0")?;
//! let reactor = Reactor::with_thread(Engine::new(&device, &EngineOptions::new())?)?;
//! let listener = reactor.listen("127.0.0.1:0")?;
//! let connecting = reactor.connect(listener.local_addr(), &[]);
//! let exchange = async {
//!     let (server, client) = (listener.accept().await?, connecting.await?);
//!     server.post_receive(0, device.alloc(64)?)?;
//!     client.run(Request::send(b"hello")).await?.check()?;
//!     server.received().await?.into_result()
//! };
//! assert_eq!(block_on(Duration::from_secs(30), exchange)??.received_len(), 5);
//! # }
//! # Ok::<(), bareverbs::Error>(())
//! ```

mod connection;
mod driver;
mod reactor;
mod state;

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

pub use connection::{Connection, Task};
pub use reactor::{Listener, Reactor};

use crate::{Error, ErrorKind, Result};

/// Runs a future on this thread for at most `timeout`, for programs that have no runtime.
pub fn block_on<F: Future>(timeout: Duration, future: F) -> Result<F::Output> {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (start, waker) = (Instant::now(), Waker::from(Arc::new(Unpark(thread::current()))));
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Ok(output);
        }
        let late =
            || Error::new(ErrorKind::TimedOut, format_args!("the future was not ready within {timeout:?}"));
        thread::park_timeout(timeout.checked_sub(start.elapsed()).ok_or_else(late)?);
    }
}
