//! What a route function asks for, and the step that this makes.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;
use wvm_jacket::{JacketSpec, Scope, Template, Vocabulary};
use wvm_types::{
    Object, Outcome, Portion, Problems, Time, limits,
    text::{clip, hint},
};

use super::keeps_changes;
use crate::{
    Approval, Entry, Plan, Record, Run, Step, Target, Visit, choice::Preference, manifest::StepSpec,
    plan::check_identifier, target,
};

/// The output of an entry of the route function that has succeeded.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
enum Instruction {
    Visit(Box<VisitInstruction>),
    Approve { step: String, approval: Approval },
    Return(Value),
}

/// The keys mean what they do in a step of a manifest, but no value is a template.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct VisitInstruction {
    step: String,
    on: Value,
    visit: Visit,
    #[serde(default = "no_arguments")]
    with: Value,
    undo: Option<UndoInstruction>,
    batch: Option<Portion>,
    canary: Option<Portion>,
    max_failures: Option<Portion>,
    join: Option<Value>,
    prefer: Option<Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct UndoInstruction {
    step: String,
    #[serde(default = "no_arguments")]
    with: Value,
}

fn no_arguments() -> Value {
    Object::new().into()
}

fn parse_target(on: Value) -> Result<Target, String> {
    match &on {
        Value::String(text) if !text.contains("${") => Target::parse(Some(&on), &[], &[], &Vocabulary::default()),
        _ => {
            let names = Template::Constant(on);
            target::names(&names, &Scope::at(Time::default()))?;
            Ok(Target::Names(names))
        }
    }
}

impl Plan {
    /// The step that an instruction asks for, if it asks for one, or why the charter does not allow it.
    pub(crate) fn step_for(&self, instruction: &Value) -> Result<Option<Step>, String> {
        if let Some(approve) = instruction.get("approve") {
            // Serde would also read a list as a struct, which would hide its keys from the count.
            let approval = approve.get("approval").filter(|it| it.is_object()).ok_or("an approval is a table")?;
            self.check_patterns(&approval["input"])?;
        }
        match Instruction::deserialize(instruction).map_err(|why| why.to_string())? {
            Instruction::Visit(visit) => self.visiting_step(*visit).map(Some),
            Instruction::Approve { step, approval } => self.approval_step(step, approval).map(Some),
            Instruction::Return(output) => {
                limits::check_json("its output", &output, limits::OUTPUT_BYTES).map(|()| None)
            }
        }
    }

    /// Reading an approval compiles its patterns, and no operator has signed those, so they are counted first.
    fn check_patterns(&self, input: &Value) -> Result<(), String> {
        let Some(fields) = input.as_object() else { return Ok(()) };
        let new = fields.values().filter(|field| field.as_object().is_none_or(|it| it.contains_key("pattern")));
        let approvals = self.steps.iter().filter_map(|step| step.approval.as_ref());
        let known = approvals.flat_map(|approval| approval.input.iter()).filter(|(_, it)| it.pattern.is_some());
        if new.count() + known.count() > limits::ROUTE_PATTERNS {
            return Err(format!("the approvals of one run have at most {} patterns", limits::ROUTE_PATTERNS));
        }
        Ok(())
    }

    fn declared_step(&self, id: &str) -> Result<&Step, String> {
        let ids = || self.declared_steps().iter().map(|step| &step.id);
        let unknown = || format!("the program has no junction or child `{}`: {}", clip(id, 80), hint(id, ids()));
        self.find_declared(id).map(|index| &self.steps[index]).ok_or_else(unknown)
    }

    fn visiting_step(&self, instruction: VisitInstruction) -> Result<Step, String> {
        let VisitInstruction { step, on, visit, with, undo, batch, canary, max_failures, join, prefer } = instruction;
        let mut step = self.declared_step(&step)?.clone();
        let spec = StepSpec { batch, canary, max_failures, join, prefer, ..StepSpec::default() };
        let mut problems = Problems::default();
        let join = spec.check_portions(visit, &step.on_failure, &step.id, &mut problems);
        step.join = problems.finish(join).map_err(|problems| problems.to_string())?;
        step.target = parse_target(on)?;
        step.prefer = Preference::parse(spec.prefer.as_ref())?;
        step.visit = visit;
        step.batch = batch;
        step.canary = canary;
        step.max_failures = max_failures.unwrap_or(Portion::Count(0));

        match (&mut step.action, step.children.first_mut(), with) {
            (Some(action), _, with) => *action = action.with_arguments(with),
            (None, Some(child), Value::Object(params)) if undo.is_none() && spec.join.is_none() => {
                child.give(params)?
            }
            _ => return Err(format!("child `{}` takes parameters by name, and no undo or join", step.id)),
        }
        if let Some(undo) = undo {
            let declared = self.declared_step(&undo.step)?;
            let action = declared.action.as_ref().filter(|_| declared.approval.is_none());
            let unfit = || format!("`{}` is a child or waits for approval, so it cannot be an undo", declared.id);
            step.undo = Some(action.ok_or_else(unfit)?.with_arguments(undo.with));
            step.undo_within = declared.within.clone();
        }
        Ok(step)
    }

    fn approval_step(&self, id: String, approval: Approval) -> Result<Step, String> {
        check_identifier(&id)?;
        if self.find_declared(&id).is_some() {
            return Err(format!("`{id}` names both an approval and a junction: rename one"));
        }
        let mut problems = Problems::default();
        approval.check(&id, &mut problems);
        let jacket = JacketSpec::default().compile(&Vocabulary::default(), &id, &mut problems);
        problems.finish(()).map_err(|problems| problems.to_string())?;
        Ok(Step {
            id,
            approval: Some(approval),
            jacket,
            target: Target::Here,
            within: None,
            action: None,
            children: Vec::new(),
            permit: None,
            reach: None,
            takeover_after: None,
            reboots: false,
            ..self.steps[0].clone()
        })
    }
}

impl Run {
    /// Adds the step that an entry of the route function asks for, if any, to the run's plan.
    pub(crate) fn add_step_asked_for(&mut self, record: &Record) {
        if record.outcome == Outcome::Ok
            && let Ok(Some(step)) = self.plan.step_for(&record.output)
        {
            let plan = Arc::make_mut(&mut self.plan);
            plan.steps.push(step);
            plan.main = plan.steps.len();
        }
    }

    /// Refuses an entry of the route function that no route function of this charter could have caused.
    pub(crate) fn check_program_entry(&self, entry: &Entry) -> Result<(), String> {
        let record = &entry.record;
        let checked = match record.outcome {
            _ if entry.state != self.signed_state => Err("it changed the state".into()),
            Outcome::Ok if record.halt.is_none() => self.plan.step_for(&record.output).map(drop),
            Outcome::Skipped if record.halt.is_some() || self.route.withheld => Ok(()),
            outcome if outcome.is_failure() && (record.output.is_null() || keeps_changes(record)) => Ok(()),
            outcome => Err(format!("it cannot end as {outcome} here")),
        };
        checked.map_err(|why| format!("{} spoke for the route function against the charter: {why}", self.last_hop()))
    }
}
