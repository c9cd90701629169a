//! The checkers of runs with witnesses: no change in a fenced epoch, one verdict, and an end while a majority lives.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};
use wvm_types::RunId;
use wvm_worklet::{
    ControlStep, Run, Situation, Stage,
    witness::{Witness, WitnessRecord, majority},
};

use crate::{
    cast::number,
    ledger::{Breach, Change, Check, Ledger},
    sim::Sim,
};

#[derive(Default)]
pub struct Takeovers {
    /// Each run with witnesses, as it was when it began each of its epochs.
    epochs: BTreeMap<(RunId, i64), Run>,
    /// How each run has ended, by how often it had been sent back to undo.
    verdicts: BTreeMap<(RunId, usize), Value>,
}

impl Takeovers {
    pub fn latest_epoch(&self, run: RunId) -> i64 {
        self.epochs.range((run, 0)..=(run, i64::MAX)).next_back().map_or(0, |((_, epoch), _)| *epoch)
    }

    pub fn has_ended(&self, run: RunId) -> bool {
        self.verdicts.contains_key(&(run, 0))
    }
}

impl Ledger {
    /// Whether a majority of these witnesses is still there, with all that it has committed.
    pub fn has_majority(&self, witnesses: &[Witness]) -> bool {
        let is_intact = |witness: &&Witness| {
            number(&witness.host).is_some_and(|host| {
                !self.lost.contains(&host)
                    && self.incarnations.get(&host).copied().unwrap_or_default() == witness.incarnation
            })
        };
        witnesses.iter().filter(is_intact).count() >= majority(witnesses.len())
    }

    pub fn can_end(&self, run: RunId) -> bool {
        self.takeovers.epochs.get(&(run, 0)).is_some_and(|run| self.has_majority(run.witnesses()))
    }

    /// Notes a copy of a run with witnesses that some host has committed. No run has two verdicts.
    pub fn note_witnessed(&mut self, run: &Run) {
        if !run.has_had_witnesses() || !run.is_whole() {
            return;
        }
        let is_takeover = run.trail.last().is_some_and(|last| last.control == Some(ControlStep::Takeover));
        let is_new = !self.takeovers.epochs.contains_key(&(run.id, run.epoch()));
        self.counts.note_if(is_new && is_takeover, "takeovers");
        self.takeovers.epochs.entry((run.id, run.epoch())).or_insert_with(|| run.clone());
        if run.verdict().is_none() {
            return;
        }

        let custodian = run.origin.clone();
        let report = run.report(&Situation { stage: Stage::Leaving, custodian, in_doubt: false, waiting_for: None });
        let verdict = json!([report.status, report.error, report.remains_changed]);
        let revocations = run.trail.iter().filter(|it| it.control == Some(ControlStep::Revocation)).count();
        let earlier = self.takeovers.verdicts.insert((run.id, revocations), verdict.clone());
        if let Some(earlier) = earlier.filter(|earlier| *earlier != verdict && !self.forced.contains(&run.id)) {
            self.breach(Check::OneVerdict, format!("run {} has ended as {earlier} and as {verdict}", run.id));
        }
    }

    /// A change may begin after its epoch has been fenced off only if every later epoch knows of its mark.
    pub fn check_fence(&mut self, change: &Change) {
        if change.resident.is_some() || change.is_undo || self.resolved.contains(&change.run) {
            return;
        }
        let host = format!("h{}", change.host);
        let knows = |run: &Run| {
            run.trail.iter().any(|it| {
                let is_its_visit =
                    it.step == change.visit.0 && it.host.as_ref().is_some_and(|its| its.as_str() == host);
                is_its_visit && it.is_unaccounted || !it.output["marks"][&host].is_null()
            })
        };
        let mut later = self.takeovers.epochs.range((change.run, change.epoch + 1)..=(change.run, i64::MAX));
        if let Some(((_, epoch), _)) = later.find(|(_, run)| !knows(run)) {
            let why = format!("{change:?} began after epoch {epoch}, which has no mark of it");
            self.breach(Check::Fenced, why);
        }
    }
}

impl Sim {
    /// Every run with witnesses has ended while a majority of them lives, unless it never expires.
    pub fn find_open_record(&self) -> Result<Option<Breach>> {
        let ledger = self.ledger.lock();
        for host in (0..self.cast.hosts.len()).filter(|host| !ledger.lost.contains(host)) {
            for (id, json) in self.fleet.disk(self.name(host))?.read(|journal| journal.records("witness/open", ""))? {
                let summary = serde_json::from_slice::<WitnessRecord>(&json)?.summary;
                let is_held = ledger
                    .held
                    .values()
                    .any(|run| run.resident().unwrap_or(run.id) == summary.id && run.branch().is_none());
                let is_excused = is_held
                    || summary.has_verdict
                    || summary.left_by.is_some()
                    || ledger.takeovers.has_ended(summary.id);
                if !is_excused && ledger.has_majority(&summary.witnesses) {
                    return Ok(Some((
                        Check::EndsOrExplains,
                        format!("h{host} is a witness of {id}, which no host has"),
                    )));
                }
            }
        }
        let mut runs = ledger.takeovers.epochs.iter().map(|((id, _), run)| (*id, run));
        let is_dropped = |(id, run): &(RunId, &Run)| {
            ledger.has_changed(*id)
                && !ledger.takeovers.has_ended(*id)
                && !ledger.forced.contains(id)
                && ledger.has_majority(run.witnesses())
                && ledger.held.values().all(|run| run.id != *id || !run.is_whole())
        };
        Ok(runs
            .find(is_dropped)
            .map(|(id, _)| (Check::NothingLost, format!("run {id} made a change, and has no verdict"))))
    }
}
