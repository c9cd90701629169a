//! A manifest, checked and compiled.

use std::{collections::HashSet, num::NonZeroU32, sync::Arc};

use serde_json::{Value, value::RawValue};
use wvm_jacket::{Expression, Jacket, Vocabulary};
use wvm_types::{Name, Object, Portion, Problems, Span, limits, text::clip};

use crate::{
    Action, Approval, FleetLock, Manifest, Params, Rule, Visit,
    flow::{self, Next, OnFailure},
    join::Join,
    manifest::{Lifetime, StepSpec},
    target::Target,
};

const DEFAULT_EXPIRY: Span = Span::minutes(60);
const DEFAULT_UNDO_GRACE: Span = Span::minutes(60);

#[derive(Debug)]
pub struct Plan {
    pub name: Name,
    pub expires: Span,
    pub undo_grace: Span,
    pub lock: Option<FleetLock>,
    pub params: Params,
    pub steps: Vec<Step>,
    /// The manifest as a charter carries it.
    pub manifest: Box<RawValue>,
}

#[derive(Debug)]
pub struct Step {
    pub id: String,
    pub target: Target,
    pub visit: Visit,
    pub batch: Option<Portion>,
    pub canary: Option<Portion>,
    pub max_failures: Portion,
    pub reach: Option<Span>,
    pub join: Join,
    /// The steps that its `wake` names.
    pub after: Vec<usize>,
    /// The steps whose residents are ended before it.
    pub dismiss: Vec<usize>,
    pub action: Action,
    pub undo: Option<Action>,
    pub on_failure: OnFailure,
    pub guard: Option<Expression>,
    pub next: Next,
    pub max_passes: Option<NonZeroU32>,
    pub approval: Option<Approval>,
    pub jacket: Jacket,
}

impl Step {
    /// The step at `index` of `ids`, which may read the results of the first `readable` of them.
    fn compile(
        spec: &StepSpec,
        (index, ids, readable): (usize, &Arc<[String]>, usize),
        fixed: &Vocabulary,
        problems: &mut Problems,
    ) -> Option<Self> {
        let path = format!("step/{index}");
        let at = |key: &str| format!("{path}/{key}");
        let anywhere = fixed.clone().with(&["state", "event", "now"]).with_first("steps", ids, readable);
        let mut known = anywhere.clone().with(&["host"]);
        let guard = spec.guard.as_ref().map(|guard| problems.take(at("if"), Expression::parse(guard, &known)));
        if let Some(approval) = &spec.approval {
            approval.input.check_declarations(&at("approval/input"), problems);
            if approval.quorum() > limits::QUORUM {
                problems.add(at("approval/quorum"), format!("a quorum is at most {}", limits::QUORUM));
            }
            if approval.input.has_within() {
                problems.add(
                    at("approval/input"),
                    "`within` bounds only the worklet's parameters: use `one_of` or `pattern`",
                );
            }
            known = known.with_fields("input", approval.input.names());
        }
        let undoing = known.clone().with(&["output"]).with_first("steps", ids, ids.len());
        let after = anywhere.with(&["output"]).with_first("steps", ids, readable.max(index + 1));
        let target = problems.take(at("on"), Target::parse(spec.on.as_ref(), &ids[..index], &known));
        let action = spec.action().compile("call", (fixed, &known), &path, problems);
        let undo = spec.undo.as_ref().and_then(|undo| undo.compile("call", (fixed, &undoing), &at("undo"), problems));
        let jacket = spec.jacket.compile(&known, &at("jacket"), problems);
        let next = problems.take(at("next"), Next::parse(spec.next.as_ref(), index, ids, &after));
        let on_failure = problems.take(at("on_failure"), OnFailure::parse(spec.on_failure.as_ref(), ids))?;
        // Whoever lists hosts, or goes back to those that a step visited, means them all.
        let means_all = matches!(target, Some(Target::Step(_))) || spec.on.as_ref().is_some_and(Value::is_array);
        let visit = spec.visit.unwrap_or(if means_all { Visit::Each } else { Visit::One });
        spec.check_portions(visit, &on_failure, &path, problems);
        let join = spec.join.as_ref().and_then(|join| problems.take(at("join"), Join::parse(join))).unwrap_or_default();
        if !join.needs_all() && spec.max_failures.is_some() {
            problems.add(at("max_failures"), "this `join` says how many visits must succeed: remove `max_failures`");
        }
        if spec.join.is_some() && jacket.drop_off {
            problems.add(at("join"), "a step that drops a resident off does not wait for it: remove `join`");
        }
        if jacket.drop_off && on_failure.rules().any(|(_, rule)| rule == Rule::Reassign) {
            problems.add(at("on_failure"), "a resident cannot be reassigned: by then the run has gone on");
        }
        let mut places = |key: &str, named: &[String]| {
            named.iter().filter_map(|id| problems.take(at(key), flow::index_of(id, ids))).collect()
        };
        Some(Self {
            after: places("jacket/wake", &jacket.wake.steps),
            dismiss: places("dismiss", &spec.dismiss),
            join,
            id: spec.id.clone(),
            target: target?,
            batch: spec.batch,
            canary: spec.canary,
            max_failures: spec.max_failures.unwrap_or(Portion::Count(0)),
            reach: spec.reach,
            action: action?,
            guard: guard.map_or(Some(None), |parsed| parsed.map(Some))?,
            next: next?,
            max_passes: spec.max_passes,
            approval: spec.approval.clone(),
            visit,
            undo,
            on_failure,
            jacket,
        })
    }
}

impl Plan {
    /// Compiles what it can and notes each mistake. The plan is only sound if none was noted.
    pub fn compile(manifest: Manifest, problems: &mut Problems) -> Self {
        problems.check_version(manifest.version);
        manifest.params.check_declarations("params", problems);
        if !(1..=limits::STEPS).contains(&manifest.step.len()) {
            problems.add("step", format!("a worklet has from 1 to {} steps, each under `[[step]]`", limits::STEPS));
        }
        if manifest.expires == Some(Lifetime::For(Span::ZERO)) {
            problems.add("expires", "a worklet that expires at once could never run");
        }
        if let Some(lock) = &manifest.lock {
            problems.take("lock/keeper", Name::of_host(lock.keeper.as_str()));
        }
        let ids: Arc<[String]> = manifest.step.iter().map(|step| step.id.clone()).collect();
        let fixed = Vocabulary::default().with_fields("params", manifest.params.names());
        let (mut steps, mut seen) = (Vec::new(), HashSet::new());
        // In a loop, a step may come after those that stand below it.
        let loops = manifest.step.iter().any(|step| step.max_passes.is_some());
        for (index, spec) in manifest.step.iter().take(limits::STEPS).enumerate() {
            problems.take(format!("step/{index}/id"), check_identifier(&spec.id));
            if !seen.insert(&spec.id) {
                problems.add(
                    format!("step/{index}/id"),
                    format!("an earlier step is also called `{}`: rename one", spec.id),
                );
            }
            steps.extend(Step::compile(spec, (index, &ids, if loops { ids.len() } else { index }), &fixed, problems));
        }
        if steps.len() == ids.len() {
            flow::check(&steps, problems);
        }
        if manifest.expires == Some(Lifetime::Never) {
            if manifest.lock.is_some() {
                problems.add(
                    "expires",
                    "a run that holds a fleet-wide lock must expire, or its slot could be lost for good",
                );
            } else if steps.len() == ids.len() && !steps.iter().any(|step| step.jacket.is_long_lived()) {
                problems.add("expires", "\"never\" is for schedules and residents, and there is none: give a duration");
            }
        }
        Self {
            manifest: serde_json::value::to_raw_value(&manifest).expect("a manifest has string keys"),
            name: manifest.name,
            expires: match manifest.expires {
                Some(Lifetime::For(span)) => span,
                Some(Lifetime::Never) => limits::LONGEST_SPAN,
                None => DEFAULT_EXPIRY,
            },
            undo_grace: manifest.undo_grace.unwrap_or(DEFAULT_UNDO_GRACE),
            lock: manifest.lock,
            params: manifest.params,
            steps,
        }
    }

    pub fn new(manifest: Manifest) -> Result<Self, Problems> {
        let mut problems = Problems::default();
        let plan = Self::compile(manifest, &mut problems);
        problems.finish(plan)
    }

    pub fn actions(&self) -> impl Iterator<Item = &Action> {
        self.steps.iter().flat_map(|step| std::iter::once(&step.action).chain(&step.undo))
    }

    /// The parameters of one run: checked, typed, and fit to fill every capability that they stand in.
    pub fn bind(&self, given: &Object) -> Result<Object, String> {
        let params = self.params.bind(given, &[])?;
        let value = Value::Object(params.clone());
        self.actions().try_for_each(|action| action.needs(&value).map(drop))?;
        Ok(params)
    }
}

/// Steps and parameters are named in expressions, so their names are CEL identifiers.
pub(crate) fn check_identifier(id: &str) -> Result<(), String> {
    let valid = id.len() <= limits::NAME_BYTES
        && id.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && id.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        && !matches!(id, "true" | "false" | "null" | "in");
    if valid {
        return Ok(());
    }
    Err(format!(
        "{:?} cannot be named in an expression: use up to {} letters, digits and `_`, as in `check_disk`",
        clip(id, 80),
        limits::NAME_BYTES
    ))
}
