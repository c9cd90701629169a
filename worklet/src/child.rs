//! A step that is another worklet. The parent's charter bundles it, so the operator who signs the one signs both.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use wvm_jacket::{Scope, Template, Vocabulary};
use wvm_types::{Capability, Object, Problems, Time, is_default, limits, text::hint};

use crate::{Plan, Step, manifest::StepSpec, plan::check_identifier, step::Setting};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with `id` and `worklet`")]
pub struct ChildSpec {
    id: String,
    pub(crate) worklet: String,
    #[serde(default, skip_serializing_if = "is_default")]
    with: Object,
}

#[derive(Clone, Debug)]
pub struct Child {
    /// Empty if it is its step's `worklet`.
    pub id: String,
    /// Its path as it was written, under which it is bundled.
    pub path: String,
    pub plan: Arc<Plan>,
    with: Vec<(String, Template)>,
    /// Whether a route function has yet to give it parameters.
    is_open: bool,
}

fn is_fixed(template: &Template) -> bool {
    template.reads_only(&["params"]) && template.is_repeatable()
}

impl StepSpec {
    /// Each child, and where it stands in the step.
    pub(crate) fn child_specs(&self) -> impl Iterator<Item = (String, ChildSpec)> {
        let only =
            self.worklet.clone().map(|worklet| ChildSpec { id: String::new(), worklet, with: self.with.clone() });
        let several =
            self.children.iter().enumerate().map(|(index, child)| (format!("/children/{index}"), child.clone()));
        only.map(|child| (String::new(), child)).into_iter().chain(several)
    }

    pub(crate) fn compile_children(
        &self,
        setting: &Setting,
        known: &Vocabulary,
        path: &str,
        problems: &mut Problems,
    ) -> Vec<Child> {
        let own = [
            ("call", self.call.is_some()),
            ("run", self.run.is_some()),
            ("needs", !self.needs.is_empty()),
            ("undo", self.undo.is_some()),
            ("join", self.join.is_some()),
            ("worklet", self.worklet.is_some() && !self.children.is_empty()),
            ("with", !self.with.is_empty() && self.worklet.is_none()),
        ];
        let own = own.into_iter().filter(|(_, is_set)| *is_set).map(|(key, _)| key.to_owned());
        for key in own.chain(self.jacket.keys_for_a_junction().map(|key| format!("jacket/{key}"))) {
            problems.add(
                format!("{path}/{key}"),
                format!("a step with children takes no `{}`: that is for the child's own steps", key.replace('/', ".")),
            );
        }
        if self.children.len() > limits::CHILDREN {
            problems.add(format!("{path}/children"), format!("a step has at most {} children", limits::CHILDREN));
        }
        let mut children: Vec<Child> = Vec::new();
        for (place, spec) in self.child_specs().take(limits::CHILDREN) {
            let path = format!("{path}{place}");
            if !place.is_empty() {
                problems.take(format!("{path}/id"), check_identifier(&spec.id));
            }
            if children.iter().any(|child| child.id == spec.id) {
                problems
                    .add(format!("{path}/id"), format!("an earlier child is also called `{}`: rename one", spec.id));
            }
            let plan = setting.bundled.get(&spec.worklet).ok_or("the charter lacks this child");
            if let Some(plan) = problems.take(format!("{path}/worklet"), plan) {
                children.push(Child::compile(spec, plan, setting.is_program, known, &path, problems));
            }
        }
        children
    }
}

impl Child {
    fn compile(
        spec: ChildSpec,
        plan: &Arc<Plan>,
        is_open: bool,
        known: &Vocabulary,
        path: &str,
        problems: &mut Problems,
    ) -> Self {
        if plan.lock.is_some() {
            problems.add(
                format!("{path}/worklet"),
                "a child's `lock` would not last through its parent's undo: move it to the parent",
            );
        }
        let mut with = Vec::new();
        for (key, value) in &spec.with {
            let template = Template::parse(value, known).and_then(|template| match template {
                _ if plan.params.names().all(|name| name != key) => {
                    Err(format!("{} has no parameter `{key}`: {}", plan.name, hint(key, plan.params.names())))
                }
                _ if plan.rights_depend_on(key) && !is_fixed(&template) => Err(format!(
                    "`{key}` decides one of the child's rights, and those are fixed at launch: use `params` alone"
                )),
                _ => Ok(template),
            });
            with.extend(problems.take(format!("{path}/with/{key}"), template).map(|template| (key.clone(), template)));
        }
        let child = Self { id: spec.id, path: spec.worklet, plan: plan.clone(), with, is_open };
        if child.with.len() == spec.with.len() {
            problems.take(format!("{path}/worklet"), child.bind_known(&Value::Null));
        }
        child
    }

    /// Those of its parameters that follow from the parent's, so that any host can check them.
    pub(crate) fn fixed(&self, params: &Value) -> impl Iterator<Item = (String, Result<Value, String>)> {
        let fixed = self.with.iter().filter(|(_, template)| is_fixed(template));
        fixed.map(|(key, template)| (key.clone(), template.expand(&Scope::at(Time::default()).with("params", params))))
    }

    /// Its parameters, but for those that are only known on the way.
    fn bind_known(&self, params: &Value) -> Result<Object, String> {
        let given: Object = self.fixed(params).filter_map(|(key, value)| Some((key, value.ok()?))).collect();
        let comes_later = |key: &String| self.takes(key) || self.is_open && !self.plan.rights_depend_on(key);
        let open = self.plan.params.names().filter(|key| comes_later(key) && !given.contains_key(*key));
        let open = Vec::from_iter(open.cloned());
        self.plan.params.bind(&given, &open)
    }

    /// Adds the parameters that a route function gives it.
    pub(crate) fn give(&mut self, params: Object) -> Result<(), String> {
        for (key, value) in params {
            if self.takes(&key) || self.plan.rights_depend_on(&key) {
                return Err(format!(
                    "`{key}` of child {} is fixed at launch: give it in the child's `with`, and not on the way",
                    self.plan.name
                ));
            }
            self.with.push((key, Template::Constant(value)));
        }
        self.is_open = false;
        Ok(())
    }

    pub(crate) fn takes(&self, param: &str) -> bool {
        self.with.iter().any(|(key, _)| key == param)
    }

    pub(crate) fn params(&self, scope: &Scope<'_>) -> Result<Object, String> {
        self.with.iter().map(|(key, template)| Ok((key.clone(), template.expand(scope)?))).collect()
    }

    pub(crate) fn reads(&self, variable: &str) -> bool {
        self.with.iter().any(|(_, template)| template.reads(variable))
    }

    /// Whether this parameter of the parent's may decide one of its rights.
    pub(crate) fn rights_depend_on(&self, param: &str) -> bool {
        self.with
            .iter()
            .any(|(key, template)| template.reads_path(&["params", param]) && self.plan.rights_depend_on(key))
    }

    /// All that it and its own children ask for, undos included, with these parameters of the parent's.
    pub fn needs(&self, params: &Value) -> Result<Vec<Capability>, String> {
        let (params, mut needs) = (Value::from(self.bind_known(params)?), Vec::new());
        let of_step = |step: &Step| Ok([step.needs(&params)?, step.undo_needs(&params)?].concat());
        for need in self.plan.steps.iter().map(of_step).collect::<Result<Vec<_>, String>>()?.concat() {
            if !needs.contains(&need) {
                needs.push(need);
            }
        }
        Ok(needs)
    }
}
