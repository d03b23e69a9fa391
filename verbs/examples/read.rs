//! Reads a text from the peer's memory. A read tells the peer nothing, so an empty message lets it go.
//!
//! ```text
//! read responder & read requester
//! read responder --use-rdma-cm & read requester --use-rdma-cm --server-addr 127.0.0.1
//! ```

mod common;

use bareverbs::{Access, RemoteBuffer, Request, Result};
use common::{MESSAGE_BYTES, Options, Role, Side};

fn main() -> Result<()> {
    let mut side = Side::open(Options::for_one_connection(), Access::READ)?;
    if side.options.role == Role::Requester {
        let remote: RemoteBuffer = side.fetch()?;
        let mut text = side.device.alloc(MESSAGE_BYTES)?;
        text.select(..remote.len() as usize)?;
        let text =
            side.run(Request::read(text, remote))?.take_buffer().expect("a read gives its buffer back");
        common::show("received", &text)?;
        side.run(Request::send(()))?.check()?;
    } else {
        let mut memory = side.device.expose(MESSAGE_BYTES, Access::READ)?;
        memory.select(..side.options.string.len())?;
        memory.write(0, side.options.string.as_bytes())?;
        side.publish(&memory.remote())?;
        side.receive()?.check()?;
        println!("the peer has read {:?}", side.options.string);
    }
    side.finish()
}
