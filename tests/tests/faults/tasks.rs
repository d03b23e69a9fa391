//! Sweeps of connections by address: the engine, its futures, and the blocking calls.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use bareverbs::Request;
use bareverbs::cm::{self, CmOptions};
use bareverbs::future::{Reactor, block_on};
use bareverbs::task::{ConnectionId, Engine, EngineOptions, Event};
use bareverbs_tests::soft::pattern;

use crate::stage::{FOR_EVER, Outcome, Stage};
use crate::sweep::sweep;
use crate::verbs::shallow;

fn by_address() -> CmOptions {
    CmOptions::new().timeout(FOR_EVER).ack_timeout(Duration::from_micros(10)).retries(1)
}

fn options() -> EngineOptions {
    EngineOptions::new().max_connections(2).queue_pair(shallow()).by_address(by_address())
}

/// A client and a server that take turns on one thread.
struct Engines<'a> {
    stage: &'a Stage,
    engines: [Engine; 2],
    connections: [Option<ConnectionId>; 2],
    received: Vec<Vec<u8>>,
}

impl Engines<'_> {
    /// Returns whether there was an event.
    fn turn(&mut self, side: usize) -> Outcome<bool> {
        self.engines[side].arm().unwrap_or_else(|error| self.stage.note(error));
        match self.engines[side].poll()? {
            None => return Ok(false),
            Some(Event::Request(incoming)) => drop(self.engines[side].accept(incoming, &[])?),
            Some(Event::Connected(connection)) => self.connections[side] = Some(connection),
            Some(Event::Completed(_, task)) if task.is_receive() => {
                self.received.push(self.stage.settle(task)?)
            }
            Some(Event::Completed(_, task)) => drop(self.stage.settle(task)?),
            Some(Event::Closed(_, cause)) => return Err(cause.map_or("it has closed".into(), Into::into)),
            Some(Event::ListenerFailed(cause) | Event::RequestFailed(cause)) => return Err(cause.into()),
            Some(_) => {}
        }
        Ok(true)
    }

    fn until(&mut self, is_done: impl Fn(&Self) -> bool) -> Outcome {
        self.stage.step();
        while !is_done(self) {
            (0..2).try_for_each(|side| self.turn(side).map(drop))?;
        }
        Ok(())
    }

    fn exchange(&mut self) -> Outcome {
        let (stage, [client, server]) = (self.stage, &mut self.engines);
        let listener = server.listen("127.0.0.1:0")?;
        let (near, far) = (client.device().clone(), server.device().clone());
        (0..2).try_for_each(|id| stage.posted(server.post_shared_receive(id, stage.lend(&far, 64, 0)?)))?;
        stage.step();
        let connection = client.connect(listener.local_addr(), b"hello")?;
        (0..2).try_for_each(|id| {
            stage.posted(client.post_receive(connection, id, stage.lend(&near, 64, 0)?))
        })?;
        self.until(|both| both.connections.iter().all(Option::is_some))?;
        for (side, device) in [near, far].iter().enumerate() {
            let request = Request::send(stage.lend(device, 64, side as u64)?);
            stage.posted(self.engines[side].submit(self.connections[side].unwrap(), request))?;
            self.until(|both| both.received.len() > side)?;
        }
        assert_eq!(self.received, [pattern(64, 0), pattern(64, 1)]);
        Ok(())
    }
}

#[test]
fn engines() {
    sweep(2, |stage| {
        let client = Engine::new(&stage.open(0)?, &options())?;
        let engines = [client, Engine::new(&stage.open(1)?, &options().shared_receives(2))?];
        let mut both = Engines { stage, engines, connections: [None; 2], received: Vec::new() };
        let outcome = both.exchange();
        for side in [0, 1] {
            while both.turn(side).map_err(|error| stage.note(error)) != Ok(false) {}
        }
        both.engines.into_iter().for_each(|engine| stage.settle_all(engine.shutdown(Duration::ZERO)));
        outcome
    });
}

#[test]
fn a_reactor_and_a_blocking_listener() {
    fn serve(stage: &Stage, listener: cm::Listener, has_client_left: &AtomicBool) -> Outcome {
        let (mut connection, mut cq) = loop {
            match listener.accept(Duration::from_millis(1)) {
                Err(error) if error.kind() != bareverbs::ErrorKind::TimedOut => return Err(error.into()),
                Err(_) if has_client_left.load(Ordering::Relaxed) => return Ok(()),
                Err(_) => {}
                Ok(accepted) => break accepted,
            }
        };
        let buffer = stage.lend(connection.device(), 64, 0)?;
        stage.posted(connection.post_receive(0, buffer))?;
        let ended = connection.wait_disconnected(FOR_EVER);
        stage.settle_all(connection.reset(&mut cq)?);
        Ok(ended?)
    }
    async fn call(stage: &Stage, address: std::net::SocketAddr) -> Outcome {
        let device = stage.open(0)?;
        let reactor = Reactor::with_thread(Engine::new(&device, &options())?)?;
        stage.step();
        let connection = reactor.connect(address, &[]).await?;
        stage.step();
        let task = stage.posted(connection.submit(Request::send(stage.lend(&device, 64, 1)?)))?;
        stage.settle(task.await?).map(drop)
    }
    sweep(2, |stage| {
        let listener = cm::Listener::bind_with(&stage.open(1)?, "127.0.0.1:0", &by_address())?;
        let (address, has_client_left) = (listener.local_addr(), AtomicBool::new(false));
        thread::scope(|scope| {
            let server =
                scope.spawn(|| serve(stage, listener, &has_client_left).map_err(|error| stage.note(error)));
            let outcome = block_on(FOR_EVER, pin!(call(stage, address)));
            has_client_left.store(true, Ordering::Relaxed);
            let _ = server.join().unwrap();
            outcome?
        })
    });
}
