//! Where a run stands. It is never carried: every host derives it by replaying the signed trail.

use std::collections::{HashMap, VecDeque};

use serde_json::{Value, json};
use wvm_types::{Name, Outcome, limits};

use crate::{Errand, Halt, OnFailure, Plan, Record, Status, Step, Visit};

/// The next thing to do.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stop {
    pub step: usize,
    /// Nothing if no host matched, or at a join.
    pub host: Option<Name>,
    /// The place in the trail of the visit that this undoes.
    pub undoes: Option<usize>,
    /// What it is for, if not for its step's action.
    pub errand: Option<Errand>,
}

/// A visit that changed its host.
#[derive(Clone, Debug)]
pub(crate) struct Change {
    pub place: usize,
    pub step: usize,
    pub host: Name,
    /// The outcome of its undo, once that has ended.
    pub undo: Option<Outcome>,
}

#[derive(Clone, Debug)]
enum Cursor {
    Locking { keeper: Name },
    Visiting(Visiting),
    Undoing { change: usize },
    Finished,
}

/// One step, part of the way through its hosts.
#[derive(Clone, Debug, Default)]
struct Visiting {
    step: usize,
    /// Those that it has not set out for.
    hosts: VecDeque<Name>,
    total: usize,
    failures: usize,
    wave: Option<Wave>,
}

/// The hosts that a step is visiting at once, each through a clone of the run.
#[derive(Clone, Debug)]
struct Wave {
    /// Those whose entries are not in the trail yet.
    out: Vec<Name>,
    is_canary: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Route {
    cursor: Cursor,
    /// The one host of the wave that this copy of the run is for, if it is a clone.
    pub branch: Option<Name>,
    /// The value of `steps` in expressions.
    pub steps: Value,
    pub visited: HashMap<usize, Vec<Name>>,
    pub changes: Vec<Change>,
    /// The place of the entry that ended the way forward, and its halt if it had one.
    pub ending: Option<(usize, Option<Halt>)>,
    /// How many steps had been begun then, and the hosts which the last of them had yet to visit.
    pub abandoned: Option<(usize, Vec<Name>)>,
    /// Whether a dry run has left a change unmade.
    pub withheld: bool,
}

impl Visiting {
    fn send_wave(&mut self, step: &Step) {
        let canary = step.canary.filter(|_| self.hosts.len() == self.total);
        let size = canary.or(step.batch).map_or(self.total, |size| size.of(self.total)).clamp(1, limits::CLONES);
        let out = self.hosts.drain(..size.min(self.hosts.len())).collect();
        self.wave = Some(Wave { out, is_canary: canary.is_some() });
    }

    /// Counts a visit, and says whether the step has failed with it.
    fn fails_with(&mut self, step: &Step, record: &Record) -> bool {
        if !record.outcome.is_failure() {
            return false;
        }
        self.failures += 1;
        let is_canary = self.wave.as_ref().is_some_and(|wave| wave.is_canary);
        step.on_failure != OnFailure::Continue && (is_canary || self.failures > step.max_failures.of(self.total))
    }
}

impl Route {
    pub fn new(plan: &Plan) -> Self {
        let keeper = plan.lock.as_ref().map(|lock| Cursor::Locking { keeper: lock.keeper.clone() });
        Self {
            cursor: keeper.unwrap_or(Cursor::Visiting(Visiting::default())),
            branch: None,
            steps: json!({}),
            visited: HashMap::new(),
            changes: Vec::new(),
            ending: None,
            abandoned: None,
            withheld: false,
        }
    }

    pub fn stop(&self) -> Option<Stop> {
        let stop = |step: usize, host: Option<&Name>, errand| Stop { step, host: host.cloned(), undoes: None, errand };
        match (&self.cursor, &self.branch) {
            (_, Some(branch)) => self.stop_of_clone(branch),
            (Cursor::Locking { keeper }, _) => Some(stop(0, Some(keeper), Some(Errand::Lock))),
            (Cursor::Visiting(Visiting { step, wave: Some(_), .. }), _) => Some(stop(*step, None, Some(Errand::Join))),
            (Cursor::Visiting(Visiting { step, hosts, .. }), _) => Some(stop(*step, hosts.front(), None)),
            (Cursor::Undoing { change }, _) => {
                let Change { place, step, host, .. } = &self.changes[*change];
                Some(Stop { undoes: Some(*place), ..stop(*step, Some(host), None) })
            }
            (Cursor::Finished, _) => None,
        }
    }

    /// What the clone for this host has yet to do, if there is one.
    pub fn stop_of_clone(&self, host: &Name) -> Option<Stop> {
        let Cursor::Visiting(Visiting { step, .. }) = &self.cursor else { return None };
        self.clones_out().contains(host).then(|| Stop {
            step: *step,
            host: Some(host.clone()),
            undoes: None,
            errand: None,
        })
    }

    pub fn clones_out(&self) -> &[Name] {
        if let Cursor::Visiting(Visiting { wave: Some(wave), .. }) = &self.cursor { &wave.out } else { &[] }
    }

    /// The step whose hosts are to be chosen now, if any.
    pub fn choosing(&self) -> Option<usize> {
        match &self.cursor {
            Cursor::Visiting(Visiting { step, total: 0, .. }) => Some(*step),
            _ => None,
        }
    }

    /// The hosts that the current step has yet to set out for.
    pub fn pending(&self) -> impl Iterator<Item = &Name> {
        let hosts = if let Cursor::Visiting(visiting) = &self.cursor { Some(&visiting.hosts) } else { None };
        hosts.into_iter().flatten()
    }

    pub fn choose(&mut self, plan: &Plan, chosen: &[Name]) {
        if let (Cursor::Visiting(visiting), [_, ..]) = (&mut self.cursor, chosen) {
            (visiting.hosts, visiting.total) = (chosen.iter().cloned().collect(), chosen.len());
            if plan.steps[visiting.step].visit == Visit::All {
                visiting.send_wave(&plan.steps[visiting.step]);
            }
        }
    }

    /// Moves past a stop that was due, which ended as `record` says. That is at `place` in the trail.
    pub fn advance(&mut self, plan: &Plan, place: usize, record: &Record) {
        self.withheld |= record.calls.withheld();
        self.cursor = match std::mem::replace(&mut self.cursor, Cursor::Finished) {
            Cursor::Finished => Cursor::Finished,
            Cursor::Locking { .. } if record.outcome == Outcome::Ok => Cursor::Visiting(Visiting::default()),
            Cursor::Locking { .. } => {
                (self.ending, self.abandoned) = (Some((place, record.halt)), Some((0, Vec::new())));
                Cursor::Finished
            }
            Cursor::Undoing { change } => {
                self.changes[change].undo = Some(record.outcome);
                self.undo_before(plan, change)
            }
            Cursor::Visiting(visiting) => self.visit(plan, visiting, place, record),
        };
    }

    fn visit(&mut self, plan: &Plan, mut visiting: Visiting, place: usize, record: &Record) -> Cursor {
        let step = &plan.steps[visiting.step];
        if visiting.fails_with(step, record) || record.halt.is_some() {
            self.ending.get_or_insert((place, record.halt));
        }
        if record.errand.is_none() {
            self.remember(step, visiting.step, place, record);
            // Whatever a clone says, the run goes on only from the join.
            if let Some(wave) = &mut visiting.wave {
                wave.out.retain(|host| Some(host) != record.host.as_ref());
                return Cursor::Visiting(visiting);
            }
            visiting.hosts.pop_front();
        }
        if let Some((_, halt)) = self.ending {
            self.abandoned = Some((visiting.step + 1, visiting.hosts.into()));
            let stays = halt.is_none() && step.on_failure == OnFailure::Stop;
            return if stays { Cursor::Finished } else { self.undo_before(plan, self.changes.len()) };
        }
        match (visiting.hosts.is_empty(), visiting.step + 1) {
            (false, _) => {
                if step.visit == Visit::All {
                    visiting.send_wave(step);
                }
                Cursor::Visiting(visiting)
            }
            (true, next) if next < plan.steps.len() => Cursor::Visiting(Visiting { step: next, ..Visiting::default() }),
            (true, _) => Cursor::Finished,
        }
    }

    fn remember(&mut self, step: &Step, index: usize, place: usize, record: &Record) {
        let result = &mut self.steps[&record.step];
        result["outcome"] = json!(record.outcome);
        result["host"] = json!(record.host);
        result["output"] = record.output.clone();
        let Some(host) = &record.host else { return };
        if step.visit != Visit::One {
            result["outputs"][host.as_str()] = record.output.clone();
        }
        if record.outcome != Outcome::Unreachable {
            self.visited.entry(index).or_default().push(host.clone());
        }
        if record.calls.changed() {
            self.changes.push(Change { place, step: index, host: host.clone(), undo: None });
        }
    }

    fn undo_before(&self, plan: &Plan, change: usize) -> Cursor {
        let earlier = self.changes[..change].iter().rposition(|change| plan.steps[change.step].undo.is_some());
        earlier.map_or(Cursor::Finished, |change| Cursor::Undoing { change })
    }

    /// How the run ended, once it has.
    pub fn verdict(&self) -> Option<Status> {
        let mut undos = self.changes.iter().filter_map(|change| change.undo);
        matches!(self.cursor, Cursor::Finished).then(|| match self.ending {
            None => Status::Succeeded,
            _ if undos.clone().any(|undo| undo != Outcome::Undone) => Status::UndoFailed,
            Some((_, Some(Halt::Cancelled))) => Status::Cancelled,
            Some((_, Some(Halt::Expired))) => Status::Expired,
            _ if undos.next().is_some() => Status::RolledBack,
            _ => Status::Failed,
        })
    }
}
