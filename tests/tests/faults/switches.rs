//! What each fault does, as a user's test sees it.

use std::time::{Duration, Instant};

use bareverbs::soft::{Resource, SoftOptions, When};
use bareverbs::{
    Access, ConnectOptions, Device, ErrorKind, EventKind, PortState, QpOptions, Request, Result, SrqOptions,
    Status, cm,
};
use bareverbs_tests::null::NullDevice;
use bareverbs_tests::soft::{PATIENCE, Side, pattern};

use crate::verbs::hasty;

fn pair(options: &ConnectOptions) -> Result<(Side, Side)> {
    let side = || Side::new(SoftOptions::new(), &QpOptions::new());
    Side::join(side()?, side()?, options)
}

#[test]
fn a_request_fails_before_its_effect_and_a_completion_after_it() -> Result<()> {
    let statuses = (1..0xff).filter_map(Status::from_code);
    for (status, takes_effect) in statuses.flat_map(|status| [(status, false), (status, true)]) {
        let (mut near, far) = pair(&ConnectOptions::new())?;
        let counter = far.device.expose(8, Access::all())?;
        match takes_effect {
            false => near.soft.fail_requests(When::Nth(3), status)?,
            true => near.soft.fail_completions(When::Nth(3), status)?,
        }
        for expected in [Status::Success, Status::Success, status, Status::Flushed] {
            near.qp.post(Request::fetch_add(near.device.alloc(8)?, counter.remote(), 1))?;
            let mut done = near.cq.wait(PATIENCE)?;
            assert_eq!((done.status(), done.take_buffer().is_some()), (expected, true));
        }
        assert_eq!(counter.word(0)?.load(std::sync::atomic::Ordering::Relaxed), 2 + u64::from(takes_effect));
        assert_eq!((near.soft.injected_failures(), far.soft.injected_failures()), (1, 0));
        assert!(near.soft.fail_requests(When::Nth(1), Status::Success).is_err());
    }
    Ok(())
}

#[test]
fn a_retry_does_not_count_as_a_request() -> Result<()> {
    let (mut near, mut far) = pair(&ConnectOptions::new())?;
    near.soft.fail_requests(When::Nth(3), Status::RemoteAccess)?;
    (0..3).try_for_each(|id| near.qp.post(Request::send(()).id(id)))?;
    assert_eq!(near.cq.wait(Duration::from_millis(5)).unwrap_err().kind(), ErrorKind::TimedOut);
    (0..3).try_for_each(|id| far.qp.post_receive(id, ()))?;
    for status in [Status::Success, Status::Success, Status::RemoteAccess] {
        assert_eq!(near.cq.wait(PATIENCE)?.status(), status);
    }
    Ok(())
}

#[test]
fn a_failed_receive_fails_its_sender_too() -> Result<()> {
    let (mut near, mut far) = pair(&ConnectOptions::new())?;
    far.soft.fail_receives(When::From(1), Status::LocalProtection)?;
    far.qp.post_receive(0, ())?;
    near.qp.post(Request::send(()))?;
    assert_eq!(far.cq.wait(PATIENCE)?.status(), Status::LocalProtection);
    assert_eq!(near.cq.wait(PATIENCE)?.status(), Status::RemoteOperation);
    Ok(())
}

#[test]
fn a_seed_decides_which_calls_fail() -> Result<()> {
    let failures = |seed| -> Result<Vec<usize>> {
        let device = Device::open("soft0")?;
        let soft = device.soft().unwrap();
        soft.set_seed(seed);
        soft.fail_commands(When::OneIn(4), libc::EPERM);
        let failed = (0..400).filter(|_| device.with_new_domain().is_err()).collect();
        soft.fail_commands(When::Never, 0);
        device.with_new_domain().map(|_| failed)
    };
    assert_eq!(failures(1)?, failures(1)?);
    assert_ne!(failures(1)?, failures(2)?);
    assert!((70..130).contains(&failures(3)?.len()));
    assert!(NullDevice::open().1.soft().is_none());
    Ok(())
}

#[test]
fn a_delayed_completion_follows_its_effect_and_keeps_its_order() -> Result<()> {
    const LEAST: Duration = Duration::from_millis(10);
    let (mut near, mut far) = pair(&ConnectOptions::new())?;
    near.soft.set_completion_delay(PATIENCE..=Duration::MAX);
    far.qp.post_receive(0, ())?;
    near.qp.post(Request::send(()).id(0))?;
    let _ = far.success()?;
    assert!(near.cq.poll().is_none());

    let start = Instant::now();
    near.soft.set_completion_delay(LEAST..=2 * LEAST);
    far.qp.post_receive(0, ())?;
    near.qp.post(Request::send(()).id(1))?;
    assert_eq!([near.success()?.id(), near.success()?.id()], [0, 1]);
    assert!(start.elapsed() >= LEAST);
    Ok(())
}

#[test]
fn each_resource_runs_out_at_its_limit_and_comes_back() -> Result<()> {
    type Make = fn(&Side) -> Result<Box<dyn Send>>;
    let resources: [(Resource, u64, Make); 7] = [
        (Resource::Domains, 2, |side| Ok(Box::new(side.device.with_new_domain()?))),
        (Resource::Regions, 1, |side| Ok(Box::new(side.device.alloc(8)?))),
        (Resource::RegisteredBytes, 9999, |side| Ok(Box::new(side.device.alloc(5000)?))),
        (Resource::Windows, 1, |side| Ok(Box::new(side.device.window()?))),
        (Resource::CompletionQueues, 2, |side| Ok(Box::new(side.device.completion_queue(8)?))),
        (Resource::QueuePairs, 2, |side| Ok(Box::new(side.device.queue_pair(&side.cq, &QpOptions::new())?))),
        (Resource::SharedReceiveQueues, 1, |side| {
            Ok(Box::new(side.device.shared_receive_queue(&side.cq, &SrqOptions::new().depth(8))?))
        }),
    ];
    for (resource, limit, make) in resources {
        let side = Side::new(SoftOptions::new(), &QpOptions::new())?;
        side.soft.set_limit(resource, Some(limit));
        let first = make(&side)?;
        assert_eq!(make(&side).err().map(|error| error.kind()), Some(ErrorKind::Exhausted), "{resource:?}");
        drop(first);
        let _second = make(&side)?;
        side.soft.set_limit(resource, None);
        make(&side)?;
    }
    Ok(())
}

#[test]
fn a_port_that_comes_back_within_the_retries_loses_nothing() -> Result<()> {
    let (mut near, mut far) = pair(&ConnectOptions::new().ack_timeout(Duration::from_millis(100)))?;
    far.qp.post_receive(0, far.device.alloc(64)?)?;
    far.soft.set_port_down(true);
    assert_eq!(far.device.ports()?[0].state, PortState::Down);
    near.qp.post(Request::send(near.patterned(64, 1)?))?;
    far.soft.set_port_down(false);
    assert_eq!(far.success()?.take_buffer().unwrap()[..], pattern(64, 1));
    for kind in [EventKind::PortDown, EventKind::PortActive] {
        assert_eq!(
            far.device.next_event(PATIENCE)?.map(|event| (event.kind, event.port)),
            Some((kind, Some(1)))
        );
    }
    Ok(())
}

#[test]
fn a_removed_device_says_so_everywhere_and_gives_its_buffers_back() -> Result<()> {
    let (mut near, mut far) = pair(&hasty())?;
    let listener = cm::Listener::bind(&far.device, "127.0.0.1:0")?;
    far.qp.post_receive(0, far.device.alloc(64)?)?;
    far.soft.remove();
    assert_eq!(far.device.alloc(8).unwrap_err().kind(), ErrorKind::DeviceRemoved);
    far.qp.post(Request::send(()))?;
    assert_eq!(far.device.next_event(PATIENCE)?.map(|event| event.kind), Some(EventKind::DeviceFatal));
    let errors = [far.cq.wait(PATIENCE).err(), listener.incoming(PATIENCE).err(), far.qp.fail().err()];
    assert_eq!(errors.map(|error| error.unwrap().kind()), [ErrorKind::DeviceRemoved; 3]);
    let mut flushed = far.qp.reset(&mut far.cq)?;
    assert!(
        flushed.len() == 2 && flushed[1].status() == Status::Flushed && flushed[1].take_buffer().is_some()
    );

    near.qp.post(Request::send(()))?;
    assert_eq!(near.cq.wait(PATIENCE)?.status(), Status::RetriesExceeded);
    Ok(())
}
