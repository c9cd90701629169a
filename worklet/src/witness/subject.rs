//! What witnesses watch over: a run, or a resident that can start again elsewhere.

use serde::{Deserialize, Serialize};
use wvm_types::{Digest, Identity, Name, RunId, Span, Time};

use super::{Position, Witness};
use crate::{
    ControlStep, Rank, Reason, Refusal, Run, Situation, Stage, VerifiedResident, Verifier, custody::Placement,
    route::Stop, verifier::check_host, wire::Snapshot,
};

/// A run or a resident that has been verified.
pub enum Subject {
    Run(Box<Run>),
    Resident(Box<VerifiedResident>),
}

/// All that a witness needs in order to watch a subject without opening it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    pub id: RunId,
    /// The run that left it, if it is a resident, and where that run stood then.
    pub left_by: Option<(RunId, Position)>,
    pub position: Position,
    pub head: Digest,
    /// A host that ranks the run higher has a longer trail.
    pub rank: Rank,
    pub has_verdict: bool,
    /// The hosts that may have it in custody, and those of the clones that are out.
    pub custodians: Vec<Name>,
    pub clones: Vec<Name>,
    /// The residents that the run will go back to.
    pub residents: Vec<RunId>,
    /// There are none once an operator has forced a resolution.
    pub witnesses: Vec<Witness>,
    pub modules: Vec<Digest>,
    pub takeover_after: Span,
    pub last_moment: Time,
}

impl Run {
    /// There are none for a dry run, or once an operator has forced a resolution.
    pub fn witnesses(&self) -> &[Witness] {
        if self.route.is_witnessed { &self.witnesses } else { &[] }
    }

    pub fn has_had_witnesses(&self) -> bool {
        !self.witnesses.is_empty()
    }

    /// Whether this copy needs a majority for its effects. A resident that cannot start elsewhere has no rival.
    pub fn is_witnessed(&self) -> bool {
        let can_restart =
            || self.stays == self.due_resident() && self.resident_step().is_some_and(|it| it.range().is_some());
        self.route.is_witnessed && (self.stays.is_none() || can_restart())
    }

    /// For how long no host may have confirmed custody, at the stop that is due.
    pub fn takeover_after(&self) -> Span {
        let stop = self.route.stop().filter(|stop| stop.is_action() || stop.control == Some(ControlStep::Join));
        stop.and_then(|stop| self.plan.steps[stop.step].takeover_after).unwrap_or(self.takeover_after)
    }

    pub(crate) fn position(&self) -> Position {
        Position { epoch: self.epoch(), moves: 0, length: self.trail.len() }
    }

    /// Tells a stop from every other of the run, and is the same after a takeover.
    pub(crate) fn stop_key(&self, stop: &Stop) -> String {
        let direction = if stop.undoes.is_some() { "undo" } else { "do" };
        let host = stop.host.as_ref().map_or("", Name::as_str);
        format!("{}/{}/{}/{direction}/{host}", self.route.id_epoch, stop.step, self.route.pass(stop))
    }

    /// The stops that are due and may change their hosts.
    pub(crate) fn markable_stops(&self) -> impl Iterator<Item = Stop> {
        self.route.stops_on_hosts().into_iter().filter(|stop| stop.control.is_none() && stop.resident_call.is_none())
    }
}

impl Placement {
    pub(crate) fn position(&self) -> Position {
        Position { epoch: self.epoch, moves: self.moves, length: self.revision }
    }
}

impl Verifier {
    /// Verifies an envelope or a snapshot that a witness is offered.
    pub fn open_subject(&self, bytes: &[u8]) -> Result<Subject, Refusal> {
        if !Snapshot::is_one(bytes) {
            return Ok(Subject::Run(self.open(bytes)?.into()));
        }
        let resident = self.open_snapshot(Snapshot::decode(bytes)?)?;
        if !resident.run.is_witnessed() {
            return Err(Reason::Unauthorized.because("the resident has no witnesses"));
        }
        Ok(Subject::Resident(resident.into()))
    }

    /// The key under which a host may mark a change of the subject.
    pub fn mark_key(&self, subject: &Subject, host: &Identity) -> Result<String, Refusal> {
        match subject {
            Subject::Run(run) => {
                let stop = run.markable_stops().find(|stop| stop.host.as_ref() == Some(&host.name));
                let why =
                    || Reason::Unauthorized.because(format!("{} marked a change, and has no step due", host.name));
                let stop = stop.ok_or_else(why)?;
                check_host(run, &stop, host).map(|()| run.stop_key(&stop))
            }
            Subject::Resident(resident) => {
                self.check_placement(&resident.run, &resident.work.placement, host)?;
                Ok(resident.work.placement.revision.to_string())
            }
        }
    }
}

impl Subject {
    /// The run itself, or the one that left the resident as it was then.
    pub fn run(&self) -> &Run {
        match self {
            Self::Run(run) => run,
            Self::Resident(resident) => &resident.run,
        }
    }

    pub fn id(&self) -> RunId {
        self.run().resident().unwrap_or(self.run().id)
    }

    pub fn position(&self) -> Position {
        match self {
            Self::Run(run) => run.position(),
            Self::Resident(resident) => resident.work.placement.position(),
        }
    }

    /// The keys of the marks that still matter at this position.
    pub(super) fn due_keys(&self) -> Vec<String> {
        match self {
            Self::Run(run) => run.markable_stops().map(|stop| run.stop_key(&stop)).collect(),
            Self::Resident(resident) => vec![resident.work.placement.revision.to_string()],
        }
    }

    /// A trail says which hosts may have its run. A resident is on the host that offers it, which is `sender`.
    pub(super) fn summary(&self, sender: &Name) -> Summary {
        let run = self.run();
        let custodian = run.last_hop.clone();
        let mut summary = Summary {
            id: self.id(),
            left_by: None,
            position: self.position(),
            head: run.head,
            rank: run.rank(&Situation { stage: Stage::Arrived, custodian, in_doubt: false, waiting_for: None }),
            has_verdict: run.verdict().is_some(),
            custodians: vec![sender.clone()],
            clones: Vec::new(),
            residents: Vec::new(),
            witnesses: run.witnesses().to_vec(),
            modules: run.charter.modules.values().copied().collect(),
            takeover_after: run.takeover_after(),
            last_moment: run.last_moment(),
        };
        if run.resident().is_some() {
            summary.left_by = Some((run.id, run.position()));
        } else {
            let next = run.route.stop().and_then(|stop| stop.host).filter(|host| *host != run.last_hop);
            summary.custodians = next.into_iter().chain([run.last_hop.clone()]).collect();
            summary.clones = run.clones_out().to_vec();
            summary.residents = run.residents_to_collect();
        }
        summary
    }
}
