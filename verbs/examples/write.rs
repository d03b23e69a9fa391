//! Writes a text into the peer's memory. A write tells the peer nothing, so a message with its length follows.
//!
//! ```text
//! write responder & write requester
//! write responder --use-rdma-cm & write requester --use-rdma-cm --server-addr 127.0.0.1
//! ```

mod common;

use bareverbs::{Access, Error, ErrorKind, Request, Result};
use common::{MESSAGE_BYTES, Options, Role, Side};

fn main() -> Result<()> {
    let mut side = Side::open(Options::for_one_connection(), Access::WRITE)?;
    if side.options.role == Role::Requester {
        let (text, remote) = (side.text()?, side.fetch()?);
        let len = text.len() as u16;
        side.run(Request::write(text, remote))?.check()?;
        side.run(Request::send(&len.to_be_bytes()))?.check()?;
        println!("wrote {:?}", side.options.string);
    } else {
        let memory = side.device.expose(MESSAGE_BYTES, Access::WRITE)?;
        side.publish(&memory.remote())?;
        let len = common::message(side.receive()?)?[..].try_into().map(u16::from_be_bytes);
        let mut text = vec![0; len.map_err(|_| Error::new(ErrorKind::InvalidData, "no length came"))?.into()];
        memory.read(0, &mut text)?;
        common::show("received", &text)?;
    }
    side.finish()
}
