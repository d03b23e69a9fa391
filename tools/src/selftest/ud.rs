//! Unreliable datagrams, and the address handles that they are sent through.

use anyhow::{Result, ensure};
use bareverbs::{
    Access, CompletionQueue, ConnectOptions, DatagramQueuePair, Descriptor, Destination, Device, Operation,
    QpOptions, Refusal, Request, SrqOptions,
};

use crate::selftest::support::*;

pub const CASES: &[Case] = cases![
    send_sizes,
    many_destinations,
    reply_to_the_sender,
    wrong_key_is_dropped,
    shared_receives,
    ready_again_after_reset,
    refusals,
];

const HEADER: usize = DatagramQueuePair::HEADER_BYTES;

struct Socket {
    qp: DatagramQueuePair,
    cq: CompletionQueue,
}

impl Socket {
    fn new(device: &Device) -> Result<Self> {
        let cq = device.completion_queue(64)?;
        let qp =
            device.datagram_queue_pair(&cq, &QpOptions::new().send_depth(5).receive_depth(8).key(0x1234))?;
        Ok(Self { qp, cq })
    }

    fn send(&mut self, to: &Destination, data: &[u8]) -> Outcome {
        let handle = self.qp.address_handle(to)?;
        self.qp.post(&handle, Request::send(filled(self.qp.device(), data)?).id(1))?;
        self.cq.success(1, Operation::Send).map(drop)
    }

    fn listen(&mut self, len: usize) -> Outcome {
        Ok(self.qp.post_receive(2, self.qp.device().alloc(HEADER + len)?)?)
    }

    /// The next datagram is `data`. Returns its sender.
    fn hear(&mut self, data: &[u8]) -> Result<Destination> {
        let mut done = self.cq.success(2, Operation::Receive)?;
        equal("the length", done.received_len(), HEADER + data.len())?;
        let buffer = done.take_buffer().map_or_else(Vec::new, |buffer| buffer.to_vec());
        let sender = self.qp.sender(&done, &buffer)?;
        same_bytes("the datagram", &buffer[HEADER..], data)?;
        Ok(sender)
    }
}

fn send_sizes(device: &Device) -> Outcome {
    let (mut a, mut b) = (Socket::new(device)?, Socket::new(device)?);
    let to = Destination::from_text(&b.qp.destination().to_text())?;
    let mtu = to.endpoint.mtu.bytes() as usize;
    for len in [1, 3, 32, 65, mtu - 1, mtu] {
        let data = pattern(len as u64, len);
        b.listen(len)?;
        a.send(&to, &data)?;
        b.hear(&data)?;
    }
    Ok(())
}

/// Inline, with immediates, in batches, and around the ring several times.
fn many_destinations(device: &Device) -> Outcome {
    let mut sender = Socket::new(device)?;
    let mut peers = (0..3).map(|_| Socket::new(device)).collect::<Result<Vec<_>>>()?;
    let handles = peers
        .iter()
        .map(|peer| sender.qp.address_handle(&peer.qp.destination()))
        .collect::<Result<Vec<_>, _>>()?;
    for round in 0..12 {
        let data = |index: usize| pattern(round * 3 + index as u64, 1 + 25 * index);
        peers.iter_mut().try_for_each(|peer| peer.listen(64))?;
        let mut batch = sender.qp.batch();
        for (index, handle) in handles.iter().enumerate() {
            batch
                .post(
                    handle,
                    Request::send_with_immediate(data(index).as_slice(), index as u32).id(index as u64),
                )
                .map_err(bareverbs::Error::from)?;
        }
        drop(batch);
        for (index, peer) in peers.iter_mut().enumerate() {
            drop(sender.cq.success(index as u64, Operation::Send)?);
            let done = peer.cq.success(2, Operation::Receive)?;
            equal("the immediate", done.immediate(), Some(index as u32))?;
            same_bytes("the datagram", &returned(done)?[HEADER..][..data(index).len()], &data(index))?;
        }
    }
    Ok(())
}

/// With a global route header, and on InfiniBand also without.
fn reply_to_the_sender(device: &Device) -> Outcome {
    let (mut client, mut server) = (Socket::new(device)?, Socket::new(device)?);
    for global in [false, true] {
        server.listen(4)?;
        client.listen(4)?;
        let handle = client
            .qp
            .address_handle_with(&server.qp.destination(), &ConnectOptions::new().global_route(global))?;
        client.qp.post(&handle, Request::send(b"ping").id(1))?;
        drop(client.cq.success(1, Operation::Send)?);
        let sender = server.hear(b"ping")?;
        if global {
            // On InfiniBand, a datagram that came with a route header is answered with one.
            let mut expected = client.qp.destination();
            expected.endpoint.needs_global_route = expected.endpoint.lid != 0;
            equal("the sender", sender, expected)?;
        }
        server.send(&sender, b"pong")?;
        equal("the replier", client.hear(b"pong")?.endpoint.qp_number, server.qp.number())?;
    }
    Ok(())
}

fn wrong_key_is_dropped(device: &Device) -> Outcome {
    let (mut a, mut b) = (Socket::new(device)?, Socket::new(device)?);
    let (right, mut wrong) = (b.qp.destination(), b.qp.destination());
    wrong.key += 1;
    b.listen(5)?;
    a.send(&wrong, b"wrong")?;
    a.send(&right, b"right")?;
    b.hear(b"right").map(drop)
}

fn shared_receives(device: &Device) -> Outcome {
    let (mut sender, mut cq) = (Socket::new(device)?, device.completion_queue(16)?);
    let mut srq = device.shared_receive_queue(&cq, &SrqOptions::new().depth(4))?;
    let options = QpOptions::new().send_depth(1).shared_receives(srq.handle().clone());
    for id in 0..2 {
        let qp = device.datagram_queue_pair(&cq, &options)?;
        srq.post_receive(id, device.alloc(HEADER + 2)?)?;
        sender.send(&qp.destination(), b"hi")?;
        let done = cq.success(id, Operation::Receive)?;
        equal("the queue pair", done.qp_number(), qp.number())?;
        same_bytes("the datagram", &returned(done)?[HEADER..], b"hi")?;
    }
    Ok(())
}

fn ready_again_after_reset(device: &Device) -> Outcome {
    let (mut a, mut b) = (Socket::new(device)?, Socket::new(device)?);
    a.listen(1)?;
    a.qp.fail()?;
    equal("the number of receives that came back", a.qp.reset(&mut a.cq)?.len(), 1)?;
    b.listen(5)?;
    a.send(&b.qp.destination(), b"again")?;
    b.hear(b"again").map(drop)
}

fn refusals(device: &Device) -> Outcome {
    let (mut a, other) = (Socket::new(device)?, Socket::new(&device.with_new_domain()?)?);
    let to = other.qp.destination();
    let (handle, foreign) = (a.qp.address_handle(&to)?, other.qp.address_handle(&to)?);
    let mut refusal = |handle, request| a.qp.post(handle, request).err().map(|error| error.refusal());
    let long = refusal(&handle, Request::send(device.alloc(to.endpoint.mtu.bytes() as usize + 1)?));
    ensure!(matches!(long, Some(Refusal::TooLong { .. })), "a datagram beyond the MTU gives {long:?}");
    let write = refusal(&handle, Request::write(device.alloc(8)?, device.expose(8, Access::WRITE)?.remote()));
    ensure!(matches!(write, Some(Refusal::NotOnTransport { .. })), "a write gives {write:?}");
    equal(
        "another domain's handle",
        refusal(&foreign, Request::send(device.alloc(8)?)),
        Some(Refusal::ForeignAddress),
    )
}
