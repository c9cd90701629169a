//! The trail as a route function sees it: what the function is given, what it has said, and what came of each step.

use serde_json::{Value, json};
use wvm_types::{Digest, Name, Outcome, Time, text::clip};

use crate::{ControlStep, OWN_MODULE, Plan, Record, Run, route::Request};

/// How much of an instruction a refusal quotes.
const QUOTED: usize = 300;

/// All that a route function starts from. It is the same on every host.
pub struct ProgramInput {
    pub module: Digest,
    pub params: Value,
    pub context: Value,
    /// What its clock always says.
    pub now: Time,
}

/// An entry of the route function, with all that comes before it in the trail.
#[derive(Clone, Copy)]
pub struct ProgramClaim {
    /// Its number among the entries of the route function.
    pub turn: usize,
    pub head: Digest,
}

/// What a route function has said, on being started or on being told how a step ended.
#[derive(Clone, Debug, PartialEq)]
pub enum ProgramTurn {
    /// It asks for a step.
    Asked(Value),
    Returned(Value),
    /// It has failed. Unless `keeps_changes`, the run undoes.
    Failed {
        error: String,
        keeps_changes: bool,
    },
}

impl ProgramTurn {
    /// The `output` of its entry in the trail.
    pub(crate) fn output(&self) -> Value {
        match self {
            Self::Asked(instruction) => instruction.clone(),
            Self::Returned(output) => json!({"return": output}),
            Self::Failed { keeps_changes: true, .. } => json!({"undo": false}),
            Self::Failed { .. } => Value::Null,
        }
    }
}

/// What a route function says at the end of a trail, and what it has logged since its last step ended.
#[derive(Debug)]
pub struct Replayed {
    pub turn: ProgramTurn,
    pub logs: Vec<String>,
}

/// Why a route function could not bear a trail out.
#[derive(Debug, thiserror::Error)]
pub enum Unproven {
    /// The trail has a step that the function does not ask for.
    #[error("{0}")]
    Forged(String),
    /// Its module could not be fetched or compiled.
    #[error("{0}")]
    NoModule(String),
}

/// Whether an entry says that the route function has failed, and wants nothing undone.
pub(crate) fn keeps_changes(record: &Record) -> bool {
    record.halt.is_none() && record.outcome == Outcome::Failed && record.output["undo"] == false
}

/// A step that a route function has asked for, with its entries so far and those of its undo.
pub struct ProgramStep<'a> {
    /// Its place in the run's plan.
    pub place: usize,
    pub records: Vec<&'a Record>,
}

fn describe_visit(record: &Record) -> Value {
    let outcome = if record.too_slow { json!("too_slow") } else { json!(record.outcome) };
    // A visit that was skipped has no error, and a note says why.
    let error = record.error.as_ref().or(record.notes.last().filter(|_| record.outcome == Outcome::Skipped));
    json!({"host": record.host, "outcome": outcome, "output": record.output, "error": error})
}

impl Run {
    /// The programs that have led to where this run stands: those of its ancestors, and then its own.
    pub fn programs(&self) -> impl Iterator<Item = &Self> {
        let ancestors = self.ancestors.iter().filter_map(|ancestor| ancestor.program.as_deref());
        ancestors.chain(self.plan.is_program().then_some(self))
    }

    /// What the route function of a program starts from.
    pub fn program_input(&self) -> Result<ProgramInput, String> {
        let module = self.charter.modules.get(&Plan::module_key(&self.bundle, OWN_MODULE));
        Ok(ProgramInput {
            module: *module.ok_or("the charter lacks the module")?,
            params: self.params.clone(),
            context: json!({"run": self.id, "origin": self.first_origin(), "event": self.event, "dry_run": self.is_dry()}),
            now: self.launched,
        })
    }

    /// How many entries the route function has in the trail.
    pub fn program_turns(&self) -> usize {
        self.route.requests.len()
    }

    /// The latest entry of the route function that a replay must bear out before the run goes on, if there is one.
    ///
    /// For an undo that is the entry which named it, so that a step which was forged later cannot keep it from running.
    pub fn program_claim(&self) -> Option<ProgramClaim> {
        let undone = self.route.stop().filter(|stop| stop.undoes.is_some()).map(|stop| stop.step);
        let is_due =
            |request: &Request| self.is_claim(request.place) && undone.is_none_or(|it| request.step == Some(it));
        let turn = self.route.requests.iter().rposition(is_due)?;
        Some(ProgramClaim { turn, head: self.head_after(self.route.requests[turn].place + 1) })
    }

    /// The host that says that the route function has returned, or has failed and wants nothing undone, if one does.
    /// No later step puts that to the test, so the run's end must.
    pub fn ender_of_program(&self) -> Option<&Name> {
        let last = self.route.requests.last().filter(|last| last.step.is_none() && self.is_claim(last.place))?;
        Some(&self.hops[last.place + 1])
    }

    /// Any host that has a run can fail it and have it undone, so an entry that says only that needs no proof.
    fn is_claim(&self, place: usize) -> bool {
        self.trail[place].outcome == Outcome::Ok || keeps_changes(&self.trail[place])
    }

    /// Refuses a trail whose entry number `turn` of the route function is not what that function says.
    pub fn check_program_turn(&self, turn: usize, said: &ProgramTurn) -> Result<(), String> {
        let place = self.route.requests[turn].place;
        let claimed = &self.trail[place].output;
        if !self.is_claim(place) || *claimed == said.output() {
            return Ok(());
        }
        let truth = match said {
            ProgramTurn::Failed { error, .. } => format!("fails there: {error}"),
            said => format!("gives {}", clip(&said.output().to_string(), QUOTED)),
        };
        let claimed = clip(&claimed.to_string(), QUOTED);
        Err(format!("{} forged a step: it signed {claimed}, and the program {truth}", self.hops[place + 1]))
    }

    /// The length of the trail when the step of this turn had ended and the route function was due again, if it has been.
    pub fn end_of_program_turn(&self, turn: usize) -> Option<usize> {
        let is_due = || self.route.stop().is_some_and(|stop| stop.control == Some(ControlStep::Program));
        let next = self.route.requests.get(turn + 1).map(|next| next.place);
        next.or_else(|| is_due().then_some(self.trail.len()))
    }

    fn program_step(&self, turn: usize) -> Option<ProgramStep<'_>> {
        let request = &self.route.requests[turn];
        let end = self.route.requests.get(turn + 1).map_or(self.trail.len(), |next| next.place);
        let place = request.step?;
        let id = &self.plan.steps[place].id;
        let records = self.trail[request.place + 1..end].iter().map(AsRef::as_ref);
        Some(ProgramStep { place, records: records.filter(|it: &&Record| it.step == *id && !it.undo).collect() })
    }

    /// The steps that the route function has asked for, in order.
    pub fn program_steps(&self) -> impl Iterator<Item = ProgramStep<'_>> {
        (0..self.program_turns()).filter_map(|turn| self.program_step(turn)).map(|mut step| {
            let changes = self.route.changes.iter().filter(|change| change.step == step.place);
            let undos = changes.filter_map(|change| change.undone_at).map(|place| &*self.trail[place]);
            let undos = Vec::from_iter(undos);
            step.records.extend(undos);
            step
        })
    }

    /// What the route function is told of the step that it asked for in this turn, once that has ended.
    pub fn program_answer(&self, turn: usize) -> Value {
        let Some(ProgramStep { place, records }) = self.program_step(turn) else { return Value::Null };
        let request = &self.route.requests[turn];
        let control = self.plan.steps[place].is_only_an_approval().then_some(ControlStep::Approval);
        let visits = records.into_iter().filter(|record| record.control == control);
        let left_out = self.route.unneeded.iter().filter(|(index, _)| *index == place);
        json!({
            "visits": Vec::from_iter(visits.map(describe_visit)),
            "failure": request.failure.map(|place| describe_visit(&self.trail[place])),
            "unvisited": left_out.flat_map(|(_, hosts)| hosts).collect::<Vec<&Name>>(),
        })
    }

    /// What the route function has returned, if it has.
    pub fn output(&self) -> Option<&Value> {
        let record = &self.trail[self.route.requests.last()?.place];
        record.output.get("return").filter(|_| record.outcome == Outcome::Ok)
    }
}
