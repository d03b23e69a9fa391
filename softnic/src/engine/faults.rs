//! Where injected faults meet a queue pair. The data path pays one test of a flag at each hook.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use bareverbs_mlx5::WqeCounter;
use bareverbs_mlx5::cqe::Syndrome;

use super::acknowledge::Awaits;
use super::qp::Qp;
use super::{Core, Engine, Host, Refused};
use crate::faults::{Script, Stage};
use crate::lock;

/// Ways in which a queue pair has been made to misbehave.
#[derive(Debug, Default, Clone)]
pub(crate) struct Faults {
    /// It starts no request.
    pub(crate) stalled: bool,
    /// Its requests are executed, but do not complete.
    pub(crate) completions_held: bool,
    /// Every message to it or from it is lost.
    pub(crate) unplugged: bool,
    /// Its device is gone, so that nothing hears its doorbell.
    pub(crate) removed: bool,
    /// Present once any fault has been set on its file. Without it, all of the above are false.
    pub(crate) script: Option<Arc<Mutex<Script>>>,
}

impl Faults {
    #[inline]
    pub(super) fn any(&self) -> bool {
        self.script.is_some()
    }

    /// Counts one work request at `stage`, and fails if its turn has come.
    #[inline]
    pub(super) fn pass(&self, stage: Stage) -> Result<(), Syndrome> {
        #[cold]
        #[inline(never)]
        fn consult(script: &Mutex<Script>, stage: Stage) -> Result<(), Syndrome> {
            lock(script).pass_stage(stage)
        }
        self.script.as_deref().map_or(Ok(()), |script| consult(script, stage))
    }
}

/// What faults have decided about the requests of one send queue.
#[derive(Default)]
pub(super) struct Verdicts {
    /// The latest request that has been counted, and its fate. A retry must not count again.
    latest: Option<(WqeCounter, Result<(), Syndrome>)>,
    /// When a delay ends, and how many completions it holds back.
    delay: Option<(Instant, usize)>,
}

impl Verdicts {
    pub(super) fn delay_end(&self) -> Option<Instant> {
        self.delay.map(|(end, _)| end)
    }
}

impl<H: Host> Engine<H> {
    /// Makes a queue pair misbehave, or behave again.
    pub(crate) fn set_faults(&mut self, number: u32, faults: Faults) -> Result<(), Refused> {
        let qp = self.qps.get_mut(number).ok_or(Refused::Missing)?;
        qp.faults = faults;
        qp.requester.verdicts.delay = None;
        qp.retire(&mut self.core);
        qp.transmit(&mut self.core);
        Ok(())
    }
}

impl Qp {
    /// Fails if the request that is about to start has been chosen.
    #[cold]
    #[inline(never)]
    pub(super) fn screen_request(&mut self) -> Result<(), Syndrome> {
        let (next, verdicts) = (self.requester.next, &mut self.requester.verdicts);
        match verdicts.latest {
            Some((latest, fate)) if latest == next => fate,
            Some((latest, _)) if u32::from(latest.since(next)) < self.config.send_blocks => Ok(()),
            _ => verdicts.latest.insert((next, self.faults.pass(Stage::Request))).1,
        }
    }

    /// Completes the finished requests, unless they are held, delayed or chosen to fail.
    #[cold]
    #[inline(never)]
    pub(super) fn retire_under_faults(&mut self, core: &mut Core<impl Host>) {
        let Some(script) = self.faults.script.clone() else { return };
        let earlier_delay = self.requester.verdicts.delay.take();
        if self.faults.completions_held {
            return;
        }
        let now = Instant::now();
        match earlier_delay {
            Some((end, _)) if end > now => return self.requester.verdicts.delay = earlier_delay,
            Some((_, count)) => self.complete_or_fail(core, count),
            None => {}
        }
        let count = self.finished_requests();
        let delay = (count > 0).then(|| lock(&script).next_delay()).flatten();
        match delay {
            None => self.complete_or_fail(core, count),
            // A delay beyond the end of the clock holds them for ever.
            Some(delay) => {
                self.requester.verdicts.delay = now.checked_add(delay).map(|end| (end, count));
                core.keep_time_for(self);
            }
        }
    }

    fn finished_requests(&self) -> usize {
        self.requester.in_flight.iter().take_while(|sent| sent.awaits == Awaits::Nothing).count()
    }

    /// Completes at most `count` of the finished requests.
    fn complete_or_fail(&mut self, core: &mut Core<impl Host>, count: usize) {
        let count = count.min(self.finished_requests());
        let chosen = (0..count).find_map(|index| Some((index, self.faults.pass(Stage::Completion).err()?)));
        let mut rest = self.requester.in_flight.split_off(chosen.map_or(count, |(index, _)| index));
        self.complete_finished(core);
        self.requester.in_flight.append(&mut rest);
        if let Some((_, syndrome)) = chosen {
            self.requester.in_flight[0].awaits = Awaits::Response { received: 0 };
            self.fail_oldest(core, syndrome);
        }
    }
}
