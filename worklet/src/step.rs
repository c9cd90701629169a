//! One step of a manifest, checked and compiled.

use std::{cmp::Ordering, collections::BTreeMap, num::NonZeroU32, sync::Arc};

use serde_json::Value;
use wvm_jacket::{Expression, Jacket, Vocabulary};
use wvm_types::{Capability, Portion, Problems, Selector, Span, limits};

use crate::{
    Action, Approval, Child, Plan, Rule, Visit,
    choice::Preference,
    flow::{self, Next, OnFailure},
    join::Join,
    manifest::{Bind, StepSpec},
    plan::check_takeover_after,
    target::Target,
};

/// What the steps of one manifest have in common.
pub(crate) struct Setting {
    /// The steps, and then the spares.
    pub ids: Arc<[String]>,
    pub main: usize,
    /// Whether a step may come after those that stand below it.
    pub is_tangled: bool,
    pub has_witnesses: bool,
    pub is_program: bool,
    pub fixed: Vocabulary,
    /// The parameters of type `selector`, each with its bound.
    pub selectors: BTreeMap<String, Option<Selector>>,
    pub bundled: BTreeMap<String, Arc<Plan>>,
}

impl Setting {
    pub fn path(&self, index: usize) -> String {
        index.checked_sub(self.main).map_or(format!("step/{index}"), |index| format!("spare/{index}"))
    }
}

#[derive(Clone, Debug)]
pub struct Step {
    pub id: String,
    pub target: Target,
    /// The certified labels that bound it, wherever a name or a move leads.
    pub within: Option<Selector>,
    pub binds_early: bool,
    pub visit: Visit,
    pub batch: Option<Portion>,
    pub canary: Option<Portion>,
    pub max_failures: Portion,
    pub reach: Option<Span>,
    /// Its own, in place of the worklet's.
    pub takeover_after: Option<Span>,
    pub reboots: bool,
    pub join: Join,
    /// The steps that its `wake` names.
    pub after: Vec<usize>,
    /// The steps whose residents are ended before it.
    pub dismiss: Vec<usize>,
    /// Nothing if it has children, or is only an approval that a program has asked for.
    pub action: Option<Action>,
    pub children: Vec<Child>,
    /// What each adapter call of its children must meet.
    pub permit: Option<Expression>,
    pub(crate) prefer: Preference,
    /// Where the run goes on if the step is skipped.
    pub below: usize,
    pub undo: Option<Action>,
    /// The range of its undo, if that has one of its own. The step keeps within it too.
    pub(crate) undo_within: Option<Selector>,
    pub on_failure: OnFailure,
    pub guard: Option<Expression>,
    pub next: Next,
    pub max_passes: Option<NonZeroU32>,
    pub approval: Option<Approval>,
    pub jacket: Jacket,
}

impl Step {
    pub(crate) fn compile(spec: &StepSpec, index: usize, setting: &Setting, problems: &mut Problems) -> Option<Self> {
        let (Setting { ids, fixed, main, .. }, path) = (setting, setting.path(index));
        let readable = if setting.is_tangled { ids.len() } else { index };
        let below = match (index + 1).cmp(main) {
            Ordering::Less => index + 1,
            Ordering::Equal => ids.len(),
            Ordering::Greater => flow::RESUME,
        };
        let at = |key: &str| format!("{path}/{key}");
        let anywhere = fixed.clone().with(&["state", "event", "now"]).with_fields("run", ["id", "name"]);
        let anywhere = anywhere.with_first("steps", ids, readable);
        let mut known = anywhere.clone().with(&["host"]);
        let guard = spec.guard.as_ref().map(|guard| problems.take(at("if"), Expression::parse(guard, &known)));
        if let Some(approval) = &spec.approval {
            approval.check(&at("approval"), problems);
            known = known.with_fields("input", approval.input.names());
        }
        let undoing = known.clone().with(&["output"]).with_first("steps", ids, ids.len());
        let after = anywhere.with(&["output"]).with_first("steps", ids, readable.max(index + 1));
        let selectors = Vec::from_iter(setting.selectors.keys().map(String::as_str));
        let target = problems.take(at("on"), Target::parse(spec.on.as_ref(), &ids[..index], &selectors, &known));
        let bound_of_param =
            if let Some(Target::Selected(param)) = &target { setting.selectors[param].clone() } else { None };
        let (action, children) = match spec.child_specs().next() {
            Some(_) => (Some(None), spec.compile_children(setting, &known, &path, problems)),
            None => (spec.action().compile("call", (fixed, &known), &path, problems).map(Some), Vec::new()),
        };
        let prefer = problems.take(at("prefer"), Preference::parse(spec.prefer.as_ref())).unwrap_or_default();
        let undo = spec.undo.as_ref().and_then(|undo| undo.compile("call", (fixed, &undoing), &at("undo"), problems));
        let jacket = spec.jacket.compile(&known, &at("jacket"), problems);
        let next = problems.take(at("next"), Next::parse(spec.next.as_ref(), below, ids, &after));
        let on_failure = problems.take(at("on_failure"), OnFailure::parse(spec.on_failure.as_ref(), ids))?;
        // Whoever lists hosts, or goes back to those that a step visited, means them all.
        let means_all = matches!(target, Some(Target::Step(_))) || spec.on.as_ref().is_some_and(Value::is_array);
        let visit = spec.visit.unwrap_or(if means_all { Visit::Each } else { Visit::One });
        let join = spec.check_portions(visit, &on_failure, &path, problems);
        if spec.join.is_some() && jacket.drop_off {
            problems.add(at("join"), "a step that drops a resident off does not wait for it: remove `join`");
        }
        if jacket.drop_off && on_failure.rules().any(|(_, rule)| rule == Rule::Reassign) {
            problems.add(at("on_failure"), "a resident cannot be reassigned: by then the run has gone on");
        }
        let is_looked_up = target.as_ref().is_none_or(Target::is_looked_up);
        let mistakes = [
            (
                spec.within.is_some() && bound_of_param.is_some(),
                "within",
                "its parameter's `within` bounds it: remove this",
            ),
            (spec.bind.is_some() && !is_looked_up, "bind", "`bind` is for an `on` with labels or a /name"),
            (
                jacket.follow.is_some() && spec.undo.is_some(),
                "undo",
                "a resident that moves leaves its changes on several hosts, so it takes no `undo`",
            ),
            (
                spec.permit.is_some() && spec.child_specs().next().is_none(),
                "permit",
                "`permit` is for the calls of children, and there are none",
            ),
            (
                !setting.has_witnesses && spec.on_failure.as_ref().is_some_and(|rules| rules.get("lost").is_some()),
                "on_failure",
                "only a run with witnesses goes on when a host is lost: add `witnesses = 3` at the top",
            ),
            (
                spec.reboots && (jacket.drop_off || jacket.schedule.repeats() || spec.child_specs().next().is_some()),
                "reboots",
                "a step that `reboots` makes one visit, so it takes no schedule that repeats, `drop_off` or children",
            ),
        ];
        problems.take(at("takeover_after"), check_takeover_after(spec.takeover_after, setting.has_witnesses));
        problems.add_if(mistakes.map(|(is_wrong, key, why)| (is_wrong, at(key), why)));
        let about_a_call = fixed
            .clone()
            .with(&["args"])
            .with_fields("call", ["capability", "adapter", "operation", "resource", "worklet", "step", "host", "undo"]);
        let permit = spec
            .permit
            .as_ref()
            .and_then(|permit| problems.take(at("permit"), Expression::parse(permit, &about_a_call)));
        let is_wired = spec.next.is_some()
            || spec.max_passes.is_some()
            || !spec.dismiss.is_empty()
            || !jacket.wake.steps.is_empty();
        if below == flow::RESUME && (is_wired || on_failure.rules().any(|(_, rule)| matches!(rule, Rule::Goto(_)))) {
            problems.add(at("id"), "a spare step has no place of its own, so it takes no `next`, `goto`, `max_passes`, `dismiss` or `wake.step`");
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
            within: spec.within.clone().or(bound_of_param),
            binds_early: spec.bind == Some(Bind::Early),
            permit,
            batch: spec.batch,
            canary: spec.canary,
            max_failures: spec.max_failures.unwrap_or(Portion::Count(0)),
            reach: spec.reach,
            takeover_after: spec.takeover_after.or(spec.reboots.then(|| jacket.too_slow.unwrap_or(limits::REBOOT))),
            reboots: spec.reboots,
            action: action?,
            children,
            prefer,
            below,
            guard: guard.map_or(Some(None), |parsed| parsed.map(Some))?,
            next: next?,
            max_passes: spec.max_passes,
            approval: spec.approval.clone(),
            visit,
            undo,
            undo_within: None,
            on_failure,
            jacket,
        })
    }

    /// The capabilities that it or its children ask for, with these parameters.
    pub fn needs(&self, params: &Value) -> Result<Vec<Capability>, String> {
        let needs = self
            .action
            .iter()
            .map(|action| action.needs(params))
            .chain(self.children.iter().map(|child| child.needs(params)));
        Ok(needs.collect::<Result<Vec<_>, _>>()?.concat())
    }

    pub fn undo_needs(&self, params: &Value) -> Result<Vec<Capability>, String> {
        self.undo.as_ref().map_or(Ok(Vec::new()), |undo| undo.needs(params))
    }

    /// The hosts that its resident may move to unbidden. There are none if it is tied to its host.
    pub fn range(&self) -> Option<Selector> {
        match &self.target {
            _ if self.undo.is_some() || !self.jacket.drop_off => None,
            Target::Selected(_) if self.jacket.follow.is_none() => None,
            _ if self.within.is_some() => self.within.clone(),
            Target::Labels(labels) if self.visit == Visit::One => Some(labels.clone()),
            _ if self.jacket.follow.is_some() => Some(Selector::Labels(Vec::new())),
            Target::Tree(_) if self.visit == Visit::One => Some(Selector::Labels(Vec::new())),
            _ => None,
        }
    }

    pub fn is_only_an_approval(&self) -> bool {
        self.action.is_none() && self.children.is_empty()
    }

    pub(crate) fn may_change(&self) -> bool {
        self.action.as_ref().is_none_or(Action::may_change)
    }

    pub(crate) fn can_be_undone(&self) -> bool {
        self.undo.is_some() || self.action.is_none()
    }

    /// Whether its arguments read this variable.
    pub(crate) fn reads(&self, variable: &str) -> bool {
        self.action.iter().any(|action| action.reads(variable))
            || self.children.iter().any(|child| child.reads(variable))
    }
}
