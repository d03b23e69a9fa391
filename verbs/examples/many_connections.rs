//! Sends a text on each of many connections, which share one receive queue. With rdma_cm the server's
//! connections may come from one client or from several.
//!
//! ```text
//! many_connections responder -n 4 & many_connections requester -n 4
//! many_connections responder -n 4 --use-rdma-cm & many_connections requester -n 4 --use-rdma-cm --server-addr 127.0.0.1
//! ```

mod common;

use bareverbs::{Access, Operation, Request, Result};
use common::{MESSAGE_BYTES, Options, Role, Side};

fn main() -> Result<()> {
    let mut side = Side::open(Options::for_many_connections(), Access::empty())?;
    let count = side.connections.len();
    if side.options.role == Role::Requester {
        let text = side.text()?.freeze();
        for &connection in &side.connections {
            side.engine.submit(connection, Request::send(text.clone()))?;
        }
        for _ in 0..count {
            println!("{} has sent", side.completed()?.0);
        }
    } else {
        let pool = side.device.pool(count, MESSAGE_BYTES)?;
        while let Some(buffer) = pool.take() {
            side.engine.post_shared_receive(0, buffer)?;
        }
        for _ in 0..count {
            let (connection, receive) = side.completed()?;
            common::expect(&receive, Operation::Receive, None)?;
            common::show(&format!("{connection} received"), &common::message(receive)?)?;
        }
    }
    side.finish()
}
