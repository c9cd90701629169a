//! What custody asks of the sandbox, and what comes back.

use serde::Serialize;
use serde_json::{Value, json};
use wvm_jacket::{Expression, Scope};
use wvm_types::{Capability, ClockStep, Digest, Identity, Name, Outcome, RunId, Span, Time};

use super::{Custody, Wait, Work};
use crate::{
    Action, Calls, Edit, Plan, Site, Watch,
    route::Stop,
    tuples::{Changes, Pages},
};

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
    /// Whether nobody chose that timeout. It is then paused during a call that has a timeout of its own.
    pub is_timeout_default: bool,
    /// Where its tuples are, if it is a resident.
    pub pages: Option<Pages>,
    /// The permits of the steps that the run descends from.
    pub permits: Vec<Permit>,
}

/// A parent's condition on the calls of a child.
#[derive(Debug)]
pub struct Permit {
    parent: RunId,
    condition: Expression,
    params: Value,
    /// What is the same for all the calls of the attempt.
    call: Value,
}

impl Permit {
    pub fn check(&self, capability: &Capability, args: &Value, now: Time) -> Result<(), String> {
        let (mut call, text) = (self.call.clone(), capability.to_string());
        (call["adapter"], call["operation"]) = (json!(capability.adapter()), json!(capability.operation()));
        (call["resource"], call["capability"]) = (json!(text.split_once(':').unwrap_or_default().1), json!(text));
        let why = match self
            .condition
            .holds(&Scope::at(now).with("params", &self.params).with("call", &call).with("args", args))
        {
            Ok(true) => return Ok(()),
            Ok(false) => format!("`{}` is false", self.condition),
            Err(why) => why,
        };
        Err(format!("its parent, run {}, does not permit `{capability}`: {why}", self.parent))
    }
}

impl Job {
    /// One outside any run. It has no rights.
    pub fn new(
        (module, junction): (Digest, String),
        (args, state): (Value, Value),
        context: Value,
        timeout: Span,
    ) -> Self {
        let (needs, undo_needs, permits) = Default::default();
        Self {
            module,
            junction,
            args,
            state,
            context,
            needs,
            dry_run: false,
            undo_needs,
            timeout,
            is_timeout_default: false,
            pages: None,
            permits,
        }
    }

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
    /// What it asked to have made of the route, if it succeeds.
    pub edits: Vec<Edit>,
    /// What it asked to have made of a resident's tuples and of its place, if it succeeds.
    pub tuples: Changes,
    pub move_to: Option<Name>,
    /// Whether it began a change whose end is unknown.
    pub unsettled: bool,
}

impl Attempt {
    /// One whose junction was never started.
    pub fn refused(failure: Failure) -> Self {
        let (calls, logs, edits, tuples) = Default::default();
        Self { result: Err(failure), calls, logs, edits, tuples, move_to: None, unsettled: false }
    }
}

#[derive(Debug)]
pub struct Success {
    pub output: Value,
    /// The new state, unless the junction left the state alone.
    pub state: Option<Value>,
}

#[derive(Debug)]
pub struct Failure {
    pub outcome: Outcome,
    pub error: String,
    pub output: Value,
    /// Whether it was halted on purpose: by a cancellation, a dismissal or its `until`.
    pub is_halt: bool,
}

impl Failure {
    pub fn new(outcome: Outcome, error: impl ToString) -> Self {
        Self { outcome, error: error.to_string(), output: Value::Null, is_halt: false }
    }
}

/// Watches over a running junction, and says when it must be halted.
#[derive(Debug)]
pub struct Watchdog {
    /// When to ask [`Watchdog::check`].
    pub wait: Wait,
    /// The step's place in the host's queue: the earliest goes first.
    pub rank: Time,
    /// The topics and keys of the topic records that halt it.
    topic_records: Vec<(String, String)>,
    exit: Option<Watch>,
    /// The run's deadline, which is a date, and the end of the step's `too_slow`, which is a length.
    deadline: Time,
    too_slow: Option<Time>,
}

impl Watchdog {
    /// See [`Custody::follow_clock`].
    pub fn follow_clock(&mut self, step: ClockStep) {
        step.shift(&mut self.too_slow);
        self.wait.until = self.too_slow.map_or(self.deadline, |too_slow| too_slow.min(self.deadline));
    }

    pub fn check(&self, site: &dyn Site) -> Option<Failure> {
        let halted = |outcome: Outcome| Failure::new(outcome, "the junction was halted");
        if site.now() >= self.wait.until {
            return Some(halted(Outcome::Timeout));
        }
        if self.topic_records.iter().any(|(topic, key)| !site.topic_records(topic, key).is_empty()) {
            return Some(Failure { is_halt: true, ..halted(Outcome::Interrupted) });
        }
        match self.exit.as_ref()?.holds(site) {
            Ok(holds) => holds.then(|| Failure { is_halt: true, ..halted(Outcome::Interrupted) }),
            Err(why) => Some(Failure::new(Outcome::Failed, format!("until {why}"))),
        }
    }
}

impl Custody {
    pub(super) fn watchdog(&self, stop: &Stop, work: &Work, site: &dyn Site) -> Watchdog {
        let mut topic_records = Vec::new();
        if !self.run.is_undoing() {
            topic_records.extend(self.run.cancellations());
            topic_records.extend(self.run.resident().map(super::resident::dismissal));
        }
        Watchdog {
            wait: self.wait_at(stop, work, self.run.deadline(), site),
            rank: self.run.plan.steps[stop.step].jacket.rank(site.now()),
            exit: self.exit(stop, work, site),
            deadline: self.run.deadline(),
            too_slow: self.too_slow_at(stop, work),
            topic_records,
        }
    }

    pub(super) fn job(&self, stop: &Stop, action: &Action, work: &Work, site: &dyn Site) -> Result<Job, String> {
        let (run, me) = (&self.run, &site.signer().identity);
        let step = &run.plan.steps[stop.step];
        let host = if action.reads("host") { site.facts() } else { Value::Null };
        let output = stop.undoes.map_or(&Value::Null, |place| &run.trail[place].output);
        let needs = action.needs(&run.params)?;
        let mut context = Job::context(&run.id, &step.id, work.attempts + 1, me, run.is_dry());
        (context["resident"], context["arrival"]) = (json!(run.resident()), json!(work.placement.untold));
        if stop.undoes.is_some() && run.plan.is_program() {
            context["undone_output"] = output.clone();
        }
        let call =
            || json!({"worklet": run.plan.name, "step": step.id, "host": me.name, "undo": stop.undoes.is_some()});
        let permit = |parent: &crate::Ancestor| {
            parent.permit.clone().map(|(condition, params)| Permit {
                parent: parent.id,
                condition,
                params,
                call: call(),
            })
        };
        Ok(Job {
            pages: run.resident().map(|resident| Pages { resident, bytes: work.tuple_bytes }),
            permits: run.ancestors.iter().filter_map(permit).collect(),
            module: *run
                .charter
                .modules
                .get(&Plan::module_key(&run.bundle, &action.junction.module))
                .ok_or("the charter lacks the module")?,
            junction: action.junction.name.clone(),
            args: action.arguments(&self.scope(work, site).with("host", &host).with("output", output), &needs)?,
            state: work.round.state.as_ref().unwrap_or(&run.state).clone(),
            context,
            needs,
            dry_run: run.is_dry(),
            undo_needs: step.undo_needs(&run.params)?,
            timeout: step.jacket.timeout,
            is_timeout_default: step.jacket.is_timeout_default,
        })
    }
}
