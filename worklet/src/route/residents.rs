//! The residents that a run has left on hosts, and when it goes back to them.

use serde::Deserialize as _;
use serde_json::Value;
use wvm_types::Name;

use super::{Cursor, Route};
use crate::{Plan, Record, Residence, Rule, Step, custody::Moved};

#[derive(Clone, Debug)]
pub(crate) struct Resident {
    pub step: usize,
    pub epoch: i64,
    pub pass: u32,
    /// Where it was left, where it is as far as the run has followed it, and the number of the move that took it there.
    pub home: Name,
    pub host: Name,
    pub moves: u32,
    /// The resident's own epoch, as far as the run has followed its restarts.
    pub restarted_in: i64,
    pub input: Value,
    /// The later steps that it still waits for. Nothing once it has been told that they have finished.
    asleep: Option<Vec<usize>>,
}

impl Resident {
    pub(super) fn hear_of(&mut self, finished: usize) {
        self.asleep.iter_mut().for_each(|steps| steps.retain(|step| *step != finished));
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ResidentCall {
    Wake,
    /// Wait for its end.
    Await,
    /// End it.
    Dismiss,
}

/// Where the run goes once it has seen to its residents.
#[derive(Clone, Copy, Debug)]
pub(super) enum Then {
    Enter(usize),
    End(Rule),
}

impl Route {
    /// The resident that the stop which is due is for.
    pub fn called(&self) -> Option<&Resident> {
        if let Cursor::Calling { resident, .. } = self.cursor { Some(&self.residents[resident]) } else { None }
    }

    pub(super) fn leave_resident(&mut self, step: &Step, index: usize, host: Name) {
        let later: Vec<usize> = step.after.iter().copied().filter(|other| *other > index).collect();
        let (pass, input) = (self.passes[index], self.steps[&step.id]["input"].clone());
        let asleep = Some(later).filter(|later| !later.is_empty());
        self.residents.push(Resident {
            step: index,
            epoch: self.id_epoch,
            pass,
            home: host.clone(),
            host,
            moves: 0,
            restarted_in: 0,
            input,
            asleep,
        });
    }

    pub(super) fn follow_restart(&mut self, record: &Record) {
        if let (Cursor::Calling { resident, .. }, Ok(Moved { host, moves })) =
            (&self.cursor, Moved::deserialize(&record.output))
        {
            let resident = &mut self.residents[*resident];
            resident.host = host;
            resident.moves = moves;
            resident.restarted_in = record.output["epoch"].as_i64().unwrap_or_default();
        }
    }

    /// The first resident that must be seen to before `then`, if any.
    pub(super) fn call_on_resident(&self, plan: &Plan, then: Then) -> Option<Cursor> {
        let resident_call = |resident: &Resident| {
            let Then::Enter(index) = then else { return Some(ResidentCall::Dismiss) };
            let step = plan.steps.get(index);
            match resident.asleep.as_deref() {
                _ if step.is_some_and(|step| step.dismiss.contains(&resident.step)) => Some(ResidentCall::Dismiss),
                Some([]) => Some(ResidentCall::Wake),
                _ if step.is_some_and(|step| !step.after.contains(&resident.step)) => None,
                // What it waits for has not happened, and cannot while the run waits for it.
                Some(_) => Some(ResidentCall::Dismiss),
                None => Some(ResidentCall::Await),
            }
        };
        let due =
            self.residents.iter().enumerate().filter_map(|(index, resident)| Some((index, resident_call(resident)?)));
        let (resident, resident_call) = due.min_by_key(|(_, resident_call)| *resident_call == ResidentCall::Await)?;
        Some(Cursor::Calling { resident, resident_call, then })
    }

    pub(super) fn pass_resident(
        &mut self,
        plan: &Plan,
        (which, then): (usize, Then),
        place: usize,
        record: &Record,
    ) -> Cursor {
        let (index, is_halted) = (self.residents[which].step, record.halt.is_some() && matches!(then, Then::Enter(_)));
        let step = &plan.steps[index];
        match record.resident {
            Some(Residence::Woken) => self.residents[which].asleep = None,
            Some(Residence::Moved) => {
                let resident = &mut self.residents[which];
                Moved::of(record)
                    .into_iter()
                    .for_each(|moved| (resident.host, resident.moves) = (moved.host, moved.moves));
            }
            // It is still there, and is dismissed next.
            None if is_halted => {}
            _ => {
                let resident = self.residents.remove(which);
                self.remember(step, (index, place), record, Some(&resident));
            }
        }
        let rule = step.on_failure.rule(record.outcome, record.too_slow);
        match then {
            Then::End(rule) => self.wind_up(plan, rule),
            Then::Enter(_) if is_halted => self.end(plan, (index, Vec::new()), (place, record.halt), Rule::Abort),
            Then::Enter(next) if !record.outcome.is_failure() || rule == Rule::Continue => self.enter(plan, next),
            Then::Enter(_) => self.end(plan, (index, Vec::new()), (place, None), rule),
        }
    }
}
