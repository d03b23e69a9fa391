//! Sends each line of its input to `xio_echo_server`, and prints the answer: `xio_echo_client [URI]`.

use std::time::Duration;

use bareverbs::Device;
use bareverbs_xio::{Context, Result};

const TIMEOUT: Duration = Duration::from_secs(30);

fn main() -> Result<()> {
    let uri = std::env::args().nth(1).unwrap_or("rdma://127.0.0.1:2061".into());
    let mut context = Context::new(&Device::open_default_or_soft()?)?;
    let connection = context.connect(&uri)?;

    for line in std::io::stdin().lines() {
        let response = context.call(connection, line?, TIMEOUT)?;
        println!("{}", String::from_utf8_lossy(&response.data()).escape_debug());
    }
    context.shutdown(TIMEOUT, |_, _| Ok(()))
}
