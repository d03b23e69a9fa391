//! A worker's xio traffic: it sends requests to its elders, and answers those of later workers.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use bareverbs::Device;
use bareverbs_xio::{
    ConnectionId, Context, ContextOptions, Event, Listener, Message, Server, SessionOptions,
};

use super::protocol::{Briefing, Flow, Layer, Totals, WorkerId};
use super::record::Key;

const WINDOW: u64 = 64;
const SMALL_BYTES: usize = 128;
/// Mostly beyond what travels in a send, so that the peer reads it.
const LARGE_BYTES: usize = 16 << 10;
const LARGE_EVERY: u64 = 256;

pub struct Calls {
    pub context: Context,
    pub listener: Listener,
    ends: HashMap<ConnectionId, End>,
    id: WorkerId,
    seed: u64,
}

struct End {
    peer: WorkerId,
    is_client: bool,
    is_up: bool,
    key: Key,
    sent: u64,
    received: u64,
}

impl Calls {
    pub fn new(device: &Device, briefing: &Briefing) -> Result<Self> {
        // The supervisor alone decides how long is too long.
        let patient = || SessionOptions::new().connect_timeout(Duration::MAX).keepalive(None);
        let options = ContextOptions::new().max_connections(2 * u32::from(briefing.processes));
        let mut context = Context::with_options(device, &options)?;
        let listener = context.bind_with("rdma://127.0.0.1:0", &Server::new(&patient()))?;
        let mut ends = HashMap::new();
        for elder in &briefing.elders {
            let key = Key::new(!briefing.seed, briefing.id, elder.id);
            let end = End { peer: elder.id, is_client: true, is_up: false, key, sent: 0, received: 0 };
            ends.insert(context.connect_with(&elder.xio, &patient())?, end);
        }
        Ok(Self { context, listener, ends, id: briefing.id, seed: briefing.seed })
    }

    /// Keeps a window of requests in flight to each elder.
    pub fn fill(&mut self) -> Result<()> {
        let mut record = [0; LARGE_BYTES];
        self.context.batch(|context| {
            for (&connection, end) in self.ends.iter_mut().filter(|(_, end)| end.is_client && end.is_up) {
                while end.sent - end.received < WINDOW {
                    let most = if end.sent.is_multiple_of(LARGE_EVERY) { LARGE_BYTES } else { SMALL_BYTES };
                    let record = &mut record[..end.key.length(end.sent, most)];
                    end.key.stamp(end.sent, record);
                    let request = Message::new().with_copy(record).with_header(self.id.to_le_bytes());
                    match context.request(connection, request) {
                        Ok(_) => end.sent += 1,
                        Err(refusal) if refusal.kind() == bareverbs_xio::ErrorKind::Closed => break,
                        Err(refusal) => bail!("xio has refused a request to process {}: {refusal}", end.peer),
                    }
                }
            }
            Ok(())
        })
    }

    /// Handles the events that there are, and adds the connections that have ended to `lost`. Returns whether there
    /// were any.
    pub fn turn(&mut self, totals: &mut Totals, lost: &mut Vec<(WorkerId, String)>) -> Result<bool> {
        let (Self { context, ends, id, seed, .. }, mut outcome) = (self, Ok(()));
        let count = context.run_once(Duration::ZERO, |context, event| {
            if outcome.is_ok() {
                outcome = handle(context, event, ends, (*id, *seed), totals, lost);
            }
            Ok(())
        })?;
        outcome.map(|()| count > 0)
    }

    pub fn flows(&self) -> impl Iterator<Item = Flow> {
        self.ends.values().map(|&End { peer, sent, received, .. }| Flow {
            peer,
            layer: Layer::Xio,
            sent,
            received,
            in_flight: (sent - received) as usize,
        })
    }
}

fn handle(
    context: &mut Context,
    event: Event,
    ends: &mut HashMap<ConnectionId, End>,
    (id, seed): (WorkerId, u64),
    totals: &mut Totals,
    lost: &mut Vec<(WorkerId, String)>,
) -> Result<()> {
    match event {
        Event::Connected(connection) => {
            ends.get_mut(&connection).into_iter().for_each(|end| end.is_up = true)
        }
        Event::Request(request) => {
            let peer =
                WorkerId::from_le_bytes(request.header().try_into().context("a request has no sender")?);
            let end = ends.entry(request.connection()).or_insert_with(|| End {
                peer,
                is_client: false,
                is_up: true,
                key: Key::new(!seed, peer, id),
                sent: 0,
                received: 0,
            });
            end.key
                .check(end.received, &request.data())
                .with_context(|| format!("xio, from process {peer}"))?;
            (end.received, end.sent) = (end.received + 1, end.sent + 1);
            let (responder, echo) = request.into_message();
            context.respond(responder, echo).map_err(bareverbs_xio::Error::from)?;
        }
        Event::Response(response) => {
            let end = ends.get_mut(&response.connection()).context("a response has no connection")?;
            end.key
                .check(end.received, &response.data())
                .with_context(|| format!("xio, from process {}", end.peer))?;
            end.received += 1;
            totals.operations += 1;
            totals.bytes += 2 * response.data_len() as u64;
        }
        Event::Failed { connection, is_response: false, .. } => {
            let end =
                ends.get_mut(&connection).context("a request has failed after its connection closed")?;
            (end.received, end.is_up) = (end.received + 1, false);
        }
        Event::Closed { connection, error, .. } => {
            let Some(End { peer, sent, received, .. }) = ends.remove(&connection) else { return Ok(()) };
            ensure!(
                sent == received,
                "of {sent} xio requests to process {peer}, {received} have had an outcome"
            );
            lost.push((
                peer,
                error.map_or_else(|| "xio has closed it".to_owned(), |error| error.to_string()),
            ));
        }
        _ => {}
    }
    Ok(())
}
