//! Guards and branches: what they come to, and the check on an entry that says so.

use serde_json::Value;
use wvm_jacket::Expression;
use wvm_types::{Outcome, Time};

use crate::{ControlStep, Entry, Run, Verifier, approval::Tally, route::Stop};

/// Whether any host can evaluate it again from the trail. The state of the past is not kept, and nor is the time.
fn is_checkable(condition: &Expression) -> bool {
    condition.is_repeatable() && !condition.reads(&["state"]) && !condition.reads(&["now"])
}

impl Run {
    pub(crate) fn check_passes(&self, index: usize) -> Result<(), String> {
        match self.plan.steps[index].max_passes.filter(|most| self.route.passes[index] > most.get()) {
            Some(most) => Err(format!("the run has come to this step {most} times already, its `max_passes`")),
            None => Ok(()),
        }
    }

    /// Whether a step's guard lets the run set out. One that reads `host` is left to each host.
    pub(crate) fn may_enter(&self, index: usize, now: Time) -> Result<bool, String> {
        let guard = self.plan.steps[index].guard.as_ref().filter(|guard| !guard.reads(&["host"]));
        guard.map_or(Ok(true), |guard| guard.holds(&self.scope(now, &Value::Null)).map_err(|why| format!("if {why}")))
    }

    /// The index of the step that comes after this one.
    pub(crate) fn choose_branch(&self, index: usize, now: Time) -> Result<usize, String> {
        let (step, scope) = (&self.plan.steps[index], self.scope(now, &Value::Null));
        let scope = scope.with("output", &self.route.steps[&step.id]["output"]);
        for (condition, place) in &step.next.choices {
            if condition.holds(&scope).map_err(|why| format!("next {why}"))? {
                return Ok(*place);
            }
        }
        Ok(step.next.otherwise)
    }
}

impl Verifier {
    /// Refuses the entry of a control step that the run's last hop sees to, if it claims more than the charter allows.
    pub(crate) fn check_control_step(&self, run: &Run, stop: &Stop, entry: &Entry) -> Result<(), String> {
        let (step, record) = (&run.plan.steps[stop.step], &entry.record);
        if stop.control == Some(ControlStep::Program) {
            return run.check_program_entry(entry);
        }
        let is_excused = record.outcome == Outcome::Skipped && run.route.withheld;
        let holds = match stop.control {
            Some(ControlStep::Verdict) => record.outcome == Outcome::Ok && entry.state == run.signed_state,
            Some(ControlStep::Lock) if record.outcome == Outcome::Ok && !run.is_dry() => {
                record.output["slot"] == self.granted_slot(run, &entry.signatures)?
            }
            _ if record.halt.is_some() => true,
            Some(ControlStep::Guard) if run.check_passes(stop.step).is_err() => false,
            _ if record.outcome.is_failure() || is_excused => true,
            Some(ControlStep::Guard) => match step.guard.as_ref().filter(|guard| !is_checkable(guard) && !guard.reads(&["host"])) {
                Some(_) => true,
                None => run.may_enter(stop.step, run.launched) == Ok(record.outcome == Outcome::Ok),
            },
            _ if record.outcome != Outcome::Ok => false,
            Some(ControlStep::Branch) if step.next.choices.iter().all(|(condition, _)| is_checkable(condition)) => {
                run.choose_branch(stop.step, run.launched).is_ok_and(|place| record.output == place)
            }
            Some(ControlStep::Branch) => step.next.places().any(|place| record.output == place),
            Some(ControlStep::Join) => !run.route.falls_short(&run.plan),
            Some(ControlStep::Approval) if !run.is_dry() => step.approval.as_ref().is_some_and(|approval| {
                matches!(self.tally(run, approval, &entry.signatures), Tally::Approved(_, output) if output == record.output)
            }),
            _ => true,
        };
        let what = if stop.control == Some(ControlStep::Approval) {
            "without the approval that it needs"
        } else {
            "against its conditions"
        };
        if holds { Ok(()) } else { Err(format!("{} took the run past step `{}` {what}", run.last_hop(), step.id)) }
    }
}
