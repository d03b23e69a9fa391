//! The other process of a test on `soft0`. It swaps endpoints through its standard streams, exposes a region, and
//! then sends every message back, asleep on its completion queue in between.

use std::io::{stdin, stdout};

use bareverbs::{Access, Descriptor, Device, Endpoint, QpOptions, Request};
use bareverbs_tests::soft::PATIENCE;

const BYTES: usize = 1 << 20;

fn main() -> bareverbs::Result<()> {
    let device = Device::open("soft0")?;
    let mut cq = device.completion_queue(256)?;
    let mut qp = device.queue_pair(&cq, &QpOptions::new())?;
    let region = device.expose_vec(&mut vec![0; BYTES], Access::all())?;
    qp.connect(&Endpoint::read_from(stdin())?)?;
    qp.post_receive(0, device.alloc(BYTES)?)?;
    qp.endpoint().write_to(stdout())?;
    region.remote().write_to(stdout())?;
    loop {
        let mut done = cq.wait(PATIENCE)?.into_result()?;
        let Some(mut buffer) = done.take_buffer() else { continue };
        if done.is_receive() {
            buffer.select(..done.received_len())?;
            qp.post(Request::send(buffer))?;
        } else {
            buffer.select_all();
            qp.post_receive(0, buffer)?;
        }
    }
}
