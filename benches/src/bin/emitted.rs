//! One post and one poll under plain names, whose machine code `tests/portability/check` reads.

use std::hint::black_box;

use bareverbs::{CompletionQueue, QueuePair, RemoteBuffer, Request};

#[unsafe(no_mangle)]
fn emitted_post(qp: &mut QueuePair, bytes: &[u8; 8], remote: RemoteBuffer) -> bool {
    qp.post(Request::write(bytes, remote)).is_ok()
}

#[unsafe(no_mangle)]
fn emitted_poll(cq: &mut CompletionQueue) -> Option<usize> {
    cq.poll().map(|done| std::mem::ManuallyDrop::new(done).received_len())
}

fn main() {
    black_box([emitted_post as *const (), emitted_poll as *const ()]);
}
