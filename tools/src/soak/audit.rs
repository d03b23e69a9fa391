//! The checks that need both ends of a connection: that it keeps moving, and that nothing is missing at the end.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::protocol::{Flow, Layer, WorkerId};

/// A worker, its peer, and their connection.
type Name = (WorkerId, WorkerId, Layer);

struct End {
    /// `None` until the worker has the connection.
    flow: Option<Flow>,
    /// When `sent` and `received` last changed.
    moved: [Instant; 2],
    is_draining: bool,
}

/// Every end of a connection that should exist, or whose peer has been killed and that has yet to notice.
#[derive(Default)]
pub struct Audit {
    ends: BTreeMap<Name, End>,
    live: Vec<WorkerId>,
}

impl Audit {
    pub fn admit(&mut self, id: WorkerId) {
        for (&other, layer) in self.live.iter().flat_map(|other| Layer::ALL.map(|layer| (other, layer))) {
            for name in [(id, other, layer), (other, id, layer)] {
                self.ends.insert(name, End { flow: None, moved: [Instant::now(); 2], is_draining: false });
            }
        }
        self.live.push(id);
    }

    pub fn bury(&mut self, id: WorkerId) {
        self.live.retain(|&other| other != id);
        self.ends.retain(|&(owner, ..), _| owner != id);
    }

    pub fn note(&mut self, id: WorkerId, flows: &[Flow], is_draining: bool) {
        self.ends.retain(|&(owner, peer, layer), end| {
            if owner != id {
                return true;
            }
            let flow = flows.iter().find(|flow| (flow.peer, flow.layer) == (peer, layer)).copied();
            let counts = |flow: Option<Flow>| flow.map_or([0; 2], |flow| [flow.sent, flow.received]);
            for ((before, after), moved) in counts(end.flow).into_iter().zip(counts(flow)).zip(&mut end.moved)
            {
                if before != after {
                    *moved = Instant::now();
                }
            }
            (end.flow, end.is_draining) = (flow, is_draining);
            flow.is_some() || self.live.contains(&peer)
        });
    }

    /// Whether every live pair has exchanged messages, and every death has been noticed.
    pub fn is_settled(&self) -> bool {
        self.ends.iter().all(|((_, peer, _), end)| {
            self.live.contains(peer) && end.flow.is_some_and(|flow| flow.sent > 0 && flow.received > 0)
        })
    }

    pub fn check_moving(&self, patience: Duration) -> Result<()> {
        for (&(id, peer, layer), end) in &self.ends {
            let Some(still) = end.moved.iter().position(|moved| moved.elapsed() > patience) else { continue };
            let what = match end.flow {
                _ if !self.live.contains(&peer) => "has not noticed the death of",
                None => "has had no connection with",
                Some(_) => ["has sent nothing to", "has received nothing from"][still],
            };
            bail!("a connection has hung: process {id} {what} process {peer} on {layer} for {patience:?}");
        }
        Ok(())
    }

    /// Fails until every worker has stopped sending, and all that it has sent has arrived and completed.
    pub fn check_drained(&self) -> Result<()> {
        for (&(id, peer, layer), end) in &self.ends {
            let theirs = self.ends.get(&(peer, id, layer)).and_then(|end| end.flow);
            let (Some(Flow { sent, in_flight, .. }), Some(Flow { received, .. }), true) =
                (end.flow, theirs, end.is_draining)
            else {
                bail!("process {id} has not wound down its connection with process {peer} on {layer}");
            };
            if sent != received || in_flight > 0 {
                bail!(
                    "messages were lost: process {id} has sent {sent} on {layer}, of which {in_flight} have not \
                     completed, and process {peer} has received {received}"
                );
            }
        }
        Ok(())
    }
}
