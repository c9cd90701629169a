//! A manifest, checked and compiled.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
};

use serde_json::{Value, value::RawValue};
use wvm_jacket::Vocabulary;
use wvm_types::{Identity, Name, Object, Problems, Span, limits, text::clip};

use crate::{
    Action, FleetLock, Manifest, OWN_MODULE, Params, Rerouting, STD_MODULE, Step, flow, manifest::Lifetime, program,
    step::Setting, witness::Witnessing,
};

/// How long a host that has only asked to see the worklet is tried, unless the step says.
const REACH_THE_INTERESTED: Span = Span::seconds(5);
const DEFAULT_EXPIRY: Span = Span::minutes(60);
const DEFAULT_TAKEOVER_AFTER: Span = Span::seconds(30);
const DEFAULT_UNDO_GRACE: Span = Span::minutes(60);

#[derive(Clone, Debug)]
pub struct Plan {
    pub name: Name,
    pub expires: Span,
    pub undo_grace: Span,
    pub lock: Option<FleetLock>,
    pub(crate) witnesses: Option<Witnessing>,
    pub takeover_after: Span,
    pub params: Params,
    /// The first `main` of them are the route, and the rest are spare. Their number stands for the end of the route.
    pub steps: Vec<Step>,
    pub main: usize,
    /// For a program, how many of the steps are its junctions and children. A run adds each step that it is asked to
    /// make after those, in a copy of the plan that is its own.
    pub declared: Option<usize>,
    pub reroute: Rerouting,
    /// The manifest as a charter carries it.
    pub manifest: Box<RawValue>,
}

impl Plan {
    /// Compiles what it can and notes each mistake. The plan is only sound if none was noted.
    pub fn compile(manifest: Manifest, problems: &mut Problems) -> Self {
        problems.check_version(manifest.version);
        manifest.params.check_declarations("params", problems);
        if manifest.program {
            program::check_manifest(&manifest, problems);
        }
        if manifest.step.is_empty() && !manifest.program || manifest.step.len() + manifest.spare.len() > limits::STEPS {
            problems.add("step", format!("a worklet has from 1 to {} steps, each under `[[step]]`", limits::STEPS));
        }
        if manifest.expires == Some(Lifetime::For(Span::ZERO)) {
            problems.add("expires", "a worklet that expires at once could never run");
        }
        if let Some(lock) = &manifest.lock {
            lock.check(problems);
        }
        let wanted = manifest.witnesses.as_ref().filter(|it| **it != 0);
        let witnesses = wanted.and_then(|it| problems.take("witnesses", Witnessing::parse(it)));
        let has_witnesses = wanted.is_some();
        problems.take("takeover_after", check_takeover_after(manifest.takeover_after, has_witnesses));
        let specs = || manifest.step.iter().chain(&manifest.spare);
        let (ids, main): (Arc<[String]>, _) = (specs().map(|step| step.id.clone()).collect(), manifest.step.len());
        manifest.reroute.check(ids.split_at(main), problems);
        let bundled = manifest
            .bundled
            .iter()
            .map(|(path, child)| (path.clone(), Arc::new(Self::compile(child.clone(), problems))));
        let setting = Setting {
            bundled: bundled.collect::<BTreeMap<_, _>>(),
            fixed: Vocabulary::default().with_fields("params", manifest.params.names()),
            selectors: manifest.params.selectors(),
            is_tangled: manifest.program || !manifest.spare.is_empty() || specs().any(|step| step.max_passes.is_some()),
            ids: ids.clone(),
            has_witnesses,
            is_program: manifest.program,
            main,
        };
        let (mut steps, mut seen) = (Vec::new(), HashSet::new());
        for (index, spec) in specs().take(limits::STEPS).enumerate() {
            let (path, mut spec) = (format!("{}/id", setting.path(index)), Cow::Borrowed(spec));
            problems.take(&path, check_identifier(&spec.id));
            if !seen.insert(&ids[index]) {
                problems.add(path, format!("an earlier step is also called `{}`: rename one", spec.id));
            }
            // A host that only asked to look must not be able to fail the run, unless the step says so.
            if manifest.reroute.interest.as_ref() == Some(&spec.id) {
                spec.to_mut().on_failure.get_or_insert("continue".into());
                spec.to_mut().reach.get_or_insert(REACH_THE_INTERESTED);
            }
            steps.extend(Step::compile(&spec, index, &setting, problems));
        }
        if manifest.program {
            steps = steps.into_iter().map(Step::into_declared).collect();
        } else if steps.len() == ids.len() {
            flow::check(&steps, main, problems);
        }
        if manifest.expires == Some(Lifetime::Never) {
            if manifest.lock.is_some() {
                problems.add(
                    "expires",
                    "a run that holds a fleet-wide lock must expire, or its slot could be lost for good",
                );
            } else if steps.len() == ids.len()
                && !steps.iter().any(|step| step.jacket.is_long_lived() || step.action.is_none())
            {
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
            takeover_after: manifest.takeover_after.unwrap_or(DEFAULT_TAKEOVER_AFTER),
            witnesses,
            params: manifest.params,
            reroute: manifest.reroute,
            declared: manifest.program.then_some(main),
            main,
            steps,
        }
    }

    pub fn new(manifest: Manifest) -> Result<Self, Problems> {
        let mut problems = Problems::default();
        let plan = Self::compile(manifest, &mut problems);
        problems.finish(plan)
    }

    pub fn is_program(&self) -> bool {
        self.declared.is_some()
    }

    pub fn has_witnesses(&self) -> bool {
        self.witnesses.is_some()
    }

    pub(crate) fn admits_as_witness(&self, host: &Identity) -> bool {
        self.witnesses.as_ref().is_some_and(|witnesses| witnesses.admits(host))
    }

    pub fn actions(&self) -> impl Iterator<Item = &Action> {
        self.steps.iter().flat_map(|step| step.action.iter().chain(&step.undo))
    }

    /// By their paths, so each comes once.
    fn children(&self) -> BTreeMap<&String, &Arc<Self>> {
        self.steps.iter().flat_map(|step| &step.children).map(|child| (&child.path, &child.plan)).collect()
    }

    /// Its steps, and those of its children and of theirs.
    pub fn family_steps(&self) -> Vec<&Step> {
        let children = self.children();
        self.steps.iter().chain(children.into_values().flat_map(|plan| plan.family_steps())).collect()
    }

    /// Whether a host that is shedding load should still take it.
    pub fn is_urgent(&self) -> bool {
        self.steps.iter().any(|step| step.jacket.priority > 0)
    }

    /// The keys of the modules that it and its children use. Those of a child start with its path and `#`.
    pub fn modules(&self) -> BTreeSet<String> {
        let children = self.children();
        let theirs = children
            .into_iter()
            .flat_map(|(path, plan)| plan.modules().into_iter().map(move |key| Self::module_key(path, &key)));
        let route = self.is_program().then(|| OWN_MODULE.to_owned());
        self.actions().map(|action| action.junction.module.clone()).chain(route).chain(theirs).collect()
    }

    /// What a parent's charter calls the module that its child at `path` calls `key`.
    pub fn module_key(path: &str, key: &str) -> String {
        if key == STD_MODULE || path.is_empty() { key.to_owned() } else { format!("{path}#{key}") }
    }

    /// Whether this parameter decides a right of one of its steps or children.
    pub fn rights_depend_on(&self, param: &str) -> bool {
        self.actions().any(|action| action.rights_depend_on(param))
            || self.steps.iter().flat_map(|step| &step.children).any(|child| child.rights_depend_on(param))
    }

    /// The parameters of one run: checked, typed, and fit to fill every capability that they stand in.
    pub fn bind(&self, given: &Object) -> Result<Object, String> {
        let params = self.params.bind(given, &[])?;
        let value = Value::Object(params.clone());
        self.steps.iter().try_for_each(|step| step.needs(&value).and(step.undo_needs(&value)).map(drop))?;
        Ok(params)
    }
}

pub(crate) fn check_takeover_after(after: Option<Span>, has_witnesses: bool) -> Result<(), String> {
    match after {
        Some(_) if !has_witnesses => Err("only witnesses take a run over: add `witnesses = 3` at the top".into()),
        Some(after) if after < limits::SHORTEST_TAKEOVER_AFTER => {
            Err(format!("`takeover_after` is at least {}", limits::SHORTEST_TAKEOVER_AFTER))
        }
        _ => Ok(()),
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
