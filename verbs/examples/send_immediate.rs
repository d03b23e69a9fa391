//! Sends a text, and a 32-bit number that arrives in the peer's completion.
//!
//! ```text
//! send_immediate responder & send_immediate requester
//! send_immediate responder --use-rdma-cm & send_immediate requester --use-rdma-cm --server-addr 127.0.0.1
//! ```

mod common;

use bareverbs::{Access, Operation, Request, Result};
use common::{IMMEDIATE, Options, Role, Side};

fn main() -> Result<()> {
    let mut side = Side::open(Options::for_one_connection(), Access::empty())?;
    if side.options.role == Role::Requester {
        side.run(Request::send_with_immediate(side.text()?, IMMEDIATE))?.check()?;
        println!("sent {:?} with {IMMEDIATE:#x}", side.options.string);
    } else {
        let receive = side.receive()?;
        common::expect(&receive, Operation::Receive, Some(IMMEDIATE))?;
        common::show("received", &common::message(receive)?)?;
    }
    side.finish()
}
