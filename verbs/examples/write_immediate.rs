//! Writes a text into the peer's memory, and with the same request completes a receive that has no buffer.
//!
//! ```text
//! write_immediate responder & write_immediate requester
//! write_immediate responder --use-rdma-cm & write_immediate requester --use-rdma-cm --server-addr 127.0.0.1
//! ```

mod common;

use bareverbs::{Access, Operation, Request, Result};
use common::{IMMEDIATE, MESSAGE_BYTES, Options, Role, Side};

fn main() -> Result<()> {
    let mut side = Side::open(Options::for_one_connection(), Access::WRITE)?;
    if side.options.role == Role::Requester {
        let remote = side.fetch()?;
        side.run(Request::write_with_immediate(side.text()?, remote, IMMEDIATE))?.check()?;
        println!("wrote {:?} with {IMMEDIATE:#x}", side.options.string);
    } else {
        let memory = side.device.expose(MESSAGE_BYTES, Access::WRITE)?;
        side.publish(&memory.remote())?;
        side.engine.post_shared_receive(0, ())?;
        let (_, receive) = side.completed()?;
        common::expect(&receive, Operation::ReceiveWrite, Some(IMMEDIATE))?;
        let mut text = vec![0; receive.received_len()];
        memory.read(0, &mut text)?;
        common::show("received", &text)?;
    }
    side.finish()
}
