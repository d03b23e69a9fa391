//! Drops a queue pair as soon as it has received a message, so many times, and counts the sends that have
//! gone unacknowledged. The status is 0 only if there are none.

use std::process::ExitCode;
use std::time::Duration;

use bareverbs::{ConnectOptions, Device, QpOptions, Request, Result, SrqOptions, Status};

const PATIENCE: Duration = Duration::from_secs(60);

fn main() -> Result<ExitCode> {
    let rounds: u32 = std::env::args().nth(1).and_then(|rounds| rounds.parse().ok()).expect("ROUNDS");
    let device = Device::open_default()?;
    let mut lost = 0;
    for (queue, is_shared) in [("its own", false), ("a shared", true)] {
        let mut count = 0;
        for _ in 0..rounds {
            count += u32::from(!is_acknowledged(&device, is_shared)?);
        }
        println!("{count} of {rounds} acknowledgements lost by a receiver with {queue} queue");
        lost += count;
    }
    Ok(if lost == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn is_acknowledged(device: &Device, is_shared: bool) -> Result<bool> {
    let (mut sends, mut receives) = (device.completion_queue(8)?, device.completion_queue(8)?);
    let options = || QpOptions::new().send_depth(1).receive_depth(1);
    let mut shared = device.shared_receive_queue(&receives, &SrqOptions::new().depth(1))?;
    let mut sender = device.queue_pair(&sends, &options())?;
    let mut receiver;
    if is_shared {
        receiver = device.queue_pair(&receives, &options().shared_receives(shared.handle().clone()))?;
        shared.post_receive(0, ())?;
    } else {
        receiver = device.queue_pair(&receives, &options())?;
        receiver.post_receive(0, ())?;
    }
    receiver.connect(&sender.endpoint())?;
    // Soft-RoCE takes the default, 7, to mean for ever.
    sender.connect_with(&receiver.endpoint(), &ConnectOptions::new().retries(6))?;

    sender.post(Request::send(()))?;
    receives.wait(PATIENCE)?.check()?;
    drop(receiver);
    let sent = sends.wait(PATIENCE)?;
    if sent.status() == Status::RetriesExceeded { Ok(false) } else { sent.check().map(|()| true) }
}
