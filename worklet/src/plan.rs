//! A manifest, checked and compiled.

use std::{collections::HashSet, sync::Arc};

use serde_json::{Value, value::RawValue};
use wvm_jacket::{Jacket, Vocabulary};
use wvm_types::{Name, Object, Portion, Problems, Span, limits, text::clip};

use crate::{Action, FleetLock, Manifest, OnFailure, Params, Visit, target::Target};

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
    pub(crate) target: Target,
    pub visit: Visit,
    pub batch: Option<Portion>,
    pub canary: Option<Portion>,
    pub max_failures: Portion,
    pub reach: Option<Span>,
    pub action: Action,
    pub undo: Option<Action>,
    pub on_failure: OnFailure,
    pub jacket: Jacket,
}

impl Plan {
    /// Compiles what it can and notes each mistake. The plan is only sound if none was noted.
    pub fn compile(manifest: Manifest, problems: &mut Problems) -> Self {
        problems.check_version(manifest.version);
        manifest.params.check_declarations(problems);
        if !(1..=limits::STEPS).contains(&manifest.step.len()) {
            problems.add("step", format!("a worklet has from 1 to {} steps, each under `[[step]]`", limits::STEPS));
        }
        if manifest.expires == Some(Span::ZERO) {
            problems.add("expires", "a worklet that expires at once could never run");
        }
        if let Some(lock) = &manifest.lock {
            problems.take("lock/keeper", Name::of_host(lock.keeper.as_str()));
        }
        let ids: Arc<[String]> = manifest.step.iter().map(|step| step.id.clone()).collect();
        let fixed = Vocabulary::default().with_fields("params", manifest.params.names());
        let (mut steps, mut seen) = (Vec::new(), HashSet::new());
        for (index, spec) in manifest.step.iter().take(limits::STEPS).enumerate() {
            let path = format!("step/{index}");
            problems.take(format!("{path}/id"), check_identifier(&spec.id));
            if !seen.insert(&spec.id) {
                problems.add(format!("{path}/id"), format!("an earlier step is also called `{}`: rename one", spec.id));
            }
            let known = fixed.clone().with(&["state", "host", "event", "now"]).with_first("steps", &ids, index);
            let undoing = known.clone().with(&["output"]).with_first("steps", &ids, ids.len());
            let target = problems.take(format!("{path}/on"), Target::parse(spec.on.as_ref(), &ids[..index], &known));
            let action = spec.action().compile("call", (&fixed, &known), &path, problems);
            let undo = (spec.undo.as_ref())
                .and_then(|undo| undo.compile("call", (&fixed, &undoing), &format!("{path}/undo"), problems));
            let jacket = spec.jacket.compile(&known, &format!("{path}/jacket"), problems);
            if let (Some(target), Some(action)) = (target, action) {
                // Whoever lists hosts, or goes back to those that a step visited, means them all.
                let visit = spec.visit.unwrap_or(
                    if matches!(target, Target::Step(_)) || spec.on.as_ref().is_some_and(Value::is_array) {
                        Visit::Each
                    } else {
                        Visit::One
                    },
                );
                let (id, reach, on_failure) = (spec.id.clone(), spec.reach, spec.on_failure);
                let (batch, canary, max_failures) =
                    (spec.batch, spec.canary, spec.max_failures.unwrap_or(Portion::Count(0)));
                spec.check_portions(visit, &path, problems);
                steps.push(Step {
                    id,
                    target,
                    visit,
                    batch,
                    canary,
                    max_failures,
                    reach,
                    action,
                    undo,
                    on_failure,
                    jacket,
                });
            }
        }
        Self {
            manifest: serde_json::value::to_raw_value(&manifest).expect("a manifest has string keys"),
            name: manifest.name,
            expires: manifest.expires.unwrap_or(DEFAULT_EXPIRY),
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
