//! Running a stop on this host, within its jacket (promise 2).

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use wvm_types::{Capability, Digest, Effect, Identity, Outcome, Span, Time, limits};

use super::{Custody, Ending, Holding, Input, Next, Phase};
use crate::{Action, CallResult, Calls, World, route::Stop};

/// What has happened at this stop so far.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Work {
    pub(super) since: Time,
    /// The attempts that have ended.
    pub(super) attempts: u32,
    resumes: u32,
    retry_at: Option<Time>,
    /// The changes that the attempt under way has begun. Found after a restart, they mean it was cut short.
    marks: Vec<Capability>,
    pub(super) calls: Calls,
    pub(super) logs: Vec<String>,
    pub(super) notes: Vec<String>,
}

impl Work {
    pub(super) fn since(since: Time) -> Self {
        let (marks, calls, logs, notes) = Default::default();
        Self { since, attempts: 0, resumes: 0, retry_at: None, marks, calls, logs, notes }
    }

    /// Turns a failure into a note, because a dry run has left out a change that it may depend on.
    pub(super) fn excuse(&mut self, ending: Ending) -> Ending {
        self.notes.extend(ending.error.map(|error| format!("not evaluated, since a change was not made: {error}")));
        Ending { outcome: Outcome::Skipped, error: None, ..ending }
    }

    fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }
}

/// One attempt of a junction, with all that it may see and do.
#[derive(Debug)]
pub struct Job {
    pub module: Digest,
    pub junction: String,
    pub args: Value,
    pub state: Value,
    /// What the junction is told about the run.
    pub context: Value,
    pub needs: Vec<Capability>,
    pub dry_run: bool,
    /// What the step's undo would need. A dry run checks that it is granted.
    pub undo_needs: Vec<Capability>,
    /// Counted from the start of the junction.
    pub timeout: Span,
    /// When it must be halted, however late it started.
    pub deadline: Time,
    /// Whether a cancellation halts it.
    pub cancellable: bool,
}

impl Job {
    /// The `context` of the contract.
    pub fn context(run: &impl Serialize, step: &str, attempt: u32, host: &Identity, dry_run: bool) -> Value {
        json!({"run": run, "step": step, "attempt": attempt, "host": host.name, "labels": host.labels, "dry_run": dry_run})
    }
}

#[derive(Debug)]
pub struct Attempt {
    pub result: Result<Success, Failure>,
    pub calls: Calls,
    pub logs: Vec<String>,
    /// Whether it began a change whose end is unknown.
    pub unsettled: bool,
}

#[derive(Debug)]
pub struct Success {
    pub output: Value,
    /// Nothing if it left the state alone.
    pub state: Option<Value>,
}

#[derive(Debug)]
pub struct Failure {
    pub outcome: Outcome,
    pub error: String,
    pub output: Value,
}

impl Failure {
    pub fn new(outcome: Outcome, error: impl ToString) -> Self {
        Self { outcome, error: error.to_string(), output: Value::Null }
    }
}

impl Custody {
    /// Notes that the running attempt is about to make a change. If this returns true, commit first.
    pub fn mark(&mut self, change: &Capability) -> bool {
        let Phase::Working(work) = &mut self.phase else { return false };
        let new = !work.marks.contains(change) && work.marks.len() < limits::CALLS_RECORDED;
        work.marks.extend(new.then(|| change.clone()));
        new
    }

    pub(super) fn work(&mut self, stop: &Stop, mut work: Work, input: Input, world: &dyn World) -> Next {
        if let Input::Locked(locked) = input {
            self.holding = if locked { Holding::Yes } else { Holding::Queued };
        }
        let flow = match input {
            Input::Claimed(false) => {
                Err(Ending::failure(Outcome::Denied, "this host has had this step of the run before"))
            }
            Input::Ended(attempt) => self.judge(stop, &mut work, attempt, world),
            _ => self.resume(stop, &mut work, world).and_then(|()| self.enter(stop, &mut work, world)),
        };
        match flow {
            Ok(next) => {
                self.phase = Phase::Working(work);
                next
            }
            Err(ending) => {
                let withheld = self.run.route.withheld || work.calls.withheld();
                let action = &self.run.plan.steps[stop.step].action;
                let may_follow = match (ending.outcome, work.calls.iter().any(|call| call.effect.is_none())) {
                    (Outcome::Failed, false) => true,
                    // A call that was refused unmade is at fault itself, unless its arguments were made up.
                    (Outcome::Failed | Outcome::Denied, true) => {
                        ["steps", "state", "input"].iter().any(|it| action.reads(it))
                    }
                    _ => false,
                };
                let ending = if withheld && may_follow { work.excuse(ending) } else { ending };
                self.conclude(stop, work, ending, world)
            }
        }
    }

    fn may_repeat(&self, stop: &Stop) -> bool {
        stop.undoes.is_some() || self.run.plan.steps[stop.step].jacket.idempotent
    }

    /// Deals with an attempt that the daemon died in.
    fn resume(&mut self, stop: &Stop, work: &mut Work, world: &dyn World) -> Result<(), Ending> {
        if work.marks.is_empty() {
            return Ok(());
        }
        for change in work.marks.drain(..) {
            work.calls.record(change, Some(Effect::Change), CallResult::Unfinished);
        }
        (work.attempts, work.resumes, self.dirty) = (work.attempts + 1, work.resumes + 1, true);
        let why = match self.may_repeat(stop) {
            true if work.resumes <= limits::RESUMES => {
                work.note("the daemon stopped during a change, and the attempt was made again".into());
                return Ok(());
            }
            true => format!("the daemon stopped during a change {} times", work.resumes),
            false => {
                "the daemon stopped during a change. It was not repeated, since the step is not `idempotent`".into()
            }
        };
        let halt = self.halt(stop, world.now()).map(|(halt, _)| halt);
        Err(Ending { halt, ..Ending::failure(Outcome::Interrupted, why) })
    }

    /// Starts an attempt if the jacket allows one now.
    fn enter(&mut self, stop: &Stop, work: &mut Work, world: &dyn World) -> Result<Next, Ending> {
        let (now, deadline) = (world.now(), self.run.deadline());
        if let Some((halt, why)) = self.halt(stop, now) {
            let why = self
                .situation
                .waiting_for
                .iter()
                .fold(why, |why, awaited| format!("{why} while waiting for {awaited}"));
            let ending = Ending::not_begun(stop, halt, why);
            return Err(if work.attempts == 0 { ending } else { Ending { outcome: Outcome::Failed, ..ending } });
        }
        if stop.errand.is_some() {
            return self.lease(now);
        }
        if let Some(due) = work.retry_at.filter(|due| now < *due) {
            self.situation.waiting_for.get_or_insert_with(|| format!("attempt {}", work.attempts + 1));
            return Ok(Next::Sleep(due.min(deadline)));
        }
        let plan = self.run.plan.clone();
        let step = &plan.steps[stop.step];
        let failed = |why: String| Ending::failure(Outcome::Failed, why);
        if let Some(guard) =
            step.guard.as_ref().filter(|guard| guard.reads(&["host"]) && work.attempts == 0 && stop.undoes.is_none())
            && !guard.holds(&self.run.scope(now, &world.facts())).map_err(|why| failed(format!("if {why}")))?
        {
            return Err(Ending { outcome: Outcome::Skipped, ..Ending::success(Value::Null) });
        }
        if let Some(when) = step.jacket.when.as_ref().filter(|_| work.attempts == 0 && stop.undoes.is_none()) {
            let host = if when.reads(&["host"]) { world.facts() } else { Value::Null };
            if self.run.route.withheld && (when.reads(&["steps"]) || when.reads(&["state"])) {
                work.note(format!("when `{when}` was not evaluated, since a change was not made"));
            } else if !when.holds(&self.run.scope(now, &host)).map_err(failed)? {
                let again = step.jacket.recheck_at(work.since, now, deadline).ok_or_else(|| {
                    let waited = step.jacket.wait.unwrap_or_default();
                    Ending::failure(Outcome::Timeout, format!("when `{when}` was still false after {waited}"))
                })?;
                (self.situation.waiting_for, self.holding) = (Some(format!("`{when}` to be true")), Holding::No);
                return Ok(Next::Sleep(again.min(deadline)));
            }
        }
        if let Some(lock) = &step.jacket.lock {
            let patience = step.jacket.wait.filter(|_| work.attempts == 0 && stop.undoes.is_none());
            let limit = patience.map_or(deadline, |wait| deadline.min(work.since + wait));
            if let Some(next) = self.await_lock(lock, None, now, limit)? {
                return Ok(next);
            }
        }
        self.situation.waiting_for = None;
        let action = step.undo.as_ref().filter(|_| stop.undoes.is_some()).unwrap_or(&step.action);
        self.job(stop, action, work.attempts + 1, world).map(|job| Next::Run(Box::new(job))).map_err(failed)
    }

    fn job(&self, stop: &Stop, action: &Action, attempt: u32, world: &dyn World) -> Result<Job, String> {
        let (run, me) = (&self.run, &world.signer().identity);
        let step = &run.plan.steps[stop.step];
        let host = if action.reads("host") { world.facts() } else { Value::Null };
        let output = stop.undoes.map_or(&Value::Null, |place| &run.trail[place].output);
        let needs = action.needs(&run.params)?;
        Ok(Job {
            module: *run.charter.modules.get(action.junction.module).ok_or("the charter lacks the module")?,
            junction: action.junction.name.clone(),
            args: action.arguments(&run.scope(world.now(), &host).with("output", output), &needs)?,
            state: run.state.clone(),
            context: Job::context(&run.id, &step.id, attempt, me, run.is_dry()),
            needs,
            dry_run: run.is_dry(),
            undo_needs: step.undo.as_ref().map_or(Ok(Vec::new()), |undo| undo.needs(&run.params))?,
            timeout: step.jacket.timeout,
            deadline: run.deadline(),
            cancellable: stop.undoes.is_none(),
        })
    }

    /// Decides what an attempt's result means: the end of the stop, or another attempt.
    fn judge(&mut self, stop: &Stop, work: &mut Work, attempt: Attempt, world: &dyn World) -> Result<Next, Ending> {
        let now = world.now();
        work.marks.clear();
        work.attempts += 1;
        work.logs = attempt.logs;
        let timed_out = matches!(attempt.result, Err(Failure { outcome: Outcome::Timeout, .. }));
        let unsettled = (attempt.unsettled || timed_out && attempt.calls.changed()) && !self.may_repeat(stop);
        work.calls.merge(attempt.calls);
        let withheld = self.run.route.withheld || work.calls.withheld();
        let failure = match attempt.result.and_then(|success| self.ensure(stop, work, success, withheld, world)) {
            Ok(Success { output, state }) => {
                return Err(Ending { state, ..Ending::success(output) });
            }
            Err(failure) => failure,
        };

        let jacket = &self.run.plan.steps[stop.step].jacket;
        let mut ending = Ending { output: failure.output, ..Ending::failure(failure.outcome, &failure.error) };
        if let Some((halt, why)) = self.halt(stop, now) {
            return Err(Ending { halt: Some(halt), error: Some(format!("{why}: {}", failure.error)), ..ending });
        }
        let counted = work.attempts - work.resumes;
        let Some(due) = jacket.retry_at(counted, failure.outcome, now).filter(|_| !withheld) else {
            return Err(ending);
        };
        if unsettled {
            ending.error = Some(format!("{}. It was not retried, since the step is not `idempotent`", failure.error));
            return Err(ending);
        }
        (work.retry_at, self.dirty) = (Some(due), true);
        self.situation.waiting_for =
            Some(format!("attempt {} of {}, after: {}", counted + 1, jacket.retry.attempts, failure.error));
        Ok(Next::Sleep(due.min(self.run.deadline())))
    }

    fn ensure(
        &self,
        stop: &Stop,
        work: &mut Work,
        success: Success,
        withheld: bool,
        world: &dyn World,
    ) -> Result<Success, Failure> {
        let jacket = &self.run.plan.steps[stop.step].jacket;
        let Some(ensure) = jacket.ensure.as_ref().filter(|_| stop.undoes.is_none()) else { return Ok(success) };
        if withheld {
            work.note(format!("ensure `{ensure}` was not evaluated, since a change was not made"));
            return Ok(success);
        }
        let host = if ensure.reads(&["host"]) { world.facts() } else { Value::Null };
        let state = success.state.as_ref().unwrap_or(&self.run.state);
        let error = match ensure
            .holds(&self.run.scope(world.now(), &host).with("state", state).with("output", &success.output))
        {
            Ok(true) => return Ok(success),
            Ok(false) => format!("ensure `{ensure}` is false"),
            Err(why) => format!("ensure {why}"),
        };
        Err(Failure { outcome: Outcome::Failed, error, output: success.output })
    }
}
