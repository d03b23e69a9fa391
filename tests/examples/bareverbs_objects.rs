//! Makes one of each kind of object beyond a plain reliable connection, as
//! `tests/guest/programs/libibverbs_objects.c` does, so that the firmware commands of the two can be compared.

use bareverbs::CqeSize;
use bareverbs::{CqOptions, Device, Mtu, QpOptions, Result, SrqOptions, Transport};

fn main() -> Result<()> {
    let device = Device::open_default()?;
    let cq = device.completion_queue(200)?;
    let wide_cq =
        device.completion_queue_with(&CqOptions::new().capacity(200).entry_size(CqeSize::Bytes128))?;
    let srq =
        device.shared_receive_queue(&cq, &SrqOptions::new().depth(31).segments(2).scatter_to_cqe(true))?;
    let _window = device.window()?;

    let options = QpOptions::new().send_depth(16).receive_depth(16).scatter_to_cqe(true).mtu(Mtu::Bytes1024);
    let options = options.psn(0x12_3456).responder_depth(4).key(0x1122_3344);
    let shared = options.clone().windows(true).shared_receives(srq.handle().clone());
    let mut reliable = device.queue_pair(&cq, &shared)?;
    reliable.connect(&reliable.endpoint())?;
    let mut unreliable =
        device.queue_pair(&wide_cq, &options.clone().windows(true).transport(Transport::Uc))?;
    unreliable.connect(&unreliable.endpoint())?;
    let _datagram = device.datagram_queue_pair(&cq, &options)?;
    let _initiator = device.dc_initiator(&cq, &options)?;
    let _target = device.dc_target(srq.handle(), &options)?;
    Ok(())
}
