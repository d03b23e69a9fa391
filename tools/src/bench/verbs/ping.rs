//! The latency tests: one message at a time.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::Result;
use bareverbs::{ExposedBuffer, Refusal};

use super::Verb;
use super::link::{Completions, Flow, Link};
use super::messages::Messages;
use crate::bench::meter::{self, Measurement, Schedule, Trip};
use crate::bench::patience::Patience;

/// How long the rest of a write may take to land after its last byte. Nothing promises an order within one.
const SETTLING: Duration = Duration::from_secs(2);

/// One side of a ping-pong.
pub struct Player<'a> {
    flow: &'a mut Flow,
    completions: &'a mut Completions,
    messages: &'a mut Messages,
    verb: Verb,
    cq_mod: u32,
    until_signal: u32,
    sent: u64,
    /// The length of a message that was received while this side was waiting for something else.
    arrived: Option<usize>,
    /// Receives are posted again only once the answer is on its way.
    owes_receive: bool,
}

impl<'a> Player<'a> {
    pub fn new(link: &'a mut Link) -> Self {
        let Link { flows, completions, messages, verb, cq_mod, .. } = link;
        Self {
            flow: &mut flows[0],
            completions,
            messages,
            verb: *verb,
            cq_mod: *cq_mod,
            until_signal: *cq_mod,
            sent: 0,
            arrived: None,
            owes_receive: false,
        }
    }

    /// Times round trips that this side begins.
    pub fn serve(&mut self, schedule: &Schedule, patience: &mut Patience) -> Result<Measurement> {
        let memory = self.messages.memory.clone();
        let trip = if matches!(self.verb, Verb::Write | Verb::Send) { Trip::Half } else { Trip::Whole };
        let measurement = meter::latency(schedule, trip, patience, |number, patience| {
            self.hit(number, patience)?;
            self.wait(&memory, number, patience, || false).map(drop)
        })?;
        self.repay_receive().map(|()| measurement)
    }

    /// Times round trips that the peer begins, from one answer to the next.
    pub fn return_serve(&mut self, schedule: &Schedule, patience: &mut Patience) -> Result<Measurement> {
        let memory = self.messages.memory.clone();
        meter::latency(schedule, Trip::Half, patience, |number, patience| {
            self.wait(&memory, number, patience, || false)?;
            self.hit(number, patience)
        })
    }

    /// Answers the peer's writes or sends, until `is_over` says so for the number of answers given.
    pub fn answer(&mut self, patience: &mut Patience, is_over: impl Fn(u64) -> bool) -> Result<()> {
        let memory = self.messages.memory.clone();
        let mut number = 0;
        while self.wait(&memory, number, patience, || is_over(number))? {
            self.hit(number, patience)?;
            number += 1;
        }
        Ok(())
    }

    /// How many messages this side has sent.
    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// Sends message `number`.
    #[inline(always)]
    fn hit(&mut self, number: u64, patience: &mut Patience) -> Result<()> {
        if self.messages.verify {
            self.messages.prepare(&self.flow.route, number, 0)?;
        }
        if self.verb == Verb::Write {
            self.stamp(number)?;
        }
        self.until_signal -= 1;
        let signalled = self.until_signal == 0;
        if signalled {
            self.until_signal = self.cq_mod;
        }
        while let Err(refusal) =
            self.messages.post(&mut self.flow.qp, &self.flow.route, (number, 0), signalled)
        {
            self.make_room(refusal, patience)?;
        }
        self.sent = number + 1;
        self.repay_receive()
    }

    #[inline(always)]
    fn repay_receive(&mut self) -> Result<()> {
        if std::mem::take(&mut self.owes_receive) {
            self.messages.post_receive(&mut self.flow.qp, &self.flow.route, 0)?;
        }
        Ok(())
    }

    /// A write announces itself by its last byte, which counts from 1 as in perftest.
    #[inline(always)]
    fn stamp(&mut self, number: u64) -> Result<()> {
        let (last, stamp) = (self.messages.size - 1, (number + 1) as u8);
        if self.messages.is_inline() {
            self.messages.scratch[last] = stamp;
            Ok(())
        } else {
            Ok(self.messages.memory.write(self.flow.route.own + last, &[stamp])?)
        }
    }

    #[cold]
    fn make_room(&mut self, refusal: Refusal, patience: &mut Patience) -> Result<()> {
        if !matches!(refusal, Refusal::Full { .. }) {
            return Err(bareverbs::Error::from(refusal).into());
        }
        match self.completions.cq.poll() {
            Some(completion) if completion.is_ok() && completion.is_receive() => {
                self.arrived = Some(completion.received_len());
                Ok(())
            }
            Some(completion) => Ok(completion.check()?),
            None => patience.idle(),
        }
    }

    /// Waits for the peer's message `number`, or for the completion of a read or an atomic. Returns false if
    /// the test is over instead.
    #[inline(always)]
    fn wait(
        &mut self,
        memory: &ExposedBuffer,
        number: u64,
        patience: &mut Patience,
        is_over: impl Fn() -> bool,
    ) -> Result<bool> {
        patience.progress();
        if self.verb == Verb::Write {
            return self.watch(memory, number, patience, is_over);
        }
        let len = loop {
            if let Some(len) = self.arrived.take() {
                break len;
            }
            let completion = match self.completions.cq.poll() {
                Some(completion) => completion,
                None if is_over() => return Ok(false),
                None => match self.completions.idle(patience)? {
                    Some(completion) => completion,
                    None => continue,
                },
            };
            completion.check()?;
            if completion.is_receive() || self.verb != Verb::Send {
                break completion.received_len();
            }
        };
        self.owes_receive = self.verb == Verb::Send;
        match self.messages.verify {
            true if self.verb == Verb::Send => {
                self.messages.check_received(&self.flow.route, number, 0, len)?
            }
            true => self.messages.check_fetched(&self.flow.route, number, 0)?,
            false => {}
        }
        Ok(true)
    }

    /// Watches for the stamp of write `number`. Polling the completion queue meanwhile makes room for more
    /// requests, reports failures, and lends the thread to a software device.
    #[inline(always)]
    fn watch(
        &mut self,
        memory: &ExposedBuffer,
        number: u64,
        patience: &mut Patience,
        is_over: impl Fn() -> bool,
    ) -> Result<bool> {
        let last = self.flow.route.target + self.messages.size - 1;
        let word = memory.word(last & !7)?;
        loop {
            if let Some(completion) = self.completions.cq.poll() {
                completion.check()?;
            }
            if word.load(Ordering::Acquire).to_ne_bytes()[last & 7] == (number + 1) as u8 {
                break;
            }
            if is_over() {
                return Ok(false);
            }
            patience.idle()?;
        }
        if self.messages.verify {
            self.check_write(number)?;
        }
        Ok(true)
    }

    #[cold]
    fn check_write(&mut self, number: u64) -> Result<()> {
        let start = Instant::now();
        loop {
            let is_last_try = start.elapsed() > SETTLING;
            match self.messages.check_arrived(&self.flow.route, number, 0, self.messages.size - 1) {
                Err(_) if !is_last_try => std::thread::yield_now(),
                outcome => return outcome,
            }
        }
    }
}
