//! A route as a graph, for `wvm plan --mermaid` and the console.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;
use wvm_types::{Name, text::join};
use wvm_worklet::{Plan, Rule, Step, Target};

/// One step. The place after the last stands for the end.
#[derive(Serialize)]
pub struct Stop {
    pub id: String,
    pub on: String,
    /// The role that must approve it.
    pub approval: Option<Name>,
    pub children: Vec<Name>,
    pub spare: bool,
    pub edges: Vec<Edge>,
}

#[derive(Serialize)]
pub struct Edge {
    pub to: usize,
    pub label: String,
    /// Whether it is only taken if the step fails or is left out.
    pub is_detour: bool,
}

pub fn describe_target(step: &Step, steps: &[Step], params: &Value) -> String {
    match &step.target {
        Target::Here => "here".into(),
        Target::Origin => "origin".into(),
        Target::Step(index) => format!("the hosts of {}", steps[*index].id),
        Target::Labels(selector) => selector.to_string(),
        Target::Selected(param) => params[param].as_str().map_or_else(|| format!("the hosts of `{param}`"), Into::into),
        Target::Tree(query) => query.to_string(),
        names => {
            names.named(params).and_then(Result::ok).map_or("hosts learnt on the way".into(), |names| join(names, ", "))
        }
    }
}

fn edges(step: &Step, plan: &Plan) -> impl Iterator<Item = Edge> {
    let mut handlers = BTreeMap::<usize, Vec<_>>::new();
    for (kind, rule) in step.on_failure.rules().filter(|(kind, _)| *kind != "lost" || plan.has_witnesses()) {
        if let Rule::Goto(to) = rule {
            handlers.entry(to).or_default().push(kind);
        }
    }
    let guards = step.guard.iter().filter(|guard| !guard.reads(&["host"]));
    (step.next.choices.iter().map(|(condition, to)| (*to, condition.to_string(), false)))
        .chain(guards.map(|guard| (step.below, format!("unless {guard}"), true)))
        .chain(handlers.into_iter().map(|(to, kinds)| (to, join(kinds, ", "), true)))
        .chain([(step.next.otherwise, String::new(), false)])
        .map(|(to, label, is_detour)| Edge { to, label, is_detour })
}

pub fn chart(plan: &Plan, params: &Value) -> Vec<Stop> {
    let stop = |(index, step): (usize, &Step)| Stop {
        id: step.id.clone(),
        on: describe_target(step, &plan.steps, params),
        approval: step.approval.as_ref().map(|it| it.role.clone()),
        children: step.children.iter().map(|child| child.plan.name.clone()).collect(),
        spare: index >= plan.main,
        // A spare step leads back to wherever it was inserted, which no arrow can show.
        edges: edges(step, plan).filter(|edge| edge.to <= plan.steps.len()).collect(),
    };
    plan.steps.iter().enumerate().map(stop).collect()
}
