//! How the entries of a program's route function move a run on.

use wvm_types::{Name, Outcome};

use super::{Cursor, Route};
use crate::{Plan, Record, Rule, program::keeps_changes};

/// One time that the route function was asked what comes next.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    /// The place in the trail of the entry that has its answer.
    pub place: usize,
    /// The step that it asked for, unless it returned or failed.
    pub step: Option<usize>,
    /// The place of the entry that failed that step.
    pub failure: Option<usize>,
}

impl Route {
    /// Moves past an entry of the route function. If that asks for a step, the plan has it as its last by now.
    pub(super) fn pass_program(&mut self, plan: &Plan, place: usize, record: &Record) -> Cursor {
        let last = plan.steps.len() - 1;
        let step = (self.passes.len() == last).then_some(last);
        self.requests.push(Request { place, step, failure: None });
        if let Some(step) = step {
            // Hosts remember a visit by its step's name and pass, so the passes of a junction are counted together.
            let declared = plan.find_declared(&plan.steps[step].id);
            self.passes.push(declared.map_or(0, |declared| self.passes[declared]));
            if let Some(declared) = declared {
                self.passes[declared] += 1;
            }
            return self.enter(plan, step);
        }
        if record.halt.is_none() && matches!(record.outcome, Outcome::Ok | Outcome::Skipped) {
            return Cursor::Finished;
        }
        let rule = if keeps_changes(record) { Rule::Stop } else { Rule::Abort };
        self.end(plan, (last, Vec::new()), (place, record.halt), rule)
    }

    /// Notes that the step which the route function asked for has failed at `place`, with these hosts unvisited.
    pub(super) fn note_failure_for_program(&mut self, step: usize, place: usize, unvisited: Vec<Name>) {
        if let Some(request) = self.requests.last_mut() {
            request.failure = Some(place);
        }
        if !unvisited.is_empty() {
            self.unneeded.push((step, unvisited));
        }
    }
}
