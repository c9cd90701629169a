//! A run that is launched again under a new charter, with what the earlier run had come to know.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};
use wvm_types::{Name, Object, Outcome, RunId, Time, is_default, text::join};

use crate::{Charter, Mandate, Plan, Run, Visit};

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
    /// The place of the step that a rerun begins at, unless beginning there would skip an approval.
    pub(crate) fn rerun_start(&self, from: &str) -> Result<usize, String> {
        let route = &self.steps[..self.main];
        let Some(start) = route.iter().position(|step| step.id == from) else {
            let steps = join(route.iter().map(|step| &step.id), ", ");
            return Err(format!("{} has no step `{from}`: its steps are {steps}", self.name));
        };
        // A route that can go back may come to a step from any other.
        let can_go_back = route.iter().any(|step| step.max_passes.is_some());
        let may_precede = |place: usize| place < start || can_go_back && start > 0 && place != start;
        match (0..self.main).find(|place| may_precede(*place) && self.asks_a_person_at(*place)) {
            None => Ok(start),
            Some(place) => Err(format!(
                "beginning at `{from}` would skip the approval of step `{}`: begin at `{}`",
                route[place].id,
                route[if can_go_back { 0 } else { place }].id
            )),
        }
    }

    fn asks_a_person_at(&self, place: usize) -> bool {
        let step = &self.steps[place];
        let asks = |plan: &Plan| (0..plan.steps.len()).any(|place| plan.asks_a_person_at(place));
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
        let from = from.unwrap_or(&self.plan.steps[0].id);
        let start = self.plan.rerun_start(from)?;
        let mut here = self.first_origin().clone();
        let mut earlier = BTreeMap::new();
        for (place, step) in self.plan.steps[..start].iter().enumerate() {
            let Some(result) = self.route.steps.get(&step.id) else { continue };
            let result = StepResult::deserialize(result).map_err(|why| format!("step `{}`: {why}", step.id))?;
            if let Some(host) = &result.host
                && step.visit != Visit::All
                && result.outcome != Outcome::Unreachable
            {
                here = host.clone();
            }
            let visited = self.route.visited.get(&place).cloned().unwrap_or_default();
            earlier.insert(step.id.clone(), EarlierStep { result, visited });
        }
        let state = if start == 0 { &json!({}) } else { &self.state };
        Ok(Rerun {
            of: self.id,
            from: from.into(),
            origin: self.first_origin().clone(),
            here,
            event: self.event.clone(),
            state: serde_json::value::to_raw_value(state).map_err(|why| why.to_string())?,
            earlier,
        })
    }

    /// The charter that launches this run's worklet again, with its modules and its parameters.
    pub fn charter_of_rerun(&self, rerun: Arc<Rerun>, issued: Time, mandate: Mandate) -> Charter {
        let params = self.params.as_object().cloned().unwrap_or_default();
        Charter { params, issued, mandate, rerun: Some(rerun), ..self.charter.clone() }
    }
}
