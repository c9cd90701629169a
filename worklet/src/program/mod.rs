//! A worklet whose steps a route function chooses.
//!
//! The host that has the run asks the function what comes next, and signs the answer into the trail. That adds a step to
//! the run's plan, and from there on it is a step like any other. The verifier holds each such step to the junctions,
//! rights and ranges of the charter. Whether the function really asks for it takes running the function, for which
//! `history` gives all that is needed.

mod history;
mod instruction;

use wvm_types::Problems;

use crate::{
    Manifest, Plan, Step, Target,
    flow::{self, Next, OnFailure},
    manifest::StepSpec,
};

pub(crate) use history::keeps_changes;
pub use history::{ProgramClaim, ProgramInput, ProgramStep, ProgramTurn, Replayed, Unproven};

/// What the entries of the route function are called in the trail.
pub const PROGRAM_STEP: &str = "(program)";

/// Notes what the manifest of a program lacks, or must leave to its route function.
pub(crate) fn check_manifest(manifest: &Manifest, problems: &mut Problems) {
    let mistakes = [
        (manifest.step.is_empty(), "step", "a program needs at least one junction"),
        (!manifest.spare.is_empty(), "spare", "a program has no spare steps"),
        (manifest.reroute != Default::default(), "reroute", "only its route function chooses the steps of a program"),
    ];
    problems.add_if(mistakes);
    for (index, spec) in manifest.step.iter().enumerate() {
        let at = |key: &str| format!("step/{index}/{key}");
        if spec.within.is_none() {
            let why = "say where it may run, as in within = \"role=db\", or \"*\" for the whole fleet";
            problems.add(at("within"), why);
        }
        if spec.approval.as_ref().is_some_and(|approval| approval.input.names().next().is_some()) {
            problems.add(at("approval"), "ask for answers in the route function, with `route.approval`");
        }
        if spec.chooses_its_way() {
            problems.add(at("id"), "the route function says where a junction runs, with what, and what comes next");
        }
        if spec.jacket.involves_a_resident() {
            problems.add(at("jacket"), "a program leaves no resident: launch a child that is a manifest for that");
        }
    }
}

impl StepSpec {
    fn chooses_its_way(&self) -> bool {
        let values = [&self.on, &self.prefer, &self.join, &self.on_failure, &self.next];
        let portions = [self.batch, self.canary, self.max_failures];
        values.iter().any(|value| value.is_some())
            || portions.iter().any(Option::is_some)
            || self.bind.is_some()
            || self.visit.is_some()
            || self.call.is_some()
            || self.undo.is_some()
            || self.guard.is_some()
            || self.max_passes.is_some()
            || !self.dismiss.is_empty()
            || !self.children.is_empty()
            || !self.with.is_empty() && self.worklet.is_none()
    }
}

impl Step {
    /// Makes it one that a route function may ask for: it is for its whole range, and leads back to that function.
    pub(crate) fn into_declared(self) -> Self {
        Self {
            target: self.within.clone().map_or(Target::Here, Target::Labels),
            below: flow::PROGRAM,
            next: Next { choices: Vec::new(), otherwise: flow::PROGRAM },
            on_failure: OnFailure::ASK_THE_PROGRAM,
            ..self
        }
    }
}

impl Plan {
    /// The junctions and children of a program. A manifest has none.
    pub fn declared_steps(&self) -> &[Step] {
        &self.steps[..self.declared.unwrap_or(0)]
    }

    pub(crate) fn find_declared(&self, id: &str) -> Option<usize> {
        self.declared_steps().iter().position(|step| step.id == id)
    }
}
