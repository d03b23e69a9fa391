use std::os::fd::AsFd;
use std::time::Duration;

use bareverbs::task::{ConnectionId, Engine, Event};
use bareverbs::uverbs::wait_readable;
use bareverbs::{Access, ErrorKind, Refusal, Request, Status};
use bareverbs_softnic::SoftOptions;

use crate::support::*;

#[test]
fn each_way_of_waiting_times_out_and_wakes() {
    for spin in [std::time::Duration::MAX, std::time::Duration::ZERO, MOMENT / 2] {
        let mut engine =
            Engine::new(&soft0(), &options().spin_before_sleep(spin).shared_receives(1)).unwrap();
        let listener = engine.listen("127.0.0.1:0").unwrap();
        assert_eq!(engine.wait(MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);
        let address = listener.local_addr();
        let client = std::thread::spawn(move || {
            let (mut connection, mut cq) = soft0().connect(address).unwrap();
            std::thread::sleep(MOMENT);
            connection.post(Request::send_with_immediate((), 9)).unwrap();
            cq.wait(PATIENCE).unwrap().check().unwrap();
        });
        engine.post_shared_receive(0, ()).unwrap();
        let mut heard = None;
        loop {
            match engine.wait(PATIENCE).unwrap() {
                Event::Request(incoming) => drop(engine.accept(incoming, &[]).unwrap()),
                Event::Completed(_, task) => heard = task.immediate(),
                Event::Closed(_, cause) => break assert_eq!((heard, cause.is_none()), (Some(9), true)),
                _ => {}
            }
        }
        client.join().unwrap();
    }
}

#[test]
fn a_foreign_loop_sleeps_until_there_is_an_event() {
    let mut engine = Engine::new(&soft0(), &options()).unwrap();
    let listener = engine.listen("127.0.0.1:0").unwrap();
    let (client, server) = connect(&mut engine, listener.local_addr());
    engine.post_receive(server, 0, ()).unwrap();
    engine.arm().unwrap();
    assert!(engine.poll().unwrap().is_none() && !wait_readable(engine.as_fd(), MOMENT).unwrap());
    engine.submit(client, Request::send(())).unwrap();
    assert!(wait_readable(engine.as_fd(), PATIENCE).unwrap());
}

#[test]
fn a_client_beyond_the_limit_is_rejected() {
    let mut engine = Engine::new(&soft0(), &options().max_connections(2)).unwrap();
    let listener = engine.listen("127.0.0.1:0").unwrap();
    let address = listener.local_addr();
    connect(&mut engine, address);
    let third = std::thread::spawn(move || soft0().connect(address).unwrap_err().kind());
    let Event::Request(incoming) = engine.wait(PATIENCE).unwrap() else { panic!("no request") };
    assert_eq!(engine.accept(incoming, &[]).unwrap_err().kind(), ErrorKind::Exhausted);
    assert_eq!((third.join().unwrap(), engine.connections().count()), (ErrorKind::Rejected, 2));
    assert!(Engine::new(&soft0(), &options().max_connections(0)).is_err());
    assert!(Engine::new(&soft0(), &options().max_connections(u32::MAX)).is_err());
}

#[test]
fn a_disconnect_ends_that_connection_alone_and_its_id_stays_dead() {
    let mut engine = Engine::new(&soft0(), &options().max_connections(6)).unwrap();
    let listener = engine.listen("127.0.0.1:0").unwrap();
    let [first, middle, last] = [(); 3].map(|()| connect(&mut engine, listener.local_addr()));
    engine.post_receive(middle.1, 5, ()).unwrap();
    engine.disconnect(middle.0);
    engine.disconnect(middle.0);
    assert!(matches!(engine.wait(PATIENCE).unwrap(), Event::Closed(id, None) if id == middle.0));
    assert!(
        matches!(engine.wait(PATIENCE).unwrap(), Event::Completed(id, task) if (id, task.id(), task.status()) == (middle.1, 5, Status::Flushed))
    );
    assert!(matches!(engine.wait(PATIENCE).unwrap(), Event::Closed(id, None) if id == middle.1));
    assert_eq!(engine.connections().collect::<Vec<_>>(), [first.0, first.1, last.0, last.1]);

    let heir = connect(&mut engine, listener.local_addr());
    assert_eq!(heir.0.index(), middle.1.index());
    assert_eq!(engine.submit(middle.1, Request::send(())).unwrap_err().refusal(), Refusal::Closed);
    assert_eq!(engine.post_shared_receive(0, ()).unwrap_err().refusal(), Refusal::NoSharedReceives);
}

#[test]
fn a_failed_connect_gives_its_receives_back() {
    let mut engine = Engine::new(&soft0(), &options()).unwrap();
    let client = engine.connect("127.0.0.1:1", &[]).unwrap();
    engine.post_receive(client, 0, engine.device().alloc(8).unwrap()).unwrap();
    let Event::Completed(_, mut task) = engine.wait(PATIENCE).unwrap() else { panic!("no task") };
    assert!(task.take_buffer().is_some());
    assert!(
        matches!(engine.wait(PATIENCE).unwrap(), Event::Closed(_, Some(cause)) if cause.kind() == ErrorKind::Refused)
    );
}

#[test]
fn shutdown_completes_what_can_and_flushes_the_rest() {
    for (is_stalled, grace, status) in [
        (false, PATIENCE, Status::Success),
        (true, Duration::ZERO, Status::Flushed),
        (true, MOMENT, Status::Flushed),
    ] {
        let (device, soft) = faulty(SoftOptions::new());
        let (memory, pool) = (device.expose(8, Access::WRITE).unwrap(), device.pool(6, 8).unwrap());
        let mut engine = Engine::new(&device, &options()).unwrap();
        let listener = engine.listen("127.0.0.1:0").unwrap();
        let (client, server) = connect(&mut engine, listener.local_addr());
        soft.set_stalled(is_stalled);
        (0..4).for_each(|id| {
            engine.submit(client, Request::write(pool.take().unwrap(), memory.remote()).id(id)).unwrap()
        });
        (4..6).for_each(|id| engine.post_receive(server, id, pool.take().unwrap()).unwrap());
        assert!(engine.submit(client, Request::send(())).unwrap_err().is_full());

        let tasks = engine.shutdown(grace);
        let found: Vec<_> =
            tasks.iter().map(|task| (task.id(), task.status(), ConnectionId::of(task))).collect();
        let writes = (0..4).map(|id| (id, status, Some(client)));
        assert_eq!(
            found,
            writes.chain((4..6).map(|id| (id, Status::Flushed, Some(server)))).collect::<Vec<_>>()
        );
        assert_eq!(pool.available(), 0);
        drop(tasks);
        assert_eq!(pool.available(), 6);
    }
}

#[test]
fn a_local_add_to_an_exported_event_goes_through_the_device() {
    let (device, soft) = faulty(SoftOptions::new());
    let event = device.sync_event().unwrap();
    soft.set_stalled(true);
    assert_eq!(event.add(2).unwrap(), 0, "before the export the CPU adds");
    event.export();
    std::thread::scope(|scope| {
        let adding = scope.spawn(|| event.add(u64::MAX));
        assert_eq!(event.wait_not_equal(2, u64::MAX, MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);
        soft.set_stalled(false);
        assert_eq!((adding.join().unwrap().unwrap(), event.get()), (2, 1));
    });
}
