//! A sweep of queues that a peer rings and waits on.

use bareverbs::{CqOptions, Device, Request};
use bareverbs_peer::{CpuExecutor, List, Op, PeerCompletionQueue, PeerContext, PeerQueuePair, Position};
use bareverbs_tests::soft::pattern;

use crate::stage::{FOR_EVER, Outcome, Stage};
use crate::sweep::sweep;
use crate::verbs::{hasty, shallow};

struct End {
    qp: PeerQueuePair,
    cq: PeerCompletionQueue,
    device: Device,
}

fn traffic(stage: &Stage, peer: &PeerContext, [near, far]: &mut [End; 2]) -> Outcome {
    let (mut executor, mut list, mut storage) = (CpuExecutor::new()?, List::new(peer), [Op::default(); 3]);
    near.qp.connect_with(&far.qp.endpoint(), &hasty())?;
    far.qp.connect_with(&near.qp.endpoint(), &hasty())?;
    (0..3).try_for_each(|id| stage.posted(far.qp.post_receive(id, stage.lend(&far.device, 64, 0)?)))?;
    for round in 1..=2 {
        stage.step();
        stage.posted(near.qp.post(Request::send(stage.lend(&near.device, 64, round)?)))?;
        list.send(near.qp.commit(&mut storage)?);
        list.wait(near.cq.peek(Position::NEXT, &mut storage)?);
        executor.submit(&mut list)?;
        stage.settle(near.cq.wait(FOR_EVER)?)?;

        stage.step();
        list.wait(far.cq.peek(Position::NEXT, &mut storage)?);
        executor.submit(&mut list)?;
        executor.synchronize(FOR_EVER)?;
        assert_eq!(stage.settle(far.cq.wait(FOR_EVER)?)?, pattern(64, round));
    }
    stage.posted(near.qp.post(Request::send(stage.lend(&near.device, 64, 0)?)))?;
    let commit = near.qp.commit(&mut storage)?;
    stage.settle_all(near.qp.rollback(commit).map_err(bareverbs::Error::from)?);
    Ok(())
}

#[test]
fn commits_peeks_and_rollbacks() {
    sweep(2, |stage| {
        let peer = PeerContext::cpu();
        let end = |side| {
            let device = stage.open(side)?;
            stage.step();
            let cq = peer.completion_queue(&device, &CqOptions::new().capacity(16))?;
            Outcome::Ok(End { qp: peer.queue_pair(&device, &cq, &shallow())?, cq, device })
        };
        let mut ends = [end(0)?, end(1)?];
        let outcome = traffic(stage, &peer, &mut ends);
        for mut end in ends {
            stage.settle_all(end.qp.rollback_unsubmitted()?);
            stage.settle_all(end.qp.reset(&mut end.cq)?);
        }
        outcome
    });
}
