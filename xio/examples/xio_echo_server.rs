//! Answers each request with its own contents: `xio_echo_server [URI]`.

use std::time::Duration;

use bareverbs::Device;
use bareverbs_xio::{Context, Event, Result};

fn main() -> Result<()> {
    let uri = std::env::args().nth(1).unwrap_or("rdma://127.0.0.1:2061".into());
    let mut context = Context::new(&Device::open_default_or_soft()?)?;
    let listener = context.bind(&uri)?;
    println!("listening at {} on {}", listener.uri(), context.device().name());

    context.run(Duration::MAX, |context, event| {
        if let Event::Request(request) = event {
            let (responder, message) = request.into_message();
            context.respond(responder, message)?;
        }
        Ok(())
    })
}
