//! A forked child can neither use nor destroy what its parent has made.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use bareverbs::{Access, QpOptions, Refusal, Request, Result};
use bareverbs_tests::soft::{Side, pattern};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

#[test]
fn a_child_does_no_harm_and_can_open_its_own_device() -> Result<()> {
    let (mut near, mut far) = Side::pair(&QpOptions::new())?;
    let region = far.device.expose(8, Access::WRITE)?;
    far.qp.post_receive(1, far.device.alloc(8)?)?;
    near.qp.post(Request::write(b"parent's", region.remote()).id(2))?;

    // SAFETY: the child runs only this library and the allocator, which survive a fork, and ends without unwinding.
    let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
        let in_child = move || -> Result<()> {
            assert_eq!(near.qp.post(Request::send(b"child's")).unwrap_err().refusal(), Refusal::Forked);
            assert_eq!(
                near.qp.batch().post(Request::send(b"child's")).unwrap_err().refusal(),
                Refusal::Forked
            );
            assert_eq!(near.qp.post_receive(0, ()).unwrap_err().refusal(), Refusal::Forked);
            assert!(near.cq.poll().is_none());
            for error in
                [near.cq.wait(Duration::MAX).map(drop), near.qp.fail(), near.device.alloc(8).map(drop)]
            {
                assert!(error.unwrap_err().to_string().contains("forked"));
            }
            region.write(0, b"child's!")?;
            drop((near, far, region));
            let (mut own, mut other) = Side::pair(&QpOptions::new())?;
            other.qp.post_receive(0, ())?;
            own.qp.post(Request::send(()))?;
            own.success().map(drop)
        };
        let succeeded = matches!(catch_unwind(AssertUnwindSafe(in_child)), Ok(Ok(())));
        // SAFETY: it ends the process at once.
        unsafe { libc::_exit((!succeeded).into()) }
    };
    assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));

    near.qp.post(Request::send(near.patterned(8, 5)?).id(3))?;
    assert_eq!([near.success()?.id(), near.success()?.id()], [2, 3]);
    assert_eq!(far.success()?.take_buffer().unwrap()[..], pattern(8, 5));
    let mut contents = [0; 8];
    region.read(0, &mut contents)?;
    assert_eq!(&contents, b"parent's");
    Ok(())
}
