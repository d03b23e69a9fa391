//! Shared receive queues: every receive comes back exactly once, whichever queue pair took it and whatever became
//! of that queue pair.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bareverbs::{
    Buffer, BufferList, CompletionQueue, Device, ErrorKind, EventKind, Operation, QpOptions, QueuePair,
    Request, SharedReceiveQueue, SrqOptions, Status,
};

use crate::selftest::support::*;

pub const CASES: &[Case] = cases![
    many_connections,
    scatter_list,
    empty_queue_delays_the_sender,
    limit_event,
    room_is_reserved_once,
    failure_flushes_nothing_shared,
    receives_outlive_their_queue_pair,
    reset_returns_only_its_own,
    draining_keeps_other_events,
];

/// A shared receive queue, and connections to it. Each queue pair's tag is its index.
struct Server {
    qps: Vec<QueuePair>,
    clients: Vec<Side>,
    srq: SharedReceiveQueue,
    cq: CompletionQueue,
}

impl Server {
    fn new(device: &Device, options: &SrqOptions, connections: u64) -> Result<Self> {
        require(device.limits().shared_receive_depth > 0, "the device has no shared receive queues")?;
        let cq = device.completion_queue(64)?;
        let srq = device.shared_receive_queue(&cq, options)?;
        let (mut qps, mut clients) = (Vec::new(), Vec::new());
        for tag in 0..connections {
            let options = QpOptions::new().send_depth(4).shared_receives(srq.handle().clone()).tag(tag);
            let (mut qp, mut client) =
                (device.queue_pair(&cq, &options)?, Side::new(device, &QpOptions::new())?);
            connect(&mut qp, &mut client.qp, &patient())?;
            qps.push(qp);
            clients.push(client);
        }
        Ok(Self { qps, clients, srq, cq })
    }

    /// One whose queue is full of receives, numbered from 0.
    fn stocked(device: &Device, depth: u32, connections: u64) -> Result<Self> {
        let mut server = Self::new(device, &SrqOptions::new().depth(depth).tag(77), connections)?;
        let pool = device.pool(depth as usize, 32)?;
        for id in 0..depth.into() {
            server.srq.post_receive(id, pool.take().context("the pool is empty")?)?;
        }
        Ok(server)
    }

    fn send(&mut self, client: usize, data: &[u8]) -> Outcome {
        let client = &mut self.clients[client];
        client.qp.post(Request::send(data).id(1)).map_err(bareverbs::Error::from)?;
        client.cq.success(1, Operation::Send).map(drop)
    }

    /// Takes the next receive, which must be `data` from `client`, and returns its id and buffer.
    fn receive(&mut self, client: u64, data: &[u8]) -> Result<(u64, Buffer)> {
        let done = self.cq.wait(PATIENCE)?.into_result()?;
        equal("the tag and the length", (done.tag(), done.received_len()), (client, data.len()))?;
        let (id, buffer) = (done.id(), returned(done)?);
        same_bytes("the message", &buffer[..data.len()], data)?;
        Ok((id, buffer))
    }

    /// Closes the queue, and checks that it gives back exactly the receives that were not `used`.
    fn close(self, depth: u64, used: &[u64]) -> Outcome {
        drop(self.qps);
        let unused = self.srq.close().map_err(|srq| anyhow!("{srq:?} cannot be closed"))?;
        let mut ids = used.to_vec();
        for done in unused {
            equal("an unused receive", (done.status(), done.tag()), (Status::Flushed, 77))?;
            ids.push(done.id());
            returned(done)?;
        }
        ids.sort_unstable();
        equal("the receives that came back", ids, (0..depth).collect())
    }
}

/// Many laps of a small ring, with buffers reposted in another order than they completed in.
fn many_connections(device: &Device) -> Outcome {
    let mut server = Server::stocked(device, 5, 3)?;
    let full = server.srq.post_receive(9, ());
    ensure!(full.is_err_and(|error| error.is_full()), "a queue of depth 5 took a sixth receive");
    for round in 0..30 {
        let mut taken = Vec::new();
        for client in 0..=round % 3 {
            let data = pattern(round * 3 + client, 1 + round as usize);
            server.send(client as usize, &data)?;
            taken.push(server.receive(client, &data)?);
        }
        equal("the room", server.srq.room() as usize, taken.len())?;
        for (id, buffer) in taken.into_iter().rev() {
            server.srq.post_receive(id, buffer)?;
        }
    }
    server.close(5, &[])
}

fn scatter_list(device: &Device) -> Outcome {
    let (mut server, data) =
        (Server::new(device, &SrqOptions::new().depth(2).segments(3), 1)?, pattern(3, 30));
    for lens in [&[7, 11, 12][..], &[20, 10]] {
        let list = lens.iter().map(|&len| device.alloc(len)).collect::<Result<BufferList, _>>()?;
        server.srq.post_receive(1, list)?;
        server.send(0, &data)?;
        let list: BufferList =
            server.cq.success(1, Operation::Receive)?.take().context("the list is gone")?;
        let pieces = (0..lens.len()).filter_map(|index| Some(list.get::<Buffer>(index)?.to_vec()));
        same_bytes("the pieces", &pieces.collect::<Vec<_>>().concat(), &data)?;
    }
    Ok(())
}

fn empty_queue_delays_the_sender(device: &Device) -> Outcome {
    let mut server = Server::new(device, &SrqOptions::new().depth(1), 1)?;
    server.clients[0].qp.post(Request::send(b"early").id(1))?;
    server.clients[0].cq.silence()?;
    server.srq.post_receive(0, device.alloc(8)?)?;
    server.receive(0, b"early")?;
    server.clients[0].cq.success(1, Operation::Send).map(drop)
}

fn limit_event(device: &Device) -> Outcome {
    let mut server = Server::stocked(device, 8, 1)?;
    server.srq.set_limit(6)?;
    (0..2).try_for_each(|_| server.send(0, b"x"))?;
    equal("the event with 6 receives left", device.next_event(SILENCE)?, None)?;
    server.send(0, b"x")?;
    equal("the event's tag", await_event(device, EventKind::SharedReceiveQueueLimit)?.tag, Some(77))?;
    server.send(0, b"x")?;
    equal("a second event", device.next_event(SILENCE)?, None)
}

/// The room also lasts while a dropped queue pair's receives wait to be polled.
fn room_is_reserved_once(device: &Device) -> Outcome {
    let mut server = Server::stocked(device, 40, 6)?;
    server.send(0, b"x")?;
    let Server { qps, srq, mut cq, .. } = server;
    drop((qps, srq));
    let large = QpOptions::new().send_depth(32).receive_depth(32);
    equal(
        "the refusal",
        device.queue_pair(&cq, &large).err().map(|error| error.kind()),
        Some(ErrorKind::Exhausted),
    )?;
    cq.wait(PATIENCE)?.check()?;
    Ok(device.queue_pair(&cq, &large).map(drop)?)
}

fn failure_flushes_nothing_shared(device: &Device) -> Outcome {
    let mut server = Server::stocked(device, 4, 2)?;
    server.qps[0].fail()?;
    server.cq.silence()?;
    server.send(1, b"still here")?;
    let (id, _) = server.receive(1, b"still here")?;
    server.close(4, &[id])
}

fn receives_outlive_their_queue_pair(device: &Device) -> Outcome {
    let mut server = Server::stocked(device, 4, 1)?;
    server.send(0, b"first")?;
    server.send(0, b"second")?;
    server.qps.clear();
    server.srq = match server.srq.close() {
        Ok(_) => bail!("the queue was closed while its receives waited to be polled"),
        Err(srq) => *srq,
    };
    let used = [server.receive(0, b"first")?.0, server.receive(0, b"second")?.0];
    server.close(4, &used)
}

/// The purge moves the entries of the others, one of which has been dropped.
fn reset_returns_only_its_own(device: &Device) -> Outcome {
    let mut server = Server::stocked(device, 8, 3)?;
    for client in [2, 0, 1, 0, 2, 0] {
        server.send(client, &[client as u8])?;
        // Soft-RoCE acknowledges before it completes the receive.
        std::thread::sleep(SILENCE);
    }
    server.qps.pop();
    let own = server.qps[0].reset(&mut server.cq)?;
    ensure!(own.iter().all(|done| done.is_ok() && done.tag() == 0), "the reset returned {own:?}");
    let mut used: BTreeSet<_> = own.iter().map(|done| done.id()).collect();
    for client in [2, 1, 2] {
        used.insert(server.receive(client, &[client as u8])?.0);
    }
    equal("the number of different receives", used.len(), 6)?;
    server.close(8, &Vec::from_iter(used))
}

fn draining_keeps_other_events(device: &Device) -> Outcome {
    let mut server = Server::stocked(device, 2, 1)?;
    server.srq.set_limit(2)?;
    server.send(0, b"x")?;
    ensure!(bareverbs::uverbs::wait_readable(device.event_fd(), PATIENCE)?, "the limit event did not come");
    server.qps.clear();
    ensure!(
        bareverbs::uverbs::wait_readable(device.event_fd(), SILENCE)?,
        "the descriptor is no longer readable"
    );
    equal(
        "the event",
        device.next_event(SILENCE)?.map(|event| event.kind),
        Some(EventKind::SharedReceiveQueueLimit),
    )?;
    ensure!(!bareverbs::uverbs::wait_readable(device.event_fd(), SILENCE)?, "the descriptor stays readable");
    Ok(())
}
