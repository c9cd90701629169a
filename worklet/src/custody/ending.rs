//! How a stop ended, and signing that into the trail.

use serde_json::Value;
use wvm_types::{
    Outcome, Signed, limits,
    text::{clip, join},
};

use super::{Custody, Next, Phase, Work};
use crate::{Calls, Halt, Record, Residence, Site, route::Stop};

pub(super) struct Ending {
    pub outcome: Outcome,
    pub error: Option<String>,
    pub halt: Option<Halt>,
    pub too_slow: bool,
    pub resident: Option<Residence>,
    pub output: Value,
    pub state: Option<Value>,
    pub signatures: Vec<Signed>,
}

impl Ending {
    pub fn success(output: Value) -> Self {
        let (error, halt, resident, state, signatures) = Default::default();
        Self { outcome: Outcome::Ok, error, halt, too_slow: false, resident, output, state, signatures }
    }

    pub fn skipped() -> Self {
        Self { outcome: Outcome::Skipped, ..Self::success(Value::Null) }
    }

    pub fn failure(outcome: Outcome, error: impl ToString) -> Self {
        Self { outcome, error: Some(error.to_string()), ..Self::skipped() }
    }
}

impl Custody {
    pub(super) fn not_begun(&self, halt: Halt, why: String) -> Ending {
        let outcome = if self.run.is_undoing() { Outcome::Timeout } else { Outcome::Skipped };
        Ending { halt: Some(halt), ..Ending::failure(outcome, why) }
    }

    /// Signs the end of a stop into the trail, and sets out for the next.
    pub(super) fn conclude(&mut self, stop: &Stop, work: Work, ending: Ending, site: &dyn Site) -> Next {
        if let Some(id) = self.run.resident() {
            let mut last = work.clone();
            self.revise(&mut last);
            self.phase = Phase::Working(last.into());
            let (record, _) = self.record(stop, work, ending, site);
            return self.bequeath(id, record, site);
        }
        self.sign(stop, work, ending, site);
        self.depart(site)
    }

    pub(super) fn sign(&mut self, stop: &Stop, work: Work, ending: Ending, site: &dyn Site) {
        let (record, carried) = self.record(stop, work, ending, site);
        self.account_for_end(stop, &record, &carried.0);
        self.sign_record(stop, record, carried, site);
    }

    fn record(
        &self,
        stop: &Stop,
        work: Work,
        ending: Ending,
        site: &dyn Site,
    ) -> (Record, (Option<Value>, Vec<Signed>)) {
        let is_unaccounted = self.run.marks_at(stop).is_some() && !work.is_begun() && self.run.resident().is_none();
        let (undo, mut notes, round) = (stop.undoes.is_some(), work.notes, work.round);
        if !self.run.is_whole() && ending.state.is_some() {
            notes.push("its changes to the state were dropped, since it ran beside its run: use its output".into());
        }
        if !work.placement.earlier.is_empty() {
            notes.push(format!(
                "it has also been on {}, and these are its calls on all",
                join(&work.placement.earlier, ", ")
            ));
        }
        if round.failed > 0 && round.ended > 1 {
            notes.push(format!("{} of its {} rounds failed", round.failed, round.ended));
        }
        let outcome = if undo && ending.outcome == Outcome::Ok { Outcome::Undone } else { ending.outcome };
        let record = Record {
            host: stop.host.clone(),
            output: ending.output,
            error: ending.error.map(|error| clip(&error, limits::ERROR_BYTES)),
            undo,
            control: stop.control,
            halt: ending.halt,
            started: work.since,
            attempts: work.attempts,
            rounds: round.ended,
            too_slow: ending.too_slow,
            is_unaccounted,
            resident: ending.resident,
            edits: work.edits,
            children: work.children,
            remains: work.remains,
            calls: work.calls,
            logs: work.logs,
            notes,
            ..Record::new(self.run.name_of(stop), outcome, site.now())
        };
        (record, (ending.state.filter(|_| self.run.is_whole()), ending.signatures))
    }

    /// Appends a record, or as much of it as the trail has room for.
    pub(super) fn sign_record(
        &mut self,
        stop: &Stop,
        mut record: Record,
        (mut state, signatures): (Option<Value>, Vec<Signed>),
        site: &dyn Site,
    ) {
        let (run, is_undoing) = (&self.run, self.run.is_undoing());
        // The other clones of a wave will want as much room.
        let share = run.clones_out().len().max(1);
        let growth = wvm_types::to_json(&(&state, &record.output, &record.logs)).len();
        let too_large = run.envelope.size() + share * growth > limits::TRAIL_BYTES;
        let is_last = run.plan.steps[stop.step].next.places().all(|place| place == run.plan.steps.len())
            && run.route.pending().count() <= 1
            && record.edits.is_empty()
            && record.outcome == Outcome::Ok;
        if too_large
            || !is_undoing && stop.resident_call.is_none() && !is_last && run.trail.len() + share >= limits::VISITS
        {
            (record.output, state, record.logs, record.edits) = (Value::Null, None, Vec::new(), Vec::new());
            if record.undo {
                record.calls = Calls::default();
            } else if !is_undoing {
                let (bytes, visits) = (limits::size(limits::TRAIL_BYTES), limits::VISITS);
                let why = format!(
                    "the trail has reached its limit of {bytes} or {visits} entries: return less from each step, or make fewer passes"
                );
                (record.outcome, record.error, record.halt) = (Outcome::Failed, Some(why), Some(Halt::Full));
            }
        }
        record.state_changes = state.iter().flat_map(|after| changes(&run.state, after)).collect();
        self.run.append(record, (state, signatures), site);
    }
}

fn changes<'a>(before: &'a Value, after: &'a Value) -> impl Iterator<Item = (String, Option<String>)> {
    const KEYS: usize = 16;
    const BYTES: usize = 120;
    let keys = |state: &'a Value| state.as_object().into_iter().flat_map(|fields| fields.keys());
    let gone = keys(before).filter(|key| after.get(key).is_none());
    let shown = |key: &String| (clip(key, BYTES), after.get(key).map(|value| clip(&value.to_string(), BYTES)));
    keys(after).filter(|key| before.get(key) != after.get(key)).chain(gone).take(KEYS).map(shown)
}
