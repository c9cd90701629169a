//! What stands in for the sandbox. It does as its arguments say, takes its time, and tells the ledger what it changed.

use rand::RngExt as _;
use serde_json::json;
use wvm_types::{Effect, Outcome, RunId, Span, Time};
use wvm_worklet::{
    CallResult, Calls, World as _,
    custody::{Attempt, Failure, Input, Job, Success, Wait, Watchdog},
};

use crate::{
    driver::Task,
    ledger::{Deed, End},
    sim::{Bug, Sim},
};

/// How often a junction fails, unless its arguments say.
const FAILS: f64 = 0.06;

pub struct Running {
    job: Job,
    watchdog: Watchdog,
    /// When it comes to its change, when it ends, and when its timeout does, on the true clock.
    changes_at: Option<Time>,
    ends_at: Time,
    overruns_at: Time,
    /// The places in the ledger of its change and of its hold on a lock.
    deed: Option<usize>,
    pub lock: Option<(usize, RunId)>,
}

impl Sim<'_> {
    pub fn begin(&mut self, mut task: Task, (mut job, watchdog): (Job, Watchdog)) {
        job.dry_run &= !self.has(Bug::WetRun);
        let (host, run) = (task.at.host, task.custody.run());
        self.ledger.check_authority(&self.cast.hosts[host].identity, run, &job, self.view(host).now());
        let lock = self.ledger.start_junction((host, task.holder()), run, self.now);
        let changes_at = self.now + Span::millis(self.dice.random_range(0..30));
        let most = if self.chance(0.2) { 4000 } else { 100 };
        let (ends_at, overruns_at) =
            (changes_at + Span::millis(self.dice.random_range(1..most)), self.now + job.timeout);
        let changes_at = (job.args["reads"] != true).then_some(changes_at);
        task.running = Some(Running { job, watchdog, changes_at, ends_at, overruns_at, deed: None, lock });
        self.attend(task);
    }

    /// Looks at a junction that is running.
    pub fn attend(&mut self, mut task: Task) {
        let (host, Some(mut it)) = (task.at.host, task.running.take()) else { return };
        let overran = || (self.now >= it.overruns_at).then(|| Failure::new(Outcome::Timeout, "it overran"));
        let halt = it.watchdog.check(&self.view(host)).or_else(overran);
        if halt.is_none() && !it.job.dry_run && it.changes_at.take_if(|time| self.now >= *time).is_some() {
            let is_marked = task.custody.mark(&it.job.needs[0]) && !self.has(Bug::UnsavedMark);
            if self.crashes(host) || is_marked && self.commit(&task, None) && self.crashes(host) {
                return;
            }
            let deed = Deed::of(host, &task.custody, &it.job, self.now);
            self.trace(host, format_args!("  changes: {deed:?}"));
            match deed.is_undo && self.has(Bug::HastyUndo) {
                true => self.within(Span::seconds(1), |sim| _ = sim.ledger.change(deed)),
                false => it.deed = Some(self.ledger.change(deed)),
            }
            if self.crashes(host) {
                return;
            }
        }
        if halt.is_some() || self.now >= it.ends_at {
            let attempt = self.end(&it, halt);
            return self.resume(task, Input::Ended(attempt));
        }
        let next = it.changes_at.filter(|time| *time > self.now).unwrap_or(it.ends_at).min(it.overruns_at);
        let until = it.watchdog.wait.until.min(self.view(host).now() + next.since(self.now));
        let wait = Wait { until, ..it.watchdog.wait.clone() };
        task.running = Some(it);
        self.wait(task, &wait);
    }

    fn end(&mut self, it: &Running, halt: Option<Failure>) -> Attempt {
        let Running { job, deed, .. } = it;
        let (fails, is_ok) = (self.chance(job.args["fails"].as_f64().unwrap_or(FAILS)), self.chance(0.8));
        let (end, call) = match () {
            _ if halt.is_some() => (End::Unknown, CallResult::Unfinished),
            _ if fails => (End::Failed, CallResult::Failed),
            _ if is_ok => (End::Succeeded, CallResult::Done),
            // Its `ensure` may call for another attempt.
            _ => (End::Failed, CallResult::Done),
        };
        let mut calls = Calls::default();
        match deed {
            Some(_) if fails && self.has(Bug::ForgottenCalls) => {}
            Some(_) => calls.record(job.needs[0].clone(), Some(Effect::Change), call),
            None if job.dry_run && it.changes_at.is_some() => {
                calls.record(job.needs[0].clone(), Some(Effect::Change), CallResult::Withheld);
            }
            None => {}
        }
        deed.iter().for_each(|deed| self.ledger.settle(*deed, end, self.now));
        self.ledger.stop_junction(it);
        let state = Some(json!({"count": job.state["count"].as_u64().unwrap_or(0) + 1}));
        let failure = halt.or_else(|| fails.then(|| Failure::new(Outcome::Failed, "it failed")));
        let destination = self.any_host();
        Attempt {
            result: failure.map_or(Ok(Success { output: json!({"ok": is_ok}), state }), Err),
            unsettled: calls.unsettled(),
            calls,
            logs: Vec::new(),
            edits: Vec::from_iter(serde_json::from_value(job.args["edit"].clone()).ok()),
            tuples: Default::default(),
            move_to: (job.args["moves"] == true).then(|| self.name(destination).clone()),
        }
    }
}
