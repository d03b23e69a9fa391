//! Frees a receive's memory while it is posted, so that `tests/sanitizer/check` can show that it would notice.

use std::ptr::NonNull;

use bareverbs::{QpOptions, Request, Result};
use bareverbs_tests::soft::Side;

fn main() -> Result<()> {
    let (mut near, mut far) = Side::pair(&QpOptions::new())?;
    let mut memory = vec![0u8; 4096];
    // SAFETY: none. The promise that the memory outlives the buffer is broken on purpose.
    far.qp.post_receive(0, unsafe { far.device.register_foreign(NonNull::from(&mut memory[..])) }?)?;
    drop(memory);
    near.qp.post(Request::send(near.patterned(4096, 0)?))?;
    far.success().map(drop)
}
