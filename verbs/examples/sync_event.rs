//! Takes turns with the peer on one 64-bit word that the responder owns.
//!
//! ```text
//! sync_event responder & sync_event requester
//! sync_event responder --use-rdma-cm & sync_event requester --use-rdma-cm --server-addr 127.0.0.1
//! ```

mod common;

use std::time::Instant;

use bareverbs::{Access, Error, ErrorKind, RemoteEvent, Result};
use common::{Options, Role, Side};

const GREETING: u64 = 0xd0ca;
const FAREWELL: u64 = u64::MAX;
const ALL_BITS: u64 = u64::MAX;

fn main() -> Result<()> {
    let mut side = Side::open(Options::for_one_connection(), Access::READ | Access::WRITE)?;
    let timeout = side.options.timeout;
    if side.options.role == Role::Requester {
        let event: RemoteEvent = side.fetch()?;
        side.run(event.set(GREETING))?.check()?;
        let (start, mut word) = (Instant::now(), side.device.alloc(8)?);
        while RemoteEvent::value(&word)? <= GREETING {
            if start.elapsed() > timeout {
                return Err(Error::new(ErrorKind::TimedOut, "the responder has not answered the greeting"));
            }
            word = side.run(event.get(word))?.take_buffer().expect("a read gives its buffer back");
        }
        println!("the responder has answered {:#x}", RemoteEvent::value(&word)?);
        side.run(event.set(FAREWELL))?.check()?;
        side.finish()
    } else {
        let event = side.device.sync_event()?;
        side.publish(&event.export())?;
        println!("the requester has set {:#x}", event.wait_greater(GREETING - 1, ALL_BITS, timeout)?);
        event.add(1)?;
        println!("the requester has set {:#x}", event.wait_equal(FAREWELL, ALL_BITS, timeout)?);
        side.finish()
    }
}
