//! An async client and server, under the feature `tokio`.
//!
//! Each runs a [`Context`] on a thread of its own, so their handles and futures are `Send`, and keepalive goes on
//! while the runtime is busy. A message crosses threads twice, which the synchronous API does not pay for.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> bareverbs_xio::Result<()> {
//! use bareverbs_xio::asynchronous::{Client, Service};
//!
//! let device = bareverbs::Device::open("soft0")?;
//! let mut service = Service::bind(&device, "rdma://127.0.0.1:0").await?;
//! let client = Client::connect(&device, &service.listener().uri()).await?;
//! tokio::spawn(async move {
//!     while let Some(call) = service.next().await {
//!         let shout = call.to_vec().to_ascii_uppercase();
//!         call.respond(shout);
//!     }
//! });
//! assert_eq!(client.call("hello").await?.to_vec(), b"HELLO");
//! # Ok(())
//! # }
//! ```

mod client;
mod service;

use bareverbs::Device;
pub use client::Client;
pub use service::{Call, Service};
use tokio::sync::oneshot;

use crate::{Context, ContextOptions, Error, ErrorKind, Result};

/// Runs `drive` with a new context on a new thread, and returns what it reports of its start.
async fn start<T: Send + 'static>(
    device: &Device,
    options: ContextOptions,
    drive: impl FnOnce(Context, &mut Started<T>) -> Result<()> + Send + 'static,
) -> Result<T> {
    let (device, (sender, receiver)) = (device.clone(), oneshot::channel());
    std::thread::Builder::new().name("xio".to_owned()).spawn(move || {
        let mut started = Started(Some(sender));
        if let Err(error) =
            Context::with_options(&device, &options).and_then(|context| drive(context, &mut started))
        {
            started.report(Err(error));
        }
    })?;
    receiver.await.map_err(|_| thread_has_ended())?
}

struct Started<T>(Option<oneshot::Sender<Result<T>>>);

impl<T> Started<T> {
    /// Only the first report counts. If nobody waits for it, it is dropped, which ends the thread.
    fn report(&mut self, outcome: Result<T>) {
        if let Some(sender) = self.0.take() {
            let _ = sender.send(outcome);
        }
    }
}

fn thread_has_ended() -> Error {
    Error::new(ErrorKind::Closed, "the thread that ran the context has ended")
}
