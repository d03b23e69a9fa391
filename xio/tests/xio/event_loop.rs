use std::io::Write;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use bareverbs::uverbs::wait_readable;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use crate::support::*;

fn context(options: ContextOptions) -> Context {
    Context::with_options(&soft0(), &options).unwrap()
}

fn readiness(context: &mut Context) -> Option<Interest> {
    let event = context.next_event(Duration::ZERO).unwrap()?;
    matched!(event, Event::Ready { readiness, .. } => Some(readiness))
}

#[test]
fn a_run_lasts_until_its_timeout_and_sleeps_unless_it_is_told_to_poll() {
    for (spin_before_sleep, sleeps) in [(Duration::ZERO, true), (Duration::MAX, false)] {
        let mut context = context(few().spin_before_sleep(spin_before_sleep).tag(5));
        until(|| {
            let start = Instant::now();
            context.run(Duration::from_millis(20), |_, event| panic!("{event:?}")).unwrap();
            assert!(start.elapsed() >= Duration::from_millis(20));
            (context.counters().sleeps > 0) == sleeps
        });
        assert_eq!(context.tag(), 5);
    }
}

#[test]
fn another_thread_wakes_and_stops_it() {
    let mut context = context(few());
    let (handle, (seen, sights)) = (context.handle(), std::sync::mpsc::channel());
    let other = std::thread::spawn(move || {
        until(|| handle.counters().sleeps > 0);
        handle.wake();
        sights.recv_timeout(PATIENCE).unwrap();
        handle.stop();
    });
    context
        .run(
            Duration::MAX,
            |_, event| matched!(event, Event::Woken => seen.send(()).map_err(|_| unreachable!())),
        )
        .unwrap();
    other.join().unwrap();

    context.stop();
    context.run(Duration::MAX, |_, _| Ok(())).expect("a stop before the run is not lost");
}

#[test]
fn timers_run_out_in_order_unless_they_are_cancelled() {
    let mut context = context(few());
    let start = Instant::now();
    let [first, doomed, last] = [0, 1, 15].map(|delay| context.add_timer(Duration::from_millis(delay)));
    context.add_timer(Duration::MAX);
    std::thread::sleep(Duration::from_millis(2));
    matched!(context.next_event(PATIENCE), Ok(Some(Event::Timer(timer))) if timer == first);
    assert!(context.cancel_timer(doomed) && !context.cancel_timer(first));
    matched!(context.next_event(PATIENCE), Ok(Some(Event::Timer(timer))) if timer == last);
    assert!(start.elapsed() >= Duration::from_millis(15));
}

#[test]
fn a_failing_handler_ends_the_run_and_loses_no_event() {
    let mut context = context(few());
    let timers = [0; 3].map(|_| context.add_timer(Duration::ZERO));
    let error = context.run(PATIENCE, |_, _| Err(Error::new(ErrorKind::System, "mine"))).unwrap_err();
    assert_eq!((error.to_string(), context.pending_events()), ("mine".to_owned(), 2));
    assert_eq!(
        context
            .run_once(
                PATIENCE,
                |_, event| matched!(event, Event::Timer(timer) if timer != timers[0] => Ok(()))
            )
            .unwrap(),
        2
    );
}

#[test]
fn descriptors_report_by_level_by_edge_and_once() {
    let mut context = context(few());
    let (mut near, far) = UnixStream::pair().unwrap();
    let watch = context.watch(&far, Interest::READABLE).unwrap();
    assert_eq!(readiness(&mut context), None);
    near.write_all(b"x").unwrap();
    assert_eq!([(); 2].map(|()| readiness(&mut context)), [Some(Interest::READABLE); 2]);

    for (mode, after_more) in [(Interest::EDGE, Some(Interest::READABLE)), (Interest::ONE_SHOT, None)] {
        context.rewatch(watch, Interest::READABLE | mode).unwrap();
        assert_eq!([(); 2].map(|()| readiness(&mut context)), [Some(Interest::READABLE), None]);
        near.write_all(b"x").unwrap();
        assert_eq!(readiness(&mut context), after_more);
    }

    context.rewatch(watch, Interest::READ_CLOSED | Interest::WRITABLE).unwrap();
    near.shutdown(Shutdown::Write).unwrap();
    assert_eq!(readiness(&mut context), Some(Interest::READ_CLOSED | Interest::WRITABLE));
    context.rewatch(watch, Interest::empty()).unwrap();
    // Closing a socket with unread data resets its peer.
    (&far).write_all(b"unread").unwrap();
    drop(near);
    assert_eq!(readiness(&mut context), Some(Interest::HANG_UP | Interest::ERROR));
    context.unwatch(watch).unwrap();
    assert_eq!(readiness(&mut context), None);
    assert_eq!(context.unwatch(watch).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_foreign_loop_is_woken_by_connections_messages_and_timers() {
    let mut server = context(few());
    let uri = server.bind_with(ANY_PORT, &Server::new(&patient())).unwrap().uri();
    let client = std::thread::spawn(move || {
        let mut client = context(few());
        let id = client.connect_with(&uri, &patient()).unwrap();
        (0..20).all(|number| *client.call(id, &[number], PATIENCE).unwrap().data() == [number])
    });
    let (mut waiting, mut is_over) = (None, false);
    while !is_over {
        if server.prepare_to_wait().unwrap() {
            assert!(wait_readable(server.as_fd(), PATIENCE).unwrap());
        }
        let handler = |server: &mut Context, event| {
            match event {
                Event::Request(request) => {
                    waiting = Some(request.into_message());
                    server.add_timer(Duration::from_millis(1));
                }
                Event::Timer(_) => {
                    waiting.take().map(|(to, message)| server.respond(to, message)).unwrap()?
                }
                Event::SessionEnded(_) => is_over = true,
                _ => {}
            }
            Ok(())
        };
        server.run_once(Duration::ZERO, handler).unwrap();
    }
    assert!(client.join().unwrap());
}

#[test]
fn a_thread_is_pinned_only_on_request_and_a_numa_pool_does_not_move_it() {
    let cpus = || {
        let set = sched_getaffinity(Pid::from_raw(0)).unwrap();
        (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu).unwrap()).collect::<Vec<_>>()
    };
    let on_its_own_thread = move || {
        let allowed = cpus();
        let context = context(few());
        let on_node = PoolOptions::new().memory(bareverbs::MemoryOptions::new().numa_node(0));
        // A kernel without NUMA refuses the node.
        drop(MemoryPool::new(context.device(), &[Slab::new().min(1)], &on_node));
        assert_eq!(cpus(), allowed);
        let last = *allowed.last().unwrap();
        drop(Context::with_options(context.device(), &few().cpu(last)).unwrap());
        assert_eq!(cpus(), [last]);
    };
    std::thread::spawn(on_its_own_thread).join().unwrap();
}
