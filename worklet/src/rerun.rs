//! A run that is launched again under a new charter, with what the earlier run had come to know.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};
use wvm_types::{Name, Object, Outcome, RunId, Time, is_default, limits, text::join, to_json};

use crate::{Charter, Mandate, PROGRAM_STEP, Plan, Run, Visit};

/// What a charter carries over from an earlier run. It is the word of the operator who signs that charter.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rerun {
    pub of: RunId,
    /// The step to begin at.
    pub from: String,
    /// The hosts that `origin` and `here` mean at that step, wherever the new run is launched.
    pub origin: Name,
    pub here: Name,
    /// The event for which a rule dispatched the earlier run, if one did.
    #[serde(default, skip_serializing_if = "is_default")]
    pub event: Value,
    pub state: Box<RawValue>,
    /// The steps above `from` that the earlier run came to, by their ids.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub earlier: BTreeMap<String, EarlierStep>,
}

/// A step's value in expressions, and the hosts that it visited.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EarlierStep {
    pub result: StepResult,
    pub visited: Vec<Name>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StepResult {
    outcome: Outcome,
    error: Option<String>,
    host: Option<Name>,
    output: Value,
    #[serde(default, skip_serializing_if = "is_default")]
    outputs: Option<Object>,
}

impl Plan {
    /// What a rerun may name as the step to begin at.
    pub fn beginnings(&self) -> Vec<&str> {
        if self.is_program() {
            return vec![PROGRAM_STEP];
        }
        self.steps[..self.main].iter().map(|step| step.id.as_str()).collect()
    }

    /// The place of the step that a rerun begins at, unless beginning there would skip an approval.
    pub(crate) fn rerun_start(&self, from: &str) -> Result<usize, String> {
        if self.is_program() {
            let why = || format!("{} is a program, which can only be rerun from its beginning", self.name);
            return (from == PROGRAM_STEP).then_some(0).ok_or_else(why);
        }
        let route = &self.steps[..self.main];
        let Some(start) = route.iter().position(|step| step.id == from) else {
            let steps = join(route.iter().map(|step| &step.id), ", ");
            return Err(format!("{} has no step `{from}`: its steps are {steps}", self.name));
        };
        let mut approvals = (0..self.steps.len()).filter(|place| self.asks_a_person_at(*place));
        let Some(skipped) = approvals.find(|place| self.may_skip(start, *place)) else { return Ok(start) };
        let is_safe = |start: &usize| {
            (0..self.steps.len()).all(|place| !self.asks_a_person_at(place) || !self.may_skip(*start, place))
        };
        let advised = (0..start).rfind(is_safe).unwrap_or(0);
        Err(format!(
            "beginning at `{from}` could skip the approval of step `{}`: begin at `{}`",
            self.steps[skipped].id, route[advised].id
        ))
    }

    /// Whether a run that begins at `start` may miss the step at `place`, where one that began at the top would come to it.
    fn may_skip(&self, start: usize, place: usize) -> bool {
        let route = &self.steps[..self.main];
        // An edit may put a spare anywhere, and a route that can go back may come to a step from any other.
        let is_spare = place >= self.main;
        let can_go_back = route.iter().any(|step| step.max_passes.is_some());
        let may_precede = place < start || is_spare || can_go_back && place != start;
        // The state that is carried over is the one that the earlier run ended with, which later steps may have written.
        let on_the_way = route.get(start..=place).unwrap_or_default();
        let mut conditions = on_the_way.iter().enumerate().flat_map(|(offset, step)| {
            let branches = step.next.choices.iter().filter(move |_| start + offset < place);
            step.guard.iter().chain(branches.map(|(condition, _)| condition))
        });
        start > 0 && (may_precede || conditions.any(|condition| condition.reads(&["state"])))
    }

    fn asks_a_person_at(&self, place: usize) -> bool {
        let step = &self.steps[place];
        // Only running its route function would tell whether a program asks.
        let asks = |plan: &Plan| plan.is_program() || (0..plan.steps.len()).any(|place| plan.asks_a_person_at(place));
        step.approval.is_some() || step.children.iter().any(|child| asks(&child.plan))
    }
}

impl Run {
    /// What it carries over from an earlier run, if it is a rerun. A child shares the charter, and is none.
    pub fn rerun(&self) -> Option<&Rerun> {
        self.charter.rerun.as_deref().filter(|_| self.parent().is_none())
    }

    /// The host that `on = "origin"` means.
    pub(crate) fn first_origin(&self) -> &Name {
        self.rerun().map_or(&self.origin, |rerun| &rerun.origin)
    }

    /// What a new run needs to begin at the step `from`, or else at the first.
    pub fn prepare_rerun(&self, from: Option<&str>) -> Result<Rerun, String> {
        if self.parent().is_some() {
            return Err(format!(
                "run {} is a child, which only its parent can launch: rerun {}",
                self.id,
                self.root().id
            ));
        }
        if self.verdict().is_none() {
            return Err(format!(
                "run {} has not ended: `wvm cancel` it first, or `wvm resolve` it if it is in doubt",
                self.id
            ));
        }
        let from = from.unwrap_or(self.plan.beginnings()[0]);
        let start = self.plan.rerun_start(from)?;
        let mut here = self.first_origin().clone();
        let mut earlier = BTreeMap::new();
        for (place, step) in self.plan.steps[..start].iter().enumerate() {
            let Some(result) = self.route.steps.get(&step.id) else { continue };
            let result = StepResult::deserialize(result).map_err(|why| format!("step `{}`: {why}", step.id))?;
            if let Some(host) = &result.host
                && step.visit != Visit::All
                && !matches!(result.outcome, Outcome::Unreachable | Outcome::Lost)
            {
                here = host.clone();
            }
            let visited = self.route.visited.get(&place).cloned().unwrap_or_default();
            earlier.insert(step.id.clone(), EarlierStep { result, visited });
        }
        let state = if start == 0 { &json!({}) } else { &self.state };
        let rerun = Rerun {
            of: self.id,
            from: from.into(),
            origin: self.first_origin().clone(),
            here,
            event: self.event.clone(),
            state: serde_json::value::to_raw_value(state).map_err(|why| why.to_string())?,
            earlier,
        };
        limits::check_size("what the rerun would carry over", to_json(&rerun).len(), limits::CHARTER_BYTES)
            .map_err(|why| format!("{why} for a charter: begin at an earlier step"))?;
        Ok(rerun)
    }

    /// The charter that launches this run's worklet again, with its modules and its parameters.
    pub fn charter_of_rerun(&self, rerun: Arc<Rerun>, issued: Time, mandate: Mandate) -> Charter {
        let params = self.params.as_object().cloned().unwrap_or_default();
        Charter { params, issued, mandate, rerun: Some(rerun), ..self.charter.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Where a rerun from the third of four steps begins, with these keys added to the manifest's steps and spare.
    fn start_at_third(keys: &[(&str, Value)]) -> Result<usize, String> {
        let step = |id: &str| {
            let mut step = json!({"id": id, "run": "std#echo"});
            for (key, value) in keys.iter().filter_map(|(key, value)| Some((key.strip_prefix(id)?, value))) {
                step[key.trim_start_matches('.')] = value.clone();
            }
            step
        };
        let steps = ["a", "b", "c", "d"].map(step);
        let manifest = json!({"name": "w", "reroute": {"by": ["junction"]}, "step": steps, "spare": [step("s")]});
        Plan::new(serde_json::from_value(manifest).unwrap()).unwrap().rerun_start("c")
    }

    #[test]
    fn a_rerun_does_not_begin_where_it_could_miss_an_approval() {
        let approval = || json!({"role": "dev"});
        let reads_state = || json!("!has(state.ticket)");
        let refusal = |step: &str, advised: &str| {
            Err(format!("beginning at `c` could skip the approval of step `{step}`: begin at `{advised}`"))
        };
        assert_eq!(start_at_third(&[("c.approval", approval()), ("d.if", reads_state())]), Ok(2));
        assert_eq!(start_at_third(&[("d.approval", approval())]), Ok(2));
        assert_eq!(start_at_third(&[("b.approval", approval())]), refusal("b", "b"));
        assert_eq!(start_at_third(&[("s.approval", approval())]), refusal("s", "a"));
        assert_eq!(start_at_third(&[("c.approval", approval()), ("c.if", reads_state())]), refusal("c", "a"));
        let branch = json!([{"if": "has(state.ticket)", "goto": "end"}]);
        assert_eq!(start_at_third(&[("d.approval", approval()), ("c.next", branch)]), refusal("d", "a"));
    }
}
