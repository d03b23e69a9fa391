//! The bandwidth tests: as many messages in flight as the queues hold.
//!
//! A plain write tells its target nothing, so `--verify` sends writes in rounds. A notice follows each round,
//! and the next waits until the target has checked it and answered.
//!
//! UC and UD drop a send that finds no receive, so their receiver grants credit, and what is counted has arrived.

use anyhow::{Result, ensure};
use bareverbs::{Completion, Request};

use super::Verb;
use super::link::{Flow, Link};
use super::messages::{Messages, Route};
use super::pipe::{Pipe, Queue};
use crate::bench::meter::{Allowance, Budget, Measurement, Schedule, Stopwatch};
use crate::bench::patience::Patience;

/// A notice's immediate is the number of writes in its round, and an answer's is this.
const ANSWER: u32 = 0;
/// How often credit is granted while a receive queue is used up once.
const CREDITS_PER_QUEUE: u32 = 4;
/// So that one busy queue pair cannot keep the others from being refilled.
const COMPLETIONS_PER_TURN: usize = 64;

/// How far one queue pair has come, counted in messages.
#[derive(Debug, Clone, Copy, Default)]
struct Tally {
    posted: u64,
    /// The slot of the next message.
    slot: usize,
    /// Up to the latest request that will complete.
    signalled: u64,
    completed: u64,
    /// Where the present phase ends.
    quota: u64,
    /// Of the verified writes, those that the peer has been told of, and those that it has checked.
    announced: u64,
    checked: u64,
    received: u64,
    /// Of the unreliable sends, those whose receives are known to be posted again.
    credited: u64,
}

/// One side of a stream, which may send, receive or both.
pub struct Stream<'a> {
    link: &'a mut Link,
    tallies: Vec<Tally>,
    in_rounds: bool,
    on_credit: bool,
}

impl<'a> Stream<'a> {
    pub fn new(link: &'a mut Link) -> Self {
        let in_rounds = link.messages.verify && link.verb == Verb::Write;
        let on_credit = link.verb == Verb::Send && !link.transport.is_reliable();
        Self { tallies: vec![Tally::default(); link.flows.len()], link, in_rounds, on_credit }
    }

    /// Warms up, and then times a stream of this side's own.
    pub fn send(&mut self, schedule: &Schedule, patience: &mut Patience) -> Result<Measurement> {
        self.pump(schedule.warm_up, schedule.interval_ns, patience)?;
        Measurement::of(|| self.pump(schedule.run, schedule.interval_ns, patience))
    }

    /// How many messages each queue pair has sent.
    pub fn sent(&self) -> Vec<u64> {
        self.tallies.iter().map(|tally| tally.completed).collect()
    }

    /// Serves the peer's stream until `is_over`.
    pub fn receive(&mut self, patience: &mut Patience, mut is_over: impl FnMut(&Self) -> bool) -> Result<()> {
        patience.progress();
        while !is_over(self) {
            if self.poll()? {
                patience.progress();
            } else {
                self.idle(patience)?;
            }
        }
        Ok(())
    }

    /// How many messages have been received, on all queue pairs.
    pub fn received(&self) -> u64 {
        self.tallies.iter().map(|tally| tally.received).sum()
    }

    /// Takes in what is left of a stream in which each of the peer's queue pairs has `sent` so many messages.
    pub fn settle(&mut self, sent: &[u64], patience: &mut Patience) -> Result<()> {
        ensure!(sent.len() == self.tallies.len(), "the peer reports on {} queue pairs", sent.len());
        if self.link.verb == Verb::Send || self.in_rounds {
            let total = sent.iter().fold(0, |total: u64, &count| total.saturating_add(count));
            self.receive(patience, |stream| stream.received() >= total)?;
            ensure!(self.received() == total, "{} messages arrived, but {total} were sent", self.received());
        } else if self.link.verb == Verb::Atomic && self.link.messages.verify {
            for (flow, &count) in self.link.flows.iter().zip(sent) {
                self.link.messages.check_counter(&flow.route, count)?;
            }
        }
        Ok(())
    }

    /// Sends until the budget is spent and all has completed, and returns the number of messages.
    #[inline(never)]
    fn pump(&mut self, budget: Budget, interval_ns: Option<f64>, patience: &mut Patience) -> Result<u64> {
        let (mut allowance, watch) = (Allowance::from(budget), Stopwatch::start());
        let before = self.sent();
        let needs_clock = interval_ns.is_some() || allowance.end_ns != u64::MAX;
        self.tallies
            .iter_mut()
            .for_each(|tally| tally.quota = tally.posted.saturating_add(allowance.messages));
        patience.progress();
        loop {
            let now = if needs_clock { watch.elapsed_ns() } else { 0 };
            if now >= allowance.end_ns {
                allowance.end_ns = u64::MAX;
                for (tally, &before) in self.tallies.iter_mut().zip(&before) {
                    // One more request, a signalled one, completes those that were not.
                    tally.quota =
                        tally.posted + u64::from(tally.posted > tally.signalled || tally.posted == before);
                }
            }
            let due = interval_ns.map(|interval| (now as f64 / (interval * before.len() as f64)) as u64 + 1);
            let (mut is_finished, mut is_waiting) = (true, false);
            for (index, before) in before.iter().enumerate() {
                let tally = &mut self.tallies[index];
                let mut limit = due.map_or(tally.quota, |due| tally.quota.min(before + due));
                if self.on_credit && limit > tally.credited + u64::from(self.link.rx_depth) {
                    (limit, is_waiting) = (tally.credited + u64::from(self.link.rx_depth), true);
                }
                refill(self.link, index, tally, limit, self.in_rounds)?;
                let done = if self.in_rounds { tally.checked.min(tally.completed) } else { tally.completed };
                is_finished &= done == tally.quota;
                is_waiting |= done < tally.posted;
            }
            if is_finished {
                return Ok(self.sent().iter().zip(&before).map(|(after, before)| after - before).sum());
            }
            if self.poll()? || !is_waiting {
                patience.progress();
                patience.check_peer()?;
            } else {
                self.idle(patience)?;
            }
        }
    }

    /// Handles the completions that are there, and returns whether there were any.
    #[inline(always)]
    fn poll(&mut self) -> Result<bool> {
        for handled in 0..COMPLETIONS_PER_TURN {
            let Some(completion) = self.link.completions.cq.poll() else { return Ok(handled > 0) };
            self.handle(&completion)?;
        }
        Ok(true)
    }

    #[inline(always)]
    fn idle(&mut self, patience: &mut Patience) -> Result<()> {
        if let Some(completion) = self.link.completions.idle(patience)? {
            patience.progress();
            self.handle(&completion)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn handle(&mut self, completion: &Completion) -> Result<()> {
        completion.check()?;
        let index = completion.tag() as usize;
        let (flow, tally, messages) =
            (&mut self.link.flows[index], &mut self.tallies[index], &mut self.link.messages);
        if !completion.is_receive() {
            if messages.verify {
                for number in tally.completed..completion.id() {
                    messages.check_fetched(&flow.route, number, slot_of(messages, number))?;
                }
            }
            tally.completed = tally.completed.max(completion.id());
            return Ok(());
        }
        let slot = completion.id() as usize;
        if self.in_rounds {
            take_notice(flow, tally, messages, completion.immediate())?;
        } else if let Some(credit) = completion.immediate() {
            tally.credited += u64::from(credit);
        } else {
            if messages.verify {
                messages.check_received(&flow.route, tally.received, slot, completion.received_len())?;
            }
            tally.received += 1;
        }
        messages.post_receive(&mut flow.qp, &flow.route, slot)?;
        if self.on_credit && completion.immediate().is_none() {
            let step = self.link.rx_depth.div_ceil(CREDITS_PER_QUEUE);
            if tally.received.is_multiple_of(step.into()) {
                flow.qp.put(Request::send_with_immediate((), step))?;
            }
        }
        Ok(())
    }
}

fn slot_of(messages: &Messages, number: u64) -> usize {
    (number % (messages.area / messages.stride) as u64) as usize * messages.stride
}

/// Posts what fits queue pair `index`, up to message `limit`.
#[inline(always)]
fn refill(link: &mut Link, index: usize, tally: &mut Tally, limit: u64, in_rounds: bool) -> Result<()> {
    let (depth, list, cq_mod) = (u64::from(link.tx_depth), u64::from(link.post_list), link.cq_mod.into());
    let (Flow { qp, route }, messages) = (&mut link.flows[index], &mut link.messages);
    let limit = match in_rounds {
        true if tally.announced > tally.checked => return Ok(()),
        true => limit.min(tally.checked + depth),
        false => limit,
    };
    let end = limit.min(tally.completed + depth);
    if list == 1 {
        post_run(qp, messages, route, tally, (end, limit), cq_mod)?;
    }
    // A short list goes only if no completion is coming to make room for a whole one.
    while tally.posted < end
        && (end - tally.posted >= list || end == limit || tally.signalled <= tally.completed)
    {
        let bounds = (end.min(tally.posted + list), limit);
        match qp {
            Pipe::Connected(qp) => post_run(&mut qp.batch(), messages, route, tally, bounds, cq_mod)?,
            Pipe::Addressed(qp) => post_run(&mut qp.batch(), messages, route, tally, bounds, cq_mod)?,
        }
    }
    if in_rounds && tally.posted >= limit && tally.posted > tally.announced {
        qp.put(Request::send_with_immediate((), (tally.posted - tally.announced) as u32).id(tally.posted))?;
        (tally.announced, tally.signalled) = (tally.posted, tally.posted);
    }
    Ok(())
}

/// Posts the messages up to `end`. The one before `limit` is signalled, since none may follow it.
#[inline(always)]
fn post_run(
    queue: &mut impl Queue,
    messages: &mut Messages,
    route: &Route,
    tally: &mut Tally,
    (end, limit): (u64, u64),
    cq_mod: u64,
) -> Result<()> {
    let Tally { mut posted, mut slot, mut signalled, .. } = *tally;
    while posted < end {
        if messages.verify {
            messages.prepare(route, posted, slot)?;
        }
        let signal = posted + 1 - signalled >= cq_mod || posted + 1 == limit;
        messages.post(queue, route, (posted, slot), signal).map_err(bareverbs::Error::from)?;
        (posted, slot) = (posted + 1, messages.next_slot(slot));
        if signal {
            signalled = posted;
        }
    }
    (tally.posted, tally.slot, tally.signalled) = (posted, slot, signalled);
    Ok(())
}

/// Checks and answers a round of the peer's writes, or notes its answer to a round of ours.
#[cold]
fn take_notice(
    flow: &mut Flow,
    tally: &mut Tally,
    messages: &mut Messages,
    notice: Option<u32>,
) -> Result<()> {
    let slots = messages.area / messages.stride;
    match notice {
        Some(ANSWER) => tally.checked = tally.announced,
        Some(count) if count as usize <= slots => {
            for number in tally.received..tally.received + u64::from(count) {
                messages.check_arrived(&flow.route, number, slot_of(messages, number), messages.size)?;
            }
            tally.received += u64::from(count);
            flow.qp.put(Request::send_with_immediate((), ANSWER))?;
        }
        _ => anyhow::bail!("verification failed: the notice {notice:?} stands for no round of writes"),
    }
    Ok(())
}
