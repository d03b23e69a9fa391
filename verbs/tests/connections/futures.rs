use bareverbs::future::{Connection, Reactor, block_on};
use bareverbs::task::Engine;
use bareverbs::{Access, Device, ErrorKind, Request, Result, Status};
use bareverbs_softnic::SoftOptions;

use crate::support::*;

fn reactor(device: &Device) -> Reactor {
    Reactor::with_thread(Engine::new(device, &options()).unwrap()).unwrap()
}

fn finish<T>(future: impl Future<Output = Result<T>>) -> T {
    block_on(PATIENCE, future).unwrap().unwrap()
}

async fn pair(client: &Reactor, server: &Reactor) -> Result<(Connection, Connection)> {
    let listener = server.listen("127.0.0.1:0")?;
    let connecting = client.connect(listener.local_addr(), b"ask");
    let accepted = server.accept(listener.incoming().await?, b"answer").await?;
    Ok((connecting.await?, accepted))
}

/// Counts messages until the peer leaves, and checks that each sender's come in order.
async fn count_messages(server: Connection) -> Result<u32> {
    let mut next = [0; 8];
    loop {
        server.post_receive(0, ()).ok();
        match server.received().await {
            Ok(receive) if receive.is_ok() => {
                let [sender, _, _, number] = receive.immediate().unwrap().to_be_bytes();
                assert_eq!(number, next[usize::from(sender)]);
                next[usize::from(sender)] += 1;
            }
            _ => return server.closed().await.map(|()| next.iter().copied().map(u32::from).sum()),
        }
    }
}

async fn send_messages(client: &Connection, sender: u8) -> Result<()> {
    for number in 0..50 {
        let id = u32::from_be_bytes([sender, 0, 0, number]);
        let task = client.run(Request::send_with_immediate((), id).id(id.into())).await?.into_result()?;
        assert_eq!(task.id(), u64::from(id));
    }
    Ok(())
}

#[test]
fn more_senders_than_the_queue_holds_wait_for_room() {
    let (client, server) = finish(pair(&reactor(&soft0()), &reactor(&soft0())));
    assert!(client.private_data().starts_with(b"answer") && server.private_data().starts_with(b"ask"));
    let counter = std::thread::spawn(|| finish(count_messages(server)));
    std::thread::scope(|scope| {
        let client = &client;
        (0..8).for_each(|sender| drop(scope.spawn(move || finish(send_messages(client, sender)))));
    });
    drop(client);
    assert_eq!(counter.join().unwrap(), 400);
}

#[test]
fn a_dropped_future_frees_its_buffer_only_when_the_device_has_finished() {
    let (device, soft) = faulty(SoftOptions::new());
    let (reactor, pool) = (reactor(&device), device.pool(1, 64).unwrap());
    let memory = device.expose_vec(&mut vec![7; 64], Access::READ).unwrap();
    let (client, _server) = finish(pair(&reactor, &reactor));
    soft.set_stalled(true);
    let read = client.run(Request::read(pool.take().unwrap(), memory.remote()));
    assert_eq!(block_on(MOMENT, read).unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(pool.available(), 0);

    soft.set_stalled(false);
    let later = finish(client.run(Request::read(device.alloc(1).unwrap(), memory.remote()).id(2)));
    assert_eq!(later.id(), 2, "the abandoned task's completion goes to nobody else");
    assert_eq!(pool.take().unwrap()[..], [7; 64]);
}

#[test]
fn a_dropped_future_loses_no_message() {
    let reactor = reactor(&soft0());
    let (client, server) = finish(pair(&reactor, &reactor));
    server.post_receive(0, ()).unwrap();
    assert!(block_on(MOMENT, server.received()).is_err());
    finish(client.run(Request::send_with_immediate((), 5))).check().unwrap();
    drop(client);
    assert_eq!(finish(server.received()).immediate(), Some(5));
    assert_eq!(block_on(PATIENCE, server.received()).unwrap().unwrap_err().kind(), ErrorKind::Disconnected);
}

#[test]
fn a_task_outlives_its_connection_and_gets_its_buffer() {
    let reactor = reactor(&soft0());
    let (client, _server) = finish(pair(&reactor, &reactor));
    let unheard = client.submit(Request::send(reactor.device().alloc(8).unwrap())).unwrap();
    drop((client, reactor));
    let mut task = finish(unheard);
    assert!(task.status() == Status::Flushed && task.take_buffer().is_some());
}

#[test]
fn a_rejection_and_a_shared_receive_reach_their_futures() {
    let reactor =
        Reactor::with_thread(Engine::new(&soft0(), &options().shared_receives(2)).unwrap()).unwrap();
    let listener = reactor.listen("127.0.0.1:0").unwrap();
    let connecting = reactor.connect(listener.local_addr(), &[]);
    finish(listener.incoming()).reject(b"full").unwrap();
    assert!(block_on(PATIENCE, connecting).unwrap().unwrap_err().rejection().unwrap().starts_with(b"full\0"));

    let ((a, of_a), (b, of_b)) = (reactor.export().unwrap(), reactor.export().unwrap());
    a.connect_exported(&of_b).and(b.connect_exported(&of_a)).unwrap();
    reactor.post_shared_receive(0, ()).unwrap();
    finish(a.run(Request::send(()))).check().unwrap();
    assert_eq!(finish(reactor.received()).0, b.id());
}

#[cfg(feature = "tokio")]
#[test]
fn tokio_wakes_the_futures_and_its_end_fails_them() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let on_tokio = || Reactor::on_tokio(Engine::new(&soft0(), &options()).unwrap());
    assert!(on_tokio().is_err(), "there is no runtime here");
    let exchange = async {
        let (reactor, other) = (on_tokio()?, on_tokio()?);
        let (client, server) = pair(&reactor, &other).await?;
        let (counter, client) = (tokio::spawn(count_messages(server)), std::sync::Arc::new(client));
        let senders = [0, 1, 2, 3, 4, 5, 6, 7].map(|sender| {
            let client = client.clone();
            tokio::spawn(async move { send_messages(&client, sender).await })
        });
        for sender in senders {
            sender.await.unwrap()?;
        }
        client.disconnect();
        assert_eq!(counter.await.unwrap()?, 400);
        pair(&reactor, &other).await
    };
    let (idle, _peer) =
        runtime.block_on(async { tokio::time::timeout(PATIENCE, exchange).await }).unwrap().unwrap();
    drop(runtime);
    assert!(block_on(PATIENCE, idle.received()).unwrap().unwrap_err().to_string().contains("has stopped"));
}
