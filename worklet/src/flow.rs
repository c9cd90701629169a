//! Where a run goes after a step: its `next` and its `on_failure`, and the checks on the graph that they make.

use std::cmp::Ordering;

use serde_json::Value;
use wvm_jacket::{Expression, Vocabulary};
use wvm_types::{
    Outcome, Problems,
    text::{clip, hint},
};

use crate::Step;

/// Stands for the end of the route, where a step's id could.
pub(crate) const END: &str = "end";

/// Stands for the step that a spare one was inserted before.
pub(crate) const RESUME: usize = usize::MAX;

/// Stands for whichever step a program's route function asks for.
pub(crate) const PROGRAM: usize = usize::MAX - 1;

/// A step by its index. One past the last is the end of the route.
fn place(id: &Value, ids: &[String]) -> Result<usize, String> {
    let id = id.as_str().ok_or("name a step by its id, or write \"end\"")?;
    let found = ids.iter().position(|known| known == id).or((id == END).then_some(ids.len()));
    found.ok_or_else(|| {
        format!("no step is called `{}`: {}", clip(id, 80), hint(id, ids.iter().map(String::as_str).chain([END])))
    })
}

pub(crate) fn index_of(id: &str, ids: &[String]) -> Result<usize, String> {
    let found = ids.iter().position(|known| known == id);
    found.ok_or_else(|| format!("no step is called `{}`: {}", clip(id, 80), hint(id, ids)))
}

/// The first choice whose condition holds is taken, and `otherwise` if none does.
#[derive(Clone, Debug)]
pub struct Next {
    pub choices: Vec<(Expression, usize)>,
    pub otherwise: usize,
}

impl Next {
    pub(crate) fn parse(
        next: Option<&Value>,
        below: usize,
        ids: &[String],
        known: &Vocabulary,
    ) -> Result<Self, String> {
        let mut parsed = Self { choices: Vec::new(), otherwise: below };
        let Some(Value::Array(choices)) = next else {
            parsed.otherwise = next.map_or(Ok(below), |id| place(id, ids))?;
            return Ok(parsed);
        };
        for (position, choice) in choices.iter().enumerate() {
            match (choice.as_object().map(serde_json::Map::len), &choice["if"], &choice["goto"]) {
                (Some(2), Value::String(condition), goto) => {
                    parsed.choices.push((Expression::parse(condition, known)?, place(goto, ids)?))
                }
                (Some(1), Value::Null, goto) if position + 1 == choices.len() => parsed.otherwise = place(goto, ids)?,
                _ => {
                    return Err(
                        "each choice is { if = \"...\", goto = \"id\" }, and only the last may leave `if` out".into()
                    );
                }
            }
        }
        Ok(parsed)
    }

    pub fn places(&self) -> impl Iterator<Item = usize> {
        self.choices.iter().map(|(_, place)| *place).chain([self.otherwise])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Undo the run's changes in reverse.
    Abort,
    /// Fail, and undo nothing.
    Stop,
    Continue,
    /// Try another host that matches.
    Reassign,
    Goto(usize),
}

const RULES: [(&str, Rule); 4] =
    [("abort", Rule::Abort), ("stop", Rule::Stop), ("continue", Rule::Continue), ("reassign", Rule::Reassign)];
const KINDS: [&str; 7] = ["failed", "denied", "timeout", "unreachable", "interrupted", "too_slow", "lost"];
/// The kinds that follow the rule of another kind unless they have their own.
const FALLBACKS: [(&str, &str); 2] = [("too_slow", "timeout"), ("lost", "interrupted")];

impl Rule {
    fn parse(rule: &Value, ids: &[String]) -> Result<Self, String> {
        match rule {
            Value::String(word) => {
                (RULES.iter().find(|(name, _)| name == word).map(|(_, rule)| *rule)).ok_or_else(|| {
                    format!("unknown value `{}`: {}", clip(word, 80), hint(word, RULES.map(|(name, _)| name)))
                })
            }
            Value::Object(table) if let (1, Some(id)) = (table.len(), table.get("goto")) => {
                place(id, ids).map(Self::Goto)
            }
            _ => Err("write \"abort\", \"stop\", \"continue\", \"reassign\" or { goto = \"id\" }".into()),
        }
    }
}

/// A rule for each kind of failure.
#[derive(Clone, Debug)]
pub struct OnFailure([Rule; KINDS.len()]);

impl OnFailure {
    pub(crate) const ASK_THE_PROGRAM: Self = Self([Rule::Goto(PROGRAM); _]);

    pub(crate) fn parse(rules: Option<&Value>, ids: &[String]) -> Result<Self, String> {
        let by_kind = match rules {
            None => return Ok(Self([Rule::Abort; _])),
            Some(Value::Object(table)) if !table.contains_key("goto") => table,
            Some(rule) => return Ok(Self([Rule::parse(rule, ids)?; _])),
        };
        let mut parsed = Self::parse(by_kind.get("default"), ids)?;
        let inherited = FALLBACKS.into_iter().filter_map(|(kind, other)| Some((kind, by_kind.get(other)?)));
        let written = by_kind.iter().map(|(kind, rule)| (kind.as_str(), rule));
        for (kind, rule) in inherited.chain(written).filter(|(kind, _)| *kind != "default") {
            let known = KINDS.into_iter().chain(["default", "goto"]);
            let index = KINDS
                .iter()
                .position(|name| *name == kind)
                .ok_or_else(|| format!("unknown key `{}`: {}", clip(kind, 80), hint(kind, known)))?;
            parsed.0[index] = Rule::parse(rule, ids)?;
        }
        Ok(parsed)
    }

    pub fn rule(&self, outcome: Outcome, too_slow: bool) -> Rule {
        let kind = if too_slow { "too_slow".to_owned() } else { outcome.to_string() };
        self.0[KINDS.iter().position(|known| *known == kind).unwrap_or(0)]
    }

    pub fn rules(&self) -> impl Iterator<Item = (&'static str, Rule)> {
        KINDS.into_iter().zip(self.0)
    }
}

/// Where a run can be after a step.
fn successors(step: &Step) -> impl Iterator<Item = usize> {
    let handlers =
        step.on_failure.rules().filter_map(|(_, rule)| if let Rule::Goto(place) = rule { Some(place) } else { None });
    step.next
        .places()
        .chain(handlers)
        .chain(step.guard.as_ref().filter(|guard| !guard.reads(&["host"])).map(|_| step.below))
}

/// Notes the steps that a `wake` or a `dismiss` names to no effect.
fn check_residents(steps: &[Step], index: usize, problems: &mut Problems) {
    let step = &steps[index];
    for other in &step.after {
        let (id, is_resident) = (&steps[*other].id, steps[*other].jacket.drop_off);
        let why = match other.cmp(&index) {
            Ordering::Less if !is_resident => format!("step `{id}` is no resident, so it has finished by then"),
            Ordering::Equal => "a step cannot wait for itself".to_owned(),
            Ordering::Greater if !step.jacket.drop_off => {
                format!("step `{id}` comes later: to wait for it, add `drop_off`")
            }
            Ordering::Greater if is_resident => format!("step `{id}` is a resident too: put it before this one"),
            _ => continue,
        };
        problems.add(format!("step/{index}/jacket/wake"), why);
    }
    for other in step.dismiss.iter().map(|other| &steps[*other]).filter(|other| !other.jacket.drop_off) {
        problems.add(
            format!("step/{index}/dismiss"),
            format!("step `{}` has no `drop_off`, so it leaves no resident", other.id),
        );
    }
}

/// Notes loops without a bound, and steps that nothing leads to.
pub(crate) fn check(steps: &[Step], main: usize, problems: &mut Problems) {
    let (mut reached, mut frontier) = (vec![false; steps.len()], vec![0]);
    while let Some(index) = frontier.pop() {
        if reached.get_mut(index).is_some_and(|reached| !std::mem::replace(reached, true)) {
            frontier.extend(successors(&steps[index]));
        }
    }
    for (index, step) in steps[..main].iter().enumerate() {
        check_residents(steps, index, problems);
        if let Some(spare) =
            successors(step).chain(step.after.iter().copied()).find(|place| (main..steps.len()).contains(place))
        {
            problems.add(
                format!("step/{index}/id"),
                format!("step `{}` leads to `{}`, which is spare: only an edit can", step.id, steps[spare].id),
            );
        }
        if !reached[index] {
            problems.add(
                format!("step/{index}/id"),
                format!("nothing leads to step `{}`: name it in a `next` or a `goto`, or remove it", step.id),
            );
        }
        // Every loop has an edge that goes back, so bounding the ends of those bounds them all.
        // A resident may fail when the run is far ahead, so its handler may lie behind by then.
        let is_back = |place: &usize| {
            *place <= index || step.jacket.drop_off && step.on_failure.rules().any(|(_, it)| it == Rule::Goto(*place))
        };
        let is_unbounded = |place: &usize| steps.get(*place).is_some_and(|it| it.max_passes.is_none());
        if let Some(back) = successors(step).filter(is_back).find(is_unbounded) {
            problems.add(
                format!("step/{back}/id"),
                format!("step `{}` can lead back to `{}`: bound that with `max_passes`", step.id, steps[back].id),
            );
        }
    }
}
