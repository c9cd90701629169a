//! Running a stop on this host: its attempts, and what their results mean (promise 2).

use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_types::{Capability, Effect, Outcome, RunId, Time, is_default, limits, text::join};

use super::{
    AFTER_A_FAILURE, Attempt, Custody, Ending, Failure, Holding, Input, Next, Phase, Placement, Success,
    reboot::Reboot, rounds::Round,
};
use crate::{CallResult, Calls, Edit, Editor, Remainder, Site, Watch, route::Stop};

/// What has happened at this stop so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Work {
    pub(super) since: Time,
    /// The attempts that have ended, in all rounds.
    pub(super) attempts: u32,
    /// The changes that the attempt under way has begun. Found after a restart, they mean it was cut short.
    pub(crate) marks: Vec<Capability>,
    pub(super) calls: Calls,
    pub(super) logs: Vec<String>,
    pub(super) notes: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) round: Round,
    /// Whether what this stop leaves behind it has been committed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) forked: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) edits: Vec<Edit>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) children: Vec<RunId>,
    #[serde(rename = "abode", default, skip_serializing_if = "is_default")]
    pub placement: Placement,
    /// The size of a resident's pages of tuples.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tuple_bytes: usize,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) reboot: Option<Reboot>,
    #[serde(skip)]
    pub(super) remains: Vec<Remainder>,
}

impl Work {
    pub(super) fn since(since: Time) -> Self {
        Self { since, ..Self::default() }
    }

    /// The state, if a round has changed it.
    pub fn state(&self) -> Option<&Value> {
        self.round.state.as_ref()
    }

    /// What it has done, and when it is to do more.
    pub(crate) fn essence(&self) -> impl Serialize {
        (self.round.ended, self.round.slot, &self.round.last, self.round.forced)
    }

    /// Whether anything may have come of it.
    pub(super) fn is_begun(&self) -> bool {
        self.attempts > 0 || self.forked || !self.marks.is_empty()
    }

    /// Turns a failure into a note, because a dry run has left out a change that it may depend on.
    pub(super) fn excuse(&mut self, ending: Ending) -> Ending {
        self.notes.extend(ending.error.map(|error| format!("not evaluated, since a change was not made: {error}")));
        Ending { outcome: Outcome::Skipped, error: None, ..ending }
    }

    pub(crate) fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }
}

impl Custody {
    /// Whether the running attempt has marked this change already.
    pub fn has_marked(&self, change: &Capability) -> bool {
        self.phase.work().is_some_and(|work| work.marks.contains(change))
    }

    /// Notes that the running attempt is about to make a change. If this returns true, commit first.
    pub fn mark(&mut self, change: &Capability) -> bool {
        let Phase::Working(work) = &mut self.phase else { return false };
        let new = !work.marks.contains(change) && work.marks.len() < limits::CALLS_RECORDED;
        work.marks.extend(new.then(|| change.clone()));
        new
    }

    pub(super) fn work(&mut self, stop: &Stop, mut work: Work, input: Input, site: &dyn Site) -> Next {
        if let Input::Locked(locked) = input {
            self.holding = if locked { Holding::Yes } else { Holding::Queued };
        }
        let flow = match input {
            Input::Claimed(false) => {
                Err(Ending::failure(Outcome::Denied, "this host has had this step of the run before"))
            }
            _ if let Some(resident_call) = stop.resident_call => return self.call_on(stop, resident_call, work, site),
            _ if let Some(leaving) = work.placement.leaving.clone() => {
                Ok(self.send_resident(leaving, &mut work, input, site))
            }
            Input::Ended(attempt) => self
                .judge(stop, &mut work, attempt, site)
                .or_else(|ending| self.end_round(stop, &mut work, ending, site)),
            _ if let Some(flow) = self.inherit(stop, &mut work, site).transpose() => match flow {
                Ok(next) => return next,
                Err(ending) => Err(ending),
            },
            _ if let Some(flow) = self.await_reboot(stop, &mut work, site).transpose() => flow,
            _ => match self.resume(stop, &mut work, site) {
                // One message that the jacket cannot read need not end a resident.
                Ok(()) => self.enter(stop, &mut work, site).or_else(|ending| {
                    match ending.outcome.is_failure() && work.round.message.is_some() {
                        true => self.end_round(stop, &mut work, ending, site),
                        false => Err(ending),
                    }
                }),
                Err(ending) => self.end_round(stop, &mut work, ending, site),
            },
        };
        match flow {
            Ok(next) => {
                if matches!(next, Next::Fork(_)) {
                    self.account_for_fork(stop, &work);
                }
                self.phase = Phase::Working(Box::new(work));
                next
            }
            Err(ending) => {
                let withheld = self.run.route.withheld || work.calls.withheld();
                let ending = self.check_own_edits(stop, &mut work, ending, site);
                let step = &self.run.plan.steps[stop.step];
                let may_follow = match (ending.outcome, work.calls.iter().any(|call| call.effect.is_none())) {
                    (Outcome::Failed, false) => true,
                    // A call that was refused unmade is at fault itself, unless its arguments were made up.
                    (Outcome::Failed | Outcome::Denied, true) => {
                        ["steps", "state", "input"].iter().any(|it| step.reads(it))
                    }
                    _ => false,
                };
                let ending = if withheld && may_follow { work.excuse(ending) } else { ending };
                let state = ending.state.or(work.round.state.take());
                self.conclude(stop, work, Ending { state, ..ending }, site)
            }
        }
    }

    /// Fails a visit whose junction edited the route beyond the charter. Only the edits of one that succeeds count.
    fn check_own_edits(&self, stop: &Stop, work: &mut Work, ending: Ending, site: &dyn Site) -> Ending {
        let (run, edits) = (&self.run, std::mem::take(&mut work.edits));
        let checked = match run.is_whole() && stop.is_action() {
            _ if edits.is_empty() || ending.outcome != Outcome::Ok => return ending,
            true => run.plan.check_edits(Editor::Junction, &edits, run.route.edits.made),
            false => Err("a clone, a resident or an undo cannot edit the route".into()),
        };
        match checked.and_then(|()| self.check_course(&edits, true, site)) {
            Ok(()) => {
                work.edits = edits;
                ending
            }
            Err(why) => {
                Ending::failure(Outcome::Denied, format!("its edit ({}) was refused: {why}", join(edits, "; ")))
            }
        }
    }

    fn may_repeat(&self, stop: &Stop) -> bool {
        stop.undoes.is_some() || self.run.plan.steps[stop.step].jacket.idempotent
    }

    /// Deals with an attempt that the daemon died in, or that an earlier epoch began.
    fn resume(&mut self, stop: &Stop, work: &mut Work, site: &dyn Site) -> Result<(), Ending> {
        if work.marks.is_empty() {
            return Ok(());
        }
        for change in work.marks.drain(..) {
            work.calls.record(change, Some(Effect::Change), CallResult::Unfinished);
        }
        let resumes = work.round.attempts.resumes + 1;
        (work.attempts, work.round.attempts.resumes, self.dirty) = (work.attempts.saturating_add(1), resumes, true);
        let is_inherited = resumes == 1 && self.run.marks_at(stop).is_some();
        let cause = if is_inherited { "the run was taken over" } else { "the daemon stopped" };
        let why = match self.may_repeat(stop) {
            true if resumes <= limits::RESUMES => {
                work.note(format!("{cause} during a change, and the attempt was made again"));
                return Ok(());
            }
            true => format!("{cause} during a change {resumes} times"),
            false => format!("{cause} during a change. It was not repeated, since the step is not `idempotent`"),
        };
        let halt = self.halt(site.now()).map(|(halt, _)| halt);
        Err(Ending { halt, ..Ending::failure(Outcome::Interrupted, why) })
    }

    /// Starts an attempt if the jacket allows one now.
    fn enter(&mut self, stop: &Stop, work: &mut Work, site: &dyn Site) -> Result<Next, Ending> {
        let (now, plan) = (site.now(), self.run.plan.clone());
        let step = &plan.steps[stop.step];
        let while_waiting = |why: String| match &self.situation.waiting_for {
            Some(awaited) => format!("{why} while waiting for {awaited}"),
            None => why,
        };
        // A resident that has been left must be in the trail, or the run would never go back to end it.
        if let Some((halt, why)) = self.halt(now).filter(|_| !work.forked) {
            let ending = self.not_begun(halt, while_waiting(why));
            return Err(match work.round.so_far() {
                _ if work.attempts == 0 => ending,
                so_far if work.round.attempts.began.is_none() => {
                    Ending { error: ending.error, halt: ending.halt, ..so_far }
                }
                _ => Ending { outcome: Outcome::Failed, ..ending },
            });
        }
        if stop.control.is_some() {
            return self.lease(work);
        }
        if stop.is_action() && (!work.forked || step.action.is_some()) {
            if let Some(next) = self.drop_off(stop, work, site)? {
                return Ok(next);
            }
            if let Some(ending) = self.too_slow(stop, work, now) {
                return Err(Ending { error: ending.error.map(while_waiting), ..ending });
            }
            if let Some(next) = self.relocate(stop, work, site) {
                return Ok(next);
            }
            if let Some(wait) = self.admit(stop, work, site)? {
                return Ok(Next::Wait(self.ready_to_move(stop, work, wait, now)));
            }
        }
        if let Some(due) = work.round.attempts.retry_at.filter(|due| now < *due) {
            self.situation.waiting_for.get_or_insert_with(|| format!("attempt {}", work.attempts + 1));
            return Ok(Next::Wait(self.wait_at(stop, work, due, site)));
        }
        if let Some(wait) = self.await_thaw(stop, work, site) {
            return Ok(Next::Wait(wait));
        }
        if let Some(lock) = &step.jacket.lock {
            let (since, patience) = (work.round.ready.unwrap_or(work.since), self.patience(stop, work));
            let wait = self.wait_at(stop, work, patience, site);
            if let Some(next) = self.await_lock(lock, None, (step.jacket.rank(since), now >= patience), wait)? {
                return Ok(next);
            }
        }
        self.situation.waiting_for = None;
        work.round.attempts.began.get_or_insert(now);
        let Some(action) = step.undo.as_ref().filter(|_| stop.undoes.is_some()).or(step.action.as_ref()) else {
            return self.tend_children(stop, work, site);
        };
        self.expect_reboot(stop, work, site)?;
        match self.job(stop, action, work, site) {
            Ok(job) => Ok(Next::Run(Box::new((job, self.watchdog(stop, work, site))))),
            Err(why) => self.end_round(stop, work, Ending::failure(Outcome::Failed, why), site),
        }
    }

    /// Decides what an attempt's result means: the end of the round, or another attempt.
    fn judge(&mut self, stop: &Stop, work: &mut Work, attempt: Attempt, site: &dyn Site) -> Result<Next, Ending> {
        let now = site.now();
        work.marks.clear();
        work.attempts = work.attempts.saturating_add(1);
        work.round.attempts.ended += 1;
        work.logs = attempt.logs;
        let timed_out = matches!(attempt.result, Err(Failure { outcome: Outcome::Timeout, .. }));
        let unsettled = (attempt.unsettled || timed_out && attempt.calls.changed()) && !self.may_repeat(stop);
        work.calls.merge(attempt.calls);
        let withheld = self.run.route.withheld || work.calls.withheld();
        let failure = match attempt.result.and_then(|success| self.ensure(stop, work, success, withheld, site)) {
            Ok(Success { output, state }) => {
                if let Some(id) = self.run.resident() {
                    attempt.tuples.0.into_iter().for_each(|(key, page)| self.put(id, &key, page));
                    (work.tuple_bytes, work.placement.wish, work.placement.untold) =
                        (attempt.tuples.1, attempt.move_to, None);
                }
                work.edits.extend(attempt.edits.into_iter().take((limits::EDITS + 1).saturating_sub(work.edits.len())));
                return self.defer_to_reboot(work, Ending { state, ..Ending::success(output) }, now);
            }
            Err(failure) => failure,
        };

        let jacket = &self.run.plan.steps[stop.step].jacket;
        let mut ending = Ending { output: failure.output, ..Ending::failure(failure.outcome, &failure.error) };
        if let Some((halt, why)) = self.halt(now) {
            return Err(Ending { halt: Some(halt), error: Some(format!("{why}: {}", failure.error)), ..ending });
        }
        if failure.is_halt {
            let why = self.dismissed(site).unwrap_or_else(|| self.exit_note(stop));
            (work.round.is_last, work.round.message) = (true, None);
            if unsettled {
                return Err(Ending::failure(
                    Outcome::Interrupted,
                    format!("it was halted during a change, since {why}"),
                ));
            }
            work.note(format!("the junction was halted, since {why}"));
            return Err(Ending::success(work.round.so_far().output));
        }
        if let Some(too_slow) = self.too_slow(stop, work, now) {
            return Err(too_slow);
        }
        let counted = work.round.attempts.ended;
        // A condition that cannot be evaluated, as on an attempt that gave no output, does not end the retries.
        let is_hopeless = jacket.retry_if.as_ref().is_some_and(|condition| {
            let scope = self.scope(work, site).with("output", &ending.output);
            Watch::new(condition, &scope, self.events_since(stop, work)).holds(site) == Ok(false)
        });
        let Some(due) = jacket.retry_at(counted, failure.outcome, now).filter(|_| !withheld && !is_hopeless) else {
            return Err(ending);
        };
        if unsettled {
            ending.error = Some(format!("{}. It was not retried, since the step is not `idempotent`", failure.error));
            return Err(ending);
        }
        (work.round.attempts.retry_at, self.dirty) = (Some(due), true);
        self.situation.waiting_for =
            Some(format!("attempt {} of {}{AFTER_A_FAILURE}{}", counted + 1, jacket.retry.attempts, failure.error));
        Ok(Next::Sleep(now))
    }

    pub(super) fn ensure(
        &self,
        stop: &Stop,
        work: &mut Work,
        success: Success,
        withheld: bool,
        site: &dyn Site,
    ) -> Result<Success, Failure> {
        let jacket = &self.run.plan.steps[stop.step].jacket;
        let Some(ensure) = jacket.ensure.as_ref().filter(|_| stop.undoes.is_none()) else { return Ok(success) };
        if withheld {
            work.note(format!("ensure `{ensure}` was not evaluated, since a change was not made"));
            return Ok(success);
        }
        let scope = self.scope(work, site).with("output", &success.output);
        let scope = success.state.iter().fold(scope, |scope, state: &Value| scope.with("state", state));
        let error = match Watch::new(ensure, &scope, self.events_since(stop, work)).holds(site) {
            Ok(true) => return Ok(success),
            Ok(false) => format!("ensure `{ensure}` is false"),
            Err(why) => format!("ensure {why}"),
        };
        Err(Failure { output: success.output, ..Failure::new(Outcome::Failed, error) })
    }
}
