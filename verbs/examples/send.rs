//! Sends a text into a receive that the peer has posted.
//!
//! ```text
//! send responder & send requester
//! send responder --use-rdma-cm & send requester --use-rdma-cm --server-addr 127.0.0.1
//! ```

mod common;

use bareverbs::{Access, Operation, Request, Result};
use common::{Options, Role, Side};

fn main() -> Result<()> {
    let mut side = Side::open(Options::for_one_connection(), Access::empty())?;
    if side.options.role == Role::Requester {
        side.run(Request::send(side.text()?))?.check()?;
        println!("sent {:?}", side.options.string);
    } else {
        let receive = side.receive()?;
        common::expect(&receive, Operation::Receive, None)?;
        common::show("received", &common::message(receive)?)?;
    }
    side.finish()
}
