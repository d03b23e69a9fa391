//! Sweeps of queue pairs that are connected or addressed by hand.

use std::time::Duration;

use bareverbs::{
    Access, Buffer, CompletionQueue, ConnectOptions, Device, QpOptions, QueuePair, Request, SrqOptions,
    Transport, Window,
};
use bareverbs_tests::soft::pattern;

use crate::stage::{FOR_EVER, Outcome, Stage};
use crate::sweep::sweep;

/// On `soft0` only a message that is lost runs into this.
pub fn hasty() -> ConnectOptions {
    ConnectOptions::new().ack_timeout(Duration::from_micros(10)).retries(1)
}

pub fn shallow() -> QpOptions {
    QpOptions::new().send_depth(8).receive_depth(8)
}

struct End {
    qp: QueuePair,
    cq: CompletionQueue,
    device: Device,
}

impl End {
    fn new(stage: &Stage, side: usize, options: &QpOptions) -> Outcome<Self> {
        let device = stage.open(side)?.with_new_domain()?;
        let mut cq = device.completion_queue(16)?;
        cq.moderate(0, Duration::ZERO)?;
        stage.step();
        Ok(Self { qp: device.queue_pair(&cq, options)?, cq, device })
    }

    fn next(&mut self, stage: &Stage) -> Outcome<Vec<u8>> {
        stage.settle(self.cq.wait(FOR_EVER)?)
    }

    fn run(&mut self, stage: &Stage, request: Request<Buffer>) -> Outcome<Vec<u8>> {
        stage.step();
        stage.posted(self.qp.post(request))?;
        self.next(stage)
    }

    fn receive(&mut self, stage: &Stage, len: usize) -> Outcome {
        stage.posted(self.qp.post_receive(0, stage.lend(&self.device, len, 0)?))
    }
}

/// Connects two ends, runs `traffic`, and resets both whatever has happened.
fn connected(
    stage: &Stage,
    options: &QpOptions,
    traffic: impl FnOnce(&mut End, &mut End) -> Outcome,
) -> Outcome {
    let (mut near, mut far) = (End::new(stage, 0, options)?, End::new(stage, 1, options)?);
    stage.step();
    near.qp.connect_with(&far.qp.endpoint(), &hasty())?;
    far.qp.connect_with(&near.qp.endpoint(), &hasty())?;
    let outcome = traffic(&mut near, &mut far);
    for mut end in [near, far] {
        stage.settle_all(end.qp.reset(&mut end.cq)?);
    }
    outcome
}

#[test]
fn reliable_connections() {
    sweep(2, |stage| {
        connected(stage, &shallow(), |near, far| {
            let (exposed, device) = (far.device.expose(40_000, Access::all())?, near.device.clone());
            let (remote, lend) = (exposed.remote(), |len, seed| stage.lend(&device, len, seed));
            (0..4).try_for_each(|_| far.receive(stage, 40_000))?;
            near.run(stage, Request::send(lend(40_000, 1)?))?;
            assert_eq!(far.next(stage)?, pattern(40_000, 1));
            near.run(stage, Request::send_with_immediate(lend(8, 2)?, 7))?;
            assert_eq!(far.next(stage)?[..8], pattern(8, 2));
            near.run(stage, Request::write_with_immediate(lend(8, 3)?, remote, 7))?;
            far.next(stage)?;

            stage.posted(near.qp.batch().post(Request::write(lend(40_000, 4)?, remote).unsignalled()))?;
            near.run(stage, Request::read(lend(40_000, 0)?, remote))?;
            assert_eq!(near.next(stage)?, pattern(40_000, 4));
            let word = near.run(stage, Request::fetch_add(lend(8, 0)?, remote, 1))?;
            assert_eq!(word, pattern(8, 4));
            assert_ne!(near.run(stage, Request::compare_swap(lend(8, 0)?, remote, 0, 0))?, word);

            let mut bytes = pattern(64, 5);
            let registered =
                device.register(&mut bytes).inspect_err(|_| assert_eq!(bytes, pattern(64, 5)))?;
            drop(registered);
            near.qp.query()?;
            stage.posted(near.qp.post(Request::send(lend(8, 6)?)))?;
            near.next(stage)?;
            far.receive(stage, 8)?;
            Ok(far.qp.fail()?)
        })
    });
}

#[test]
fn windows_and_sync_events() {
    fn traffic(stage: &Stage, near: &mut End, far: &mut End, window: &mut Option<Window>) -> Outcome {
        let window = window.insert(far.device.window()?);
        for by_peer in [false, true] {
            stage.step();
            let remote =
                stage.posted(far.qp.post_bind(1, window, stage.lend(&far.device, 64, 0)?, Access::WRITE))?;
            far.next(stage)?;
            near.run(stage, Request::write(stage.lend(&near.device, 64, 1)?, remote))?;
            if by_peer {
                far.receive(stage, 8)?;
                near.run(
                    stage,
                    Request::send_with_invalidate(stage.lend(&near.device, 8, 0)?, remote.rkey()),
                )?;
            } else {
                far.qp.post_invalidate(2, window)?;
            }
            far.next(stage)?;
            assert_eq!(stage.take_back(window.release().expect("it is closed")), pattern(64, 1));
        }
        let event = far.device.sync_event()?;
        near.run(stage, event.export().add(stage.lend(&near.device, 8, 0)?, 1))?;
        assert_eq!(event.add(1)?, 1);
        Ok(())
    }
    sweep(2, |stage| {
        let mut window = None;
        let outcome =
            connected(stage, &shallow().windows(true), |near, far| traffic(stage, near, far, &mut window));
        let buffer = window.and_then(|window| window.close().ok()?);
        buffer.into_iter().for_each(|buffer| drop(stage.take_back(buffer.downcast().unwrap())));
        outcome
    });
}

#[test]
fn unreliable_connections() {
    sweep(2, |stage| {
        connected(stage, &shallow().transport(Transport::Uc), |near, far| {
            far.receive(stage, 64)?;
            near.run(stage, Request::send(stage.lend(&near.device, 64, 1)?))?;
            arrival(stage, &mut far.cq, |bytes| assert_eq!(bytes, pattern(64, 1)))
        })
    });
}

/// Within one process an unreliable message has arrived, or been lost, when its send completes.
fn arrival(stage: &Stage, cq: &mut CompletionQueue, check: impl FnOnce(&[u8])) -> Outcome {
    match cq.poll() {
        Some(done) => check(&stage.settle(done)?),
        None => assert!(stage.has_struck(), "the message was lost for no reason"),
    }
    Ok(())
}

#[test]
fn datagrams_and_dynamic_connections() {
    sweep(2, |stage| {
        let (near, far) = (stage.open(0)?, stage.open(1)?);
        let (mut sends, mut receives) = (near.completion_queue(64)?, far.completion_queue(64)?);
        let mut shared = far.shared_receive_queue(&receives, &SrqOptions::new().depth(4))?;
        let mut initiator = near.dc_initiator_with(&sends, &shallow(), &hasty())?;
        let mut sender = near.datagram_queue_pair(&sends, &shallow())?;
        let mut traffic = || -> Outcome {
            let target = far.dc_target(&shared, &shallow())?;
            let receiver =
                far.datagram_queue_pair(&receives, &shallow().shared_receives(shared.handle().clone()))?;
            (0..3).try_for_each(|id| stage.posted(shared.post_receive(id, stage.lend(&far, 128, 0)?)))?;
            shared.set_limit(1)?;
            stage.step();
            let address = initiator.address_handle(&target.destination())?;
            stage.posted(initiator.post(&address, Request::send(stage.lend(&near, 128, 1)?)))?;
            stage.settle(sends.wait(FOR_EVER)?)?;
            assert_eq!(stage.settle(receives.wait(FOR_EVER)?)?, pattern(128, 1));
            stage.step();
            let address = sender.address_handle(&receiver.destination())?;
            stage.posted(sender.post(&address, Request::send(stage.lend(&near, 88, 2)?)))?;
            stage.settle(sends.wait(FOR_EVER)?)?;
            arrival(stage, &mut receives, |bytes| assert_eq!(bytes[40..], pattern(88, 2)))
        };
        let outcome = traffic();
        stage.settle_all(initiator.reset(&mut sends)?);
        stage.settle_all(sender.reset(&mut sends)?);
        stage.settle_all(std::iter::from_fn(|| receives.poll()));
        stage.settle_all(shared.close().into_iter().flatten());
        outcome
    });
}
